"""Each argument reaches the operator. The C++ tests cover the arithmetic itself."""

import copy
import os
import pickle
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilefold
from tilefold import Error, Quantized

FORMATS = ["int8", "mxfp4", "mxfp8_e4m3", "mxfp8_e5m2"]


def full_range(rng, *shape):
    data = rng.integers(-128, 128, shape, dtype=np.int8)
    return Quantized(data, rng.random(shape[:-1], dtype=np.float32), "int8")


def sums(a, w):
    return a.data.astype(np.int64) @ w.data.astype(np.int64).T


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def assert_same(got, wanted):
    assert (got.format, got.shape, got.group) == (wanted.format, wanted.shape, wanted.group)
    assert_array_equal(got.data, wanted.data)
    assert_array_equal(got.scales, wanted.scales)


@pytest.mark.parametrize(
    ("format", "group", "data", "scales", "reported"),
    [
        ("int8", None, (2, 3, 65), (2, 3), None),
        ("int8", 16, (2, 3, 65), (2, 3, 5), 16),
        ("mxfp4", None, (2, 3, 33), (2, 3, 3), 32),
        ("mxfp8_e4m3", 32, (2, 3, 65), (2, 3, 3), 32),
    ],
)
def test_quantized_layout(normal, format, group, data, scales, reported):
    x = normal(2, 3, 65)
    q = tilefold.quantize(x, format, group=group)
    assert (q.data.shape, q.scales.shape, q.group, q.shape) == (data, scales, reported, x.shape)
    assert np.linalg.norm(q.dequantize() - x) < 0.15 * np.linalg.norm(x)
    wrapped = Quantized(q.data, q.scales, q.format, group=q.group, k=65)
    assert wrapped.data is q.data
    assert_same(pickle.loads(pickle.dumps(wrapped)), q)
    assert_same(q[1, ::2], tilefold.quantize(x[1, ::2], format, group=group))
    assert_array_equal(q[1, 2].dequantize(), q.dequantize()[1, 2])


def test_int8_quantizer_with_smoothing(normal):
    x, smooth = normal(5, 70), normal(70)
    q = tilefold.quantize(x, "int8", smooth_scales=smooth)
    scales = np.abs(x * smooth).max(axis=1) / np.float32(127)
    assert_array_equal(q.scales, scales)
    assert_array_equal(q.data, np.rint(x * smooth / scales[:, None]))
    assert_array_equal(Quantized(q.data, scales[:, None], "int8").dequantize(), q.dequantize())


def test_w8a8_is_exact(rng, normal):
    a, q, bias, residual = (
        full_range(rng, 5, 77),
        full_range(rng, 35, 77),
        normal(35),
        normal(5, 35),
    )
    w, acc = tilefold.pack(q), sums(a, q)
    assert (w.format, w.shape, w.group, w.gated) == ("int8", (35, 77), None, None)
    offsets = np.arange(35, dtype=np.int32)
    assert_array_equal(tilefold.matmul(a, w, offsets, out_format="int32"), acc + offsets)
    y = acc.astype(np.float32) * q.scales * a.scales[:, None] + bias
    assert_array_equal(tilefold.matmul(a, w, bias), y)
    wanted = np.maximum(y, 0) + residual
    assert tilefold.matmul(a, w, bias, "relu", residual=residual, out=residual) is residual
    assert_array_equal(residual, wanted)


@pytest.mark.parametrize("format", FORMATS)
def test_input_and_output_formats(normal, format):
    x, w = normal(2, 3, 96), tilefold.pack(tilefold.quantize(normal(67, 96), "mxfp4"))
    y = tilefold.matmul(tilefold.quantize(x, format, scale_rule="ceil"), w)
    options = {"input_format": "per_token" if format == "int8" else format, "scale_rule": "ceil"}
    assert_array_equal(tilefold.matmul(x, w, **options), y)
    group = 8 if format == "int8" else None
    wanted = tilefold.quantize(y, format, group=group, scale_rule="ceil")
    assert_same(tilefold.matmul(x, w, out_format=format, out_group=group, **options), wanted)
    out = tilefold.quantize(np.ones_like(y), format, group=group)
    assert tilefold.matmul(x, w, out=out, **options) is out
    assert_same(out, wanted)


