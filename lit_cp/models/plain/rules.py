"""The operations that run on a rank's own tokens, and where each leaves them."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from lit_cp.models.plain.advice import OWN_PRODUCT
from lit_cp.models.plain.place import Place
from lit_cp.models.plain.sharded import (
    RULES,
    CannotFollowError,
    Op,
    Rule,
    Sharded,
    functions,
    local,
    local_at,
    shape_of,
    sharded,
    whole,
)


def _only_first(op: Op) -> Sharded | None:
    return op.first if isinstance(op.first, Sharded) and len(op.stand_ins) == 1 else None


def _result(op: Op, out: Any, place: Place) -> Any:
    if op.written is not None:
        return op.written
    if isinstance(out, tuple):
        return type(out)([sharded(x, place) for x in out])
    return sharded(out, place)


def broadcast_part(x: Tensor, place: Place, ndim: int) -> Tensor | None:
    """What this rank needs of `x`, which is broadcast to `ndim` axes with the tokens at `place`."""
    shape = shape_of(x)
    dim = place.dim + len(shape) - ndim
    if not isinstance(x, Sharded) and (dim < 0 or shape[dim] == 1):
        return x
    return local_at(x, place.at(dim))


def elementwise(op: Op) -> Any:
    tensors = [x for x in (*op.args, *op.kwargs.values()) if isinstance(x, Tensor)]
    if not isinstance(op.written, Sharded | None) or (op.name == "where" and len(op.args) + len(op.kwargs) == 1):
        return NotImplemented
    lead, ndim = op.stand_ins[0], max(len(shape_of(x)) for x in tensors)
    place = lead.place.at(lead.place.dim + ndim - len(lead.extent))
    parts = {id(x): broadcast_part(x, place, ndim) for x in tensors}
    if any(part is None for part in parts.values()):
        return NotImplemented
    return _result(op, op.on(lambda x: parts[id(x)], Tensor), place)


def _random(op: Op) -> Any:
    def drawn() -> Any:
        if op.stand_ins[0].place.local_size == 0:  # the shared stream must move on here as on the other ranks
            op.on(lambda x: torch.zeros(1, dtype=x.dtype, device=x.device), Tensor)
        return elementwise(op)

    return op.stand_ins[0].place.share.draw(drawn)


def _conversion(op: Op) -> Any:
    """Any other tensor gives only its dtype and device."""
    x, mine = op.first, local(op.first)
    out = op.on(lambda other: mine if other is x else local(other))
    if not isinstance(x, Sharded) or not isinstance(out, Tensor):
        return out
    if out.device != mine.device:
        return op.on(whole)
    return x if out is mine else sharded(out, x.place)


def _new(op: Op) -> Any:
    return op.on(local) if _only_first(op) is not None else NotImplemented


def _on_last_axes(count: Callable[[Op], int], op: Op) -> Any:
    if (x := _only_first(op)) is None or x.place.dim >= len(x.extent) - count(op):
        return NotImplemented
    return _result(op, op.on(local), x.place)


def _along(position: int, default: int | None, op: Op) -> Any:
    """It works along the axes that one argument names, and keeps or drops those."""
    given = op.argument(position, "dim", op.kwargs.get("dims", op.kwargs.get("axis", default)))
    if isinstance(given, Tensor):  # max(a, b)
        return elementwise(op)
    dims = given if isinstance(given, tuple | list) else [given]
    if (x := _only_first(op)) is None or not dims or any(type(dim) is not int for dim in dims):
        return NotImplemented
    dims = [dim % len(x.extent) for dim in dims]
    if x.place.dim in dims:
        return NotImplemented
    out = op.on(local)
    dropped = (out[0] if isinstance(out, tuple) else out).ndim < len(x.extent)
    return _result(op, out, x.place.at(x.place.dim - dropped * sum(dim < x.place.dim for dim in dims)))


def _ghost(x: Tensor) -> Tensor:
    return torch.empty(shape_of(x), dtype=x.dtype, device="meta")


def _run_of(x: Sharded, start: int, stop: int) -> Tensor:
    place = replace(x.place, start=x.place.start + start, stop=x.place.start + stop)
    return sharded(local(x).narrow(place.dim, place.rows.start - x.place.rows.start, len(place.rows)), place)


def _split(op: Op) -> Any:
    x = _only_first(op)
    if x is None or op.argument(2, "dim", 0) % len(x.extent) != x.place.dim or not x.place.is_flat:
        return _along(2, 0, op)
    edges = accumulate((part.shape[x.place.dim] for part in op.on(_ghost)), initial=0)
    return tuple(_run_of(x, start, stop) for start, stop in pairwise(edges))


def _reshape(op: Op) -> Any:
    """The tokens stay whole if one new axis holds them, with only factors of their neighbours."""
    x, like = op.first, op.on(_ghost, Tensor)
    if not isinstance(x, Sharded):
        return x.reshape(like.shape)
    if like.dtype != x.dtype or 0 in like.shape:
        return NotImplemented
    old, shape = x.place, like.shape
    before, after = math.prod(x.extent[: old.dim]) * old.outer, math.prod(x.extent[old.dim + 1 :]) * old.inner
    for dim in range(len(shape)):
        (outer, left), (inner, right) = divmod(before, shape[:dim].numel()), divmod(after, shape[dim + 1 :].numel())
        if not left and not right:
            place = replace(old, dim=dim, outer=outer, inner=inner)
            return sharded(local(x).reshape(*shape[:dim], place.local_size, *shape[dim + 1 :]), place)
    return NotImplemented


def _permute(op: Op) -> Any:
    x = op.first
    labelled = torch.empty_strided(x.extent, [*range(1, len(x.extent) + 1)], device="meta")  # a stride names each axis
    return sharded(op.on(local), x.place.at(op.on(lambda _: labelled).stride().index(x.place.dim + 1)))


def _expand(op: Op) -> Any:
    x, shape = op.first, op.on(_ghost, Tensor).shape
    if not isinstance(x, Sharded):
        return x.expand(shape)
    place = x.place.at(x.place.dim + len(shape) - len(x.extent))
    if shape[place.dim] != place.size:
        return NotImplemented
    if op.name in ("repeat", "tile"):
        return sharded(op.on(local), place)
    return sharded(local(x).expand(*shape[: place.dim], place.local_size, *shape[place.dim + 1 :]), place)


def _indexed(x: Tensor, index: Any) -> Tensor | None:
    """A view of `x`, if the index is basic and takes a run of its tokens."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not isinstance(x, Sharded) or not all(
        item is None or item is ... or type(item) in (int, slice) for item in items
    ):
        return None
    rest = [slice(None)] * (len(x.extent) - sum(type(item) in (int, slice) for item in items))
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = rest
    at = [i for i, item in enumerate(items) if item is not None][x.place.dim]
    if type(items[at]) is not slice:
        return None
    start, stop, step = items[at].indices(x.place.size)
    if step != 1 or stop <= start or (stop - start < x.place.size and not x.place.is_flat):
        return None
    items[at] = slice(None)
    part = x if stop - start == x.place.size else _run_of(x, start, stop)
    return sharded(local(part)[tuple(items)], vars(part)["place"].at(sum(type(item) is not int for item in items[:at])))


