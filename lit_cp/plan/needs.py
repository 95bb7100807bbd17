"""Which keys each rank of a ring needs from the others. Only documents that are cut take part."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator

from lit_cp.plan.mask import Mask, overlap, union
from lit_cp.plan.partition import Partition


def cut_pieces(mask: Mask, run: range) -> tuple[range, ...]:
    """The tokens of a run whose documents go on outside it."""
    first, last = mask.bounds[bisect_left(mask.bounds, run.start)], mask.bounds[bisect_right(mask.bounds, run.stop) - 1]
    return union((overlap(run, range(run.start, first)), overlap(run, range(last, run.stop))))


def _seen(mask: Mask, owned: Partition) -> Iterator[tuple[tuple[range, ...], tuple[range, ...]]]:
    """For each rank: its cut pieces, and the keys that they see, which include themselves."""
    for runs in owned:
        pieces = tuple(piece for run in runs for piece in cut_pieces(mask, run))
        yield pieces, union(row.k for piece in pieces for row in mask.rows(piece))


def fetched_rows(mask: Mask, owned: Partition) -> int:
    """By all ranks together, in one pass."""
    return sum(sum(map(len, keys)) - sum(map(len, pieces)) for pieces, keys in _seen(mask, owned))


def distances(mask: Mask, owned: Partition) -> list[int]:
    """The ring distances over which any rank needs a row."""
    ranks, seen = len(owned), list(_seen(mask, owned))
    owners = sorted((piece.start, rank) for rank, (pieces, _) in enumerate(seen) for piece in pieces)
    starts, found = [start for start, _ in owners], {0}
    for rank, (_, keys) in enumerate(seen):
        for run in keys:
            holders = owners[bisect_right(starts, run.start) - 1 : bisect_left(starts, run.stop)]
            found.update((rank - holder) % ranks for _, holder in holders)
        if len(found) == ranks:
            break
    return sorted(found - {0})
