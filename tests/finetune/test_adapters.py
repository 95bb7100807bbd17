"""A LoRA run's checkpoint leaves out its base, and an adapter or a run goes on training, against plain peft."""

import contextlib
import json
import math
import shutil
from unittest import mock

import peft
import pytest
import torch
import transformers
from lightning.pytorch import Callback
from safetensors.torch import load_file, save_file

from lit_cp.checkpoint import finding
from lit_cp.checkpoint.manifest import CheckpointError
from lit_cp.finetune.data import TextData
from lit_cp.finetune.frozen import FrozenWeights, checksums, first_changed
from lit_cp.finetune.module import CausalLM
from tests import ranks
from tests.checkpoint import test_no_code
from tests.cli.commands import call, column, fit, fit_on_this_rank
from tests.finetune import seeing
from tests.finetune.reading import json_lines
from tests.finetune.test_runs import PAIRS, dpo_losses, load, saved, token_losses

TEXT = "Some words, and then some more."
QUICK = ["--model.lr=0.02", "--model.warmup_steps=0", "--model.decay_fraction=0", "--trainer.num_sanity_val_steps=0"]


def text_flags(folder):
    return [f"--data.path={json_lines(folder / 'text.jsonl', {'text': TEXT})}", "--data.seq_len=64", *QUICK]


def refusal(folder, *flags, size=1):
    messages = [m for _, m in ranks.run(size, fit_on_this_rank, [*flags, f"--trainer.default_root_dir={folder}"])]
    assert len(set(messages)) == 1 and messages[0] != 0
    return messages[0]


