"""Beside a real GPU back end: Vulkan on Mesa's software driver. See scripts/check-llama-hosts."""

import os
import re

import numpy as np
import pytest
from tiny import GPT_OSS, QWEN3_MOE, assert_close


@pytest.mark.parametrize("model", [GPT_OSS, QWEN3_MOE], ids=["gpt-oss", "qwen3-moe"])
def test_experts_on_the_cpu(llama, model):
    settings = {
        "host": os.environ["LLAMA_VULKAN_HOST"],
        # ggml takes a software device only if it is named.
        "environment": {"GGML_VK_VISIBLE_DEVICES": "0"},
        "gpu_layers": 99,
        "cpu_moe": 1,
    }
    ours, stock = (llama.run(llama.write(model), plugin=on, **settings) for on in (True, False))
    assert "% are on Vulkan0" in ours.messages[0]
    assert ours.calls == {"expert slots": 16}
    assert re.findall("splits = .*", ours.log) == re.findall("splits = .*", stock.log) != []
    assert np.array_equal(ours.logits[:, :40], stock.logits[:, :40])
    assert_close(ours.logits, stock.logits)
