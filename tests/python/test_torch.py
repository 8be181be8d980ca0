import copy
import gc
import io
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn

import tilefold
import tilefold.torch
from tilefold.torch import Experts, Linear, handle

ops = torch.ops.tilefold


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(5)


def random_experts():
    return Experts.from_float(torch.randn(4, 48, 32), torch.randn(4, 32, 24), "mxfp4")


def operator_calls():
    x = torch.randn(2, 3, 32)
    dense, grouped = (tilefold.pack(torch.randn(*each, 10, 32)) for each in [(), (2,)])
    weights, ids = torch.rand(2, 3, 4).topk(2)
    q = tilefold.quantize(x[..., :31], "mxfp4")
    nv, u = tilefold.quantize(x, "nvfp4"), tilefold.quantize(x, "uint4")
    return [
        (ops.quantize, (x[..., :31], "int4", 32)),
        (ops.dequantize, (u.data, u.scales, "uint4", 32, None, torch.float32, u.zero_points)),
        (
            ops.dequantize,
            (nv.data, nv.scales, "nvfp4", 32, None, torch.half, None, nv.global_scale),
        ),
        (ops.matmul, (x, handle(dense), 10)),
        (
            ops.matmul,
            (x.bfloat16().transpose(0, 1), handle(dense), 5, x[0, 0, :10], None, "swiglu"),
        ),
        (ops.matmul, (x[0], handle(grouped), 10, None, torch.tensor([1, 2]))),
        (ops.experts, (x.half(), handle(random_experts().layer), ids, weights)),
        (ops.quantize, (x, "int8")),
        (ops.quantize, (x, "int8", 5)),
        (ops.quantize, (x[..., :31], "mxfp4", None, "even")),
        (ops.dequantize, (q.data, q.scales, "mxfp4", 31, None, torch.bfloat16)),
    ]


@pytest.mark.parametrize("index", range(8))
def test_opcheck(index):
    operator, arguments = operator_calls()[index]
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = Linear.from_float(nn.Linear(32, 4)), random_experts()

    def forward(self, x):
        weights, ids = self.router(x).topk(2)
        return self.experts(x, ids, weights)


def test_one_compiled_graph_serves_every_layer_and_batch():
    run = torch.compile(lambda block, x: block(x), fullgraph=True, dynamic=True)
    run(Block(), torch.randn(7, 32))
    with torch.compiler.set_stance("fail_on_recompile"):
        for tokens in (3, 50):
            block, x = Block(), torch.randn(tokens, 32)
            assert torch.equal(run(block, x), block(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("format", "error"), [(None, 0.01), ("int8", 0.02), ("mxfp4", 0.2)])
def test_linear_drops_in(dtype, format, error):
    original, x = nn.Linear(70, 33, dtype=dtype), torch.randn(2, 5, 70, dtype=dtype)
    layer, wanted = Linear.from_float(original, format), original(x)
    got = layer(x)
    assert (got.dtype, got.shape, layer.in_features, layer.out_features) == (
        dtype,
        (2, 5, 33),
        70,
        33,
    )
    assert (got - wanted).float().norm() < error * wanted.float().norm()
    assert torch.equal(layer(x[1, 2]), got[1, 2])


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_the_direct_call_equals_the_operator_and_tracers_still_see_it():
    from torch.fx.experimental.proxy_tensor import make_fx

    activation = tilefold.Activation("swiglu_clamped", alpha=0.5, limit=1, shift=2)
    w = tilefold.pack(tilefold.quantize(torch.randn(64, 32), "int8"))
    first = Linear(
        w, torch.randn(64), activation=activation, input_format="mxfp4", scale_rule="ceil"
    )
    model, x = nn.Sequential(first, Block()), torch.randn(3, 32)
    wanted = model(x)
    with torch.no_grad():
        assert torch.equal(model(x), wanted)
        assert torch.equal(make_fx(model)(torch.zeros(3, 32))(x), wanted)
        assert torch.equal(torch.vmap(first)(x), first(x))


def test_weight_has_a_shape_and_a_type_but_no_values():
    layer = Linear.from_float(nn.Linear(8, 4, dtype=torch.float16))
    assert (layer.weight.shape, layer.weight.dtype) == ((4, 8), torch.float16)
    assert layer.bfloat16().weight.dtype == torch.bfloat16
    run = torch.compile(lambda x: layer(x.to(layer.weight.dtype)), fullgraph=True, backend="eager")
    assert run(torch.ones(8)).dtype == torch.bfloat16
    for use in (lambda w: w @ torch.ones(8), lambda w: nn.functional.linear(torch.ones(8), w)):
        with pytest.raises(tilefold.Error, match="cannot be used as a tensor"):
            use(layer.weight)


def test_backward_is_an_error_and_not_a_zero_gradient():
    y = Linear.from_float(nn.Linear(8, 4))(torch.randn(8, requires_grad=True))
    with pytest.raises(RuntimeError, match="autograd"):
        y.sum().backward()


def test_copies_and_state_carry_the_weights():
    block, other, x = Block(), Block(), torch.randn(3, 32)
    wanted, duplicate = block(x), copy.deepcopy(block)
    other.load_state_dict(block.state_dict())
    with pytest.raises(TypeError, match="cannot be pickled"):
        torch.save(block.state_dict(), io.BytesIO())
    weights = weakref.ref(block.experts.layer)
    del block
    gc.collect()
    assert torch.equal(duplicate(x), wanted)
    assert torch.equal(other(x), wanted)
    del duplicate, other
    gc.collect()
    assert weights() is None


def test_bad_handles_and_sizes():
    w = handle(tilefold.pack(torch.ones(4, 8)))
    with pytest.raises(tilefold.Error, match="still exist"):
        ops.matmul(torch.ones(8), torch.tensor(1), 4)
    with pytest.raises(tilefold.Error, match="columns is 5"):
        ops.matmul(torch.ones(8), w, 5)


THREADS = """
import os, {}
import tilefold.torch

def count():
    return len(os.listdir("/proc/self/task"))

torch.set_num_threads(1)
torch.set_grad_enabled(False)
tilefold.set_threads(7)
x, idle = torch.ones(512, 1024), count()
layer = tilefold.torch.Linear.from_float(torch.nn.Linear(1024, 1024))
layer(x)
assert count() == idle, "more threads than PyTorch was given"
torch.set_num_threads(3)
x.exp()
shared = count()
layer(x)
assert count() <= shared, "a second pool"
runtimes = {{line.split()[-1] for line in open("/proc/self/maps") if "omp" in line.split("/")[-1]}}
assert len(runtimes) == 1, runtimes
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("imports", ["torch, tilefold", "tilefold, torch"])
def test_either_import_order_shares_pytorchs_threads(imports):
    subprocess.run([sys.executable, "-c", THREADS.format(imports)], check=True, timeout=300)
