"""Ordinary variations of a checkpoint load alike, and a broken one gets a message that says why."""

import struct

import pytest
import torch
from cli_support import (
    BLOCK,
    CONFIG,
    TOP_K,
    E,
    H,
    N,
    call,
    float_tensors,
    refusal,
    report,
    run,
    save,
    save_shards,
)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return run(save(folder, float_tensors()), folder)[0]


def sharded(folder):
    return save_shards(folder, float_tensors())


def shards_without_an_index(folder):
    (sharded(folder) / "model.safetensors.index.json").unlink()
    return folder


def named_by_its_index(folder):
    return sharded(folder) / "model.safetensors.index.json"


def in_the_hub_cache(folder):
    snapshot = folder / "snapshots" / "0123"
    snapshot.mkdir(parents=True)
    for number, file in enumerate(list(sharded(folder / "blobs").iterdir())):
        file.rename(file.with_name(str(number)))
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    return snapshot


def named_by_its_cache_folder(folder):
    in_the_hub_cache(folder)
    return folder


def unaligned(folder):
    file = save(folder, float_tensors()) / "model.safetensors"
    data = file.read_bytes()
    (length,) = struct.unpack_from("<Q", data)
    file.write_bytes(
        struct.pack("<Q", length + 1) + data[8 : 8 + length] + b" " + data[8 + length :]
    )
    return file


def with_extra_tensors(folder):
    extra = {"empty": torch.zeros(0, 3), "scalar": torch.tensor(1), "maské": torch.ones(3).bool()}
    return save(folder, float_tensors() | extra)


def with_a_prefix(folder):
    return save(folder, {f"_orig_mod.language_model.{k}": v for k, v in float_tensors().items()})


def in_bfloat16(folder):
    return save(folder, {name: value.bfloat16() for name, value in float_tensors().items()})


def under_an_odd_path(folder):
    return sharded(folder / "mes modèles" / "模型 (1).v2")


def with_a_config_from_windows(folder):
    config = save(folder, float_tensors()) / "config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n"))
    return folder


def with_a_nested_config(folder):
    return save(folder, float_tensors(), {"text_config": CONFIG, "limit": [0.0, float("inf")]})


VARIATIONS = [
    sharded,
    shards_without_an_index,
    named_by_its_index,
    in_the_hub_cache,
    named_by_its_cache_folder,
    unaligned,
    with_extra_tensors,
    with_a_prefix,
    in_bfloat16,
    under_an_odd_path,
    with_a_config_from_windows,
    with_a_nested_config,
]


@pytest.mark.parametrize("write", VARIATIONS)
def test_variations_give_the_same_bits_before_and_after_quantize(tmp_path, plain, write):
    model = write(tmp_path / "model")
    y, facts = run(model, tmp_path)
    assert torch.equal(y, plain)
    assert facts["notes"] == []
    for output in (tmp_path / "folder", tmp_path / "file.safetensors"):
        report("quantize", model, output)
        y, facts = run(output, tmp_path)
        assert torch.equal(y, plain)
        assert facts["notes"] == []


SHARD = "model-00002-of-00003.safetensors"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        (SHARD, lambda data: POINTER, "Git LFS pointer"),
        (SHARD, None, "is missing"),
        (SHARD, lambda data: data[: len(data) // 2], "truncated"),
        (SHARD, lambda data: data[:20], "truncated"),
        (SHARD, lambda data: b"", "is empty"),
        (SHARD, lambda data: bytes(len(data)), "download may be incomplete"),
        (SHARD, lambda data: b"<!DOCTYPE html><html>Sign in</html>", "web page"),
        (SHARD, lambda data: b"PK\x03\x04" + bytes(40), "pickle"),
        (SHARD, lambda data: data + b"more", "inconsistent"),
        ("config.json", lambda data: data[:-3], "not valid JSON"),
        ("config.json", lambda data: data.decode().encode("utf-16"), "UTF-16"),
        ("config.json", lambda data: data.replace(b'"mixtral"', b"7"), "model_type"),
        (
            "model.safetensors.index.json",
            lambda data: data.replace(b'"model-', b'"../model-'),
            "'..'",
        ),
    ],
)
def test_a_damaged_file_is_named_and_the_output_kept(tmp_path, name, damage, cause):
    model = sharded(tmp_path / "model")
    if damage:
        (model / name).write_bytes(damage((model / name).read_bytes()))
    else:
        (model / name).unlink()
    output = tmp_path / "old.safetensors"
    output.write_text("old")
    for command in (
        ["run", model, "--output", output],
        ["quantize", model, output],
        ["info", model],
    ):
        message = refusal(*command)
        assert cause in message
        assert name in message
    assert output.read_text() == "old"
    assert sorted(tmp_path.iterdir()) == [model, output]


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("experts.2.up_proj.weight", None, "experts.2.up_proj' are missing"),
        ("experts.1.down_proj.weight", torch.zeros(H, N + 1), "differ in shape"),
        ("experts.1.down_proj.bias", torch.zeros(H), "has a bias"),
        ("experts.0.gate_proj.weight", torch.zeros(H), "not a matrix"),
    ],
)
def test_an_inconsistent_layer_is_named(tmp_path, name, value, cause):
    tensors = float_tensors() | {BLOCK + name: value}
    save(tmp_path, {key: tensor for key, tensor in tensors.items() if tensor is not None})
    assert cause in refusal("run", tmp_path)


def test_a_name_on_the_hub_gets_a_hint(tmp_path):
    assert "hf download" in refusal("run", "openai/gpt-oss-20b", cwd=tmp_path)
    assert "hf download" not in refusal("run", "./gpt-oss-20b", cwd=tmp_path)


def test_info(tmp_path):
    facts = report("info", sharded(tmp_path))
    assert (facts["can_run"], len(facts["files"]), facts["tensor_count"]) == (True, 3, 3 * E + 1)
    expected = {"experts": E, "top_k": TOP_K, "hidden_size": H, "intermediate_size": N}
    assert expected.items() <= facts["layers"][0].items()
    assert "4 experts, top 2, hidden 64, intermediate 96, float32" in call("info", tmp_path).stdout


def test_names_from_a_file_stay_text(tmp_path):
    name = 'a"\x1b[2J\n\u202e'
    save(tmp_path, {name: torch.zeros(1)}, {"model_type": name})
    assert report("info", tmp_path, "--tensors")["tensors"][0]["name"] == name
    text = call("info", tmp_path, "--tensors").stdout
    assert "\x1b" not in text
    assert text.count('a"\\x1b[2J\\x0a\\xe2\\x80\\xae') == 2
