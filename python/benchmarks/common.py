"""What the measurement scripts share."""

import argparse
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import tilefold

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Newton's "Opticks", which is in the public domain, as Debian's golang-1.19-src carries it.
TEXT = Path("/usr/share/go-1.19/src/testdata/Isaac.Newton-Opticks.txt")
#: Our way and a peer's way to run one layer.
Pair = tuple[Callable[[], Tensor], Callable[[], Tensor]]


def model_arguments(description: str | None, tokens: int) -> argparse.ArgumentParser:
    """The options of a script that runs a model on a text."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=MODEL, help="a folder or a Hugging Face model name")
    parser.add_argument("--text", type=Path, default=TEXT, help="a UTF-8 text file")
    parser.add_argument("--tokens", type=int, default=tokens)
    return parser


def read_tokens(arguments: argparse.Namespace) -> Tensor:
    """Tokens from the middle of the text, away from its title pages, with its lines joined."""
    words = arguments.text.read_text(encoding="utf-8").split()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    ids = tokenizer(" ".join(words[len(words) // 2 :][: arguments.tokens])).input_ids
    if len(ids) < arguments.tokens:
        raise SystemExit(f"the second half of {arguments.text} has only {len(ids)} tokens")
    return torch.tensor(ids[: arguments.tokens])


def load_float(model: str, dtype: torch.dtype = torch.float32) -> Any:
    """The model as transformers runs it."""
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)


def weight_matrices(module: Any) -> list[Tensor]:
    """The `[..., N, K]` weights of a float linear or expert layer."""
    weights = [each for name, each in module.named_parameters() if not name.endswith("bias")]
    transposed = getattr(module, "is_transposed", type(module).__name__ == "Conv1D")
    return [each.data.mT if transposed else each.data for each in weights]


def best_seconds(runs: Sequence[Callable[[], object]], budget: float) -> list[float]:
    """The shortest time of each. They take turns, and each repeats until it has used `budget`."""
    times: list[list[float]] = [[] for _ in runs]
    while due := [i for i, each in enumerate(times) if sum(each) < budget]:
        for i in due:
            start = time.perf_counter()
            runs[i]()
            times[i].append(time.perf_counter() - start)
    return [min(each) for each in times]


def compare_layers(layers: list[Pair], seconds: float) -> list[str]:
    """Our milliseconds for a layer, and the peer's time over ours."""
    torch.testing.assert_close(*(run() for run in layers[0]), atol=0.01, rtol=0.01)
    ours, theirs = best_seconds(
        [lambda: [pair[0]() for pair in layers], lambda: [pair[1]() for pair in layers]], seconds
    )
    return [f"{ours / len(layers) * 1e3:.3g}", f"{theirs / ours:.2f}"]


def print_header(*columns: str) -> None:
    """Starts a Markdown table."""
    print(f"\n{torch.get_num_threads()} threads, {tilefold.isa()}, PyTorch {torch.__version__}\n")
    print_row(columns)
    print("|" + "---|" * len(columns))


def print_row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
