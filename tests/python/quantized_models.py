"""A tiny model for the quantization schemes: routed experts, a dense MLP beside them, attention."""

import json

import tiny_models
import torch
from safetensors.torch import load_file, save_file

MLP = "model.layers.0.mlp."
# For the files that are committed.
SMALL = {"vocab_size": 72, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}


def build(kind="qwen2_moe", **changes):
    """Every token uses both experts, so that no rounding can change a choice."""
    sizes = {"num_hidden_layers": 1}
    if kind == "llama":
        sizes["tie_word_embeddings"] = True
        return tiny_models.build(kind, "LlamaForCausalLM", **sizes | changes)
    sizes["num_experts_per_tok"] = 2
    if kind == "llama4_text":
        sizes |= {"num_local_experts": 2, "intermediate_size": 32, "moe_layers": [0]}
        return tiny_models.build(kind, "Llama4ForCausalLM", **sizes | changes)
    sizes |= {"num_experts": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    return tiny_models.build(kind, "Qwen2MoeForCausalLM", **sizes | changes)


def is_projection(name):
    return name.endswith("_proj.weight")


def read(folder):
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())


def write(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    tensors = {name: each.contiguous().clone() for name, each in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def run_in_float(model, folder, tensors):
    """Loads `tensors` into a model like `model` with transformers alone, through `folder`."""
    floats = {name: each.float() for name, each in tensors.items()}
    config = model.config.to_dict()
    config.pop("quantization_config", None)
    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    return type(model).from_pretrained(write(folder, floats, config), **options)


def quantize(model, folder, scratch, convert, settings):
    """Writes `model` with each projection replaced, and returns it with the rounded weights.

    `convert` gives a weight's tensors, by the last part of their names, and their values.
    """
    model.save_pretrained(scratch)
    floats, config = read(scratch)
    tensors = dict(floats)
    for name in filter(is_projection, list(floats)):
        stored, floats[name] = convert(tensors.pop(name))
        tensors |= {name.removesuffix("weight") + leaf: each for leaf, each in stored.items()}
    write(folder, tensors, config | {"quantization_config": settings})
    return run_in_float(model, scratch, floats)
