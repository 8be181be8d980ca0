"""npu_quant_matmul beside golden references in NumPy. Each starts from the same int8 operands."""

import argparse
import functools

import numpy as np
import torch
from common import best_seconds, print_header, print_row
from torch import Tensor

from tilefold import npu


def with_numpy(x: Tensor, w: Tensor, scale: Tensor, token: Tensor, sum_type: str) -> Tensor:
    """Both int32 and float64 give exact sums, but only float64 reaches the BLAS."""
    sums = x.numpy().astype(sum_type) @ w.numpy().astype(sum_type)
    return (torch.from_numpy(sums.astype(np.float32)) * scale * token[:, None]).bfloat16()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[16, 128])
    parser.add_argument("--n", type=int, default=4096)
    parser.add_argument("--k", type=int, default=1024)
    parser.add_argument("--seconds", type=float, default=0.5, help="to repeat each call for")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    w = torch.randint(-128, 128, (arguments.k, arguments.n), dtype=torch.int8)
    scale = torch.rand(arguments.n)
    print_header("M", "Tilefold, ms", "NumPy float64, ms", "NumPy int32, ms", "Same bits")
    for rows in arguments.rows:
        x = torch.randint(-128, 128, (rows, arguments.k), dtype=torch.int8)
        token = torch.rand(rows)
        ours = functools.partial(
            npu.npu_quant_matmul, x, w, scale, pertoken_scale=token, output_dtype=torch.bfloat16
        )
        theirs = [functools.partial(with_numpy, x, w, scale, token, t) for t in ("f8", "i4")]
        times = best_seconds([ours, *theirs], arguments.seconds)
        print_row([rows, *(f"{t * 1e3:.1f}" for t in times), torch.equal(ours(), theirs[0]())])


if __name__ == "__main__":
    main()
