import json
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import peft
import pytest
import torch
import transformers
import yaml

from lit_cp.cli.main import COMMANDS
from lit_cp.finetune.pretrained import byte_tokenizer
from lit_cp.finetune.schedules import rate_factor
from tests.cli.commands import call, column, fit
from tests.training import tiny

ROOT = Path(__file__).parents[2]
SHORT = ["--data.seq_len=128", "--trainer.max_steps=4", "--trainer.limit_val_batches=2"]
TEXT = topics["assert"][:700]


@pytest.fixture
def model(tmp_path):
    tiny(vocab_size=257, tie_word_embeddings=True, max_position_embeddings=1024).save_pretrained(tmp_path / "a model")
    byte_tokenizer().save_pretrained(tmp_path / "a model")
    return tmp_path / "a model"


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    return tmp_path / "text.txt"


def loss_on_text(folder, model=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([[*tokenizer(TEXT.rstrip()).input_ids, tokenizer.eos_token_id]])
    model = model or transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(input_ids=ids, labels=ids).loss.item()


@pytest.mark.slow
def test_fit_reports_resumes_and_gives_the_same_losses_on_any_mesh(tmp_path):
    printed = fit(2, tmp_path / "two", *SHORT, "--data.batch_size=2")
    assert all(
        words in printed for words in ("ring 2", "kernel: cpu", "loss=", "tokens/s=", "peak memory=", "last.ckpt")
    )
    assert column(tmp_path / "two", "step")[:4] == [0, 1, 2, 3] and (tmp_path / "two" / "loss.png").exists()
    assert column(tmp_path / "two", "val_loss_before_128")
    fit(1, tmp_path / "one", *SHORT, "--trainer.accumulate_grad_batches=2", "--trainer.max_steps=6")
    resumed = [
        "--data.batch_size=2",
        "--trainer.max_steps=6",
        "--ckpt_path=last",
        "--trainer.strategy.tensor_parallel_size=2",
    ]
    assert "resuming at step 4" in fit(2, tmp_path / "two", *SHORT, *resumed)
    assert column(tmp_path / "two") == pytest.approx(column(tmp_path / "one"), abs=1e-5)
    fit(2, tmp_path / "data", *SHORT, "--trainer.strategy.context_parallel_size=1")
    assert column(tmp_path / "data") == pytest.approx(column(tmp_path / "one")[:4], abs=1e-5)


@pytest.mark.parametrize("config", ["extend", "lora", "tiny"])
def test_a_recipe_trains_and_its_export_has_the_loss_that_training_reached(tmp_path, model, text, config):
    data = [f"--data.path={text}", f"--data.val_path={text}", "--data.seq_len=1024"]
    arguments = [
        f"--config={ROOT}/configs/{config}.yaml",
        f"--model.name={model}",
        "--model.lr=0.02",
        "--trainer.max_steps=4",
    ]
    fit(2, tmp_path / "run", *arguments, *data, f"--config={ROOT}/configs/tensorboard.yaml")
    assert call("export", tmp_path / "run", tmp_path / "out")[1] == 0
    (reached,) = column(tmp_path / "run", "val_loss")[-1:]
    assert loss_on_text(tmp_path / "out") == pytest.approx(reached, abs=1e-4) and reached < loss_on_text(model) - 0.1
    assert "already holds" in call("export", tmp_path / "run", tmp_path / "out")[1]
    if config == "extend":
        assert transformers.AutoConfig.from_pretrained(tmp_path / "out").rope_parameters["rope_type"] == "yarn"
    status = call("export", tmp_path / "run" / "checkpoints" / "last.ckpt", tmp_path / "adapter", "--adapter")[1]
    if config == "lora":
        adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
        assert loss_on_text(tmp_path / "adapter", adapted) == pytest.approx(reached, abs=1e-4)
    else:
        assert "not trained with LoRA" in status


def test_the_chat_recipe_exports_the_template_that_it_trained_with(tmp_path, model):
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]
    (tmp_path / "chat.json").write_text(json.dumps([{"messages": chat}] * 9))
    fit(
        2,
        tmp_path / "run",
        f"--config={ROOT}/configs/chat.yaml",
        f"--model.name={model}",
        f"--data.path={tmp_path}/chat.json",
        *SHORT,
    )
    call("export", tmp_path / "run", tmp_path / "out", "--dtype=bfloat16")
    rendered = transformers.AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template(chat, tokenize=False)
    printed, _ = call("inspect", tmp_path / "chat.json")
    assert (
        "9 documents" in printed
        and "assistant:\n]Good day<|endoftext|>" in printed
        and "assistant:\nGood day" in rendered
    )


