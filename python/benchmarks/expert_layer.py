"""One expert layer of gpt-oss-20b's size: Tilefold's MXFP4 beside transformers' own floats."""

import argparse
import copy
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from common import best_seconds, print_header, print_row, weight_matrices
from torch import Tensor
from transformers import GptOssConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

import tilefold
import tilefold.transformers

TOP_K = 4


def random_layer(config: Any) -> Any:
    """Its weights are MXFP4 values, so that all the layers compute the same. Experts are alike."""
    layer = GptOssExperts(config).requires_grad_(False)
    for weights in weight_matrices(layer):
        values = tilefold.quantize(torch.randn(weights.shape[1:]) * 0.02, "mxfp4").dequantize()
        weights.mT.copy_(values.T.contiguous())
    layer.gate_up_proj_bias.normal_(std=0.1)
    layer.down_proj_bias.normal_(std=0.1)
    return layer


def call(layer: Any, implementation: str, x: Tensor, routings: Iterator[Any]) -> Tensor:
    """Each call takes another routing, so that the weights come from memory."""
    if isinstance(layer, GptOssExperts):
        layer.config._experts_implementation = implementation
    logits, ids = next(routings)
    result: Tensor = layer(x, ids, logits.softmax(dim=-1).to(x.dtype))
    return result


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 32, 512])
    parser.add_argument("--seconds", type=float, default=1, help="to repeat each layer for")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--implementations", nargs="+", default=["grouped_mm", "eager"])
    arguments = parser.parse_args()

    torch.manual_seed(0)
    config = GptOssConfig(hidden_size=2880, intermediate_size=2880, num_local_experts=32)
    floats = random_layer(config)
    ours = tilefold.transformers.convert(torch.nn.Sequential(floats), "mxfp4")[0]
    layers = {"Tilefold": (ours, "", torch.float32)}
    for name in arguments.dtypes:
        dtype = getattr(torch, name)
        layer = floats if dtype == torch.float32 else copy.deepcopy(floats).to(dtype)
        layers |= {f"{name} {each}": (layer, each, dtype) for each in arguments.implementations}

    print_header("Tokens", *(f"{name}, ms" for name in layers), "Best / Tilefold", "Difference")
    for tokens in arguments.tokens:
        x = torch.randn(tokens, config.hidden_size)
        routings = [torch.randn(tokens, config.num_local_experts).topk(TOP_K) for _ in range(16)]
        got, wanted = (call(each, "eager", x, iter(routings)) for each in (ours, floats))
        runs = [
            functools.partial(call, layer, implementation, x.to(dtype), itertools.cycle(routings))
            for layer, implementation, dtype in layers.values()
        ]
        times = best_seconds(runs, arguments.seconds)
        ratio, difference = min(times[1:]) / times[0], (got - wanted).norm() / wanted.norm()
        print_row([tokens, *(f"{t * 1e3:.1f}" for t in times), f"{ratio:.1f}", f"{difference:.2%}"])


if __name__ == "__main__":
    main()
