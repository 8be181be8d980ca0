"""A sequence's logits have the same bits however llama.cpp batches it and wherever its keys lie."""

from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType
from tiny import ALIBI, DEEPSEEK, DELTA_NET, GPT_OSS, LLAMA, MAMBA2, NVFP4, QWEN3_MOE, assert_close

WAYS = [
    {"ubatch": 1},
    {"ubatch": 7, "threads": 3},
    {"prompt": 70, "steps": 8, "threads": 1},
    {"sequences": 4},
    {"sequences": 4, "unified": 1},
    {"sequences": 3, "unified": 1, "ubatch": 50},
    {"unified": 1, "stranger": 20},
    {"unified": 1, "stranger": 20, "restore": 1},
    {"restore": 1},
    {"sequences": 3, "unified": 1, "restore": 1},
    {"draft": 3},
]
FEW_WAYS = [
    {"ubatch": 7, "threads": 3},
    {"sequences": 3, "unified": 1, "stranger": 20, "restore": 1},
    {"sequences": 2},
]
FLOAT_HEAD = replace(LLAMA, types=LLAMA.types | {"output": "F16"})


@pytest.mark.parametrize(
    ("model", "attentions", "float_matmuls"),
    [(GPT_OSS, 2, 2), (QWEN3_MOE, 2, 2), (DEEPSEEK, 3, 2), (FLOAT_HEAD, 2, 1), (NVFP4, 2, 2)],
    ids=["gpt-oss", "qwen3-moe", "deepseek", "llama", "nvfp4"],
)
def test_every_way_gives_the_same_bits(llama, model, attentions, float_matmuls):
    path, length = llama.write(model), {"prompt": 40, "steps": 38}
    alone = llama.run(path, **length)
    assert alone.calls["attention"] == 39 * attentions
    assert alone.calls["float matmul"] == 39 * float_matmuls
    assert_close(alone.logits, llama.run(path, plugin=False, **length).logits)
    for way in WAYS:
        assert np.array_equal(llama.run(path, **length | way).logits[0], alone.logits[0]), way


def test_a_sliding_window_that_wraps_around_its_cache(llama):
    path, length = llama.write(GPT_OSS), {"prompt": 600, "steps": 4}
    whole = llama.run(path, **length).logits[0]
    for way in {"ubatch": 33}, {"ubatch": 100, "sequences": 2}:
        assert np.array_equal(llama.run(path, ring=1, **length | way).logits[0], whole), way


def assert_same_every_way(llama, path, ways=FEW_WAYS, limit=0.05, **settings):
    alone = llama.run(path, **settings)
    assert_close(alone.logits, llama.run(path, plugin=False, **settings).logits, limit)
    for way in ways:
        assert np.array_equal(llama.run(path, **settings | way).logits[0], alone.logits[0]), way
    return alone


@pytest.mark.parametrize(
    ("keys", "values"),
    [("F32", "BF16"), ("Q8_0", "Q8_0"), ("Q4_0", "Q5_1"), ("IQ4_NL", "Q4_1"), ("F16", "Q5_0")],
)
def test_every_type_of_cache(llama, keys, values):
    types = {"cache": GGMLQuantizationType[keys], "value_cache": GGMLQuantizationType[values]}
    # A slight difference in a key or a value may move its 4-bit code by a whole step.
    run = assert_same_every_way(llama, llama.write(GPT_OSS), limit=0.1, flash=1, **types)
    assert run.calls["attention"] == 18


@pytest.mark.parametrize(("flash", "op"), [(1, "attention"), (0, "plain attention")])
@pytest.mark.parametrize("model", [GPT_OSS, DEEPSEEK, ALIBI], ids=["gpt-oss", "deepseek", "alibi"])
def test_with_and_without_flash_attention(llama, model, flash, op):
    run = assert_same_every_way(llama, llama.write(model), flash=flash)
    assert run.calls[op] == 9 * model.layers


@pytest.mark.parametrize(
    ("model", "ops"),
    [
        (DELTA_NET, ["convolution", "delta rule in place", "gated norm"]),
        (MAMBA2, ["convolution", "scan"]),
    ],
    ids=["delta-net", "mamba2"],
)
def test_recurrent_layers(llama, model, ops):
    path = llama.write(model)
    ways = [*FEW_WAYS, {"ubatch": 1}, {"sequences": 3, "unified": 1, "fork": 1}]
    run = assert_same_every_way(llama, path, ways)
    drafting = llama.run(path, draft=3, sequences=2)
    assert np.array_equal(drafting.logits[0], run.logits[0])
    assert {run.calls[op] for op in ops} == {18}
    assert len({drafting.calls[op] for op in ops}) == 1
    # Copies of a state, and states that make room for others, reach the right sequences.
    crowd = {"sequences": 3, "unified": 1, "fork": 1, "stranger": 5, "ubatch": 2}
    assert_close(llama.run(path, **crowd).logits, llama.run(path, plugin=False, **crowd).logits)


def test_a_float_matrix_for_each_head(llama):
    model = replace(DEEPSEEK, types=DEEPSEEK.types | {"attn_k_b": "F32", "attn_v_b": "F16"})
    run = assert_same_every_way(llama, llama.write(model))
    assert "batched matmul" not in run.calls


def test_pooled_embeddings(llama):
    ways = [{"sequences": 3, "unified": 1}, {"sequences": 2, "threads": 1}]
    run = assert_same_every_way(llama, llama.write(LLAMA), ways, pooling=1, prompt=37, steps=0)
    assert run.calls["mean pooling"] == 1
