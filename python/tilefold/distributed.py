"""Operators over the ranks of an mpi4py communicator, which multiply while their data travels.

Everything here is collective: all the ranks call it, in the same order. If they disagree on shapes
or formats, or one has a bad argument, all raise the same `tilefold.Error` and write nothing.
Results equal those of one process, bit for bit.
"""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from mpi4py import MPI

from tilefold import _experts, _native, _operands
from tilefold._arrays import Array
from tilefold._checkpoint import Checkpoint
from tilefold._hub import Source
from tilefold._matmul import MatmulOptions, Problem
from tilefold._native import Context, Error, PackedWeights
from tilefold._quantized import Quantized

if TYPE_CHECKING:
    from typing_extensions import Unpack

try:
    import tilefold._distributed as _distributed
except ModuleNotFoundError as error:
    raise ImportError("tilefold was built without MPI: install one, and build again") from error

__all__ = ["Experts", "all_to_all_matmul", "load_experts", "matmul_all_to_all"]

_ours, _theirs = _distributed.library_version(), MPI.Get_library_version().rstrip("\0")
if _ours != _theirs:
    raise ImportError(f"tilefold uses the MPI {_ours[:60]!r}, and mpi4py uses {_theirs[:60]!r}")


@contextlib.contextmanager
def _preparing(operator: str, comm: MPI.Intracomm) -> Iterator[int]:
    """Yields the handle of `comm`. If the body fails, the other ranks' call of `operator` does."""
    if not isinstance(comm, MPI.Comm):
        raise Error(f"{operator}: comm must be an mpi4py communicator, not {type(comm).__name__}")
    if not MPI.Is_initialized() or MPI.Is_finalized():
        raise Error(f"{operator}: MPI is not running")
    if comm == MPI.COMM_NULL:
        raise Error(f"{operator}: comm is COMM_NULL, or has been freed")
    try:
        yield comm.py2f()
    except Exception as error:
        cause = "" if isinstance(error, Error) else f"{operator}: {type(error).__name__}: "
        _distributed.refuse(comm.py2f(), f"{cause}{error}".encode(errors="replace").decode())


def _multiply(
    operator: str,
    a: Array | Quantized,
    w: PackedWeights,
    comm: MPI.Intracomm,
    pipeline: tuple[int, int],
    threads: int,
    options: MatmulOptions,
) -> Any:
    with _preparing(operator, comm) as handle:
        problem = Problem(a, _operands.packed(w, f"{operator}: w"), **options)
        rows = _operands.lower(a, f"{operator}: a")
        if len(rows.shape) != 2:
            raise Error(f"{operator}: a must have two dimensions, not {rows.shape}")
        height, width = rows.shape[0], _operands.result_columns(w, problem.activation)
        if operator == "all_to_all_matmul":
            product = shape = (_share(operator, height, "rows of a", comm), width)
        else:
            product = (height, width)
            shape = (comm.size * height, _share(operator, width, "columns of the product", comm))
        epilogue = _operands.matmul_options(
            operator,
            product,
            bias=problem.bias,
            activation=problem.activation,
            residual=problem.residual,
            input_format=problem.input_format,
            scale_rule=problem.scale_rule,
        )
        output = _operands.Output(
            operator, rows.like, shape, problem.out_format, problem.out_group, problem.out
        )
        settings = _distributed.Pipeline(*pipeline), Context(threads)
    getattr(_distributed, operator)(rows.operand, w, output.operand, handle, epilogue, *settings)
    return output.result()


def _share(operator: str, size: int, what: str, comm: MPI.Intracomm) -> int:
    if size % comm.size:
        raise Error(f"{operator}: {comm.size} ranks do not divide the {size} {what}")
    return size // comm.size


def all_to_all_matmul(
    a: Array | Quantized,
    w: PackedWeights,
    comm: MPI.Intracomm,
    *,
    chunks: int = 0,
    depth: int = 4,
    threads: int = 0,
    **options: "Unpack[MatmulOptions]",
) -> Any:
    """An all-to-all of the rows of `a`, and then `matmul`.

    With R ranks and b = S / R, rank r multiplies `A[i, s*H + h] = a_of_rank_s[r*b + i, h]` and
    returns `[b, N]`.

    Args:
        a: `[S, H]`, which travels as it is. An int8 row's scale becomes a group scale of A.
        w: Packed `[N, R*H]` weights.
        comm: An mpi4py communicator.
        chunks: The pieces into which the rows are cut, at most. 0 lets the plan choose.
        depth: The chunks that may be under way at once.
        threads: The threads for this call. 0 means `tilefold.threads()`.
        options: As for `matmul`.
    """
    return _multiply("all_to_all_matmul", a, w, comm, (chunks, depth), threads, options)


