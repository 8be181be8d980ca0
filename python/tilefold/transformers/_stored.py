"""Matches the tensors of a checkpoint to the parameters of a model, by transformers' own rules."""

import functools
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import load_state_dict

import tilefold
from tilefold import _native
from tilefold._quantized import native_group
from tilefold.transformers import _rows
from tilefold.transformers._convert import Packer
from tilefold.transformers._layers import Layer, Matrix, is_router
from tilefold.transformers._rows import Rows, Source

_FLOATS = ("F32", "BF16", "F16")
# Tools that quantize may cut stacks into matrices. The stack had one of these names.
_CUT = re.compile(r"(.*)experts\.(\d+)\.(gate_proj|up_proj|down_proj)")
_UP_STACKS = ("experts.gate_up_proj", "input_linear.weight", "experts.fc1.weight")
_DOWN_STACKS = ("experts.down_proj", "output_linear.weight", "experts.fc2.weight")
# What another engine rounds its attention cache with.
_CACHE = re.compile(
    r".*\.((k|v|q|kv|prob|output|prob_output)_(scale|zero_point)|[kv]_proj\.[kv]_bias)"
)


def usual_name(name: str) -> str:
    """Quark's AWQ exports call every weight `qweight`, even that of a norm."""
    return re.sub(r"\.qweight$", ".weight", name)


class _Entry(NamedTuple):
    """A tensor of the checkpoint, and where transformers would put its module's floats."""

    name: str
    dtype: str
    module: str
    #: None if nowhere.
    key: str | None
    pattern: str | None

    @property
    def is_float(self) -> bool:
        return self.dtype in (*_FLOATS, "F64")


