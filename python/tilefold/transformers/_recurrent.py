"""Stand-ins for the delta rule, the Mamba-2 scan and their convolution.

Models reach the first two as globals of their source files. There they are made to answer to
function modes, as PyTorch's own functions do, so only the modules that use stand-ins get ours.
"""

import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function

import tilefold
from tilefold.torch import _direct


def _are_floats(*tensors: Tensor | None) -> bool:
    return all(each is None or _direct.holds_floats(each) for each in tensors)


def _values(*tensors: Tensor | None) -> Any:
    return (None if each is None else each.detach() for each in tensors)


def _own_state(given: Tensor | None, shape: tuple[int, ...]) -> Tensor:
    state = torch.zeros(shape, dtype=torch.float32, device="cpu")
    return state if given is None else state.copy_(given.detach())


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: object,
) -> tuple[Tensor, Tensor | None] | None:
    if not _are_floats(query, key, value, g, beta, initial_state):
        return None
    # transformers has the state transposed. Its cache takes over the strides of our first result.
    batch, heads, rows = len(value), *value.shape[2:]
    given = None if initial_state is None else initial_state.mT
    state = _own_state(given, (batch, heads, rows, key.shape[-1]))
    out = tilefold.gated_delta_rule(
        *_values(query, key, value, g, beta),
        state=state,
        norm_epsilon=1e-6 if use_qk_l2norm_in_kernel else None,
        out=query.new_empty(value.shape),
        threads=torch.get_num_threads(),
    )
    return out, state.mT if output_final_state else None


def _scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int = 0,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **_: object,
) -> Any:
    if not _are_floats(hidden_states, dt, A, B, C, D, dt_bias, initial_states):
        return None
    state = _own_state(initial_states, (len(dt), *hidden_states.shape[2:], B.shape[-1]))
    skip, step_bias = _values(D, dt_bias)
    out = tilefold.mamba2_scan(
        *_values(hidden_states, dt, A, B, C),
        state=state,
        step_bias=step_bias,
        skip=skip,
        softplus=dt_softplus,
        step_limits=dt_limit,
        out=state.new_empty(hidden_states.shape),
        threads=torch.get_num_threads(),
    )
    return (out, state) if return_final_states else out


def _as_scan(
    scan: Callable[..., Any],
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **_: object,
) -> Tensor | None:
    """One token's update, whose arguments repeat each head's numbers, as a call of `scan`."""
    repeated = [each for each in (dt, A[..., 0], A, D, dt_bias) if each is not None]
    if z is not None or any(each.stride(-1) != 0 and each.shape[-1] > 1 for each in repeated):
        return None
    out, new_state = scan(
        hidden_states[:, None],
        dt[:, None, :, 0],
        A[:, 0, 0],
        B[:, None],
        C[:, None],
        chunk_size=1,
        D=None if D is None else D[:, 0],
        dt_bias=None if dt_bias is None else dt_bias[:, 0],
        initial_states=state.clone() if torch.is_grad_enabled() else state,
        dt_softplus=dt_softplus,
        return_final_states=True,
    )
    state.copy_(new_state)
    result: Tensor = out[:, 0]
    return result


def convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    """`conv1d` in each channel by itself."""
    padding = padding[0] if isinstance(padding, tuple | list) else padding
    suits = (
        _are_floats(input, weight, bias)
        and input.ndim == 3
        and weight.shape[:2] == (groups, 1) == (input.shape[1], 1)
        and all(each in (1, (1,), [1]) for each in (stride, dilation))
        and isinstance(padding, int)
        and input.shape[2] + 2 * padding >= weight.shape[2]
    )
    if not suits:
        return None
    rows, earlier = functional.pad(input.detach().mT, (0, 0, padding, padding)), weight.shape[2] - 1
    out = tilefold.causal_convolution(
        rows[:, earlier:],
        *_values(weight[:, 0], bias),
        state=rows[:, :earlier].mT.clone(),
        threads=torch.get_num_threads(),
    )
    result: Tensor = out.mT
    return result


#: By the name of the global that each stands in for.
_STAND_INS: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": _delta_rule,
    "torch_recurrent_gated_delta_rule": _delta_rule,
    "mamba2_chunk_scan": _scan,
}


def _make_overridable(source: object, name: str, **attributes: Callable[..., Any]) -> None:
    theirs = getattr(source, name, None)
    if theirs is None or attributes.keys() <= vars(theirs).keys():
        return

    @functools.wraps(theirs)
    def function(*args: Any, **kwargs: Any) -> Any:
        if has_torch_function(args[:1]):
            return handle_torch_function(function, args[:1], *args, **kwargs)
        return theirs(*args, **kwargs)

    vars(function).update(attributes)
    setattr(source, name, function)


def make_overridable(model: nn.Module) -> None:
    """Gives each function a `stand_in`, or a `rewrite` in terms of functions that have one."""
    for source in {sys.modules.get(type(each).__module__) for each in model.modules()}:
        for name, stand_in in _STAND_INS.items():
            _make_overridable(source, name, stand_in=stand_in)
        if scan := getattr(source, "mamba2_chunk_scan", None):
            rewrite = functools.partial(_as_scan, scan)
            _make_overridable(source, "mamba2_selective_state_update", rewrite=rewrite)


def uneven_limits(model: nn.Module) -> Iterator[str]:
    """transformers clamps the scan's steps in a prompt, but not in a single token."""
    for module in model.modules():
        least, most = getattr(module, "time_step_limit", None) or (0, math.inf)
        if least > 0 or most < math.inf:
            yield f"time_step_limit in {type(module).__name__}"
