"""Move between a whole tensor and its shards, on whichever mesh and device those are."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor


def whole(x: Tensor) -> Tensor:
    """All-gather `x`, if it is sharded. The result is on the mesh's device, even if the shards are offloaded."""
    if not isinstance(x, DTensor):
        return x
    return x.detach().to(x.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]


def whole_on_first_rank(tensors: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
    """All-gather the tensors one at a time, into rank 0's host memory. Other ranks get an empty dict.

    Every rank must call it. A tensor that is there under two keys stays one.
    """
    gathered = {}
    for x in dict.fromkeys(tensors.values()):
        value = whole(x).detach()
        if dist.get_rank() == 0:
            gathered[x] = value.cpu()
    return {key: gathered[x] for key, x in tensors.items() if x in gathered}


def shard_like(value: Tensor, like: Tensor) -> Tensor:
    """This rank's part of `value`, which every rank has. Nothing is sent, and a shard has memory of its own."""
    if not isinstance(like, DTensor):
        return value
    with torch.no_grad():
        return distribute_tensor(value.detach(), like.device_mesh, like.placements, src_data_rank=None).to(
            like.device, copy=True
        )


def accept_whole_weights(parts: Iterable[nn.Module]) -> None:
    """Let `load_state_dict` take what one device saved of these parts' own parameters."""
    for owner in parts:
        if any(isinstance(parameter, DTensor) for parameter in owner.parameters(recurse=False)):
            owner.register_load_state_dict_pre_hook(_shard_own)


def _shard_own(owner: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Replace each whole tensor in `state` that is for a parameter of `owner` by this rank's shard of it."""
    for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False):
        value = state.get(prefix + name)
        if isinstance(value, Tensor) and not isinstance(value, DTensor) and value.shape == parameter.shape:
            state[prefix + name] = shard_like(value, parameter)
