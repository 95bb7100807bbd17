"""Gather the root FSDP unit's parameters around code that does not go through the root's `forward`.

FSDP gathers the root's parameters (embeddings, the head: all that is outside the blocks) in hooks on `forward`, and
expects one call in a step. A LightningModule's `training_step` may never call `forward`, or call several children. So
those hooks are removed, and the outermost of any such calls acts as the root's forward pass.

Gathering is a collective, and a script may call the model on one rank alone. So each call that the user makes is first
announced to the other ranks, which lets the strategy raise an error where it would otherwise hang.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import (
    FSDPModule,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor
from torch.utils.module_tracker import ModuleTracker

from lit_cp.compat import torch_compat
from lit_cp.parallel.fsdp import local_part
from lit_cp.parallel.modules import wrap_forward
from lit_cp.parallel.outputs import ShardedOutput

T = TypeVar("T")

LOST_WRITE = (
    "training_step changed a weight in place. Inside a step, weights outside the model's layers are "
    "temporary gathered copies, so the change would be lost. Make it in on_train_batch_end."
)


class FsdpRoot:
    """Runs code with the root's parameters, those outside any block, gathered.

    FSDP does that around the root's `forward`. A LightningModule's steps, a call to one of its children and a late
    read of `.logits` all bypass `forward`, so they come through here.
    """

    def __init__(self) -> None:
        self.root: Any = None  # until the module is sharded, code simply runs
        self.updates = 0  # optimizer steps so far
        self.holders: list[Callable[[], AbstractContextManager[None]]] = []  # of what FSDP alone does not gather
        self.after_first_update: list[Callable[[], None]] = []
        self._in_step = False  # inside the outermost `step`, which FSDP takes for the root's forward
        self._holding = False  # inside `holding_everything`
        self._written: Tensor | None = None  # by the last training step
        self.announce: Callable[[str, bool], None] = lambda use, by_peers: None  # to the other ranks, ahead of a use
        # Announces a use, if it is given one, compares a model's inputs between peers, and returns each one's value.
        self.compare: Callable[[str | None, dict[str, str], Any], list[Any]] = lambda use, inputs, value: [value]
        # Modules whose forward calls `before_pass` ahead of any collective, so that one message can do for both.
        self.announced_by_pass: set[nn.Module] = set()
        self._unannounced: str | None = None  # the use that `before_pass` is to announce
        self._in_use = False  # inside a call by the user
        self._is_traced = False  # torch.compile has traced a call

    def __call__(self, fn: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Run `fn` with the root gathered, for a late read of a model's output. The read is announced."""
        if self._is_inner():
            return self.step(fn, *args, **kwargs)
        return self._announced("reading a sharded model's output", self._in_step, self.step, fn, *args, **kwargs)

    def _call(self, module: nn.Module, has_units: bool, forward: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Wrap the forward of a module that uses the root's parameters.

        Inside a step, a module with no FSDP unit below it needs no other rank, so its call is not announced.
        """
        if self._is_inner():
            return self.step(forward, *args, **kwargs)
        use = f"a call of {type(module).__name__}" if has_units or not self._in_step else None
        can_defer_announcement = self._in_step and self._is_gathered() and module in self.announced_by_pass
        if not can_defer_announcement:
            return self._announced(use, False, self.step, forward, *args, **kwargs)
        self._unannounced = use
        try:
            return self._announced(None, False, self.step, forward, *args, **kwargs)
        finally:
            self._unannounced = None

    def _is_gathered(self) -> bool:
        """Whether the root's parameters are at hand. If not, the call starts with a collective."""
        return not any(getattr(*key) is shard for key, shard in self._own_shards.items())

    def before_pass(self, inputs: dict[str, str], value: T) -> list[T]:
        """Ahead of a sharded forward pass: compare its inputs between peers, and return each one's `value`."""
        return self.compare(self._take_unannounced(), inputs, value)

    def announce_now(self) -> None:
        """Make the deferred announcement, for a call that turns out not to come to `before_pass`."""
        use = self._take_unannounced()
        if use is not None:
            self.announce(use, False)

    def _take_unannounced(self) -> str | None:
        use = self._unannounced
        self._unannounced = None
        return use

    def _generate(self, generate: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Wrap `generate`, so that it is announced once and its forward passes are not."""
        if self._is_inner():
            return generate(*args, **kwargs)
        return self._announced("generate()", False, generate, *args, **kwargs)

    def _is_inner(self) -> bool:
        """Whether this call is not the user's own, and so is not announced: ranks run different numbers of tiles."""
        if torch.compiler.is_compiling():
            self._is_traced = True  # from now on, a step's outermost call may go unseen
            return True
        return self.root is None or self._in_use or (self._is_traced and self._in_step) or _in_backward()

    def _announced(self, use: str | None, by_peers: bool, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Announce `use`, if one is given, and run `fn`. Calls that `fn` makes count as inner ones."""
        if use is not None:
            self.announce(use, by_peers)
        self._in_use = True
        try:
            return fn(*args, **kwargs)
        finally:
            self._in_use = False

    def step(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Run `fn` with the root gathered and with no announcement, for code that all ranks are known to run."""
        if self.root is None or (self._in_step and torch.compiler.is_compiling()):
            return fn(*args, **kwargs)
        if self._in_step or _in_backward():
            self.root.unshard()  # under manual optimisation, a backward inside the step has resharded it
            return fn(*args, **kwargs)

        def run() -> tuple[T, Any]:
            result = fn(*args, **kwargs)
            return result, result.eager if isinstance(result, ShardedOutput) else None  # for FSDP to hook

        self._in_step = True
        try:
            return self.root.lit_cp_run(run)[0]
        except BaseException:
            self._leave_forward()
            raise
        finally:
            self._in_step = False
            if not torch.is_grad_enabled():  # no backward will come to reshard it
                self.reshard()

    @property
    def is_holding(self) -> bool:
        """Whether every parameter stays gathered, so that data ranks need not run in step."""
        return self._holding

    def attach(self, root: Any) -> None:
        """Take over from FSDP's own hooks on `root.forward`, which assume that it runs once in a step."""
        torch_compat.remove_forward_hooks(root)
        root.lit_cp_run = MethodType(lambda _, fn: fn(), root)
        register_fsdp_forward_method(root, "lit_cp_run")
        self.root = root
        users = list(dict.fromkeys(_modules_using_root(root)))
        # The parameters that the optimizer holds, by owner and name.
        self._sharded = {(user, name): p for user in users for name, p in user.named_parameters(recurse=False)}
        self._own_shards = {key: p for key, p in self._sharded.items() if isinstance(p, DTensor)}
        for user in users:
            has_units = any(isinstance(part, FSDPModule) for part in user.modules() if part is not root)
            wrap_forward(user, partial(self._call, user, has_units))
            generate = vars(user).get("generate")
            if generate is not None and has_units:
                vars(user)["generate"] = wraps(generate)(partial(self._generate, generate))
            user.zero_grad = partial(self._zero_grad, user)  # type: ignore[method-assign]

    # Inside a step, modules hold gathered copies, and the optimizer holds the shards. These methods keep them alike.

    def _zero_grad(self, module: nn.Module, set_to_none: bool = True) -> None:
        """Replaces `module.zero_grad`, which inside a step would clear only the gathered copies' gradients."""
        nn.Module.zero_grad(module, set_to_none)
        parts = set(module.modules())
        for (owner, _), parameter in self._sharded.items():
            if owner in parts and parameter.grad is not None:
                parameter.grad = None if set_to_none else parameter.grad.zero_()

    def copy_requires_grad(self) -> None:
        """Give each gathered copy the `requires_grad` of its shard, which the user may have just changed."""
        for (owner, name), parameter in self._sharded.items():
            getattr(owner, name).requires_grad_(parameter.requires_grad)

    def without_writes(self, fn: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Call `fn` inside a step, and refuse a write to a gathered copy, which would be lost.

        The refusal comes with the next update or call, since reading the answer at once would wait for the device.
        A caller that will read from the device anyway can `take_written`, and refuse it then.
        """
        self._refuse_writes()
        copies = {key: getattr(*key) for key, shard in self._sharded.items() if getattr(*key) is not shard}
        before = _sample(copies.values())
        updates = self.updates
        result = fn(*args, **kwargs)
        still_gathered = updates == self.updates and all(getattr(*key) is copy for key, copy in copies.items())
        self._written = (before != _sample(copies.values())).any() if copies and still_gathered else None
        return result

    def take_written(self) -> Tensor | None:
        """Whether the last training step wrote to a gathered copy, still on the device. None if it cannot have."""
        written, self._written = self._written, None
        return written

    def _refuse_writes(self) -> None:
        if self.take_written():
            raise ValueError(LOST_WRITE)

    def _leave_forward(self) -> None:
        for unit in self._units():
            torch_compat.leave_forward(unit)

    def abandon_step(self) -> None:
        """Drop a step that an error cut short, so that the module can be trained again."""
        self._leave_forward()
        self._written = None
        self.root.zero_grad()  # gathered copies may hold part of a gradient
        for unit in self._units():
            unit.reshard()
        self.root.zero_grad()

    def _units(self) -> list[Any]:
        return [module for module in self.root.modules() if isinstance(module, FSDPModule)]

    def before_backward(self, loss: Tensor) -> None:
        """Have this backward reduce the root's gradients, even if it starts inside a step."""
        if self._in_step:
            self.root.lit_cp_run(lambda: loss)

    def after_update(self) -> None:
        """Call it after each optimizer step: it drops the stale gathered copies, and refuses a lost write."""
        self.updates += 1
        self.reshard()
        self._refuse_writes()
        while self.after_first_update:
            self.after_first_update.pop()()

    def reshard(self) -> None:
        """Free the root's gathered copies. They go stale at an update, and an optimizer built on them would train
        nothing.
        """
        if self.root is not None and not self._holding:
            self.root.reshard()

    @contextmanager
    def holding_everything(self) -> Iterator[None]:
        """Keep every parameter gathered, so that data ranks can run different numbers of forward passes."""
        units = self._units()
        self._holding = True
        self.step(lambda: None)
        for unit in units:
            unit.set_reshard_after_forward(False, recurse=False)
            unit.unshard()
        try:
            with ExitStack() as stack:
                for holder in self.holders:
                    stack.enter_context(holder())
                yield
        finally:
            self._holding = False
            for unit in units:
                unit.set_reshard_after_forward(unit is not self.root, recurse=False)
                unit.reshard()


def _in_backward() -> bool:
    """Whether autograd is running. Ranks recompute different numbers of tiles there, so a call must not communicate."""
    return ModuleTracker().is_bw


def _modules_using_root(module: nn.Module) -> list[nn.Module]:
    """`module` and those of its parts that hold a parameter outside every other unit."""
    below = [
        user for child in module.children() if not isinstance(child, FSDPModule) for user in _modules_using_root(child)
    ]
    holds_any = below or any(True for _ in module.parameters(recurse=False)) or isinstance(module, FSDPModule)
    return [module, *below] if holds_any else []


def _sample(tensors: Iterable[Tensor]) -> Tensor:
    """The bits of up to about a thousand values from each tensor."""
    flat = (local_part(x).flatten() for x in tensors)
    return torch.cat([x[:: len(x) // 1024 + 1].float() for x in flat] or [torch.empty(0)]).view(torch.int32)
