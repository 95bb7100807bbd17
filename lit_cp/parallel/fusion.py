"""Fuse the work between matrix products, by compiling the model's own code, once it has matched the plain code.

Inductor chooses its kernels for the sizes that it sees first, so a graph is compiled for the real batch. It serves any
length, and is compared with the plain code on a short input, so that the check's memory does not grow with the batch.
The ranks that hold the batch run the check together, and reach one verdict.
"""

import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from lit_cp.compat import torch_compat
from lit_cp.distributed.rank_sync import brief
from lit_cp.distributed.warn_once import WarnOnce
from lit_cp.kernels.failures import raise_if_out_of_memory
from lit_cp.parallel import shortening
from lit_cp.parallel.compiled import Backend, Compiled
from lit_cp.parallel.dry_run import Call, difference, dry_run
from lit_cp.parallel.model_spec import Block
from lit_cp.parallel.modules import has_foreign_hooks, has_inner_units
from lit_cp.parallel.wrappers import WrapperFn

if TYPE_CHECKING:
    from lit_cp.parallel.parallel_context import ParallelContext

BACKEND: Backend = "inductor"
FEWEST_TOKENS = 2  # torch compiles anew for a size of 0 or 1
_LARGEST_FUSED_MIXER = 2**32  # bytes of a tiled block's input


class _NoShortInputError(Exception):
    """A unit cannot be checked. That says nothing against the compiler, so others are still fused."""


