"""The Python operators on GPU tensors, against the CPU.

With a Hopper GPU and a CUDA build they run on it. Otherwise they run on the emulator, with ordinary
tensors that say they are on a GPU.
"""

import contextlib
import importlib.util
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import tilefold
from tilefold import _devices, _native

BUILT = importlib.util.find_spec("tilefold._cuda") is not None
REAL = BUILT and torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


class Pretender(torch.Tensor):
    is_cuda = True


@pytest.fixture(scope="module")
def gpu():
    """Moves a tensor or a Quantized to the GPU."""

    def move(value):
        if isinstance(value, tilefold.Quantized):
            parts = move(value.data), move(value.scales), value.format
            return tilefold.Quantized(*parts, group=value.group, k=value.shape[-1])
        return value.cuda() if REAL else value.clone().as_subclass(Pretender)

    if REAL:
        yield move
        return
    found = list(Path(_native.__file__).parents[1].glob("_cuda_emulated*.so"))
    if not found:
        pytest.skip("there is no Hopper GPU, and this build has no emulator")
    spec = importlib.util.spec_from_file_location("tilefold._cuda", found[0])
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, spec.name, importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules[spec.name])
        device = tilefold.cuda._Gpu(torch.device("cpu"))
        empty = device.empty
        device.empty = lambda *arguments: empty(*arguments).as_subclass(Pretender)
        patch.setattr(tilefold.cuda, "_gpu", lambda _: device)
        patch.setattr(_devices, "named", lambda _: device)
        patch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
        patch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
        patch.setattr(torch.cuda, "synchronize", lambda _: None)
        yield move


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(7)


def assert_same(got, expected):
    if isinstance(expected, tilefold.Quantized):
        assert (got.format, got.shape) == (expected.format, expected.shape)
        assert_same(got.scales, expected.scales)
        got, expected = got.data, expected.data
    assert got.is_cuda
    assert got.dtype == expected.dtype
    assert torch.equal(got.cpu(), expected)


@pytest.mark.parametrize("format", ["int8", "mxfp4", "mxfp8_e4m3"])
def test_quantizers(gpu, format):
    x = torch.randn(2, 2, 3, 71, dtype=torch.bfloat16)
    q, expected = tilefold.quantize(gpu(x), format), tilefold.quantize(x, format)
    assert_same(q, expected)
    assert_same(q.dequantize("float16"), expected.dequantize("float16"))


@pytest.mark.parametrize("out_format", ["bfloat16", "int8"])
def test_matmul(gpu, out_format):
    x, bias = torch.randn(3, 20, 96).transpose(0, 1), torch.randn(40)
    q = tilefold.quantize(torch.randn(40, 96), "mxfp4")
    expected = tilefold.matmul(x, tilefold.pack(q), bias, "swiglu", out_format)
    for w in tilefold.pack(gpu(q)), tilefold.pack(q, device="cuda"):
        assert (w.is_cuda, w.shape, w.format) == (True, (40, 96), "mxfp4")
        problem = gpu(x), w, gpu(bias), "swiglu", out_format
        assert_same(tilefold.matmul(*problem), expected)
        assert_same(tilefold.matmul_list([tilefold.Problem(*problem)])[0], expected)


def test_groups(gpu):
    x, q = torch.randn(9, 64), tilefold.quantize(torch.randn(3, 10, 64), "int8")
    w = tilefold.pack([gpu(q[i]) for i in range(3)])
    expected = tilefold.grouped_matmul(x, tilefold.pack(q), counts=[2, 0, 6])
    ends = gpu(torch.tensor([2, 2, 8], dtype=torch.int32))
    assert_same(tilefold.grouped_matmul(gpu(x), w, ends=ends), expected)
    out = gpu(torch.ones(9, 10))
    assert tilefold.grouped_matmul(gpu(x), w, pairs=[(0, 2), (2, 6)], out=out) is out
    assert_same(out, expected)
    assert_same(
        tilefold.grouped_matmul_k(gpu(x), tilefold.pack(gpu(q[0])), ends=ends),
        tilefold.grouped_matmul_k(x, tilefold.pack(q[0]), ends=[2, 2, 8]),
    )
    tilefold.cuda.check_status()

    assert tilefold.grouped_matmul(gpu(x), w, counts=[5, 5, 5]).isnan().all()
    with pytest.raises(tilefold.Error, match=r"an earlier call .* a bad group list"):
        tilefold.grouped_matmul(gpu(x), w, ends=ends)
    tilefold.cuda.check_status()


def test_experts(gpu):
    gate_up = tilefold.quantize(torch.randn(4, 80, 64), "mxfp4")
    down = tilefold.quantize(torch.randn(4, 64, 40), "mxfp4")
    x, logits, bias = torch.randn(2, 3, 64).bfloat16(), torch.randn(2, 3, 4), torch.randn(4, 64)
    ids, weights = tilefold.route(logits, 2)
    gpu_ids, gpu_weights = tilefold.route(gpu(logits), 2)
    assert_same(gpu_ids, ids)
    assert torch.allclose(gpu_weights.cpu(), weights)

    expected = tilefold.Experts(gate_up, down, down_bias=bias)(x, ids, weights)
    layer = tilefold.Experts(gpu(gate_up), gpu(down), down_bias=bias)
    assert (layer.expert_count, layer.gate_up.gated) == (4, "halves")
    for each in gpu_ids, gpu_ids.long():
        assert_same(layer(gpu(x), each, gpu(weights)), expected)
    assert layer(gpu(x), gpu_ids.long() + 2**32, gpu(weights)).isnan().all()
    with pytest.raises(tilefold.Error, match="an expert id out of range"):
        tilefold.cuda.check_status()


def test_mixed_devices_are_refused(gpu):
    x, weights = torch.randn(2, 32), torch.randn(4, 32)
    w = tilefold.pack(gpu(weights))
    with pytest.raises(tilefold.Error, match=r"matmul: w must come from .* the same device"):
        tilefold.matmul(gpu(x), tilefold.pack(weights))
    with pytest.raises(tilefold.Error, match=r"matmul: w must come from .* the same device"):
        tilefold.matmul(x, w)
    with pytest.raises(tilefold.Error, match="matmul: bias is on cpu"):
        tilefold.matmul(gpu(x), w, torch.randn(4))
    with pytest.raises(tilefold.Error, match=r"matmul: a is .* must agree in K"):
        tilefold.matmul(gpu(x)[:, :8], w)


@pytest.mark.skipif(not REAL, reason="needs a Hopper GPU and a CUDA build")
def test_a_graph_captures_a_call(gpu):
    x, w = (
        gpu(torch.randn(5, 64)),
        tilefold.pack(gpu(tilefold.quantize(torch.randn(8, 64), "int8"))),
    )
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = tilefold.matmul(x, w)
    x.normal_()
    graph.replay()
    assert torch.equal(y, tilefold.matmul(x, w))


@pytest.mark.skipif(not BUILT or torch.cuda.is_available(), reason="needs a CUDA build and no GPU")
def test_the_real_extension_says_that_there_is_no_gpu():
    script = "import tilefold._cuda as c; c.initialize()"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "DeviceError: initialize: no GPU was found" in result.stderr
