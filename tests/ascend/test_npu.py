"""tilefold.npu against the formulas of torch_npu's manual, written out in PyTorch."""

import pytest
import torch

import tilefold
from tilefold import npu

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
MX_TYPES = [npu.float4_e2m1fn_x2, torch.float8_e4m3fn, torch.float8_e5m2]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def scales(*shape):
    return torch.rand(shape) * 1e-3 + 1e-4


def sums(x, w):
    return (x.double() @ w.double()).float()


def chop(scale):
    mantissa, exponent = torch.frexp(scale)
    return torch.ldexp((mantissa * 2048).trunc() / 2048, exponent)


def mx_values(data, pairs, axis):
    values = data.float()
    if data.dtype == torch.uint8:
        values = E2M1[torch.stack((data % 16, data // 16), -1).flatten(-2).long()]
    values = values.movedim(axis, -1).double()
    exponents = pairs.movedim(axis % data.dim(), -2).flatten(-2).repeat_interleave(32, -1)
    return (values * 2.0 ** (exponents[..., : values.shape[-1]].double() - 127)).movedim(-1, axis)


def per_row_int8(x):
    scale = x.abs().amax(-1) / 127
    return (x / scale[..., None]).round(), scale


def test_nz_places_every_element_and_pads_with_zeros():
    w = int8(2, 35, 70)
    nz = npu.to_nz(w)
    expected = torch.zeros(2, 3, 3, 16, 32, dtype=torch.int8)
    for r in range(35):
        for c in range(70):
            expected[:, c // 32, r // 16, r % 16, c % 32] = w[:, r, c]
    assert torch.equal(nz, expected)
    assert torch.equal(npu.from_nz(nz, 35, 70), w)


@pytest.mark.parametrize(("k", "n"), [(77, 45), (16, 32), (16, 64)])
@pytest.mark.parametrize("layout", [lambda w: w, npu.to_nz])
def test_quant_matmul_per_token(k, n, layout):
    x, w, scale, token, bias = int8(5, k), int8(k, n), scales(n), scales(5), torch.randn(n)
    y = npu.npu_quant_matmul(
        x, layout(w), scale, pertoken_scale=token, bias=bias, output_dtype=torch.bfloat16
    )
    assert torch.equal(y, (sums(x, w) * scale * token[:, None] + bias).bfloat16())


def test_quant_matmul_keeps_19_bits_of_the_scale_only_on_the_fixpipe_route():
    x, w, scale = int8(40, 77), int8(77, 45), scales(45)
    bias = torch.randint(-9999, 9999, (45,), dtype=torch.int32)
    acc = sums(x, w) + bias

    def run(given=scale, **options):
        return npu.npu_quant_matmul(x, w, given, bias=bias, **options)

    assert torch.equal(run(output_dtype=torch.float16), (acc * chop(scale)).half())
    assert not torch.equal(run(output_dtype=torch.float16), (acc * scale).half())
    assert torch.equal(run(output_dtype=5, pertoken_scale=torch.ones(40)), (acc * scale).half())
    assert torch.equal(run(output_dtype=torch.bfloat16), (acc * scale).bfloat16())
    assert torch.equal(run(output_dtype=torch.int32), acc.int())
    assert torch.equal(run(), (acc * chop(scale)).round().clamp(-128, 127).char())
    assert torch.equal(run(scale.view(torch.int32).long() | 1 << 46), run())
    shifted = (acc * chop(scale[:1]) + 100).round().clamp(-128, 127).char()
    assert torch.equal(run(scale[:1], offset=torch.tensor([100.0])), shifted)


def test_an_offset_is_a_nine_bit_integer():
    x, w = int8(64, 40), int8(40, 6)
    scale = torch.tensor([1e-3, 1e-3, 1e-3, 1e-3, 1e-2, 1e-2])
    offset = torch.tensor([0.3, -7.6, 2.5, 3.5, 300.0, -1000.0])
    expected = sums(x, w) * chop(scale) + torch.tensor([0, -8, 2, 4, 255, -256])
    y = npu.npu_quant_matmul(x, w, scale, offset=offset)
    assert torch.equal(y, expected.round().clamp(-128, 127).char())


def test_quant_matmul_broadcasts_batches():
    x, w, scale, bias = int8(2, 1, 5, 33), int8(3, 33, 7), scales(7), torch.randn(3, 1, 7)
    y = npu.npu_quant_matmul(x, w, scale, bias=bias, output_dtype=torch.float32)
    assert torch.equal(y, sums(x, w) * scale + bias)
    with pytest.raises(tilefold.Error, match="batches"):
        npu.npu_quant_matmul(x[:, 0], w, scale)


def test_dynamic_quant():
    x, smooth = torch.randn(2, 3, 50).half(), (torch.rand(3, 50) + 0.5).half()
    for options, factor in [
        ({}, 1),
        ({"smooth_scales": smooth[0]}, smooth[0].float()),
        (
            {"smooth_scales": smooth, "group_index": torch.tensor([2, 2, 6], dtype=torch.int32)},
            smooth[[0, 0, 2, 2, 2, 2]].float().reshape(x.shape),
        ),
    ]:
        y, scale = npu.npu_dynamic_quant(x, **options)
        codes, expected = per_row_int8(x.float() * factor)
        assert torch.equal(y, codes.char())
        assert torch.equal(scale, expected)


@pytest.mark.parametrize(
    ("dst_type", "format"), list(zip(MX_TYPES, ["mxfp4", "mxfp8_e4m3", "mxfp8_e5m2"], strict=True))
)
@pytest.mark.parametrize(("axis", "shape"), [(-1, (3, 67, 2, 2)), (1, (3, 2, 70, 2))])
def test_dynamic_mx_quant_pairs_its_scales(dst_type, format, axis, shape):
    x = torch.randn(3, 67, 70).bfloat16()
    data, pairs = npu.npu_dynamic_mx_quant(x, axis=axis, dst_type=dst_type)
    assert pairs.shape == shape
    expected = tilefold.quantize(x.movedim(axis, -1), format).dequantize().movedim(-1, axis)
    assert torch.equal(mx_values(data, pairs, axis).float(), expected)


@pytest.mark.parametrize("dtype", MX_TYPES)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("x_transposed", [False, True])
def test_quant_matmul_of_mx_operands(dtype, transposed, x_transposed):
    rows = torch.randn(6, 90)
    x, x_pairs = npu.npu_dynamic_mx_quant(rows, dst_type=dtype)
    weight = torch.randn(90, 12)
    w, w_pairs = npu.npu_dynamic_mx_quant(weight, axis=0, dst_type=dtype)
    expected = mx_values(x, x_pairs, -1) @ mx_values(w, w_pairs, 0)
    if transposed:
        w, w_pairs = (t.transpose(0, 1) for t in npu.npu_dynamic_mx_quant(weight.T, dst_type=dtype))
    if x_transposed:
        stored = npu.npu_dynamic_mx_quant(rows.T, axis=0, dst_type=dtype)
        x, x_pairs = (t.transpose(0, 1) for t in stored)
    y = npu.npu_quant_matmul(
        x,
        w,
        w_pairs,
        pertoken_scale=x_pairs,
        output_dtype=torch.float32,
        x1_dtype=dtype,
        x2_dtype=dtype,
        scale_dtype=npu.float8_e8m0fnu,
        group_sizes=[1, 1, 32],
    )
    torch.testing.assert_close(y, expected.float())


class Layer:
    def __init__(self):
        self.x, self.w = int8(11, 40), int8(3, 40, 36)
        self.scale, self.token = scales(3, 36) * 30, scales(11) * 30
        experts = [0, 0, 0, 2, 2, 2, 2, 2, 2]
        self.expected = torch.zeros(11, 36)
        for row, e in enumerate(experts):
            self.expected[row] = sums(self.x[row], self.w[e]) * self.scale[e] * self.token[row]


@pytest.mark.parametrize(
    ("kind", "groups"), [(0, [3, 3, 9]), (1, [3, 0, 6]), (2, [[0, 3], [2, 6], [1, 0]])]
)
@pytest.mark.parametrize("layout", [lambda w: w, npu.to_nz])
def test_grouped_matmul_along_m(kind, groups, layout):
    it = Layer()
    options = {
        "per_token_scale": [it.token],
        "group_list": torch.tensor(groups),
        "group_type": 0,
        "group_list_type": kind,
        "output_dtype": torch.float16,
    }
    (y,) = npu.npu_grouped_matmul([it.x], [layout(it.w)], scale=[it.scale], split_item=3, **options)
    assert torch.equal(y, it.expected.half())
    parts = npu.npu_grouped_matmul(
        [it.x], list(layout(it.w)), scale=list(it.scale), act_type=1, **options
    )
    assert sorted(map(len, parts)) == [0, 3, 6]
    assert torch.equal(torch.cat(parts), it.expected[:9].relu().half())
    for split_item in (0, 1):
        stacked = npu.npu_grouped_matmul(
            [it.x], [layout(it.w)], scale=[it.scale], act_type=1, split_item=split_item, **options
        )
        torch.testing.assert_close(stacked, parts, rtol=0, atol=0)


def test_grouped_matmul_of_lists_and_along_k():
    xs, ws = [torch.randn(2, 9), torch.randn(4, 5)], [torch.randn(9, 3), torch.randn(5, 3)]
    bias = [torch.randn(3), torch.randn(3)]
    expected = [x @ w + b for x, w, b in zip(xs, ws, bias, strict=True)]
    torch.testing.assert_close(npu.npu_grouped_matmul(xs, ws, bias=bias, group_type=-1), expected)
    joined = npu.npu_grouped_matmul(xs, ws, bias=bias, group_list=[2, 6], split_item=2)
    torch.testing.assert_close(joined, [torch.cat(expected)])

    x, w = xs[0], ws[0]
    (y,) = npu.npu_grouped_matmul(
        [x], [w], group_list=torch.tensor([4, 4, 9]), group_type=2, split_item=3
    )
    torch.testing.assert_close(y, torch.stack([x[:, :4] @ w[:4], 0 * x @ w, x[:, 4:] @ w[4:]]))


def test_swiglu_quant():
    it = Layer()
    ends, nz = torch.tensor([3, 3, 9]), npu.to_nz(it.w)
    hidden = torch.nn.functional.silu(it.expected[:9, :18]) * it.expected[:9, 18:]
    codes, expected = per_row_int8(hidden)
    y, scale, _ = npu.npu_grouped_matmul_swiglu_quant(it.x, nz, ends, it.scale, it.token)
    assert (y[:9] - codes).abs().max() <= 1
    assert not y[9:].any()
    torch.testing.assert_close(scale[:9], expected)

    arguments = (it.x, [it.w], [it.scale], it.token, torch.tensor([3, 0, 6]))
    again = npu.npu_grouped_matmul_swiglu_quant_v2(*arguments, group_list_type=1)
    assert torch.equal(again[0], y)
    assert torch.equal(again[1], scale)
    data, pairs = npu.npu_grouped_matmul_swiglu_quant_v2(
        *arguments, group_list_type=1, quant_mode=2, quant_dtype=torch.float8_e4m3fn
    )
    torch.testing.assert_close(mx_values(data, pairs, -1)[:9].float(), hidden, rtol=0.13, atol=0.01)


def test_swiglu_quant_of_mx_operands():
    x, x_pairs = npu.npu_dynamic_mx_quant(torch.randn(4, 128), dst_type=torch.float8_e4m3fn)
    w, w_pairs = npu.npu_dynamic_mx_quant(
        torch.randn(2, 128, 8), axis=1, dst_type=torch.float8_e5m2
    )
    both = mx_values(x, x_pairs, -1) @ mx_values(w, w_pairs, 1)[1]
    codes, _ = per_row_int8(torch.nn.functional.silu(both[:, :4]) * both[:, 4:])
    y, _ = npu.npu_grouped_matmul_swiglu_quant_v2(
        x, [w], [w_pairs], x_pairs, torch.tensor([0, 4]), dequant_mode=2
    )
    assert (y - codes).abs().max() <= 1


ONE = torch.ones(1)
X, W, S = torch.ones(2, 8).char(), torch.ones(8, 4).char(), torch.ones(4)
DENSE = (npu.npu_quant_matmul, X, W, S)
GROUPED = (npu.npu_grouped_matmul, [X.half()], [W.half()])
FUSED = (npu.npu_grouped_matmul_swiglu_quant_v2, X, [W[None]], [S[None]], ONE, torch.tensor([2]))


@pytest.mark.parametrize(
    ("call", "name", "value"),
    [
        (DENSE, "y_scale", ONE),
        (DENSE, "group_sizes", [1, 128, 128]),
        (DENSE, "output_dtype", torch.float64),
        (DENSE, "pertoken_scale", torch.ones(3)),
        (DENSE, "offset", torch.ones(3)),
        (GROUPED, "antiquant_scale", [S]),
        (GROUPED, "offset", [S]),
        (GROUPED, "scale", [S]),
        (GROUPED, "act_type", 4),
        (GROUPED, "group_type", 1),
        (GROUPED, "split_item", 4),
        (FUSED, "smooth_scale", ONE),
        (FUSED, "dequant_mode", 1),
        (FUSED, "quant_mode", 1),
        (FUSED, "quant_dtype", torch.float8_e5m2),
        ((npu.npu_dynamic_quant, X.half()), "dst_type", torch.quint4x2),
        ((npu.npu_dynamic_quant, X.half()), "quant_mode", "pertensor"),
        ((npu.npu_dynamic_mx_quant, X.half()), "round_mode", "floor"),
        ((npu.npu_dynamic_mx_quant, X.half()), "block_size", 64),
        ((npu.npu_dynamic_mx_quant, X.half()), "axis", 2),
    ],
)
def test_an_unsupported_option_is_refused_by_name(call, name, value):
    function, *arguments = call
    function(*arguments)
    with pytest.raises(tilefold.Error, match=name):
        function(*arguments, **{name: value})


def test_bad_operands_are_named():
    with pytest.raises(tilefold.Error, match=r"x2 is \(4, 8\).*K = 8"):
        npu.npu_quant_matmul(X, W.T, ONE)
    with pytest.raises(tilefold.Error, match=r"x1 of torch\.int32"):
        npu.npu_quant_matmul(X.int(), W.int(), S)
    with pytest.raises(tilefold.Error, match="x must be a list"):
        npu.npu_grouped_matmul(X, [W])
