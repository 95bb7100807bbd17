"""Checkpoints of a LoRA run that the release of format 2 wrote still resume and export."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel

from tests import ranks
from tests.cli.commands import call, column, fit_on_this_rank

STORED = Path(__file__).parents[1] / "format2"
LORA_SCALE = 6 / 2  # the config's lora_alpha over its r


def resume_in_a_copy(folder, name):
    """The checkpoints name their base model and their data by relative paths."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return fit_on_this_rank(["--config=config.yaml", f"--ckpt_path={name}.ckpt", "--trainer.default_root_dir=run"])


@pytest.mark.parametrize(("name", "size"), [("shards", 2), ("one-file", 1)])
def test_it_resumes_inside_its_epoch_with_the_losses_that_its_release_reached(tmp_path, name, size):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    printed, status = ranks.run(size, resume_in_a_copy, tmp_path, name)[0]
    assert status == 0 and "resuming at step 2" in printed
    assert column(tmp_path / "run") == pytest.approx(json.loads((STORED / "losses.json").read_text())[2:], abs=1e-5)


def merged_by_hand():
    """The base model's files, plus the product of each adapter that torch reads in the checkpoint."""
    weights = transformers.AutoModelForCausalLM.from_pretrained(STORED / "base").state_dict()
    stored = torch.load(STORED / "one-file.ckpt", weights_only=False)["state_dict"]
    adapted = [name for name in weights if name.endswith("_proj.weight")]
    for name in adapted:
        (a,), (b,) = (
            [x for key, x in stored.items() if f"{name.removesuffix('weight')}lora_{side}" in key] for side in "AB"
        )
        assert b.any()
        weights[name] = weights[name] + LORA_SCALE * b @ a
    assert len(adapted) == 7
    return weights


@pytest.mark.parametrize("name", ["shards", "one-file"])
def test_it_exports_merged_without_its_base_model_and_as_an_adapter_for_it(tmp_path, monkeypatch, name):
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert call("export", STORED / f"{name}.ckpt", tmp_path / "merged")[1] == 0
    monkeypatch.chdir(STORED)
    assert call("export", STORED / f"{name}.ckpt", tmp_path / "adapter", "--adapter")[1] == 0
    adapted = PeftModel.from_pretrained(load(STORED / "base"), tmp_path / "adapter").merge_and_unload()
    for model in (load(tmp_path / "merged"), adapted):
        torch.testing.assert_close(model.state_dict(), merged_by_hand())
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template
