"""Gather the root FSDP unit's parameters around code that does not go through the root's `forward`.

FSDP gathers the root's parameters (embeddings, the head: all that is outside the blocks) in hooks on `forward`, and
expects one call in a step. A LightningModule's `training_step` may never call `forward`, or call several children. So
those hooks are removed, and the outermost of any such calls acts as the root's forward pass.

Gathering is a collective, and a script may call the model on one rank alone. So each call that the user makes is first
announced to the other ranks, which lets the strategy raise an error where it would otherwise hang.

The gathered copies stay for a whole step, but modules hold them only during a call. Between calls the step's own code
finds the user's parameters there (`parameters/`).
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from types import MethodType
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import (
    FSDPModule,
    register_fsdp_forward_method,
)
from torch.utils.module_tracker import ModuleTracker

from lit_cp.compat import torch_compat
from lit_cp.compat.eager import eager
from lit_cp.compat.fsdp_compat import groups_of
from lit_cp.parallel.outputs import ShardedOutput
from lit_cp.parallel.wrappers import Wrapper, wrap_forward

T = TypeVar("T")

LOST_WRITE = (
    "A module's forward changed a weight in place: {name}. There a weight is a temporary gathered copy, and may be "
    "recomputed with, so the change would be lost or repeated. Make it outside forward: in training_step before the "
    "model is called, or in a hook such as on_train_batch_end."
)


class UsersParameters(Protocol):
    """The objects that stand for the sharded parameters outside `forward`; see `parameters/`."""

    def forget_forward(self) -> None: ...

    def take_writes(self) -> None: ...

    def share_writes(self) -> None: ...

    def show_copies(self) -> None: ...

    def hide_copies(self) -> None: ...

    def abandon_gradients(self) -> None: ...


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
        self.in_step = False  # inside the outermost `step`, which FSDP takes for the root's forward
        self._holding = False  # inside `holding_everything`
        self._kept: set[FSDPModule] = set()  # inside `keeping_gathered`
        self.parameters: UsersParameters | None = None  # set by a strategy
        self.in_call = False  # inside a module's forward, for which the root's gathered copies are in their modules
        self.lost_write: str | None = None  # the name of a weight that a forward has written to
        self._defers_refusal = False  # inside `without_writes`
        self.explain: Callable[[BaseException], None] = lambda error: None  # adds a note to an error of a forward
        # For ranks to compare: how many writes and gradient hooks they have made, and what has met their shards.
        self.note_write: Callable[[], None] = lambda: None
        self.note_hook: Callable[[], None] = lambda: None
        self.note_operands: Callable[[str, Iterable[object]], None] = lambda operation, operands: None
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
            return self._on_copies(fn, *args, **kwargs)
        return self._announced("reading a sharded model's output", self.in_step, self._on_copies, fn, *args, **kwargs)

    def call(self, module: nn.Module, forward: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Run `forward`, a call of an FSDP unit or of a part of one, with the root gathered. It is announced."""
        return self._call(module, True, forward, *args, **kwargs)

    def _call(self, module: nn.Module, has_units: bool, forward: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Wrap the forward of a module that uses the root's parameters.

        Inside a step, a module with no FSDP unit below it needs no other rank, so its call is not announced.
        """
        if self._is_inner():
            return self._on_copies(forward, *args, **kwargs)
        use = f"a call of {type(module).__name__}" if has_units or not self.in_step else None
        can_defer_announcement = self.in_step and self._is_gathered() and module in self.announced_by_pass
        if not can_defer_announcement:
            return self._announced(use, False, self._on_copies, forward, *args, **kwargs)
        self._unannounced = use
        try:
            return self._announced(None, False, self._on_copies, forward, *args, **kwargs)
        finally:
            self._unannounced = None

    def _is_gathered(self) -> bool:
        """Whether the root's parameters are at hand. If not, the call starts with a collective."""
        return all(group.is_gathered for group in self._own_groups)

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
        """Wrap `generate`, so that it is announced and gathers the root once, and not for each token."""
        with torch.no_grad():
            if self._is_inner():
                return self._on_copies(generate, *args, **kwargs)
            return self._announced("generate()", False, self._on_copies, generate, *args, **kwargs)

    def _is_inner(self) -> bool:
        """Whether this call is not the user's own, and so is not announced: ranks run different numbers of tiles."""
        if torch.compiler.is_compiling():
            self._is_traced = True  # from now on, a step's outermost call may go unseen
            return True
        return self.root is None or self._in_use or (self._is_traced and self.in_step) or in_backward()

    def _announced(self, use: str | None, by_peers: bool, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Announce `use`, if one is given, and run `fn`. Calls that `fn` makes count as inner ones."""
        if use is not None:
            self.announce(use, by_peers)
        self._in_use = True
        try:
            return fn(*args, **kwargs)
        finally:
            self._in_use = False

    def _on_copies(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Run the model's own code, which finds the root's gathered copies in its modules."""
        if self.in_call or self.parameters is None:
            return self.step(fn, *args, **kwargs)
        return self.step(self._as_outermost_call, self.parameters, fn, args, kwargs)

    def _as_outermost_call(self, parameters: UsersParameters, fn: Callable[..., T], args: Any, kwargs: Any) -> T:
        with ExitStack() as stack:
            args, kwargs = self._enter_call(parameters, stack, (args, kwargs))
            try:
                result = fn(*args, **kwargs)
            except Exception as error:
                self.explain(error)
                raise
        if not self._defers_refusal:
            self._refuse_writes()
        return result

    @eager
    def _enter_call(self, parameters: UsersParameters, until_return: ExitStack, inputs: T) -> T:
        """Set up an outermost call, and return the inputs to give it."""
        if not in_backward():
            parameters.take_writes()
        until_return.callback(self._leave_call, parameters)
        self.in_call = True
        parameters.show_copies()
        if not torch.is_inference_mode_enabled():
            return inputs
        # Inference tensors have no version, by which the wrappers tell that a tensor is unchanged.
        until_return.enter_context(torch_compat.no_grad_for_inference())
        return torch_compat.tree_map_only(Tensor, lambda x: x.clone() if x.is_inference() else x, inputs)

    @eager
    def _leave_call(self, parameters: UsersParameters) -> None:
        self.in_call = False
        parameters.hide_copies()

    def step(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Run `fn` with the root gathered and with no announcement, for code that all ranks are known to run."""
        if self.root is None or (self.in_step and torch.compiler.is_compiling()):
            return fn(*args, **kwargs)
        if self.in_step or in_backward():
            self.root.unshard()  # under manual optimisation, a backward inside the step has resharded it
            return fn(*args, **kwargs)

        def run() -> tuple[T, Any]:
            result = fn(*args, **kwargs)
            return result, result.eager if isinstance(result, ShardedOutput) else None  # for FSDP to hook

        if self.parameters is not None:
            self.parameters.forget_forward()
            self.parameters.share_writes()
        self.in_step = True
        try:
            return self.root.lit_cp_run(run)[0]
        except BaseException:
            self._leave_forward()
            raise
        finally:
            self.in_step = False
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
        self._own_groups = groups_of(root)
        for user in users:
            has_units = any(isinstance(part, FSDPModule) for part in user.modules() if part is not root)
            wrap_forward(user, Wrapper.FSDP_ROOT, partial(self._call, user, has_units))
            generate = vars(user).get("generate")
            if generate is not None and has_units:
                vars(user)["generate"] = wraps(generate)(partial(self._generate, generate))

    def without_writes(self, fn: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Call `fn` inside a step, and put off the refusal of a write in a module's forward until the next update.

        Only some ranks may have written. A caller that can tell the others may `take_written`, and refuse it on all.
        """
        self._refuse_writes()
        self._defers_refusal = True
        try:
            return fn(*args, **kwargs)
        finally:
            self._defers_refusal = False

    def take_written(self) -> str | None:
        """The name of a weight that a module's forward has written to since the last call, if there is one."""
        written, self.lost_write = self.lost_write, None
        return written

    def _refuse_writes(self) -> None:
        if self.lost_write is not None:
            raise ValueError(LOST_WRITE.format(name=self.take_written()))

    def _leave_forward(self) -> None:
        for unit in self._units():
            torch_compat.leave_forward(unit)

    def abandon_step(self) -> None:
        """Drop a step that an error cut short, so that the module can be trained again."""
        self._leave_forward()
        for unit in self._units():
            unit.reshard()
        self.lost_write = None
        if self.parameters is not None:
            self.parameters.abandon_gradients()
        self.root.zero_grad()

    def _units(self) -> list[Any]:
        return [module for module in self.root.modules() if isinstance(module, FSDPModule)]

    def before_backward(self, loss: Tensor) -> None:
        """Have this backward reduce the root's gradients, even if it starts inside a step."""
        if self.in_step:
            self.root.lit_cp_run(lambda: loss)

    def after_update(self, is_updated: bool = True) -> None:
        """Call it after each optimizer step: it drops the stale gathered copies, and refuses a lost write.

        It sends nothing if `is_updated` is False, which says that the step has changed only other modules.
        """
        self.updates += 1
        self.reshard()
        if self.parameters is not None:
            self.parameters.forget_forward()
            if is_updated:
                self.parameters.share_writes()
        self._refuse_writes()
        while self.after_first_update:
            self.after_first_update.pop()()

    def reshard(self) -> None:
        """Free the root's gathered copies. They go stale at an update."""
        if self.root is not None and not self._holding and not self.in_call:
            for group in self._own_groups:
                group.free_copies()

    @contextmanager
    def keeping_gathered(self, module: nn.Module) -> Iterator[None]:
        """Inside, each unit below the root that is a part of `module` stays gathered once it has run."""
        units = [part for part in module.modules() if isinstance(part, FSDPModule) and part is not self.root]
        units = [unit for unit in units if unit not in self._kept]
        for unit in units:
            unit.set_reshard_after_forward(False, recurse=False)
        self._kept.update(units)
        try:
            yield
        finally:
            self._kept.difference_update(units)
            for unit in units:
                unit.set_reshard_after_forward(True, recurse=False)
                unit.reshard()

    @contextmanager
    def holding_everything(self) -> Iterator[None]:
        """Keep every parameter gathered, so that data ranks can run different numbers of forward passes."""
        self._holding = True
        try:
            self.step(lambda: None)
            with self.keeping_gathered(self.root), ExitStack() as stack:
                for unit in self._units():
                    unit.unshard()
                for holder in self.holders:
                    stack.enter_context(holder())
                yield
        finally:
            self._holding = False
            self.root.reshard()


def in_backward() -> bool:
    """Whether autograd is running. Ranks recompute different numbers of tiles there, so a call must not communicate."""
    return ModuleTracker().is_bw


def _modules_using_root(module: nn.Module) -> list[nn.Module]:
    """`module` and those of its parts that hold a parameter outside every other unit."""
    below = [
        user for child in module.children() if not isinstance(child, FSDPModule) for user in _modules_using_root(child)
    ]
    holds_any = below or any(True for _ in module.parameters(recurse=False)) or isinstance(module, FSDPModule)
    return [module, *below] if holds_any else []
