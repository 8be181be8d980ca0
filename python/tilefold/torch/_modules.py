"""Modules that hold packed weights.

The weights are the modules' extra state, so `state_dict` and `load_state_dict` carry them from one
model to another, and saving raises an error where it would otherwise leave them out.
"""

import dataclasses
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn

import tilefold
from tilefold import _native
from tilefold._activation import as_activation, lower
from tilefold._operands import result_columns
from tilefold.torch._direct import capsule, holds_floats, is_unobserved, to_dlpack
from tilefold.torch._ops import handle

_NO_ACTIVATION = lower(None)


def packed_as(
    weights: Tensor | tilefold.Quantized,
    format: str | None,
    group: int | None,
    scale_rule: str,
    gated: str | None = None,
) -> tilefold.PackedWeights:
    """Packs floats as `format`, or as they are if that is None. Quantized weights never change."""
    threads = torch.get_num_threads()
    if format is not None and not isinstance(weights, tilefold.Quantized):
        if group is None and format in ("int4", "uint4"):
            group = 128  # as for a checkpoint's floats
        weights = tilefold.quantize(
            weights, format, group=group, scale_rule=scale_rule, threads=threads
        )
    return tilefold.pack(weights, gated=gated, threads=threads)


def input_rule(scale_rule: str) -> str:
    """The rule for the activations of weights that have `scale_rule`: they get no search."""
    return "floor" if scale_rule == "search" else scale_rule


def _is_direct(x: Tensor) -> bool:
    """Whatever is unusual goes through the operator, which has the words for what is wrong."""
    return is_unobserved() and holds_floats(x) and x.ndim > 0


