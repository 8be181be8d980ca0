"""Times whole models by llama-bench: with the plug-in, without it, and in other builds.

The engines take turns. An engine with several settings gets the best of them in each round. Each
run adds its samples to RESULTS, from which chart.py draws. With --scaling, each model is timed on
one thread, on all of them, and on the counts between that halving gives.
"""

import argparse
import json
import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from chart import OURS, STOCK, TESTS, table

STOCK_SETTINGS = [f"--repack {repack} -fa {flash}" for repack in (0, 1) for flash in (0, 1)]


class BenchError(Exception):
    pass


def bench(command: list[str], plugin: Path | None, model: Path, threads: int) -> dict[str, float]:
    variables = {key: value for key, value in os.environ.items() if key != "GGML_BACKEND_PATH"}
    if plugin:
        variables["GGML_BACKEND_PATH"] = str(plugin.resolve())
    options = ["-m", str(model), "-t", str(threads), "-p", "512", "-n", "64", "-r", "1"]
    done = subprocess.run(
        [*command, *options, "-o", "json"], env=variables, capture_output=True, text=True
    )
    if done.returncode != 0:
        raise BenchError(f"{shlex.join(command)} failed on {model}:\n{done.stderr}")
    prompt, decode = json.loads(done.stdout)
    if plugin and "tilefold: multiplies 100%" not in done.stderr:
        raise SystemExit(f"{plugin} did not take all the weights:\n{done.stderr}")
    return {"prompt": round(prompt["avg_ts"], 1), "decode": round(decode["avg_ts"], 1)}


def best(
    commands: list[list[str]], plugin: Path | None, model: Path, threads: int
) -> dict[str, float]:
    """A setting that fails is reported and dropped, unless it is the last. Some builds of llama.cpp
    lack an option, and some crash in their kernels for AMX."""
    runs = []
    for command in list(commands):
        try:
            runs.append(bench(command, plugin, model, threads))
        except BenchError as error:
            commands.remove(command)
            if not commands:
                raise SystemExit(str(error)) from None
            print(f"Left out, since it fails: {shlex.join(command)}", file=sys.stderr)
    return {test: max(run[test] for run in runs) for test in TESTS}


def thread_counts(most: int) -> list[int]:
    """Unlike powers of two, halving meets the counts of all physical cores and of one socket."""
    return [most >> shift for shift in reversed(range(most.bit_length()))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, metavar="RESULTS")
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL.gguf")
    parser.add_argument("--llama-bench", required=True, help="that of scripts/llama's build")
    parser.add_argument("--plugin", type=Path, default=Path("build/plugin/lib/libggml-tilefold.so"))
    parser.add_argument(
        "--stock", action="append", metavar="OPTIONS", help="a setting for llama.cpp alone to try"
    )
    parser.add_argument(
        "--rival", action="append", default=[], metavar="NAME=COMMAND", help="another llama-bench"
    )
    parser.add_argument("--options", default="", help="more for every run of --llama-bench")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--scaling", action="store_true", help="also time fewer threads")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--machine", default=platform.machine(), help="for the chart's caption")
    arguments = parser.parse_args()
    if arguments.threads < 1:
        parser.error("--threads must be at least 1")

    llama_bench = [arguments.llama_bench, *shlex.split(arguments.options)]
    settings = arguments.stock or STOCK_SETTINGS
    engines = {STOCK: [llama_bench + shlex.split(words) for words in settings]}
    for rival in arguments.rival:
        name, _, command = rival.partition("=")
        engines.setdefault(name, []).append(shlex.split(command))
    engines[OURS] = [llama_bench]
    rows = {model.stem: (model, arguments.threads) for model in arguments.models}
    if arguments.scaling:
        counts = thread_counts(arguments.threads)
        rows = {f"{row}, -t {n}": (model, n) for row, (model, _) in rows.items() for n in counts}

    setting = {"machine": arguments.machine, "threads": arguments.threads}
    results: dict[str, Any] = {"setting": setting, "models": {}}
    if arguments.results.exists():
        results = json.loads(arguments.results.read_text())
        if results["setting"] != setting:
            raise SystemExit(f"{arguments.results} was measured with {results['setting']}")
    for _ in range(arguments.rounds):
        for row, (model, threads) in rows.items():
            for name, commands in engines.items():
                speeds = best(commands, arguments.plugin if name == OURS else None, model, threads)
                samples = results["models"].setdefault(row, {}).setdefault(name, {})
                for test in TESTS:
                    samples.setdefault(test, []).append(speeds[test])
            arguments.results.write_text(json.dumps(results) + "\n")
    print(table(results))


if __name__ == "__main__":
    main()
