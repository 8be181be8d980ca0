"""Arrays as the extensions take them.

`name` is always what an error calls the argument, such as "matmul: bias". An operand has at most
three dimensions, so more are merged into rows; `flat` merges all the leading ones in any case.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

from tilefold import _native
from tilefold._arrays import Array
from tilefold._host import Device
from tilefold._native import Error

PLAIN_FORMATS = ("float32", "bfloat16", "float16", "int32")
#: The types that can only be the data of a Quantized.
_CODES = ("int8", "uint8", "float4_e2m1fn_x2", "float8_e4m3fn", "float8_e5m2")


class Input(NamedTuple):
    """An argument: its operand, its format and shape, and the array that results should be like."""

    operand: _native.Operand
    format: str
    shape: tuple[int, ...]
    like: Array


def _as_rows(device: Device, array: Array, name: str, writable: bool) -> Array:
    rows, shared = device.rows(array)
    if writable and not shared:
        raise Error(f"{name} has strides that do not let its leading dimensions merge into rows")
    return rows


def operand_of(
    device: Device,
    format: str,
    arrays: Sequence[Array | None],
    columns: int,
    group: int,
    name: str,
    flat: bool,
    writable: bool,
) -> _native.Operand:
    """The operand of memory that `device` holds: the data, then any scales and extras."""
    rank = len(cast(Array, arrays[0]).shape)
    exported: list[Any] = [None, None, None]
    for index, array in enumerate(arrays):
        if array is None:
            continue
        held = array[..., None] if array.ndim < rank else array
        if rank > 3 or (flat and rank != 2):
            held = _as_rows(device, held, name, writable)
        exported[index] = device.export(held)
    data, scales, extras = exported
    return _native.operand(format, data, scales, extras, columns, group, writable)


def lower_array(device: Device, array: Array, name: str, flat: bool, writable: bool) -> Input:
    """An array of a plain format as an operand."""
    data, format = device.borrow(array, name, writable)
    shape = tuple(data.shape)
    if format not in PLAIN_FORMATS:
        advice = "wrap it in tilefold.Quantized" if format in _CODES else "convert it first"
        raise Error(f"{name} is {format}, not one of {', '.join(PLAIN_FORMATS)}: {advice}")
    if not shape:
        raise Error(f"{name} must have at least one dimension")
    operand = operand_of(device, format, [data], shape[-1], 0, name, flat, writable)
    return Input(operand, format, shape, array)


def check_out(given: Input, name: str, shape: tuple[int, ...], format: str | None) -> None:
    """Refuses a caller's `out` that cannot hold the result."""
    if given.shape != shape:
        raise Error(f"{name} has shape {given.shape}, but the result has {shape}")
    if format not in (None, given.format):
        raise Error(f"{name} is {given.format}, but {format} was asked for")


def array_output(
    device: Device,
    name: str,
    like: Array,
    shape: tuple[int, ...],
    format: str | None,
    out: Array | None,
    flat: bool = False,
) -> tuple[_native.Operand, Callable[[], Any]]:
    """The operand of `out` or of a new array like `like`, and what gives it once it is written."""
    if out is not None:
        given = lower_array(device, out, name, flat, writable=True)
        check_out(given, name, shape, format)
        return given.operand, lambda: out
    plain = "float32" if format is None else format
    if plain not in PLAIN_FORMATS:
        raise Error(f"{name} cannot be {plain!r}; expected one of {', '.join(PLAIN_FORMATS)}")
    data = device.empty(shape, plain)
    operand = operand_of(device, plain, [data], shape[-1], 0, name, flat, writable=True)
    return operand, lambda: device.hand_back(data, plain, like)


def to_floats(
    device: Device, source: Input, format: str | None, out: Array | None, threads: int = 0
) -> Array:
    """The values of `source`, for `dequantize` and the method of that name."""
    name = "dequantize: out"
    operand, result = array_output(device, name, source.like, source.shape, format, out)
    device.run(device.native.dequantize, source.operand, operand, threads=threads)
    return result()
