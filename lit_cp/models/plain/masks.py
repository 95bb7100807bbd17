"""Read a dense attention mask as the slices that ring attention takes.

Causal order, windows, documents, prefixes, padding and their intersections have one thing in common: each query sees
one range of keys, less the keys that no query sees. A mask is first read into that form, and then cut into slices. It
must come out as exactly the pairs that it allows, or not at all.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lit_cp.plan.mask import FAR, Band, Mask, Slice, overlap, visible

_HIDDEN = -9984.0  # the least that models add to hide a key: -1e4, in bf16
_ENTRIES_AT_ONCE = 2**26  # of a mask that are read at a time

# How the range of keys changes from one query to the next. The first four are `2 * first's step + stop's step`.
_FIXED, _STOP_MOVES, _FIRST_MOVES, _BOTH_MOVE = range(4)
_BOTH_EMPTY = 4
_JUMP = -1  # any other change, which ends a slice


@dataclass(frozen=True)
class KeyRanges:
    """A mask in which query i sees the `present` keys in `[first[i], stop[i])`. Each array has an entry a token."""

    first: np.ndarray
    stop: np.ndarray
    present: np.ndarray
    is_finite: bool = False  # a hidden key gets a finite score, so a query that sees none attends to them all

    @staticmethod
    def causal(tokens: int) -> "KeyRanges":
        """Return the mask in which each query sees itself and the keys before it."""
        return KeyRanges(np.zeros(tokens, int), np.arange(1, tokens + 1), np.ones(tokens, bool))

    def __and__(self, other: "KeyRanges") -> "KeyRanges":
        first, stop = np.maximum(self.first, other.first), np.minimum(self.stop, other.stop)
        return KeyRanges(first, stop, self.present & other.present, self.is_finite or other.is_finite)

    def reordered(self, order: np.ndarray) -> "KeyRanges | None":
        """Return the mask for the tokens in another order. None unless all queries see the same keys."""
        if np.ptp(self.first) or np.ptp(self.stop):
            return None
        present = self.present[order] & (self.first <= order) & (order < self.stop)
        return KeyRanges(np.zeros_like(order), np.full_like(order, len(order)), present, self.is_finite)

    @property
    def counts(self) -> np.ndarray:
        """The number of keys that each query sees."""
        present_before = np.concatenate([[0], self.present.cumsum()])
        return np.maximum(present_before[self.stop] - present_before[self.first], 0)

    def to_mask(self) -> Mask | None:
        """Cut the mask into slices. None if that cannot be exact, or takes so many that a dense mask is faster.

        A query that sees no key is given itself, to keep its softmax finite. The caller must zero its output.
        """
        tokens, is_empty = len(self.first), self.counts == 0
        if self.is_finite and is_empty.any():
            return None
        most_slices = 64 + tokens // 16
        edges = np.flatnonzero(np.diff(self.present, prepend=False, append=False)).tolist()
        present_runs = [range(start, stop) for start, stop in zip(edges[::2], edges[1::2])]
        moves = self._moves(is_empty)
        changes = np.flatnonzero(np.diff(moves)) + 1

        # Each turn takes the longest run of queries whose ranges all move in the same way.
        slices: list[Slice] = []
        start = 0
        while start < tokens and len(slices) <= most_slices and len(present_runs) <= most_slices:
            move = int(moves[start])
            last = start if move == _JUMP else int(changes[np.searchsorted(changes, start, "right")])
            queries = range(start, last + 1)
            if is_empty[start]:
                slices.append(Slice(queries, queries, Band(0, 0)))
            else:
                slices += self._slices(queries, move, present_runs)
            start = queries.stop
        return Mask(tuple(sorted(slices, key=lambda piece: piece.q.start))) if start == tokens else None

    def _moves(self, is_empty: np.ndarray) -> np.ndarray:
        """Return how the range changes from each query to the next. The last query gets `_JUMP`."""
        first_step, stop_step = np.diff(self.first), np.diff(self.stop)
        is_smooth = np.isin(first_step, (0, 1)) & np.isin(stop_step, (0, 1)) & ~is_empty[:-1] & ~is_empty[1:]
        moves = np.where(is_smooth, 2 * first_step + stop_step, _JUMP)
        moves = np.where(is_empty[:-1] & is_empty[1:], _BOTH_EMPTY, moves)
        return np.append(moves, _JUMP)

    def _slices(self, queries: range, move: int, present_runs: list[range]) -> list[Slice]:
        """Return a slice for each run of present keys that these queries see."""
        start = queries.start
        first, stop = int(self.first[start]), int(self.stop[start])
        # An end of the range that moves with the query is a diagonal, and so an edge of the band.
        nearest = start + 1 - stop if move in (_STOP_MOVES, _BOTH_MOVE) else -FAR
        farthest = start - first if move in (_FIRST_MOVES, _BOTH_MOVE) else FAR
        band, keys = Band(nearest, farthest), range(first, int(self.stop[queries[-1]]))
        slices = []
        for run in present_runs:
            seeing, seen = visible(queries, overlap(keys, run), band)
            if seeing:
                slices.append(Slice(seeing, seen, band))
        return slices


def read_mask(mask: Tensor, tokens: int) -> list[KeyRanges] | None:
    """Read each row of an SDPA mask `[batch, heads, queries, keys]`, or one row if the batch axis is broadcast.

    Returns None for a mask of another kind: a bias, one that is trained, or one that differs between heads.
    """
    for dim in range(3):
        if mask.stride(dim) == 0:
            mask = mask.narrow(dim, 0, 1)
    if mask.requires_grad or mask.shape[3] != tokens or mask.shape[2] not in (1, tokens):
        return None
    if not all(torch.equal(mask[:, 0], head) for head in mask.unbind(1)[1:]):
        return None
    rows = [_read_row(row, tokens) for row in mask[:, 0]]
    return None if None in rows else [row for row in rows if row is not None]


def _read_row(mask: Tensor, tokens: int) -> KeyRanges | None:
    """Read `[queries or 1, keys]`. The flags stay tensors in the loop, so that it does not wait for the device."""
    present = mask.new_zeros(tokens, dtype=torch.bool)
    is_bias = is_finite = present.new_zeros(())
    summaries = []
    for chunk in mask.split(max(_ENTRIES_AT_ONCE // tokens, 1)):
        seen = chunk if chunk.dtype == torch.bool else chunk == 0
        if chunk.dtype != torch.bool:
            is_bias = is_bias | ~(seen | (chunk <= _HIDDEN)).all()
            is_finite = is_finite | ~(seen | chunk.isneginf()).all()
        present |= seen.any(0)
        count = seen.sum(1)
        first = seen.byte().argmax(1)
        stop = torch.where(count > 0, tokens - seen.flip(1).byte().argmax(1), 0)
        summaries.append(torch.stack([count, first, stop]))
    counts, firsts, stops = torch.cat(summaries, 1).expand(3, tokens).cpu().numpy()
    ranges = KeyRanges(firsts, stops, present.cpu().numpy(), bool(is_finite))
    # The ranges cover every key that is seen, so they are exact if they cover no more keys than that.
    return ranges if not is_bias and np.array_equal(ranges.counts, counts) else None
