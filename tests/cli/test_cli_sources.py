"""Each kind of checkpoint, written by its own package where there is one, gives the right layer."""

import json

import gguf
import pytest
import torch
from cli_support import (
    BLOCK,
    CONFIG,
    ROUTER,
    TOP_K,
    E,
    H,
    N,
    X,
    assert_runs_as,
    error,
    feed_forward,
    float_experts,
    layer,
    numbered,
    randn,
    refusal,
    report,
    run,
    save,
    swiglu,
    tiny_model,
)
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import T5Config, T5ForConditionalGeneration
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

MOE = {"num_experts_per_tok": TOP_K}
SMALL = {"moe_intermediate_size": N}
GROUPS = {"n_routed_experts": E, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5}
MODELS = {
    "qwen3_moe": MOE | {"num_experts": E, "moe_intermediate_size": N},
    "mixtral": MOE | {"num_local_experts": E},
    "olmoe": MOE | {"num_experts": E},
    "granitemoe": MOE | {"num_local_experts": E},
    "gpt_oss": MOE | {"num_local_experts": E, "intermediate_size": H, "swiglu_limit": 1.5},
    "qwen2_moe": MOE | SMALL | {"num_experts": E, "shared_expert_intermediate_size": 32},
    "glm4_moe": MOE | SMALL | GROUPS | {"first_k_dense_replace": 0},
    "llama4_text": {"num_experts_per_tok": 1, "num_local_experts": E},
    "llama": {"mlp_bias": True},
    "gemma": {},
    "phi3": {},
}


@pytest.mark.parametrize("original", [True, False], ids=["as published", "as in memory"])
@pytest.mark.parametrize("model_type", MODELS)
def test_float_models_of_transformers(tmp_path, model_type, original):
    model = tiny_model(model_type, **MODELS[model_type])
    model.save_pretrained(tmp_path / "model", save_original_format=original, max_shard_size="90KB")
    facts = assert_runs_as(feed_forward(model), tmp_path / "model", tmp_path, "float32")
    assert facts["notes"] == []
    assert facts["error"] < 1e-5


@pytest.mark.parametrize("activation", ["relu", "gated-gelu"])
def test_t5_has_two_stacks(tmp_path, activation):
    config = T5Config(vocab_size=32, d_model=H, d_ff=N, num_layers=1, feed_forward_proj=activation)
    model = T5ForConditionalGeneration(config).eval().requires_grad_(False)
    model.save_pretrained(tmp_path / "model")
    for stack, choice in ((model.encoder, []), (model.decoder, ["--stack", "decoder"])):
        y, _ = run(tmp_path / "model", tmp_path, "--format", "float32", *choice)
        assert error(y, stack.block[0].layer[-1].DenseReluDense(X)) < 1e-5


