"""Share a sequence's tokens over a ring, so that token counts and attention cost are both even.

Short documents go whole to the least loaded rank. The longest ones form a pool that fills what each rank still
lacks. The pool is laid out in a line, cheap tokens first and costly tokens last, and every rank takes from both
ends in the ratio that gives it its share of the cost. For one causal document this is the usual zigzag.
"""

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

TOLERANCE = 1.03  # a rank may carry this much of the mean before more documents are cut


class Span(NamedTuple):
    """Tokens `start` to `stop` of the sequence, inside the document that covers `first` to `last`."""

    start: int
    stop: int
    first: int
    last: int

    @property
    def tokens(self) -> int:
        return self.stop - self.start

    def cut(self, start: int, stop: int) -> "Span":
        return Span(start, stop, self.first, self.last)

    def cost(self, causal: bool) -> int:
        """Twice the number of query-key pairs that these tokens attend to."""
        return self.tokens * (self.start + self.stop + 1 - 2 * self.first if causal else 2 * (self.last - self.first))


Partition = tuple[tuple[Span, ...], ...]  # each rank's spans, in sequence order


def even_sizes(total: int, parts: int) -> list[int]:
    """The sizes that `torch.tensor_split` gives."""
    return [total // parts + (part < total % parts) for part in range(parts)]


@lru_cache(maxsize=16)
def partition(bounds: tuple[int, ...], causal: bool, ranks: int) -> Partition:
    """The most even partition found, cutting as few documents as possible."""
    documents = sorted((Span(a, b, a, b) for a, b in pairwise(bounds) if b > a), key=lambda span: -span.tokens)
    costs = [document.cost(causal) for document in documents]
    mean_tokens, mean_cost = bounds[-1] / ranks, sum(costs) / ranks
    most_tokens = max(mean_tokens * TOLERANCE, -(-bounds[-1] // ranks))
    pooled = sum(d.tokens > most_tokens or cost > mean_cost * TOLERANCE for d, cost in zip(documents, costs))

    attempts = []
    while True:
        shares = _deal(documents[pooled:], costs[pooled:], ranks, mean_tokens, mean_cost)
        _fill(shares, _Pool(documents[:pooled], causal), bounds[-1])
        excess = max(max(share.tokens / most_tokens, share.cost / mean_cost / TOLERANCE) for share in shares)
        attempts.append((excess, shares))
        if excess <= 1 or pooled == len(documents):
            break
        pooled = min(max(1, 2 * pooled), len(documents))
    _, best = min(attempts, key=lambda attempt: attempt[0])
    return tuple(tuple(_joined(share.spans)) for share in best)


class _Share:
    """What one rank holds so far."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.tokens = self.cost = 0

    def add(self, span: Span, cost: int) -> None:
        self.spans.append(span)
        self.tokens += span.stop - span.start
        self.cost += cost


class _Pool:
    """The documents that may be cut, in a line: tokens that cost less than the mean, then those that cost more."""

    def __init__(self, documents: Sequence[Span], causal: bool) -> None:
        self.causal = causal
        tokens = sum(document.tokens for document in documents)
        if causal and tokens:
            middle = sum(document.cost(causal) for document in documents) // (2 * tokens)
            heads = [d.cut(d.start, min(d.start + middle, d.stop)) for d in documents]
            tails = [d.cut(d.start + middle, d.stop) for d in reversed(documents) if d.tokens > middle]
            self.spans = heads + tails  # the longest document lies at both ends, so that it reaches few ranks
        else:
            self.spans = sorted(documents, key=lambda span: span.tokens)
        self.offsets = [0, *accumulate(span.tokens for span in self.spans)]
        self.costs = [0, *accumulate(span.cost(causal) for span in self.spans)]
        self.front, self.back = 0, tokens  # what lies between them is not yet taken

    def take(self, tokens: int, cost: float) -> list[Span]:
        """`tokens` tokens from the two ends, as near to `cost` as they can be."""
        untaken = self._cost_before(self.back) - self._cost_before(self.front)

        def shortfall(from_front: int) -> float:
            left = self._cost_before(self.back - tokens + from_front) - self._cost_before(self.front + from_front)
            return cost - (untaken - left)

        crossing = bisect_left(range(tokens), True, key=lambda from_front: shortfall(from_front) > 0)
        from_front = min((tokens, crossing, max(crossing - 1, 0), 0), key=lambda count: abs(shortfall(count)))
        front, back = self.front + from_front, self.back - tokens + from_front
        taken = [*self._between(self.front, front), *self._between(back, self.back)]
        self.front, self.back = front, back
        return taken

    def _cost_before(self, offset: int) -> int:
        index = bisect_right(self.offsets, offset) - 1
        if offset == self.offsets[index]:
            return self.costs[index]
        span = self.spans[index]
        return self.costs[index] + span.cut(span.start, span.start + offset - self.offsets[index]).cost(self.causal)

    def _between(self, start: int, stop: int) -> Iterator[Span]:
        index = bisect_right(self.offsets, start) - 1
        while start < stop:
            end, shift = min(stop, self.offsets[index + 1]), self.spans[index].start - self.offsets[index]
            yield self.spans[index].cut(start + shift, end + shift)
            start, index = end, index + 1


def _deal(
    documents: Sequence[Span], costs: Sequence[int], ranks: int, mean_tokens: float, mean_cost: float
) -> list[_Share]:
    """Give each document, longest first, to the least loaded rank."""
    shares = [_Share() for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    for document, cost in zip(documents, costs):
        rank = loads[0][1]
        share = shares[rank]
        share.add(document, cost)
        heapq.heapreplace(loads, (share.tokens / mean_tokens + share.cost / mean_cost, rank))
    return shares


def _fill(shares: list[_Share], pool: _Pool, total_tokens: int) -> None:
    """Hand the whole pool out. Ranks that need the costliest tokens choose first, while there are some."""
    available = pool.back
    if not available:
        return
    room = [max(quota - share.tokens, 0) for quota, share in zip(even_sizes(total_tokens, len(shares)), shares)]
    total_room = sum(room)
    counts = [b - a for a, b in pairwise(before * available // total_room for before in accumulate(room, initial=0))]
    takers = [(share, count) for share, count in zip(shares, counts) if count]
    cost_left = pool.costs[-1] + sum(share.cost for share, _ in takers)
    mean_cost = cost_left / len(takers)
    any_whole = available < total_tokens  # otherwise the ranks are alike, and keep their order
    takers.sort(key=lambda taker: (taker[0].cost - mean_cost) / taker[1] * any_whole)
    for served, (share, count) in enumerate(takers):
        for span in pool.take(count, cost_left / (len(takers) - served) - share.cost):
            share.add(span, span.cost(pool.causal))
        cost_left -= share.cost


def _joined(spans: list[Span]) -> list[Span]:
    """In sequence order, with adjacent pieces of one document made one."""
    joined: list[Span] = []
    for span in sorted(spans):
        if joined and joined[-1].stop == span.start and joined[-1].first == span.first:
            span = span.cut(joined.pop().start, span.stop)
        joined.append(span)
    return joined
