"""The loss by position in the document, over ranges that double."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

POSITION_METRIC = "val_loss_before_"  # followed by the end of a range of positions
INITIAL = "initial_"  # before a metric's name: its value before training
ENDS = [2**power for power in range(4, 32)]


class Range(NamedTuple):
    start: int
    end: int
    loss: float


def totals(losses: Tensor, is_labelled: Tensor, positions: Tensor) -> Tensor:
    """`[2, ranges]`: the summed loss, and the labelled tokens. The arguments are `[1, tokens]`."""
    ranges = torch.bucketize(positions[0], positions.new_tensor(ENDS), right=True)
    values = torch.cat([losses * is_labelled, is_labelled]).double()
    return values.new_zeros(2, len(ENDS)).index_add_(1, ranges, values)


def curve(metrics: Mapping[str, float | str], prefix: str = "") -> list[Range]:
    """The ranges that `metrics` has a loss for, in order."""
    names = {end: f"{prefix}{POSITION_METRIC}{end}" for end in ENDS}
    return [
        Range(end // 2 if end > ENDS[0] else 1, end, float(metrics[name]))
        for end, name in names.items()
        if metrics.get(name, "") != ""
    ]
