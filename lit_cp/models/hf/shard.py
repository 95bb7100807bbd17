"""Apply context parallelism, and what is done to each layer, to one Hugging Face model."""

from typing import Any

from lit_cp.context.group import ContextParallelGroup
from lit_cp.models.hf.boundary import Boundary
from lit_cp.models.hf.head import ShardedHead
from lit_cp.models.hf.mixers import gathered_warning, hand_on_packing, shard_mixers
from lit_cp.transforms.anatomy import Anatomy
from lit_cp.transforms.gate import Gate
from lit_cp.transforms.layers import Setting, run_layers


def shard_model(
    anatomy: Anatomy, group: ContextParallelGroup, gate: Gate, setting: Setting, **hooks: Any
) -> ShardedHead | None:
    """`hooks` go to `Boundary`."""
    boundary = Boundary(anatomy, group, gate, warn=setting.warn, **hooks)
    if anatomy.is_hybrid:
        shard_mixers(anatomy, setting.warn)
    run_layers(anatomy, setting)
    if anatomy.is_hybrid:
        hand_on_packing(anatomy, lambda: boundary.is_sharded)
    if warning := gathered_warning(anatomy, group.size):
        setting.warn(warning)
    head = None if anatomy.head is None else ShardedHead(anatomy.head, boundary, setting)
    boundary.allow_whole_calls()
    return head
