"""One rank's activation memory, from running the real sharded code on tensors that have shapes and no storage."""

import copy
import weakref
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers import PreTrainedModel

from lit_cp.context import operator
from lit_cp.estimate.empty_rank import empty_rank
from lit_cp.private import TorchDispatchMode, has_no_storage, tree_leaves
from lit_cp.transforms import loss, recompute, tiling
from lit_cp.transforms.layers import Setting
from lit_cp.transforms.modules import is_stack, outermost
from lit_cp.transforms.options import Options


@dataclass(frozen=True)
class Activations:
    """In bytes. `peak` includes the gradients of parameters outside the blocks."""

    peak: int
    offloaded: int


def trace(
    model: PreTrainedModel, options: Options, tokens: int, ring: int, ulysses: int, precision: str, device_type: str
) -> Activations:
    """For one document with `tokens` tokens on each rank, unfused. `model` is on the meta device, and stays as it is.

    Two layers are run, and each further one keeps what the first kept. Likewise, two tiles show the peak of any
    number, and four ring steps that of any ring.
    """
    model, layers, ring = copy.deepcopy(model), 0, min(ring, 4)
    for _, stack in outermost(model, is_stack):
        layers += len(stack)
        del stack[2:]
    setting = Setting(options, torch.device("cpu"), tries_loss=False, sized_for=device_type)
    ids, counter, marks = torch.zeros(1, tokens * ring * ulysses, dtype=torch.long), _LiveBytes(), []

    def two_tiles(tokens: int, size: int, tiles: Any = tiling.tiles) -> list[slice]:
        return tiles(tokens, size)[:2]

    with (
        empty_rank(model, setting, ring, ulysses, precision) as anatomy,
        mock.patch.object(tiling, "tiles", two_tiles),
        mock.patch.object(loss, "tiles", two_tiles),
        mock.patch.object(recompute, "to_host", counter.to_host),
    ):
        for block in anatomy.blocks:
            block.module.register_forward_pre_hook(lambda *_: marks.append((counter.live, counter.on_host)))
        with counter:
            with torch.autocast("cpu", enabled=precision == "bf16-mixed", cache_enabled=False):
                total = model(input_ids=ids, labels=ids).loss
            total.backward()
    kept, offloaded = (second - first for first, second in zip(marks[0], marks[min(1, layers - 1)]))
    if options.activation_offload:
        kept = 0  # the one input that is still on its way out is already in the peak
    return Activations(counter.peak + kept * max(layers - 2, 0), offloaded * layers)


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
        existing = {id(x.untyped_storage()) for x in tree_leaves((args, kwargs)) if has_no_storage(x)}
        for storage in (x.untyped_storage() for x in tree_leaves(result) if has_no_storage(x)):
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
