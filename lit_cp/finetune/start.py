"""What `model.name` stands for: a model, an adapter on its base model, or the model in a run's checkpoint.

So one stage of training can follow another, and any of them be evaluated, with no merged export in between. An adapter
goes on training as an adapter. Its files, like a checkpoint, may come from a stranger, so neither can name code to run.
"""

import hashlib
import json
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from huggingface_hub import snapshot_download
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME, CONFIG_NAME

from lit_cp.checkpoint import finding
from lit_cp.checkpoint.location import Location
from lit_cp.checkpoint.manifest import MANIFEST, Checkpoint, Contents
from lit_cp.checkpoint.safe_reader import Reader
from lit_cp.checkpoint.settings import ModelDescription
from lit_cp.checkpoint.stored_tensor import StoredTensor
from lit_cp.compat import transformers_compat
from lit_cp.compat.transformers_compat import has_file, without_wrappers
from lit_cp.finetune import frozen
from lit_cp.finetune.export import base_model, choose_model, companions, weights_under
from lit_cp.finetune.export.rebuild import adapter_settings, stored_settings
from lit_cp.finetune.overrides import apply_overrides
from lit_cp.finetune.pretrained import has_tokenizer, load_config, looks_local
from lit_cp.parallel.fsdp import allocate
from lit_cp.parallel.modules import hf_models
from lit_cp.weights.hf.hub import once_a_node
from lit_cp.weights.hf.weight_files import Stored, stored_tensors
from lit_cp.weights.shards import Rows

if TYPE_CHECKING:
    from peft import LoraConfig

_FREE_SETTINGS = {"lora_dropout"}  # of LoRA, which may differ from those that an adapter was trained with


@dataclass(frozen=True)
class Start:
    """A plain model, by hub id or folder. The two subclasses add to it.

    Attributes:
        base: the hub id or folder whose weights are read; None for fresh ones.
        tokenizer: a folder with the tokenizer, if that is not the base's.
        adapter: the settings of the LoRA adapter that training goes on with, if there is one.
        with_tower: its weights are named for the whole of a vision-language model.
        signature: tells these weights from others on the same base.
        reference: what a run's checkpoint says of the base's weights.
    """

    base: str | None
    revision: str | None
    tokenizer: str | None = None
    adapter: dict[str, Any] | None = None
    with_tower: bool = False
    signature: str | None = None
    reference: frozen.Reference | None = None
    _other_base = "give a copy of it as --model.name"

    def config(self, overrides: Mapping[str, object] | None, trust_remote_code: bool) -> PreTrainedConfig:
        """Load the model's config."""
        return load_config(self.base, overrides, trust_remote_code, revision=self.revision)

    def require_base(self) -> None:
        """Refuse a base model's folder that is not there, for a model with an adapter."""
        if self.base is not None and looks_local(self.base) and not Path(self.base).expanduser().exists():
            raise ValueError(
                f"There is no model folder at {self.base}. LoRA needs that base model, which neither an adapter nor a "
                f"run's checkpoint holds. Restore it, or {self._other_base}."
            )

    def stored_weights(self) -> dict[str, Stored]:
        """The tensors that take the place of the base's, or add to them, by their names in the Hugging Face model."""
        return {}

    def adapter_config(self, asked: Mapping[str, object] | None) -> "LoraConfig | None":
        """Return peft's config of the adapter. `asked` is `model.lora`, which must not describe another."""
        if self.adapter is None:
            return None
        from peft import LoraConfig

        for key, value in (asked or {}).items():
            found = self.adapter.get(key)
            is_same = sorted(value) == sorted(found) if type(value) is type(found) is list else value == found
            if not is_same and key not in _FREE_SETTINGS and value != "all-linear":
                raise ValueError(
                    f"model.name holds an adapter, which goes on training, and its {key} is {found!r} where model.lora "
                    f"has {value!r}. Leave model.lora out. For a new adapter, merge that one with `lit-cp export`."
                )
        free = {key: value for key, value in (asked or {}).items() if key in _FREE_SETTINGS}
        return LoraConfig.from_peft_type(**self.adapter | free | {"inference_mode": False})

    def load_adapter(self, model: PreTrainedModel, weights: dict[str, Stored]) -> set[Tensor]:
        """Give peft's wrapper its adapter's weights, whole on each rank. Returns the parameters that were set."""
        return set()

    def __deepcopy__(self, memo: dict[int, object]) -> "Start":
        return self


