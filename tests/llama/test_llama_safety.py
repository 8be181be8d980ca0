"""The plug-in is safe to leave on."""

import re
from dataclasses import replace

import gguf
import numpy as np
import pytest
from tiny import GPT_OSS, LLAMA, QWEN3_MOE, assert_close

# About 28 MiB, nearly all of it experts.
LARGE = replace(QWEN3_MOE, types={"*": "Q4_0"}, experts=128)


def assert_declined(llama, run, cause):
    assert len(run.messages) == 1
    assert run.messages[0].startswith("not in use: ")
    assert cause in run.messages[0]
    assert np.array_equal(run.logits, llama.run(llama.write(LLAMA), plugin=False).logits)


@pytest.mark.parametrize(
    ("difference", "cause"),
    [
        ("old", "ggml 0.9.11, which is too old. Update llama.cpp"),
        ("new", "ggml 2.0.0, which is too new. Update Tilefold"),
        ("ops", "has other ops"),
        ("parameters", "has other ops"),
        ("tensors", "has other tensors"),
        ("graphs", "has other graphs"),
        ("devices", "has other devices"),
        ("back ends", "has other back ends"),
        ("results", "has other results"),
    ],
)
def test_another_ggml_is_declined(llama, difference, cause):
    assert_declined(llama, llama.run(llama.write(LLAMA), impostor=difference), cause)


@pytest.mark.parametrize("variable", ["TILEFOLD_ISA", "TILEFOLD_LLAMA"])
def test_a_bad_setting_is_declined(llama, variable):
    run = llama.run(llama.write(LLAMA), environment={variable: "avx3"})
    assert_declined(llama, run, "avx3")


def test_one_variable_silences_it_or_switches_it_off(llama):
    path = llama.write(LLAMA)
    quiet, off = (llama.run(path, environment={"TILEFOLD_LLAMA": m}) for m in ("quiet", "off"))
    assert [line[:4] for line in quiet.messages] == ["ran "]
    assert not off.messages
    assert np.array_equal(off.logits, llama.run(path, plugin=False).logits)


def test_a_type_that_the_host_defines_otherwise_stays_with_ggml(llama):
    run = llama.run(llama.write(LLAMA), impostor="types")
    assert re.search(
        r"multiplies 89% .*; 11% stay with ggml, for their type q6_K; the bits may vary with the "
        r"batch, because of ggml's MUL_MAT in the node 'result_output'$",
        run.messages[0],
    )
    assert_close(run.logits, llama.run(llama.write(LLAMA), plugin=False).logits)


def test_what_another_back_end_has_repacked_is_not_read(llama):
    """The routers are floats, and the rest is quantized."""
    run = llama.run(llama.write(QWEN3_MOE), impostor="repacked")
    assert re.match("multiplies 0% .*; 100% stay with ggml, which repacked them", run.messages[0])
    assert not [name for name in run.calls if "matmul" in name or "expert" in name]


def test_the_host_can_abort(llama):
    assert "decoding was aborted" in llama.run(llama.write(LLAMA), abort=1, fails=True).log


@pytest.mark.parametrize("settings", [{}, {"repack": 0}, {"cpu_moe": 1}], ids=str)
def test_the_weights_stay_in_the_mapped_file(llama, settings):
    def private_bytes(run):
        return int(re.search(r"RssAnon:\s+(\d+) kB", run.log)[1]) << 10

    path = llama.write(LARGE)
    ours, stock = llama.run(path, **settings), llama.run(path, plugin=False, repack=0)
    assert ours.calls["expert layer"] == 18
    assert set(re.findall(r"(\w+) model buffer size", ours.log)) == {"CPU_Mapped"}
    assert private_bytes(ours) - private_bytes(stock) < path.stat().st_size / 4


@pytest.mark.parametrize("model", [GPT_OSS, LLAMA], ids=["gpt-oss", "llama"])
def test_a_batch_without_outputs_reallocates_nothing(llama, model):
    path, strict = llama.write(model), {"GGML_SCHED_DEBUG_REALLOC": "2"}
    run = llama.run(path, outputs=0, ubatch=16, environment=strict)
    assert np.array_equal(run.logits[:, 40:], llama.run(path).logits[:, 40:])


@pytest.mark.parametrize("mmap", [0, 1])
def test_loading_and_freeing_repeatedly_leaks_nothing(llama, mmap):
    # Left to itself, glibc moves large blocks to its heap, where one small block can pin them.
    fixed = {"MALLOC_MMAP_THRESHOLD_": "65536"}
    run = llama.run(llama.write(LARGE), repeats=6, mmap=mmap, steps=1, environment=fixed)
    assert sum(line.startswith("ran ") for line in run.messages) == 6
    sizes = [int(size) for size in re.findall(r"VmSize:\s+(\d+) kB", run.log)]
    assert sizes[-1] - sizes[2] < 4096
    assert np.array_equal(run.logits, llama.run(llama.write(LARGE), steps=1).logits)


@pytest.mark.parametrize("mmap", [0, 1])
def test_weights_can_be_read_back(llama, tmp_path, mmap):
    def tensors(path):
        return {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(path).tensors}

    path = llama.write(LLAMA)
    assert llama.run(path, save=tmp_path / "saved.gguf", mmap=mmap).calls
    assert tensors(tmp_path / "saved.gguf") == tensors(path)
