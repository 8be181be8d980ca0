#!/usr/bin/env python3
"""Fails unless every test under tests/ has run somewhere, or tests/excused.txt says why not.

The tests write the ledger if TILEFOLD_LEDGER names it. A test that no build compiles, that no
runner collects, that is disabled, or that skips in every run, has not run.
"""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path


def defined_tests(root: Path) -> Iterator[str]:
    for path in sorted(root.glob("tests/**/*.cpp")):
        for suite, name in re.findall(r"^TEST(?:_F)?\(\s*(\w+),\s*(\w+)\)", path.read_text(), re.M):
            yield f"{suite}.{name}"
    for path in sorted(root.glob("tests/**/*.py")):
        for name in re.findall(r"^def (test_\w+)", path.read_text(), re.M):
            yield f"{path.relative_to(root)}::{name}"


def count_runs(ledger: Path) -> Counter[str]:
    """How often each test started and did not skip."""
    runs: Counter[str] = Counter()
    for line in ledger.read_text().splitlines():
        event, name = line.split(" ", 1)
        runs[name] += 1 if event == "started" else -1
    return runs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ledger", type=Path)
    parser.add_argument("--root", type=Path, default=Path(__file__).resolve().parents[1])
    arguments = parser.parse_args()
    lines = (arguments.root / "tests/excused.txt").read_text().splitlines()
    excuses = [line.split(maxsplit=1) for line in lines if line and not line.startswith("#")]

    runs = count_runs(arguments.ledger)
    # Each parameter of a Python test is in the ledger by itself.
    known = {name.partition("[")[0] for name in runs}
    missing = [name for name in defined_tests(arguments.root) if name not in known]
    missing += [name for name, count in runs.items() if count <= 0]

    unexcused = 0
    for name in sorted(missing):
        why = next((why for pattern, why in excuses if fnmatchcase(name, pattern)), None)
        print(f"{name} did not run. {why or 'Nothing in tests/excused.txt allows that.'}")
        unexcused += why is None
    ran = sum(count > 0 for count in runs.values())
    print(f"{ran} tests ran, {len(missing) - unexcused} are excused, and {unexcused} went missing")
    return 1 if unexcused else 0


if __name__ == "__main__":
    sys.exit(main())
