"""Watch a block run on a few of a real batch's tokens, on one rank, to learn what each of its parts does with them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_cp.compat import torch_compat
from lit_cp.distributed.rank_sync import brief
from lit_cp.kernels.failures import raise_if_out_of_memory
from lit_cp.models.plain.advice import INNER_CHECKPOINT
from lit_cp.models.plain.calls import mapped
from lit_cp.models.plain.parts import circumstances, common_place, holds_slices, run_locally
from lit_cp.models.plain.place import Place, Share
from lit_cp.models.plain.plan import Style
from lit_cp.models.plain.sharded import Op, Sharded, StandIn, local, sharded, split, stand_ins
from lit_cp.models.plain.snapshot import Snapshot
from lit_cp.models.plain.trial import WithoutChance, is_random, trying
from lit_cp.parallel.dry_run import Call
from lit_cp.parallel.modules import Wrappers, wrapped
from lit_cp.plan.mask import Mask

Places = dict[int, Place]  # by the number of the tensor among a call's arguments

_FEW = 3  # tokens of each argument
_LONG = 2**22  # a length that a part is told, to see whether it cares
_ALIASES = ("alias", "detach", "view_as")


class ByHand(BaseException):
    """The block talks to other ranks itself."""


class Abandoned(BaseException):
    """The run has shown what was asked."""


@dataclass
class Findings:
    attends: bool = False  # its queries and keys are the whole sequence's
    is_ordered: bool = False  # not every query sees the same keys
    has_softmax: bool = False  # or attention of any kind
    attends_across: bool = False  # along another axis than the one that is split
    multiplies: bool = False  # a weight, with this rank's tokens alone
    causes: dict[str, nn.Module] = field(default_factory=dict)  # of gathering, each with the first part that had it
    local: set[nn.Module] = field(default_factory=set)  # parts that treat each token alone
    shown: set[tuple[nn.Module, Hashable]] = field(default_factory=set)  # the circumstances in which they do
    fault: tuple[nn.Module, str] | None = None  # a part that cannot be given sharded tensors, and why


@dataclass(eq=False)
class _Visit:
    """One call of a part."""

    call: Call
    forward: Callable[..., Any]
    outer: list["_Visit"]
    hooks: object  # the saved-tensor hooks that it started under
    out: Any = None
    meets_tokens: bool = False
    fault: str | None = None  # which does not matter if it, or a part around it, can be given plain tensors


class _Watcher(Share):
    """The other ranks' tokens are all zeros."""

    def __init__(self, length: int, positions: Tensor, stop: Callable[[str], bool] = lambda cause: False) -> None:
        super().__init__(length, positions, object())
        self.findings, self._stop = Findings(), stop
        self.visits: list[_Visit] = []
        self.open: list[_Visit] = []
        self.copies: list[tuple[Tensor, int, nn.Module]] = []
        self.is_checkpointed = False
        self._drawing, self._differentiates = 0, torch.is_grad_enabled()

    def gather(self, x: Tensor, dim: int) -> Tensor:
        self.witness("shard")
        zeros = x.new_zeros(*x.shape[:dim], self.length, *x.shape[dim + 1 :])
        return zeros.index_copy(dim, self.positions.to(x.device), x)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float | None, dropout_p: float) -> Tensor:
        self.witness("shard")
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2)

    def draw(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._drawing += 1
        try:
            return fn(*args, **kwargs)
        finally:
            self._drawing -= 1

    def report(self, cause: str, block: nn.Module | None = None) -> None:
        if self._stop(cause):
            raise Abandoned
        if self.open:
            self.findings.causes.setdefault(cause, self.open[-1].call.module)

    def witness(self, event: str, subject: Any = None) -> None:
        if event == "operation":
            self._operation(subject)
            return
        if event == "attention across":
            self.findings.attends_across = True
            return
        for visit in self.open:
            visit.meets_tokens = True
        if event == "attention":
            self.findings.attends, self.findings.is_ordered = True, self.findings.is_ordered or subject
        elif event == "copy" and self.open and not subject.is_inference():
            self.copies.append((subject, torch_compat.version(subject), self.open[-1].call.module))

    def _operation(self, op: Op) -> None:
        if op.name in ("linear", "matmul", "__matmul__", "einsum") and len(op.stand_ins) == 1:
            self.findings.multiplies |= op.stand_ins[0].place.dim < len(op.stand_ins[0].extent) - 1
        if self.open and self._differentiates and torch_compat.in_autograd_function() and op.name not in _ALIASES:
            self.open[-1].fault = "it hands tokens to an autograd Function, whose backward lit_cp cannot follow"
        if self.open and self.is_checkpointed and torch_compat.saved_tensor_hooks() != self.open[0].hooks:
            # The outer checkpoint would hand the inner one its inputs back as plain tensors.
            next(visit for visit in self.open[::-1] if visit.hooks == self.open[0].hooks).fault = INNER_CHECKPOINT

    def dispatched(self, func: Any, args: Any) -> None:
        is_tensor_parallel = bool(self.open) and holds_slices(self.open[-1].call.module)
        if func.namespace == "lit_cp" or (func.namespace == "c10d" and not is_tensor_parallel):
            raise ByHand
        self.findings.has_softmax |= any(word in func.overloadpacket.__name__ for word in ("softmax", "attention"))
        if is_random(func) and not self._drawing:  # for the whole sequence, so all ranks must draw the same
            self.witness("draw")
        if self.open and func.overloadpacket.__name__ not in _ALIASES and stand_ins(args):
            self.open[-1].fault = "it hands tokens to scripted or compiled code, which lit_cp cannot follow"

    def visit(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not stand_ins((args, kwargs)) and not holds_slices(module):
            return forward(*args, **kwargs)
        visit = _Visit(_copy(Call(module, args, kwargs)), forward, list(self.open), torch_compat.saved_tensor_hooks())
        self.visits.append(visit)
        self.open.append(visit)
        try:
            out = forward(*args, **kwargs)
        except Exception as error:
            self.findings.fault = self.findings.fault or (module, f"on a share of the tokens it raised {brief(error)}")
            raise
        finally:
            self.open.pop()
        self.findings.multiplies |= holds_slices(module)
        visit.out = _copy(Call(module, (out,), {})).args[0]
        return out


def watch(
    forward: Callable[..., Any],
    call: Call,
    places: Places,
    styles: dict[nn.Module, Style],
    hooked: frozenset[nn.Module],
    is_checkpointed: bool,
    stop: Callable[[str], bool] = lambda cause: False,
) -> Findings:
    """`call` has the whole sequence. Raises ByHand, or Abandoned at a cause of gathering that `stop` names."""
    runs = {(place.start, place.stop) for place in places.values()}
    few = {start + (end - start - 1) * step // (_FEW - 1) for start, end in runs for step in range(_FEW)}
    length = next(iter(places.values())).share.length
    with trying(call):
        watcher = _Watcher(length, torch.tensor(sorted(few), device="cpu"), stop)
        watcher.styles, watcher.is_checkpointed, findings = styles, is_checkpointed, watcher.findings
        mine = mapped(call, lambda n, x: split(x, replace(places[n], share=watcher)) if n in places else x)
        parts: Wrappers = {part: partial(watcher.visit, part) for part in list(call.module.modules())[1:]}
        snapshot = Snapshot(call)
        try:
            with wrapped(parts), WithoutChance(watcher.dispatched):
                watcher.visit(call.module, forward, *mine.args, **mine.kwargs)
        except Exception as error:
            raise_if_out_of_memory(error)
            findings.fault = findings.fault or (call.module, brief(error))
            return findings
        else:
            snapshot.restore()
            findings.local = _local_parts(watcher.visits[1:], styles, hooked)
        finally:
            watcher.is_over = True

    for visit in watcher.visits:
        if visit.fault and findings.local.isdisjoint(other.call.module for other in (*visit.outer, visit)):
            findings.fault = findings.fault or (visit.call.module, visit.fault)
    # A part that cannot be followed has no other way to run.
    faulty = {other.call.module for visit in watcher.visits if visit.fault for other in (*visit.outer, visit)}
    followed = findings.local - faulty
    findings.shown = {(x.call.module, circumstances(x.call)) for x in watcher.visits if x.call.module in followed}
    for x, version, module in watcher.copies:
        if torch_compat.version(x) != version:
            findings.fault = findings.fault or (module, "it writes through a view that reaches across tokens")
    return findings


def _local_parts(visits: list[_Visit], styles: dict[nn.Module, Style], hooked: frozenset[nn.Module]) -> set[nn.Module]:
    """The outermost parts that do the same to plain tensors of this rank's tokens, in every call."""
    found: set[nn.Module] = set()
    for module in dict.fromkeys(visit.call.module for visit in visits):
        own = [visit for visit in visits if visit.call.module is module]
        if module in styles or all(found & {outer.call.module for outer in visit.outer} for visit in own):
            continue
        if hooked.isdisjoint(set(module.modules()) - {module}) and all(map(_is_token_wise, own)):
            found.add(module)
    return found


def _is_token_wise(visit: _Visit) -> bool:
    """It met no other token, keeps no tensor, and gives the same whether it is told a short or a very long length."""
    place, outs = common_place(visit.call), [x for x in torch_compat.tree_leaves(visit.out) if x is not None]
    if visit.meets_tokens or place is None or not all(isinstance(x, Sharded) and x.place.matches(place) for x in outs):
        return False
    long = _Watcher(_LONG + place.share.length, place.share.positions[: place.rows.stop], lambda cause: True)
    long.styles = place.share.styles
    stretched = replace(place, share=long, stop=place.stop + _LONG)
    runs = (
        lambda: run_locally(visit.forward, _copy(visit.call), place),
        lambda: _copy(visit.call, stretched).to(visit.forward),
    )
    for run in runs:
        snapshot = Snapshot(visit.call)
        try:
            with WithoutChance():
                again = [x for x in torch_compat.tree_leaves(run()) if x is not None]
            is_same = len(again) == len(outs) and all(map(_close, again, outs))
        except (Exception, Abandoned):
            is_same = False
        drew = snapshot.has_drawn()  # another draw may send it another way
        if snapshot.restore() or drew or not is_same:
            return False
    long.is_over = True
    return bool(outs)


def _close(a: Tensor, b: Tensor) -> bool:
    """The same operations on the same values, though perhaps with other strides."""
    a, b = local(a).detach(), local(b).detach()
    if a.shape != b.shape or a.dtype != b.dtype or not a.is_floating_point():
        return torch.equal(a, b)
    return bool((a - b).float().norm() <= 4 * torch.finfo(a.dtype).eps * b.float().norm())


def _copy(call: Call, place: Place | None = None) -> Call:
    """With sharded tensors that no later write can change."""

    def copied(x: StandIn) -> Tensor:
        return sharded(local(x).clone(), place or x.place) if isinstance(x, Sharded) else x

    return Call(call.module, *torch_compat.tree_map_only(StandIn, copied, (call.args, call.kwargs)))
