"""Tilefold's attention behind transformers' interface, under the name "tilefold".

It takes the masks that transformers makes for `sdpa`: booleans, or None where `is_causal` says all.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from tilefold.torch import _direct

NAME = "tilefold"


def _is_causal(module: nn.Module, query: Tensor, mask: Tensor | None, said: bool | None) -> bool:
    """Without a mask, the first of several queries stands at the first key."""
    causal = getattr(module, "is_causal", True) if said is None else said
    return bool(mask is None and query.shape[2] > 1 and causal)


def eager_function(module: nn.Module) -> Callable[..., Any] | None:
    """The definition of a model's attention, which its own source file holds."""
    return getattr(sys.modules.get(type(module).__module__), "eager_attention_forward", None)


def eager(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    **options: Any,
) -> Any:
    """The model's own attention, with the additive mask that it expects."""
    if _is_causal(module, query, mask, options.get("is_causal")):
        mask = query.new_ones((1, 1, query.shape[2], key.shape[2]), dtype=torch.bool).tril()
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), torch.finfo(query.dtype).min)
    function = eager_function(module) or sdpa_attention_forward
    return function(module, query, key, value, mask, **options)


def _pytorch(*arguments: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
    beyond_sdpa = any(options.get(name) is not None for name in ("s_aux", "sinks", "softcap"))
    function = eager if beyond_sdpa or options.get("output_attentions") else sdpa_attention_forward
    result: tuple[Tensor, Tensor | None] = function(*arguments, **options)
    return result


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Dropout, gradients, the weights themselves and other devices are left to PyTorch."""
    mask, bias = attention_mask, options.get("position_bias")
    sinks = options.get("s_aux", options.get("sinks"))
    causal = _is_causal(module, query, mask, options.get("is_causal"))
    if mask is not None and mask.dtype != torch.bool:
        mask, bias = None, mask if bias is None else bias + mask
    floats = [each for each in (query, key, value, bias, sinks) if each is not None]
    traced = _direct.is_traced()
    needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in floats)

    theirs: tuple[Any, Tensor | None] = None, None
    suits = (
        not options.get("dropout")
        and len(query) == len(key)
        and not (causal and key.shape[2] < query.shape[2])
        and (
            query.is_cpu and query.dtype != torch.float64 and not needs_gradient
            if traced
            else all(map(_direct.holds_floats, floats))
        )
    )
    if not suits or needs_gradient or options.get("output_attentions"):
        theirs = _pytorch(module, query, key, value, attention_mask, **options)
        if not suits or traced:
            return theirs

    if causal:  # The keys after these are the unused room of a static cache.
        key, value = key[:, :, : query.shape[2]], value[:, :, : query.shape[2]]
        bias = None if bias is None else bias[..., : query.shape[2]]
    scale, soft_cap = options.get("scaling"), options.get("softcap") or 0.0
    if traced:
        operator = torch.ops.tilefold.attention.default
        out = operator(query, key, value, mask, bias, sinks, scale, causal, 0, soft_cap)
        return out.transpose(1, 2), None
    out = _direct.attention(query, key, value, mask, bias, sinks, scale, causal, soft_cap)
    if theirs[0] is None:
        return out, None
    theirs[0].data.copy_(out)
    return theirs


transformers.AttentionInterface.register(NAME, attend)
transformers.AttentionMaskInterface.register(NAME, sdpa_mask)
