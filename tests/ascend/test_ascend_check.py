"""scripts/ascend-check, against a stand-in for CANN whose device copies the expected results."""

import os
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "ascend-check"

# The "binary" lists, for each argument in turn, a file that it must equal or is to receive.
COMPILER = """#!/usr/bin/env python3
import json, os, sys
manifest = json.load(open("manifest.json"))
assert sys.argv[1:3] == ["kernel.mlir", "--target=" + os.environ["SOC"]]
steps = ["c -"] * ("--disable-ffts" not in sys.argv) + ["0 -", "0 -"]
for it in manifest["arguments"]:
    suffix = ".expected.bin" if it["role"] == "output" else ".bin"
    steps.append(it["role"][0] + " " + os.path.abspath(it["name"] + suffix))
open("kernel.o", "w").write(" ".join(steps))
"""

RUNTIME = r"""
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <sstream>
struct Binary { uint32_t magic, version; const char* data; uint64_t length; };
static std::string steps;
extern "C" {
int aclInit(const char*) { return 0; }
int aclrtSetDevice(int) { return *getenv("SOC") ? 0 : 107001; }
int aclrtCreateStream(void**) { return 0; }
const char* aclrtGetSocName() { return getenv("SOC"); }
int aclrtMalloc(void** at, size_t size, int) { return !(*at = malloc(size)); }
int aclrtMemcpy(void* to, size_t, void* from, size_t size, int) { return !memcpy(to, from, size); }
int aclrtSynchronizeStreamWithTimeout(void*, int) { return 0; }
int rtGetC2cCtrlAddr(uint64_t* at, uint32_t*) { return !(*at = 0xc2c); }
int rtDevBinaryRegister(Binary* it, void**) { return steps.assign(it->data, it->length).empty(); }
int rtFunctionRegister(void*, void*, char*, void*, uint32_t) { return 0; }
int rtKernelLaunch(void*, uint32_t blocks, char** words, uint32_t size, void*, void*) {
  char** word = words;
  std::istringstream list(steps);
  for (std::string role, path; list >> role >> path; ++word) {
    std::ostringstream file;
    file << std::ifstream(path).rdbuf();
    const std::string bytes = file.str();
    if (role == "c" && *word != (char*)0xc2c) return 1;
    if (role == "0" && *word != nullptr) return 2;
    if (role == "i" && memcmp(*word, bytes.data(), bytes.size()) != 0) return 3;
    if (role == "o" && !getenv("IDLE")) memcpy(*word, bytes.data(), bytes.size());
  }
  const uint32_t grid[] = {blocks, 1, 1};
  if (memcmp(word, grid, sizeof grid) != 0 || size != (word - words) * 8 + 16) return 4;
  return int(blocks) == atoi(getenv("CORES")) ? 0 : 5;
}
}
"""


@pytest.fixture(scope="module")
def cann(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cann")
    for name in ("bishengir-compile", "hivmc"):
        (folder / name).write_text(COMPILER)
        (folder / name).chmod(0o755)
    command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", folder / "libascendcl.so"]
    subprocess.run(command, input=RUNTIME, text=True, check=True)
    (folder / "libruntime.so").symlink_to("libascendcl.so")
    return folder


def check(cann, **settings):
    environment = {"TILEFOLD_BIN": os.environ["TILEFOLD_BIN"], "PATH": "/usr/bin:/bin", **settings}
    if cann:
        environment |= {"PATH": f"{cann}:{os.environ['PATH']}", "LD_LIBRARY_PATH": str(cann)}
        environment |= {"TMPDIR": str(cann)}
    return subprocess.run([SCRIPT], env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("soc", "cores", "kernels"), [("Ascend910B4", "20", 7), ("Ascend950PR_9599", "32", 10)]
)
def test_every_kernel_is_launched_with_its_arguments(cann, soc, cores, kernels):
    done = check(cann, SOC=soc, CORES=cores)
    assert (done.returncode, done.stdout.count(" passed ")) == (0, kernels), done.stdout


def test_a_device_that_writes_nothing_fails(cann):
    done = check(cann, SOC="Ascend910_9382", CORES="24", IDLE="1")
    assert (done.returncode, done.stdout.count("FAILED: out differs")) == (1, 7), done.stdout


def test_it_says_what_is_missing(cann):
    without_cann, without_chip = check(None), check(cann, SOC="")
    assert (without_cann.returncode, without_chip.returncode) == (2, 2)
    assert "CANN is not installed" in without_cann.stderr
    assert "aclrtSetDevice returned 107001" in without_chip.stderr
