"""Split or cut documents into pieces that fit a sequence, and pack the pieces into rows."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from lit_cp.finetune.data.records import Medium, Tokens
from lit_cp.finetune.data.tokens import batches

WINDOW_ROWS = 64  # pieces are packed this many rows' worth at a time


class Piece(NamedTuple):
    """A document, or as much of one as fits a sequence."""

    ids: np.ndarray
    learnt: np.ndarray
    kind: str
    document_tokens: int | None  # the whole document's length, on its last piece
    media: tuple[Medium, ...] = ()


def pieces(stretches: Iterable[Tokens], seq_len: int) -> Iterator[Piece]:
    ids, learnt, length = np.empty(0, np.int32), np.empty(0, bool), 0  # of the document that is being read
    for stretch in stretches:
        if stretch.media:
            yield _with_whole_media(stretch, seq_len)
            continue
        room = None if stretch.kind == "text" else seq_len - len(ids)
        ids, learnt = np.concatenate([ids, stretch.ids[:room]]), np.concatenate([learnt, stretch.learnt[:room]])
        length += len(stretch.ids)
        while len(ids) > seq_len:
            yield Piece(ids[:seq_len], learnt[:seq_len], stretch.kind, None)
            ids, learnt = ids[seq_len:], learnt[seq_len:]
        if stretch.is_last:
            yield Piece(ids, learnt, stretch.kind, length)
            ids, learnt, length = ids[:0], learnt[:0], 0


def _with_whole_media(document: Tokens, seq_len: int) -> Piece:
    """One that is too long ends with the last learnt token that fits. That is in an answer, so never in an image."""
    stop = len(document.ids)
    if stop > seq_len:
        stop = int(document.learnt[:seq_len].nonzero()[0].max(initial=-1)) + 1
    media = tuple(medium for end, medium in document.media if end <= stop)
    return Piece(document.ids[:stop], document.learnt[:stop], document.kind, len(document.ids), media)


def rows(all_pieces: Iterable[Piece], seq_len: int) -> Iterator[list[Piece]]:
    """Best fit, longest first, in a window of bounded size. Each window's emptiest row is carried into the next."""
    carried: list[Piece] = []
    for window in batches(all_pieces, lambda piece: len(piece.ids), WINDOW_ROWS * seq_len):
        packed: list[list[Piece]] = []
        room: list[tuple[int, int]] = []  # (free tokens, row), ascending
        for piece in sorted(carried + window, key=lambda piece: -len(piece.ids)):
            at = bisect_left(room, (len(piece.ids), 0))
            if at == len(room):
                room.append((seq_len, len(packed)))
                packed.append([])
            free, row = room.pop(at)
            packed[row].append(piece)
            insort(room, (free - len(piece.ids), row))
        carried = packed.pop(room[-1][1])
        yield from packed
    if carried:
        yield carried
