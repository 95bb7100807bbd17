"""Apply context parallelism, and what is done to each layer, to one Hugging Face model."""

from typing import Any

from lit_cp.context.group import ContextParallelGroup
from lit_cp.models.hf.backbone import ShardedBackbone
from lit_cp.models.hf.head import ShardedHead, full_logits_warning
from lit_cp.models.hf.mixers import gathered_warning, pass_packing_to_layers, shard_mixers
from lit_cp.parallel.fsdp_root import FsdpRoot
from lit_cp.parallel.layers import Setting, run_layers
from lit_cp.parallel.model_spec import ModelSpec
from lit_cp.parallel.sequence_parallel import SequenceParallel


def shard_model(
    spec: ModelSpec,
    group: ContextParallelGroup,
    fsdp_root: FsdpRoot,
    setting: Setting,
    shares: SequenceParallel | None = None,
    **hooks: Any,
) -> tuple[ShardedBackbone, ShardedHead | None]:
    """Wrap the model in place, and return its sharded backbone and, if it has one whose loss can be replaced, its head.

    Each wrapper goes around those before it, so the order below is from the inside out. `shares` turns on sequence
    parallelism. `hooks` are further arguments of `ShardedBackbone`.
    """
    sequence_group = shares.rows if shares else None
    backbone = ShardedBackbone(spec, group, fsdp_root, warn=setting.warn, shares=sequence_group, **hooks)
    if spec.is_hybrid:
        shard_mixers(spec, setting.warn)
    if shares is not None:
        # Outside the mixers' wrappers, which expect all of the context rank's tokens.
        shares.enclose(spec, lambda: backbone.is_sharded)
    run_layers(spec, setting)
    if spec.is_hybrid:
        # Outside activation checkpointing, which then saves the packing among the layer's arguments.
        pass_packing_to_layers(spec, lambda: backbone.is_sharded)
    if warning := gathered_warning(spec, group.size):
        setting.warn(warning)
    head = None
    if spec.head is not None:
        head = ShardedHead(spec.head, backbone, setting)
    elif backbone.model.get_output_embeddings() is not None:
        setting.warn(full_logits_warning(backbone.model, "its forward computes the loss without its loss_function"))
    backbone.allow_whole_calls()
    return backbone, head
