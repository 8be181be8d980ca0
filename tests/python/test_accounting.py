"""A layer is right or refused: no tensor or setting is passed over, and nothing is guessed."""

import json
import re

import gguf
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.torch import save_file

import tilefold
from tilefold import Error

E, H, N = 8, 32, 64
MLP = "model.layers.1.mlp."
V3 = {
    "model_type": "deepseek_v3",
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
BIAS = {MLP + "gate.e_score_correction_bias": torch.zeros(E)}


def mlp(prefix):
    shapes = {"gate_proj": (N, H), "up_proj": (N, H), "down_proj": (H, N)}
    return {f"{prefix}{leaf}.weight": torch.randn(shape) for leaf, shape in shapes.items()}


@pytest.fixture
def write(tmp_path):
    def write(settings, extra=None, dense=False):
        tensors = mlp(MLP) if dense else {MLP + "gate.weight": torch.randn(E, H)}
        for expert in range(0 if dense else E):
            tensors |= mlp(f"{MLP}experts.{expert}.")
        save_file(tensors | (extra or {}), tmp_path / "model.safetensors")
        usual = {"model_type": "mixtral", "hidden_act": "silu", "num_experts_per_tok": 2}
        (tmp_path / "config.json").write_text(json.dumps(usual | settings))
        return tilefold.Checkpoint(tmp_path)

    return write


@pytest.mark.parametrize("model_type", ["mixtral", "novel"])
@pytest.mark.parametrize(
    ("name", "dense"),
    [
        ("experts.3.up_proj.input_rotation", False),
        ("experts.3.up_proj.novel_scale", False),
        ("experts.3.norm.weight", False),
        ("experts.post_expert_norm.weight", False),
        ("latent_proj.weight", False),
        ("bias", False),
        ("down_proj.input_rotation", True),
        ("ffn_sub_norm.weight", True),
        ("global_scale", True),
    ],
)
def test_a_tensor_without_a_part_stops_the_layer(write, model_type, name, dense):
    checkpoint = write({"model_type": model_type}, {MLP + name: torch.ones(H)}, dense)
    with pytest.raises(Error, match=name.removeprefix("experts.3.up_proj.").split(".")[-1]):
        checkpoint.load_experts(1)


def test_tensors_that_are_no_part_of_the_layer_do_not(write):
    outside = ("self_attn.gate_proj.weight", "input_layernorm.weight", "self_attn.k_scale")
    checkpoint = write({}, {f"model.layers.1.{name}": torch.ones(H, H) for name in outside})
    assert checkpoint.describe(1).notes == ()


def test_read_weights_takes_account_too(write):
    checkpoint = write({}, {MLP + "up_proj.smoothing": torch.ones(H)}, dense=True)
    with pytest.raises(Error, match="smoothing"):
        checkpoint.read_weights(MLP + "up_proj")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "gemma3n_text", "activation_sparsity_pattern": [0, 0.95]}, "sparsity"),
        ({"model_type": "falcon_h1", "mlp_multipliers": [0.2, 1]}, "mlp_multipliers"),
        ({"model_type": "llama", "swiglu_limit": 3}, "swiglu_limit"),
        ({"model_type": "llama", "per_layer_config": {"01": {"swiglu_limit": 3}}}, "swiglu_limit"),
        ({"model_type": "step3p5", "swiglu_limits_shared": [1]}, "one for each layer"),
        ({"swiglu_limit": "two"}, r"config\.json': swiglu_limit must be a number"),
        ({"model_type": "novel", "mlp_gate_softcap": 4}, "mlp_gate_softcap"),
        ({"model_type": "novel", "swiglu_alpha": 1.5}, "swiglu_alpha"),
    ],
)
def test_a_setting_that_cannot_be_followed_stops_the_layer(write, settings, cause):
    with pytest.raises(Error, match=cause):
        write(settings, dense=True).load_experts(1)


def test_such_settings_do_not_where_they_are_neutral(write):
    neutral = {"activation_sparsity_pattern": [0.95, 0], "mlp_multipliers": [1, 1]}
    assert write(neutral | {"swiglu_limit": 0}, dense=True).describe(1).notes == ()


