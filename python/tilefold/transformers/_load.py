"""Loads a model whose large layers go straight from the files into packed weights.

transformers builds the model without weights and lets a quantizer change it. Ours takes out the
layers that Tilefold can read by itself, lets transformers load the rest, and then fills the gaps.
"""

import copy
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

import tilefold
import tilefold.torch
from tilefold._hub import Source
from tilefold._progress import Progress, reporting
from tilefold.transformers import _layers
from tilefold.transformers._convert import Recipe, swap_layers
from tilefold.transformers._invariance import make_invariant

_HUB_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")
# What the names of a quantized tensor's companions end in.
_SCALES = re.compile(r"(weight_scale\w*|_scales|\.scales?|\.qweight)$")


class _Gap(nn.Module):
    """Holds a layer's place, and the bias that transformers loads for it."""

    def __init__(self, fill: Callable[[Any], nn.Module], linear: nn.Linear | None = None) -> None:
        super().__init__()
        self.fill = fill
        if linear is not None:
            self.bias = linear.bias
            # A parent's `_init_weights` may reach for it. It is no parameter, so it is not loaded.
            self.weight = torch.empty_like(linear.weight, device="meta")


class _Reader:
    """Finds a model's layers in its checkpoint."""

    def __init__(self, path: Path, recipe: Recipe) -> None:
        self._recipe = recipe
        self._checkpoint = tilefold.Checkpoint(path)
        self._stacks = [tilefold.Checkpoint(path, stack=each) for each in self._checkpoint.stacks]
        self._tensors = {each.name: each for each in self._checkpoint.tensors()}
        #: The scales that no layer has taken. transformers would misread their weights.
        self.unclaimed = {
            name for name in self._tensors if self._checkpoint.quantization and _SCALES.search(name)
        }

    def linear(self, name: str, module: Any, wanted: bool) -> _Gap | None:
        """Quantized weights can only be read here, so they are taken even if not `wanted`."""
        scales = {each for each in self.unclaimed if each.startswith(f"{name}.")}
        stored = self._tensors.get(f"{name}.weight")
        shape, dtype = tuple(module.weight.shape), module.weight.dtype
        if type(module) is not nn.Linear or not (scales or (wanted and stored is not None)):
            return None
        self.unclaimed -= scales

        def fill(gap: Any) -> nn.Module:
            weights = self._checkpoint.read_weights(name, like=torch.empty(0))
            if tuple(weights.shape) != shape:
                raise tilefold.Error(
                    f"{name} is {tuple(weights.shape)} in the checkpoint, but {shape} in the model"
                )
            return self._recipe.linear(weights, gap.bias, dtype)

        return _Gap(fill, module)

    def experts(self, name: str, module: Any, wanted: bool) -> _Gap | None:
        """The same for an expert layer, which is found by its number and its sizes."""
        numbers = re.findall(r"\.(\d+)\.", name)
        if not numbers or not (wanted or self.unclaimed):
            return None
        number, layer, recipe = int(numbers[-1]), _layers.read_experts(name, module), self._recipe
        found = [
            (stack, info)
            for stack in self._stacks
            if (info := self._describe(stack, number)) is not None
            and (info.expert_count, info.hidden_size, info.intermediate_size) == layer.down.shape
            and info.gated == (layer.gated if layer.activation.is_gated else None)
            and info.has_bias == module.has_bias
        ]
        if len(found) != 1:
            return None
        ((stack, info),) = found
        scales = {
            each
            for each in self.unclaimed
            if each.startswith(f"{info.name}.") and not re.search("shared|router|gate\\.", each)
        }
        if not (wanted or scales):
            return None
        self.unclaimed -= scales
        return _Gap(
            lambda _: tilefold.torch.Experts(
                stack.load_experts(
                    number,
                    format=recipe.format,
                    group=recipe.group_for(recipe.format),
                    input_format=recipe.input_format,
                    scale_rule=recipe.scale_rule,
                    activation=layer.activation,
                    progress=False,
                    threads=torch.get_num_threads(),
                )
            )
        )

    def _describe(self, stack: tilefold.Checkpoint, number: int) -> tilefold.LayerInfo | None:
        try:
            return stack.describe(number) if number in stack.layers else None
        except tilefold.Error:
            if self.unclaimed:
                raise
            return None  # transformers can load floats in a layout that Tilefold does not know.


