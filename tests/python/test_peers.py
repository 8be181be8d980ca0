"""The quantizers agree byte for byte with gfloat, ml_dtypes and torchao."""

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor, to_mx

import tilefold

NUMPY_ELEMENTS = {
    "mxfp4": ml_dtypes.float4_e2m1fn,
    "mxfp8_e4m3": ml_dtypes.float8_e4m3fn,
    "mxfp8_e5m2": ml_dtypes.float8_e5m2,
}
TORCH_ELEMENTS = {
    "mxfp4": torch.float4_e2m1fn_x2,
    "mxfp8_e4m3": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
}
pytestmark = pytest.mark.parametrize("format", NUMPY_ELEMENTS)


def codes_of(q):
    if q.format != "mxfp4":
        return q.data
    return np.stack([q.data & 15, q.data >> 4], axis=-1).reshape(q.shape)


def every_code(format):
    return np.arange(16 if format == "mxfp4" else 256, dtype=np.uint8)


@pytest.fixture
def blocks(rng, format):
    """Rows of 32: every element, every tie and their neighbours; every bfloat16 maximum; noise."""
    values = every_code(format).view(NUMPY_ELEMENTS[format]).astype(np.float32)
    values = np.unique(values[np.isfinite(values)])
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2, np.float32([-0.0])])
    points = np.concatenate([points, np.nextafter(points, points * 2), np.nextafter(points, 0)])
    edges = np.resize(points, (len(points) // 31 + 1, 31))
    edges = np.insert(edges, 0, values.max(), axis=1)
    maxima = rng.uniform(-1, 1, (128, 32))
    maxima[:, 7] = 1 + np.arange(128) / 128
    noise = rng.standard_t(3, (64, 32))
    rows = np.concatenate([edges, maxima, noise, np.zeros((1, 32))])
    return np.ldexp(rows, rng.integers(-60, 60, (len(rows), 1))).astype(np.float32)


def test_every_code_and_scale_decodes_as_in_ml_dtypes(format):
    codes, scales = np.meshgrid(every_code(format), np.arange(256, dtype=np.uint8))
    q = tilefold.Quantized(codes[..., None], scales[..., None], format, k=1)
    with np.errstate(over="ignore", invalid="ignore"):
        factors = scales.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
        wanted = codes.view(NUMPY_ELEMENTS[format]).astype(np.float32) * factors
    assert_array_equal(q.dequantize()[..., 0], wanted)


@pytest.mark.parametrize("rule", ["floor", "ceil", "rceil", "even"])
def test_elements_round_as_in_ml_dtypes(blocks, format, rule):
    q = tilefold.quantize(blocks, format, scale_rule=rule)
    largest = float(ml_dtypes.finfo(NUMPY_ELEMENTS[format]).max)
    scaled = np.ldexp(blocks, 127 - q.scales.astype(np.int32)).clip(-largest, largest)
    assert_array_equal(codes_of(q), scaled.astype(NUMPY_ELEMENTS[format]).view(np.uint8))


def test_blocks_equal_gfloat(blocks, format):
    name = "mxfp4_e2m1" if format == "mxfp4" else format
    info, q = getattr(gfloat.formats, f"format_info_{name}"), tilefold.quantize(blocks, format)
    for row, scale, codes in zip(blocks.astype(float), q.scales, codes_of(q), strict=True):
        factor = gfloat.compute_scale_amax(info.etype.emax, row)
        assert [*scale, *codes] == list(gfloat.encode_block(info, factor, row / factor))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rule", ["floor", "ceil", "rceil", "even"])
def test_blocks_equal_torchao(blocks, format, rule, dtype):
    if rule == "rceil":
        # torchao takes a float32 logarithm, which misses a maximum just past the largest element.
        largest = np.float32(ml_dtypes.finfo(NUMPY_ELEMENTS[format]).max)
        missed = np.frexp(abs(blocks).max(axis=1))[0] == np.frexp(np.nextafter(largest, np.inf))[0]
        blocks = blocks[~missed]
    x = torch.from_numpy(blocks).to(dtype)
    scales, data = to_mx(x, TORCH_ELEMENTS[format], 32, ScaleCalculationMode[rule.upper()])
    q = tilefold.quantize(x, format, scale_rule=rule)
    assert_array_equal(q.scales, scales.view(torch.uint8))
    assert_array_equal(q.data, data.view(torch.uint8))


def test_matmul_equals_torchao_within_float32_rounding(normal, format):
    a, w = (
        MXTensor.to_mx(torch.from_numpy(normal(rows, 512)), TORCH_ELEMENTS[format])
        for rows in (33, 70)
    )
    ours_a, ours_w = (tilefold.Quantized(each.qdata, each.scale, format) for each in (a, w))
    got = tilefold.matmul(ours_a, tilefold.pack(ours_w))
    magnitudes = ours_a.dequantize().abs() @ ours_w.dequantize().abs().T
    assert ((got - torch.mm(a, w.t())).abs() <= 2**-20 * magnitudes).all()
