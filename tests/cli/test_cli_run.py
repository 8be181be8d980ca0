"""The options, the arrays and the report of `tilefold run`."""

import ml_dtypes
import numpy as np
import pytest
import torch
from cli_support import (
    H,
    X,
    call,
    error,
    float_experts,
    float_tensors,
    layer,
    refusal,
    report,
    run,
    save,
)
from safetensors.torch import load_file, save_file


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"), float_tensors())


@pytest.mark.parametrize("weights", ["int8", "mxfp4", "mxfp8_e5m2", "bfloat16", "float16"])
@pytest.mark.parametrize("activations", ["precise", "per_token", "mxfp4"])
def test_the_reported_error_is_the_true_one(model, tmp_path, weights, activations):
    y, facts = run(
        model, tmp_path, "--format", weights, "--input-format", activations, "--tokens", 4
    )
    assert facts["fault"] is None
    assert facts["error"] == pytest.approx(
        error(y, layer(*float_experts())[:4]), rel=1e-3, abs=1e-6
    )


@pytest.mark.parametrize("weights", ["nvfp4", "int4", "uint4", "fp8_e4m3", "mxfp4"])
def test_the_check_follows_a_search_for_scales(model, tmp_path, weights):
    errors = []
    for rule in ("even", "search"):
        y, facts = run(model, tmp_path, "--format", weights, "--scale-rule", rule, "--tokens", 4)
        assert (facts["fault"], facts["format"]) == (None, weights)
        assert facts["activation_error"] < 0.02
        errors.append(error(y, layer(*float_experts())[:4]))
        assert facts["error"] == pytest.approx(errors[-1], rel=1e-3)
    assert (errors[0] == errors[1]) == (weights == "fp8_e4m3")


def test_the_time_and_the_floor(model):
    facts = report("run", model, "--seconds", 0.01)
    assert facts["share_of_floor"] == pytest.approx(facts["floor_seconds"] / facts["seconds"])
    assert 0 < facts["share_of_floor"] <= 1
    assert facts["bound"] == "compute"  # A layer this small stays in cache.


def test_the_default_is_a_generated_mxfp4_layer_of_gpt_oss():
    result = call("run", "--tokens", 1, "--seconds", 0)
    assert result.returncode == 0
    assert "generated weights in the shape of gpt-oss-20b" in result.stdout
    assert (
        "32 experts, top 4, hidden 2880, intermediate 2880, mxfp4, swiglu_clamped" in result.stdout
    )


def test_instruction_sets_and_threads_give_the_same_bits(model, tmp_path):
    expected, _ = run(model, tmp_path)
    for threads, isa in enumerate(report("info")["supported_isas"], 2):
        files = ["--input", tmp_path / "x.npy", "--output", tmp_path / "y.npy"]
        text = call("run", model, *files, "--seconds", 0, "--isa", isa, "--threads", threads).stdout
        assert f"{isa}, {threads} threads" in text
        assert np.array_equal(np.load(tmp_path / "y.npy"), expected)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["<f2", ">f4", "<f8", ">f8", ml_dtypes.bfloat16])
def test_any_float_array_is_read(model, tmp_path, dtype, order):
    expected, _ = run(model, tmp_path)
    np.save(tmp_path / "a.npy", X.numpy().reshape(3, 3, H).astype(dtype, order=order))
    report(
        "run", model, "--input", tmp_path / "a.npy", "--output", tmp_path / "b.npy", "--seconds", 0
    )
    assert np.array_equal(np.load(tmp_path / "b.npy"), expected.reshape(3, 3, H))


def test_arrays_as_safetensors(model, tmp_path):
    expected, _ = run(model, tmp_path)
    path, output = tmp_path / "x.safetensors", tmp_path / "y.safetensors"
    save_file({"x": X.bfloat16()}, path)
    report("run", model, "--input", path, "--output", output, "--seconds", 0)
    assert torch.equal(load_file(output)["output"], expected)


@pytest.mark.parametrize("token", [0, 4])
def test_a_token_with_nan_spoils_only_itself(model, tmp_path, token):
    expected, _ = run(model, tmp_path)
    x = X.clone()
    x[token, 3] = float("nan")
    np.save(tmp_path / "x.npy", x)
    report(
        "run", model, "--input", tmp_path / "x.npy", "--output", tmp_path / "y.npy", "--seconds", 0
    )
    expected[token] = float("nan")
    assert np.array_equal(np.load(tmp_path / "y.npy"), expected, equal_nan=True)


@pytest.mark.parametrize(
    ("rows", "factor", "cause"),
    [(slice(None), 1e30, "token 0 is"), (5, 1e30, "token 5 is"), (slice(None), np.nan, "every")],
)
def test_results_that_are_not_finite_fail_the_check(model, tmp_path, rows, factor, cause):
    x = X.numpy().copy()
    x[rows] *= factor
    np.save(tmp_path / "x.npy", x)
    files = ["--input", tmp_path / "x.npy", "--output", tmp_path / "y.npy"]
    result = call("run", model, *files, "--seconds", 0)
    assert result.returncode == 1
    assert f"FAILED: {cause}" in result.stdout
    assert not (tmp_path / "y.npy").exists()


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.zeros((2, H + 1)), "[2, 65], and this layer takes [tokens, 64]"),
        (np.zeros((0, H)), "at least one token"),
        (np.zeros((2, H), np.int32), "I32"),
        (np.zeros((2, H), object), "not a plain float"),
    ],
)
def test_a_bad_array_is_named(model, tmp_path, array, cause):
    np.save(tmp_path / "x.npy", array)
    assert cause in refusal("run", model, "--input", tmp_path / "x.npy")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--layer", 1], "no feed-forward layer 1"),
        (["--tokens", 0], "at least 1"),
        (["--tokens", "9" * 20], "not a whole number in range"),
        (["--tokens", 2**62], "--tokens"),
        (["--set", "silu"], "--set takes KEY=VALUE"),
        (["--top-k", 5], "the layer has 4 experts"),
        (["--output", ""], "--output: it is empty"),
        (["--format", "q4_k"], "q4_k"),
        (["--format", "mxfp4", "--group", 32], "goes with int8"),
        (["--isa", "sse"], "sse"),
        (["--seconds", "nan"], "--seconds"),
        (["--output", "absent/y.npy"], "cannot write"),
        (["--output", "model.safetensors"], "would replace the checkpoint"),
        (["--input", "config.json"], "neither a .npy nor a safetensors"),
    ],
)
def test_a_bad_option_is_named(model, arguments, cause):
    assert cause in refusal("run", model, *arguments, cwd=model)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["rnu"], "'rnu' is not a subcommand"),
        (["--json", "info"], "start with one of"),
        (["run", ""], "CHECKPOINT: it is empty"),
        (["info", "--tensors"], "need a CHECKPOINT"),
        (["quantize", "model"], "OUTPUT is required"),
    ],
)
def test_a_bad_command_line_is_named(arguments, cause):
    assert cause in refusal(*arguments)


@pytest.mark.parametrize("subcommand", ["run", "quantize", "info", "bench", "plan"])
def test_help(subcommand):
    assert subcommand in call("--help").stdout
    assert "--json" in call(subcommand, "--help").stdout
