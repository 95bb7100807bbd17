"""Norms, clipping and finiteness of tensors that are sharded over different meshes."""

import math
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lit_cp.models.fsdp import local_part
from lit_cp.models.mesh import Mesh


class NonFiniteError(FloatingPointError):
    """Raised on every rank at once."""


def gradients_of(optimizer: Optimizer) -> list[Tensor]:
    return [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


def total_norm(tensors: Iterable[Tensor], mesh: Mesh, order: float = 2.0) -> Tensor:
    """The norm of the whole tensors together, on every rank. A value that several ranks hold counts once."""
    parts = [torch.zeros((), device=mesh.device)]
    for x in tensors:
        if local_part(x).numel():
            norm = torch.linalg.vector_norm(local_part(x), order, dtype=torch.promote_types(x.dtype, torch.float32))
            parts.append((norm if order == math.inf else norm**order / _copies(x, mesh)).to(mesh.device))
    total = torch.stack(parts).max() if order == math.inf else torch.stack(parts).sum()
    total = total.double()  # one dtype on all ranks, even those that hold nothing
    dist.all_reduce(total, dist.ReduceOp.MAX if order == math.inf else dist.ReduceOp.SUM, group=mesh.world)
    return (total if order == math.inf else total ** (1 / order)).float()


def _copies(x: Tensor, mesh: Mesh) -> int:
    if not isinstance(x, DTensor):
        return mesh.world.size()
    shards = math.prod(size for size, place in zip(x.device_mesh.shape, x.placements) if not place.is_replicate())
    return mesh.world.size() // shards


def scale(tensors: Iterable[Tensor], factor: Tensor | float) -> None:
    for x in map(local_part, tensors):
        x.mul_(factor.to(x.device) if isinstance(factor, Tensor) else factor)


def clip_by_norm(gradients: list[Tensor], mesh: Mesh, max_norm: float, order: float = 2.0) -> Tensor:
    norm = total_norm(gradients, mesh, order)
    scale(gradients, (max_norm / (norm + 1e-6)).clamp(max=1.0))
    return norm


def clip_by_value(gradients: list[Tensor], limit: float) -> None:
    for gradient in gradients:
        local_part(gradient).clamp_(-limit, limit)


def require_finite(tensors: Iterable[Tensor], mesh: Mesh, what: str, consequence: str) -> None:
    if not total_norm(tensors, mesh).isfinite():
        raise NonFiniteError(
            f"{what} is non-finite (NaN or inf) on at least one rank, so {consequence}. Check the batch, lower the "
            "learning rate or clip gradients, and resume from the last checkpoint."
        )


def allow_mixed_parameters(optimizer: Optimizer) -> None:
    """torch's multi-tensor kernels cannot take DTensors and plain tensors in one list."""
    for group in optimizer.param_groups:
        if group.get("foreach", False) is None and len({isinstance(p, DTensor) for p in group["params"]}) > 1:
            group["foreach"] = False
