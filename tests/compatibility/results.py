"""Results whose bits a release promises, each with the exact value that it stands for."""

import hashlib
import itertools
import math
from dataclasses import dataclass

import numpy as np

import tilefold

FORMATS = ("int8", "mxfp4", "mxfp8_e4m3", "mxfp8_e5m2")
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "swiglu", "geglu", "geglu_tanh")
#: The values and bytes of a block, and the bytes that hold the exponents of its scales.
GGML = {
    "q4_0": (32, 18, [1]),
    "q4_1": (32, 20, [1, 3]),
    "q5_0": (32, 22, [1]),
    "q5_1": (32, 24, [1, 3]),
    "q8_0": (32, 34, [1]),
    "q4_k": (256, 144, [1, 3]),
    "q5_k": (256, 176, [1, 3]),
    "q6_k": (256, 210, [209]),
    "iq4_nl": (32, 18, [1]),
    "iq4_xs": (256, 136, [1]),
    "ggml_mxfp4": (32, 17, [0]),
    "ggml_nvfp4": (64, 36, [0, 1, 2, 3]),
}


@dataclass
class Result:
    digest: str
    #: The words by which CHANGELOG.md may say that its bits have moved.
    subjects: tuple = ()
    #: Its error, as a share of the documented one.
    error: float = 0.0


def noise(seed, count):
    return hashlib.shake_128(str(seed).encode()).digest(count)


def floats(seed, *shape):
    """Heavy-tailed values that depend on no library's random numbers and on no rounding."""
    words = np.frombuffer(noise(seed, 4 * math.prod(shape)), "<i2").reshape(2, *shape)
    exponents = np.where(words[1] % 61 == 0, -11, -15)
    return np.ldexp(words[0].astype(np.float32), exponents.astype(np.int32))


def digest(*results):
    total = hashlib.sha256()
    for result in results:
        quantized = isinstance(result, tilefold.Quantized)
        for array in (result.data, result.scales) if quantized else (result,):
            total.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return total.hexdigest()[:16]


def exact(weights):
    return weights.dequantize().astype(np.float64)


def as_int8_blocks(x):
    return exact(tilefold.quantize(x.astype(np.float32), "int8", group=32))


def precise_error(y, compute):
    """docs/accuracy.md gives `precise` up to 1.3 times the error of int8 with a scale per 32.

    `compute` takes the function that rounds activations, and gives the result in float64.
    """
    wanted = compute(lambda x: x)
    return np.linalg.norm(y - wanted) / (1.3 * np.linalg.norm(compute(as_int8_blocks) - wanted))


def product_error(x, weights, y):
    return precise_error(y, lambda rounded: rounded(x) @ exact(weights).T)


def layer_error(x, ids, shares, gate_up, bias, down, y):
    def compute(rounded):
        total = np.zeros(y.shape)
        for expert in range(len(bias)):
            gate, up = np.split(rounded(x) @ exact(gate_up[expert]).T + bias[expert], 2, axis=1)
            gate = gate.clip(-100, 7)
            hidden = gate / (1 + np.exp(-1.702 * gate)) * (up.clip(-7, 7) + 1)
            share = (shares * (ids == expert)).sum(1, keepdims=True)
            total += share * (rounded(hidden) @ exact(down[expert]).T)
        return total

    return precise_error(y, compute)


def quantizers():
    x = floats(1, 150, 333)
    for format, rule in itertools.product(FORMATS, ("floor", "ceil", "rceil", "even")):
        q = tilefold.quantize(x, format, scale_rule=rule, smooth_scales=x[0])
        yield (
            f"quantize {format} {rule}",
            Result(digest(q, q.dequantize(), q.dequantize("float16"))),
        )
    for format, rule in itertools.product(("int4", "uint4", "nvfp4"), ("floor", "search")):
        q = tilefold.quantize(floats(1, 20, 256), format, scale_rule=rule)
        yield f"quantize {format} {rule}", Result(digest(q, q.dequantize()))


