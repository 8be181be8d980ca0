"""`from_pretrained` sees a checkpoint as transformers does, and leaves no weight to chance."""

import json

import pytest
import tiny_models
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import logits

import tilefold
from tilefold import Error
from tilefold.transformers import convert, from_pretrained

UP = "model.layers.0.mlp.experts.1.up_proj."


def build(kind="qwen3_moe", class_name="Qwen3MoeForCausalLM", **changes):
    return tiny_models.build(kind, class_name, num_hidden_layers=1, **changes)


def assert_same(loaded, model, format="int8"):
    assert torch.equal(logits(loaded), logits(convert(model, format)))


def change_tensors(folder, change):
    file = folder / "model.safetensors"
    save_file(change(load_file(file)), file, {"format": "pt"})


@pytest.fixture
def model(tmp_path):
    model = build()
    model.save_pretrained(tmp_path / "float")
    tilefold.quantize_checkpoint(tmp_path / "float", tmp_path / "int8")
    return model


def test_a_variant_is_read_from_its_own_files(model, tmp_path):
    other = tiny_models.randomize(build())
    other.save_pretrained(tmp_path / "float", variant="ema", max_shard_size="100KB")
    assert_same(from_pretrained(tmp_path / "float", variant="ema"), other)


def test_pytorch_files_hold_floats_only(model, tmp_path):
    for name in ("float", "int8"):
        file = tmp_path / name / "model.safetensors"
        torch.save(load_file(file), file.with_name("pytorch_model.bin"))
        file.unlink()
    assert_same(from_pretrained(tmp_path / "float"), model)
    with pytest.raises(Error, match=r"int8 codes, and is in pytorch_model\.bin"):
        from_pretrained(tmp_path / "int8")


def test_a_single_quantized_file(model, tmp_path):
    tilefold.quantize_checkpoint(tmp_path / "float", tmp_path / "one.safetensors", "mxfp8_e5m2")
    assert_same(from_pretrained(tmp_path / "one.safetensors"), model, "mxfp8_e5m2")


def test_settings_and_a_mapping_of_names_pass_through(model, tmp_path):
    change_tensors(tmp_path / "int8", lambda all: {f"x.{name}": all[name] for name in all})
    options = {"num_experts_per_tok": 1, "use_cache": False, "key_mapping": {r"^x\.": ""}}
    loaded = from_pretrained(tmp_path / "int8", **options)
    assert not loaded.config.use_cache
    assert_same(loaded, build(num_experts_per_tok=1))


def test_layers_that_the_model_lacks_are_passed_over(model, tmp_path):
    def add_draft_layers(tensors):
        return tensors | {
            name.replace("model.layers.0.", place): value.clone()
            for name, value in tensors.items()
            for place in ("mtp.layers.0.", "model.layers.1.")
            if "layers.0." in name
        }

    change_tensors(tmp_path / "int8", add_draft_layers)
    assert_same(from_pretrained(tmp_path / "int8"), model)


def test_stacks_that_are_named_packed(tmp_path):
    model = build()
    model.save_pretrained(tmp_path, save_original_format=False)

    def pack(tensors):
        for name in [each for each in tensors if ".experts." in each]:
            codes = tilefold.quantize(tensors.pop(name), "mxfp4")
            tensors[f"{name}_packed"] = codes.data.view(torch.uint8)
            tensors[f"{name}_scale"] = codes.scales.view(torch.uint8)
        return tensors

    change_tensors(tmp_path, pack)
    assert_same(from_pretrained(tmp_path, "mxfp4"), model, "mxfp4")


def without(part):
    return lambda tensors: {name: value for name, value in tensors.items() if part not in name}


def adding(name, value):
    return lambda tensors: tensors | {name: value}


@pytest.mark.parametrize(
    ("source", "change", "cause"),
    [
        ("float", without("q_proj"), r"no weights that fit .*q_proj\.weight .*left random"),
        ("float", without("model.norm"), r"no weights that fit model\.norm\.weight"),
        ("int8", without(".experts."), r"no weights that fit .*experts\.down_proj"),
        ("int8", without(".experts.7."), r"do not make .*experts\.down_proj"),
        ("int8", without(UP + "weight_scale"), "scales are missing"),
        ("int8", adding(UP + "input_rotation", torch.ones(2)), "rotated inputs"),
        ("int8", adding(UP + "novel", torch.ones(2)), r"up_proj\.novel belongs to no"),
        ("int8", adding("model.norm.weight", torch.ones(64).char()), "holds I8 codes"),
    ],
)
def test_what_would_be_random_or_misread_is_an_error(model, tmp_path, source, change, cause):
    change_tensors(tmp_path / source, change)
    with pytest.raises(Error, match=cause):
        from_pretrained(tmp_path / source)


def test_gguf_is_named(tmp_path):
    with pytest.raises(Error, match="is GGUF"):
        from_pretrained(tmp_path / "model.gguf")


@pytest.mark.parametrize("tied", [True, False])
def test_methods_that_need_floats_say_so(tmp_path, tied):
    build(tie_word_embeddings=tied).save_pretrained(tmp_path)
    loaded = from_pretrained(tmp_path, output_head=True)
    calls = [lambda: loaded.resize_token_embeddings(100), loaded.dequantize]
    for call in calls + [loaded.tie_weights] * tied:
        with pytest.raises(Error, match="packed"):
            call()
    loaded = from_pretrained(tmp_path)
    loaded.tie_weights()
    loaded.resize_token_embeddings(100)
    assert logits(loaded).shape[-1] == 100


@pytest.mark.parametrize("keep", [[], ["vision"], ["layers.1.", "k_proj"]])
def test_a_model_whose_modules_transformers_renames(tmp_path, keep):
    model = tiny_models.build("gemma3", "Gemma3ForConditionalGeneration", mm_tokens_per_image=4)
    model.save_pretrained(tmp_path / "float")
    report = tilefold.quantize_checkpoint(tmp_path / "float", tmp_path / "int8", keep=keep)
    assert not report.tilefold_only
    pixels = torch.randn(1, 3, 32, 32)
    for load in (from_pretrained, type(model).from_pretrained):
        loaded = load(tmp_path / "int8", dtype=torch.float32)
        for run in (lambda it: it.model.vision_tower(pixels).last_hidden_state, logits):
            assert (run(loaded) - run(model)).norm() < 0.1 * run(model).norm()


def test_the_language_model_alone_is_stopped_or_loaded_too(tmp_path):
    model = tiny_models.build("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration")
    model.save_pretrained(tmp_path / "float")
    tilefold.quantize_checkpoint(tmp_path / "float", tmp_path / "int8")
    with pytest.raises(ValueError, match="for Tilefold alone"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "int8")
    ours, floats = (from_pretrained(tmp_path / each, None) for each in ("int8", "float"))
    assert type(ours).__name__ == "Qwen3_5MoeForCausalLM"
    assert (logits(ours) - logits(floats)).norm(dim=-1).median() < 0.1 * logits(floats)[0, 0].norm()


def test_what_quantize_could_not_load_it_does_not_write(model, tmp_path):
    with pytest.raises(Error, match="keep both or neither"):
        tilefold.quantize_checkpoint(tmp_path / "float", tmp_path / "out", keep="up_proj")
    build("gpt_oss", "GptOssForCausalLM").save_pretrained(tmp_path / "gpt")
    with pytest.raises(Error, match="choose mxfp4"):
        tilefold.quantize_checkpoint(tmp_path / "gpt", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert "Tilefold alone" in json.loads((tmp_path / "int8/config.json").read_text()).popitem()[1]
