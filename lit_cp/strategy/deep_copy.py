"""`copy.deepcopy` of a sharded module, or of a part, which FSDP refuses. The result is a copy as `copies.py` has them.

It is made from the module's present state, without what parallelising added to it.
"""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

from lit_cp.strategy.callback_copies import Gathering, equip
from lit_cp.strategy.sync_points import RankSync

_ADDED = object()
_SET_BY_TRAINERS = ("log", "toggle_optimizer", "untoggle_optimizer")


@dataclass(frozen=True)
class Plain:
    """One part of a module, before it was parallelised."""

    kind: Any
    attributes: dict[str, Any]
    hooks: dict[str, set[int]]


def note_plain(module: nn.Module) -> dict[nn.Module, Plain]:
    """Empty if the user has sharded some of it already."""
    if any(isinstance(part, FSDPModule) for part in module.modules()):
        return {}
    return {part: Plain(type(part), dict(vars(part)), _hooks(part)) for part in module.modules()}


def allow_copies(before: dict[nn.Module, Plain], rank_sync: RankSync) -> None:
    for part, plain in before.items():
        now = {*vars(part), "__deepcopy__", *(name for name in _SET_BY_TRAINERS if hasattr(plain.kind, name))}
        undo = {name: plain.attributes.get(name, _ADDED) for name in now}
        undo = {name: old for name, old in undo.items() if old is _ADDED or old is not vars(part)[name]}
        hooks = {name: keys - plain.hooks.get(name, set()) for name, keys in _hooks(part).items()}
        vars(part)["__deepcopy__"] = partial(_copy, part, plain.kind, undo, hooks, rank_sync)


def _hooks(part: nn.Module) -> dict[str, set[int]]:
    return {name: set(table) for name, table in vars(part).items() if "_hooks" in name and isinstance(table, dict)}


def _copy(
    part: nn.Module,
    kind: Any,
    undo: dict[str, Any],
    hooks: dict[str, set[int]],
    rank_sync: RankSync,
    memo: dict[Any, Any],
) -> nn.Module:
    twin = memo[id(part)] = object.__new__(kind)
    for parameter in part.parameters(recurse=False):
        if id(parameter) not in memo:
            memo[id(parameter)] = nn.Parameter(parameter.detach().clone(), parameter.requires_grad)
    state = {name: undo.get(name, value) for name, value in kind.__getstate__(part).items()}
    state = {name: value for name, value in state.items() if value is not _ADDED}
    for name in hooks.keys() & state.keys():
        state[name] = type(state[name])((key, x) for key, x in state[name].items() if key not in hooks[name])
    twin.__setstate__(copy.deepcopy(state, memo))
    equip([twin], memo.setdefault(Gathering, Gathering(rank_sync)))
    return twin
