"""Move weights and optimizer state between a sharded module and a checkpoint, on any mesh.

torch's own optimizer helpers take a step on zero gradients to create missing state, which changes Adam's later
updates. Here exactly the state that exists is saved, and exactly that is restored.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from lit_cp.comm.agreement import failing_together
from lit_cp.comm.groups import host_group
from lit_cp.private import set_element, tree_map_only
from lit_cp.strategy.checkpoints import writing
from lit_cp.strategy.checkpoints.location import Location
from lit_cp.strategy.checkpoints.manifest import FORMAT, Checkpoint, CheckpointError
from lit_cp.strategy.checkpoints.settings import describe_models, uncompiled_name
from lit_cp.strategy.checkpoints.streams import Files
from lit_cp.strategy.gradients import require_finite
from lit_cp.transforms.mesh import Mesh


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
    path: Location,
    module: nn.Module,
    mesh: Mesh,
    weights: dict[str, Any],
    optimizers: dict[str, Any],
    rest: dict[str, Any],
    sharded: bool,
    settings: dict[str, Any] | None = None,
) -> None:
    """`weights` and `optimizers` map a key to a state dict. Everything in `rest` is taken from rank 0."""
    require_finite(module.parameters(), mesh, "A weight", f"{path} was not written")
    ours = {
        "format": FORMAT,
        "models": describe_models(module),
        "settings": settings or {},
        "weights": list(weights),
        "param_groups": {key: state["param_groups"] for key, state in optimizers.items()},
    }
    rest = rest | {"lit_cp": ours}
    resumable = bool(optimizers) or "optimizer_states" in rest
    if sharded:
        shards = weights | {key: {"state": state["state"]} for key, state in optimizers.items()}
        writing.write(path, mesh.world, shards, rest, resumable)
    else:
        writing.write(path, mesh.world, None, rest | weights | optimizers, resumable)


def unpickle(checkpoint: Checkpoint, mesh: Mesh, weights_only: bool | None) -> dict[str, Any]:
    """All but the shards. This can run code, so it must come from a trusted source."""
    meta = checkpoint.meta
    with failing_together(mesh.world, "opening a checkpoint"), meta.open() as stream:
        return torch.load(
            meta.url if meta.is_local else stream, "cpu", weights_only=bool(weights_only), mmap=meta.is_local
        )


def load(
    checkpoint: Checkpoint,
    rest: dict[str, Any],
    mesh: Mesh,
    weights_key: str,
    module: nn.Module,
    optimizers: Mapping[str, Optimizer],
    strict: bool,
) -> None:
    """Fills `module` and `optimizers`, and takes their entries out of `rest`, which is from `unpickle`."""
    if checkpoint.sharded:
        states = _load_shards(checkpoint, mesh, weights_key, module, optimizers, strict, rest)
    else:
        shapes = {name: getattr(value, "shape", None) for name, value in rest[weights_key].items()}
        _require_same_model(checkpoint, shapes, get_model_state_dict(module), strict)
        whole = StateDictOptions(full_state_dict=True, strict=strict)
        set_model_state_dict(module, rest.pop(weights_key), options=whole)
        states = rest | {f"optimizer_{index}": state for index, state in enumerate(rest.get("optimizer_states", ()))}
    for key, optimizer in optimizers.items():
        if key not in states:
            raise CheckpointError(f"{checkpoint.path} holds no state for {key}, so training cannot resume from it.")
        _restore_optimizer(optimizer, _parameters(module, optimizer), states[key])
        rest.pop(key, None)


def _load_shards(
    checkpoint: Checkpoint,
    mesh: Mesh,
    weights_key: str,
    module: nn.Module,
    optimizers: Mapping[str, Optimizer],
    strict: bool,
    rest: dict[str, Any],
) -> dict[str, Any]:
    groups, reader = rest.get("lit_cp", {}).get("param_groups", {}), Files(checkpoint.contents).reader()
    with failing_together(mesh.world, "making room for a checkpoint"):
        index, state = reader.read_metadata(), {weights_key: get_model_state_dict(module)}
        shapes = {
            names[1]: getattr(index.state_dict_metadata[flat_name], "size", None)
            for flat_name, names in index.planner_data.items()
            if names[0] == weights_key
        }
        _require_same_model(checkpoint, shapes, state[weights_key], strict)
        state |= {key: _room(index, key, _parameters(module, optimizers[key])) for key in optimizers if key in groups}
    try:
        planner = dcp.DefaultLoadPlanner(allow_partial_load=not strict)
        dcp.load(state, storage_reader=reader, planner=planner, process_group=host_group(mesh.world))
    except dcp.CheckpointException as error:
        raise CheckpointError(f"Could not load {checkpoint.path}: {next(iter(error.failures.values()))[0]}") from error
    set_model_state_dict(module, state.pop(weights_key), options=StateDictOptions(strict=strict))
    return {key: {"state": found.get("state", {}), "param_groups": groups[key]} for key, found in state.items()}


def _require_same_model(
    checkpoint: Checkpoint, shapes: Mapping[str, torch.Size | None], weights: Mapping[str, Any], strict: bool
) -> None:
    faults = [f"only one of the two has {name}" for name in sorted(shapes.keys() ^ weights.keys()) if strict]
    for name, weight in weights.items():
        if isinstance(weight, Tensor) and (shape := shapes.get(name)) is not None and shape != weight.shape:
            faults.append(f"its {name} has shape {tuple(shape)}, not {tuple(weight.shape)}")
    if faults:
        raise CheckpointError(f"{checkpoint.path} is of another model: {'; '.join(faults[:3])}. Use a new run folder.")


def _room(index: dcp.Metadata, key: str, parameters: Mapping[str, Tensor]) -> dict[str, Any]:
    """For an optimizer's stored state. An entry with the shape of its parameter is sharded alike."""
    room: dict[str, Any] = {}
    for flat_name, stored in index.state_dict_metadata.items():
        top, *names = index.planner_data[flat_name]
        if top != key or names[0] == "param_groups":
            continue
        value = None
        if isinstance(stored, dcp.TensorStorageMetadata):
            parameter, dtype = parameters.get(names[1]), stored.properties.dtype
            if parameter is not None and parameter.shape == stored.size and parameter.ndim > 0:
                value = torch.empty_like(parameter, dtype=dtype)
            else:
                value = torch.empty(stored.size, dtype=dtype)
        set_element(room, tuple(names), value)
    return room


def _restore_optimizer(optimizer: Optimizer, parameters: dict[str, Any], saved: dict[str, Any]) -> None:
    """`load_state_dict` pairs saved keys with parameters by position, whether they are names or numbers."""
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    if len(keys) != len(parameters) or (isinstance(keys[0], str) and keys != list(parameters)):
        raise CheckpointError("The optimizer has other parameters, or another order of them, than the checkpoint's.")
    for key, parameter in zip(keys, parameters.values()):
        values = saved["state"].get(key, {})
        for name, value in values.items():
            if type(value) is Tensor and isinstance(parameter, DTensor) and value.shape == parameter.shape:
                values[name] = distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
    optimizer.load_state_dict(saved)


def _parameters(module: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """The optimizer's parameters, in its order, by their names in the checkpoint."""
    names = {parameter: uncompiled_name(name) for name, parameter in module.named_parameters()}
    ordered = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return {names.get(parameter, f"unnamed_{index}"): parameter for index, parameter in enumerate(ordered)}


def _whole_on_first_rank(x: DTensor) -> Tensor | None:
    whole = x.to(x.device_mesh.device_type).full_tensor()  # type: ignore[attr-defined]
    return whole.cpu() if dist.get_rank() == 0 else None
