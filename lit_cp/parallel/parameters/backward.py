"""What remains to do for the parameters' gradients when a backward pass ends.

Until FSDP has reduced a gradient, a rank holds only its own tokens' term of it. So the user's gradient hooks cannot run
where autograd would call them. They run here, once for each backward pass, on the pass's whole gradient. Gradients that
did not come through FSDP, such as a weight penalty's, are added first.

A backward pass of a module that has neither does none of this work.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from lit_cp.compat import torch_compat
from lit_cp.compat.fsdp_compat import FsdpGroup
from lit_cp.compat.torch_compat import HookTable
from lit_cp.distributed.rank_sync import gather_objects
from lit_cp.parallel.fsdp_root import in_backward
from lit_cp.parallel.parameters.global_tensor import GlobalTensor, parameter_of
from lit_cp.parallel.parameters.parameter import ShardedParameter
from lit_cp.parallel.parameters.shards import Job, share_writes
from lit_cp.parallel.parameters.slices import UnitSlices


@dataclass(eq=False)
class Hooks:
    """The user's hooks on one parameter, in the tables from which their handles remove them."""

    backward: "Backward"
    parameter: Tensor
    on_gradient: HookTable
    after_accumulating: HookTable

    def add(self, hook: Callable[..., Any], after_accumulating: bool) -> RemovableHandle:
        """Register a hook, as `register_hook` or `register_post_accumulate_grad_hook` would."""
        table = self.after_accumulating if after_accumulating else self.on_gradient
        handle = RemovableHandle(table)
        table[handle.id] = hook
        self.backward.note(self)
        return handle


@dataclass(frozen=True)
class _Postponed:
    """Takes the place of a hook on a replicated parameter, which autograd would call before the ranks average."""

    hook: Callable[..., Any]

    def __call__(self, _: Tensor) -> None:
        pass


