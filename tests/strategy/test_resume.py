"""Checkpoints are all or nothing, and a resumed run is the undisturbed run, bit for bit."""

import json
import multiprocessing
import os
import random
import signal
import subprocess
import time
from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from lit_cp.checkpoint import finding
from lit_cp.checkpoint.location import Location
from tests import ranks
from tests.full_disk import limit_file_size
from tests.strategy.test_lightning import Stream
from tests.training import Module, assert_same_weights, first_rank_warns, samples, tiny, trainer, weights


class Noisy(Module):
    """Dropout, Python's RNG, both kinds of schedule, and a parameter that gets its first gradient late."""

    def __init__(self, dropout=0.2):
        super().__init__(partial(tiny, attention_dropout=dropout, num_hidden_layers=1))
        self.late, self.never, self.losses = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3)), []

    def training_step(self, batch):
        loss = self.loss(batch) * random.uniform(0.5, 1) + (self.late.sum() if self.global_step >= 4 else 0)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch):
        self.log("val", 1.0 + self.current_epoch + torch.rand(()).item() / 2)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-3)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        by_step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": by_step, "interval": "step"}, {"scheduler": plateau, "monitor": "val"}]


class Augmented(list):
    """Changes each sample by torch's, NumPy's and Python's generators."""

    def __getitem__(self, index):
        shift = int(torch.randint(9, ())) + np.random.randint(9) + random.randrange(9)
        return {name: (x + shift) % 32 for name, x in super().__getitem__(index).items()}


def with_persistent_workers():
    settings = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
    return DataLoader(Augmented(samples(5, 12)), shuffle=True, **settings)


LOADERS = {
    "shuffled": lambda: DataLoader(samples(5, 12), shuffle=True),
    "own generator": lambda: DataLoader(samples(5, 12), shuffle=True, generator=torch.Generator().manual_seed(1)),
    "stateful": lambda: StatefulDataLoader(samples(5, 12), shuffle=True),
    "stream": lambda: DataLoader(Stream(5)),
    "stateful stream": lambda: StatefulDataLoader(Stream(5)),
    "persistent workers": with_persistent_workers,
}


def train(folder, loader="shuffled", ckpt_path=None, strategy=(), callbacks=(), dropout=0.2, **settings):
    module = Noisy(dropout)
    L.seed_everything(0, verbose=False)
    settings = {"max_epochs": 3, "accumulate_grad_batches": 2, "enable_checkpointing": bool(callbacks)} | settings
    run = trainer(
        {"check_model": False, **dict(strategy)}, default_root_dir=folder, callbacks=list(callbacks), **settings
    )
    run.fit(module, LOADERS[loader](), DataLoader(samples(1, 12)), ckpt_path=ckpt_path)
    return run, module


class SaveEverywhere(L.Callback):
    def __init__(self, folder):
        self.folder = folder

    def save(self, run, hook):
        if run.current_epoch < 2 + (hook == "epoch") and not run.sanity_checking and 2 < run.global_step < 7:
            run.save_checkpoint(self.folder / f"{hook}-{run.fit_loop.total_batch_idx}.ckpt")

    def on_train_batch_end(self, run, *_):
        self.save(run, "batch")

    def on_validation_end(self, run, *_):
        self.save(run, "validation")

    def on_train_epoch_end(self, run, *_):
        self.save(run, "epoch")


def assert_continues(resumed, whole):
    assert resumed.losses and resumed.losses == whole.losses[-len(resumed.losses) :]
    assert_same_weights([weights(resumed)], weights(whole), tolerance=0)


def check_every_checkpoint(folder, loader):
    _, whole = train(folder, loader, callbacks=[SaveEverywhere(folder)], enable_checkpointing=False)
    saved = sorted(folder.glob("*.ckpt"))
    assert len(saved) == 10
    for path in saved:
        try:
            assert_continues(train(folder, loader, path)[1], whole)
        except AssertionError as error:
            raise AssertionError(path.name) from error
    cut_short, _ = train(folder, loader, max_steps=4)
    cut_short.save_checkpoint(folder / "after fit.ckpt")
    assert_continues(train(folder, loader, "last")[1], whole)


@pytest.mark.parametrize(
    ("loader", "size"),
    [("shuffled", 1), *(pytest.param(x, 2 if x == "shuffled" else 1, marks=pytest.mark.slow) for x in LOADERS)],
)
def test_resume_is_exact_from_any_hook(tmp_path, loader, size):
    ranks.run(size, check_every_checkpoint, tmp_path, loader)


class Signal(L.Callback):
    def __init__(self, number, batch):
        self.number, self.batch = number, batch

    def setup(self, *_, **__):
        self.on_train_batch_start(None)

    def on_train_batch_start(self, run, *_):
        if dist.get_rank() == dist.get_world_size() - 1 and self.batch == (run and run.fit_loop.total_batch_idx):
            os.kill(os.getpid(), self.number)


def check_signal(folder, number, batch, strategy):
    _, whole = train(folder, strategy=strategy)
    with pytest.raises(SystemExit) as stop:
        train(folder, "shuffled", "last", strategy, [Signal(number, batch), ModelCheckpoint(save_top_k=0)])
    dist.barrier()  # the first rank has removed its lock
    assert stop.value.code == 128 + number and len(list(folder.glob("checkpoints/*"))) == 1
    assert_continues(train(folder, "shuffled", "last", strategy)[1], whole)


