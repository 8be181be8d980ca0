"""All that a checkpoint declares about its quantization is used, harmless, or refused by name."""

import copy
import json
import random
import shutil
import string
from pathlib import Path

import gguf
import numpy as np
import pytest
import quantized_models as models
import torch
from safetensors.torch import load_file, save_file

import tilefold
from tilefold import Error
from tilefold.transformers import from_pretrained

WRITTEN = Path(__file__).parent / "quantized"
RELEASED = Path(__file__).parents[1] / "compatibility/0.2.0/checkpoints"
SOURCES = {each.name: each for each in WRITTEN.iterdir() if (each / "config.json").exists()}
SOURCES |= {name: RELEASED / name for name in ("granite-nvfp4", "gpt-oss-mxfp4")}
QUERY = "model.layers.0.self_attn.q_proj"
# Their contents are harmless, whatever they are.
NOTES = ("producer", "kv_cache_scheme")

pytestmark = pytest.mark.filterwarnings("ignore:static scales")


@pytest.fixture
def novel(request):
    generator = random.Random(request.node.name)
    return lambda: "".join(generator.choices(string.ascii_lowercase, k=9))


def fresh(tmp_path, name):
    return shutil.copytree(SOURCES[name], tmp_path / name)


def edit(file, change):
    settings = json.loads(file.read_text())
    change(settings)
    file.write_text(json.dumps(settings))


def declare(folder, **changes):
    edit(folder / "config.json", lambda it: it["quantization_config"].update(changes))


def set_metadata(folder, metadata):
    file = folder / "model.safetensors"
    save_file({name: each.clone() for name, each in load_file(file).items()}, file, metadata)


def values(folder, **options):
    weights = tilefold.Checkpoint(folder, **options).read_weights(QUERY, like=torch.ones(1))
    return weights.dequantize()


def assert_refused(folder, *names, whole=True):
    for attempt in (tilefold.load_experts, values, *[from_pretrained] * whole):
        with pytest.raises(Error) as caught:
            attempt(folder)
        assert all(name in str(caught.value) for name in names), caught.value


def objects_in(value):
    if isinstance(value, dict):
        yield value
        value = [each for key, each in value.items() if key not in NOTES]
    for each in value if isinstance(value, list) else ():
        yield from objects_in(each)


@pytest.mark.parametrize("name", SOURCES)
def test_an_unknown_key_in_any_object_of_any_file_is_named(tmp_path, name, novel):
    folder, tried = fresh(tmp_path, name), 0
    for file in folder.glob("*config.json"):
        original = json.loads(file.read_text())
        declared = file.name == "config.json" or "quant" in file.name
        for index in range(99 * declared):
            changed, key = copy.deepcopy(original), novel()
            root = changed["quantization_config"] if file.name == "config.json" else changed
            places = list(objects_in(root))
            if index == len(places):
                break
            # Some objects have names of the user's for keys, and settings for values.
            places[index][key] = {key: 1}
            file.write_text(json.dumps(changed))
            assert_refused(folder, key, file.name, whole=tried == 0)
            tried += 1
        file.write_text(json.dumps(original))
    assert tried > 0
    values(folder)


@pytest.mark.parametrize(
    "file",
    [
        "quantize_config.json",
        "quant_config.json",
        "quantization_config.json",
        "quant_model_description.json",
        "hf_quant_config.json",
    ],
)
def test_an_unknown_key_in_a_side_file_alone_is_named(tmp_path, file, novel):
    folder, key = fresh(tmp_path, "gptq-v1"), novel()
    edit(folder / "config.json", lambda it: it.pop("quantization_config"))
    settings = {} if "description" in file else {"quant_method": "gptq", "bits": 4}
    (folder / file).write_text(json.dumps(settings | {key: 1}))
    assert_refused(folder, key, file)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quantization": {"group_size": 64, "bits": 4}}, "quantization of"),
        ({"compression_config": {"quant_method": "novel"}}, "novel"),
        ({"quantization_bit": 4}, "quantization_bit"),
        ({"vision_config": {"quantization_config": {"quant_method": "novel"}}}, "novel"),
        ({"quantization_config": {"quant_method": "gptq", "rotation": "hadamard"}}, "rotation"),
    ],
)
def test_floats_are_not_taken_at_face_value_either(tmp_path, settings, name):
    models.build("llama").save_pretrained(tmp_path)
    edit(tmp_path / "config.json", lambda it: it.update(settings))
    assert_refused(tmp_path, name)
    with pytest.raises(Error, match=name):
        tilefold.quantize_checkpoint(tmp_path, tmp_path / "out")


