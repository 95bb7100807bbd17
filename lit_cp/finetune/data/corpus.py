"""A source, tokenised and packed once into a memory-mapped cache that all ranks share."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import Any, cast

import datasets
import numpy as np
from datasets.exceptions import DatasetGenerationError

from lit_cp.finetune.data.layouts import LayoutName, Layouts
from lit_cp.finetune.data.media import contents, files_of, stamp
from lit_cp.finetune.data.packing import Piece, pieces, rows
from lit_cp.finetune.data.readers import Reading
from lit_cp.finetune.data.records import NOTHING, DataError, Example, Fields, Medium, Pair, Record, Tokens
from lit_cp.finetune.data.sources import Source
from lit_cp.finetune.data.summary import Summary
from lit_cp.finetune.data.tokens import PART, Encoder, digest
from lit_cp.finetune.data.vision import Vision

CACHE_VERSION = 4  # raise it when the same input would be packed differently
APART = "They have different losses: train on one kind and then on the other."

_FEATURES = datasets.Features(
    ids=datasets.List(datasets.Value("int32")),
    learnt=datasets.List(datasets.Value("bool")),
    lengths=datasets.List(datasets.Value("int32")),  # of the pieces in the row
    chosen=datasets.Value("int32"),  # in a row that is a pair, the tokens before the rejected answer
    media=datasets.Value("large_string"),  # the row's images and videos in order, as JSON
    files=datasets.List(datasets.Value("string")),  # those that they are read from
    summary=datasets.Value("string"),  # in the last row
)


class Corpus:
    """Rows of at most `seq_len` tokens, or of one preference pair.

    The first process to ask builds the cache; the others wait on its lock.
    """

    def __init__(
        self,
        source: Source,
        encoder: Encoder,
        seq_len: int,
        column: str | None = None,
        layout: LayoutName | None = None,
        *,
        vision: Vision | None = None,
    ) -> None:
        if seq_len < 2:
            raise DataError(f"seq_len must be at least 2, but is {seq_len}.")
        self.source, self.seq_len, self.vision, tokenizer = source, seq_len, vision, encoder.tokenizer
        rules = encoder.digest, encoder.parse_special_tokens, tokenizer.chat_template, tokenizer.special_tokens_map
        seen = vision and (vision.digest, [str(path.absolute().parent) for path in source.listing.read])
        key = CACHE_VERSION, source.version(), rules, seq_len, column, layout, seen
        builder = partial(_Builder, source, encoder, seq_len, column, layout, vision)
        self._load(builder, key)
        if self.summary.media and (now := self._media_stamp()) != self.summary.media_stamp:
            self._load(builder, (key, now))

    def _load(self, builder: Callable[[], "_Builder"], key: object) -> None:
        try:
            self.rows = datasets.Dataset.from_generator(
                lambda: builder().table(),
                _FEATURES,
                split=datasets.NamedSplit("tokenised"),
                fingerprint=digest(key),
                writer_batch_size=max(1, 2**19 // self.seq_len),
            ).with_format("numpy")
        except DatasetGenerationError as error:
            raise error.__cause__ or error from None
        self.summary = Summary.from_json(str(self.rows[-1]["summary"]))

    def _media_stamp(self) -> str:
        """Which images the data names is known only once it has been read."""
        stamps = hashlib.sha256()
        for rows_at_once in self.rows.select_columns("files").with_format(None).iter(1024):
            stamps.update(b"".join(stamp(file) for files in rows_at_once["files"] for file in files))
        return stamps.hexdigest()

    def describe(self) -> str:
        """The source with its counts, and the files that are left out."""
        files, by_reason = self.source.listing, dict[str, list[str]]()
        for path, reason in sorted(files.left_out.items()):
            by_reason.setdefault(reason, []).append(path.name + "/" * path.is_dir())
        part = self.summary.hub_part
        if len(files.read) > 1 or files.left_out:
            part = f"{len(files.read):,} file(s) read, {len(files.left_out):,} left out"
        lines = [f"{self.source}{f' ({part})' if part else ''}: {self.summary}"]
        for reason, names in by_reason.items():
            more = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
            lines.append(f"  left out, as {reason}: {', '.join(names[:5])}{more}")
        return "\n".join(lines)

    def warnings(self) -> list[str]:
        return [f"{self.source}: {count:,} {note}." for note, count in self.summary.notes.items()]


class _Builder:
    def __init__(
        self,
        source: Source,
        encoder: Encoder,
        seq_len: int,
        column: str | None,
        layout: LayoutName | None,
        vision: Vision | None,
    ) -> None:
        self._source, self._encoder, self._seq_len, self._vision = source, encoder, seq_len, vision
        self._summary, self._contents, self._stamps = Summary(), hashlib.sha256(), hashlib.sha256()
        self._stray = ""  # the first chat that has an image's token and no image
        self._layouts = Layouts(encoder, seq_len, column, layout, self._summary.notes, vision=vision)

    def table(self) -> Iterator[dict[str, Any]]:
        summary, held = self._summary, None
        for row in self._rows():
            if held is not None:
                yield held
            held = row
            summary.sequences += 1
            summary.tokens += len(row["ids"])
            summary.labelled += int(row["learnt"].sum())
            replaced = self._vision.sight.placeholders if self._vision and row["media"] else ()  # never embedded
            summary.highest_token = max(summary.highest_token, int(row["ids"][~np.isin(row["ids"], replaced)].max()))
            self._stamps.update(b"".join(map(stamp, row["files"])))
        if self._stray and summary.media:
            raise DataError(f"{self._stray}. Give it its image, or remove the token.")
        if held is None or not summary.labelled:
            raise DataError(
                f"{self._source} has no labelled token to train on: its texts or completions are empty, its chats have "
                f"no assistant turn, or every prompt fills seq_len={self._seq_len}. Mend the data, or raise "
                "--data.seq_len." + "".join(f" {count:,} {note}." for note, count in summary.notes.items())
            )
        summary.digest, summary.hub_part = self._contents.hexdigest()[:32], self._source.hub_part()
        summary.media_stamp = self._stamps.hexdigest()
        yield held | {"summary": summary.to_json()}

    def _rows(self) -> Iterator[dict[str, Any]]:
        for are_pairs, alike in groupby(self._examples(), lambda example: isinstance(example, Pair)):
            if are_pairs:
                yield from filter(None, map(self._pair, cast(Iterator[Pair], alike)))
            else:
                kept = filter(self._keep, self._pieces(cast(Iterator[Example | Tokens], alike)))
                yield from map(_row, rows(kept, self._seq_len))

    def _examples(self) -> Iterator[Example | Tokens | Pair]:
        are_pairs = None
        for item in self._source.items(Reading(self._layouts.columns, self._summary.notes)):
            place = item.place if isinstance(item, Record) else f"{self._source}, in a text file"
            try:
                self._digest(item.fields if isinstance(item, Record) else item._asdict())
                for example in self._layouts.examples(item) if isinstance(item, Record) else [item.example()]:
                    if example is NOTHING:
                        self._summary.kinds["dropped"] += 1
                        continue
                    if are_pairs not in (None, isinstance(example, Pair)):
                        raise DataError(f"{place}, mixes preference pairs with other data. {APART}")
                    are_pairs = isinstance(example, Pair)
                    self._note_stray_tokens(example, place)
                    yield example
            except RecursionError as error:
                raise DataError(f"{place}, is nested too deeply. Flatten it.") from error

    def _note_stray_tokens(self, example: Example | Tokens | Pair, place: str) -> None:
        """In a row with images, the model would take such a token for a part of one."""
        for each in [*example.chosen, *example.rejected] if isinstance(example, Pair) else [example]:
            if self._vision is None or not isinstance(each, Example) or each.kind == "text" or each.media:
                continue
            if token := self._vision.placeholder_in(each.text, self._encoder.tokenizer):
                self._stray = self._stray or f"{place}, has {token} in its text, but no image"
                self._summary.notes[f"document(s) have {token} in their text, but no 'images' column"] += 1

    def _digest(self, fields: Fields) -> None:
        """A long text or list is taken in parts, so that it is never copied whole."""
        for name, value in fields.items():
            whole = value if isinstance(value, str | list) else [value]
            for start in range(0, len(whole) + 1, PART):
                part = json.dumps([name, whole[start : start + PART]], default=lambda other: type(other).__name__)
                self._contents.update(part.encode())

    def _pieces(self, examples: Iterable[Example | Tokens]) -> Iterator[Piece]:
        return pieces(self._encoder.tokens(map(self._prepared, examples), self._summary.notes), self._seq_len)

    def _prepared(self, example: Example | Tokens) -> Example | Tokens:
        """Notes the tokens that end its turns. One with images is tokenised here, with the processor."""
        if isinstance(example, Tokens):
            return example
        self._summary.stop_tokens.update(example.stops)
        if self._vision is None or not example.media:
            return example
        tokens = self._vision.tokens(example, self._encoder, self._summary.notes)
        for frame in (frame for medium in example.media for frame in medium.frames):
            self._contents.update(contents(frame))
        if not tokens.learnt[: self._seq_len].any():
            self._summary.notes[
                "chat(s) are dropped, since their images and prompt fill a sequence. Raise --data.seq_len"
            ] += 1
        return tokens

    def _keep(self, piece: Piece) -> bool:
        """A piece's first token is never predicted. One token that ends a split document is kept all the same."""
        is_kept = bool(piece.learnt[1:].any()) or (
            piece.kind == "text" and (piece.document_tokens or 0) > self._seq_len
        )
        self._summary.count(piece, self._seq_len, is_kept)
        return is_kept

    def _pair(self, pair: Pair) -> dict[str, Any] | None:
        chosen, rejected = ([piece for piece in self._pieces(side) if piece.learnt[1:].any()] for side in pair)
        if not chosen or not rejected:
            self._summary.kinds["dropped"] += 1
            return None
        self._summary.pairs += 1
        for piece in chosen + rejected:
            self._summary.count(piece, self._seq_len, is_kept=True)
        return _row(chosen + rejected) | {"chosen": sum(len(piece.ids) for piece in chosen)}


def _row(row: list[Piece]) -> dict[str, Any]:
    lengths, learnt = [len(piece.ids) for piece in row], np.concatenate([piece.learnt for piece in row])
    learnt[np.cumsum([0, *lengths[:-1]])] = False
    ids = np.concatenate([piece.ids for piece in row])
    media = [medium for piece in row for medium in piece.media]
    shown = {"media": json.dumps(media) if media else "", "files": files_of(media)}
    return {"ids": ids, "learnt": learnt, "lengths": lengths, "chosen": 0, "summary": ""} | shown


def media_in(row: dict[str, Any]) -> list[Medium]:
    return [Medium(kind, tuple(frames), *rest) for kind, frames, *rest in json.loads(str(row["media"]) or "[]")]
