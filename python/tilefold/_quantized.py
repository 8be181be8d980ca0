"""Quantized arrays."""

import operator
from typing import Any

from tilefold import _arrays, _native
from tilefold._arrays import Array
from tilefold._devices import device_of
from tilefold._host import Device
from tilefold._native import BLOCKS, Error
from tilefold._views import Input, operand_of, to_floats

MX_BLOCK = 32
_E8M0 = ("uint8", "float8_e8m0fnu")
#: For each quantized format, the types that its data and its scales may have. The first is ours.
STORAGE = {
    "int8": (("int8",), ("float32",)),
    "mxfp4": (("uint8", "float4_e2m1fn_x2"), _E8M0),
    "mxfp8_e4m3": (("uint8", "float8_e4m3fn"), _E8M0),
    "mxfp8_e5m2": (("uint8", "float8_e5m2"), _E8M0),
}


def native_group(format: str, group: int | None, name: str) -> int:
    """A group size as C++ takes it: 0 unless it is an int8 group."""
    if group is None or (format.startswith("mx") and group == MX_BLOCK):
        return 0
    if format != "int8":
        raise Error(f"{name} is {group}, but only int8 has a choice of group size, not {format}")
    if not 0 < operator.index(group) < 2**63:
        raise Error(f"{name} must be positive, or None for one scale per row, not {group}")
    return int(group)


def storage_shapes(
    format: str, shape: tuple[int, ...], group: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the data and of the scales. `group` is from `native_group`."""
    rows = shape[:-1]
    elements, scales = _native.row_sizes(format, shape[-1], group)
    return (*rows, elements), rows if format == "int8" and not group else (*rows, scales)


class Quantized:
    """Quantized values of shape `[..., K]`: a pair of arrays, which are wrapped and never copied.

    ============  ===========================  ============================================
    format        data                         scales
    ============  ===========================  ============================================
    int8          int8 `[..., K]`              float32 `[...]`, or `[..., ceil(K / group)]`
    mxfp4         uint8 `[..., ceil(K / 2)]`   uint8 `[..., ceil(K / 32)]`
    mxfp8_*       uint8 `[..., K]`             uint8 `[..., ceil(K / 32)]`
    ggml's types  uint8 `[..., row bytes]`     None
    ============  ===========================  ============================================

    The matching float8 and packed float4 types will do for uint8, and `[..., 1]` for `[...]`.
    mxfp4 has the even element in the low nibble, and needs `k` when K is odd. ggml's types, such
    as `q4_k`, are weights for `pack`: whole blocks, as a GGUF file holds them.
    """

    __slots__ = ("_data", "_format", "_group", "_scales", "_shape")

    def __init__(
        self,
        data: Array,
        scales: Array | None,
        format: str,
        *,
        group: int | None = None,
        k: int | None = None,
    ) -> None:
        if format not in (known := (*STORAGE, *BLOCKS)):
            raise Error(f"Quantized: format is {format!r}; expected one of {', '.join(known)}")
        self._data, self._scales, self._format = data, scales, format
        self._group = native_group(format, group, "Quantized: group")
        if format in BLOCKS:
            self._shape = _shape_of_blocks(data, scales, format, k)
            return
        data_shape = _checked_shape(data, "data", format, STORAGE[format][0])
        scales_shape = _checked_shape(scales, "scales", format, STORAGE[format][1])
        if not data_shape:
            raise Error("Quantized: data must have at least one dimension")
        if k is None:
            k = data_shape[-1] * (2 if format == "mxfp4" else 1)
        elif not 0 <= operator.index(k) < 2**63:
            raise Error(f"Quantized: k is {k}, which is out of range")
        self._shape = (*data_shape[:-1], int(k))

        wanted_data, wanted_scales = storage_shapes(format, self._shape, self._group)
        if wanted_scales == data_shape[:-1] and scales_shape == (*wanted_scales, 1):
            scales_shape = wanted_scales
        if (data_shape, scales_shape) != (wanted_data, wanted_scales):
            raise Error(
                f"Quantized: {format} values of shape {self._shape} with group={self.group} need "
                f"data of {wanted_data} and scales of {wanted_scales}, "
                f"not {data_shape} and {scales_shape}"
            )

    @property
    def data(self) -> Array:
        """The elements."""
        return self._data

    @property
    def scales(self) -> Array:
        """float32 factors for int8; for MX, bytes that stand for `2 ** (byte - 127)`; or None."""
        return self._scales

    @property
    def format(self) -> str:
        """`int8`, `mxfp4`, `mxfp8_e4m3`, `mxfp8_e5m2`, or one of ggml's types."""
        return self._format

    @property
    def group(self) -> int | None:
        """The values that share one of `scales`, or None for a whole row."""
        return MX_BLOCK if self._format.startswith("mx") else self._group or None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values, which for mxfp4 and ggml's types is not that of `data`."""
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
        data = device.borrow(self._data, name, writable)[0]
        scales = None if self._scales is None else device.borrow(self._scales, name, writable)[0]
        operand = operand_of(
            device, self._format, data, scales, self._shape[-1], self._group, name, flat, writable
        )
        return Input(operand, self._format, self._shape, self._data)

    def __getitem__(self, index: Any) -> "Quantized":
        """Indexes the leading dimensions. Rows stay whole."""
        parts = index if isinstance(index, tuple) else (index,)
        if len(parts) >= len(self._shape) or any(part is Ellipsis for part in parts):
            raise Error(f"Quantized: only the leading dimensions of {self._shape} can be indexed")
        data = self._data[(*parts, ...)]
        scales = None if self._scales is None else self._scales[(*parts, ...)]
        return Quantized(data, scales, self._format, group=self.group, k=self._shape[-1])

    def __repr__(self) -> str:
        return f"Quantized(format={self._format!r}, shape={self._shape}, group={self.group})"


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
