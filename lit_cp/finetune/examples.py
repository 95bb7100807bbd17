"""One record as one example, by the layouts of `lit_cp.finetune.data`."""

import sys
from collections import Counter
from functools import lru_cache

from transformers import PreTrainedTokenizerBase

from lit_cp.finetune.data.layouts import Layouts
from lit_cp.finetune.data.records import DataError, Example, Record, TextPart
from lit_cp.finetune.data.template import plain_template
from lit_cp.finetune.data.tokens import Encoder

__all__ = ["PLAIN_CHAT_TEMPLATE", "Example", "example_of"]

PLAIN_CHAT_TEMPLATE = plain_template(starts_with_bos=False)


def example_of(item: Record | TextPart, tokenizer: PreTrainedTokenizerBase, column: str | None) -> Example:
    """Refuses a record that is not one text: tokens, a pair, or a chat whose template rewrites its earlier turns."""
    if isinstance(item, TextPart):
        return item.example()
    first, *others = _layouts(tokenizer, str(tokenizer.chat_template), column).examples(item)
    if others or not isinstance(first, Example):
        raise DataError(f"{item.place}, is not one document of text. Read it with lit_cp.finetune.data.TextData.")
    return first


@lru_cache(1)
def _layouts(tokenizer: PreTrainedTokenizerBase, template: str, column: str | None) -> Layouts:
    """An encoder takes too long to build for each record. `template` is only a part of the key."""
    return Layouts(Encoder(tokenizer), sys.maxsize, column, None, Counter())
