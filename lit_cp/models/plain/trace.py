"""Trace a block on a few tokens of a real batch, to learn what each of its submodules does with them.

The block runs on sharded tensors of the real global shape that store three tokens of each argument. A `_Tracer` stands
in for the other ranks, and records what the sharding rules tell it. So a trace is cheap at any length, sends nothing to
other context ranks, and its values mean nothing: `verify` checks those. Ranks may find different things, and the
caller must make them agree.
"""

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
from lit_cp.models.plain.calls import map_tensors
from lit_cp.models.plain.dry_run import ConstantRandomness, block_dry_run, is_random
from lit_cp.models.plain.messages import INNER_CHECKPOINT
from lit_cp.models.plain.placement import Event, Placement, Placements, TokenShard
from lit_cp.models.plain.plan import Style
from lit_cp.models.plain.sharded_tensor import (
    Op,
    Sharded,
    VirtualTensor,
    distribute,
    from_local,
    to_local,
    virtual_tensors,
)
from lit_cp.models.plain.snapshot import Snapshot
from lit_cp.models.plain.submodules import common_placement, conditions, is_tensor_parallel, run_locally
from lit_cp.parallel.dry_run import Call
from lit_cp.parallel.modules import Wrappers, wrapped
from lit_cp.plan.mask import Mask

_TRACED_TOKENS = 3  # of each argument: its first, middle and last
_EXTRA_LENGTH = 2**22  # is added to the length that a submodule is told, to see whether its result depends on it
_ALIASES = ("alias", "detach", "view_as")  # autograd calls these itself, and they read no values


# These two pass through the block's own code, whose `except Exception` must not catch them.
class ShardsItself(BaseException):
    """The block calls lit_cp's attention or a collective, so the user has parallelised it."""


class TraceStopped(BaseException):
    """The block has gathered for a cause at which the caller asked to stop."""


@dataclass
class Trace:
    """What a block did with one choice of token axes.

    Attributes:
        attends: it has attention whose queries and keys are the whole sequence.
        is_ordered: in that attention, not every query sees the same keys.
        has_softmax: it has a softmax, or attention of any kind.
        attends_elsewhere: it has attention for which the sharded axis is a batch axis.
        multiplies: it multiplies this rank's tokens by a weight, so sharding would save work.
        causes: why it gathers, each with the first submodule that did so.
        local: the outermost submodules that treat each token alone.
        local_conditions: the `conditions` in which they were seen to.
        fault: a submodule that cannot be given sharded tensors, and why.
    """

    attends: bool = False
    is_ordered: bool = False
    has_softmax: bool = False
    attends_elsewhere: bool = False
    multiplies: bool = False
    causes: dict[str, nn.Module] = field(default_factory=dict)
    local: set[nn.Module] = field(default_factory=set)
    local_conditions: set[tuple[nn.Module, Hashable]] = field(default_factory=set)
    fault: tuple[nn.Module, str] | None = None

    def note_fault(self, module: nn.Module, cause: str) -> None:
        """Keep the first fault, since later ones may only follow from it."""
        if self.fault is None:
            self.fault = module, cause


@dataclass(eq=False)
class _Frame:
    """One call of the block or of a submodule, with copies of its sharded arguments and results."""

    call: Call
    forward: Callable[..., Any]
    callers: list["_Frame"]
    saved_tensor_hooks: object  # those that it started under
    out: Any = None
    mixes_tokens: bool = False  # or depends on their positions
    fault: str | None = None  # which does not matter if it, or a caller, can be given ordinary tensors

    @property
    def modules(self) -> set[nn.Module]:
        """Its own module, and its callers'."""
        return {frame.call.module for frame in (*self.callers, self)}


