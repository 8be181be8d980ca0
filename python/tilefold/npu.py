"""torch_npu's quantized operators on CPU tensors, as a fast golden reference for Ascend kernels.

    from tilefold import npu
    expected = npu.npu_quant_matmul(x.cpu(), w.cpu(), scale.cpu(), output_dtype=torch.bfloat16)

The signatures are torch_npu's, and the arithmetic is Tilefold's. An option that is not supported
raises `tilefold.Error` with its name. Nothing here has been compared with an Ascend device.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import tilefold
from tilefold import _arrays
from tilefold import _npu_layouts as layouts
from tilefold._native import Error
from tilefold._npu_layouts import FLOATS, MX_FORMATS, DType, checked, format_of, from_nz, to_nz
from tilefold._quantized import MX_BLOCK, Quantized

__all__ = [
    "float4_e2m1fn_x2",
    "float8_e8m0fnu",
    "from_nz",
    "npu_dynamic_mx_quant",
    "npu_dynamic_quant",
    "npu_grouped_matmul",
    "npu_grouped_matmul_swiglu_quant",
    "npu_grouped_matmul_swiglu_quant_v2",
    "npu_quant_matmul",
    "to_nz",
]

#: As in torch_npu, for the `*_dtype` options of tensors that are held as uint8.
float4_e2m1fn_x2 = layouts.FLOAT4_E2M1
float8_e8m0fnu = layouts.FLOAT8_E8M0

_QUANTIZED = ("int8", *MX_FORMATS)
_ACTIVATIONS = {None: None, 0: None, 1: "relu", 2: "gelu_tanh", 5: "silu"}
_GROUP_LISTS = {None: "ends", 0: "ends", 1: "counts", 2: "pairs"}


def _refuse(operator: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None and not (isinstance(value, list | tuple) and not value):
            raise Error(f"{operator}: {name} is not supported")


def _require(operator: str, name: str, value: object, *supported: object) -> None:
    if value not in supported:
        choices = " or ".join(repr(each) for each in supported if each is not None)
        raise Error(f"{operator}: {name}={value!r} is not supported; it must be {choices}")


def _require_e8m0(operator: str, format: str, **dtypes: DType | None) -> None:
    for name, dtype in dtypes.items():
        if dtype is not None:
            format_of(dtype, f"{operator}: {name}", ("e8m0",) if format in MX_FORMATS else FLOATS)


def _operand_formats(x: DType, weight: DType, x_name: str, weight_name: str) -> tuple[str, str]:
    """Both are int8, both FP4 or both FP8."""
    format = format_of(x, x_name, _QUANTIZED)
    return format, format_of(weight, weight_name, MX_FORMATS[1:] if "fp8" in format else (format,))


def _to_int8(values: Tensor) -> Tensor:
    return values.round().clamp(-128, 127).to(torch.int8)


def npu_dynamic_quant(
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: DType | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """int8 values, and a float32 scale for each row.

    With `group_index`, the cumulative ends of groups of rows, `smooth_scales` has a row for each.
    """
    operator = "npu_dynamic_quant"
    format_of(torch.int8 if dst_type is None else dst_type, f"{operator}: dst_type", ("int8",))
    _require(operator, "quant_mode", quant_mode, "pertoken")
    _require(operator, "dst_type_max", dst_type_max, 0.0)
    x = checked(input, f"{operator}: input", 1)
    if group_index is not None:
        smooth = checked(smooth_scales, f"{operator}: smooth_scales", 2).float()
        ends = checked(group_index, f"{operator}: group_index", 1).flatten()
        counts = ends.diff(prepend=ends.new_zeros(1))
        if smooth.shape != (len(ends), x.shape[-1]):
            raise Error(f"{operator}: smooth_scales must be {(len(ends), x.shape[-1])}")
        if ends.is_floating_point() or (counts < 0).any() or counts.sum() != x.shape[:-1].numel():
            raise Error(f"{operator}: group_index must rise to the {x.shape[:-1].numel()} rows")
        x, smooth_scales = x * smooth.repeat_interleave(counts, 0).reshape(x.shape), None
    q = tilefold.quantize(x, "int8", smooth_scales=smooth_scales)
    return q.data, q.scales


def npu_dynamic_mx_quant(
    input: Tensor,
    *,
    axis: int = -1,
    round_mode: str = "rint",
    dst_type: DType = float4_e2m1fn_x2,
    block_size: int = MX_BLOCK,
    scale_alg: int | None = 0,
    dst_type_max: float = 0.0,
    max_low_bound: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """MX elements, and uint8 scales with `ceil(size / 64)` for `axis` and a last dimension of 2.

    FP4 comes as uint8, two to a byte along the last dimension whatever the axis.
    """
    operator = "npu_dynamic_mx_quant"
    format = format_of(dst_type, f"{operator}: dst_type", MX_FORMATS)
    _require(operator, "round_mode", round_mode, "rint")
    _require(operator, "block_size", block_size, MX_BLOCK)
    _require(operator, "scale_alg", scale_alg, 0, None)
    _require(operator, "dst_type_max", dst_type_max, 0.0)
    _require(operator, "max_low_bound", max_low_bound, 0.0)
    x = checked(input, f"{operator}: input", 1)
    if not -x.dim() <= axis < x.dim():
        raise Error(f"{operator}: axis is {axis}, and input is {tuple(x.shape)}")
    if format == "mxfp4" and x.shape[-1] % 2:
        raise Error(f"{operator}: FP4 needs an even last dimension, and input is {tuple(x.shape)}")
    return layouts.to_paired(tilefold.quantize(x.movedim(axis, -1), format), axis)


def _batched_matmul(a: Quantized, w: Quantized, bias: Tensor | None, out_format: str) -> Tensor:
    """The leading dimensions of `a`, of `w` and of a `[batch, 1, N]` bias broadcast."""
    if len(w.shape) == 2 and (bias is None or bias.dim() == 1):
        result: Tensor = tilefold.matmul(a, tilefold.pack(w), bias, out_format=out_format)
        return result
    leads = [a.shape[:-2], w.shape[:-2], () if bias is None else tuple(bias.shape[:-2])]
    try:
        batch = np.broadcast_shapes(*leads)
    except ValueError:
        raise Error(f"npu_quant_matmul: the batches of x1, x2 and bias are {leads}") from None
    out = torch.empty((*batch, a.shape[-2], w.shape[-2]), dtype=getattr(torch, out_format))
    for index in itertools.product(*map(range, batch)):
        in_a, in_w, in_bias = (
            tuple(i % size for i, size in zip(index[len(index) - len(lead) :], lead, strict=True))
            for lead in leads
        )
        row = None if bias is None else bias[in_bias].flatten()
        tilefold.matmul(a[in_a], tilefold.pack(w[in_w]), row, out=out[index])
    return out


def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: DType | None = None,
    x1_dtype: DType | None = None,
    x2_dtype: DType | None = None,
    pertoken_scale_dtype: DType | None = None,
    scale_dtype: DType | None = None,
    group_sizes: Sequence[int] | None = None,
    y_scale: Tensor | None = None,
) -> Tensor:
    """`x1 @ x2 * scale * pertoken_scale + bias`, for int8 or MX operands. `x2` is `[K, N]` or NZ.

    The result is int8 unless `output_dtype` says otherwise, and int32 gives the raw sums. With no
    `pertoken_scale` and a float16 or int8 result, `scale` keeps its top 19 bits, as on the device,
    and `offset` is rounded to an integer in [-256, 255].
    """
    operator = "npu_quant_matmul"
    _refuse(operator, y_scale=y_scale)
    x1, x2 = checked(x1, f"{operator}: x1", 2), checked(x2, f"{operator}: x2", 2)
    scale = checked(scale, f"{operator}: scale", 1)
    format, weight_format = _operand_formats(
        x1_dtype or x1.dtype, x2_dtype or x2.dtype, f"{operator}: x1", f"{operator}: x2"
    )
    _require_e8m0(
        operator, format, scale_dtype=scale_dtype, pertoken_scale_dtype=pertoken_scale_dtype
    )
    is_int8 = format == "int8"
    if group_sizes is not None:
        blocks = [[0, 0, 0]] if is_int8 else [[1, 1, MX_BLOCK], [0, 0, MX_BLOCK], [0, 0, 0]]
        _require(operator, "group_sizes", list(group_sizes), *blocks)
    out_format = format_of(
        torch.int8 if output_dtype is None else output_dtype,
        f"{operator}: output_dtype",
        (*FLOATS, "int8", "int32") if is_int8 else FLOATS,
    )
    if out_format != "int8":
        _refuse(f"{operator} to {out_format}", offset=offset)
    if out_format == "int32":
        _refuse(f"{operator} to int32", pertoken_scale=pertoken_scale)
    if pertoken_scale is None and out_format in ("float16", "int8"):
        scale = layouts.top_19_bits(scale)

    a = layouts.activations(x1, format, pertoken_scale, f"{operator}: pertoken_scale")
    w = layouts.weights(
        x2, weight_format, scale, a.shape[-1], f"{operator}: x2", f"{operator}: scale"
    )
    bias = None if bias is None else checked(bias, f"{operator}: bias", 1)
    if out_format != "int8":
        return _batched_matmul(a, w, bias, out_format)
    offset = torch.zeros(1) if offset is None else checked(offset, f"{operator}: offset")
    if offset.shape not in ((1,), (w.shape[-2],)):
        raise Error(f"{operator}: offset is {tuple(offset.shape)}, and N is {w.shape[-2]}")
    return _to_int8(_batched_matmul(a, w, bias, "float32") + offset.round().clamp(-256, 255))


def _tensor_list(values: object, name: str, length: int | None = None) -> list[Any]:
    """A list of tensors. With `length` it may be absent, which gives that many None."""
    if length is not None and (values is None or (isinstance(values, list | tuple) and not values)):
        return [None] * length
    if not isinstance(values, list | tuple) or not values:
        raise Error(f"{name} must be a list of tensors")
    if length is not None and len(values) != length:
        raise Error(f"{name} has {len(values)} tensors, and must have {length}")
    return [checked(each, f"{name}[{i}]", 1 if length else 2) for i, each in enumerate(values)]


def _group_list(operator: str, group_list: object, group_list_type: int | None) -> dict[str, Any]:
    """As the keyword that `grouped_matmul` takes."""
    _require(operator, "group_list_type", group_list_type, *_GROUP_LISTS)
    if group_list is None:
        raise Error(f"{operator}: group_list is required")
    return {_GROUP_LISTS[group_list_type]: _arrays.integers(group_list, f"{operator}: group_list")}


def _group_sizes(groups: dict[str, Any]) -> list[int]:
    ((kind, values),) = groups.items()
    if kind == "ends":
        return [end - begin for begin, end in itertools.pairwise([0, *values.tolist()])]
    return list(values.reshape(-1, 2)[:, 1] if kind == "pairs" else values)


def npu_grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    bias: Sequence[Tensor] | None = None,
    scale: Sequence[Tensor] | None = None,
    offset: Sequence[Tensor] | None = None,
    antiquant_scale: Sequence[Tensor] | None = None,
    antiquant_offset: Sequence[Tensor] | None = None,
    per_token_scale: Sequence[Tensor] | None = None,
    group_list: Tensor | Sequence[int] | None = None,
    activation_input: Sequence[Tensor] | None = None,
    activation_quant_scale: Sequence[Tensor] | None = None,
    activation_quant_offset: Sequence[Tensor] | None = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    act_type: int | None = 0,
    tuning_config: Sequence[int] | None = None,
    output_dtype: DType | None = None,
    x_dtype: DType | None = None,
    weight_dtype: DType | None = None,
    scale_dtype: DType | None = None,
    per_token_scale_dtype: DType | None = None,
) -> list[Tensor]:
    """Multiplies groups of float, int8 or MX operands.

    One `x` is cut by `group_list`, along M (`group_type` 0) or, for floats, along K (2). Several
    meet the tensors of `weight` in turn. `split_item` 0 or 1 gives a result for each group, and 2
    or 3 a single one, whose rows past the last group are zero. `tuning_config` is a hint to the
    device, and changes nothing.
    """
    operator = "npu_grouped_matmul"
    _refuse(
        operator,
        offset=offset,
        antiquant_scale=antiquant_scale,
        antiquant_offset=antiquant_offset,
        activation_input=activation_input,
        activation_quant_scale=activation_quant_scale,
        activation_quant_offset=activation_quant_offset,
    )
    _require(operator, "split_item", split_item, 0, 1, 2, 3, None)
    _require(operator, "group_type", group_type, -1, 0, 2, None)
    _require(operator, "act_type", act_type, *_ACTIVATIONS)
    xs, ws = _tensor_list(x, f"{operator}: x"), _tensor_list(weight, f"{operator}: weight")
    format = format_of(x_dtype or xs[0].dtype, f"{operator}: x", (*FLOATS, *_QUANTIZED))
    _require_e8m0(
        operator, format, scale_dtype=scale_dtype, per_token_scale_dtype=per_token_scale_dtype
    )
    out_format = format_of(
        output_dtype or x_dtype or xs[0].dtype,
        f"{operator}: output_dtype",
        (*FLOATS, "int8", "int32") if format == "int8" else FLOATS,
    )
    if format in FLOATS:
        _refuse(f"{operator} of floats", scale=scale, per_token_scale=per_token_scale)
        for each in (*xs, *ws):
            format_of(each.dtype, f"{operator}: an x or a weight", (format,))
        rows, matrices = xs, [each.mT for each in ws]
    else:
        _require(f"{operator} of {format}", "group_type", group_type, -1, 0, None)
        if out_format != "int32" and scale is None:
            raise Error(f"{operator}: {format} operands need scale for a result of {out_format}")
        rows, matrices = _quantized_lists(xs, ws, per_token_scale, scale, x_dtype, weight_dtype)

    biases = _tensor_list(bias, f"{operator}: bias", len(ws))
    options: dict[str, Any] = {
        "activation": _ACTIVATIONS[act_type],
        "out_format": "float32" if out_format == "int8" else out_format,
    }
    if len(xs) > 1 or group_type == -1 or (group_list is None and group_type is None):
        if len(xs) != len(ws) or group_type == 2:
            raise Error(f"{operator}: {len(xs)} of x cannot meet {len(ws)} of weight in turn")
        if group_list is not None:
            sizes = _group_sizes(_group_list(operator, group_list, group_list_type))
            if sizes != [each.shape[0] for each in xs] or group_list_type == 2:
                raise Error(f"{operator}: group_list does not give the rows of each x in turn")
        results = tilefold.matmul_list(
            tilefold.Problem(a, tilefold.pack(w), b, **options)
            for a, w, b in zip(rows, matrices, biases, strict=True)
        )
        if split_item in (2, 3):
            if len({each.shape[1:] for each in results}) > 1:
                raise Error(f"{operator}: split_item={split_item} needs one N for every weight")
            results = [torch.cat(results)]
    else:
        groups = _group_list(operator, group_list, group_list_type)
        if group_type == 2:
            _require(f"{operator} along K", "group_list_type", group_list_type, 0, 1, None)
        multiply = tilefold.grouped_matmul_k if group_type == 2 else tilefold.grouped_matmul
        if len({None if each is None else each.shape for each in biases}) > 1:
            raise Error(f"{operator}: the tensors of bias differ in shape")
        options["bias"] = biases[0] if len(ws) == 1 or biases[0] is None else torch.stack(biases)
        packed = tilefold.pack(matrices[0] if len(ws) == 1 else matrices)
        results = [multiply(rows[0], packed, **groups, **options)]
        if split_item not in (2, 3) and group_type != 2:
            sizes = _group_sizes(groups)
            results = list(results[0][: sum(sizes)].split(sizes))
    return [_to_int8(each) for each in results] if out_format == "int8" else results


def _quantized_lists(
    xs: list[Tensor],
    ws: list[Tensor],
    x_scales: Sequence[Tensor] | None,
    w_scales: Sequence[Tensor] | None,
    x_dtype: DType | None,
    weight_dtype: DType | None,
    names: tuple[str, str, str] = ("npu_grouped_matmul", "per_token_scale", "scale"),
) -> tuple[list[Any], list[Any]]:
    """`names` are those of the operator and of the two lists of scales."""
    operator = names[0]
    x_name, w_name = (f"{operator}: {name}" for name in names[1:])
    format, weight_format = _operand_formats(
        x_dtype or xs[0].dtype, weight_dtype or ws[0].dtype, f"{operator}: x", f"{operator}: weight"
    )
    rows = [
        layouts.activations(each, format, scale, x_name)
        for each, scale in zip(xs, _tensor_list(x_scales, x_name, len(xs)), strict=True)
    ]
    return rows, [
        layouts.weights(each, weight_format, scale, a.shape[-1], f"{operator}: weight", w_name)
        for each, scale, a in zip(
            ws, _tensor_list(w_scales, w_name, len(ws)), itertools.cycle(rows)
        )
    ]


def _swiglu_quant(
    operator: str,
    operands: tuple[Tensor, Tensor, Tensor, Tensor],
    groups: dict[str, Any],
    out_format: str = "int8",
    x_dtype: DType | None = None,
    weight_dtype: DType | None = None,
) -> tuple[Tensor, Tensor]:
    x, weight, x_scale, weight_scale = operands
    (a,), (w,) = _quantized_lists(
        [checked(x, f"{operator}: x", 2)],
        [checked(weight, f"{operator}: weight", 3)],
        [x_scale],
        [weight_scale],
        x_dtype,
        weight_dtype,
        (operator, "x_scale", "weight_scale"),
    )
    packed = tilefold.pack(w, gated="halves")
    q = tilefold.grouped_matmul(a, packed, **groups, activation="swiglu", out_format=out_format)
    return (q.data, q.scales) if out_format == "int8" else layouts.to_paired(q)


def npu_grouped_matmul_swiglu_quant(
    x: Tensor,
    weight: Tensor,
    group_list: Tensor,
    weight_scale: Tensor,
    x_scale: Tensor,
    *,
    bias: Tensor | None = None,
    offset: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`silu(first half of N) * second half` for each group, quantized to int8 per row.

    `weight` is int8 `[E, K, N]` or NZ, and `group_list` holds cumulative ends. Returns the values,
    their scales, and an offset that is always zero. Rows past the last group are zero.
    """
    operator = "npu_grouped_matmul_swiglu_quant"
    _refuse(operator, bias=bias, offset=offset)
    format_of(checked(x, f"{operator}: x").dtype, f"{operator}: x", ("int8",))
    groups = _group_list(operator, group_list, 0)
    return *_swiglu_quant(operator, (x, weight, x_scale, weight_scale), groups), torch.zeros(())