@pytest.mark.parametrize("gated", [None, "halves", "interleaved"])
def test_activation_parameters_and_layouts(normal, gated):
    x, weights = normal(4, 16), normal(10, 16)
    y = x.astype(np.float64) @ weights.T
    gate, up = (y[:, ::2], y[:, 1::2]) if gated == "interleaved" else (y[:, :5], y[:, 5:])
    gate, up = np.minimum(gate, 2), np.clip(up, -2, 2)
    activation = tilefold.Activation("swiglu_clamped", alpha=0.5, limit=2, shift=3)
    got = tilefold.matmul(x, tilefold.pack(weights, gated=gated), activation=activation)
    assert_allclose(got, gate * sigmoid(0.5 * gate) * (up + 3), atol=1e-4)


@pytest.mark.parametrize(
    ("groups", "experts"),
    [
        ({"counts": [2, 0, 3]}, [0, 0, 2, 2, 2]),
        ({"ends": np.array([2, 2, 5], np.uint8)}, [0, 0, 2, 2, 2]),
        ({"pairs": [(2, 1), (0, 2), (2, 1)]}, [2, 0, 0, 2]),
        ({"pairs": []}, []),
    ],
)
def test_groups_along_m(rng, groups, experts):
    a, q = full_range(rng, 7, 40), full_range(rng, 3, 9, 40)
    wanted = np.zeros((7, 9))
    for row, expert in enumerate(experts):
        wanted[row] = sums(a[row], q[expert])
    for w in (tilefold.pack(q), tilefold.pack([q[0], q[1], q[2]])):
        out = np.full((7, 9), -1, np.int32)
        assert_array_equal(tilefold.grouped_matmul(a, w, out=out, **groups), wanted)


def test_groups_along_k(rng):
    a, q = full_range(rng, 4, 50), full_range(rng, 6, 50)
    got = tilefold.grouped_matmul_k(a, tilefold.pack(q), counts=[13, 0, 37], out_format="int32")
    slices = [slice(0, 13), slice(0, 0), slice(13, 50)]
    assert_array_equal(got, [a.data[:, s].astype(int) @ q.data[:, s].T for s in slices])


def test_problem_list(normal):
    calls = [
        (normal(m, k), tilefold.pack(tilefold.quantize(normal(n, k), format)), normal(n), "silu")
        for m, n, k, format in [(1, 5, 64, "int8"), (9, 40, 33, "mxfp4"), (0, 3, 8, "int8")]
    ]
    results = tilefold.matmul_list(tilefold.Problem(*call) for call in calls)
    for call, result in zip(calls, results, strict=True):
        assert_array_equal(result, tilefold.matmul(*call))


@pytest.mark.parametrize("shape", [(8,), (0, 8), (2, 0, 8), (2, 3, 1, 2, 8)])
def test_leading_dimensions(normal, shape):
    x, weights = normal(*shape), normal(5, 8)
    assert_allclose(tilefold.matmul(x, tilefold.pack(weights)), x @ weights.T, atol=1e-5)
    assert_allclose(tilefold.quantize(x, "int8").dequantize(), x, atol=0.02)


def test_empty_k_and_n(normal):
    bias = normal(3)
    assert_array_equal(tilefold.matmul(normal(2, 0), tilefold.pack(normal(3, 0)), bias), [bias] * 2)
    assert tilefold.matmul(normal(2, 4), tilefold.pack(normal(0, 4))).shape == (2, 0)


def test_experts_equal_their_composition(normal):
    gate_up = tilefold.pack(tilefold.quantize(normal(3, 48, 40), "mxfp4"), gated="interleaved")
    down = tilefold.pack(tilefold.quantize(normal(3, 40, 24), "int8"))
    first, second, x, weights = normal(3, 48), normal(3, 40), normal(3, 40), normal(3, 2)
    layer = tilefold.Experts(gate_up, down, "geglu", first, second, input_format="per_token")
    ids = [[2, 0], [-1, 1], [3, 3]]
    wanted = np.zeros_like(x)
    for (token, slot), expert in np.ndenumerate(ids):
        if 0 <= expert < 3:
            one = {"pairs": [(expert, 1)], "input_format": "per_token"}
            h = tilefold.grouped_matmul(x[token], gate_up, bias=first, activation="geglu", **one)
            y = tilefold.grouped_matmul(h, down, bias=second, **one)
            wanted[token] += weights[token, slot] * y
    assert_array_equal(layer(x, ids, weights), wanted)
    assert_array_equal(layer(x[None], [ids], weights[None]), wanted[None])
    assert layer(x.astype(np.float16), ids, weights).dtype == np.float16
    assert_array_equal(layer(x, ids, weights, out=x), wanted)
    assert (layer.expert_count, layer.hidden_size, layer.intermediate_size) == (3, 40, 24)
    assert layer.activation == tilefold.Activation("geglu")
    assert copy.deepcopy(layer) is layer
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(layer)


