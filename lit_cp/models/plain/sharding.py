"""Decide, for each call of a block, whether its tokens are split. Verdicts are kept, and each warning is given once."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lit_cp.compat import torch_compat
from lit_cp.context.layout import Layout
from lit_cp.models.plain import advice
from lit_cp.models.plain.calls import mapped, tensors
from lit_cp.models.plain.dropout import Dropouts
from lit_cp.models.plain.hooks import adopt_hooks
from lit_cp.models.plain.parts import gathered_call, run_part, wrap_part
from lit_cp.models.plain.place import RankShare
from lit_cp.models.plain.plan import Plan
from lit_cp.models.plain.sharded import Sharded, shape_of, split, stand_ins
from lit_cp.models.plain.verdict import Judge, Verdict, declared_split, places_of
from lit_cp.models.plain.watch import ByHand
from lit_cp.parallel.dry_run import Call
from lit_cp.parallel.layers import Setting
from lit_cp.parallel.mesh import Mesh
from lit_cp.parallel.modules import has_inner_units

_SAMPLE = 64  # values by which ranks compare an input


@dataclass(eq=False)
class StackState:
    blocks: list[nn.Module]
    left_alone: set[bool] = field(default_factory=set)  # in training or not: its inputs are a rank's own already
    gathers_always: bool = False  # after each block, since what lies between them would lose a sharded tensor's place
    is_reentrant: bool = False  # it runs in a checkpoint that would give a deferred result no gradient


class Sharding:
    """What has been found out about a module's blocks, alike on the ranks that hold a batch."""

    def __init__(
        self, plan: Plan, mesh: Mesh, setting: Setting, own_stream: Callable[..., Any], dropouts: Dropouts
    ) -> None:
        self._plan, self._group, self._setting, self._own_stream = plan, mesh.group, setting, own_stream
        self._tensor_ranks, self._dropouts = mesh.degrees.tensor, dropouts
        self._verdicts: dict[Hashable, Verdict] = {}
        self._shown: dict[nn.Module, set[Hashable]] = {}  # for each part that has been wrapped
        self._warned: set[Hashable] = set()
        self._is_busy = False  # the context ranks have done different work

    def prepare(self, call: Call, stack: StackState, forward: Callable[..., Any]) -> Call:
        """With sharded arguments, or with whole ones. It is `call` itself if that is to run as it is."""
        block, held = call.module, [x for x in tensors(call) if isinstance(x, Sharded)]
        as_whole = partial(gathered_call, call) if stand_ins((call.args, call.kwargs)) else lambda: call
        if self._plan.styles.get(block) == "whole":
            return as_whole()
        if any(x.place.share is not held[0].place.share for x in held):
            return self.prepare(as_whole(), stack, forward)
        hooked = adopt_hooks(block)
        case = _case(call, hooked, self._group.size)
        compares = not held and (case not in self._verdicts or bool(self._verdicts[case].split))
        if compares and not self._is_shared(call, stack):
            self.leave_alone(stack, block.training)
            if not self._group.has_layouts:
                self.warn(advice.DIFFERENT, advice.different_inputs(self._plan.names[block], block))
            return as_whole()
        if case not in self._verdicts:
            try:
                self._verdicts[case] = self._judge(call, forward, hooked)
            except ByHand:
                self.leave_alone(stack, True, False)
                return as_whole()
            self._announce(self._verdicts[case])
            for part, circumstances in self._verdicts[case].shown:
                self._shown[part].add(circumstances)
        if not (verdict := self._verdicts[case]).split:
            return as_whole()
        if held:
            held[0].place.share.styles.update(verdict.styles)
            return Call(block, call.args, call.kwargs)
        if places_of(call, verdict.split)[verdict.split[0][0]].share.length < self._group.size:
            return as_whole()
        for other in stack.blocks:
            adopt_hooks(other)
        self._is_busy = True
        places = places_of(call, verdict.split, self._share(call, verdict))
        return mapped(call, lambda number, x: split(x, places[number]) if number in places else x)

    def leave_alone(self, stack: StackState, *modes: bool) -> None:
        stack.left_alone.update(modes)
        self._is_busy = True

    def _judge(self, call: Call, forward: Callable[..., Any], hooked: frozenset[nn.Module]) -> Verdict:
        block, setting = call.module, self._setting
        if has_inner_units(block):
            return Verdict(causes={advice.INNER_UNITS: block})
        places = {number: x.place for number, x in enumerate(tensors(call)) if isinstance(x, Sharded)}
        with torch.no_grad():
            whole = gathered_call(call)
        whole = mapped(whole, lambda n, x: x.requires_grad_(x.is_floating_point()) if n in places else x)
        for part in set(block.modules()) - self._shown.keys() - {block}:
            wrap_part(part, self._shown.setdefault(part, set()))
        if self._plan.styles.get(block) == "local":
            forward = partial(run_part, block, (), forward)
        proves, is_checkpointed = setting.options.check_model, setting.options.recomputes or saving_hooks() > 0
        judge = Judge(forward, whole, self._plan, hooked, self._group, setting.together, proves, is_checkpointed)
        if places:
            return judge.examine(tuple((number, place.dim) for number, place in places.items()), places)
        if block not in self._plan.axes:
            return judge.search()
        declared = declared_split(call, self._plan.axes[block], self._plan.names[block])
        return judge.examine(declared, places_of(call, declared))

    def _share(self, call: Call, verdict: Verdict) -> RankShare:
        lengths = [tensors(call)[number].shape[dim] for number, dim in verdict.split]
        layout = Layout(self._group, (0, sum(lengths)), verdict.is_ordered)
        share = RankShare(layout, self._own_stream, self._report, [] if verdict.is_ordered else lengths)
        share.styles.update(verdict.styles)
        return share

    def _is_shared(self, call: Call, stack: StackState) -> bool:
        """Whether the context ranks were given the same. If not, the user has shared the work out already."""
        given = [x for x in tensors(call) if not stand_ins(x) and x.layout == torch.strided and not x.is_nested]
        values = [_sample(x) for x in given if x.is_floating_point() and x.numel() and type(x) is Tensor]
        reports = self._setting.together(([tuple(x.shape) for x in given], values))[:: self._tensor_ranks]
        if any(shapes != reports[0][0] for shapes, _ in reports):
            return False
        inside = {part for block in stack.blocks[stack.blocks.index(call.module) :] for part in block.modules()}
        drops = bool(self._dropouts.drawing_apart() - inside)
        pairs = (pair for _, theirs in reports for pair in zip(theirs, reports[0][1]))
        return all(_close(a, b) or (drops and _close_where_kept(a, b)) for a, b in pairs)

    def _announce(self, verdict: Verdict) -> None:
        """The first cause in each part."""
        for part, cause in {part: cause for cause, part in reversed(verdict.causes.items())}.items():
            self._report(part, cause, is_block=not verdict.split)
        self._warned |= {(cause, not verdict.split) for cause in verdict.causes}

    def _report(self, part: nn.Module, cause: str, is_block: bool = False) -> None:
        self.warn((cause, is_block), advice.gathered(self._plan.names[part], part, cause, is_block))

    def warn(self, key: Hashable, message: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            self._setting.warn(message)

    def warn_if_idle(self) -> None:
        if not self._is_busy and not self._group.has_layouts:
            self._setting.warn(advice.idle(self._group.size))


def _case(call: Call, hooked: frozenset[nn.Module], ranks: int) -> Hashable:
    """Equal for calls that take the same way through the block."""

    def outline(x: Any) -> object:
        if isinstance(x, Sharded):
            return x.dtype, x.ndim, x.place.dim, x.place.is_flat, x.place.start == 0
        if isinstance(x, Tensor):
            return x.dtype, "nested" if x.is_nested else tuple(min(size, 2) + (size >= ranks) for size in shape_of(x))
        return x if isinstance(x, bool | None) else type(x)

    leaves = torch_compat.tree_leaves(
        [x for x in (*call.args, *call.kwargs.values()) if not isinstance(x, list | dict)]
    )
    modes = torch.is_inference_mode_enabled(), *(part.training for part in call.module.modules())
    return call.module, hooked, modes, *call.kwargs, len(tensors(call)), *map(outline, leaves)


def saving_hooks() -> int:
    with torch_compat.without_saved_tensor_hooks() as count:
        return count


def _sample(x: Tensor) -> list[float]:
    return x.detach().take(torch.arange(_SAMPLE, device=x.device) * (x.numel() - 1) // (_SAMPLE - 1)).tolist()


def _close(a: list[float], b: list[float]) -> bool:
    """A GPU's sums may round differently from one rank to the next."""
    scale = max(map(abs, a))
    return not any(abs(x - y) > 2**-7 * scale for x, y in zip(a, b))


def _close_where_kept(a: list[float], b: list[float]) -> bool:
    """Whether they are the same values under two dropout masks."""
    kept = [(x, y) for x, y in zip(a, b) if x and y]
    return len(kept) >= _SAMPLE // 8 and _close([x for x, _ in kept], [y for _, y in kept])
