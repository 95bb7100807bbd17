"""The job's ranks as a grid: data, ring, Ulysses and tensor, outermost first.

Ranks that differ only in an inner dimension are neighbours, so the kinds of parallelism that send the most stay inside
a node.
"""

import math
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lit_cp.context.group import ContextParallelGroup
from lit_cp.distributed.groups import split
from lit_cp.parallel.options import Options
from lit_cp.plan.degrees import Degrees, divisors, fit_degrees, require_experts_fit


@dataclass(frozen=True)
class Mesh:
    """This rank's process groups and device meshes.

    `device_mesh` has the dimensions "data_parallel" and "tensor_parallel", as in Lightning's own strategy.

    Its "data_parallel" spans data × context, since that is what gradients are averaged over. With a `shard_size` it is
    split into "replicate" and "shard". `experts` is the same ranks again, with "expert" in the place of
    "tensor_parallel".
    """

    degrees: Degrees
    device: torch.device
    ranks_per_node: int
    device_mesh: DeviceMesh
    group: ContextParallelGroup
    world: dist.ProcessGroup
    data: dist.ProcessGroup  # one rank for each batch
    peers: dist.ProcessGroup  # context × tensor: the ranks that hold this rank's batch
    replicas: dist.ProcessGroup  # data × context: the ranks that hold this rank's tensor-parallel slice
    tensor_peers: dist.ProcessGroup  # the tensor ranks, for what must not hold up the regions' own messages
    experts: DeviceMesh | None

    @property
    def fsdp(self) -> DeviceMesh:
        """The mesh that parameters are sharded over: all of `device_mesh` but its tensor dimension."""
        return self.device_mesh[(self.device_mesh.mesh_dim_names or ())[:-1]]

    @property
    def tensor(self) -> DeviceMesh:
        """The one-dimensional mesh of tensor parallelism."""
        return self.device_mesh["tensor_parallel"]

    def __deepcopy__(self, memo: dict[int, object]) -> "Mesh":
        return self

    def __str__(self) -> str:
        ring, ulysses = self.group.ring_size, self.group.ulysses_size
        text = f"data {self.degrees.data} × ring {ring} × Ulysses {ulysses} × tensor {self.degrees.tensor}"
        return text if self.experts is None else f"{text}, with experts over {self.experts.shape[-1]} ranks"


def degrees_for(options: Options, devices: int) -> Degrees:
    """The data, context and tensor sizes for so many devices. Raises ValueError if the options do not fit.

    It needs no process group.
    """
    ulysses = "auto" if options.ulysses_size == "all" else options.ulysses_size
    degrees = fit_degrees(
        devices, options.context_parallel_size, options.tensor_parallel_size, ulysses, options.data_parallel_size
    )
    replicas = degrees.data * degrees.context
    if options.shard_size != "auto" and replicas % options.shard_size:
        raise ValueError(
            f"shard_size={options.shard_size} does not divide the {replicas} data × context rank(s). "
            f"Use one of {divisors(replicas)}."
        )
    require_experts_fit(options.expert_parallel_size, devices)
    return degrees


def expert_shards(options: Options, devices: int) -> int:
    """Over how many ranks FSDP shards each rank's experts: one copy spans as few as `shard_size` allows."""
    size, tensor = options.expert_parallel_size, options.tensor_parallel_size
    return (devices if options.shard_size == "auto" else math.lcm(options.shard_size * tensor, size)) // size


def build_mesh(options: Options, device: torch.device, ranks_per_node: int, timeout: timedelta) -> Mesh:
    """Make all the job's process groups. Every rank of the job must call it."""
    degrees = degrees_for(options, dist.get_world_size())
    data, context, tensor = degrees
    grid = torch.arange(data * context * tensor, device="cpu").view(degrees)

    world = dist.group.WORLD
    assert world is not None

    def group_along(grid: torch.Tensor, *dims: int, purpose: str = "ranks") -> dist.ProcessGroup:
        """This rank's group among those whose ranks differ only along `dims` of `grid`."""
        dims_last = grid.movedim(dims, tuple(range(-len(dims), 0)))
        parts = dims_last.flatten(-len(dims)).flatten(0, -2).tolist()  # [groups, ranks of a group]
        return split(world, parts, purpose, timeout)

    def mesh_of(name: str, size: int, shards: int, purpose: str) -> DeviceMesh:
        """A mesh whose last dimension is `name`, after one for FSDP, or two if FSDP also replicates."""
        shape = {"replicate": world.size() // size // shards, "shard": shards}
        shape = {"data_parallel": shards} if shape["replicate"] == 1 else shape
        ranks = grid.view(*shape.values(), size)
        groups = [group_along(ranks, dim, purpose=purpose) for dim in range(ranks.ndim)]
        return DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=(*shape, name))

    # Weights travel apart from the small messages by which ranks agree, so that one is never taken for the other.
    shards = data * context if options.shard_size == "auto" else options.shard_size
    device_mesh = mesh_of("tensor_parallel", tensor, shards, "weights")
    experts = None
    if options.expert_parallel_size > 1:
        experts = mesh_of("expert", options.expert_parallel_size, expert_shards(options, world.size()), "experts")

    ulysses = context if options.ulysses_size == "all" else options.ulysses_size
    group = ContextParallelGroup(group_along(grid, 1), ulysses, options.fp8, kernel=options.kernel)
    return Mesh(
        degrees,
        device,
        ranks_per_node,
        device_mesh,
        group,
        world,
        data=group_along(grid, 0),
        peers=group_along(grid, 1, 2),
        replicas=group_along(grid, 0, 1),
        tensor_peers=group_along(grid, 2, purpose="gradients"),
        experts=experts,
    )
