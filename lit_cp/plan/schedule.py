"""One rank's plan: the KV rows it sends and fetches at each ring step, and the kernel calls that use them."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise

from lit_cp.plan.mask import CAUSAL, FULL, Band, Segment, Window, cover, visible
from lit_cp.plan.partition import Partition, Span, partition


@dataclass(frozen=True, eq=False)
class Rows:
    """Runs of rows in a tensor, read one after another."""

    runs: tuple[range, ...]

    @cached_property
    def offsets(self) -> tuple[int, ...]:
        return (0, *accumulate(map(len, self.runs)))

    @cached_property
    def longest(self) -> int:
        return max(map(len, self.runs))

    @cached_property
    def as_slice(self) -> slice | None:
        """The same rows as one slice, where the runs adjoin."""
        if any(a.stop != b.start for a, b in pairwise(self.runs)):
            return None
        return slice(self.runs[0].start, self.runs[-1].stop) if self.runs else slice(0, 0)

    def __len__(self) -> int:
        return self.offsets[-1]


@dataclass(frozen=True, eq=False)
class Call:
    """One variable-length kernel call: run i of `q` attends to run i of `k`. No query appears twice."""

    q: Rows
    k: Rows
    window: Window

    def packed_segments(self) -> Iterator[Segment]:
        """The segments, numbered as rows of the tensors that the kernel is handed."""
        for q, k in zip(pairwise(self.q.offsets), pairwise(self.k.offsets)):
            yield Segment(range(*q), range(*k), self.window)


@dataclass(frozen=True)
class Step:
    """Send `send` to the rank `distance` ahead, and get `fetch` rows from the rank `distance` behind."""

    distance: int
    send: Rows
    fetch: int
    calls: tuple[Call, ...]  # their keys are the fetched rows


@dataclass(frozen=True)
class Plan:
    """Local work comes in halves: in backward, one hides the first fetch and the other the last return."""

    before: tuple[Call, ...]
    steps: tuple[Step, ...]
    after: tuple[Call, ...]
    local_pairs: int


Held = dict[int, list[tuple[Span, int]]]  # document -> a rank's spans of it, each with its first local row


@lru_cache(maxsize=32)
def plan(bounds: tuple[int, ...], causal: bool, window: int | None, ranks: int, rank: int) -> Plan:
    """Every rank's plan has the same steps, so that all of them make the same exchanges."""
    spans, band = partition(bounds, causal, ranks), Band.of(causal, window)
    mine = _held(spans[rank])
    local = [segment for block in _blocks(mine, mine, band) for segment in cover(*block)]

    steps = []
    for distance in _distances(spans, band):
        ahead, behind = _held(spans[(rank + distance) % ranks]), _held(spans[(rank - distance) % ranks])
        send = _union(visible(*block)[1] for block in _blocks(ahead, mine, band))
        segments = [segment for block in _blocks(mine, behind, band) for segment in cover(*block)]
        fetch = _union(segment.k for segment in segments)
        steps.append(Step(distance, send, len(fetch), _calls(_renumbered(segments, fetch))))

    before, after = _halves(local) if steps else (local, [])
    return Plan(_calls(before), tuple(steps), _calls(after), sum(segment.pairs for segment in local))


def _held(spans: tuple[Span, ...]) -> Held:
    held: Held = defaultdict(list)
    for span, row in zip(spans, accumulate((span.tokens for span in spans), initial=0)):
        held[span.first].append((span, row))
    return held


def _blocks(queries: Held, keys: Held, band: Band) -> Iterator[tuple[range, range, Band]]:
    """Each pair of spans from one document, with the mask restated in the two ranks' row numbers."""
    for document, q_spans in queries.items():
        for k, k_row in keys.get(document, ()):
            for q, q_row in q_spans:
                shift = (q_row - q.start) - (k_row - k.start)
                yield range(q_row, q_row + q.tokens), range(k_row, k_row + k.tokens), band.shifted(shift)


def _distances(spans: Partition, band: Band) -> list[int]:
    """The ring distances over which any rank needs a row."""
    ranks = len(spans)
    pieces = sorted(
        (span, rank) for rank in range(ranks) for span in spans[rank] if span.tokens < span.last - span.first
    )
    found = {0}
    for index, (later, later_rank) in enumerate(pieces):
        for earlier, earlier_rank in (pieces[i] for i in range(index - 1, -1, -1)):
            if earlier.first != later.first or later.start - (earlier.stop - 1) > band.farthest:
                break
            found.add((later_rank - earlier_rank) % ranks)
            if band.nearest < 0:
                found.add((earlier_rank - later_rank) % ranks)
        if len(found) == ranks:
            break
    return sorted(found - {0})


def _union(runs: Iterable[range]) -> Rows:
    merged: list[range] = []
    for run in sorted(filter(None, runs), key=lambda run: run.start):
        if merged and run.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, run.stop))
        else:
            merged.append(run)
    return Rows(tuple(merged))


def _renumbered(segments: list[Segment], fetch: Rows) -> Iterator[Segment]:
    """Turn the owner's key rows into rows of the message that carries them."""
    starts = [run.start for run in fetch.runs]
    for segment in segments:
        index = bisect_right(starts, segment.k.start) - 1
        start = fetch.offsets[index] + segment.k.start - starts[index]
        yield segment._replace(k=range(start, start + len(segment.k)))


def _halves(segments: list[Segment]) -> tuple[list[Segment], list[Segment]]:
    """Two lists of about equal cost. A segment is cut only if it would leave them far apart."""
    costs = list(accumulate((segment.pairs for segment in segments), initial=0))
    half = costs[-1] / 2
    index = min(range(len(costs)), key=lambda index: abs(costs[index] - half))
    if abs(costs[index] - half) <= half / 4:
        return segments[:index], segments[index:]
    index = bisect_right(costs, half) - 1
    middle = segments[index]
    share = (half - costs[index]) / middle.pairs
    rows = int(len(middle.q) * (math.sqrt(share) if middle.window == CAUSAL else share))
    top, bottom = (list(cover(q, middle.k, middle.band)) for q in (middle.q[:rows], middle.q[rows:]))
    return segments[:index] + top, bottom + segments[index + 1 :]


def _calls(segments: Iterable[Segment]) -> tuple[Call, ...]:
    """Batch segments by window. A further call is opened only where two of them share queries."""
    batches: dict[Window, list[list[Segment]]] = defaultdict(list)
    for segment in _coalesced(segments):
        candidates = batches[segment.window]
        batch = next((batch for batch in candidates if batch[-1].q.stop <= segment.q.start), None)
        if batch is None:
            candidates.append([segment])
        else:
            batch.append(segment)
    return tuple(
        Call(Rows(tuple(s.q for s in batch)), Rows(tuple(s.k for s in batch)), window)
        for window, candidates in batches.items()
        for batch in candidates
    )


def _coalesced(segments: Iterable[Segment]) -> list[Segment]:
    """In query order, with unmasked segments that lie side by side or one above the other made one."""
    merged: list[Segment] = []
    for segment in sorted(segments, key=lambda s: (s.window != FULL, s.q.start, s.k.start)):
        while merged and segment.window == FULL:
            last = merged[-1]
            beside = last.q == segment.q and last.k.stop == segment.k.start
            above = last.k == segment.k and last.q.stop == segment.q.start
            if not (beside or above):
                break
            merged.pop()
            segment = Segment(range(last.q.start, segment.q.stop), range(last.k.start, segment.k.stop), FULL)
        merged.append(segment)
    return merged
