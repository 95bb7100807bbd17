"""Fuse the work between matrix products, by compiling the model's own code, once it has matched the plain code."""

from collections.abc import Callable, Hashable
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from lit_cp import private
from lit_cp.comm.agreement import brief
from lit_cp.transforms.anatomy import Block
from lit_cp.transforms.modules import Wrappers, has_foreign_hooks, has_inner_units
from lit_cp.transforms.rehearsal import Call, Together, difference, rehearsing

BACKEND: str | Callable[..., Any] = "inductor"
FEWEST_TOKENS = 2  # torch compiles anew for a size of 0 or 1


def _call(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs)


def _no_experts(forward: object, hidden: Tensor, *routing: Any, **more: Any) -> Tensor:
    """In a trial they would wait for the tokens of other data ranks, which need not be making one."""
    return hidden


class Compiled:
    """`compiled(fn, ...)` is `fn(...)` as one graph, for any number of tokens. Layers that are alike share it.

    If it cannot be compiled, `fn` runs as it is. That sends the same messages, so other ranks need not know.
    """

    def __init__(self, on_failure: Callable[[str], None]) -> None:
        own = FunctionType(_call.__code__.replace(), globals())  # torch keeps its graphs, and their count, by code
        self._compiled = torch.compile(own, fullgraph=True, dynamic=True, backend=BACKEND)
        self._on_failure, self._failed = on_failure, False

    def __call__(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._failed and private.can_compile():
            try:
                with private.compile_settings():
                    return self._compiled(fn, *args, **kwargs)
            except private.compile_errors() as error:
                self._failed = True
                self._on_failure(f"it does not compile ({brief(getattr(error, 'inner_exception', error))})")
        return fn(*args, **kwargs)


class Fusion:
    """Decides, with the ranks that hold the same batch, what is compiled. It warns at most once."""

    def __init__(self, together: Together, warn: Callable[[str], None]) -> None:
        self._together, self._warn = together, warn
        self._compiled: dict[Hashable, Compiled] = {}
        self._verdicts: dict[Hashable, bool] = {}  # never changed, so that recomputation repeats forward
        self._faults: list[str] | None = None  # during a trial
        self.fault: str | None = None  # the first

    def wrappers(self, block: Block, call: Call, run: Callable[..., Any], tiled: bool) -> Wrappers:
        """What makes this call of the block fused. `run(wrappers, ...)` runs the block.

        A block is one graph unless it has tiles, experts, a scan or a user's hooks inside. Then each part is one.
        """
        if has_inner_units(block.module, block.routed) or not private.can_compile():
            return {}
        parts = [*(mixer.module for mixer in block.mixers if mixer.kind == "attention"), *block.norms, *block.mlps]
        units = [block.module]
        if tiled or block.experts or block.is_hybrid or has_foreign_hooks(block.module):
            units = [part for part in parts if not has_foreign_hooks(part)]
        keys: dict[nn.Module, Any] = {unit: (block.kind, type(unit)) for unit in units}
        case = (*keys.values(), block.module.training, call.hidden.requires_grad, call.hidden.dtype, call.ulysses_size)
        if case not in self._verdicts:
            idle = dict.fromkeys(block.routed, _no_experts)
            self._try(case, call, keys, lambda own, *args, **kwargs: run(own | idle, *args, **kwargs))
        return {unit: partial(self._fused, key) for unit, key in keys.items()} if self._verdicts.get(case) else {}

    def compiled(self, key: Hashable) -> Compiled:
        if key not in self._compiled:
            self._compiled[key] = Compiled(self._note)
        return self._compiled[key]

    def _fused(self, key: Hashable, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if Call(nn.Identity(), args, kwargs).tokens < FEWEST_TOKENS:
            return forward(*args, **kwargs)
        return self.compiled(key)(forward, *args, **kwargs)

    def _try(self, case: Hashable, call: Call, keys: dict[nn.Module, Any], run: Callable[..., Any]) -> None:
        """Rehearse the block, and compare each unit on what it is given there."""
        if self.fault is not None:
            self._verdicts[case] = False
            return
        untried, faults = set(keys), []

        def compare(unit: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if unit in untried:  # with tiles, the first of them
                untried.remove(unit)
                if found := difference(forward, partial(self._fused, keys[unit], forward), Call(unit, args, kwargs)):
                    faults.append(f"fused, {type(unit).__name__} differs from the plain code: {found}")
            return forward(*args, **kwargs)

        self._faults = faults
        try:
            with rehearsing(call.module, call.hidden.device):
                call.copy().to(partial(run, {unit: partial(compare, unit) for unit in keys}))
        finally:
            self._faults = None
        reports = self._together((call.tokens, faults))
        if faults := [fault for _, found in reports for fault in found]:
            self._verdicts[case] = False
            self.give_up(faults[0])
        elif any(tokens >= FEWEST_TOKENS for tokens, _ in reports):
            self._verdicts[case] = True

    def _note(self, fault: str) -> None:
        if self._faults is not None:
            self._faults.append(fault)
        else:  # on this rank alone, which the others must not be able to tell from `fault`
            self._warn_once(fault)

    def give_up(self, fault: str) -> None:
        """What has not been tried yet stays plain. All ranks that hold the batch must call it together."""
        self.fault = self.fault or fault
        self._warn_once(fault)

    def _warn_once(self, fault: str) -> None:
        warn, self._warn = self._warn, lambda message: None
        warn(
            f"Training goes on without fusion, which is exact but slower, since {fault}. fuse=False skips the attempt."
        )
