"""Dense and grouped multiplication."""

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypedDict

from tilefold import _native, _operands
from tilefold._activation import Activation
from tilefold._arrays import Array
from tilefold._dispatch import dispatched
from tilefold._native import Context, Error, PackedWeights
from tilefold._quantized import Quantized

if TYPE_CHECKING:
    from typing_extensions import Unpack


class MatmulOptions(TypedDict, total=False):
    """The keywords that the grouped operators share with `matmul`."""

    bias: Array | None
    activation: str | Activation | None
    out_format: str | None
    residual: Array | None
    input_format: str
    scale_rule: str
    out_group: int | None
    out: Array | Quantized | None


@dataclasses.dataclass(eq=False)
class Problem:
    """The arguments of one `matmul`, for `matmul_list`."""

    a: Array | Quantized
    w: PackedWeights
    bias: Array | None = None
    activation: str | Activation | None = None
    out_format: str | None = None
    _: dataclasses.KW_ONLY
    residual: Array | None = None
    input_format: str = "precise"
    scale_rule: str = "floor"
    out_group: int | None = None
    out: Array | Quantized | None = None


def _lower(
    operator: str, problem: Problem, slices: int | None = None
) -> tuple[_native.Operand, PackedWeights, _operands.Output, _native.Options]:
    """With `slices`, the result has one matrix for each group along K."""
    a = _operands.lower(problem.a, f"{operator}: a", flat=True)
    w = _operands.packed(problem.w, f"{operator}: w")
    shape = (*a.shape[:-1], _operands.result_columns(w, problem.activation))
    flat = slices is None
    if slices is not None:
        if len(a.shape) != 2:
            raise Error(f"{operator}: a must be [M, K], not {a.shape}")
        shape = (slices, *shape)
    options = _operands.matmul_options(
        operator,
        shape,
        bias=problem.bias,
        activation=problem.activation,
        residual=problem.residual,
        input_format=problem.input_format,
        scale_rule=problem.scale_rule,
        flat=flat,
    )
    output = _operands.Output(
        operator, a.like, shape, problem.out_format, problem.out_group, problem.out, flat
    )
    return a.operand, w, output, options


@dispatched
def matmul(
    a: Array | Quantized,
    w: PackedWeights,
    bias: Array | None = None,
    activation: str | Activation | None = None,
    out_format: str | None = None,
    *,
    residual: Array | None = None,
    input_format: str = "precise",
    scale_rule: str = "floor",
    out_group: int | None = None,
    out: Array | Quantized | None = None,
    threads: int = 0,
) -> Any:
    """Computes `activation(a @ w.T + bias) + residual`, as the same kind of array as `a`.

    A row of the result depends on that row of `a` and on the weights alone, bit for bit.

    Args:
        a: `[..., K]`, as floats or a Quantized.
        w: Packed `[N, K]` weights.
        bias: `[N]` floats, or int32 to add to the raw sums.
        activation: A name or an Activation. A gated one leaves N / 2 columns.
        out_format: `float32` (the default), `bfloat16`, `float16`, `int32` for the raw sums, or a
            quantized format, which returns a Quantized.
        residual: Floats of the result's shape.
        input_format: What becomes of a float `a`: `precise`, `per_token`, `bfloat16`, or an MX
            format.
        scale_rule: For an MX `input_format` and an MX result.
        out_group: For an int8 result, the values that share a scale. The default is a whole row.
        out: An array or a Quantized to fill and return. It may be the residual.
        threads: The threads for this call. 0 means `tilefold.threads()`.
    """
    problem = Problem(
        a,
        w,
        bias,
        activation,
        out_format,
        residual=residual,
        input_format=input_format,
        scale_rule=scale_rule,
        out_group=out_group,
        out=out,
    )
    rows, weights, output, options = _lower("matmul", problem)
    _native.matmul(rows, weights, output.operand, options, Context(threads))
    return output.result()


def matmul_list(problems: Iterable[Problem], *, threads: int = 0) -> list[Any]:
    """Runs unrelated multiplications, each with its own shape and formats, as one job."""
    lowered = [_lower(f"matmul_list: problem {i}", each) for i, each in enumerate(problems)]
    calls = [(a, w, output.operand, options) for a, w, output, options in lowered]
    _native.matmul_list(calls, Context(threads))
    return [output.result() for _, _, output, _ in lowered]


@dispatched
def grouped_matmul(
    a: Array | Quantized,
    w: PackedWeights,
    *,
    counts: Array | None = None,
    ends: Array | None = None,
    pairs: Array | None = None,
    threads: int = 0,
    **options: "Unpack[MatmulOptions]",
) -> Any:
    """Multiplies consecutive groups of the rows of `a` by the matrices of `w`, `[E, N, K]`.

    Give the groups in exactly one way, as a list or an array. They may be empty, and rows past the
    last come out zero.

    Args:
        counts: The rows of each group.
        ends: The cumulative end of each group.
        pairs: `(expert, count)` pairs, with experts in any order, left out or repeated.
        options: As for `matmul`. The bias may also be `[E, N]`.
    """
    kind, groups = _operands.group_list("grouped_matmul", counts=counts, ends=ends, pairs=pairs)
    rows, weights, output, lowered = _lower("grouped_matmul", Problem(a, w, **options))
    _native.grouped_matmul(rows, weights, kind, groups, output.operand, lowered, Context(threads))
    return output.result()


@dispatched
def grouped_matmul_k(
    a: Array | Quantized,
    w: PackedWeights,
    *,
    counts: Array | None = None,
    ends: Array | None = None,
    threads: int = 0,
    **options: "Unpack[MatmulOptions]",
) -> Any:
    """Multiplies each of G slices of K by itself: `[M, K]` and `[N, K]` give `[G, M, N]`.

    Args:
        counts: The columns of each slice. The sums of an empty one are zero.
        ends: Or else the cumulative end of each.
        options: As for `matmul`. The bias may also be `[G, N]`.
    """
    kind, groups = _operands.group_list("grouped_matmul_k", counts=counts, ends=ends)
    problem = Problem(a, w, **options)
    rows, weights, output, lowered = _lower("grouped_matmul_k", problem, len(groups))
    _native.grouped_matmul_k(rows, weights, kind, groups, output.operand, lowered, Context(threads))
    return output.result()
