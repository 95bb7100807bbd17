"""What passes from one stage of reading to the next."""

import json
from collections import Counter
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

MOST_CHARACTERS = 250_000_000  # in one record: about 60 million tokens

Fields = dict[str, Any]  # an object as JSON or Arrow gives it
Notes = Counter[str]  # what was left out or may be a mistake, in words for the user, and how often


class DataError(ValueError):
    """The data cannot be used. The message names the file, and the fix."""


class Record(NamedTuple):
    place: str
    fields: Fields
    folder: Path = Path()  # where the relative paths in it start


class Repeated(NamedTuple):
    """Stands for the cells under a name that a table's header has more than once. Only to read it is an error."""

    times: int


class Medium(NamedTuple):
    """An image or a video. Its pixels are read only when they are needed."""

    kind: str
    frames: tuple[str, ...]  # absolute paths, or data: URLs
    fps: float | None
    place: str  # of its record


class Example(NamedTuple):
    """A document as text."""

    text: str
    kind: Literal["text", "completion", "chat"] = "text"
    learnt: tuple[tuple[int, int], ...] = ()  # character spans, in order; all of a plain text is learnt
    is_last: bool = True  # False where the document goes on in the next example
    stops: frozenset[str] = frozenset()  # the tokens that end its learnt turns
    media: tuple[Medium, ...] = ()  # those that its placeholders stand for


class TextPart(NamedTuple):
    """The next stretch of a text file, which is one document of any size."""

    text: str
    is_last: bool

    def example(self) -> Example:
        return Example(self.text, is_last=self.is_last)


class Tokens(NamedTuple):
    """A document as tokens, or the next stretch of one."""

    ids: np.ndarray
    learnt: np.ndarray
    kind: str  # "text" may be split over sequences; the others are cut, since their rest would lack the prompt
    is_last: bool = True
    media: tuple[tuple[int, Medium], ...] = ()  # each after the place where its tokens end. Only in a whole document


class Pair(NamedTuple):
    """Two answers to one prompt."""

    chosen: list[Example]
    rejected: list[Example]


NOTHING = Example("")  # stands for a row with nothing to learn, so that it is counted


def too_long(place: str) -> DataError:
    return DataError(f"{place}, is longer than the {MOST_CHARACTERS:,} characters that a record may have. Split it.")


def decoded(value: Any, what: str) -> Any:
    """Tables keep lists and objects as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise DataError(f"{what}, but is the text {value[:80]!r}, which is not JSON.") from error