def matmul_all_to_all(
    a: Array | Quantized,
    w: PackedWeights,
    comm: MPI.Intracomm,
    *,
    chunks: int = 0,
    depth: int = 4,
    threads: int = 0,
    **options: "Unpack[MatmulOptions]",
) -> Any:
    """`matmul`, and then an all-to-all of the columns of its result C, which is `[S, N]`.

    With R ranks and c = N / R, rank r returns the floats `y[s*S + i, j] = C_of_rank_s[i, r*c + j]`.
    The arguments are those of `all_to_all_matmul`. A bias or a residual applies to C.
    """
    return _multiply("matmul_all_to_all", a, w, comm, (chunks, depth), threads, options)


class Experts:
    """An expert layer whose experts are spread over the ranks.

    Args:
        local: This rank's experts, which are numbered after those of the ranks before it.
        comm: An mpi4py communicator.
    """

    def __init__(self, local: _experts.Experts, comm: MPI.Intracomm) -> None:
        with _preparing("Experts", comm) as handle:
            if not isinstance(local, _experts.Experts):
                raise Error(f"Experts: local must be tilefold.Experts, not {type(local).__name__}")
            if not isinstance(local._native, _native.Experts):
                raise Error("Experts: local must be on the CPU")
        self._native = _distributed.Experts(local._native, handle)
        self._local, self._comm = local, comm

    def __call__(
        self,
        x: Array,
        expert_ids: Array,
        expert_weights: Array,
        *,
        out: Array | None = None,
        threads: int = 0,
    ) -> Array:
        """As `tilefold.Experts`, on this rank's own tokens, of which it may have any number.

        The ids count through the experts of all the ranks.
        """
        with _preparing("Experts", self._comm):
            tokens = _operands.lower(x, "Experts: x", flat=True)
            ids, weights = _experts.lower_routing(
                "Experts", tokens.shape, expert_ids, expert_weights
            )
            narrow = ids.astype(np.int32)
            if (too_wide := ids[narrow != ids]).size:
                raise Error(f"Experts: the expert id {too_wide[0]} is out of range")
            format = tokens.format if out is None else None
            output = _operands.Output("Experts", tokens.like, tokens.shape, format, None, out, True)
            context = Context(threads)
        self._native(tokens.operand, narrow, weights, ids.shape[-1], output.operand, context)
        return output.result()

    @property
    def expert_count(self) -> int:
        """The experts of all the ranks together."""
        return self._native.expert_count

    @property
    def first_expert(self) -> int:
        """The id of this rank's first expert."""
        return self._native.first_expert

    @property
    def local(self) -> _experts.Experts:
        """This rank's experts."""
        return self._local

    def __repr__(self) -> str:
        return (
            f"Experts(expert_count={self.expert_count}, first_expert={self.first_expert}, "
            f"local={self.local!r})"
        )


def load_experts(
    path: Source | Checkpoint, layer: int, comm: MPI.Intracomm, **options: Any
) -> Experts:
    """Shares out a layer's experts evenly. Each rank reads only its own.

    Args:
        path: A Checkpoint, or what one opens: a file, a folder, or a Hugging Face model name.
        options: As for `Checkpoint.load_experts`. Only rank 0 shows progress by default.
    """
    with _preparing("load_experts", comm):
        checkpoint = path if isinstance(path, Checkpoint) else Checkpoint(path)
        chosen = options.pop("experts", None)
        if chosen is None:
            chosen = range(checkpoint.describe(layer).expert_count)
        least, larger = divmod(len(chosen), comm.size)
        begin, end = (rank * least + min(rank, larger) for rank in (comm.rank, comm.rank + 1))
        if comm.rank > 0:
            options.setdefault("progress", False)
        local = checkpoint.load_experts(layer, experts=chosen[begin:end], **options)
        own = f"experts {chosen} of {checkpoint._native.fingerprint(layer)}"
    # Only once that has passed is it certain that all the ranks are still here.
    experts = Experts(local, comm)
    asked = comm.allgather(own)
    for rank, other in enumerate(asked):
        if other != asked[0]:
            raise Error(f"load_experts: rank 0 loads {asked[0]}, but rank {rank} loads {other}")
    return experts
