"""What Tilefold's sources are compiled with under another project's add_subdirectory."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PARENT = """
cmake_minimum_required(VERSION 3.22)
project(parent CXX)
{before}
add_subdirectory("{root}" tilefold)
{after}
add_executable(own own.cpp)
target_link_libraries(own PRIVATE tilefold::tilefold)
"""


def configure(folder, before="", after=""):
    """The compiler's arguments for each source, without the source and the output."""
    (folder / "CMakeLists.txt").write_text(PARENT.format(root=ROOT, before=before, after=after))
    (folder / "own.cpp").touch()
    options = ["-GNinja", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", "-DTILEFOLD_MPI=OFF"]
    subprocess.run(["cmake", "-S", folder, "-B", folder / "build", *options], check=True)
    entries = json.loads((folder / "build/compile_commands.json").read_text())
    return {each["file"]: tuple(shlex.split(each["command"].split(" -o ")[0])) for each in entries}


def macros(arguments):
    text = subprocess.check_output([*arguments, "-dM", "-E", "-xc++", "/dev/null"], text=True)
    return {name for name, value in re.findall(r"#define (\w+) (.*)", text) if value != "0"}


@pytest.mark.parametrize(
    "setting",
    [
        'set(CMAKE_CXX_FLAGS "-ffast-math -ffp-contract=fast")',
        "add_compile_options(-funsafe-math-optimizations -ffinite-math-only)",
        "set(CMAKE_BUILD_TYPE Release)\nset(CMAKE_CXX_FLAGS_RELEASE -Ofast)",
    ],
)
def test_it_is_exact_and_optimized_whatever_the_parent_sets(tmp_path, setting):
    commands = configure(tmp_path, setting)
    parents = macros(commands.pop(str(tmp_path / "own.cpp")))
    assert "__FINITE_MATH_ONLY__" in parents
    assert commands
    for arguments in set(commands.values()):
        found = macros(arguments)
        assert "__OPTIMIZE__" in found
        assert not found & {"__FINITE_MATH_ONLY__", "__ASSOCIATIVE_MATH__", "__NO_SIGNED_ZEROS__"}
        assert [each for each in arguments if "fp-contract" in each][-1] == "-ffp-contract=off"


def test_fast_math_that_is_forced_on_it_is_refused(tmp_path):
    commands = configure(tmp_path, after="target_compile_options(tilefold PRIVATE -ffast-math)")
    forced = next(each for file, each in commands.items() if file.endswith("portable.cpp"))
    result = subprocess.run(
        [*forced, "-E", ROOT / "src/ops/runtime.cpp"], capture_output=True, text=True
    )
    assert "need IEEE arithmetic" in result.stderr
