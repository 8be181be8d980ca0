"""The order of the layers in docs/design.md, held against the sources' includes."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# From the bottom up.
ORDER = ["include"] + [
    f"src/{name}"
    for name in (
        "support", "formats", "plan", "cpu", "ops", "checkpoint", "distributed", "cuda", "ascend"
    )
]  # fmt: skip


def includes(folder):
    """Each source file of the folder, with each of the project's headers that it includes."""
    found = [
        (str(source.relative_to(ROOT)), str(header.relative_to(ROOT)))
        for source in (ROOT / folder).rglob("*")
        if source.suffix in (".hpp", ".cpp", ".h", ".cu", ".cuh")
        for name in re.findall(r'^#include "(.+)"', source.read_text(), re.MULTILINE)
        for header in (ROOT / "include" / name, ROOT / "src" / name, ROOT / name)
        if header.exists()
    ]
    assert found
    return found


def outside(folder, allowed):
    prefixes = tuple(f"{name}/" for name in allowed)
    return [pair for pair in includes(folder) if not pair[1].startswith(prefixes)]


def test_every_folder_has_a_place():
    folders = {f"src/{path.name}" for path in (ROOT / "src").iterdir() if path.is_dir()}
    assert folders == {*ORDER[1:], "src/c"}


@pytest.mark.parametrize("folder", ORDER)
def test_a_layer_includes_only_those_below_it(folder):
    assert outside(folder, ORDER[: ORDER.index(folder) + 1]) == []


@pytest.mark.parametrize("folder", ["src/c", "integrations/llama.cpp"])
def test_adapters_use_only_the_public_headers(folder):
    assert outside(folder, ["include", folder]) == []


@pytest.mark.parametrize("folder", ["src/cpu/tile", "src/cpu/vector"])
def test_tiles_know_neither_the_walk_nor_the_plan(folder):
    above = ("src/cpu/kernel/", "src/plan/", "src/cpu/job", "src/cpu/team")
    assert [pair for pair in includes(folder) if pair[1].startswith(above)] == []


def test_the_reference_shares_only_the_code_books_with_the_library():
    shared = {header for _, header in outside("reference", ["include", "reference"])}
    assert shared == {"src/formats/grid_digits.hpp"}
