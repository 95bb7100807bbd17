"""`parallelize`: what the Trainer and Fabric strategies do to a module. Describe it, prove the description, apply."""

import gc
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from lit_cp.compat import torch_compat
from lit_cp.distributed.rank_sync import gather_objects
from lit_cp.distributed.sequence_collectives import SequenceGroup
from lit_cp.models import plain
from lit_cp.models.batches import gather_among_peers
from lit_cp.models.tensor_regions import is_untouched, own_models, regions_to_shard, verified_sequence_parallel
from lit_cp.parallel import expert_parallel, rng, tensor_parallel
from lit_cp.parallel.auto_checkpointing import SharedFreeMemory
from lit_cp.parallel.free_memory import FreeMemory
from lit_cp.parallel.fsdp import shard_parameters
from lit_cp.parallel.fsdp_root import FsdpRoot
from lit_cp.parallel.fusion import Fusion
from lit_cp.parallel.layers import Setting
from lit_cp.parallel.mesh import Mesh
from lit_cp.parallel.model_spec import ModelSpec
from lit_cp.parallel.modules import hf_models, wrap_forward
from lit_cp.parallel.options import Options
from lit_cp.parallel.sequence_parallel import SequenceParallel, average_gradients
from lit_cp.plan.degrees import require_experts_fit
from lit_cp.plan.traffic import Layer
from lit_cp.weights import materialize

if TYPE_CHECKING:
    from lit_cp.models.hf.head import ShardedHead

T = TypeVar("T")


@dataclass(frozen=True)
class Parallelized:
    """What a strategy needs of a module that it has parallelised."""

    mesh: Mesh
    options: Options
    fsdp_root: FsdpRoot
    language_models: list[ModelSpec]
    heads: list["ShardedHead"]
    fusion: Fusion
    load: expert_parallel.Load


def parallelized(module: nn.Module) -> Parallelized | None:
    return module.__dict__.get("_lit_cp")


def parallelize(module: nn.Module, mesh: Mesh, options: Options, dtype: torch.dtype | None = None) -> Parallelized:
    """Changes `module` in place, and does nothing the second time. Every rank of the job must call it."""
    if (done := parallelized(module)) is not None:
        done.fsdp_root.reshard()
        return done
    _require_experts(described := _describe_models(module), mesh)
    models = [spec for found in described if (spec := _verified(found, mesh, options))]
    rest = plain.describe(module, {spec.model for spec in models}, with_regions=mesh.degrees.tensor > 1)
    specs = [*models, rest]
    blocks = [block for spec in specs for block in spec.blocks]
    if options.recomputes and options.keep is not None and not blocks:
        raise ValueError("Activation checkpointing found no layers. Keep the model's blocks in an nn.ModuleList.")
    once, ranks = partial(_on_first_rank, mesh), mesh.degrees.tensor
    regions = regions_to_shard(rest, models, ranks, options, once, _warn)
    candidates = own_models(rest, models) if ranks > 1 and options.sequence_parallel else []
    sharing = {
        a.model: verified_sequence_parallel(a, regions, mesh, once, _warn) for a in candidates if is_untouched(a.model)
    }
    gc.collect()  # the probes' stand-ins have the model's widths, and are held by cycles
    _expect(models, mesh)
    for ulysses_size in mesh.group.ulysses_sizes:  # connect now, while nothing else is in flight
        mesh.group.posts(ulysses_size)

    unread = materialize.initialise_meta_modules(module)
    materialize.equalise(module, mesh)
    if dtype is not None:
        materialize.cast(module, dtype)
    edges = {region.module: tensor_parallel.shard_region(region, mesh.tensor, mesh.group) for region in regions}
    shares = {model: make(edges) for model, make in sharing.items() if make is not None}
    routed = [part for spec in models for part in spec.routed]
    for part in routed if mesh.experts is not None else ():
        expert_parallel.distribute(part, mesh.experts["expert"])  # type: ignore[index]

    fsdp_root, together = FsdpRoot(), partial(gather_objects, group=mesh.peers)
    fsdp_root.compare = lambda use, inputs, value: gather_among_peers(
        mesh, inputs, value
    )  # until a strategy takes over
    fusion, room = (
        Fusion(together, _warn),
        FreeMemory(options, mesh.device, mesh.ranks_per_node, lambda: fsdp_root.updates),
    )
    setting = Setting(options, mesh.device, together, room, _say, _warn, fusion)
    if mesh.experts is not None:
        setting = replace(setting, everyone=partial(gather_objects, group=mesh.world))
    heads = _wrap(module, models, rest, mesh, fsdp_root, setting, shares)
    load = expert_parallel.Load(routed)

    shard_parameters(module, mesh, options, blocks=blocks)
    materialize.fill_shards(module, unread, mesh, torch.device("cpu") if options.cpu_offload else mesh.device)
    if ranks > 1:
        average_gradients(_seeing_shares(module, models, shares, mesh), mesh)
    fsdp_root.attach(module)
    room.attach(module, specs)
    done = module.__dict__["_lit_cp"] = Parallelized(mesh, options, fsdp_root, models, heads, fusion, load)
    return done


