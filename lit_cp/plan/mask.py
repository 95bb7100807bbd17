"""Which queries see which keys, as a value. Documents, chunks, windows and bidirectional blocks are all slices.

A dense mask would be quadratic in the length, so a mask is a list of slices: a range of queries, a range of keys,
and a band of allowed distances between them. Load balancing and the ring's plan ask two things of it, both by
bisection: which keys some queries see (`rows`), and how many query-key pairs that is (`pairs`), which is their cost. A
mask is immutable and hashable, so that partitions and plans can be cached by it.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import NamedTuple

FAR = 1 << 60  # stands for "no limit"


class Band(NamedTuple):
    """A query sees a key when `nearest <= query - key <= farthest`."""

    nearest: int
    farthest: int

    def shifted(self, by: int) -> "Band":
        return Band(self.nearest + by, self.farthest + by)


CAUSAL_BAND, ANY_KEY, LATER_KEYS = Band(0, FAR), Band(-FAR, FAR), Band(-FAR, -1)


class Slice(NamedTuple):
    """The pairs of a block of queries and keys that lie in a band."""

    q: range
    k: range
    band: Band

    def pairs(self, stop: int = FAR) -> int:
        """Count the visible pairs of the queries before `stop`."""
        q, k, band = self
        if stop < q.stop:
            q = range(q.start, stop)
        if band == CAUSAL_BAND and q.start == k.start and q.stop <= k.stop:  # the usual case, in a third of the time
            return len(q) * (len(q) + 1) // 2
        return _pairs_from(q, k, band.nearest) - _pairs_from(q, k, band.farthest + 1)


@dataclass(frozen=True)
class Mask:
    """Slices that share no pair, in the order of their first queries. Every token is a query of one."""

    slices: tuple[Slice, ...]

    @staticmethod
    def of(
        bounds: Sequence[int],
        causal: bool = True,
        chunk: int | None = None,
        bidirectional: Iterable[Sequence[int]] = (),
    ) -> "Mask":
        """Build the mask of documents with these `bounds` (cu_seqlens).

        Nothing sees past its document or its chunk, not even inside a `bidirectional` range.
        """
        if chunk is not None:
            bounds = [*(start for a, b in pairwise(bounds) for start in range(a, b, chunk)), bounds[-1]]
        band = CAUSAL_BAND if causal else ANY_KEY
        slices = [Slice(part, part, band) for part in map(range, bounds, bounds[1:]) if part]
        if causal and (ahead := list(_looking_ahead(bounds, bidirectional))):
            slices = sorted(slices + ahead, key=lambda piece: piece.q.start)
        return Mask(tuple(slices))

    def within(self, window: int | None) -> "Mask":
        """Apply a sliding window: keep only the pairs with `|query - key| < window`."""
        if window is None or window >= self.tokens:
            return self
        narrowed = (Slice(q, k, Band(max(a, 1 - window), min(b, window - 1))) for q, k, (a, b) in self.slices)
        return Mask(tuple(piece for piece in narrowed if piece.band.nearest <= piece.band.farthest))

    def reaching(self, window: int, in_blocks: bool) -> "Mask":
        """A window on the earlier keys alone. Unless `in_blocks`, a bidirectional range still sees all of itself."""
        slices = [Slice(q, k, Band(nearest, min(farthest, window - 1))) for q, k, (nearest, farthest) in self.slices]
        if not in_blocks:
            slices += [Slice(q, k, Band(window, FAR)) for q, k, band in self.slices if band == LATER_KEYS]
        return Mask(tuple(sorted(slices, key=lambda piece: piece.q.start)))

    def with_keys(self, keys: Sequence[range]) -> "Mask":
        """Only these keys, which ascend, as when an encoder's rows are padded. Each document must keep one."""
        starts = [run.start for run in keys]

        def kept(k: range) -> Iterator[range]:
            near = keys[max(bisect_right(starts, k.start) - 1, 0) : bisect_left(starts, k.stop)]
            return filter(None, (overlap(k, run) for run in near))

        return Mask(tuple(Slice(q, part, band) for q, k, band in self.slices for part in kept(k)))

    @property
    def tokens(self) -> int:
        return self.bounds[-1]

    @cached_property
    def bounds(self) -> tuple[int, ...]:
        """The documents' bounds as attention sees them: the shortest runs of tokens that no slice reaches out of."""
        spans = [
            (q.start, q.stop) if q is k else (min(q.start, k.start), max(q.stop, k.stop)) for q, k, _ in self.slices
        ]
        found = [0]
        for start, stop in sorted(spans):
            if start < found[-1]:
                found[-1] = max(found[-1], stop)
            else:
                found.append(stop)
        return tuple(found)

    @cached_property
    def document_pairs(self) -> list[int]:
        """The cost of each document that `bounds` gives."""
        if len(self.slices) == len(self.bounds) - 1:  # a slice for each, so there is nothing to search
            return self._slice_pairs
        return [after - before for before, after in pairwise(map(self.pairs_before, self.bounds))]

    def rows(self, q: range) -> Iterator[Slice]:
        """What these queries see, cut down to the queries and keys that take part."""
        for lane in self._lanes:
            for piece in lane.slices[max(bisect_right(lane.starts, q.start) - 1, 0) : bisect_left(lane.starts, q.stop)]:
                queries, keys = visible(overlap(q, piece.q), piece.k, piece.band)
                if queries:
                    yield Slice(queries, keys, piece.band)

    def pairs_before(self, token: int) -> int:
        """How many pairs the queries before `token` have: the cost of attending with them."""
        total = 0
        for lane in self._lanes:
            if (index := bisect_left(lane.starts, token) - 1) >= 0:
                is_whole = token >= lane.slices[index].q.stop
                total += lane.pairs[index + 1] if is_whole else lane.pairs[index] + lane.slices[index].pairs(token)
        return total

    def pairs(self, q: range) -> int:
        return self.pairs_before(q.stop) - self.pairs_before(q.start)

    @cached_property
    def _lanes(self) -> list["_Lane"]:
        if all(a.q.stop <= b.q.start for a, b in pairwise(self.slices)):  # as without bidirectional ranges
            return [_Lane.of(self.slices, self._slice_pairs)]
        lanes: list[list[Slice]] = []
        for piece in self.slices:
            for lane in lanes:
                if lane[-1].q.stop <= piece.q.start:
                    lane.append(piece)
                    break
            else:
                lanes.append([piece])
        return [_Lane.of(lane, map(Slice.pairs, lane)) for lane in lanes]

    @cached_property
    def _slice_pairs(self) -> list[int]:
        return list(map(Slice.pairs, self.slices))

    @cached_property
    def _hash(self) -> int:
        return hash(self.slices)

    def __hash__(self) -> int:
        return self._hash


