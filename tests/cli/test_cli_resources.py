"""What large and hostile files cost. The caps are the system's, so nothing here reads a clock."""

import itertools
import json
import resource
import struct

import pytest
import torch
from cli_support import CONFIG, float_tensors, refusal, report, save

MB = 2**20


def capped(**limits):
    """Options for a command that runs under resource limits, such as AS for RLIMIT_AS."""

    def apply():
        for name, value in limits.items():
            resource.setrlimit(getattr(resource, "RLIMIT_" + name), (value, value))

    return {"preexec_fn": apply}


def safetensors(header):
    return struct.pack("<Q", len(header)) + header


def gguf(tensors, keys):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def gguf_array(element_type, count):
    return gguf(0, 1) + struct.pack("<Q1sIIQ", 1, b"k", 9, element_type, count)


@pytest.mark.parametrize(
    "start",
    [
        lambda: struct.pack("<Q", 100_000_001) + b"{",
        lambda: safetensors(b'{"a":' + b"[" * 10**7),
        lambda: safetensors(b'{"a":[' + b"{}," * 10**7),
        lambda: gguf(10**6 + 1, 0),
        lambda: gguf(0, 2**40),
        lambda: gguf(0, 1) + struct.pack("<Q", 90 * MB),  # a key
        lambda: gguf(1, 0) + struct.pack("<Q", 90 * MB),  # a tensor's name
        lambda: gguf_array(0, 2**40),
        lambda: gguf_array(8, 10**8),  # empty strings, up to the end of the longest header
    ],
)
def test_beyond_a_limit_the_refusal_is_cheap(tmp_path, start):
    with open(tmp_path / "model", "wb") as file:
        file.write(start())
        file.truncate(200 * MB)
    assert "limit" in refusal("info", tmp_path / "model", **capped(DATA=64 * MB, CPU=5))


def test_a_download_that_only_reserved_its_space_is_not_read_through(tmp_path):
    with open(tmp_path / "model", "wb") as file:
        file.truncate(20_000 * MB)
    assert "incomplete" in refusal("info", tmp_path / "model", **capped(CPU=5))


def test_a_write_that_fails_leaves_the_old_output(tmp_path):
    model = save(tmp_path / "model", float_tensors())
    old = tmp_path / "old.safetensors"
    old.write_text("old")
    for command in (["run", model, "--output", old], ["quantize", model, old]):
        assert "cannot write" in refusal(*command, **capped(FSIZE=1000))
    assert old.read_text() == "old"
    assert sorted(tmp_path.iterdir()) == [model, old]


def test_a_failed_quantize_removes_the_folders_that_it_made(tmp_path):
    model = save(tmp_path / "model", float_tensors())
    (tmp_path / "kept").mkdir()
    assert "cannot write" in refusal(
        "quantize", model, tmp_path / "kept/a/b/c", **capped(FSIZE=1000)
    )
    assert list((tmp_path / "kept").iterdir()) == []


@pytest.mark.parametrize(
    "name",
    ["model.safetensors", "config.json", "model.safetensors.index.json", "quant_config.json"],
)
def test_too_little_memory_for_a_header_is_an_error(tmp_path, name):
    model, text = save(tmp_path, float_tensors()), b'{"a":[' + b"0," * 2**21 + b"0]}"
    (model / name).write_bytes(safetensors(text) if name.endswith("tensors") else text)
    for size in (24, 40, 56):
        message = refusal(
            "run", model / name if "index" in name else model, **capped(DATA=size * MB)
        )
        assert "out of memory" in message


def write_zeros(folder, experts, hidden, inner, layers=1):
    """A sparse file, whose pages count toward the reader's memory like any others."""
    header, end = {}, 0
    shapes = {"gate_up_proj": [experts, 2 * inner, hidden], "down_proj": [experts, hidden, inner]}
    for layer, (leaf, shape) in itertools.product(range(layers), shapes.items()):
        start, end = end, end + 2 * torch.Size(shape).numel()
        header[f"model.layers.{layer}.mlp.experts.{leaf}"] = {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(header).encode()
    with open(folder / "model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


@pytest.mark.parametrize("stored_format", ["int8", "mxfp4"])
def test_loading_holds_the_packed_weights_and_little_more(tmp_path, stored_format):
    def load(*sizes):
        model = write_zeros(tmp_path, *sizes)
        return report("run", model, "--format", stored_format, "--tokens", 1, "--seconds", 0)

    program = load(2, 32, 32)["load_peak_bytes"]
    facts = load(64, 1024, 512)
    one_matrix = 2 * 1024 * 1024
    assert facts["load_peak_bytes"] - program <= 1.15 * facts["packed_bytes"] + one_matrix


def test_a_layer_takes_no_more_memory_from_a_file_ten_times_the_size(tmp_path):
    def peak(layers):
        model = write_zeros(tmp_path, 8, 1024, 512, layers)
        facts = report("run", model, "--layer", layers - 1, "--tokens", 1, "--seconds", 0)
        return facts["load_peak_bytes"]

    assert peak(20) <= peak(2) + 4 * MB


def test_too_little_memory_leaves_the_old_output(tmp_path):
    model = write_zeros(tmp_path, 2, 8192, 4096)
    old = tmp_path / "old.npy"
    old.write_text("old")
    arguments = ["run", model, "--output", old, "--threads", 1]
    assert "out of memory" in refusal(*arguments, **capped(DATA=32 * MB))
    assert old.read_text() == "old"
    assert sorted(tmp_path.iterdir()) == [model / "config.json", model / "model.safetensors", old]


def test_quantizing_holds_far_less_than_a_tensor(tmp_path):
    model = write_zeros(tmp_path, 16, 2048, 1024)  # tensors of 128 and 64 MB
    facts = report("quantize", model, tmp_path / "out", "--format", "mxfp4", **capped(DATA=32 * MB))
    assert facts["input_bytes"] == 192 * MB
