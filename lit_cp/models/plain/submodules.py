"""Run a block's submodules on ordinary tensors: of this rank's tokens ("local"), or of all tokens ("whole").

A submodule that treats each token alone, such as a norm or an MLP, needs no sharding rules. Giving it local tensors, as
DTensor's `local_map` does, saves the dispatch of each operation, and lets it use custom kernels. The style comes from
`cp_plan` or from a trace. A trace vouches only for the conditions that it saw; in others the rules apply as usual.
"""

from collections.abc import Callable, Collection, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lit_cp.compat import torch_compat
from lit_cp.models.plain.calls import map_tensors, tensors
from lit_cp.models.plain.placement import Placement
from lit_cp.models.plain.sharded_tensor import (
    CannotFollowError,
    Sharded,
    all_whole,
    from_local,
    reshard,
    to_local,
    virtual_tensors,
)
from lit_cp.parallel.dry_run import Call
from lit_cp.parallel.modules import is_foreign, wrap_forward


def wrap_submodule(module: nn.Module, traced: Collection[Hashable]) -> None:
    """Have the module's calls go through `run_submodule`. The caller may add to `traced` later."""
    wrapper = partial(run_submodule, module, traced)
    pre_hooks = torch_compat.hook_tables(module)[0].values()
    if is_tensor_parallel(module) and any(not is_foreign(hook) for hook in pre_hooks):
        torch_compat.wrap_call(module, wrapper)  # torch's ParallelStyles work in hooks, which need ordinary tensors too
    else:
        wrap_forward(module, wrapper)


def is_tensor_parallel(module: nn.Module) -> bool:
    """Whether this is a column- or row-parallel projection. It runs collectives, but treats each token alone."""
    return isinstance(module, nn.Linear) and isinstance(module.weight, DTensor)


def conditions(call: Call) -> Hashable:
    """Return a key of what may make a submodule take another branch.

    That is its arguments' kinds, the values of its numbers and strings, and the flags and strings among its attributes.
    Of a float attribute only whether it is zero counts, so that a schedule does not change the key at each step.
    """
    key: list[object] = list(call.kwargs)
    for x in torch_compat.tree_leaves((call.args, call.kwargs)):
        if isinstance(x, Tensor):
            key.append((isinstance(x, Sharded), x.ndim))
        else:
            key.append(x if isinstance(x, int | float | str) else type(x))
    for part in call.module.modules():
        for x in vars(part).values():
            if isinstance(x, float):
                key.append(x == 0)
            elif isinstance(x, bool | str):
                key.append(x)
    return tuple(key)


def run_submodule(
    module: nn.Module, traced: Collection[Hashable], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call `forward` in the style that the pass's `TokenShard` has for the module.

    Args:
        traced: the `conditions` in which the module was seen to treat each token alone. If it is empty, a "local"
            style holds in all conditions.
    """
    if torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    virtual = virtual_tensors((args, kwargs))
    if not virtual:
        return forward(*args, **kwargs)
    lead, call = virtual[0], Call(module, args, kwargs)
    style = lead.placement.shard.styles.get(module)
    if style == "whole":
        out = gather_arguments(call).to(forward)
        return reshard(out, lead) if isinstance(lead, Sharded) else out
    if style == "local" and (not traced or conditions(call) in traced):
        placement = common_placement(call)
        if placement is not None:
            return run_locally(forward, call, placement)
    return forward(*args, **kwargs)


def gather_arguments(call: Call) -> Call:
    """Return the call with all its tensors whole."""
    call = map_tensors(call, lambda _, x: all_whole(x))  # first, so that a tensor that is passed twice stays one
    args = tuple(map(all_whole, call.args))  # those in lists and dicts
    return Call(call.module, args, {name: all_whole(x) for name, x in call.kwargs.items()})


def common_placement(call: Call) -> Placement | None:
    """Return the placement that all sharded arguments share. None also if one is deferred, or in a list or dict."""
    sharded = [x for x in tensors(call) if isinstance(x, Sharded)]
    if not sharded or set(map(id, sharded)) != set(map(id, virtual_tensors((call.args, call.kwargs)))):
        return None
    placement = sharded[0].placement
    return placement if all(x.placement.matches(placement) for x in sharded) else None


def run_locally(forward: Callable[..., Any], call: Call, placement: Placement) -> Any:
    """Call `forward` on ordinary tensors of this rank's tokens, and give its results the same placement.

    A rank without tokens computes on one token of zeros, since a reshape with -1 fails on an empty tensor.
    """
    is_padded = placement.local_size == 0
    size = placement.outer * placement.inner if is_padded else placement.local_size

    def unwrap(_: int, x: Tensor) -> Tensor:
        if not isinstance(x, Sharded):
            return x
        local = to_local(x)
        if not is_padded:
            return local
        shape = list(x.global_shape)
        shape[placement.dim] = size
        return torch.cat([local, local.new_zeros(shape)], placement.dim)  # `cat` keeps it in the autograd graph

    def wrap(x: Tensor) -> Tensor:
        if isinstance(x, DTensor):
            raise CannotFollowError("a ParallelStyle returns a DTensor")
        if x.ndim <= placement.dim or x.shape[placement.dim] != size:
            raise CannotFollowError(
                f"{type(call.module).__name__} is 'local' in cp_plan, but returns the shape {list(x.shape)} for {size} "
                f"tokens along dim {placement.dim}. All that it returns must run along its tokens."
            )
        if type(x) is not Tensor:  # such as the result of a collective in flight
            x = x.clone()
        return from_local(x.narrow(placement.dim, 0, 0) if is_padded else x.as_subclass(Tensor), placement)

    local_call = map_tensors(call, unwrap)
    out = placement.shard.on_own_stream(forward, *local_call.args, **local_call.kwargs)
    return torch_compat.tree_map_only(Tensor, wrap, out)