class Backward:
    """Notes the start of each backward pass through a module, and finishes its parameters' gradients at the end."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._parameters: list[ShardedParameter] = []
        self._slices: list[UnitSlices] = []
        self._hooked: dict[Tensor, Hooks] = {}
        self._replicated: dict[Tensor, set[int]] = {}  # with the keys of lit_cp's own hooks on each
        self._may_be_unused: list[ShardedParameter] = []
        self._runs_after_accumulating = True
        self._in_graph: set[ShardedParameter] = set()  # used by a forward pass whose backward may yet come
        self._changed: str | None = None  # the name of one of those that has been written to since
        self.reset()

    def reset(self) -> None:
        """Forget the backward pass that is under way."""
        self._is_open = False
        for slices in self._slices:
            slices.hide()
        self._earlier: dict[Tensor, Tensor | None] = {}  # the hooked parameters' gradients from before this pass
        self._direct: list[tuple[ShardedParameter, Tensor]] = []
        self._was_used: dict[ShardedParameter, bool] = {}  # on this rank, for those that had no gradient before

    # Set-up

    def watch(self, parameter: ShardedParameter, on_gradient: HookTable | None, after: HookTable | None) -> Hooks:
        """Take over a sharded parameter's hooks, and the gradients that autograd brings to it directly."""
        self._parameters.append(parameter)
        tensor = parameter.tensor
        hooks = Hooks(self, tensor, on_gradient or OrderedDict(), after or OrderedDict())
        if on_gradient or after:
            self.note(hooks)
        if tensor.is_floating_point() or tensor.is_complex():
            trained = tensor.requires_grad  # a frozen one may be thawed later
            tensor.requires_grad_().register_post_accumulate_grad_hook(_take_direct)
            tensor.requires_grad_(trained)
        return hooks

    def watch_replicated(self, parameter: Tensor, users_keys: set[int]) -> None:
        """Note a parameter that is not sharded. `users_keys` are those of the hooks that it had before set-up."""
        keys = {key for table in torch_compat.gradient_hooks(parameter) for key in table or ()}
        self._replicated[parameter] = keys - users_keys

    def watch_unit(self, group: FsdpGroup, may_be_unused: Sequence[ShardedParameter]) -> None:
        """Learn of backward from an FSDP unit. Some ranks may use the parameters `may_be_unused`, and others not."""
        group.before("pre_backward", self._before_unit)
        if may_be_unused:
            self._may_be_unused += may_be_unused
            group.before("post_backward", partial(self._fill_unused, may_be_unused))

    def watch_slices(self, slices: UnitSlices) -> None:
        """Keep these in their modules for each backward pass, since a compiled layer is recomputed as it first ran."""
        self._slices.append(slices)

    def before_forward(self) -> None:
        """Postpone any hooks that have been put on replicated parameters."""
        for parameter, own_keys in self._replicated.items():
            tables = [table or {} for table in torch_compat.gradient_hooks(parameter)]
            new = [(table, key) for table in tables for key in table if key not in own_keys]
            new = [(table, key) for table, key in new if not isinstance(table[key], _Postponed)]
            if not new or not parameter.requires_grad:
                continue
            for table, key in new:
                table[key] = _Postponed(table[key])
            if parameter not in self._hooked:  # its gradient may come before any FSDP unit's
                own_keys.add(parameter.register_hook(lambda _: self.begin()).id)
            on_gradient, after = torch_compat.gradient_hooks(parameter)
            self.note(Hooks(self, parameter, on_gradient or OrderedDict(), after or OrderedDict()))

    def note(self, hooks: Hooks) -> None:
        """Note that a parameter has got a hook. It acts on each rank's shard, so ranks compare how many they have."""
        self._hooked[hooks.parameter] = hooks
        self._job.root.note_hook()

    # Between forward and backward

    def forget_forward(self) -> None:
        """Note that earlier forward passes have no backward to come."""
        self._in_graph.clear()
        self._changed = None

    def note_forward(self, parameter: ShardedParameter) -> None:
        """Note that a module is about to compute with the parameter."""
        if torch.is_grad_enabled() and not in_backward():
            self._in_graph.add(parameter)

    def note_write(self, parameter: ShardedParameter) -> None:
        """Note a write, which is refused if a backward pass turns out to need the values from before it."""
        if parameter in self._in_graph and parameter.tensor.requires_grad:
            self._changed = parameter.name

    # During backward

    def _before_unit(self) -> None:
        if self._job.has_mirrors and not self._is_open:
            self.begin()  # first, since it finds out whether a weight has changed through its mirror
        changed = self._changed
        if changed is not None or not torch_compat.keeps_graph():
            self.forget_forward()
        if changed is not None:
            raise ValueError(
                f"{changed} was changed between a forward pass and backward. A sharded module gathers its weights "
                "again for backward, and may recompute with them, so the gradients would be wrong. Change it before "
                "the forward pass, or after backward, as in on_after_backward."
            )
        if self._hooked or self._may_be_unused or self._slices:
            self.begin()

    def begin(self) -> None:
        """Set aside the hooked parameters' gradients, so that this pass's can be told from them."""
        if self._is_open:
            return
        self._is_open = True
        for shards in (shards for parameter in self._parameters for shards in parameter.mirrored()):
            shards.take_writes()
        for slices in self._slices:
            slices.show()
        for parameter, hooks in self._hooked.items():
            if self._users(hooks, hooks.on_gradient) or self._users(hooks, hooks.after_accumulating):
                self._earlier[parameter], parameter.grad = parameter.grad, None
        # Queued from a callback, it follows FSDP's own, which waits for the last reduction.
        torch_compat.after_backward(partial(torch_compat.after_backward, self._finish))

    def keep_direct(self, parameter: ShardedParameter, gradient: Tensor) -> None:
        """Keep a gradient until FSDP is done, since on a GPU it accumulates on a stream of its own."""
        self.begin()
        self._direct.append((parameter, gradient))

    def _fill_unused(self, parameters: Sequence[ShardedParameter]) -> None:
        """Give zeros to those without a gradient, since all ranks must reduce the same ones."""
        for parameter in parameters:
            copy = parameter.gathered
            if copy is None or not copy.requires_grad:
                continue
            if parameter.fsdp.shard.grad is None or parameter in self._was_used:
                self._was_used[parameter] = self._was_used.get(parameter, False) or copy.grad is not None
            if copy.grad is None:
                copy.grad = torch.zeros_like(copy)

    # At its end

    def _finish(self) -> None:
        earlier, direct, was_used = self._earlier, self._direct, self._was_used
        self.reset()
        self._drop_unused(was_used)
        if self._job.has_mirrors:  # FSDP has accumulated into the shards
            share_writes([shards for parameter in self._parameters for shards in parameter.mirrored_gradient()])
        # By name, since under cpu_offload they arrive on two threads, in an order that differs between ranks.
        for parameter, gradient in sorted(direct, key=lambda found: found[0].name):
            if type(gradient) is not GlobalTensor:  # as from a custom autograd Function, so it may be this rank's own
                gradient = parameter.as_sharded(self._job.averaged(gradient))
            parameter.set_gradient(_sum(parameter.gradient(), gradient))
        for tensor in reversed(earlier):  # the last layers first, as on one device
            self._run_hooks(self._hooked[tensor], earlier[tensor])
        if self._hooked:  # a hook may have read a gradient on one rank alone
            self._job.announce("the end of backward")

    def _drop_unused(self, was_used: Mapping[ShardedParameter, bool]) -> None:
        """Take back the zeros of parameters that no rank used. An optimizer skips those, but would decay zeros."""
        if not self._may_be_unused:
            return
        used_here = sum(1 << index for index, each in enumerate(self._may_be_unused) if was_used.get(each))
        used = 0
        for used_there in gather_objects(used_here, self._job.mesh.world):
            used |= used_there
        for index, parameter in enumerate(self._may_be_unused):
            if parameter in was_used and not used >> index & 1:
                parameter.set_gradient(None)

    def _users(self, hooks: Hooks, table: HookTable) -> list[Callable[..., Any]]:
        """The user's hooks in a table. A replicated parameter's table also holds those that average its gradient."""
        if hooks.parameter not in self._replicated:
            return list(table.values())
        return [hook.hook for hook in table.values() if isinstance(hook, _Postponed)]

    def _run_hooks(self, hooks: Hooks, earlier: Tensor | None) -> None:
        parameter, gradient = hooks.parameter, hooks.parameter.grad
        parameter.grad = earlier
        if gradient is None:
            return
        on_gradient = self._users(hooks, hooks.on_gradient)
        for hook in on_gradient:
            changed = hook(gradient)
            gradient = gradient if changed is None else changed
        if on_gradient and earlier is None:  # a hook may have kept it, and `.grad` will be written to
            gradient = gradient.clone()
        parameter.grad = _sum(parameter.grad, gradient)
        if self._runs_after_accumulating:
            for hook in self._users(hooks, hooks.after_accumulating):
                hook(parameter)

    # Gradients for chosen inputs

    def for_inputs(self, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run `autograd.grad`, or `backward(inputs=...)`, where some of the inputs are sharded parameters.

        The graph holds their gathered copies, so backward accumulates into those, and FSDP reduces them as ever.
        """
        if kwargs.get("create_graph") or kwargs.get("is_grads_batched"):
            raise ValueError(
                "Gradients of sharded parameters are reduced outside autograd, so they cannot be taken with "
                "create_graph=True or is_grads_batched=True. Use a first-order method, or train on one device."
            )
        is_grad = func is torch.autograd.grad
        outputs = _as_list(args[0])
        inputs = _as_list(args[1] if is_grad else kwargs["inputs"])
        seeds = next((kwargs[name] for name in ("grad_outputs", "grad_tensors", "gradient") if name in kwargs), None)
        copies = [parameter.fsdp.last_gathered for parameter in filter(None, map(parameter_of, inputs))]
        # Named by their edges, the parameters do not bring the call back here.
        targets: list[Any] = [x if parameter_of(x) is None else get_gradient_edge(x) for x in inputs]
        targets += [copy for copy in copies if copy is not None]

        def run() -> None:
            self._job.announce("taking gradients for sharded parameters")
            for output in outputs:
                self._job.root.before_backward(output)
            torch.autograd.backward(outputs, seeds, kwargs.get("retain_graph"), inputs=targets)

        if not is_grad:
            return run()
        return self._returning_gradients(run, inputs, kwargs)

    def _returning_gradients(
        self, run: Callable[[], None], inputs: Sequence[Tensor], kwargs: Mapping[str, Any]
    ) -> tuple[Tensor | None, ...]:
        """Return what `run` accumulates in the inputs' `.grad`, and leave that as it was."""
        earlier = {x: x.grad if x.is_leaf or x.retains_grad else None for x in inputs}
        for x in earlier:
            x.grad = None
        self._runs_after_accumulating = False
        try:
            run()
            found = [x.grad for x in inputs]
        finally:
            self._runs_after_accumulating = True
            for x, gradient in earlier.items():
                x.grad = gradient
        if kwargs.get("materialize_grads"):
            return tuple(torch.zeros_like(x) if gradient is None else gradient for x, gradient in zip(inputs, found))
        if not kwargs.get("allow_unused") and any(gradient is None for gradient in found):
            raise RuntimeError(
                "One of the differentiated Tensors appears to not have been used in the graph. Set allow_unused=True "
                "if this is the desired behavior."
            )
        return tuple(found)


def _take_direct(tensor: Tensor) -> None:
    """Take from a sharded parameter the gradient that autograd has just accumulated there, and not through FSDP.

    This hook must hold nothing. The garbage collector cannot see through torch's table of such hooks, so one that led
    back to its parameter would keep the whole model alive for ever.
    """
    gradient = torch_compat.native(tensor, "grad")
    torch_compat.set_native(tensor, "grad", None)
    if gradient is not None and (parameter := parameter_of(tensor)) is not None:
        parameter.backward.keep_direct(parameter, gradient)


def _sum(total: Tensor | None, term: Tensor) -> Tensor:
    return term if total is None else total.add_(term)


def _as_list(tensors: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)
