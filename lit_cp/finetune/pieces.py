"""Tokenise examples into pieces that fit a sequence, and pack the pieces into rows."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from lit_cp.finetune.examples import Example

BATCH_CHARACTERS = 1 << 18
WINDOW_ROWS = 64  # pieces are packed this many rows' worth at a time


class Piece(NamedTuple):
    """A document, or as much of one as fits a sequence."""

    ids: np.ndarray
    learnt: np.ndarray
    kind: str
    document_tokens: int  # the whole document's length, on its last piece; 0 on the others


def pieces(examples: Iterable[Example], tokenizer: Any, seq_len: int) -> Iterator[Piece]:
    """Plain text is split over several pieces. A completion or a chat is cut, since its rest would lack the prompt."""
    plain, with_specials = (tokenizer("a", add_special_tokens=add).input_ids for add in (False, True))
    start = with_specials[: with_specials.index(plain[0])] if plain else []
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    special = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
    held, length = np.empty(0, np.int32), 0  # of a plain document that is still being read

    for example, ids, offsets in _encoded(examples, tokenizer):
        if example.kind == "text":
            added = np.array((start if length == 0 else []) + ids + (end if example.is_last else []), np.int32)
            held, length = np.concatenate([held, added]), length + len(added)
            while len(held) > seq_len:
                yield Piece(held[:seq_len], np.ones(seq_len, bool), "text", 0)
                held = held[seq_len:]
            if example.is_last:
                yield Piece(held, np.ones(len(held), bool), "text", length)
                held, length = held[:0], 0
            continue
        learnt = _learnt_tokens(example, ids, offsets, special)
        if example.kind == "completion":
            ids, learnt = start + ids + end, np.r_[np.zeros(len(start), bool), learnt, np.full(len(end), learnt.any())]
        yield Piece(np.array(ids[:seq_len], np.int32), learnt[:seq_len], example.kind, len(ids))


def _encoded(examples: Iterable[Example], tokenizer: Any) -> Iterator[tuple[Example, list[int], Any]]:
    not_blank = (example for example in examples if example.text.strip() or not example.is_last)
    for kind, alike in groupby(not_blank, lambda example: example.kind):
        for batch in _batches(alike, lambda example: len(example.text), BATCH_CHARACTERS):
            encoded = tokenizer(
                [example.text for example in batch],
                add_special_tokens=False,
                split_special_tokens=kind == "text",  # a document that quotes a special token does not end there
                return_offsets_mapping=kind != "text",
                return_attention_mask=False,
                verbose=False,
            )
            yield from zip(batch, encoded["input_ids"], encoded.get("offset_mapping", [None] * len(batch)))


def _learnt_tokens(example: Example, ids: list[int], offsets: Any, special: set[int]) -> np.ndarray:
    """Tokens that overlap a learnt span and, in a chat, the special token that closes the turn."""
    learnt, (starts, stops) = np.zeros(len(ids), bool), np.array(offsets).reshape(-1, 2).T
    for first_character, last_character in example.learnt:
        first, stop = int(stops.searchsorted(first_character, "right")), int(starts.searchsorted(last_character))
        if example.kind == "chat":
            closer = next((i for i in range(stop, min(stop + 8, len(ids))) if ids[i] in special), None)
            if closer is not None and not example.text[last_character : starts[closer]].strip():
                stop = closer + 1
        learnt[first:stop] = True
    return learnt


def rows(all_pieces: Iterable[Piece], seq_len: int) -> Iterator[list[Piece]]:
    """Best fit, longest first, in a window of bounded size. Each window's emptiest row is carried into the next."""
    carried: list[Piece] = []
    for window in _batches(all_pieces, lambda piece: len(piece.ids), WINDOW_ROWS * seq_len):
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


def _batches(items: Iterable[Any], size_of: Any, limit: int) -> Iterator[list[Any]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
