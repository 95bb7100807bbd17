"""A source, tokenised and packed once into a memory-mapped cache that all ranks share.

The cache is a `datasets` Arrow table with a row for each packed sequence. Two hashes describe it. The cache key covers
all that decides the rows (paths, sizes and times of files, the tokenizer, the settings), and only finds the cache. The
digest covers the records' contents and not their paths; checkpoints store it, so that a resume recognises data that has
moved. The same records must therefore give the same digest in every release.
"""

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
from lit_cp.finetune.data.media import file_stamp, files_of, frame_bytes
from lit_cp.finetune.data.packing import Piece, fit_to_length, pack_rows
from lit_cp.finetune.data.readers import ReadContext
from lit_cp.finetune.data.records import DROPPED, DataError, Example, Fields, Medium, Pair, Record, Tokens
from lit_cp.finetune.data.sources import Source
from lit_cp.finetune.data.summary import Summary
from lit_cp.finetune.data.tokens import PART, Encoder, digest
from lit_cp.finetune.data.vision import Vision

CACHE_VERSION = 4  # raise it when the same input would be packed differently
MIXED_LOSS_ADVICE = "They have different losses: train on one kind and then on the other."

LOSS_MASK = "learnt"  # the loss mask's column, as caches on disk name it

_FEATURES = datasets.Features(
    ids=datasets.List(datasets.Value("int32")),
    **{LOSS_MASK: datasets.List(datasets.Value("bool"))},
    lengths=datasets.List(datasets.Value("int32")),  # of the pieces in the row
    chosen=datasets.Value("int32"),  # in a row that is a pair, the tokens before the rejected answer
    media=datasets.Value("large_string"),  # the row's images and videos in order, as JSON
    files=datasets.List(datasets.Value("string")),  # those that they are read from
    summary=datasets.Value("string"),  # in the last row
)


