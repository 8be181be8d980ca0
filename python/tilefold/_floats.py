"""Arguments and results of the operators that take only floats."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from tilefold import _arrays
from tilefold._arrays import Array
from tilefold._native import Error

_FLOATS = ("float32", "bfloat16", "float16")


class Floats(NamedTuple):
    """Borrows the arrays of one operator, which its errors name."""

    operator: str

    def typed(self, array: Array, name: str, writable: bool = False) -> tuple[NDArray[Any], str]:
        bits, dtype = _arrays.borrow(array, f"{self.operator}: {name}", writable)
        if dtype not in _FLOATS:
            raise Error(f"{self.operator}: {name} is {dtype}, not one of {', '.join(_FLOATS)}")
        return bits.view(_arrays.held_as(dtype)), dtype

    def read(self, array: Array, name: str) -> NDArray[Any]:
        return self.typed(array, name)[0]

    def optional(
        self, array: Array | None, name: str, writable: bool = False
    ) -> NDArray[Any] | None:
        return None if array is None else self.typed(array, name, writable)[0]

    def result(self, out: Array | None, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
        """The memory of `out`, or a new array."""
        return _arrays.empty(shape, dtype) if out is None else self.typed(out, "out", True)[0]
