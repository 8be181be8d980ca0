"""`tilefold llama`, `tilefold gain` and the call for llama-cpp-python."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import random_models
from conftest import BUILD, LLAMA_BIN, PLUGIN
from tiny import LLAMA

TILEFOLD = BUILD / "bin/tilefold"


def run(*words, **variables):
    return subprocess.run(
        words, env=os.environ | variables, capture_output=True, text=True, errors="replace"
    )


def logits(llama):
    """Like llama.cpp's own programs in a native build, it does not look for plug-ins."""
    return BUILD / "bin/llama_logits", f"model={llama.write(LLAMA)}", "search=0"


def test_a_program_that_ignores_the_variable_gets_the_plugin(llama):
    assert "tilefold:" not in run(*logits(llama), GGML_BACKEND_PATH=str(PLUGIN)).stderr
    done = run(TILEFOLD, "llama", *logits(llama))
    assert done.returncode == 0
    assert done.stderr.count("tilefold: multiplies 100%") == 1


def test_so_does_a_child_that_is_given_another_back_end_as_in_ollama(llama):
    script = 'GGML_BACKEND_PATH=/no/such/gpu.so "$@" search=1'
    done = run(TILEFOLD, "llama", "sh", "-c", script, "sh", *logits(llama))
    assert "tilefold: multiplies 100%" in done.stderr


def install(folder):
    for name in "bin/tilefold", "lib/libggml-tilefold.so", "lib/libtilefold-preload.so":
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(BUILD / name, folder / name)
    return folder / "bin/tilefold"


def test_from_a_folder_with_a_space(llama, tmp_path):
    done = run(install(tmp_path / "my tools"), "llama", *logits(llama))
    assert f"loaded Tilefold backend from {tmp_path}/my tools/lib/" in done.stderr


def test_a_folder_with_a_colon_is_refused(tmp_path):
    done = run(install(tmp_path / "a:b"), "llama", "true")
    assert done.returncode == 2
    assert "has a colon" in done.stderr


def test_arguments_and_status_pass_through():
    words = ["--help", "-q", "a,b", "", "--", "run", "--json", "-m=x y", "[1]"]
    done = run(TILEFOLD, "llama", "sh", "-c", 'printf "%s\\n" "$@"; exit 7', "sh", *words)
    assert (done.returncode, done.stdout.splitlines(), done.stderr) == (7, words, "")


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("llama-cli -m model.gguf", "BUILD_SHARED_LIBS"),
        ("ollama run model", "'tilefold llama ollama serve'"),
        ("ollama runner --ollama-engine", "Ollama 0.30"),
        ("ollama runner --mlx-engine", None),
        ("ollama serve", None),
    ],
)
def test_a_program_out_of_reach_is_named(tmp_path, command, advice):
    name, *words = command.split()
    done = run(TILEFOLD, "llama", shutil.copy(shutil.which("true"), tmp_path / name), *words)
    if advice:
        assert f"not in use in {name}" in done.stderr
        assert advice in done.stderr
    else:
        assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["llama"], "give a program"),
        (["llama", "-m", "model.gguf"], "give a program"),
        (["llama", "llama-none"], "cannot run 'llama-none'"),
        (["gain", "model.gguf", "--program", "/none/llama-cli"], "cannot run '/none/llama-bench'"),
        (["gain", "none.gguf", "--program", LLAMA_BIN], "none.gguf"),
        (["gain", "no,ne.gguf", "--program", LLAMA_BIN], "no file or folder 'no,ne.gguf'"),
    ],
)
def test_refusals(words, cause):
    done = run(TILEFOLD, *words)
    assert done.returncode == 2
    assert cause in done.stderr


def test_gain(llama):
    sizes = "--prompt", "16", "--decode", "2", "--rounds", "2", "--threads", "1", "-ub", "64"
    model = llama.write(replace(LLAMA, has_tokenizer=True))
    options = "--json", "--program", LLAMA_BIN, *sizes, "-ctk", "bf16"
    done = run(TILEFOLD, "gain", model, *options)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["plugin"].startswith("multiplies 100%")
    # ggml's bits depend on the batch, which shows that the user's -ub did not replace the check's.
    assert (report["same_bits"]["with"], report["same_bits"]["without"]) == (True, False)
    for phase, tokens in ("prompt", 16), ("decode", 2):
        assert report[phase]["tokens"] == tokens
        assert min(report[phase]["with"], report[phase]["without"]) > 0


@pytest.mark.parametrize(
    ("name", "per_file"), [("a, b/model.gguf", 0), ("a/b,c.gguf", 0), ("a,b/c,d.gguf", 8)]
)
def test_gain_with_a_comma_in_the_path(tmp_path, monkeypatch, name, per_file):
    monkeypatch.chdir(tmp_path)
    for folder in Path(name).parent, Path("temporary"):
        folder.mkdir()
    model = replace(LLAMA, has_tokenizer=True)
    first = random_models.write(model, Path(name), LLAMA_BIN, per_file=per_file)
    files = set(tmp_path.rglob("*"))
    assert (len(list(first.parent.iterdir())) > 1) == (per_file > 0)
    sizes = "--prompt", "4", "--decode", "1", "--rounds", "1", "--threads", "1", "-fa", "1"
    done = run(TILEFOLD, "gain", first, "--program", LLAMA_BIN, *sizes, TMPDIR="temporary")
    assert done.returncode == 0, done.stderr
    assert re.search("same bits +yes", done.stdout)
    assert set(tmp_path.rglob("*")) == files


def test_the_python_call_in_a_host_that_opens_ggml_locally(tmp_path):
    """This stands in for llama-cpp-python, which scripts/check-llama-hosts tries."""
    (tmp_path / "llama_cpp").mkdir()
    (tmp_path / "llama_cpp/llama_cpp.py").write_text(
        f"import ctypes\n_lib = ctypes.CDLL('{LLAMA_BIN}/libllama.so', ctypes.RTLD_LOCAL)\n"
        "llama_backend_init = _lib.llama_backend_init\n"
    )
    call = sys.executable, "-c", "import tilefold; tilefold.accelerate_llama_cpp()"
    path = f"{tmp_path}:{BUILD}/python"
    done = run(*call, PYTHONPATH=path)
    assert done.returncode == 0
    assert "loaded Tilefold backend" in done.stderr
    assert "did not take" in run(*call, PYTHONPATH=path, TILEFOLD_LLAMA="maybe").stderr
