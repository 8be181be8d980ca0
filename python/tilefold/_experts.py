"""Mixture-of-experts layers and their routing."""

from collections.abc import Callable
from typing import Any

from tilefold import _activation, _native
from tilefold._activation import Activation
from tilefold._arrays import Array
from tilefold._devices import device_of, source_of
from tilefold._host import HOST, Device
from tilefold._native import Error, PackedWeights
from tilefold._operands import Output, lower, optional, packed
from tilefold._quantize import pack
from tilefold._quantized import Quantized
from tilefold._views import Input


class Experts:
    """A layer of E experts, with hidden size H and intermediate size I. Threads may share it.

    Args:
        gate_up: `[E, 2I, H]`, or `[E, I, H]` if the activation is not gated. Weights that are not
            yet packed are taken to have gate in the first half and up in the second.
        down: `[E, H, I]`. Weights of two dimensions are one expert.
        activation: A name or an Activation.
        gate_up_bias: `[E, 2I]` floats, which the layer copies.
        down_bias: `[E, H]` floats, likewise.
        input_format: What becomes of the activations before each multiplication, as for `matmul`.
        scale_rule: For an MX `input_format`.
        weigh_inputs: Whether a routing weight multiplies the expert's input, as in Llama 4,
            instead of its result. On the CPU only.
    """

    def __init__(
        self,
        gate_up: PackedWeights | Quantized | Array,
        down: PackedWeights | Quantized | Array,
        activation: str | Activation | None = "swiglu",
        gate_up_bias: Array | None = None,
        down_bias: Array | None = None,
        *,
        input_format: str = "precise",
        scale_rule: str = "floor",
        weigh_inputs: bool = False,
    ) -> None:
        function = _activation.lower(activation)
        device = self._device = device_of(gate_up)
        if not isinstance(gate_up, device.native.PackedWeights):
            gate_up = pack(gate_up, gated="halves" if function.is_gated else None)
        if not isinstance(down, device_of(down).native.PackedWeights):
            down = pack(down)
        self._native: _native.Experts = device.run(
            device.native.Experts,
            gate_up,
            packed(down, "Experts: down", device),
            function,
            optional(gate_up_bias, "Experts: gate_up_bias", source_of(gate_up_bias, device)),
            optional(down_bias, "Experts: down_bias", source_of(down_bias, device)),
            input_format,
            scale_rule,
        )
        if weigh_inputs:
            if device is not HOST:
                raise Error("Experts: the GPU does not have weigh_inputs")
            self._native = self._native.weighing_inputs()

    def __call__(
        self,
        x: Array,
        expert_ids: Array,
        expert_weights: Array,
        *,
        out: Array | None = None,
        threads: int = 0,
    ) -> Array:
        """The weighted sum of each token's experts, with the shape and type of `x`.

        Args:
            x: Floats of `[..., H]`.
            expert_ids: Integers of `[..., top_k]`. An id of -1 or E skips its slot.
            expert_weights: Floats of `[..., top_k]`.
            out: An array of any float type to fill and return. It may be `x`.
            threads: The threads for this call. 0 means `tilefold.threads()`.
        """
        device = self._device
        tokens = lower(x, "Experts: x", flat=True, device=device)
        ids, weights = lower_routing("Experts", tokens.shape, expert_ids, expert_weights, device)
        format = tokens.format if out is None else None
        output = Output(
            "Experts", tokens.like, tokens.shape, format, out=out, flat=True, device=device
        )
        routing = device.export(ids), device.export(weights), ids.shape[-1]
        device.run(self._native, tokens.operand, *routing, output.operand, threads=threads)
        return output.result()

    @property
    def expert_count(self) -> int:
        """E."""
        return self._native.expert_count

    @property
    def hidden_size(self) -> int:
        """H."""
        return self._native.hidden_size

    @property
    def intermediate_size(self) -> int:
        """I."""
        return self._native.intermediate_size

    @property
    def gate_up(self) -> PackedWeights:
        """The first multiplication's weights."""
        return self._native.gate_up

    @property
    def down(self) -> PackedWeights:
        """The second multiplication's weights."""
        return self._native.down

    @property
    def activation(self) -> Activation:
        """What runs between the two multiplications."""
        return _activation.lift(self._native.activation)

    @property
    def input_format(self) -> str:
        """What becomes of the activations before each multiplication."""
        return self._native.input_format

    @property
    def weigh_inputs(self) -> bool:
        """Whether a routing weight multiplies the expert's input instead of its result."""
        return self._device is HOST and self._native.weigh_inputs

    @property
    def nbytes(self) -> int:
        """The size of the packed weights."""
        return self.gate_up.nbytes + self.down.nbytes

    def __deepcopy__(self, memo: object) -> "Experts":
        return self

    def __reduce__(self) -> Any:
        return self.gate_up.__reduce__()

    def __copy__(self) -> "Experts":
        return self

    def __repr__(self) -> str:
        return (
            f"Experts(expert_count={self.expert_count}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, format={self.gate_up.format!r}, "
            f"activation={self.activation.name!r}, input_format={self.input_format!r})"
        )


