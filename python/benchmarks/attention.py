"""Attention beside PyTorch's and ggml's, each on the cache layout that its users have."""

import argparse
import ctypes
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from common import best_seconds, print_header, print_row
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import tilefold

#: Query heads, heads of keys, and their width.
SHAPES = {
    "Granite 1B": (16, 8, 64),
    "gpt-oss": (64, 8, 64),
    "Llama 3 8B": (32, 8, 128),
    "OLMoE": (16, 16, 128),
}
#: Queries and keys.
LENGTHS = [(1, 512), (1, 4096), (512, 512), (512, 4096)]
#: A model's weights pass through the processor's caches between two visits to a layer, so a step of
#: decoding takes turns among this many bytes of keys and values.
COLD_BYTES = 128 << 20


Pair = tuple[Callable[[], Tensor], Callable[[], Tensor]]


def visible(queries: int, keys: int) -> Tensor:
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)


class Ggml:
    """FLASH_ATTN_EXT on the plug-in and on ggml's CPU back end, from llama.cpp's libraries."""

    class _Parameters(ctypes.Structure):
        _fields_ = (("size", ctypes.c_size_t), ("data", ctypes.c_void_p), ("lazy", ctypes.c_bool))

    def __init__(self, folder: Path, plugin: Path) -> None:
        self._library = ctypes.CDLL(str(folder / "libggml.so"), ctypes.RTLD_GLOBAL)
        self._backends = []
        for registry in self._call("backend_load", bytes(plugin)), self._call("backend_cpu_reg"):
            device = self._call("backend_reg_dev_get", registry, ctypes.c_size_t(0))
            self._backends.append(self._call("backend_dev_init", device, None))
            setter = self._call(
                "backend_reg_get_proc_address", registry, b"ggml_backend_set_n_threads"
            )
            set_threads = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)(setter.value)
            set_threads(self._backends[-1], torch.get_num_threads())
        self._context = None

    def _call(self, name: str, *arguments: object) -> Any:
        function = getattr(self._library, f"ggml_{name}")
        function.restype = ctypes.c_void_p
        return ctypes.c_void_p(function(*arguments))

    def clear(self) -> None:
        self._call("free", self._context)
        self._context = self._call("init", self._Parameters(4 * COLD_BYTES, None, False))

    def _memory(self, tensor: Any, like: Tensor) -> Tensor:
        data = (ctypes.c_byte * like.nbytes).from_address(self._call("get_data", tensor).value)
        return torch.frombuffer(data, dtype=like.dtype).view(like.shape)

    def _copy(self, values: Tensor) -> Any:
        sizes = map(ctypes.c_int64, reversed(values.shape))
        tensor = self._call("new_tensor_3d", self._context, int(values.dtype == torch.half), *sizes)
        self._memory(tensor, values).copy_(values)
        return tensor

    def pair(self, query: Tensor, cache: Tensor) -> Pair:
        """A float16 cache of `[keys, heads, width]` and an additive mask, as in llama.cpp."""
        operands = map(self._copy, (query, cache.half(), cache.half()))
        by_head = [self._call("permute", self._context, each, 0, 2, 1, 3) for each in operands]
        mask = self._copy(torch.where(visible(len(query), len(cache)), 0, -torch.inf).half()[None])
        options = [ctypes.c_float(each) for each in (query.shape[-1] ** -0.5, 0, 0)]

        def on(backend: Any) -> Callable[[], Tensor]:
            out = self._call("flash_attn_ext", self._context, *by_head, mask, *options)
            graph = self._call("new_graph", self._context)
            self._call("build_forward_expand", graph, out)
            result = self._memory(out, query)

            def run() -> Tensor:
                self._call("backend_graph_compute", backend, graph)
                return result

            return run

        return on(self._backends[0]), on(self._backends[1])


def beside_pytorch(query: Tensor, cache: Tensor) -> Pair:
    """A float32 cache of `[heads, keys, width]` and a mask only if needed, as in transformers."""
    q, k, v = (each.transpose(0, 1)[None] for each in (query, cache, cache))
    k, v = k.contiguous(), v.contiguous()
    mask = visible(len(query), len(cache)) if 1 < len(query) < len(cache) else None
    causal = len(query) == len(cache)
    return (
        lambda: tilefold.attention(
            q, k, v, mask=mask, causal=causal, threads=torch.get_num_threads()
        ),
        lambda: scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=True),
    )


def compare(layers: list[Pair], seconds: float) -> list[str]:
    """Our milliseconds for a layer, and the peer's time over ours."""
    torch.testing.assert_close(*(run() for run in layers[0]), atol=0.01, rtol=0.01)
    ours, theirs = best_seconds(
        [lambda: [pair[0]() for pair in layers], lambda: [pair[1]() for pair in layers]], seconds
    )
    return [f"{ours / len(layers) * 1e3:.3g}", f"{theirs / ours:.2f}"]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ggml", type=Path, help="the folder of llama.cpp's libggml.so")
    parser.add_argument("--plugin", type=Path, default="build/plugin/lib/libggml-tilefold.so")
    parser.add_argument("--shapes", nargs="+", default=SHAPES, choices=SHAPES)
    parser.add_argument("--seconds", type=float, default=0.5, help="to repeat each for")
    arguments = parser.parse_args()
    ggml = Ggml(arguments.ggml, arguments.plugin) if arguments.ggml else None

    columns = ["float32, ms", "PyTorch / ours", *(["float16, ms", "ggml / ours"] if ggml else [])]
    print_header("Heads of", "Queries", "Keys", *columns)
    for name, (queries, keys) in itertools.product(arguments.shapes, LENGTHS):
        heads, key_heads, width = SHAPES[name]
        query, cache = torch.randn(queries, heads, width), torch.randn(keys, key_heads, width)
        layers = range(COLD_BYTES // cache.nbytes if queries == 1 else 1)
        cells = compare([beside_pytorch(query, cache) for _ in layers], arguments.seconds)
        if ggml:
            ggml.clear()
            cells += compare([ggml.pair(query, cache) for _ in layers], arguments.seconds)
        print_row([name, queries, keys, *cells])


if __name__ == "__main__":
    main()
