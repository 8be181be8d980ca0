"""The convolution and the delta rule of a Qwen3.5-35B layer, beside llama.cpp's nodes."""

import argparse
from pathlib import Path
from typing import Any

import torch
from common import Pair, compare_layers, print_header, print_row
from ggml_peer import COLD_BYTES, Ggml
from torch import Tensor

import tilefold

KEY_HEADS, HEADS, WIDTH, TAPS, EPSILON = 16, 32, 128, 4, 1e-6
CHANNELS = (2 * KEY_HEADS + HEADS) * WIDTH
STATE = HEADS * WIDTH * WIDTH


def ours(x: Tensor, weights: Tensor, gate: Tensor, beta: Tensor) -> Any:
    tokens, threads = len(x), torch.get_num_threads()
    mixed, out = torch.empty(1, tokens, CHANNELS).numpy(), torch.empty(tokens, HEADS, WIDTH)
    inputs, taps, result = x[None].numpy(), weights.numpy(), out[None].numpy()
    heads = mixed.reshape(1, tokens, -1, WIDTH)
    parts = heads[:, :, :KEY_HEADS], heads[:, :, KEY_HEADS:-HEADS], heads[:, :, -HEADS:]
    operands = *parts, gate[None].numpy(), beta[None].numpy()
    window = torch.zeros(1, CHANNELS, TAPS - 1).numpy()
    options: dict[str, Any] = {"norm_epsilon": EPSILON, "cyclic_heads": True, "threads": threads}
    options["state"] = torch.zeros(1, HEADS, WIDTH, WIDTH).numpy()

    def run() -> Tensor:
        tilefold.causal_convolution(
            inputs, taps, state=window, silu=True, out=mixed, threads=threads
        )
        tilefold.gated_delta_rule(*operands, out=result, **options)
        return out

    return run


def theirs(ggml: Ggml, x: Tensor, weights: Tensor, gate: Tensor, beta: Tensor) -> Any:
    """It gathers each state from a cache, and copies the new one back. Strides are in bytes."""
    node, tokens, first = ggml.node, len(x), ggml.copy(torch.zeros(1, dtype=torch.int32))
    windows, states = (ggml.copy(torch.zeros(1, size)) for size in (CHANNELS * (TAPS - 1), STATE))
    earlier = node("reshape_2d", node("get_rows", windows, first), TAPS - 1, CHANNELS)
    window = node("concat", earlier, node("transpose", ggml.copy(x)), 0)
    latest = node("view_2d", window, TAPS - 1, CHANNELS, 4 * (tokens + TAPS - 1), 4 * tokens)
    mixed = node("silu", node("ssm_conv", window, ggml.copy(weights)))

    def part(start: int, heads: int) -> Any:
        strides = 4 * WIDTH, 4 * CHANNELS
        return node("view_3d", mixed, WIDTH, heads, tokens, *strides, 4 * start * WIDTH)

    query, key = (
        node("scale", node("rms_norm", part(start, KEY_HEADS), EPSILON / WIDTH), WIDTH**-0.5)
        for start in (0, KEY_HEADS)
    )
    state = node("reshape_3d", node("get_rows", states, first), WIDTH, WIDTH, HEADS)
    numbers = (ggml.copy(each[..., None]) for each in (gate, beta))
    result = node("gated_delta_net", query, key, part(2 * KEY_HEADS, HEADS), *numbers, state, 1)
    new_state = node("view_1d", result, STATE, 4 * tokens * HEADS * WIDTH)
    stores = node("cpy", latest, windows), node("cpy", new_state, states)
    return ggml.runner(*stores, result, shape=(tokens, HEADS, WIDTH))


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ggml", type=Path, help="the folder of llama.cpp's libggml.so")
    parser.add_argument("--seconds", type=float, default=1, help="to repeat each for")
    arguments = parser.parse_args()
    ggml = Ggml(arguments.ggml)
    print_header("Tokens", "Ours, ms", "ggml / ours")
    for tokens in 1, 512:
        ggml.clear()
        gate, beta = -torch.rand(tokens, HEADS) / 8, torch.rand(tokens, HEADS)
        operands = torch.randn(tokens, CHANNELS), torch.randn(CHANNELS, TAPS), gate, beta
        count = COLD_BYTES // (4 * STATE) if tokens == 1 else 1
        layers: list[Pair] = [(ours(*operands), theirs(ggml, *operands)) for _ in range(count)]
        print_row([tokens, *compare_layers(layers, arguments.seconds)])


if __name__ == "__main__":
    main()
