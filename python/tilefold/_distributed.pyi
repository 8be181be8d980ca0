import numpy as np
from numpy.typing import NDArray

from tilefold import _native
from tilefold._native import Context, Operand, Options, PackedWeights

class Pipeline:
    def __init__(self, chunks: int, depth: int, /) -> None: ...

class Experts:
    def __init__(self, local: _native.Experts, comm: int, /) -> None: ...
    def __call__(
        self,
        x: Operand,
        ids: NDArray[np.int32],
        weights: NDArray[np.float32],
        top_k: int,
        out: Operand,
        context: Context,
        /,
    ) -> None: ...
    @property
    def expert_count(self) -> int: ...
    @property
    def first_expert(self) -> int: ...

def library_version() -> str: ...
def refuse(comm: int, message: str, /) -> None: ...
def all_to_all_matmul(
    x: Operand,
    w: PackedWeights,
    out: Operand,
    comm: int,
    options: Options,
    pipeline: Pipeline,
    context: Context,
    /,
) -> None: ...
def matmul_all_to_all(
    a: Operand,
    w: PackedWeights,
    out: Operand,
    comm: int,
    options: Options,
    pipeline: Pipeline,
    context: Context,
    /,
) -> None: ...
