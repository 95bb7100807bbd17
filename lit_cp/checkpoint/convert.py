"""Convert any checkpoint to the one that Lightning writes on one device, in one process."""

import pickle
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

import torch

from lit_cp.checkpoint import extras, safe_reader
from lit_cp.checkpoint.manifest import Checkpoint
from lit_cp.compat.torch_compat import set_element


def as_one_file(checkpoint: Checkpoint, trusted: bool) -> dict[str, Any]:
    """Return a checkpoint's contents with whole tensors, as `torch.load` gives those of one device's.

    Unless it is `trusted`, nothing in it is run, and objects that would need that are left out with a warning.
    """
    with checkpoint.meta.open() as stream:
        contents = _read(stream, checkpoint.meta, trusted)
    if not checkpoint.sharded:
        return contents
    shards: dict[str, Any] = {}
    for path, entry in safe_reader.read_index(checkpoint.contents).items():
        if entry.shape is not None:
            set_element(shards, path, safe_reader.assemble(checkpoint.contents, entry))
            continue
        with (checkpoint.contents / entry.pieces[0].file).open() as stream:
            set_element(shards, path, _read(entry.pieces[0].read(stream), ".".join(map(str, path)), trusted))
    ours = contents.get("lit_cp", {})
    found = shards.pop(extras.KEY, {})
    by_path = {path: found[str(number)] for number, (path, _) in enumerate(ours.get(extras.KEY, ()))}
    contents = extras.replaced(contents, by_path)
    for key, groups in ours.get("param_groups", {}).items():
        state = _numbered(shards.pop(key, {}).get("state", {}), groups)
        if key.removeprefix("optimizer_").isdigit():
            contents.setdefault("optimizer_states", []).append(state)
        else:  # Fabric's
            contents[key] = state
    return contents | {key: shards[key] for key in ours.get("weights", ["state_dict"])}


def _numbered(state: dict[str, Any], groups: list[dict[str, Any]]) -> dict[str, Any]:
    """Key an optimizer's state by its parameters' numbers, as torch does, where the shards key it by their names."""
    names = [name for group in groups for name in group["params"]]
    numbers = {name: index for index, name in enumerate(names)}
    return {
        "state": {numbers[name]: values for name, values in state.items()},
        "param_groups": [group | {"params": [numbers[name] for name in group["params"]]} for group in groups],
    }


def _read(stream: IO[bytes], name: object, trusted: bool) -> Any:
    """Load one `torch.save` stream: by torch if it is trusted or holds only weights, and else by the safe reader."""
    if trusted:
        return torch.load(stream, "cpu", weights_only=False)
    with suppress(pickle.UnpicklingError):
        return torch.load(stream, "cpu", weights_only=True)
    archive = safe_reader.Archive(stream, name)
    left_out: list[str] = []
    value = _plain(archive.value, archive, "", left_out)
    warnings.warn(
        f"{name} holds Python objects, which are left out: {', '.join(left_out[:5]) or 'all of it'}. If you trust "
        "the checkpoint, keep them with --trust-remote-code, and load the result with weights_only=False.",
        stacklevel=2,
    )
    return value


def _plain(value: Any, archive: safe_reader.Archive, where: str, left_out: list[str]) -> Any:
    """Turn the safe reader's `value` into tensors and plain data.

    A dict loses each entry that holds an object, or a list with one in it. `left_out` collects their dotted names.
    """
    if _is_tensor(value):
        return archive.tensor(value)
    if isinstance(value, list | tuple):
        return type(value)(_plain(item, archive, where, left_out) for item in value)
    if not isinstance(value, dict):
        return None if _is_object(value) else value
    kept = {}
    for key, item in value.items():
        if _is_object(key) or (not isinstance(item, dict) and any(map(_is_object, _leaves(item)))):
            left_out.append(f"{where}{key}")
        else:
            kept[key] = _plain(item, archive, f"{where}{key}.", left_out)
    return kept


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def _is_tensor(value: object) -> bool:
    names = ("tensor_v2", "tensor_v3", "parameter")
    return isinstance(value, safe_reader.ObjectRecord) and value.name.removeprefix("torch._utils._rebuild_") in names


def _is_object(value: object) -> bool:
    return (isinstance(value, safe_reader.ObjectRecord) or callable(value)) and not _is_tensor(value)
