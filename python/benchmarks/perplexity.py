"""Perplexity of a model in float32, with quantized weights run in float32, and on Tilefold."""

import math
from typing import Any

import torch
from common import (
    load_float,
    model_arguments,
    print_header,
    print_row,
    read_tokens,
    weight_matrices,
)
from torch import Tensor

import tilefold
import tilefold.torch
import tilefold.transformers


def perplexity(model: Any, windows: Tensor) -> float:
    """Each window starts without context."""
    losses = [model(each[None], labels=each[None], use_cache=False).loss for each in windows]
    return math.exp(torch.stack(losses).mean())


def round_weights(model: Any, like: Any, format: str) -> None:
    """Gives the layers of a float model the values that they have in the converted one."""
    for name, module in like.named_modules():
        if isinstance(module, tilefold.torch.Linear | tilefold.torch.Experts):
            for weights in weight_matrices(model.get_submodule(name)):
                weights.copy_(tilefold.quantize(weights, format).dequantize())


@torch.no_grad()
def main() -> None:
    parser = model_arguments(__doc__, tokens=4096)
    parser.add_argument("--window", type=int, default=1024)
    parser.add_argument("--formats", nargs="+", default=["int8", "mxfp4"])
    parser.add_argument("--input-formats", nargs="+", default=["precise", "per_token"])
    arguments = parser.parse_args()
    windows = read_tokens(arguments).unfold(0, arguments.window, arguments.window)

    print_header("Weights", "Run in float32", *(f"`{each}`" for each in arguments.input_formats))
    cells = ["as published", f"{perplexity(load_float(arguments.model), windows):.3f}"]
    print_row(cells + [""] * len(arguments.input_formats))
    for format in arguments.formats:
        results = []
        for mode in arguments.input_formats:
            packed = tilefold.transformers.from_pretrained(
                arguments.model, format, input_format=mode, dtype=torch.float32
            )
            results.append(perplexity(packed, windows))
        rounded = load_float(arguments.model)
        round_weights(rounded, packed, format)
        base = perplexity(rounded, windows)
        del rounded
        print_row([format, f"{base:.3f}", *(f"{x:.3f} ({x / base - 1:+.2%})" for x in results)])


if __name__ == "__main__":
    main()
