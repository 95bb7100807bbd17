"""`lit-cp fit`: its folder, its settings on resume, and the checkpoints of its first release."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

from lit_cp.checkpoint import finding
from lit_cp.checkpoint.location import Location
from lit_cp.finetune.module import CausalLM
from tests import ranks, storage
from tests.cli.commands import call, column, fit, fit_on_this_rank

FORMAT_1 = Path(__file__).parents[1] / "format1"
SMALL = [f"--config={FORMAT_1}/config.yaml", f"--data.path={FORMAT_1}/chats.jsonl"]
QUICK = [*SMALL, "--trainer.strategy.check_model=false"]


@pytest.mark.parametrize(("name", "size"), [("shards", 2), ("one-file", 1)])
def test_a_format_1_checkpoint_resumes_with_the_losses_that_its_release_reached(tmp_path, name, size):
    printed = fit(size, tmp_path, *QUICK, f"--ckpt_path={FORMAT_1}/{name}.ckpt")
    assert "resuming at step 2" in printed
    assert column(tmp_path) == pytest.approx(json.loads((FORMAT_1 / "losses.json").read_text())[2:], abs=1e-5)


@pytest.mark.parametrize("name", ["shards", "one-file"])
def test_a_format_1_checkpoint_exports_all_that_torch_reads_in_it(tmp_path, name):
    assert call("export", FORMAT_1 / f"{name}.ckpt", tmp_path / "out")[1] == 0
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    stored = torch.load(FORMAT_1 / "one-file.ckpt", weights_only=False)["state_dict"]
    torch.testing.assert_close({f"model.{key}": x for key, x in model.state_dict().items()}, stored, rtol=0, atol=0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert model.generation_config.eos_token_id == [0, tokenizer.eos_token_id] and tokenizer.chat_template


def test_zeroed_bytes_in_a_format_1_shard_are_found(tmp_path):
    storage.zero_some(shutil.copytree(FORMAT_1 / "shards.ckpt", tmp_path / "a.ckpt") / "__1_0.distcp")
    assert "a.ckpt is damaged: __1_0.distcp" in call("export", tmp_path / "a.ckpt", tmp_path / "out")[1]


def fit_and_warnings(arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert fit_on_this_rank(arguments)[1] == 0
    return " ".join(str(each.message) for each in caught)


@pytest.mark.parametrize("name", ["shards", "one-file"])
def test_a_new_rate_and_weight_decay_apply_from_the_first_resumed_step(tmp_path, name):
    """The oracle is AdamW's formula, on the moments that the step left."""
    changed = ["--model.lr=0.002", "--model.weight_decay=5", "--trainer.max_steps=3"]
    saving = ["--trainer.strategy.save_distributed_checkpoint=false", f"--trainer.default_root_dir={tmp_path}"]
    (said,) = ranks.run(1, fit_and_warnings, [*QUICK, *changed, *saving, f"--ckpt_path={FORMAT_1}/{name}.ckpt"])
    assert "model.lr was 0.01 and is now 0.002" in said and "model.weight_decay was 0.01 and is now 5" in said
    before = torch.load(FORMAT_1 / "one-file.ckpt", weights_only=False)["state_dict"]
    after = torch.load(tmp_path / "checkpoints" / "last.ckpt", weights_only=False)
    moments, key = after["optimizer_states"][0]["state"][0], "model.model.embed_tokens.weight"
    update = moments["exp_avg"] / (1 - 0.9**3) / ((moments["exp_avg_sq"] / (1 - 0.95**3)).sqrt() + 1e-8)
    expected = before[key] * (1 - 0.002 * 5) - 0.002 * update
    torch.testing.assert_close(after["state_dict"][key], expected, rtol=0, atol=1e-7)
    assert after["lr_schedulers"][0]["base_lrs"] == [0.002, 0.002]


def check_folder(given, real):
    storage.use_buckets()
    arguments = [*QUICK, f"--trainer.default_root_dir={given}", "--ckpt_path=last", "--trainer.logger=false"]
    with mock.patch.dict(os.environ, HOME=str(real.parent)):
        assert fit_on_this_rank([*arguments, "--trainer.max_steps=1"])[1] == 0
        assert "resuming at step 1" in fit_on_this_rank([*arguments, "--trainer.max_steps=2"])[0]
        assert call("export", given, "~/out")[1] == 0
    assert os.listdir() == ["store"]


