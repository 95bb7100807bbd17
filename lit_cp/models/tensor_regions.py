"""Decide which regions tensor parallelism shards, and in which models its ranks share the tokens."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from lit_cp.distributed.sequence_collectives import SequenceGroup
from lit_cp.parallel import sequence_parallel, tensor_parallel
from lit_cp.parallel.mesh import Mesh
from lit_cp.parallel.model_spec import ModelSpec
from lit_cp.parallel.options import Options

Once = Callable[[Callable[[], Any]], Any]  # computes on one rank, for all
Warn = Callable[[str], None]


def own_models(rest: ModelSpec, models: list[ModelSpec]) -> list[ModelSpec]:
    """Those that no tp_plan of the user's reaches into."""
    planned = {region.child(name) for region in rest.regions for name in region.styles}
    return [spec for spec in models if planned.isdisjoint(spec.model.modules())]


def is_untouched(module: nn.Module) -> bool:
    return not any(isinstance(parameter, DTensor) for parameter in module.parameters())


def regions_to_shard(
    rest: ModelSpec, models: list[ModelSpec], ranks: int, options: Options, once: Once, warn: Warn
) -> list[tensor_parallel.Region]:
    if ranks == 1:
        return []
    module = rest.model

    def untouched(regions: tuple[tensor_parallel.Region, ...]) -> list[tensor_parallel.Region]:
        return [region for region in regions if all(is_untouched(region.child(name)) for name in region.styles)]

    faults = [(region, tensor_parallel.obstacle(region, ranks)) for region in untouched(rest.regions)]
    for spec in own_models(rest, models):
        checked = None
        if options.check_model:
            from lit_cp.models.hf.verify_tensor_parallel import find_tensor_faults

            checked = once(partial(find_tensor_faults, spec.model, ranks))
        for region in untouched(spec.regions):
            fault = None if checked is None else checked.get(region.kind, "the probe's text does not reach it")
            faults.append((region, tensor_parallel.obstacle(region, ranks) or fault))

    if not faults and is_untouched(module):
        if not any(set(getattr(spec.model, "tp_plan", None) or ()) - {"lm_head"} for spec in models):
            raise ValueError(
                f"tensor_parallel_size={ranks}, but {type(module).__name__} has no tp_plan for any layer, so its "
                "tensor ranks would all do the same work. Declare a tp_plan, or set tensor_parallel_size=1."
            )
        warn("The model's tp_plan shards no layer, so tensor ranks repeat its attention. Use tensor_parallel_size=1.")
    kinds = sorted({region.kind for region, fault in faults if fault is None})
    sharded = "the MLP alone" if kinds and all(".mlp" in kind for kind in kinds) else ", ".join(kinds) or "nothing"
    for kind, fault in {region.kind: fault for region, fault in faults if fault is not None}.items():
        warn(f"Tensor parallelism leaves {kind} whole on every rank, since {fault}. It shards {sharded}.")
    return [region for region, fault in faults if fault is None]


def verified_sequence_parallel(
    spec: ModelSpec, regions: list[tensor_parallel.Region], mesh: Mesh, once: Once, warn: Warn
) -> Callable[[Mapping[nn.Module, tensor_parallel.Edges]], sequence_parallel.SequenceParallel] | None:
    """What makes the model's shares, from the edges of its regions. None if its tensor ranks must keep all tokens."""
    from lit_cp.models.hf.verify_sequence_parallel import Sharing, verify_sequence_parallel

    sharing = Sharing(sequence_parallel.obstacle(spec, (region.module for region in regions)))
    if sharing.fault is None:
        sharing = once(partial(verify_sequence_parallel, spec.model, spec.given_up))
    if sharing.fault is None:
        return partial(
            sequence_parallel.SequenceParallel,
            SequenceGroup(mesh.tensor.get_group()),
            ending_in_rows=sharing.ending_in_rows,
        )
    warn(
        f"Each tensor rank keeps all of {type(spec.model).__name__}'s tokens between regions, which is exact but "
        f"costs memory, since {sharing.fault}. sequence_parallel=False skips the attempt."
    )
    return None
