"""Give an optimizer one device's update, though its parameters are sharded."""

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
    """It does nothing for plain parameters, or the second time."""
    kinds = [{isinstance(p, DTensor) for p in group["params"]} for group in optimizer.param_groups]
    for group, found in zip(optimizer.param_groups, kinds):
        if len(found) > 1:  # torch's multi-tensor kernels cannot take DTensors and plain tensors in one list
            group.update({name: False for name in ("foreach", "fused") if name in group})
        elif True in found and group.get("fused") and isinstance(optimizer, torch.optim.SGD | torch.optim.Adagrad):
            group["fused"] = False  # only Adam's fused kernels take DTensors
    is_known = any(kind.__name__ in _NEED_WHOLE for kind in type(optimizer).__mro__)
    is_sharded = any(True in found for found in kinds)
    if is_sharded and getattr(optimizer, "lit_cp_whole", is_known) and "_lit_cp" not in vars(optimizer):
        updates = vars(optimizer)["_lit_cp"] = _WholeUpdates()
        optimizer.register_step_pre_hook(updates.before)
        optimizer.register_step_post_hook(updates.after)


def reading_whole_values(optimizer: Optimizer) -> AbstractContextManager[Any]:
    """For the update of an optimizer that is not torch's own, which may take `p.norm().item()` for the whole norm."""
    return nullcontext() if type(optimizer).__module__.startswith("torch.optim") else _WholeReads()


class _WholeReads(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(whole(args[0])) if func in _READS else func(*args, **kwargs or {})


class _WholeUpdates:
    """Hooks around a step. The optimizer's own code updates one gathered parameter at a time, on every rank.

    State that has its parameter's shape is kept in shards. The rest, such as a mean for each row, is kept whole.
    """

    def __init__(self) -> None:
        self._hidden: dict[Tensor, Tensor] = {}  # gradients, so that the step itself finds nothing left to do

    def before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure: Callable[[], Any] | None = args[1] if args[1:] else kwargs.get("closure")
        if closure is None:
            return self._update(optimizer)

        def then_update() -> Any:
            loss = closure()
            self._update(optimizer)
            return loss

        return ((args[0], then_update, *args[2:]), kwargs) if args[1:] else (args, kwargs | {"closure": then_update})

    def after(self, *_: object) -> None:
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
    parameter = nn.Parameter(whole(shard).contiguous())
    parameter.grad = whole(shard.grad).contiguous()
    gathered = {name: whole(x).to(parameter.device).contiguous() for name, x in state.items() if getattr(x, "ndim", 0)}
    twin.param_groups, twin.state = [group | {"params": [parameter]}], defaultdict(dict, {parameter: state | gathered})
    twin.step()
    local_part(shard).copy_(local_part(shard_like(parameter, shard)))
    for name, x in twin.state[parameter].items():
        state[name] = shard_like(x, shard) if isinstance(x, Tensor) and x.shape == shard.shape else x
