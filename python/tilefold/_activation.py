"""Activations and their parameters."""

import dataclasses
import functools

import numpy as np

from tilefold import _native
from tilefold._native import Error


@dataclasses.dataclass(frozen=True)
class Activation:
    """An activation with its parameters. Where those are the defaults, the name alone will do.

    `name` is `relu`, `gelu`, `gelu_tanh`, `silu` or `relu2`, or one of the gated `swiglu`, `geglu`,
    `geglu_tanh`, `swiglu_capped` and `swiglu_clamped`, which halve the columns. The last computes
    `g * sigmoid(alpha * g) * (u + shift)` with `g = min(gate, limit)` and `u = clamp(up, ±limit)`.
    The defaults are those of gpt-oss. `swiglu_capped` is `min(silu(gate), limit) * u`.
    """

    name: str
    alpha: float = 1.702
    limit: float = 7.0
    shift: float = 1.0

    def __post_init__(self) -> None:
        _lowered(self)

    @property
    def is_gated(self) -> bool:
        """Whether it takes a gate and an up column for each column of its result."""
        return _lowered(self).is_gated


def as_activation(activation: str | Activation | None) -> Activation:
    """What a caller may pass as `activation=`, in its full form."""
    if isinstance(activation, Activation):
        return activation
    if activation is None or isinstance(activation, str):
        return _named("none" if activation is None else activation)
    raise Error(f"activation must be a name or a tilefold.Activation, not {activation!r}")


def lower(activation: str | Activation | None) -> _native.Activation:
    """What a caller may pass as `activation=`, for C++."""
    return _lowered(as_activation(activation))


def lift(activation: _native.Activation) -> Activation:
    """The reverse of `lower`, with the shortest decimals that give the same float32."""
    parameters = (activation.alpha, activation.limit, activation.shift)
    return Activation(activation.name, *(float(str(np.float32(each))) for each in parameters))


_named = functools.cache(Activation)


@functools.lru_cache(maxsize=64)
def _lowered(activation: Activation) -> _native.Activation:
    return _native.Activation(*dataclasses.astuple(activation))
