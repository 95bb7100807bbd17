"""The tensors among a call's arguments. Lists and dicts are left as they are, since a block may fill them."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from lit_cp.transforms.rehearsal import Call


def mapped(call: Call, change: Callable[[int, Tensor], Tensor]) -> Call:
    """`change(number, x)` is called once for each tensor, however often it is passed."""
    done: dict[int, Tensor] = {}

    def visit(x: Any) -> Any:
        if isinstance(x, Tensor):
            if id(x) not in done:
                done[id(x)] = change(len(done), x)
            return done[id(x)]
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
