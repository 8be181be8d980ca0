"""NumPy, PyTorch and DLPack arrays: types, strides and ownership."""

import ctypes
import gc
import tracemalloc

import array_api_strict
import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch._subclasses import FakeTensorMode

import tilefold
from tilefold import Error, Quantized


class Foreign:
    """An array of some other library: DLPack and nothing else."""

    def __init__(self, array, device=1):
        self.array, self.device = array, device

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device, 0


class Legacy(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class Terse(Legacy):
    """Uses two freedoms of DLPack that NumPy does not: a byte offset, and null strides."""

    def __dlpack__(self, stream=None):
        capsule = super().__dlpack__()
        pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        words = (ctypes.c_uint64 * 6).from_address(address)
        words[0], words[4], words[5] = words[0] - 256, 0, 256
        return capsule


class WithNamespace(Foreign):
    def __array_namespace__(self):
        return torch


@pytest.fixture
def w(normal):
    return tilefold.pack(tilefold.quantize(normal(6, 40), "int8"))


def unaligned(x):
    moved = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    moved[...] = x
    return moved


LAYOUTS = {
    "columns first": np.asfortranarray,
    "backwards": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "with gaps": lambda x: np.repeat(x, 3, axis=-1)[..., ::3],
    "unaligned": unaligned,
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_strides_are_honoured(normal, w, layout):
    x, bias = normal(5, 40), normal(6)
    wanted, out = tilefold.matmul(x, w, bias), layout(np.full((5, 6), np.nan, np.float32))
    tilefold.matmul(layout(x), w, layout(bias[None])[0], out=out)
    assert_array_equal(out, wanted)
    for format in ("int8", "mxfp4"):
        q = tilefold.quantize(x, format, group=32)
        moved = Quantized(layout(q.data), layout(q.scales), format, group=32)
        assert_array_equal(moved.dequantize(), q.dequantize())
        assert_array_equal(*(tilefold.matmul(x, tilefold.pack(each)) for each in (moved, q)))


def test_leading_dimensions_that_do_not_merge(normal, w):
    x = normal(3, 4, 40)[:, 1:]
    assert_array_equal(tilefold.matmul(x, w), tilefold.matmul(x.copy(), w))
    with pytest.raises(Error, match="leading dimensions merge"):
        tilefold.matmul(x, w, out=normal(3, 4, 6)[:, 1:])


def test_read_only_memory_is_read_and_never_written(normal, w):
    x = np.broadcast_to(normal(40), (3, 40))
    for kind in (np.asarray, Foreign):
        assert_array_equal(tilefold.matmul(kind(x), w), tilefold.matmul(x.copy(), w))
        out = np.zeros((3, 6), np.float32)
        out.flags.writeable = False
        with pytest.raises(Error, match="out is read-only"):
            tilefold.matmul(x, w, out=kind(out))
    with pytest.raises(Error, match="may be read-only"):
        tilefold.matmul(x, w, out=Legacy(out.copy()))
    with pytest.raises(Error, match="out"):
        tilefold.matmul(x, w, out=torch.zeros(6).expand(3, 6))


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy, Foreign])
def test_nothing_is_copied(normal, w, kind):
    x, out = normal(40, 4096).T, np.zeros((4096, 6), np.float32)
    tracemalloc.start()
    tilefold.matmul(kind(x), w, out=kind(out))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < out.nbytes / 4
    assert_array_equal(out, tilefold.matmul(x, w))


