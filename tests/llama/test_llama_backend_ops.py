"""ggml's own test-backend-ops. It would pass if ggml computed every case, so we count our calls."""

import csv
import os
import re
import subprocess

import pytest
from conftest import LLAMA_BIN, PLUGIN, Run

# The others take long to quantize. test_llama_models.py runs every type.
QUICK_TYPE = "(q4_0|q4_1|q5_0|q5_1|q8_0|q4_K|q5_K|q6_K|iq4_nl|iq4_xs|mxfp4|nvfp4)"


def backend_ops(op, pattern):
    """The parameters of the cases that ran, all of which must pass, and the plug-in's calls."""
    done = subprocess.run(
        [LLAMA_BIN / "test-backend-ops", "-b", "CPU", "-o", op, "-p", pattern, "--output", "csv"],
        env=os.environ | {"GGML_BACKEND_PATH": str(PLUGIN)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    rows = [row for row in csv.DictReader(done.stdout.splitlines()) if row["supported"] == "1"]
    assert not [row for row in rows if row["error_message"]]
    return [row["op_params"] for row in rows], Run(0, done.stderr, None).calls


# The cases with larger weights take minutes to quantize, so the patterns leave them out.
@pytest.mark.parametrize(
    ("op", "pattern", "count", "types"),
    [
        ("MUL_MAT", QUICK_TYPE + r".*,m=\d\d?,n=\d\d?,k=\d{1,3},", 342, 12),
        ("MUL_MAT_ID", QUICK_TYPE + r".*,n_mats=4,.*,m=\d{1,3},n=(1|32),k=\d{1,3},", 90, 12),
        ("MUL_MAT_FUSION", QUICK_TYPE + r".*,m=1,n=32,k=256,", 528, 6),
    ],
)
def test_matmuls(op, pattern, count, types):
    cases, calls = backend_ops(op, "=" + pattern)
    assert sum(calls.values()) == count
    assert len({re.search(QUICK_TYPE, case)[1] for case in cases}) == types


def test_attention():
    cases, calls = backend_ops("FLASH_ATTN_EXT", r"^hsk=64,.*kv=113,nb=3,|^hs=128,.*nb=[13],")
    assert calls == {"attention": 116}
    assert sum("n_cells" in case for case in cases) == 8  # Those with a list of the cache's rows.


def test_recurrent_layers():
    _, calls = backend_ops("GATED_DELTA_NET", r"head_size=(16|32|64),n_seq_tokens=\d,")
    assert calls == {"delta rule": 22}
    assert backend_ops("SSM_SCAN", r"n_seq_tokens=\d,")[1] == {"scan": 4}


def test_float_matmuls():
    _, calls = backend_ops("MUL_MAT", r"^type_a=(f32|f16|bf16),.*,m=\d\d?,n=\d\d?,k=\d{1,3},")
    assert calls == {"float matmul": 172}


def test_norms_gates_and_the_choice_of_experts():
    assert backend_ops("RMS_NORM_MUL_ADD", r"^type=f32,ne=\[\d+,\d,\d,\d\]")[1] == {"norm": 21}
    assert backend_ops("SIGMOID_MUL", "^type=f32")[1] == {"gate": 2}
    assert backend_ops("TOPK_MOE", r"with_norm=1,.*scale_w=0\.0")[1] == {"top k": 234}
