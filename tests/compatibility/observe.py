"""What a build of Tilefold offers and computes, using only what release 0.1.0 has."""

import dataclasses
import hashlib
import importlib
import inspect
import itertools
import json
import math
import os
import re
import subprocess
from pathlib import Path

import mpi4py
import numpy as np
import torch
from safetensors.numpy import save_file

import tilefold

ROOT = Path(__file__).parents[2]
BINARY = os.environ.get("TILEFOLD_BIN", str(ROOT / "build/release/bin/tilefold"))
MODULES = ("", ".torch", ".transformers", ".npu", ".distributed")
FORMATS = ("int8", "mxfp4", "mxfp8_e4m3", "mxfp8_e5m2")
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "swiglu", "geglu", "geglu_tanh")


def floats(seed, *shape):
    """Heavy-tailed values that depend on no library's random numbers and on no rounding."""
    data = hashlib.shake_128(str(seed).encode()).digest(4 * math.prod(shape))
    words = np.frombuffer(data, "<i2").reshape(2, *shape)
    exponents = np.where(words[1] % 61 == 0, -11, -15)
    return np.ldexp(words[0].astype(np.float32), exponents.astype(np.int32))


def digest(*results):
    total = hashlib.sha256()
    for result in results:
        quantized = isinstance(result, tilefold.Quantized)
        for array in (result.data, result.scales) if quantized else (result,):
            total.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return total.hexdigest()[:16]


def results():
    """Digests of results whose bits are promised."""
    found = {}
    x, weights, bias = floats(1, 150, 333), floats(2, 3, 70, 333), floats(3, 70)
    for format, rule in itertools.product(FORMATS, ("floor", "ceil", "rceil", "even")):
        q = tilefold.quantize(x, format, scale_rule=rule, smooth_scales=x[0])
        found[f"quantize {format} {rule}"] = digest(q, q.dequantize(), q.dequantize("float16"))

    for format, group in ("int8", None), ("int8", 64), ("mxfp4", None):
        name = f"{format}/{group}"
        q = tilefold.quantize(weights, format, group=group)
        one, stack = tilefold.pack(q[0]), tilefold.pack(q, gated="halves")
        down = tilefold.quantize(floats(4, 3, 333, 35), format, group=group)
        for inputs in "precise", "per_token", "mxfp4":
            options = {"input_format": inputs}
            layer = tilefold.Experts(stack, down, "swiglu_clamped", floats(5, 3, 70), **options)
            ids = np.arange(300).reshape(150, 2) % 4 - 1
            found[f"{name} x {inputs}"] = digest(
                *(tilefold.matmul(x[:rows], one, bias, **options) for rows in (1, 7, 150)),
                tilefold.grouped_matmul(x, stack, counts=[3, 0, 140], **options),
                tilefold.grouped_matmul_k(x, one, ends=[70, 70, 333], **options),
            )
            found[f"{name} x {inputs} experts"] = digest(layer(x, ids, floats(6, 150, 2)))
        for a_group in None, 32:
            a = tilefold.quantize(x, "int8", group=a_group)
            found[f"{name} x int8/{a_group}"] = digest(tilefold.matmul(a, one, bias))

    a, w = tilefold.quantize(x, "int8"), tilefold.pack(tilefold.quantize(weights[0], "int8"))
    for activation in ACTIVATIONS:
        found[activation] = digest(tilefold.matmul(a, w, bias, activation))
    for format in "float16", *FORMATS:
        result = tilefold.matmul(a, w, out_format=format, residual=x[:, :70])
        found[f"to {format}"] = digest(result)
    found["to int32"] = digest(tilefold.matmul(a, w, out_format="int32"))
    found["route"] = digest(tilefold.route(x, 8)[0])
    return found


def contents(path):
    """What a checkpoint of one layer holds, and what that layer and the whole model give."""
    checkpoint = tilefold.Checkpoint(path)
    info = checkpoint.describe(0)
    attention = checkpoint.read_weights("model.layers.0.self_attn.q_proj")
    found = {
        "tensors": len(checkpoint.tensors()),
        "layer": [info.expert_count, info.hidden_size, info.intermediate_size, info.top_k],
        "attention": digest(attention),
    }
    x = floats(7, 5, info.hidden_size)
    ids = np.arange(5).reshape(5, 1) % info.expert_count
    y = checkpoint.load_experts(0)(x, ids, floats(8, 5, 1))
    if "fp8" in path.name:
        found["near"] = y[0].tolist()
    else:
        found["result"] = digest(y)
    if path.is_dir():
        model = tilefold.transformers.from_pretrained(path, None, dtype=torch.float32)
        with torch.inference_mode():
            found["logits"] = model(torch.tensor([[3, 1, 4]])).logits[0, -1].tolist()
    return found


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
