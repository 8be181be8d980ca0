"""On a model's weights and activations: how MXFP4 folds, and the error of each input format."""

import functools
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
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

# The fold holds a block whose scale is at most this many powers of two above its row's smallest.
WINDOW = 3
MODES = ("precise", "per_token", "bfloat16", "mxfp8_e4m3", "mxfp8_e5m2", "mxfp4")


def count_blocks(q: tilefold.Quantized) -> Counter[str]:
    """Blocks of zeros fit any window, so they do not count towards a row's smallest scale."""
    codes = torch.nn.functional.pad(q.data, (0, -q.data.shape[-1] % 16))
    nonzero = (codes & 0x77).reshape(*q.scales.shape, 16).amax(dim=-1) > 0
    smallest = torch.where(nonzero, q.scales, 255).amin(dim=-1, keepdim=True)
    outside = nonzero & (q.scales.int() > smallest.int() + WINDOW)
    return Counter(blocks=outside.numel(), outside=int(outside.sum()))


def multiplications(
    module: Any, x: Tensor, *routing: Tensor
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """A layer's inputs and the weights that they meet. Of its experts, the busiest stands in."""
    if not routing:
        yield "", x.flatten(0, -2), module.weight
        return
    expert = int(routing[0].flatten().bincount().argmax())
    rows = x[(routing[0] == expert).any(dim=-1)]
    gate_up, down = (each[expert] for each in weight_matrices(module))
    yield ".gate_up", rows, gate_up
    bias = module.gate_up_proj_bias[expert] if module.has_bias else 0
    yield ".down", module._apply_gate(rows @ gate_up.T + bias), down


def errors(x: Tensor, weights: Tensor) -> dict[str, float]:
    """The relative error of the product that comes from the activations alone."""
    q = tilefold.quantize(weights, "mxfp4")
    w, exact = tilefold.pack(q), x.double() @ q.dequantize().double().T
    results = {mode: tilefold.matmul(x, w, input_format=mode) for mode in MODES}
    results["int8 per 32"] = tilefold.matmul(tilefold.quantize(x, "int8", group=32), w)
    return {mode: float((y - exact).norm() / exact.norm()) for mode, y in results.items()}


class Survey:
    """Totals for each kind of layer, such as q_proj."""

    def __init__(self) -> None:
        self.weights: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.inputs: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.errors: defaultdict[str, list[dict[str, float]]] = defaultdict(list)

    def visit(self, name: str, module: Any, arguments: tuple[Tensor, ...]) -> None:
        parts = zip(multiplications(module, *arguments), weight_matrices(module), strict=True)
        for (suffix, x, used), weights in parts:
            kind, q = name.rpartition(".")[2] + suffix, tilefold.quantize(weights, "mxfp4")
            self.weights[kind] += count_blocks(q) + Counter(
                stored=q.data.nbytes + q.scales.nbytes, packed=tilefold.pack(q).nbytes
            )
            self.inputs[kind] += count_blocks(tilefold.quantize(x, "mxfp4"))
            self.errors[kind].append(errors(x, used))

    def print(self) -> None:
        for totals in (self.weights, self.inputs):
            totals["all"] = sum(totals.values(), Counter())
        self.errors["all"] = [each for layers in self.errors.values() for each in layers]

        print_header("Layers", "Weight blocks outside", "Input blocks outside", "Packed / stored")
        for kind, counts in self.weights.items():
            shares = [f"{c['outside'] / c['blocks']:.3%}" for c in (counts, self.inputs[kind])]
            print_row([kind, *shares, f"{counts['packed'] / counts['stored']:.3f}"])

        print_header("Layers", "int8 per 32", *(f"`{m}`" for m in MODES), "Ratio", "Worst ratio")
        for kind, layers in self.errors.items():
            means = {mode: statistics.fmean(each[mode] for each in layers) for mode in layers[0]}
            worst = max(each["precise"] / each["int8 per 32"] for each in layers)
            cells = [f"{means[mode]:.2%}" for mode in ("int8 per 32", *MODES)]
            print_row(
                [kind, *cells, f"{means['precise'] / means['int8 per 32']:.2f}", f"{worst:.2f}"]
            )


@torch.no_grad()
def main() -> None:
    arguments = model_arguments(__doc__, tokens=256).parse_args()
    model, survey = load_float(arguments.model).base_model, Survey()
    for name, module in model.named_modules():
        if type(module) is torch.nn.Linear or getattr(module, "has_gate", False):
            module.register_forward_pre_hook(functools.partial(survey.visit, name))
    model(read_tokens(arguments)[None], use_cache=False)
    survey.print()


if __name__ == "__main__":
    main()