@pytest.mark.parametrize(
    ("settings", "extra", "cause"),
    [
        ({"model_type": "novel", "scoring_func": "tanh"}, {}, "scoring_func"),
        ({"model_type": "novel", "n_group": 2}, {}, "n_group"),
        ({"model_type": "novel", "routed_scaling_factor": 2}, {}, "routed_scaling_factor"),
        ({"model_type": "novel", "router_temperature": 2}, {}, "router_temperature"),
        ({"model_type": "novel", "use_expert_bias": True}, {}, "use_expert_bias"),
        ({"model_type": "novel"}, BIAS, "e_score_correction_bias"),
        ({"model_type": "novel"}, {MLP + "gate.norm": torch.ones(H)}, "gate.norm"),
        ({"model_type": "novel"}, {"model.layers.1.moe.router.b": torch.ones(E)}, "router.b"),
        ({"norm_topk_prob": False}, {}, "norm_topk_prob"),
        (V3, {}, "selection bias is missing"),
        (V3 | {"scoring_func": "softmax"}, BIAS, "scoring_func"),
        (V3 | {"n_group": 3}, BIAS, "do not form 3 equal groups"),
        ({"model_type": "deepseek_v3"}, BIAS, "lack n_group"),
        ({"model_type": "deepseek_v4"}, {MLP + "gate.tid2eid": torch.ones(4, 2)}, "token's id"),
    ],
)
def test_a_router_is_not_guessed_against_the_evidence(write, settings, extra, cause):
    checkpoint = write(settings, extra)
    assert not checkpoint.describe(1).has_router
    with pytest.raises(Error, match=cause):
        checkpoint.load_router(1)


@pytest.mark.filterwarnings("ignore:.*'novel' is not known")
@pytest.mark.parametrize(
    "supplied",
    [
        {"hidden_act": "silu", "gate_up_order": "halves", "scoring_func": "softmax"},
        {"hidden_act": "gelu", "gate_up_order": "interleaved", "scoring_func": "sigmoid"},
    ],
)
def test_an_unknown_model_runs_once_no_guess_is_left(tmp_path, supplied):
    torch.manual_seed(30)
    gate_up, down, router = torch.randn(E, 2 * N, H), torch.randn(E, H, N), torch.randn(E, H)
    tensors = {"experts.gate_up_proj": gate_up, "experts.down_proj": down, "gate.weight": router}
    tensors = {MLP + name: each for name, each in tensors.items()} | mlp(MLP + "shared_expert.")
    save_file(tensors, tmp_path / "model.safetensors")
    harmless = {"router_aux_loss_coef": 0.01, "n_routed_experts": E, "top_k": 50, "n_group": 1}
    config = {"model_type": "novel", "num_experts_per_tok": 2} | harmless
    (tmp_path / "config.json").write_text(json.dumps(config))
    x, usual = torch.randn(5, H), supplied["hidden_act"] == "silu"
    strategy = {"shared_expert_combination_strategy": "sum" if usual else "average"}
    supplied = supplied | {"norm_topk_prob": usual} | strategy

    def run(settings):
        checkpoint = tilefold.Checkpoint(tmp_path, settings=settings)
        checkpoint.shared_experts().load_router(1)
        return checkpoint.load_experts(1, format=None)(x, *checkpoint.load_router(1)(x))

    for key in supplied:
        with pytest.raises(Error, match=re.escape(f'settings={{"{key}": ')):
            run({each: value for each, value in supplied.items() if each != key})
    packed = tilefold.pack(gate_up, gated=supplied["gate_up_order"])
    layer = tilefold.Experts(packed, tilefold.pack(down), "swiglu" if usual else "geglu")
    options = {"scores": supplied["scoring_func"], "normalize": usual, "scale": 1 if usual else 0.5}
    wanted = layer(x, *tilefold.route(x @ router.T, 2, **options))
    torch.testing.assert_close(run(supplied), wanted, rtol=1e-3, atol=1e-3)
    if usual:
        assert torch.equal(run({"model_type": "mixtral"}), run(supplied))
    else:
        layer = tilefold.Experts(packed, tilefold.pack(down), "swiglu")
        wanted = layer(x, *tilefold.route(x @ router.T, 2))
        got = run({"model_type": "mixtral", "gate_up_order": "interleaved"})
        torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("format", ["int8", "mxfp4"])
