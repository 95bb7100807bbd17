"""Tokenise and pack examples without a cache, by the stages of `lit_cp.finetune.data`."""

from collections import Counter
from collections.abc import Iterable, Iterator

from transformers import PreTrainedTokenizerBase

from lit_cp.finetune.data import packing
from lit_cp.finetune.data.packing import WINDOW_ROWS, Piece, rows
from lit_cp.finetune.data.records import Example
from lit_cp.finetune.data.tokens import BATCH as BATCH_CHARACTERS
from lit_cp.finetune.data.tokens import Encoder

__all__ = ["BATCH_CHARACTERS", "WINDOW_ROWS", "Piece", "pieces", "rows"]


def pieces(examples: Iterable[Example], tokenizer: PreTrainedTokenizerBase, seq_len: int) -> Iterator[Piece]:
    """Blank examples give none. `document_tokens` is 0 on all but a document's last piece."""
    filled = (example for example in examples if example.text.strip() or not example.is_last)
    for piece in packing.pieces(Encoder(tokenizer).tokens(filled, Counter()), seq_len):
        yield piece._replace(document_tokens=piece.document_tokens or 0)
