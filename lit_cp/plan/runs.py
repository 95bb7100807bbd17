"""Each rank's tokens as runs of single documents: what a convolution or a scan can compute without a break."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from lit_cp.plan.mask import overlap


class Run(NamedTuple):
    """Consecutive tokens of one document that one rank holds."""

    tokens: range  # in the whole sequence
    document: range
    rows: range  # among the rank's own tokens

    @property
    def continues(self) -> bool:
        """Whether an earlier run of its document leads into it."""
        return self.tokens.start > self.document.start

    @property
    def is_continued(self) -> bool:
        return self.tokens.stop < self.document.stop

    @property
    def is_cut(self) -> bool:
        return self.tokens != self.document


def runs_in(held: Sequence[range], bounds: Sequence[int]) -> Iterator[Run]:
    """Cut the ascending ranges that one rank holds at the documents' `bounds`."""
    row = 0
    for part in held:
        around = bounds[bisect_right(bounds, part.start) - 1 : bisect_left(bounds, part.stop) + 1]
        for document in (range(start, stop) for start, stop in pairwise(around)):
            tokens = overlap(part, document)
            yield Run(tokens, document, range(row, row + len(tokens)))
            row += len(tokens)


def rows_of(wanted: Sequence[range], runs: Sequence[Run]) -> Iterator[tuple[int, range]]:
    """Where the runs hold the wanted tokens: the index of each range that they meet, with the rows."""
    for index, tokens in enumerate(wanted):
        for run in runs:
            if shared := overlap(tokens, run.tokens):
                yield index, run.rows[shared.start - run.tokens.start : shared.stop - run.tokens.start]
