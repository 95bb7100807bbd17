"""The adapter for all of a module that no other adapter has taken."""

from collections.abc import Container, Mapping, Sequence

from torch import nn

from lit_cp.models.adapter import ModelAdapter, RegionFaults
from lit_cp.models.parallel_context import ParallelContext
from lit_cp.models.plain import describe, shard_plain
from lit_cp.models.tensor_regions import unsharded_regions
from lit_cp.parallel import tensor_parallel
from lit_cp.parallel.model_spec import ModelSpec
from lit_cp.parallel.tensor_parallel import Edges, Region


class PlainAdapter(ModelAdapter):
    """The user's own blocks. Only a call shows what they do, so each is verified when it is first called.

    Args:
        others: the models in `module` that have adapters of their own.
    """

    def __init__(self, module: nn.Module, others: list[ModelSpec], context: ParallelContext) -> None:
        spec = describe(module, {other.model for other in others}, with_regions=context.mesh.degrees.tensor > 1)
        super().__init__(module, spec, context)
        self._others = others

    def declared_regions(self) -> Sequence[Region]:
        return self.spec.regions

    def verify_tensor_parallel(self, declared: Container[nn.Module]) -> RegionFaults:
        """The user's plan is taken at its word, wherever the shapes allow it."""
        ranks = self.context.mesh.degrees.tensor
        return [(region, tensor_parallel.obstacle(region, ranks)) for region in unsharded_regions(self.spec)]

    def shard(self, edges: Mapping[nn.Module, Edges]) -> None:
        context, setting = self.context, self._take_over_layers()
        shard_plain(self.spec, self._others, context.mesh, context.fsdp_root, setting, context.on_own_stream)
