"""All that differs between host memory and a GPU's. `name` is what an error calls an argument."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilefold import _arrays, _native
from tilefold._arrays import Array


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
