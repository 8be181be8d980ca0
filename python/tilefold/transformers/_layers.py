"""Recognizes the layers of a transformers model, and makes the modules that replace them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

import tilefold
import tilefold.torch
from tilefold import PackedWeights
from tilefold.transformers import _modules
from tilefold.transformers._modules import Inputs

# A small change in these layers' results sends a token to other experts.
_ROUTER_NAMES = frozenset({"gate", "router", "shared_expert_gate"})
_EXPERTS_INTERFACE = ("has_gate", "has_bias", "is_transposed", "down_proj")


class Matrix(NamedTuple):
    """The weights of one of a layer's multiplications."""

    #: The layer's parameter that holds them, or None if no single one does.
    parameter: str | None
    #: Gives them as `[N, K]` or `[E, N, K]`.
    floats: Callable[[], Tensor]
    #: Whether the parameter has N last.
    transposed: bool = False
    gated: str | None = None
    #: If given, the parameter's rows are those of so many matrices, one below the other.
    stack: int | None = None


class Layer(NamedTuple):
    """A module that Tilefold can replace."""

    has_experts: bool
    matrices: Sequence[Matrix]
    #: Makes the new module from the packed matrices, and from the old one's other parameters.
    build: Callable[[Sequence[PackedWeights], Inputs], nn.Module]
    #: Whether it stays as it is if its weights are floats.
    only_if_quantized: bool = False


def is_experts(module: nn.Module) -> bool:
    """Whether `module` has transformers' common interface for expert layers."""
    return all(hasattr(module, flag) for flag in _EXPERTS_INTERFACE)


def is_linear(module: nn.Module) -> bool:
    """Subclasses are left alone, since they may compute something else."""
    return type(module) in (nn.Linear, Conv1D)


def is_router(name: str) -> bool:
    """Whether the module of that name chooses experts, or is part of one that does."""
    return not _ROUTER_NAMES.isdisjoint(name.split("."))


def recognize(module: Any) -> Layer | None:
    """None if Tilefold has nothing for it. The weights are not read."""
    if is_linear(module):
        return _linear(module)
    if is_experts(module):
        return _experts(module)
    other = _OTHER_LAYERS.get(type(module).__name__)
    # A model's own code may use one of these names for something else.
    return other(module) if other and type(module).__module__.startswith("transformers.") else None


def _matrix(module: Any, name: str, transposed: bool, gated: str | None = None) -> Matrix:
    def floats() -> Tensor:
        weights: Tensor = getattr(module, name)
        return weights.mT if transposed else weights

    return Matrix(name, floats, transposed, gated)


def _linear(module: Any) -> Layer:
    def build(packed: Sequence[PackedWeights], inputs: Inputs) -> nn.Module:
        return tilefold.torch.Linear(packed[0], module.bias, dtype=module.weight.dtype, **inputs)

    return Layer(False, [_matrix(module, "weight", isinstance(module, Conv1D))], build)


def _experts(module: Any) -> Layer:
    first = "gate_up_proj" if module.has_gate else "up_proj"
    width = module.down_proj.shape[-2 if module.is_transposed else -1]
    gated = "halves" if getattr(module, "is_concatenated", True) else "interleaved"
    activation = None
    if not getattr(module, "has_post_expert_norm", False):
        function = module._apply_gate if module.has_gate else module.act_fn
        activation = _find_activation(module, function, width, gated if module.has_gate else None)

    def build(packed: Sequence[PackedWeights], inputs: Inputs) -> nn.Module:
        names = (f"{first}_bias", "down_proj_bias")
        if activation is not None:
            biases = [getattr(module, name) if module.has_bias else None for name in names]
            layer = tilefold.Experts(packed[0], packed[1], activation, *biases, **inputs)
            return tilefold.torch.Experts(layer)
        delattr(module, first)
        del module.down_proj
        return _modules.StagedExperts(packed, names if module.has_bias else (), module, inputs)

    fused = gated if activation is not None and module.has_gate else None
    transposed = module.is_transposed
    matrices = [_matrix(module, first, transposed, fused), _matrix(module, "down_proj", transposed)]
    return Layer(True, matrices, build)


