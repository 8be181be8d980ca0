"""The caller's arrays, seen as NumPy arrays of the same memory, and results handed back in kind.

`name` is always what an error calls the argument, such as "matmul: bias".
"""

import functools
import sys
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilefold import _native
from tilefold._native import Error

#: A NumPy array, a PyTorch tensor, or anything else with `__dlpack__`.
Array: TypeAlias = Any

_DLPACK_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_DLPACK_BFLOAT = 4
_DLPACK_NARROW_FLOATS = {
    (10, 8, 1): "float8_e4m3fn",
    (12, 8, 1): "float8_e5m2",
    (14, 8, 1): "float8_e8m0fnu",
    (17, 4, 2): "float4_e2m1fn_x2",
}
# Ordinary memory, and the pinned host memory of CUDA and of ROCm.
_DLPACK_HOST_DEVICES = (1, 3, 11)
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


class Memory(NamedTuple):
    """An array's elements as unsigned integers of the same width, and their real type."""

    bits: NDArray[Any]
    dtype: str


def is_tensor(value: object) -> bool:
    """Whether `value` is a PyTorch tensor. This never imports PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


@functools.cache
def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def _dlpack_dtype_name(dtype: tuple[int, int, int]) -> str:
    code, bits, lanes = dtype
    if lanes == 1 and code in _DLPACK_FAMILIES:
        return f"{_DLPACK_FAMILIES[code]}{bits}"
    return _DLPACK_NARROW_FLOATS.get(dtype, f"DLPack type {code} of {lanes} x {bits} bits")


def describe(array: Array, name: str) -> tuple[str, tuple[int, ...]]:
    """The element type and the shape. A PyTorch tensor may be on any device."""
    if isinstance(array, np.ndarray) or is_tensor(array):
        return _dtype_name(array.dtype), tuple(array.shape)
    memory = borrow(array, name)
    return memory.dtype, memory.bits.shape


def _borrow_numpy(array: NDArray[Any], name: str) -> Memory:
    dtype, size = _dtype_name(array.dtype), array.itemsize
    if size not in _UNSIGNED or array.dtype.hasobject or not array.dtype.isnative:
        raise Error(f"{name} has the unsupported type {dtype}")
    if type(array) is not np.ndarray:
        if hasattr(array, "mask"):
            raise Error(f"{name} is a masked array: fill it first")
        array = np.asarray(array)
    if not array.flags.aligned and any(stride % size for stride in array.strides):
        raise Error(f"{name} has strides of {array.strides} bytes, which split its {dtype} values")
    return Memory(array.view(_UNSIGNED[size]), dtype)


def claim_tensor(tensor: Any, name: str, writable: bool) -> None:
    """Checks that an operator can use a tensor's memory, and tells autograd of a write."""
    torch = sys.modules["torch"]
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise Error(f"{name} is not a dense tensor")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise Error(f"{name} is a {type(tensor).__name__}, whose memory need not hold its values")
    if writable:
        if tensor.requires_grad or tensor.is_neg():
            raise Error(f"{name} cannot be written: it requires grad or is lazily negated")
        torch.autograd.graph.increment_version(tensor)


def _tensor_capsule(tensor: Any, name: str, writable: bool) -> object:
    torch = sys.modules["torch"]
    if not tensor.is_cpu:
        raise Error(f"{name} is on {tensor.device}, where this call expects the CPU")
    claim_tensor(tensor, name, writable)
    # DLPack cannot say that a tensor is lazily negated.
    return torch.utils.dlpack.to_dlpack(tensor.resolve_neg())


def _foreign_capsule(array: Any, name: str, writable: bool) -> object:
    if not hasattr(array, "__dlpack__"):
        raise Error(f"{name} must be a NumPy, PyTorch or DLPack array, not {type(array).__name__}")
    device, _ = array.__dlpack_device__()
    if device not in _DLPACK_HOST_DEVICES:
        raise Error(f"{name} is on DLPack device type {int(device)}, not in host memory")
    try:
        capsule = array.__dlpack__(max_version=(1, 1), copy=False if writable else None)
    except TypeError:
        capsule = array.__dlpack__()
    if writable and "dltensor_versioned" not in repr(capsule):
        raise Error(f"{name} may be read-only: its library predates DLPack 1.0, which would say")
    return capsule


