"""The plug-in is safe to leave on."""

import re
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
from tiny import GPT_OSS, LLAMA, QWEN3_MOE, assert_close

# About 28 MiB, nearly all of it experts.
LARGE = replace(QWEN3_MOE, types={"*": "Q8_0"}, experts=64)


def assert_declined(llama, run, cause):
    assert len(run.messages) == 1
    assert cause in run.messages[0]
    assert np.array_equal(run.logits, llama.run(llama.write(LLAMA), plugin=False).logits)


@pytest.mark.parametrize(
    ("difference", "cause"),
    [
        ("version", "this program's ggml is 0.9.11"),
        ("ops", "is MUL_MAT, but the plug-in was built for MUL_MAT_ID"),
        ("types", "type 13 is q6_K"),
    ],
)
def test_another_ggml_is_declined(llama, difference, cause):
    assert_declined(llama, llama.run(llama.write(LLAMA), impostor=difference), cause)


def test_a_bad_setting_is_declined(llama):
    run = llama.run(llama.write(LLAMA), environment={"TILEFOLD_ISA": "avx3"})
    assert_declined(llama, run, "avx3")


def test_with_a_gpu_it_waits_to_be_asked(llama):
    assert_declined(llama, llama.run(llama.write(LLAMA), gpu=1), "TILEFOLD_WITH_GPU=1")
    assert llama.run(llama.write(LLAMA), gpu=1, environment={"TILEFOLD_WITH_GPU": "1"}).calls


def test_on_a_host_with_other_threads_it_uses_those(llama):
    settings = {"threads": 3, "prompt": 300}
    foreign = llama.run(llama.write(GPT_OSS), impostor="threads", **settings)
    native = llama.run(llama.write(GPT_OSS), **settings)
    assert foreign.messages[-1].endswith("on ggml's threads")
    assert native.messages[-1].endswith("on OpenMP's threads")
    assert np.array_equal(foreign.logits, native.logits)


def test_the_host_can_abort(llama):
    assert "decoding was aborted" in llama.run(llama.write(LLAMA), abort=1, fails=True).log


def test_too_little_memory_fails_the_load(llama):
    run = llama.run(llama.write(LARGE), mmap=0, spare_mib=16, fails=True)
    assert run.status == 1
    assert run.messages[0].startswith("there is no memory for")
    assert "the model did not load" in run.log


def test_more_than_is_available_is_refused_though_the_kernel_would_promise_it(llama):
    sizes = dict(re.findall(r"(\w+): +(\d+) kB", Path("/proc/meminfo").read_text()))
    everything = (int(sizes["MemTotal"]) + int(sizes["SwapTotal"])) // 1024
    run = llama.run(llama.write(LLAMA), reserve_mib=everything - 1, fails=True)
    assert run.messages == [f"there is no memory for {everything - 1} MiB of weights"]


def test_a_host_may_send_its_tensors_in_pieces(llama):
    pieces, whole = (llama.run(llama.write(GPT_OSS), impostor=way) for way in ("pieces", "whole"))
    assert pieces.messages == whole.messages
    assert np.array_equal(pieces.logits, whole.logits)


def test_weights_without_the_memory_to_pack_them_stay_with_ggml(llama):
    run = llama.run(llama.write(LARGE), mmap=0, spare_mib=44, environment={"TILEFOLD_THREADS": "1"})
    assert any("could not be packed, and stay with ggml" in line for line in run.messages)
    assert_close(run.logits, llama.run(llama.write(LARGE), plugin=False).logits)


@pytest.mark.parametrize("mmap", [0, 1])
def test_loading_and_freeing_repeatedly_leaks_nothing(llama, mmap):
    # Left to itself, glibc moves large blocks to its heap, where one small block can pin them.
    fixed = {"MALLOC_MMAP_THRESHOLD_": "65536"}
    run = llama.run(llama.write(LARGE), repeats=6, mmap=mmap, steps=1, environment=fixed)
    assert sum(line.startswith("took ") for line in run.messages) == 6
    sizes = [int(size) for size in re.findall(r"address space: (\d+) KiB", run.log)]
    assert sizes[-1] - sizes[2] < 4096
    assert np.array_equal(run.logits, llama.run(llama.write(LARGE), steps=1).logits)


def test_packed_weights_are_read_back_from_the_mapped_file_or_not_at_all(llama, tmp_path):
    def tensors(path):
        return {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(path).tensors}

    path = llama.write(LLAMA)
    assert llama.run(path, save=tmp_path / "saved.gguf").calls
    assert tensors(tmp_path / "saved.gguf") == tensors(path)
    quiet = {"GGML_NO_BACKTRACE": "1"}
    run = llama.run(path, save=tmp_path / "saved.gguf", mmap=0, environment=quiet, fails=True)
    assert "only if the model is loaded by mmap" in run.log
