"""Quantizing, dequantizing and packing."""

from collections.abc import Sequence
from typing import cast

from tilefold import _native
from tilefold._arrays import Array
from tilefold._devices import device_of, named, source_of
from tilefold._native import Error, PackedWeights
from tilefold._operands import Output, lower, optional, packed
from tilefold._quantized import STORAGE, Quantized
from tilefold._views import to_floats


def quantize(
    x: Array,
    format: str,
    *,
    group: int | None = None,
    scale_rule: str = "floor",
    smooth_scales: Array | None = None,
    out: Quantized | None = None,
    threads: int = 0,
) -> Quantized:
    """Quantizes floats of `[..., K]` along K.

    Args:
        format: `int8`, `mxfp4`, `mxfp8_e4m3` or `mxfp8_e5m2`; or, for weights, `nvfp4`, `int4`,
            `uint4` or `fp8_e4m3`. nvfp4 gets a global scale for each row.
        group: For the integers and fp8_e4m3, the values that share a scale. The default is a row.
        scale_rule: How an MX scale follows from its block: `floor`, `ceil`, `rceil` or `even`.
            `search` looks for the least error, in MX and all 4-bit formats.
        smooth_scales: `[K]` floats that multiply the columns first, as in SmoothQuant.
        out: A Quantized to fill and return.
        threads: The threads for this call. 0 means `tilefold.threads()`.
    """
    if format not in STORAGE:
        raise Error(f"quantize: format is {format!r}; expected one of {', '.join(STORAGE)}")
    device = device_of(x)
    source = lower(x, "quantize: x", device=device)
    output = Output("quantize", source.like, source.shape, format, group, out, device=device)
    smooth = optional(smooth_scales, "quantize: smooth_scales", device)
    device.run(
        device.native.quantize, source.operand, output.operand, scale_rule, smooth, threads=threads
    )
    result: Quantized = output.result()
    return result


def dequantize(
    q: Quantized, out_format: str | None = None, *, out: Array | None = None, threads: int = 0
) -> Array:
    """The values that `q` stands for, as float32, as `out_format`, or in `out`."""
    device = device_of(q)
    return to_floats(device, lower(q, "dequantize: q", device=device), out_format, out, threads)


def pack(
    weights: Quantized | Array | Sequence[Quantized | Array],
    *,
    gated: str | None = None,
    device: object = None,
    threads: int = 0,
) -> PackedWeights:
    """Rearranges weights for the kernels, once. No value changes.

    Args:
        weights: `[N, K]`, or `[E, N, K]` for groups, or a list of E matrices; quantized or floats,
            with any strides. The result does not refer to them.
        gated: Where a gated activation finds gate and up among the N rows: `halves`, or
            `interleaved` for even and odd rows. Left out, it means halves, a little more slowly.
        device: Where the result is to be used, as in `"cuda"`. By default, where `weights` are.
        threads: The threads for this call. 0 means `tilefold.threads()`.
    """
    layout = "none" if gated is None else gated
    first = weights[0] if isinstance(weights, list | tuple) and weights else weights
    target = device_of(first) if device is None else named(device)
    origin = source_of(first, target)
    if isinstance(weights, list | tuple):
        matrices = [
            lower(each, f"pack: weights[{i}]", device=origin).operand
            for i, each in enumerate(weights)
        ]
        return cast(
            PackedWeights, target.run(target.native.pack_each, matrices, layout, threads=threads)
        )
    source = lower(weights, "pack: weights", device=origin)
    if len(source.shape) not in (2, 3):
        raise Error(f"pack: weights must be [N, K] or [E, N, K], not {source.shape}")
    return cast(
        PackedWeights, target.run(target.native.pack, source.operand, layout, threads=threads)
    )


def borrow(weights: Quantized | Array, *, gated: str | None = None) -> PackedWeights:
    """Makes weights that stay where they are, such as in a mapped GGUF file. Nothing is read yet.

    Args:
        weights: `[N, K]` or `[E, N, K]`, as one of ggml's types or as floats, with contiguous rows.
            The result keeps them alive, and sees any change to them.
        gated: As in `pack`.
    """
    source = lower(weights, "borrow: weights")
    if len(source.shape) not in (2, 3):
        raise Error(f"borrow: weights must be [N, K] or [E, N, K], not {source.shape}")
    return _native.borrow_weights(source.operand, "none" if gated is None else gated)


def join(gate: PackedWeights, up: PackedWeights) -> PackedWeights:
    """Makes a gate and an up that were packed apart act as one pack with `gated="halves"`.

    Nothing is copied. They have one shape, and may have different formats. For the CPU only.
    """
    return _native.join(packed(gate, "join: gate"), packed(up, "join: up"))
