"""Modules for the expert layers that `tilefold.torch.Experts` cannot replace as it is."""

from collections.abc import Sequence
from typing import Any, TypedDict, cast

import torch
from torch import Tensor, nn

import tilefold
import tilefold.torch
from tilefold import PackedWeights
from tilefold.torch._ops import format_of


class Inputs(TypedDict):
    """What becomes of the activations."""

    input_format: str
    scale_rule: str


class GroupedLinear(nn.Module):
    """Multiplies consecutive groups of rows by the matrices of one stack, as JetMoE does."""

    def __init__(self, packed: Sequence[PackedWeights], inputs: Inputs) -> None:
        super().__init__()
        (self.packed,) = packed
        self.inputs = inputs

    def forward(
        self, rows: Tensor, counts: Tensor | Sequence[int], bias: Tensor | None = None
    ) -> Tensor:
        result = tilefold.grouped_matmul(
            rows.detach(),
            self.packed,
            counts=counts,
            bias=None if bias is None else bias.detach(),
            out_format=format_of(rows.dtype),
            threads=torch.get_num_threads(),
            **self.inputs,
        )
        return cast(Tensor, result)

    def get_extra_state(self) -> PackedWeights:
        return self.packed

    def set_extra_state(self, state: PackedWeights) -> None:
        self.packed = state


class BlockDiagonal(nn.Module):
    """DeepSeek-V4's `wo_a`: `[..., G, K]` to `[..., G, N]`, with a matrix for each of G groups."""

    def __init__(self, packed: Sequence[PackedWeights], inputs: Inputs) -> None:
        super().__init__()
        self.product = GroupedLinear(packed, inputs)

    def forward(self, x: Tensor) -> Tensor:
        by_group = x.movedim(-2, 0)
        rows = by_group.reshape(-1, x.shape[-1])
        result: Tensor = self.product(rows, [len(rows) // len(by_group)] * len(by_group))
        return result.view(*by_group.shape[:-1], result.shape[-1]).movedim(0, -2).contiguous()


class StagedExperts(nn.Module):
    """Runs a model's own activation between two multiplications, and its own norm after them.

    Args:
        biases: The names of the two biases in `steps`, if there are any.
        steps: The original module, without its weights.
    """

    def __init__(
        self, packed: Sequence[PackedWeights], biases: Sequence[str], steps: Any, inputs: Inputs
    ) -> None:
        super().__init__()
        self.up, self.down = (GroupedLinear([each], inputs) for each in packed)
        self.num_experts = packed[0].shape[0]
        self.biases = biases
        self.steps = steps

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        steps, top_k = self.steps, top_k_index.shape[-1]
        first, second = [getattr(steps, name) for name in self.biases] or (None, None)
        ids, slots = top_k_index.flatten().sort(stable=True)
        used = (ids >= 0) & (ids < self.num_experts)
        ids, slots = ids[used], slots[used]
        counts = ids.bincount(minlength=self.num_experts)

        rows = self.up(hidden_states.flatten(0, -2)[slots // top_k], counts, first)
        rows = steps._apply_gate(rows) if steps.has_gate else steps.act_fn(rows)
        rows = self.down(rows, counts, second)
        if getattr(steps, "has_post_expert_norm", False):
            rows = steps._apply_post_expert_norm(rows, ids)

        results = torch.zeros(top_k_index.numel(), rows.shape[-1], dtype=torch.float32)
        results[slots] = rows.float() * top_k_weights.flatten()[slots, None].float()
        # In slot order, so that the sum does not depend on the batch.
        total = sum(
            results.view(len(results) // top_k, top_k, rows.shape[-1]).unbind(1), torch.zeros(())
        )
        return total.to(hidden_states.dtype).view(hidden_states.shape)


class ExpertsOfCopies(tilefold.torch.Experts):
    """Llama 4's: each expert gets a copy of all tokens, which is zero where it was not chosen."""

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        copies = hidden_states.view(self.num_experts, -1, hidden_states.shape[-1])
        experts = torch.arange(self.num_experts)[:, None]
        ids = torch.where(copies.any(dim=-1), experts, -1).reshape(-1, 1)
        return super().forward(copies.flatten(0, 1), ids, torch.ones(ids.shape))


class ExpertsOfFlatRouting(tilefold.torch.Experts):
    """DBRX's: the tokens keep their batch dimension, and the routing does not."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        result = super().forward(hidden_states.flatten(0, -2), top_k_index, top_k_weights)
        return result.view(hidden_states.shape)


class ExpertsForAll(tilefold.torch.Experts):
    """Inkling's shared ones: every token goes to all of them, with a weight for each."""

    def forward(self, hidden_states: Tensor, gammas: Tensor) -> Tensor:  # type: ignore[override]
        weights = gammas.reshape(*hidden_states.shape[:-1], self.num_experts)
        ids = torch.arange(self.num_experts).expand(weights.shape).contiguous()
        return super().forward(hidden_states, ids, weights)