def _describe_models(module: nn.Module) -> list[ModelSpec]:
    """The Hugging Face models that read text."""
    if not (models := [model for model in hf_models(module).values() if model.main_input_name == "input_ids"]):
        return []
    from lit_cp.models.hf.describe import describe

    return [describe(model) for model in models]


def _verified(spec: ModelSpec, mesh: Mesh, options: Options) -> ModelSpec | None:
    """None for a model that runs whole on every rank. That is exact, but right only for a frozen helper."""
    if not options.check_model:
        return spec
    from lit_cp.models.hf.verify import refusal, verify_model

    model, name = spec.model, type(spec.model).__name__
    verification = _on_first_rank(mesh, partial(verify_model, model, options.recomputes))
    if verification.fault is not None and any(parameter.requires_grad for parameter in model.parameters()):
        raise refusal(model, verification.fault)
    if verification.fault is not None:
        _warn(f"The frozen {name} runs whole on every rank, since {verification.fault}.")
        return None
    for optimisation, fault in verification.rejected:
        _warn(f"{name} trains without its {optimisation}, which is exact but costs time or memory: otherwise {fault}.")
    return spec.without([optimisation for optimisation, _ in verification.rejected])


def _wrap(
    module: nn.Module,
    models: list[ModelSpec],
    rest: ModelSpec,
    mesh: Mesh,
    fsdp_root: FsdpRoot,
    setting: Setting,
    shares: dict[nn.Module, SequenceParallel],
) -> list["ShardedHead"]:
    """Context parallelism, and all that is done to each layer."""
    options, heads = setting.options, []
    own_stream = partial(rng.on_own_stream, dist.get_rank(mesh.replicas), mesh.device)
    hooks: dict[str, Any] = {"run_backbone": own_stream}
    if models:
        from lit_cp.models.hf.passes import Passes

        hooks["passes"] = Passes(fsdp_root, mesh.peers.size())
    hooks["with_data_ranks"] = lambda x: (
        [x] if fsdp_root.is_holding or mesh.data.size() == 1 else gather_objects(x, mesh.data)
    )
    for spec in (*models, rest):
        compiler = _users_compiler(module, spec.model)
        fuses = options.fuse is True or (options.fuse == "auto" and mesh.device.type == "cuda" and spec.repeatable)
        own = setting if fuses and compiler is None else replace(setting, fusion=None)
        for layer in (block.module for block in spec.blocks):
            if options.recomputes and getattr(layer, "gradient_checkpointing", False):
                vars(layer)["gradient_checkpointing"] = False  # transformers' own would recompute a second time
            if compiler is not None and spec is not rest:  # sharding a batch cannot be traced, but its layers can
                layer.forward = compiler(layer.forward)
        if spec is rest:
            plain.shard_plain(rest, models, mesh, fsdp_root, own, own_stream)
        else:
            heads.append(_shard_model(module, spec, mesh, fsdp_root, own, shares.get(spec.model), hooks))
    return [head for head in heads if head is not None]