@pytest.mark.parametrize("normalize", [True, False])
def test_route(normal, normalize):
    logits = normal(2, 5, 8)
    ids, weights = tilefold.route(logits, 3, normalize=normalize)
    assert_array_equal(ids, np.argsort(-logits)[..., :3])
    chosen = np.take_along_axis(np.exp(logits), ids, -1)
    total = (chosen if normalize else np.exp(logits)).sum(-1, keepdims=True)
    assert_allclose(weights, chosen / total, rtol=1e-5)


def test_route_by_biased_sigmoid_in_groups(normal):
    logits, bias, scales = normal(40, 12), normal(12) / 4, normal(12)
    ids, weights = tilefold.route(
        logits,
        3,
        scores="sigmoid",
        selection_bias=bias,
        groups=4,
        top_groups=2,
        scale=2.5,
        expert_scales=scales,
    )
    scores = 1 / (1 + np.exp(-logits))
    keys = (scores + bias).reshape(40, 4, 3)
    places = np.argsort(np.argsort(-np.sort(keys)[..., 1:].sum(-1)))
    keys[places >= 2] = -np.inf
    assert_array_equal(ids, np.argsort(-keys.reshape(40, 12))[:, :3])
    chosen = np.take_along_axis(scores, ids, -1)
    assert_allclose(weights, chosen / chosen.sum(-1, keepdims=True) * 2.5 * scales[ids], rtol=1e-5)


def test_weights_on_the_inputs(normal):
    up, down, x, weights = normal(3, 8, 16), normal(3, 16, 8), normal(5, 16), normal(5, 1)
    ids = np.arange(5)[:, None] % 3
    layer = tilefold.Experts(up, down, "relu2", weigh_inputs=True)
    hidden = np.maximum(np.einsum("tnh,th->tn", up[ids[:, 0]], x * weights), 0) ** 2
    wanted = np.einsum("thn,tn->th", down[ids[:, 0]], hidden)
    assert_allclose(layer(x, ids, weights), wanted, rtol=1e-4, atol=1e-4)


