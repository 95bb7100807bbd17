"""Move weights and optimizer state between a sharded module and a checkpoint, on any mesh.

torch's own optimizer helpers take a step on zero gradients to create missing state, which changes Adam's later
updates. Here exactly the state that exists is saved, and exactly that is restored.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from lit_cp.comm.agreement import failing_together, host_group
from lit_cp.strategy import checkpoint_files as files
from lit_cp.strategy.gradients import require_finite
from lit_cp.transforms.mesh import Mesh
from lit_cp.transforms.modules import hf_models


def optimizer_state(module: nn.Module, optimizer: Optimizer, sharded: bool) -> dict[str, Any]:
    """Keyed by parameter name for a sharded checkpoint; otherwise whole, as `optimizer.state_dict()` on one device."""
    state = optimizer.state_dict()
    if not sharded:
        return tree_map_only(DTensor, _whole_on_first_rank, state)
    names = list(_parameters(module, optimizer))
    return {
        "state": {names[index]: values for index, values in state["state"].items()},
        "param_groups": [group | {"params": [names[i] for i in group["params"]]} for group in state["param_groups"]],
    }


def save(
    path: Path,
    module: nn.Module,
    mesh: Mesh,
    weights: dict[str, Any],
    optimizers: dict[str, Any],
    rest: dict[str, Any],
    sharded: bool,
) -> None:
    """`weights` and `optimizers` map a key to a state dict. Everything in `rest` is taken from rank 0."""
    require_finite(module.parameters(), mesh, "A weight", f"{path} was not written")
    groups = {key: state["param_groups"] for key, state in optimizers.items()}
    ours = {
        "format": files.FORMAT,
        "models": _describe_models(module),
        "weights": list(weights),
        "param_groups": groups,
    }
    rest = rest | {"lit_cp": ours}
    resumable = bool(optimizers) or "optimizer_states" in rest
    with files.replacing(path, mesh.world, step=rest.get("global_step"), resumable=resumable) as target:
        if sharded:
            shards = weights | {key: {"state": state["state"]} for key, state in optimizers.items()}
            dcp.save(shards, storage_writer=dcp.FileSystemWriter(target), process_group=host_group(mesh.world))
        if dist.get_rank() == 0:
            torch.save(rest if sharded else rest | weights | optimizers, target / files.META if sharded else target)


def load(
    path: Path,
    mesh: Mesh,
    weights_key: str,
    module: nn.Module,
    optimizers: Mapping[str, Optimizer],
    strict: bool,
    weights_only: bool | None,
) -> dict[str, Any]:
    """Fills `module` and `optimizers`, and returns the rest of the checkpoint."""
    with failing_together(mesh.world, "opening a checkpoint"):
        path = files.complete(path)
        rest = read_meta(path, weights_only)
    if path.is_dir():
        states = _load_shards(path, mesh, weights_key, module, optimizers, strict, rest)
    else:
        whole = StateDictOptions(full_state_dict=True, strict=strict)
        set_model_state_dict(module, rest.pop(weights_key), options=whole)
        states = rest | {f"optimizer_{index}": state for index, state in enumerate(rest.get("optimizer_states", ()))}
    for key, optimizer in optimizers.items():
        if key not in states:
            raise files.CheckpointError(f"{path} holds no state for {key}, so training cannot resume from it.")
        _restore_optimizer(optimizer, _parameters(module, optimizer), states[key])
        rest.pop(key, None)
    return rest


def read_meta(path: Path, weights_only: bool | None = None) -> dict[str, Any]:
    """All but the shards. Like any checkpoint it is unpickled, so it must come from a trusted source."""
    rest = torch.load(path / files.META if path.is_dir() else path, "cpu", weights_only=bool(weights_only), mmap=True)
    files.require_known_format(rest.get("lit_cp", {}).get("format", files.FORMAT), path)
    return rest


def placeholders(path: Path, key: str, like: Mapping[str, Tensor] | None = None) -> dict[str, Any]:
    """Room for all that is stored under `key`. An entry with the shape of its parameter in `like` is sharded alike."""
    metadata, room = dcp.FileSystemReader(path).read_metadata(), {}  # type: ignore[var-annotated]
    for flat_name, stored in metadata.state_dict_metadata.items():
        top, *names = metadata.planner_data[flat_name]
        if top != key or names[0] == "param_groups":
            continue
        value = None
        if isinstance(stored, dcp.TensorStorageMetadata):
            parameter, dtype = (like or {}).get(names[1]) if len(names) > 1 else None, stored.properties.dtype
            fits = parameter is not None and parameter.shape == stored.size and parameter.ndim > 0
            value = torch.empty_like(parameter, dtype=dtype) if fits else torch.empty(stored.size, dtype=dtype)  # type: ignore[arg-type]
        set_element(room, tuple(names), value)
    return room


def _load_shards(
    path: Path,
    mesh: Mesh,
    weights_key: str,
    module: nn.Module,
    optimizers: Mapping[str, Optimizer],
    strict: bool,
    rest: dict[str, Any],
) -> dict[str, Any]:
    groups = rest.get("lit_cp", {}).get("param_groups", {})
    state = {weights_key: get_model_state_dict(module)}
    state |= {key: placeholders(path, key, _parameters(module, optimizers[key])) for key in optimizers if key in groups}
    stored = {
        names[1]
        for names in dcp.FileSystemReader(path).read_metadata().planner_data.values()
        if names[0] == weights_key
    }
    if strict and (odd := sorted(stored ^ state[weights_key].keys())):
        raise files.CheckpointError(
            f"{path} is of another model: only one of the two has {odd[:4]}. Use a new run folder."
        )
    try:
        planner = dcp.DefaultLoadPlanner(allow_partial_load=not strict)
        dcp.load(state, checkpoint_id=path, planner=planner, process_group=host_group(mesh.world))
    except dcp.CheckpointException as error:
        raise files.CheckpointError(f"Could not load {path}: {next(iter(error.failures.values()))[0]}") from error
    set_model_state_dict(module, state.pop(weights_key), options=StateDictOptions(strict=strict))
    return {key: {"state": found.get("state", {}), "param_groups": groups[key]} for key, found in state.items()}


def _restore_optimizer(optimizer: Optimizer, parameters: dict[str, Any], saved: dict[str, Any]) -> None:
    """`load_state_dict` pairs saved keys with parameters by position, whether they are names or numbers."""
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    if len(keys) != len(parameters) or (isinstance(keys[0], str) and keys != list(parameters)):
        raise files.CheckpointError(
            "The optimizer has other parameters, or another order of them, than the checkpoint's."
        )
    for key, parameter in zip(keys, parameters.values()):
        values = saved["state"].get(key, {})
        for name, value in values.items():
            if type(value) is Tensor and isinstance(parameter, DTensor) and value.shape == parameter.shape:
                values[name] = distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
    optimizer.load_state_dict(saved)


def _parameters(module: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """The optimizer's parameters, in its order, by their names in the checkpoint."""
    names = {parameter: _plain_name(name) for name, parameter in module.named_parameters()}
    ordered = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return {names.get(parameter, f"unnamed_{index}"): parameter for index, parameter in enumerate(ordered)}


def _plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def _whole_on_first_rank(x: DTensor) -> Tensor | None:
    whole = x.to(x.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
    return whole.cpu() if dist.get_rank() == 0 else None


def _describe_models(module: nn.Module) -> dict[str, dict[str, Any]]:
    """What `lit-cp export` needs to rebuild each Hugging Face model, keyed by its name in the module."""
    return {
        _plain_name(name): {
            "class": next(k for k in type(model).__mro__ if k.__module__.startswith("transformers")).__name__,
            "config": model.config.to_json_string(use_diff=False),
            "generation_config": model.generation_config.to_json_string() if model.can_generate() else None,
            "name_or_path": model.name_or_path,
            "adapters": {key: _plain(config.to_dict()) for key, config in getattr(model, "peft_config", {}).items()},
            "trained": any(parameter.requires_grad for parameter in model.parameters()),
        }
        for name, model in hf_models(module).items()
    }


def _plain(settings: dict[str, Any]) -> str:
    return json.dumps(settings, default=sorted)  # peft keeps module names in sets