def integer_products():
    x, weights, bias = floats(1, 150, 333), floats(2, 3, 70, 333), floats(3, 70)
    ids, shares, biases = (
        np.arange(300).reshape(150, 2) % 4 - 1,
        floats(6, 150, 2),
        floats(5, 3, 70),
    )
    for format, group in ("int8", None), ("int8", 64), ("mxfp4", None):
        name = f"{format}/{group}"
        q = tilefold.quantize(weights, format, group=group)
        one, stack = tilefold.pack(q[0]), tilefold.pack(q, gated="halves")
        down = tilefold.quantize(floats(4, 3, 333, 35), format, group=group)
        for inputs in "precise", "per_token", "mxfp4":
            options = {"input_format": inputs}
            products = [
                *(tilefold.matmul(x[:rows], one, bias, **options) for rows in (1, 7, 150)),
                tilefold.grouped_matmul(x, stack, counts=[3, 0, 140], **options),
                tilefold.grouped_matmul_k(x, one, ends=[70, 70, 333], **options),
            ]
            y = tilefold.Experts(stack, down, "swiglu_clamped", biases, **options)(x, ids, shares)
            product, layer = Result(digest(*products)), Result(digest(y))
            if inputs == "precise":
                product.subjects = layer.subjects = ("`precise`",)
                product.error = product_error(x, q[0], products[2] - bias)
                layer.error = layer_error(x, ids, shares, q, biases, down, y)
            yield f"{name} x {inputs}", product
            yield f"{name} x {inputs} experts", layer
        for a_group in None, 32:
            a = tilefold.quantize(x, "int8", group=a_group)
            yield f"{name} x int8/{a_group}", Result(digest(tilefold.matmul(a, one, bias)))


def epilogues():
    x, bias = floats(1, 150, 333), floats(3, 70)
    a = tilefold.quantize(x, "int8")
    w = tilefold.pack(tilefold.quantize(floats(2, 3, 70, 333)[0], "int8"))
    for activation in ACTIVATIONS:
        yield activation, Result(digest(tilefold.matmul(a, w, bias, activation)))
    for format in "float16", *FORMATS:
        y = tilefold.matmul(a, w, out_format=format, residual=x[:, :70])
        yield f"to {format}", Result(digest(y))
    yield "to int32", Result(digest(tilefold.matmul(a, w, out_format="int32")))
    yield "route", Result(digest(tilefold.route(x, 8)[0]))


def ggml_blocks(format, rows, columns):
    values, size, exponents = GGML[format]
    blocks = np.frombuffer(noise(format, rows * columns // values * size), np.uint8).copy()
    blocks = blocks.reshape(-1, size)
    blocks[:, exponents] = blocks[:, exponents] % 4 + (120 if format == "ggml_mxfp4" else 32)
    return tilefold.Quantized(blocks.reshape(rows, -1), None, format)


def scaled_products():
    x, weights = floats(10, 40, 512), floats(11, 35, 512)
    groups = {"int4": 32, "uint4": 128, "nvfp4": None}
    operands = {each: tilefold.quantize(weights, each, group=groups[each]) for each in groups}
    operands |= {each: ggml_blocks(each, *weights.shape) for each in GGML}
    for format, q in operands.items():
        y = tilefold.matmul(x, tilefold.pack(q))
        subjects = ("`precise`", *(("ggml", "GGUF") if format in GGML else (f"`{format}`",)))
        yield f"{format} x precise", Result(digest(y), subjects, product_error(x, q, y))
        # Adding 0 leaves one sign of zero.
        yield f"dequantize {format}", Result(digest(q.dequantize() + 0))


def attention():
    """The bound is that of docs/attention.md."""
    width, count = 64, 150
    query, key, value = (floats(seed, 1, 2, count, width) / 2 for seed in (12, 13, 14))
    y = tilefold.attention(query, key, value, causal=True)
    query, key, value = (each.astype(np.float64) for each in (query, key, value))
    scores = np.where(np.tri(count, dtype=bool), query @ key.mT / 8, -np.inf)
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    shares /= shares.sum(-1, keepdims=True)
    slip = 2**-24 * (width / 8 + 10) * (abs(query) @ abs(key).mT / 8).max(-1, keepdims=True)
    bound = (np.expm1(2 * slip) + (count / 256 + 141) * 2**-24) * (shares @ abs(value))
    bound += (min(count * 2**-20, 2**-13) + count * 2**-44) * abs(value).max()
    yield "attention", Result(digest(y), ("attention",), (abs(y - shares @ value) / bound).max())


def results():
    parts = quantizers, integer_products, epilogues, scaled_products, attention
    return {name: result for part in parts for name, result in part()}