def random_mxfp4(*shape, seed):
    """Every code, as gpt-oss stores them: blocks, scales, and what transformers makes of them."""
    generator = torch.Generator().manual_seed(seed)
    blocks = torch.randint(256, (*shape[:-1], shape[-1] // 32, 16), generator=generator).byte()
    scales = torch.randint(120, 125, blocks.shape[:-1], generator=generator).byte()
    return blocks, scales, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT


def clamped_swiglu(gate, up):
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


@pytest.mark.parametrize("bias_type", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("naming", ["transformers", "openai"])
def test_gpt_oss(tmp_path, naming, bias_type):
    *first, gate_up = random_mxfp4(E, 2 * N, H, seed=1)
    *second, down = random_mxfp4(E, H, N, seed=2)
    biases = [randn(E, 2 * N) * 8, randn(E, H) * 8, randn(E) * 8]
    if naming == "openai":
        names = [f"mlp{i}_weight.{part}" for i in (1, 2) for part in ("blocks", "scales")]
        names += ["mlp1_bias", "mlp2_bias", "gate.bias", "gate.weight"]
        block, config = "block.0.mlp.", {"experts_per_token": TOP_K, "swiglu_limit": 7.0}
    else:
        names = [
            f"experts.{p}_proj_{part}" for p in ("gate_up", "down") for part in ("blocks", "scales")
        ]
        names += [
            "experts.gate_up_proj_bias",
            "experts.down_proj_bias",
            "router.bias",
            "router.weight",
        ]
        block, config = (
            BLOCK,
            CONFIG | {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}},
        )
    values = [*first, *second, *(bias.to(bias_type) for bias in biases), ROUTER.bfloat16()]
    model = save(tmp_path, {block + n: v for n, v in zip(names, values, strict=True)}, config)
    split = (biases[0][:, ::2], biases[0][:, 1::2], biases[1])
    expected = layer(
        gate_up[:, ::2], gate_up[:, 1::2], down, split, ROUTER, biases[2], clamped_swiglu
    )
    assert_runs_as(expected, model, tmp_path, "mxfp4")


def compress(weight, scheme):
    """What compressed-tensors stores for a module, and the values that it reads back."""
    arguments = scheme.weights
    span = weight.numel() if arguments.strategy == "tensor" else arguments.group_size
    groups = weight.reshape(-1, span or weight.shape[1])
    scale, zero = calculate_qparams(groups.amin(1), groups.amax(1), arguments)
    shape = (1,) if arguments.strategy == "tensor" else (len(weight), -1)
    state = {"weight": weight, "weight_scale": scale.reshape(shape)}
    if not arguments.symmetric:
        state["weight_zero_point"] = zero.reshape(shape)
    if arguments.strategy == "tensor_group":
        state["weight_global_scale"] = torch.ones(1)
    compressor = BaseCompressor.get_value_from_registry(
        infer_module_format(torch.nn.Linear, scheme).value
    )
    stored = compressor.compress(state, scheme)
    return stored, compressor.decompress(stored, scheme)["weight"].float()


def save_compressed(folder, preset, **changes):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = type(scheme.weights)(**(scheme.weights.model_dump() | changes))
    tensors, values = {BLOCK + "gate.weight": ROUTER}, []
    for name, weight in numbered(float_experts()).items():
        stored, value = compress(weight, scheme)
        tensors |= {name.removesuffix("weight") + key: part for key, part in stored.items()}
        values.append(value)
    groups = {"group_0": scheme.model_dump(mode="json")}
    settings = {"quant_method": "compressed-tensors", "config_groups": groups}
    save(folder, tensors, CONFIG | {"quantization_config": settings})
    return layer(*(torch.stack(values[i : i + E]) for i in range(0, 3 * E, E)))


@pytest.mark.parametrize(
    ("preset", "changes", "stored_format"),
    [
        ("W8A8", {}, "int8"),
        ("W8A8", {"strategy": "tensor"}, "int8"),
        ("W8A8", {"strategy": "group", "group_size": 16}, "int8"),
        ("MXFP4", {}, "mxfp4"),
        ("MXFP8", {}, "mxfp8_e4m3"),
        ("NVFP4A16", {}, "nvfp4"),
        ("W4A16", {"group_size": 32}, "int4"),
        ("W4A16_ASYM", {"group_size": 32}, "uint4"),
        ("FP8_DYNAMIC", {}, "fp8_e4m3"),
    ],
)
def test_compressed_tensors(tmp_path, preset, changes, stored_format):
    assert_runs_as(save_compressed(tmp_path, preset, **changes), tmp_path, tmp_path, stored_format)


@pytest.mark.parametrize(
    ("preset", "changes", "name"),
    [
        ("W8A8", {"symmetric": False}, "zero points"),
        ("MXFP6A16", {}, "MXFP6"),
        ("W4A16", {"group_size": 16}, "groups of 16"),
        ("W4A16", {"group_size": 32, "num_bits": 3}, "3-bit integers"),
        (
            "W8A16",
            {"group_size": 32, "symmetric": False},
            "8-bit integers with nonzero zero points",
        ),
    ],
)
def test_other_schemes_of_compressed_tensors_are_named(tmp_path, preset, changes, name):
    save_compressed(tmp_path, preset, **changes)
    assert name in refusal("run", tmp_path)


def mxfp4_experts():
    parts = [random_mxfp4(*stack.shape, seed=i) for i, stack in enumerate(float_experts())]
    blocks, scales, values = zip(*parts, strict=True)
    return [stack.flatten(-2) for stack in blocks], scales, values


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float4_e2m1fn_x2])
def test_quark(tmp_path, dtype):
    codes, scales, values = mxfp4_experts()
    tensors = {name: part.view(dtype) for name, part in numbered(codes).items()}
    tensors |= numbered(scales, "weight_scale") | {BLOCK + "gate.weight": ROUTER}
    save(tmp_path, tensors, CONFIG | {"quantization_config": {"quant_method": "quark"}})
    assert_runs_as(layer(*values), tmp_path, tmp_path, "mxfp4")


