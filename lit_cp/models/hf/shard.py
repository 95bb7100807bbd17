"""Apply context parallelism, and what is done to each layer, to one Hugging Face model."""

from typing import Any

from lit_cp.context.group import ContextParallelGroup
from lit_cp.models.hf.backbone import Boundary
from lit_cp.models.hf.head import ShardedHead
from lit_cp.models.hf.mixers import gathered_warning, hand_on_packing, shard_mixers
from lit_cp.parallel.fsdp_root import Gate
from lit_cp.parallel.layers import Setting, run_layers
from lit_cp.parallel.model_spec import Anatomy
from lit_cp.parallel.sequence_parallel import Shares


def shard_model(
    anatomy: Anatomy,
    group: ContextParallelGroup,
    gate: Gate,
    setting: Setting,
    shares: Shares | None = None,
    **hooks: Any,
) -> tuple[Boundary, ShardedHead | None]:
    """`hooks` go to `Boundary`."""
    boundary = Boundary(anatomy, group, gate, warn=setting.warn, shares=shares.rows if shares else None, **hooks)
    if anatomy.is_hybrid:
        shard_mixers(anatomy, setting.warn)
    if shares is not None:
        shares.enclose(anatomy, lambda: boundary.is_sharded)
    run_layers(anatomy, setting)
    if anatomy.is_hybrid:
        hand_on_packing(anatomy, lambda: boundary.is_sharded)
    if warning := gathered_warning(anatomy, group.size):
        setting.warn(warning)
    head = None if anatomy.head is None else ShardedHead(anatomy.head, boundary, setting)
    boundary.allow_whole_calls()
    return boundary, head
