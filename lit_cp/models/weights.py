"""Give a module's weights their first values and their dtype, alike on every rank."""

from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from lit_cp.comm.agreement import agree
from lit_cp.transforms.fsdp import local_part
from lit_cp.transforms.mesh import Mesh
from lit_cp.transforms.modules import hf_models


def initialise_meta_modules(module: nn.Module) -> dict[Any, set[str]]:
    """Initialise what was built on the meta device and has no files to be read from.

    Returns the Hugging Face models that do have files, each with the names of its parameters that are still to be read.
    """
    unread, theirs = {}, set()
    for model in hf_models(module).values():
        theirs |= set(model.modules())
        if not any(x.is_meta for x in chain(model.parameters(), model.buffers())):
            continue
        from lit_cp.models.hf.loading import initialise_meta_buffers

        for layer in model.modules():
            if hasattr(layer, "lora_A") and any(x.is_meta for x in layer.lora_A.parameters()):
                _initialise_lora(layer, model)
        initialise_meta_buffers(model)
        if model.name_or_path:
            unread[model] = {name for name, x in model.named_parameters(remove_duplicate=False) if x.is_meta}
        else:
            allocate_meta_tensors(model, torch.device("cpu"))
            for part in model.modules():
                part.__dict__.pop("_is_hf_initialized", None)
            model.init_weights()
    for name, part in module.named_modules():
        if part not in theirs and any(x.is_meta for x in chain(part.parameters(False), part.buffers(False))):
            if not hasattr(part, "reset_parameters"):
                raise ValueError(
                    f"{name} is on the meta device and has no reset_parameters() to initialise it. Add one."
                )
            part.to_empty(device="cpu", recurse=False).reset_parameters()  # type: ignore[operator]
    return unread


def _initialise_lora(layer: Any, model: Any) -> None:
    for adapter in layer.lora_A:
        method = model.peft_config[adapter].init_lora_weights
        if method not in (True, False, "gaussian") or layer.lora_variant:
            raise ValueError("This kind of LoRA starts from the base weights, so build the model with from_pretrained.")
        for factor in (layer.lora_A[adapter], layer.lora_B[adapter]):
            factor.to_empty(device="cpu").reset_parameters()
        layer.reset_lora_parameters(adapter, method)


def fill_shards(module: nn.Module, unread: dict[Any, set[str]], mesh: Mesh, device: torch.device) -> None:
    """Read what `initialise_meta_modules` left, now that the module is sharded."""
    for model, names in unread.items():
        from lit_cp.models.hf.loading import load_shards

        allocate_meta_tensors(module, device)
        load_shards(model, names)


def allocate_meta_tensors(module: nn.Module, device: torch.device) -> None:
    module._apply(lambda x: torch.empty_like(x, device=device) if x.is_meta else x)


@torch.no_grad()
def equalise(module: nn.Module, mesh: Mesh) -> None:
    """Copy rank 0's values to all, so that ranks with different seeds start from one model."""
    named = list(chain(module.named_parameters(), module.named_buffers()))
    stored = {id(x) for x in module.state_dict(keep_vars=True).values()}
    named = [(name, x) for name, x in named if id(x) in stored]
    shapes = tuple((name, tuple(x.shape), x.dtype, x.requires_grad, x.is_meta) for name, x in named)
    agree(mesh.world, {"the operation": "set-up", "the model's tensors": shapes}, "Build the same model on every rank.")
    for _, x in named:
        group = mesh.world
        if isinstance(x, DTensor):  # sharded by the user
            if x.device_mesh != mesh.tensor:
                continue
            group = mesh.replicas
        if not x.is_meta and group.size() > 1:
            value = local_part(x).to(mesh.device).contiguous()
            dist.broadcast(value, group=group, group_src=0)
            local_part(x).copy_(value)


def cast(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    """`module.to(dtype)`, but for rotary frequencies: in bf16 their phase is many turns off at long positions."""
    kept = [
        (part, name, x) for part in module.modules() for name, x in part.named_buffers(recurse=False) if "freq" in name
    ]
    module.to(dtype=dtype)
    for part, name, x in kept:
        setattr(part, name, x)
    return module
