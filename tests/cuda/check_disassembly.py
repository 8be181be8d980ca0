"""Checks the machine code of the CUDA back end: check_disassembly.py CUOBJDUMP LIBRARY."""

import os
import re
import subprocess
import sys
from pathlib import Path

#: Instructions that the kernels with these names must hold.
REQUIRED = {
    "wide_product.*Int8Loop": [r"IGMMA\.64x128x32\.S8\.S8", r"UTMALDG\S*MULTICAST", "USETMAXREG"],
    "wide_product.*Bfloat16Loop": [r"HGMMA\.64x128x16\.F32\.BF16", "UTMALDG", "USETMAXREG"],
    "NarrowProduct": [r"IMMA\.16832\.S8\.S8", r"LDG\.E\.128"],
    "ExpandWeights": ["PRMT", r"LDG\.E\.128", r"STG\.E\.128"],
}


def faults(name: str, code: str) -> list[str]:
    found = []
    for kernel, patterns in REQUIRED.items():
        if re.search(kernel, name):
            found += [f"has no {pattern}" for pattern in patterns if not re.search(pattern, code)]
    if re.search(r"\b(STL|LDL)\b", code):
        found.append("spills or uses local memory")
    # With wgmma serialized, ptxas waits for each instruction instead of leaving a batch in flight.
    if "wide_product" in name and not re.search(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x1", code):
        found.append("never has two batches of wgmma in flight")
    # Elsewhere, divisions and square roots expand to fused instructions that round correctly.
    if re.search("Product|wide_product|CombineSlots", name) and re.search(r"\bFFMA\b", code):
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