@register_quantization_config("tilefold")
class _Config(QuantizationConfigMixin):  # type: ignore[misc]
    quant_method = "tilefold"

    def __init__(self, recipe: Recipe, progress: Progress) -> None:
        self.recipe = recipe
        self.progress = progress

    def __deepcopy__(self, memo: object) -> "_Config":
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method, **vars(self.recipe)}


@register_quantizer("tilefold")
class _Quantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = False

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return False

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Sequence[str], **kwargs: Any
    ) -> None:
        first = Path(checkpoint_files[0])
        if first.suffix != ".safetensors":
            return
        recipe = self.quantization_config.recipe
        reader = _Reader(first.parent, recipe)
        chosen = set(recipe.chosen(model))
        # Tensors that transformers renames, rearranges or ties as it loads them are left to it.
        changed = [
            re.compile(pattern)
            for each in get_model_conversion_mapping(model)
            for pattern in each.source_patterns
        ]
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}

        ignored = set(model._keys_to_ignore_on_load_unexpected or ())
        for name, module in list(model.named_modules()):
            gap, key = None, f"{name}.weight"
            if _layers.is_experts(module):
                gap = reader.experts(name, module, name in chosen)
            elif _layers.is_linear(module):
                plain = key not in tied and not any(each.search(key) for each in changed)
                gap = reader.linear(name, module, name in chosen and plain)
            if gap is not None:
                model.set_submodule(name, gap)
                ignored.add(rf"^{re.escape(name)}\.")
        model._keys_to_ignore_on_load_unexpected = ignored
        if reader.unclaimed:
            raise tilefold.Error(
                f"the checkpoint's {min(reader.unclaimed)} belongs to no linear or expert layer "
                f"that Tilefold finds in {type(model).__name__}"
            )

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        config = self.quantization_config
        gaps = [(name, each) for name, each in model.named_modules() if isinstance(each, _Gap)]
        with reporting(config.progress, "Packing") as report:
            total = len(gaps) + len(config.recipe.chosen(model))
            for done, (name, gap) in enumerate(gaps):
                report(done, total)
                model.set_submodule(name, gap.fill(gap))
            swap_layers(model, config.recipe, lambda done, _: report(len(gaps) + done, total))
        model.eval()


def from_pretrained(
    path: Source,
    format: str | None = "int8",
    *,
    linear_format: str | None = None,
    group: int | None = None,
    scale_rule: str = "floor",
    input_format: str = "precise",
    skip: Sequence[str] = (),
    output_head: bool = False,
    progress: Progress = None,
    model_class: Any = None,
    **options: Any,
) -> Any:
    """Loads a model from a folder or by its Hugging Face name, with Tilefold's layers in place.

    Quantized weights, such as gpt-oss's MXFP4 experts, are packed as they are and never become
    floats. Float weights are quantized a matrix at a time, with the arguments of `convert`.

    Args:
        model_class: The default is `transformers.AutoModelForCausalLM`.
        options: For the `from_pretrained` of that class, such as `dtype` or `revision`.
    """
    recipe = Recipe(format, linear_format, group, scale_rule, input_format, skip, output_head)
    config = options.pop("config", None)
    if config is None:
        shared = (*_HUB_OPTIONS, "trust_remote_code")
        config = transformers.AutoConfig.from_pretrained(
            path, **{name: options[name] for name in shared if name in options}
        )
    # Otherwise transformers would choose the checkpoint's own quantizer.
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)
    attention = options.get("attn_implementation") or config._attn_implementation
    loaded = (model_class or transformers.AutoModelForCausalLM).from_pretrained(
        path, config=config, quantization_config=_Config(recipe, progress), **options
    )
    make_invariant(loaded[0] if isinstance(loaded, tuple) else loaded, attention)
    return loaded
