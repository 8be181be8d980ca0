"""How far a model's logits move when the same tokens are batched in other ways."""

from collections.abc import Callable
from typing import Any

import torch
from common import load_float, model_arguments, print_header, print_row, read_tokens
from torch import Tensor

import tilefold.transformers


def in_chunks(model: Any, tokens: Tensor, size: int) -> Tensor:
    logits, cache = [], None
    for chunk in torch.split(tokens[None], size, dim=1):
        result = model(chunk, cache=cache, use_cache=True)
        cache = result.cache
        logits.append(result.logits[0])
    return torch.cat(logits)


def left_padded(model: Any, tokens: Tensor, padding: int = 13) -> Tensor:
    longer = torch.cat([tokens[:padding], tokens])
    mask = torch.arange(len(longer)) >= torch.tensor([[padding], [0]])
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    batch = torch.stack([longer, longer.flip(0)])
    logits: Tensor = model(batch, attention_mask=mask, position_ids=positions).logits
    return logits[0, padding:]


def on_threads(model: Any, tokens: Tensor, count: int) -> Tensor:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    logits = in_chunks(model, tokens, len(tokens))
    torch.set_num_threads(before)
    return logits


WAYS: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "Left-padded in a batch": left_padded,
    "Token by token": lambda model, tokens: in_chunks(model, tokens, 1),
    "Chunks of 17": lambda model, tokens: in_chunks(model, tokens, 17),
    "1 thread": lambda model, tokens: on_threads(model, tokens, 1),
    "3 threads": lambda model, tokens: on_threads(model, tokens, 3),
}


def load(model: str, variant: str) -> Any:
    """`pytorch`, or a format; then a type; then perhaps another attention."""
    format, dtype, *attention = variant.split(",")
    if format == "pytorch":
        return load_float(model, getattr(torch, dtype))
    options: dict[str, Any] = {"attn_implementation": attention[0]} if attention else {}
    return tilefold.transformers.from_pretrained(model, format, dtype=dtype, **options)


@torch.inference_mode()
def main() -> None:
    parser = model_arguments(__doc__, tokens=70)
    variants = ["int8,float32", "mxfp4,bfloat16", "int8,float32,sdpa"]
    parser.add_argument("--variants", nargs="+", default=variants, help=load.__doc__)
    arguments = parser.parse_args()
    tokens = read_tokens(arguments)

    print_header("Model", *WAYS)
    for variant in arguments.variants:
        model = load(arguments.model, variant)
        alone = in_chunks(model, tokens, len(tokens)).float()
        moves = [(way(model, tokens) - alone).abs().max() for way in WAYS.values()]
        del model
        print_row([variant, *(f"{each:.2g}" for each in moves)])


if __name__ == "__main__":
    main()
