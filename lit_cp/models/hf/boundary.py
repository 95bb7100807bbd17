"""The boundary of a Hugging Face model: its backbone still takes and returns the whole batch, and runs on a shard.

Inputs are split on the way in, and outputs are gathered when they are read. That alone makes any head exact.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from lit_cp.context.attention import attention
from lit_cp.context.group import ContextParallelGroup
from lit_cp.models.hf.attention import IMPLEMENTATION, RUNNING, ShardedMask, UnsupportedModelError, use_attention
from lit_cp.models.hf.packing import Packing
from lit_cp.models.hf.private import attention_of
from lit_cp.transforms.anatomy import Anatomy
from lit_cp.transforms.gate import Gate
from lit_cp.transforms.modules import wrap_forward
from lit_cp.transforms.outputs import ShardedOutput
from lit_cp.transforms.tiling import current_autocast

T = TypeVar("T")

_PER_TOKEN = {"input_ids", "inputs_embeds", "token_type_ids"}
_CONSUMED = {"attention_mask", "position_ids", "cache_position", "labels", "shift_labels", "num_items_in_batch"}
_CONSUMED |= {"seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "logits_to_keep"}


@dataclass
class Crossing:
    """What a head's forward and the backbone that it calls tell each other."""

    tile: ModelOutput | None = None  # if set, the backbone returns this and computes nothing
    whole: bool = False  # the head is to be given every token
    packing: Packing = field(init=False)
    local: ModelOutput = field(init=False)  # the backbone's output for this rank's tokens
    lazy: dict[str, Callable[[], Any]] = field(init=False)


# The model's own forward stands between the two, and passes no argument of ours on.
CROSSING: ContextVar[Crossing | None] = ContextVar("lit_cp_crossing", default=None)


class Boundary:
    """Installs the wrapper on the model's backbones.

    `run_backbone` calls a function under this shard's own random stream. `check_batch` is shown the whole inputs.
    """

    def __init__(
        self,
        anatomy: Anatomy,
        group: ContextParallelGroup,
        gate: Gate,
        run_backbone: Callable[..., Any] = lambda fn, **inputs: fn(**inputs),
        check_batch: Callable[[Any], None] = lambda inputs: None,
        attend: Callable[..., Tensor] = attention,
    ) -> None:
        if not anatomy.boundary:
            raise UnsupportedModelError("it has no backbone apart from its head")
        self.model: PreTrainedModel = anatomy.model
        self.group, self.gate = group, gate
        self._run_backbone, self._check_batch, self._attend = run_backbone, check_batch, attend
        self._flash_rules = "flash" in str(attention_of(self.model.config))
        in_blocks = {part for block in anatomy.blocks for part in block.module.modules()}
        self.outside_blocks = [part for part in self.model.modules() if part not in in_blocks]
        # The user's own FSDP units outside the layers must see real outputs, and be called once.
        self.is_lazy = not any(isinstance(part, FSDPModule) for part in self.outside_blocks)
        use_attention(self.model, IMPLEMENTATION)
        for backbone in anatomy.boundary:
            wrap_forward(backbone, torch.compiler.disable(self._backbone))

    def _backbone(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        head = CROSSING.get()
        if head is not None and head.tile is not None:
            return head.tile
        if RUNNING.get() is not None:  # one backbone inside another
            return forward(*args, **kwargs)
        inputs = by_name(forward, args, kwargs)
        wants_dict = self.wants_dict(inputs)
        self._refuse_unshardable(inputs)
        self._check_batch({name: inputs.get(name) for name in ("input_ids", "attention_mask", "position_ids")})
        packing = Packing(inputs, self.model.config.get_text_config(), self.group, self._flash_rules)
        local_inputs = {
            name: packing.shard(x) if isinstance(x, Tensor) else x
            for name, x in inputs.items()
            if name not in _CONSUMED
        }
        # With a mask, transformers does not take the jumps in a shard's positions for packed documents.
        local_inputs |= {"attention_mask": torch.ones_like(packing.position_ids, dtype=torch.bool)}
        local_inputs |= {"position_ids": packing.position_ids, "use_cache": False, "return_dict": True}
        with holding(RUNNING, ShardedMask(packing, self._attend)):
            local = self._run_backbone(forward, **local_inputs)

        lazy = {name: self.later(partial(_gathered, packing, name, value)) for name, value in local.items()}
        if head is not None:
            head.packing, head.local, head.lazy = packing, local, lazy
        if head is not None and not head.whole:  # the head runs on one token, and only the rest of its output is used
            routers = {name: lazy[name] for name in local if name == "router_logits"}
            return ShardedOutput(type(local), {"last_hidden_state": local.last_hidden_state[:, :1].detach()}, routers)
        output = ShardedOutput(type(local), {}, lazy)
        output = output if self.is_lazy else output.gathered()
        return output if wants_dict else output.to_tuple()

    def later(self, fn: Callable[..., Any], uses_weights: bool = False) -> Callable[..., Any]:
        """`fn`, as it would run now: with the present autocast and gradient modes, and the root's parameters."""
        autocast = current_autocast(next(self.model.parameters()).device.type)
        with_grad, updates = torch.is_grad_enabled(), self.gate.updates

        def run(*args: Any) -> Any:
            if uses_weights and self.gate.updates != updates:
                raise RuntimeError("Logits are computed when they are read, and the weights have changed since this "
                                   "forward pass. Read them before the optimizer step.")  # fmt: skip
            with autocast(), torch.set_grad_enabled(with_grad):
                return self.gate(fn, *args)

        return torch.compiler.disable(run)

    def wants_dict(self, inputs: dict[str, Any]) -> bool:
        given = inputs.pop("return_dict", None)
        return self.model.config.return_dict if given is None else given

    def _refuse_unshardable(self, inputs: dict[str, Any]) -> None:
        name = self.model.config.model_type
        if any(inputs.get(key) is not None for key in ("cache", "past_key_values")):
            raise UnsupportedModelError(
                f"A sharded {name} model keeps no KV cache, which generate() and prefix tuning need. Pass "
                "use_cache=False to generate(), which is slow, or generate from the output of `lit-cp export`."
            )
        if inputs.get("output_attentions") or self.model.config.output_attentions:
            raise UnsupportedModelError("Attention weights are never formed under lit_cp. Leave out output_attentions.")
        if unknown := [key for key, x in inputs.items() if isinstance(x, Tensor) and key not in _PER_TOKEN | _CONSUMED]:
            raise UnsupportedModelError(
                f"lit_cp cannot shard the {name} model's input {unknown}. Remove it from the call."
            )
        if (inputs.get("input_ids") is None) == (inputs.get("inputs_embeds") is None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")


def _gathered(packing: Packing, name: str, value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(None if part is None else _gathered(packing, name, part) for part in value)
    tokens = packing.tokens + packing.fillers
    if name in ("last_hidden_state", "hidden_states", "router_logits") and isinstance(value, Tensor):
        if value.ndim >= 3 and value.shape[:2] == (1, tokens):
            return packing.gather(value[0])
        if value.ndim == 2 and len(value) == tokens:
            return packing.gather(value).flatten(0, 1)
    raise UnsupportedModelError(f"its output {name} does not hold one entry a token, and so cannot be gathered")


def by_name(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return (dict(zip(inspect.signature(forward).parameters, args)) if args else {}) | kwargs


@contextmanager
def holding(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
