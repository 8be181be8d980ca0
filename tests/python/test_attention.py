"""What the bindings add to attention: batches, broadcasting, kinds of array and errors."""

import gguf
import numpy as np
import pytest
import torch
from torch.nn import functional

import tilefold
import tilefold.torch
from tilefold.torch import _direct


def operands(dtype=torch.float32):
    torch.manual_seed(0)
    shapes = (2, 5, 6, 24), (2, 70, 2, 24), (2, 70, 2, 16)
    return [torch.randn(shape).to(dtype).transpose(1, 2) for shape in shapes]


def expected(query, key, value, mask=None, **options):
    doubles = (each.double() for each in (query, key, value))
    return functional.scaled_dot_product_attention(*doubles, mask, enable_gqa=True, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(70,), (5, 70), (2, 1, 1, 70), (6, 5, 70), (2, 6, 5, 70)])
def test_masks_and_biases_broadcast(dtype, shape):
    arrays = operands(dtype)
    mask, bias = torch.rand(shape) < 0.7, torch.randn(shape).to(dtype)
    both = bias.double().masked_fill(~mask, -torch.inf).expand(2, 6, 5, 70)
    got = tilefold.attention(*arrays, mask=mask, bias=bias, scale=0.3)
    torch.testing.assert_close(
        got, expected(*arrays, both, scale=0.3).to(dtype), atol=1e-4, rtol=torch.finfo(dtype).eps
    )


def test_numpy_without_a_batch_and_with_out():
    tensors = operands()
    query, key, value = (each[1].numpy() for each in tensors)
    band = torch.ones(5, 70, dtype=torch.bool).tril(65).triu(57)
    got = tilefold.attention(query, key, value, causal=True, window=9)
    np.testing.assert_allclose(got, expected(*tensors, band)[1], atol=3e-5)
    out = np.full((16, 5, 6), np.nan, np.float32).T
    assert tilefold.attention(query, key, value, mask=band.numpy(), out=out, threads=3) is out
    assert (out == got).all()


def test_a_quantized_cache_gives_the_bits_of_its_values():
    random = np.random.default_rng(0)
    query = random.standard_normal((2, 4, 3, 64), np.float32)
    blocks, floats = [], []
    for name, width in ("q8_0", 64), ("q4_1", 96):
        kind = gguf.GGMLQuantizationType[name.upper()]
        data = gguf.quantize(random.standard_normal((2, 2, 70, width), np.float32), kind)
        blocks.append(tilefold.Quantized(data, None, name))
        floats.append(gguf.dequantize(data, kind))
    assert np.array_equal(tilefold.attention(query, *blocks), tilefold.attention(query, *floats))
    with pytest.raises(tilefold.Error, match="key has the shape"):
        tilefold.attention(query, blocks[1], blocks[1])


def test_slopes_multiply_the_bias():
    bias, slopes = -torch.rand(5, 70), torch.rand(6)
    got = tilefold.attention(*operands(), bias=bias, slopes=slopes)
    assert torch.equal(got, tilefold.attention(*operands(), bias=slopes[:, None, None] * bias))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": torch.ones(1, 2, 70, 24)}, r"key has the shape \[1, 2, 70, 24\]"),
        ({"value": torch.ones(2, 2, 69, 16)}, "value has the shape"),
        ({"query": torch.ones(5, 24)}, "3 or 4 dimensions"),
        ({"query": torch.ones(2, 5, 5, 24)}, "no multiple"),
        ({"key": torch.ones(2, 2, 70, 24).double()}, "key is float64"),
        ({"mask": torch.ones(5, 70)}, "An additive mask is a bias"),
        ({"bias": torch.ones(5, 70, dtype=torch.bool)}, "bias is bool"),
        ({"bias": torch.ones(4, 70)}, r"must broadcast to \[2, 6, 5, 70\]"),
        ({"sinks": torch.ones(2)}, "sinks has the shape"),
        ({"out": torch.ones(2, 6, 5, 24)}, "out has the shape"),
        ({"out": torch.ones(1, 6, 5, 16).expand(2, -1, -1, -1)}, "overlaps"),
        ({"window": 3}, "needs causal"),
    ],
)
def test_bad_arguments(change, message):
    arguments = dict(zip(("query", "key", "value"), operands(), strict=True))
    with pytest.raises(tilefold.Error, match=message):
        tilefold.attention(**arguments | change)


def test_the_pytorch_operator():
    arguments = (*operands(), None, None, torch.randn(6), None, True, 9, 2.0)
    torch.library.opcheck(
        torch.ops.tilefold.attention, arguments, test_utils=("test_schema", "test_faketensor")
    )
    wanted = tilefold.attention(*operands(), sinks=arguments[5], causal=True, window=9, soft_cap=2)
    assert torch.equal(torch.ops.tilefold.attention(*arguments), wanted)


@pytest.fixture
def each_isa():
    def isas():
        for name in tilefold.supported_isas():
            tilefold.set_isa(name)
            yield name

    before = tilefold.isa()
    yield isas
    tilefold.set_isa(before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("depth", [1, 48, 203])
def test_float_layers_are_right_and_have_the_same_bits_alone(dtype, depth, each_isa):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(each).to(dtype) for each in ((101, depth), (131, depth), (131,)))
    gains, wide = weight[0], x.double()
    layers = [
        (
            lambda x: _direct.float_linear(x, weight, bias),
            functional.linear(wide, weight.double(), bias.double()),
        ),
        (
            lambda x: _direct.rms_norm(x, gains, 1, 0.25),
            functional.rms_norm(wide, (depth,), gains.double() + 1, 0.25),
        ),
        (lambda x: _direct.pointwise("sigmoid", x), wide.sigmoid()),
        (lambda x: _direct.pointwise("softplus", x), functional.softplus(wide)),
        (lambda x: _direct.pointwise("silu", x), functional.silu(wide)),
        (lambda x: _direct.pointwise("gelu", x), functional.gelu(wide)),
        (lambda x: _direct.pointwise("gelu_tanh", x), functional.gelu(wide, approximate="tanh")),
    ]
    for layer, wanted in layers:
        got = layer(x)
        torch.testing.assert_close(got, wanted.to(dtype))
        for _ in each_isa():
            assert torch.equal(torch.cat([layer(each) for each in x.split([1, 7, 93])]), got)
