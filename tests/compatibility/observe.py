"""What a build of Tilefold offers and reads, using only what the last recorded release has."""

import dataclasses
import importlib
import inspect
import json
import os
import re
import subprocess
from pathlib import Path

import mpi4py
import numpy as np
import torch
from results import digest, floats
from safetensors.numpy import save_file

import tilefold

ROOT = Path(__file__).parents[2]
BINARY = os.environ.get("TILEFOLD_BIN", str(ROOT / "build/release/bin/tilefold"))
MODULES = ("", ".torch", ".transformers", ".npu", ".distributed")
MATRIX = r"(_proj|_linear|w\d)(\.weight|\.weight_packed|_blocks)$"


def contents(path):
    """What a checkpoint of one layer holds, and what that layer and the whole model give."""
    checkpoint = tilefold.Checkpoint(path)
    info = checkpoint.describe(0)
    matrices = [each.name for each in checkpoint.tensors() if re.search(MATRIX, each.name)]
    weights = [checkpoint.read_weights(name, like=torch.ones(1)) for name in matrices]
    x = floats(7, 5, info.hidden_size)
    ids = np.arange(5).reshape(5, 1) % info.expert_count
    y = checkpoint.load_experts(0)(x, ids, floats(8, 5, 1))
    found = {
        "tensors": len(checkpoint.tensors()),
        "layer": [info.expert_count, info.hidden_size, info.intermediate_size, info.top_k],
        "attention": digest(checkpoint.read_weights("model.layers.0.self_attn.q_proj")),
        "weights": digest(*(each.dequantize().float().numpy() for each in weights)),
        "near": y[0].tolist(),
    }
    if "fp8" not in path.name:
        found["result"] = digest(y)
    if path.is_dir():
        model = tilefold.transformers.from_pretrained(path, None, dtype=torch.float32)
        with torch.inference_mode():
            found["logits"] = model(torch.tensor([[3, 1, 4]])).logits[0, -1].tolist()
    return found


def c_names(tree):
    header = (tree / "include/tilefold/tilefold.h").read_text()
    return sorted(set(re.findall(r"\b(?:tilefold|TILEFOLD)_\w+", re.sub(r"//.*", "", header))))


def parameters(function):
    """Each as its name, kind and default. None if it is compiled, or not a function."""
    if inspect.isclass(function):
        function = function.__init__
    if not inspect.isfunction(function):
        return None
    return [
        f"{each.name} {each.kind.name}"
        + ("" if each.default is each.empty else f" = {each.default!r}")
        for each in inspect.signature(function).parameters.values()
    ]


def python_names():
    mpi4py.rc.initialize = False  # a process that has started MPI cannot run mpirun
    found = {}
    for module in (importlib.import_module("tilefold" + name) for name in MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = parameters(value)
            if not inspect.isclass(value):
                continue
            members = [each for each in vars(value) if each[0] != "_" or each == "__call__"]
            if dataclasses.is_dataclass(value):
                found[path] = None  # a report, which only Tilefold makes
                members += [field.name for field in dataclasses.fields(value)]
            for member in members:
                found[f"{path}.{member}"] = parameters(getattr(value, member, None))
    return found


def call(*arguments):
    result = subprocess.run([BINARY, *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, (arguments, result.stderr)
    return result.stdout


def flags(command):
    """The flags in a command's help, and as FLAG=NAME each of their choices."""
    found, flag = [], ""
    for line in call(command, "--help").splitlines():
        if first := re.match(r"  (-[-\w,]+|[A-Z]+)( |$)", line):
            flag = first[1].split(",")[-1]
            found += [each for each in first[1].split(",") if each[0] == "-"]
        elif choices := re.match(r" +One of (.*)", line):
            found += [f"{flag}={choice}" for choice in choices[1].split(", ")]
    return found


def key_paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, prefix)}
    if not isinstance(value, dict):
        return set()
    paths = {prefix + key for key in value}
    return paths.union(*(key_paths(item, f"{prefix}{key}.") for key, item in value.items()))


def json_keys(checkpoints, scratch):
    """The keys that some typical command lines print."""
    model, y = checkpoints / "mixtral-int8", scratch / "y.npy"
    source = scratch / "floats.safetensors"
    save_file({"model.layers.0.self_attn.q_proj.weight": floats(9, 32, 32)}, source)
    shape = "--m", 128, "--n", 256, "--k", 512
    lines = {
        "info": ("info",),
        "info of a model": ("info", model, "--tensors"),
        "run": ("run", model, "--layer", 0, "--tokens", 3, "--seconds", 0.01, "--output", y),
        "compare": ("compare", y, y, "--atol", 0),
        "quantize": ("quantize", source, scratch / "out.safetensors", "--format", "mxfp4"),
        "plan": ("plan", *shape, "--experts", 2, "--activation", "swiglu"),
        "plan for a chip": ("plan", *shape, "--chip", "ascend950"),
        "simulate": ("simulate", *shape, "--chip", "ascend950", "--check", "--verify"),
        "bench": ("bench", *shape, "--seconds", 0.01),
    }
    return {
        name: sorted(key_paths(json.loads(call(*line, "--json", "--threads", 1, "-q"))))
        for name, line in lines.items()
    }
