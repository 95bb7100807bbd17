"""A tensor that has the whole sequence's shape, and holds only this rank's tokens.

An operation that has a rule runs on those tokens. Any other runs on the gathered sequence, so none can be wrong.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_cp.compat import torch_compat
from lit_cp.models.plain.advice import LEFT_OVER
from lit_cp.models.plain.place import Place

Rule = Callable[["Op"], Any]  # returns NotImplemented where the operation would mix tokens
RULES: dict[object, Rule] = {}  # `rules.py` and `attention.py` fill it as they are imported

_IN_PLACE = {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or")}
_IN_PLACE |= {"__ixor__", "__ilshift__", "__irshift__", "__setitem__"}


class CannotFollowError(RuntimeError):
    """Code has done something to a sharded tensor that gathering it would not make right."""


class HookComputes(BaseException):
    """A hook that was told the sizes of this rank's share has gone on to use the values."""


class StandIn(Tensor):
    """Stands for a tensor that this rank does not hold."""

    extent: torch.Size  # that tensor's shape
    place: Place

    def whole(self) -> Tensor:
        raise NotImplementedError

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = Op(func, args, kwargs or {})
        if op.key in _AS_STORED:
            with torch_compat.without_subclasses():
                return func(*op.args, **op.kwargs)
        if op.key in _SIZES:
            return _measure(op)
        for share in {x.place.share for x in op.stand_ins}:
            if share.is_over:
                raise CannotFollowError(LEFT_OVER)
            if share.hook == "sizes":
                raise HookComputes
            if share.hook is not None and op.written is not None:  # it must not be started again
                share.hook = None
            share.witness("operation", op)
        rule = RULES.get(op.key) if all(isinstance(x, Sharded) for x in op.stand_ins) else None
        result = NotImplemented if rule is None or "out" in op.kwargs else rule(op)
        return gathered(op, f"`{op.name}` reaches across tokens") if result is NotImplemented else result

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={list(self.extent)}, tokens along dim {self.place.dim})"


class Sharded(StandIn):
    """To autograd, FSDP and checkpoints it is the tensor of this rank's tokens."""

    def whole(self) -> Tensor:
        return self.place.gather(local(self))


class Deferred(StandIn):
    """A result that is seldom read, and is computed whole when it is."""

    compute: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]

    def whole(self) -> Tensor:
        return self.compute(*map(whole, self.inputs))


def sharded(x: Tensor, place: Place) -> Tensor:
    """Turn `x`, which holds this rank's tokens and which nothing else may refer to, into a sharded tensor."""
    extent = torch.Size([*x.shape[: place.dim], place.size, *x.shape[place.dim + 1 :]])
    x.__class__ = Sharded
    vars(x).update(place=place, extent=extent)
    return x


def split(x: Tensor, place: Place) -> Tensor:
    return sharded(place.shard(x), place)


def local(x: Tensor) -> Tensor:
    """What is stored, as a plain tensor that shares its memory."""
    return x.as_subclass(Tensor) if isinstance(x, StandIn) else x


def whole(x: Tensor) -> Tensor:
    return x.whole() if isinstance(x, StandIn) else x


def shape_of(x: Tensor) -> torch.Size:
    return x.extent if isinstance(x, StandIn) else x.shape


def local_at(x: Tensor, place: Place) -> Tensor | None:
    """This rank's tokens of `x`, or None if it is not laid out as `place` says."""
    if isinstance(x, Sharded):
        return local(x) if place.matches(x.place) else None
    return place.shard(x) if x.ndim > place.dim and x.shape[place.dim] == place.size else None


def stand_ins(tree: object) -> list[StandIn]:
    return [x for x in torch_compat.tree_leaves(tree) if isinstance(x, StandIn)]


def all_whole(tree: Any) -> Any:
    return torch_compat.tree_map_only(StandIn, whole, tree) if stand_ins(tree) else tree


def settled(tree: Any) -> Any:
    """With nothing that needs another rank. What is deferred stays so."""

    def settle(x: StandIn) -> Tensor:
        if not isinstance(x, Deferred):
            return x.whole()
        x.inputs = all_whole(x.inputs)
        return x

    return torch_compat.tree_map_only(StandIn, settle, tree) if stand_ins(tree) else tree


