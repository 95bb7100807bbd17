"""Cut a segment into tiles, for kernels that take a mask where others take a window."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lit_cp.plan.mask import Band, visible
from lit_cp.plan.segments import Segment


def query_tiles(segment: Segment, size: int) -> Iterator[tuple[range, range]]:
    """Runs of at most `size` queries, each with all the keys that it sees."""
    for start in range(0, len(segment.q), size):
        yield visible(segment.q[start : start + size], segment.k, segment.band)


def hidden_pairs(q: range, k: range, band: Band, device: torch.device) -> Tensor | None:
    """True where a query may not see a key; None if every query sees every key."""
    if q.start - k[-1] >= band.nearest and q[-1] - k.start <= band.farthest:
        return None
    queries, keys = torch.arange(q.start, q.stop, device=device)[:, None], torch.arange(k.start, k.stop, device=device)
    return (keys > queries - band.nearest) | (keys < queries - band.farthest)


def cut(x: Tensor, rows: range) -> Tensor:
    return x[rows.start : rows.stop]
