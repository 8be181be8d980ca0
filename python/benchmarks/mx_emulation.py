"""MX x MX matmul beside torchao's emulation. Both start from quantized operands."""

import argparse
import functools

import torch
from common import best_seconds, print_header, print_row
from torchao.prototype.mx_formats.mx_tensor import MXTensor

import tilefold

ELEMENTS = {"mxfp4": torch.float4_e2m1fn_x2, "mxfp8_e4m3": torch.float8_e4m3fn}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 128, 1024])
    parser.add_argument("--size", type=int, default=4096, help="N and K")
    parser.add_argument("--seconds", type=float, default=0.7, help="to repeat each call for")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    weights = torch.randn(arguments.size, arguments.size)
    print_header("Format", "M", "Tilefold, ms", "torchao, ms", "Ratio", "Difference")
    for format, element in ELEMENTS.items():
        our_w = tilefold.pack(tilefold.quantize(weights, format))
        their_w = MXTensor.to_mx(weights, element)
        for rows in arguments.rows:
            x = torch.randn(rows, arguments.size)
            ours = functools.partial(tilefold.matmul, tilefold.quantize(x, format), our_w)
            theirs = functools.partial(torch.mm, MXTensor.to_mx(x, element), their_w.t())
            wanted = theirs()
            difference = (ours() - wanted).abs().max() / wanted.abs().max()
            times = best_seconds([ours, theirs], arguments.seconds)
            ratio = f"{times[1] / times[0]:.1f}"
            print_row(
                [format, rows, *(f"{t * 1e3:.2f}" for t in times), ratio, f"{difference:.1e}"]
            )


if __name__ == "__main__":
    main()
