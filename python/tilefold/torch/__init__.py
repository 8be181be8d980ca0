"""Tilefold in PyTorch, for inference: drop-in modules, and the custom operators behind them.

    layer = tilefold.torch.Linear.from_float(model.proj, "mxfp4")

Importing this module defines `torch.ops.tilefold`. All of it works under
`torch.compile(fullgraph=True)` and runs on `torch.get_num_threads()` threads.
"""

from tilefold.torch._modules import Experts, Linear
from tilefold.torch._ops import handle

__all__ = ["Experts", "Linear", "handle"]
