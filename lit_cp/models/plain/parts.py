"""Parts of a block that run on plain tensors: this rank's tokens, or the gathered sequence."""

from collections.abc import Callable, Collection, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lit_cp.compat import torch_compat
from lit_cp.models.plain.calls import mapped, tensors
from lit_cp.models.plain.place import Place
from lit_cp.models.plain.sharded import CannotFollowError, Sharded, all_whole, local, resharded, sharded, stand_ins
from lit_cp.parallel.dry_run import Call
from lit_cp.parallel.modules import is_foreign, wrap_forward


def wrap_part(module: nn.Module, shown: Collection[Hashable]) -> None:
    """torch's ParallelStyles work in hooks, which must be given plain tensors too."""
    if holds_slices(module) and any(not is_foreign(hook) for hook in torch_compat.hook_tables(module)[0].values()):
        torch_compat.wrap_call(module, partial(run_part, module, shown))
    else:
        wrap_forward(module, partial(run_part, module, shown))


def holds_slices(module: nn.Module) -> bool:
    """Whether tensor parallelism has made this projection talk to other ranks. It treats each token alone."""
    return isinstance(module, nn.Linear) and isinstance(module.weight, DTensor)


def circumstances(call: Call) -> Hashable:
    """What may send a part another way: its arguments' kinds and values, and the switches among its attributes."""

    def outline(x: object) -> object:
        if isinstance(x, Tensor):
            return isinstance(x, Sharded), x.ndim
        return x if isinstance(x, int | float | str) else type(x)

    def switch(x: object) -> object:
        return x == 0 if isinstance(x, float) else x

    attributes = (x for part in call.module.modules() for x in vars(part).values())
    switches = (switch(x) for x in attributes if isinstance(x, bool | float | str))
    return *call.kwargs, *map(outline, torch_compat.tree_leaves((call.args, call.kwargs))), *switches


def run_part(
    module: nn.Module, shown: Collection[Hashable], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """A wrapper of `forward`, which does as the pass's share says.

    A part that was `shown` to treat each token alone in some circumstances is not trusted in others.
    """
    if torch.compiler.is_compiling() or not (held := stand_ins((args, kwargs))):
        return forward(*args, **kwargs)
    share, call = held[0].place.share, Call(module, args, kwargs)
    if share.styles.get(module) == "whole":
        out = gathered_call(call).to(forward)
        return resharded(out, held[0]) if isinstance(held[0], Sharded) else out
    is_local = share.styles.get(module) == "local" and (not shown or circumstances(call) in shown)
    if is_local and (place := common_place(call)) is not None:
        return run_locally(forward, call, place)
    return forward(*args, **kwargs)


def gathered_call(call: Call) -> Call:
    call = mapped(call, lambda _, x: all_whole(x))
    return Call(call.module, tuple(map(all_whole, call.args)), {k: all_whole(x) for k, x in call.kwargs.items()})


def common_place(call: Call) -> Place | None:
    """Where all the sharded arguments have their tokens, if they agree."""
    held = [x for x in tensors(call) if isinstance(x, Sharded)]
    if not held or {*map(id, held)} != {*map(id, stand_ins((call.args, call.kwargs)))}:
        return None
    return held[0].place if all(x.place.matches(held[0].place) for x in held) else None


def run_locally(forward: Callable[..., Any], call: Call, place: Place) -> Any:
    """A rank without tokens computes on one of zeros, since reshapes break on none."""
    padded = place.local_size == 0
    size = place.outer * place.inner if padded else place.local_size

    def given(_: int, x: Tensor) -> Tensor:
        if not isinstance(x, Sharded):
            return x
        shape = [size if dim == place.dim else length for dim, length in enumerate(x.extent)]
        return torch.cat([local(x), local(x).new_zeros(shape)], place.dim) if padded else local(x)

    def returned(x: Tensor) -> Tensor:
        if isinstance(x, DTensor):
            raise CannotFollowError("a ParallelStyle returns a DTensor")
        if x.ndim <= place.dim or x.shape[place.dim] != size:
            raise CannotFollowError(
                f"{type(call.module).__name__} is 'local' in cp_plan, but returns the shape {list(x.shape)} for {size} "
                f"tokens along dim {place.dim}. All that it returns must run along its tokens."
            )
        x = x if type(x) is Tensor else x.clone()  # such as the result of a collective in flight
        return sharded(x.narrow(place.dim, 0, 0) if padded else x.as_subclass(Tensor), place)

    mine = mapped(call, given)
    return torch_compat.tree_map_only(Tensor, returned, place.share.draw(forward, *mine.args, **mine.kwargs))
