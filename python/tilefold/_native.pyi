from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

version: str

class Error(ValueError): ...

def threads() -> int: ...
def set_threads(count: int) -> None: ...
def isa() -> str: ...
def set_isa(name: str) -> None: ...
def supported_isas() -> list[str]: ...
def release_workspace() -> None: ...

class Context:
    def __init__(self, threads: int = 0) -> None: ...

class Operand: ...

def borrow(capsule: object, /) -> tuple[NDArray[Any], tuple[int, int, int]]: ...
def lend(bits: NDArray[Any], code: int, /) -> object: ...

#: For each of ggml's types, the values and the bytes of a block.
BLOCKS: dict[str, tuple[int, int]]

def row_sizes(format: str, columns: int, group: int, /) -> tuple[int, int]: ...
def operand(
    format: str,
    data: NDArray[Any],
    scales: NDArray[Any] | None,
    extras: NDArray[Any] | None,
    columns: int,
    group: int,
    writable: bool,
) -> Operand: ...
def quantize(
    x: Operand, out: Operand, scale_rule: str, smooth_scales: Operand | None, context: Context
) -> None: ...
def dequantize(q: Operand, out: Operand, context: Context, /) -> None: ...

class PackedWeights:
    @property
    def format(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def group(self) -> int | None: ...
    @property
    def gated(self) -> str | None: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def parts(self) -> list[PackedWeights]: ...

def pack(weights: Operand, gated: str, context: Context, /) -> PackedWeights: ...
def join(gate: PackedWeights, up: PackedWeights, /) -> PackedWeights: ...
def borrow_weights(weights: Operand, gated: str, /) -> PackedWeights: ...
def pack_each(matrices: Sequence[Operand], gated: str, context: Context, /) -> PackedWeights: ...

class Activation:
    name: str
    is_gated: bool
    alpha: float
    limit: float
    shift: float
    def __init__(self, name: str, alpha: float, limit: float, shift: float, /) -> None: ...

class Options:
    def __init__(
        self,
        input_format: str,
        scale_rule: str,
        bias: Operand | None,
        activation: Activation,
        residual: Operand | None,
    ) -> None: ...

def matmul(
    a: Operand, w: PackedWeights, out: Operand, options: Options, context: Context, /
) -> None: ...
def matmul_list(
    problems: Sequence[tuple[Operand, PackedWeights, Operand, Options]], context: Context, /
) -> None: ...
def grouped_matmul(
    a: Operand,
    w: PackedWeights,
    kind: str,
    groups: NDArray[np.int64],
    out: Operand,
    options: Options,
    context: Context,
    /,
) -> None: ...

grouped_matmul_k = grouped_matmul

class Experts:
    gate_up: PackedWeights
    down: PackedWeights
    expert_count: int
    hidden_size: int
    intermediate_size: int
    activation: Activation
    input_format: str
    weigh_inputs: bool
    def weighing_inputs(self) -> Experts: ...
    def __init__(
        self,
        gate_up: PackedWeights,
        down: PackedWeights,
        activation: Activation,
        gate_up_bias: Operand | None,
        down_bias: Operand | None,
        input_format: str,
        scale_rule: str,
        context: Context,
    ) -> None: ...
    def __call__(
        self,
        x: Operand,
        ids: NDArray[np.int64],
        weights: NDArray[np.float32],
        top_k: int,
        out: Operand,
        context: Context,
        /,
    ) -> None: ...

def route(
    logits: Operand,
    ids: NDArray[np.int32],
    weights: NDArray[np.float32],
    top_k: int,
    normalize: bool,
    context: Context,
    /,
) -> None: ...
def route_by(
    logits: Operand,
    ids: NDArray[np.int32],
    weights: NDArray[np.float32],
    top_k: int,
    normalize: bool,
    scores: str,
    selection_bias: NDArray[np.float32],
    select_by_logits: bool,
    groups: int,
    top_groups: int,
    group_top_k: int,
    scale: float,
    expert_scales: NDArray[np.float32],
    /,
) -> None: ...

class Router:
    expert_count: int
    top_k: int
    hidden_size: int
    def __call__(
        self, x: Operand, ids: NDArray[np.int32], weights: NDArray[np.float32], context: Context, /
    ) -> None: ...

class Files:
    config: str
    quantized: bool
    def __init__(self, folder: Path, paths: Sequence[Path], /) -> None: ...
    def floats(self, module: str, /) -> NDArray[np.float32]: ...
    def tensors(self) -> list[tuple[str, str, tuple[int, ...], str]]: ...
    def inspect(self, module: str, /) -> tuple[tuple[int, ...], list[str], list[str]]: ...
    def is_zero(self, name: str, /) -> bool: ...
    def pack(
        self,
        modules: Sequence[tuple[str, bool]],
        runs: NDArray[np.int64],
        shape: Sequence[int],
        gated: str,
        format: str | None,
        group: int,
        scale_rule: str,
        context: Context,
    ) -> PackedWeights: ...

class Checkpoint:
    container: str
    model_type: str
    quantization: str
    files: list[Path]
    stacks: list[str]
    layers: list[int]
    def __init__(self, path: Path, stack: str, settings: dict[str, str], /) -> None: ...
    def tensors(self) -> list[tuple[str, str, tuple[int, ...], int]]: ...
    def fingerprint(self, layer: int, /) -> str: ...
    def shared_experts(self) -> Checkpoint: ...
    def describe(self, layer: int, /) -> dict[str, Any]: ...
    def load_experts(
        self,
        layer: int,
        format: str | None,
        group: int,
        input_format: str,
        scale_rule: str | None,
        activation: Activation | None,
        first_expert: int,
        expert_count: int | None,
        progress: Callable[[int, int], object],
        context: Context,
    ) -> Experts: ...
    def load_router(self, layer: int, top_k: int | None) -> Router: ...
    def read_weights(
        self, module: str, /
    ) -> tuple[
        str, tuple[int, ...], int, NDArray[np.uint8], NDArray[np.uint8], NDArray[np.uint8]
    ]: ...

def quantize_checkpoint(
    input: Path,
    output: Path,
    format: str,
    group: int,
    linear_format: str | None,
    linear_group: int,
    scale_rule: str,
    keep: Sequence[str],
    tilefold_only: bool,
    progress: Callable[[int, int], object],
    context: Context,
    /,
) -> tuple[str, dict[str, float], int, int, tuple[str, ...], bool]: ...

# These take NumPy arrays or DLPack capsules as they are.
def attention(
    query: object,
    key: object,
    value: object,
    out: object,
    mask: object,
    bias: object,
    sinks: object,
    scale: float | None,
    causal: bool,
    window: int,
    soft_cap: float,
    threads: int,
    slopes: object = None,
    key_blocks: str | None = None,
    value_blocks: str | None = None,
) -> None: ...
def gated_delta_rule(
    query: object,
    key: object,
    value: object,
    gate: object,
    beta: object,
    out: object,
    before: object,
    after: object,
    snapshots: Sequence[object],
    scale: float | None,
    norm_epsilon: float | None,
    rates: object,
    gate_bias: object,
    sigmoid_beta: bool,
    cyclic_heads: bool,
    threads: int,
) -> None: ...
def mamba2_scan(
    x: object,
    step: object,
    b: object,
    c: object,
    out: object,
    before: object,
    after: object,
    snapshots: Sequence[object],
    rates: object,
    step_bias: object,
    skip: object,
    softplus: bool,
    least_step: float,
    most_step: float,
    threads: int,
) -> None: ...
def causal_convolution(
    x: object,
    out: object,
    before: object,
    after: object,
    snapshots: Sequence[object],
    weights: object,
    bias: object,
    silu: bool,
    threads: int,
) -> None: ...
def gated_rms_norm(
    x: object, gains: object, gate: object, epsilon: float, out: object, threads: int, /
) -> None: ...
def linear_layer(
    x: object,
    weights: PackedWeights,
    bias: object,
    out: object,
    activation: Activation,
    input_format: str,
    scale_rule: str,
    threads: int,
) -> None: ...
def experts_layer(
    layer: Experts,
    x: object,
    ids: object,
    weights: object,
    top_k: int,
    out: object,
    threads: int,
    /,
) -> None: ...
def float_linear(x: object, weights: object, bias: object, out: object, threads: int) -> None: ...
def rotate_halves(x: object, cos: object, sin: object, out: object, /) -> bool: ...
def pointwise(function: str, x: object, out: object, threads: int, /) -> None: ...
def rms_norm(
    x: object, gains: object, shift: float, epsilon: float, out: object, threads: int, /
) -> None: ...
