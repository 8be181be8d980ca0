"""Calls that go straight to C++.

The way through PyTorch's dispatcher takes as long as a small layer does on one token, and so do the
checks and conversions that `tilefold.matmul` makes for any kind of array.
"""

import torch
from torch import Tensor, nn

from tilefold import _native

to_dlpack = torch._C._to_dlpack
_FLOATS = frozenset({torch.float32, torch.bfloat16, torch.float16})


def is_traced() -> bool:
    """Whether something records PyTorch's operators, and would miss a direct call."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def is_unobserved() -> bool:
    """Whether autograd and function modes are not looking either."""
    return not (
        is_traced() or torch.is_grad_enabled() or torch._C._is_torch_function_mode_enabled()
    )


def holds_floats(x: object) -> bool:
    """Whether `x` is a tensor whose host memory holds its values, in a type that Tilefold has."""
    return (
        (type(x) is Tensor or type(x) is nn.Parameter)
        and x.dtype in _FLOATS
        and x.is_cpu
        and x.layout is torch.strided
        and not (x.is_nested or x.is_neg())
    )


def capsule(x: Tensor | None) -> object:
    return None if x is None else to_dlpack(x)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    sinks: Tensor | None,
    scale: float | None,
    causal: bool,
    soft_cap: float,
) -> Tensor:
    """`tilefold.attention`, with the heads of each query together: `[B, Q, H, Dv]`."""
    batch, heads, queries, _ = query.shape
    out = query.new_empty((batch, queries, heads, value.shape[-1]))
    _native.attention(
        to_dlpack(query),
        to_dlpack(key),
        to_dlpack(value),
        to_dlpack(out.transpose(1, 2)),
        capsule(mask),
        capsule(bias),
        capsule(sinks),
        scale,
        causal,
        0,
        soft_cap,
        torch.get_num_threads(),
    )
    return out


def float_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`torch.nn.functional.linear`, with the same bits for a row in any batch."""
    out = x.new_empty((*x.shape[:-1], weight.shape[0]))
    rows = to_dlpack(x.contiguous())
    _native.float_linear(
        rows, to_dlpack(weight), capsule(bias), to_dlpack(out), torch.get_num_threads()
    )
    return out


def pointwise(function: str, x: Tensor) -> Tensor:
    """`sigmoid`, `silu`, `gelu`, `gelu_tanh` or `softplus`, with the same bits in any place."""
    if x.ndim > 1 and x.stride(-2) == 1 < x.stride(-1):
        return pointwise(function, x.mT).mT
    x = x.contiguous()
    out = torch.empty_like(x)
    _native.pointwise(function, to_dlpack(x), to_dlpack(out), torch.get_num_threads())
    return out


def rms_norm(x: Tensor, weight: Tensor, shift: float, epsilon: float) -> Tensor:
    """`x / sqrt(mean(x * x) + epsilon) * (weight + shift)` in one pass."""
    x = x.contiguous()
    out = torch.empty_like(x)
    _native.rms_norm(
        to_dlpack(x), to_dlpack(weight), shift, epsilon, to_dlpack(out), torch.get_num_threads()
    )
    return out


def rotate_halves(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor] | None:
    """Rotary embeddings on `[B, H, T, D]`, or None unless all is float32 with contiguous rows."""
    results = torch.empty_like(q), torch.empty_like(k)
    for x, out in zip((q, k), results, strict=True):
        if not _native.rotate_halves(to_dlpack(x), to_dlpack(cos), to_dlpack(sin), to_dlpack(out)):
            return None
    return results
