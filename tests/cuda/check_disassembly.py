"""Checks the machine code of the CUDA back end: check_disassembly.py CUOBJDUMP LIBRARY."""

import os
import re
import subprocess
import sys
from collections import deque
from itertools import pairwise
from pathlib import Path

#: Instructions that the kernels with these names must hold.
REQUIRED = {
    "wide_product.*Int8Loop": [r"IGMMA\.64x128x32\.S8\.S8", r"UTMALDG\S*MULTICAST", "USETMAXREG"],
    "wide_product.*Bfloat16Loop": [r"HGMMA\.64x128x16\.F32\.BF16", "UTMALDG", "USETMAXREG"],
    "NarrowProduct": [r"IMMA\.16832\.S8\.S8", r"LDG\.E\.128"],
    "NarrowWithSequel": [r"IMMA\.16832\.S8\.S8", r"MEMBAR\.\w+\.GPU", "ATOMG"],
    "ExpandWeights": ["PRMT", r"LDG\.E\.128", r"STG\.E\.128"],
}

#: The sums that a thread of the wide kernel holds.
SUMS = 128
#: For each output.
MAX_INSTRUCTIONS = 10
#: The epilogues to bfloat16 in each wide kernel. Sums need 64 bits for MXFP4 activations, and for
#: `precise` ones against MXFP4 weights that have corrections.
EPILOGUES = {
    "Int8Loop": ["one plane", "two planes", "two planes in 64 bits", "two planes in 64 bits"],
    "Bfloat16Loop": ["one plane"],
}


def target_of(instruction: str) -> int | None:
    """The number of the instruction that a branch goes to."""
    branch = re.search(r"\bBRA\b.*0x(\w+)", instruction)
    return int(branch[1], 16) // 16 if branch else None


def distances(code: list[str], start: int) -> dict[int, int]:
    """The fewest instructions that lead from `start` to each other one."""
    found, queue = {start: 0}, deque([start])
    while queue:
        at = queue.popleft()
        ends = re.match(r"BRA 0x|EXIT|RET|BPT", code[at])
        for following in (None if ends else at + 1, target_of(code[at])):
            if following is not None and following not in found:
                found[following] = found[at] + 1
                queue.append(following)
    return found


def bfloat16_epilogues(listing: str) -> list[tuple[str, float]]:
    """The kind of each epilogue that has no branch in it, and its instructions per output.

    They are counted for a whole tile without corrections, from the wait for the last wgmma to the
    barrier that hands the tile of sums on.
    """
    code = re.findall(r"^\s*/\*\w{4,}\*/\s+(.*?)\s*;", listing, re.MULTILINE)
    start = max(i for i, line in enumerate(code) if "WARPGROUP.DEPBAR.LE gsb0, 0x0" in line)
    before = distances(code, start)
    branches = [i for i, line in enumerate(code) if target_of(line) is not None]
    found = []
    for previous, last in pairwise(branches):
        body = "\n".join(code[previous + 1 : last])
        outputs = 2 * body.count("F2FP.BF16")
        if outputs not in (SUMS, SUMS // 2):
            continue
        # The compiler branches around the last store, so count the way through that.
        store = [i for i in range(previous, len(code)) if "STG" in code[i]][outputs // 4 - 1]
        middle = next(i for i in range(previous, last) if "F2FP" in code[i])
        after = min(n for i, n in distances(code, store).items() if "SYNCS.ARRIVE" in code[i])
        count = before[middle] + distances(code, middle)[store] + after
        kind = "one plane" if outputs == SUMS else "two planes"
        kind += " in 64 bits" if "I2F.S64" in body else ""
        found.append((kind, count / outputs))
    return sorted(found)


def epilogue_faults(name: str, code: str) -> list[str]:
    found = []
    for kernel in (kernel for kernel in EPILOGUES if kernel in name):
        epilogues = bfloat16_epilogues(code)
        if [kind for kind, _ in epilogues] != EPILOGUES[kernel]:
            found.append(f"has {len(epilogues)} unrolled epilogues to bfloat16")
        for kind, count in epilogues:
            print(f"{kernel}, {kind}: {count:.2f} instructions for each output")
            if count > MAX_INSTRUCTIONS:
                found.append(f"takes {count:.1f} instructions for each output with {kind}")
    return found


def faults(name: str, code: str) -> list[str]:
    found = epilogue_faults(name, code)
    for kernel, patterns in REQUIRED.items():
        if re.search(kernel, name):
            found += [f"has no {pattern}" for pattern in patterns if not re.search(pattern, code)]
    if re.search(r"\b(STL|LDL)\b", code):
        found.append("spills or uses local memory")
    # With wgmma serialized, ptxas waits for each instruction instead of leaving a batch in flight.
    if "wide_product" in name and not re.search(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x1", code):
        found.append("never has two batches of wgmma in flight")
    # Elsewhere, divisions and square roots expand to fused instructions that round correctly.
    if re.search("Product|wide_product|Sequel|Combine", name) and re.search(r"\bFFMA\b", code):
        found.append("fuses a multiplication with an addition")
    return found


def main(cuobjdump: str, library: str) -> int:
    path = f"{Path(cuobjdump).parent}{os.pathsep}{os.environ['PATH']}"  # for nvdisasm
    listing = subprocess.check_output(
        [cuobjdump, "-sass", library], text=True, env={**os.environ, "PATH": path}
    )
    kernels = dict(part.split("\n", 1) for part in listing.split("Function : ")[1:])
    found = [f"{name} {fault}" for name, code in kernels.items() for fault in faults(name, code)]
    found += [f"no kernel is {k}" for k in REQUIRED if not any(re.search(k, n) for n in kernels)]
    # Its warp groups trade registers, and would wait for ever if they started with fewer.
    usage = subprocess.check_output([cuobjdump, "-res-usage", library], text=True)
    if set(re.findall(r"wide_product\S*:\s+REG:(\d+)", usage)) != {"168"}:
        found.append("wide_product does not start with 168 registers")
    if set(re.findall(r"code for (\w+)", listing)) != {"sm_90a"}:
        found.append("the code is not for sm_90a alone")
    print("\n".join(found) or f"{len(kernels)} kernels are as they should be")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
