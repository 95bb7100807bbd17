"""Run users' forward hooks inside sharded blocks.

A hook that only reads sizes, as a profiler's does, is told those of this rank's shard. One that computes, or keeps a
tensor for later, works with the whole sequence, as on one device. Which kind it is shows only as it runs, so a hook
that has read local sizes and then computes is stopped, and started again with global ones.
"""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any

import torch
from torch import nn

from lit_cp.compat import torch_compat
from lit_cp.models.plain.sharded_tensor import RestartHook, virtual_tensors
from lit_cp.parallel.modules import is_foreign


class _RestartableHook:
    def __init__(self, hook: Callable[..., Any]) -> None:
        update_wrapper(self, hook, updated=())
        self.hook = hook
        self.__module__ = getattr(hook, "__module__", None) or ""  # by which `is_foreign` knows it for the user's

    def __call__(self, module: nn.Module, *given: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.hook(module, *given)
        virtual = virtual_tensors(given)
        if not virtual:
            return self.hook(module, *given)
        shard = virtual[0].placement.shard
        shard.hook_has_read = "nothing"
        try:
            result = self.hook(module, *given)
            # A result replaces the module's input or output, so it must not rest on local sizes.
            if result is None or shard.hook_has_read != "sizes":
                return result
        except RestartHook:
            pass
        finally:
            shard.hook_has_read = None
        return self.hook(module, *given)


def wrap_hooks(block: nn.Module) -> frozenset[nn.Module]:
    """Wrap the user's forward hooks and pre-hooks in the block, each once. Returns the modules that have any."""
    hooked = set()
    for part in block.modules():
        for table in torch_compat.hook_tables(part)[:2]:
            for key, hook in table.items():
                if is_foreign(hook):
                    table[key] = hook if isinstance(hook, _RestartableHook) else _RestartableHook(hook)
                    hooked.add(part)
    return frozenset(hooked)
