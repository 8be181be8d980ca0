"""Quantized arrays."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilefold import _arrays, _native
from tilefold._arrays import Array
from tilefold._devices import device_of
from tilefold._host import Device
from tilefold._native import BLOCKS, Error
from tilefold._views import Input, operand_of, to_floats

MX_BLOCK = 32


class Storage(NamedTuple):
    """The arrays of a quantized format. Of the types that each may have, the first is ours."""

    data: tuple[str, ...]
    scales: tuple[str, ...]
    values_per_byte: int = 1
    #: The values that share a scale, or 0 where the caller chooses.
    span: int = 0


_FP4, _E4M3 = ("uint8", "float4_e2m1fn_x2"), ("uint8", "float8_e4m3fn")
_E8M0 = ("uint8", "float8_e8m0fnu")
STORAGE = {
    "int8": Storage(("int8",), ("float32",)),
    "int4": Storage(("uint8",), ("float32",), 2),
    "uint4": Storage(("uint8",), ("float32",), 2),
    "fp8_e4m3": Storage(_E4M3, ("float32",)),
    "mxfp4": Storage(_FP4, _E8M0, 2, MX_BLOCK),
    "mxfp8_e4m3": Storage(_E4M3, _E8M0, 1, MX_BLOCK),
    "mxfp8_e5m2": Storage(("uint8", "float8_e5m2"), _E8M0, 1, MX_BLOCK),
    "nvfp4": Storage(_FP4, _E4M3, 2, 16),
}
#: The formats that have a choice of group size.
GROUPED = tuple(format for format, storage in STORAGE.items() if not storage.span)
#: The name and the type of a third array, which C++ calls the extras.
EXTRAS = {
    "uint4": ("zero_points", "uint8"),
    "nvfp4": ("global_scale", "float32"),
    "ggml_nvfp4": ("global_scale", "float32"),
}


def native_group(format: str, group: int | None, name: str) -> int:
    """A group size as C++ takes it: 0 unless the format has a choice of it."""
    if format not in GROUPED:
        if group is None or (format in STORAGE and group == STORAGE[format].span):
            return 0
        raise Error(
            f"{name} is {group}, but only {', '.join(GROUPED)} have a choice of group size, "
            f"not {format}"
        )
    if group is not None and not 0 < operator.index(group) < 2**63:
        raise Error(f"{name} must be positive, or None for one scale per row, not {group}")
    return int(group or 0)


def arrays_of(format: str, shape: tuple[int, ...], group: int) -> list[tuple[tuple[int, ...], str]]:
    """The shape and type of the data, the scales and any extras. `group` is from `native_group`."""
    rows = shape[:-1]
    elements, count = _native.row_sizes(format, shape[-1], group)
    storage = STORAGE.get(format, Storage(("uint8",), ("uint8",)))
    scales = rows if format in GROUPED and not group else (*rows, count)
    arrays = [((*rows, elements), storage.data[0]), (scales, storage.scales[0])]
    if format in EXTRAS:
        arrays.append((scales if format == "uint4" else rows, EXTRAS[format][1]))
    return arrays


def assemble(format: str, arrays: Sequence[Array | None], group: int | None, k: int) -> "Quantized":
    """A Quantized of arrays in the order of `arrays_of`."""
    extras = {EXTRAS[format][0]: arrays[2]} if format in EXTRAS else {}
    scales = None if format in BLOCKS else arrays[1]
    return Quantized(arrays[0], scales, format, group=group, k=k, **extras)


class Quantized:
    """Quantized values of shape `[..., K]`, in arrays which are wrapped and never copied.

    ============  ===========================  ============================================
    format        data                         scales
    ============  ===========================  ============================================
    int8          int8 `[..., K]`              float32 `[...]`, or `[..., ceil(K / group)]`
    int4, uint4   uint8 `[..., ceil(K / 2)]`   as int8, with a multiple of 32 as `group`
    fp8_e4m3      uint8 `[..., K]`             as int8
    mxfp4         uint8 `[..., ceil(K / 2)]`   uint8 `[..., ceil(K / 32)]`, as E8M0
    mxfp8_*       uint8 `[..., K]`             uint8 `[..., ceil(K / 32)]`, as E8M0
    nvfp4         uint8 `[..., ceil(K / 2)]`   uint8 `[..., ceil(K / 16)]`, as E4M3
    ggml's types  uint8 `[..., row bytes]`     None
    ============  ===========================  ============================================

    The matching float8 and packed float4 types will do for uint8, and `[..., 1]` for `[...]`.
    4-bit formats have the even element in the low nibble, and need `k` when K is odd. int4 holds
    each value plus 8. ggml's types, such as `q4_k`, are whole blocks, as a GGUF file holds them.
    Only int8 and the MX formats can be activations; the others are weights for `pack`, and
    some of ggml's types are caches for `attention`.

    Args:
        zero_points: For uint4, uint8 in the shape of `scales`. A value is `(q - z) * scale`.
        global_scale: For nvfp4 and ggml_nvfp4, a number, or float32 `[...]` in which any size may
            be 1. It multiplies, as ModelOpt's `weight_scale_2` does; compressed-tensors stores its
            reciprocal. The default is 1.
    """

    __slots__ = ("_data", "_extras", "_format", "_group", "_scales", "_shape")

    def __init__(
        self,
        data: Array,
        scales: Array | None,
        format: str,
        *,
        group: int | None = None,
        k: int | None = None,
        zero_points: Array | None = None,
        global_scale: Array | float | None = None,
    ) -> None:
        if format not in (known := (*STORAGE, *BLOCKS)):
            raise Error(f"Quantized: format is {format!r}; expected one of {', '.join(known)}")
        self._data, self._scales, self._format = data, scales, format
        self._group = native_group(format, group, "Quantized: group")
        if format in BLOCKS:
            self._shape = _shape_of_blocks(data, scales, format, k)
        else:
            self._shape = _shape_of_codes(data, scales, format, self._group, k)
        given = {"zero_points": zero_points, "global_scale": global_scale}
        self._extras: Array | None = given.pop(EXTRAS[format][0]) if format in EXTRAS else None
        for name, value in given.items():
            if value is not None:
                raise Error(f"Quantized: {format} has no {name}")
        if format == "uint4":
            _check_zero_points(zero_points, scales)
        elif global_scale is not None:
            self._extras = _for_each_row(global_scale, format, self._shape[:-1])

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        # What release 0.1.0 has pickled has no extras.
        for name, value in {"_extras": None, **state[1]}.items():
            setattr(self, name, value)

    @property
    def data(self) -> Array:
        """The elements."""
        return self._data

    @property
    def scales(self) -> Array:
        """float32 factors, bytes of E8M0 (`2 ** (byte - 127)`) or of E4M3, or None."""
        return self._scales

    @property
    def zero_points(self) -> Array | None:
        """Those of uint4, and otherwise None."""
        return self._extras if self._format == "uint4" else None

    @property
    def global_scale(self) -> Array | None:
        """NVFP4's factor for each row, as `[...]`. None means 1."""
        return None if self._format == "uint4" else self._extras

    @property
    def format(self) -> str:
        """As given, such as `int8` or `mxfp4`."""
        return self._format

    @property
    def group(self) -> int | None:
        """The values that share one of `scales`, or None for a whole row."""
        return (
            (self._group or STORAGE[self._format].span or None) if self._format in STORAGE else None
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values, which for 4 bits and ggml's types is not that of `data`."""
        return self._shape

    @property
    def is_cuda(self) -> bool:
        """Whether the arrays are on a GPU."""
        return getattr(self._data, "is_cuda", False) is True

    @property
    def device(self) -> object:
        """The `device` of the arrays, or `"cpu"` if they have none."""
        return getattr(self._data, "device", "cpu")

    def dequantize(self, out_format: str | None = None, *, out: Array | None = None) -> Array:
        """The values, `element * scale`, as float32 or as `out_format`."""
        device = device_of(self)
        return to_floats(device, self._lower(device, "dequantize: q"), out_format, out)

    def _lower(
        self, device: Device, name: str, flat: bool = False, writable: bool = False
    ) -> Input:
        if writable and self._format in EXTRAS and self._extras is None:
            raise Error(f"{name} has no global_scale to fill")
        held = [
            None if each is None else device.borrow(each, name, writable)[0]
            for each in (self._data, self._scales, self._extras)
        ]
        operand = operand_of(
            device, self._format, held, self._shape[-1], self._group, name, flat, writable
        )
        return Input(operand, self._format, self._shape, self._data)

    def __getitem__(self, index: Any) -> "Quantized":
        """Indexes the leading dimensions. Rows stay whole."""
        parts = index if isinstance(index, tuple) else (index,)
        if len(parts) >= len(self._shape) or any(part is Ellipsis for part in parts):
            raise Error(f"Quantized: only the leading dimensions of {self._shape} can be indexed")
        arrays = [
            None if each is None else each[(*parts, ...)]
            for each in (self._data, self._scales, self._extras)
        ]
        return assemble(self._format, arrays, self.group, self._shape[-1])

    def __repr__(self) -> str:
        return f"Quantized(format={self._format!r}, shape={self._shape}, group={self.group})"


def _shape_of_codes(
    data: Array, scales: Array, format: str, group: int, k: int | None
) -> tuple[int, ...]:
    storage = STORAGE[format]
    data_shape = _checked_shape(data, "data", format, storage.data)
    scales_shape = _checked_shape(scales, "scales", format, storage.scales)
    if not data_shape:
        raise Error("Quantized: data must have at least one dimension")
    if k is None:
        k = data_shape[-1] * storage.values_per_byte
    elif not 0 <= operator.index(k) < 2**63:
        raise Error(f"Quantized: k is {k}, which is out of range")
    shape = (*data_shape[:-1], int(k))

    (wanted_data, _), (wanted_scales, _), *_ = arrays_of(format, shape, group)
    if wanted_scales == data_shape[:-1] and scales_shape == (*wanted_scales, 1):
        scales_shape = wanted_scales
    if (data_shape, scales_shape) != (wanted_data, wanted_scales):
        raise Error(
            f"Quantized: {format} values of shape {shape} with group="
            f"{group or storage.span or None} need data of {wanted_data} and scales of "
            f"{wanted_scales}, not {data_shape} and {scales_shape}"
        )
    return shape


def _check_zero_points(zero_points: Array | None, scales: Array) -> None:
    wanted = _arrays.describe(scales, "Quantized: scales")[1]
    if (
        zero_points is None
        or _checked_shape(zero_points, "zero_points", "uint4", ("uint8",)) != wanted
    ):
        raise Error(f"Quantized: uint4 needs zero_points in the shape of its scales, {wanted}")


def _for_each_row(scale: Array | float, format: str, rows: tuple[int, ...]) -> Array:
    if isinstance(scale, int | float | np.floating):
        scale = np.array(scale, np.float32)
    shape = _checked_shape(scale, "global_scale", format, ("float32",))
    # Fewer dimensions would leave open whether a value is a matrix's or a row's.
    fits = len(shape) == len(rows) and all(a in (1, b) for a, b in zip(shape, rows, strict=True))
    if not fits and not (math.prod(shape) == 1 and len(shape) <= len(rows)):
        raise Error(
            f"Quantized: global_scale must be one number, or of {rows} with 1 for any size, "
            f"not {shape}"
        )
    return scale if shape == rows else _arrays.broadcast(scale, rows)


def _shape_of_blocks(data: Array, scales: object, format: str, k: int | None) -> tuple[int, ...]:
    values, size = BLOCKS[format]
    shape = _checked_shape(data, "data", format, ("uint8",))
    if scales is not None:
        raise Error(f"Quantized: blocks of {format} hold their own scales, so scales must be None")
    if not shape or shape[-1] % size:
        raise Error(
            f"Quantized: the rows of data of {shape} are not whole blocks of {format}, "
            f"which take {size} bytes"
        )
    columns = shape[-1] // size * values
    if k not in (None, columns):
        raise Error(f"Quantized: k is {k}, but {shape[-1]} bytes of {format} hold {columns} values")
    return (*shape[:-1], columns)


def _checked_shape(array: Array, part: str, format: str, types: tuple[str, ...]) -> tuple[int, ...]:
    dtype, shape = _arrays.describe(array, f"Quantized: {part}")
    if dtype not in types:
        hint = ", with two values to a byte" if dtype == "float4_e2m1fn" else ""
        raise Error(f"Quantized: {format} {part} must be {' or '.join(types)}{hint}, not {dtype}")
    return shape
