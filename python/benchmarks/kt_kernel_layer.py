"""One expert layer of Qwen3-30B-A3B's size in Tilefold and in kt-kernel, from the same checkpoint.

kt-kernel pins its own PyTorch, so install it and Tilefold in an environment of their own:

    pip install kt-kernel==0.7.2 .

kt-kernel picks its build for the processor, and refuses some of the schemes without AVX-512 BF16.
Where it has several kernels for one, each is timed, and the table names the fastest. All must give
Tilefold's result within rounding.

Besides its workers, kt-kernel has a thread that spins, and it is many times slower if that has no
core to itself. So both take one thread fewer than there are cores, unless told otherwise.
"""

import argparse
import contextlib
import functools
import itertools
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import kt_kernel  # type: ignore[import-not-found]
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

import tilefold

HIDDEN, INTERMEDIATE, TOP_K = 2048, 768, 8
Layer = Callable[[Tensor, Tensor, Tensor], Tensor]
OURS = "Tilefold"
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def random_bytes(*shape: int) -> Tensor:
    return torch.randint(256, shape, dtype=torch.uint8)


def random_scales(*shape: int) -> Tensor:
    return torch.rand(shape) + 0.5


def compressed_int4(n: int, k: int, group: int) -> dict[str, Tensor]:
    return {
        "weight_packed": random_bytes(n, k // 2).view(torch.int32),
        "weight_scale": (random_scales(n, k // group) / 256).bfloat16(),
        "weight_shape": torch.tensor([n, k]),
    }


def gptq(n: int, k: int) -> dict[str, Tensor]:
    return {
        "qweight": random_bytes(k // 8, 4 * n).view(torch.int32),
        "qzeros": torch.full((k // 128, n // 8), 0x77777777, dtype=torch.int32),
        "scales": (random_scales(k // 128, n) / 256).half(),
        "g_idx": torch.arange(k, dtype=torch.int32) // 128,
    }


def random_e4m3(n: int, k: int) -> Tensor:
    return (torch.randn(n, k) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)


def random_e8m0(n: int, k: int, low: int) -> Tensor:
    return torch.randint(low, low + 2, (n, k // 32), dtype=torch.uint8)


def floats(n: int, k: int) -> dict[str, Tensor]:
    return {"weight": (torch.randn(n, k) / 50).bfloat16()}


def fp8_blocks(n: int, k: int) -> dict[str, Tensor]:
    return {
        "weight": random_e4m3(n, k),
        "weight_scale_inv": random_scales(n // 128, k // 128) / 5000,
    }


def fp8_rows(n: int, k: int) -> dict[str, Tensor]:
    return {"weight": random_e4m3(n, k), "weight_scale": random_scales(n, 1) / 5000}


def mxfp8(n: int, k: int) -> dict[str, Tensor]:
    return {"weight": random_e4m3(n, k), "weight_scale_inv": random_e8m0(n, k, 114)}


def mxfp4(n: int, k: int) -> dict[str, Tensor]:
    scale = random_e8m0(n, k, 119).view(torch.float8_e8m0fnu)
    return {"weight": random_bytes(n, k // 2).view(torch.int8), "scale": scale}


def nvfp4(n: int, k: int) -> dict[str, Tensor]:
    return {
        "weight": random_bytes(n, k // 2),
        "weight_scale": (random_scales(n, k // 16) * 150).to(torch.float8_e4m3fn),
        "weight_scale_2": random_scales() / 20000,
    }


def compressed_config(**weights: Any) -> dict[str, Any]:
    return {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}


@dataclass(frozen=True)
class Scheme:
    #: kt-kernel's name for it.
    method: str
    matrix: Callable[[int, int], dict[str, Tensor]]
    quantization_config: dict[str, Any] | None = None
    #: The environment for each of kt-kernel's kernels that is timed.
    kernels: tuple[dict[str, str], ...] = ({},)
    #: kt-kernel reads some formats only under the names of one model.
    module: str = "mlp"
    projections: tuple[str, ...] = PROJECTIONS
    load_options: dict[str, Any] = field(default_factory=dict)


def int4(group: int, *kernels: str) -> Scheme:
    return Scheme(
        "RAWINT4",
        functools.partial(compressed_int4, group=group),
        compressed_config(type="int", num_bits=4, strategy="group", group_size=group),
        tuple({"KT_RAWINT4_BACKEND": kernel} for kernel in kernels),
    )


FP4_ON_AVX2 = {"KT_MXFP4_BACKEND": "avx2"}
FP8_CONFIG = {"quant_method": "fp8", "weight_block_size": [128, 128]}
NUMBERED = ("w1", "w3", "w2")
SCHEMES = {
    "int4-32": int4(32, "", "blocked", "avx2"),
    # Its AVX-512 kernels give NaN for these.
    "int4-128": int4(128, "avx2"),
    "gptq-128": Scheme("GPTQ_INT4", gptq, {"quant_method": "gptq", "bits": 4, "group_size": 128}),
    "nvfp4": Scheme(
        "NVFP4", nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, (FP4_ON_AVX2,)
    ),
    "mxfp4": Scheme("MXFP4", mxfp4, FP8_CONFIG, ({}, FP4_ON_AVX2), "ffn", NUMBERED),
    "fp8-blocks": Scheme("FP8", fp8_blocks, FP8_CONFIG),
    "fp8-rows": Scheme(
        "FP8_PERCHANNEL", fp8_rows, compressed_config(type="float", num_bits=8, strategy="channel")
    ),
    "mxfp8": Scheme(
        "MXFP8",
        mxfp8,
        {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
        module="block_sparse_moe",
        projections=NUMBERED,
    ),
    # Each library rounds these floats itself, with a scale for each row.
    "int8": Scheme("AMXINT8", floats, load_options={"format": "int8"}),
    "bfloat16": Scheme("BF16", floats, load_options={"format": "bfloat16"}),
}


def write_checkpoint(folder: Path, scheme: Scheme, experts: int) -> None:
    """Experts are drawn from a few different matrices, since random numbers are slow."""
    module = f"model.layers.0.{scheme.module}"
    tensors = {f"{module}.gate.weight": torch.zeros(experts, HIDDEN)}
    shapes = (INTERMEDIATE, HIDDEN), (INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)
    for name, shape in zip(scheme.projections, shapes, strict=True):
        matrices = itertools.cycle(scheme.matrix(*shape) for _ in range(5))
        for expert in range(experts):
            for key, part in next(matrices).items():
                tensors[f"{module}.experts.{expert}.{name}.{key}"] = part.clone()
    save_file(tensors, folder / "model.safetensors")
    config = {
        "model_type": "qwen3_moe",
        "hidden_act": "silu",
        "hidden_size": HIDDEN,
        "moe_intermediate_size": INTERMEDIATE,
        "num_hidden_layers": 1,
        "num_experts": experts,
        "num_experts_per_tok": TOP_K,
        "quantization_config": scheme.quantization_config,
    }
    (folder / "config.json").write_text(json.dumps(config))


@contextlib.contextmanager
def output_to_stderr() -> Iterator[None]:
    """kt-kernel logs to the standard output, also from C++."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def load_theirs(
    folder: Path, scheme: Scheme, experts: int, tokens: int, threads: int
) -> tuple[str, Layer]:
    """The kernel's name, and a call that skips the wrapper's copies and its task queue."""
    zeros: Any = torch.zeros
    # Pinned memory needs a GPU.
    with mock.patch("torch.zeros", lambda *a, **k: zeros(*a, **k | {"pin_memory": False})):
        wrapper = kt_kernel.KTMoEWrapper(
            layer_idx=0,
            num_experts=experts,
            num_experts_per_tok=TOP_K,
            hidden_size=HIDDEN,
            moe_intermediate_size=INTERMEDIATE,
            gpu_experts_mask=None,
            cpuinfer_threads=threads,
            threadpool_count=1,
            weight_path=str(folder),
            chunked_prefill_size=-(-tokens // 32) * 32,
            method=scheme.method,
        )
    places = torch.arange(experts)
    if scheme.method == "AMXINT8":
        tensors = load_file(folder / "model.safetensors")
        names = [f"model.layers.0.mlp.experts.{expert}" for expert in range(experts)]
        stacks = (
            torch.stack([tensors[f"{name}.{projection}.weight"] for name in names])
            for projection in PROJECTIONS
        )
        wrapper.load_weights_from_tensors(*stacks, places)
    else:
        # On AVX2, RAWINT4 goes on reading tensors that the wrapper frees, so its loader keeps them.
        read = wrapper.loader.load_experts("model.layers.0")
        kept = {name: [each.clone() for each in tensors] for name, tensors in read.items()}
        wrapper.loader.load_experts = lambda _: kept
        wrapper.load_weights(places)

    def run(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        count, out = torch.tensor([len(x)], dtype=torch.int32), torch.empty_like(x)
        arrays = (each.data_ptr() for each in (ids, weights, x, out))
        wrapper.moe.forward(count.data_ptr(), TOP_K, *arrays, False)
        return out

    return type(wrapper.moe).__name__, run


def best_seconds(layer: Layer, x: Tensor, routings: Iterator[Any], budget: float) -> float:
    """Each call takes other experts, so that the weights come from memory."""
    time.sleep(0.2)  # for the other library's threads to stop spinning
    times: list[float] = []
    while sum(times) < budget:
        ids, weights = next(routings)
        start = time.perf_counter()
        layer(x, ids, weights)
        times.append(time.perf_counter() - start)
    return min(times)


def random_routings(tokens: int, experts: int) -> list[tuple[Tensor, Tensor]]:
    """At one token, no expert returns until all the others have had their turn."""
    if tokens == 1:
        ids = torch.randperm(experts)[: experts // TOP_K * TOP_K].view(-1, 1, TOP_K)
    else:
        ids = torch.rand(4, tokens, experts).topk(TOP_K).indices
    return [(each, torch.randn(each.shape).softmax(-1)) for each in ids]


def compare(layers: dict[str, Layer], tokens: int, experts: int, rounds: int) -> str:
    """Cells of the table, for Tilefold's layer and the fastest of the others."""
    x = torch.randn(tokens, HIDDEN).bfloat16()
    routings = random_routings(tokens, experts)
    results = {name: layer(x, *routings[0]).float() for name, layer in layers.items()}
    ours = results.pop(OURS)
    differences = {name: float((its - ours).norm() / ours.norm()) for name, its in results.items()}
    for name, difference in differences.items():
        if not difference < 0.05:
            raise SystemExit(f"{name} differs by {difference:.1%} at {tokens} tokens")
    turns = itertools.cycle(routings)
    times = dict.fromkeys(layers, float("inf"))
    for _ in range(rounds):
        for name, layer in layers.items():
            times[name] = min(times[name], 1e3 * best_seconds(layer, x, turns, 0.2))
    best = min(results, key=times.__getitem__)
    ratio = times[best] / times[OURS]
    return f"{times[OURS]:.4g} | {times[best]:.4g} | {ratio:.2f} | {best} | {differences[best]:.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 32, 512])
    parser.add_argument("--experts", type=int, default=128)
    parser.add_argument("--threads", type=int, default=max(tilefold.threads() - 1, 1))
    parser.add_argument("--kt-threads", type=int, help="if not as many as --threads")
    parser.add_argument("--rounds", type=int, default=3, help="in which the two take turns")
    arguments = parser.parse_args()
    experts, threads = arguments.experts, arguments.threads
    kt_threads = arguments.kt_threads or threads

    torch.manual_seed(0)
    torch.set_num_threads(1)
    print(f"Tilefold: {tilefold.isa()}, {threads} thread(s).", end=" ")
    print(f"kt-kernel: {kt_kernel.__cpu_variant__}, {kt_threads} thread(s).\n")
    print("| Weights | Tokens | Tilefold, ms | kt-kernel, ms | Ratio | Its kernel | Difference |")
    print("|---|--:|--:|--:|--:|---|--:|", flush=True)
    for name in arguments.schemes:
        scheme = SCHEMES[name]
        with tempfile.TemporaryDirectory() as temporary, output_to_stderr():
            folder = Path(temporary)
            write_checkpoint(folder, scheme, experts)
            ours = tilefold.load_experts(folder, progress=False, **scheme.load_options)
            layers: dict[str, Layer] = {OURS: functools.partial(ours, threads=threads)}
            for environment in scheme.kernels:
                with mock.patch.dict(os.environ, environment):
                    kernel, layers[kernel] = load_theirs(
                        folder, scheme, experts, max(arguments.tokens), kt_threads
                    )
        for tokens in arguments.tokens:
            cells = compare(layers, tokens, experts, arguments.rounds)
            print(f"| {name} | {tokens} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
