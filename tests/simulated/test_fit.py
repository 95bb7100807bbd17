"""The main job on its tuned path: `lit-cp fit` on real text, with no setting that selects anything about CUDA."""

import re
from pydoc_data.topics import topics

import pytest
import torch
import transformers

from tests.cli.commands import column, fit
from tests.simulated.cards import FALLBACKS, simulate

pytestmark = pytest.mark.slow

STEPS = 20
JOB = ["--data.seq_len=1024", f"--trainer.max_steps={STEPS}", "--trainer.limit_val_batches=2"]


def lit_cp(size, *arguments):
    run = simulate("--report", size, "-m", "lit_cp", *arguments)
    assert run.returncode == 0, run.stdout
    assert not any(words in run.stdout for words in FALLBACKS), run.stdout
    return run.stdout


def pairs_in_last_step(printed, kernel):
    last_step = printed.split(f"rank 0, step {STEPS}:")[1]
    return sum(int(count.replace(",", "")) for count in re.findall(rf"{kernel} \w+, ([\d,]+) query-key", last_step))


@pytest.mark.timeout(900)  # four jobs
def test_fit_learns_as_on_cpu_and_saves_resumes_and_exports(tmp_path):
    whole, resumed, on_cpu, exported = (tmp_path / name for name in ("whole", "resumed", "cpu", "exported"))
    saving = [f"--checkpoint.every_n_train_steps={STEPS // 2}", "--checkpoint.save_top_k=-1"]
    printed = lit_cp(2, "fit", *JOB, *saving, f"--trainer.default_root_dir={whole}")
    assert "bf16-mixed" in (whole / "config.yaml").read_text() and "nccl: reduce_scatter" in printed
    kernels = "cudnn for long documents and torch-flash for the rest (`pip install flash-attn-4` adds a faster one)"
    assert f"attention kernel: {kernels}" in printed
    assert pairs_in_last_step(printed, "cudnn") > pairs_in_last_step(printed, "flash")

    fit(2, on_cpu, *JOB)
    losses, expected = torch.tensor(column(whole)), torch.tensor(column(on_cpu))
    assert len(losses) == STEPS and losses[-1] < losses[0] - 1.5
    torch.testing.assert_close(losses, expected, atol=0, rtol=torch.finfo(torch.bfloat16).eps)

    (halfway,) = (whole / "checkpoints").glob(f"*step={STEPS // 2}.ckpt")
    lit_cp(2, "fit", *JOB, f"--ckpt_path={halfway}", f"--trainer.default_root_dir={resumed}")
    assert column(resumed) == column(whole)[STEPS // 2 :]

    lit_cp(1, "export", resumed, exported)
    model = transformers.AutoModelForCausalLM.from_pretrained(exported)
    ids = transformers.AutoTokenizer.from_pretrained(exported)(topics["assert"][:1000], return_tensors="pt").input_ids
    assert model(input_ids=ids, labels=ids).loss < losses[0] - 1.5
