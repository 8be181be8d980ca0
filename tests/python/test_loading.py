"""The Python side of checkpoints. tests/checkpoint covers the files' variations."""

import json
import os
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import save_file

import tilefold
from tilefold import Error

PREFIX = "model.layers.3.mlp"


def write_model(folder, normal, experts=4, hidden=64, intermediate=32):
    tensors = {
        f"{PREFIX}.experts.gate_up_proj": normal(experts, 2 * intermediate, hidden),
        f"{PREFIX}.experts.down_proj": normal(experts, hidden, intermediate),
        f"{PREFIX}.gate.weight": normal(experts, hidden),
        "model.layers.3.self_attn.q_proj.weight": normal(8, hidden),
    }
    config = {"model_type": "mixtral", "hidden_act": "silu", "num_experts_per_tok": 2}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return list(tensors.values())


@pytest.fixture
def tensors(tmp_path, normal):
    return write_model(tmp_path, normal)


@pytest.mark.parametrize(
    "options", [{"format": "int8", "group": 16}, {"format": "mxfp4", "scale_rule": "even"}]
)
def test_a_loaded_layer_equals_one_built_by_hand(tmp_path, tensors, normal, options):
    gate_up, down, gate, _ = tensors
    x, checkpoint = normal(5, 64), tilefold.Checkpoint(tmp_path)
    ids, weights = checkpoint.load_router(3)(x)
    assert_array_equal(ids, tilefold.route(x @ gate.T, 2)[0])
    assert_allclose(weights, tilefold.route(x @ gate.T, 2)[1], atol=1e-5)

    first, second = (tilefold.quantize(each, **options) for each in (gate_up, down))
    loaded = tilefold.load_experts(str(tmp_path / "model.safetensors"), layer=3, **options)
    assert_array_equal(loaded(x, ids, weights), tilefold.Experts(first, second)(x, ids, weights))

    changes = {"activation": "geglu", "input_format": "bfloat16"}
    part = checkpoint.load_experts(3, experts=range(1, 3), **options, **changes)
    wanted = tilefold.Experts(first[1:3], second[1:3], **changes)
    assert_array_equal(part(x, ids % 2, weights), wanted(x, ids % 2, weights))


def test_what_a_checkpoint_says(tmp_path, tensors):
    checkpoint = tilefold.Checkpoint(tmp_path)
    assert (checkpoint.container, checkpoint.model_type) == ("safetensors", "mixtral")
    assert (checkpoint.layers, checkpoint.quantization) == ([3], None)
    assert checkpoint.files == [tmp_path / "model.safetensors"]
    assert checkpoint.tensors()[0] == (f"{PREFIX}.experts.down_proj", "F32", (4, 64, 32), 32768)
    info = checkpoint.describe(3)
    assert (info.name, info.expert_count, info.top_k, info.gated) == (PREFIX, 4, 2, "halves")
    assert info.activation == tilefold.Activation("swiglu")
    assert_array_equal(checkpoint.read_weights("model.layers.3.self_attn.q_proj"), tensors[3])
    assert checkpoint.load_experts(3, format=None).down.format == "float32"


def test_quantize_checkpoint(tmp_path, tensors):
    report = tilefold.quantize_checkpoint(tmp_path, tmp_path / "out", "mxfp4", keep="experts")
    q = tilefold.Checkpoint(tmp_path / "out").read_weights("model.layers.3.self_attn.q_proj")
    assert_array_equal(q.data, tilefold.quantize(tensors[3], "mxfp4").data)
    error = np.linalg.norm(q.dequantize() - tensors[3]) / np.linalg.norm(tensors[3])
    assert report.errors == {"model.layers.3.self_attn.q_proj.weight": pytest.approx(error, 1e-4)}


def test_progress_is_shown_and_can_cancel(tmp_path, tensors, capsys):
    tilefold.load_experts(tmp_path, 3)
    assert capsys.readouterr().err == ""
    tilefold.load_experts(tmp_path, 3, progress=True)
    assert capsys.readouterr().err.endswith("#] 100%\n")

    def cancel(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tilefold.load_experts(tmp_path, 3, progress=cancel)
    with pytest.raises(KeyboardInterrupt):
        tilefold.quantize_checkpoint(tmp_path, tmp_path / "out", progress=cancel)
    assert sorted(os.listdir(tmp_path)) == ["config.json", "model.safetensors"]


def test_a_model_name_is_downloaded_and_a_path_never_is(tmp_path, tensors, monkeypatch):
    asked = []

    def download(name, revision, **patterns):
        asked.append((name, revision))
        if name != "maker/model":
            raise OSError("404")
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert tilefold.load_experts("maker/model", 3, revision="v2").expert_count == 4
    for path in (
        "./maker/model",
        "maker/model.gguf",
        Path("maker/model"),
        b"\xff".decode(errors="surrogateescape"),
    ):
        with pytest.raises(Error):
            tilefold.load_experts(path)
    assert asked == [("maker/model", "v2")]
    with pytest.raises(Error, match=r"not a file or a folder, and no such model.*404"):
        tilefold.load_experts("maker/typo")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(Error, match="pip install huggingface_hub"):
        tilefold.load_experts("maker/model")


def test_the_command(tmp_path, tensors):
    command = [sys.executable, "-m", "tilefold"]
    assert (
        subprocess.check_output([*command, "--version"], text=True).strip() == tilefold.__version__
    )
    failure = subprocess.run([*command, "info", tmp_path / "none"], capture_output=True, text=True)
    assert (failure.returncode, failure.stderr.count("\n")) == (2, 1)
