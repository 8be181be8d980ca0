"""`tilefold quantize` to NVFP4, int4 and FP8, with searched scales, and with mixed formats."""

import json

import pytest
import torch
from cli_support import (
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
    layer,
    numbered,
    randn,
    refusal,
    report,
    run,
    save,
    save_shards,
    tiny_model,
)
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

ATTENTION = "model.layers.0.self_attn."
LEAVES = ("gate_proj", "up_proj", "down_proj")
NEW_FORMATS = ["nvfp4", "int4 --group 32", "uint4 --group 32", "fp8_e4m3", "fp8_e4m3 --group 32"]
MOE = {"num_experts": E, "num_experts_per_tok": TOP_K, "moe_intermediate_size": 32}


def quantized(model, recipe, name="out"):
    output = model.parent / name
    return output, report("quantize", model, output, "--format", *recipe.split())


def stored(folder):
    return {k: v for each in folder.glob("*.safetensors") for k, v in load_file(each).items()}


def decompressed(folder):
    return CompressedTensorsDequantizer(folder, dtype=torch.float32).validate(stored(folder))


def settings(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def attention():
    """The heights are no multiple of the eight rows whose zero points share a word."""
    return {
        f"{ATTENTION}{leaf}_proj.weight": randn(13, H, seed=seed) * 3**seed
        for seed, leaf in enumerate("qkvo")
    }


@pytest.mark.parametrize("recipe", NEW_FORMATS)
def test_the_plain_rules_write_what_compressed_tensors_does(tmp_path, recipe):
    module = ATTENTION + "o_proj."
    weight = torch.randn(403, 256, generator=torch.Generator().manual_seed(1)) * randn(403, 1)
    output, _ = quantized(save(tmp_path / "in", {module + "weight": weight}, {}), recipe)
    scheme = QuantizationConfig.model_validate(settings(output)).config_groups["group_0"]
    groups = weight.unflatten(1, (-1, scheme.weights.group_size or 256))
    state = {"weight": weight}
    if recipe == "nvfp4":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
        groups.amin(2), groups.amax(2), scheme.weights, state.get("weight_global_scale")
    )
    theirs = BaseCompressor.get_value_from_registry(scheme.format).compress(state, scheme)
    ours = {name.removeprefix(module): value for name, value in stored(output).items()}
    assert ours.keys() == theirs.keys()
    for name, value in theirs.items():
        assert ours[name].dtype == value.dtype, name
        assert torch.equal(ours[name].view(torch.uint8), value.view(torch.uint8)), name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("recipe", ["mxfp4", *NEW_FORMATS[:4]])
def test_compressed_tensors_and_tilefold_read_searched_scales(tmp_path, recipe, dtype):
    original = {name: each.to(dtype) for name, each in (float_tensors() | attention()).items()}
    model = save_shards(tmp_path / "in", original)
    _, plain = quantized(model, recipe + " --scale-rule even", "plain")
    output, facts = quantized(model, recipe + " --scale-rule search")
    values = decompressed(output)
    assert values.keys() == original.keys()
    assert len(facts["tensors"]) == 3 * E + 4
    for tensor, before in zip(facts["tensors"], plain["tensors"], strict=True):
        # The package rounds the weights to 16 bits, unless their scales are float32.
        actual = error(values[tensor["name"]], original[tensor["name"]])
        assert actual == pytest.approx(tensor["error"], rel=0.01)
        assert 0 < tensor["error"] <= before["error"] < 0.14
    if recipe != "fp8_e4m3":
        assert sum(t["error"] for t in facts["tensors"]) < sum(t["error"] for t in plain["tensors"])
    stacks = [
        torch.stack([values[f"{BLOCK}experts.{expert}.{leaf}.weight"] for expert in range(E)])
        for leaf in LEAVES
    ]
    assert_runs_as(layer(*stacks), output, tmp_path, recipe.split()[0])


@pytest.mark.parametrize("stacked", [False, True])
def test_fused_modules_share_their_global_scale(tmp_path, stacked):
    gate, up, down = float_experts()
    original = separate = numbered([gate, up * 3, down])
    if stacked:
        original = {
            BLOCK + "input_linear.weight": torch.cat([gate, up * 3], 1),
            BLOCK + "output_linear.weight": down,
        }
    output, _ = quantized(save_shards(tmp_path / "in", original | attention()), "nvfp4")
    tensors, weights = stored(output), separate | attention()
    sets = [[f"{ATTENTION}{leaf}_proj" for leaf in each] for each in ("qkv", "o")]
    for expert in range(E):
        modules = [f"{BLOCK}experts.{expert}.{leaf}" for leaf in LEAVES]
        sets += [modules[:2], modules[2:]]
    for modules in sets:
        joined = torch.cat([weights[each + ".weight"] for each in modules])
        for each in modules:
            assert tensors[each + ".weight_global_scale"] == generate_gparam(*joined.aminmax())


