"""A sequence's logits have the same bits however llama.cpp batches it and wherever its keys lie."""

from dataclasses import replace

import numpy as np
import pytest
from tiny import DEEPSEEK, GPT_OSS, LLAMA, NVFP4, QWEN3_MOE, assert_close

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


@pytest.mark.parametrize(("cache", "ours"), [(0, True), (30, True), (8, False)], ids=str)
def test_only_a_quantized_cache_stays_with_ggml(llama, cache, ours):
    """The types are float32, bfloat16 and Q8_0."""
    path = llama.write(GPT_OSS)
    run = llama.run(path, cache=cache, flash=1)
    assert ("attention" in run.calls) == ours
    assert_close(run.logits, llama.run(path, plugin=False, cache=cache, flash=1).logits)