def _get_item(op: Op) -> Any:
    return NotImplemented if (part := _indexed(*op.args)) is None else part


def _set_item(op: Op) -> Any:
    x, index, value = op.args
    if (part := _indexed(x, index)) is None or (isinstance(value, Tensor) and value.ndim > part.ndim):
        return NotImplemented
    part.copy_(value if isinstance(value, Tensor) else torch.as_tensor(value, dtype=x.dtype))
    return None


def _join(op: Op) -> Any:
    tensors, lead, stacks = op.argument(0, "tensors"), op.stand_ins[0], op.name == "stack"
    dim, place = op.argument(1, "dim", op.kwargs.get("axis", 0)) % (len(lead.extent) + stacks), lead.place
    if stacks or dim != place.dim:
        parts: list[Any] = [local_at(x, place) for x in tensors]
        if any(part is None for part in parts):
            return NotImplemented
        return sharded(op.func(parts, dim), place.at(place.dim + (stacks and dim <= place.dim)))
    if not all(isinstance(x, Sharded) and x.place.is_flat for x in tensors):
        return NotImplemented
    if not all(b.place.matches(replace(a.place, start=a.place.stop, stop=b.place.stop)) for a, b in pairwise(tensors)):
        return NotImplemented
    return sharded(op.on(local), replace(place, stop=tensors[-1].place.stop))


def _contract(operands: list[Tensor], axes: list[str], result: str, run: Callable[..., Tensor]) -> Any:
    """A product in Einstein's notation. An operand whose tokens lie along another axis is gathered alone."""
    held = [(x.place, names[x.place.dim]) for x, names in zip(operands, axes) if isinstance(x, Sharded)]
    place, name = held[0]
    if name not in result or any(names.count(name) > 1 for names in axes):
        return NotImplemented
    parts = []
    for x, names in zip(operands, axes):
        part = broadcast_part(x, place.at(names.index(name)), len(names)) if name in names else x
        if part is None:
            return NotImplemented
        if isinstance(part, Sharded):
            place.share.witness("attention" if place.tokens == place.share.length else "shard", True)
            place.share.report(OWN_PRODUCT)
        parts.append(whole(part))
    return sharded(run(*parts), place.at(result.index(name)))


