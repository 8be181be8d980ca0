"""Makes a whole model give the same bits in any batch, or says what prevents that.

Models compute routers and gates in ways that no name or type reveals. So the model runs once on a
few tokens, and what each module calls there decides what becomes of it.
"""

import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tilefold.transformers import _attention, _cache, _float_layers, _recurrent, _rotary

#: PyTorch's functions whose bits depend on the shape of a tensor, or on a value's place in it.
_VARYING = re.compile(
    r"_*(r?matmul|linear|bilinear|(add|badd)?b?mm|grouped_mm|(add)?mv|einsum|tensordot|conv.*"
    r"|scaled_dot_product_attention|multi_head_attention_forward|(.*_)?solve(_.*)?"
    r"|(log_?)?sigmoid|silu|gelu|glu|[cs]?elu|mish|softplus|exp2|sinh|cosh"
    r"|.*_gated_delta_rule|mamba2_chunk_scan)_*"
)
#: The tensors beside the usual four that attention understands, or may ignore as `sdpa` does.
_KNOWN_TENSORS = {"position_bias", "s_aux", "sinks", "position_ids", "cache_position"}


class _Trial(TorchFunctionMode):
    """Watches one pass through a model."""

    def __init__(self) -> None:
        super().__init__()
        self._running: list[nn.Module] = []
        self.needing_stand_ins: set[nn.Module] = set()
        self.obstacles: set[str] = set()
        self.attention_differs = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        # A product over one column, as in rotary embeddings, has no sum to reorder.
        if _VARYING.fullmatch(name) and not ("matmul" in name and args[0].shape[-1] == 1):
            stand_in = _float_layers.stand_in_for(func)
            if stand_in is not None and stand_in(*args, **kwargs) is not None:
                self.needing_stand_ins.add(self._running[-1])
            else:
                self.obstacles.add(f"{name.strip('_')} in {type(self._running[-1]).__name__}")
        return func(*args, **kwargs)

    def _attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        **options: Any,
    ) -> Any:
        """Holds Tilefold's attention to the model's own definition."""
        arguments = module, query, key, value, attention_mask
        with torch._C.DisableTorchFunction():
            ours, _ = _attention.attend(*arguments, **options)
            theirs, _ = _attention.eager(*arguments, **options)
            tensors = {name for name, each in options.items() if isinstance(each, Tensor)}
            tolerance = 1e-3 if ours.dtype == torch.float32 else 0.1
            difference = (ours.float() - theirs.float()).norm()
            if tensors - _KNOWN_TENSORS or difference > tolerance * theirs.float().norm():
                self.attention_differs = True
        return ours, None

    def _leave(self, *_: object) -> None:
        self._running.pop()

    def run(self, model: Any) -> None:
        tokens = torch.arange(1, 4, device="cpu")[None]
        inputs = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
        with contextlib.ExitStack() as undo:
            for module in model.modules():
                enter = module.register_forward_pre_hook(lambda it, _: self._running.append(it))
                undo.enter_context(enter)
                undo.enter_context(module.register_forward_hook(self._leave))
                undo.callback(setattr, module, "training", module.training)
                module.training = False
            transformers.AttentionInterface.register(_attention.NAME, self._attend)
            undo.callback(
                transformers.AttentionInterface.register, _attention.NAME, _attention.attend
            )
            with self:
                model(input_ids=tokens, **inputs)


def _parts(model: Any) -> Iterator[Any]:
    return (each for each in model.modules() if isinstance(each, transformers.PreTrainedModel))


def _takes_our_attention(model: Any) -> bool:
    """`sdpa` and flash attention rely on `is_causal` as ours does. Eager attention need not."""
    return all(
        part._can_set_attn_implementation() and (part._supports_sdpa or part._supports_flash_attn)
        for part in _parts(model)
    )


def _growing_rotations(model: Any) -> Iterator[str]:
    for module in model.modules():
        kind = getattr(module, "rope_type", None)
        for each in kind.values() if isinstance(kind, dict) else [kind]:
            if each in ("dynamic", "longrope"):
                yield f"{each} scaling of long sequences in {type(module).__name__}"


def _try(model: Any) -> _Trial:
    trial = _Trial()
    try:
        trial.run(model)
    except Exception as error:  # Whatever it is, the model may still run on its proper inputs.
        trial.attention_differs = True
        trial.obstacles.add(f"what a trial on tokens alone did not reach ({error!r})")
    return trial


@torch.no_grad()
def make_invariant(model: Any, attn_implementation: str | None) -> None:
    """Call it once the layers are swapped. `attn_implementation` is the caller's choice, if any."""
    if not isinstance(model, transformers.PreTrainedModel):
        return
    config: Any = model.config
    before = config._attn_implementation
    if attn_implementation is None and before != model.get_correct_attn_implementation(None):
        attn_implementation = before  # It was named when the model was made.
    wanted = attn_implementation in (None, _attention.NAME)
    if not wanted or _takes_our_attention(model):
        model.set_attn_implementation(attn_implementation or _attention.NAME)
    _recurrent.make_overridable(model)
    trial = _try(model)
    if trial.attention_differs and config._attn_implementation == _attention.NAME != before:
        model.set_attn_implementation(before)
        trial = _try(model)

    for module in model.modules():
        _float_layers.fuse_norm(module)
    for module in trial.needing_stand_ins:
        _float_layers.use_stand_ins(module)
    _rotary.fuse_rotations(model)
    _cache.grow_caches_in_place(model.base_model)
    obstacles = sorted(
        {*trial.obstacles, *_growing_rotations(model), *_recurrent.uneven_limits(model)}
    )
    if wanted and obstacles:
        warnings.warn(
            f"The bits that {type(model).__name__} gives may depend on the batch, because of "
            f"{', '.join(obstacles)}",
            stacklevel=4,
        )
