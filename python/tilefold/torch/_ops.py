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
from tilefold._quantized import EXTRAS, STORAGE, native_group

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
    """The data and the scales of `tilefold.quantize`, for the formats that have no more."""
    if format in EXTRAS:
        raise tilefold.Error(f"quantize: {format} has a third array, so call tilefold.quantize")
    threads = torch.get_num_threads()
    q = tilefold.quantize(x, format, group=group, scale_rule=scale_rule, threads=threads)
    return q.data, q.scales


@quantize.register_fake
def _(x: Tensor, format: str, group: int | None = None, *options: Any) -> tuple[Tensor, Tensor]:
    # Not `arrays_of`, whose C++ would fix a symbolic K to its present value.
    *rows, k = x.shape
    storage = STORAGE[format]
    span = native_group(format, group, "quantize: group") or storage.span
    data_shape = (*rows, (k + storage.values_per_byte - 1) // storage.values_per_byte)
    scales_shape = (*rows, (k + span - 1) // span) if span else rows
    return (
        x.new_empty(data_shape, dtype=getattr(torch, storage.data[0])),
        x.new_empty(scales_shape, dtype=getattr(torch, storage.scales[0])),
    )


@custom_op("tilefold::dequantize", mutates_args=())
def dequantize(
    data: Tensor,
    scales: Tensor,
    format: str,
    k: int,
    group: int | None = None,
    dtype: torch.dtype = torch.float32,
    zero_points: Tensor | None = None,
    global_scale: Tensor | None = None,
) -> Tensor:
    """The values of the `tilefold.Quantized` that has these arguments."""
    q = tilefold.Quantized(
        data, scales, format, group=group, k=k, zero_points=zero_points, global_scale=global_scale
    )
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
    *extras: Tensor | None,
) -> Tensor:
    return data.new_empty((*data.shape[:-1], k), dtype=dtype)


@custom_op("tilefold::attention", mutates_args=())
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: int = 0,
    soft_cap: float = 0.0,
) -> Tensor:
    """`tilefold.attention`. In memory, the heads of each query's result lie together."""
    result: Tensor = tilefold.attention(
        query,
        key,
        value,
        mask=mask,
        bias=bias,
        sinks=sinks,
        scale=scale,
        causal=causal,
        window=window,
        soft_cap=soft_cap,
        out=_attention_result(query, key, value),
        threads=torch.get_num_threads(),
    )
    return result


@attention.register_fake
def _attention_result(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
    *batch, heads, queries, _ = query.shape
    return query.new_empty((*batch, queries, heads, value.shape[-1])).transpose(-3, -2)
