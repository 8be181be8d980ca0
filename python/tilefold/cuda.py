"""The Hopper back end, for PyTorch CUDA tensors. It compiles but has not run on hardware.

The ordinary operators come here by themselves. They use PyTorch's current stream and its allocator,
and never wait for the GPU, so `torch.cuda.graph` can capture them.

    w = tilefold.pack(tilefold.quantize(weights, "mxfp4"), device="cuda")
    y = tilefold.matmul(x.cuda(), w)
"""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilefold import _arrays
from tilefold._arrays import Array
from tilefold._host import Device
from tilefold._native import Error

try:
    _cuda = importlib.import_module("tilefold._cuda")
except ModuleNotFoundError:
    raise ImportError("Tilefold was built without -DTILEFOLD_CUDA=ON") from None

__all__ = ["DeviceError", "PackedWeights", "check_status", "initialize"]

#: The GPU is absent, unsuitable, out of memory or faulty. It is a RuntimeError.
DeviceError: type[RuntimeError] = _cuda.DeviceError
#: What `tilefold.pack` returns for a GPU.
PackedWeights: type = _cuda.PackedWeights


def initialize(device: object = "cuda") -> None:
    """Checks that a GPU is suitable and gives the CPU's results, as its first use would."""
    with torch.cuda.device(_gpu(device).device):
        _cuda.initialize()


def check_status(device: object = "cuda") -> None:
    """Waits for a GPU, and raises the Error that the next call would, if a call had a bad list.

    Only the GPU sees the group lists and expert ids. A bad one makes that call's output NaN.
    """
    gpu = _gpu(device)
    torch.cuda.synchronize(gpu.device)
    with torch.cuda.device(gpu.device):
        _cuda.check_status()


class _Gpu(Device):
    """Memory is held as the tensors themselves."""

    native = _cuda

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def run(self, operator: Callable[..., Any], *arguments: object, threads: int = 0) -> Any:
        # The allocator reuses memory in stream order, so this may go once the work is queued.
        workspace: list[Tensor] = []

        def allocate(size: int) -> int:
            workspace.append(self.empty((size,), "uint8"))
            return workspace[0].data_ptr()

        with torch.cuda.device(self.device):
            stream = torch.cuda.current_stream().cuda_stream
            return operator(*arguments, _cuda.Context(stream, allocate))

    def borrow(self, array: Array, name: str, writable: bool) -> tuple[Tensor, str]:
        if not isinstance(array, Tensor) or not array.is_cuda or array.device != self.device:
            place = array.device if isinstance(array, Tensor) else "the CPU"
            raise Error(f"{name} is on {place}, where this call expects {self.device}")
        _arrays.claim_tensor(array, name, writable)
        return array.detach().resolve_neg(), _arrays.describe(array, name)[0]

    def rows(self, held: Tensor) -> tuple[Tensor, bool]:
        rows = held.reshape(math.prod(held.shape[:-1]), held.shape[-1])
        return rows, not held.numel() or rows.data_ptr() == held.data_ptr()

    def export(self, held: Tensor) -> object:
        # Unlike `__dlpack__`, this does not make one stream wait for another.
        plain = held.view(torch.uint8) if held.itemsize == 1 else held
        return torch.utils.dlpack.to_dlpack(plain)  # type: ignore[attr-defined]

    def empty(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)

    def hand_back(self, held: Tensor, dtype: str, like: Array) -> Tensor:
        return held

    def integers(self, values: object, name: str) -> Tensor:
        if not isinstance(values, Tensor) or not values.is_cuda:
            return torch.tensor(super().integers(values, name), device=self.device)
        held, dtype = self.borrow(values, name, False)
        if "int" not in dtype:
            raise Error(f"{name} must hold integers, not {dtype}")
        return held.to(torch.int64).contiguous()

    def expert_ids(self, values: object, name: str) -> Tensor:
        if isinstance(values, Tensor) and values.is_cuda and values.dtype == torch.int32:
            return self.borrow(values, name, False)[0].contiguous()
        # An id that is out of range must stay so.
        return self.integers(values, name).clamp(-2, 2**31 - 1).to(torch.int32)

    def floats(self, values: object, name: str) -> Tensor:
        if not isinstance(values, Tensor) or not values.is_cuda:
            return torch.tensor(super().floats(values, name), device=self.device)
        held, dtype = self.borrow(values, name, False)
        if held.is_complex():
            raise Error(f"{name} must hold real numbers, not {dtype}")
        return held.to(torch.float32).contiguous()


@functools.cache
def _numbered(index: int) -> _Gpu:
    if not torch.cuda.is_available():
        raise DeviceError("no GPU was found by PyTorch")
    if not 0 <= index < torch.cuda.device_count():
        raise Error(f"there is no GPU {index}: PyTorch sees {torch.cuda.device_count()}")
    return _Gpu(torch.device("cuda", index))


def _gpu(device: Any) -> _Gpu:
    if isinstance(device, int):
        return _numbered(device)
    try:
        named = torch.device(device)
    except (RuntimeError, TypeError):
        named = None
    if named is None or named.type != "cuda":
        raise Error(f"device is {device!r}, but must be the CPU or a CUDA device")
    index: int | None = named.index
    if index is None:
        index = torch.cuda.current_device() if torch.cuda.is_available() else 0
    return _numbered(index)
