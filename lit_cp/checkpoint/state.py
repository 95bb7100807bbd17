"""Move weights and optimizer state between a sharded module and a checkpoint, on any mesh.

torch's own optimizer helpers take a step on zero gradients to create missing state, which changes Adam's later
updates. Here exactly the state that exists is saved, and exactly that is restored.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lit_cp.checkpoint import extras, writing
from lit_cp.checkpoint.location import Location
from lit_cp.checkpoint.manifest import FORMAT, Checkpoint, CheckpointError
from lit_cp.checkpoint.settings import describe_models, uncompiled_name
from lit_cp.checkpoint.streams import Files
from lit_cp.compat.torch_compat import set_element, tree_map_only
from lit_cp.distributed.groups import host_group
from lit_cp.distributed.rank_sync import agree, failing_together
from lit_cp.parallel.full_tensors import shard_like, whole, whole_on_first_rank
from lit_cp.parallel.mesh import Mesh


def optimizer_state(module: nn.Module, optimizer: Optimizer, sharded: bool) -> dict[str, Any]:
    """Return an optimizer's state for a checkpoint.

    If `sharded`, it is keyed by parameter name. Otherwise it is gathered on rank 0, as `optimizer.state_dict()` is on
    one device, and every rank must call this.
    """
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
    write: Callable[..., None] | None = None,
) -> None:
    """Write a checkpoint: a folder of shards or, unless `sharded`, one file. Every rank must call it.

    `weights` and `optimizers` map a key to a state dict. All in `rest` but sharded tensors is taken from rank 0.
    `write`, if given, stands for `writing.write` without its group, as `Background.write` does.
    """
    found = dict(extras.find(rest))
    parameters = extras.parameters_of(module)
    facts = {"the operation": "saving a checkpoint", "the sharded tensors in it": tuple(found)}
    agree(mesh.world, facts, "Put a sharded tensor in the checkpoint on every rank, or on none.")
    ours = {
        "format": FORMAT,
        "models": describe_models(module),
        "settings": settings or {},
        "weights": list(weights),
        "param_groups": {key: state["param_groups"] for key, state in optimizers.items()},
        extras.KEY: [(place, extras.matching_parameter(place, x, parameters)) for place, x in found.items()],
    }
    rest = rest | {"lit_cp": ours}
    resumable = bool(optimizers) or "optimizer_states" in rest
    shards = None
    if sharded:
        shards = weights | {key: {"state": state["state"]} for key, state in optimizers.items()}
        if found:
            shards[extras.KEY] = {str(index): x for index, x in enumerate(found.values())}
        rest = extras.replaced(rest, dict.fromkeys(found))
    else:
        rest |= weights | optimizers
        rest = extras.replaced(rest, whole_on_first_rank(dict(extras.find(rest))))
    if write is None:
        writing.write(path, mesh.world, shards, rest, resumable)
    else:
        write(path, shards, rest, resumable)


def unpickle(checkpoint: Checkpoint, mesh: Mesh, weights_only: bool | None) -> dict[str, Any]:
    """Load all of a checkpoint but the shards, on every rank. This can run code, so the source must be trusted."""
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
    """Fill `module` and `optimizers` from a checkpoint of any mesh. Every rank must call it.

    `rest` is from `unpickle`, and is changed in place: the entries that were loaded are taken out, and tensors that
    were sharded when they were saved are sharded again.
    """
    parameters = extras.parameters_of(module)
    listed = rest.get("lit_cp", {}).get(extras.KEY, ())
    extra_parameters = {path: parameters.get(name) for path, name in listed}
    if checkpoint.sharded:
        states = _load_shards(checkpoint, mesh, weights_key, module, optimizers, strict, rest, extra_parameters)
    else:
        shapes = {name: getattr(value, "shape", None) for name, value in rest[weights_key].items()}
        _require_same_model(checkpoint, shapes, get_model_state_dict(module), strict)
        # Each rank cuts its own shards as they load; torch's own way fails where weights and buffers are apart.
        set_model_state_dict(module, rest.pop(weights_key), options=StateDictOptions(strict=strict))
        shards = {path: _sharded(extras.at(rest, path), like) for path, like in extra_parameters.items()}
        rest.update(extras.replaced(rest, shards))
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
    extra_parameters: Mapping[extras.Path, Tensor | None],
) -> dict[str, Any]:
    """Load the weights into `module` and the other sharded tensors into `rest`, and return the optimizers' states.

    torch's loader fills tensors that exist, so empty ones are first made from the checkpoint's index.
    """
    groups = rest.get("lit_cp", {}).get("param_groups", {})
    reader = Files(checkpoint.contents).reader()
    with failing_together(mesh.world, "allocating a checkpoint's tensors"):
        index = reader.read_metadata()
        state: dict[str, Any] = {weights_key: get_model_state_dict(module)}
        shapes = {
            names[1]: getattr(index.state_dict_metadata[flat_name], "size", None)
            for flat_name, names in index.planner_data.items()
            if names[0] == weights_key
        }
        _require_same_model(checkpoint, shapes, state[weights_key], strict)
        for key, optimizer in optimizers.items():
            if key in groups:
                state[key] = _empty_optimizer_state(index, key, _parameters(module, optimizer))
        state[extras.KEY] = {
            str(number): _empty(index.state_dict_metadata[f"{extras.KEY}.{number}"], like)
            for number, like in enumerate(extra_parameters.values())
        }
        if not extra_parameters:
            del state[extras.KEY]
    try:
        planner = dcp.DefaultLoadPlanner(allow_partial_load=not strict)
        dcp.load(state, storage_reader=reader, planner=planner, process_group=host_group(mesh.world))
    except dcp.CheckpointException as error:
        raise CheckpointError(f"Could not load {checkpoint.path}: {next(iter(error.failures.values()))[0]}") from error
    set_model_state_dict(module, state.pop(weights_key), options=StateDictOptions(strict=strict))
    rest.update(extras.replaced(rest, dict(zip(extra_parameters, state.pop(extras.KEY, {}).values()))))
    return {key: {"state": found.get("state", {}), "param_groups": groups[key]} for key, found in state.items()}


def _require_same_model(
    checkpoint: Checkpoint, shapes: Mapping[str, torch.Size | None], weights: Mapping[str, Any], strict: bool
) -> None:
    """Raise if the stored weights have other shapes than the module's or, if `strict`, other names."""
    faults = [f"only one of the two has {name}" for name in sorted(shapes.keys() ^ weights.keys()) if strict]
    for name, weight in weights.items():
        if isinstance(weight, Tensor) and (shape := shapes.get(name)) is not None and shape != weight.shape:
            faults.append(f"its {name} has shape {tuple(shape)}, not {tuple(weight.shape)}")
    if faults:
        raise CheckpointError(f"{checkpoint.path} is of another model: {'; '.join(faults[:3])}. Use a new run folder.")


