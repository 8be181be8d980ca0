"""Writes GGUF models with random weights, of any size, for tests and benchmarks."""

import ctypes
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
Setting = int | float | list[int]
FLOAT_MATRICES = ("ffn_gate_inp", "ssm_conv1d", "ssm_a", "ssm_d", "ssm_norm")


@dataclass(frozen=True)
class Model:
    architecture: str
    # The type of each matrix, by its name within a layer. "*" is for the rest.
    types: dict[str, str] = field(default_factory=lambda: {"*": "Q8_0"})
    layers: int = 2
    vocabulary: int = 301
    hidden: int = 256
    intermediate: int = 256
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 64
    experts: int = 0
    top_k: int = 0
    merged_gate_up: bool = False
    # Whether each NVFP4 matrix has a global scale, in a tensor beside it.
    global_scales: bool = False
    # Whether it has a tokenizer, of bytes, as llama-server needs.
    has_tokenizer: bool = False
    # Whether the token alone chooses its experts, so that no rounding can change the choice.
    fixed_routing: bool = False
    # More rows than this are drawn from so many different ones, since quantizing is slow.
    distinct_rows: int = 2048

    def settings(self) -> dict[str, Setting]:
        settings: dict[str, Setting] = {
            "vocab_size": self.vocabulary,
            "context_length": 8192,
            "block_count": self.layers,
            "embedding_length": self.hidden,
            "feed_forward_length": self.intermediate,
            "expert_feed_forward_length": self.intermediate,
            "expert_count": self.experts,
            "expert_used_count": self.top_k,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": 1e-5,
        }
        if self.architecture == "gpt-oss":
            settings["attention.sliding_window"] = 128
        if self.architecture == "deepseek2":
            settings |= {
                "leading_dense_block_count": 1,
                "expert_shared_count": 1,
                "expert_gating_func": 2,
                "expert_weights_scale": 0.5,
                "rope.dimension_count": 32,
                "attention.head_count_kv": 1,
                "attention.q_lora_rank": self.hidden,
                "attention.kv_lora_rank": self.head_size,
                "attention.key_length": self.head_size + 32,
                "attention.key_length_mla": self.head_size + 32,
                "attention.value_length_mla": self.head_size,
            }
        if self.architecture in ("qwen35", "nemotron_h"):
            settings |= {
                "ssm.conv_kernel": 4,
                "ssm.inner_size": self.heads * self.head_size,
                "ssm.state_size": self.head_size,
                "ssm.time_step_rank": self.heads,
                "ssm.group_count": self.kv_heads,
            }
        if self.architecture == "nemotron_h":
            settings["attention.head_count_kv"] = [
                i % 2 * self.kv_heads for i in range(self.layers)
            ]
            settings["feed_forward_length"] = 0
            settings["attention.layer_norm_epsilon"] = 1e-5
        if self.architecture == "qwen35":
            settings |= {"full_attention_interval": 2, "rope.dimension_sections": [11, 11, 10, 0]}
        return settings

    def recurrence(self) -> dict[str, Shape]:
        """A layer of Mamba-2, or of the gated delta net."""
        h, inner = self.hidden, self.heads * self.head_size
        channels = inner + 2 * self.kv_heads * self.head_size
        shapes: dict[str, Shape] = {
            "attn_norm": (h,),
            "ssm_conv1d": (channels, 4),
            "ssm_dt.bias": (self.heads,),
            "ssm_out": (h, inner),
        }
        if self.architecture == "nemotron_h":
            return shapes | {
                "ssm_in": (inner + channels + self.heads, h),
                "ssm_conv1d.bias": (channels,),
                "ssm_a": (self.heads, 1),
                "ssm_d": (self.heads, 1),
                "ssm_norm": (self.kv_heads, inner // self.kv_heads),
            }
        return shapes | {
            "attn_qkv": (channels, h),
            "attn_gate": (inner, h),
            "ssm_a": (self.heads,),
            "ssm_alpha": (self.heads, h),
            "ssm_beta": (self.heads, h),
            "ssm_norm": (self.head_size,),
        }

    def layer(self, index: int) -> dict[str, Shape]:
        """Hybrid models take turns, and Nemotron-H's layers have one part each."""
        recurs = self.architecture in ("qwen35", "nemotron_h") and index % 2 == 0
        mixer = self.recurrence() if recurs else self.attention()
        return mixer if self.architecture == "nemotron_h" else mixer | self.feed_forward(index)

    def attention(self) -> dict[str, Shape]:
        h, d = self.hidden, self.head_size
        shapes: dict[str, Shape] = {"attn_norm": (h,), "attn_output": (h, self.heads * d)}
        if self.architecture == "deepseek2":
            return shapes | {
                "attn_q_a": (h, h),
                "attn_q_a_norm": (h,),
                "attn_q_b": (self.heads * (d + 32), h),
                "attn_kv_a_mqa": (d + 32, h),
                "attn_kv_a_norm": (d,),
                "attn_k_b": (self.heads, d, d),
                "attn_v_b": (self.heads, d, d),
            }
        shapes["attn_q"] = (self.heads * d, h)
        shapes["attn_k"] = shapes["attn_v"] = (self.kv_heads * d, h)
        if self.architecture == "qwen35":
            shapes["attn_q"] = (2 * self.heads * d, h)
        if self.architecture in ("qwen3moe", "qwen35"):
            shapes["attn_q_norm"] = shapes["attn_k_norm"] = (d,)
        if self.architecture == "gpt-oss":
            shapes["attn_sinks"] = (self.heads,)
        return shapes

    def feed_forward(self, layer: int) -> dict[str, Shape]:
        h, i, e = self.hidden, self.intermediate, self.experts
        dense: dict[str, Shape] = {"ffn_gate": (i, h), "ffn_up": (i, h), "ffn_down": (h, i)}
        norm = "post_attention_norm" if self.architecture in ("gpt-oss", "qwen35") else "ffn_norm"
        shapes: dict[str, Shape] = {norm: (h,)}
        if e == 0 or (self.architecture == "deepseek2" and layer == 0):
            return shapes | dense
        if self.architecture == "deepseek2":
            shapes |= {f"{name}_shexp": shape for name, shape in dense.items()}
        if self.merged_gate_up:
            dense = {"ffn_gate_up": (2 * i, h), "ffn_down": (h, i)}
        shapes["ffn_gate_inp"] = (e, h)
        return shapes | {f"{name}_exps": (e, *shape) for name, shape in dense.items()}

    def tensors(self) -> Iterator[tuple[str, Shape, str]]:
        """The name, shape and type of each."""
        whole: dict[str, Shape] = {
            "token_embd": (self.vocabulary, self.hidden),
            "output_norm": (self.hidden,),
            "output": (self.vocabulary, self.hidden),
        }
        parts = [("", whole)] + [(f"blk.{i}.", self.layer(i)) for i in range(self.layers)]
        for prefix, shapes in parts:
            for name, shape in shapes.items():
                is_float = len(shape) == 1 or name in FLOAT_MATRICES
                kind = "F32" if is_float else self.types.get(name, self.types["*"])
                suffix = "" if name.endswith((".bias", "ssm_a", "ssm_d")) else ".weight"
                yield f"{prefix}{name}{suffix}", shape, kind
                if self.architecture == "gpt-oss" and prefix and len(shape) > 1:
                    yield f"{prefix}{name}.bias", shape[:-1], "F32"


def random_grid_blocks(rows: NDArray[np.float32], kind: str) -> NDArray[np.uint8]:
    """Random blocks whose values are as large as the rows'. ggml's quantizer is slow to start."""
    number = gguf.GGMLQuantizationType[kind]
    values, size = gguf.GGML_QUANT_SIZES[number]
    wanted = np.linalg.norm(rows.reshape(-1, values), axis=1)
    random = np.random.default_rng(rows.view(np.uint32).ravel()[:4])
    words = random.integers(1 << 16, size=(len(wanted), size // 2), dtype=np.uint16)

    def set_scales(scales: NDArray[Any]) -> None:
        bits = scales.astype(np.float16).view(np.uint16)
        if kind != "IQ1_M":
            words[:, 0] = bits
            return
        for i in range(4):  # The top four bits of each of the last four words hold the scale.
            words[:, i - 4] = words[:, i - 4] & 0xFFF | bits >> 4 * i << 12

    set_scales(np.ones_like(wanted))
    set_scales(wanted / np.linalg.norm(gguf.dequantize(words.view(np.uint8), number), axis=1))
    return words.view(np.uint8).reshape(len(rows), -1)


def quantize(rows: NDArray[np.float32], kind: str, llama_bin: Path) -> NDArray[np.uint8]:
    """By ggml itself, since the gguf package cannot write the K types."""
    if kind.startswith(("IQ1", "IQ2")):
        return random_grid_blocks(rows, kind)
    ggml = ctypes.CDLL(str(llama_bin / "libggml-base.so"))
    number = gguf.GGMLQuantizationType[kind]
    blocks = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, number), np.uint8)
    sizes = [ctypes.c_int64(size) for size in (0, *rows.shape)]
    ggml.ggml_quantize_chunk(int(number), rows.ctypes, blocks.ctypes, *sizes, None)
    return blocks


def fix_routing(name: str, rows: NDArray[np.float32]) -> None:
    """Routers read only every 16th channel, which keeps the embedding's values in every layer."""
    chosen = slice(5, None, 16)
    if "ffn_gate_inp.weight" in name:
        kept = 4 * rows[:, chosen]
        rows[:] = 0
        rows[:, chosen] = kept
    elif "ffn_gate_inp.bias" in name:
        rows[:] = 1
    elif ("attn_output" in name or "ffn_down" in name) and not name.endswith("lora_a"):
        (rows.T if name.endswith("bias") else rows)[chosen] = 0


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_tokenizer(writer: gguf.GGUFWriter, size: int) -> None:
    """Each token is one character, so any answer is text that encodes to the same tokens."""
    special = ["<unk>", "<s>", "</s>"]
    characters = ["\n", "\u2581", *map(chr, range(33, 127))]
    characters += [chr(0x4E00 + i) for i in range(size - len(special) - len(characters))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(special + characters)
    kinds = [gguf.TokenType.CONTROL] * len(special) + [gguf.TokenType.NORMAL] * len(characters)
    writer.add_token_types(kinds)
    writer.add_add_space_prefix(False)


def write(
    model: Model, path: Path, llama_bin: Path, *, as_floats: bool = False, per_file: int = 0
) -> Path:
    """Returns the first file. `as_floats` stores the same quantized values as float32."""
    random = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, model.architecture, split_max_tensors=per_file)
    if model.has_tokenizer:
        add_tokenizer(writer, model.vocabulary)
    else:
        writer.add_tokenizer_model("none")
    for key, value in model.settings().items():
        adders = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
        add: Any = adders[type(value)]
        add(f"{model.architecture}.{key}", value)
    for name, shape, kind in model.tensors():
        count = int(np.prod(shape[:-1]))
        rows = random.standard_normal((min(count, model.distinct_rows), shape[-1]), np.float32)
        if "norm" in name:
            rows /= 8
            rows += 1
        elif name.endswith("bias"):
            rows /= 4
        elif name.endswith("ssm_a"):
            rows[:] = -np.abs(rows) / 8
        elif name != "token_embd.weight":
            rows /= np.float32(shape[-1] ** 0.5)
        if model.fixed_routing:
            fix_routing(name, rows)
        number = gguf.GGMLQuantizationType[kind]
        if model.global_scales and kind == "NVFP4" and name != "token_embd.weight":
            # They differ widely, so that one in the wrong place shows.
            rows *= 64
            scales = (2 ** random.uniform(-7, -5, shape[:-2] or 1)).astype(np.float32)
            writer.add_tensor(name.removesuffix("weight") + "scale", scales)
        blocks = quantize(rows, kind, llama_bin)
        if count > model.distinct_rows:
            drawn = random.integers(model.distinct_rows, size=count)
            if model.fixed_routing:
                drawn = drawn // 16 * 16 + np.arange(count) % 16
            blocks = blocks[drawn]
        blocks = blocks.reshape(*shape[:-1], -1)
        if as_floats:
            writer.add_tensor(name, gguf.dequantize(blocks, number))
        else:
            writer.add_tensor(name, blocks, raw_dtype=number)
    first: Path = writer.format_shard_names(path)[0]
    finish(writer)
    return first


def write_lora(model: Model, path: Path, llama_bin: Path, kind: str) -> Path:
    """An adapter of rank 32 for every quantized matrix but the embeddings."""
    random = np.random.default_rng(1)
    writer = gguf.GGUFWriter(path, model.architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 16)
    for name, (*stack, n, k) in (
        (name, shape) for name, shape, of in model.tensors() if of != "F32" and "embd" not in name
    ):
        for suffix, shape in (("a", (*stack, 32, k)), ("b", (*stack, n, 32))):
            rows = random.standard_normal(shape, np.float32).reshape(-1, shape[-1])
            if model.fixed_routing:
                fix_routing(f"{name}.lora_{suffix}", rows)
            blocks = quantize(rows / np.float32(shape[-1] ** 0.5), kind, llama_bin)
            writer.add_tensor(
                f"{name}.lora_{suffix}",
                blocks.reshape(*shape[:-1], -1),
                raw_dtype=gguf.GGMLQuantizationType[kind],
            )
    finish(writer)
    return path
