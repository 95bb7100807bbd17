"""One rank of a job, on tensors that have shapes and no storage. It runs the real sharded code, and sends nothing."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from lit_cp import private
from lit_cp.comm.exchange import Post, nowhere
from lit_cp.context import operator
from lit_cp.context.group import ContextParallelGroup
from lit_cp.context.ring import rows_a_step
from lit_cp.kernels.base import Kernel
from lit_cp.kernels.choose import Ranking
from lit_cp.models import weights
from lit_cp.models.hf.describe import describe
from lit_cp.models.hf.shard import shard_model
from lit_cp.transforms import loss
from lit_cp.transforms.anatomy import Anatomy
from lit_cp.transforms.gate import Gate
from lit_cp.transforms.layers import Setting


def tensor_slice(config: PreTrainedConfig, ranks: int) -> PreTrainedModel:
    """A model, on the meta device, with one tensor-parallel rank's share of the heads and of a dense MLP."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    if ranks > 1:
        text.head_dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        names = ["num_attention_heads", "num_key_value_heads"]
        names += ["intermediate_size"] if any(".mlp." in key for key in text.base_model_tp_plan or {}) else []
        for name in filter(lambda name: getattr(text, name, None), names):
            setattr(text, name, getattr(text, name) // ranks)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


@contextmanager
def empty_rank(model: PreTrainedModel, setting: Setting, ring: int, ulysses: int, precision: str) -> Iterator[Anatomy]:
    """Shards `model`, which is on the meta device, in place. It can be called inside the block."""
    if precision == "bf16-true" or setting.options.gather_bf16:
        weights.cast(model, torch.bfloat16)
    anatomy = describe(model.train())
    _drop_storage(model)
    shard_model(anatomy, _SilentGroup(ring * ulysses, ulysses, setting.options.fp8), Gate(), setting)
    for block in anatomy.blocks:
        for parameter in block.module.parameters():  # FSDP reduces a block's gradients away at once
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    widens = loss.has_widening_product(torch.device(setting.sized_for or "cpu"))
    with ExitStack() as stack:
        for owner, name, stand_in in [
            (operator, "kernels_for", lambda *args: Ranking.fixed([_AllocatingKernel()])),
            (operator, "rows_a_step", lambda device_type: rows_a_step(setting.sized_for or device_type)),
            (F, "grouped_mm", _as_one_expert),
            (loss, "has_widening_product", lambda device: widens),
        ]:
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        yield anatomy


def _as_one_expert(x: Tensor, experts: Tensor, offs: Tensor) -> Tensor:
    """Memory and work do not depend on the routing. Without storage, torch's own product takes only bf16."""
    with torch.autocast("cpu", enabled=False):
        return x @ experts[0]


def _drop_storage(model: nn.Module) -> None:
    made: dict[Tensor, Tensor] = {}
    like = private.without_storage((), torch.float32)
    for table in (table for module in model.modules() for table in private.tensor_tables(module)):
        for name, real in table.items():
            if real is not None:
                empty = private.without_storage(real.shape, real.dtype, like)
                empty = nn.Parameter(empty, real.requires_grad) if isinstance(real, nn.Parameter) else empty
                table[name] = made.setdefault(real, empty)


class _SilentGroup(ContextParallelGroup):
    """The first rank of a group whose other ranks do not exist."""

    def __init__(self, size: int, ulysses_size: int, fp8: bool) -> None:
        super().__init__(fp8=fp8)
        self.process_group, self.size, self.rank = None, size, 0
        self.ulysses_size = ulysses_size

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def agree(self, facts: dict[str, Any]) -> None:
        pass

    def posts(self, ulysses_size: int) -> tuple[Post, Post]:
        return nowhere, nowhere


class _AllocatingKernel(Kernel):
    name = "allocating"

    def supports(self, *options: Any) -> bool:  # type: ignore[override]
        return True

    def forward(self, call: Any, softmax: Any, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return q.new_empty(*q.shape[:2], v.shape[2]), q.new_empty(q.shape[:2], dtype=torch.float32)

    def backward(self, call: Any, softmax: Any, dout: Tensor, *saved: Tensor) -> Any:  # type: ignore[override]
        return tuple(x.new_empty(x.shape) for x in saved[:3])
