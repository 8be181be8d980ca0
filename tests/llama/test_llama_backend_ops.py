"""ggml's own test-backend-ops. It would pass a back end that skips every case, so we count them."""

import csv
import os
import re
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/llama"
ANY_TYPE = "(q4_0|q4_1|q5_0|q5_1|q8_0|q4_K|q5_K|q6_K|iq4_nl|iq4_xs|mxfp4|nvfp4)"


def backend_ops(op, pattern):
    """The parameters of the cases that ran, all of which must pass."""
    done = subprocess.run(
        [SCRIPT, "test-backend-ops", "-b", "Tilefold", "-o", op, "-p", pattern, "--output", "csv"],
        env=os.environ | {"TILEFOLD_TEST_BACKEND_OPS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    rows = [row for row in csv.DictReader(done.stdout.splitlines()) if row["supported"] == "1"]
    assert not [row for row in rows if row["error_message"]]
    return [row["op_params"] for row in rows]


# The cases with larger weights take minutes to quantize, so the patterns leave them out.
@pytest.mark.parametrize(
    ("op", "sizes", "count", "types"),
    [
        ("MUL_MAT", r",m=\d\d?,n=\d\d?,k=\d{1,3},", 360, 12),
        ("MUL_MAT_ID", r",n_mats=4,.*,m=\d{1,3},n=(1|32),k=\d{1,3},", 90, 12),
        ("MUL_MAT_FUSION", r",m=1,n=32,k=256,", 294, 6),
    ],
)
def test_matmuls(op, sizes, count, types):
    cases = backend_ops(op, f"={ANY_TYPE}.*{sizes}")
    assert len(cases) == count
    assert len({re.search(ANY_TYPE, case)[1] for case in cases}) == types


def test_attention():
    cases = backend_ops("FLASH_ATTN_EXT", r"^hsk=64,.*kv=113,nb=3,|^hs=128,.*nb=[13],")
    assert len(cases) == 116
    assert sum("n_cells" in case for case in cases) == 8  # Those with a list of the cache's rows.


def test_recurrent_layers():
    assert len(backend_ops("GATED_DELTA_NET", r"head_size=(16|32|64),n_seq_tokens=\d,")) == 22
    assert len(backend_ops("SSM_SCAN", r"n_seq_tokens=\d,")) == 4


def test_float_matmuls():
    cases = backend_ops("MUL_MAT", r"^type_a=(f32|f16|bf16),.*,m=\d\d?,n=\d\d?,k=\d{1,3},")
    assert len(cases) == 91
