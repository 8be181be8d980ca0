"""No command harms what it reads, or leaves a partial file when it is told to stop."""

import signal
import subprocess
import time

import numpy as np
import pytest
from cli_support import BINARY, X, float_tensors, refusal, report, save, save_shards

SHARD = "model-00002-of-00003.safetensors"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "output",
    [
        f"m/{SHARD}",
        "m/config.json",
        "m/model.safetensors.index.json",
        "m/model.safetensors",
        "m/quant_model_description.json",
        "link/config.json",
        "m/../x.npy",
    ],
)
def test_run_keeps_what_it_reads(tmp_path, output):
    save_shards(tmp_path / "m", float_tensors())
    (tmp_path / "link").symlink_to("m")
    np.save(tmp_path / "x.npy", X.numpy())
    before = contents(tmp_path)
    assert "being read" in refusal("run", "m", "--input", "x.npy", "--output", output, cwd=tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("source", ["m", f"m/{SHARD}", "m/model.safetensors.index.json"])
def test_quantize_does_not_hide_its_input(tmp_path, source):
    model = save_shards(tmp_path / "m", float_tensors())
    assert "being read" in refusal("quantize", source, "m/model.safetensors", cwd=tmp_path)
    report("quantize", source, "m/int8.safetensors", cwd=tmp_path)
    assert report("info", model)["layers"][0]["format"] == "float32"


def test_nothing_joins_a_folder_of_loose_files(tmp_path):
    save(tmp_path, float_tensors(), name="weights.safetensors")
    assert "being read" in refusal("run", tmp_path, "--output", tmp_path / "y.safetensors")
    assert "being read" in refusal("quantize", tmp_path, tmp_path / "int8.safetensors")
    report("run", tmp_path, "--output", tmp_path / "y.npy", "--seconds", 0)
    report("quantize", tmp_path / "weights.safetensors", tmp_path / "int8.safetensors")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_no_partial_file(tmp_path, number):
    shape = ["--m", "1", "--n", "64", "--k", "64", "--threads", "1"]
    command = [BINARY, "bench", *shape, "--seconds", "600", "--trace", tmp_path / "t.json"]
    # A background job ignores SIGINT.
    with subprocess.Popen(
        ["env", "--default-signal", *command], stdout=subprocess.DEVNULL
    ) as process:
        while process.poll() is None and not any(tmp_path.iterdir()):
            time.sleep(0.005)
        process.send_signal(number)
    assert process.returncode == -number
    assert not any(tmp_path.iterdir())
