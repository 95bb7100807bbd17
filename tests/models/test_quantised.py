"""FP8 and MXFP4 checkpoints train from the values that they stand for. Other methods are refused by name."""

import json
import shutil
from functools import partial

import pytest
import torch
import transformers
from torch.utils.data import DataLoader
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from lit_cp.finetune.export import export
from lit_cp.finetune.pretrained import empty_model, load_config
from tests import ranks
from tests.cli.commands import call
from tests.models.loaded import UNCHECKED, assert_loads_as, named, pretrained, rewrite, save, set_up
from tests.training import Module, samples, trainer

EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 24}


def declare(folder, **settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


def quantised_twins(tmp_path, family, changes, quantise, **settings):
    """A quantised folder, and the model that it stands for. `quantise` gives a tensor's parts and their value."""
    plain = save(tmp_path / "plain", family, **changes)
    coded, parts = shutil.copytree(plain, tmp_path / "coded"), {}

    def round_off(stored):
        for key, x in stored.items():
            made, stored[key] = quantise(key, x) or ({key: x}, x)
            parts.update(made)

    rewrite(plain, round_off)
    rewrite(coded, lambda stored: (stored.clear(), stored.update(parts)))
    return declare(coded, **settings), pretrained(plain)


def fp8(key, x, block, suffix="_scale_inv"):
    if "proj" not in key:
        return None
    rows, columns = block or x.shape
    codes, values = torch.empty_like(x, dtype=torch.float8_e4m3fn), torch.empty_like(x)
    scales = torch.empty(-(-len(x) // rows), -(-x.shape[1] // columns))
    for i, j in torch.cartesian_prod(*map(torch.arange, scales.shape)).tolist():
        at = slice(i * rows, (i + 1) * rows), slice(j * columns, (j + 1) * columns)
        scales[i, j] = x[at].abs().max() / 448
        codes[at] = (x[at] / scales[i, j]).clamp(-448, 448).to(codes.dtype)
        values[at] = codes[at].float() * scales[i, j]
    return {key: codes, key + suffix: scales if block else scales[0, 0]}, values


def fp8_twins(tmp_path, block=(16, 20), **form):
    quantise = partial(fp8, block=block, **form)
    return quantised_twins(tmp_path, "qwen3_moe", EXPERTS, quantise, quant_method="fp8", weight_block_size=block)


def mxfp4(key, x):
    if not key.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return None
    experts, inputs, outputs = x.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(119, 124, blocks.shape[:-1], dtype=torch.uint8)
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu().contiguous()
    return {f"{key}_blocks": blocks, f"{key}_scales": scales}, values


def mxfp4_twins(tmp_path):
    changes = {"num_local_experts": 2, "num_experts_per_tok": 2, "intermediate_size": 96}
    return quantised_twins(tmp_path, "gpt_oss", changes, mxfp4, quant_method="mxfp4")


FORMS = {
    "fp8 in blocks, the last of them short": fp8_twins,
    "fp8 with a scale a tensor": partial(fp8_twins, block=None, suffix="_scale"),
    "mxfp4": mxfp4_twins,
}


@pytest.mark.parametrize("form", FORMS)
def test_weights_are_dequantised_in_shards_and_under_other_strategies(tmp_path, form):
    folder, expected = FORMS[form](tmp_path)
    assert "left over" not in ranks.run(3, assert_loads_as, expected, partial(named, folder))[0]
    whole = named(folder, in_shards=False)
    torch.testing.assert_close(whole.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert not hasattr(whole.config, "quantization_config")


def check_two_models_of_one_config(folder, expected):
    config = transformers.AutoConfig.from_pretrained(folder)
    for _ in range(2):
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)
        assert_loads_as(expected, lambda model=model: model)


def test_two_models_that_share_a_config_are_both_dequantised(tmp_path):
    ranks.run(2, check_two_models_of_one_config, *fp8_twins(tmp_path))


def save_checkpoint(folder, path):
    job = trainer(UNCHECKED, limit_train_batches=0)
    job.fit(Module(partial(named, folder)), DataLoader(samples(2)))
    job.save_checkpoint(path)


@pytest.mark.filterwarnings("ignore:The export has no tokenizer")
def test_an_export_is_plain_and_says_so(tmp_path):
    folder, expected = fp8_twins(tmp_path)
    ranks.run(2, save_checkpoint, folder, tmp_path / "run.ckpt")
    export(tmp_path / "run.ckpt", tmp_path / "out")
    assert "quantization_config" not in (tmp_path / "out" / "config.json").read_text()
    torch.testing.assert_close(pretrained(tmp_path / "out").state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_codes_without_their_scales_are_refused(tmp_path):
    folder, _ = fp8_twins(tmp_path)
    rewrite(folder, lambda stored: stored.pop("model.layers.1.mlp.experts.0.up_proj.weight_scale_inv"))
    with pytest.raises(ValueError, match=r"experts.0.up_proj.weight as torch.float8_e4m3fn, with no scales"):
        named(folder, in_shards=False)


@pytest.mark.parametrize("method", ["gptq", "awq", "compressed-tensors", "bitsandbytes"])
def test_other_methods_are_refused_by_name(tmp_path, method):
    declare(save(tmp_path), **{"load_in_4bit": True} if method == "bitsandbytes" else {"quant_method": method})
    with pytest.raises(ValueError, match=f"quantised with {method}"):
        empty_model(transformers.AutoConfig.from_pretrained(tmp_path))
    for command in ("check", "estimate"):
        assert f"quantised with {method}" in call(command, tmp_path)[1]
    load_config(str(tmp_path), {"quantization_config": None})


def check_refusal(folder):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    with pytest.raises(ValueError, match="quantised with gptq"):
        set_up(lambda: model)


def test_the_strategy_refuses_them_in_a_model_of_the_users(tmp_path):
    ranks.run(2, check_refusal, declare(save(tmp_path), quant_method="gptq"))
