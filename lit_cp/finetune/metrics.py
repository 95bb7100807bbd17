"""metrics.csv, and the plot of it."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from lit_cp.finetune.module import POSITION_METRIC


class MetricsFile(Logger):
    """Appends each row at once, and keeps those of earlier attempts, which Lightning's CSVLogger would delete."""

    name, version = "", ""

    def __init__(self, folder: str) -> None:
        self.path = Path(folder, "metrics.csv")
        self._columns: list[str] = []

    @property
    def save_dir(self) -> str:
        return str(self.path.parent)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """They are in config.yaml."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if not self._columns:
            self._attempt = max((int(float(row.get("attempt") or 0)) for row in self.rows()), default=-1) + 1
        row = {"step": step, **{name: float(value) for name, value in metrics.items()}, "attempt": self._attempt}
        if not row.keys() <= set(self._columns):
            self._widen(row)
        with self.path.open("a", newline="") as stream:
            csv.DictWriter(stream, self._columns).writerow(row)

    def rows(self) -> list[dict[str, str]]:
        if not self.path.exists():
            return []
        with self.path.open(newline="", encoding="utf-8-sig") as stream:
            return [row for row in csv.DictReader(stream) if None not in row.values()]  # a kill may have cut the last

    def _widen(self, row: Mapping[str, Any]) -> None:
        earlier = self.rows()
        self._columns = list(dict.fromkeys([*(earlier[0] if earlier else ()), *self._columns, *row]))
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_suffix(".partial")
        with partial.open("w", newline="") as stream:
            writer = csv.DictWriter(stream, self._columns)
            writer.writeheader()
            writer.writerows(earlier)
        partial.replace(self.path)


def plot(metrics: MetricsFile) -> Path:
    """The training loss by step, and the last validation's loss by position in the document."""
    from matplotlib.figure import Figure

    rows = metrics.rows()
    losses: dict[int, float] = {}
    for row in (row for row in rows if row.get("train_loss")):
        step = int(row["step"])
        while losses and next(reversed(losses)) >= step:  # a later attempt went back to here
            losses.popitem()
        losses[step] = float(row["train_loss"])
    last = next((row for row in reversed(rows) if row.get("val_loss")), {})
    by_position = sorted(
        (int(k.removeprefix(POSITION_METRIC)), float(v)) for k, v in last.items() if v and POSITION_METRIC in k
    )

    figure = Figure(figsize=(11, 4), layout="constrained")
    training, validation = figure.subplots(1, 2)
    training.plot(list(losses), list(losses.values()), marker="." if len(losses) < 30 else None)
    training.set(title="Training loss", xlabel="step", ylabel="nats a token")
    validation.set(title="Validation loss by position", xlabel="position in the document", ylabel="nats a token")
    if by_position:
        ends, values = zip(*by_position)
        validation.stairs(values, [ends[0] // 2, *ends], baseline=None, linewidth=2)
        validation.set_xscale("log", base=2)
        validation.xaxis.set_major_formatter("{x:,.0f}")
    else:
        validation.text(0.5, 0.5, "no validation was run", ha="center", transform=validation.transAxes)
    path = metrics.path.with_name("loss.png")
    figure.savefig(path, dpi=110)
    return path