def test_deepseek_v4(tmp_path):
    codes, scales, values = mxfp4_experts()
    names = {"block": "layers.0.ffn.", "leaves": ("w1", "w3", "w2")}
    tensors = numbered([stack.view(torch.int8) for stack in codes], **names)
    tensors |= numbered([stack.view(torch.float8_e8m0fnu) for stack in scales], "scale", **names)
    tensors["layers.0.ffn.gate.weight"] = ROUTER
    config = CONFIG | {"model_type": "deepseek_v4", "expert_dtype": "fp4", "swiglu_limit": 1.5}
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config |= {"scoring_func": "sqrtsoftplus", "routed_scaling_factor": 1.5}

    # Its router needs a selection bias, so a stand-in must be asked for.
    message = refusal("run", save(tmp_path, tensors, config), "--output", tmp_path / "y.npy")
    assert "selection bias is missing" in message
    assert "--generated-router" in message
    assert not (tmp_path / "y.npy").exists()
    _, facts = run(tmp_path, tmp_path, "--generated-router")
    assert facts["router"] == "generated"
    assert "selection bias is missing" in facts["notes"][0]

    tensors["layers.0.ffn.gate.bias"] = bias = randn(E)
    scores = torch.nn.functional.softplus(X @ ROUTER.T).sqrt()
    shares = scores * torch.zeros(len(X), E).scatter(1, (scores + bias).topk(TOP_K).indices, 1)
    expected = layer(
        *values,
        activation=lambda g, u: swiglu(g.clamp(max=1.5), u.clamp(-1.5, 1.5)),
        shares=1.5 * shares / shares.sum(1, keepdim=True),
    )
    assert_runs_as(expected, save(tmp_path, tensors, config), tmp_path, "mxfp4")


def save_modelslim(folder, scheme="W8A8_DYNAMIC", offset=0.0):
    codes = [(stack * 1000).clamp(-128, 127).to(torch.int8) for stack in float_experts()]
    scales = [randn(*stack.shape[:2], 1).abs() / 50 for stack in codes]
    tensors = numbered(codes) | numbered(scales, "weight_scale")
    tensors |= numbered([torch.full_like(stack, offset) for stack in scales], "weight_offset")
    description = dict.fromkeys(tensors, scheme) | {"model_quant_type": scheme, "group_size": 0}
    save(folder, tensors | {BLOCK + "gate.weight": ROUTER}, name="quant_model_weights.safetensors")
    (folder / "quant_model_description.json").write_text(json.dumps(description))
    return layer(*(q * scale for q, scale in zip(codes, scales, strict=True)))


def test_modelslim(tmp_path):
    assert_runs_as(save_modelslim(tmp_path), tmp_path, tmp_path, "int8")
    save_modelslim(tmp_path, offset=1.0)
    assert "weight_offset" in refusal("run", tmp_path)
    save_modelslim(tmp_path, scheme="W4A8_DYNAMIC")
    assert "W4A8_DYNAMIC" in refusal("run", tmp_path)