class Corpus:
    """The packed rows of one source. A row has at most `seq_len` tokens, or is one preference pair.

    The first process to ask builds the cache; the others wait on its file lock, so no collective is needed. `rows` is
    the table, with the columns of `_FEATURES`, and `summary` has its counts.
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
        self.source, self.seq_len, self.vision = source, seq_len, vision
        tokenizer = encoder.tokenizer
        rules = encoder.digest, encoder.parse_special_tokens, tokenizer.chat_template, tokenizer.special_tokens_map
        vision_key = None
        if vision is not None:
            folders = [str(path.absolute().parent) for path in source.listing.read]  # where images' paths start
            vision_key = (vision.digest, folders)
        key = CACHE_VERSION, source.version(), rules, seq_len, column, layout, vision_key
        builder = partial(_Builder, source, encoder, seq_len, column, layout, vision)
        self._load(builder, key)
        if self.summary.media:
            # Which images the data names is known only once it has been read, so they cannot be in the first key.
            media_stamp = self._media_stamp()
            if media_stamp != self.summary.media_stamp:
                self._load(builder, (key, media_stamp))

    def _load(self, builder: Callable[[], "_Builder"], key: object) -> None:
        """Open the cache of `key`, and build it first if there is none."""
        try:
            self.rows = datasets.Dataset.from_generator(
                lambda: builder().table(),
                _FEATURES,
                split=datasets.NamedSplit("tokenised"),
                fingerprint=digest(key),
                writer_batch_size=max(1, 2**19 // self.seq_len),
            ).with_format("numpy")
        except DatasetGenerationError as error:
            raise error.__cause__ or error from None  # `datasets` wraps the DataError that names the record
        self.summary = Summary.from_json(str(self.rows[-1]["summary"]))

    def _media_stamp(self) -> str:
        """Hash the present sizes and times of the image files that the rows name."""
        stamps = hashlib.sha256()
        for rows_at_once in self.rows.select_columns("files").with_format(None).iter(1024):
            stamps.update(b"".join(file_stamp(file) for files in rows_at_once["files"] for file in files))
        return stamps.hexdigest()

    def describe(self) -> str:
        """Describe the source: its counts, and the files that are left out."""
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
        """Return a line for each kind of thing in the data that was not used, or may be a mistake."""
        return [f"{self.source}: {count:,} {note}." for note, count in self.summary.notes.items()]


class _Builder:
    """One pass over a source, which runs the pipeline's stages and counts what goes through them."""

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
        """Yield the cache's rows. Each is held back until the next is made, so that the last can carry the summary."""
        summary = self._summary
        held = None
        for row in self._rows():
            if held is not None:
                yield held
            held = row
            summary.sequences += 1
            summary.tokens += len(row["ids"])
            summary.labelled += int(row[LOSS_MASK].sum())
            replaced = self._vision.sight.placeholders if self._vision and row["media"] else ()  # never embedded
            summary.highest_token = max(summary.highest_token, int(row["ids"][~np.isin(row["ids"], replaced)].max()))
            self._stamps.update(b"".join(map(file_stamp, row["files"])))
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
        """Yield packed rows. A preference pair has a row to itself."""
        for are_pairs, alike in groupby(self._examples(), lambda example: isinstance(example, Pair)):
            if are_pairs:
                yield from filter(None, map(self._pair, cast(Iterator[Pair], alike)))
            else:
                kept = filter(self._keep, self._pieces(cast(Iterator[Example | Tokens], alike)))
                yield from map(_row, pack_rows(kept, self._seq_len))

    def _examples(self) -> Iterator[Example | Tokens | Pair]:
        """Yield the source's examples, and add each record to the digest. Pairs beside other data are refused."""
        are_pairs = None
        for item in self._source.items(ReadContext(self._layouts.columns, self._summary.notes)):
            place = item.place if isinstance(item, Record) else f"{self._source}, in a text file"
            try:
                self._digest(item.fields if isinstance(item, Record) else item._asdict())
                for example in self._layouts.examples(item) if isinstance(item, Record) else [item.example()]:
                    if example is DROPPED:
                        self._summary.kinds["dropped"] += 1
                        continue
                    if are_pairs not in (None, isinstance(example, Pair)):
                        raise DataError(f"{place}, mixes preference pairs with other data. {MIXED_LOSS_ADVICE}")
                    are_pairs = isinstance(example, Pair)
                    self._note_stray_tokens(example, place)
                    yield example
            except RecursionError as error:
                raise DataError(f"{place}, is nested too deeply. Flatten it.") from error

    def _note_stray_tokens(self, example: Example | Tokens | Pair, place: str) -> None:
        """Note an image token in a chat or a completion that has no image.

        Packed in a row with images, the model would take it for a part of one. `table` refuses it if the corpus has
        any.
        """
        for each in [*example.chosen, *example.rejected] if isinstance(example, Pair) else [example]:
            if self._vision is None or not isinstance(each, Example) or each.kind == "text" or each.media:
                continue
            if token := self._vision.placeholder_in(each.text, self._encoder.tokenizer):
                self._stray = self._stray or f"{place}, has {token} in its text, but no image"
                self._summary.notes[f"document(s) have {token} in their text, but no 'images' column"] += 1

    def _digest(self, fields: Fields) -> None:
        """Add a record to the corpus digest. A long text or list goes in parts, so that it is never copied whole."""
        for name, value in fields.items():
            whole = value if isinstance(value, str | list) else [value]
            for start in range(0, len(whole) + 1, PART):
                part = json.dumps([name, whole[start : start + PART]], default=lambda other: type(other).__name__)
                self._contents.update(part.encode())

    def _pieces(self, examples: Iterable[Example | Tokens]) -> Iterator[Piece]:
        return fit_to_length(self._encoder.tokens(map(self._prepared, examples), self._summary.notes), self._seq_len)

    def _prepared(self, example: Example | Tokens) -> Example | Tokens:
        """Count an example's stop tokens and, if it has images, tokenise it with the processor."""
        if isinstance(example, Tokens):
            return example
        self._summary.stop_tokens.update(example.stops)
        if self._vision is None or not example.media:
            return example
        tokens = self._vision.tokens(example, self._encoder, self._summary.notes)
        for frame in (frame for medium in example.media for frame in medium.frames):
            self._contents.update(frame_bytes(frame))
        if not tokens.loss_mask[: self._seq_len].any():
            self._summary.notes[
                "chat(s) are dropped, since their images and prompt fill a sequence. Raise --data.seq_len"
            ] += 1
        return tokens

    def _keep(self, piece: Piece) -> bool:
        """Count `piece`, and return whether it is trained on.

        It needs a target after its first token, which is never predicted. One token that ends a split text is kept
        all the same.
        """
        has_target = bool(piece.loss_mask[1:].any())
        ends_split_text = piece.kind == "text" and (piece.document_tokens or 0) > self._seq_len
        is_kept = has_target or ends_split_text
        self._summary.count(piece, self._seq_len, is_kept)
        return is_kept

    def _pair(self, pair: Pair) -> dict[str, Any] | None:
        """Return a pair's row, with the chosen answer first, or None if either answer has no token in the loss mask."""
        chosen, rejected = ([piece for piece in self._pieces(side) if piece.loss_mask[1:].any()] for side in pair)
        if not chosen or not rejected:
            self._summary.kinds["dropped"] += 1
            return None
        self._summary.pairs += 1
        for piece in chosen + rejected:
            self._summary.count(piece, self._seq_len, is_kept=True)
        return _row(chosen + rejected) | {"chosen": sum(len(piece.ids) for piece in chosen)}


def _row(pieces: list[Piece]) -> dict[str, Any]:
    """Concatenate `pieces` into a row of the cache."""
    lengths = [len(piece.ids) for piece in pieces]
    loss_mask = np.concatenate([piece.loss_mask for piece in pieces])
    # A piece's first token would be predicted from the end of another document.
    loss_mask[np.cumsum([0, *lengths[:-1]])] = False
    media = [medium for piece in pieces for medium in piece.media]
    return {
        "ids": np.concatenate([piece.ids for piece in pieces]),
        LOSS_MASK: loss_mask,
        "lengths": lengths,
        "chosen": 0,
        "summary": "",
        "media": json.dumps(media) if media else "",
        "files": files_of(media),
    }


def media_in(row: dict[str, Any]) -> list[Medium]:
    """Return the images and videos of a cached row, in order."""
    return [Medium(kind, tuple(frames), *rest) for kind, frames, *rest in json.loads(str(row["media"]) or "[]")]
