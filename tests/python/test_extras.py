"""The formats whose Quantized has a third array: zero points, or a global scale."""

import pickle

import array_api_strict
import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import tilefold
import tilefold.torch
from tilefold import Error, Quantized

E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def nibbles(data):
    return np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], -1)


def assert_holds(q, values):
    """Rows of the identity pick each weight out of what is packed."""
    assert_array_equal(np.from_dlpack(q.dequantize()), values)
    assert_array_equal(np.from_dlpack(q[1, 1::2].dequantize()), values[1, 1::2])
    w, k = tilefold.pack(q[2]), q.shape[-1]
    picks = Quantized(np.eye(k, dtype=np.int8), np.ones(k, np.float32), "int8")
    assert (w.format, w.group) == (q.format, q.group)
    # A code and its zero point are scaled apart, and each may be 15 times their difference.
    rtol = 30 * 2**-24 if q.format == "uint4" else 1e-6
    np.testing.assert_allclose(tilefold.matmul(picks, w).T, values[2], rtol=rtol)


KINDS = pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy, array_api_strict.asarray])


@KINDS
@pytest.mark.parametrize("group", [None, 32])
def test_zero_points(rng, kind, group):
    data = rng.integers(0, 256, (3, 5, 40), np.uint8)
    shape = (3, 5, 3) if group else (3, 5)
    scales, zeros = (
        rng.uniform(1, 2, shape).astype(np.float32),
        rng.integers(0, 16, shape, np.uint8),
    )
    q = Quantized(kind(data), kind(scales), "uint4", group=group, zero_points=kind(zeros))
    each = [it.reshape(3, 5, -1).repeat(group or 80, -1)[..., :80] for it in (zeros, scales)]
    assert_holds(q, (nibbles(data).astype(np.float32) - each[0]) * each[1])
    assert q.global_scale is None


@KINDS
@pytest.mark.parametrize("shape", [None, (), (1,), (3, 1), (3, 5)])
def test_a_global_scale_for_a_tensor_a_matrix_or_a_row(rng, kind, shape):
    data, scales = (
        rng.integers(0, 256, (3, 5, 24), np.uint8),
        rng.integers(40, 60, (3, 5, 3), np.uint8),
    )
    values = E2M1[nibbles(data)] * scales.view(ml_dtypes.float8_e4m3fn).astype("f").repeat(16, -1)
    factors = np.asarray(rng.uniform(1, 2, shape or ()), np.float32)
    given = None if shape is None else kind(factors)
    q = Quantized(kind(data), kind(scales), "nvfp4", global_scale=given)
    assert_holds(q, values if shape is None else values * factors[..., None])
    assert_array_equal(Quantized(data, scales, "nvfp4", global_scale=0.5).dequantize(), values / 2)


@pytest.mark.parametrize("format", ["nvfp4", "int4", "uint4", "fp8_e4m3"])
def test_quantizing_pickling_and_modules_keep_every_array(normal, format):
    x, group = normal(2, 3, 4, 65), None if format == "nvfp4" else 32
    q = tilefold.quantize(x, format, group=group)
    assert np.linalg.norm(q.dequantize() - x) < 0.15 * np.linalg.norm(x)
    assert_array_equal(pickle.loads(pickle.dumps(q)).dequantize(), q.dequantize())
    out = tilefold.quantize(x * 3 + 1, format, group=group)
    assert_array_equal(tilefold.quantize(x, format, out=out).dequantize(), q.dequantize())

    one, other = (
        tilefold.torch.Linear.from_float(torch.nn.Linear(65, 8), format, scale_rule="search")
        for _ in range(2)
    )
    other.load_state_dict(one.state_dict())
    assert torch.equal(one(torch.from_numpy(x)), other(torch.from_numpy(x)))
    with pytest.raises(Error, match="only for weights"):
        tilefold.matmul(q, one.packed)


def test_what_the_first_release_pickled_opens(normal):
    q, old = tilefold.quantize(normal(2, 32), "int8"), Quantized.__new__(Quantized)
    for slot in ("_data", "_format", "_group", "_scales", "_shape"):
        setattr(old, slot, getattr(q, slot))
    assert_array_equal(pickle.loads(pickle.dumps(old)).dequantize(), q.dequantize())


def test_a_third_array_that_is_missing_misplaced_or_ambiguous_is_refused(normal):
    x = normal(3, 3, 32)
    u, nv = tilefold.quantize(x, "uint4"), tilefold.quantize(x, "nvfp4")
    for call, message in [
        (lambda: Quantized(u.data, u.scales, "uint4"), "needs zero_points"),
        (
            lambda: Quantized(u.data, u.scales, "uint4", zero_points=u.zero_points[1]),
            "in the shape",
        ),
        (lambda: Quantized(u.data, u.scales, "int4", zero_points=u.zero_points), "has no zero_p"),
        (lambda: Quantized(u.data, u.scales, "int4", global_scale=2), "has no global_scale"),
        (lambda: Quantized(nv.data, nv.scales, "nvfp4", global_scale=normal(3)), "one number, or"),
        (lambda: tilefold.quantize(x, "nvfp4", out=Quantized(nv.data, nv.scales, "nvfp4")), "fill"),
        (lambda: torch.ops.tilefold.quantize(torch.ones(1, 32), "nvfp4"), "third array"),
    ]:
        with pytest.raises(Error, match=message):
            call()
