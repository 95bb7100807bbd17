"""Find the ranks whose slices of a tensor form one strided view, so that one copy packs them all into a message."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple


class Strided(NamedTuple):
    """Slices of one dimension, one for each of several consecutive ranks. They are equally long, and do not overlap."""

    start: int
    size: int
    spacing: int


@lru_cache(maxsize=256)  # every layer asks for the same ones
def strided_runs(by_rank: tuple[tuple[range, ...], ...], first_rank: int = 0) -> dict[range, list[Strided]]:
    """Group consecutive ranks, greedily. `by_rank[r][t]` is the slice of tensor t for rank `first_rank + r`."""
    runs, start = {}, 0
    while start < len(by_rank):
        stop = start + 1
        while stop < len(by_rank) and all(map(_is_strided, zip(*by_rank[start : stop + 1]))):
            stop += 1
        runs[range(first_rank + start, first_rank + stop)] = [*map(_strided, zip(*by_rank[start:stop]))]
        start = stop
    return runs


def _strided(slices: Sequence[range]) -> Strided:
    first = slices[0]
    if not first:
        return Strided(0, 0, 0)
    return Strided(first.start, len(first), slices[1].start - first.start if len(slices) > 1 else len(first))


def _is_strided(slices: Sequence[range]) -> bool:
    start, size, spacing = _strided(slices)
    wanted = (range(start + index * spacing, start + index * spacing + size) for index in range(len(slices)))
    return spacing >= size and list(wanted) == list(slices)  # empty ranges are all equal
