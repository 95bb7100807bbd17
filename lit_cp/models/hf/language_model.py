"""Context parallelism for a Hugging Face model, which still takes and returns the whole batch.

Two wrappers do it. The one on the backbone shards the inputs, and gathers outputs when they are read; that alone
makes any head exact. The one on a language-model head keeps the hidden states sharded and tiles the loss. To turn a
tile into logits, it calls the model's own forward with a backbone that merely returns the tile, so softcapping,
scaling and adapters on the head apply without lit_cp knowing of them.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from lit_cp.context.attention import attention
from lit_cp.context.group import ContextParallelGroup
from lit_cp.models.hf.attention import IMPLEMENTATION, RUNNING, ShardedMask, UnsupportedModelError
from lit_cp.models.hf.packing import Packing
from lit_cp.transforms.gate import Gate
from lit_cp.transforms.modules import blocks, wrap_forward
from lit_cp.transforms.outputs import IGNORED, ShardedOutput, log_probs_of, next_tokens
from lit_cp.transforms.tiling import current_autocast, tiled

_PER_TOKEN = {"input_ids", "inputs_embeds", "token_type_ids"}
_CONSUMED = {
    "attention_mask",
    "position_ids",
    "cache_position",
    "labels",
    "shift_labels",
    "num_items_in_batch",
    "seq_idx",
}
_CONSUMED |= {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "logits_to_keep"}


@dataclass
class _HeadCall:
    """What a head's forward and the backbone that it calls tell each other."""

    forward: Callable[..., Any]
    tile: Any = None  # if set, the backbone returns this and computes nothing
    whole: bool = False  # the head is to be given every token
    adapters: object = None  # which adapters were active on the head
    packing: Any = field(init=False)
    local: Any = field(init=False)  # the backbone's output for this rank's tokens
    lazy: dict[str, Callable[[], Any]] = field(init=False)


_HEAD: ContextVar[_HeadCall | None] = ContextVar("lit_cp_head", default=None)