@pytest.mark.parametrize("config", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_every_config_parses(config):
    printed, status = call("fit", "--config", config, "--print_config")
    assert status == 0 and yaml.safe_load(printed)["trainer"]["strategy"]["class_path"].endswith(
        "ContextParallelStrategy"
    )


@pytest.mark.parametrize("command", COMMANDS)
def test_help(command):
    printed, status = call(command, "--help")
    assert status == 0 and f"usage: lit-cp {command}" in printed and command in call("--help")[0]


def test_refusals_are_one_message(tmp_path):
    for arguments, message in [
        (["fit", "--data.path", tmp_path / "none.txt"], "none.txt does not exist"),
        (["fit", "--model.name", tmp_path / "none"], "no model folder"),
        (["fit", "--model.overrides={layers: 2}"], "no setting 'layers'"),
        (["fit", "--trainer.accelerator=cpu", "--trainer.strategy.context_parallel_size=3"], "[1, 2]"),
        (["export", tmp_path, tmp_path / "out"], "no complete checkpoint"),
    ]:
        assert message in call(*arguments)[1]


def test_check_needs_only_a_config(tmp_path):
    transformers.LlamaConfig(hidden_size=72, num_attention_heads=9, num_key_value_heads=3).save_pretrained(
        tmp_path / "a"
    )
    transformers.BloomConfig(hidden_size=32).save_pretrained(tmp_path / "b")
    printed, status = call("check", tmp_path / "a", "--no-fuse")
    assert status == 0 and "context parallelism: exact" in printed and "9/3 heads do not divide" in printed
    assert "32 × LlamaDecoderLayer" in printed and "a 32,000 × 72 weight; the loss is fused" in printed
    printed, status = call("check", tmp_path / "b")
    assert status == 1 and "bloom" in printed and "ALiBi" in printed


@pytest.mark.exhaustive
def test_check_compiles_a_layer(tmp_path):
    transformers.LlamaConfig(hidden_size=64, intermediate_size=96, num_attention_heads=4).save_pretrained(tmp_path)
    assert "fusion, on this CPU: exact" in call("check", tmp_path)[0]


@pytest.mark.slow
def test_estimate_prints_a_config_that_fits_and_parses(tmp_path):
    transformers.LlamaConfig(num_key_value_heads=1, num_hidden_layers=8).save_pretrained(tmp_path)
    printed, _ = call("estimate", tmp_path, "--devices=2")
    (tmp_path / "best.yaml").write_text(printed[printed.index("# The") :])
    longest = yaml.safe_load((tmp_path / "best.yaml").read_text())["data"]["seq_len"]
    assert (
        "Estimates, not measurements" in printed
        and call("fit", "--config", tmp_path / "best.yaml", "--print_config")[1] == 0
    )
    assert call("estimate", tmp_path, "--devices=2", f"--seq-len={longest}")[1] == 0
    assert "Nothing fits" in call("estimate", tmp_path, "--devices=2", f"--seq-len={int(1.05 * longest)}")[1]


@pytest.mark.slow
def test_estimate_deals_out_a_hybrids_experts_where_a_layer_of_them_does_not_fit(tmp_path):
    transformers.AutoConfig.for_model("qwen3_5_moe_text", num_hidden_layers=4, vocab_size=8192).save_pretrained(
        tmp_path
    )
    printed, status = call("estimate", tmp_path, "--devices=4", "--seq-len=8192", "--memory=12")
    chosen = yaml.safe_load(printed[printed.index("# The") :])["trainer"]["strategy"]["init_args"]
    assert status == 0 and chosen["expert_parallel_size"] == 4


def test_the_rate_warms_up_holds_and_decays():
    assert [rate_factor(step, 110, 10, 0.2) for step in (0, 9, 89, 99, 109)] == pytest.approx([0.1, 1, 1, 0.55, 0.1])


@pytest.mark.slow
def test_fit_starts_its_own_two_ranks(tmp_path):
    command = [sys.executable, "-m", "lit_cp", "fit", *SHORT, "--trainer.max_steps=40", "--trainer.accelerator=cpu"]
    assert "ring 2" in subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    losses = column(tmp_path / "runs" / "lit-cp")
    assert losses[0] - losses[-1] > 1


@pytest.mark.exhaustive
def test_smollm2_gives_one_ranks_losses_on_two_and_its_export_has_learnt(tmp_path, text):
    name = "HuggingFaceTB/SmolLM2-135M"
    for size in (1, 2):
        fit(
            size,
            tmp_path / str(size),
            f"--model.name={name}",
            f"--data.path={text}",
            "--trainer.max_steps=3",
            "--model.lr=3e-4",
        )
    call("export", tmp_path / "2", tmp_path / "out")
    before, after = loss_on_text(name), loss_on_text(tmp_path / "out")
    print(column(tmp_path / "1"), column(tmp_path / "2"), before, after)
    assert column(tmp_path / "2") == pytest.approx(column(tmp_path / "1"), abs=1e-4)
    assert column(tmp_path / "2")[0] == pytest.approx(before, abs=1e-4) and after < before
