"""What the plug-in costs: the time to a first token, and the private memory of a prompt of 512."""

import argparse
import os
import re
import subprocess
import time
from pathlib import Path


def measure(command: list[str], plugin: Path | None) -> tuple[float, int]:
    """Seconds, and the most bytes of private memory."""
    variables = {key: value for key, value in os.environ.items() if key != "GGML_BACKEND_PATH"}
    if plugin:
        variables["GGML_BACKEND_PATH"] = str(plugin.resolve(strict=True))
    else:
        command = [*command, "--repack", "0"]
    start = time.perf_counter()
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(command, env=variables, stdout=quiet, stderr=quiet)
    peak = 0
    while process.poll() is None:
        if found := re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            peak = max(peak, int(found[1]) * 1024)
        time.sleep(0.01)
    if process.returncode != 0:
        raise SystemExit(f"{' '.join(command)} failed")
    return time.perf_counter() - start, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL.gguf")
    parser.add_argument("--llama-bench", required=True, help="that of scripts/llama's build")
    parser.add_argument("--plugin", type=Path, default=Path("build/plugin/lib/libggml-tilefold.so"))
    parser.add_argument("--load-mode", default="mmap", choices=["mmap", "none"])
    arguments = parser.parse_args()

    print("| File | Load, s | With Tilefold | More per GB | Private, MB | With Tilefold | Ratio |")
    print("|---|" + "--:|" * 6)
    for model in arguments.models:
        command = [arguments.llama_bench, "-m", str(model), "--load-mode", arguments.load_mode]
        command += ["-r", "1", "--no-warmup"]
        engines = (None, arguments.plugin)
        stock, ours = (
            min(measure([*command, "-p", "0", "-n", "1"], plugin)[0] for _ in range(3))
            for plugin in engines
        )
        peaks = [measure([*command, "-p", "512", "-n", "0"], plugin)[1] / 1e6 for plugin in engines]
        per_gb = (ours - stock) / (model.stat().st_size / 1e9)
        print(
            f"| {model.stem} | {stock:.2f} | {ours:.2f} | {per_gb:.2f} "
            f"| {peaks[0]:.0f} | {peaks[1]:.0f} | {peaks[1] / peaks[0]:.2f} |"
        )


if __name__ == "__main__":
    main()
