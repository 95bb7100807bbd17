"""From a checkpoint to a folder that plain `from_pretrained` loads, in one process."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import transformers

from lit_cp.finetune.pretrained import load_tokenizer
from lit_cp.strategy import checkpoint_files
from lit_cp.strategy.checkpoint_state import placeholders, read_meta


def export(
    source: Path,
    out: Path,
    *,
    adapter: bool = False,
    dtype: torch.dtype | None = None,
    module: str | None = None,
    tokenizer: str | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """`source` is a checkpoint, or a folder whose newest complete checkpoint is taken. Returns that checkpoint."""
    if any((out / name).exists() for name in ("config.json", "adapter_config.json")) or out.is_file():
        raise ValueError(f"{out} already holds a model, or is a file. Remove it, or export to another folder.")
    path = _checkpoint(source)
    meta = read_meta(path)
    prefix, facts = _choose_model(meta.get("lit_cp", {}).get("models", {}), module, path)
    if adapter and not facts["adapters"]:
        raise ValueError(f"{path} was not trained with LoRA, so there is no adapter. Leave out --adapter.")

    model = _rebuild(facts, trust_remote_code)
    wrapped = _with_adapters(model, facts["adapters"])
    weights = _read_weights(path, meta, f"{prefix}." if prefix else "")
    if missing := sorted(model.state_dict().keys() - weights.keys()):
        raise ValueError(f"{path} lacks weights of the model, such as {missing[:3]}, so it cannot be exported whole.")
    model.load_state_dict(weights, assign=True)
    model.tie_weights()
    if adapter:
        wrapped.to(dtype).save_pretrained(out)
    else:
        if facts["adapters"]:
            model = _merged(wrapped, model)
        model.to(dtype).save_pretrained(out)
    _write_tokenizer(meta, tokenizer, facts["name_or_path"], out, trust_remote_code)
    return path


def _checkpoint(source: Path) -> Path:
    if source.is_dir() and not any(
        (source / name).exists() for name in (checkpoint_files.META, checkpoint_files.MANIFEST)
    ):
        newest = checkpoint_files.newest([source])
        if newest is None:
            raise ValueError(f"There is no complete checkpoint under {source}. Give a run's folder, or a .ckpt in it.")
        source = newest
    return checkpoint_files.complete(source)


def _choose_model(models: dict[str, Any], name: str | None, path: Path) -> tuple[str, dict[str, Any]]:
    if not models:
        raise ValueError(
            f"{path} describes no Hugging Face model. Only those saved under a lit_cp strategy are exported."
        )
    trained = [key for key, facts in models.items() if facts["trained"]] or list(models)
    chosen = trained if name is None else [key for key in models if key == name or key.startswith(f"{name}.")]
    if len(chosen) != 1:
        raise ValueError(f"{path} holds the models {list(models)}. Name one with --module.")
    return chosen[0], models[chosen[0]]


def _rebuild(facts: dict[str, Any], trust_remote_code: bool) -> Any:
    """On the meta device."""
    settings, kind = json.loads(facts["config"], object_hook=_infinity), getattr(transformers, facts["class"], None)
    with torch.device("meta"):
        if kind is not None and kind.config_class is not None:
            # A family may use another's model class, and its own config class decides how its keys are saved.
            known = settings.get("model_type") in transformers.CONFIG_MAPPING
            config_class = transformers.CONFIG_MAPPING[settings["model_type"]] if known else kind.config_class
            model = kind(config_class.from_dict(settings))
        elif trust_remote_code:
            config = transformers.AutoConfig.from_pretrained(facts["name_or_path"], trust_remote_code=True)
            model = transformers.AutoModelForCausalLM.from_config(config.from_dict(settings), trust_remote_code=True)
        else:
            raise ValueError(
                f"{facts['class']} is not part of transformers. To run its own code, pass --trust-remote-code."
            )
    model.name_or_path = facts["name_or_path"]
    if facts["generation_config"]:
        model.generation_config = transformers.GenerationConfig.from_dict(json.loads(facts["generation_config"]))
    return model


def _infinity(found: dict[str, Any]) -> dict[str, Any] | float:
    """transformers writes a float that JSON lacks as an object."""
    return float(found["__float__"]) if found.keys() == {"__float__"} else found


def _with_adapters(model: Any, adapters: dict[str, str]) -> Any:
    wrapped = None
    for name, settings in adapters.items():
        import peft

        config = peft.PeftConfig.from_peft_type(**json.loads(settings))
        if wrapped is None:
            wrapped = peft.get_peft_model(model, config, name, low_cpu_mem_usage=True)
        else:
            wrapped.add_adapter(name, config, low_cpu_mem_usage=True)
    return wrapped


def _merged(wrapped: Any, model: Any) -> Any:
    """An adapter on the head or on the embeddings changes only that one, so they can no longer share a weight."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    if model.config.get_text_config().tie_word_embeddings and any(hasattr(end, "base_layer") for end in ends):
        head = getattr(ends[1], "base_layer", ends[1])
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return wrapped.merge_and_unload()


def _read_weights(path: Path, meta: dict[str, Any], prefix: str) -> dict[str, torch.Tensor]:
    """The model's alone: optimizer state and other modules are not read."""
    (key,) = meta["lit_cp"]["weights"]
    stored = placeholders(path, key) if path.is_dir() else meta[key]
    weights = {name: value for name, value in stored.items() if name.startswith(prefix)}
    if path.is_dir():
        with warnings.catch_warnings(action="ignore"):  # that there is no process group
            dcp.load({key: weights}, checkpoint_id=path, no_dist=True)
    return {name.removeprefix(prefix): value for name, value in weights.items()}


def _write_tokenizer(
    meta: dict[str, Any], given: str | None, base_model: str, out: Path, trust_remote_code: bool
) -> None:
    files = next((x["tokenizer_files"] for x in meta.values() if isinstance(x, dict) and "tokenizer_files" in x), None)
    if given is not None:
        load_tokenizer(given, trust_remote_code).save_pretrained(out)
    elif files is not None:
        for name, contents in files.items():
            (out / name).parent.mkdir(exist_ok=True)
            (out / name).write_bytes(contents)
    else:
        try:
            load_tokenizer(base_model, trust_remote_code).save_pretrained(out)
        except (OSError, ValueError):
            warnings.warn(
                "The export has no tokenizer, since the checkpoint names none. Give --tokenizer.", stacklevel=2
            )
