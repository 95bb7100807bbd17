"""Configs and tokenizers, by hub id or folder. With no name they are the built-in ones, which need no download."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    PreTrainedTokenizerFast,
)

END_OF_TEXT = "<|endoftext|>"


def load_config(
    name: str | None,
    overrides: dict[str, Any] | None = None,
    trust_remote_code: bool = False,
    *,
    revision: str | None = None,
) -> Any:
    """`overrides` replace the config's values; one that is a dict, such as rope_parameters, is merged into it."""
    if name is None:
        config = LlamaConfig(
            vocab_size=257, hidden_size=128, intermediate_size=384, num_hidden_layers=2, num_attention_heads=4,
            num_key_value_heads=2, max_position_embeddings=2**20, bos_token_id=None, eos_token_id=256,
            tie_word_embeddings=True,
        )  # fmt: skip
    else:
        _require_model(name)
        try:
            config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code, revision=revision)
        except ValueError as error:  # an unknown model type, or code that is not trusted
            raise ValueError(f"Cannot load {name}: {error}") from error
    text = config.get_text_config()
    for key, value in (overrides or {}).items():
        if not hasattr(text, key):
            raise ValueError(f"A {text.model_type} config has no setting {key!r}. Check the name in model.overrides.")
        old = getattr(text, key)
        setattr(text, key, old | value if isinstance(old, dict) and isinstance(value, dict) else value)
    if "num_hidden_layers" in (overrides or {}) and text.__dict__.get("layer_types"):
        text.layer_types = text.layer_types[: text.num_hidden_layers]
    return config


def build_model(
    name: str | None, config: Any, lora: dict[str, Any] | None, trust_remote_code: bool, in_shards: bool
) -> Any:
    """The model to train. With `in_shards` its weights are left for the strategy to read."""
    if name is None:
        model = AutoModelForCausalLM.from_config(config)
    elif in_shards:
        model = empty_model(config, trust_remote_code)
    else:
        model = AutoModelForCausalLM.from_pretrained(
            name, config=config, dtype=torch.float32, trust_remote_code=trust_remote_code
        )
    if lora is None:
        return model
    from peft import LoraConfig, get_peft_model

    defaults = {"task_type": "CAUSAL_LM", "r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
    return get_peft_model(model, LoraConfig(**defaults | lora))


def empty_model(config: Any, trust_remote_code: bool = False) -> Any:
    """On the meta device, in fp32. Under a strategy each rank then reads only its own shards of the weights."""
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not getattr(config, "auto_map", None):
        raise ValueError(
            f"Model type {config.model_type!r} is not a causal language model, and only those are sharded."
        )
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=trust_remote_code)


def load_tokenizer(name: str | None, trust_remote_code: bool = False, *, revision: str | None = None) -> Any:
    if name is None:
        return byte_tokenizer()
    _require_model(name)
    if Path(name).is_dir() and not any(any(Path(name).glob(pattern)) for pattern in ("tokenizer*", "vocab*")):
        raise ValueError(f"{name} holds no tokenizer. Save one there with tokenizer.save_pretrained.")
    return AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, revision=revision)


def byte_tokenizer() -> Any:
    """One token a byte of UTF-8, and one that ends a document."""
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END_OF_TEXT)


def _require_model(name: str) -> None:
    path = Path(name)
    looks_local = path.is_absolute() or name.startswith((".", "~")) or len(path.parts) > 2
    if path.is_dir() and not (path / "config.json").exists():
        raise ValueError(
            f"{name} has no config.json. Give a hub id, or a folder from save_pretrained or `lit-cp export`."
        )
    if looks_local and not path.exists():
        raise ValueError(
            f"There is no model folder at {name}. Give a folder that exists, or a hub id such as org/model."
        )