@dataclass(frozen=True, kw_only=True)
class _FromAdapter(Start):
    """A folder from `lit-cp export --adapter`, or from peft's `save_pretrained`."""

    file: Path
    _other_base = f"name a copy of it as base_model_name_or_path in {ADAPTER_CONFIG_NAME}"

    def load_adapter(self, model: PreTrainedModel, weights: dict[str, Stored]) -> set[Tensor]:
        from peft import get_peft_model_state_dict

        by_key = partial(get_peft_model_state_dict, model, model.state_dict(keep_vars=True))
        needed, stored = by_key(save_embedding_layers=False), stored_tensors([str(self.file)])
        places = needed if stored.keys() <= needed.keys() else by_key(save_embedding_layers=True)
        return _fill(self.file, places, stored, needed)


@dataclass(frozen=True, kw_only=True)
class _FromCheckpoint(Start):
    """The model in a checkpoint that was saved under a lit_cp strategy."""

    checkpoint: Checkpoint
    prefix: str  # of its weights' names
    facts: ModelDescription
    outer_config: str | None  # as JSON, if only the text part of that was trained
    folder: tempfile.TemporaryDirectory[str] = field(repr=False)  # holds the tokenizer
    _other_base = "merge the run into a copy of it with `lit-cp export RUN OUT --base COPY`"

    def require_base(self) -> None:
        if self.reference is not None:  # or else the checkpoint holds every weight
            super().require_base()

    def config(self, overrides: Mapping[str, object] | None, trust_remote_code: bool) -> PreTrainedConfig:
        """The config as it was trained, with that run's overrides."""
        config = self._parsed(self.facts["config"], trust_remote_code)
        if self.outer_config and type(outer := self._parsed(self.outer_config, trust_remote_code)) is not type(config):
            part = next(key for key in outer.sub_configs if getattr(outer, key, None) is outer.get_text_config())
            setattr(outer, part, config)
            outer.tie_word_embeddings = getattr(config, "tie_word_embeddings", False)
            config = outer
        transformers_compat.set_commit(config, self.revision)
        apply_overrides(config, overrides or {})
        return config

    def _parsed(self, text: str, trust_remote_code: bool) -> PreTrainedConfig:
        settings = stored_settings(text)
        if self.facts.get("own_code") or settings.get("model_type") not in transformers.CONFIG_MAPPING:
            return super().config(None, trust_remote_code).from_dict(settings)
        return transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)

    def stored_weights(self) -> dict[str, Stored]:
        """The checkpoint's files stay open for as long as any of the result is held."""
        found = weights_under(Reader(self.checkpoint).read_allowed(), self.prefix)
        adapter = next(iter(self.facts["adapters"]), "default")
        return {
            f"{name}.".replace(f".{adapter}.", ".default.")[:-1]: Stored(tuple(x.shape), x.dtype, _reader(x))
            for name, x in found.items()
        }

    def load_adapter(self, model: PreTrainedModel, weights: dict[str, Stored]) -> set[Tensor]:
        if self.adapter is None:
            return set()
        (inner,) = hf_models(model).values()
        known = transformers_compat.plain_twin(inner).state_dict().keys()
        places = {name: x for name, x in inner.named_parameters(remove_duplicate=False)}
        places = {name: x for name, x in places.items() if without_wrappers(name) not in known}
        stored = {name: x for name, x in weights.items() if without_wrappers(name) not in known and name in places}
        return _fill(self.checkpoint.path, places, stored, places)


def _reader(x: Tensor) -> Callable[[Rows], Tensor]:
    """A plain function, which a deep copy of the model shares."""

    def read(rows: Rows) -> Tensor:
        if not isinstance(x, StoredTensor):
            return x[rows]
        region = [slice(0, size) for size in x.shape]
        return x.read_region(tuple([rows, *region[1:]] if isinstance(rows, slice) else region))

    return read


@torch.no_grad()
def _fill(
    source: object, places: Mapping[str, Tensor], stored: Mapping[str, Stored], needed: Mapping[str, Tensor]
) -> set[Tensor]:
    """Read each stored tensor into the parameter of its name, which stays the same object, so that its ties hold."""
    faults = [f"it lacks {name}" for name in needed if name not in stored]
    for name, x in stored.items():
        if name not in places or places[name].shape != x.shape:
            faults.append(f"the model has no place for its {name} of shape {x.shape}")
    if faults:
        raise ValueError(f"The adapter in {source} does not fit its base model: {'; '.join(faults[:3])}.")
    for name, x in stored.items():
        if isinstance(place := places[name], nn.Parameter) and place.is_meta:
            allocate(place, torch.device("cpu"))
        place.copy_(x.read(...))
    return {places[name] for name in stored}


