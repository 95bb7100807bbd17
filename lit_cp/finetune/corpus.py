"""A source, tokenised and packed once into a memory-mapped cache that all ranks share."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import datasets
import numpy as np
from datasets.exceptions import DatasetGenerationError

from lit_cp.finetune.examples import example_of
from lit_cp.finetune.pieces import Piece, pieces, rows
from lit_cp.finetune.sources import DataError, Source

CACHE_VERSION = 1  # raise it when the same input would be packed differently

_FEATURES = datasets.Features(
    ids=datasets.List(datasets.Value("int32")),
    learnt=datasets.List(datasets.Value("bool")),
    lengths=datasets.List(datasets.Value("int32")),  # of the pieces in the row
    labelled=datasets.Value("int64"),
    # For each document that ends in this row, or was dropped since the row before:
    documents=datasets.List(datasets.Value("int64")),
    kinds=datasets.List(datasets.Value("string")),
)


@dataclass
class Summary:
    sequences: int = 0
    tokens: int = 0
    labelled: int = 0
    split: int = 0
    cut: int = 0
    longest: int = 0
    kinds: Counter[str] = field(default_factory=Counter)  # "dropped" counts examples with nothing to learn
    lengths: Counter[int] = field(default_factory=Counter)  # documents, by the next power of two

    def __str__(self) -> str:
        dropped = self.kinds["dropped"]
        return (
            f"{self.kinds.total() - dropped:,} documents, {self.tokens:,} tokens ({self.labelled:,} labelled) "
            f"in {self.sequences:,} sequences; {self.split:,} split, {self.cut:,} cut, {dropped:,} dropped"
        )


class Corpus:
    """Rows of at most `seq_len` tokens. The first process to ask builds the cache; the others wait on its lock."""

    def __init__(self, source: Source, tokenizer: Any, seq_len: int, column: str | None = None) -> None:
        if seq_len < 2:
            raise DataError(f"seq_len must be at least 2, but is {seq_len}.")
        self.source, self.seq_len = source, seq_len
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
        key = (
            CACHE_VERSION,
            source.version(),
            rules,
            tokenizer.chat_template,
            tokenizer.special_tokens_map,
            seq_len,
            column,
        )

        def generate() -> Iterator[dict[str, Any]]:
            examples = (example_of(item, tokenizer, column) for item in source)
            yield from _table_rows(pieces(examples, tokenizer, seq_len), source, seq_len)

        try:
            self.rows = datasets.Dataset.from_generator(
                generate,
                _FEATURES,
                split=datasets.NamedSplit("tokenised"),
                fingerprint=hashlib.sha256(repr(key).encode()).hexdigest()[:32],
                writer_batch_size=max(1, 2**19 // seq_len),
            ).with_format("numpy")
        except DatasetGenerationError as error:
            raise error.__cause__ or error from None

    @cached_property
    def summary(self) -> Summary:
        summary = Summary(sequences=len(self.rows))
        for row in self.rows.with_format(None).select_columns(["lengths", "labelled", "documents", "kinds"]):
            summary.tokens += sum(row["lengths"])
            summary.labelled += row["labelled"]
            summary.kinds.update(row["kinds"])
            for length, kind in zip(row["documents"], row["kinds"]):
                summary.lengths[1 << (length - 1).bit_length()] += 1
                summary.longest = max(summary.longest, length)
                summary.split += length > self.seq_len and kind == "text"
                summary.cut += length > self.seq_len and kind not in ("text", "dropped")
        return summary


def _table_rows(all_pieces: Iterator[Piece], source: Source, seq_len: int) -> Iterator[dict[str, Any]]:
    dropped: list[int] = []

    def worth_keeping(piece: Piece) -> bool:
        """A piece's first token is never predicted. One token that ends a split document still records its length."""
        if piece.learnt[1:].any() or (piece.kind == "text" and piece.document_tokens > seq_len):
            return True
        dropped.append(piece.document_tokens)
        return False

    labelled = 0
    for row in rows(filter(worth_keeping, all_pieces), seq_len):
        learnt = np.concatenate([np.r_[False, piece.learnt[1:]] for piece in row])
        ended = [piece for piece in row if piece.document_tokens]
        labelled += int(learnt.sum())
        yield {
            "ids": np.concatenate([piece.ids for piece in row]),
            "learnt": learnt,
            "lengths": [len(piece.ids) for piece in row],
            "labelled": int(learnt.sum()),
            "documents": [piece.document_tokens for piece in ended] + dropped,
            "kinds": [piece.kind for piece in ended] + ["dropped"] * len(dropped),
        }
        dropped.clear()
    if not labelled:
        raise DataError(
            f"{source} has no labelled token to train on: its texts or completions are empty, its chats have no "
            f"assistant turn, or every prompt fills seq_len={seq_len}. Mend the data, or raise --data.seq_len."
        )