@pytest.mark.parametrize(
    ("dtype", "companions", "method", "name"),
    [
        (torch.int32, ["scales"], "hqq", "hqq"),
        (torch.float8_e5m2, ["weight_scale_inv"], "fp8", "FP8 E5M2"),
        (torch.int8, ["weight_scale", "pre_quant_scale"], "compressed-tensors", "pre_quant_scale"),
        (torch.int8, [], "compressed-tensors", "scales are missing"),
    ],
)
def test_other_schemes_are_named(tmp_path, dtype, companions, method, name):
    suffix = "qweight" if dtype == torch.int32 else "weight"
    tensors = numbered([stack.to(dtype) for stack in float_experts()], suffix)
    for companion in companions:
        tensors |= numbered(torch.ones(3, E, 1, 1), companion)
    save(tmp_path, tensors, CONFIG | {"quantization_config": {"quant_method": method}})
    assert name in refusal("run", tmp_path)
    facts = report("info", tmp_path)
    assert not facts["can_run"]
    assert name in facts["layers"][0]["reason"]


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def save_gguf(path, kind, architecture="qwen3moe", alignment=None, **options):
    dtype = gguf.GGMLQuantizationType[kind]
    writer = gguf.GGUFWriter(path, architecture, **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_expert_count(E)
    writer.add_expert_used_count(TOP_K)
    writer.add_token_list(["a", "é", ""])
    writer.add_tensor("blk.0.ffn_gate_inp.weight", ROUTER.numpy())
    values, biases = [], []
    for name, stack in zip(("gate", "up", "down"), float_experts(), strict=True):
        data = gguf.quants.quantize(stack.numpy(), dtype)
        writer.add_tensor(f"blk.0.ffn_{name}_exps.weight", data, raw_dtype=dtype)
        values.append(torch.from_numpy(gguf.quants.dequantize(data, dtype)))
        if architecture == "gpt-oss":
            biases.append(randn(*stack.shape[:2], seed=len(biases)) * 8)
            writer.add_tensor(f"blk.0.ffn_{name}_exps.bias", biases[-1].numpy())
    finish(writer)
    return layer(*values, biases, activation=clamped_swiglu) if biases else layer(*values)


@pytest.mark.parametrize("architecture", ["qwen3moe", "gpt-oss"])
@pytest.mark.parametrize(
    ("kind", "stored_format"),
    {
        "F32": "float32",
        "F16": "float16",
        "BF16": "bfloat16",
        "Q8_0": "int8",
        "MXFP4": "mxfp4",
    }.items(),
)
def test_gguf(tmp_path, kind, stored_format, architecture):
    expected = save_gguf(tmp_path / "m.gguf", kind, architecture, 4096 if kind == "Q8_0" else None)
    assert_runs_as(expected, tmp_path / "m.gguf", tmp_path, stored_format)


def test_an_unknown_gguf_architecture_needs_its_settings(tmp_path):
    expected = save_gguf(tmp_path / "m.gguf", "F32", "novel")
    assert "--set hidden_act=silu" in report("info", tmp_path)["layers"][0]["reason"]
    assert report("info", tmp_path, "--set", "hidden_act=silu")["can_run"]
    for settings in (
        "hidden_act=silu,scoring_func=softmax,norm_topk_prob=true",
        "model_type=llama",
    ):
        y, _ = run(tmp_path, tmp_path, "--format", "float32", "--set", settings)
        assert error(y, expected) < 1e-5


def test_an_output_without_the_shared_expert_must_be_asked_for(tmp_path):
    tensors = numbered(float_experts()) | {BLOCK + "gate.weight": ROUTER}
    model = save(tmp_path, tensors, CONFIG | {"n_shared_experts": 1})
    assert "--routed-only" in refusal("run", model, "--output", tmp_path / "y.npy")
    y, _ = run(model, tmp_path, "--format", "float32", "--routed-only")
    assert error(y, layer(*float_experts())) < 1e-5


def test_split_gguf(tmp_path):
    expected = save_gguf(tmp_path / "m.gguf", "MXFP4", split_max_tensors=2, small_first_shard=True)
    shards = sorted(tmp_path.glob("*.gguf"))
    save_gguf(tmp_path / "mmproj-F16.gguf", "F16")
    for path in (tmp_path, *shards):
        assert_runs_as(expected, path, tmp_path, "mxfp4")
    shards[1].unlink()
    assert f"{shards[1]}' is missing" in refusal("run", shards[0])


def test_big_endian_gguf_is_named(tmp_path):
    save_gguf(tmp_path / "m.gguf", "F32", endianess=gguf.GGUFEndian.BIG)
    assert "big-endian" in refusal("run", tmp_path)


def test_every_gguf_type_is_listed_with_its_name_and_size(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    expected = {}
    for dtype, (values, size) in gguf.GGML_QUANT_SIZES.items():
        if dtype.name != "Q8_1":  # never stored, and the package and ggml differ on its size
            writer.add_tensor(dtype.name, torch.zeros(3, size).byte().numpy(), raw_dtype=dtype)
            expected[dtype.name] = (dtype.name, [3, values], 3 * size)
    finish(writer)
    listed = report("info", tmp_path, "--tensors")["tensors"]
    assert {t["name"]: (t["dtype"], t["shape"], t["bytes"]) for t in listed} == expected
