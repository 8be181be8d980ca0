"""Records a model's decode steps in llama-bench, and says what would limit them on many cores.

For the count of threads that this machine runs, it measures the share of a step in which no phase
is open, so that only one thread can work. For each larger count, one thread runs the tasks that
were planned for that many workers, and the step is replayed on paper: a phase takes as long as its
longest task, plus the cost of a meeting. docs/threads.md says what the replay leaves out.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

STEPS = 24


@dataclass
class Step:
    """Times are in microseconds."""

    time: float = 0
    # The part of it that llama.cpp spends between graphs.
    outside: float = 0
    # For each call of the Program, its phases as (begin, end), and the times of their tasks.
    phases: dict[int, list[tuple[float, float]]] = field(default_factory=lambda: defaultdict(list))
    tasks: dict[tuple[int, int, int], float] = field(default_factory=dict)

    def meetings(self) -> int:
        return sum(map(len, self.phases.values()))

    def serial_time(self) -> float:
        """Phases of independent calls may overlap."""
        time, reached = self.time, 0.0
        for begin, end in sorted(phase for call in self.phases.values() for phase in call):
            time -= max(0, end - max(begin, reached))
            reached = max(reached, end)
        return time


def read_steps(trace: str) -> list[Step]:
    """A step runs from the end of one graph with phases to the end of the next, so it includes what
    llama.cpp does between them, but not the writing of the trace."""
    steps = [Step()]
    written = 0.0
    for line in trace.splitlines():
        kind, worker, call, _, *times = line.split("\t")
        begin, end = (int(time) / 1000 for time in times)
        step = steps[-1]
        if kind == "task":
            step.tasks[int(call), len(step.phases[int(call)]), int(worker)] = end - begin
        elif kind == "phase":
            step.phases[int(call)].append((begin, end))
        elif kind == "graph":
            step.outside += begin - written
        elif kind == "write":
            step.time += begin - written
            written = end
            if step.phases:
                steps.append(Step())
    return steps[1:-1]


def replay(
    timed: list[Step], planned: list[Step], workers: int, meeting: float, deeper: float = 1
) -> str:
    """The tasks are those that were `planned` for so many workers. The serial code takes as long as
    it did in the steps that were `timed` on real threads. Medians remove the machine's noise.
    A model so many times `deeper` has that many of these graphs for one pause of llama.cpp's."""
    phases: dict[tuple[int, int], list[float]] = defaultdict(list)
    for key in planned[-1].tasks:
        phases[key[:2]].append(statistics.median(s.tasks[key] for s in planned if key in s.tasks))
    serial = statistics.median(step.serial_time() for step in timed)
    outside = statistics.median(step.outside for step in timed)
    serial, outside = serial - outside + outside / deeper, outside / deeper
    time = serial + sum(max(tasks) + meeting for tasks in phases.values())
    work = (serial + sum(map(sum, phases.values()))) / workers
    uneven = sum(max(tasks) - sum(tasks) / workers for tasks in phases.values())
    idle = (workers - 1) / workers
    return (
        f"{work / time:.0%} working; waiting {outside * idle / time:.0%} for llama.cpp, "
        f"{(serial - outside) * idle / time:.0%} for other serial code, {uneven / time:.0%} for "
        f"longer tasks, and {len(phases) * meeting / time:.0%} in {len(phases)} meetings"
    )


def record(command: list[str], plugin: Path, threads: int, workers: int | None) -> list[Step]:
    with tempfile.NamedTemporaryFile("r") as trace:
        variables = {"GGML_BACKEND_PATH": str(plugin.resolve()), "TILEFOLD_LLAMA_TRACE": trace.name}
        if workers:
            variables["TILEFOLD_LLAMA_TRACE_WORKERS"] = str(workers)
        options = ["-t", str(threads), "-p", "0", "-n", str(STEPS + 8), "-r", "1"]
        done = subprocess.run(
            command + options, env=os.environ | variables, capture_output=True, text=True
        )
        steps = read_steps(trace.read())[-STEPS:]
    if done.returncode != 0 or not steps:
        raise SystemExit(f"No step was recorded:\n{done.stderr}")
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL.gguf")
    parser.add_argument("--llama-bench", required=True)
    parser.add_argument("--plugin", type=Path, default=Path("build/plugin/lib/libggml-tilefold.so"))
    parser.add_argument("--threads", type=int, default=max(2, len(os.sched_getaffinity(0))))
    parser.add_argument("--depth", default="0", help="the tokens that are already in the cache")
    parser.add_argument(
        "--replay",
        nargs="*",
        default=["16=1.5", "96=5"],
        metavar="WORKERS=MICROSECONDS",
        help="each count of workers, and what one of their meetings costs",
    )
    parser.add_argument(
        "--deeper",
        type=float,
        metavar="TIMES",
        help="also replay a model with so many times the layers and the head of the file",
    )
    arguments = parser.parse_args()
    for model in arguments.models:
        command = [arguments.llama_bench, "-m", str(model), "-d", arguments.depth]
        timed = record(command, arguments.plugin, arguments.threads, None)
        share = statistics.median(step.serial_time() / step.time for step in timed)
        outside = statistics.median(step.outside / step.time for step in timed)
        print(
            f"{model.stem}, timed on {arguments.threads} threads: {timed[-1].meetings()} meetings, "
            f"{share:.1%} on one thread, of which {outside:.1%} is llama.cpp between graphs"
        )
        for setting in arguments.replay:
            workers, meeting = setting.split("=")
            planned = record(command, arguments.plugin, 1, int(workers))
            shares = replay(timed, planned, int(workers), float(meeting))
            print(f"{model.stem}, replayed for {workers} workers: {shares}")
            if arguments.deeper:
                shares = replay(timed, planned, int(workers), float(meeting), arguments.deeper)
                print(f"{model.stem}, the same {arguments.deeper:g} times as deep: {shares}")


if __name__ == "__main__":
    main()
