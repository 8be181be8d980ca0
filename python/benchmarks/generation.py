"""Prompt and decode speed of a model on PyTorch's layers and on Tilefold's."""

import time
from typing import Any

import torch
from common import best_seconds, load_float, model_arguments, print_header, print_row, read_tokens
from torch import Tensor

import tilefold.transformers

VARIANTS = ["bfloat16", "float32", "int8", "mxfp4", "int8+head", "mxfp4+head"]


def load(model: str, variant: str) -> Any:
    """Around Tilefold's layers the model runs in float32."""
    if variant in ("bfloat16", "float32"):
        return load_float(model, getattr(torch, variant))
    format, _, head = variant.partition("+")
    return tilefold.transformers.from_pretrained(
        model, format, output_head=bool(head), dtype=torch.float32
    )


def tokens_per_second(model: Any, prompt: Tensor, steps: int, budget: float) -> tuple[float, float]:
    """Of the fastest pass over the prompt, and of the median greedy step after it."""
    state = model(prompt[None, :8], logits_to_keep=1)

    def read_prompt() -> None:
        nonlocal state
        state = model(prompt[None], logits_to_keep=1)

    (seconds,) = best_seconds([read_prompt], budget)
    times = []
    for _ in range(steps):
        start = time.perf_counter()
        state = model(state.logits.argmax(dim=-1), past_key_values=state.past_key_values)
        times.append(time.perf_counter() - start)
    return len(prompt) / seconds, 1 / sorted(times)[steps // 2]


@torch.inference_mode()
def main() -> None:
    parser = model_arguments(__doc__, tokens=256)
    parser.add_argument("--steps", type=int, default=16, help="tokens to decode")
    parser.add_argument("--seconds", type=float, default=3, help="to repeat the prompt for")
    parser.add_argument("--variants", nargs="+", default=VARIANTS)
    arguments = parser.parse_args()
    prompt = read_tokens(arguments)

    print_header("Layers", "Prompt, tokens/s", "Decode, tokens/s")
    for variant in arguments.variants:
        model = load(arguments.model, variant)
        rates = tokens_per_second(model, prompt, arguments.steps, arguments.seconds)
        del model
        print_row([variant, *(f"{rate:.1f}" for rate in rates)])


if __name__ == "__main__":
    main()
