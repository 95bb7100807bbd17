"""The tensors among a call's arguments. Lists and dicts are left as they are, since a block may fill them."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from lit_cp.parallel.dry_run import Call


def mapped(call: Call, change: Callable[[int, Tensor], Tensor], like: Sequence[int] | None = None) -> Call:
    """`change(number, x)` is called once for each tensor, however often it is passed.

    `like` is the `numbering` of a call that this one is a copy of.
    """
    done: dict[int, Tensor] = {}
    upcoming = iter(numbering(call) if like is None else like)

    def once(x: Tensor) -> Tensor:
        if (number := next(upcoming)) not in done:
            done[number] = change(number, x)
        return done[number]

    return _each(call, once)


def numbering(call: Call) -> list[int]:
    """The tensor's number, wherever one is passed."""
    known: dict[int, int] = {}
    found: list[int] = []
    _each(call, lambda x: found.append(known.setdefault(id(x), len(known))))
    return found


def _each(call: Call, change: Callable[[Tensor], object]) -> Call:
    def visit(x: Any) -> Any:
        if isinstance(x, Tensor):
            return change(x)
        if type(x) is tuple:
            return tuple(map(visit, x))
        return x._make(map(visit, x)) if isinstance(x, tuple) and hasattr(x, "_make") else x

    return Call(call.module, visit(call.args), {name: visit(x) for name, x in call.kwargs.items()})


def tensors(call: Call) -> list[Tensor]:
    """By the numbers that `mapped` gives them."""
    found: dict[int, Tensor] = {}
    mapped(call, found.setdefault)
    return list(found.values())


def numbers(call: Call) -> dict[str, int]:
    """Of the tensors that are arguments themselves, by the arguments' names."""
    named = dict(zip(inspect.signature(call.module.forward).parameters, call.args)) | call.kwargs
    by_identity = {id(x): number for number, x in enumerate(tensors(call))}
    return {name: by_identity[id(x)] for name, x in named.items() if isinstance(x, Tensor)}
