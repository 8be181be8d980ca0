"""Whole models give the same logits with the plug-in as without it, and run on its fused paths."""

from dataclasses import replace

import numpy as np
import pytest
from tiny import DEEPSEEK, GPT_OSS, LLAMA, NVFP4, QWEN3_MOE, assert_close, errors

GRAPHS = 9  # The prompt, and eight steps.
MATMULS = ("expert layer", "indexed matmul", "gated matmul", "batched matmul", "matmul")


def matmuls(run):
    return {name: count / GRAPHS for name, count in run.calls.items() if name in MATMULS}


# In a layer, Q, K and V are one matmul, and the attention's output another. The head is one more.
MOE_CALLS = {"expert layer": 2, "matmul": 5}
DEEPSEEK_CALLS = {"expert layer": 2, "gated matmul": 3, "batched matmul": 6, "matmul": 13}


@pytest.mark.parametrize(
    ("model", "calls"),
    [
        pytest.param(GPT_OSS, MOE_CALLS, id="gpt-oss"),
        pytest.param(QWEN3_MOE, MOE_CALLS, id="qwen3-moe"),
        pytest.param(replace(QWEN3_MOE, top_k=1), MOE_CALLS, id="one-expert-a-token"),
        pytest.param(DEEPSEEK, DEEPSEEK_CALLS, id="deepseek"),
        pytest.param(replace(DEEPSEEK, merged_gate_up=True), DEEPSEEK_CALLS, id="merged-gate-up"),
        pytest.param(LLAMA, {"gated matmul": 2, "matmul": 7}, id="llama"),
        pytest.param(replace(NVFP4, global_scales=False), MOE_CALLS, id="nvfp4"),
        pytest.param(NVFP4, {"indexed matmul": 6, "matmul": 5}, id="nvfp4-global-scales"),
        pytest.param(
            replace(LLAMA, types=NVFP4.types, global_scales=True), {"matmul": 9}, id="nvfp4-dense"
        ),
    ],
)
def test_logits(llama, model, calls):
    ours = llama.run(llama.write(model))
    stock = llama.run(llama.write(model), plugin=False)
    exact = llama.run(llama.write(model, as_floats=True), plugin=False)
    assert matmuls(ours) == calls
    assert not stock.messages
    assert_close(ours.logits, stock.logits)
    typical = [np.median(errors(run.logits, exact.logits)) for run in (ours, stock)]
    assert typical[0] < 1.5 * typical[1]


def test_one_line_names_the_tensors_and_the_graph_is_one_split(llama):
    run = llama.run(llama.write(QWEN3_MOE))
    assert run.messages[0].startswith(
        "took 2 attn_k, 2 attn_output, 2 attn_q, 2 attn_v, 2 ffn_down_exps, 2 ffn_gate_exps, "
        "2 ffn_up_exps, 1 output (10 q4_K, 2 q5_K, 3 q6_K)"
    )
    assert len(run.messages) == 2
    assert "Flash Attention enabled" in run.log
    assert ", splits = 1," in run.log


@pytest.mark.parametrize("model", [GPT_OSS, DEEPSEEK], ids=["gpt-oss", "deepseek"])
def test_a_callback_on_every_node(llama, model):
    watched = llama.run(llama.write(model), watch=1)
    assert matmuls(watched)["indexed matmul"] == 6
    assert not {"expert layer", "gated matmul"} & watched.calls.keys()
    assert_close(watched.logits, llama.run(llama.write(model)).logits)


def test_other_types_stay_with_ggml(llama):
    mixed = llama.write(
        replace(QWEN3_MOE, types={"*": "Q4_K", "ffn_up_exps": "Q3_K", "attn_k": "F16"})
    )
    ours = llama.run(mixed)
    assert matmuls(ours) == {"indexed matmul": 4, "matmul": 5}
    assert_close(ours.logits, llama.run(mixed, plugin=False).logits)


def test_a_model_without_our_types_is_untouched(llama):
    path = llama.write(replace(LLAMA, types={"*": "F16"}))
    ours = llama.run(path)
    assert not ours.messages
    assert np.array_equal(ours.logits, llama.run(path, plugin=False).logits)


@pytest.mark.parametrize(
    ("model", "kind"), [(QWEN3_MOE, "F32"), (QWEN3_MOE, "F16"), (QWEN3_MOE, "Q8_0"), (NVFP4, "F16")]
)
def test_lora(llama, model, kind):
    path, lora = llama.write(model), llama.write_lora(model, kind)
    ours = llama.run(path, lora=lora)
    assert matmuls(ours)["indexed matmul"] == 6
    assert_close(ours.logits, llama.run(path, plugin=False, lora=lora).logits)
    assert np.median(errors(ours.logits, llama.run(path).logits)) > 0.3


@pytest.mark.parametrize(
    "settings",
    [
        {"sequences": 4},
        {"sequences": 4, "unified": 1},
        {"ubatch": 7},
        {"flash": 0},
        {"flash": 1, "cache": 8},
    ],
    ids=str,
)
def test_batches_and_caches(llama, settings):
    path = llama.write(GPT_OSS)
    ours = llama.run(path, **settings)
    assert "expert layer" in ours.calls
    assert "indexed matmul" not in ours.calls
    assert_close(ours.logits, llama.run(path, plugin=False, **settings).logits)


def test_the_way_of_loading_changes_no_bit(llama):
    whole = llama.run(llama.write(GPT_OSS))
    for per_file, mmap in (0, 0), (7, 0), (7, 1):
        run = llama.run(llama.write(GPT_OSS, per_file=per_file), mmap=mmap)
        assert run.messages == whole.messages
        assert np.array_equal(run.logits, whole.logits)
