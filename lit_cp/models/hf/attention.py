"""The attention and mask functions that transformers calls in a sharded model."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.masking_utils import causal_mask_function

from lit_cp.models.hf.packing import Packing
from lit_cp.models.hf.private import set_attention

IMPLEMENTATION = "lit_cp"

# Tensors that layers pass on to attention, and that the packing has already accounted for.
_HARMLESS = {"position_ids", "cache_position", "position_embeddings"}


class UnsupportedModelError(ValueError):
    """The model, or this use of it, would not give one device's result when sharded."""


class ShardedMask:
    """Stands where a layer expects its mask. The layout travels in it, and so reaches recomputation in backward."""

    def __init__(self, packing: Packing, attend: Callable[..., Tensor], window: int | None = None) -> None:
        self.packing, self.attend, self.window = packing, attend, window
        self.layout = packing.layout


# Set while the model's backbone runs, which is when it builds its masks. Layers never read it.
RUNNING: ContextVar[ShardedMask | None] = ContextVar("lit_cp_running", default=None)


def use_attention(model: nn.Module, implementation: str) -> None:
    """Gives the model configs of its own first, since it may share them with a model that is not being changed."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(module.__dict__.get("config"), PreTrainedConfig):
            module.config = copy.deepcopy(module.config, copies)
    for config in copies.values():
        if isinstance(config, PreTrainedConfig):
            set_attention(config, implementation)


def make_mask(*, mask_function: Callable[..., Any], local_size: int | None = None, **_: Any) -> ShardedMask:
    running = RUNNING.get()
    if running is None:
        raise UnsupportedModelError("it builds an attention mask outside the forward pass of its backbone")
    rules = set(_mask_rules(mask_function))
    if not {"causal"} <= rules <= {"causal", "sliding_window_overlay"}:
        raise UnsupportedModelError(
            f"its attention mask ({', '.join(sorted(rules))}) is not causal, with or without a window"
        )
    return ShardedMask(running.packing, running.attend, local_size if len(rules) == 2 else None)


def _mask_rules(function: Callable[..., Any]) -> Iterator[str]:
    """transformers composes a mask from closures; name those that it joined with "and"."""
    maker = function.__qualname__.split(".")[0]
    if maker == "and_masks":
        for part in inspect.getclosurevars(function).nonlocals["mask_functions"]:
            yield from _mask_rules(part)
    else:
        yield "causal" if function is causal_mask_function else maker


def sharded_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes `[1, heads, tokens, head_dim]`, and returns `[1, tokens, heads, head_dim]`."""
    if not isinstance(attention_mask, ShardedMask):
        raise UnsupportedModelError(f"{type(module).__name__} does not use the mask that transformers builds for it")
    if unknown := [name for name, x in others.items() if isinstance(x, Tensor) and name not in _HARMLESS]:
        raise UnsupportedModelError(f"its attention takes {', '.join(unknown)}, which lit_cp cannot apply")
    packing, window = attention_mask.packing, attention_mask.window
    if any(x.shape[2] != packing.tokens + packing.fillers for x in (query, key)):
        raise UnsupportedModelError(f"{type(module).__name__} adds tokens of its own to attention, or pools them")
    if window is not None and packing.has_holes:
        raise ValueError("A sliding window cannot span padding in the middle of a row. Pad on the left or right only.")

    q, k, v = (
        x.transpose(1, 2)[:, : packing.tokens] if packing.fillers else x.transpose(1, 2) for x in (query, key, value)
    )
    out = attention_mask.attend(
        q, k, v, packing.layout, window=window, scale=scaling, softcap=softcap or None, sinks=s_aux, dropout_p=dropout
    )
    if packing.sighted is not None:
        out = out * packing.sighted[:, None, None]
    return F.pad(out, (0, 0, 0, 0, 0, packing.fillers)) if packing.fillers else out, None


AttentionInterface.register(IMPLEMENTATION, sharded_attention)
AttentionMaskInterface.register(IMPLEMENTATION, make_mask)
