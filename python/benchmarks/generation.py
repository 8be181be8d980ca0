"""Prompt and decode speed of a model on PyTorch's layers and on Tilefold's."""

import itertools
import statistics
import time
from typing import Any

import torch
from common import load_float, model_arguments, print_header, print_row, read_tokens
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


class Stopwatch:
    """A streamer for `generate`, which hands it the prompt and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def tokens_per_second(model: Any, prompt: Tensor, steps: int, budget: float) -> tuple[float, float]:
    """Of the fastest pass over the prompt, and of the median greedy step after it."""
    passes: list[float] = []
    later: list[float] = []
    while sum(passes) + sum(later) < budget:
        watch, length = Stopwatch(), {"min_new_tokens": steps + 1, "max_new_tokens": steps + 1}
        model.generate(prompt[None], do_sample=False, streamer=watch, **length)
        first, *others = (end - start for start, end in itertools.pairwise(watch.times))
        passes.append(first)
        later += others
    return len(prompt) / min(passes), 1 / statistics.median(later)


@torch.inference_mode()
def main() -> None:
    parser = model_arguments(__doc__, tokens=256)
    parser.add_argument("--steps", type=int, default=16, help="tokens to decode")
    parser.add_argument("--seconds", type=float, default=5, help="to repeat each variant for")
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
