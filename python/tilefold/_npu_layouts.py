"""torch_npu's types and layouts, turned into ours and back.

`name` is always what an error calls the argument, such as "npu_quant_matmul: x2".
"""

import itertools
from typing import TypeAlias

import torch
from torch import Tensor

from tilefold._native import Error
from tilefold._quantized import MX_BLOCK, Quantized

#: A torch.dtype, or the number by which torch_npu knows a type.
DType: TypeAlias = torch.dtype | int

FLOAT8_E8M0 = 293
FLOAT4_E2M1 = 296
FLOATS = ("float32", "bfloat16", "float16")
MX_FORMATS = ("mxfp4", "mxfp8_e4m3", "mxfp8_e5m2")

_NZ_ROWS, _NZ_COLUMNS = 16, 32
_FORMATS: dict[str | int, str] = {
    **{name: name for name in (*FLOATS, "int8", "int32")},
    **{1: "int8", 3: "int32", 5: "float16", 6: "float32", 15: "bfloat16"},
    **dict.fromkeys(("float4_e2m1fn_x2", FLOAT4_E2M1), "mxfp4"),
    **dict.fromkeys(("float8_e4m3fn", 24, 292), "mxfp8_e4m3"),
    **dict.fromkeys(("float8_e5m2", 23, 291), "mxfp8_e5m2"),
    **dict.fromkeys(("float8_e8m0fnu", FLOAT8_E8M0), "e8m0"),
}
_FP8_TYPES = {"mxfp8_e4m3": torch.float8_e4m3fn, "mxfp8_e5m2": torch.float8_e5m2}


def format_of(dtype: DType, name: str, allowed: tuple[str, ...]) -> str:
    """Our name for a type, which must be one of `allowed`."""
    key = dtype if isinstance(dtype, int) else str(dtype).removeprefix("torch.")
    if _FORMATS.get(key) not in allowed:
        raise Error(f"{name} of {dtype} is not supported; it must be {' or '.join(allowed)}")
    return _FORMATS[key]


def checked(value: object, name: str, least_dims: int = 0) -> Tensor:
    """`value`, if it is a CPU tensor with enough dimensions."""
    if not isinstance(value, Tensor):
        raise Error(f"{name} must be a tensor, not {type(value).__name__}")
    if not value.is_cpu:
        raise Error(f"{name} is on {value.device}, and must be on the CPU")
    if value.dim() < least_dims:
        raise Error(f"{name} is {tuple(value.shape)}, and needs at least {least_dims} dimensions")
    return value.detach()