def _shard_model(
    module: nn.Module,
    spec: ModelSpec,
    mesh: Mesh,
    fsdp_root: FsdpRoot,
    setting: Setting,
    shares: SequenceParallel | None,
    hooks: dict[str, Any],
) -> "ShardedHead | None":
    from lit_cp.models.hf.experts import dispatch_tokens
    from lit_cp.models.hf.shard import shard_model

    # Where experts' tokens cross data ranks, the budget needs the reports of all ranks, and not only the peers'.
    crosses_data_ranks = bool(spec.routed) and mesh.experts is not None and mesh.data.size() > 1
    if setting.options.keep is None and not crosses_data_ranks:
        setting = replace(setting, room=SharedFreeMemory(setting.room))
        hooks = hooks | {"room": setting.room}
    backbone, head = shard_model(spec, mesh.group, fsdp_root, setting, shares, **hooks)
    if backbone.starts_with_pass:
        fsdp_root.announced_by_pass |= {spec.model, *spec.backbones, *_adapter_wrappers(module, spec.model)}
    if shares is not None:
        own_stream = partial(rng.on_own_stream, shares.rows.rank, mesh.device)
        for part in set(spec.backbones[-1].modules()) - shares.on_whole_rows(spec, with_last=True):
            if isinstance(part, nn.Dropout):
                wrap_forward(part, lambda fn, x: own_stream(fn, x) if backbone.is_sharded else fn(x))
    if mesh.experts is not None:
        rows = SequenceGroup(mesh.tensor.get_group()) if mesh.degrees.tensor > 1 else None
        group = expert_parallel.ExpertGroup(mesh.experts.get_group("expert"))
        dispatches = dispatch_tokens(spec, group, lambda: None if shares and backbone.is_sharded else rows)
        fsdp_root.holders += [dispatch.holding_all for dispatch in dispatches]
    return head


def _adapter_wrappers(module: nn.Module, model: nn.Module) -> list[nn.Module]:
    """peft's wrappers of the model, if they only pass a call on. Those for prompt tuning first compute a prompt."""
    wrappers: list[Any] = [part for part in module.modules() if type(part).__module__ == "peft.peft_model"]
    return [x for x in wrappers if x.get_base_model() is model and not x.active_peft_config.is_prompt_learning]


def _seeing_shares(
    module: nn.Module, models: list[ModelSpec], shares: dict[nn.Module, SequenceParallel], mesh: Mesh
) -> list[nn.Module]:
    """The modules whose gradients may differ between tensor ranks. A user's hook may bring any into a model."""
    if not shares:  # adapters see the tokens of this rank's experts
        holders = (holder for spec in models for block in spec.blocks for holder in block.experts)
        return [] if mesh.experts is None else [part for holder in holders for part in holder.modules()]
    alike = {part for a in models if a.model in shares for part in shares[a.model].on_whole_rows(a)}
    return [part for part in module.modules() if part not in alike]


def _users_compiler(module: nn.Module, model: nn.Module) -> Callable[..., Any] | None:
    compilers = (torch_compat.compiler_around(outer) for outer in module.modules() if model in outer.modules())
    return next(filter(None, compilers), None)


def expect_attention(module: nn.Module, mesh: Mesh) -> None:
    """Tell the context group of the heads and windows, before the module is parallelised."""
    if parallelized(module) is None:
        _expect(_describe_models(module), mesh)


def _expect(models: list[ModelSpec], mesh: Mesh) -> None:
    """Without a model whose heads are known, "auto" stays a ring, which suits any."""
    layers, ranks = [], mesh.degrees.tensor
    for mixer in (mixer for spec in models for mixer in spec.mixers if mixer.heads):
        share = ranks if mixer.heads % ranks == mixer.kv_heads % ranks == 0 else 1
        layers.append(Layer(mixer.heads // share, mixer.kv_heads // share, mixer.window))
    if layers:
        mesh.group.expect(layers, max(mesh.ranks_per_node // ranks, 1))


def _require_experts(models: list[ModelSpec], mesh: Mesh) -> None:
    if mesh.experts is None:
        return
    routed: list[Any] = [module for spec in models for module in spec.routed]
    size = mesh.experts.shape[-1]
    if not routed:
        raise ValueError(
            f"expert_parallel_size={size}, but the module has no Hugging Face model whose experts are stacked behind "
            "transformers' experts interface. Set expert_parallel_size=1; FSDP still shards any other experts."
        )
    require_experts_fit(size, mesh.world.size(), [module.num_experts for module in routed])
    if not all(map(is_untouched, routed)):
        raise ValueError(
            f"expert_parallel_size={size}, but configure_model has sharded the experts. Leave them to the strategy."
        )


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
