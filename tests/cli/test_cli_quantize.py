"""What `tilefold quantize` writes is read by the packages whose layouts it uses."""

import json
import signal
import subprocess

import pytest
import torch
from cli_support import (
    BINARY,
    BLOCK,
    CONFIG,
    ROUTER,
    TOP_K,
    E,
    H,
    assert_runs_as,
    error,
    feed_forward,
    float_experts,
    float_tensors,
    numbered,
    refusal,
    report,
    save,
    tiny_model,
)
from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Mxfp4Config

FORMATS = [
    (["--format", "int8"], 0.01),
    (["--format", "int8", "--group", 32], 0.008),
    (["--format", "mxfp4", "--scale-rule", "even"], 0.13),
    (["--format", "mxfp8_e4m3"], 0.04),
]


@pytest.mark.parametrize(("options", "bound"), FORMATS)
def test_compressed_tensors_reads_the_experts(tmp_path, options, bound):
    original = float_tensors()
    facts = report("quantize", save(tmp_path / "in", original), tmp_path / "out", *options)
    reader = CompressedTensorsDequantizer(tmp_path / "out", dtype=torch.float32)
    values = reader.validate(load_file(tmp_path / "out" / "model.safetensors"))
    assert values.keys() == original.keys()
    assert torch.equal(values[BLOCK + "gate.weight"], ROUTER)
    assert len(facts["tensors"]) == 3 * E
    for tensor in facts["tensors"]:
        actual = error(values[tensor["name"]], original[tensor["name"]])
        assert actual == pytest.approx(tensor["error"], rel=1e-4)
        assert 0 < actual < bound


@pytest.mark.parametrize(("options", "bound"), FORMATS)
def test_compressed_tensors_reads_stacked_experts(tmp_path, options, bound):
    gate, up, down = float_experts()
    original = {
        BLOCK + "input_linear.weight": torch.cat([gate, up], 1),
        BLOCK + "output_linear.weight": down,
    }
    report("quantize", save(tmp_path / "in", original), tmp_path / "out", *options)
    reader = CompressedTensorsDequantizer(tmp_path / "out", dtype=torch.float32)
    values = reader.validate(load_file(tmp_path / "out" / "model.safetensors"))
    if "mxfp4" in options:  # it cannot unpack a stack, so each expert gets modules of its own
        original = numbered([gate, up, down])
    assert values.keys() == original.keys()
    for name, weight in original.items():
        assert 0 < error(values[name], weight) < bound


@pytest.mark.parametrize(("options", "bound"), FORMATS)
def test_transformers_loads_a_dense_model(tmp_path, options, bound):
    model = tiny_model("llama").bfloat16()
    model.save_pretrained(tmp_path / "in", max_shard_size="40KB")
    report("quantize", tmp_path / "in", tmp_path / "out", *options)
    loaded, problems = AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(problems.values())
    loaded(torch.arange(5)[None])  # decompresses
    weights = loaded.state_dict()
    errors = [error(weights[name], weight) for name, weight in model.state_dict().items()]
    assert sum(value > 0 for value in errors) == 7
    assert max(errors) < bound


def test_transformers_loads_gpt_oss(tmp_path):
    model = tiny_model(
        "gpt_oss", num_local_experts=E, num_experts_per_tok=TOP_K, intermediate_size=H
    )
    model.save_pretrained(tmp_path / "in")
    assert (
        report("quantize", tmp_path / "in", tmp_path / "out", "--format", "mxfp4")["layout"]
        == "mxfp4"
    )
    loaded = AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", quantization_config=Mxfp4Config(dequantize=True)
    )
    expected = feed_forward(loaded.float().requires_grad_(False))
    assert 0.01 < error(expected, feed_forward(model)) < 0.3
    assert_runs_as(expected, tmp_path / "out", tmp_path, "mxfp4")


def test_kept_tensors_side_files_and_settings_survive(tmp_path):
    model = save(tmp_path / "in", float_tensors())
    (model / "tokenizer.json").write_text("{}")
    facts = report("quantize", model, tmp_path / "out", "--keep", "down_proj,typo")
    assert "nothing was kept for 'typo'" in facts["notes"][0]
    assert len(facts["tensors"]) == 2 * E
    assert (tmp_path / "out" / "tokenizer.json").read_text() == "{}"
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert f"{BLOCK}experts.0.down_proj" in config.pop("quantization_config")["ignore"]
    assert "Tilefold alone" in config.pop("transformers_weights")
    assert config == CONFIG
    assert "never rounded again" in refusal("quantize", tmp_path / "out", tmp_path / "again")
    report("quantize", model, tmp_path / "all")
    for option in (["--format", "mxfp4"], ["--group", 32]):
        assert "never rounded again" in refusal("run", tmp_path / "all", *option)


def test_a_weight_that_is_not_finite_stops_it(tmp_path):
    tensors = float_tensors()
    tensors[BLOCK + "experts.3.up_proj.weight"][5, 5] = float("nan")
    model = save(tmp_path / "in", tensors)
    assert "experts.3.up_proj.weight' holds Inf or NaN" in refusal(
        "quantize", model, tmp_path / "out"
    )
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_leaves_nothing(tmp_path, number):
    # More lines than a pipe holds, so the command cannot finish before it is interrupted.
    tensors = {f"{'x' * 900}.{i}.q_proj.weight": torch.ones(1, 1) for i in range(2000)}
    model = save(tmp_path / "in", tensors)
    command = [BINARY, "quantize", model, tmp_path / "out", "--threads", "1"]
    command = ["env", "--default-signal", *command]  # a background job ignores SIGINT
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert b"interrupted" in process.communicate()[1]
    assert process.returncode == 2
    assert list(tmp_path.iterdir()) == [model]
