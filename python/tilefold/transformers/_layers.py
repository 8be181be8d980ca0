"""Recognizes the layers of a transformers model."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

import tilefold

# A small change in these layers' results sends a token to other experts.
_ROUTER_NAMES = frozenset({"gate", "router", "shared_expert_gate"})


def is_experts(module: nn.Module) -> bool:
    """Whether `module` has transformers' common interface for expert layers."""
    return all(hasattr(module, flag) for flag in ("has_gate", "has_bias", "is_transposed"))


def is_linear(module: nn.Module) -> bool:
    """Subclasses are left alone, since they may compute something else."""
    return type(module) in (nn.Linear, Conv1D)


def is_router(name: str) -> bool:
    """Whether the module of that name chooses experts, or is part of one that does."""
    return not _ROUTER_NAMES.isdisjoint(name.split("."))


def linear_weights(module: Any) -> Tensor:
    """`[N, K]`."""
    weights: Tensor = module.weight.T if isinstance(module, Conv1D) else module.weight
    return weights


class ExpertLayer(NamedTuple):
    """An expert layer in the terms of `tilefold.torch.Experts.from_float`."""

    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    activation: tilefold.Activation
    gated: str


def read_experts(name: str, module: Any) -> ExpertLayer:
    """Raises an Error if Tilefold cannot compute the same. The weights are not read."""
    first = "gate_up_proj" if module.has_gate else "up_proj"
    gate_up, down = getattr(module, first), module.down_proj
    if module.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    gated = "halves" if getattr(module, "is_concatenated", True) else "interleaved"
    activation = _find_activation(module, down.shape[-1], gated)
    if activation is None or getattr(module, "has_post_expert_norm", False):
        step = "activation" if activation is None else "norm after each expert"
        raise tilefold.Error(
            f"Tilefold does not have the {step} of {name} ({type(module).__name__}). "
            "skip=['experts'] leaves such layers to transformers"
        )
    gate_up_bias = getattr(module, f"{first}_bias") if module.has_bias else None
    down_bias = module.down_proj_bias if module.has_bias else None
    return ExpertLayer(gate_up, down, gate_up_bias, down_bias, activation, gated)


def _candidates(module: Any) -> Iterator[tilefold.Activation]:
    names = ("swiglu", "geglu", "geglu_tanh")
    yield from map(
        tilefold.Activation, names if module.has_gate else ("silu", "gelu", "gelu_tanh", "relu")
    )
    for prefix in ("", "swiglu_"):
        alpha, limit = getattr(module, f"{prefix}alpha", 1), getattr(module, f"{prefix}limit", None)
        if module.has_gate and isinstance(alpha, int | float) and isinstance(limit, int | float):
            for shift in (1, 0):
                yield tilefold.Activation("swiglu_clamped", alpha, limit, shift)


def _find_activation(module: Any, width: int, gated: str) -> tilefold.Activation | None:
    """Finds it by its values, since models override the gate in ways that no name reveals."""
    with torch.device("cpu"), torch.no_grad():
        # From a hundredth to ten thousand in both signs, so that any clamp shows.
        count = width * (1 + 512 // width)
        magnitudes = torch.logspace(-2, 4, count, dtype=torch.float32)
        gate = torch.cat([magnitudes, -magnitudes]).reshape(-1, width)
        up = gate.flatten()[torch.arange(2 * count) * 97 % (2 * count)].reshape(-1, width)
        inputs = torch.stack([gate, up] if module.has_gate else [gate], dim=-1)
        identity = tilefold.pack(torch.eye(inputs.shape[-1], dtype=torch.float32))
        if module.has_gate:
            wanted = module._apply_gate(
                (inputs.mT if gated == "halves" else inputs).flatten(1).clone()
            )
        else:
            wanted = module.act_fn(gate.clone())
        tolerance = 1e-5 * (1 + inputs.abs()).prod(dim=-1)
        for candidate in _candidates(module):
            values = tilefold.matmul(inputs, identity, activation=candidate).squeeze(-1)
            if wanted.shape == values.shape and ((values - wanted).abs() <= tolerance).all():
                return candidate
    return None
