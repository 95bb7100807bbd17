"""The loss by position in the document, over ranges that double."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

POSITION_METRIC = "val_loss_before_"  # followed by the end of a range of positions
INITIAL = "initial_"  # before a metric's name: its value before training
ENDS = [2**power for power in range(4, 32)]


class Range(NamedTuple):
    """The mean loss of the positions from `start` up to, but without, `end`."""

    start: int
    end: int
    loss: float


def totals(losses: Tensor, is_labelled: Tensor, positions: Tensor) -> Tensor:
    """Return `[2, ranges]`: for each range of positions, the summed loss and the number of tokens in the loss mask.

    The arguments are `[1, tokens]`. The result can be summed over batches and data-parallel ranks.
    """
    ranges = torch.bucketize(positions[0], positions.new_tensor(ENDS), right=True)
    values = torch.cat([losses * is_labelled, is_labelled]).double()
    return values.new_zeros(2, len(ENDS)).index_add_(1, ranges, values)


def curve(metrics: Mapping[str, float | str], prefix: str = "") -> list[Range]:
    """Return the ranges that `metrics` has a loss for, in order. It may be a row of metrics.csv, with blank cells."""
    ranges = []
    for end in ENDS:
        loss = metrics.get(f"{prefix}{POSITION_METRIC}{end}", "")
        if loss != "":
            start = end // 2 if end > ENDS[0] else 1  # position 0 is never predicted
            ranges.append(Range(start, end, float(loss)))
    return ranges
