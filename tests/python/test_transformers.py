"""Small models that transformers builds and saves by itself."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tilefold
import tilefold.torch
from tilefold.transformers import convert, from_pretrained

SIZES = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = {**SIZES, "num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 96}
MOE = {**LLAMA, "num_local_experts": 4, "num_experts_per_tok": 2}
CONFIGS = {
    # Square `down` weights, whose shape cannot tell whether they are transposed, and a low clamp.
    "gpt_oss": {**MOE, "intermediate_size": 64, "swiglu_limit": 1.0},
    "qwen3_moe": {**MOE, "num_experts": 4, "moe_intermediate_size": 32},
    "mixtral": MOE,
    "granitemoe": {**MOE, "hidden_act": "gelu"},
    "llama": {**LLAMA, "attention_bias": True, "tie_word_embeddings": True},
    "gpt2": {**SIZES, "bos_token_id": 0, "eos_token_id": 0},
}
TOKENS = torch.arange(48).reshape(2, 24) * 7 % 96
every_model = pytest.mark.parametrize("kind", CONFIGS)


def build(kind, **changes):
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    # Larger than transformers' own, so that every layer and bias shows in the logits.
    for name, each in model.named_parameters():
        if each.ndim > 1 or name.endswith("bias"):
            each.normal_(std=0.1)
    return model


def logits(model):
    with torch.no_grad():
        return model(TOKENS).logits.float()


def error(model, reference):
    """Of the median token: rounding can send a few tokens to another expert."""
    got, wanted = logits(model), logits(reference)
    return ((got - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median()


def swapped(model):
    kinds = tilefold.torch.Linear | tilefold.torch.Experts
    return {name: each for name, each in model.named_modules() if isinstance(each, kinds)}


def rounded(model, like, format):
    """The float model with the values that the layers of `like` hold."""
    model = copy.deepcopy(model)
    for name in swapped(like):
        module = model.get_submodule(name)
        transposed = getattr(module, "is_transposed", model.config.model_type == "gpt2")
        for part, each in module.named_parameters():
            if not part.endswith("bias"):
                weights = each.mT if transposed else each
                weights.copy_(tilefold.quantize(weights, format).dequantize())
    return model


@every_model
def test_float_weights_give_the_same_logits(kind):
    model = build(kind)
    ours = convert(copy.deepcopy(model), None)
    assert len(swapped(ours)) == {"llama": 14, "gpt2": 8}.get(kind, 10)
    torch.testing.assert_close(logits(ours), logits(model), atol=3e-4, rtol=0)


@every_model
@pytest.mark.parametrize("format", ["int8", "mxfp4"])
def test_logits_are_within_the_quantization_error(kind, format):
    """The activations add about as much as rounding the weights to 8 bits does."""
    model = build(kind)
    ours = convert(copy.deepcopy(model), format)
    eight_bits = error(rounded(model, ours, "int8"), model)
    assert 0 < error(ours, rounded(model, ours, format)) < 2 * eight_bits < 0.08


@every_model
def test_loading_equals_converting(kind, tmp_path):
    model, steps = build(kind), []
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    options = {"format": "mxfp4", "linear_format": "int8", "group": 32, "output_head": True}
    loaded, info = from_pretrained(
        tmp_path, progress=lambda *step: steps.append(step), output_loading_info=True, **options
    )
    assert not any(info.values())
    assert torch.equal(logits(loaded), logits(convert(model, **options)))
    assert steps == sorted(steps)
    assert steps[-1] == (len(swapped(model)),) * 2


def test_a_model_that_initializes_its_linear_layers_from_above(tmp_path):
    config = transformers.GPTBigCodeConfig(**CONFIGS["gpt2"])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(from_pretrained(tmp_path)), logits(convert(model)))


def test_mxfp4_gpt_oss_loads_straight_into_packed_experts(tmp_path, monkeypatch):
    from transformers.integrations import mxfp4

    build("gpt_oss").bfloat16().save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [each for each in tensors if each.endswith("_proj")]:
        shape = (4, tensors.pop(name).shape[-1], 2)
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(119, 124, shape, dtype=torch.uint8)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (tmp_path / "config.json").write_text(json.dumps(config))

    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True), dtype=torch.float32
    ).float()
    monkeypatch.delattr(mxfp4, "convert_moe_packed_tensors")
    ours = from_pretrained(tmp_path, None, dtype=torch.float32, skip=["self_attn", "experts"])
    assert [each.layer.gate_up.format for each in swapped(ours).values()] == ["mxfp4"] * 2
    assert error(ours, theirs) < 0.01
    settings = {"max_new_tokens": 6, "do_sample": False}
    assert torch.equal(*(each.generate(TOKENS[:1], **settings) for each in (ours, theirs)))
    assert from_pretrained(tmp_path).generate(TOKENS, **settings).shape == (2, 30)


@pytest.mark.parametrize("kind", ["llama", "mixtral", "qwen3_moe"])
@pytest.mark.parametrize("format", ["int8", "mxfp4", "mxfp8_e4m3"])
def test_a_quantized_checkpoint_loads_as_it_is(kind, format, tmp_path):
    model = build(kind)
    model.save_pretrained(tmp_path / "float")
    tilefold.quantize_checkpoint(tmp_path / "float", tmp_path / "quantized", format)
    loaded = from_pretrained(tmp_path / "quantized")
    assert torch.equal(logits(loaded), logits(convert(model, format)))
    with pytest.raises(tilefold.Error, match="cannot be saved"):
        loaded.save_pretrained(tmp_path / "again")


@pytest.mark.parametrize(
    "recipe",
    [
        {"format": "mxfp4", "linear_format": "int8"},
        {"format": "int4", "group": 32, "linear_format": "fp8_e4m3"},
        {"format": "uint4", "group": 32, "linear_format": "int8", "linear_group": 32},
    ],
)
def test_a_recipe_gives_one_model_from_a_file_and_in_memory(recipe, tmp_path):
    model = build("qwen3_moe")
    model.save_pretrained(tmp_path / "float")
    tilefold.quantize_checkpoint(
        tmp_path / "float", tmp_path / "quantized", scale_rule="search", **recipe
    )
    loaded = from_pretrained(tmp_path / "quantized", None)
    assert torch.equal(logits(loaded), logits(convert(model, scale_rule="search", **recipe)))


def test_scales_that_no_layer_takes_are_refused(tmp_path):
    build("llama").save_pretrained(tmp_path / "float")
    tilefold.quantize_checkpoint(tmp_path / "float", tmp_path / "int8")
    file = tmp_path / "int8" / "model.safetensors"
    extra = {"model.embed_tokens.weight_scale": torch.ones(96, 1)}
    save_file(load_file(file) | extra, file, {"format": "pt"})
    with pytest.raises(tilefold.Error, match=r"embed_tokens\.weight_scale belongs to no"):
        from_pretrained(tmp_path / "int8")


def test_skip_matches_whole_parts_of_names():
    model = convert(build("mixtral", num_hidden_layers=11), skip=["layers.1", "*_proj"])
    assert list(swapped(model)) == [f"model.layers.{i}.mlp.experts" for i in range(11) if i != 1]


def test_layers_that_a_model_keeps_in_float32_stay():
    config = transformers.T5Config(vocab_size=96, d_model=8, d_kv=4, d_ff=8, num_layers=1)
    model = convert(transformers.T5EncoderModel(config))
    assert {name.rpartition(".")[2] for name in swapped(model)} == {"q", "k", "v", "o", "wi"}


def test_a_clamped_gate_is_found_by_its_values():
    from transformers.models.deepseek_v4 import modeling_deepseek_v4 as deepseek

    config = deepseek.DeepseekV4Config(hidden_size=8, moe_intermediate_size=4, swiglu_limit=3.0)
    (ours,) = convert(torch.nn.Sequential(deepseek.DeepseekV4Experts(config)))
    assert ours.layer.activation == tilefold.Activation("swiglu_clamped", 1, 3, shift=0)


@pytest.mark.filterwarnings("error:The bits that")
def test_an_activation_that_tilefold_lacks_runs_between_the_matrices():
    model = build("mixtral")
    experts = model.model.layers[1].mlp.experts
    original = experts._apply_gate
    experts._apply_gate = lambda gate_up: original(gate_up.clamp(max=0.5))
    wanted = logits(model)
    torch.testing.assert_close(logits(convert(model, None)), wanted, atol=3e-4, rtol=0)
    assert not list(model.model.layers[1].mlp.experts.parameters())


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda model: model.model.layers[1].to("meta"), {}, "meta device"),
        (lambda model: model.model.layers[1].double(), {}, "does not hold float32"),
        (id, {"linear_format": "int3"}, "int3"),
        (id, {"input_format": "fp8"}, "fp8"),
        (id, {"format": "mxfp4", "group": 64}, "only int8"),
    ],
)
def test_a_refusal_changes_nothing(change, options, message):
    model = build("mixtral")
    change(model)
    with pytest.raises(tilefold.Error, match=message):
        convert(model, **options)
    assert not swapped(model)


def test_a_converted_model_compiles_whole():
    model = convert(build("mixtral", num_hidden_layers=1))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(logits(compiled), logits(model))
