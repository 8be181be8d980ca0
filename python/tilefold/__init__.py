"""Exact low-bit matrix multiplication for LLM inference.

    w = tilefold.pack(tilefold.quantize(weights, "mxfp4"))    # [N, K], once
    y = tilefold.matmul(x, w)                                 # x @ weights.T

The operators take NumPy, PyTorch and other DLPack arrays without copying, return the same kind,
and release the GIL. `tilefold.torch` has modules, and `tilefold.transformers` runs whole models.
"""

import importlib
from types import ModuleType

from tilefold._activation import Activation
from tilefold._attention import attention
from tilefold._checkpoint import (
    Checkpoint,
    LayerInfo,
    QuantizeReport,
    Router,
    TensorInfo,
    load_experts,
    quantize_checkpoint,
)
from tilefold._experts import Experts, route
from tilefold._llama import accelerate_llama_cpp
from tilefold._matmul import Problem, grouped_matmul, grouped_matmul_k, matmul, matmul_list
from tilefold._native import (
    Error,
    PackedWeights,
    isa,
    release_workspace,
    set_isa,
    set_threads,
    supported_isas,
    threads,
)
from tilefold._native import version as __version__
from tilefold._quantize import borrow, dequantize, join, pack, quantize
from tilefold._quantized import Quantized
from tilefold._recurrent import causal_convolution, gated_delta_rule, gated_rms_norm, mamba2_scan

__all__ = [
    "Activation",
    "Checkpoint",
    "Error",
    "Experts",
    "LayerInfo",
    "PackedWeights",
    "Problem",
    "QuantizeReport",
    "Quantized",
    "Router",
    "TensorInfo",
    "__version__",
    "accelerate_llama_cpp",
    "attention",
    "borrow",
    "causal_convolution",
    "dequantize",
    "gated_delta_rule",
    "gated_rms_norm",
    "grouped_matmul",
    "grouped_matmul_k",
    "isa",
    "join",
    "load_experts",
    "mamba2_scan",
    "matmul",
    "matmul_list",
    "pack",
    "quantize",
    "quantize_checkpoint",
    "release_workspace",
    "route",
    "set_isa",
    "set_threads",
    "supported_isas",
    "threads",
]


def __getattr__(name: str) -> ModuleType:
    """Imports the modules that have dependencies of their own on first use."""
    if name in ("cuda", "distributed", "npu", "torch", "transformers"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
