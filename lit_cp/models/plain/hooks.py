"""Users' forward hooks inside sharded blocks.

One that only asks for sizes is told those of this rank's share. One that computes, or keeps a tensor for later, works
with the whole sequence, as on one device. Which kind it is shows only as it runs, so it may be started twice.
"""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any

import torch
from torch import nn

from lit_cp.compat import torch_compat
from lit_cp.models.plain.sharded import HookComputes, stand_ins
from lit_cp.parallel.modules import is_foreign


class _Hook:
    def __init__(self, hook: Callable[..., Any]) -> None:
        update_wrapper(self, hook, updated=())
        self.hook, self.__module__ = hook, getattr(hook, "__module__", None) or ""

    def __call__(self, module: nn.Module, *given: Any) -> Any:
        if torch.compiler.is_compiling() or not (held := stand_ins(given)):
            return self.hook(module, *given)
        share = held[0].place.share
        share.hook = "nothing"
        try:
            result = self.hook(module, *given)
            if result is None or share.hook != "sizes":
                return result
        except HookComputes:
            pass
        finally:
            share.hook = None
        return self.hook(module, *given)


def adopt_hooks(block: nn.Module) -> frozenset[nn.Module]:
    """Returns the modules that have such hooks."""
    hooked = set()
    for part in block.modules():
        for table in torch_compat.hook_tables(part)[:2]:
            for key, hook in table.items():
                if is_foreign(hook):
                    table[key] = hook if isinstance(hook, _Hook) else _Hook(hook)
                    hooked.add(part)
    return frozenset(hooked)