@pytest.mark.parametrize("form", ["~/run", "file://{}/run", "bucket://{}/run"])
def test_a_runs_folder_may_be_under_home_or_at_a_url(tmp_path, form):
    ranks.run(1, check_folder, form.format(tmp_path), tmp_path / "run")
    assert sorted(os.listdir(tmp_path / "run")) == ["checkpoints", "config.yaml"]
    assert (tmp_path / "out" / "model.safetensors").exists()


def test_a_damaged_last_checkpoint_stops_the_run(tmp_path):
    storage.cut_short(shutil.copytree(FORMAT_1 / "shards.ckpt", tmp_path / "checkpoints" / "last.ckpt") / "meta.pt")
    for _, status in ranks.run(
        2, fit_on_this_rank, [*QUICK, f"--trainer.default_root_dir={tmp_path}", "--ckpt_path=last"]
    ):
        assert "last.ckpt is damaged" in status and "meta.pt" in status


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        (
            "--trainer.strategy.tensor_parallel_size=0",
            "fit: tensor_parallel_size must be a positive integer, but is 0.",
        ),
        ("--trainer.strategy.ulysses_size=x", "trainer.strategy.ulysses_size: Expected int or"),
        ("--trainer.max_steps=-5", "max_steps"),
        ("--trainer.accumulate_grad_batches=0", "accumulate_grad_batches"),
        ("--trainer.default_root_dir=nosuch://b", "nosuch://b"),
        ("--model.lr=-1", "model.lr must be 0 or more"),
        ("--model.lr=fast", "model.lr: Expected float"),
        ("--model.name=", "model.name is empty"),
        ("--model.lora={lora_alhpa: 4}", "no setting 'lora_alhpa'. Did you mean 'lora_alpha'?"),
        ("--model.overrides={hidden_size: wide}", "hidden_size"),
        ("--data.path=", "is empty"),
    ],
)
def test_a_bad_value_gets_one_line(tmp_path, monkeypatch, capsys, argument, words):
    monkeypatch.chdir(tmp_path)
    status = call("fit", *SMALL, argument)[1]
    (line,) = (capsys.readouterr().err if status == 2 else status).splitlines()
    assert words in line and not any(tmp_path.iterdir()) and not dist.is_initialized()


def test_a_decay_that_is_longer_than_the_run_is_named_and_allowed():
    with pytest.warns(UserWarning, match="decay_fraction=1.5 is above 1"):
        assert CausalLM(decay_fraction=1.5).decay_fraction == 1.5


def test_an_adapter_that_peft_refuses_gets_one_line_on_every_rank():
    for _, status in ranks.run(2, fit_on_this_rank, [*QUICK, "--model.lora={target_modules: [nope]}"]):
        assert "model.lora={'target_modules': ['nope']}" in status and "\n" not in status


@pytest.mark.slow
def test_a_live_job_keeps_a_second_out_and_saves_on_ctrl_c(tmp_path):
    """Ctrl-C goes to the whole process group, as from a terminal."""
    command = [sys.executable, "-m", "lit_cp", "fit", *QUICK, f"--trainer.default_root_dir={tmp_path}"]
    job = subprocess.Popen(
        [*command, "--trainer.max_steps=100000"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
        start_new_session=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )  # fmt: skip
    try:
        while not (tmp_path / "metrics.csv").exists():
            assert job.poll() is None, job.stdout.read()
            time.sleep(0.1)
        config = (tmp_path / "config.yaml").read_text()
        ((_, status),) = ranks.run(1, fit_on_this_rank, command[4:])
        assert "in use by another job" in status and (tmp_path / "config.yaml").read_text() == config
        os.killpg(job.pid, signal.SIGINT)
        printed = job.communicate(timeout=60)[0]
    finally:
        if job.poll() is None:
            os.killpg(job.pid, signal.SIGKILL)
    assert job.returncode == 130 and "Traceback" not in printed, printed
    assert finding.newest([Location.of(tmp_path)]).step == len(column(tmp_path))