@pytest.mark.parametrize(
    ("number", "batch", "strategy"),
    [
        (signal.SIGTERM, 6, {"context_parallel_size": 1}),
        (signal.SIGUSR1, None, {}),
        (signal.SIGTERM, 6, {"tensor_parallel_size": 2, "save_distributed_checkpoint": False}),
    ],
    ids=["data ranks", "start-up", "one file"],
)
@pytest.mark.slow
def test_a_signal_to_one_rank_saves_once_exits_and_resumes_exactly(tmp_path, number, batch, strategy):
    ranks.run(2, check_signal, tmp_path, number, batch, strategy)


class TerminateEveryProcess(L.Callback):
    def on_train_batch_start(self, run, module, batch, index):
        if index == 1:
            processes = [os.getpid(), *(worker.pid for worker in multiprocessing.active_children())]
            subprocess.run(["sh", "-c", 'kill -TERM "$@"', "sh", *map(str, processes)], check=True)
            time.sleep(0.5)


def check_workers(folder):
    loader = DataLoader(samples(), num_workers=1, multiprocessing_context="fork")
    with pytest.raises(SystemExit):
        trainer(callbacks=[TerminateEveryProcess()], default_root_dir=folder).fit(Module(), loader)


def test_a_sigterm_that_reaches_loader_workers_too_still_saves(tmp_path):
    ranks.run(1, check_workers, tmp_path)
    assert finding.newest([Location.of(tmp_path)]).step == 2


def state_after(folder, strategy, steps):
    run, module = train(folder, "shuffled", "last", strategy, dropout=0.0, max_steps=steps)
    if not (folder / "first.ckpt").exists():
        run.save_checkpoint(folder / "first.ckpt")
    optimizer = get_optimizer_state_dict(module, run.optimizers[0], options=StateDictOptions(full_state_dict=True))
    return dict(weights(module)), optimizer["state"], module.losses


@pytest.mark.slow
def test_a_checkpoint_resumes_on_other_degrees(tmp_path):
    saved = ranks.run(4, state_after, tmp_path, {"tensor_parallel_size": 2}, 5)[0]
    losses = ranks.run(4, state_after, tmp_path, {"tensor_parallel_size": 2}, 8)[0][2]
    for size in (3, 1):
        torch.testing.assert_close(ranks.run(size, state_after, tmp_path, {}, 5)[0][:2], saved[:2], rtol=0, atol=0)
        assert ranks.run(size, state_after, tmp_path, {}, 8)[0][2] == pytest.approx(losses, abs=1e-5)
    ranks.run(2, check_other_data_size, tmp_path)


def check_other_data_size(folder):
    with first_rank_warns("data-parallel size 1 and this run has 2"):
        assert state_after(folder, {"context_parallel_size": 1}, 7)[2]


def check_faults(folder):
    run, module = train(folder, max_steps=1)
    path = folder / "last.ckpt"
    run.save_checkpoint(path)
    good = {file.name: file.read_bytes() for file in path.iterdir()}

    limit_file_size(20_000 if dist.get_rank() == 1 else None)
    with pytest.raises(OSError, match="File too large"):
        run.save_checkpoint(path)
    limit_file_size(None)

    module.late.data.to_local().fill_(torch.nan if dist.get_rank() == 1 else 1)
    with pytest.raises(FloatingPointError, match="was not written"):
        run.save_checkpoint(path)

    module = Noisy()
    module.model.lm_head.register_forward_hook(lambda *args: args[2] * (torch.nan if dist.get_rank() else 1))
    with pytest.raises(FloatingPointError, match="step 0"):
        trainer().fit(module, DataLoader(samples()))
    assert all(x.isfinite().all() for x in weights(module).values())
    assert [p.name for p in folder.iterdir()] == ["last.ckpt"] and {
        f.name: f.read_bytes() for f in path.iterdir()
    } == good


def test_a_failed_write_or_a_nan_on_one_rank_stops_all_and_spares_the_checkpoint(tmp_path):
    ranks.run(2, check_faults, tmp_path)


def save_three(folder):
    run, _ = train(folder, max_steps=1)
    for name in ("a.ckpt", "b.ckpt", "c.ckpt"):
        run.save_checkpoint(folder / name)


def test_only_a_complete_checkpoint_of_a_known_format_is_chosen(tmp_path):
    ranks.run(1, save_three, tmp_path)
    (tmp_path / "c.ckpt" / "__0_0.distcp").write_bytes(b"cut")
    (tmp_path / "b.ckpt").rename(tmp_path / "b.ckpt.previous")  # killed between the two renames
    folder = Location.of(tmp_path)
    with pytest.warns(UserWarning, match="c.ckpt is damaged"):
        assert finding.newest([folder]) == finding.at(folder / "b.ckpt")
    assert finding.newest([folder], job="another job") is None
    with pytest.raises(OSError, match="incomplete"):
        finding.at(folder / "c.ckpt")
    manifest = tmp_path / "a.ckpt" / "lit_cp.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(OSError, match="version 99"):
        finding.at(folder / "a.ckpt")


class Stuck(Module):
    def training_step(self, batch):
        time.sleep(4 * dist.get_rank())
        return self.loss(batch)


def stuck_message():
    with pytest.raises(RuntimeError) as caught:
        trainer({"timeout": 2, "check_model": False}).fit(Stuck(), DataLoader(samples()))
    return " ".join(getattr(caught.value, "__notes__", ()))


def test_a_stuck_collective_times_out_and_says_where():
    assert "timed out after 2 s on rank 0, in train at epoch 0, step 0" in ranks.run(2, stuck_message)[0]
    ranks.stop()
