"""Attention beside PyTorch's and ggml's, each on the cache layout that its users have."""

import argparse
import itertools
from pathlib import Path
from typing import Any

import gguf
import torch
from common import Pair, compare_layers, print_header, print_row
from ggml_peer import COLD_BYTES, Ggml
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import tilefold

#: Query heads, heads of keys, their width, and that of values. Narrower values are a part of the
#: keys, as in latent attention.
SHAPES = {
    "Granite 1B": (16, 8, 64, 64),
    "Llama 3 8B": (32, 8, 128, 128),
    "Qwen3.5 35B": (16, 2, 256, 256),
    "GLM-4.7-Flash": (20, 1, 576, 512),
}


def visible(queries: int, keys: int) -> Tensor:
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)


def beside_ggml(ggml: Ggml, query: Tensor, cache: Tensor, value_width: int) -> Pair:
    """A cache of `[keys, heads, width]`, as float16 or q8_0, and a mask, as in llama.cpp."""
    (queries, heads, width), (keys, key_heads, row) = query.shape, cache.shape
    is_latent, row_bytes = value_width < width, row * cache.itemsize
    # Some versions of ggml need a mask with spare rows.
    mask = torch.full((-queries // 64 * -64, keys), -torch.inf, dtype=torch.half)
    mask[:queries].masked_fill_(visible(queries, keys), 0)
    key = ggml.copy(cache)
    stored = key if is_latent else ggml.copy(cache)
    sizes = value_width, key_heads, keys, row_bytes, key_heads * row_bytes
    operands = ggml.copy(query), key, ggml.node("view_3d", stored, *sizes, 0)
    by_head = [ggml.node("permute", each, 0, 2, 1, 3) for each in operands]
    result = ggml.node("flash_attn_ext", *by_head, ggml.copy(mask), width**-0.5, 0.0, 0.0)

    def as_ours(tensor: Any, columns: int) -> Any:
        rows = ggml.memory(tensor, cache.shape, cache.dtype)[..., : row * columns // width]
        array = rows.numpy().swapaxes(0, 1)
        return array if cache.dtype == torch.half else tilefold.Quantized(array, None, "q8_0")

    out = torch.empty(queries, heads, value_width)
    arrays = query.numpy().swapaxes(0, 1), as_ours(key, width), as_ours(stored, value_width)
    options: dict[str, Any] = {"bias": mask[:queries].numpy(), "out": out.numpy().swapaxes(0, 1)}

    def ours() -> Tensor:
        tilefold.attention(*arrays, threads=torch.get_num_threads(), **options)
        return out

    return ours, ggml.runner(result, shape=out.shape)


def beside_pytorch(query: Tensor, cache: Tensor, value_width: int) -> Pair:
    """A float32 cache of `[heads, keys, width]` and a mask only if needed, as in transformers."""
    q, k, v = (each.transpose(0, 1)[None] for each in (query, cache, cache))
    k, v = k.contiguous(), v[..., :value_width].contiguous()
    mask = visible(len(query), len(cache)) if 1 < len(query) < len(cache) else None
    causal = len(query) == len(cache)
    return (
        lambda: tilefold.attention(
            q, k, v, mask=mask, causal=causal, threads=torch.get_num_threads()
        ),
        lambda: scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=True),
    )


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ggml", type=Path, help="the folder of libggml.so; else PyTorch is timed")
    parser.add_argument("--shapes", nargs="+", default=SHAPES, choices=SHAPES)
    parser.add_argument("--queries", nargs="+", type=int, default=[1, 512])
    parser.add_argument("--keys", nargs="+", type=int, default=[4096, 32768])
    parser.add_argument("--seconds", type=float, default=0.5, help="to repeat each for")
    arguments = parser.parse_args()
    ggml = Ggml(arguments.ggml) if arguments.ggml else None

    peer, caches = ("ggml", ["float16", "q8_0"]) if ggml else ("PyTorch", ["float32"])
    columns = [column for each in caches for column in (f"{each}, ms", f"{peer} / ours")]
    print_header("Heads of", "Queries", "Keys", *columns)
    for name, queries, keys in itertools.product(
        arguments.shapes, arguments.queries, arguments.keys
    ):
        heads, key_heads, width, value_width = SHAPES[name]
        query, floats = torch.randn(queries, heads, width), torch.randn(keys, key_heads, width)
        layers = range(max(1, COLD_BYTES // floats.nbytes) if queries == 1 else 1)
        cells = []
        if ggml is None:
            pairs = [beside_pytorch(query, floats, value_width) for _ in layers]
            cells += compare_layers(pairs, arguments.seconds)
        else:
            blocks = gguf.quantize(floats.numpy(), gguf.GGMLQuantizationType.Q8_0)
            for cache in floats.half(), torch.from_numpy(blocks):
                ggml.clear()
                pairs = [beside_ggml(ggml, query, cache, value_width) for _ in layers]
                cells += compare_layers(pairs, arguments.seconds)
        print_row([name, queries, keys, *cells])


if __name__ == "__main__":
    main()
