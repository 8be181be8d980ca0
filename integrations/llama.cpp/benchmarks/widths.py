"""Writes a few layers of a published model, at its widths and with random weights, to time.

The vocabulary shrinks with the layers, so that the head keeps its share of the time.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from random_models import Model, Setting, Shape, write


class Qwen35(Model):
    """Three layers of gated delta net to one of attention, each with a gated shared expert."""

    def settings(self) -> dict[str, Setting]:
        return super().settings() | {
            "expert_shared_feed_forward_length": self.intermediate,
            "rope.dimension_count": 64,
            "rope.dimension_sections": [11, 11, 10, 0],
            "ssm.conv_kernel": 4,
            "ssm.inner_size": 32 * 128,
            "ssm.state_size": 128,
            "ssm.time_step_rank": 32,
            "ssm.group_count": 16,
        }

    def layer(self, index: int) -> dict[str, Shape]:
        hybrid = replace(self, architecture="qwen35")
        delta_net = replace(hybrid, heads=32, kv_heads=16, head_size=128)
        mixer = hybrid.attention() if index % 4 == 3 else delta_net.recurrence()
        h, i = self.hidden, self.intermediate
        shared: dict[str, Shape] = {
            "ffn_gate_inp_shexp": (h,),
            "ffn_gate_shexp": (i, h),
            "ffn_up_shexp": (i, h),
            "ffn_down_shexp": (h, i),
        }
        return mixer | hybrid.feed_forward(index) | shared


class Glm(Model):
    """Latent attention, and experts in every layer."""

    def settings(self) -> dict[str, Setting]:
        return super().settings() | {
            "leading_dense_block_count": 0,
            "rope.dimension_count": 64,
            "attention.q_lora_rank": 768,
            "attention.key_length": 512 + 64,
            "attention.key_length_mla": 256,
            "attention.value_length_mla": 256,
        }

    def layer(self, index: int) -> dict[str, Shape]:
        h, heads = self.hidden, self.heads
        return super().layer(index + 1) | {
            "attn_q_a": (768, h),
            "attn_q_a_norm": (768,),
            "attn_q_b": (heads * 256, 768),
            "attn_kv_a_mqa": (512 + 64, h),
            "attn_k_b": (heads, 512, 192),
            "attn_v_b": (heads, 256, 512),
            "attn_output": (h, heads * 256),
        }


MODELS = {
    "llama-3.1-8b": Model(
        "llama", layers=2, vocabulary=8016, hidden=4096, intermediate=14336,
        heads=32, kv_heads=8, head_size=128,
    ),
    "qwen3.5-35b-a3b": Qwen35(
        "qwen35moe", layers=4, vocabulary=24832, hidden=2048, intermediate=512,
        heads=16, kv_heads=2, head_size=256, experts=256, top_k=8,
    ),
    "glm-4.7-flash": Glm(
        "deepseek2", layers=3, vocabulary=9728, hidden=2048, intermediate=1536,
        heads=20, head_size=512, experts=64, top_k=4,
    ),
    "gpt-oss-20b": Model(
        "gpt-oss", layers=4, vocabulary=33514, hidden=2880, intermediate=2880,
        heads=64, kv_heads=8, experts=32, top_k=4,
    ),
}  # fmt: skip

# The types of the experts' gate and up, their down, the other matrices, and the head.
MIXES = {
    "mxfp4": ("MXFP4", "MXFP4", "Q8_0", "Q8_0"),
    "q4": ("Q4_K", "Q5_K", "Q8_0", "Q6_K"),
    "q3": ("IQ3_XXS", "IQ4_XS", "Q6_K", "Q6_K"),
    "q2": ("IQ2_XS", "IQ3_XXS", "Q5_K", "Q4_K"),
    "q4km": ("Q4_K", "Q4_K", "Q4_K", "Q6_K"),
    "q3km": ("Q3_K", "Q3_K", "Q3_K", "Q6_K"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("mix", choices=MIXES)
    parser.add_argument("output", type=Path, metavar="OUT.gguf")
    parser.add_argument("libraries", type=Path, help="the folder of llama.cpp's libraries")
    arguments = parser.parse_args()
    if arguments.model == "gpt-oss-20b" and arguments.mix != "mxfp4":
        parser.error("gpt-oss-20b's rows of 2,880 are not whole blocks of the K types; use mxfp4")

    gate_up, down, other, head = MIXES[arguments.mix]
    types = {"*": other, "ffn_down_exps": down}
    types |= dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), gate_up)
    types |= dict.fromkeys(("token_embd", "output"), head)
    types["attn_k_b"] = "Q8_0"  # Its rows of 192 are not whole blocks of the K types.
    model = replace(MODELS[arguments.model], types=types, distinct_rows=512)
    write(model, arguments.output, arguments.libraries)


if __name__ == "__main__":
    main()
