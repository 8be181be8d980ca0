"""Whole models give the same logits with the plug-in as without it, and run on its fused paths."""

import re
from dataclasses import replace

import numpy as np
import pytest
from conftest import LLAMA_BIN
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


def test_one_line_says_what_it_does_and_the_graph_is_one_split(llama):
    run = llama.run(llama.write(QWEN3_MOE))
    assert re.fullmatch(
        r"multiplies 100% of the weights, with \w+; the same bits in any batch", run.messages[0]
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


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16"])
def test_float_weights(llama, kind):
    # Narrower float matrices count as routers.
    path = llama.write(replace(DEEPSEEK, types={"*": kind}, intermediate=544, vocabulary=600))
    ours = llama.run(path)
    calls = {"expert layer": 2, "gated matmul": 3, "matmul": 1}
    assert matmuls(ours) == calls
    assert_close(ours.logits, llama.run(path, plugin=False).logits)
    assert np.array_equal(llama.run(path, ubatch=3, threads=1).logits, ours.logits)


def weight_types_of_ggml():
    """All that the pinned ggml can write and read, but for those that only activations have."""
    header = (LLAMA_BIN / "../../vendor/llama.cpp/ggml/include/ggml.h").read_text()
    names = re.findall(r"^ +GGML_TYPE_(\w+) += \d+", header, re.MULTILINE)
    assert {"F32", "IQ2_XXS", "F8_E4M3"} < set(names)
    return [name for name in names if not re.fullmatch(r"I\d+|F64|Q8_1|Q8_K|COUNT", name)]


@pytest.mark.parametrize("kind", weight_types_of_ggml())
def test_every_type_of_weights_that_ggml_has(llama, kind):
    path = llama.write(replace(QWEN3_MOE, types={"*": kind}, layers=1, distinct_rows=32))
    ours = llama.run(path)
    assert ours.messages[0].startswith("multiplies 100%")
    assert matmuls(ours)["expert layer"] == 1
    assert_close(ours.logits, llama.run(path, plugin=False).logits)
    assert np.array_equal(llama.run(path, ubatch=3, threads=1).logits, ours.logits)


def test_a_float_gate_beside_a_quantized_up(llama):
    mixed = llama.write(replace(QWEN3_MOE, types={"*": "Q4_K", "ffn_gate_exps": "F16"}))
    ours = llama.run(mixed)
    assert matmuls(ours) == {"indexed matmul": 6, "matmul": 5}
    assert_close(ours.logits, llama.run(mixed, plugin=False).logits)


@pytest.mark.parametrize(
    ("model", "kind"), [(QWEN3_MOE, "F32"), (QWEN3_MOE, "F16"), (QWEN3_MOE, "Q8_0"), (NVFP4, "F16")]
)
def test_lora(llama, model, kind):
    path, lora = llama.write(model), llama.write_lora(model, kind)
    ours = llama.run(path, lora=lora)
    # Each projection, and the two factors of its adapter.
    assert matmuls(ours)["indexed matmul"] == 3 * 6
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
