"""Swaps the layers of a model that is in memory."""

import dataclasses
import fnmatch
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar

import torch
import transformers
from torch import nn

import tilefold
from tilefold._progress import Progress, Report, reporting
from tilefold._quantized import GROUPED
from tilefold.torch._modules import input_rule, packed_as
from tilefold.transformers import _layers
from tilefold.transformers._invariance import make_invariant
from tilefold.transformers._layers import Layer, Matrix
from tilefold.transformers._weight_readers import directly_read

#: Packs a matrix that is in a checkpoint's files, given format, group and scale rule.
Packer: TypeAlias = Callable[[str | None, int | None, str, Matrix], tilefold.PackedWeights]
Model = TypeVar("Model", bound=nn.Module)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Which float layers to swap, and for what. The fields are the arguments of `convert`."""

    format: str | None
    linear_format: str | None
    group: int | None
    scale_rule: str
    input_format: str
    skip: Sequence[str]
    output_head: bool
    linear_group: int | None

    def __post_init__(self) -> None:
        # A trial on one value, so that a bad option is refused before any layer changes.
        value = torch.ones(1, 1, device="cpu")
        for has_experts in (True, False):
            weights = packed_as(value, *self.options_for(has_experts))
            tilefold.matmul(value, weights, input_format=self.input_format)
        if self.group is not None and {self.format, self.linear_format}.isdisjoint(GROUPED):
            raise tilefold.Error(
                f"group is {self.group}, but only {', '.join(GROUPED)} have a choice of group size"
            )

    def options_for(self, has_experts: bool) -> tuple[str | None, int | None, str]:
        """The format, group and scale rule of a layer's weights."""
        format = self.format if has_experts else self.linear_format or self.format
        if not has_experts and self.linear_group is not None:
            return format, self.linear_group, self.scale_rule
        grouped = self.format if self.format in GROUPED else self.linear_format
        return format, self.group if format == grouped else None, self.scale_rule

    @property
    def skipped(self) -> Sequence[str]:
        return [self.skip] if isinstance(self.skip, str) else self.skip

    def chosen(self, model: nn.Module, layers: Mapping[str, Layer]) -> list[str]:
        """The names of the layers to swap."""
        head = _head_of(model)
        # transformers' own quantizers leave the layers that a model wants in full precision.
        kept = getattr(model, "_keep_in_fp32_modules", None) or ()
        return [
            name
            for name, layer in layers.items()
            if (self.output_head or model.get_submodule(name) is not head)
            and not _layers.is_router(name)
            and not layer.only_if_quantized
            and not _matches(name, [*self.skipped, *kept])
        ]


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)


def _head_of(model: Any) -> Any:
    return model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None


def find_layers(model: nn.Module) -> dict[str, Layer]:
    """All that could be swapped, by name."""
    found = {name: _layers.recognize(module) for name, module in model.named_modules() if name}
    read = directly_read(model)
    return {name: layer for name, layer in found.items() if layer is not None and name not in read}


def _check_floats(name: str, module: nn.Module) -> None:
    if hasattr(module, "weight_scale") or not all(
        each.dtype in (torch.float32, torch.bfloat16, torch.float16) for each in module.parameters()
    ):
        raise tilefold.Error(
            f"{name} does not hold float32, bfloat16 or float16 weights. "
            "tilefold.transformers.from_pretrained loads quantized checkpoints"
        )
    if any(each.is_meta for each in module.parameters()):
        raise tilefold.Error(
            f"the weights of {name} are not in memory: they are on the meta device"
        )


def _replacement(
    name: str, layer: Layer, recipe: Recipe, stored: Mapping[str, Packer]
) -> nn.Module:
    options = recipe.options_for(layer.has_experts)
    packed = [
        stored[key](*options, matrix)
        if (key := f"{name}.{matrix.parameter}") in stored
        else packed_as(matrix.floats(), *options, matrix.gated)
        for matrix in layer.matrices
    ]
    return layer.build(
        packed, {"input_format": recipe.input_format, "scale_rule": input_rule(recipe.scale_rule)}
    )


def _holds_float_experts(name: str, module: nn.Module) -> bool:
    """Only names tell experts from other weights, such as those of a convolution."""
    kind = type(module).__name__.lower()
    parameters = module.named_parameters(recurse=False)
    own: list[torch.Tensor] = [each for leaf, each in parameters if "bias" not in leaf]
    if kind.endswith("moe"):
        own += [each.weight for each in module.children() if isinstance(each, nn.Embedding)]
    named = "expert" in kind or kind.endswith("moe") or name.endswith("experts")
    return named and "norm" not in kind and any(each.ndim > 1 for each in own)


