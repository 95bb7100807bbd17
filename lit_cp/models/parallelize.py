"""`parallelize`: what the Trainer and Fabric strategies do to a module. Describe it, prove the description, apply."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from lit_cp import private
from lit_cp.comm.agreement import gather_objects
from lit_cp.models import plain, weights
from lit_cp.models.batches import require_same_batch
from lit_cp.plan.traffic import Layer
from lit_cp.transforms import rng, tensor
from lit_cp.transforms.anatomy import Anatomy
from lit_cp.transforms.fsdp import shard_parameters
from lit_cp.transforms.fusion import Fusion
from lit_cp.transforms.gate import Gate
from lit_cp.transforms.layers import Setting
from lit_cp.transforms.mesh import Mesh
from lit_cp.transforms.modules import hf_models, wrap_forward
from lit_cp.transforms.options import Options
from lit_cp.transforms.room import Room

if TYPE_CHECKING:
    from lit_cp.models.hf.head import ShardedHead

T = TypeVar("T")


@dataclass(frozen=True)
class Parallelized:
    """What a strategy needs of a module that it has parallelised."""

    mesh: Mesh
    options: Options
    gate: Gate
    language_models: list[Anatomy]
    heads: list["ShardedHead"]
    fusion: Fusion


def parallelized(module: nn.Module) -> Parallelized | None:
    return module.__dict__.get("_lit_cp")


def parallelize(module: nn.Module, mesh: Mesh, options: Options, dtype: torch.dtype | None = None) -> Parallelized:
    """Changes `module` in place, and does nothing the second time. Every rank of the job must call it."""
    if (done := parallelized(module)) is not None:
        done.gate.reshard()
        return done
    models = [anatomy for found in _describe_models(module) if (anatomy := _proved(found, mesh, options))]
    rest = plain.describe(module, {anatomy.model for anatomy in models}, with_regions=mesh.degrees.tensor > 1)
    anatomies = [*models, rest]
    blocks = [block for anatomy in anatomies for block in anatomy.blocks]
    if options.recomputes and options.keep is not None and not blocks:
        raise ValueError("Activation checkpointing found no layers. Keep the model's blocks in an nn.ModuleList.")
    regions = _tensor_regions(rest, models, mesh, options)
    _expect(models, mesh)
    for ulysses_size in mesh.group.ulysses_sizes:  # connect now, while nothing else is in flight
        mesh.group.posts(ulysses_size)

    unread = weights.initialise_meta_modules(module)
    weights.equalise(module, mesh)
    if dtype is not None:
        weights.cast(module, dtype)
    for region in regions:
        tensor.shard_region(region, mesh.tensor)

    gate, together = Gate(), partial(gather_objects, group=mesh.peers)
    fusion, room = Fusion(together, _warn), Room(options, mesh.device, mesh.ranks_per_node, lambda: gate.updates)
    setting = Setting(options, mesh.device, together, room, _say, _warn, fusion)
    heads = _wrap(module, models, rest, mesh, gate, setting)

    shard_parameters(module, mesh, options, blocks=blocks)
    weights.fill_shards(module, unread, mesh, torch.device("cpu") if options.cpu_offload else mesh.device)
    gate.attach(module)
    room.attach(module, anatomies)
    done = module.__dict__["_lit_cp"] = Parallelized(mesh, options, gate, models, heads, fusion)
    return done


def _describe_models(module: nn.Module) -> list[Anatomy]:
    """The Hugging Face models that read text."""
    if not (models := [model for model in hf_models(module).values() if model.main_input_name == "input_ids"]):
        return []
    from lit_cp.models.hf.describe import describe

    return [describe(model) for model in models]


def _proved(anatomy: Anatomy, mesh: Mesh, options: Options) -> Anatomy | None:
    """None for a model that runs whole on every rank. That is exact, but right only for a frozen helper."""
    if not options.check_model:
        return anatomy
    from lit_cp.models.hf.check import prove, refusal

    model, name = anatomy.model, type(anatomy.model).__name__
    proof = _on_first_rank(mesh, partial(prove, model, options.recomputes))
    if proof.fault is not None and any(parameter.requires_grad for parameter in model.parameters()):
        raise refusal(model, proof.fault)
    if proof.fault is not None:
        _warn(f"The frozen {name} runs whole on every rank, since {proof.fault}.")
        return None
    for claim, fault in proof.doubted:
        _warn(f"{name} trains without its {claim}, which is exact but costs time or memory: otherwise {fault}.")
    return anatomy.without([claim for claim, _ in proof.doubted])


def _wrap(
    module: nn.Module, models: list[Anatomy], rest: Anatomy, mesh: Mesh, gate: Gate, setting: Setting
) -> list["ShardedHead"]:
    """Context parallelism, and all that is done to each layer."""
    options, heads = setting.options, []
    own_stream = partial(rng.on_own_stream, dist.get_rank(mesh.replicas), mesh.device)
    hooks: dict[str, Any] = {"run_backbone": own_stream, "check_batch": partial(require_same_batch, mesh=mesh)}
    hooks["with_data_ranks"] = lambda x: (
        [x] if gate.is_holding or mesh.data.size() == 1 else gather_objects(x, mesh.data)
    )
    for anatomy in (*models, rest):
        compiler = _users_compiler(module, anatomy.model)
        fuses = options.fuse is True or (options.fuse == "auto" and mesh.device.type == "cuda" and anatomy.repeatable)
        own = setting if fuses and compiler is None else replace(setting, fusion=None)
        for layer in (block.module for block in anatomy.blocks):
            if options.recomputes and getattr(layer, "gradient_checkpointing", False):
                vars(layer)["gradient_checkpointing"] = False  # transformers' own would recompute a second time
            if compiler is not None and anatomy is not rest:  # sharding a batch cannot be traced, but its layers can
                layer.forward = compiler(layer.forward)
        if anatomy is rest:
            plain.shard_plain(rest, models, mesh, gate, own, own_stream)
        else:
            from lit_cp.models.hf.shard import shard_model

            heads.append(shard_model(anatomy, mesh.group, gate, own, **hooks))
    inside = {part for anatomy in models for part in anatomy.boundary[0].modules()}
    for part in module.modules():
        if isinstance(part, nn.Dropout) and part not in inside and mesh.degrees.context > 1:
            wrap_forward(part, own_stream)
    return [head for head in heads if head is not None]


def _users_compiler(module: nn.Module, model: nn.Module) -> Callable[..., Any] | None:
    compilers = (private.compiler_around(outer) for outer in module.modules() if model in outer.modules())
    return next(filter(None, compilers), None)


def expect_attention(module: nn.Module, mesh: Mesh) -> None:
    """Tell the context group of the heads and windows, before the module is parallelised."""
    if parallelized(module) is None:
        _expect(_describe_models(module), mesh)


def _expect(models: list[Anatomy], mesh: Mesh) -> None:
    """Without a model whose heads are known, "auto" stays a ring, which suits any."""
    layers, ranks = [], mesh.degrees.tensor
    for mixer in (mixer for anatomy in models for mixer in anatomy.mixers if mixer.heads):
        share = ranks if mixer.heads % ranks == mixer.kv_heads % ranks == 0 else 1
        layers.append(Layer(mixer.heads // share, mixer.kv_heads // share, mixer.window))
    if layers:
        mesh.group.expect(layers, max(mesh.ranks_per_node // ranks, 1))


def _tensor_regions(rest: Anatomy, models: list[Anatomy], mesh: Mesh, options: Options) -> list[tensor.Region]:
    module, ranks = rest.model, mesh.degrees.tensor
    if ranks == 1:
        return []

    def untouched(regions: tuple[tensor.Region, ...]) -> list[tensor.Region]:
        return [
            r for r in regions if not any(isinstance(p, DTensor) for n in r.styles for p in r.child(n).parameters())
        ]

    faults = [(region, tensor.obstacle(region, ranks)) for region in untouched(rest.regions)]
    planned = {region.child(name) for region in rest.regions for name in region.styles}
    for anatomy in (anatomy for anatomy in models if planned.isdisjoint(anatomy.model.modules())):
        checked = None
        if options.check_model:
            from lit_cp.models.hf.check_tensor import find_tensor_faults

            checked = _on_first_rank(mesh, partial(find_tensor_faults, anatomy.model, ranks))
        for region in untouched(anatomy.regions):
            fault = None if checked is None else checked.get(region.kind, "the probe's text does not reach it")
            faults.append((region, tensor.obstacle(region, ranks) or fault))

    if not faults and not any(isinstance(parameter, DTensor) for parameter in module.parameters()):
        if not any(set(getattr(anatomy.model, "tp_plan", None) or ()) - {"lm_head"} for anatomy in models):
            raise ValueError(
                f"tensor_parallel_size={ranks}, but {type(module).__name__} has no tp_plan for any layer, so its "
                "tensor ranks would all do the same work. Declare a tp_plan, or set tensor_parallel_size=1."
            )
        _warn(
            "The model's tp_plan shards no layer, so tensor ranks repeat each other's work. Use tensor_parallel_size=1."
        )
    kinds = sorted({region.kind for region, fault in faults if fault is None})
    sharded = "the MLP alone" if kinds and all(".mlp" in kind for kind in kinds) else ", ".join(kinds) or "nothing"
    for kind, fault in {region.kind: fault for region, fault in faults if fault is not None}.items():
        _warn(f"Tensor parallelism leaves {kind} whole on every rank, since {fault}. It shards {sharded}.")
    return [region for region, fault in faults if fault is None]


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
        print(message, flush=True)


def _warn(message: str) -> None:
    if dist.get_rank() == 0:
        warnings.warn(message, stacklevel=2)
