"""Holds this build to what each release offered, wrote and computed. See record.py.

Names, flags and stored files are held exactly. Results are held within their documented error, and
to their bits unless CHANGELOG.md says that those have moved.
"""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import observe
import pytest
import results

import tilefold

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/results.json"))
assert RELEASES
CHANGELOG = (observe.ROOT / "CHANGELOG.md").read_text()
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def recorded(release, name):
    return json.loads((release / f"{name}.json").read_text())


def later_entries(release):
    """The entries of CHANGELOG.md for the releases after this one."""
    later, heading, _ = CHANGELOG.partition(f"\n## {release.name}\n")
    assert heading, f"CHANGELOG.md has no heading for {release.name}"
    return re.split(r"\n(?=- |#)", later)[1:]


def has_moved(release, subjects):
    """Whether an entry speaks of bits and of one of the subjects."""
    entries = [each.lower() for each in later_entries(release) if re.search(r"\bbits\b", each)]
    return any(subject.lower() in entry for entry in entries for subject in subjects)


def test_the_changelog_starts_with_this_version():
    assert re.search(r"^## (.*)", CHANGELOG, re.MULTILINE)[1] == tilefold.__version__


@pytest.mark.parametrize("isa", tilefold.supported_isas())
def test_results_are_within_their_errors_and_keep_the_bits_that_no_entry_names(isa):
    usual = tilefold.isa()
    try:
        tilefold.set_isa(isa)
        found = results.results()
    finally:
        tilefold.set_isa(usual)
    assert {name: each.error for name, each in found.items() if not each.error <= 1} == {}
    for release in RELEASES:
        moved = {
            name: found[name].subjects
            for name, digest in recorded(release, "results").items()
            if found[name].digest != digest and not has_moved(release, found[name].subjects)
        }
        assert not moved, f"No entry of CHANGELOG.md after {release.name} says that these bits move"


@pytest.mark.parametrize(
    ("release", "name"),
    [(release, name) for release in RELEASES for name in recorded(release, "checkpoints")],
)
def test_what_quantize_wrote_opens_and_gives_its_results(release, name):
    found = observe.contents(release / "checkpoints" / name)
    # Activations that are rounded another way differ by both roundings, in each product.
    moved = has_moved(release, ["`precise`"])
    for key, expected in recorded(release, "checkpoints")[name].items():
        if key in ("near", "logits"):
            error = np.linalg.norm(np.subtract(found[key], expected)) / np.linalg.norm(expected)
            assert error < (0.03 if moved else 0.01), key
        elif key != "result" or not moved:
            assert found[key] == expected, key


def test_the_c_header_keeps_its_names():
    for release in RELEASES[1:]:  # The first had no such header.
        assert set(recorded(release, "c")["tilefold.h"]) <= set(observe.c_names(observe.ROOT))


@each_release
def test_python_names_take_their_arguments(release):
    found = observe.python_names()
    for name, before in recorded(release, "python").items():
        assert name in found
        if before is None:
            continue
        now = found[name]
        positional = [each for each in before if " POSITIONAL" in each]
        for old, new in zip(positional, now[: len(positional)], strict=True):
            assert new == old or new.startswith(old + " = "), name
        for old in before:
            loosened = old.replace("KEYWORD_ONLY", "POSITIONAL_OR_KEYWORD")
            assert any({old, loosened} & {new, new.split(" = ")[0]} for new in now), (name, old)
        known = {each.split()[0] for each in before}
        added = [each for each in now if each.split()[0] not in known]
        assert all(" = " in each or " VAR_" in each for each in added), name


@each_release
def test_commands_keep_their_flags(release):
    for command, flags in recorded(release, "flags").items():
        assert set(flags) - set(observe.flags(command)) == set(), command


@each_release
def test_commands_keep_their_json_keys(release, tmp_path):
    found = observe.json_keys(release / "checkpoints", tmp_path)
    for line, keys in recorded(release, "json").items():
        assert set(keys) - set(found[line]) == set(), line


@each_release
def test_every_cpp_name_can_be_used_as_it_was(release, tmp_path):
    lines = (release / "cpp.txt").read_text().splitlines()
    source = ["template <typename T> T a();", "template <typename T> void take(T);"]
    for line in lines:
        is_use = not line.startswith(("#", "namespace ", "}"))
        source.append(f"static_assert(requires {{ {line}; }});" if is_use else line)
    (tmp_path / "uses.cpp").write_text("\n".join(source))
    options = ["-std=c++20", "-fsyntax-only", "-w", f"-I{observe.ROOT}/include"]
    subprocess.run(["mpicxx", *options, tmp_path / "uses.cpp"], check=True)
