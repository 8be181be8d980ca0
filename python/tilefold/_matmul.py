"""Dense and grouped multiplication."""

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypedDict

from tilefold import _native, _operands
from tilefold._activation import Activation
from tilefold._arrays import Array
from tilefold._devices import device_of
from tilefold._host import Device
from tilefold._native import Error, PackedWeights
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
    operator: str, device: Device, problem: Problem, slices: int | None = None
) -> tuple[_native.Operand, PackedWeights, _operands.Output, _native.Options]:
    """With `slices`, the result has one matrix for each group along K."""
    a = _operands.lower(problem.a, f"{operator}: a", flat=True, device=device)
    w = _operands.packed(problem.w, f"{operator}: w", device)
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
        device=device,
    )
    output = _operands.Output(
        operator, a.like, shape, problem.out_format, problem.out_group, problem.out, flat, device
    )
    return a.operand, w, output, options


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
    device = device_of(a)
    rows, weights, output, options = _lower("matmul", device, problem)
    device.run(device.native.matmul, rows, weights, output.operand, options, threads=threads)
    return output.result()


def matmul_list(problems: Iterable[Problem], *, threads: int = 0) -> list[Any]:
    """Runs unrelated multiplications, each with its own shape and formats, as one job."""
    problems = list(problems)
    device = device_of(problems[0].a if problems else None)
    lowered = [_lower(f"matmul_list: problem {i}", device, each) for i, each in enumerate(problems)]
    calls = [(a, w, output.operand, options) for a, w, output, options in lowered]
    device.run(device.native.matmul_list, calls, threads=threads)
    return [output.result() for _, _, output, _ in lowered]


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
    device = device_of(a)
    kind, groups = _operands.group_list(
        "grouped_matmul", device, counts=counts, ends=ends, pairs=pairs
    )
    rows, weights, output, lowered = _lower("grouped_matmul", device, Problem(a, w, **options))
    arguments = rows, weights, kind, device.export(groups), output.operand, lowered
    device.run(device.native.grouped_matmul, *arguments, threads=threads)
    return output.result()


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
    device = device_of(a)
    kind, groups = _operands.group_list("grouped_matmul_k", device, counts=counts, ends=ends)
    problem = Problem(a, w, **options)
    rows, weights, output, lowered = _lower("grouped_matmul_k", device, problem, len(groups))
    arguments = rows, weights, kind, device.export(groups), output.operand, lowered
    device.run(device.native.grouped_matmul_k, *arguments, threads=threads)
    return output.result()
