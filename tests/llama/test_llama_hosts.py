"""The same built file works in each llama.cpp that LLAMA_HOSTS names."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from tiny import DEEPSEEK, DELTA_NET, GPT_OSS, LLAMA, MAMBA2, QWEN3_MOE, assert_close

HOSTS = os.environ["LLAMA_HOSTS"].split(":")
each_host = pytest.mark.parametrize("host", HOSTS, ids=lambda host: Path(host).parts[-3])


@each_host
@pytest.mark.parametrize(
    "model",
    [GPT_OSS, QWEN3_MOE, DEEPSEEK, LLAMA, DELTA_NET, MAMBA2],
    ids=lambda model: model.architecture,
)
def test_logits_on_the_fused_paths(llama, host, model):
    path = llama.write(model)
    ours, pinned = llama.run(path, host=host, threads=3), llama.run(path)
    assert ours.messages[0] == pinned.messages[0]
    fused = ("expert layer", "gated matmul", "attention", "scan")
    assert [ours.calls.get(name) for name in fused] == [pinned.calls.get(name) for name in fused]
    assert set(re.findall(r"(\w+) model buffer size", ours.log)) == {"CPU_Mapped"}
    assert_close(ours.logits, llama.run(path, plugin=False).logits)
    assert np.array_equal(llama.run(path, host=host, ubatch=7, threads=1).logits, ours.logits)


@each_host
@pytest.mark.parametrize(
    ("model", "op"), [(GPT_OSS, "plain attention"), (DELTA_NET, "delta rule"), (MAMBA2, "scan")]
)
def test_several_sequences_without_flash_attention(llama, host, model, op):
    path, settings = llama.write(model), {"sequences": 3, "prompt": 9, "steps": 3, "flash": 0}
    ours = llama.run(path, host=host, **settings)
    assert any(name.startswith(op) for name in ours.calls)
    assert_close(ours.logits, llama.run(path, plugin=False, **settings).logits)
