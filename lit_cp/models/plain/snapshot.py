"""Undo what a dry run of a block changes: caches, counters, lists of auxiliary losses, and its own tensors.

A block cannot be copied for a dry run, since its weights are FSDP's and its code may write to globals. So the
containers that it can reach are copied shallowly, and refilled in place afterwards. A module's attributes and buffers
are entries of dicts too, so this also undoes rebinding them and registering new ones.
"""

import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lit_cp.compat import torch_compat
from lit_cp.parallel.dry_run import Call
from lit_cp.parallel.fsdp import local_part

_DEPTH = 7  # references that are followed from a module or an argument
_LARGEST = 2**12  # entries; a larger container is data, and not state
_LARGEST_ON_DEVICE = 2**20  # entries; the copy of a larger tensor waits on the host
_DEAD_ENDS = (str, int, float, type(None), Tensor, nn.Module, ModuleType)  # are not looked into
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "lightning", "lit_cp", "transformers", "diffusers", "peft"}


class Snapshot:
    """Saves the containers and generators that a call can reach, and Python's and numpy's random streams.

    It looks through the call's modules, its arguments, and the globals and closures that the user's code names.
    """

    def __init__(self, call: Call) -> None:
        self._saved: list[tuple[Any, list[Any]]] = []
        self._streams = _streams()
        self._rewinds: list[Callable[[], object]] = [
            partial(random.setstate, random.getstate()),
            partial(np.random.set_state, np.random.get_state()),
        ]
        parts = list(call.module.modules())
        seen: dict[int, Any] = {}
        found = [*map(vars, parts), *map(type, parts), *call.args, *call.kwargs.values()]
        for _ in range(_DEPTH):  # breadth first; `seen` keeps each object alive, so that its id is not reused
            new = {id(x): x for x in found if id(x) not in seen and not isinstance(x, _DEAD_ENDS)}
            seen |= new
            found = [inner for value in new.values() for inner in self._save(value)]

    def _save(self, value: Any) -> list[Any]:
        """Save `value` if it holds state, and return the objects that it refers to."""
        if isinstance(value, list | dict | set | deque):
            if len(value) > _LARGEST:
                return []
            contents = _contents(value)
            self._saved.append((value, contents))
            return contents
        if isinstance(value, torch.Generator):
            self._rewinds.append(partial(value.set_state, value.get_state()))
        return list(_references(value))

    def has_drawn(self) -> bool:
        """Whether a number has been drawn from Python's or numpy's random stream since the snapshot."""
        return _streams() != self._streams

    def restore(self) -> bool:
        """Put everything back. Returns whether a tensor had been left in a container."""
        keeps_tensor = False
        for rewind in self._rewinds:
            rewind()
        for container, before in self._saved:
            now = _contents(container)
            if [*map(id, now)] == [*map(id, before)]:
                continue
            known = {*map(id, before)}
            added = torch_compat.tree_leaves([x for x in now if id(x) not in known])
            keeps_tensor |= any(isinstance(x, Tensor) for x in added)
            _refill(container, before)
        return keeps_tensor


class TensorSnapshot:
    """Undoes writes to a module's own tensors: in place, by `x.data = ...`, or by `resize_`.

    It covers parameters, buffers and tensor attributes. Buffers' values are left to `dry_run`, which copies them.
    """

    def __init__(self, module: nn.Module) -> None:
        attributes = [x for part in module.modules() for x in vars(part).values() if isinstance(x, Tensor)]
        own = [*module.parameters(), *attributes]
        self._memory = [(x, x.data) for x in (*own, *module.buffers()) if _is_ordinary(x)]
        self._values = []
        for x in own:
            stored = local_part(x) if isinstance(x, DTensor) else x
            if _is_ordinary(stored):
                device = "cpu" if stored.numel() > _LARGEST_ON_DEVICE else stored.device
                self._values.append((stored.data, stored.data.to(device, copy=True)))

    def restore(self) -> None:
        """Write only to what has changed, and through `.data`, so that autograd's version counters do not move."""
        for x, memory in self._memory:
            if x.dtype != memory.dtype or x.device != memory.device or not x.is_set_to(memory):
                x.data = memory
        for memory, before in self._values:
            if not torch.equal(memory.to(before.device), before):
                memory.copy_(before)


def _is_ordinary(x: Tensor) -> bool:
    """Whether `x` is a dense tensor with memory. FSDP frees that of another unit's gathered weights."""
    is_dense = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and not x.is_nested
    return is_dense and not x.is_meta and not x.is_inference() and x.untyped_storage().nbytes() > 0


def _streams() -> tuple[object, ...]:
    """Return the state of Python's and numpy's random streams, in a form that `==` compares."""
    return random.getstate(), *(x.tobytes() if isinstance(x, np.ndarray) else x for x in np.random.get_state())


def _contents(container: Any) -> list[Any]:
    """Return a container's items, or a dict's keys and values in turn."""
    return [x for item in container.items() for x in item] if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2]):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def _is_users(code: Any) -> bool:
    """Whether a class or function comes from outside the libraries that lit_cp knows."""
    return str(code.__module__).partition(".")[0] not in _LIBRARIES


def _references(value: Any) -> Iterator[Any]:
    """Yield the objects through which code that holds `value` could reach state."""
    if isinstance(value, tuple):
        yield from value[:_LARGEST]
    elif isinstance(value, type):
        yield from (x for base in value.__mro__ if _is_users(base) for x in vars(base).values())
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, FunctionType) and _is_users(value):
        names = value.__code__.co_names
        for named in map(value.__globals__.get, names):
            is_own_module = isinstance(named, ModuleType) and named.__name__.partition(".")[0] not in _LIBRARIES
            if is_own_module:  # as in `utils.LOSSES.append(...)`
                yield from map(vars(named).get, names)
            else:
                yield named
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # not assigned yet
                yield cell.cell_contents
    elif hasattr(value, "__dict__") and (isinstance(value, SimpleNamespace) or _is_stateful(type(value))):
        yield vars(value)


def _is_stateful(kind: type) -> bool:
    """Whether this is a user's class, or that of a library's key-value cache or of its layers."""
    return _is_users(kind) or "cache" in str(kind.__module__)
