"""Writes the checkpoints in this folder with the packages whose formats they are.

Those are too large to install for every test run. The files are from autoawq 0.2.9, gptqmodel
7.7.0, nvidia-modelopt 0.47.0, amd-quark 0.13 and auto-round 0.16.1. Beside each, logits.npy is what
transformers gives in float32 for the weights as that package decodes them.

    PYTHONPATH=tests/python python tests/python/quantized/write.py [NAME...]
"""

import copy
import functools
import shutil
import sys
import tempfile
import types
from pathlib import Path

import numpy as np
import quantized_models as models
import tiny_models
import torch

GROUP = 32


def linear_of(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    return linear


def awq(folder, scratch):
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    def convert(weight):
        options = types.SimpleNamespace(group_size=GROUP, zero_point=True, w_bit=4)
        rounded, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(options, weight)
        packed = WQLinear_GEMM.from_linear(linear_of(rounded), 4, GROUP, False, scales.T, zeros.T)
        values = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP)
        return packed.state_dict(), values.T

    settings = AwqConfig(q_group_size=GROUP).to_transformers_dict()
    return models.quantize(models.build(**models.SMALL).half(), folder, scratch, convert, settings)


def gptq(folder, scratch, bits=4, sym=False, format="gptq", group=GROUP):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.quantization.quantizer import Quantizer
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    config = QuantizeConfig(bits=bits, group_size=group, sym=sym, desc_act=False, format=format)

    def convert(weight):
        n, k = weight.shape
        span = k if group == -1 else group
        # Some zero points are then 0, for which version 1 borrows from the next.
        weight[::5, :span] = weight[::5, :span].abs()
        quantizer = Quantizer(config)
        quantizer.configure(perchannel=True)
        quantizer.find_params(weight.float().reshape(-1, span), weight=True)
        scales, zeros = quantizer.scale.reshape(n, -1), quantizer.zero.reshape(n, -1)
        packed = TorchLinear(bits, group, sym, False, k, n, bias=False)
        packed.pack_original(linear_of(weight), scales, zeros, torch.arange(k).int() // span)
        packed.post_init()
        values = packed.dequantize_weight().T.clone()
        if format == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, config)
        return packed.state_dict(), values

    settings = {key: value for key, value in config.to_dict().items() if key != "meta"}
    return models.quantize(models.build(**models.SMALL).half(), folder, scratch, convert, settings)


