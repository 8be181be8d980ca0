"""Finds out which rows of which stored tensors transformers would put into a parameter.

Its conversions stack, join, split and permute tensors. They are run here on small stand-ins whose
values say where each row came from, so that quantized rows can follow without becoming floats.
"""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers.core_model_loading import Transpose

# The length of a stand-in's rows: enough to show a conversion that rearranges them.
_WIDTH = 4


class Source(NamedTuple):
    """A module of the checkpoint."""

    module: str
    #: Of its values, as stored. Quantized ones always have K last.
    shape: tuple[int, ...]
    quantized: bool
    #: The names of its tensors.
    tensors: Sequence[str]
    #: Which of a conversion's patterns it matches.
    pattern: str | None = None


class Rows(NamedTuple):
    """The contents of a parameter, in the terms of `_native.Files.pack`."""

    modules: list[tuple[str, bool]]
    runs: NDArray[np.int64]
    shape: tuple[int, ...]


def one_after_another(sources: Sequence[Source], shape: tuple[int, ...]) -> Rows | None:
    """All the rows of matrices of one shape, if they fill `shape`."""
    height = math.prod(shape[:-1]) // len(sources)
    if any(each.shape != (height, shape[-1]) for each in sources):
        return None
    runs = np.array([(index, 0, height) for index in range(len(sources))], np.int64)
    return Rows([(each.module, False) for each in sources], runs, shape)


def trace(
    model: Any,
    key: str,
    converter: Any,
    sources: Sequence[Source],
    transposed: Mapping[str, bool],
) -> dict[str, Rows] | None:
    """The rows of `key`, and of the other parameters that the same conversion fills.

    None if the shapes do not fit, or if the conversion does more than move rows.

    Args:
        converter: None if one source is loaded as it is.
        transposed: For each parameter that may be filled, whether it has N last.
    """
    flipped = transposed[key]
    if converter is not None and [type(each) for each in converter.operations] == [Transpose]:
        step, wanted = converter.operations[0], model.get_parameter(key).shape
        if {step.dim0 % len(wanted), step.dim1 % len(wanted)} != {len(wanted) - 2, len(wanted) - 1}:
            return None
        flipped ^= not (step.check_dims and sources[0].shape == wanted)
        converter = None
    # `tilefold quantize` turns stacks of experts, but nothing says which way a single matrix lies.
    if flipped and any(each.quantized and len(each.shape) == 2 for each in sources):
        return None

    modules = [(each.module, flipped and not each.quantized) for each in sources]
    shapes = [
        _swapped(each.shape, turned) for each, (_, turned) in zip(sources, modules, strict=True)
    ]
    starts = np.cumsum([0, *(math.prod(shape[:-1]) for shape in shapes)])
    stand_ins = [
        torch.arange(start * _WIDTH, end * _WIDTH, dtype=torch.int32).view(*shape[:-1], _WIDTH)
        for start, end, shape in zip(starts[:-1], starts[1:], shapes, strict=True)
    ]
    if converter is None:
        results = {key: stand_ins[0]} if len(sources) == 1 else {}
    else:
        results = _convert(model, key, converter, sources, stand_ins, flipped)

    found = {}
    for name, result in results.items():
        if transposed.get(name) != transposed[key]:
            return None
        shape = _swapped(tuple(model.get_parameter(name).shape), transposed[name])
        if result.shape != (*shape[:-1], _WIDTH):
            return None
        rows = result.reshape(-1, _WIDTH)[:, :1] // _WIDTH
        if not torch.equal(result.reshape(-1, _WIDTH), rows * _WIDTH + torch.arange(_WIDTH).int()):
            return None
        runs = _runs(rows.flatten().numpy(), starts)
        if any(shapes[source][-1] != shape[-1] for source in set(runs[:, 0])):
            return None
        found[name] = Rows(modules, runs, shape)
    return found or None


def _swapped(shape: tuple[int, ...], swap: bool) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2]) if swap else shape


def _convert(
    model: Any,
    key: str,
    converter: Any,
    sources: Sequence[Source],
    stand_ins: Sequence[Tensor],
    flipped: bool,
) -> dict[str, Tensor]:
    converter = copy.deepcopy(converter)
    for source, rows in zip(sources, stand_ins, strict=True):
        converter.add_tensor(
            key, source.module, source.pattern, (rows.mT if flipped else rows).clone
        )
    try:
        results = converter.convert(key, model=model, config=model.config)
    except (RuntimeError, ValueError, IndexError):
        return {}  # It depends on the length of the rows, or a source is missing.
    tensors = {name: each[0] if isinstance(each, list) else each for name, each in results.items()}
    return {name: each.mT if flipped else each for name, each in tensors.items()}


def _runs(rows: NDArray[np.int32], starts: NDArray[np.int64]) -> NDArray[np.int64]:
    """A source, a first row in it and a count, for each stretch of consecutive rows."""
    sources = np.searchsorted(starts, rows, side="right") - 1
    begins = np.flatnonzero(np.r_[True, (np.diff(rows) != 1) | (np.diff(sources) != 0)])
    counts = np.diff(begins, append=len(rows))
    firsts = rows[begins] - starts[sources[begins]]
    return np.stack([sources[begins], firsts, counts], axis=1).astype(np.int64)