class _Lane(NamedTuple):
    """Slices that share no query, so that a query's can be found by bisection."""

    slices: Sequence[Slice]
    starts: list[int]
    pairs: list[int]  # of the slices before each

    @staticmethod
    def of(slices: Sequence[Slice], pairs: Iterable[int]) -> "_Lane":
        return _Lane(slices, [piece.q.start for piece in slices], [0, *accumulate(pairs)])


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def visible(q: range, k: range, band: Band) -> tuple[range, range]:
    """The queries that see any of the keys, and the keys that they see."""
    q = range(max(q.start, k.start + band.nearest), min(q.stop, k.stop + band.farthest))
    k = range(max(k.start, q.start - band.farthest), min(k.stop, q.stop - band.nearest))
    return (q, k) if q and k else (range(0), range(0))


def union(runs: Iterable[range]) -> tuple[range, ...]:
    """Merge ranges that overlap or adjoin. The result ascends, and has no empty range."""
    merged: list[range] = []
    start = stop = -FAR  # of the run that is being extended
    for run in sorted(filter(None, runs), key=attrgetter("start")):
        if run.start > stop:
            merged.append(run)
            start, stop = run.start, run.stop
        elif run.stop > stop:
            stop = run.stop
            merged[-1] = range(start, stop)
    return tuple(merged)


def _looking_ahead(bounds: Sequence[int], ranges: Iterable[Sequence[int]]) -> Iterator[Slice]:
    """What bidirectional ranges add to a causal mask. Where two overlap, a query sees to the end of the later one."""
    blocks: list[range] = []
    for start, stop in sorted(map(tuple, ranges)):
        inner = bounds[bisect_right(bounds, start) : bisect_left(bounds, stop)]
        for a, b in pairwise([start, *inner, stop]):
            blocks.append(range(a, b))
    steps: list[range] = []
    for block in sorted(blocks, key=lambda block: (block.start, -block.stop)):
        if len(block) > 1 and (not steps or block.stop > steps[-1].stop):
            steps.append(block)
    for block, following in pairwise([*steps, range(FAR, FAR)]):
        yield Slice(range(block.start, min(block.stop, following.start)), block, LATER_KEYS)


def _pairs_from(q: range, k: range, distance: int) -> int:
    """How many pairs have `query - key >= distance`."""
    if distance <= q.start - k.stop + 1:
        return len(q) * len(k)
    if distance >= q.stop - k.start:
        return 0

    def triangle(side: int) -> int:
        return side * (side + 1) // 2 if side > 0 else 0

    last, first = q.stop - distance, q.start - distance
    return triangle(last - k.start) - triangle(first - k.start) - triangle(last - k.stop) + triangle(first - k.stop)
