"""A decode step runs in one team, on the host's own threads."""

import os
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import replay
from tiny import DEEPSEEK, DELTA_NET, GPT_OSS, LLAMA, MAMBA2, QWEN3_MOE

# The last of the others has no OpenMP.
HOSTS = {"openmp": None, "own-threads": Path(os.environ["LLAMA_HOSTS"].split(":")[-1])}
each_host = pytest.mark.parametrize("host", HOSTS.values(), ids=HOSTS)
each_model = pytest.mark.parametrize(
    "model",
    [GPT_OSS, QWEN3_MOE, DEEPSEEK, LLAMA, DELTA_NET, MAMBA2],
    ids=lambda model: model.architecture,
)

# So wide that every operator of a decode step is shared among workers, as are a layer's biases.
WIDE = {"hidden": 1024, "intermediate": 256, "heads": 16, "kv_heads": 8, "distinct_rows": 64}
WIDE |= {"experts": 32, "top_k": 8, "types": {"*": "Q4_0"}}
WIDE_MODELS = {"gpt-oss": replace(GPT_OSS, **WIDE), "qwen3moe": replace(QWEN3_MOE, **WIDE)}


def steps(run):
    """Of each step after the first two: the nodes that ggml ran, and the heap's allocations."""
    found = re.findall(r"decoded: (\d+) nodes, (\d+) allocations", run.log)
    assert len(found) == 9
    return [(int(nodes), int(allocations)) for nodes, allocations in found[3:]]


def other_threads(run):
    return re.findall(r"^thread: (.*)", run.log, re.MULTILINE)


@each_host
@each_model
def test_a_step_is_one_region_and_allocates_nothing(llama, host, model):
    path, settings = llama.write(model), {"host": host, "pool": 2, "prompt": 2, "repack": 0}
    ours, stock = llama.run(path, **settings), llama.run(path, plugin=False, threads=1, **settings)
    # The region is one node to ggml. What llama.cpp allocates, it does without the plug-in too.
    assert min(steps(stock))[0] > 20
    assert steps(ours) == [(1, allocations) for _, allocations in steps(stock)]


@pytest.mark.parametrize("workers", [2, 16, 96])
@pytest.mark.parametrize("name", WIDE_MODELS)
def test_the_workers_meet_at_most_seven_times_in_a_layer(llama, tmp_path, name, workers):
    trace = tmp_path / "trace"
    variables = {"TILEFOLD_LLAMA_TRACE": str(trace), "TILEFOLD_LLAMA_TRACE_WORKERS": str(workers)}
    model = WIDE_MODELS[name]
    llama.run(llama.write(model), prompt=2, steps=4, threads=1, environment=variables)
    [meetings] = {step.meetings() for step in replay.read_steps(trace.read_text())[-3:]}
    # The head has one. A layer's five products and its attention cannot do with less than six.
    assert 6 <= (meetings - 1) / model.layers <= 7


@pytest.mark.parametrize(
    "model", [*WIDE_MODELS.values(), DEEPSEEK, DELTA_NET], ids=lambda model: model.architecture
)
def test_logits_keep_their_bits_on_any_threads(llama, model):
    # ggml chooses a count that is not positive.
    ways = [{"threads": count} for count in (1, 2, 3, 7, 16, 64, 0, -1)]
    ways += [{"threads": 2, "batch_threads": 5}, {"threads": 0, "pool": 3}]
    common = {"model": llama.write(model), "prompt": 3, "steps": 2}
    runs = [common | way | {"out": llama.folder / f"way{i}"} for i, way in enumerate(ways)]
    done = llama.start(runs, environment={"OMP_WAIT_POLICY": "passive"})
    assert done.returncode == 0, done.stderr[-1000:]
    assert done.stderr.count("tilefold: ran ") == len(ways)
    assert len({run["out"].read_bytes() for run in runs}) == 1
    assert np.isfinite(np.fromfile(runs[0]["out"], np.float32)).all()


@pytest.mark.parametrize("model", [GPT_OSS, DELTA_NET], ids=lambda model: model.architecture)
def test_a_recorded_step_gives_the_bits_of_a_new_one(llama, model):
    # After 256 tokens, llama.cpp builds a graph with longer views of the cache.
    path, length = llama.write(model), {"prompt": 250, "steps": 12}
    anew = llama.run(path, environment={"LLAMA_GRAPH_REUSE_DISABLE": "1"}, **length)
    assert "graph reuse disabled" in anew.log
    assert np.array_equal(llama.run(path, **length).logits, anew.logits)


@each_host
def test_the_only_threads_are_the_hosts_with_its_mask_and_priority(llama, host):
    cpu, low = max(os.sched_getaffinity(0)), -1
    run = llama.run(
        llama.write(WIDE_MODELS["gpt-oss"]),
        host=host,
        environment={"OMP_WAIT_POLICY": "passive", "TILEFOLD_THREADS": "5"},
        **{"threads": 3, "pool": 3, "cpu": cpu, "priority": low},
        **{"prompt": 2, "steps": 1, "census": 20000},
    )
    assert run.calls["expert layer"] == 4
    assert other_threads(run) == [f"on {cpu}, policy {os.SCHED_BATCH}, asleep"] * 2


def test_the_threads_poll_if_the_host_says_so(llama):
    """With OpenMP, ggml ignores `--poll`."""
    settings = {"pool": 2, "poll": 100000, "prompt": 2, "steps": 1, "census": 50}
    [thread] = other_threads(llama.run(llama.write(LLAMA), host=HOSTS["own-threads"], **settings))
    assert thread.endswith("polling")


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("TILEFOLD_LLAMA_TRACE", "/no/such/folder/trace", "cannot write /no/such/folder/trace"),
        ("TILEFOLD_LLAMA_TRACE_WORKERS", "9x", "must be a number from 1 to 4096"),
    ],
)
def test_a_bad_setting_of_the_trace_is_named(llama, tmp_path, variable, value, cause):
    variables = {"TILEFOLD_LLAMA_TRACE": str(tmp_path / "trace"), variable: value}
    [message] = llama.run(llama.write(LLAMA), environment=variables).messages
    assert message.startswith(f"not in use: {variable}")
    assert cause in message


def test_the_replay_accounts_for_all_the_time():
    # 10 us of llama.cpp's, 10 us of serial code, and a phase whose tasks take 40 and 70 us.
    step = [("task", 0, 20, 60), ("task", 1, 20, 90), ("phase", 0, 20, 90), ("graph", 0, 10, 90)]
    step.append(("write", 0, 90, 100))
    trace = "".join(
        f"{kind}\t{worker}\t0\t2\t{1000 * (at + begin)}\t{1000 * (at + end)}\n"
        for at in (0, 100, 200)
        for kind, worker, begin, end in step
    )
    recorded = replay.read_steps(trace)
    assert replay.replay(recorded, recorded, workers=2, meeting=10) == (
        "65% working; waiting 5% for llama.cpp, 5% for other serial code, 15% for longer tasks, "
        "and 10% in 1 meetings"
    )
    # Ten such graphs take 900 us, and llama.cpp still takes 10.
    assert replay.replay(recorded, recorded, workers=2, meeting=10, deeper=10).startswith(
        "66% working; waiting 1% for llama.cpp, 5% for other serial code, 16% for longer tasks"
    )
