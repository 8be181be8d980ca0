"""Gives modules that stay PyTorch's the same bits in any batch. Their parameters stay as they are.

PyTorch's matmul sums in an order that depends on the shape. Its activations round the last values
of a tensor, and of each thread's share, differently from the rest.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import tilefold
from tilefold.torch import _direct
from tilefold.transformers import _recurrent

#: Takes the arguments of one of PyTorch's functions, and returns None if it cannot stand in for it.
StandIn: TypeAlias = Callable[..., Any]


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    suits = (
        _direct.holds_floats(input)
        and _direct.holds_floats(weight)
        and weight.dtype == input.dtype
        and weight.ndim == 2
        and input.shape[-1:] == weight.shape[1:] != (0,)
        and (bias is None or (_direct.holds_floats(bias) and bias.shape == weight.shape[:1]))
        and not torch.is_autocast_enabled("cpu")
    )
    return _direct.float_linear(input, weight, bias) if suits else None


def _matmul(input: Tensor, other: Tensor, out: None = None) -> Tensor | None:
    """Only `x @ weight.T`, whose rows of weights are contiguous."""
    suits = out is None and other.ndim == 2 and other.stride(0) == 1
    return _linear(input, other.T) if suits else None


def _pointwise(function: str, input: Tensor, inplace: bool = False, out: None = None) -> Any:
    suits = _direct.holds_floats(input) and input.ndim > 0 and not inplace and out is None
    return _direct.pointwise(function, input) if suits else None


def _gelu(input: Tensor, approximate: str = "none", out: None = None) -> Any:
    return _pointwise("gelu_tanh" if approximate == "tanh" else "gelu", input, out=out)


def _softplus(input: Tensor, beta: float = 1, threshold: float = 20) -> Any:
    return _pointwise("softplus", input) if beta == 1 and threshold >= 20 else None


_STAND_INS_OF_TORCH: dict[Any, StandIn] = {
    functional.linear: _linear,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
    **dict.fromkeys((torch.sigmoid, Tensor.sigmoid), functools.partial(_pointwise, "sigmoid")),
    functional.silu: functools.partial(_pointwise, "silu"),
    functional.gelu: _gelu,
    functional.softplus: _softplus,
    functional.conv1d: _recurrent.convolve,
}


def stand_in_for(function: Any) -> StandIn | None:
    return _STAND_INS_OF_TORCH.get(function) or getattr(function, "stand_in", None)


def _with_values(theirs: Any, ours: Any) -> Any:
    """Our values in PyTorch's result, which keeps its way back for gradients."""
    if isinstance(theirs, tuple):
        return tuple(map(_with_values, theirs, ours))
    if theirs is not None:
        theirs.data.copy_(ours)
    return theirs


class _StandIns(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if rewrite := getattr(func, "rewrite", None):
            with self:
                if (result := rewrite(*args, **kwargs)) is not None:
                    return result
        stand_in = stand_in_for(func)
        ours = None if stand_in is None else stand_in(*args, **kwargs)
        if ours is not None and not torch.is_grad_enabled():
            return ours
        theirs = func(*args, **kwargs)
        return theirs if ours is None else _with_values(theirs, ours)


_STAND_INS = _StandIns()


def _forward_with_stand_ins(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if _direct.is_traced():
        return forward(*args, **kwargs)
    with _STAND_INS:
        return forward(*args, **kwargs)


def _forward_of_norm(
    forward: Any, shift: float, epsilon: float, /, *args: Any, **kwargs: Any
) -> Any:
    if _direct.is_traced() or kwargs or len(args) != 1:
        return forward(*args, **kwargs)
    (x,), weight = args, forward.__self__.weight
    if not (_direct.holds_floats(x) and _direct.holds_floats(weight) and x.dtype == weight.dtype):
        return forward(x)
    ours = _direct.rms_norm(x, weight, shift, epsilon)
    return _with_values(forward(x), ours) if torch.is_grad_enabled() else ours


def _forward_of_gated_norm(forward: Any, epsilon: float, /, *args: Any, **kwargs: Any) -> Any:
    suits = not (_direct.is_traced() or kwargs) and len(args) == 2
    if not (suits and all(map(_direct.holds_floats, args)) and args[0].shape == args[1].shape):
        return forward(*args, **kwargs)
    x, gains, gate = args[0].detach(), forward.__self__.weight.detach(), args[1].detach()
    ours = tilefold.gated_rms_norm(x, gains, gate, epsilon, threads=torch.get_num_threads())
    return _with_values(forward(*args), ours) if torch.is_grad_enabled() else ours


def _wrap(module: nn.Module, wrapper: Callable[..., Any], *arguments: float) -> None:
    """A partial of a bound method, which `copy.deepcopy` binds to the copy of the module."""
    if getattr(module.forward, "func", None) is not wrapper:
        forward = functools.partial(wrapper, module.forward, *arguments)
        # transformers reads the signature of `forward`.
        module.forward = functools.update_wrapper(forward, module.forward, assigned=(), updated=())


def use_stand_ins(module: nn.Module) -> None:
    """From now on, stand-ins take the place of PyTorch's functions while `module` runs."""
    _wrap(module, _forward_with_stand_ins)


def fuse_norm(module: nn.Module) -> None:
    """Makes one call of the seven that an RMS norm takes, if its values show it to be one."""
    weight = getattr(module, "weight", None)
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not (
        type(module).__name__.endswith(("RMSNorm", "RMSNormGated"))
        and "forward" not in vars(module)
        and isinstance(weight, nn.Parameter)
        and weight.ndim == 1
        and isinstance(epsilon, float)
    ):
        return
    random = torch.Generator().manual_seed(0)
    values = torch.randn(3, len(weight), generator=random, dtype=torch.float32, device="cpu")
    # The second row is small enough for epsilon to show.
    x, gains = torch.stack([values[0] + 1, values[1] * epsilon**0.5]), values[2]
    inputs = (x, values[1:]) if type(module).__name__.endswith("Gated") else (x,)
    try:
        wanted = torch.func.functional_call(module, {"weight": gains}, inputs)
    except (TypeError, RuntimeError):  # It takes other arguments, or other shapes.
        return

    def is_wanted(ours: Tensor) -> bool:
        return wanted.shape == ours.shape and torch.allclose(ours, wanted.float(), 1e-4, 1e-5)

    if len(inputs) == 2:
        if is_wanted(tilefold.gated_rms_norm(x, gains, inputs[1], epsilon)):
            _wrap(module, _forward_of_gated_norm, epsilon)
        return
    for shift in (0.0, 1.0):
        if is_wanted(_direct.rms_norm(x, gains, shift, epsilon)):
            _wrap(module, _forward_of_norm, shift, epsilon)