def start_of(name: str | None, revision: str | None = None, *, reads_weights: bool = True) -> Start:
    """Find out what a name holds. It reads settings, and with `reads_weights` checks a checkpoint's weights."""
    if name is None:
        return Start(None, revision)
    path = Path(name).expanduser()
    has_weights = any(any(path.glob(pattern)) for pattern in ("model*.safetensors", "pytorch_model*.bin"))
    if (path / ADAPTER_CONFIG_NAME).is_file() and not has_weights:
        return _from_adapter(path)
    is_run = path.is_file() or any((path / part).exists() for part in ("checkpoints", "config.yaml", MANIFEST))
    if "://" in name or (is_run and not (path / CONFIG_NAME).exists() and not has_tokenizer(path)):
        return finding.fetch(Location.of(name), _from_checkpoint, or_newest_under=True, reads_weights=reads_weights)[1]
    if not path.exists():
        with suppress(OSError, ValueError):  # loading it as a model will name the cause
            if folder := once_a_node(name, f"adapter at {revision}", partial(_download_adapter, name, revision)):
                return _from_adapter(folder)
    return Start(name, revision)


def _download_adapter(name: str, revision: str | None, local_files_only: bool) -> Path | None:
    """Return the folder of a hub repository that holds an adapter and no model."""
    where: dict[str, Any] = {"revision": revision, "local_files_only": local_files_only}
    if has_file(name, CONFIG_NAME, **where) or not has_file(name, ADAPTER_CONFIG_NAME, **where):
        return None
    patterns = ["adapter_*", "tokenizer*", "vocab*", "merges.txt", "*_tokens*.json", "chat_template.*"]
    return Path(snapshot_download(name, allow_patterns=patterns, **where))


def _from_adapter(folder: Path) -> Start:
    settings = stored_settings((folder / ADAPTER_CONFIG_NAME).read_text(encoding="utf-8-sig"))
    file = next(filter(Path.is_file, (folder / ADAPTER_SAFE_WEIGHTS_NAME, folder / ADAPTER_WEIGHTS_NAME)), None)
    if file is None:
        raise ValueError(f"{folder} has no {ADAPTER_SAFE_WEIGHTS_NAME}. Copy or export the adapter again.")
    _require_lora(settings, folder)
    base = settings.get("base_model_name_or_path")
    if (folder / "base" / CONFIG_NAME).is_file():  # from --with-base, wherever the folder has moved
        base = str(folder / "base")
    if not base:
        raise ValueError(f"{folder / ADAPTER_CONFIG_NAME} names no base model. Set its base_model_name_or_path.")
    with file.open("rb") as stream:
        signature = hashlib.file_digest(stream, "sha256").hexdigest()[:32]
    return _FromAdapter(
        base,
        None if Path(base).exists() else settings.get("revision"),
        str(folder) if has_tokenizer(folder) else None,
        settings,
        with_tower=any(".language_model." in key for key in stored_tensors([str(file)])),
        signature=signature,
        file=file,
    )


def _from_checkpoint(checkpoint: Checkpoint) -> Start:
    with Reader(checkpoint) as reader:
        saved: Contents = reader.read_allowed()
    name, facts = choose_model(saved.get("lit_cp", {}).get("models", {}), None, checkpoint)
    adapters = [adapter_settings(text, facts.get("revision")) for text in facts["adapters"].values()]
    if len(adapters) > 1:
        raise ValueError(f"{checkpoint.path} holds several adapters. Merge them with `lit-cp export`, and name that.")
    for settings in adapters:
        _require_lora(settings, checkpoint.path)
    folder = tempfile.TemporaryDirectory()
    files = companions.datamodule_state(saved).get("tokenizer_files")
    described = json.loads(facts.get("tokenizer") or "{}")
    if not files and described:
        base = base_model.BaseModel(facts["name_or_path"], facts.get("revision"))
        files = companions.tokenizers.as_trained(facts, PreTrainedConfig(), base, trust_remote_code=False)
    companions.write(files or {}, Path(folder.name))
    record = saved.get(base_model.KEY, {}).get(name.partition(".")[0])
    return _FromCheckpoint(
        frozen.find_base(saved, facts["name_or_path"]) or None,
        facts.get("revision"),
        folder.name if files else None,
        adapters[0] if adapters else None,
        with_tower=facts["class"] in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
        signature=f"step {checkpoint.step}, {checkpoint.signature}",
        reference=saved.get(frozen.KEY),
        checkpoint=checkpoint,
        prefix=f"{name}." if name else "",
        facts=facts,
        outer_config=record and record["overridden"],
        folder=folder,
    )


def _require_lora(settings: Mapping[str, object], source: object) -> None:
    if settings.get("peft_type") != "LORA":
        raise ValueError(
            f"{source} holds a {settings.get('peft_type')} adapter, and only LoRA is continued. Merge it into its base."
        )
