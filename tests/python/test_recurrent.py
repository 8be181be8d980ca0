"""What the bindings add to the recurrent layers: batches, states in place, and errors."""

import functools

import numpy as np
import pytest

import tilefold

B, T, H, G, D, P = 2, 300, 4, 2, 16, 24


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def softplus(x):
    return np.logaddexp(0, x.astype(np.float64))


def silu(x):
    return x / (1 + np.exp(-x))


QUERY, KEY, VALUE = *normal(2, B, T, G, D), normal(B, T, H, P)
GATE, BETA = normal(2, B, T, H)
RATES, BIAS, SKIP = -abs(normal(H)) / 50, *normal(2, H)


def delta_rule():
    options = {"norm_epsilon": 1e-6, "rates": RATES, "gate_bias": BIAS, "sigmoid_beta": True}
    query, key = (
        (each / np.linalg.norm(each.astype(float), axis=-1, keepdims=True)).repeat(H // G, 2)
        for each in (QUERY, KEY)
    )
    state, outs = np.zeros((B, H, P, D)), []
    for t in range(T):
        state *= np.exp(RATES * softplus(GATE[:, t] + BIAS))[..., None, None]
        change = VALUE[:, t] - np.einsum("bhpd,bhd->bhp", state, key[:, t])
        state += np.einsum("bh,bhp,bhd->bhpd", 1 / (1 + np.exp(-BETA[:, t])), change, key[:, t])
        outs.append(np.einsum("bhpd,bhd->bhp", state, query[:, t]) / D**0.5)
    call = functools.partial(tilefold.gated_delta_rule, **options)
    return call, (QUERY, KEY, VALUE, GATE, BETA), np.stack(outs, 1), state


def scan():
    def call(x, step, b, c, **state):
        options = {"step_bias": BIAS, "skip": SKIP, "step_limits": (0.1, 2)}
        return tilefold.mamba2_scan(x, step, RATES, b, c, **options, **state)

    state, outs = np.zeros((B, H, P, D)), []
    for t in range(T):
        step = softplus(GATE[:, t] + BIAS).clip(0.1, 2)
        state *= np.exp(RATES * step)[..., None, None]
        state += np.einsum("bh,bhp,bhd->bhpd", step, VALUE[:, t], KEY[:, t].repeat(H // G, 1))
        out = np.einsum("bhpd,bhd->bhp", state, QUERY[:, t].repeat(H // G, 1))
        outs.append(out + SKIP[:, None] * VALUE[:, t])
    return call, (VALUE, GATE, KEY, QUERY), np.stack(outs, 1), state


def convolution():
    x, weights, bias = normal(B, T, P), normal(P, 4), normal(P)
    padded = np.pad(x.astype(float), ((0, 0), (3, 0), (0, 0)))
    sums = bias + sum(padded[:, tap : tap + T] * weights[:, tap] for tap in range(4))
    call = functools.partial(tilefold.causal_convolution, weights=weights, bias=bias, silu=True)
    return call, (x,), silu(sums), x[:, -3:].swapaxes(1, 2)


@pytest.mark.parametrize("layer", [delta_rule, scan, convolution])
def test_a_long_sequence_is_accurate_and_can_be_taken_back(layer):
    call, inputs, wanted, wanted_state = layer()
    state, *snapshots = np.zeros((3, *wanted_state.shape), np.float32)
    out = call(*inputs, state=state, snapshots=snapshots)
    for got, exact in (out, wanted), (state, wanted_state):
        assert np.linalg.norm(got - exact) < 2e-6 * np.linalg.norm(exact)
    assert np.array_equal(call(*(each[1:] for each in inputs)), out[1:])
    again = call(*(each[:, -2:] for each in inputs), state=snapshots[1])
    assert np.array_equal(again, out[:, -2:])
    assert np.array_equal(snapshots[1], state)


def test_the_gated_norm():
    gate, gains = normal(B, H, T, P).swapaxes(1, 2), normal(P)
    rms = np.sqrt(np.mean(VALUE.astype(float) ** 2, -1, keepdims=True) + 0.5)
    got = tilefold.gated_rms_norm(VALUE, gains, gate, 0.5)
    np.testing.assert_allclose(got, VALUE / rms * gains * silu(gate), rtol=2e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"value": VALUE[0]}, r"not \[B, T, H, Dv\]"),
        ({"key": KEY[:1]}, "key has a batch of 1, not 2"),
        ({"beta": BETA[0]}, "beta has 2 dimensions"),
        ({"gate": GATE.astype(float)}, "gate is float64"),
        ({"state": np.zeros((B, H, D, P), np.float32)}, "state.after has the shape"),
        ({"state": np.zeros((B, H, P, D), np.float16)}, "must be float32"),
        ({"state": np.broadcast_to(np.float32(0), (B, H, P, D))}, "read-only"),
        ({"out": VALUE}, "overlaps value"),
    ],
)
def test_bad_arguments(change, message):
    arguments = {"query": QUERY, "key": KEY, "value": VALUE, "gate": GATE, "beta": BETA}
    with pytest.raises(tilefold.Error, match=message):
        tilefold.gated_delta_rule(**arguments | change)