@dataclass(frozen=True)
class Op:
    """One call of a function, with a stand-in among its arguments."""

    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @cached_property
    def key(self) -> object:
        """The function, or the attribute that is read or set."""
        return self.func.__self__ if getattr(self.func, "__name__", "") in ("__get__", "__set__") else self.func

    @property
    def name(self) -> str:
        return getattr(self.key, "__name__", None) or getattr(getattr(self.key, "fget", None), "__name__", "forward")

    @cached_property
    def stand_ins(self) -> list[StandIn]:
        return stand_ins((self.args, self.kwargs))

    @property
    def first(self) -> Any:
        return self.args[0] if self.args else self.kwargs.get("input")

    @property
    def written(self) -> Any:
        """What it changes in place."""
        in_place = self.name in _IN_PLACE or (self.name.endswith("_") and not self.name.endswith("__"))
        return self.first if in_place or self.kwargs.get("inplace") else self.kwargs.get("out")

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def on(self, change: Callable[[Any], Any], kind: type = StandIn) -> Any:
        """The result, with `change` applied to the arguments of that kind."""

        def changed(x: Any) -> Any:
            if isinstance(x, kind):
                return change(x)
            if isinstance(x, tuple | list | dict) and any(
                isinstance(leaf, kind) for leaf in torch_compat.tree_leaves(x)
            ):
                return torch_compat.tree_map_only(kind, change, x)
            return x

        return self.func(*map(changed, self.args), **{name: changed(x) for name, x in self.kwargs.items()})


def gathered(op: Op, cause: str) -> Any:
    """Run on the whole sequence. A result that still runs along the tokens is sharded again."""
    place, written = op.stand_ins[0].place, op.written
    place.share.report(cause)
    wholes = {key: x.whole() for key, x in {id(x): x for x in op.stand_ins}.items()}
    if isinstance(written, Sharded):
        wholes[id(written)] = wholes[id(written)].clone()
    for key in wholes.keys() - {id(written)}:
        place.share.witness("copy", wholes[key])
    result = op.on(lambda x: wholes[id(x)])
    if isinstance(written, Sharded):
        local(written).copy_(written.place.shard(wholes[id(written)]))
        return None if result is None else written
    if written is not None or not isinstance(op.stand_ins[0], Sharded):
        return result
    return resharded(result, op.stand_ins[0], wholes.values())


def resharded(result: Any, like: Sharded, copies: Iterable[Tensor] = ()) -> Any:
    """What has `like`'s tokens is split again. A view of one of the `copies` is not, so that a write to it shows."""
    if type(result) is tuple:
        return tuple(resharded(x, like, copies) for x in result)
    if type(result) is not Tensor or result.is_nested:
        return result
    if (result.ndim, result.device, result.layout) != (like.ndim, like.device, like.layout):
        return result
    if any(result.untyped_storage() is x.untyped_storage() for x in copies):
        return result
    places = like.place, Place(like.place.share, like.place.dim, 0, like.place.share.length)
    return next((split(result, place) for place in places if place.size == result.shape[place.dim]), result)


def _measure(op: Op) -> Any:
    x = op.first
    if x.place.share.hook is not None and isinstance(x, Sharded):
        x.place.share.hook = "sizes"
        return op.on(local)
    if op.name == "shape":
        return x.extent
    return op.on(lambda x: torch.empty(x.extent, dtype=x.dtype, device="meta"))


def functions(names: str | Iterable[str]) -> list[object]:
    """torch's functions, methods and attributes of these names."""
    owners = (torch, Tensor, F, torch.special, torch.linalg)
    names = names.split() if isinstance(names, str) else names
    return [getattr(owner, name) for name in names for owner in owners if hasattr(owner, name)]


_SIZES = set(functions("shape size numel nelement nbytes __len__"))
_AS_STORED = {
    torch.autograd.backward,
    torch.autograd.grad,
    *functions(
        "dtype device layout ndim dim ndimension element_size itemsize get_device is_cuda is_cpu is_meta is_nested "
        "is_sparse is_quantized is_xpu is_mps is_complex is_floating_point is_inference requires_grad requires_grad_ "
        "grad grad_fn is_leaf output_nr retain_grad retains_grad register_hook record_stream __hash__"
    ),
    *torch_compat.TENSOR_RECORDS,
}
