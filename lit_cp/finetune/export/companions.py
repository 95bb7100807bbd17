"""The files that go with a model's weights: its tokenizer, its generation config and its processor's files."""

import json
import tempfile
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import GenerationConfig, PreTrainedConfig

from lit_cp.checkpoint.safe_reader import plain_name
from lit_cp.compat.transformers_compat import DERIVED_FROM_CONFIG
from lit_cp.finetune.pretrained import load_tokenizer

Files = dict[str, bytes]  # by their paths in a model's folder

KEY = "model_files"  # in a checkpoint: the result of `of_model`, by the model's attribute name
GENERATION, TEMPLATE, PROCESSOR_TEMPLATE = "generation_config.json", "chat_template.jinja", "chat_template.json"
_PATTERNS = [GENERATION, PROCESSOR_TEMPLATE, "*processor_config.json", "audio_tokenizer_config.json", "*processing*.py"]


def of_model(name: str, revision: str | None) -> Files | None:
    """Read the generation config and the processor's files of a folder or hub model, or None if it is out of reach."""
    folder = Path(name).expanduser()
    try:
        if not folder.is_dir():
            folder = Path(snapshot_download(name, revision=revision, allow_patterns=_PATTERNS))
        return {path.name: path.read_bytes() for pattern in _PATTERNS for path in folder.glob(pattern)}
    except (OSError, ValueError):
        return None


def for_export(
    saved: Mapping[str, Any],
    name: str,
    facts: Mapping[str, Any],
    config: PreTrainedConfig,
    tokenizer: str | None,
    trust_remote_code: bool,
) -> Files:
    """Gather the files to write beside the weights of the model `name` in the checkpoint `saved`.

    `facts` is the checkpoint's description of that model. What the checkpoint does not hold is taken from the base
    model.
    """
    base, revision = facts["name_or_path"], facts.get("revision")
    files = saved.get(KEY, {}).get(name.partition(".")[0])
    if files is None and base and (files := of_model(base, revision)) is None:
        warnings.warn(
            f"The base model {base} cannot be reached, so the export lacks what only its generation config and its "
            "processor's files hold. Copy them in, or put the model back and export again.",
            stacklevel=2,
        )
    files = dict(files or {})
    data = _datamodule_state(saved)
    if tokenizer is not None:
        files |= _tokenizer_files(tokenizer, None, trust_remote_code)
    else:
        files |= data.get("tokenizer_files") or _base_tokenizer_files(base, revision, trust_remote_code)
    if data.get("chat_template") and tokenizer is None:
        files[TEMPLATE] = data["chat_template"].encode()
        files.pop(PROCESSOR_TEMPLATE, None)  # a processor would prefer it
    if facts["generation_config"]:
        generation = _generation_config(json.loads(facts["generation_config"]), files.get(GENERATION), config)
        if data:
            _add_stop_tokens(generation, data, files)
        generation.pop(DERIVED_FROM_CONFIG, None)  # or transformers may derive it from the config again
        files[GENERATION] = json.dumps(generation, indent=2, sort_keys=True).encode() + b"\n"
    return files


def write(files: Files, folder: Path) -> None:
    """Write `files` beside the weights and their config. A name that leaves `folder` or replaces those is refused."""
    (folder / GENERATION).unlink(missing_ok=True)
    for name, contents in files.items():
        try:
            path = folder.joinpath(*map(plain_name, name.split("/")))
            if path.exists() or path.suffix in (".safetensors", ".bin"):
                raise ValueError("the model's own files are not taken from there")
        except ValueError as error:
            raise ValueError(
                f"The checkpoint stores a file named {name!r}, which is not safe to write: {error}. Nothing was "
                "exported. Take the checkpoint from a source that you trust."
            ) from error
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents)


def _datamodule_state(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Find what `TextData.state_dict` stored, by its keys: Lightning files it under the name of the subclass."""
    for value in saved.values():
        if isinstance(value, dict) and value.keys() & {"tokenizer_files", "stop_tokens"}:
            return value
    return {}


def _add_stop_tokens(generation: dict[str, Any], data: Mapping[str, Any], files: Files) -> None:
    """Add the tokens that ended turns in training to `eos_token_id`, or generation would run on past them."""
    stops = generation.get("eos_token_id")
    if not isinstance(stops, list):
        stops = [] if stops is None else [stops]
    trained = data["stop_tokens"] if "stop_tokens" in data else _unrecorded_stops(files, stops)
    if new := [token for token in trained if token not in stops]:
        generation["eos_token_id"] = [*stops, *new]


def _generation_config(trained: dict[str, Any], file: bytes | None, config: PreTrainedConfig) -> dict[str, Any]:
    """Merge the trained model's generation config with the base model's `file`.

    A model that was built from its config has never read the file, so only what a program set on it overrides the file.
    """
    if file is None or not trained.get(DERIVED_FROM_CONFIG):
        return trained
    derived = json.loads(GenerationConfig.from_model_config(config).to_json_string())
    return json.loads(file) | {name: value for name, value in trained.items() if value != derived.get(name)}


def _unrecorded_stops(files: Files, stops: list[int]) -> list[int]:
    """Infer the stop token for a format 1 checkpoint, which stores none: EOS, if the template writes it."""
    if TEMPLATE not in files or "tokenizer.json" not in files:
        return []
    template = files[TEMPLATE].decode()
    ids = {token["content"]: token["id"] for token in json.loads(files["tokenizer.json"])["added_tokens"]}
    end = json.loads(files["tokenizer_config.json"]).get("eos_token")
    if isinstance(end, str) and end in ids and ("eos_token" in template or end in template):
        return [ids[end]]
    if not any(text in template for text, token in ids.items() if token in stops):
        warnings.warn(
            "This checkpoint does not record which token ends a turn, and its chat template writes none of those that "
            f"stop generation. If it was trained on chats, add that token to eos_token_id in {GENERATION}.",
            stacklevel=2,
        )
    return []


def _base_tokenizer_files(base: str, revision: str | None, trust_remote_code: bool) -> Files:
    """Return the base model's tokenizer files, or warn and return none."""
    if base:
        with suppress(OSError, ValueError):
            return _tokenizer_files(base, revision, trust_remote_code)
    warnings.warn("The export has no tokenizer, since the checkpoint names none. Give --tokenizer.", stacklevel=2)
    return {}


def _tokenizer_files(name: str, revision: str | None, trust_remote_code: bool) -> Files:
    with tempfile.TemporaryDirectory() as folder:
        load_tokenizer(name, trust_remote_code, revision=revision).save_pretrained(folder)
        return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
