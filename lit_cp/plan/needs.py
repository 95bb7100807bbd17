"""Which keys each rank of a ring needs from the others. Only documents that are cut take part."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import lru_cache

from lit_cp.plan.mask import Mask, overlap, union
from lit_cp.plan.partition import Partition


@lru_cache(maxsize=8)
def cut_pieces(mask: Mask, owned: Partition) -> Partition:
    """Each rank's tokens whose documents go on outside the run that holds them."""
    bounds = frozenset(mask.bounds)  # most runs are whole documents, and are passed over with two look-ups
    cut_runs = ([run for run in runs if run.start not in bounds or run.stop not in bounds] for runs in owned)
    return tuple(tuple(piece for run in runs for piece in _cut_ends(mask, run)) for runs in cut_runs)


def _cut_ends(mask: Mask, run: range) -> tuple[range, ...]:
    """What lies before the first bound in a run, and after the last."""
    first, last = mask.bounds[bisect_left(mask.bounds, run.start)], mask.bounds[bisect_right(mask.bounds, run.stop) - 1]
    return union((overlap(run, range(run.start, first)), overlap(run, range(last, run.stop))))


def _seen(mask: Mask, owned: Partition) -> Iterator[tuple[tuple[range, ...], tuple[range, ...]]]:
    """For each rank: its cut pieces, and the keys that they see, which include themselves."""
    for pieces in cut_pieces(mask, owned):
        yield pieces, union(row.k for piece in pieces for row in mask.rows(piece))


def fetched_rows(mask: Mask, owned: Partition) -> int:
    """Count the KV rows that all ranks together fetch in one pass."""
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