def _warn_of_float_experts(model: nn.Module, recipe: Recipe) -> None:
    left = {
        type(module).__name__
        for name, module in model.named_modules()
        if _holds_float_experts(name, module)
        and not _layers.is_router(name)
        and not _matches(name, recipe.skipped)
    }
    if left:
        warnings.warn(f"Tilefold left {', '.join(sorted(left))} as it is", stacklevel=4)


def _refuse(message: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise tilefold.Error(message)


def _forbid_methods(model: Any, names: Sequence[str], head: Any) -> None:
    """Replaces those that need the floats of a swapped layer, which would fail halfway."""
    if not hasattr(model, "save_pretrained"):
        return
    reasons = {
        "save_pretrained": "packed weights cannot be saved: "
        "tilefold.quantize_checkpoint writes a quantized model",
        "dequantize": "packed weights cannot become parameters again",
    }
    tied = getattr(model, "all_tied_weights_keys", {})
    if not {key.rpartition(".")[0] for pair in tied.items() for key in pair}.isdisjoint(names):
        for method in ("tie_weights", "init_weights", "post_init"):
            reasons[method] = f"{method} cannot tie packed weights"
        reasons["resize_token_embeddings"] = "resize_token_embeddings cannot tie packed weights"
    if head is not _head_of(model):
        reasons["resize_token_embeddings"] = (
            "the output head is packed, and cannot be resized: resize before converting, or leave "
            "out output_head=True"
        )
    for method, reason in reasons.items():
        vars(model)[method] = functools.partial(_refuse, reason)


def swap_layers(
    model: nn.Module,
    recipe: Recipe,
    report: Report,
    layers: dict[str, Layer],
    stored: Mapping[str, Packer],
) -> None:
    """Checks all `layers` first. Each then leaves that dictionary, and its floats are let go.

    `stored` has the parameters that have not been loaded, by their full names.
    """
    names, head = list(layers), _head_of(model)
    for name in names:
        _check_floats(name, model.get_submodule(name))
    for done, name in enumerate(names):
        report(done, len(names))
        model.set_submodule(name, _replacement(name, layers.pop(name), recipe, stored))
    report(len(names), len(names))
    for module in model.modules():
        # Some models then call their linear layers where they would have used the weights.
        if isinstance(module, transformers.PreTrainedModel):
            module.config._is_quantized = True
    _forbid_methods(model, names, head)
    _warn_of_float_experts(model, recipe)


def convert(
    model: Model,
    format: str | None = "int8",
    *,
    linear_format: str | None = None,
    group: int | None = None,
    linear_group: int | None = None,
    scale_rule: str = "floor",
    input_format: str = "precise",
    skip: Sequence[str] = (),
    output_head: bool = False,
    progress: Progress = None,
    attn_implementation: str | None = None,
) -> Model:
    """Swaps a float model's expert and linear layers for Tilefold's, in place, and returns it.

    Routers, embeddings, the layers that the model asks to keep in float32 and those whose `.weight`
    it computes with stay as they are. If a layer cannot be swapped, none is.

    Args:
        format: What the weights become, as for `tilefold.quantize`. None keeps the floats.
        linear_format: Another format for the linear layers, such as int8 beside mxfp4 experts.
        group: The values that share a scale in `format`, or in `linear_format` if only that has a
            choice. The default is 128 for int4 and uint4, and otherwise a whole row.
        linear_group: The same for the linear layers alone.
        scale_rule: As for `tilefold.quantize`. But for `search`, also for an MX `input_format`.
        input_format: What becomes of the activations, as for `tilefold.matmul`.
        skip: Modules to leave, by whole parts of their names: "self_attn", "layers.0", "*_proj".
        output_head: Whether to swap the layer that gives the logits too.
        progress: As for `tilefold.load_experts`.
        attn_implementation: Another attention than Tilefold's, such as "sdpa". A model that has
            another than transformers' default keeps it.
    """
    recipe = Recipe(
        format, linear_format, group, scale_rule, input_format, skip, output_head, linear_group
    )
    layers = find_layers(model)
    layers = {name: layers[name] for name in recipe.chosen(model, layers)}
    with reporting(progress, "Packing") as report:
        swap_layers(model, recipe, report, layers, {})
    make_invariant(model, attn_implementation)
    return model