def _gated_layer(
    module: Any,
    function: Callable[[Tensor], Tensor],
    matrices: Sequence[Matrix],
    wrap: Callable[[tilefold.Experts], nn.Module],
) -> Layer | None:
    """For experts that compute `function(gate) * up`, without biases, in two or three matrices."""

    def apply_gate(both: Tensor) -> Tensor:
        gate, up = both.chunk(2, dim=-1)
        return function(gate) * up

    activation = _find_activation(module, apply_gate, 16, "halves")
    if activation is None:
        return None

    def build(packed: Sequence[PackedWeights], inputs: Inputs) -> nn.Module:
        gate_up = tilefold.join(packed[0], packed[1]) if len(packed) == 3 else packed[0]
        return wrap(tilefold.Experts(gate_up, packed[-1], activation, **inputs))

    return Layer(True, matrices, build)


def _llama4(module: Any) -> Layer | None:
    matrices = [_matrix(module, "gate_up_proj", True, "halves"), _matrix(module, "down_proj", True)]
    return _gated_layer(module, module.act_fn, matrices, _modules.ExpertsOfCopies)


def _dbrx(module: Any) -> Layer | None:
    def stack(name: str) -> Tensor:
        weights: Tensor = getattr(module.mlp, name)
        return weights.reshape(module.num_experts, -1, weights.shape[-1])

    matrices = [
        Matrix(None, lambda: torch.cat([stack("w1"), stack("v1")], dim=1), gated="halves"),
        Matrix(None, lambda: stack("w2").mT),
    ]
    return _gated_layer(module, module.mlp.activation_fn, matrices, _modules.ExpertsOfFlatRouting)


def _inkling_shared(module: Any) -> Layer | None:
    matrices = [_matrix(module, f"{part}_proj", False) for part in ("gate", "up", "down")]
    return _gated_layer(module, module.act_fn, matrices, _modules.ExpertsForAll)


def _jetmoe(module: Any) -> Layer:
    return Layer(True, [_matrix(module, "weight", False)], _modules.GroupedLinear)


def _block_diagonal(module: Any) -> Layer:
    def floats() -> Tensor:
        weights: Tensor = module.weight
        return weights.view(module.n_groups, -1, weights.shape[-1])

    matrix = Matrix("weight", floats, stack=module.n_groups)
    return Layer(False, [matrix], _modules.BlockDiagonal, only_if_quantized=True)


_OTHER_LAYERS: dict[str, Callable[[Any], Layer | None]] = {
    "DeepseekV4GroupedLinear": _block_diagonal,
    "DbrxExperts": _dbrx,
    "InklingSharedExperts": _inkling_shared,
    "JetMoeParallelExperts": _jetmoe,
    "Llama4TextExperts": _llama4,
}


def _candidates(module: Any, gated: bool) -> Iterator[tilefold.Activation]:
    if not gated:
        yield from map(tilefold.Activation, ("silu", "gelu", "gelu_tanh", "relu", "relu2"))
        return
    yield from map(tilefold.Activation, ("swiglu", "geglu", "geglu_tanh"))
    for prefix in ("", "swiglu_"):
        alpha, limit = getattr(module, f"{prefix}alpha", 1), getattr(module, f"{prefix}limit", None)
        if isinstance(alpha, int | float) and isinstance(limit, int | float):
            for shift in (1, 0):
                yield tilefold.Activation("swiglu_clamped", alpha, limit, shift)
            yield tilefold.Activation("swiglu_capped", limit=limit)


def _find_activation(
    module: Any, function: Callable[[Tensor], Tensor], width: int, gated: str | None
) -> tilefold.Activation | None:
    """Finds it by its values, since models override the gate in ways that no name reveals."""
    parts = [each for name, each in module.named_modules() if "act" in name]
    if any(True for each in parts for _ in each.parameters()):
        return None  # It is learnt, and may not have been loaded yet.
    with torch.device("cpu"), torch.no_grad():
        # From a hundredth to ten thousand in both signs, so that any clamp shows.
        count = width * (1 + 512 // width)
        magnitudes = torch.logspace(-2, 4, count, dtype=torch.float32)
        gate = torch.cat([magnitudes, -magnitudes]).reshape(-1, width)
        up = gate.flatten()[torch.arange(2 * count) * 97 % (2 * count)].reshape(-1, width)
        inputs = torch.stack([gate, up] if gated else [gate], dim=-1)
        identity = tilefold.pack(torch.eye(inputs.shape[-1], dtype=torch.float32))
        wanted = function((inputs.mT if gated == "halves" else inputs).flatten(1).clone())
        tolerance = 1e-5 * (1 + inputs.abs()).prod(dim=-1)
        for candidate in _candidates(module, gated is not None):
            values = tilefold.matmul(inputs, identity, activation=candidate).squeeze(-1)
            if wanted.shape == values.shape and ((values - wanted).abs() <= tolerance).all():
                return candidate
    return None