@pytest.mark.parametrize(("kept", "hidden"), [("down_proj", N), ("gate_up_proj", 2 * N)])
@pytest.mark.parametrize(
    ("model_type", "turned"),
    [("gpt_oss", True), ("llama4_text", True), ("qwen3_vl_moe", False), ("qwen3_vl_moe", True)],
)
def test_a_square_stack_that_quantize_keeps(tmp_path, model_type, turned, kept, hidden, format):
    torch.manual_seed(31)
    stacks = {"gate_up_proj": torch.randn(E, 2 * N, hidden), "down_proj": torch.randn(E, hidden, N)}
    tensors = {
        f"{MLP}experts.{leaf}": (each.mT if turned else each).contiguous() / 8
        for leaf, each in stacks.items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))

    def quantize(**options):
        return tilefold.quantize_checkpoint(
            tmp_path, tmp_path / "out", format, keep=kept, **options
        )

    if model_type == "qwen3_vl_moe" and turned:  # Its stacks may lie either way.
        with pytest.raises(Error, match=r"is square.*keep both or neither"):
            quantize()
        return
    if model_type == "gpt_oss":
        with pytest.raises(Error, match="--tilefold-only"):
            quantize()
    assert quantize(tilefold_only=True).tilefold_only
    x, routing = torch.randn(E, hidden), tilefold.route(torch.eye(E), 1)
    wanted = tilefold.load_experts(tmp_path, layer=1, format=None)(x, *routing)
    got = tilefold.load_experts(tmp_path / "out", layer=1)(x, *routing)
    assert (got - wanted).norm() / wanted.norm() < (0.03 if format == "int8" else 0.25)


@pytest.mark.parametrize(
    ("settings", "extra", "cause"),
    [
        ({"n_shared_experts": 1}, {}, "weights are missing"),
        ({"model_type": "qwen2_moe"}, mlp(MLP + "shared_expert."), "gate is missing"),
        (
            {},
            mlp(MLP + "shared_mlp.") | {MLP + "shared_mlp.norm": torch.ones(H)},
            "shared_mlp.norm",
        ),
    ],
)
def test_a_shared_expert_that_cannot_run_leaves_a_note(write, settings, extra, cause):
    info = write(settings, extra).describe(1)
    assert info.has_router
    assert not info.has_shared_expert
    assert cause in info.notes[0]


def test_a_vision_tower_has_its_own_settings(write, tmp_path):
    vision = {"model_type": "llama", "hidden_act": "gelu"}
    write({"vision_config": vision}, mlp("visual.blocks.0.mlp."))
    assert tilefold.Checkpoint(tmp_path, stack="visual").describe(0).activation.name == "geglu"


def write_gguf(path, architecture, tensors, **settings):
    writer = gguf.GGUFWriter(path, architecture)
    for name, value in ({"expert_used_count": 2} | settings).items():
        add = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
        add.get(type(value), writer.add_array)(f"{architecture}.{name}", value)
    for name, value in tensors.items():
        blocks = gguf.GGMLQuantizationType.NVFP4 if value.dtype == np.uint8 else None
        writer.add_tensor(f"blk.1.{name}", value, raw_dtype=blocks)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tilefold.Checkpoint(path)


@pytest.fixture
def stacks(normal):
    shapes = {"gate_exps": (E, N, H), "up_exps": (E, N, H), "down_exps": (E, H, N)}
    shapes |= {"gate_inp": (E, H), "norm": (H,)}
    return {f"ffn_{name}.weight": normal(*shape) / 4 for name, shape in shapes.items()}


def assert_routes_as(checkpoint, x, logits, **options):
    for got, wanted in zip(
        checkpoint.load_router(1)(x), tilefold.route(logits, 2, **options), strict=True
    ):
        assert_allclose(got, wanted, rtol=1e-4)