def test_a_manifest_of_rotations_is_named_even_beside_pytorch_files(tmp_path):
    models.build("llama").save_pretrained(tmp_path)
    (tmp_path / "hadamard_packing.json").write_text("{}")
    assert_refused(tmp_path, "hadamard_packing.json", "rotated inputs")
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(Error, match="rotated inputs"):
        from_pretrained(tmp_path)


def test_the_metadata_of_safetensors(tmp_path, novel):
    folder, key = fresh(tmp_path, "gptq-v1"), novel()
    wanted = values(folder)
    usual = {"format": "pt", "gptq_bits": "4", "gptq_desc_act": "False", "author": "a"}
    set_metadata(folder, usual | {"lm_head.weight": "model.embed_tokens.weight"})
    assert torch.equal(values(folder), wanted)
    set_metadata(folder, usual | {key: "1"})
    assert_refused(folder, key, "metadata")
    assert torch.equal(values(folder, settings={key: None}), wanted)
    set_metadata(folder, usual | {"gptq_bits": "8"})
    assert_refused(folder, "bits is '8' in the metadata", "bits is '4' in quantization_config")
    set_metadata(folder, {"format": "pt", "quantization_config": json.dumps({key: 1})})
    assert_refused(folder, key, "metadata")
    for key, no_json in ("quantization_config", "{'bits': 4}"), ("gptq_desc_act", "None"):
        set_metadata(folder, {key: no_json})
        assert_refused(folder, key, "metadata", whole=False)
        assert torch.equal(values(folder, settings={key: None}), wanted)


def test_the_metadata_of_floats_may_say_anything_else(tmp_path, novel):
    models.build("llama").save_pretrained(tmp_path)
    set_metadata(tmp_path, {"format": "pt", novel(): "1"})
    values(tmp_path)
    set_metadata(tmp_path, {"format": "pt", "quant_method": "novel"})
    assert_refused(tmp_path, "quant_method", "metadata")