class _Tracer(TokenShard):
    """A shard that records what happens to it, and for which the other ranks' tokens are all zeros."""

    def __init__(self, length: int, positions: Tensor, stop_at: Callable[[str], bool]) -> None:
        super().__init__(length, positions, object())
        self.trace = Trace()
        self.frames: list[_Frame] = []  # every call so far, in the order in which they began
        self.running: list[_Frame] = []  # outermost first
        self.gathered_copies: list[tuple[Tensor, int, nn.Module]] = []  # each with its version, and who gathered it
        self.is_checkpointed = False
        self._stop_at = stop_at
        self._own_stream_depth = 0
        self._is_grad_enabled = torch.is_grad_enabled()

    def gather(self, x: Tensor, dim: int) -> Tensor:
        self.record("positions")
        zeros = x.new_zeros(*x.shape[:dim], self.length, *x.shape[dim + 1 :])
        return zeros.index_copy(dim, self.positions.to(x.device), x)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float | None, dropout_p: float) -> Tensor:
        self.record("positions")
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True).transpose(1, 2)

    def on_own_stream(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._own_stream_depth += 1
        try:
            return fn(*args, **kwargs)
        finally:
            self._own_stream_depth -= 1

    def report_gather(self, cause: str, block: nn.Module | None = None) -> None:
        if self._stop_at(cause):
            raise TraceStopped
        if self.running:
            self.trace.causes.setdefault(cause, self.running[-1].call.module)

    def record(self, event: Event, subject: Any = None) -> None:
        if event == "operation":
            self._record_operation(subject)
            return
        if event == "attention on another axis":
            self.trace.attends_elsewhere = True
            return
        for frame in self.running:
            frame.mixes_tokens = True
        if event == "attention":
            self.trace.attends = True
            self.trace.is_ordered = self.trace.is_ordered or subject
        elif event == "gathered copy" and self.running and not subject.is_inference():
            self.gathered_copies.append((subject, torch_compat.version(subject), self.running[-1].call.module))

    def _record_operation(self, op: Op) -> None:
        if op.name in ("linear", "matmul", "__matmul__", "einsum") and len(op.virtual) == 1:
            x = op.virtual[0]
            self.trace.multiplies |= x.placement.dim < len(x.global_shape) - 1
        if not self.running:
            return
        if self._is_grad_enabled and torch_compat.in_autograd_function() and op.name not in _ALIASES:
            self.running[-1].fault = "it hands tokens to an autograd Function, whose backward lit_cp cannot follow"
        block_hooks = self.running[0].saved_tensor_hooks
        if self.is_checkpointed and torch_compat.saved_tensor_hooks() != block_hooks:
            # The outer checkpoint would hand the inner one its inputs back as ordinary tensors.
            opener = next(frame for frame in reversed(self.running) if frame.saved_tensor_hooks == block_hooks)
            opener.fault = INNER_CHECKPOINT

    def on_dispatch(self, func: Any, args: Any) -> None:
        """Look at each aten operation, for what `__torch_function__` does not show."""
        name = func.overloadpacket.__name__
        in_projection = bool(self.running) and is_tensor_parallel(self.running[-1].call.module)
        if func.namespace == "lit_cp" or (func.namespace == "c10d" and not in_projection):
            raise ShardsItself
        self.trace.has_softmax |= "softmax" in name or "attention" in name
        if is_random(func) and not self._own_stream_depth:
            self.record("shared draw")
        # Rules unwrap their arguments, so a sharded tensor gets here only by bypassing `__torch_function__`.
        if self.running and name not in _ALIASES and virtual_tensors(args):
            self.running[-1].fault = "it hands tokens to scripted or compiled code, which lit_cp cannot follow"

    def run_module(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `forward`, and keep a frame of the call."""
        if not virtual_tensors((args, kwargs)) and not is_tensor_parallel(module):
            return forward(*args, **kwargs)
        call = _copy(Call(module, args, kwargs))
        frame = _Frame(call, forward, list(self.running), torch_compat.saved_tensor_hooks())
        self.frames.append(frame)
        self.running.append(frame)
        try:
            out = forward(*args, **kwargs)
        except Exception as error:
            self.trace.note_fault(module, f"on a shard of the tokens it raised {brief(error)}")
            raise
        finally:
            self.running.pop()
        self.trace.multiplies |= is_tensor_parallel(module)
        frame.out = _copy(Call(module, (out,), {})).args[0]
        return out


def trace_block(
    forward: Callable[..., Any],
    call: Call,
    placements: Placements,
    styles: dict[nn.Module, Style],
    hooked: frozenset[nn.Module],
    is_checkpointed: bool,
    stop_at: Callable[[str], bool],
) -> Trace:
    """Trace `call`, whose arguments are whole, as if they were sharded as `placements` says.

    Args:
        styles: the submodules that are known to run on ordinary tensors.
        hooked: the modules that have a user's hook.
        is_checkpointed: whether the real call runs under activation checkpointing.
        stop_at: takes a cause of gathering.

    Raises:
        ShardsItself: if the block talks to other ranks.
        TraceStopped: at a cause for which `stop_at` is true.
    """
    length = next(iter(placements.values())).shard.length
    with block_dry_run(call):
        tracer = _Tracer(length, _traced_positions(placements), stop_at)
        tracer.styles = styles
        tracer.is_checkpointed = is_checkpointed
        trace = tracer.trace
        traced = {number: replace(placement, shard=tracer) for number, placement in placements.items()}
        sharded_call = map_tensors(call, lambda number, x: distribute(x, traced[number]) if number in traced else x)
        wrappers: Wrappers = {part: partial(tracer.run_module, part) for part in list(call.module.modules())[1:]}
        snapshot = Snapshot(call)
        try:
            with wrapped(wrappers), ConstantRandomness(tracer.on_dispatch):
                tracer.run_module(call.module, forward, *sharded_call.args, **sharded_call.kwargs)
        except Exception as error:
            raise_if_out_of_memory(error)
            trace.note_fault(call.module, brief(error))
            return trace
        else:
            snapshot.restore()  # the submodules run again, and must start from the same state
            trace.local = _local_submodules(tracer.frames[1:], styles, hooked)
        finally:
            tracer.is_expired = True

    needs_ordinary_tensors: set[nn.Module] = set()
    for frame in tracer.frames:
        if frame.fault:
            needs_ordinary_tensors |= frame.modules
            if trace.local.isdisjoint(frame.modules):
                trace.note_fault(frame.call.module, frame.fault)
    # A module that needs ordinary tensors has no other way to run, so its style is not tied to any conditions.
    conditional = trace.local - needs_ordinary_tensors
    for frame in tracer.frames:
        if frame.call.module in conditional:
            trace.local_conditions.add((frame.call.module, conditions(frame.call)))
    for copy, version, module in tracer.gathered_copies:
        if torch_compat.version(copy) != version:
            trace.note_fault(module, "it writes through a view that reaches across tokens")
    return trace


def _traced_positions(placements: Placements) -> Tensor:
    positions = set()
    for placement in placements.values():
        for step in range(_TRACED_TOKENS):
            positions.add(placement.start + (placement.tokens - 1) * step // (_TRACED_TOKENS - 1))
    return torch.tensor(sorted(positions), device="cpu")


def _local_submodules(
    frames: list[_Frame], styles: dict[nn.Module, Style], hooked: frozenset[nn.Module]
) -> set[nn.Module]:
    """Return the outermost submodules that, in every call, do the same to ordinary tensors of this rank's tokens."""
    found: set[nn.Module] = set()
    for module in dict.fromkeys(frame.call.module for frame in frames):
        own = [frame for frame in frames if frame.call.module is module]
        is_inside_found = all(any(caller.call.module in found for caller in frame.callers) for frame in own)
        if module in styles or is_inside_found:
            continue
        has_inner_hooks = not hooked.isdisjoint(set(module.modules()) - {module})  # they must see sharded tensors
        if not has_inner_hooks and all(map(_is_token_wise, own)):
            found.add(module)
    return found


def _is_token_wise(frame: _Frame) -> bool:
    """Whether a call mixed no tokens, keeps no tensor, and gives the same if it is told a short or a very long length.

    The call is run twice more: on ordinary tensors, whose length is the local one, and on a much longer sequence.
    """
    placement, outs = common_placement(frame.call), _leaves(frame.out)
    if frame.mixes_tokens or placement is None:
        return False
    if not all(isinstance(x, Sharded) and x.placement.matches(placement) for x in outs):
        return False
    shard = placement.shard
    long_shard = _Tracer(shard.length + _EXTRA_LENGTH, shard.positions[: placement.rows.stop], lambda cause: True)
    long_shard.styles = shard.styles
    stretched = replace(placement, shard=long_shard, stop=placement.stop + _EXTRA_LENGTH)
    reruns = (
        lambda: run_locally(frame.forward, _copy(frame.call), placement),
        lambda: _copy(frame.call, stretched).to(frame.forward),
    )
    for rerun in reruns:
        snapshot = Snapshot(frame.call)
        try:
            with ConstantRandomness():
                again = _leaves(rerun())
            is_same = len(again) == len(outs) and all(map(_close, again, outs))
        except (Exception, TraceStopped):
            is_same = False
        has_drawn = snapshot.has_drawn()  # another draw may make it take another branch
        keeps_tensor = snapshot.restore()
        if keeps_tensor or has_drawn or not is_same:
            return False
    long_shard.is_expired = True
    return bool(outs)


def _leaves(out: object) -> list[Any]:
    return [x for x in torch_compat.tree_leaves(out) if x is not None]


def _close(a: Tensor, b: Tensor) -> bool:
    """Compare results of the same operations on the same values, which other strides may have rounded differently."""
    a, b = to_local(a).detach(), to_local(b).detach()
    if a.shape != b.shape or a.dtype != b.dtype or not a.is_floating_point():
        return torch.equal(a, b)
    return bool((a - b).float().norm() <= 4 * torch.finfo(a.dtype).eps * b.float().norm())


def _copy(call: Call, placement: Placement | None = None) -> Call:
    """Clone the call's sharded tensors, so that no later write changes them, and give them `placement` if it is set."""

    def cloned(x: VirtualTensor) -> Tensor:
        return from_local(to_local(x).clone(), placement or x.placement) if isinstance(x, Sharded) else x

    return Call(call.module, *torch_compat.tree_map_only(VirtualTensor, cloned, (call.args, call.kwargs)))
