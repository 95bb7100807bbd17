"""Parts of a block that run on plain tensors: this rank's tokens, or the gathered sequence."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lit_cp import private
from lit_cp.models.plain.calls import mapped, tensors
from lit_cp.models.plain.place import Place
from lit_cp.models.plain.sharded import CannotFollowError, Sharded, all_whole, local, sharded, stand_ins
from lit_cp.transforms.rehearsal import Call


def run_part(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A wrapper of `forward`, which does as the pass's share says."""
    if torch.compiler.is_compiling() or not (held := stand_ins((args, kwargs))):
        return forward(*args, **kwargs)
    share, call = held[0].place.share, Call(module, args, kwargs)
    if share.styles.get(module) == "whole":
        return gathered_call(call).to(forward)
    if share.styles.get(module) == "local" and (place := common_place(call)) is not None:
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
        if x.ndim <= place.dim or x.shape[place.dim] != size:
            raise CannotFollowError(
                f"{type(call.module).__name__} is 'local' in cp_plan, but returns the shape {list(x.shape)} for {size} "
                f"tokens along dim {place.dim}. All that it returns must run along its tokens."
            )
        return sharded(x.narrow(place.dim, 0, 0) if padded else x.as_subclass(Tensor), place)

    mine = mapped(call, given)
    return private.tree_map_only(Tensor, returned, place.share.draw(forward, *mine.args, **mine.kwargs))
