"""Swaps the layers of a model that is in memory."""

import dataclasses
import fnmatch
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

import tilefold
import tilefold.torch
from tilefold._progress import Progress, Report, reporting
from tilefold.torch._modules import packed_as
from tilefold.transformers import _layers
from tilefold.transformers._invariance import make_invariant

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

    def __post_init__(self) -> None:
        # A trial on one value, so that a bad option is refused before any layer changes.
        value = torch.ones(1, 1, device="cpu")
        for format in (self.format, self.linear_format or self.format):
            weights = packed_as(value, format, self.group_for(format), self.scale_rule)
            tilefold.matmul(value, weights, input_format=self.input_format)
        if self.group is not None and "int8" not in (self.format, self.linear_format):
            raise tilefold.Error(f"group is {self.group}, but only int8 has a choice of group size")

    def group_for(self, format: str | None) -> int | None:
        return self.group if format == "int8" else None

    def chosen(self, model: nn.Module) -> list[str]:
        """The names of the layers to swap."""
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
        skip = [self.skip] if isinstance(self.skip, str) else list(self.skip)
        # transformers' own quantizers leave the layers that a model wants in full precision.
        skip += getattr(model, "_keep_in_fp32_modules", None) or ()
        return [
            name
            for name, module in model.named_modules()
            if name
            and (_layers.is_experts(module) or _layers.is_linear(module))
            and (self.output_head or module is not head)
            and not _layers.is_router(name)
            and not any(fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in skip)
        ]

    def linear(
        self, weights: Tensor | tilefold.Quantized, bias: Tensor | None, dtype: torch.dtype
    ) -> tilefold.torch.Linear:
        format = self.linear_format or self.format
        packed = packed_as(weights, format, self.group_for(format), self.scale_rule)
        return tilefold.torch.Linear(
            packed, bias, input_format=self.input_format, scale_rule=self.scale_rule, dtype=dtype
        )

    def experts(self, layer: _layers.ExpertLayer) -> tilefold.torch.Experts:
        return tilefold.torch.Experts.from_float(
            **layer._asdict(),
            format=self.format,
            group=self.group_for(self.format),
            scale_rule=self.scale_rule,
            input_format=self.input_format,
        )


def _check_layer(name: str, module: nn.Module) -> None:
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
    if _layers.is_experts(module):
        _layers.read_experts(name, module)


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise tilefold.Error(
        "packed weights cannot be saved: tilefold.quantize_checkpoint writes a quantized model"
    )


def swap_layers(model: nn.Module, recipe: Recipe, report: Report) -> None:
    """Checks every layer first. Each one's floats are then let go as soon as it is packed."""
    names = recipe.chosen(model)
    for name in names:
        _check_layer(name, model.get_submodule(name))
    for done, name in enumerate(names):
        report(done, len(names))
        module: Any = model.get_submodule(name)
        if _layers.is_experts(module):
            model.set_submodule(name, recipe.experts(_layers.read_experts(name, module)))
        else:
            weights = _layers.linear_weights(module)
            model.set_submodule(name, recipe.linear(weights, module.bias, weights.dtype))
    report(len(names), len(names))

    unknown = {
        type(module).__name__
        for name, module in model.named_modules()
        if name.endswith(".experts")
        and not _layers.is_experts(module)
        and any(each.ndim == 3 for each in module.parameters())
    }
    if unknown:
        warnings.warn(f"Tilefold left {', '.join(sorted(unknown))} as it is", stacklevel=3)
    if hasattr(model, "save_pretrained"):
        model.__dict__["save_pretrained"] = _refuse_to_save


def convert(
    model: Model,
    format: str | None = "int8",
    *,
    linear_format: str | None = None,
    group: int | None = None,
    scale_rule: str = "floor",
    input_format: str = "precise",
    skip: Sequence[str] = (),
    output_head: bool = False,
    progress: Progress = None,
    attn_implementation: str | None = None,
) -> Model:
    """Swaps a float model's expert and linear layers for Tilefold's, in place, and returns it.

    Routers, embeddings and the layers that the model asks to keep in float32 stay as they are. If
    a layer cannot be swapped, none is.

    Args:
        format: What the weights become, as for `tilefold.quantize`. None keeps the floats.
        linear_format: Another format for the linear layers, such as int8 beside mxfp4 experts.
        group: For int8, the values that share a scale. The default is a whole row.
        scale_rule: For MX weights and an MX `input_format`.
        input_format: What becomes of the activations, as for `tilefold.matmul`.
        skip: Modules to leave, by whole parts of their names: "self_attn", "layers.0", "*_proj".
        output_head: Whether to swap the layer that gives the logits too.
        progress: As for `tilefold.load_experts`.
        attn_implementation: Another attention than Tilefold's, such as "sdpa". A model that has
            another than transformers' default keeps it.
    """
    recipe = Recipe(format, linear_format, group, scale_rule, input_format, skip, output_head)
    with reporting(progress, "Packing") as report:
        swap_layers(model, recipe, report)
    make_invariant(model, attn_implementation)
    return model