def npu_grouped_matmul_swiglu_quant_v2(
    x: Tensor,
    weight: Sequence[Tensor],
    weight_scale: Sequence[Tensor],
    x_scale: Tensor,
    group_list: Tensor,
    *,
    smooth_scale: Tensor | None = None,
    weight_assist_matrix: Sequence[Tensor] | None = None,
    bias: Tensor | None = None,
    dequant_mode: int | None = 0,
    dequant_dtype: DType | None = 0,
    quant_mode: int | None = 0,
    quant_dtype: DType | None = 1,
    group_list_type: int | None = 0,
    tuning_config: Sequence[int] | None = None,
    x_dtype: DType | None = None,
    weight_dtype: DType | None = None,
    weight_scale_dtype: DType | None = None,
    x_scale_dtype: DType | None = None,
) -> tuple[Tensor, Tensor]:
    """The same with lists of one weight, and with MX operands or results under the modes 2."""
    operator = "npu_grouped_matmul_swiglu_quant_v2"
    _refuse(
        operator, smooth_scale=smooth_scale, weight_assist_matrix=weight_assist_matrix, bias=bias
    )
    format = format_of(x_dtype or checked(x, f"{operator}: x").dtype, f"{operator}: x", _QUANTIZED)
    _require_e8m0(
        operator, format, weight_scale_dtype=weight_scale_dtype, x_scale_dtype=x_scale_dtype
    )
    _require(
        f"{operator} of {format}", "dequant_mode", dequant_mode or 0, 0 if format == "int8" else 2
    )
    format_of(dequant_dtype or torch.float32, f"{operator}: dequant_dtype", ("float32",))
    _require(operator, "quant_mode", quant_mode, 0, 2, None)
    _require(operator, "group_list_type", group_list_type, 0, 1, None)
    out_format = format_of(
        quant_dtype or torch.int8,
        f"{operator}: quant_dtype",
        MX_FORMATS if quant_mode else ("int8",),
    )
    (w,) = _tensor_list(weight, f"{operator}: weight", 1)
    (w_scale,) = _tensor_list(weight_scale, f"{operator}: weight_scale", 1)
    groups = _group_list(operator, group_list, group_list_type)
    return _swiglu_quant(
        operator, (x, w, x_scale, w_scale), groups, out_format, x_dtype, weight_dtype
    )
