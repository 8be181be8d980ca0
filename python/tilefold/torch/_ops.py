"""The operators of `torch.ops.tilefold`.

A graph can carry only tensors and scalars, so packed weights travel as a handle: a tensor that
holds their key in a registry. Layers of one shape then share one compiled graph.
"""

import secrets
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

import tilefold
from tilefold._quantized import STORAGE, native_group

_registry: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def handle(weights: tilefold.PackedWeights | tilefold.Experts) -> Tensor:
    """A tensor that stands for `weights` in `torch.ops.tilefold`, and keeps them alive."""
    # Random, so that a handle that was saved in another process finds nothing here.
    key = secrets.randbits(63)
    _registry[key] = weights
    tensor = torch.tensor(key, device="cpu")
    tensor.__dict__["tilefold_weights"] = weights
    return tensor


def _resolve(weights: Tensor) -> Any:
    found = _registry.get(int(weights)) if weights.numel() == 1 else None
    if found is None:
        raise tilefold.Error("weights is not a tilefold.torch.handle of weights that still exist")
    return found


def format_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_unobserved(x: Tensor) -> bool:
    """Whether neither autograd nor a tracer is looking, so that a call on `x` needs no operator.

    The way through PyTorch's dispatcher takes as long as a small layer does on one token.
    """
    return not (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or type(x) is not Tensor
        or x.is_meta
        or torch.overrides.has_torch_function((x,))
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
    )


@custom_op("tilefold::matmul", mutates_args=())
def matmul(
    x: Tensor,
    weights: Tensor,
    columns: int,
    bias: Tensor | None = None,
    counts: Tensor | None = None,
    activation: str = "none",
    alpha: float = tilefold.Activation.alpha,
    limit: float = tilefold.Activation.limit,
    shift: float = tilefold.Activation.shift,
    input_format: str = "precise",
    scale_rule: str = "floor",
) -> Tensor:
    """`tilefold.matmul`, or with `counts` `grouped_matmul`, to `columns` values of x's type."""
    options: dict[str, Any] = {} if counts is None else {"counts": counts}
    result: Tensor = (tilefold.matmul if counts is None else tilefold.grouped_matmul)(
        x,
        _resolve(weights),
        bias=bias,
        activation=tilefold.Activation(activation, alpha, limit, shift),
        out_format=format_of(x.dtype),
        input_format=input_format,
        scale_rule=scale_rule,
        threads=torch.get_num_threads(),
        **options,
    )
    if result.shape[-1] != columns:
        raise tilefold.Error(f"matmul: columns is {columns}, but the result has {result.shape[-1]}")
    return result


@matmul.register_fake
def _(x: Tensor, weights: Tensor, columns: int, *options: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], columns))


@custom_op("tilefold::experts", mutates_args=())
def experts(x: Tensor, layer: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
    """Calls the `tilefold.Experts` that `layer` is a handle of."""
    result: Tensor = _resolve(layer)(x, expert_ids, expert_weights, threads=torch.get_num_threads())
    return result


@experts.register_fake
def _(x: Tensor, *others: Tensor) -> Tensor:
    return x.new_empty(x.shape)


@custom_op("tilefold::quantize", mutates_args=())
def quantize(
    x: Tensor, format: str, group: int | None = None, scale_rule: str = "floor"
) -> tuple[Tensor, Tensor]:
    """The data and the scales of `tilefold.quantize`."""
    threads = torch.get_num_threads()
    q = tilefold.quantize(x, format, group=group, scale_rule=scale_rule, threads=threads)
    return q.data, q.scales


@quantize.register_fake
def _(x: Tensor, format: str, group: int | None = None, *options: Any) -> tuple[Tensor, Tensor]:
    # Not `storage_shapes`, whose C++ would fix a symbolic K to its present value.
    *rows, k = x.shape
    span = native_group(format, group, "quantize: group") if format == "int8" else 32
    (data_type, *_), (scales_type, *_) = STORAGE[format]
    data_shape = (*rows, (k + 1) // 2 if format == "mxfp4" else k)
    scales_shape = (*rows, (k + span - 1) // span) if span else rows
    return (
        x.new_empty(data_shape, dtype=getattr(torch, data_type)),
        x.new_empty(scales_shape, dtype=getattr(torch, scales_type)),
    )


@custom_op("tilefold::dequantize", mutates_args=())
def dequantize(
    data: Tensor,
    scales: Tensor,
    format: str,
    k: int,
    group: int | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The values of `tilefold.Quantized(data, scales, format, group=group, k=k)`."""
    q = tilefold.Quantized(data, scales, format, group=group, k=k)
    result: Tensor = tilefold.dequantize(q, format_of(dtype), threads=torch.get_num_threads())
    return result


@dequantize.register_fake
def _(
    data: Tensor,
    scales: Tensor,
    format: str,
    k: int,
    group: int | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    return data.new_empty((*data.shape[:-1], k), dtype=dtype)
