"""Decide how a block runs: which arguments are split along which axis, and what its parts are given."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, permutations
from typing import Any

import torch
from torch import Tensor, nn

from lit_cp.context.group import ContextParallelGroup
from lit_cp.models.plain.advice import NESTED, NO_TENSOR, NO_TOKENS
from lit_cp.models.plain.calls import mapped, numbers, tensors
from lit_cp.models.plain.parts import holds_slices
from lit_cp.models.plain.place import Place, Share
from lit_cp.models.plain.plan import Axes, Plan, Style
from lit_cp.models.plain.verify import disproof
from lit_cp.models.plain.watch import Abandoned, Findings, Places, watch
from lit_cp.parallel.dry_run import Call, Together
from lit_cp.parallel.shortening import SHORT

Split = tuple[tuple[int, int], ...]  # the number and token axis of each tensor that is split, in the sequence's order


@dataclass(frozen=True)
class Verdict:
    split: Split = ()  # empty if the block runs whole
    is_ordered: bool = True  # not every query sees the same keys
    styles: dict[nn.Module, Style] = field(default_factory=dict)
    causes: dict[str, nn.Module] = field(default_factory=dict)  # of running on all tokens, each with its part
    shown: set[tuple[nn.Module, Hashable]] = field(default_factory=set)  # where local parts were seen to be so


def places_of(call: Call, split: Split, share: Share | None = None) -> Places:
    given = tensors(call)
    edges = list(accumulate((given[number].shape[dim] for number, dim in split), initial=0))
    share = share or Share(edges[-1], torch.empty(0, device="cpu"), None)
    places = {number: Place(share, dim, start, stop) for (number, dim), start, stop in zip(split, edges, edges[1:])}
    return {n: place for m, place in places.items() for n, x in enumerate(given) if _is_twin(x, given[m])} | places


def _is_twin(x: Tensor, other: Tensor) -> bool:
    """FSDP turns a tensor that is passed as query, key and value into three views."""
    is_like = can_split(x) and can_split(other) and (x.dtype, x.device) == (other.dtype, other.device)
    return is_like and x.is_set_to(other)


def declared_split(call: Call, axes: Axes, name: str) -> Split:
    given, by_name = tensors(call), numbers(call)
    for argument, dim in axes.items():
        if argument not in by_name or not -given[by_name[argument]].ndim <= dim < given[by_name[argument]].ndim:
            found = f"has the shape {list(given[by_name[argument]].shape)}" if argument in by_name else "is no tensor"
            raise ValueError(f"cp_plan splits {argument!r} of {name} along dim {dim}, but it {found}.")
    return tuple({by_name[argument]: dim % given[by_name[argument]].ndim for argument, dim in axes.items()}.items())


def can_split(x: Tensor) -> bool:
    is_plain = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and not x.is_nested
    return is_plain and x.is_floating_point() and x.ndim > 1 and x.numel() > 0


@dataclass(frozen=True)
class Judge:
    """For one call of a block, on the whole sequence. Every rank that holds the batch must ask the same of it."""

    forward: Callable[..., Any]  # the block's own
    call: Call
    plan: Plan
    hooked: frozenset[nn.Module]
    group: ContextParallelGroup
    together: Together
    proves: bool
    is_checkpointed: bool

    @property
    def _declared(self) -> dict[nn.Module, Style]:
        parts = list(self.call.module.modules())
        styles: dict[nn.Module, Style] = {part: "local" for part in parts if holds_slices(part)}
        return styles | {part: self.plan.styles[part] for part in parts if part in self.plan.styles}

    def search(self) -> Verdict:
        """The tokens are the axis along which the block attends. Without attention, it is the longest."""
        block, fallback = self.call.module, None
        for split in self._candidates():
            try:
                found = None if fallback is None or split[1:] else self._glance(split, fallback[0])
                stop = _is_join if split[1:] else _never
                found = found or self._watch(places_of(self.call, split), self._declared, stop)
            except Abandoned:
                continue
            # No axis can make a part fail, so another would fare no better.
            if self._first(found.attends or (found.fault is not None and not split[1:])):
                return self.examine(split, places_of(self.call, split), found)
            if not split[1:]:
                fallback = fallback or (split, found)
                if not self._first(found.has_softmax):
                    break
        if fallback is None:
            given = tensors(self.call)
            cause = NESTED if any(x.is_nested for x in given) else NO_TENSOR
            return Verdict(causes={} if any(map(can_split, given)) else {cause: block})
        split, found = fallback
        ndim = tensors(self.call)[split[0][0]].ndim
        if ndim == 2 or split[0][1] == ndim - 1 or self._first(found.attends_across):
            return Verdict()  # there is no sequence, or it is shorter than the group
        if self._first(found.multiplies):
            return self.examine(split, places_of(self.call, split), found)
        return Verdict(causes={NO_TOKENS: block})

    def examine(self, split: Split, places: Places, found: Findings | None = None) -> Verdict:
        """A part that cannot be followed is given the whole sequence, and the rest is tried again."""
        block, styles, causes = self.call.module, self._declared, {}
        parts = list(block.modules())
        while True:
            found = found or self._watch(places, styles)
            mine = found.fault and (parts.index(found.fault[0]), found.fault[1])
            if (fault := next(filter(None, self.together(mine)), None)) is None:
                break
            part, cause = parts[fault[0]], fault[1]
            if part is block or styles.get(part) == "whole":
                return Verdict(causes={cause: block})
            styles[part], causes[cause], found = "whole", part, None
        agreed = set.intersection(*self.together({parts.index(part) for part in found.local}))
        styles |= {parts[index]: "local" for index in agreed}
        causes |= found.causes
        if self.proves:  # cutting a call short could send a gathered operation's indices out of range
            verification = disproof(self.forward, self.call, places, styles, self.group, self.together, not causes)
            if (difference := next(filter(None, self.together(verification)), None)) is not None:
                return Verdict(causes={f"sharded, it differs from the whole block on a probe: {difference}": block})
        return Verdict(split, self._first(found.is_ordered or not found.attends), styles, causes, found.shown)

    def _glance(self, split: Split, tokens: Split) -> Findings | None:
        """Watch a less likely axis, with the likeliest, `tokens`, cut short. None unless that rules the axis out.

        Split along any axis but its tokens, a block computes the whole sequence on every rank. With attention that is
        written as `q @ k.mT`, that would take many times the memory of a sharded step.
        """
        ((holder, axis),) = tokens
        if (length := tensors(self.call)[holder].shape[axis]) <= SHORT:
            return None

        def cut(number: int, x: Tensor) -> Tensor:
            for dim in [axis] if number == holder else range(0 if x.is_nested else x.ndim):
                if x.shape[dim] == length and (number, dim) != split[0]:
                    x = x.narrow(dim, 0, SHORT)
            return x.fmod(SHORT) if x.dtype in (torch.int32, torch.int64) else x  # indices must stay in range

        short = mapped(self.call, cut)
        found = watch(self.forward, short, places_of(short, split), self._declared, self.hooked, self.is_checkpointed)
        return None if any(self.together(found.attends or found.fault is not None)) else found

    def _watch(
        self, places: Places, styles: dict[nn.Module, Style], stop: Callable[[str], bool] | None = None
    ) -> Findings:
        return watch(self.forward, self.call, places, styles, self.hooked, self.is_checkpointed, stop or _never)

    def _first(self, value: bool) -> bool:
        return self.together(value)[0]

    def _candidates(self) -> Iterator[Split]:
        """Likeliest first. Two arguments may be one sequence, as text and image are under joint attention."""
        given = {number: x for number, x in enumerate(tensors(self.call)) if can_split(x)}
        by_name, hints = numbers(self.call), self.plan.hints.get(self.call.module, {})
        hinted = [(by_name[name], dim) for name, dim in hints.items() if by_name.get(name) in given]
        own = [(n, dim) for n, x in list(given.items())[:1] for dim in sorted(range(x.ndim), key=lambda d: -x.shape[d])]
        own.sort(key=lambda axis: axis[1] == given[axis[0]].ndim - 1)  # the last is mostly the width
        others = [(n, max(range(x.ndim - 1), key=x.size)) for n, x in list(given.items())[1:] if x.ndim > 2]
        for number, dim in dict.fromkeys([*hinted, *own[:1], *others[:1], *own[1:]]):
            x = given[number]
            if not 0 <= dim < x.ndim:
                continue
            for other, y in given.items():
                is_like = not _is_twin(y, x) and y.ndim == x.ndim and _beside(y, dim) == _beside(x, dim)
                if is_like and dim < x.ndim - 1 and x.shape[dim] + y.shape[dim] >= self.group.size:
                    yield from permutations([(other, dim), (number, dim)])
            if x.shape[dim] >= self.group.size:
                yield ((number, dim),)


def _beside(x: Tensor, dim: int) -> tuple[int, ...]:
    """The sizes that two parts of one sequence share. Their widths may differ."""
    return *x.shape[:dim], *x.shape[dim + 1 : -1]


def _is_join(cause: str) -> bool:
    return cause.startswith(("`cat", "`concat"))


def _never(cause: str) -> bool:
    return False
