"""Sends calls on GPU memory to tilefold.cuda, which has operators of the same names."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from tilefold._native import Error
from tilefold._quantized import Quantized

P = ParamSpec("P")
R = TypeVar("R")


def on_gpu(value: object) -> bool:
    """Whether `value` is a CUDA tensor, a Quantized of them, or anything else with `is_cuda`."""
    return getattr(value.data if isinstance(value, Quantized) else value, "is_cuda", False) is True


def gpu_operator(name: str) -> Any:
    """The GPU's function or class of that name."""
    try:
        module = importlib.import_module("tilefold.cuda")
    except ImportError as error:
        raise Error(f"{name}: the data is on a GPU, and this build has no CUDA back end") from error
    if not hasattr(module, name):
        raise Error(f"{name} does not run on a GPU: move its arguments to the CPU")
    return getattr(module, name)


def dispatched(function: Callable[P, R]) -> Callable[P, R]:
    """Runs the GPU's version of `function` when its first argument is on a GPU."""
    first = function.__code__.co_varnames[0]

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        chosen = function
        if on_gpu(args[0] if args else kwargs.get(first)):
            chosen = gpu_operator(function.__name__)
        return chosen(*args, **kwargs)

    return call