X = np.ones((10, 8), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: tilefold.matmul(X[:, :7], w), "matmul.*7"),
        (lambda w: tilefold.matmul(X, X), "w must come from tilefold.pack"),
        (lambda w: tilefold.matmul(X.tolist(), w), "a must be a NumPy.*not list"),
        (lambda w: tilefold.matmul(X.astype(float), w), "a is float64"),
        (lambda w: tilefold.matmul(X.astype(np.int8), w), "wrap it in tilefold.Quantized"),
        (lambda w: tilefold.matmul(X, w, activation="mish"), "unknown activation 'mish'"),
        (lambda w: tilefold.matmul(X, w, activation=abs), "activation must be a name"),
        (lambda w: tilefold.matmul(X, w, out_format="fp8"), "unknown format 'fp8'"),
        (lambda w: tilefold.matmul(X, w, out=X[:5].copy()), r"out has shape \(5, 8\)"),
        (lambda w: tilefold.matmul(X, w, out=X.copy(), out_format="int8"), "int8 was asked for"),
        (lambda w: tilefold.matmul(X, w, out=X), "overlap"),
        (lambda w: tilefold.matmul(X, w, residual=X[0]), "residual has shape"),
        (lambda w: tilefold.matmul(X, w, threads=-1), "threads"),
        (lambda w: tilefold.grouped_matmul(X, w), "exactly one of counts="),
        (lambda w: tilefold.grouped_matmul(X, w, counts=[1.5]), "counts must hold.*integers"),
        (lambda w: tilefold.grouped_matmul(X, w, pairs=[0, 1]), "list of .expert, count"),
        (lambda w: tilefold.grouped_matmul(X, tilefold.pack([X, X]), counts=[4, 10]), "ends"),
        (lambda w: tilefold.pack(X[None, None]), r"must be \[N, K\] or"),
        (lambda w: tilefold.quantize(X, "float16"), "expected one of int8"),
        (lambda w: tilefold.quantize(X, "int8", group=0), "must be positive"),
        (lambda w: tilefold.quantize(X, "mxfp4", group=16), "only int8"),
        (lambda w: tilefold.quantize(X, "mxfp4")[0, 1], "leading dimensions"),
        (lambda w: Quantized(X, X, "int8"), "data must be int8, not float32"),
        (lambda w: Quantized(X.astype(np.int8), X, "int8"), r"scales of \(10,\)"),
        (lambda w: tilefold.route(X, 9), "top_k is 9"),
        (lambda w: tilefold.Experts(w, w, "relu")(X, [[0]], [[1]]), "one row of top_k"),
        (lambda w: tilefold.Experts(w, w, "relu")(X[0], [2], [1]), "id"),
        (lambda w: tilefold.Experts(w, w, "relu")(X[0], [2**32], [1]), "4294967296"),
        (lambda w: tilefold.Experts(w, w, "relu")(X[0], [2**64 - 1], [1]), "out of range"),
        (lambda w: tilefold.set_isa("mmx"), "unknown instruction set"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(Error, match=message):
        call(tilefold.pack(X[:8]))
    assert issubclass(Error, ValueError)


def test_an_array_reshaped_after_wrapping_is_refused(normal):
    q = tilefold.quantize(normal(4, 8), "int8")
    q.scales.resize(2, refcheck=False)
    with pytest.raises(Error, match="does not hold"):
        q.dequantize()


def test_settings_change_no_bit(normal):
    x, w = normal(40, 300), tilefold.pack(tilefold.quantize(normal(100, 300), "mxfp4"))
    wanted, isa = tilefold.matmul(x, w), tilefold.isa()
    try:
        for count, name in enumerate(tilefold.supported_isas(), 2):
            tilefold.set_isa(name)
            tilefold.set_threads(count)
            assert (tilefold.isa(), tilefold.threads()) == (name, count)
            assert_array_equal(tilefold.matmul(x, w), wanted)
    finally:
        tilefold.set_isa(isa)
        tilefold.set_threads(0)
    with ThreadPoolExecutor(3) as pool:
        assert_array_equal(list(pool.map(lambda row: tilefold.matmul(row, w), x)), wanted)


def test_the_gil_is_released(normal):
    """With switching off, the watcher can see a half-written result only if the call lets go."""
    x, w = normal(1024, 1024), tilefold.pack(normal(512, 1024))
    out, seen, done = np.zeros((1024, 512), np.float32), threading.Event(), threading.Event()

    def watch():
        while not done.wait(0.0002):
            if len({bool(out[i, j]) for i in (0, -1) for j in (0, -1)}) == 2:
                seen.set()

    interval, watcher = sys.getswitchinterval(), threading.Thread(target=watch)
    sys.setswitchinterval(100)
    watcher.start()
    try:
        for _ in range(200):
            out[[0, 0, -1, -1], [0, -1, 0, -1]] = 0
            tilefold.matmul(x, w, out=out, threads=1)
            if seen.is_set():
                break
    finally:
        done.set()
        sys.setswitchinterval(interval)
        watcher.join()
    assert seen.is_set()


def test_calls_keep_no_references(normal):
    x, bias, w = normal(2, 8), normal(4), tilefold.pack(normal(4, 8))
    before = [sys.getrefcount(each) for each in (x, bias, w)]
    for _ in range(100):
        tilefold.matmul(x, w, bias, out_format="int8")
    assert [sys.getrefcount(each) for each in (x, bias, w)] == before


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_computes_the_same(normal):
    x, w = normal(256, 512), tilefold.pack(tilefold.quantize(normal(512, 512), "int8"))
    wanted = tilefold.matmul(x, w, threads=2)
    if (child := os.fork()) == 0:
        try:
            signal.alarm(60)
            os._exit(int(not np.array_equal(tilefold.matmul(x, w, threads=2), wanted)))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
