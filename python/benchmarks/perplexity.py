"""Perplexity and size of a model after each recipe of `tilefold quantize`, from what it writes."""

import argparse
import hashlib
import math
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from common import load_float, model_arguments, print_header, print_row, read_tokens
from torch import Tensor

import tilefold
import tilefold.transformers

EXPERTS = (
    "mxfp4",
    "mxfp4 --scale-rule even",
    "mxfp4 --scale-rule search",
    "nvfp4",
    "nvfp4 --scale-rule search",
    "int4 --group 32",
    "int4 --group 32 --scale-rule search",
    "int4 --scale-rule search",
    "uint4 --group 32 --scale-rule search",
)
RECIPES = (
    "--format int8",
    "--format mxfp4",
    "--format nvfp4 --keep self_attn --scale-rule search",
    *(f"--format {each} --linear-format int8" for each in EXPERTS),
)


def predictions(model: Any, windows: Tensor) -> Iterator[Tensor]:
    """For each window, which starts without context, the log-probabilities of its next tokens."""
    for each in windows:
        yield model(each[None], use_cache=False).logits[0, :-1].log_softmax(dim=-1)


def float_predictions(model: str, windows: Tensor, folder: Path) -> list[Tensor]:
    """Those of the model in float32, kept in `folder` as float16."""
    key = hashlib.sha256(model.encode() + windows.numpy().tobytes()).hexdigest()[:16]
    path = folder / f"float-{key}-{windows.shape[1]}.pt"
    if not path.exists():
        torch.save([each.half() for each in predictions(load_float(model), windows)], path)
    result: list[Tensor] = torch.load(path, mmap=True)
    return result


def row(
    name: str, files: list[Path], own: Iterable[Tensor], exact: list[Tensor], windows: Tensor
) -> list[str]:
    """The standard error is that of the change in loss, with the windows as the samples."""
    losses, changes, divergences = [], [], []
    for ours, theirs, window in zip(own, exact, windows, strict=True):
        loss, before = (-each.gather(1, window[1:, None]).float().mean() for each in (ours, theirs))
        losses.append(loss)
        changes.append(loss - before)
        # A token at a time, which stays in the cache.
        pairs = zip(map(Tensor.float, theirs), ours, strict=True)
        divergences += [p.exp() @ (p - q) for p, q in pairs]
    change = torch.stack(changes)
    return [
        name,
        f"{sum(each.stat().st_size for each in files) / 1e6:,.0f}",
        f"{math.exp(torch.stack(losses).mean()):.3f}",
        f"{math.expm1(change.mean()):+.1%} ± {change.std() / math.sqrt(len(change)):.1%}",
        f"{torch.stack(divergences).mean():.4f}",
    ]


def measure(arguments: argparse.Namespace, folder: Path) -> None:
    windows = read_tokens(arguments).unfold(0, arguments.window, arguments.window)
    source = list(tilefold.Checkpoint(arguments.model).files)
    exact = float_predictions(arguments.model, windows, arguments.cache or folder)
    print_header("Recipe", "MB", "Perplexity", "Change", "KL divergence")
    print_row(row("as published", source, exact, exact, windows))
    for recipe in arguments.recipe or RECIPES:
        with tempfile.TemporaryDirectory(dir=folder) as output:
            command = [*shlex.split(arguments.command), "quantize", str(source[0].parent), output]
            subprocess.run([*command, "--quiet", *recipe.split()], check=True, stdout=sys.stderr)
            model = tilefold.transformers.from_pretrained(
                output, "int8", input_format=arguments.input_format, dtype=torch.float32
            )
            files = list(Path(output).glob("*.safetensors"))
            print_row(row(f"`{recipe}`", files, predictions(model, windows), exact, windows))


@torch.no_grad()
def main() -> None:
    parser = model_arguments(__doc__, tokens=16384)
    parser.add_argument("--window", type=int, default=1024)
    parser.add_argument("--recipe", action="append", help='as in --recipe="--format nvfp4"')
    parser.add_argument("--input-format", default="precise")
    parser.add_argument("--command", default="tilefold", help="the tilefold command to run")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the float model's results")
    with tempfile.TemporaryDirectory() as folder:
        measure(parser.parse_args(), Path(folder))


if __name__ == "__main__":
    main()
