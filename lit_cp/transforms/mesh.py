"""The job's ranks as a grid: data, ring, Ulysses and tensor, outermost first."""

from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lit_cp.comm.groups import split
from lit_cp.context.group import ContextParallelGroup
from lit_cp.plan.degrees import Degrees, divisors, fit_degrees
from lit_cp.transforms.options import Options


@dataclass(frozen=True)
class Mesh:
    """`device_mesh` has the dimensions "data_parallel" and "tensor_parallel", as in Lightning's own strategy.

    Its "data_parallel" spans data × context, since that is what gradients are averaged over. With a `shard_size`
    it is split into "replicate" and "shard".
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

    @property
    def fsdp(self) -> DeviceMesh:
        return self.device_mesh[(self.device_mesh.mesh_dim_names or ())[:-1]]

    @property
    def tensor(self) -> DeviceMesh:
        return self.device_mesh["tensor_parallel"]

    def __deepcopy__(self, memo: dict[int, object]) -> "Mesh":
        return self

    def __str__(self) -> str:
        ring, ulysses = self.group.ring_size, self.group.ulysses_size
        return f"data {self.degrees.data} × ring {ring} × Ulysses {ulysses} × tensor {self.degrees.tensor}"


def degrees_for(options: Options, devices: int) -> Degrees:
    """Raises ValueError if the options do not fit. Needs no process group."""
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
    return degrees


def build_mesh(options: Options, device: torch.device, ranks_per_node: int, timeout: timedelta) -> Mesh:
    """Every rank of the job must call this."""
    degrees = degrees_for(options, dist.get_world_size())
    data, context, tensor = degrees
    grid = torch.arange(data * context * tensor, device="cpu").view(degrees)

    world = dist.group.WORLD
    assert world is not None

    def group_along(grid: torch.Tensor, *dims: int, purpose: str = "ranks") -> dist.ProcessGroup:
        parts = grid.movedim(dims, tuple(range(-len(dims), 0))).flatten(-len(dims)).flatten(0, -2).tolist()
        return split(world, parts, purpose, timeout)

    shape = {"data_parallel": data * context}
    if options.shard_size not in ("auto", data * context):
        shape = {"replicate": data * context // int(options.shard_size), "shard": int(options.shard_size)}
    # Weights travel apart from the small messages by which ranks agree, so that one is never taken for the other.
    weights = grid.view(*shape.values(), tensor)
    groups = [group_along(weights, dim, purpose="weights") for dim in range(weights.ndim)]
    device_mesh = DeviceMesh.from_group(groups, device.type, weights, mesh_dim_names=(*shape, "tensor_parallel"))

    ulysses = context if options.ulysses_size == "all" else options.ulysses_size
    group = ContextParallelGroup(group_along(grid, 1), ulysses, options.fp8, kernel=options.kernel)
    return Mesh(
        degrees, device, ranks_per_node, device_mesh, group, world,
        data=group_along(grid, 0), peers=group_along(grid, 1, 2), replicas=group_along(grid, 0, 1),
    )  # fmt: skip
