"""Cut attention into tiles whose shapes repeat from batch to batch, for cuDNN.

cuDNN builds an execution plan for each new shape, in 0.05 to 0.4 s, and documents come in every length. So lengths are
rounded to a grid. Queries can always be padded, since their outputs are dropped. Keys can be padded only under a causal
mask, which hides them from every real query. Elsewhere they are cut down to the grid, and the strip that remains goes
to a variable-length kernel, together with everything that is too small to fill the card in a launch of its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import product

from lit_cp.kernels.base import Share
from lit_cp.kernels.occupancy import floor_power_of_two
from lit_cp.plan.schedule import Call, Rows, calls_of
from lit_cp.plan.segments import CAUSAL, FULL, Segment, cover

# Lengths on the grid between one power of two and the next. Padding a triangle wastes twice what it adds to its side,
# so with these either rounding costs at most 6% of a tile's pairs, and 2% on average.
_CAUSAL_LENGTHS, _KEY_LENGTHS = 32, 16
_WORTH_PADDING = 0.6  # the share of real queries above which a padded tile beats the variable-length kernel


def padded_shape(tile: Call) -> tuple[int, int]:
    """The numbers of queries and keys that cuDNN is given for one of `Tiling`'s tiles."""
    queries, keys = len(tile.q), len(tile.k)
    if tile.window == CAUSAL:
        padded = queries + -queries % _grid_spacing(queries, _CAUSAL_LENGTHS)
        return padded, padded
    # Here two lengths vary. To keep their combinations few, the queries come in powers of two.
    return floor_power_of_two(2 * queries - 1), keys


@dataclass(frozen=True)
class Tiling:
    """The tiles for `heads` query heads on a card that computes `wave_rows` rows at once.

    The sizes in the comments are an H100's.
    """

    heads: int
    wave_rows: int

    def divide(self, call: Call) -> Share:
        """Take a call for each tile, and leave the rest to the next kernel in as few calls as possible."""
        tiles: list[Segment] = []
        rest: list[Segment] = []
        for segment in call.segments():
            for part, is_tile in self._parts(segment):
                (tiles if is_tile else rest).append(part)
        strips = [part for part in rest if self._is_long_strip(part)]
        if not tiles and not strips:
            return Share((), [call])
        left = [*calls_of(part for part in rest if not self._is_long_strip(part))]
        left += (Call.of(piece) for strip in strips for piece in self._cut_strip(strip))
        rows = cache(lambda run: Rows((run,)))  # tiles with the same rows share their indices on the device
        return Share([Call(rows(tile.q), rows(tile.k), tile.window) for tile in tiles], left)

    @property
    def _unit(self) -> int:
        return floor_power_of_two(self.wave_rows)  # 16,384

    @property
    def _largest(self) -> int:
        """A tile's side. It bounds the padded copies and cuDNN's workspace, and one head of it fills the card."""
        return 8 * self._unit  # 131,072

    @property
    def _smallest(self) -> int:
        """An unmasked tile's side: a wave, and at least the 1,024 rows that outweigh merging the tile's result."""
        return max(self._unit // floor_power_of_two(self.heads), self._unit // 16, 1)

    def _parts(self, segment: Segment) -> Iterator[tuple[Segment, bool]]:
        """Parts that hold each pair of the segment once, each with whether it is a tile."""
        if not self._is_worth_a_launch(segment):
            yield segment, False
        elif segment.window == FULL:
            yield from self._unmasked_parts(segment)
        elif len(segment.q) <= self._largest:
            yield segment, True
        else:
            for start in range(0, len(segment.q), self._largest):
                for part in cover(segment.q[start : start + self._largest], segment.k, segment.band):
                    yield from self._parts(part)

    def _is_long_strip(self, part: Segment) -> bool:
        return part.window == FULL and max(len(part.q), len(part.k)) > 2 * self._largest

    def _cut_strip(self, strip: Segment) -> Iterator[Segment]:
        """Cut a long strip into blocks no larger than a tile.

        The flash kernel makes dK and dV for each query head, so its workspace is large however few its pairs.
        """
        size = self._largest
        for q_start, k_start in product(range(0, len(strip.q), size), range(0, len(strip.k), size)):
            yield Segment(strip.q[q_start : q_start + size], strip.k[k_start : k_start + size], FULL)

    def _is_worth_a_launch(self, segment: Segment) -> bool:
        """Whether a segment has a shape that cuDNN takes, and enough work to fill the card by itself."""
        if self.heads * segment.pairs < self._unit**2 // 2:  # about 0.1 ms, in which the host can launch the next
            return False
        if segment.window == CAUSAL:  # its mean block is half as long as its last, so it needs two waves
            return self.heads * len(segment.q) >= 2 * self._unit and len(segment.q) >= self._unit // 4
        return segment.window == FULL and bool(self._query_runs(segment.q) and self._key_runs(segment.k))

    def _unmasked_parts(self, segment: Segment) -> Iterator[tuple[Segment, bool]]:
        """Tile a full block, and leave the strips of its last queries and its last keys."""
        query_runs, key_runs = self._query_runs(segment.q), self._key_runs(segment.k)
        for queries in query_runs:
            for keys in key_runs:
                yield Segment(queries, keys, FULL), True
        tiled_queries = range(segment.q.start, query_runs[-1].stop)
        if last_queries := range(tiled_queries.stop, segment.q.stop):
            yield Segment(last_queries, segment.k, FULL), False
        if last_keys := range(key_runs[-1].stop, segment.k.stop):
            yield Segment(tiled_queries, last_keys, FULL), False

    def _query_runs(self, queries: range) -> list[range]:
        """Powers of two, largest first. The last may fall short of one, and is then padded."""
        runs = []
        may_be_missing = int((1 - _WORTH_PADDING) * self._smallest)
        while len(queries) + may_be_missing >= self._smallest:
            size = min(floor_power_of_two(len(queries) + may_be_missing), self._largest)
            runs.append(queries[:size])
            queries = queries[size:]
        return runs

    def _key_runs(self, keys: range) -> list[range]:
        """Lengths that are on the grid, largest first."""
        runs = []
        while len(keys) >= self._smallest:
            size = min(len(keys) - len(keys) % _grid_spacing(len(keys), _KEY_LENGTHS), self._largest)
            runs.append(keys[:size])
            keys = keys[size:]
        return runs


def _grid_spacing(length: int, lengths_an_octave: int) -> int:
    return max(floor_power_of_two(length) // lengths_an_octave, 1)
