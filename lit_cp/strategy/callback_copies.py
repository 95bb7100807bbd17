"""Shard a callback's copy of the module as the module itself is, so that the two can be averaged and swapped.

A copy holds shards and nothing more. If it is called, it gathers its weights and runs whole on every rank.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lit_cp.compat.torch_compat import tensor_tables
from lit_cp.parallel.full_tensors import accept_whole_weights, whole
from lit_cp.strategy.sync_points import RankSync
from lit_cp.weights.saving import allow_saving


@dataclass(frozen=True)
class Copy:
    copy: nn.Module
    original: nn.Module


def find(held: Iterable[Any], module: nn.Module) -> list[Copy]:
    """Copies of the module or of a part of it, before it is sharded. Another model of the same class is not one."""
    own = dict.fromkeys(module.modules())

    def within(part: nn.Module) -> Iterator[Copy]:
        if part in own or any(isinstance(parameter, DTensor) for parameter in part.parameters()):
            return
        if original := next((x for x in own if type(x) is type(part) and _is_copy(part, x)), None):
            yield Copy(part, original)
        else:
            yield from (found for child in part.children() for found in within(child))

    return list(dict.fromkeys(found for x in held if isinstance(x, nn.Module) for found in within(x)))


def _is_copy(copy: nn.Module, original: nn.Module) -> bool:
    """A LightningModule's `configure_model` may have added to it, or sharded it, since."""
    mine, theirs = dict(copy.named_parameters()), dict(original.named_parameters())
    if not mine or any(name not in theirs or x.shape != theirs[name].shape for name, x in mine.items()):
        return False
    if isinstance(copy, LightningModule):
        return True
    return len(mine) == len(theirs) and all(_looks_equal(x, theirs[name]) for name, x in mine.items())


def _looks_equal(x: Tensor, y: Tensor) -> bool:
    if x.is_meta or y.is_meta or isinstance(y, DTensor):
        return True
    return torch.equal(*(z.detach().flatten()[:64].cpu() for z in (x, y)))


@torch.no_grad()
def shard(found: Copy, rank_sync: RankSync) -> None:
    """Once the module is sharded. The copy takes its values, which may be new: read, cast, or rank 0's."""
    shards: dict[Tensor, nn.Parameter] = {}  # so that ties hold
    for name, parameter in dict(found.copy.named_parameters(remove_duplicate=False)).items():
        if parameter not in shards:
            like = found.original.get_parameter(name).detach()  # which may have been cast, unlike the copy
            shards[parameter] = nn.Parameter(like.to(parameter.dtype, copy=True), parameter.requires_grad)
        owner, _, last = name.rpartition(".")
        setattr(found.copy.get_submodule(owner), last, shards[parameter])
    for name, buffer in dict(found.copy.named_buffers()).items():
        owner, _, last = name.rpartition(".")
        like = found.original.get_buffer(name)
        setattr(found.copy.get_submodule(owner), last, like.to(buffer.dtype, copy=True))
    equip(list(found.copy.modules()), Gathering(rank_sync))


def equip(parts: list[nn.Module], gathering: "Gathering") -> None:
    """Let these parts of a copy be loaded, saved and called."""
    accept_whole_weights(parts)
    allow_saving(parts, gathering.rank_sync.before_use)
    for part in parts:
        part.register_forward_pre_hook(gathering.enter)
        part.register_forward_hook(gathering.leave, always_call=True)


class Gathering:
    """Hooks that keep the weights of the outermost part that is called whole, until it returns."""

    def __init__(self, rank_sync: RankSync) -> None:
        self.rank_sync = rank_sync
        self._outermost: nn.Module | None = None
        self._shards: list[tuple[dict[str, Any], str, Tensor]] = []

    def enter(self, module: nn.Module, args: object) -> None:
        if self._outermost is not None:
            return
        self._outermost, tables = module, [tensor_tables(part)[0] for part in module.modules()]
        self._shards = [(table, name, x) for table in tables for name, x in table.items() if isinstance(x, DTensor)]
        if self._shards:
            self.rank_sync.before_use(f"a call of a copy of {type(module).__name__}")
        for table, name, shard in self._shards:
            table[name] = whole(shard)

    def leave(self, module: nn.Module, args: object, output: object) -> None:
        if module is self._outermost:
            for table, name, shard in self._shards:
                table[name] = shard
            self._outermost, self._shards = None, []
