"""What `models/hf/private.py` takes from transformers and peft is still there, and still takes the same arguments."""

import inspect

import peft
import pytest
import torch
import transformers
from peft.tuners.lora.variants import DoraLinearVariant

from lit_cp.models.hf import private
from tests.training import tiny, with_lora

LEADING_ARGUMENTS = {
    private.get_model_conversion_mapping: "model",
    private.rename_source_key: "source_key weight_renamings weight_converters base_model_prefix meta_state_dict",
    private.dot_natural_key: "s",
    private.extract_commit_hash: "resolved_file commit_hash",
    private.load_state_dict: "checkpoint_file",
    private.WeightConverter.convert: "self layer_name model config",
    private._get_resolved_checkpoint_files: "pretrained_model_name_or_path variant gguf_file use_safetensors "
    "user_agent is_remote_code transformers_explicit_filename download_kwargs",
    transformers.PreTrainedModel._init_weights: "self module",
    peft.tuners.lora.LoraLayer.reset_lora_parameters: "self adapter_name init_lora_weights",
    DoraLinearVariant.init: "module adapter_name kwargs",
}


@pytest.mark.parametrize("function", LEADING_ARGUMENTS, ids=lambda function: function.__qualname__)
def test_signature(function):
    expected = LEADING_ARGUMENTS[function].split()
    assert list(inspect.signature(function).parameters)[: len(expected)] == expected


def test_a_commit_stays_on_the_config_and_out_of_its_file():
    config, commit = transformers.LlamaConfig(), "a" * 40
    private.set_commit(config, private.commit_in(f"/cache/models--a--b/snapshots/{commit}/config.json"))
    assert private.commit_of(config) == commit and commit not in config.to_json_string()


def test_experts_are_known_to_be_stacked_in_the_order_of_their_numbers():
    model = tiny("mixtral", num_local_experts=11)
    keys = [f"model.layers.0.block_sparse_moe.experts.{i}.w2.weight" for i in range(11)]
    (conversion,) = private.conversions(model, sorted(keys), ())
    assert (conversion.target, conversion.stacked) == ("model.layers.0.mlp.experts.down_proj", 11)
    made = conversion.apply({key: torch.full((1, 1), i) for i, key in enumerate(keys)}, model)
    assert made[conversion.target].flatten().tolist() == list(range(11))


def test_only_fixed_tables_may_be_missing_from_a_checkpoint():
    model = tiny()
    assert hasattr(model, "_keys_to_ignore_on_load_missing")
    model._keys_to_ignore_on_load_missing = ["lm_head", "model.norm"]
    model.model.norm.requires_grad_(False)
    assert private.unsaved_tables(model) == {"model.norm.weight"}


def test_pefts_wrappers_are_all_known():
    model = with_lora(tiny(), use_dora=True, modules_to_save=["lm_head"], trainable_token_indices=[3])
    inner = model.get_base_model()
    assert set(tiny().state_dict()) <= set(map(private.without_wrappers, inner.state_dict()))
    assert private.lora_variant(inner.model.layers[0].mlp.up_proj, "default") == "DoraLinearVariant"
