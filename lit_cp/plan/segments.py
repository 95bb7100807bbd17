"""Cut a block of the attention mask into segments of the four shapes that fused kernels compute.

Load balancing cuts documents anywhere, so the diagonal can cross a block at any offset. Flash kernels take no
offset: they align the last query with the last key. `cover` therefore splits a block until each part is full, causal,
anticausal or a sliding window. It trims queries that see no key, whose softmax would be undefined.
"""

from collections.abc import Iterator
from typing import NamedTuple

from lit_cp.plan.mask import FAR, Band, visible


class Window(NamedTuple):
    """How far a query sees to either side of its diagonal key, with the last query aligned to the last key."""

    left: int | None
    right: int | None


FULL = Window(None, None)
CAUSAL = Window(None, 0)  # always square, so kernels that align the first query instead agree
ANTICAUSAL = Window(0, None)  # always square: flash kernels mis-mask this shape when queries outnumber keys
# The fourth shape is the sliding Window(width, 0), with at least as many keys as queries.


class Segment(NamedTuple):
    """Query rows and key rows in which every query sees a key and every key is seen."""

    q: range
    k: range
    window: Window

    @property
    def band(self) -> Band:
        left, right = self.window
        return Band(-FAR if right is None else -right, FAR if left is None else left).shifted(self.q.stop - self.k.stop)

    @property
    def pairs(self) -> int:
        """About how many query-key pairs are visible."""
        if self.window in (CAUSAL, ANTICAUSAL):
            return len(self.q) * (len(self.q) + 1) // 2
        return len(self.q) * (len(self.k) if self.window.left is None else self.window.left + 1)


def cover(q: range, k: range, band: Band) -> Iterator[Segment]:
    """Segments that hold every visible pair of the block exactly once."""
    if len(q) == len(k) > 1 and q.start - k.start == band.nearest and band.farthest - band.nearest >= len(q):
        yield Segment(q, k, CAUSAL)  # a whole causal document, as nearly every block of a packed batch is
        return
    q, k = visible(q, k, band)
    if not q:
        return
    cut_above = q.start - band.nearest < k.stop - 1  # the first query misses the last key
    cut_below = q.stop - 1 - band.farthest > k.start  # the last query misses the first key

    def split_queries(at: int) -> Iterator[Segment]:
        yield from cover(range(q.start, at), k, band)
        yield from cover(range(at, q.stop), k, band)

    def split_keys(at: int) -> Iterator[Segment]:
        yield from cover(q, range(k.start, at), band)
        yield from cover(q, range(at, k.stop), band)

    if not cut_above and not cut_below:
        yield Segment(q, k, FULL)
    elif cut_above and q.stop - band.nearest > k.stop:
        yield from split_queries(k.stop + band.nearest)
    elif cut_above and cut_below:
        yield Segment(q, k, Window(band.farthest - band.nearest, 0))
    elif cut_above:
        yield from split_keys(k.stop - len(q)) if len(k) > len(q) else [Segment(q, k, CAUSAL)]
    elif q.stop - band.farthest < k.stop:
        yield from split_keys(q.stop - band.farthest)
    else:
        yield from split_queries(q.stop - len(k)) if len(q) > len(k) else [Segment(q, k, ANTICAUSAL)]
