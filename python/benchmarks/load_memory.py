"""The peak memory of loading every expert layer of a checkpoint, on Linux."""

import argparse
import re
import time
from pathlib import Path

import tilefold


def resident(field: str) -> int:
    """Bytes in memory, with the pages of mapped files."""
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a file, a folder or a Hugging Face model name")
    parser.add_argument("--format", default="int8")
    arguments = parser.parse_args()

    checkpoint = tilefold.Checkpoint(arguments.model)
    before, start = resident("VmRSS"), time.perf_counter()
    layers = [checkpoint.load_experts(each, format=arguments.format) for each in checkpoint.layers]
    seconds, peak = time.perf_counter() - start, resident("VmHWM") - before
    packed = sum(each.nbytes for each in layers)
    stored = sum(checkpoint.describe(each).nbytes for each in checkpoint.layers)
    print(
        f"{len(layers)} layers in {seconds:.1f} s: {stored / 1e6:.0f} MB in the files, "
        f"{packed / 1e6:.0f} MB packed, {packed / stored:.3f} times; "
        f"{peak / 1e6:.0f} MB at the peak, {peak / packed:.3f} times"
    )


if __name__ == "__main__":
    main()