def size_of(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def exported(run, out, *flags):
    assert call("export", run, out, *flags)[1] == 0
    return out


@pytest.fixture(scope="module")
def sft(tmp_path_factory):
    """A folder with `base`, the run `sft` of two LoRA steps on it, and that run's `adapter`."""
    folder = tmp_path_factory.mktemp("sft")
    saved(folder / "base", intermediate_size=1024)
    fit(2, folder / "sft", *lora_flags(folder), "--trainer.max_steps=2")
    exported(folder / "sft", folder / "adapter", "--adapter")
    return folder


def lora_flags(folder, base=None):
    lora = "--model.lora={r: 2, target_modules: [q_proj, o_proj], modules_to_save: [norm]}"
    return [f"--model.name={base or folder / 'base'}", lora, *text_flags(folder)]


def with_adapter(sft):
    return peft.PeftModel.from_pretrained(load(sft / "base"), sft / "adapter")


def test_the_checkpoint_is_small_and_gives_the_trained_model_in_every_way(sft, tmp_path):
    assert size_of(sft / "sft" / "checkpoints") < (sft / "base" / "model.safetensors").stat().st_size / 3
    expected = token_losses(with_adapter(sft), TEXT)
    assert expected.mean() < token_losses(load(sft / "base"), TEXT).mean() - 0.01
    module = CausalLM.load_from_checkpoint(sft / "sft" / "checkpoints" / "last.ckpt")
    whole = exported(sft / "sft", tmp_path / "whole.ckpt", "--lightning")
    for model in (
        module.model,
        CausalLM.load_from_checkpoint(whole).model,
        load(exported(sft / "sft", tmp_path / "a")),
    ):
        torch.testing.assert_close(token_losses(model.eval(), TEXT), expected)


@pytest.mark.parametrize("tensor", [2, pytest.param(1, marks=pytest.mark.slow)])
def test_it_resumes_under_another_sharding_with_a_copy_of_its_base(sft, tmp_path, tensor):
    base = shutil.copytree(sft / "base", tmp_path / "moved")
    flags = [*lora_flags(sft, base), f"--ckpt_path={sft}/sft/checkpoints/last.ckpt", "--trainer.max_steps=3"]
    fit(tensor, tmp_path / "run", *flags, f"--trainer.strategy.tensor_parallel_size={tensor}")
    assert column(tmp_path / "run") == pytest.approx([token_losses(with_adapter(sft), TEXT).mean().item()], abs=1e-5)
    exported(tmp_path / "run", tmp_path / "out")  # which checks that sharding's checksums against the files


def test_a_base_that_has_changed_or_gone_is_named(tmp_path):
    base, run = saved(tmp_path / "base"), tmp_path / "run"
    flags = [*lora_flags(tmp_path), "--ckpt_path=last"]
    fit(1, run, *flags, "--trainer.max_steps=1")
    weights = load_file(base / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][3, 4] += 1e-4
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    assert "layers.1.mlp.up_proj.weight differs" in refusal(run, *flags, "--trainer.max_steps=2", size=2)
    assert "up_proj.weight differs" in refusal(tmp_path / "next", f"--model.name={run}", *text_flags(tmp_path))
    assert "up_proj.weight differs" in call("export", run, tmp_path / "out")[1]
    shutil.rmtree(base)
    for message in (
        refusal(run, *flags),
        refusal(tmp_path / "next", f"--model.name={run}", *text_flags(tmp_path)),
        call("export", run, tmp_path / "out")[1],
    ):
        assert str(base) in message and "base model" in message, message
    exported(run, tmp_path / "adapter", "--adapter")


@pytest.mark.slow
def test_a_changed_base_is_noticed_in_a_narrower_precision_too(tmp_path):
    """The change is in a row that the strategy's own sample of the files does not read."""
    base, run = saved(tmp_path / "base", intermediate_size=4096), tmp_path / "run"
    fit(1, run, *lora_flags(tmp_path), "--trainer.max_steps=1")
    resumed = [*lora_flags(tmp_path), f"--ckpt_path={run}/checkpoints/last.ckpt", "--trainer.max_steps=2"]
    next_stage = [f"--model.name={run}", *text_flags(tmp_path), "--trainer.max_steps=1"]
    expected = token_losses(load(exported(run, tmp_path / "merged")), TEXT).mean().item()
    for index, flags in enumerate((resumed, next_stage)):
        fit(1, tmp_path / f"same{index}", *flags, "--trainer.precision=bf16-true")
        assert column(tmp_path / f"same{index}") == pytest.approx([expected], abs=0.05)
    weights = load_file(base / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][700, 4] += 0.5
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    for flags in (resumed, next_stage):
        assert "up_proj.weight differs" in refusal(tmp_path / "other", *flags, "--trainer.precision=bf16-true")


@pytest.mark.parametrize("trained_in", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("loaded_in", [torch.float32, torch.bfloat16, torch.float16])
def test_a_base_is_checked_or_refused_in_every_pair_of_dtypes(trained_in, loaded_in):
    x = torch.randn(3, 3, generator=torch.Generator().manual_seed(0))
    frozen, checkpoint = FrozenWeights("base", None, {"x": x.to(trained_in)}), {"state_dict": {"x": x.to(trained_in)}}
    frozen.leave_out(checkpoint)
    is_comparable = {trained_in, loaded_in} != {torch.bfloat16, torch.float16}
    if is_comparable:
        frozen.require_same(checkpoint["frozen_weights"], {"x": x.to(loaded_in)})
    x[1, 1] += 0.1
    with pytest.raises(CheckpointError, match="x differs" if is_comparable else "cannot be checked"):
        frozen.require_same(checkpoint["frozen_weights"], {"x": x.to(loaded_in)})


def test_data_takes_a_runs_tokenizer_without_reading_its_weights(sft):
    with mock.patch.object(finding, "find_damage", wraps=finding.find_damage) as reads_every_file:
        data = TextData(str(sft / "text.jsonl"), tokenizer=str(sft / "sft"))
        assert data.tokenizer(TEXT) == transformers.AutoTokenizer.from_pretrained(sft / "base")(TEXT)
        assert not reads_every_file.called
        CausalLM(str(sft / "sft"))
        assert reads_every_file.called


def test_a_checksum_notices_values_that_have_only_changed_places():
    x = torch.randn(6, 6, generator=torch.Generator().manual_seed(0)).bfloat16()
    variants = [x, x.T, x.flip(0), x.roll(1, 1), -x, x[0], x[0].flip(0), x[0, 0], x[0, 1]]
    assert len(set(checksums(dict(enumerate(variants))).values())) == len(variants)
    assert first_changed(checksums({"x": x}), {"x": x.float()}) is None


def fit_in(folder, *flags):
    with contextlib.chdir(folder):
        return fit_on_this_rank(flags)[1]


@pytest.mark.slow
def test_a_base_that_was_named_by_a_relative_path_is_found_from_another_folder(sft, tmp_path):
    flags = [*lora_flags(sft, "base"), "--trainer.max_steps=2", f"--trainer.default_root_dir={tmp_path / 'run'}"]
    assert ranks.run(1, fit_in, sft, *flags) == [0]
    expected = token_losses(with_adapter(sft), TEXT)
    module = CausalLM.load_from_checkpoint(tmp_path / "run" / "checkpoints" / "last.ckpt")
    for model in (module.model.eval(), load(exported(tmp_path / "run", tmp_path / "out"))):
        torch.testing.assert_close(token_losses(model, TEXT), expected, atol=1e-3, rtol=0)
    fit(1, tmp_path / "next", f"--model.name={tmp_path / 'run'}", *text_flags(tmp_path), "--trainer.max_steps=1")
    assert column(tmp_path / "next") == pytest.approx([expected.mean().item()], abs=1e-4)


class Prune(Callback):
    def on_train_start(self, trainer, module):
        weight = next(x for name, x in module.named_parameters() if name.endswith("0.mlp.down_proj.weight"))
        weight.detach().zero_()


@pytest.mark.slow
def test_a_frozen_weight_that_was_changed_is_saved(sft, tmp_path):
    fit(2, tmp_path / "run", *lora_flags(sft), f"--trainer.callbacks={__name__}.Prune", "--trainer.max_steps=1")
    first, second = load(exported(tmp_path / "run", tmp_path / "out")).model.layers
    assert not first.mlp.down_proj.weight.any() and second.mlp.down_proj.weight.any()


@pytest.mark.parametrize("start", ["sft", pytest.param("adapter", marks=pytest.mark.slow)])
def test_dpo_follows_sft_and_is_held_to_its_model(sft, tmp_path, start):
    flags = [f"--model.name={sft / start}", f"--data.path={json_lines(tmp_path / 'a.jsonl', *PAIRS)}", *QUICK]
    flags += ["--data.batch_size=3", "--ckpt_path=last"]
    fit(2, tmp_path / "dpo", *flags, "--trainer.max_steps=1")
    policy = peft.PeftModel.from_pretrained(load(sft / "base"), exported(tmp_path / "dpo", tmp_path / "a", "--adapter"))
    fit(2, tmp_path / "dpo", *flags, "--trainer.max_steps=2")
    expected = dpo_losses(policy, with_adapter(sft), 0.1).mean().item()
    assert column(tmp_path / "dpo") == pytest.approx([math.log(2), expected], abs=1e-5) and expected < 0.69
    assert size_of(tmp_path / "dpo" / "checkpoints") < (sft / "base" / "model.safetensors").stat().st_size / 2


@pytest.mark.parametrize("strategy", ["auto", pytest.param("lit_cp", marks=pytest.mark.slow)])
def test_an_adapter_that_peft_saved_goes_on(tmp_path, strategy):
    config = peft.LoraConfig(r=2, target_modules=["v_proj", "lm_head"], init_lora_weights=False, use_rslora=True)
    model = peft.get_peft_model(load(saved(tmp_path / "base")), config)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    flags = [f"--model.name={tmp_path / 'adapter'}", *text_flags(tmp_path), "--trainer.max_steps=1"]
    fit(1, tmp_path / "run", *flags, f"--trainer.strategy={strategy}")
    assert column(tmp_path / "run") == pytest.approx([token_losses(model, TEXT).mean().item()], abs=1e-5)


@pytest.mark.slow
def test_lora_follows_a_run_of_all_weights_and_needs_that_run_no_longer(tmp_path):
    fit(2, tmp_path / "first", *text_flags(tmp_path), "--trainer.max_steps=2")
    expected = token_losses(load(exported(tmp_path / "first", tmp_path / "a")), TEXT).mean().item()
    flags = [f"--model.name={tmp_path / 'first'}", "--model.lora={r: 2}", *text_flags(tmp_path), "--ckpt_path=last"]
    fit(2, tmp_path / "second", *flags, "--trainer.max_steps=1")
    assert column(tmp_path / "second") == pytest.approx([expected], abs=1e-5)
    fit(2, tmp_path / "first", *text_flags(tmp_path), "--trainer.max_steps=3", "--ckpt_path=last")
    assert "did not start from the weights" in refusal(tmp_path / "second", *flags, "--trainer.max_steps=2")
    shutil.rmtree(tmp_path / "first")
    assert token_losses(load(exported(tmp_path / "second", tmp_path / "b")), TEXT).mean() < expected


def test_an_adapter_that_does_not_fit_is_refused(sft, tmp_path):
    flags = [*text_flags(tmp_path), f"--model.name={tmp_path / 'adapter'}"]
    file = shutil.copytree(sft / "adapter", tmp_path / "adapter") / "adapter_config.json"
    assert "its r is 2 where model.lora has 4" in refusal(tmp_path / "run", *flags, "--model.lora={r: 4}")
    settings = json.loads(file.read_text())
    file.write_text(json.dumps(settings | {"r": 4}))
    assert "does not fit its base model" in refusal(tmp_path / "run", *flags)
    file.write_text(json.dumps(settings | {"peft_type": "IA3"}))
    assert "only LoRA is continued" in refusal(tmp_path / "run", *flags)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt2"])
def test_adapters_on_other_weights_go_on_from_a_run_and_from_its_export(tmp_path, family):
    base = saved(tmp_path / "base", family=family)
    fit(
        2,
        tmp_path / "sft",
        f"--model.name={base}",
        "--model.lora={r: 2}",
        *text_flags(tmp_path),
        "--trainer.max_steps=2",
    )
    merged = transformers.AutoModelForCausalLM.from_pretrained(exported(tmp_path / "sft", tmp_path / "merged"))
    expected = token_losses(merged, TEXT).mean().item()
    assert expected < column(tmp_path / "sft")[0] - 0.01
    for start in (tmp_path / "sft", exported(tmp_path / "sft", tmp_path / "adapter", "--adapter")):
        run = tmp_path / f"after-{start.name}"
        flags = [f"--model.name={start}", *text_flags(tmp_path), f"--data.val_path={tmp_path / 'text.jsonl'}"]
        fit(2, run, *flags, "--data.accept=overlap", "--trainer.max_steps=1", "--trainer.num_sanity_val_steps=-1")
        assert column(run, "initial_val_loss") == pytest.approx([expected], abs=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("size", "flags"),
    [
        (4, ["--trainer.strategy.tensor_parallel_size=2"]),
        (4, ["--trainer.strategy.expert_parallel_size=2"]),
        (3, ["--trainer.precision=bf16-true", "--trainer.strategy.cpu_offload=true"]),
    ],
    ids=["tensor", "expert", "bf16"],
)
def test_checksums_of_any_sharding_are_those_of_the_files(tmp_path, size, flags):
    base = saved(tmp_path / "base", family="mixtral")
    flags = [f"--model.name={base}", "--model.lora={r: 2, target_modules: [q_proj]}", *text_flags(tmp_path), *flags]
    fit(size, tmp_path / "run", *flags, "--trainer.max_steps=1")
    left_out = torch.load(tmp_path / "run/checkpoints/last.ckpt/meta.pt", weights_only=False)["frozen_weights"]
    assert len(left_out["weights"]) == len(load(base).state_dict())
    exported(tmp_path / "run", tmp_path / "out")


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["qwen3_5", "llava"])
def test_a_composite_models_adapter_goes_on_from_a_run_and_from_its_export(tmp_path, family):
    flags = [*text_flags(tmp_path), f"--data.val_path={tmp_path / 'text.jsonl'}", "--trainer.max_steps=1"]
    fit(2, tmp_path / "sft", f"--model.name={seeing.save(tmp_path / 'base', family)}", "--model.lora={r: 2}", *flags)
    for start in (tmp_path / "sft", exported(tmp_path / "sft", tmp_path / "adapter", "--adapter")):
        fit(2, run := tmp_path / f"after-{start.name}", f"--model.name={start}", *flags)
        assert column(run) == pytest.approx(column(tmp_path / "sft", "val_loss"), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("version", "kind"), [(1, "shards"), (2, "one-file")])
def test_a_run_of_an_earlier_release_is_evaluated_like_its_export(tmp_path, version, kind):
    test_no_code.run_of(tmp_path, version, kind)
    assert test_no_code.run(tmp_path, "export", "run", "out", "--dtype=float32") == 0
    for model in ("run", "out"):
        assert test_no_code.run(tmp_path, "eval", model, "chats.jsonl", "--seq-len=64", f"--out=of-{model}") == 0
    found, expected = (json.loads((tmp_path / f"of-{model}" / "eval.json").read_text()) for model in ("run", "out"))
    assert found["loss"] == pytest.approx(expected["loss"], abs=1e-4)
