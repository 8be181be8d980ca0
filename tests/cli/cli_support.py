"""Runs the tilefold command, and builds the layers that the tests give it."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

BINARY = os.environ.get(
    "TILEFOLD_BIN", str(Path(__file__).parents[2] / "build/release/bin/tilefold")
)
E, H, N, TOP_K = 4, 64, 96, 2  # experts, hidden size, intermediate size
BLOCK = "model.layers.0.mlp."
CONFIG = {"model_type": "mixtral", "hidden_act": "silu", "num_experts_per_tok": TOP_K}
# Values that bfloat16 holds, so that a router in either type makes the same choice.
X = torch.randn(9, H, generator=torch.Generator().manual_seed(0)).bfloat16().float()


def call(*arguments, **options):
    command = [BINARY, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def report(*arguments, **options):
    result = call(*arguments, "--json", "--threads", 1, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout)


def refusal(*arguments, **options):
    """The one line with which the command refuses."""
    result = call(*arguments, **options)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stdout + result.stderr
    return result.stderr


def run(model, scratch, *arguments):
    """The layer's result on X, and the report."""
    np.save(scratch / "x.npy", X.numpy())
    files = ["--input", scratch / "x.npy", "--output", scratch / "y.npy"]
    facts = report("run", model, *files, "--seconds", 0, *arguments)
    return torch.from_numpy(np.load(scratch / "y.npy")), facts


def assert_runs_as(expected, model, scratch, stored_format):
    """Rounding the activations costs under 1%; a wrong layout or scale costs far more."""
    activations = "precise" if stored_format == "float32" else "bfloat16"
    y, facts = run(model, scratch, "--format", stored_format, "--input-format", activations)
    assert facts["format"] == stored_format
    assert error(y, expected) < (1e-5 if stored_format == "float32" else 0.01)
    return facts


def error(got, expected):
    return float((got.double() - expected.double()).norm() / expected.double().norm())


def randn(*shape, seed=0):
    """Rows of many sizes, so that a scale in the wrong place shows."""
    generator = torch.Generator().manual_seed(seed)
    sizes = 2.0 ** torch.randint(-4, -1, (*shape[:-1], 1), generator=generator)
    return (torch.randn(*shape, generator=generator) * sizes).bfloat16().float()


ROUTER = randn(E, H, seed=9)


def float_experts():
    """Gate, up and down, each for all the experts."""
    return [randn(E, N, H, seed=1), randn(E, N, H, seed=2), randn(E, H, N, seed=3)]


def numbered(stacks, suffix="weight", block=BLOCK, leaves=("gate_proj", "up_proj", "down_proj")):
    return {
        f"{block}experts.{expert}.{leaf}.{suffix}": stack[expert].clone()
        for leaf, stack in zip(leaves, stacks, strict=True)
        for expert in range(E)
    }


def float_tensors():
    return numbered(float_experts()) | {BLOCK + "gate.weight": ROUTER}


def swiglu(gate, up):
    return torch.nn.functional.silu(gate) * up


def layer(
    gate, up, down, biases=(0, 0, 0), router=ROUTER, router_bias=0, activation=swiglu, shares=None
):
    """The definition, with every expert applied to every token."""
    top = (X @ router.T + router_bias).topk(TOP_K)
    if shares is None:
        shares = torch.zeros(len(X), E).scatter(1, top.indices, top.values.softmax(1))
    gates = torch.einsum("th,enh->ten", X, gate) + biases[0]
    ups = torch.einsum("th,enh->ten", X, up) + biases[1]
    results = torch.einsum("ten,ehn->teh", activation(gates, ups), down) + biases[2]
    return torch.einsum("te,teh->th", shares, results)


def save(folder, tensors, config=CONFIG, name="model.safetensors"):
    folder.mkdir(parents=True, exist_ok=True)
    save_file({key: value.contiguous() for key, value in tensors.items()}, folder / name)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def save_shards(folder, tensors, count=3):
    """Deals the tensors out in turn, so that the layer spans all the shards."""
    index = {}
    for shard in range(count):
        name = f"model-{shard + 1:05}-of-{count:05}.safetensors"
        keys = list(tensors)[shard::count]
        save(folder, {key: tensors[key] for key in keys}, name=name)
        index |= dict.fromkeys(keys, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return folder


def tiny_model(model_type, **settings):
    """A model of one layer that transformers builds, with weights large enough to matter."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": H, "intermediate_size": N, "num_hidden_layers": 1, "vocab_size": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    tokens = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = AutoConfig.for_model(model_type, **(sizes | heads | tokens | settings))
    model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for seed, parameter in enumerate(model.parameters()):
        parameter.copy_(randn(*parameter.shape, seed=seed))
    return model


def feed_forward(model):
    block = model.model.layers[0]
    name = next(
        each for each in ("mlp", "block_sparse_moe", "feed_forward") if hasattr(block, each)
    )
    result = getattr(block, name)(X[None])
    return (result[0] if isinstance(result, tuple) else result).reshape(X.shape)
