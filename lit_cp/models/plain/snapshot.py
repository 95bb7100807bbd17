"""Undo what a trial run of a block leaves in Python objects: caches, counters and lists of auxiliary losses."""

import inspect
import sys
from collections import deque
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from lit_cp import private
from lit_cp.transforms.rehearsal import Call

_DEPTH = 4  # references that are followed from a module or an argument
_LARGEST = 2**14  # entries; a larger container is data, and not state
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "lightning", "lit_cp"}


class Snapshot:
    """The containers that a call can reach: through its modules, its arguments and the names in its code."""

    def __init__(self, call: Call) -> None:
        self._saved: dict[int, tuple[Any, list[Any]]] = {}
        parts = list(call.module.modules())
        found = [*map(vars, parts), *call.args, *call.kwargs.values()]
        found += [value for kind in set(map(type, parts)) for value in _named_by(kind)]
        for _ in range(_DEPTH):
            found = [inner for value in found for inner in self._save(value)]

    def _save(self, value: Any) -> list[Any]:
        if isinstance(value, tuple):
            return list(value[:_LARGEST])
        if not isinstance(value, list | dict | set | deque):
            is_state = isinstance(value, SimpleNamespace) or (_is_users(type(value)) and hasattr(value, "__dict__"))
            return [vars(value)] if is_state and not isinstance(value, nn.Module | Tensor | type) else []
        if id(value) in self._saved or len(value) > _LARGEST:
            return []
        self._saved[id(value)] = value, _contents(value)
        return _contents(value)

    def restore(self) -> bool:
        """Returns whether a tensor had been left in one of them."""
        keeps_tensor = False
        for container, before in self._saved.values():
            now = _contents(container)
            if [*map(id, now)] == [*map(id, before)]:
                continue
            known = {*map(id, before)}
            added = private.tree_leaves([x for x in now if id(x) not in known])
            keeps_tensor |= any(isinstance(x, Tensor) for x in added)
            container.clear()
            if isinstance(container, dict):
                for key, value in zip(before[::2], before[1::2]):
                    container[key] = value
            else:
                (container.update if isinstance(container, set) else container.extend)(before)
        return keeps_tensor


def _contents(container: Any) -> list[Any]:
    return [x for item in container.items() for x in item] if isinstance(container, dict) else list(container)


def _is_users(kind: type) -> bool:
    return kind.__module__ == "__main__" or str(kind.__module__).partition(".")[0] not in _LIBRARIES


def _named_by(kind: type) -> Iterator[Any]:
    """A class's attributes, and the globals and enclosed variables that its methods name."""
    for value in (value for base in kind.__mro__ if _is_users(base) for value in vars(base).values()):
        if inspect.isfunction(value):
            yield from (value.__globals__.get(name) for name in value.__code__.co_names)
            for cell in value.__closure__ or ():
                try:
                    yield cell.cell_contents
                except ValueError:  # not assigned yet
                    continue
        else:
            yield value
