"""Holds every mixture-of-experts model of transformers to the table in docs/models.md.

Whatever runs must agree with transformers. Run this file as a script to print the table anew.
"""

import copy
import re
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import pytest
import tiny_models
import torch
import transformers
from tiny_models import HIDDEN, logits
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import tilefold
import tilefold.torch
from tilefold.transformers import convert, from_pretrained

MANUAL = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
DENSE_TYPES = re.findall("`(.*?)`", re.search(r"dense types are known: (.*?)\.\n", MANUAL, re.S)[1])
MODEL_TYPES = tiny_models.model_types()
COLUMNS = ("`from_pretrained`", "`load_experts`", "`load_router`", "Quantized, in transformers")
pytestmark = pytest.mark.filterwarnings("ignore:The bits that")
BLOCK = r"(mlp|feed_forward|mixer|ffn|block_sparse_moe|layer\.\d\.mlp)"


def error(got, wanted):
    return float((got.reshape(wanted.shape) - wanted).norm() / wanted.norm())


def load(path, model, format):
    return from_pretrained(path, format, dtype=torch.float32, model_class=type(model))


def check_whole_model(model, folder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loaded = load(folder, model, None)
    assert error(logits(loaded), logits(model)) < 1e-4
    warned = any("Tilefold left" in str(each.message) for each in caught)
    floats = [
        name
        for name, each in loaded.named_parameters()
        if re.search("expert|_linear|down_embed", name) and each.numel() >= 16 * HIDDEN
        if "bias" not in name and "gate." not in name
    ]
    assert warned == bool(floats), floats
    return "some experts stay floats" if floats else "yes"


def record_calls(model, checkpoint):
    """The arguments and the result of each module of the first stack, by layer and name."""
    calls, hooks = defaultdict(dict), []
    for name, module in model.named_modules():
        if name.startswith("encoder.") and checkpoint.stacks == ["decoder.block"]:
            continue
        if place := re.search(r"(?:layers|blocks?)\.(\d+)\.(.*)", name):

            def keep(_, arguments, options, result, place=place):
                first = result[0] if isinstance(result, tuple) else result
                if isinstance(first, torch.Tensor):
                    call = [*arguments, *options.values()], first.clone()
                    calls[int(place[1])].setdefault(place[2], call)

            hooks.append(module.register_forward_hook(keep, with_kwargs=True))
    logits(model)
    for hook in hooks:
        hook.remove()
    return calls


def find_call(calls, pattern):
    return next((call for name, call in calls.items() if re.fullmatch(pattern, name)), None)


def run_layer(checkpoint, number, x, router_input=None):
    routing = checkpoint.load_router(number)(x if router_input is None else router_input)
    return checkpoint.load_experts(number, format=None)(x, *routing)


def check_layer(checkpoint, number, calls):
    """Whether the experts run, and whether the router does."""
    try:
        info = checkpoint.describe(number)
    except tilefold.Error:
        return False, False
    assert not info.assumptions
    experts = find_call(calls, rf"({BLOCK}\.)?experts") if info.expert_count > 1 else None
    if experts and len(experts[0]) == 3:
        got = checkpoint.load_experts(number, format=None)(*experts[0])
        assert error(got, experts[1]) < 1e-4
    if not info.has_router:
        assert experts
        return True, False

    if any(note.startswith("around these experts") for note in info.notes):
        router = find_call(calls, rf"({BLOCK}\.)?(gate|router)")
        x, wanted = experts[0][0], experts[1]
        got = run_layer(checkpoint, number, x, router[0][0].flatten(0, -2))
    else:
        assert not info.notes
        (x, *_), wanted = find_call(calls, BLOCK)
        got = run_layer(checkpoint, number, x)
        if info.has_shared_expert:
            got += run_layer(checkpoint.shared_experts(), number, x)
        if "shared_mlp" in calls:
            wanted = wanted + calls["shared_mlp"][1]
    assert error(got, wanted) < 1e-4
    return True, True


def check_layers(model, folder):
    checkpoint = tilefold.Checkpoint(folder)
    calls = record_calls(model, checkpoint)
    results = {each: check_layer(checkpoint, each, calls[each]) for each in checkpoint.layers}
    routed = [
        result
        for number, result in results.items()
        if any(re.search("expert|router", name) for name in calls[number])
    ]
    return ["yes" if any(each[column] for each in routed) else "refused" for column in (0, 1)]


def packed_layers(model):
    return {
        name: state.gate_up if isinstance(state, tilefold.Experts) else state
        for name, module in model.named_modules()
        if type(module).__module__.startswith("tilefold") and not list(module.children())
        if (state := module.get_extra_state())
    }


def check_quantized(model, folder, format):
    """Whether transformers' own loader takes what `quantize` writes."""
    output = folder.with_name(format)
    report = tilefold.quantize_checkpoint(folder, output, format, tilefold_only=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Tilefold left")
        loaded = load(output, model, None)
        ours = packed_layers(loaded)
        floats = [name for name, each in ours.items() if each.format == "float32"]
        skip = [re.sub(r"\.experts\.(up|down)$", ".experts", name) for name in floats]
        same = convert(copy.deepcopy(model), format, skip=skip)
        if floats:
            convert(same, None)
    assert len(floats) < len(ours)
    assert torch.equal(logits(loaded), logits(same))
    # The other towers take no part in those logits.
    for name, theirs in packed_layers(same).items():
        if len(theirs.shape) == 2:
            x = torch.randn(1, theirs.shape[-1])
            assert torch.equal(tilefold.matmul(x, ours[name]), tilefold.matmul(x, theirs)), name

    if report.tilefold_only:
        assert any("for Tilefold alone" in note for note in report.notes)
        with pytest.raises(ValueError, match="for Tilefold alone"):
            type(model).from_pretrained(output)
        return False
    options = {}
    if report.layout == "mxfp4":
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    theirs, problems = type(model).from_pretrained(
        output, dtype=torch.bfloat16, output_loading_info=True, **options
    )
    assert not any(problems.values()), problems
    assert logits(theirs).isfinite().all()  # This decompresses the weights.
    weights = theirs.state_dict()
    for name, wanted in model.state_dict().items():
        if wanted.ndim > 1 and wanted.is_floating_point():
            assert error(weights[name].float(), wanted) < (0.02 if format == "int8" else 0.15), name
    return True


def examine(kind, scratch):
    model, folder = tiny_models.build(kind, MODEL_TYPES[kind]), scratch / "float"
    model.save_pretrained(folder)
    whole, layers = check_whole_model(model, folder), check_layers(model, folder)
    try:
        formats = [each for each in ("int8", "mxfp4") if check_quantized(model, folder, each)]
    except tilefold.Error as refusal:
        if "there is nothing to quantize" not in str(refusal):
            raise
        return whole, *layers, "`quantize` refuses"
    return whole, *layers, ", ".join(formats) or "stops"


def documented():
    rows = [line.strip("| ").split(" | ") for line in MANUAL.splitlines() if line.startswith("| ")]
    return {
        kind: tuple(row[1:])
        for row in rows
        if len(row) == 1 + len(COLUMNS)
        for kind in re.findall("`(.*?)`", row[0])
    }


@pytest.mark.parametrize("kind", MODEL_TYPES)
def test_a_model_does_what_the_table_says(kind, tmp_path):
    assert examine(kind, tmp_path) == documented()[kind]


@pytest.mark.parametrize("kind", DENSE_TYPES)
def test_a_dense_model(kind, tmp_path):
    model = tiny_models.build(kind, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind])
    model.save_pretrained(tmp_path)
    checkpoint = tilefold.Checkpoint(tmp_path)
    calls, last = record_calls(model, checkpoint), checkpoint.layers[-1]
    assert check_layer(checkpoint, last, calls[last]) == (True, True)


def test_the_table_has_no_other_models():
    assert documented().keys() == MODEL_TYPES.keys()


if __name__ == "__main__":
    kinds = defaultdict(list)
    for kind in MODEL_TYPES:
        with tempfile.TemporaryDirectory() as scratch:
            kinds[examine(kind, Path(scratch))].append(f"`{kind}`")
    print("| Model type |", " | ".join(COLUMNS), "|\n" + "|---" * (1 + len(COLUMNS)) + "|")
    for outcome, names in sorted(kinds.items(), reverse=True):
        print("|", ", ".join(names), "|", " | ".join(outcome), "|")
