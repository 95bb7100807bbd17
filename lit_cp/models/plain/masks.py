"""Read a dense attention mask as slices: causal, windows, documents, prefixes, padding, and any of them together."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lit_cp.plan.mask import FAR, Band, Mask, Slice, overlap, visible

_HIDDEN = -9984.0  # the least that models add to hide a key: -1e4, in bf16
_AT_ONCE = 2**26  # entries of a mask that are read at a time


@dataclass(frozen=True)
class Sight:
    """Query i sees the `present` keys from `first[i]` up to `stop[i]`. Each array has an entry a token."""

    first: np.ndarray
    stop: np.ndarray
    present: np.ndarray
    is_finite: bool = False  # a hidden key gets a finite score, so a query that sees none attends to them all

    @staticmethod
    def causal(tokens: int) -> "Sight":
        return Sight(np.zeros(tokens, int), np.arange(1, tokens + 1), np.ones(tokens, bool))

    def __and__(self, other: "Sight") -> "Sight":
        first, stop = np.maximum(self.first, other.first), np.minimum(self.stop, other.stop)
        return Sight(first, stop, self.present & other.present, self.is_finite or other.is_finite)

    def reordered(self, order: np.ndarray) -> "Sight | None":
        """For the tokens in another order. None unless all queries see the same keys."""
        if np.ptp(self.first) or np.ptp(self.stop):
            return None
        present = self.present[order] & (self.first <= order) & (order < self.stop)
        return Sight(np.zeros_like(order), np.full_like(order, len(order)), present, self.is_finite)

    @property
    def counts(self) -> np.ndarray:
        before = np.concatenate([[0], self.present.cumsum()])
        return np.maximum(before[self.stop] - before[self.first], 0)

    def mask(self) -> Mask | None:
        """A query that sees no key is given itself. None if it takes so many slices that a dense mask is faster."""
        tokens, blind = len(self.first), self.counts == 0
        if self.is_finite and blind.any():
            return None
        most = 64 + tokens // 16
        edges = np.flatnonzero(np.diff(self.present, prepend=False, append=False)).tolist()
        keys = [range(start, stop) for start, stop in zip(edges[::2], edges[1::2])]
        # From one query to the next, each end of the keys stays or moves by one. Otherwise a slice ends: -1.
        lower, upper = np.diff(self.first), np.diff(self.stop)
        smooth = np.isin(lower, (0, 1)) & np.isin(upper, (0, 1)) & ~blind[:-1] & ~blind[1:]
        moves = np.append(np.where(blind[:-1] & blind[1:], 4, np.where(smooth, 2 * lower + upper, -1)), -1)
        changes = np.flatnonzero(np.diff(moves)) + 1
        slices: list[Slice] = []
        start = 0
        while start < tokens and len(slices) <= most and len(keys) <= most:
            move = int(moves[start])
            last = start if move < 0 else int(changes[np.searchsorted(changes, start, "right")])
            q, first, stop = range(start, last + 1), int(self.first[start]), int(self.stop[start])
            if blind[start]:
                slices.append(Slice(q, q, Band(0, 0)))
            else:
                band = Band(start + 1 - stop if move in (1, 3) else -FAR, start - first if move in (2, 3) else FAR)
                parts = (visible(q, overlap(range(first, int(self.stop[last])), run), band) for run in keys)
                slices += [Slice(queries, seen, band) for queries, seen in parts if queries]
            start = q.stop
        return Mask(tuple(sorted(slices, key=lambda piece: piece.q.start))) if start == tokens else None


def read(mask: Tensor, tokens: int) -> list[Sight] | None:
    """What each row of `[batch, heads, queries, keys]` allows, as SDPA takes it. None if it is of another kind."""
    for dim in range(3):
        mask = mask.narrow(dim, 0, 1) if mask.stride(dim) == 0 else mask
    if mask.requires_grad or mask.shape[3] != tokens or mask.shape[2] not in (1, tokens):
        return None
    if not all(torch.equal(mask[:, 0], head) for head in mask.unbind(1)[1:]):
        return None
    sights = [_sight(row, tokens) for row in mask[:, 0]]
    return None if None in sights else [sight for sight in sights if sight is not None]


def _sight(mask: Tensor, tokens: int) -> Sight | None:
    present, rows = mask.new_zeros(tokens, dtype=torch.bool), []
    is_bias = is_finite = present.new_zeros(())
    for part in mask.split(max(_AT_ONCE // tokens, 1)):
        seen = part if part.dtype == torch.bool else part == 0
        if part.dtype != torch.bool:
            is_bias = is_bias | ~(seen | (part <= _HIDDEN)).all()
            is_finite = is_finite | ~(seen | part.isneginf()).all()
        present |= seen.any(0)
        count, first, from_end = seen.sum(1), seen.byte().argmax(1), seen.flip(1).byte().argmax(1)
        rows.append(torch.stack([count, first, torch.where(count > 0, tokens - from_end, 0)]))
    counts, firsts, stops = torch.cat(rows, 1).expand(3, tokens).cpu().numpy()
    sight = Sight(firsts, stops, present.cpu().numpy(), bool(is_finite))
    return sight if not is_bias and np.array_equal(sight.counts, counts) else None
