"""Lowers an operator's arguments to what the extensions take, and makes room for its result.

`name` and `flat` are as in `_views`.
"""

import math
from collections.abc import Callable
from typing import Any, cast

from tilefold import _activation, _native
from tilefold._activation import Activation
from tilefold._arrays import Array
from tilefold._host import HOST, Device
from tilefold._native import Error, PackedWeights
from tilefold._quantized import STORAGE, Quantized, arrays_of, assemble, native_group
from tilefold._views import PLAIN_FORMATS, Input, array_output, check_out, lower_array, operand_of


def lower(
    value: Array | Quantized,
    name: str,
    flat: bool = False,
    writable: bool = False,
    device: Device = HOST,
) -> Input:
    """An array or a Quantized as an operand."""
    if isinstance(value, Quantized):
        return value._lower(device, name, flat, writable)
    return lower_array(device, value, name, flat, writable)


def optional(value: Array | None, name: str, device: Device = HOST) -> _native.Operand | None:
    """The operand of an argument that may be left out."""
    return None if value is None else lower(value, name, device=device).operand


def packed(weights: object, name: str, device: Device = HOST) -> PackedWeights:
    """`weights`, having checked that they are packed."""
    if not isinstance(weights, device.native.PackedWeights):
        kind = type(weights).__name__
        kind += " of another device" if kind == "PackedWeights" else ""
        raise Error(f"{name} must come from tilefold.pack on the same device, not be a {kind}")
    return cast(PackedWeights, weights)


class Output:
    """Where an operator writes: the caller's `out`, or new arrays of the same kind as `like`."""

    def __init__(
        self,
        operator: str,
        like: Array,
        shape: tuple[int, ...],
        format: str | None,
        group: int | None = None,
        out: Array | Quantized | None = None,
        flat: bool = False,
        device: Device = HOST,
    ) -> None:
        name = f"{operator}: out"
        self.result: Callable[[], Any]  # What the operator returns, once it has written.
        if out is not None:
            given = lower(out, name, flat, writable=True, device=device)
            check_out(given, name, shape, format)
            if group not in (None, getattr(out, "group", None)):
                raise Error(f"{name} does not have the group size {group} that was asked for")
            self.operand, self.result = given.operand, lambda: out
            return

        format = "float32" if format is None else format
        size = native_group(format, group, f"{operator}: the group size")
        if format in PLAIN_FORMATS:
            self.operand, self.result = array_output(device, name, like, shape, format, None, flat)
            return

        arrays = arrays_of(format, shape, size)
        if format not in STORAGE:
            raise Error(f"{name} cannot be {format}, which only pack, borrow and dequantize read")
        held = [device.empty(*each) for each in arrays]
        self.operand = operand_of(device, format, held, shape[-1], size, name, flat, writable=True)
        self.result = lambda: assemble(
            format,
            [
                device.hand_back(each, dtype, like)
                for each, (_, dtype) in zip(held, arrays, strict=True)
            ],
            group,
            shape[-1],
        )


def result_columns(w: PackedWeights, activation: str | Activation | None) -> int:
    """N, or half of it after a gated activation."""
    return w.shape[-2] // (2 if _activation.lower(activation).is_gated else 1)


def matmul_options(
    operator: str,
    shape: tuple[int, ...],
    *,
    bias: Array | None = None,
    activation: str | Activation | None = None,
    residual: Array | None = None,
    input_format: str = "precise",
    scale_rule: str = "floor",
    flat: bool = False,
    device: Device = HOST,
) -> _native.Options:
    """The epilogue of a multiplication whose result has `shape`."""
    added = None
    if residual is not None:
        added, _, given, _ = lower(residual, f"{operator}: residual", flat, device=device)
        if given != shape:
            raise Error(f"{operator}: residual has shape {given}, but the result has {shape}")
    bias_operand = optional(bias, f"{operator}: bias", device)
    return _native.Options(
        input_format, scale_rule, bias_operand, _activation.lower(activation), added
    )


def group_list(operator: str, device: Device = HOST, **lists: object) -> tuple[str, Array]:
    """The one of `counts=`, `ends=` and `pairs=` that was given: its name and its numbers."""
    given = [kind for kind, values in lists.items() if values is not None]
    if len(given) != 1:
        raise Error(f"{operator}: give exactly one of {', '.join(f'{kind}=' for kind in lists)}")
    (kind,) = given
    values = device.integers(lists[kind], f"{operator}: {kind}")
    row, wanted = ((2,), "(expert, count) pairs") if kind == "pairs" else ((), "integers")
    if values.ndim == 0 or (math.prod(values.shape) and values.shape[1:] != row):
        raise Error(
            f"{operator}: {kind} must be a list of {wanted}, not of shape {tuple(values.shape)}"
        )
    return kind, values
