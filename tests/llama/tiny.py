"""Tiny models, which between them hold every type and form of layer that the plug-in takes."""

import numpy as np
from random_models import Model

EXPERTS = {"experts": 8, "top_k": 3, "fixed_routing": True}
MXFP4_EXPERTS = {f"ffn_{name}_exps": "MXFP4" for name in ("gate", "up", "down")}

GPT_OSS = Model("gpt-oss", {"*": "Q8_0"} | MXFP4_EXPERTS, hidden=96, intermediate=160, **EXPERTS)
QWEN3_MOE = Model(
    "qwen3moe",
    {"*": "Q4_K", "attn_v": "Q5_K", "ffn_down_exps": "Q6_K", "output": "Q6_K"},
    **EXPERTS,
)
DEEPSEEK = Model(
    "deepseek2",
    {"*": "Q4_0", "attn_k_b": "Q5_0", "ffn_up_exps": "IQ4_XS", "ffn_up_shexp": "Q5_1"},
    layers=3,
    **EXPERTS,
)
LLAMA = Model("llama", {"*": "Q4_1", "attn_k": "Q8_0", "ffn_down": "IQ4_NL", "output": "Q6_K"})
NVFP4 = Model("qwen3moe", {"*": "NVFP4"}, intermediate=192, global_scales=True, **EXPERTS)
ALIBI = Model("refact", hidden=384, heads=6)
DELTA_NET = Model("qwen35", layers=4)
MAMBA2 = Model("nemotron_h", layers=4)


def errors(got, want):
    """Of each token's logits, relative to their size."""
    assert np.isfinite(got).all()
    return np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)


def assert_close(got, want, limit=0.05):
    """Every token is within what rounding activations to 8 bits, in two ways, can explain."""
    found = errors(got, want)
    assert found.max() < limit