def wrap_experts(layer: _native.Experts) -> Experts:
    """A layer that C++ has made."""
    experts = object.__new__(Experts)
    experts._native, experts._device = layer, HOST
    return experts


def lower_routing(
    operator: str,
    shape: tuple[int, ...],
    expert_ids: Array,
    expert_weights: Array,
    device: Device = HOST,
) -> tuple[Array, Array]:
    """The routing of tokens of `shape`, as contiguous arrays."""
    ids = device.expert_ids(expert_ids, f"{operator}: expert_ids")
    weights = device.floats(expert_weights, f"{operator}: expert_weights")
    if ids.ndim != len(shape) or ids.shape[:-1] != shape[:-1] or weights.shape != ids.shape:
        raise Error(
            f"{operator}: x of {shape} needs expert_ids and expert_weights with one row of top_k "
            f"for each token, not {tuple(ids.shape)} and {tuple(weights.shape)}"
        )
    return ids, weights


def choose(
    rows: Input, top_k: int, fill: Callable[[Array, Array], None], device: Device = HOST
) -> tuple[Array, Array]:
    """The ids and weights that `fill` writes for `rows`."""
    shape = (*rows.shape[:-1], top_k)
    ids, weights = device.empty(shape, "int32"), device.empty(shape, "float32")
    fill(device.export(ids), device.export(weights))
    return (
        device.hand_back(ids, "int32", rows.like),
        device.hand_back(weights, "float32", rows.like),
    )


def route(
    logits: Array,
    top_k: int,
    *,
    normalize: bool = True,
    scores: str = "softmax",
    selection_bias: Array | None = None,
    select_by_logits: bool = False,
    groups: int = 1,
    top_groups: int = 1,
    group_top_k: int = 2,
    scale: float = 1.0,
    expert_scales: Array | None = None,
) -> tuple[Array, Array]:
    """Chooses the best `top_k` experts for `[..., E]` logits, best first, ties to the lower id.

    Returns int32 ids and float32 weights of `[..., top_k]`. A GPU has only `normalize`.

    Args:
        normalize: Whether the chosen scores are divided by their sum, before any scale.
        scores: `softmax` over all E, `sigmoid` or `sqrt_softplus`.
        selection_bias: `[E]` floats, added to the scores for the choice but not for the weights.
        select_by_logits: Whether the choice is by the logits plus that bias instead.
        groups: The experts form this many equal, consecutive groups.
        top_groups: How many of the best groups the experts are chosen from.
        group_top_k: A group counts as the sum of this many of its best experts.
        scale: Multiplies every weight.
        expert_scales: `[E]` floats that multiply each expert's weight.
    """
    device = device_of(logits)
    rows = lower(logits, "route: logits", flat=True, device=device)
    if not 1 <= top_k <= rows.shape[-1]:
        raise Error(f"route: top_k is {top_k}, but the logits are of {rows.shape[-1]} experts")
    plain = (scores, groups, top_groups, scale) == ("softmax", 1, 1, 1)
    if plain and selection_bias is None and expert_scales is None:
        return choose(
            rows,
            top_k,
            lambda ids, weights: device.run(
                device.native.route, rows.operand, ids, weights, top_k, normalize
            ),
            device,
        )
    if device is not HOST:
        raise Error("route: the GPU has only the top-k softmax, without a bias, groups or scales")

    def per_expert(values: Array | None, name: str) -> Array:
        if values is None:
            return HOST.empty((0,), "float32")
        floats = HOST.floats(values, f"route: {name}")
        if floats.shape != rows.shape[-1:]:
            raise Error(f"route: {name} must be {rows.shape[-1:]}, not {floats.shape}")
        return floats

    bias = per_expert(selection_bias, "selection_bias")
    scales = per_expert(expert_scales, "expert_scales")
    choice = (scores, bias, select_by_logits, groups, top_groups, group_top_k)
    return choose(
        rows,
        top_k,
        lambda ids, weights: _native.route_by(
            rows.operand, ids, weights, top_k, normalize, *choice, scale, scales
        ),
    )
