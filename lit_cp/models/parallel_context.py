"""What every step of `parallelize` works with: the mesh, the options, and the ways in which ranks talk."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch.distributed as dist

from lit_cp.distributed.rank_sync import gather_objects, on_first_rank
from lit_cp.models.batches import gather_among_peers
from lit_cp.parallel import rng
from lit_cp.parallel.free_memory import FreeMemory
from lit_cp.parallel.fsdp_root import FsdpRoot
from lit_cp.parallel.fusion import Fusion
from lit_cp.parallel.layers import Setting
from lit_cp.parallel.mesh import Mesh
from lit_cp.parallel.options import Options

T = TypeVar("T")


class ParallelContext:
    """The job, and the state that all the models of one module share.

    Attributes:
        fsdp_root: gathers the parameters outside the layers. It does nothing until it is attached to the module.
        fusion: compiles layers. Models that are alike share its graphs and its checks.
        free_memory: the bytes that are left for activations, for automatic checkpointing.
        on_own_stream: `on_own_stream(fn, ...)` calls `fn` with random numbers that differ between context ranks.
    """

    def __init__(self, mesh: Mesh, options: Options) -> None:
        self.mesh, self.options = mesh, options
        self.fsdp_root = FsdpRoot()
        # A strategy replaces this with its rank sync, whose message also says what each rank is about to do.
        self.fsdp_root.compare = lambda use, inputs, value: gather_among_peers(mesh, inputs, value)
        self.fusion = Fusion(self.gather_from_peers, self.warn)
        self.free_memory = FreeMemory(options, mesh.device, mesh.ranks_per_node, lambda: self.fsdp_root.updates)
        self.on_own_stream = partial(rng.on_own_stream, dist.get_rank(mesh.replicas), mesh.device)

    def layer_setting(self, fuse: bool) -> Setting:
        """The part of this context that the wrappers of a model's layers need."""
        return Setting(
            self.options,
            self.mesh.device,
            together=self.gather_from_peers,
            room=self.free_memory,
            say=self.say,
            warn=self.warn,
            fusion=self.fusion if fuse else None,
            everyone=None if self.mesh.experts is None else partial(gather_objects, group=self.mesh.world),
        )

    def on_first_rank(self, compute: Callable[[], T]) -> T:
        """Compute on rank 0 alone, so that all ranks get the same answer or the same error."""
        return on_first_rank(self.mesh.world, compute)

    def gather_from_peers(self, value: T) -> list[T]:
        """The value of each context and tensor rank that holds this rank's batch."""
        return gather_objects(value, self.mesh.peers)

    def gather_from_data_ranks(self, value: T) -> list[T]:
        """The value of each data rank that runs in step with this one. With all weights gathered, each runs alone."""
        if self.fsdp_root.is_holding or self.mesh.data.size() == 1:
            return [value]
        return gather_objects(value, self.mesh.data)

    @staticmethod
    def say(message: str) -> None:
        """Print, on rank 0."""
        if dist.get_rank() == 0:
            print(message, flush=True)

    @staticmethod
    def warn(message: str) -> None:
        """Warn, on rank 0."""
        if dist.get_rank() == 0:
            warnings.warn(message, stacklevel=2)