class StoredModel:
    """The files that transformers has chosen for a model that has no weights yet.

    Args:
        quantized: Whether the checkpoint's settings say that it is.
    """

    def __init__(
        self, model: Any, paths: Sequence[Path], key_mapping: Any, quantized: bool
    ) -> None:
        self._model, self._state, self._first_path = model, model.state_dict(), paths[0]
        steps = get_model_conversion_mapping(model, key_mapping)
        self._renamings = [each for each in steps if isinstance(each, loading.WeightRenaming)]
        self._converters = [each for each in steps if isinstance(each, loading.WeightConverter)]
        readable = paths[0].suffix == ".safetensors"
        files = _native.Files(paths[0].parent, paths if readable else [])
        self._files = files if readable else None

        listed = self._files.tensors() if self._files else _list_pickles(paths)
        self._entries = []
        for name, dtype, _, module in sorted(listed, key=lambda it: loading.dot_natural_key(it[0])):
            # Codes may have another ending than the floats that they replace.
            names = [usual_name(name)] if dtype in _FLOATS else [name, f"{module}.weight", module]
            self._entries.append(_Entry(name, dtype, module, *self._place(names)))
        self._quantized = quantized or files.quantized
        self._ignored: set[str] = set()
        #: The values of the quantized parameters that no layer of Tilefold's takes.
        self.floats: dict[str, torch.Tensor] = {}

    def take(
        self, layers: Mapping[str, Layer], chosen: Collection[str]
    ) -> tuple[dict[str, Packer], set[str]]:
        """What Tilefold reads by itself: a packer for each parameter, and the tensors they use.

        That is all quantized weights, and most floats of the `chosen` layers. Raises an Error if
        transformers would misread what is left.
        """
        transposed = {
            f"{name}.{matrix.parameter}": matrix.transposed
            for name, layer in layers.items()
            for matrix in layer.matrices
        }
        tied = self._model.all_tied_weights_keys
        wanted = {key for key in transposed if key.rpartition(".")[0] in chosen}
        wanted -= {*tied, *tied.values()}
        found: dict[str, Rows] = {}
        taken: set[str] = set()
        for key, entries in self._groups().items() if self._files else ():
            quantized = not all(each.is_float for each in entries)
            if quantized and (key not in transposed or is_router(key)):
                taken.update(self._read_as_floats(key, entries))
                continue
            if not quantized and key not in wanted:
                continue
            try:
                sources = [self._inspect(each) for each in entries]
            except tilefold.Error:
                if quantized or self._quantized:
                    raise
                continue
            rows = self._trace(key, entries, sources, transposed)
            if rows is None and quantized:
                raise tilefold.Error(
                    f"the checkpoint's {entries[0].name}, of {sources[0].shape} values, and "
                    f"{len(entries) - 1} others do not make {key}, which is "
                    f"{tuple(self._state[key].shape)} in {type(self._model).__name__}"
                )
            if rows is not None and (quantized or _is_worth_reading(rows, sources, wanted)):
                found |= rows
                taken.update(name for each in sources for name in each.tensors)

        placed = {each.key for each in self._entries}
        for pair in tied.items():
            for one, other in (pair, pair[::-1]):
                if one in found and other in transposed and other not in {*found, *placed}:
                    found[other] = found[one]
        self._ignored |= {
            each.name for each in self._entries if each.key is None and _CACHE.fullmatch(each.name)
        }
        taken |= self._ignored
        self._check_the_rest(taken, layers)
        if self._ignored:
            warnings.warn(
                f"static scales for activations, such as {min(self._ignored)}, are ignored: each "
                "token gets scales of its own, and the attention cache is not quantized",
                stacklevel=2,
            )
        return {key: functools.partial(self._pack, rows) for key, rows in found.items()}, taken

    def _read_as_floats(self, key: str, entries: Sequence[_Entry]) -> Sequence[str]:
        """For a router, say. Returns the tensors used, which are none if it is no plain matrix."""
        wanted, tied = self._state[key], self._model.all_tied_weights_keys
        plain = len(entries) == 1 and entries[0].pattern is None and wanted.ndim == 2
        if not plain or not wanted.is_floating_point() or key in (*tied, *tied.values()):
            return ()
        source = self._inspect(entries[0])
        if source.shape != wanted.shape:
            return ()
        assert self._files is not None
        self.floats[key] = torch.from_numpy(self._files.floats(source.module)).view(wanted.shape)
        return source.tensors

    def _rename(self, name: str) -> tuple[str, str | None]:
        arguments = self._model.base_model_prefix, self._state
        key, pattern = loading.rename_source_key(
            name, self._renamings, self._converters, *arguments
        )
        if key not in self._state and name in self._state:
            key, pattern = loading.rename_source_key(name, [], [], *arguments)
        return key, pattern

    def _place(self, names: Sequence[str]) -> tuple[str | None, str | None]:
        """The key and the pattern of the first name that the model has a place for."""
        places = map(self._rename, dict.fromkeys(names))
        return next((each for each in places if each[0] in self._state), (None, None))

    def _groups(self) -> dict[str, list[_Entry]]:
        """The tensors of each key, in the order in which transformers would collect them."""
        groups = defaultdict(list)
        for index, entry in enumerate(self._entries):
            cut = _CUT.fullmatch(entry.module)
            if entry.key is None and cut and not entry.is_float:
                stacks = _DOWN_STACKS if cut[3] == "down_proj" else _UP_STACKS
                key, _ = self._place([cut[1] + each for each in stacks])
                entry = self._entries[index] = entry._replace(key=key, pattern=_CUT.pattern)
            if entry.key is not None:
                groups[entry.key].append(entry)
        return groups

    def _inspect(self, entry: _Entry) -> Source:
        assert self._files is not None
        shape, tensors, ignored = self._files.inspect(entry.module)
        self._ignored.update(ignored)
        if entry.name not in tensors:
            raise tilefold.Error(f"the checkpoint has both {entry.name} and {tensors[0]}")
        return Source(entry.module, shape, not entry.is_float, tensors, entry.pattern)

    def _trace(
        self,
        key: str,
        entries: Sequence[_Entry],
        sources: Sequence[Source],
        transposed: Mapping[str, bool],
    ) -> dict[str, Rows] | None:
        pattern = entries[0].pattern
        if pattern == _CUT.pattern:
            count, height, width = self._state[key].shape
            shape = (count, width, height) if transposed[key] else (count, height, width)
            leaves = {each.module.rpartition(".")[2] for each in sources}
            whole = leaves != {"gate_proj"} and len(sources) == count * len(leaves)
            rows = _rows.one_after_another(sources, shape) if whole else None
            return rows and {key: rows}
        # The last converter that has the pattern is the one that transformers uses.
        converters = [each for each in self._converters if pattern in each.source_patterns]
        converter = converters[-1] if converters else None
        return _rows.trace(self._model, key, converter, sources, transposed)

    def _check_the_rest(self, taken: set[str], layers: Mapping[str, Layer]) -> None:
        parameters = dict(self._model.named_parameters(remove_duplicate=False))
        rest = [each for each in self._entries if each.name not in taken]
        for entry in rest:
            wanted = parameters.get(entry.key)
            if not entry.is_float and wanted is not None and wanted.is_floating_point():
                why = "belongs to no linear or expert layer that Tilefold can replace"
                if self._files is None:
                    why = f"is in {self._first_path.name}: quantized weights must be safetensors"
                raise tilefold.Error(
                    f"the checkpoint's {entry.name} holds {entry.dtype} codes, and {why}"
                )
        if not self._quantized and all(each.is_float for each in self._entries if each.key):
            return

        # A tensor beside weights that are used is a scale, a rotation or the like.
        modules = {each.module for each in self._entries if each.key and each.module != each.name}
        own_modules = dict(self._model.named_modules(remove_duplicate=False))
        ignored = self._model._keys_to_ignore_on_load_unexpected or ()
        for entry in rest:
            if entry.key is not None:
                continue
            # GPTQ's tools have given every module a bias.
            if entry.name.endswith(".bias") and self._files and self._files.is_zero(entry.name):
                taken.add(entry.name)
                continue
            key, _ = self._rename(entry.name)
            parents = {each.rsplit(".", depth)[0] for each in (entry.name, key) for depth in (1, 2)}
            beside = entry.name.rpartition(".")[0] in modules or not parents.isdisjoint(layers)
            # AWQ may divide an activation function by `scales`.
            beside |= key.endswith(".scales") and key.rsplit(".", 1)[0] in own_modules
            if beside and not any(re.search(each, key) for each in ignored):
                raise tilefold.Error(
                    f"the checkpoint's {entry.name} belongs to no part of a linear or expert layer "
                    f"that Tilefold knows in {type(self._model).__name__}"
                )

    def _pack(
        self, rows: Rows, format: str | None, group: int | None, rule: str, matrix: Matrix
    ) -> tilefold.PackedWeights:
        assert self._files is not None
        size = native_group(format or "floats", group, "from_pretrained: group")
        context = _native.Context(torch.get_num_threads())
        if matrix.stack is not None:
            height, width = rows.shape
            rows = rows._replace(shape=(matrix.stack, height // matrix.stack, width))
        return self._files.pack(*rows, matrix.gated or "none", format, size, rule, context)


def _is_worth_reading(
    rows: Mapping[str, Rows], sources: Sequence[Source], wanted: set[str]
) -> bool:
    """Floats are left to transformers if it needs some of them, or if their rows are scattered."""
    matrices = sum(each.shape[0] if len(each.shape) == 3 else 1 for each in sources)
    return all(key in wanted and len(each.runs) <= matrices for key, each in rows.items())


def _list_pickles(paths: Sequence[Path]) -> list[tuple[str, str, tuple[int, ...], str]]:
    """As `_native.Files.tensors`. The values are not read."""
    floats = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
    return [
        (
            name,
            "F32" if value.dtype in floats else str(value.dtype).removeprefix("torch."),
            tuple(value.shape),
            re.sub(r"\.(weight|weight_packed|qweight|blocks)$|_(blocks|packed)$", "", name),
        )
        for path in paths
        for name, value in load_state_dict(str(path), map_location="meta").items()
        if isinstance(value, torch.Tensor)
    ]
