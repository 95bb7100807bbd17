"""metrics.csv, and the plot of it."""

import csv
import io
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from fsspec import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from lit_cp.finetune.positions import INITIAL, curve

if TYPE_CHECKING:
    from matplotlib.axes import Axes

UPLOAD_SECONDS = 60


class MetricsFile(Logger):
    """A logger that writes metrics.csv, and keeps the rows of earlier attempts, which CSVLogger would delete.

    `folder` may be an fsspec URL. On a disk each row is appended at once. An object store cannot append, so there the
    file is written again at most once a minute, with each checkpoint, and at the end.
    """

    name, version = "", ""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._files, inside = url_to_fs(os.fspath(folder))
        self._is_local = isinstance(self._files, LocalFileSystem)
        self._folder = os.path.expanduser(folder).removeprefix("file://") if self._is_local else os.fspath(folder)
        self._inside = inside
        self.path = self.beside("metrics.csv")
        self._columns: list[str] = []
        self._waiting: list[dict[str, float | None]] = []
        self._attempt: int | None = None
        self._written_at = -math.inf

    @property
    def save_dir(self) -> str:
        return self._folder

    def beside(self, name: str) -> Path | str:
        """Return the path, or the URL, of a file in the run's folder."""
        return Path(self._folder, name) if self._is_local else f"{self._folder.rstrip('/')}/{name}"

    def log_hyperparams(self, *args: object, **kwargs: object) -> None:
        """Do nothing: they are in config.yaml."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Add a row. Its `attempt` is one more than the highest in the file when this job first logged."""
        if self._attempt is None:
            self._attempt = max((int(float(row.get("attempt") or 0)) for row in self.rows()), default=-1) + 1
        row = {"step": step, **{name: float(value) for name, value in metrics.items()}, "attempt": self._attempt}
        if self._is_local and row.keys() <= set(self._columns):
            with open(self.path, "a", newline="", encoding="utf-8") as stream:
                csv.DictWriter(stream, self._columns).writerow(row)
            return
        self._waiting.append(row)
        if self._is_local or time.monotonic() > self._written_at + UPLOAD_SECONDS:
            self._rewrite()

    def after_save_checkpoint(self, checkpoint_callback: ModelCheckpoint) -> None:
        self._rewrite()

    def finalize(self, status: str) -> None:
        self._rewrite()

    def rows(self) -> list[dict[str, str]]:
        """Read the rows that have been written so far, by any attempt."""
        if not self._files.exists(path := f"{self._inside}/metrics.csv"):
            return []
        with self._files.open(path, "r", newline="", encoding="utf-8-sig") as stream:
            return [row for row in csv.DictReader(stream) if None not in row.values()]  # a kill may have cut the last

    def write(self, name: str, contents: bytes) -> None:
        """Write a file in the run's folder under another name and move it, so that it is never seen half written."""
        self._files.makedirs(self._inside, exist_ok=True)
        partial = f"{self._inside}/{name}.partial"
        self._files.pipe_file(partial, contents)
        self._files.mv(partial, f"{self._inside}/{name}")

    def _rewrite(self) -> None:
        """Write the whole file again, with the waiting rows and any columns that they add."""
        if not self._waiting:
            return
        rows: list[Mapping[str, object]] = [*self.rows(), *self._waiting]
        self._columns = list(dict.fromkeys(name for row in rows for name in row))
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns)
        writer.writeheader()
        writer.writerows(rows)
        self.write("metrics.csv", text.getvalue().encode())
        self._waiting, self._written_at = [], time.monotonic()


def plot(metrics: MetricsFile) -> Path | str:
    """Write loss.png, and return its path or URL.

    It has the training loss by step, and the validation loss by position in the document, before training and after.
    """
    from matplotlib.figure import Figure

    rows, figure = metrics.rows(), Figure(figsize=(11, 4), layout="constrained")
    training, validation = figure.subplots(1, 2)
    _plot_training(training, rows)
    _plot_positions(validation, next((row for row in reversed(rows) if row.get("val_loss")), {}))
    image = io.BytesIO()
    figure.savefig(image, dpi=110, format="png")
    metrics.write("loss.png", image.getvalue())
    return metrics.beside("loss.png")


def _plot_training(axes: "Axes", rows: list[dict[str, str]]) -> None:
    losses: dict[int, float] = {}
    for row in (row for row in rows if row.get("train_loss")):
        step = int(row["step"])
        while losses and next(reversed(losses)) >= step:  # a later attempt went back to here
            losses.popitem()
        losses[step] = float(row["train_loss"])
    axes.plot(list(losses), list(losses.values()), marker="." if len(losses) < 30 else None)
    axes.set(title="Training loss", xlabel="step", ylabel="nats")


def _plot_positions(axes: "Axes", row: dict[str, str]) -> None:
    axes.set(title="Validation loss by position", xlabel="position in the document", ylabel="nats a token")
    if not curve(row):
        axes.text(0.5, 0.5, "no validation was run", ha="center", transform=axes.transAxes)
        return
    for label, prefix, colour in (("before training", INITIAL, "grey"), ("after training", "", "C0")):
        if ranges := curve(row, prefix):
            places = [place for each in ranges for place in (each.start, each.end)]
            axes.plot(places, [each.loss for each in ranges for _ in range(2)], color=colour, linewidth=2, label=label)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.legend()