class Fusion:
    """Decides, with the ranks that hold the same batch, what is compiled. It warns at most once."""

    def __init__(self, context: "ParallelContext") -> None:
        self._context = context
        self._warn_once = WarnOnce(context.warn)
        self._warn_once_on_this_rank = WarnOnce(context.warn_on_this_rank)
        self._compiled: dict[object, Compiled] = {}
        self._verdicts: dict[Hashable, bool] = {}  # whether each case of a unit is fused; never changed
        self._faults: list[str] | None = None  # during a comparison
        self.fault: str | None = None  # the first that the ranks agreed on; after it, no further unit is checked

    def wrappers(self, block: Block, call: Call, tiled: bool) -> dict[nn.Module, WrapperFn]:
        """What makes this call of the block fused, and its recomputation too.

        A block is one unit, with one graph, unless it has tiles, experts, a scan, sparse attention or a user's hooks
        inside. Then each other part is one. A unit is checked when it is first reached.
        """
        if has_inner_units(block.module, block.routed) or not torch_compat.can_compile():
            return {}
        dense = [mixer.module for mixer in block.mixers if mixer.kind == "attention" and mixer.variant is None]
        parts = [*dense, *block.norms, *block.mlps]
        units = [block.module]
        if tiled or block.experts or len(dense) < len(block.mixers) or has_foreign_hooks(block.module):
            units = [part for part in parts if not has_foreign_hooks(part)]
        kinds = (block.kind, *map(type, units))
        case = (*kinds, block.module.training, call.hidden.requires_grad, call.hidden.dtype, call.ulysses_size)
        # A rank may run more tiles than another, so a check that gives no verdict is not repeated within this call.
        is_fused: dict[int, bool] = {}
        # Not inside `run`: the checkpoint keeps that, and with it `call` would keep an offloaded input on the device.
        is_large = [tiled and is_large_mixer(unit, block, call) for unit in units]

        def run(index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            compiled = self.compiled((block.kind, type(units[index])))
            own = Call(units[index], args, kwargs)
            if index not in is_fused:
                fault = self._check((case, index), compiled, forward, own)
                is_fused[index] = self._verdicts.get((case, index), False)
                if fault is not None:
                    result = own.to(forward)  # first, since an error of the model's own is not the compiler's fault
                    self._give_up(fault)
                    return result
            # Ranks differ in size, so a large mixer still takes part in the check, which they all must make.
            return _fused(compiled, forward, own) if is_fused[index] and not is_large[index] else own.to(forward)

        return {unit: partial(run, index) for index, unit in enumerate(units) if self._may_fuse((case, index))}

    def compiled(self, key: object) -> Compiled:
        """The compiled function for `key`. Layers of one kind use one key, and so are compiled once."""
        if key not in self._compiled:
            # Weak, since torch's cache of graphs holds on to a `Compiled`, and this object leads to the whole model.
            self._compiled[key] = Compiled(BACKEND, partial(Fusion._note, weakref.proxy(self)))
        return self._compiled[key]

    def _may_fuse(self, case: Hashable) -> bool:
        """Whether this case has passed its check, or may still be checked."""
        return self._verdicts.get(case, self.fault is None)

    def _check(self, case: Hashable, compiled: Compiled, forward: Callable[..., Any], call: Call) -> str | None:
        """Compile the unit and compare it with the plain code, unless that has been done. A collective.

        Returns the first fault on any rank. Otherwise it notes a verdict, if the call has the tokens for one.
        """
        if case in self._verdicts or self.fault is not None:
            return None
        with dry_run(call.module, call.hidden.device):
            mine = _prepare(compiled, forward, call)
            tokens, faults = zip(*self._context.gather_from_peers((call.tokens, mine)))
            if any(faults) or max(tokens) < FEWEST_TOKENS:
                return next(filter(None, faults), None)
            try:
                if max(tokens) <= shortening.SHORT:
                    fault = self._first(self._difference(compiled, forward, call))
                else:
                    fault = self._check_short(compiled, forward, call)
            except _NoShortInputError as error:
                self._verdicts[case] = False
                self._warn_of(f"{type(call.module).__name__} takes no short input to be checked on ({error})")
                return None
        if fault is None:
            self._verdicts[case] = True
        return fault

    def _check_short(self, compiled: Compiled, forward: Callable[..., Any], call: Call) -> str | None:
        """Compare on the first short form of the call that traces on every rank. Tracing sends nothing."""
        refusals = []
        with shortening.short_calls(call) as candidates:
            for short in candidates:
                refusal = "its tokens cannot be cut" if short is None else _prepare(compiled, forward, short)
                refusal = self._first(refusal)
                if refusal is not None or short is None:
                    refusals.append(refusal)
                    continue
                try:
                    fault = self._difference(compiled, forward, short)
                except Exception as error:  # its shapes fit, but its values do not
                    raise_if_out_of_memory(error)
                    fault, refusal = None, brief(error)
                refusal = self._first(refusal)
                if refusal is not None:
                    raise _NoShortInputError(refusal)
                return self._first(fault)
        raise _NoShortInputError(refusals[0])

    def _difference(self, compiled: Compiled, forward: Callable[..., Any], call: Call) -> str | None:
        """This rank's first fault, if any, when the fused unit is compared with the plain one on this call."""

        def fused(*args: Any, **kwargs: Any) -> Any:
            return _fused(compiled, forward, Call(call.module, args, kwargs))

        faults = self._faults = []
        try:
            if found := difference(forward, fused, call):
                faults.append(f"fused, {type(call.module).__name__} differs from the plain code: {found}")
        finally:
            self._faults = None
        return next(iter(faults), None)

    def _first(self, fault: str | None) -> str | None:
        """The fault of the first rank that has one."""
        return next(filter(None, self._context.gather_from_peers(fault)), None)

    def _note(self, fault: str) -> None:
        """Take a failure that `Compiled` reports."""
        if self._faults is not None:
            self._faults.append(fault)
        else:  # on this rank alone, which the others must not be able to tell from `fault`
            self._warn_once_on_this_rank(_warning(fault))
            self._warn_once.silence(None)

    def _give_up(self, fault: str) -> None:
        """What has not been checked yet stays plain. All ranks that hold the batch must call it together."""
        self.fault = self.fault or fault
        self._warn_of(fault)

    def _warn_of(self, fault: str) -> None:
        self._warn_once(_warning(fault))
        self._warn_once_on_this_rank.silence(None)


def _warning(fault: str) -> str:
    return f"Training goes on without fusion, which is exact but slower, since {fault}. fuse=False skips the attempt."


def is_large_mixer(unit: nn.Module, block: Block, call: Call) -> bool:
    """Whether memory is worth more than the time that fusing this unit of a tiled block saves.

    A compiled graph gets all that it saved as its backward starts, so it holds the norm's output through attention's
    backward, which is the peak. Plain code makes it again afterwards. From fp32 it would keep three casts instead.
    """
    is_large = call.hidden.nbytes > _LARGEST_FUSED_MIXER and call.hidden.element_size() == 2
    return is_large and any(mixer.module is unit for mixer in block.mixers)


def _fused(compiled: Compiled, forward: Callable[..., Any], call: Call) -> Any:
    return call.to(forward) if call.tokens < FEWEST_TOKENS else compiled.run(forward, call)


def _prepare(compiled: Compiled, forward: Callable[..., Any], call: Call) -> str | None:
    """Compile for this call without running it. Returns why that fails, if it does."""
    if call.tokens < FEWEST_TOKENS:
        return None
    return compiled.prepare(forward, call.changed(_without_base))


def _without_base(x: Tensor) -> Tensor:
    """A graph that is compiled for a view takes only views of a tensor like its base, and the check's are none."""
    if not torch_compat.is_view(x):
        return x
    return x.detach().requires_grad_().clone() if x.requires_grad else x.detach()
