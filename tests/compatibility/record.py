"""Records a release for test_compatibility.py: record.py SOURCE_TREE VERSION

Run it once, with that release's package on PYTHONPATH and its command in TILEFOLD_BIN. It needs
clang++ and mpicxx.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import observe
import results
import torch
import transformers

COMMANDS = ("run", "quantize", "info", "plan", "bench", "bench-mpi", "compare", "simulate", "emit")
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
#: The output's name, the model's type and settings, and the options of `tilefold quantize`.
CHECKPOINTS = [
    ("mixtral-int8", "mixtral", EXPERTS, []),
    ("granite-int8-groups", "granitemoe", EXPERTS, ["--group", 16, "--keep", "o_proj"]),
    ("granite-mxfp4", "granitemoe", EXPERTS, ["--format", "mxfp4", "--scale-rule", "even"]),
    ("gpt-oss-mxfp4", "gpt_oss", EXPERTS | {"head_dim": 32}, ["--format", "mxfp4"]),
    ("llama-mxfp8-shards", "llama", {}, ["--format", "mxfp8_e4m3"]),
    ("mixtral-mxfp8.safetensors", "mixtral", EXPERTS, ["--format", "mxfp8_e5m2"]),
    ("granite-nvfp4", "granitemoe", EXPERTS, ["--format", "nvfp4", "--linear-format", "int8"]),
    ("mixtral-int4", "mixtral", EXPERTS, ["--format", "int4", "--group", 32]),
    ("llama-uint4", "llama", {}, ["--format", "uint4", "--group", 32, "--scale-rule", "search"]),
    ("llama-fp8", "llama", {}, ["--format", "fp8_e4m3"]),
]


def write_checkpoints(folder, scratch):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 8}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    tokens = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    folder.mkdir()
    for name, model_type, settings, options in CHECKPOINTS:
        config = transformers.AutoConfig.for_model(model_type, **sizes | heads | tokens | settings)
        model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
        for seed, parameter in enumerate(model.parameters()):
            parameter.copy_(torch.from_numpy(results.floats(seed, *parameter.shape)) / 4)
        source = scratch / name.partition(".")[0]
        model.bfloat16().save_pretrained(
            source, max_shard_size="9KB" if "shards" in name else "1GB"
        )
        observe.call("quantize", source, folder / name, *options)


def calls(node, callee, owner):
    """A use of a function with all its arguments, and one with only those that it needs."""
    given = [each for each in node.get("inner", []) if each["kind"] == "ParmVarDecl"]
    for count in sorted({len(given), sum("init" not in each for each in given)}):
        values = ", ".join(f"a<{each['type']['qualType']}>()" for each in given[:count])
        result = node["type"]["qualType"].split("(")[0].strip()
        if owner or result in ("void", "auto") or "<" in result:
            yield f"{callee}({values})"
        else:
            yield f"take<{result}>({callee}({values}))"


def uses(node, scope):
    """An expression for each public function, member and enumerator under a node of the AST."""
    kind, name = node["kind"], node.get("name", "")
    path = f"{scope}::{name}"
    if node.get("isImplicit") or node.get("explicitlyDeleted") or name in ("", "detail"):
        return
    if kind == "NamespaceDecl":
        inside = [use for each in node.get("inner", []) for use in uses(each, path)]
        if inside:
            yield from (f"namespace {name} {{", *inside, "}")
    elif kind == "EnumDecl":
        constants = [each for each in node["inner"] if each["kind"] == "EnumConstantDecl"]
        yield from (f"{path}::{each['name']}" for each in constants)
    elif kind == "CXXRecordDecl" and "inner" in node:
        public, fields = node["tagUsed"] == "struct", []
        for each in node["inner"]:
            public = each["access"] == "public" if each["kind"] == "AccessSpecDecl" else public
            if public and each["kind"] == "FieldDecl":
                fields.append((each["name"], each["type"]["qualType"]))
            elif public:
                yield from uses(each, path)
        yield from (f"take<{type}>(std::move(a<{path}>().{field}))" for field, type in fields)
        if fields and node["definitionData"].get("isAggregate"):
            values = [f"a<{type}>()" for _, type in fields]
            named = (
                f".{field} = {value}" for (field, _), value in zip(fields, values, strict=True)
            )
            yield f"{path}{{{', '.join(values)}}}"
            yield f"{path}{{{', '.join(named)}}}"
    elif kind == "CXXConstructorDecl":
        if "detail" not in node["type"]["qualType"]:
            yield from calls(node, scope, True)
    elif kind == "CXXMethodDecl" and name != "internals":
        yield from calls(node, f"a<{scope}&>().{name}", False)
    elif kind == "FunctionDecl":
        yield from calls(node, path, False)
    elif kind == "VarDecl":
        yield path
    elif kind == "TypeAliasDecl":
        yield f"sizeof({path})"


def cpp_uses(tree):
    headers = sorted((tree / "include").rglob("*.hpp"))
    includes = [f"#include <{each.relative_to(tree / 'include')}>" for each in headers]
    mpi = subprocess.check_output(["mpicxx", "--showme:compile"], text=True).split()
    options = ["-std=c++20", "-fsyntax-only", f"-I{tree}/include", *mpi]
    options += ["-Xclang", "-ast-dump=json", "-Xclang", "-ast-dump-filter=tilefold"]
    dump = subprocess.check_output(
        ["clang++", *options, "-xc++", "-"], input="\n".join(includes), text=True
    )
    nodes = json.loads("[" + dump.replace("\n}\n{", "\n},\n{") + "]")
    found = (use for node in nodes if node.get("name") == "tilefold" for use in uses(node, ""))
    return includes + [use.replace("::tilefold::", "tilefold::") for use in found]


def main(tree, version):
    folder = Path(__file__).parent / version
    folder.mkdir()
    (folder / "cpp.txt").write_text("\n".join(cpp_uses(tree)) + "\n")
    with tempfile.TemporaryDirectory() as scratch:
        write_checkpoints(folder / "checkpoints", Path(scratch))
        record = {
            "results": {name: each.digest for name, each in results.results().items()},
            "checkpoints": {
                path.name: observe.contents(path)
                for path in sorted((folder / "checkpoints").iterdir())
            },
            "c": {"tilefold.h": observe.c_names(tree)},
            "python": observe.python_names(),
            "flags": {command: observe.flags(command) for command in COMMANDS},
            "json": observe.json_keys(folder / "checkpoints", Path(scratch)),
        }
    for name, entries in record.items():
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2])