@dataclasses.dataclass(frozen=True)
class WeightOutline:
    """What models ask of a layer's `.weight`, as in `layer(x.to(layer.weight.dtype))`."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise tilefold.Error(
            "the weight of a tilefold.torch.Linear is packed, and cannot be used as a tensor. "
            "If a transformers model does that, name the layer in skip="
        )


class Linear(nn.Module):
    """A drop-in `torch.nn.Linear` for inference. The result has the type of the input.

    Args:
        weight: `[out_features, in_features]`, from `tilefold.pack`.
        bias: `[out_features]` floats, which are copied.
        activation: Applied to the result in the same pass. A gated one halves `out_features`.
        input_format: What becomes of the input, as for `tilefold.matmul`.
        scale_rule: For an MX `input_format`.
        dtype: What `weight.dtype` says. It follows `Module.to`, and changes no result.
    """

    bias: Tensor | None
    _like: Tensor

    def __init__(
        self,
        weight: tilefold.PackedWeights,
        bias: Tensor | None = None,
        *,
        activation: str | tilefold.Activation | None = None,
        input_format: str = "precise",
        scale_rule: str = "floor",
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if len(weight.shape) != 2:
            raise tilefold.Error(f"Linear: weight must be [N, K], not {weight.shape}")
        self._shape = torch.Size(weight.shape)
        self.in_features = weight.shape[-1]
        self.out_features = result_columns(weight, activation)
        self.activation = as_activation(activation)
        self.input_format = input_format
        self.scale_rule = scale_rule
        self.packed = weight
        self._handle = handle(weight)
        self.register_buffer("bias", None if bias is None else bias.detach().clone())
        self.register_buffer("_like", torch.empty(0, dtype=dtype, device="cpu"), persistent=False)

    @classmethod
    def from_float(
        cls,
        linear: nn.Linear,
        format: str | None = "int8",
        *,
        group: int | None = None,
        scale_rule: str = "floor",
        input_format: str = "precise",
    ) -> "Linear":
        """Quantizes a `torch.nn.Linear` as `tilefold.load_experts` would. None keeps the floats."""
        weight = packed_as(linear.weight, format, group, scale_rule)
        dtype = linear.weight.dtype
        return cls(
            weight,
            linear.bias,
            input_format=input_format,
            scale_rule=input_rule(scale_rule),
            dtype=dtype,
        )

    @property
    def weight(self) -> WeightOutline:
        """Only the shape, type and device. The values are in `packed`."""
        return WeightOutline(self._shape, self._like.dtype, self._like.device)

    def forward(self, input: Tensor) -> Tensor:
        """`[..., in_features]` to `[..., out_features]`."""
        bias = self.bias
        if _is_direct(input) and (bias is None or holds_floats(bias)):
            out = input.new_empty((*input.shape[:-1], self.out_features))
            _native.linear_layer(
                to_dlpack(input.contiguous()),
                self.packed,
                capsule(bias),
                to_dlpack(out),
                _NO_ACTIVATION if self.activation.name == "none" else lower(self.activation),
                self.input_format,
                self.scale_rule,
                torch.get_num_threads(),
            )
            return out
        result = torch.ops.tilefold.matmul.default(
            input,
            self._handle,
            self.out_features,
            self.bias,
            None,
            self.activation.name,
            self.activation.alpha,
            self.activation.limit,
            self.activation.shift,
            self.input_format,
            self.scale_rule,
        )
        return cast(Tensor, result)

    def get_extra_state(self) -> tilefold.PackedWeights:
        return self.packed

    def set_extra_state(self, state: tilefold.PackedWeights) -> None:
        if state.shape != self.packed.shape:
            raise tilefold.Error(f"Linear: weights of {state.shape} for {self.packed.shape}")
        self.packed, self._handle = state, handle(state)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={self.packed.format}, "
            f"input_format={self.input_format}"
        )


class Experts(nn.Module):
    """A `tilefold.Experts` as a module, called as the expert layers of transformers are."""

    def __init__(self, layer: tilefold.Experts) -> None:
        super().__init__()
        self.set_extra_state(layer)

    @classmethod
    def from_float(
        cls,
        gate_up: Tensor,
        down: Tensor,
        format: str | None = "int8",
        *,
        activation: str | tilefold.Activation | None = "swiglu",
        gated: str = "halves",
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        group: int | None = None,
        scale_rule: str = "floor",
        input_format: str = "precise",
    ) -> "Experts":
        """Quantizes `[E, 2I, H]` and `[E, H, I]` weights of any strides. See `tilefold.Experts`."""
        layout = gated if as_activation(activation).is_gated else None
        layer = tilefold.Experts(
            packed_as(gate_up, format, group, scale_rule, layout),
            packed_as(down, format, group, scale_rule),
            activation,
            gate_up_bias,
            down_bias,
            input_format=input_format,
            scale_rule=input_rule(scale_rule),
        )
        return cls(layer)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """`[..., H]`, `[..., top_k]` and `[..., top_k]` to `[..., H]`."""
        if (
            _is_direct(hidden_states)
            and holds_floats(top_k_weights)
            and (type(top_k_index) is Tensor and top_k_index.is_cpu)
            and top_k_index.dtype in (torch.int64, torch.int32)
            and top_k_index.shape == top_k_weights.shape
            and top_k_index.shape[:-1] == hidden_states.shape[:-1]
            and top_k_index.ndim > 0
        ):
            x = hidden_states.contiguous()
            out = torch.empty_like(x)
            _native.experts_layer(
                self.layer._native,
                to_dlpack(x),
                to_dlpack(top_k_index.long().contiguous()),
                to_dlpack(top_k_weights.float().contiguous()),
                top_k_index.shape[-1],
                to_dlpack(out),
                torch.get_num_threads(),
            )
            return out
        routing = (top_k_index, top_k_weights)
        result = torch.ops.tilefold.experts.default(hidden_states, self._handle, *routing)
        return cast(Tensor, result)

    def get_extra_state(self) -> tilefold.Experts:
        return self.layer

    def set_extra_state(self, state: tilefold.Experts) -> None:
        self.layer, self._handle, self.num_experts = state, handle(state), state.expert_count

    def extra_repr(self) -> str:
        return repr(self.layer).removeprefix("Experts(").removesuffix(")")