def _matmul(op: Op) -> Any:
    if len(op.args) != 2 or min(ranks := [len(shape_of(x)) for x in op.args]) < 2:
        return NotImplemented
    left, right, result = ("ABCDEFGH"[8 - (rank - 2) :] for rank in (*ranks, max(ranks)))
    return _contract([*op.args], [left + "ij", right + "jk"], result + "ik", op.func)


def _einsum(op: Op) -> Any:
    equation, *operands = op.args
    if not isinstance(equation, str) or "->" not in equation:
        return NotImplemented
    operands = [*operands[0]] if isinstance(operands[0], list | tuple) else operands
    given, result = equation.replace(" ", "").split("->")
    counts = [len(shape_of(x)) - len(names.replace("...", "")) for x, names in zip(operands, given.split(","))]
    axes = [names.replace("...", "01234567"[8 - count :]) for names, count in zip(given.split(","), counts)]
    return _contract(operands, axes, result.replace("...", "01234567"[8 - max(counts) :]), partial(op.func, equation))


def _raw(op: Op) -> Any:
    raise CannotFollowError(
        f"`{op.name}` uses a tensor's memory or changes its shape in place, which lit_cp cannot follow"
    )


def _with_in_place(names: str) -> list[str]:
    return [name + suffix for name in names.split() for suffix in ("", "_")]


_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor eq ne lt le gt ge neg pos abs invert"
_ELEMENTWISE = """
    add sub subtract rsub mul multiply div divide true_divide floor_divide remainder fmod pow neg negative abs sign
    square sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh erf
    erfc floor ceil round trunc frac clamp clamp_min clamp_max clip maximum minimum lerp addcmul addcdiv where
    masked_fill nan_to_num eq ne lt le gt ge isnan isinf isfinite logical_and logical_or logical_not logical_xor
    bitwise_and bitwise_or bitwise_not logaddexp complex polar conj real imag copy fill zero sigmoid logsigmoid relu
    relu6 leaky_relu elu selu celu gelu silu mish softplus softsign hardtanh hardswish hardsigmoid threshold
"""
_TABLE: list[tuple[Rule, str | list[str]]] = [
    (elementwise, _with_in_place(_ELEMENTWISE)),
    (elementwise, [f"__{kind}{name}__" for name in _OPERATORS.split() for kind in ("", "r", "i")]),
    (_random, _with_in_place("dropout alpha_dropout bernoulli uniform exponential")),
    (_random, "normal_ rand_like randn_like"),
    (_conversion, "to type type_as float double half bfloat16 long int bool cpu cuda contiguous clone detach data"),
    (_conversion, "zeros_like ones_like empty_like full_like is_contiguous"),
    (_new, "new_zeros new_ones new_empty new_full new_tensor"),
    (partial(_on_last_axes, lambda op: 0), "view_as_real"),
    (partial(_on_last_axes, lambda op: 1), "linear view_as_complex"),
    (partial(_on_last_axes, lambda op: len(op.argument(1, "normalized_shape"))), "layer_norm rms_norm"),
    (partial(_on_last_axes, lambda op: len(op.argument(1, "pad")) // 2), "pad"),
    (partial(_along, 1, None), "sum mean prod var std var_mean std_mean amax amin max min argmax argmin any all"),
    (partial(_along, 1, None), "softmax log_softmax logsumexp cumsum cumprod narrow select index_select"),
    (partial(_along, 1, -1), "glu sort argsort"),
    (partial(_along, 1, 0), "unbind"),
    (partial(_along, 2, None), "norm vector_norm roll repeat_interleave"),
    (partial(_along, 2, -1), "topk"),
    (partial(_along, 2, 1), "normalize"),
    (lambda op: _along(1, None, op) if len(op.args) < 3 else NotImplemented, "flip"),
    (_split, "split split_with_sizes chunk"),
    (_reshape, "view reshape view_as reshape_as flatten unflatten squeeze unsqueeze"),
    (_permute, "transpose swapaxes swapdims permute movedim moveaxis t T mT"),
    (_expand, "expand expand_as broadcast_to repeat tile"),
    (_get_item, "__getitem__"),
    (_set_item, "__setitem__"),
    (_join, "cat concat concatenate stack"),
    (_matmul, "matmul __matmul__ bmm mm"),
    (_einsum, "einsum"),
    (_raw, "data_ptr untyped_storage storage set_ resize_ squeeze_ unsqueeze_ transpose_ t_ as_strided_ detach_"),
]
RULES.update({function: rule for rule, names in _TABLE for function in functions(names)})
