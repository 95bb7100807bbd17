"""A save in the background holds the step at which it began, is all or nothing, and never fails in silence."""

import signal
import threading
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO

from lit_cp.checkpoint import convert, finding, writing
from lit_cp.checkpoint.location import Location
from tests import ranks
from tests.full_disk import limit_file_size
from tests.strategy.test_resume import Signal, assert_continues, train
from tests.training import PoolEnvironment, first_rank_warns


def in_background(folder, *callbacks, **settings):
    plugins = [PoolEnvironment(), AsyncCheckpointIO()]
    return train(folder, callbacks=callbacks, plugins=plugins, **{"max_epochs": 2} | settings)


def saved(path):
    contents = convert.as_one_file(finding.at(Location.of(path)), trusted=False)
    return contents["state_dict"], contents["optimizer_states"][0]["state"], contents["global_step"]


class SlowDisk(L.Callback):
    """No byte is written until a later step has changed the weights."""

    def __init__(self, folder):
        self.folder, self.open, self.write = folder, threading.Event(), writing.write

    def slowly(self, *args):
        assert self.open.wait(60)
        self.write(*args)

    def on_train_batch_end(self, run, *_):
        if run.global_step == 2 and not self.open.is_set():
            assert not list(self.folder.glob("*.ckpt"))
            dist.barrier()
            self.open.set()


def check_same_files(folder):
    def keep(name):
        """The first has one name for all its files, so Lightning numbers them."""
        return [ModelCheckpoint(folder / name, "same", "step", every_n_train_steps=1, save_top_k=-1, save_last=True)]

    train(folder, callbacks=keep("blocking"), max_steps=3)
    with mock.patch.object(writing, "write", (disk := SlowDisk(folder / "background")).slowly):
        in_background(folder, disk, *keep("background"), max_steps=3)
    names = [sorted(path.name for path in (folder / name).glob("*.ckpt*")) for name in ("blocking", "background")]
    assert names[0] == names[1] and len(names[0]) == 4
    for name in names[0]:
        torch.testing.assert_close(
            saved(folder / "background" / name), saved(folder / "blocking" / name), rtol=0, atol=0
        )


def test_training_goes_on_and_the_files_are_those_of_blocking_saves(tmp_path):
    ranks.run(2, check_same_files, tmp_path)


class FullDisk(L.Callback):
    def on_train_batch_start(self, run, *_):
        if run.global_step == 2:
            run.strategy.wait_for_checkpoints()
            if dist.get_rank() == 1:
                limit_file_size(20_000)


def check_full_disk(folder, steps):
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    keep = ModelCheckpoint(folder, "{step}", every_n_train_steps=1)  # removes each checkpoint after the next
    try:
        with pytest.raises(OSError, match=r"Could not write the checkpoint .*step=3.*File too large"):
            in_background(folder, FullDisk(), keep, max_steps=steps)
    finally:
        limit_file_size(None)
        signal.signal(signal.SIGXFSZ, handler)
    dist.barrier()  # the first rank has removed the draft
    assert [path.name for path in folder.glob("*.ckpt*")] == ["step=2.ckpt"] and saved(folder / "step=2.ckpt")[2] == 2


@pytest.mark.parametrize("steps", [3, 6])
def test_a_failed_write_is_raised_on_every_rank_and_the_older_checkpoint_stays(tmp_path, steps):
    ranks.run(2, check_full_disk, tmp_path, steps)


def check_stop(folder):
    with pytest.raises(SystemExit):
        in_background(folder, Signal(signal.SIGTERM, 3), ModelCheckpoint(save_top_k=0))
    no_room = mock.patch("psutil.virtual_memory", return_value=mock.Mock(available=1e12 * (dist.get_rank() == 0)))
    with no_room, first_rank_warns("Training waits for this checkpoint"):
        _, resumed = in_background(folder, ModelCheckpoint(), ckpt_path="last")
    assert_continues(resumed, train(folder, max_epochs=2)[1])


@pytest.mark.slow
def test_a_signal_waits_for_its_save_and_so_do_all_ranks_if_one_lacks_memory(tmp_path):
    ranks.run(2, check_stop, tmp_path)
