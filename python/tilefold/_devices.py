"""Where an operator runs. Each takes the Device of its first argument, and goes through it for all
that differs between host memory and a GPU's. `name` is what an error calls an argument.
"""

import importlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilefold import _arrays, _native
from tilefold._arrays import Array
from tilefold._native import Error
from tilefold._quantized import Quantized


class Device:
    """The CPU, whose memory is held as NumPy arrays. tilefold.cuda overrides it for a GPU."""

    #: The extension that has the operators.
    native: Any = _native

    def run(self, operator: Callable[..., Any], *arguments: object, threads: int = 0) -> Any:
        """Calls a function of `native`, with its context last."""
        return operator(*arguments, _native.Context(threads))

    def borrow(self, array: Array, name: str, writable: bool) -> tuple[Array, str]:
        """The memory of the caller's array, and its element type."""
        return _arrays.borrow(array, name, writable)

    def rows(self, held: Array) -> tuple[Array, bool]:
        """`held` with its leading dimensions merged, and whether that is still the same memory."""
        rows = held.reshape(math.prod(held.shape[:-1]), held.shape[-1])
        return rows, not held.size or np.may_share_memory(rows, held)

    def export(self, held: Array) -> Any:
        """`held` as the extensions take it."""
        return held

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        """Room for a result."""
        return _arrays.empty(shape, dtype)

    def hand_back(self, held: Array, dtype: str, like: Array) -> Array:
        """A result as the same kind of array as `like`."""
        return _arrays.hand_back(held, dtype, like)

    def integers(self, values: object, name: str) -> Array:
        """A list or an array as contiguous int64."""
        return _arrays.integers(values, name)

    def expert_ids(self, values: object, name: str) -> Array:
        """The same in the type that `native.Experts` takes."""
        return self.integers(values, name)

    def floats(self, values: object, name: str) -> Array:
        """A list or an array as contiguous float32."""
        return _arrays.floats(values, name)


HOST = Device()


def named(device: object) -> Device:
    """The Device of `"cpu"`, `"cuda"`, `"cuda:1"`, a GPU's number or a `torch.device`."""
    if str(device) == "cpu":
        return HOST
    try:
        gpu: Device = importlib.import_module("tilefold.cuda")._gpu(device)
    except ImportError as error:
        raise Error(f"cannot use the device {device}: {error}") from error
    return gpu


def device_of(value: Any) -> Device:
    """Where an array, a Quantized or packed weights are."""
    array = value.data if isinstance(value, Quantized) else value
    return named(array.device) if getattr(array, "is_cuda", False) is True else HOST


def source_of(value: Any, target: Device) -> Device:
    """Where `target` copies `value` from: the CPU or itself, as it cannot wait for another GPU."""
    return HOST if device_of(value) is HOST else target