def _pieces(size: int, step: int) -> int:
    return -(-size // step)


def _nz_shape(rows: int, columns: int) -> tuple[int, ...]:
    return _pieces(columns, _NZ_COLUMNS), _pieces(rows, _NZ_ROWS), _NZ_ROWS, _NZ_COLUMNS


def to_nz(matrix: Tensor) -> Tensor:
    """int8 `[..., R, C]` as `[..., ceil(C / 32), ceil(R / 16), 16, 32]`, padded with zeros."""
    matrix = checked(matrix, "to_nz: matrix", 2)
    format_of(matrix.dtype, "to_nz: matrix", ("int8",))
    *lead, rows, columns = matrix.shape
    across, down, _, _ = _nz_shape(rows, columns)
    padded = torch.nn.functional.pad(matrix, (0, -columns % _NZ_COLUMNS, 0, -rows % _NZ_ROWS))
    return padded.reshape(*lead, down, _NZ_ROWS, across, _NZ_COLUMNS).movedim(-2, -4).contiguous()


def from_nz(nz: Tensor, rows: int, columns: int) -> Tensor:
    """The `[..., rows, columns]` matrix that `to_nz` laid out."""
    nz = checked(nz, "from_nz: nz")
    if nz.shape[-4:] != _nz_shape(rows, columns):
        raise Error(
            f"{rows} rows and {columns} columns in NZ are {_nz_shape(rows, columns)}, "
            f"not {tuple(nz.shape[-4:])}"
        )
    return nz.movedim(-4, -2).flatten(-2).flatten(-3, -2)[..., :rows, :columns]


def is_nz(weight: Tensor, k: int, n: int | None) -> bool:
    """Whether `weight` has the shape of `[..., k, n]` in NZ. Without `n`, k = 16 means ND."""
    if weight.dim() < 4 or weight.shape[-2:] != (_NZ_ROWS, _NZ_COLUMNS):
        return False
    return k != _NZ_ROWS or (n is not None and weight.shape[-4:] == _nz_shape(k, n))


def _unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack((packed & 15, packed >> 4), -1).flatten(-2)


def _pack_nibbles(codes: Tensor) -> Tensor:
    codes = torch.nn.functional.pad(codes, (0, codes.shape[-1] % 2))
    return codes[..., 0::2] | codes[..., 1::2] << 4


def to_paired(q: Quantized, axis: int = -1) -> tuple[Tensor, Tensor]:
    """The elements and paired scales of `q`, whose last dimension was `axis` of the original."""
    axis %= len(q.shape)
    if q.format != "mxfp4":
        data = q.data.view(_FP8_TYPES[q.format]).movedim(-1, axis)
    elif axis == len(q.shape) - 1:
        data = q.data
    else:
        data = _pack_nibbles(_unpack_nibbles(q.data)[..., : q.shape[-1]].movedim(-1, axis))
    scales = torch.nn.functional.pad(q.scales, (0, q.scales.shape[-1] % 2))
    pairs = scales.reshape(*scales.shape[:-1], scales.shape[-1] // 2, 2)
    return data.contiguous(), pairs.movedim(-2, axis).contiguous()


def _bytes(tensor: Tensor, name: str) -> Tensor:
    if tensor.element_size() != 1:
        raise Error(f"{name} is {tensor.dtype}, and MX data and scales have one byte an element")
    return tensor.view(torch.uint8)


def _from_paired(data: Tensor, pairs: Tensor, format: str, k: int, name: str) -> Quantized:
    wanted = (*data.shape[:-1], _pieces(k, 2 * MX_BLOCK), 2)
    if pairs.shape != wanted:
        raise Error(f"{name} must hold a pair for each 64 of K = {k}, for each of {wanted[:-2]}")
    return Quantized(
        data, _bytes(pairs, name).flatten(-2)[..., : _pieces(k, MX_BLOCK)], format, k=k
    )


def _float_scales(scale: Tensor, shape: tuple[int, ...], name: str) -> Tensor:
    if scale.dtype == torch.int64:
        # What npu_trans_quant_param makes: float32 bits, an offset above them, and bit 46 set.
        if (scale & ~(0xFFFFFFFF | 1 << 46)).any():
            raise Error(f"{name} has an offset packed into it, which is not supported")
        scale = top_19_bits(scale.to(torch.int32).view(torch.float32))
    format_of(scale.dtype, name, FLOATS)
    try:
        return scale.float().expand(shape)
    except RuntimeError:
        raise Error(f"{name} is {tuple(scale.shape)}, and must broadcast to {shape}") from None


def top_19_bits(scale: Tensor) -> Tensor:
    """What FIXPIPE keeps of a float32 scale. Any other type has no more bits than that."""
    if scale.dtype != torch.float32:
        return scale
    return (scale.view(torch.int32) & -(1 << 13)).view(torch.float32)


def activations(x: Tensor, format: str, scale: Tensor | None, scale_name: str) -> Quantized:
    """`x` is `[..., M, K]`, and `scale` is `[M]` for int8 or `[..., M, ceil(K / 64), 2]` for MX."""
    if format == "int8":
        scale = torch.ones(()) if scale is None else checked(scale, scale_name)
        return Quantized(x, _float_scales(scale, tuple(x.shape[:-1]), scale_name), format)
    data, scale = _bytes(x, "x"), checked(scale, scale_name, 3)
    k = data.shape[-1]
    if format == "mxfp4" and data.stride(-2) == 1 and 2 * data.shape[-2] == scale.shape[-3] > 0:
        # The transpose of a [K, M] tensor, whose nibbles pair up along M.
        data = _pack_nibbles(_unpack_nibbles(data.mT).mT)
    elif format == "mxfp4":
        k *= 2
    return _from_paired(data, scale, format, k, scale_name)


def _transposed(weight: Tensor) -> Tensor:
    """With K contiguous, which packs faster. PyTorch copies in blocks only a matrix at a time."""
    if weight.stride(-2) == 1:
        return weight.mT
    result = weight.new_empty(weight.mT.shape)
    for index in itertools.product(*map(range, weight.shape[:-2])):
        result[index].copy_(weight[index].mT)
    return result


def weights(
    weight: Tensor, format: str, scale: Tensor | None, k: int, name: str, scale_name: str
) -> Quantized:
    """`weight` is `[..., K, N]`, or the same in NZ, and the result is `[..., N, K]`."""
    if format == "int8":
        scale = torch.ones(1) if scale is None else checked(scale, scale_name, 1)
        n = scale.shape[-1] if scale.shape[-1] > 1 else None
        if is_nz(weight, k, n):
            weight = from_nz(weight, k, n or weight.shape[-4] * _NZ_COLUMNS)
        data = _transposed(weight)
    else:
        scale = checked(scale, scale_name, 3).transpose(-3, -2)
        data = _transposed(_bytes(weight, name))
        if format == "mxfp4" and data.shape[-2] != scale.shape[-3]:
            # The nibbles pair up along N, unless the tensor is the transpose of an [N, K] one.
            data = _pack_nibbles(_unpack_nibbles(data.mT).mT)
    if data.shape[-1] != (_pieces(k, 2) if format == "mxfp4" else k):
        raise Error(f"{name} is {tuple(weight.shape)}, and must be [..., K, N] with K = {k}")
    if format == "int8":
        return Quantized(data, _float_scales(scale, tuple(data.shape[:-1]), scale_name), format)
    return _from_paired(data, scale, format, k, scale_name)
