"""Lets transformers' default cache grow in place. Left alone, it copies itself for every token.

The cache keeps its types and values. Its tensors become the leading part of larger ones.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer

from tilefold.torch import _direct

#: An attribute of the one tensor that may write to the room behind it. It holds that tensor's id,
#: so that a copy, a slice or an earlier state of a cache never does.
_OWNER = "_tilefold_owns_room"


def _appended(old: Tensor, new: Tensor) -> Tensor:
    """`torch.cat([old, new], dim=2)`."""
    batch, heads, length, width = old.shape
    total, strides = length + new.shape[2], old.stride()
    if (
        vars(old).pop(_OWNER, None) == id(old)
        and total * width <= strides[1]
        and old.is_inference() == torch.is_inference_mode_enabled()
    ):
        grown = old.as_strided((batch, heads, total, width), strides)
    else:
        grown = old.new_zeros((batch, heads, total + max(64, total // 4), width))[:, :, :total]
        grown[:, :, :length] = old
    grown[:, :, length:] = new
    vars(grown)[_OWNER] = id(grown)
    return grown


def _continues(old: Any, new: Tensor) -> bool:
    if not (type(old) is type(new) is Tensor and old.ndim == new.ndim == 4):
        return False
    before, after = old.shape, new.shape
    return old.dtype == new.dtype and before[:2] == after[:2] and before[3] == after[3]


def _update(layer: Any, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not (_continues(layer.keys, keys) and _continues(layer.values, values)):
        return DynamicLayer.update(layer, keys, values, *args, **kwargs)
    layer.keys, layer.values = _appended(layer.keys, keys), _appended(layer.values, values)
    return layer.keys, layer.values


def _plain_layers(arguments: dict[str, Any]) -> Iterator[Any]:
    for each in arguments.values():
        if isinstance(each, DynamicCache):
            yield from (layer for layer in each.layers if type(layer) is DynamicLayer)


def _begin(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    if _direct.is_unobserved():
        for layer in _plain_layers(kwargs):
            vars(layer).setdefault("update", functools.partial(_update, layer))


def _end(model: nn.Module, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    if not _direct.is_traced():
        for layer in _plain_layers(kwargs):
            if getattr(layer.update, "func", None) is _update:
                del layer.update


def grow_caches_in_place(model: nn.Module) -> None:
    """For the length of each call, and only in a cache that is passed by name."""
    if _begin not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_begin, with_kwargs=True)
        model.register_forward_hook(_end, with_kwargs=True, always_call=True)