@pytest.mark.parametrize("recipe", ["mxfp4", *NEW_FORMATS[:4], "int8 --group 32"])
def test_stacked_experts_beside_another_linear_format(tmp_path, recipe):
    gate, up, down = float_experts()
    original = attention() | {
        BLOCK + "input_linear.weight": torch.cat([gate, up], 1),
        BLOCK + "output_linear.weight": down,
        BLOCK + "gate.weight": ROUTER,
    }
    output, facts = quantized(save(tmp_path / "in", original), recipe + " --linear-format int8")
    format = recipe.split()[0]
    assert [each["format"] for each in facts["tensors"]] == [format] * 2 + ["int8"] * 4
    assert stored(output)[ATTENTION + "q_proj.weight_scale"].shape == (13, 1)
    values = decompressed(output)
    if BLOCK + "input_linear.weight" not in values:
        original = attention() | float_tensors()
    assert values.keys() == original.keys()
    for name, weight in original.items():
        assert error(values[name], weight) < (0.01 if name in attention() else 0.14)


@pytest.mark.parametrize(
    ("model_type", "recipe"),
    [
        *(("llama", each) for each in NEW_FORMATS[:4]),
        ("qwen3_moe", "int4 --group 32 --scale-rule search"),
        ("qwen3_moe", "int4 --group 32 --linear-format int8"),
        ("qwen3_moe", "mxfp4 --linear-format nvfp4"),
        ("qwen2_moe", "int4 --group 32 --linear-format int4 --linear-group 64"),
    ],
)
def test_transformers_loads_it(tmp_path, model_type, recipe):
    sizes = {} if model_type == "llama" else MOE | {"shared_expert_intermediate_size": 64}
    model = tiny_model(model_type, **sizes).bfloat16()
    model.save_pretrained(tmp_path / "in", max_shard_size="40KB")
    output, facts = quantized(tmp_path / "in", recipe)
    assert not facts["tilefold_only"]
    loaded, problems = AutoModelForCausalLM.from_pretrained(output, output_loading_info=True)
    assert not any(problems.values())
    loaded(torch.arange(5)[None])  # decompresses
    weights = loaded.state_dict()
    for name, weight in model.state_dict().items():
        is_linear = "_proj" in name and not name.endswith("bias")
        change = error(weights[name], weight)
        assert 0 < change < 0.14 if is_linear else change == 0, name


def test_the_recommended_recipe_gives_a_dense_model_4_bit_weights(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "dense")
    _, facts = quantized(tmp_path / "dense", "nvfp4 --keep self_attn --scale-rule search")
    found = {each["name"].split(".")[-2]: each["format"] for each in facts["tensors"]}
    assert found == dict.fromkeys(["gate_proj", "up_proj", "down_proj"], "nvfp4")


def test_shared_experts_and_dense_models_take_the_linear_format(tmp_path):
    tiny_model("qwen2_moe", **MOE, shared_expert_intermediate_size=64).save_pretrained(
        tmp_path / "moe"
    )
    _, facts = quantized(tmp_path / "moe", "nvfp4 --linear-format int8")
    for tensor in facts["tensors"]:
        assert tensor["format"] == ("nvfp4" if ".experts." in tensor["name"] else "int8")
    assert sum("shared_expert" in each["name"] for each in facts["tensors"]) == 3

    tiny_model("llama").save_pretrained(tmp_path / "dense")
    output, facts = quantized(tmp_path / "dense", "nvfp4 --linear-format int8", "all")
    assert facts["notes"] == [
        "no routed expert was quantized, so every tensor has the linear format"
    ]
    assert settings(output) == settings(quantized(tmp_path / "dense", "int8", "int8")[0])


@pytest.mark.parametrize("recipe", ["mxfp4 --linear-format int8", *NEW_FORMATS[:3]])
def test_gpt_oss_keeps_its_stacks_and_is_for_tilefold_alone(tmp_path, recipe):
    model = tiny_model(
        "gpt_oss", num_local_experts=E, num_experts_per_tok=TOP_K, intermediate_size=H
    )
    model.save_pretrained(tmp_path / "in")
    options = ["--format", *recipe.split()]
    assert "--tilefold-only" in refusal("quantize", tmp_path / "in", tmp_path / "out", *options)
    output, facts = quantized(tmp_path / "in", recipe + " --tilefold-only")
    assert len(facts["tensors"]) == 6
    assert 0.01 < error(run(output, tmp_path)[0], feed_forward(model)) < 0.3


def test_int4_has_groups_of_128_unless_told(tmp_path):
    tensors = attention() | {ATTENTION + "o_proj.weight": randn(8, 256)}
    output, facts = quantized(save(tmp_path / "in", tensors, {}), "int4")
    assert stored(output)[ATTENTION + "o_proj.weight_scale"].shape == (8, 2)
    assert "3 tensors stay floats, because their rows are not whole groups of 128" in facts["notes"]
    assert "never rounded again" in refusal("quantize", output, tmp_path / "again")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--format nvfp4 --group 32", "group is 32, but"),
        ("--format int4 --group 48", "int4 needs a multiple of 32"),
        ("--linear-format mxfp4 --linear-group 32", "the linear layers: group is 32, but"),
        ("--linear-group 32", "there is no linear_format"),
        ("--format nvfp4", "experts.3.up_proj.weight' holds Inf or NaN"),
        ("--format uint4 --group 32", "experts.3.up_proj.weight' holds Inf or NaN"),
    ],
)
def test_refusals_leave_nothing(tmp_path, options, message):
    tensors = float_tensors()
    tensors[BLOCK + "experts.3.up_proj.weight"][5, 5] = float("inf")
    model = save(tmp_path / "in", tensors, CONFIG)
    assert message in refusal("quantize", model, tmp_path / "out", *options.split())
    assert list(tmp_path.iterdir()) == [model]
