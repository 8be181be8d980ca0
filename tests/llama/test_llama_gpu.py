"""Beside other devices, the plug-in computes what the CPU would have, and nothing else."""

import re

import numpy as np
import pytest
from tiny import GPT_OSS, LLAMA, QWEN3_MOE, assert_close

ALL = 99


def given_to_devices(run):
    """Every split, node and upload, in order."""
    return re.findall(r"^mock: (.*)", run.log, re.MULTILINE)


def both(llama, model, **settings):
    """With the plug-in and without it. Each device must have been given the same."""
    ours, stock = (llama.run(llama.write(model), plugin=on, **settings) for on in (True, False))
    assert any(line.startswith("node MUL_MAT") for line in given_to_devices(stock))
    assert given_to_devices(ours) == given_to_devices(stock)
    for reported in r"splits = .*", r"\w+ \w+ buffer size = .*":
        assert re.findall(reported, ours.log) == re.findall(reported, stock.log) != []
    assert_close(ours.logits, stock.logits)
    return ours, stock


@pytest.mark.parametrize("mmap", [1, 0])
@pytest.mark.parametrize("model", [GPT_OSS, QWEN3_MOE], ids=["gpt-oss", "qwen3-moe"])
def test_experts_on_the_cpu(llama, model, mmap):
    ours, stock = both(llama, model, devices="G", gpu_layers=ALL, cpu_moe=1, mmap=mmap)
    # The GPU reads the prompt, and we decode.
    assert sum(line.startswith("node MUL_MAT_ID") for line in given_to_devices(ours)) == 6
    assert np.array_equal(ours.logits[:, :40], stock.logits[:, :40])
    assert ours.calls == {"expert slots": 16}
    assert re.fullmatch(
        r"multiplies [6-8]\d% of the weights, with \w+; \d\d% are on GPU0; .*because of a GPU",
        ours.messages[0],
    )


def test_the_expert_cache(llama):
    ours, _ = both(llama, QWEN3_MOE, devices="G", gpu_layers=ALL, cpu_moe=1, expert_cache=1 << 20)
    assert "cache is disabled" not in ours.log
    assert sum(line.startswith("node MUL_MAT_ID") for line in given_to_devices(ours)) == 9 * 6
    assert ours.calls == {"expert slots": 16}


def test_some_layers_on_the_cpu(llama):
    ours, _ = both(llama, LLAMA, devices="G", gpu_layers=2)
    assert ours.calls["gated matmul"] == 8
    assert "Flash Attention enabled" in ours.log


def test_two_gpus_keep_their_pipeline(llama):
    ours, stock = both(llama, QWEN3_MOE, devices="GG", gpu_layers=ALL, ubatch=16)
    assert "pipeline parallelism enabled" in ours.log
    assert ours.messages[0].startswith("multiplies 0% of the weights")
    assert np.array_equal(ours.logits, stock.logits)


def test_blas_takes_none_of_our_matmuls(llama):
    path = llama.write(QWEN3_MOE)
    assert given_to_devices(llama.run(path, devices="B", plugin=False))
    ours = llama.run(path, devices="B")
    assert not given_to_devices(ours)
    assert np.array_equal(ours.logits, llama.run(path).logits)
