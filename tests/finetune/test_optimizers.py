"""`lit-cp fit` with another optimizer and schedule, and its checkpoints under `load_from_checkpoint`."""

import math

import pytest
import torch

from lit_cp.finetune.module import CausalLM
from lit_cp.finetune.optimizers import Combined, build_optimizer
from tests import ranks
from tests.cli.commands import call, column, fit
from tests.strategy.test_script import with_optimizer
from tests.training import tiny

SHORT = ["--data.seq_len=32", "--data.val_fraction=0", "--trainer.strategy.check_model=false", "--model.lr=0.01"]
MUON = ["--model.optimizer=Muon", "--model.schedule=cosine", "--model.warmup_steps=1", "--trainer.max_steps=4"]


@pytest.mark.slow
def test_muon_with_a_cosine_schedule_resumes_and_exports(tmp_path):
    fit(2, tmp_path / "a", *SHORT, *MUON, "--checkpoint.every_n_train_steps=2", "--checkpoint.save_top_k=-1")
    assert column(tmp_path / "a", "lr") == pytest.approx(
        [0, *(0.005 + 0.005 * math.cos(math.pi * i / 3) for i in range(3))]
    )
    halfway = f"--ckpt_path={tmp_path}/a/checkpoints/epoch=0-step=2.ckpt"
    fit(2, tmp_path / "b", *SHORT, *MUON, halfway, "--trainer.strategy.save_distributed_checkpoint=false")
    assert column(tmp_path / "b") == column(tmp_path / "a")[2:]

    assert call("export", "--lightning", tmp_path / "a", tmp_path / "a.ckpt")[1] == 0
    assert "already exists" in call("export", "--lightning", tmp_path / "a", tmp_path / "a.ckpt")[1]
    loaded = [CausalLM.load_from_checkpoint(tmp_path / name) for name in ("a.ckpt", "b/checkpoints/last.ckpt")]
    torch.testing.assert_close(loaded[0].state_dict(), loaded[1].state_dict(), rtol=0, atol=0)


def test_muon_takes_the_layers_matrices_and_adamw_the_rest():
    model = tiny()
    names = {parameter: name for name, parameter in model.named_parameters()}
    both = build_optimizer(model, "Muon", {}, 0.1, 0.0)
    muon, adamw = ({names[p] for group in part.param_groups for p in group["params"]} for part in both.parts)
    assert muon == {name for name in names.values() if "_proj" in name} and adamw == set(names.values()) - muon


def muon_and_sgd(parameters):
    parameters = list(parameters)
    matrices, rest = ([p for p in parameters if (p.ndim == 2) == wanted] for wanted in (True, False))
    return Combined([torch.optim.Muon(matrices, 0.02, ns_steps=1), torch.optim.SGD(rest, 0.1)])


def test_muon_orthogonalises_whole_matrices():
    """It does so in bf16, so a last bit of a gradient may round either way."""
    expected, start = with_optimizer(None, muon_and_sgd)[0], tiny(num_hidden_layers=1).state_dict()
    found = ranks.run(2, with_optimizer, {"tensor_parallel_size": 2}, muon_and_sgd)[1][0]
    for name, first in ((f"model.{name}", x) for name, x in start.items()):
        assert (found[name] - expected[name]).norm() < 2.0**-7 * (expected[name] - first).norm()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "Adamw"}, "model.optimizer=Adamw was not found"),
        ({"optimizer": "torch.nn.Linear"}, "not a subclass of Optimizer"),
        ({"optimizer_args": {"lr": 1}}, "Give it as model.lr"),
        ({"optimizer": "SGD", "optimizer_args": {"betas": 1}}, "Cannot make SGD"),
        ({"schedule": "cosines"}, "is not known"),
        ({"schedule": "StepLR"}, "step_size"),
        ({"schedule": "ReduceLROnPlateau"}, "follows a metric"),
        ({"schedule_args": {"gamma": 1}}, "needs model.schedule"),
    ],
)
def test_a_bad_choice_is_refused_before_any_rank_starts(settings, message):
    with pytest.raises(ValueError, match=message):
        CausalLM(**settings)
