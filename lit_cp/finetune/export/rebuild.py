"""Rebuild a model from a checkpoint's description, which chooses only among transformers' and peft's own classes."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lit_cp.checkpoint.safe_reader import plain_name

if TYPE_CHECKING:
    from peft import PeftModel

# How the base model's files were stored, which is not how an export's are.
_STALE = {"quantization_config", "transformers_weights"}
# Settings that name a module to import, or a kernel to fetch from the hub.
_NAMES_CODE = ("attn_implementation", "experts_implementation", "megatron_config", "megatron_core")


def rebuild(
    facts: Mapping[str, Any], weights: Mapping[str, Tensor], trust_remote_code: bool
) -> tuple[PreTrainedModel, "PeftModel | None"]:
    """Return the model with `weights` loaded, and peft's wrapper if it has adapters.

    `facts` is the checkpoint's description of the model. Weights that are missing, left over or of another shape are
    refused. None are tied, so that an adapter on the embedding or the head merges into that one alone.
    """
    model = _empty_model(facts, trust_remote_code)
    wrapped = _with_adapters(model, facts["adapters"], facts.get("revision"))
    expected = model.state_dict()
    faults = [f"it lacks {name}" for name in sorted(expected.keys() - weights.keys())]
    for name, weight in weights.items():
        if name not in expected or expected[name].shape != weight.shape:
            faults.append(f"the model has no place for its {name} of shape {tuple(weight.shape)}")
    if faults:
        raise ValueError(
            f"The checkpoint does not fit the {facts['class']} that its config describes, so it cannot be exported "
            f"whole: {'; '.join(faults[:3])}. Load it in the program that trained it."
        )
    model.load_state_dict(weights, assign=True)
    return model, wrapped


def merged(model: PreTrainedModel, wrapped: "PeftModel | None") -> PreTrainedModel:
    """Merge any adapters into the model. Weights are tied again, here and in the config, only if still equal."""
    pairs = model.get_expanded_tied_weights_keys(all_submodels=True)
    configs = [part.config for part in model.modules() if isinstance(part, PreTrainedModel)]
    tying = [config for config in configs if getattr(config, "tie_word_embeddings", False)]
    for config in tying:
        config.tie_word_embeddings = False
    if wrapped is not None:
        model = wrapped.merge_and_unload()
    weights = model.state_dict()
    if all(torch.equal(weights[a], weights[b]) for a, b in pairs.items()):
        for config in tying:
            config.tie_word_embeddings = True
        model.tie_weights()
    return model


def composite_config(model: PreTrainedModel) -> PreTrainedConfig | None:
    """Return a config around the model's own, if AutoModelForCausalLM knows it only as a part of that, as mllama."""
    if type(model.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return None
    for model_type, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        kind = transformers.CONFIG_MAPPING[model_type] if name == type(model).__name__ else None
        if kind is not None and kind.sub_configs.get("text_config") is type(model.config):
            return kind(text_config=model.config, architectures=[name], dtype=model.dtype)
    return None


def _empty_model(facts: Mapping[str, Any], trust_remote_code: bool) -> PreTrainedModel:
    """Build the model on the meta device, from its stored class name and config."""
    settings = _settings(facts["config"])
    kind: Any = None if facts.get("own_code") else getattr(transformers, facts["class"], None)
    with torch.device("meta"):
        if PreTrainedModel in getattr(kind, "__mro__", ()) and kind.config_class is not None:
            # A family may use another's model class, and its own config class decides how its keys are saved.
            known = settings.get("model_type") in transformers.CONFIG_MAPPING
            config_class = transformers.CONFIG_MAPPING[settings["model_type"]] if known else kind.config_class
            model = kind(config_class.from_dict(settings))
        elif trust_remote_code:
            config = transformers.AutoConfig.from_pretrained(
                facts["name_or_path"], trust_remote_code=True, revision=facts.get("revision")
            )
            model = transformers.AutoModelForCausalLM.from_config(
                config.from_dict(settings, name_or_path=facts["name_or_path"]), trust_remote_code=True
            )
        else:
            raise ValueError(
                f"{facts['class']} is not part of transformers. To run its own code, pass --trust-remote-code."
            )
    model.name_or_path = facts["name_or_path"]
    model.generation_config = transformers.GenerationConfig()  # the real one is among the companions
    return model


def _with_adapters(model: PreTrainedModel, adapters: Mapping[str, str], revision: str | None) -> "PeftModel | None":
    """Add empty adapters to `model` in place, from their stored configs. Return peft's wrapper, or None."""
    wrapped = None
    for name, text in adapters.items():
        import peft

        plain_name(name)  # peft saves an adapter in a folder of its name
        config = peft.PeftConfig.from_peft_type(**_settings(text))
        config.revision = config.revision or revision  # or peft would put it on the base model's main branch
        if wrapped is None:
            wrapped = peft.get_peft_model(model, config, name, low_cpu_mem_usage=True)
        else:
            wrapped.add_adapter(name, config, low_cpu_mem_usage=True)
    return wrapped


def _settings(text: str) -> dict[str, Any]:
    """Parse a stored config, without the settings at any depth that name code or describe the base model's files."""

    def decode(found: dict[str, Any]) -> dict[str, Any] | float:
        if found.keys() == {"__float__"}:  # how transformers writes infinity
            return float(found["__float__"])
        unwanted = _STALE | {name for name in found if any(word in name for word in _NAMES_CODE)}
        return {name: value for name, value in found.items() if name not in unwanted}

    return json.loads(text, object_hook=decode)
