"""Export: from a checkpoint to a folder that plain `from_pretrained` loads, in one process.

The checkpoint may come from a stranger, so it is read without unpickling any object, and unless `trust_remote_code` is
set it chooses only among transformers' and peft's own classes. `rebuild.py` makes the model from its stored config and
weights, `companions.py` gathers the files that go beside them, and `staging.py` writes all or nothing.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lit_cp.checkpoint import convert, finding, safe_reader
from lit_cp.checkpoint.location import Location, PathOrUrl
from lit_cp.checkpoint.manifest import MANIFEST, META, Checkpoint
from lit_cp.checkpoint.streams import Files
from lit_cp.finetune.export import companions
from lit_cp.finetune.export.rebuild import composite_config, merged, rebuild
from lit_cp.finetune.export.staging import new_folder, require_no_model


def export(
    source: PathOrUrl,
    out: PathOrUrl,
    *,
    adapter: bool = False,
    dtype: torch.dtype | None = None,
    module: str | None = None,
    tokenizer: str | None = None,
    trust_remote_code: bool = False,
) -> Path | str:
    """Write a checkpoint's Hugging Face model to the local folder `out`, and return the checkpoint's path or URL.

    Args:
        source: a checkpoint, or a folder whose newest complete checkpoint is taken. It may be an fsspec URL.
        out: a local folder that holds no model yet.
        adapter: write LoRA as a peft adapter. By default it is merged into the weights.
        dtype: of the weights. By default the checkpoint's.
        module: the model's attribute name, if the LightningModule trained several.
        tokenizer: a hub id or folder, in place of the tokenizer used in training.
        trust_remote_code: run the base model's own code, if its class is not part of transformers.
    """
    target = Location.of(out)
    if not target.is_local:
        raise ValueError(
            f"{out} is a URL, where an export cannot be all or nothing. Export to a folder, and upload it."
        )
    require_no_model(Path(target.url))
    checkpoint = _find(Location.of(source))
    with checkpoint.meta.open() as stream:
        archive = safe_reader.Archive(stream, checkpoint.meta)
        name, facts = _choose_model(archive.value.get("lit_cp", {}).get("models", {}), module, checkpoint)
        if adapter and not facts["adapters"]:
            raise ValueError(
                f"{checkpoint.path} was not trained with LoRA, so there is no adapter. Leave out --adapter."
            )
        weights = _read_weights(checkpoint, archive, f"{name}." if name else "")
    model, wrapped = rebuild(facts, weights, trust_remote_code)
    del weights
    files = companions.for_export(archive.value, name, facts, model.config, tokenizer, trust_remote_code)
    result = wrapped if wrapped is not None and adapter else merged(model, wrapped)
    with new_folder(Path(target.url)) as folder:
        result.to(dtype).save_pretrained(folder)
        if not adapter and (outer := composite_config(result)) is not None:
            outer.save_pretrained(folder)
        companions.write(files, folder)
    return Path(checkpoint.path.url) if checkpoint.path.is_local else checkpoint.path.url


def export_lightning(source: PathOrUrl, out: PathOrUrl, *, trust_remote_code: bool = False) -> Path | str:
    """Write one file for `load_from_checkpoint`, as one device would have. Returns the checkpoint's path or URL."""
    target = Location.of(out)
    if not target.is_local or target.exists():
        raise ValueError(f"{out} already exists, or is a URL. Name a new file, such as model.ckpt.")
    checkpoint, file = _find(Location.of(source)), Path(target.url)
    contents = convert.as_one_file(checkpoint, trust_remote_code)
    with new_folder(file.parent) as folder, Files(Location.of(folder)).create_stream(file.name, "wb") as stream:
        torch.save(contents, stream)
    return Path(checkpoint.path.url) if checkpoint.path.is_local else checkpoint.path.url


def _find(source: Location) -> Checkpoint:
    """Return the checkpoint at `source`, or the newest complete one under it."""
    if not source.is_dir() or not source.listing().keys().isdisjoint((META, MANIFEST)):
        return finding.at(source)
    if (newest := finding.newest([source])) is None:
        raise ValueError(f"There is no complete checkpoint under {source}. Give a run's folder, or a .ckpt in it.")
    return newest


def _choose_model(models: Mapping[str, Any], name: str | None, checkpoint: Checkpoint) -> tuple[str, dict[str, Any]]:
    """Return the attribute name and the stored description of the model `name`, or else of the one that was trained."""
    if not models:
        raise ValueError(
            f"{checkpoint.path} describes no Hugging Face model. Only those saved under a lit_cp strategy are exported."
        )
    trained = [key for key, facts in models.items() if facts["trained"]] or list(models)
    chosen = trained if name is None else [key for key in models if key == name or key.startswith(f"{name}.")]
    if len(chosen) != 1:
        raise ValueError(f"{checkpoint.path} holds the models {list(models)}. Name one with --module.")
    return chosen[0], models[chosen[0]]


def _read_weights(checkpoint: Checkpoint, archive: safe_reader.Archive, prefix: str) -> dict[str, Tensor]:
    """Read the whole tensors under `prefix`. Optimizer state and other modules are not read."""
    (key,) = archive.value["lit_cp"]["weights"]
    if not checkpoint.sharded:
        records = {name: record for name, record in archive.value[key].items() if name.startswith(prefix)}
        return {name.removeprefix(prefix): archive.tensor(record) for name, record in records.items()}
    return {
        name.removeprefix(prefix): safe_reader.assemble(checkpoint.contents, entry)
        for (top, name, *_), entry in safe_reader.read_index(checkpoint.contents).items()
        if top == key and name.startswith(prefix) and entry.shape is not None
    }
