"""The 4-bit recipe of docs/accuracy.md reaches llama.cpp by the route that the page gives."""

import os
import re
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from conftest import BUILD
from tiny import errors

PAGE = (Path(__file__).parents[2] / "docs/accuracy.md").read_text()
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 96}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
# Every token uses both experts, so that no rounding can change a choice.
MODELS = {
    "llama": {},
    "qwen3_moe": {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "granitemoe": {"num_local_experts": 2, "num_experts_per_tok": 2},
}


def options_after(start):
    return re.search(rf"^{start} (.*)", PAGE, re.MULTILINE)[1]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """For each kind, the float model and the GGUF file that has become of it."""
    torch.manual_seed(0)
    folder, models = tmp_path_factory.mktemp("recipe"), {}
    recipe = options_after("tilefold quantize MODEL OUTPUT").split()
    for kind, settings in MODELS.items():
        config = transformers.AutoConfig.for_model(kind, initializer_range=0.1, **SIZES | settings)
        models[kind] = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
        models[kind].save_pretrained(folder / f"float-{kind}")
        files = folder / f"float-{kind}", folder / kind
        subprocess.run([BUILD / "bin/tilefold", "quantize", *files, "-q", *recipe], check=True)
    route = options_after("python convert_hf_to_gguf.py OUTPUT --outfile model.gguf")
    converter = [sys.executable, Path(__file__).with_name("convert.py"), os.environ["LLAMA_SOURCE"]]
    subprocess.run([*converter, route, *(folder / kind for kind in MODELS)], check=True)
    return {kind: (models[kind], folder / kind / "model.gguf") for kind in MODELS}


@pytest.mark.parametrize("kind", MODELS)
def test_the_recommended_recipe_runs_in_llama_cpp(llama, converted, kind):
    model, file = converted[kind]
    stored = {each.name: each for each in gguf.GGUFReader(file).tensors}
    assert stored["blk.0.attn_q.weight"].tensor_type.name == "Q8_0"

    def values(leaf):
        name = f"blk.0.ffn_{leaf}" + ("" if kind == "llama" else "_exps")
        tensor = stored[name + ".weight"]
        assert tensor.tensor_type.name == "NVFP4"
        codes = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
        return torch.tensor(codes * stored[name + ".scale"].data.reshape(-1, 1, 1))

    # The weights are within NVFP4's error, and the logits are those of the rounded weights.
    rounded = {f"{leaf}_proj": values(leaf) for leaf in ("gate", "up", "down")}
    rounded["gate_up_proj"] = torch.cat([rounded["gate_proj"], rounded["up_proj"]], 1)
    for name, parameter in model.named_parameters():
        if (new := rounded.get(name.removesuffix(".weight").rpartition(".")[2])) is not None:
            assert 0.05 < (new - parameter).norm() / parameter.norm() < 0.1
            parameter.copy_(new.view_as(parameter))
    wanted = model.eval()(torch.arange(48)[None] * 37 % SIZES["vocab_size"]).logits.numpy()
    for plugin in (False, True):
        assert np.median(errors(llama.run(file, plugin=plugin).logits, wanted)) < 0.05
