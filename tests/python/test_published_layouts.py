"""Arrangements of quantized tensors that published models have, and that no package writes here."""

import pytest
import quantized_models as models
import tiny_models
import torch
from quantized_models import MLP
from tiny_models import logits

import tilefold
from tilefold.transformers import convert, from_pretrained

pytestmark = pytest.mark.filterwarnings("ignore:.*may depend on the batch")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(30)


def error(got, wanted):
    return ((got - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median().item()


def fp8(weights, rows, columns):
    """Codes, a power of two for each block, and the values. Rows differ, so that a slip shows."""
    n, k = weights.shape[-2:]
    padded = torch.nn.functional.pad(weights.abs(), (0, -k % columns, 0, -n % rows))
    largest = padded.unflatten(-1, (-1, columns)).amax(-1).unflatten(-2, (-1, rows)).amax(-2)
    scales = 2 ** ((largest / 448).log2().ceil() + torch.randint(4, largest.shape))
    spread = scales.repeat_interleave(columns, -1).repeat_interleave(rows, -2)[..., :n, :k]
    codes = (weights / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return models.read(folder)


def write(folder, tensors, config, **settings):
    return models.write(folder, tensors, config | {"quantization_config": settings})


def read(folder, name):
    return tilefold.Checkpoint(folder).read_weights(name, like=torch.ones(1)).dequantize()


def load(folder, **options):
    return from_pretrained(folder, None, dtype=torch.float32, **options)


def test_deepseek_v4_has_its_grouped_projection_in_fp8(tmp_path):
    model = tiny_models.build("deepseek_v4", "DeepseekV4ForCausalLM")
    floats, config = saved(model, tmp_path / "f")
    tensors = dict(floats)
    for name in [each for each in floats if each.endswith("attn.wo_a.weight")]:
        tensors[name], scales, floats[name] = fp8(floats[name], 32, 32)
        tensors[name.removesuffix("weight") + "scale"] = scales.to(torch.float8_e8m0fnu)
    settings = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [32, 32]}
    loaded = load(write(tmp_path / "q", tensors, config, **settings))
    wanted = load(models.write(tmp_path / "f", floats, config))
    ours, theirs = (each.model.layers[0].self_attn.o_a_proj for each in (loaded, wanted))
    assert ours.product.packed.format == "fp8_e4m3"
    x = torch.randn(2, 3, theirs.n_groups, theirs.in_features)
    assert error(ours(x), theirs(x)) < 0.02
    assert error(logits(loaded), logits(wanted)) < 0.05


@pytest.mark.parametrize("block", [32, 128])
def test_quark_has_fp8_blocks_with_e8m0_scales(tmp_path, block):
    floats, config = saved(models.build("llama", hidden_size=256), tmp_path / "f")
    name = MLP + "up_proj.weight"
    floats[name], scales, wanted = fp8(floats[name], block, block)
    floats[name + "_scale"] = scales.to(torch.float8_e8m0fnu)
    weight = {"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [block, block]}
    write(tmp_path, floats, config, quant_method="quark", global_quant_config={"weight": weight})
    assert torch.equal(read(tmp_path, name), wanted)


@pytest.mark.parametrize("inner", [32, 64, 96], ids=["square gate_up", "square down", "oblong"])
@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("quantized", [("gate_up", "down"), ("gate_up",)])
def test_stacks_of_fp8_blocks_in_either_orientation(tmp_path, inner, turned, quantized):
    model = tiny_models.build(
        "qwen3_moe", "Qwen3MoeForCausalLM", num_hidden_layers=1, moe_intermediate_size=inner
    )
    floats, config = saved(model, tmp_path / "f", save_original_format=False)
    tensors, turn = dict(floats), (lambda it: it.mT if turned else it)
    for leaf in ("gate_up", "down"):
        name = f"{MLP}experts.{leaf}_proj"
        if leaf in quantized:
            tensors[name], scales, floats[name] = fp8(floats[name], 16, 32)
            tensors[name + "_scale_inv"] = turn(scales)
        tensors[name] = turn(tensors[name])
    folder = write(tmp_path / "q", tensors, config, quant_method="fp8", weight_block_size=[16, 32])
    name = MLP + "experts.gate_up_proj"
    assert torch.equal(read(folder, name), floats[name])
    x, routing = torch.randn(5, 64), ([[0, 3]] * 5, [[0.25, 0.75]] * 5)
    got, wanted = (
        tilefold.load_experts(each, format=None)(x, *routing)
        for each in (folder, models.write(tmp_path / "f", floats, config))
    )
    assert error(got, wanted) < 0.03


def test_the_whole_of_qwen3_vl_with_turned_fp8_stacks(tmp_path):
    model = tiny_models.build("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration")
    tensors, config = saved(model, tmp_path / "f", save_original_format=False)
    for name, parameter in model.named_parameters():
        if ".experts." in name:
            codes, scales, parameter.data = fp8(parameter.data, 16, 16)
            tensors |= {name: codes.mT, name + "_scale_inv": scales.mT}
    folder = write(tmp_path / "q", tensors, config, quant_method="fp8", weight_block_size=[16, 16])
    assert error(logits(load(folder, model_class=type(model))), logits(model)) < 0.05


@pytest.mark.parametrize("block", [None, [64, 32]], ids=["by part", "by block"])
def test_fused_matrices_with_scales_for_each_part(tmp_path, block):
    model = tiny_models.build(
        "phi3", "Phi3ForCausalLM", num_hidden_layers=1, num_key_value_heads=1, intermediate_size=96
    )
    floats, config = saved(model, tmp_path / "f")
    tensors = dict(floats)
    fused = {"model.layers.0.self_attn.qkv_proj": [64, 32, 32], MLP + "gate_up_proj": [96, 96]}
    for module, sizes in fused.items():
        parts = [fp8(it, *block or it.shape) for it in floats[module + ".weight"].split(sizes)]
        codes, scales, floats[module + ".weight"] = map(torch.cat, zip(*parts, strict=True))
        tensors[module + ".weight"] = codes
        tensors[module + ".weight_scale"] = scales if block else scales.flatten()
    folder = write(tmp_path / "q", tensors, config, quant_method="fp8", weight_block_size=block)
    for module in fused:
        assert torch.equal(read(folder, module), floats[module + ".weight"])
    wanted = models.run_in_float(model, tmp_path / "f", floats)
    assert error(logits(load(folder)), logits(wanted)) < 0.03


def test_a_fused_stack_of_nvfp4_with_a_global_scale_for_each_part(tmp_path):
    codes = torch.randint(256, (3, 8, 16), dtype=torch.uint8)
    scales, factors = torch.rand(3, 8, 2).to(torch.float8_e4m3fn), torch.rand(3, 2) + 0.5
    name = MLP + "experts.gate_up_proj"
    tensors = {f"{name}.weight": codes, f"{name}.weight_scale": scales}
    unit = read(write(tmp_path, tensors | {f"{name}.weight_scale_2": torch.ones(1)}, {}), name)
    got = read(write(tmp_path, tensors | {f"{name}.weight_scale_2": factors}, {}), name)
    torch.testing.assert_close(got, unit * factors.repeat_interleave(4, 1)[..., None])


@pytest.mark.parametrize("scheme", ["fp8", "packed"])
def test_a_quantized_router(tmp_path, scheme):
    model = models.build(num_experts=8)
    floats, config = saved(model, tmp_path / "f")
    tensors, settings = dict(floats), {"quant_method": "fp8"}
    for name in (MLP + "gate.weight", MLP + "shared_expert_gate.weight"):
        tensors[name], tensors[name + "_scale"], floats[name] = fp8(floats[name], 1, 64)
        if scheme == "packed":
            q = tilefold.quantize(floats[name], "int4", group=32)
            del tensors[name]
            floats[name], tensors[name + "_scale"] = q.dequantize(), q.scales
            tensors[name + "_packed"] = q.data.view(torch.int32)
            weights = {"type": "int", "num_bits": 4, "group_size": 32}
            settings = {"config_groups": {"a": {"weights": weights}}}
    folders = write(tmp_path / "q", tensors, config, **settings), tmp_path / "f"
    models.write(tmp_path / "f", floats, config)
    assert torch.equal(*(logits(load(each)) for each in folders))
    x, checkpoints = torch.randn(9, 64), [tilefold.Checkpoint(each) for each in folders]
    for ours, theirs in (checkpoints, [each.shared_experts() for each in checkpoints]):
        assert all(map(torch.equal, ours.load_router(0)(x), theirs.load_router(0)(x)))


def test_a_layer_whose_weight_the_model_reads_stays_floats(tmp_path):
    model = tiny_models.build("mamba", "MambaForCausalLM", num_hidden_layers=1)
    tensors, config = saved(model, tmp_path / "f")
    name = "backbone.layers.0.mixer.dt_proj.weight"
    tensors[name], tensors[name + "_scale"], values = fp8(tensors[name], 1, 64)
    quantized = load(write(tmp_path / "q", tensors, config, quant_method="fp8"))
    assert torch.equal(quantized.get_parameter(name), values)

    wanted = logits(model)
    for each in (from_pretrained(tmp_path / "f"), convert(model)):
        mixer = each.backbone.layers[0].mixer
        floats = [leaf for leaf, it in mixer.named_children() if type(it) is torch.nn.Linear]
        assert floats == ["dt_proj"]
        assert error(logits(each), wanted) < 0.05
