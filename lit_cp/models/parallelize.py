"""`parallelize`: everything that the Trainer and Fabric strategies do to a module, in order."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from lit_cp.comm.agreement import gather_objects
from lit_cp.models import weights
from lit_cp.models.batches import require_same_batch
from lit_cp.plan.degrees import choose_ulysses
from lit_cp.transforms import rng, tensor
from lit_cp.transforms.fsdp import shard_parameters
from lit_cp.transforms.gate import Gate
from lit_cp.transforms.mesh import Mesh
from lit_cp.transforms.modules import blocks, hf_models, wrap_forward
from lit_cp.transforms.options import Options
from lit_cp.transforms.recompute import checkpoint_blocks
from lit_cp.transforms.tiling import tile_block

if TYPE_CHECKING:
    from lit_cp.models.hf.language_model import ShardedLanguageModel

T = TypeVar("T")


@dataclass(frozen=True)
class Parallelized:
    """What a strategy needs of a module that it has parallelised."""

    mesh: Mesh
    options: Options
    gate: Gate
    language_models: list["ShardedLanguageModel"]


def parallelized(module: nn.Module) -> Parallelized | None:
    return module.__dict__.get("_lit_cp")


def parallelize(module: nn.Module, mesh: Mesh, options: Options, dtype: torch.dtype | None = None) -> Parallelized:
    """Changes `module` in place, and does nothing the second time. Every rank of the job must call it."""
    if (done := parallelized(module)) is not None:
        done.gate.reshard()
        return done
    models = [model for model in hf_models(module).values() if _is_to_be_sharded(model, mesh, options)]
    regions = _tensor_regions(module, models, mesh, options)
    settle_ulysses_size(module, mesh, options)

    unread = weights.initialise_meta_modules(module)
    weights.equalise(module, mesh)
    if dtype is not None:
        weights.cast(module, dtype)
    for region in regions:
        tensor.shard_region(region, mesh.tensor)

    gate = Gate()
    own_stream = partial(rng.on_own_stream, dist.get_rank(mesh.replicas), mesh.device)
    hooks = {"run_backbone": own_stream, "check_batch": partial(require_same_batch, mesh=mesh)}
    language_models = [shard_language_model(model, mesh.group, gate, options, mesh.device, **hooks) for model in models]
    inside = {part for sharded in language_models for part in sharded.backbones[0].modules()}
    for part in module.modules():
        if isinstance(part, nn.Dropout) and part not in inside and mesh.degrees.context > 1:
            wrap_forward(part, own_stream)
    _compile_blocks(module, models)
    if options.recomputes:
        if not blocks(module):
            raise ValueError("Activation checkpointing found no layers. Keep the model's blocks in an nn.ModuleList.")
        checkpoint_blocks(blocks(module), options, mesh.device)

    shard_parameters(module, mesh, options)
    weights.fill_shards(module, unread, mesh, torch.device("cpu") if options.cpu_offload else mesh.device)
    gate.attach(module)
    done = module.__dict__["_lit_cp"] = Parallelized(mesh, options, gate, language_models)
    return done


def shard_language_model(
    model: Any, group: Any, gate: Gate, options: Options, device: torch.device, **hooks: Any
) -> "ShardedLanguageModel":
    from lit_cp.models.hf.language_model import ShardedLanguageModel

    if (size := options.mlp_tile(device.type)) is not None:
        for block in blocks(model):
            tile_block(block, size)
    return ShardedLanguageModel(model, group, gate, options.loss_tile(device.type), **hooks)


def settle_ulysses_size(module: nn.Module, mesh: Mesh, options: Options) -> None:
    """Resolve "auto" from the first model whose heads are known. Without one it stays a ring, which suits any."""
    configs = [model.config.get_text_config() for model in hf_models(module).values() if _reads_text(model)]
    heads = getattr(configs[0], "num_attention_heads", None) if configs else None
    if options.ulysses_size != "auto" or not isinstance(heads, int):
        return
    kv_heads = getattr(configs[0], "num_key_value_heads", None) or heads
    _, context, ranks = mesh.degrees
    if heads % ranks == kv_heads % ranks == 0:
        heads, kv_heads = heads // ranks, kv_heads // ranks
    mesh.group.ulysses_size = choose_ulysses(heads, kv_heads, context, max(mesh.ranks_per_node // ranks, 1))


def _reads_text(model: Any) -> bool:
    return model.main_input_name == "input_ids"


def _is_to_be_sharded(model: Any, mesh: Mesh, options: Options) -> bool:
    """A model that is not sharded runs whole on every rank. That is exact, but right only for a frozen helper."""
    if not _reads_text(model) or not options.check_model:
        return _reads_text(model)
    from lit_cp.models.hf.check import find_fault, refusal

    fault = _on_first_rank(mesh, lambda: find_fault(model))
    if fault is not None and any(parameter.requires_grad for parameter in model.parameters()):
        raise refusal(model, fault)
    if fault is not None:
        _say(f"The frozen {type(model).__name__} runs whole on every rank, since {fault}.")
    return fault is None


def _tensor_regions(module: nn.Module, models: list[Any], mesh: Mesh, options: Options) -> list[tensor.Region]:
    ranks = mesh.degrees.tensor
    if ranks == 1:
        return []

    def untouched(regions: list[tensor.Region]) -> list[tensor.Region]:
        return [
            r for r in regions if not any(isinstance(p, DTensor) for n in r.styles for p in r.child(n).parameters())
        ]

    declared = tensor.declared_regions(module)
    faults = [(region, tensor.obstacle(region, ranks)) for region in untouched(declared)]
    planned = {region.child(name) for region in declared for name in region.styles}
    for model in (model for model in models if planned.isdisjoint(model.modules())):
        checked = None
        if options.check_model:
            from lit_cp.models.hf.check_tensor import find_tensor_faults

            checked = _on_first_rank(mesh, partial(find_tensor_faults, model, ranks))
        for region in untouched(tensor.hf_regions(model)):
            fault = None if checked is None else checked.get(region.kind, "the probe's text does not reach it")
            faults.append((region, tensor.obstacle(region, ranks) or fault))

    if not faults and not any(isinstance(parameter, DTensor) for parameter in module.parameters()):
        if not any(model.tp_plan and set(model.tp_plan) != {"lm_head"} for model in models):
            raise ValueError(
                f"tensor_parallel_size={ranks}, but {type(module).__name__} has no tp_plan for any layer, so its "
                "tensor ranks would all do the same work. Declare a tp_plan, or set tensor_parallel_size=1."
            )
        _say(
            "The model's tp_plan shards no layer, so tensor ranks repeat each other's work. Use tensor_parallel_size=1."
        )
    kinds = sorted({region.kind for region, fault in faults if fault is None})
    sharded = "the MLP alone" if kinds and all(".mlp" in kind for kind in kinds) else ", ".join(kinds) or "nothing"
    for kind, fault in {region.kind: fault for region, fault in faults if fault is not None}.items():
        _say(f"Tensor parallelism leaves {kind} whole on every rank, since {fault}. It shards {sharded}.")
    return [region for region, fault in faults if fault is None]


def _compile_blocks(module: nn.Module, models: list[Any]) -> None:
    """Sharding a batch cannot be traced, so a torch.compile around a language model is applied to its blocks."""
    for outer in module.modules():
        compiler: Any = outer.__dict__.get("dynamo_ctx") or (outer.__dict__.get("_compiler_ctx") or {}).get(
            "dynamo_ctx"
        )
        for model in set(models).intersection(outer.modules()) if compiler else ():
            for block in blocks(model):
                block.forward = compiler(block.forward)


def _on_first_rank(mesh: Mesh, fn: Callable[[], T]) -> T:
    """One rank computes, so that all reach the same verdict, or raise the same error."""
    result: Any = None
    if dist.get_rank() == 0:
        try:
            result = fn()
        except Exception as error:
            result = error
    result = gather_objects(result, mesh.world)[0]
    if isinstance(result, Exception):
        raise result
    return result


def _say(message: str) -> None:
    if dist.get_rank() == 0:
        warnings.warn(message, stacklevel=2)
