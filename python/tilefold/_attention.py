"""Attention whose bits do not depend on the batch."""

from typing import Any

from numpy.typing import NDArray

from tilefold import _arrays, _native
from tilefold._arrays import Array
from tilefold._native import Error

_FLOATS = ("float32", "bfloat16", "float16")


def _floats(array: Array, name: str, writable: bool = False) -> tuple[NDArray[Any], str]:
    bits, dtype = _arrays.borrow(array, f"attention: {name}", writable)
    if dtype not in _FLOATS:
        raise Error(f"attention: {name} is {dtype}, not one of {', '.join(_FLOATS)}")
    return bits.view(_arrays.held_as(dtype)), dtype


def _booleans(array: Array) -> NDArray[Any]:
    bits, dtype = _arrays.borrow(array, "attention: mask")
    if dtype not in ("bool", "bool8"):
        raise Error(f"attention: mask must be bool, not {dtype}. An additive mask is a bias")
    return bits


def attention(
    query: Array,
    key: Array,
    value: Array,
    *,
    mask: Array | None = None,
    bias: Array | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: int = 0,
    soft_cap: float = 0.0,
    sinks: Array | None = None,
    out: Array | None = None,
    threads: int = 0,
) -> Array:
    """Computes `softmax(scale * query @ key.mT + bias) @ value`, with the kind and type of `query`.

    A query's result depends only on that query and on the keys and values that it sees, in their
    order, bit for bit. One that sees no key gives zeros. B may be left out of every array.

    Args:
        query: Floats of `[B, H, Q, D]`.
        key: Floats of `[B, G, K, D]`. Each run of H / G query heads shares one of these heads.
        value: Floats of `[B, G, K, Dv]`.
        mask: Booleans that broadcast to `[B, H, Q, K]`. False hides a key.
        bias: Floats that broadcast likewise. -Inf hides a key, and so does the type's lowest value.
        scale: The default is `1 / sqrt(D)`.
        causal: Whether query i sees no key after `i + K - Q`. The last query stands at the last
            key, where PyTorch's `is_causal` puts the first query at the first key.
        window: If positive, a causal query sees only this many keys, counting its own.
        soft_cap: If positive, a score s becomes `soft_cap * tanh(s / soft_cap)` before the bias.
        sinks: Floats of `[H]`: one more score in each head's softmax, whose value is zero.
        out: Floats of `[B, H, Q, Dv]` to fill and return.
        threads: The threads for this call. 0 means `tilefold.threads()`.
    """
    queries, dtype = _floats(query, "query")
    values, _ = _floats(value, "value")
    if out is None:
        result = _arrays.empty((*queries.shape[:-1], *values.shape[-1:]), dtype)
    else:
        result, _ = _floats(out, "out", writable=True)
    _native.attention(
        queries,
        _floats(key, "key")[0],
        values,
        result,
        None if mask is None else _booleans(mask),
        None if bias is None else _floats(bias, "bias")[0],
        None if sinks is None else _floats(sinks, "sinks")[0],
        scale,
        causal,
        window,
        soft_cap,
        threads,
    )
    return _arrays.hand_back(result, dtype, query) if out is None else out
