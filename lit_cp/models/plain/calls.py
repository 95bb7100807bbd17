"""Number and replace the tensors among a call's arguments.

Tensors are numbered in the order in which they first appear, and one that is passed twice has one number. Tuples are
looked into. Lists and dicts are passed on as they are, since a block may fill them for its caller.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor, nn

from lit_cp.parallel.dry_run import Call

T = TypeVar("T")
Change = Callable[[int, Tensor], Tensor]  # takes a tensor's number, and the tensor


def map_tensors(call: Call, change: Change, like: Sequence[int] | None = None) -> Call:
    """Return the call with `change(number, x)` in place of each tensor, computed once however often `x` is passed.

    Args:
        like: the `numbering` of a call that this one is a copy of, to use in place of its own.
    """
    done: dict[int, Tensor] = {}
    upcoming = iter(numbering(call) if like is None else like)

    def once(x: Tensor) -> Tensor:
        number = next(upcoming)
        if number not in done:
            done[number] = change(number, x)
        return done[number]

    return _map_occurrences(call, once)


def map_output(module: nn.Module, output: T, change: Change) -> T:
    """Do as `map_tensors` to what a module has returned."""
    return map_tensors(Call(module, (output,), {}), change).args[0]


def numbering(call: Call) -> list[int]:
    """Return the number of the tensor at each place where one is passed: `[0, 0, 1]` for `f(x, x, y)`."""
    by_identity: dict[int, int] = {}
    found: list[int] = []

    def note(x: Tensor) -> None:
        found.append(by_identity.setdefault(id(x), len(by_identity)))

    _map_occurrences(call, note)
    return found


def tensors(call: Call) -> list[Tensor]:
    """Return the call's distinct tensors, each at the index of its number."""
    found: dict[int, Tensor] = {}
    map_tensors(call, found.setdefault)
    return list(found.values())


def numbers_by_name(call: Call) -> dict[str, int]:
    """Return the number of each argument that is itself a tensor, by its name in the module's `forward`."""
    named = dict(zip(inspect.signature(call.module.forward).parameters, call.args)) | call.kwargs
    by_identity = {id(x): number for number, x in enumerate(tensors(call))}
    return {name: by_identity[id(x)] for name, x in named.items() if isinstance(x, Tensor)}


def _map_occurrences(call: Call, change: Callable[[Tensor], object]) -> Call:
    args = tuple(_mapped(x, change) for x in call.args)
    return Call(call.module, args, {name: _mapped(x, change) for name, x in call.kwargs.items()})


def _mapped(x: object, change: Callable[[Tensor], object]) -> object:
    # Not a closure: one that calls itself is a reference cycle, and would keep the activations that `change` holds.
    if isinstance(x, Tensor):
        return change(x)
    if type(x) is tuple:
        return tuple(_mapped(item, change) for item in x)
    if isinstance(x, tuple) and hasattr(x, "_make"):  # a named tuple
        return x._make(_mapped(item, change) for item in x)
    return x
