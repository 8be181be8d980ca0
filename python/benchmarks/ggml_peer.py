"""Graphs on ggml's CPU back end, from the libraries of llama.cpp or of ik_llama.cpp."""

import ctypes
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

#: A model's weights pass through the processor's caches between two visits to a layer, so a step of
#: decoding takes turns among this many bytes of caches or states.
COLD_BYTES = 128 << 20
_TYPES = {torch.float32: 0, torch.float16: 1, torch.int32: 26}
_Q8_0 = 8


class _Parameters(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("data", ctypes.c_void_p), ("lazy", ctypes.c_bool))


class Ggml:
    def __init__(self, folder: Path) -> None:
        self._library = ctypes.CDLL(str(folder / "libggml.so"))
        self._backend = self._call("backend_cpu_init")
        self._call("backend_cpu_set_n_threads", self._backend, torch.get_num_threads())
        self._context = None

    def _call(self, name: str, *arguments: object) -> Any:
        function = getattr(self._library, f"ggml_{name}")
        function.restype = ctypes.c_void_p
        kinds: dict[type, Any] = {int: ctypes.c_int64, float: ctypes.c_float}
        typed = (kinds[type(each)](each) if type(each) in kinds else each for each in arguments)
        return ctypes.c_void_p(function(*typed))

    def node(self, name: str, *arguments: object) -> Any:
        """`ggml_<name>(context, ...)`"""
        return self._call(name, self._context, *arguments)

    def clear(self) -> None:
        self._call("free", self._context)
        self._context = self._call("init", _Parameters(8 * COLD_BYTES, None, False))

    def memory(self, tensor: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        data = (ctypes.c_byte * size).from_address(self._call("get_data", tensor).value)
        return torch.frombuffer(data, dtype=dtype).view(shape)

    def copy(self, values: Tensor) -> Any:
        """Bytes are taken for blocks of q8_0."""
        kind, sizes = _TYPES.get(values.dtype, _Q8_0), [*reversed(values.shape)]
        if kind == _Q8_0:
            sizes[0] = sizes[0] // 34 * 32
        tensor = self.node(f"new_tensor_{len(sizes)}d", kind, *sizes)
        self.memory(tensor, values.shape, values.dtype).copy_(values)
        return tensor

    def runner(self, *results: Any, shape: tuple[int, ...]) -> Callable[[], Tensor]:
        """Computes the results in order, and returns the first floats of the last."""
        graph = self.node("new_graph_custom", 64, False)
        for each in results:
            self._call("build_forward_expand", graph, each)
        values = self.memory(results[-1], shape, torch.float32)

        def run() -> Tensor:
            self._call("backend_graph_compute", self._backend, graph)
            return values

        return run