def test_gguf_of_deepseek(tmp_path, stacks, normal):
    x, bias = normal(9, H), normal(E) / 4
    shared = {name.replace("exps", "shexp"): stacks[name][0] for name in stacks if "exps" in name}
    tensors = stacks | shared | {"exp_probs_b.bias": bias}
    settings = {"expert_weights_scale": 2.5, "expert_weights_norm": True, "expert_group_count": 4}
    settings["expert_group_used_count"] = 2
    checkpoint = write_gguf(tmp_path / "a", "deepseek2", tensors, expert_gating_func=2, **settings)
    options = {"scores": "sigmoid", "selection_bias": bias, "groups": 4, "top_groups": 2}
    assert_routes_as(checkpoint, x, x @ stacks["ffn_gate_inp.weight"].T, scale=2.5, **options)
    assert checkpoint.describe(1).has_shared_expert
    alone = checkpoint.shared_experts()
    routing = alone.load_router(1)(x)
    assert (alone.load_experts(1)(x, *routing) == checkpoint.load_experts(1)(x, *routing)).all()
    assert not write_gguf(tmp_path / "b", "deepseek2", tensors, **settings).describe(1).has_router


def test_gguf_of_gemma_4(tmp_path, stacks, normal):
    x, inputs, scales = normal(9, H), normal(H), normal(E)
    tensors = stacks | {"ffn_gate_inp.scale": inputs, "ffn_down_exps.scale": scales}
    unit = x / np.linalg.norm(x, axis=1, keepdims=True)
    logits = unit * inputs @ stacks["ffn_gate_inp.weight"].T
    assert_routes_as(write_gguf(tmp_path / "a", "gemma4", tensors), x, logits, expert_scales=scales)
    with pytest.raises(Error, match=r"ffn_down_exps\.scale"):
        write_gguf(tmp_path / "b", "llama", tensors).load_experts(1)


@pytest.mark.parametrize("architecture", ["llama", "gemma4"])
def test_gguf_of_nvfp4_applies_each_global_scale_once(tmp_path, normal, rng, architecture):
    tensors, values = {"ffn_gate_inp.weight": normal(E, 64)}, {}
    if architecture == "gemma4":
        tensors["ffn_gate_inp.scale"] = normal(64)
    for name in ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"):
        blocks = rng.integers(0, 256, (E, 64, 36), np.uint8)
        blocks[..., :4] = rng.integers(16, 48, (E, 64, 4))
        scales = rng.uniform(0.25, 1, E).astype(np.float32)
        tensors |= {
            f"{name}.weight": blocks,
            f"{name}.scale": scales,
            f"{name}.input_scale": scales,
        }
        decoded = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType.NVFP4)
        values[f"{name}.weight"] = decoded * scales[:, None, None]
    ours = write_gguf(tmp_path / "a", architecture, tensors)
    for name, wanted in values.items():
        assert_allclose(ours.read_weights(f"blk.1.{name}").dequantize(), wanted, rtol=2e-7)
    assert ours.describe(1).down_format == "nvfp4"
    assert "input_scale" in ours.describe(1).notes[0]

    values |= {name: each for name, each in tensors.items() if "_inp" in name}
    if architecture == "gemma4":
        values["ffn_down_exps.scale"] = np.ones(E, np.float32)
    floats, x = write_gguf(tmp_path / "b", architecture, values), normal(9, 64)
    got, wanted = (
        it.load_experts(1, format=None)(x, *it.load_router(1)(x)) for it in (ours, floats)
    )
    assert np.linalg.norm(got - wanted) < 0.02 * np.linalg.norm(wanted)
    for wrong, cause in [(scales * 0, "is 0"), (scales[1:], "do not fit")]:
        with pytest.raises(Error, match=rf"ffn_up_exps\.scale.* {cause}"):
            write_gguf(
                tmp_path / "c", architecture, tensors | {"ffn_up_exps.scale": wrong}
            ).describe(1)


def test_gguf_has_a_clamp_for_each_layer_and_experts_without_a_gate(tmp_path, stacks):
    info = write_gguf(tmp_path / "a", "step35", stacks, swiglu_clamp_exp=[9.0, 3.0]).describe(1)
    assert (info.activation.name, info.activation.limit) == ("swiglu_capped", 3)
    del stacks["ffn_gate_exps.weight"]
    info = write_gguf(tmp_path / "b", "nemotron_h_moe", stacks).describe(1)
    assert (info.activation.name, info.gated) == ("relu2", None)
    with pytest.raises(Error, match="ffn_gate_exps' are missing"):
        write_gguf(tmp_path / "c", "llama", stacks).describe(1)
