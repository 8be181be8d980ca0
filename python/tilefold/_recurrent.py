"""The layers that carry a state from token to token.

A sequence has the same bits token by token as in one call, alone or in a batch. Each function
returns `out`, or else an array of the kind and type of its values. These arguments are common:

- `state`: what the earlier tokens left, which is updated in place. Without it the state starts as
  zeros, and is dropped.
- `snapshots`: fewer than T arrays like `state`. Entry i receives the state without the last i + 1
  tokens, so that speculation can take them back.
- `threads`: the threads for this call. 0 means `tilefold.threads()`.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilefold import _arrays, _native
from tilefold._arrays import Array
from tilefold._floats import Floats
from tilefold._native import Error


def _states(
    floats: Floats, state: Array | None, snapshots: Sequence[Array]
) -> tuple[object, object, list[NDArray[Any]]]:
    memory = floats.optional(state, "state", writable=True)
    return memory, memory, [floats.typed(each, "a snapshot", True)[0] for each in snapshots]


def _values(floats: Floats, array: Array, name: str, axes: str) -> tuple[NDArray[Any], str]:
    values, dtype = floats.typed(array, name)
    if values.ndim != axes.count(",") + 1:
        raise Error(f"{floats.operator}: {name} has the shape {list(values.shape)}, not {axes}")
    return values, dtype


def gated_delta_rule(
    query: Array,
    key: Array,
    value: Array,
    gate: Array,
    beta: Array,
    *,
    state: Array | None = None,
    snapshots: Sequence[Array] = (),
    scale: float | None = None,
    norm_epsilon: float | None = None,
    rates: Array | None = None,
    gate_bias: Array | None = None,
    sigmoid_beta: bool = False,
    cyclic_heads: bool = False,
    out: Array | None = None,
    threads: int = 0,
) -> Array:
    """For each token and head: `S *= exp(gate)`, `S += beta * outer(value - S @ key, key)`, and
    `out = scale * S @ query`.

    Args:
        query: Floats of `[B, T, G, D]`.
        key: Floats of `[B, T, G, D]`. Each run of H / G heads shares one of these heads.
        value: Floats of `[B, T, H, Dv]`, which is also the shape of the result.
        gate: The logarithm of the decay: `[B, T, H]`, or `[B, T, H, D]` for one in each column.
        beta: Floats of `[B, T, H]`.
        state: float32 of `[B, H, Dv, D]`, which is updated in place. The default is zeros.
        snapshots: Entry i receives the state without the last i + 1 tokens.
        scale: The default is `1 / sqrt(D)`.
        norm_epsilon: If given, each query and key x becomes `x / sqrt(sum(x * x) + norm_epsilon)`.
        rates: Floats of `[H]`. If given, a gate g becomes `rate * softplus(g + gate_bias)`.
        gate_bias: Floats of `[H]`.
        sigmoid_beta: Whether `beta` passes through a sigmoid first.
        cyclic_heads: Whether head h has the keys of head `h % G` instead, as in GGUF files.
    """
    floats = Floats("gated_delta_rule")
    values, dtype = _values(floats, value, "value", "[B, T, H, Dv]")
    result = floats.result(out, values.shape, dtype)
    _native.gated_delta_rule(
        floats.read(query, "query"),
        floats.read(key, "key"),
        values,
        floats.read(gate, "gate"),
        floats.read(beta, "beta"),
        result,
        *_states(floats, state, snapshots),
        scale,
        norm_epsilon,
        floats.optional(rates, "rates"),
        floats.optional(gate_bias, "gate_bias"),
        sigmoid_beta,
        cyclic_heads,
        threads,
    )
    return _arrays.hand_back(result, dtype, value) if out is None else out


def mamba2_scan(
    x: Array,
    step: Array,
    rates: Array,
    b: Array,
    c: Array,
    *,
    state: Array | None = None,
    snapshots: Sequence[Array] = (),
    step_bias: Array | None = None,
    skip: Array | None = None,
    softplus: bool = True,
    step_limits: tuple[float, float] = (-math.inf, math.inf),
    out: Array | None = None,
    threads: int = 0,
) -> Array:
    """For each token and head: `S = exp(rate * step) * S + step * outer(x, b)`, and
    `out = S @ c + skip * x`.

    Args:
        x: Floats of `[B, T, H, P]`, which is also the shape of the result.
        step: Floats of `[B, T, H]`. Each becomes `clip(softplus(step + step_bias), *step_limits)`.
        rates: Floats of `[H]`, which are Mamba's A.
        b: Floats of `[B, T, G, N]`. Each run of H / G heads shares one of these groups.
        c: Floats of `[B, T, G, N]`.
        state: float32 of `[B, H, P, N]`, which is updated in place. The default is zeros.
        snapshots: Entry i receives the state without the last i + 1 tokens.
        step_bias: Floats of `[H]`.
        skip: Floats of `[H]`, which are Mamba's D.
        softplus: False leaves the softplus out.
    """
    floats = Floats("mamba2_scan")
    values, dtype = _values(floats, x, "x", "[B, T, H, P]")
    result = floats.result(out, values.shape, dtype)
    _native.mamba2_scan(
        values,
        floats.read(step, "step"),
        floats.read(b, "b"),
        floats.read(c, "c"),
        result,
        *_states(floats, state, snapshots),
        floats.read(rates, "rates"),
        floats.optional(step_bias, "step_bias"),
        floats.optional(skip, "skip"),
        softplus,
        *step_limits,
        threads,
    )
    return _arrays.hand_back(result, dtype, x) if out is None else out


def causal_convolution(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    *,
    state: Array | None = None,
    snapshots: Sequence[Array] = (),
    silu: bool = False,
    out: Array | None = None,
    threads: int = 0,
) -> Array:
    """A causal convolution along the tokens, in each channel by itself.

    Args:
        x: Floats of `[B, T, C]`, which is also the shape of the result.
        weights: Floats of `[C, W]`. The last tap meets the present token.
        bias: Floats of `[C]`.
        state: Floats of `[B, C, W - 1]`: the latest inputs, oldest first. It is updated in place.
        snapshots: Entry i receives the state without the last i + 1 tokens.
        silu: Whether the results pass through SiLU.
    """
    floats = Floats("causal_convolution")
    values, dtype = _values(floats, x, "x", "[B, T, C]")
    result = floats.result(out, values.shape, dtype)
    _native.causal_convolution(
        values,
        result,
        *_states(floats, state, snapshots),
        _values(floats, weights, "weights", "[C, W]")[0],
        floats.optional(bias, "bias"),
        silu,
        threads,
    )
    return _arrays.hand_back(result, dtype, x) if out is None else out


def gated_rms_norm(
    x: Array,
    gains: Array,
    gate: Array,
    epsilon: float = 1e-6,
    *,
    out: Array | None = None,
    threads: int = 0,
) -> Array:
    """`x / sqrt(mean(x * x) + epsilon) * gains * silu(gate)`, over the last dimension.

    `x` and `gate` are floats of `[..., N]`, and `gains` of `[N]`.
    """
    floats = Floats("gated_rms_norm")
    values, dtype = floats.typed(x, "x")
    gates, result = floats.read(gate, "gate"), floats.result(out, values.shape, dtype)
    for name, each in ("gate", gates), ("out", result):
        if each.shape != values.shape:
            raise Error(f"gated_rms_norm: {name} has the shape {each.shape}, not {values.shape}")
    rows, gates = np.ascontiguousarray(values), np.ascontiguousarray(gates)
    _native.gated_rms_norm(rows, floats.read(gains, "gains"), gates, epsilon, result, threads)
    return _arrays.hand_back(result, dtype, x) if out is None else out