class ShardedLanguageModel:
    """Installs the wrappers on `model`.

    `run_backbone` calls a function under this shard's own random stream. `check_batch` is shown the whole inputs.
    """

    def __init__(
        self,
        model: Any,
        group: ContextParallelGroup,
        gate: Gate,
        tile: int | None,
        run_backbone: Callable[..., Any] = lambda fn, **inputs: fn(**inputs),
        check_batch: Callable[[Any], None] = lambda inputs: None,
        attend: Callable[..., Tensor] = attention,
    ) -> None:
        self.model, self.group, self.gate, self.tile = model, group, gate, tile
        self.run_backbone, self.check_batch, self.attend = run_backbone, check_batch, attend
        self.trained_tokens = 0  # labels that have entered a differentiable loss; the strategy reads and resets it
        self.saw_labels = False
        self.flash_rules = "flash" in str(model.config._attn_implementation)
        self.backbones = backbones(model)
        self._in_blocks = {part for block in blocks(model) for part in block.modules()}
        # The user's own FSDP units outside the layers must see real outputs, and be called once.
        self._is_lazy = not any(isinstance(m, FSDPModule) and m not in self._in_blocks for m in model.modules())
        use_attention(model, IMPLEMENTATION)
        for backbone in self.backbones:
            wrap_forward(backbone, torch.compiler.disable(self._backbone))
        if model.get_output_embeddings() is not None and "loss_function" in _names_in_forward(model):
            if model.loss_function is ForCausalLMLoss:
                model.loss_function = self._loss
            wrap_forward(model, torch.compiler.disable(self._head))

    def _backbone(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        head = _HEAD.get()
        if head is not None and head.tile is not None:
            return head.tile
        if RUNNING.get() is not None:  # one backbone inside another
            return forward(*args, **kwargs)
        inputs = _by_name(forward, args, kwargs)
        wants_dict = self._wants_dict(inputs)
        self._refuse_unshardable(inputs)
        self.check_batch({name: inputs.get(name) for name in ("input_ids", "attention_mask", "position_ids")})
        packing = Packing(inputs, self.model.config.get_text_config(), self.group, self.flash_rules)
        local_inputs = {
            name: packing.shard(x) if isinstance(x, Tensor) else x
            for name, x in inputs.items()
            if name not in _CONSUMED
        }
        # With a mask, transformers does not take the jumps in a shard's positions for packed documents.
        local_inputs |= {"attention_mask": torch.ones_like(packing.position_ids, dtype=torch.bool)}
        local_inputs |= {"position_ids": packing.position_ids, "use_cache": False, "return_dict": True}
        with _holding(RUNNING, ShardedMask(packing, self.attend)):
            local = self.run_backbone(forward, **local_inputs)

        lazy = {name: self._later(partial(_gathered, packing, name, value)) for name, value in local.items()}
        if head is not None:
            head.packing, head.local, head.lazy = packing, local, lazy
        if head is not None and not head.whole:  # the head runs on one token, and only the rest of its output is used
            routers = {name: lazy[name] for name in local if name == "router_logits"}
            return ShardedOutput(type(local), {"last_hidden_state": local.last_hidden_state[:, :1].detach()}, routers)
        output = ShardedOutput(type(local), {}, lazy)
        output = output if self._is_lazy else output.gathered()
        return output if wants_dict else output.to_tuple()

    def _head(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        inputs = _by_name(forward, args, kwargs)
        keeps_some = isinstance(inputs.get("logits_to_keep"), Tensor) or bool(inputs.get("logits_to_keep"))
        # A subclass's forward may take, do and return anything, so it is called as it is and given every token.
        is_stock = (
            type(self.model).forward.__module__.startswith("transformers.") and self.model.loss_function == self._loss
        )
        call = _HeadCall(forward, whole=keeps_some or not (is_stock and self._is_lazy), adapters=self._head_adapters())
        if call.whole:
            with _holding(_HEAD, call):
                output = forward(*args, **kwargs)
            loss = next((x for x in tree_leaves(output) if isinstance(x, Tensor)), None)
            if inputs.get("labels") is not None and loss is not None and not keeps_some:
                self._count(call.packing.labelled(next_tokens(inputs["labels"]))[2], loss)
            return output

        wants_dict = self._wants_dict(inputs)
        with _holding(_HEAD, call):
            output = forward(**inputs, return_dict=True)

        def logits() -> Tensor:
            return call.packing.gather(self._logits(call, call.local.last_hidden_state)[0])

        def log_probs(targets: Tensor) -> Tensor:
            rows, values, _ = self._log_probs(call, targets)
            return call.packing.gather(
                values.new_zeros(call.packing.tokens).index_copy(0, rows, values), zero_is_exact=True
            )

        lazy = {name: value for name, value in call.lazy.items() if name == "hidden_states"}
        lazy["logits"] = self._later(logits, uses_weights=True)
        sharded = ShardedOutput(type(output), dict(output), lazy, self._later(log_probs, uses_weights=True))
        return sharded if wants_dict else sharded.to_tuple()

    def _loss(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = IGNORED,
        shift_labels: Tensor | None = None,
        **unused: Any,
    ) -> Tensor:
        """Stands in for transformers' causal loss, and returns the whole batch's on every rank."""
        call = _HEAD.get()
        if call is None or call.whole:
            return ForCausalLMLoss(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels)
        targets = next_tokens(labels, ignore_index) if shift_labels is None else shift_labels
        _, values, count = self._log_probs(call, targets.masked_fill(targets == ignore_index, IGNORED))
        self._count(count, values)
        return -self.group.all_reduce(values.sum()) / (
            max(count, 1) if num_items_in_batch is None else num_items_in_batch
        )

    def _log_probs(self, call: _HeadCall, targets: Tensor) -> tuple[Tensor, Tensor, int]:
        """This rank's labelled rows, their log-probabilities, and the number of labels in the whole batch."""
        rows, mine, count = call.packing.labelled(targets)
        hidden = call.local.last_hidden_state

        def of_tile(tile: Tensor, which: slice) -> Tensor:
            return log_probs_of(self._logits(call, tile), mine[None, which])

        hidden = hidden.index_select(1, rows)
        if self.tile is None or len(rows) <= self.tile:
            return rows, of_tile(hidden, slice(None))[0], count
        outside = {
            p: None for m in self.model.modules() if m not in self._in_blocks for p in m.parameters(recurse=False)
        }
        return rows, tiled(of_tile, hidden, self.tile, outside)[0], count

    def _logits(self, call: _HeadCall, hidden: Tensor) -> Tensor:
        if call.adapters != self._head_adapters():
            raise ValueError(
                "Logits are computed when they are read, and the adapters on the head have been switched since this "
                "forward pass. Read them, or call token_log_probs, inside the same disable_adapter() block."
            )
        with _holding(_HEAD, _HeadCall(call.forward, tile=type(call.local)(last_hidden_state=hidden))):
            return call.forward(input_ids=hidden.new_zeros(hidden.shape[:2], dtype=torch.long), return_dict=True).logits

    def _head_adapters(self) -> object:
        head = self.model.get_output_embeddings()
        return repr([getattr(head, name, None) for name in ("disable_adapters", "active_adapters", "merged")])

    def _count(self, labels: int, loss: Tensor) -> None:
        self.trained_tokens += labels * loss.requires_grad
        self.saw_labels |= loss.requires_grad

    def _later(self, fn: Callable[..., Any], uses_weights: bool = False) -> Callable[..., Any]:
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

    def _wants_dict(self, inputs: dict[str, Any]) -> bool:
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


def backbones(model: Any) -> list[Any]:
    """The parts of `model`, or the model itself, that turn tokens into hidden states."""
    embeddings = model.get_input_embeddings()
    found = [
        part
        for part in model.modules()
        if isinstance(part, PreTrainedModel)
        and (part is not model or model.base_model is model)
        and part.get_output_embeddings() is None
        and any(module is embeddings for module in part.modules())
    ]
    if not found:
        raise UnsupportedModelError("it has no backbone apart from its head")
    return found


def use_attention(model: Any, implementation: str) -> None:
    """Gives the model configs of its own first, since it may share them with a model that is not being changed."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(module.__dict__.get("config"), PreTrainedConfig):
            module.config = copy.deepcopy(module.config, copies)
    for config in copies.values():
        if isinstance(config, PreTrainedConfig):
            config._attn_implementation_internal = implementation


def _names_in_forward(model: Any) -> set[str]:
    """The names that the model's forward, and those that it overrides, refer to."""
    forwards = (inspect.unwrap(vars(kind)["forward"]) for kind in type(model).__mro__ if "forward" in kind.__dict__)
    return {name for forward in forwards for name in forward.__code__.co_names}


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


def _by_name(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return (dict(zip(inspect.signature(forward).parameters, args)) if args else {}) | kwargs


@contextmanager
def _holding(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
