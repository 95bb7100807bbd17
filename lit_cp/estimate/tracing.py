"""One rank's activation memory, from running the real sharded code on tensors that have shapes and no storage."""

import copy
import weakref
from contextlib import ExitStack
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from lit_cp.context import operator
from lit_cp.context.group import ContextParallelGroup
from lit_cp.kernels.base import Kernel
from lit_cp.models import weights
from lit_cp.models.parallelize import shard_language_model
from lit_cp.transforms import recompute, tiling
from lit_cp.transforms.gate import Gate
from lit_cp.transforms.modules import blocks, is_stack, outermost
from lit_cp.transforms.options import Options


@dataclass(frozen=True)
class Activations:
    """In bytes. `peak` includes the gradients of parameters outside the blocks."""

    peak: int
    offloaded: int


def tensor_slice(config: Any, ranks: int) -> Any:
    """A model, on the meta device, with one tensor-parallel rank's share of the heads and of a dense MLP."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    if ranks > 1:
        text.head_dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        plan = text.base_model_tp_plan or {}
        names = ["num_attention_heads", "num_key_value_heads"] + ["intermediate_size"] * any(
            ".mlp." in key for key in plan
        )
        for name in filter(lambda name: getattr(text, name, None), names):
            setattr(text, name, getattr(text, name) // ranks)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def trace(
    model: Any, options: Options, tokens: int, ring: int, ulysses: int, precision: str, device_type: str
) -> Activations:
    """For one document with `tokens` tokens on each rank. `model` is on the meta device, and is left as it is.

    Two layers are run, and each further one keeps what the first kept. Likewise, two tiles show the peak of any
    number, and four ring steps that of any ring.
    """
    layers, model = len(blocks(model)), copy.deepcopy(model)
    for _, stack in outermost(model, is_stack):
        del stack[2:]
    if precision == "bf16-true" or options.gather_bf16:
        weights.cast(model, torch.bfloat16)
    _make_fake(model)
    group = _SilentGroup(min(ring, 4) * ulysses, ulysses, options.fp8)
    shard_language_model(model.train(), group, Gate(), options, torch.device(device_type))
    if options.recomputes:
        recompute.checkpoint_blocks(blocks(model), options, torch.device("cpu"))

    counter, marks = _LiveBytes(), []
    for block in blocks(model):
        block.register_forward_pre_hook(lambda *_: marks.append((counter.live, counter.on_host)))
        for parameter in block.parameters():  # FSDP reduces a block's gradients away at once
            parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    ids, all_tiles = torch.zeros(1, tokens * group.size, dtype=torch.long), tiling.tiles
    with ExitStack() as stack:
        for owner, name, stand_in in [
            (tiling, "tiles", lambda *args: all_tiles(*args)[:2]),
            (recompute, "to_host", counter.to_host),
            (operator, "candidates", lambda *args: [_AllocatingKernel()]),
            (torch.distributed, "all_to_all_single", lambda *args, **_: SimpleNamespace(wait=bool, message=args[1])),
        ]:
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        with counter:
            with torch.autocast("cpu", enabled=precision == "bf16-mixed", cache_enabled=False):
                loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
    kept, offloaded = (second - first for first, second in zip(marks[0], marks[min(1, layers - 1)]))
    if options.activation_offload:
        kept = 0  # the one input that is still on its way out is already in the peak
    return Activations(counter.peak + kept * max(layers - 2, 0), offloaded * layers)


def _make_fake(model: nn.Module) -> None:
    made: dict[Tensor, Any] = {}
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in model.modules():
            for table in (module._parameters, module._buffers):
                for name, real in table.items():
                    if real is not None:
                        fake = torch.empty(real.shape, dtype=real.dtype)
                        table[name] = made.setdefault(real, nn.Parameter(fake) if table is module._parameters else fake)  # type: ignore[assignment]


class _SilentGroup(ContextParallelGroup):
    """The first rank of a group whose other ranks do not exist."""

    def __init__(self, size: int, ulysses_size: int, fp8: bool) -> None:
        super().__init__(fp8=fp8)
        self.process_group, self.size, self.rank = SimpleNamespace(size=lambda: size), size, 0
        self.ulysses_size = ulysses_size

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def agree(self, facts: dict[str, Any]) -> None:
        pass


class _AllocatingKernel(Kernel):
    name = "allocating"

    def supports(self, *options: Any) -> bool:  # type: ignore[override]
        return True

    def forward(self, call: Any, softmax: Any, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return q.new_empty(*q.shape[:2], v.shape[2]), q.new_empty(q.shape[:2], dtype=torch.float32)

    def backward(self, call: Any, softmax: Any, dout: Tensor, *saved: Tensor) -> Any:  # type: ignore[override]
        return tuple(x.new_empty(x.shape) for x in saved[:3])


class _LiveBytes(TorchDispatchMode):
    """Counts the storage of every fake tensor that an operator creates, until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = self.on_host = 0
        self._counting = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "lit_cp":  # look inside, at the executor's own buffers
            with self:
                return (operator.run_backward if "backward" in op.name() else operator.run_forward)(*args)
        result = op(*args, **(kwargs or {}))
        existing = {id(x.untyped_storage()) for x in tree_leaves((args, kwargs)) if isinstance(x, FakeTensor)}
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, FakeTensor)):
            if id(storage) not in existing and self._counting:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)

    def to_host(self, x: Tensor) -> Tensor:
        self.on_host += x.nbytes
        self._counting = False
        host = x.new_empty(x.shape)
        self._counting = True
        return host
