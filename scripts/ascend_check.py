"""The part of scripts/ascend-check that talks to the device. It has not run against CANN.

Memory and streams are AscendCL's. A kernel is registered and launched through CANN's runtime
library, with its arguments laid out as triton-ascend's launcher lays them out.
"""

from __future__ import annotations

import ctypes
import json
import math
import struct
import subprocess
import sys
import tempfile
import time
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

DENSE = "--m 500 --n 4100 --k 1024"
GROUPED = "--m 500 --n 1400 --k 1000 --counts 130,0,369,1"
KERNELS = {
    "W8A8, streamed": f"--format int8 {DENSE} --residency streamed",
    "W8A8, A resident": f"--format int8 {DENSE} --residency resident",
    "W8A8, NZ and a bias": f"--format int8 {DENSE} --weights nz --bias --output-format float16",
    "groups along K": f"--kernel grouped-k {DENSE} --counts 300,0,723,1",
    "grouped W8A8": f"--kernel grouped {GROUPED}",
    "SwiGLU, row blocks": f"--kernel swiglu {GROUPED} --schedule row_blocks",
    "SwiGLU, split columns": f"--kernel swiglu {GROUPED} --schedule split_columns",
}
MX_KERNELS = {name: f"--format {name} {DENSE}" for name in ("mxfp4", "mxfp8_e4m3", "mxfp8_e5m2")}

TO_DEVICE, TO_HOST = 1, 2
MIXED_KERNEL_MAGIC = 0x43554245
TIMEOUT_MS = 20_000
TIMED_LAUNCHES = 20
SIZES = {"int8": 1, "uint8": 1, "float16": 2, "bfloat16": 2, "int32": 4, "float32": 4, "int64": 8}


class CheckError(Exception):
    pass


def run(*command: object, folder: Path | None = None, passing: tuple[int, ...] = (0,)) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode not in passing:
        raise CheckError(" ".join(done.stderr.split())[:200] or f"{words[0]} failed")
    return done.stdout


class Device:
    def __init__(self) -> None:
        self.acl, self.runtime = ctypes.CDLL("libascendcl.so"), ctypes.CDLL("libruntime.so")
        self.stream = c_void_p()
        self.registered: list[object] = []  # The runtime keeps pointers into these.
        self.call("aclInit", None)
        self.call("aclrtSetDevice", 0)
        self.call("aclrtCreateStream", byref(self.stream))
        self.acl.aclrtGetSocName.restype = ctypes.c_char_p
        self.name: str = self.acl.aclrtGetSocName().decode()

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.acl if name.startswith("acl") else self.runtime, name)(
            *arguments
        ):
            raise CheckError(f"{name} returned {status}")

    def upload(self, contents: bytes) -> c_void_p:
        address, size = c_void_p(), c_size_t(len(contents))
        self.call("aclrtMalloc", byref(address), size, 0)
        self.call("aclrtMemcpy", address, size, contents, size, TO_DEVICE)
        return address

    def download(self, address: c_void_p, size: int) -> bytes:
        contents = ctypes.create_string_buffer(size)
        self.call("aclrtMemcpy", contents, c_size_t(size), address, c_size_t(size), TO_HOST)
        return contents.raw

    def register(self, binary: bytes, entry: str) -> object:
        image, handle = ctypes.create_string_buffer(binary), c_void_p()
        header = struct.pack("IIPQ", MIXED_KERNEL_MAGIC, 0, ctypes.addressof(image), len(binary))
        stub = ctypes.create_string_buffer(f"{entry}_{len(self.registered)}".encode())
        name = ctypes.create_string_buffer(entry.encode())
        self.registered.append((image, header, stub, name))
        self.call("rtDevBinaryRegister", header, byref(handle))
        self.call("rtFunctionRegister", handle, stub, stub, name, 0)
        return stub

    def launch(self, kernel: object, blocks: int, arguments: bytes, times: int) -> float:
        """Returns the microseconds that each launch took."""
        start = time.perf_counter()
        for _ in range(times):
            self.call(
                "rtKernelLaunch", kernel, blocks, arguments, len(arguments), None, self.stream
            )
        self.call("aclrtSynchronizeStreamWithTimeout", self.stream, TIMEOUT_MS)
        return (time.perf_counter() - start) / times * 1e6


def emit(tilefold: str, target: str, options: str, folder: Path) -> dict[str, Any]:
    """For the modelled chip with the most cores that the target has."""
    *larger, smallest = ["ascend950"] if "950" in target else ["ascend910b1", "ascend910b3"]
    command = [tilefold, "emit", *options.split(), "--target", target, "--data", "-o", folder]
    for chip in larger:
        run(*command, "--chip", chip, passing=(0, 2))
    if not folder.exists():
        run(*command, "--chip", smallest)
    manifest: dict[str, Any] = json.loads((folder / "manifest.json").read_text())
    return manifest


def check(tilefold: str, device: Device, options: str, folder: Path) -> str:
    manifest = emit(tilefold, device.name, options, folder)
    flags = [f"--target={device.name}", *manifest["flags"]]
    run("bishengir-compile", manifest["source"], *flags, "-o", "kernel", folder=folder)
    kernel = device.register((folder / "kernel.o").read_bytes(), manifest["entry"])

    arrays = []
    for it in manifest["arguments"]:
        size, file = math.prod(it["shape"]) * SIZES[it["type"]], folder / f"{it['name']}.bin"
        contents = file.read_bytes() if it["role"] == "input" else b"\x7f" * size
        arrays.append((it, device.upload(contents), size, file))
    # The compiler's lock and workspace come first, and these kernels use neither.
    words = [0, 0, *(address.value for _, address, _, _ in arrays)]
    if "--disable-ffts" not in flags:
        control = c_uint64()
        device.call("rtGetC2cCtrlAddr", byref(control), byref(c_uint32()))
        words.insert(0, control.value)
    arguments = struct.pack(f"{len(words)}Q3i0Q", *words, *manifest["grid"])

    device.launch(kernel, math.prod(manifest["grid"]), arguments, 1)
    for it, address, size, file in arrays:
        if it["role"] != "output":
            continue
        file.write_bytes(device.download(address, size))
        comparison = f"--dtype {it['type']} --shape {','.join(map(str, it['shape']))} --json"
        comparison += f" --atol {it.get('atol', 0)} --rtol {it.get('rtol', 0)}"
        files = (file, file.with_suffix(".expected.bin"))
        report = run(tilefold, "compare", *files, *comparison.split(), passing=(0, 1))
        if not json.loads(report)["passed"]:
            raise CheckError(f"{it['name']} differs: see {file}")
    microseconds = device.launch(kernel, math.prod(manifest["grid"]), arguments, TIMED_LAUNCHES)
    return f"passed  {microseconds:8.1f} us"


def main(tilefold: str) -> int:
    try:
        device = Device()
    except (OSError, CheckError) as error:
        print(f"ascend-check: there is no CANN runtime or no chip: {error}", file=sys.stderr)
        return 2
    folder = Path(tempfile.mkdtemp(prefix="ascend-check-"))
    print(f"{device.name}, with the kernels' files in {folder}")
    failed = False
    for i, (name, options) in enumerate(
        (KERNELS | MX_KERNELS if "950" in device.name else KERNELS).items()
    ):
        try:
            verdict = check(tilefold, device, options, folder / str(i))
        except (OSError, CheckError) as error:
            failed, verdict = True, f"FAILED: {error}"
        print(f"{name:24}{verdict}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
