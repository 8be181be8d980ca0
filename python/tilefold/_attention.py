"""Attention whose bits do not depend on the batch."""

from typing import Any

from numpy.typing import NDArray

from tilefold import _arrays, _native
from tilefold._arrays import Array
from tilefold._floats import Floats
from tilefold._native import BLOCKS, Error
from tilefold._quantized import Quantized

_FLOATS = Floats("attention")


def _cache(cache: Array | Quantized, name: str) -> tuple[NDArray[Any], str | None]:
    """The floats, or the bytes of blocks and their format."""
    if not isinstance(cache, Quantized):
        return _FLOATS.read(cache, name), None
    if cache.format not in BLOCKS:
        raise Error(f"attention: {name} is {cache.format}, not floats or one of ggml's types")
    return _arrays.borrow(cache.data, f"attention: {name}")[0], cache.format


def _booleans(array: Array) -> NDArray[Any]:
    bits, dtype = _arrays.borrow(array, "attention: mask")
    if dtype not in ("bool", "bool8"):
        raise Error(f"attention: mask must be bool, not {dtype}. An additive mask is a bias")
    return bits


def attention(
    query: Array,
    key: Array | Quantized,
    value: Array | Quantized,
    *,
    mask: Array | None = None,
    bias: Array | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: int = 0,
    soft_cap: float = 0.0,
    sinks: Array | None = None,
    slopes: Array | None = None,
    out: Array | None = None,
    threads: int = 0,
) -> Array:
    """Computes `softmax(scale * query @ key.mT + bias) @ value`, with the kind and type of `query`.

    A query's result depends only on that query and on the set of keys and values that it sees, bit
    for bit. One that sees no key gives zeros. B may be left out of every array. `key` and `value`
    may each be a `Quantized` of q8_0, q4_0, q4_1, q5_0, q5_1 or iq4_nl.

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
        slopes: Floats of `[H]` that multiply each head's bias, as in ALiBi.
        out: Floats of `[B, H, Q, Dv]` to fill and return.
        threads: The threads for this call. 0 means `tilefold.threads()`.
    """
    queries, dtype = _FLOATS.typed(query, "query")
    keys, key_blocks = _cache(key, "key")
    values, value_blocks = _cache(value, "value")
    value_shape = value.shape if isinstance(value, Quantized) else values.shape
    result = _FLOATS.result(out, (*queries.shape[:-1], *value_shape[-1:]), dtype)
    _native.attention(
        queries,
        keys,
        values,
        result,
        None if mask is None else _booleans(mask),
        _FLOATS.optional(bias, "bias"),
        _FLOATS.optional(sinks, "sinks"),
        scale,
        causal,
        window,
        soft_cap,
        threads,
        _FLOATS.optional(slopes, "slopes"),
        key_blocks,
        value_blocks,
    )
    return _arrays.hand_back(result, dtype, query) if out is None else out
