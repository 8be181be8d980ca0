"""What `tilefold plan` says about the CPU."""

import json
import resource

import pytest
from cli_support import call, refusal


def sizes(m, n, k):
    return ("plan", "--m", m, "--n", n, "--k", k)


def plan(m, n, k, *arguments, threads=2):
    result = call(*sizes(m, n, k), *arguments, "--threads", threads, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_many_rows_are_bound_by_compute_and_share_expanded_weights():
    facts = plan(2048, 4096, 4096)
    assert (facts["bound"], facts["expands_weights"], facts["workers"]) == ("compute", True, 2)
    assert facts["block_rows"] < 2048
    assert facts["balance"] > 0.99


def test_one_row_on_many_threads_is_bound_by_memory_and_reads_packed_weights():
    facts = plan(1, 65536, 4096, "--format", "int8", threads=192)
    assert (facts["bound"], facts["expands_weights"], facts["block_rows"]) == ("memory", False, 1)


def test_a_tiny_problem_wakes_no_other_thread():
    assert plan(1, 32, 32, threads=64)["workers"] == 1


@pytest.mark.parametrize(("rows", "schedule"), [(8, "split_columns"), (16384, "row_blocks")])
def test_the_fused_operator_changes_schedule_with_the_rows(rows, schedule):
    fused = ("--experts", 4, "--activation", "swiglu", "--output-format", "int8")
    assert plan(rows, 1024, 1024, *fused)["schedule"] == schedule


@pytest.mark.parametrize(
    "arguments",
    [
        (*sizes(4096, 4096, 7168), "--experts", 512, "--format", "bfloat16"),
        (*sizes(64, 2**16, 7168), "--experts", 4096, "--format", "int8"),
        (*sizes(2048, 2**20, 4096), "--output-format", "int8"),
    ],
)
def test_a_plan_takes_no_memory_for_the_weights_or_the_workspace(arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))

    result = call(*arguments, "--threads", 64, preexec_fn=cap)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("experts", [1, 1000])
def test_the_largest_layer_is_planned_without_walking_its_panels(experts):
    facts = plan(2**24, 2**24, 4096, "--experts", experts, threads=7)
    assert facts["tiles"] > 2**31
    assert facts["balance"] == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("weights", "engine"),
    [
        (("nvfp4",), "scaled"),
        (("ggml_nvfp4",), "scaled"),
        (("int4", "--group", 32), "scaled"),
        (("uint4",), "scaled"),
        (("fp8_e4m3", "--group", 128), "bfloat16"),
    ],
)
def test_the_engine_follows_the_weights(weights, engine):
    assert plan(64, 1024, 1024, "--format", *weights)["engine"] == engine


def test_the_text_gives_the_reasons_of_the_json():
    facts = plan(512, 1024, 1024)
    text = call(*sizes(512, 1024, 1024), "--threads", 2).stdout
    for key in ("block_reason", "weights_reason", "schedule_reason", "bound"):
        assert facts[key] in text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (sizes(0, 32, 32), "--m"),
        (sizes(1, 32, 2**17), "--k must be at most 131071"),
        ((*sizes(1, 33, 32), "--activation", "swiglu"), "even N"),
        ((*sizes(1, 32, 32), "--format", "int32"), "int32"),
        ((*sizes(1, 32, 32), "--format", "int4", "--group", 7), "group"),
        ((*sizes(1, 32, 32), "--group", 32), "group"),
        ((*sizes(1, 32, 32), "--output-format", "nvfp4"), "nvfp4"),
        ((*sizes(1, 32, 32), "--format", "int4", "--chip", "ascend950"), "int4"),
        ((*sizes(1, 32, 32), "--format", "fp4"), "fp4"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    assert cause in refusal(*arguments)
