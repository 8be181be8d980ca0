"""The check that no test goes missing, on a small tree of its own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PYTHON_TESTS = """import pytest
@pytest.mark.parametrize("n", [1, 2])
def {0}_half(n):
    if n == 2:
        pytest.skip()
def {0}_whole(): pass
""".format("test")


def test_it_names_tests_that_are_skipped_uncollected_or_never_built(tmp_path):
    tests, ledger = tmp_path / "tests", tmp_path / "ledger"
    tests.mkdir()
    (tests / "test_a.py").write_text(PYTHON_TESTS)
    (tests / "misnamed.py").write_text(PYTHON_TESTS)
    (tests / "a.cpp").write_text("TEST(A, Once) {}\nTEST_F(A,\n  Unbuilt) {}\nTEST(A, Gpu) {}\n")
    (tests / "excused.txt").write_text("# A comment\nA.G*  It needs a GPU.\n")
    ledger.write_text(
        "started A.Once\nskipped A.Once\nstarted A.Once\nstarted A.Gpu\nskipped A.Gpu\n"
    )
    variables = os.environ | {
        "TILEFOLD_LEDGER": str(ledger),
        "PYTHONPATH": str(ROOT / "tests/support"),
    }
    pytest = [sys.executable, "-m", "pytest", "-p", "pytest_ledger"]
    subprocess.run(pytest, cwd=tmp_path, env=variables, check=True)

    check = [sys.executable, ROOT / "scripts/check_ledger.py", ledger, "--root", tmp_path]
    result = subprocess.run(check, capture_output=True, text=True)
    assert result.returncode == 1
    assert "A.Gpu did not run. It needs a GPU." in result.stdout
    assert [line.split()[0] for line in result.stdout.splitlines() if "Nothing in" in line] == [
        "A.Unbuilt",
        "tests/misnamed.py::test_half",
        "tests/misnamed.py::test_whole",
        "tests/test_a.py::test_half[2]",
    ]

    (tests / "excused.txt").write_text("* Anything goes.\n")
    assert subprocess.run(check).returncode == 0
