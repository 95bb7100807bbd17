"""Run `lit-cp` on the shared test ranks, which saves each call the imports."""

import contextlib
import csv
import io
import os
import sys
from unittest import mock

import torch.distributed as dist

from lit_cp.cli.main import main
from tests import ranks


def call(*arguments):
    """What it printed, and its exit status or message."""
    printed, status = io.StringIO(), 0
    with mock.patch.object(sys, "argv", ["lit-cp", *map(str, arguments)]), contextlib.redirect_stdout(printed):
        try:
            main()
        except SystemExit as stop:
            status = stop.code
    return printed.getvalue(), status


def fit_on_this_rank(arguments):
    with mock.patch.dict(os.environ, LOCAL_RANK=str(dist.get_rank())):
        return call("fit", *arguments, f"--trainer.devices={dist.get_world_size()}", "--trainer.accelerator=cpu")


def fit(size, folder, *arguments):
    printed, status = ranks.run(
        size, fit_on_this_rank, [*arguments, f"--trainer.default_root_dir={folder}"], timeout=380
    )[0]
    assert status == 0, status
    return printed


def column(folder, name="train_loss"):
    return [float(row[name]) for row in csv.DictReader((folder / "metrics.csv").read_text().splitlines()) if row[name]]
