"""Make torchmetrics count each sample once.

By default a metric adds up the states of all ranks. Peers, the tensor and context ranks that hold one batch, all update
it with the same samples, so it must sync over the data ranks alone. A script may keep a metric anywhere, or make it in
a hook, so the default itself is replaced while the strategy is in use.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch.distributed as dist
import torchmetrics.metric
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from lit_cp.compat.attributes import replaced
from lit_cp.distributed.groups import host_group
from lit_cp.parallel.mesh import Mesh


class _GatherOverDataRanks:
    """A metric's `dist_sync_fn`, which can be copied and pickled with the metric, as a process group cannot."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh

    def __call__(self, state: Tensor, group: dist.ProcessGroup | None = None) -> list[Tensor]:
        default = vars(torchmetrics.metric)["gather_all_tensors"]
        mesh = default._mesh if isinstance(default, _GatherOverDataRanks) else self._mesh  # a later run's may differ
        if group is not None or mesh.world is not dist.group.WORLD:  # the user's own group, or a later job
            return gather_all_tensors(state, group)
        if mesh.data.size() == 1:
            return [state]
        return gather_all_tensors(state, host_group(mesh.data) if state.is_cpu else mesh.data)

    def __deepcopy__(self, memo: dict[int, object]) -> "_GatherOverDataRanks":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        """Another process has no use for these groups, and gets torchmetrics' own function."""
        return partial, (gather_all_tensors,)


def sync_over_data_ranks(mesh: Mesh) -> None:
    """Have every metric with no group or function of its own sync over the data ranks, for the rest of the job."""
    vars(torchmetrics.metric)["gather_all_tensors"] = _GatherOverDataRanks(mesh)


@contextmanager
def syncing_over_data_ranks(mesh: Mesh) -> Iterator[None]:
    """Do so for one run, after which another strategy may be used. A metric that then holds samples keeps doing so."""
    gather = _GatherOverDataRanks(mesh)
    with replaced(torchmetrics.metric, gather_all_tensors=gather):
        yield
    if mesh.peers.size() == 1:
        return
    # The script may compute it after the run, and only the garbage collector knows of all that a script holds.
    # `Metric` is abstract, so `issubclass` would ask each of its subclasses about each type, which takes seconds.
    for metric in (x for x in gc.get_objects() if Metric in type(x).__mro__):
        if getattr(metric, "update_called", False) and metric.dist_sync_fn is None:
            metric.dist_sync_fn = gather


def move_to_device(module: nn.Module, mesh: Mesh) -> None:
    """Move the states of the module's metrics, which are neither parameters nor buffers."""
    for part in module.modules():
        if isinstance(part, Metric):
            part.to(mesh.device)