def borrow(array: Array, name: str, writable: bool = False) -> Memory:
    """The memory of `array`, without a copy."""
    if isinstance(array, np.ndarray):
        memory = _borrow_numpy(array, name)
    else:
        export = _tensor_capsule if is_tensor(array) else _foreign_capsule
        capsule = export(array, name, writable)
        try:
            bits, dtype = _native.borrow(capsule)
        except Error as error:
            raise Error(f"{name}: {error}") from None
        memory = Memory(bits, _dlpack_dtype_name(dtype))
    if writable and not memory.bits.flags.writeable:
        raise Error(f"{name} is read-only")
    return memory


def broadcast(array: Array, shape: tuple[int, ...]) -> Array:
    """`array` as one of the same kind and of `shape`, without a copy."""
    if is_tensor(array):
        return array.expand(shape)
    namespace = array.__array_namespace__() if hasattr(array, "__array_namespace__") else np
    return namespace.broadcast_to(array, shape)


def held_as(dtype: str) -> str:
    """The NumPy type that holds a result until `hand_back`."""
    return "uint16" if dtype == "bfloat16" else dtype


def empty(shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    """Room for a result."""
    return np.empty(shape, held_as(dtype))


def hand_back(values: NDArray[Any], dtype: str, like: Array) -> Array:
    """A result as the same kind of array as `like`, without a copy."""
    is_bfloat16 = dtype == "bfloat16"
    if is_tensor(like):
        torch = sys.modules["torch"]
        tensor = torch.from_numpy(values)
        return tensor.view(torch.bfloat16) if is_bfloat16 else tensor
    if not isinstance(like, np.ndarray) and hasattr(like, "__array_namespace__"):
        exported = _native.lend(values, _DLPACK_BFLOAT) if is_bfloat16 else values
        return like.__array_namespace__().from_dlpack(exported)
    if not is_bfloat16:
        return values
    try:
        import ml_dtypes
    except ImportError:
        raise Error("NumPy needs ml_dtypes to hold bfloat16: pip install ml_dtypes") from None
    return values.view(ml_dtypes.bfloat16)


def _numbers(values: object, name: str) -> NDArray[Any]:
    """A small array or a nested list as a NumPy array, with bfloat16 widened."""
    if not hasattr(values, "__dlpack__"):
        try:
            return np.asarray(values)
        except ValueError as error:
            raise Error(f"{name} is not a rectangular list of numbers") from error
    bits, dtype = borrow(values, name)
    if dtype == "bfloat16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    if dtype not in np.sctypeDict:
        raise Error(f"{name} has the unsupported type {dtype}")
    return bits.view(dtype)


def integers(values: object, name: str) -> NDArray[np.int64]:
    """Any array or list of integers as contiguous int64."""
    array = _numbers(values, name)
    if array.size and array.dtype.kind not in "iu":
        raise Error(f"{name} must hold 64-bit or narrower integers, not {array.dtype}")
    if array.dtype == np.uint64 and array.size and array.max() >= 2**63:
        raise Error(f"{name} holds {array.max()}, which is out of range")
    return _contiguous(array, np.int64)


def floats(values: object, name: str) -> NDArray[np.float32]:
    """Any array or list of real numbers as contiguous float32."""
    array = _numbers(values, name)
    if array.dtype.kind not in "fiu":
        raise Error(f"{name} must hold real numbers, not {array.dtype}")
    return _contiguous(array, np.float32)


def _contiguous(array: NDArray[Any], dtype: type) -> NDArray[Any]:
    return array.astype(dtype, order="C", copy=not array.flags.aligned)
