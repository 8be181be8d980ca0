"""Makes one call of the sixteen that rotating float32 queries and keys takes, with the same bits.

Models reach that function as a global of their source file, so it is replaced there. Other models
from that file get it too, and notice nothing but the time.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tilefold.torch import _direct

_NAME = "apply_rotary_pos_emb"


def _rotate(theirs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    suits = (
        _direct.is_unobserved()
        and len(args) == 4
        and not kwargs
        and all(map(_direct.holds_floats, args))
        and args[0].dtype == torch.float32
    )
    return (suits and _direct.rotate_halves(*args)) or theirs(*args, **kwargs)


def _gives_our_bits(function: Callable[..., Any]) -> bool:
    random = torch.Generator().manual_seed(0)
    shapes = (2, 4, 3, 24), (2, 2, 3, 24), (2, 3, 24), (2, 3, 24)
    arguments: list[Tensor] = [
        torch.randn(each, generator=random, dtype=torch.float32, device="cpu") for each in shapes
    ]
    try:
        pairs = zip(function(*arguments), _direct.rotate_halves(*arguments) or (), strict=True)
        return all(torch.equal(*each) for each in pairs)
    except (TypeError, ValueError, IndexError, RuntimeError):  # It takes other arguments or shapes.
        return False


def fuse_rotations(model: nn.Module) -> None:
    for source in {sys.modules.get(type(each).__module__) for each in model.modules()}:
        theirs = getattr(source, _NAME, None)
        if theirs and getattr(theirs, "func", None) is not _rotate and _gives_our_bits(theirs):
            setattr(source, _NAME, functools.partial(_rotate, theirs))