def write_gguf(path, key, value=1):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_uint32(key, value)
    for leaf in ("gate", "up", "down"):
        writer.add_tensor(f"blk.0.ffn_{leaf}.weight", np.ones((32, 32), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(
    "key", ["prism.hadamard.version", "{}.{}", "quantize.{}", "llama.quant_{}", "general.{}_quant"]
)
def test_an_unknown_key_of_gguf_is_named(tmp_path, key, novel):
    key = key.format(novel(), novel())
    file = write_gguf(tmp_path / "a.gguf", key)
    with pytest.raises(Error, match=f"{key}.*{'rotated' if 'prism' in key else 'not known'}"):
        tilefold.load_experts(file)
    assert len(tilefold.Checkpoint(file).tensors()) == 3
    tilefold.load_experts(file, settings={key: None})


def test_the_usual_keys_of_gguf_are_harmless(tmp_path):
    for key in ("quantize.imatrix.chunks_count", "general.quantized_by", "tokenizer.ggml.bos"):
        tilefold.load_experts(write_gguf(tmp_path / "a.gguf", key))
    tilefold.load_experts(write_gguf(tmp_path / "a.gguf", "general.quantization_version", 2))
    with pytest.raises(Error, match="quantization_version"):
        tilefold.load_experts(write_gguf(tmp_path / "a.gguf", "general.quantization_version", 3))


@pytest.mark.parametrize(
    ("name", "ours", "file", "theirs"),
    [
        (
            "gptq-v2",
            {"format": None, "checkpoint_format": None},
            "quantize_config.json",
            {"checkpoint_format": "gptq_v2"},
        ),
        ("gptq-v1", {}, "quantize_config.json", {"group_size": 64}),
        ("gptq-v1", {}, "quantize_config.json", {"quant_method": "awq"}),
        ("awq", {}, "quant_config.json", {"w_bit": 4, "zero_point": False}),
        ("quark-awq-order", {}, "quant_config.json", {"pack_method": "reorder"}),
        ("modelopt-fp8", {}, "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
        ("quark-int8", {}, "quant_model_description.json", {"model_quant_type": "W8A16"}),
    ],
)
def test_two_declarations_that_disagree_are_both_named(tmp_path, name, ours, file, theirs):
    folder = fresh(tmp_path, name)
    declare(folder, **ours)
    (folder / file).write_text(json.dumps(theirs))
    assert_refused(folder, "inconsistent", "/config.json", file)


def test_declarations_that_agree_add_up(tmp_path):
    folder = fresh(tmp_path, "awq")
    wanted = values(folder)
    declare(folder, group_size=None)
    settings = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
    (folder / "quant_config.json").write_text(json.dumps(settings))
    assert torch.equal(values(folder), wanted)


@pytest.mark.parametrize("name", ["awq", "gptq-v2", "auto-round", "quark-int4", "granite-nvfp4"])
def test_names_may_be_in_any_case(tmp_path, name):
    def shout(settings):
        for each in objects_in(settings["quantization_config"]):
            each.update({key: it.upper() for key, it in each.items() if isinstance(it, str)})

    folder = fresh(tmp_path, name)
    edit(folder / "config.json", shout)
    assert torch.equal(values(folder), values(SOURCES[name]))
    assert tilefold.Checkpoint(folder).quantization.islower()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"ch_axis": 0}, "groups of outputs"),
        ({"dtype": "int3"}, "int3"),
        ({"zero_point_type": "float32"}, "zero_point_type"),
    ],
)
def test_what_quark_can_write_besides_is_unsupported(tmp_path, change, cause):
    folder = fresh(tmp_path, "quark-int4")
    layer = models.read(folder)[1]["quantization_config"]["global_quant_config"]
    declare(folder, global_quant_config={"weight": layer["weight"] | change})
    assert_refused(folder, "unsupported", cause)


def test_only_the_rotations_that_quark_has_folded_in_are_harmless(tmp_path):
    folder = fresh(tmp_path, "quark-mxfp4")
    declare(folder, algo_config=[{"name": "awq"}, {"name": "rotation", "r1": True, "r4": False}])
    values(folder)
    declare(folder, algo_config=[{"name": "rotation", "r4": True}])
    assert_refused(folder, "r4", "rotated inputs")


@pytest.mark.parametrize("name", ["quark-int4", "quark-uint4-order"])
def test_zero_points_tell_the_sign_where_quark_has_both(tmp_path, name):
    folder = fresh(tmp_path, name)
    weight = {"qscheme": "per_group", "group_size": 32, "symmetric": False}
    layers = {kind: {"weight": weight | {"dtype": kind}} for kind in ("int4", "uint4")}
    declare(folder, layer_quant_config=layers)
    assert torch.equal(values(folder), values(SOURCES[name]))


def test_leftovers_beside_floats_do_not_spoil_what_quantize_writes(tmp_path):
    leftover = json.dumps({"bits": 4, "group_size": 128})
    old = fresh(tmp_path, "granite-nvfp4")
    (old / "quantize_config.json").write_text(leftover)  # as 0.2.0 copied it
    assert torch.equal(values(old), values(SOURCES["granite-nvfp4"]))

    models.build("llama").save_pretrained(tmp_path / "float")
    (tmp_path / "float/quantize_config.json").write_text(leftover)
    tilefold.quantize_checkpoint(tmp_path / "float", tmp_path / "new")
    values(tmp_path / "new")
    (tmp_path / "new/quantize_config.json").write_text(leftover)
    assert_refused(tmp_path / "new", "'compressed-tensors'", "'gptq'")
