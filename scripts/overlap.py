#!/usr/bin/env python3
"""Runs `tilefold bench-mpi` on two ranks over a link that is about as slow as their arithmetic.

The ranks talk TCP on the loopback device of a new network namespace, which `tc tbf` slows down. A
first run on shared memory finds the rate. Each run has a namespace of its own, which holds nothing
else and ends with it, so the machine's own network is never touched.
Needs Linux, Open MPI, iproute2, and root or user namespaces.

    scripts/overlap.py build/release/bin/tilefold all_to_all_matmul --trace trace.json
"""

import argparse
import json
import os
import subprocess
import sys

MPIRUN = ["mpirun", "-n", "2", "--allow-run-as-root", "--mca", "pml", "ob1"]
SHARED_MEMORY = ["--mca", "btl", "vader,self"]
TCP = ["--mca", "btl", "tcp,self", "--mca", "btl_tcp_if_include", "lo"]


def isolated(bench: list[str], rate: float | None = None) -> list[str]:
    """The command that runs `bench` in a new namespace: at `rate` bit/s, or on shared memory."""
    steps = ["PATH=$PATH:/usr/sbin:/sbin", "ip link set lo up"]
    if rate is not None:
        # The bucket holds two of loopback's packets, and the queue all that TCP has under way.
        steps.append(f"tc qdisc add dev lo root tbf rate {round(rate)}bit burst 132kb limit 32mb")
    unshare = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    shell = ["sh", "-c", " && ".join([*steps, 'exec "$@"']), "sh"]
    return [*unshare, *shell, *MPIRUN, *(SHARED_MEMORY if rate is None else TCP), *bench]


def balanced_rate(bench: list[str]) -> float:
    """The bits per second at which both ranks' data takes as long as the arithmetic."""
    unwanted = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for option in ("--seconds", "--chunks", "--trace", "--svg"):
        unwanted.add_argument(option)
    unwanted.add_argument("--json", action="store_true")
    trial = [*unwanted.parse_known_args(bench)[1], "--json", "--seconds", "1", "--chunks", "0"]
    result = json.loads(subprocess.check_output(isolated(trial)))
    if result["operator"] == "experts":
        model = result["measured"][-1]["model"]
        sent = model["transfer_seconds"] * result["link"]["bytes_per_second"]
        return float(2 * 8 * sent / model["compute_seconds"])
    return float(2 * 8 * result["bytes"] / result["matmul_seconds"])


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    link = parser.add_mutually_exclusive_group()
    link.add_argument("--mbit", type=float, help="the link's rate, instead of a balanced one")
    link.add_argument("--shared-memory", action="store_true", help="use that instead of TCP")
    parser.add_argument("tilefold", help="the path of the tilefold command")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="those of bench-mpi")
    options = parser.parse_args()
    if options.mbit is not None and not 1 <= options.mbit <= 1e6:
        parser.error("--mbit must be from 1 to 1000000")
    bench = [options.tilefold, "bench-mpi", *options.arguments]
    try:
        rate = None
        if not options.shared_memory:
            rate = balanced_rate(bench) if options.mbit is None else options.mbit * 1e6
            print(f"Loopback at {rate / 1e6:.0f} Mbit/s, which both ranks share", file=sys.stderr)
        return subprocess.run(isolated(bench, rate), check=False).returncode
    except subprocess.CalledProcessError as error:
        return error.returncode
    except FileNotFoundError as error:
        print(f"{error.filename} is not installed", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
