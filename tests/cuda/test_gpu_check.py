"""scripts/gpu-check, with stand-ins for the programs that need a GPU."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def program(path, line):
    write(path, f"#!/bin/sh\n{line}\n")


@pytest.fixture
def tree(tmp_path):
    """A checkout with a whole bundle, on a machine whose only cuBLASLt is in a wheel."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    bundle = tmp_path / "build/gpu-check"
    program(bundle / "cuda_test", "echo '[  PASSED  ] 9 tests.'")
    program(bundle / "cuda_timings", r"printf 'dense\tTilefold\t1.0\t2\tTOPS\n'")
    write(bundle / "python/version", VERSION)
    write(bundle / "python/tilefold/cuda.py", "def initialize(): pass")
    write(bundle / "python/pytest.py", "def main(arguments): print(*arguments)")
    write(tmp_path / "tests/cuda/torch_timings.py", "")
    write(tmp_path / "site/torch.py", "")
    program(tmp_path / "bin/compute-sanitizer", "true")
    program(tmp_path / "bin/python3", f'exec {sys.executable} -S "$@"')

    library = tmp_path / "site/nvidia/cu13/lib/libcublasLt.so.0"
    write(library, "")
    for source, options in (
        ("int rate() { return 3; }", ["-shared", f"-Wl,-soname,{library.name}", "-o", library]),
        (
            'extern "C" int printf(const char*, ...); int rate();'
            r'int main() { printf("dense\tcuBLASLt\t1.0\t%d\tTOPS\n", rate()); }',
            ["-xnone", library, "-o", bundle / "cublas_timings"],
        ),
    ):
        subprocess.run(["g++", "-xc++", "-", *options], input=source, text=True, check=True)
    return tmp_path


def check(tree, *arguments):
    environment = {"PATH": f"{tree}/bin:{os.environ['PATH']}", "PYTHONPATH": f"{tree}/site"}
    result = subprocess.run(
        [tree / "scripts/gpu-check", *arguments], env=environment, capture_output=True, text=True
    )
    return result.returncode, " ".join((result.stdout + result.stderr).split())


def test_it_runs_python_and_finds_cublas_in_a_wheel(tree):
    status, output = check(tree)
    assert status == 0, output
    assert "Python passed" in output
    assert "dense cuBLASLt 1.0 us 3 TOPS" in output
    assert "test_dispatch.py" in (tree / "build/gpu-check/logs/Python.log").read_text()


def test_it_times_tilefold_without_cublas(tree):
    shutil.rmtree(tree / "site/nvidia")
    status, output = check(tree)
    assert status == 0, output
    assert "dense Tilefold 1.0 us 2 TOPS" in output
    assert "not run, since there is no libcublasLt.so.0" in output


def test_it_stops_after_a_hang(tree):
    program(tree / "bin/timeout", f'shift 2; exec {shutil.which("timeout")} 2 "$@"')
    program(tree / "build/gpu-check/cuda_test", "echo '[ RUN      ] Gpu.Stuck'; exec sleep 600")
    status, output = check(tree)
    assert status == 1
    assert "operators FAILED: not done in 90 s, at Gpu.Stuck" in output
    assert output.count("not run, since operators hung") == 7
    assert "TOPS" not in output


def test_it_says_what_to_build_and_bring(tree):
    advice = f"'scripts/gpu-check --build python{VERSION}'"
    write(tree / "build/gpu-check/python/version", "3.0")
    status, output = check(tree)
    assert (status, advice in output, "dense Tilefold" in output) == (1, True, True)

    shutil.rmtree(tree / "build")
    status, output = check(tree)
    assert (status, advice in output, "bring that folder" in output) == (2, True, True)


def test_it_times_one_to_all_cores_beside_the_best_stock_setting_that_works(tree):
    benchmarks = "integrations/llama.cpp/benchmarks"
    shutil.copytree(ROOT / benchmarks, tree / benchmarks)
    program(tree / "bin/cmake", "true")
    write(tree / "site/sitecustomize.py", "import os; os.sched_getaffinity = lambda _: range(12)")
    program(tree / "bin/python3", f'exec {sys.executable} "$@"')
    write(
        tree / "llama/llama-bench",
        f"""#!{sys.executable} -S
import json, os, sys
line = " ".join(sys.argv)
assert "-dev none" in line and "--repack 1" not in line
speed = int(sys.argv[sys.argv.index("-t") + 1]) * (20 if "-fa 1" in line else 10)
if "GGML_BACKEND_PATH" in os.environ:
    print("tilefold: multiplies 100%", file=sys.stderr)
    speed *= 3
print(json.dumps([{{"avg_ts": 10 * speed}}, {{"avg_ts": speed}}]))
""",
    )
    status, output = check(tree, "--cores", tree / "llama", tree / "m.gguf")
    assert status == 0, output
    assert output.count("Left out, since it fails") == 2
    assert output.count("| m, -t ") == 4
    for n in 1, 3, 6, 12:
        assert f"| m, -t {n} | {200 * n} / {20 * n} | {300 * n} / {30 * n} | 1.50 " in output
