"""Holds this build to what each release offered, wrote and computed. See record.py."""

import json
import subprocess
from pathlib import Path

import numpy as np
import observe
import pytest

import tilefold

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/results.json"))
assert RELEASES
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def recorded(release, name):
    return json.loads((release / f"{name}.json").read_text())


@each_release
def test_integer_results_keep_their_bits(release):
    usual = tilefold.isa()
    try:
        for isa in tilefold.supported_isas():
            tilefold.set_isa(isa)
            assert recorded(release, "results").items() - observe.results().items() == set(), isa
    finally:
        tilefold.set_isa(usual)


@pytest.mark.parametrize(
    ("release", "name"),
    [(release, name) for release in RELEASES for name in recorded(release, "checkpoints")],
)
def test_what_quantize_wrote_opens_and_gives_its_results(release, name):
    found = observe.contents(release / "checkpoints" / name)
    for key, expected in recorded(release, "checkpoints")[name].items():
        if key in ("near", "logits"):  # sums of floats, whose order is not promised
            error = np.linalg.norm(np.subtract(found[key], expected)) / np.linalg.norm(expected)
            assert error < 0.01, key
        else:
            assert found[key] == expected, key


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
