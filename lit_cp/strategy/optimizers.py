"""Give an optimizer one device's update, though its parameters are sharded.

An elementwise optimizer, such as AdamW, is exact on shards. One that needs a whole matrix, such as Adafactor or Muon,
is run on one all-gathered parameter at a time. Any other runs on DTensors, with `.item()` and the like made to read
whole values.
"""

import copy
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from lit_cp.parallel.fsdp import local_part
from lit_cp.parallel.full_tensors import shard_like, whole

# Classes that treat each parameter by itself, but need all of it: by its rows and columns, or in blocks of 8 bits.
_NEED_WHOLE = {"Adafactor", "Muon", "Optimizer8bit"}
_READS = {Tensor.item, Tensor.tolist, Tensor.__float__, Tensor.__int__, Tensor.__bool__}


def prepare(optimizer: Optimizer) -> None:
    """Turn off the optimizer's kernels that cannot take its DTensors, and gather for it if it needs whole matrices.

    It does nothing for plain parameters, or the second time.
    """
    is_sharded = False
    for group in optimizer.param_groups:
        has_shards = any(isinstance(p, DTensor) for p in group["params"])
        has_plain = any(not isinstance(p, DTensor) for p in group["params"])
        is_sharded = is_sharded or has_shards
        if has_shards and has_plain:  # torch's multi-tensor kernels cannot take both in one list
            group.update({name: False for name in ("foreach", "fused") if name in group})
        elif has_shards and group.get("fused") and isinstance(optimizer, torch.optim.SGD | torch.optim.Adagrad):
            group["fused"] = False  # only Adam's fused kernels take DTensors
    is_known = any(kind.__name__ in _NEED_WHOLE for kind in type(optimizer).__mro__)
    if is_sharded and getattr(optimizer, "lit_cp_whole", is_known) and "_lit_cp" not in vars(optimizer):
        updates = vars(optimizer)["_lit_cp"] = _WholeUpdates()
        optimizer.register_step_pre_hook(updates.before)
        optimizer.register_step_post_hook(updates.after)


def reading_whole_values(optimizer: Optimizer) -> AbstractContextManager[Any]:
    """Return a context for the update, in which `p.norm().item()` is the whole norm and not a shard's.

    torch's own optimizers do not need it, and are spared its cost.
    """
    return nullcontext() if type(optimizer).__module__.startswith("torch.optim") else _WholeReads()


class _WholeReads(TorchFunctionMode):
    """Gathers a DTensor before it is turned into a Python value."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(whole(args[0])) if func in _READS else func(*args, **kwargs or {})


class _WholeUpdates:
    """Hooks around a step. The optimizer's own code updates one gathered parameter at a time, on every rank.

    State that has its parameter's shape is kept in shards. The rest, such as a mean for each row, is kept whole.
    """

    def __init__(self) -> None:
        self._hidden: dict[Tensor, Tensor] = {}  # gradients, so that the step itself finds nothing left to do

    def before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Do the update: at once or, if the step has a closure, when that has made the gradients."""
        is_positional = len(args) > 1  # args[0] is the optimizer
        closure: Callable[[], Any] | None = args[1] if is_positional else kwargs.get("closure")
        if closure is None:
            return self._update(optimizer)

        def then_update() -> Any:
            loss = closure()
            self._update(optimizer)
            return loss

        if is_positional:
            return (args[0], then_update, *args[2:]), kwargs
        return args, kwargs | {"closure": then_update}

    def after(self, *_: object) -> None:
        """Give the parameters their gradients back."""
        while self._hidden:
            parameter, gradient = self._hidden.popitem()
            parameter.grad = gradient

    @torch.no_grad()
    def _update(self, optimizer: Optimizer) -> None:
        twin = copy.copy(optimizer)  # which has no hooks
        vars(twin).update({k: v for k, v in vars(optimizer).items() if k not in vars(twin) and k != "step"})
        for group in optimizer.param_groups:
            for shard in (p for p in group["params"] if isinstance(p, DTensor) and p.grad is not None):
                _update_one(twin, group, shard, optimizer.state[shard])
                self._hidden[shard], shard.grad = shard.grad, None  # type: ignore[assignment]


def _update_one(twin: Optimizer, group: dict[str, Any], shard: Any, state: dict[str, Any]) -> None:
    """Step `twin` on one gathered parameter, and write this rank's part of the result to `shard` and `state`."""
    parameter = nn.Parameter(whole(shard).contiguous())
    parameter.grad = whole(shard.grad).contiguous()
    gathered = {name: whole(x).to(parameter.device).contiguous() for name, x in state.items() if getattr(x, "ndim", 0)}
    twin.param_groups = [group | {"params": [parameter]}]
    twin.state = defaultdict(dict, {parameter: state | gathered})
    twin.step()
    local_part(shard).copy_(local_part(shard_like(parameter, shard)))
    for name, x in twin.state[parameter].items():
        state[name] = shard_like(x, shard) if isinstance(x, Tensor) and x.shape == shard.shape else x
