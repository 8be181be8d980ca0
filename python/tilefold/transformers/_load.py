"""Loads a model whose large layers go straight from the files into packed weights.

transformers builds the model without weights and lets a quantizer change it. Ours takes out the
parameters that Tilefold can read by itself, lets transformers load the rest, and swaps the layers.
"""

import copy
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.core_model_loading import WeightRenaming
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

import tilefold
from tilefold import _native
from tilefold._hub import Source
from tilefold._progress import Progress, reporting
from tilefold.transformers._convert import Recipe, find_layers, swap_layers
from tilefold.transformers._invariance import make_invariant
from tilefold.transformers._stored import StoredModel, usual_name

# The configuration needs these too, and would not hand them on.
_SHARED_OPTIONS = (
    "cache_dir",
    "code_revision",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)
_NOWHERE = "tilefold_reads_this"


class _Diversion(WeightRenaming):  # type: ignore[misc]
    """Keeps some tensors of the checkpoint from transformers, by giving them all one new name."""

    def __init__(self, names: set[str]) -> None:
        super().__init__(_NOWHERE, _NOWHERE)
        self.names = names

    def rename_source_key(self, source_key: str) -> tuple[str, None]:
        return _NOWHERE if source_key in self.names else usual_name(source_key), None


@register_quantization_config("tilefold")
class _Config(QuantizationConfigMixin):  # type: ignore[misc]
    quant_method = "tilefold"

    def __init__(
        self, recipe: Recipe, progress: Progress, key_mapping: Any, quantized: bool
    ) -> None:
        self.recipe = recipe
        self.progress = progress
        self.key_mapping = key_mapping
        #: Whether the checkpoint's own settings say that it is.
        self.quantized = quantized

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
        config = self.quantization_config
        layers = find_layers(model)
        chosen = set(config.recipe.chosen(model, layers))
        files = [Path(each) for each in checkpoint_files]
        stored = StoredModel(model, files, config.key_mapping, config.quantized)
        with torch.device("cpu"):  # in place of the meta device, on which the model is built
            self._packers, self._taken = stored.take(layers, chosen)
        self._floats = stored.floats
        # Quantized weights can only be read here, so their layers are swapped even if not chosen.
        chosen |= {key.rpartition(".")[0] for key in self._packers}
        self._layers = {name: layer for name, layer in layers.items() if name in chosen}

        for key in (*self._packers, *self._floats):
            name, _, parameter = key.rpartition(".")
            module = model.get_submodule(name)
            # What is no parameter is not loaded, but `_init_weights` may still reach for it.
            vars(module)[parameter] = module._parameters.pop(parameter).detach()
        self._tied = model.all_tied_weights_keys
        model.all_tied_weights_keys = {
            target: source
            for target, source in self._tied.items()
            if target not in self._packers and source not in self._packers
        }
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, _NOWHERE}

    def update_weight_conversions(self, conversions: list[Any], *args: Any) -> list[Any]:
        return [_Diversion(self._taken), *conversions]

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        config = self.quantization_config
        model.all_tied_weights_keys = self._tied
        for key, values in self._floats.items():
            name, _, parameter = key.rpartition(".")
            module = model.get_submodule(name)
            dtype = vars(module).pop(parameter).dtype
            if any(each in key for each in model._keep_in_fp32_modules_strict or ()):
                dtype = torch.float32
            module.register_parameter(parameter, torch.nn.Parameter(values.to(dtype), False))
        with reporting(config.progress, "Packing") as report:
            swap_layers(model, config.recipe, report, self._layers, self._packers)
        del self._packers, self._taken, self._floats  # They hold the files open.
        model.eval()


def _find_config(path: Source, options: dict[str, Any]) -> tuple[Source, Any, dict[str, Any]]:
    """The model's folder or name, its configuration, and the options that are no settings of it."""
    if os.fspath(path).endswith(".gguf") or "gguf_file" in options:
        raise tilefold.Error(
            f"{options.get('gguf_file', path)} is GGUF, and from_pretrained loads safetensors and "
            "PyTorch files. tilefold.load_experts reads the layers of GGUF files"
        )
    config, file = options.pop("config", None), None
    if os.fspath(path).endswith(".safetensors"):
        file, path = Path(path), Path(path).parent
        if not (text := _native.Files(file.parent, [file]).config) and config is None:
            raise tilefold.Error(f"{file} holds no settings, and there is no config.json beside it")
    if not isinstance(config, transformers.PreTrainedConfig):
        kept = {name: options[name] for name in _SHARED_OPTIONS if name in options}
        for name in options.keys() & {"dtype", "torch_dtype"}:
            kept[name] = options.pop(name)
        if file is not None and config is None:
            settings = json.loads(text.removeprefix("\ufeff"))
            if settings.get("model_type") not in transformers.CONFIG_MAPPING:
                raise tilefold.Error(f"the settings of {file} name no model type of transformers")
            config_class = transformers.CONFIG_MAPPING[settings["model_type"]]
            config, options = config_class.from_dict(settings, return_unused_kwargs=True, **options)
            options.setdefault(
                "generation_config", transformers.GenerationConfig.from_model_config(config)
            )
        else:
            config, options = transformers.AutoConfig.from_pretrained(
                config or path, return_unused_kwargs=True, **options
            )
        options = {**options, **kept}
        options.pop("name_or_path", None)

    config = copy.deepcopy(config)
    for part in (config, config.get_text_config(decoder=True)):
        # `tilefold quantize` puts a remark there, to stop transformers' own loader.
        if str(vars(part).get("transformers_weights")).startswith("("):
            del part.transformers_weights
        if file is not None:
            part.transformers_weights = file.name
    return path, config, options


def from_pretrained(
    path: Source,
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
    model_class: Any = None,
    **options: Any,
) -> Any:
    """Loads a model from a folder or by its Hugging Face name, with Tilefold's layers in place.

    Quantized weights, such as FP8, NVFP4, GPTQ or AWQ, are packed as they are. Only those that the
    model needs as a tensor, such as a router's, become floats. Float weights are quantized a matrix
    at a time, with the arguments of `convert`.
    A weight that the checkpoint lacks is an error.

    Args:
        model_class: The default is `transformers.AutoModelForCausalLM`.
        options: For the `from_pretrained` of that class, such as `dtype`, `variant` or a setting.
    """
    recipe = Recipe(
        format, linear_format, group, scale_rule, input_format, skip, output_head, linear_group
    )
    if "quantization_config" in options:
        raise tilefold.Error(
            "Tilefold is the quantizer here: choose with format=, not quantization_config="
        )
    wants_report = options.pop("output_loading_info", False)
    folder, config, options = _find_config(path, options)
    # Otherwise transformers would choose the checkpoint's own quantizer.
    parts = (config, config.get_text_config(decoder=True))
    quantized = any([vars(part).pop("quantization_config", None) for part in parts])
    attention = options.get("attn_implementation") or config._attn_implementation
    model, report = (model_class or transformers.AutoModelForCausalLM).from_pretrained(
        folder,
        config=config,
        quantization_config=_Config(recipe, progress, options.get("key_mapping"), quantized),
        output_loading_info=True,
        **options,
    )
    if missing := sorted(
        [*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])]
    ):
        raise tilefold.Error(
            f"{path} has no weights that fit {missing[0]} of {type(model).__name__}, which would "
            f"be left random ({len(missing)} in all)"
        )
    make_invariant(model, attention)
    return (model, report) if wants_report else model
