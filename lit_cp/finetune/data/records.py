"""The types that pass from one stage of the data pipeline to the next."""

import json
from collections import Counter
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

MAX_CHARACTERS = 250_000_000  # in one record: about 60 million tokens

Fields = dict[str, Any]  # an object as JSON or Arrow gives it
Notes = Counter[str]  # what was left out or may be a mistake, in words for the user, and how often


class DataError(ValueError):
    """The data cannot be used. The message names the file, and the fix."""


class Record(NamedTuple):
    """One line, row or object of a source. `place` names it in errors, as "chats.jsonl, line 3"."""

    place: str
    fields: Fields
    folder: Path = Path()  # where the relative paths in it start


class Repeated(NamedTuple):
    """The value of a column whose name a table's header has more than once. It is an error only if it is read."""

    times: int


class Medium(NamedTuple):
    """An image or a video. Its pixels are read only when they are needed."""

    kind: str
    frames: tuple[str, ...]  # absolute paths, or data: URLs
    fps: float | None
    place: str  # of its record


class Example(NamedTuple):
    """A document as text, with the character spans that the loss is computed on."""

    text: str
    kind: Literal["text", "completion", "chat"] = "text"
    loss_spans: tuple[tuple[int, int], ...] = ()  # (start, stop), in order. Unused by "text", which is never masked
    is_last: bool = True  # False where the document goes on in the next example
    stops: frozenset[str] = frozenset()  # the tokens that end the turns in its loss spans
    media: tuple[Medium, ...] = ()  # those that its placeholders stand for


class TextPart(NamedTuple):
    """The next chunk of a text file, which is one document of any size.

    The field names go into the corpus digest, which a resume compares, so they must not change.
    """

    text: str
    is_last: bool

    def example(self) -> Example:
        return Example(self.text, is_last=self.is_last)


class Tokens(NamedTuple):
    """A document as tokens, or the next chunk of one."""

    ids: np.ndarray  # [tokens], int32
    loss_mask: np.ndarray  # [tokens], true where the token is a prediction target
    kind: str  # "text" may be split over sequences; the others are cut, since their rest would lack the prompt
    is_last: bool = True
    media: tuple[tuple[int, Medium], ...] = ()  # (end of its tokens, image or video). Only in a whole document


class Pair(NamedTuple):
    """A preference pair for DPO: the documents of two answers to one prompt, each with its own copy of the prompt."""

    chosen: list[Example]
    rejected: list[Example]


DROPPED = Example("")  # stands for a record with nothing to train on, so that it is counted. Compare with `is`


def too_long(place: str) -> DataError:
    """Return the error for a record of more than MAX_CHARACTERS."""
    return DataError(f"{place}, is longer than the {MAX_CHARACTERS:,} characters that a record may have. Split it.")


def decoded(value: Any, what: str) -> Any:
    """Parse `value` as JSON if it is text, as lists and objects are in a table. `what` begins the error message."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise DataError(f"{what}, but is the text {value[:80]!r}, which is not JSON.") from error
