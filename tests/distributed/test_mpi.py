"""The command and the Python package under mpirun."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

COMMAND = os.environ.get("TILEFOLD_BIN", "tilefold")
ENVIRONMENT = os.environ | dict(
    line.split("=", 1) for line in Path(__file__).with_name("mpirun.env").read_text().split()
)


def run(*words):
    words = list(map(str, words))
    return subprocess.run(words, env=ENVIRONMENT, capture_output=True, text=True, timeout=300)


def mpirun(ranks, *words):
    return run("mpirun", "-n", ranks, *words)


@pytest.fixture(scope="module", autouse=True)
def needs_mpi():
    usage = run(COMMAND, "--help")
    assert usage.returncode == 0, usage.stderr
    if "bench-mpi" not in usage.stdout:
        pytest.skip("built without MPI")


def write_model(folder, seed):
    """Two routed experts, so that a third rank has none, and a shared one."""
    shapes = {}
    for prefix in ("model.layers.0.mlp", "model.layers.1.mlp"):
        shapes |= {f"{prefix}.gate.weight": (2, 64), f"{prefix}.gate.e_score_correction_bias": (2,)}
        for expert in ("experts.0", "experts.1", "shared_experts"):
            for name, shape in (("w1", (48, 64)), ("w3", (48, 64)), ("w2", (64, 48))):
                shapes[f"{prefix}.{expert}.{name}.weight"] = shape
    random = np.random.default_rng(seed)
    tensors = {name: random.standard_normal(shape, "f4") / 8 for name, shape in shapes.items()}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    config = {"model_type": "glm4_moe", "num_experts_per_tok": 2, "routed_scaling_factor": 2.5}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_model(folder, seed=0)
    write_model(folder / "other", seed=1)
    return folder


def test_the_python_operators_equal_one_process(model):
    pytest.importorskip("mpi4py")
    # With `-m mpi4py`, a failed assertion on one rank ends them all.
    script = Path(__file__).with_name("on_each_rank.py")
    result = mpirun(3, sys.executable, "-m", "mpi4py", script, model)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("passed") == 3


@pytest.mark.parametrize("ranks", [2, 3])
def test_run_writes_what_one_process_does(model, tmp_path, ranks):
    words = [COMMAND, "run", model, "--tokens", 7, "--seconds", 0.01, "--json", "--output"]
    alone = json.loads(run(*words, tmp_path / "alone.npy").stdout)
    result = mpirun(ranks, *words, tmp_path / "spread.npy")
    assert result.returncode == 0, result.stderr
    spread = json.loads(result.stdout)
    assert (spread["ranks"], spread["fault"], spread["error"]) == (ranks, None, alone["error"])
    assert (spread["router"], spread["shared_expert"]) == ("checkpoint", True)
    assert spread["seconds"] > 0
    assert (tmp_path / "spread.npy").read_bytes() == (tmp_path / "alone.npy").read_bytes()


def test_run_reports_any_ranks_error_once(model, tmp_path):
    missing = tmp_path / "missing"
    for words in (
        [COMMAND, "run", model, ":", "-n", 1, COMMAND, "run", missing],
        [COMMAND, "run", model, "--input", missing, ":", "-n", 1, COMMAND, "run", model],
    ):
        result = mpirun(1, *words)
        assert result.returncode == 2
        (message,) = [line for line in result.stderr.splitlines() if line.startswith("tilefold:")]
        assert "missing" in message


def test_run_refuses_different_layers_on_different_ranks(model):
    for other in ([model, "--layer", 1], [model / "other"]):
        result = mpirun(1, COMMAND, "run", model, ":", "-n", 1, COMMAND, "run", *other)
        assert result.returncode == 2
        assert "different layers" in result.stderr


def test_a_killed_rank_fails_the_run_and_leaves_the_output_alone(tmp_path):
    output = tmp_path / "y.npy"
    output.write_text("old")
    # This job takes minutes of processor time, and the kernel kills rank 1 after one second.
    words = [COMMAND, "run", "--model", "mixtral-8x7b", "--tokens", 8192, "--output", output]
    limited = ["sh", "-c", 'ulimit -t 1; exec "$@"', "sh"]
    result = mpirun(1, *words, ":", "-n", 1, *limited, *words)
    assert result.returncode != 0
    assert "signal 9" in result.stdout + result.stderr
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("y.npy", "old")]


@pytest.mark.parametrize("operator", ["all_to_all_matmul", "matmul_all_to_all"])
def test_the_benchmark_sweeps_chunks_and_traces_both_ranks(operator, tmp_path):
    trace = tmp_path / "trace.json"
    options = ["--m", 12, "--n", 8, "--k", 64, "--chunks", "3,1", "--seconds", 0, "--trace", trace]
    result = mpirun(2, COMMAND, "bench-mpi", operator, "--format", "mxfp4", "--json", *options)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert [pipeline["chunks"] for pipeline in report["pipelines"]] == [3, 1]
    assert report["bytes"] == 12 * (17 if operator == "all_to_all_matmul" else 8)
    events = json.loads(trace.read_text())["traceEvents"]
    received = [(it["pid"], it["args"]["first_row"]) for it in events if it["name"] == "receive"]
    assert sorted(received) == [(pid, row) for pid in (1, 2) for row in (0, 4, 8)]


def test_the_benchmark_checks_its_model_and_projects_a_layer(tmp_path):
    svg = tmp_path / "timeline.svg"
    options = ["--model", "qwen3-30b-a3b", "--tokens", 2, "--seconds", 0, "--svg", svg]
    result = mpirun(2, COMMAND, "bench-mpi", "experts", "--json", *options)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert [case["tokens"] for case in report["measured"]] == [2]
    assert [case["ranks"] for case in report["projected"]] == [8, 16, 32, 64, 128]
    assert "receive results" in svg.read_text()


@pytest.mark.parametrize(
    ("options", "words"),
    [(["--k", 33], "K must be 2 times H"), (["--chunks=-1"], "chunks must be at least 0")],
)
def test_the_benchmark_refuses_once(options, words):
    result = mpirun(2, COMMAND, "bench-mpi", "--m", 4, "--n", 4, *options)
    assert result.returncode == 2
    assert result.stderr.count(words) == 1


def test_the_overlap_script_runs_over_tcp_in_its_own_namespace():
    if not shutil.which("tc") or run("unshare", "--net", "--map-root-user", "true").returncode:
        pytest.skip("needs iproute2 and network namespaces")
    script = Path(__file__).parents[2] / "scripts" / "overlap.py"
    options = ["--m", 256, "--n", 8, "--k", 1024, "--chunks", 2, "--seconds", 0, "--json"]
    result = run(sys.executable, script, "--mbit", 1000, COMMAND, *options)
    if "qdisc kind is unknown" in result.stderr:
        pytest.skip("this kernel has no tbf")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["bytes"] == 256 * (512 + 4)
