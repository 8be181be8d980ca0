"""Published quantization schemes give the weights and the logits that their own packages do.

compressed-tensors and transformers write their files here. quantized/write.py has written the rest.
"""

import json
import shutil
import types
import warnings
from pathlib import Path

import numpy as np
import pytest
import quantized_models as models
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from quantized_models import MLP
from tiny_models import logits
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

import tilefold
from tilefold import Error
from tilefold.transformers import convert, from_pretrained

WRITTEN = Path(__file__).parent / "quantized"
UP = MLP + "experts.1.up_proj."
# Blocks of 128 leave short ones in both directions.
WIDE = {"hidden_size": 160, "moe_intermediate_size": 160}
# Rows and columns that fill no word.
ODD = {"moe_intermediate_size": 37}


def error(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()


def load(folder, notes=False):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = from_pretrained(folder, None, dtype=torch.float32)
    assert sum("static scales" in str(each.message) for each in caught) == notes
    return model


def assert_runs_as(rounded, folder, format, notes=False, down=None):
    """`rounded` is the model in float. Only the activations' rounding is left to differ."""
    loaded = load(folder, notes)
    assert loaded.model.layers[0].self_attn.q_proj.packed.format == format
    assert error(logits(loaded), logits(rounded)) < 0.03

    checkpoint = tilefold.Checkpoint(folder)
    info = checkpoint.describe(0)
    assert (info.gate_up_format, info.down_format) == (format, down or format)
    assert any("static scales" in each for each in info.notes) == notes
    x = torch.randn(1, 9, info.hidden_size)
    parts = [checkpoint, *[checkpoint.shared_experts()] * (rounded.config.model_type != "llama")]
    y = sum(each.load_experts(0)(x, *each.load_router(0)(x)) for each in parts)
    layer = rounded.model.layers[0]
    wanted = layer.mlp(x) if hasattr(layer, "mlp") else layer.feed_forward(x)[0]
    assert error(y, wanted.view_as(y)) < 0.02


def assert_reads_as(folder, floats):
    checkpoint = tilefold.Checkpoint(folder)
    for name in filter(models.is_projection, floats):
        values = checkpoint.read_weights(name, like=torch.ones(1)).dequantize()
        torch.testing.assert_close(values, floats[name], rtol=3e-7, atol=0)


def write_compressed(folder, preset, sizes=WIDE, layout=None, **changes):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = options = type(scheme.weights)(**scheme.weights.model_dump() | changes)
    compressor = BaseCompressor.get_value_from_registry(
        layout or infer_module_format(torch.nn.Linear, scheme).value
    )

    def compress(weight):
        n, k = weight.shape
        rows, columns = options.block_structure or (1, options.group_size or k)
        if options.strategy == "tensor":
            rows, columns = n, k
        padded = torch.nn.functional.pad(weight, (0, -k % columns, 0, -n % rows))
        blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        state = {"weight": weight}
        if options.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
        scale, zero = calculate_qparams(
            blocks.amin((1, 3)), blocks.amax((1, 3)), options, state.get("weight_global_scale")
        )
        shape = (1,) if options.strategy == "tensor" else scale.shape
        state |= {"weight_scale": scale.view(shape), "weight_zero_point": zero.view(shape)}
        if scheme.input_activations and scheme.input_activations.dynamic is not True:
            name = "input_global_scale" if preset == "NVFP4" else "input_scale"
            state[name] = torch.ones(1)
        stored = compressor.compress(state, scheme)
        if preset.startswith("NVFP4"):  # It would give bfloat16.
            unit = stored | {"weight_global_scale": torch.ones(1)}
            values = compressor.decompress(unit, scheme)["weight"].float()
            return stored, values / stored["weight_global_scale"]
        return stored, compressor.decompress(stored, scheme)["weight"]

    groups = {"group_0": scheme.model_dump(mode="json")}
    settings = {"quant_method": "compressed-tensors", "config_groups": groups}
    return models.quantize(models.build(**sizes), folder / "q", folder / "f", compress, settings)


CHANNEL = {"strategy": "channel", "group_size": None}


@pytest.mark.parametrize(
    ("preset", "changes", "format"),
    [
        ("NVFP4", {}, "nvfp4"),
        ("NVFP4A16", {}, "nvfp4"),
        ("W4A16", {"group_size": 32}, "int4"),
        ("W4A16", CHANNEL | {"sizes": ODD}, "int4"),
        ("W4A16_ASYM", {"group_size": 32}, "uint4"),
        ("W4A16_ASYM", CHANNEL | {"sizes": ODD}, "uint4"),
        ("W4A16_ASYM", CHANNEL | {"strategy": "tensor"}, "uint4"),
        ("W8A16", CHANNEL | {"sizes": ODD}, "int8"),
        ("W8A16", {"strategy": "group", "group_size": 32}, "int8"),
        ("W4A8", {"group_size": 32}, "int4"),
        ("W4A8", {"group_size": 32, "layout": "int-quantized"}, "int8"),
        ("FP8", {}, "fp8_e4m3"),
        ("FP8_DYNAMIC", {"sizes": ODD}, "fp8_e4m3"),
        ("FP8_BLOCK", {}, "fp8_e4m3"),
    ],
)
def test_compressed_tensors(tmp_path, preset, changes, format):
    rounded = write_compressed(tmp_path, preset, **changes)
    assert_reads_as(tmp_path / "q", models.read(tmp_path / "f")[0])
    assert_runs_as(rounded, tmp_path / "q", format, notes=preset in ("NVFP4", "FP8"))


@pytest.mark.parametrize(
    "options",
    [{}, {"scale_fmt": "ue8m0"}, {"weight_block_size": (64, 32)}, {"weight_block_size": None}],
    ids=str,
)
def test_the_fp8_of_transformers(tmp_path, options):
    config = transformers.FineGrainedFP8Config(**options)
    quantizer = types.SimpleNamespace(quantization_config=config)

    def compress(weight):
        # It takes whole blocks only. DeepSeek's files have the short ones that are cut here.
        n, k = weight.shape
        rows, columns = config.weight_block_size or (n, k)
        padded = torch.nn.functional.pad(weight, (0, -k % columns, 0, -n % rows))
        codes, scales = Fp8Quantize(quantizer).convert({"a.weight": padded}).values()
        values = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
        return {"weight": codes[:n, :k], "weight_scale_inv": scales}, values[:n, :k]

    folders = tmp_path / "q", tmp_path / "f"
    rounded = models.quantize(models.build(**WIDE), *folders, compress, config.to_dict())
    assert_reads_as(tmp_path / "q", models.read(tmp_path / "f")[0])
    assert_runs_as(rounded, tmp_path / "q", "fp8_e4m3")


@pytest.mark.parametrize(
    ("name", "format"),
    {
        "auto-round": "int4",
        "auto-round-awq": "int4",
        "auto-round-gptq": "int4",
        "auto-round-mixed": "uint4",
        "awq": "uint4",
        "gptq-v1": "uint4",
        "gptq-v2": "uint4",
        "gptq-symmetric": "int4",
        "gptq-8-bit": "int8",
        "modelopt-fp8": "fp8_e4m3",
        "modelopt-nvfp4": "nvfp4",
        "modelopt-nvfp4-llama4": "nvfp4",
        "quark-awq-order": "uint4",
        "quark-awq-signed": "int4",
        "quark-fp8": "fp8_e4m3",
        "quark-fp8-custom": "fp8_e4m3",
        "quark-fp8-rows": "fp8_e4m3",
        "quark-int4": "int4",
        "quark-int4-fp8": "int4",
        "quark-int4-rows": "int4",
        "quark-int8": "int8",
        "quark-int8-groups": "int8",
        "quark-mxfp4": "mxfp4",
        "quark-nvfp4": "nvfp4",
        "quark-uint4-order": "uint4",
        "quark-uint4-rows": "uint4",
    }.items(),
)
def test_files_that_other_packages_wrote(tmp_path, name, format):
    tensors, config = models.read(WRITTEN / name)
    checkpoint, floats = tilefold.Checkpoint(WRITTEN / name), {}
    for key, tensor in tensors.items():
        if key.endswith(("_proj.weight", "_proj.qweight", "_proj")):
            values = checkpoint.read_weights(key, like=tensor).dequantize()
            floats[key.replace("qweight", "weight")] = values.mT if values.ndim == 3 else values
        elif key.endswith(("weight", ".bias")):
            floats[key.replace("qweight", "weight")] = tensor
    rounded = models.run_in_float(
        models.build(config["model_type"], **models.SMALL), tmp_path, floats
    )
    # GPTQModel rounds the values that it decodes to float16, and AutoRound to bfloat16.
    tolerance = {"gptq": 2e-3, "auto": 1e-2}.get(name[:4], 1e-5)
    wanted = torch.from_numpy(np.load(WRITTEN / name / "logits.npy"))
    assert error(logits(rounded)[0, -4:], wanted) < tolerance
    static = any("input_scale" in key for key in tensors)
    assert_runs_as(rounded, WRITTEN / name, format, static, "int8" if "mixed" in name else None)


@pytest.mark.parametrize("label", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("word", [0x77777777, 0x88888888 - 2**32], ids=["version 1", "version 2"])
def test_symmetric_gptq_loads_whatever_version_it_claims(tmp_path, label, word):
    tensors, config = models.read(WRITTEN / "gptq-symmetric")
    config["quantization_config"] |= {"format": label, "checkpoint_format": label}
    for name in [each for each in tensors if each.endswith(".qzeros")]:
        tensors[name] = torch.full_like(tensors[name], word)
    folders = models.write(tmp_path, tensors, config), WRITTEN / "gptq-symmetric"
    assert torch.equal(*(logits(load(each)) for each in folders))


@pytest.mark.parametrize(
    ("preset", "changes"),
    [("NVFP4A16", {}), ("W4A16_ASYM", {"group_size": 32}), ("FP8_BLOCK", {})],
)
def test_fused_experts_give_the_bits_of_separate_ones(tmp_path, preset, changes):
    write_compressed(tmp_path, preset, {"moe_intermediate_size": 128}, **changes)
    tensors, config = models.read(tmp_path / "q")
    separate = {name: tensors.pop(name) for name in list(tensors) if ".experts." in name}
    for expert in range(2):  # One matrix has one global scale.
        name = f"{MLP}experts.{expert}.{{}}_proj.weight_global_scale"
        if preset == "NVFP4A16":
            separate[name.format("up")] = separate[name.format("gate")]
    for leaf in {name.rpartition(".")[2] for name in separate}:
        parts = [
            [separate[f"{MLP}experts.{expert}.{part}_proj.{leaf}"] for expert in range(2)]
            for part in ("gate", "up", "down")
        ]
        gate, up, down = map(torch.stack, parts)
        gate_up = gate if "global" in leaf else torch.cat([gate, up], 1)
        if leaf == "weight_shape":
            gate_up, down = torch.tensor([2, 256, 64]), torch.tensor([2, 64, 128])
        ending = leaf.removeprefix("weight")
        tensors |= {
            f"{MLP}experts.gate_up_proj{ending}": gate_up,
            f"{MLP}experts.down_proj{ending}": down,
        }
    fused = models.write(tmp_path / "fused", tensors, config)
    apart = {name: each for name, each in tensors.items() if ".experts." not in name} | separate
    apart = models.write(tmp_path / "apart", apart, config)
    assert torch.equal(logits(load(fused)), logits(load(apart)))
    x, routing = torch.randn(3, 64), ([[0, 1]] * 3, [[0.25, 0.75]] * 3)
    assert torch.equal(*(tilefold.load_experts(each)(x, *routing) for each in (fused, apart)))


@pytest.mark.parametrize(
    ("name", "file"),
    [("gptq-v1", "quantize_config.json"), ("modelopt-nvfp4", "hf_quant_config.json")],
)
def test_settings_in_a_file_of_their_own(tmp_path, name, file):
    folder = shutil.copytree(WRITTEN / name, tmp_path / name)
    tensors, config = models.read(folder)
    settings = config.pop("quantization_config")
    if "gptq" in name:  # As AutoGPTQ has left them, with a bias for every module.
        (folder / file).write_text(
            json.dumps({key: settings[key] for key in ("bits", "group_size", "sym")})
        )
        for key in [each for each in tensors if each.endswith(".scales")]:
            tensors.setdefault(key.replace("scales", "bias"), torch.zeros_like(tensors[key][0]))
    models.write(folder, tensors, config)
    assert tilefold.Checkpoint(folder).quantization == settings["quant_method"]
    assert torch.equal(
        *(logits(load(each, "modelopt" in name)) for each in (folder, WRITTEN / name))
    )


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    found = {each.name: each for each in WRITTEN.iterdir()}
    for preset, changes in [
        ("NVFP4A16", {}),
        ("W4A16_ASYM", {"group_size": 32}),
        ("FP8_BLOCK", {}),
    ]:
        folder = tmp_path_factory.mktemp(preset)
        write_compressed(folder, preset, **changes)
        found[preset] = folder / "q"
    return found


def assert_refused(folder, cause):
    for attempt in (tilefold.load_experts, from_pretrained):
        with pytest.raises(Error, match=cause):
            attempt(folder)


COMPANIONS = {
    "awq": ["scales", "qzeros"],
    "gptq-v1": ["scales", "qzeros"],
    "modelopt-fp8": ["weight_scale"],
    "modelopt-nvfp4": ["weight_scale", "weight_scale_2"],
    "NVFP4A16": ["weight_scale", "weight_global_scale"],
    "W4A16_ASYM": ["weight_scale", "weight_zero_point"],
    "FP8_BLOCK": ["weight_scale"],
}


@pytest.mark.parametrize(
    ("source", "leaf"), [(key, it) for key in COMPANIONS for it in COMPANIONS[key]]
)
def test_a_missing_or_misshapen_tensor_is_named(tmp_path, sources, source, leaf):
    tensors, config = models.read(sources[source])
    tensor = tensors.pop(UP + leaf)
    assert_refused(models.write(tmp_path, tensors, config), f"missing.*'{UP}{leaf}'")
    wrong = [tensor.reshape(1).repeat(3)] if tensor.numel() == 1 else [tensor[1:], tensor[:, 1:]]
    for each in wrong:
        folder = models.write(tmp_path, tensors | {UP + leaf: each}, config)
        assert_refused(folder, f"'{UP}{leaf}' .* do not fit")


@pytest.mark.parametrize(
    ("source", "leaf", "change", "cause"),
    [
        ("modelopt-nvfp4", "weight_scale_2", lambda it: it * 0, "is 0, and must be positive"),
        ("NVFP4A16", "weight_global_scale", lambda it: it * 0, "is 0, and must be positive"),
        ("NVFP4A16", "weight_global_scale", lambda it: it / 0, "is inf, and must be positive"),
        ("gptq-v1", "g_idx", lambda it: it.flip(0), "scatters the columns"),
        ("W4A16_ASYM", "weight_g_idx", lambda _: torch.arange(160).int() % 5, "scatters the"),
        ("W4A16_ASYM", "weight_shape", lambda it: it * 2, "do not fit"),
        ("modelopt-fp8", "input_scale", lambda _: torch.ones(64), "not known|belongs to no part"),
    ],
)
def test_a_tensor_with_bad_values_is_named(tmp_path, sources, source, leaf, change, cause):
    tensors, config = models.read(sources[source])
    tensors[UP + leaf] = change(tensors.get(UP + leaf))
    assert_refused(models.write(tmp_path, tensors, config), f"{UP}{leaf}.*({cause})")


@pytest.mark.parametrize(
    ("source", "settings", "cause"),
    [
        ("gptq-v1", {"checkpoint_format": "gptq_v2"}, "'gptq_v2' in .* but format is 'gptq'"),
        ("gptq-v1", {"checkpoint_format": "marlin", "format": None}, "format is 'marlin'"),
        ("gptq-v1", {"quant_method": None, "method": None}, "names no quant_method"),
        ("gptq-v1", {"group_size": 64}, "scales .* do not fit"),
        ("awq", {"version": "GEMV"}, "unsupported .* 'GEMV'"),
        ("modelopt-nvfp4", {"quant_algo": "NVFP4_AWQ"}, "unsupported .* 'NVFP4_AWQ'"),
    ],
)
def test_settings_that_would_be_misread_are_named(tmp_path, source, settings, cause):
    tensors, config = models.read(WRITTEN / source)
    config["quantization_config"] |= settings
    assert_refused(models.write(tmp_path, tensors, config), cause)


def test_an_activation_that_awq_has_scaled_is_refused(tmp_path):
    tensors, config = models.read(WRITTEN / "awq")
    tensors[MLP + "shared_expert.act_fn.scales"] = torch.ones(32)
    with pytest.raises(Error, match=r"act_fn\.scales belongs to no part"):
        from_pretrained(models.write(tmp_path, tensors, config))


@pytest.mark.parametrize(
    ("options", "experts", "linear"),
    [
        ({"format": "nvfp4", "linear_format": "int4"}, ("nvfp4", 16), ("int4", 128)),
        ({"format": "int4", "linear_format": "int8", "group": 32}, ("int4", 32), ("int8", None)),
        ({"format": "uint4", "linear_group": 32}, ("uint4", 128), ("uint4", 32)),
    ],
)
def test_floats_become_the_new_formats(tmp_path, options, experts, linear):
    model = models.build(**WIDE)
    model.save_pretrained(tmp_path)
    floats = logits(model)
    loaded = from_pretrained(tmp_path, scale_rule="search", **options)
    layer = loaded.model.layers[0]
    found = layer.mlp.experts.layer.down, layer.self_attn.q_proj.packed
    assert [(each.format, each.group) for each in found] == [experts, linear]
    assert torch.equal(logits(loaded), logits(convert(model, scale_rule="search", **options)))
    assert error(logits(loaded), floats) < 0.4