def modelopt(folder, scratch, recipe, kind="qwen2_moe"):
    vars(torch.jit).setdefault("script", lambda function: function)  # gone from PyTorch 2.16
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    original = models.build(kind, **models.SMALL).bfloat16()
    original.config.architectures = [type(original).__name__]
    settings = copy.deepcopy(getattr(mtq, recipe))
    settings["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    model = mtq.quantize(copy.deepcopy(original), settings, lambda it: it(tiny_models.TOKENS))
    export_hf_checkpoint(model, export_dir=folder)

    tensors, _ = models.read(folder)
    floats = {name: each for name, each in tensors.items() if "scale" not in name}
    for name, codes in floats.items():
        stem = name if name.endswith(".weight") else name + "_weight"
        scales = tensors.get(stem + "_scale")
        turn = (lambda it: it.mT.contiguous()) if codes.ndim == 3 else (lambda it: it)
        if codes.dtype == torch.uint8:
            shape = torch.Size((*turn(codes).shape[:-1], 2 * turn(codes).shape[-1]))
            floats[name] = turn(
                NVFP4QTensor(shape, torch.float32, turn(codes)).dequantize(
                    scale=turn(scales),
                    double_scale=tensors[stem + "_scale_2"],
                    block_sizes={-1: 16},
                )
            )
        elif scales is not None:
            floats[name] = codes.float() * scales.reshape(-1, 1)
    return models.run_in_float(original, scratch, floats)


def quark(folder, scratch, scheme=None, weight=None, **export):
    """`scheme` is one of Quark's own. `weight` is a class of settings by name, with arguments."""
    import quark.torch as package
    from quark.torch.quantization.config import config, template

    original = models.build("llama", **models.SMALL)
    if scheme:
        layer = template.QuantizationSchemeCollection().get_scheme(scheme).config
    else:
        spec = getattr(config, weight[0])(is_dynamic=False, **weight[1])
        layer = config.QLayerConfig(weight=spec.to_quantization_spec())
    settings = config.QConfig(global_quant_config=layer, exclude=["lm_head"])
    quantizer = package.ModelQuantizer(settings)
    model = quantizer.quantize_model(copy.deepcopy(original), [{"input_ids": tiny_models.TOKENS}])
    floats = original.state_dict()
    for name in filter(models.is_projection, floats):
        module = model.get_submodule(name.removesuffix(".weight"))
        floats[name] = module.get_quant_weight(module.weight).detach().clone()
    model = quantizer.freeze(model)
    if export.get("custom_mode") == "awq":  # Its search would change the values, not the layout.
        model.quant_config.algo_config = [config.AWQConfig()]
    package.export_safetensors(model, folder, **export)
    return models.run_in_float(original, scratch, floats)


def auto_round(folder, scratch, format="auto_round", **options):
    from auto_round import AutoRound

    original = models.build("llama", **models.SMALL).half()
    tokenizer = types.SimpleNamespace(save_pretrained=lambda *_: None)
    options = {"iters": 0, "group_size": GROUP, "disable_opt_rtn": True} | options
    rounder = AutoRound(copy.deepcopy(original), tokenizer, device_map="cpu", **options)
    floats = {name: each.clone() for name, each in rounder.quantize()[0].state_dict().items()}
    rounder.save_quantized(str(scratch / "written"), format=format)
    shutil.move(next((scratch / "written").rglob("config.json")).parent, folder)
    return models.run_in_float(original, scratch, floats)


IN_GROUPS = {"ch_axis": 1, "group_size": GROUP}
QUARK = {
    "int4": {"scheme": "int4_wo_32"},
    "uint4-order": {"scheme": "uint4_wo_32", "pack_method": "order"},
    "int4-rows": {"scheme": "int4_wo_per_channel", "pack_method": "order"},
    "uint4-rows": {"scheme": "uint4_wo_per_channel"},
    "awq-signed": {"scheme": "int4_wo_32", "custom_mode": "awq"},
    "awq-order": {"scheme": "uint4_wo_32", "custom_mode": "awq", "pack_method": "order"},
    "int8": {"scheme": "int8"},
    "int8-groups": {"weight": ("Int8PerGroupSpec", IN_GROUPS)},
    "fp8": {"scheme": "fp8"},
    "fp8-custom": {"scheme": "fp8", "custom_mode": "fp8"},
    "fp8-rows": {"scheme": "ptpc_fp8"},
    "mxfp4": {"scheme": "mxfp4"},
    "nvfp4": {"scheme": "nvfp4"},
    "int4-fp8": {"scheme": "int4_fp8"},
}

WRITERS = {
    **{f"quark-{name}": functools.partial(quark, **each) for name, each in QUARK.items()},
    "auto-round": auto_round,
    "auto-round-mixed": functools.partial(
        auto_round,
        sym=False,
        layer_config={"model.layers.0.mlp.down_proj": {"bits": 8, "sym": True}},
    ),
    "auto-round-gptq": functools.partial(auto_round, format="auto_gptq"),
    "auto-round-awq": functools.partial(auto_round, format="auto_awq"),
    "awq": awq,
    "gptq-v1": gptq,
    "gptq-v2": functools.partial(gptq, format="gptq_v2"),
    "gptq-symmetric": functools.partial(gptq, sym=True),
    "gptq-8-bit": functools.partial(gptq, bits=8, sym=True, group=-1),
    "modelopt-fp8": functools.partial(modelopt, recipe="FP8_DEFAULT_CFG"),
    "modelopt-nvfp4": functools.partial(modelopt, recipe="NVFP4_DEFAULT_CFG"),
    "modelopt-nvfp4-llama4": functools.partial(
        modelopt, recipe="NVFP4_DEFAULT_CFG", kind="llama4_text"
    ),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or WRITERS:
        folder = Path(__file__).parent / name
        shutil.rmtree(folder, ignore_errors=True)
        with tempfile.TemporaryDirectory() as scratch:
            logits = tiny_models.logits(WRITERS[name](folder, Path(scratch)))
        (folder / "generation_config.json").unlink(missing_ok=True)
        np.save(folder / "logits.npy", logits[0, -4:].numpy())
