"""Expert layers from safetensors and GGUF files."""

import copy
import dataclasses
import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tilefold import _activation, _arrays, _experts, _native
from tilefold._activation import Activation
from tilefold._arrays import Array
from tilefold._experts import Experts
from tilefold._hub import Source, locate
from tilefold._native import BLOCKS, Context, Error
from tilefold._operands import lower
from tilefold._progress import Progress, reporting
from tilefold._quantized import STORAGE, Quantized, arrays_of, assemble, native_group


class TensorInfo(NamedTuple):
    """A tensor as its file describes it. `dtype` is the file's own word, such as "BF16"."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int


@dataclasses.dataclass(frozen=True)
class LayerInfo:
    """A feed-forward layer that can run. A dense MLP is one expert.

    `notes` says what had to be assumed, and what the model has here besides. `assumptions` are
    the notes of the first kind. `routing` describes the router for people. `dtypes` are the
    file's own words for the type of gate and up, or of each if they differ, and for that of down.
    """

    name: str
    expert_count: int
    hidden_size: int
    intermediate_size: int
    gate_up_format: str
    down_format: str
    gated: str | None
    activation: Activation
    has_bias: bool
    has_router: bool
    top_k: int | None
    nbytes: int
    notes: tuple[str, ...]
    assumptions: tuple[str, ...] = ()
    has_shared_expert: bool = False
    routing: str = ""
    dtypes: tuple[str, ...] = ()
    lacks_shared_expert: bool = False


@dataclasses.dataclass(frozen=True)
class QuantizeReport:
    """What `quantize_checkpoint` wrote. `errors` holds each quantized tensor's relative error.

    With `tilefold_only`, transformers' own loader would misread it, and so stops with a message.
    """

    layout: str
    errors: dict[str, float]
    input_bytes: int
    output_bytes: int
    notes: tuple[str, ...]
    tilefold_only: bool = False


class Router:
    """A layer's choice of experts, from `Checkpoint.load_router`: `experts(x, *router(x))`."""

    def __init__(self, router: _native.Router) -> None:
        self._native = router

    @property
    def expert_count(self) -> int:
        """The experts that it chooses among."""
        return self._native.expert_count

    @property
    def hidden_size(self) -> int:
        """The size of the tokens that it takes."""
        return self._native.hidden_size

    @property
    def top_k(self) -> int:
        """The experts per token."""
        return self._native.top_k

    def __call__(self, x: Array, *, threads: int = 0) -> tuple[Array, Array]:
        """int32 ids and float32 weights of `[..., top_k]` for floats of `[..., H]`."""
        tokens, context = lower(x, "Router: x", flat=True), Context(threads)
        return _experts.choose(
            tokens,
            self.top_k,
            lambda ids, weights: self._native(tokens.operand, ids, weights, context),
        )


