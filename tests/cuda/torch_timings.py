"""Times PyTorch on the shapes of timings.cpp, in the same way and with the same lines of output."""

import statistics
import sys
from collections.abc import Callable

import torch

GROUPS, M, N = 8, 4096, 4096
DEPTHS = 768, 2048, 2880, 7168
CALLS_PER_GRAPH = 16


def seconds(call: Callable[[], object]) -> float:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS_PER_GRAPH):
            call()
    times = []
    for _ in range(11):
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        begin.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(begin.elapsed_time(end) * 1e-3 / CALLS_PER_GRAPH)
    return statistics.median(times)


def report(name: str, who: str, rows: int, k: int, call: Callable[[], object]) -> None:
    time = seconds(call)
    print(f"{name}\t{who}\t{time * 1e6:.1f}\t{2e-12 * rows * N * k / time:.0f}\tTOPS", flush=True)


def time_products(k: int) -> None:
    a = torch.randn(GROUPS * M, k, dtype=torch.bfloat16, device="cuda")
    w = torch.randn(GROUPS, N, k, dtype=torch.bfloat16, device="cuda")
    a8, w8 = a[:M].to(torch.float8_e4m3fn), w[0].to(torch.float8_e4m3fn)
    a_scales, w_scales = torch.rand(M, 1, device="cuda"), torch.rand(1, N, device="cuda")
    ends = torch.arange(1, GROUPS + 1, dtype=torch.int32, device="cuda") * M
    report(
        f"dense {M} x {N} x {k}",
        "torch._scaled_mm FP8",
        M,
        k,
        lambda: torch._scaled_mm(
            a8, w8.T, a_scales, w_scales, out_dtype=torch.bfloat16, use_fast_accum=True
        ),
    )
    report(
        f"grouped {GROUPS} x {M} x {N} x {k}",
        "torch._grouped_mm bfloat16",
        GROUPS * M,
        k,
        lambda: torch._grouped_mm(a, w.mT, offs=ends),
    )


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU")
    for depth in DEPTHS:
        time_products(depth)