def _empty_optimizer_state(index: dcp.Metadata, key: str, parameters: Mapping[str, Tensor]) -> dict[str, Any]:
    """Make tensors to load an optimizer's stored state into. One with its parameter's shape is sharded alike."""
    empty: dict[str, Any] = {}
    for flat_name, stored in index.state_dict_metadata.items():
        top, *names = index.planner_data[flat_name]
        if top != key or names[0] == "param_groups":
            continue
        set_element(empty, tuple(names), _empty(stored, parameters.get(names[1])))
    return empty


def _empty(stored: object, like: Tensor | None) -> Tensor | None:
    """Make a tensor for one stored value, sharded as `like` if it has that shape. None if the value is no tensor."""
    if not isinstance(stored, dcp.TensorStorageMetadata):
        return None
    if like is not None and like.shape == stored.size and like.ndim > 0:
        return torch.empty_like(like, dtype=stored.properties.dtype)
    return torch.empty(stored.size, dtype=stored.properties.dtype)


def _sharded(value: Any, like: Tensor | None) -> Any:
    """Return this rank's shard of a whole tensor that has the shape of `like`, and any other value as it is."""
    if type(value) is Tensor and like is not None and value.shape == like.shape:
        return shard_like(value, like)
    return value


def _restore_optimizer(optimizer: Optimizer, parameters: dict[str, Any], saved: dict[str, Any]) -> None:
    """Load an optimizer's state, after checking that it is for the same parameters in the same order.

    `load_state_dict` pairs saved keys with parameters by position, whether they are names or numbers.
    """
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    if len(keys) != len(parameters) or (isinstance(keys[0], str) and keys != list(parameters)):
        raise CheckpointError("The optimizer has other parameters, or another order of them, than the checkpoint's.")
    for key, parameter in zip(keys, parameters.values()):
        if key in saved["state"]:
            saved["state"][key] = tree_map_only(Tensor, partial(_sharded, like=parameter), saved["state"][key])
    optimizer.load_state_dict(saved)


def _parameters(module: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """The optimizer's parameters, in its order, by their names in the checkpoint."""
    names = {parameter: uncompiled_name(name) for name, parameter in module.named_parameters()}
    ordered = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return {names.get(parameter, f"unnamed_{index}"): parameter for index, parameter in enumerate(ordered)}


def _whole_on_first_rank(x: DTensor) -> Tensor | None:
    gathered = whole(x)
    return gathered.cpu() if dist.get_rank() == 0 else None