class Checkpoint:
    """A model's files. Opening them reads only their headers.

    Args:
        path: A folder, a .safetensors or .gguf file, or a Hugging Face model name.
        stack: Where a model has several stacks of layers, part of one's name, such as "decoder".
        filename: One file of the folder or of the Hugging Face model, such as a GGUF file.
        revision: The branch, tag or commit of a Hugging Face model.
        settings: Replace or add to those of config.json, as in `{"hidden_act": "silu"}`. A model of
            an unknown type needs them wherever its files leave a doubt, and the Error says which.
    """

    def __init__(
        self,
        path: Source,
        *,
        stack: str = "",
        filename: str | None = None,
        revision: str | None = None,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        self._path = locate(path, filename, revision=revision)
        texts = {
            key: value if isinstance(value, str) else json.dumps(value)
            for key, value in (settings or {}).items()
        }
        self._native = _native.Checkpoint(self._path, stack, texts)

    @property
    def container(self) -> str:
        """`safetensors` or `gguf`."""
        return self._native.container

    @property
    def model_type(self) -> str | None:
        """As in config.json, or GGUF's `general.architecture`."""
        return self._native.model_type or None

    @property
    def quantization(self) -> str | None:
        """The tool that config.json says quantized it, such as "compressed-tensors"."""
        return self._native.quantization or None

    @property
    def files(self) -> list[Path]:
        """The files that hold the tensors."""
        return self._native.files

    @property
    def stacks(self) -> list[str]:
        """The names of the stacks of layers. The first is the one in use."""
        return self._native.stacks

    @property
    def layers(self) -> list[int]:
        """The numbers of the feed-forward layers, as in the tensors' names."""
        return self._native.layers

    def tensors(self) -> list[TensorInfo]:
        """Every tensor, sorted by name."""
        return [TensorInfo(*fields) for fields in self._native.tensors()]

    def describe(self, layer: int) -> LayerInfo:
        """What a layer holds. Raises an Error that says why, if it cannot run."""
        fields = self._native.describe(layer)
        fields["activation"] = _activation.lift(fields["activation"])
        return LayerInfo(**fields)

    def load_experts(
        self,
        layer: int = 0,
        *,
        format: str | None = "int8",
        group: int | None = None,
        input_format: str = "precise",
        scale_rule: str | None = None,
        activation: str | Activation | None = None,
        experts: range | None = None,
        progress: Progress = None,
        threads: int = 0,
    ) -> Experts:
        """Reads and packs a layer, a matrix at a time. The result does not refer to the files.

        Args:
            format: What float weights become; None keeps them. Quantized weights stay as they are.
            group: For floats that become integers or fp8_e4m3, the values that share a scale. The
                default is 128 for int4 and uint4, and otherwise a row.
            input_format: As for `matmul`.
            scale_rule: The default is that of the tool that quantized the model, else `floor`.
            activation: Replaces the checkpoint's.
            experts: Loads only these consecutive experts, and numbers them from 0.
            progress: True or False for a bar, or a function of the bytes done and their total. By
                default there is a bar in a terminal or a notebook.
            threads: The threads for this call. 0 means `tilefold.threads()`.
        """
        if experts is not None and not (isinstance(experts, range) and experts.step == 1):
            raise Error(f"load_experts: experts must be a range with a step of 1, not {experts}")
        with reporting(progress, f"Loading layer {layer}") as report:
            loaded = self._native.load_experts(
                layer,
                format,
                native_group(format or "floats", group, "load_experts: group"),
                input_format,
                scale_rule,
                None if activation is None else _activation.lower(activation),
                0 if experts is None else experts.start,
                None if experts is None else len(experts),
                report,
                Context(threads),
            )
        self._warn_of_assumptions(layer)
        return _experts.wrap_experts(loaded)

    def load_router(self, layer: int = 0, *, top_k: int | None = None) -> Router:
        """A layer's router. `top_k` replaces the checkpoint's."""
        router = Router(self._native.load_router(layer, top_k))
        self._warn_of_assumptions(layer)
        return router

    def shared_experts(self) -> "Checkpoint":
        """The same files, with each layer's shared expert in the layer's place.

        It is a dense layer, whose router gives the weight with which the model adds it to the
        result of the routed experts.
        """
        view = copy.copy(self)
        view._native = self._native.shared_experts()
        return view

    def _warn_of_assumptions(self, layer: int) -> None:
        try:
            assumptions = self.describe(layer).assumptions
        except Error:
            return  # The caller has replaced the activation, or wants only the router.
        if assumptions:
            warnings.warn(f"{self._path}: {'; '.join(assumptions)}", stacklevel=3)

    def read_weights(self, module: str, *, like: Array | None = None) -> Quantized | Array:
        """The weights of a linear module, such as "model.layers.0.self_attn.q_proj", as stored.

        They are in NumPy arrays, or in the same kind as `like`.
        """
        format, shape, group, *parts = self._native.read_weights(module)
        is_quantized = format in STORAGE or format in BLOCKS
        arrays = [
            _arrays.hand_back(part.view(_arrays.held_as(dtype)).reshape(sizes), dtype, like)
            for part, (sizes, dtype) in zip(
                parts,
                arrays_of(format, shape, group) if is_quantized else [(shape, format)],
                strict=False,
            )
        ]
        return assemble(format, arrays, group or None, shape[-1]) if is_quantized else arrays[0]

    def __repr__(self) -> str:
        return f"Checkpoint({str(self._path)!r})"


def load_experts(
    path: Source,
    layer: int = 0,
    *,
    stack: str = "",
    filename: str | None = None,
    revision: str | None = None,
    settings: Mapping[str, object] | None = None,
    **options: Any,
) -> Experts:
    """Loads a layer from a file, a folder, or a Hugging Face model name.

    Short for `Checkpoint(path, ...).load_experts(layer, **options)`.
    """
    checkpoint = Checkpoint(
        path, stack=stack, filename=filename, revision=revision, settings=settings
    )
    return checkpoint.load_experts(layer, **options)


def quantize_checkpoint(
    path: Source,
    output: Source,
    format: str = "int8",
    *,
    group: int | None = None,
    linear_format: str | None = None,
    linear_group: int | None = None,
    scale_rule: str = "floor",
    keep: Sequence[str] = (),
    tilefold_only: bool = False,
    progress: Progress = None,
    threads: int = 0,
) -> QuantizeReport:
    """Quantizes a float model's feed-forward and attention weights, as `tilefold quantize` does.

    `output` is a new or empty folder, or a .safetensors file, and appears whole or not at all.

    Args:
        group: The values that share a scale. The default is 128 for int4 and uint4, else a row.
        linear_format: With `linear_group`, replaces `format` and `group` for all but the routed
            experts: attention, shared experts and dense MLPs.
        scale_rule: As for `tilefold.quantize`.
        keep: Tensors whose names contain any of these stay floats.
        tilefold_only: Allows gpt-oss in another recipe than plain mxfp4, which is the one that
            other tools load.
    """
    size = native_group(format, group, "quantize_checkpoint: group")
    linear_size = native_group(
        linear_format or format, linear_group, "quantize_checkpoint: linear_group"
    )
    kept = [keep] if isinstance(keep, str) else list(keep)
    source = locate(path)
    with reporting(progress, "Quantizing") as report:
        fields = _native.quantize_checkpoint(
            source,
            Path(output),
            format,
            size,
            linear_format,
            linear_size,
            scale_rule,
            kept,
            tilefold_only,
            report,
            Context(threads),
        )
    return QuantizeReport(*fields)