@pytest.mark.parametrize(
    ("kind", "returned"),
    [
        (torch.from_numpy, torch.Tensor),
        (array_api_strict.asarray, type(array_api_strict.zeros(1))),
        (Foreign, np.ndarray),
        (Legacy, np.ndarray),
        (Terse, np.ndarray),
        (lambda x: Foreign(x, device=3), np.ndarray),
    ],
)
def test_results_are_of_the_callers_kind(normal, w, kind, returned):
    x = normal(3, 40)
    y, q = tilefold.matmul(kind(x), w), tilefold.quantize(kind(x), "mxfp4")
    assert {type(each) for each in (y, q.data, q.scales, q.dequantize())} == {returned}
    assert_array_equal(np.from_dlpack(y), tilefold.matmul(x, w))
    assert tuple(tilefold.matmul(kind(x[:0]), w).shape) == (0, 6)


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_half_precision(normal, w, name):
    x = normal(3, 40).astype(ml_dtypes.bfloat16 if name == "bfloat16" else np.float16)
    wanted = tilefold.matmul(x.astype(np.float32), w).astype(x.dtype)
    got = tilefold.matmul(x, w, out_format=name)
    assert got.dtype == x.dtype
    assert_array_equal(got, wanted)
    tensor = torch.from_numpy(x.astype(np.float32)).to(getattr(torch, name))
    for kind in (torch.clone, WithNamespace):
        got = tilefold.matmul(kind(tensor), w, out_format=name)
        gc.collect()
        assert got.dtype == tensor.dtype
        assert_array_equal(got.float(), wanted.astype(np.float32))


@pytest.mark.parametrize(
    ("format", "element"),
    [("mxfp4", "float4_e2m1fn_x2"), ("mxfp8_e4m3", "float8_e4m3fn"), ("mxfp8_e5m2", "float8_e5m2")],
)
def test_narrow_float_types(normal, format, element):
    q = tilefold.quantize(normal(3, 64), format)
    data = torch.from_numpy(q.data).view(getattr(torch, element))
    scales = torch.from_numpy(q.scales).view(torch.float8_e8m0fnu)
    pairs = [(data, scales), (Foreign(data), Foreign(scales))]
    if format != "mxfp4":
        pairs += [(q.data.view(element), q.scales.view(ml_dtypes.float8_e8m0fnu))]
    for pair in pairs:
        assert_array_equal(Quantized(*pair, format).dequantize(), q.dequantize())
    with pytest.raises(Error, match="float8_e4m3fnuz"):
        Quantized(data.view(torch.float8_e4m3fnuz), scales, format)


def test_unpacked_fp4_is_refused():
    with pytest.raises(Error, match="two values to a byte"):
        Quantized(np.zeros(32, ml_dtypes.float4_e2m1fn), np.zeros(1, np.uint8), "mxfp4")


def test_tensors_with_autograd_state(normal, w):
    x = torch.from_numpy(normal(3, 40))
    wanted = tilefold.matmul(x, w)
    assert torch.equal(tilefold.matmul(torch.nn.Parameter(x), w), wanted)
    lazily_negated = torch.complex(x, -x).conj().imag
    assert lazily_negated.is_neg()
    assert torch.equal(tilefold.matmul(lazily_negated, w), wanted)
    with pytest.raises(Error, match="requires grad"):
        tilefold.matmul(x, w, out=torch.zeros(3, 6, requires_grad=True))
    loss = (torch.ones(3, 6, requires_grad=True) * wanted).sum()
    tilefold.matmul(x, w, out=wanted)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert torch.equal(tilefold.matmul(x.clone(), w, out=torch.empty(3, 6)), wanted)


def offloaded(tensor):
    """As FSDP leaves a parameter between uses."""
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros(40, ">f4"), "unsupported type >f4"),
        (np.zeros(40, object), "unsupported type object"),
        (np.zeros(40, [("x", "f4"), ("pad", "u1")])["x"], "split its float32"),
        (np.ma.zeros(40, np.float32), "masked"),
        (np.zeros((), np.float32), "at least one dimension"),
        (torch.zeros(40, device="meta"), "is on meta"),
        (FakeTensorMode().from_tensor(torch.zeros(41)[1:]), "is a FakeTensor"),
        (offloaded(torch.zeros(40)), "has no memory"),
        (torch.zeros(40).to_sparse(), "not a dense tensor"),
        (torch.zeros(40, dtype=torch.complex128), "128 bits"),
        (Foreign(np.zeros(40, np.float32), device=2), "device type 2"),
    ],
)
def test_what_cannot_be_read_is_refused(w, array, message):
    with pytest.raises(Error, match=f"matmul: a.*{message}"):
        tilefold.matmul(array, w)
