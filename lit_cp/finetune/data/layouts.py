"""Dataset layouts: which columns of a record are trained on, and how they become examples with loss spans.

`LAYOUTS` lists them in the order in which they are tried. To add one, write a method of `Layouts` that yields examples
from a `_Row`, and name it in `LAYOUTS` and `LayoutName`.
"""

import os
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import takewhile
from typing import Any, Literal, NamedTuple

import numpy as np

from lit_cp.finetune.data.chats import chat_examples
from lit_cp.finetune.data.length_limit import LengthLimit
from lit_cp.finetune.data.media import COLUMNS, with_media
from lit_cp.finetune.data.messages import MEDIA, Chat, Message, masked, messages_of, tools_of
from lit_cp.finetune.data.records import (
    DROPPED,
    MAX_CHARACTERS,
    DataError,
    Example,
    Notes,
    Pair,
    Record,
    Repeated,
    Tokens,
    decoded,
    too_long,
)
from lit_cp.finetune.data.template import ChatTemplate, plain_template
from lit_cp.finetune.data.tokens import PART, Encoder
from lit_cp.finetune.data.vision import Vision
from lit_cp.parallel.outputs import IGNORED

LayoutName = Literal["messages", "completion", "text", "pairs", "sharegpt", "alpaca", "tokens"]


class _Row:
    """A record's cells, by their names in any letter case. A blank cell is None."""

    def __init__(self, record: Record) -> None:
        self.record, self._fields, self._spellings = record, record.fields, dict[str, list[str]]()
        for name in record.fields:
            self._spellings.setdefault(str(name).strip().lower(), []).append(name)

    def __contains__(self, name: str) -> bool:
        return name.strip().lower() in self._spellings

    def __getitem__(self, name: str) -> Any:
        spellings = [name] if name in self._fields else self._spellings.get(name.strip().lower(), [])
        if len(spellings) > 1:
            raise DataError(f"the columns {spellings} could each be {name!r}. Rename all but one.")
        value = self._fields[spellings[0]] if spellings else None
        if isinstance(value, Repeated):
            raise DataError(f"the header has {value.times} columns named {name!r}. Rename all but one.")
        return None if value in ("", []) else value

    @property
    def lists_media(self) -> bool:
        """Whether an image or video column is filled."""
        names = (name for column in COLUMNS for name in self._spellings.get(column, ()))
        return any(self._fields[name] not in (None, "", [], "[]") for name in names)

    def text(self, name: str) -> str:
        """Return a cell that must be text, or "" if it is blank."""
        if not isinstance(self[name], str | None):
            raise DataError(f"{name!r} must be text, but is a {type(self[name]).__name__}.")
        return self[name] or ""

    def messages(self, name: str, role: str | None = None) -> list[Message]:
        """Return a cell as messages. Given a `role`, a cell of text is one message of that role."""
        if role is not None and isinstance(self[name], str):
            return [{"role": role, "content": self[name]}]
        return [] if self[name] is None else messages_of(self[name], name)


class Layouts:
    """Turns records into examples.

    `column` or `layout` chooses what is trained on. Otherwise it is the first of LAYOUTS that a record fills. What is
    not used is counted in `notes`.
    """

    def __init__(
        self,
        encoder: Encoder,
        seq_len: int,
        column: str | None,
        layout: LayoutName | None,
        notes: Notes,
        *,
        vision: Vision | None = None,
    ) -> None:
        self._encoder, self._vision = encoder, vision
        self._tokenizer, self._column, self._notes = encoder.tokenizer, column, notes
        self._layouts = {name: each for name, each in LAYOUTS.items() if layout in (None, name)}
        self._plain = None if self._tokenizer.chat_template else plain_template(bool(encoder.start))
        self._template = cache(partial(ChatTemplate, tokenizer=self._tokenizer))
        self._limit, self._vocabulary = LengthLimit(encoder, seq_len), len(self._tokenizer)

    @property
    def columns(self) -> frozenset[str]:
        """The names of the columns that could be trained on, in lower case."""
        names = [self._column] if self._column else [name for each in self._layouts.values() for name in each.columns]
        return frozenset(name.strip().lower() for name in names)

    def examples(self, record: Record) -> Iterator[Example | Tokens | Pair]:
        """Yield the documents of `record`. Any DataError names the record's place."""
        row = _Row(record)
        if not (self._column in row if self._column else self._present(row)):
            wanted = [(self._column,)] if self._column else [each.columns for each in self._layouts.values()]
            raise DataError(
                f"{record.place}, has no column {', or '.join(' with '.join(map(repr, names)) for names in wanted)}; "
                f"its columns are {list(record.fields)!r:.300}. Rename one, or name the one to train on with "
                "--data.column. A table's header must be its first row."
            )
        if any(isinstance(value, str) and len(value) > MAX_CHARACTERS for value in record.fields.values()):
            raise too_long(record.place)
        if self._vision is None and row.lists_media:
            self._notes["row(s) are read without their images or videos, since the model reads only text"] += 1
        try:
            yield from self._named_column(row, self._column) if self._column else self._first_filled(row)
        except DataError as error:
            raise DataError(f"{record.place}: {error}") from error

    def _shows_media(self, row: _Row) -> bool:
        return self._vision is not None and row.lists_media

    def _note_unread_media(self, row: _Row) -> None:
        if self._shows_media(row):
            self._notes["row(s) are read without their images or videos, since only a chat can hold them"] += 1

    def _present(self, row: _Row) -> list[str]:
        """Return the layouts whose columns `row` has, blank or not."""
        return [name for name, layout in self._layouts.items() if all(column in row for column in layout.columns)]

    def _first_filled(self, row: _Row) -> Iterator[Example | Tokens | Pair]:
        filled = [name for name in self._present(row) if row[LAYOUTS[name].columns[-1]] is not None]
        if not filled:
            return iter([DROPPED])
        if len(filled) > 1 and filled[0] != "pairs":
            note = f"row(s) are read in the layout {filled[0]}, but also fit {' and '.join(filled[1:])}"
            self._notes[f"{note}. Choose with --data.layout"] += 1
        return LAYOUTS[filled[0]].examples(self, row)

    def _named_column(self, row: _Row, name: str) -> Iterator[Example | Tokens | Pair]:
        """Read the column `name` as token ids, messages or text, by what it holds."""
        value, standard = row[name], name.strip().lower()
        if value is None:
            return iter([DROPPED])
        if isinstance(value, list) and isinstance(value[0], int):
            return self._tokens(row, name)
        is_json = standard in ("messages", "conversations") and isinstance(value, str) and value.startswith("[{")
        return self._conversation(row, name) if isinstance(value, list) or is_json else self._text(row, name)

    def _text(self, row: _Row, name: str = "text") -> Iterator[Example]:
        self._note_unread_media(row)
        yield _checked(Example(row.text(name)))

    def _conversation(self, row: _Row, name: str) -> Iterator[Example]:
        return self._chat(row, row.messages(name))

    def _completion(self, row: _Row) -> Iterator[Example]:
        """Read a prompt and a completion. They are a chat if either is a list of messages, or if there are images."""
        if isinstance(row["prompt"], list) or isinstance(row["completion"], list) or self._shows_media(row):
            return self._chat(row, masked(row.messages("prompt", "user")) + row.messages("completion", "assistant"))
        return iter([self._completed(row.text("prompt"), row.text("completion"))])

    def _completed(self, prompt: str, completion: str) -> Example:
        """Join two texts into one document, with the prompt masked."""
        prompt = self._limit.clipped(prompt)
        whole = prompt + self._limit.clipped(completion)
        return _checked(Example(whole, "completion", ((len(prompt), len(whole)),) if completion else ()))

    def _alpaca(self, row: _Row) -> Iterator[Example]:
        return self._chat(row, [*_instruction(row), {"role": "assistant", "content": row.text("output")}])

    def _pair(self, row: _Row) -> Iterator[Example | Pair]:
        """Read a preference pair. The prompt has a column of its own, or is what both answers begin with."""
        names = ("chosen", "rejected")
        if row["chosen"] is None or row["chosen"] == row["rejected"]:
            yield DROPPED
            return
        asked = next((name for name in ("prompt", "question", "conversations", "messages") if row[name]), "prompt")
        is_text = asked in ("prompt", "question") and all(isinstance(row[n], str | None) for n in (asked, *names))
        if is_text and not row["instruction"] and not row["system"] and not self._shows_media(row):
            prompt, texts = row.text(asked), [row.text(name) for name in names]
            shared = 0 if prompt else len(os.path.commonprefix(texts).rstrip(" "))  # noqa: RUF071
            chosen, rejected = ([self._completed(prompt + text[:shared], text[shared:])] for text in texts)
        else:
            answers = [row.messages(name, "assistant") for name in names]
            side_by_side = zip(answers[0][:-1], answers[1][:-1])  # an answer's last message is never the prompt
            shared = len(list(takewhile(lambda both: both[0] == both[1], side_by_side)))
            before = []
            if not any(message["role"] == "user" for message in answers[0][:shared]):
                role = "user" if asked in ("prompt", "question") else None
                before = _instruction(row) if row["instruction"] else row.messages(asked, role)
            chats = (masked(before + each[:shared]) + each[shared:] for each in answers)
            chosen, rejected = (list(self._chat(row, messages)) for messages in chats)
        yield Pair(chosen, rejected)

    def _tokens(self, row: _Row, name: str = "input_ids") -> Iterator[Example | Tokens]:
        """Read pre-tokenised data. Padding is removed, and the loss mask is what the labels and all masks allow."""
        self._note_unread_media(row)
        ids = _integers(row, name)
        if not len(ids):
            yield DROPPED
        given = {n: _integers(row, n, len(ids)) for n in ("labels", "attention_mask", *_MASKS) if row[n] is not None}
        real = given.get("attention_mask", np.ones(len(ids), bool)) != 0  # not padding
        labels = given.get("labels", ids)
        if not ((ids >= 0) & (ids < self._vocabulary))[real].all():
            raise DataError(
                f"{name!r} runs from {ids.min()} to {ids.max()}, but the tokenizer has {self._vocabulary:,} tokens. "
                "Tokenise the data with this model's tokenizer."
            )
        loss_mask = labels != IGNORED
        if (labels != ids)[loss_mask & real].any():
            raise DataError(f"each of 'labels' must be {IGNORED} or the token at its own place. Do not shift them.")
        for mask in given.keys() & _MASKS:
            loss_mask &= given[mask] != 0
        kind = "text" if loss_mask[real][1:].all() else "completion"
        for start in range(0, len(ids), PART):
            part = slice(start, start + PART)
            yield Tokens(ids[part][real[part]], loss_mask[part][real[part]], kind, is_last=part.stop >= len(ids))

    def _chat(self, row: _Row, messages: list[Message]) -> Iterator[Example]:
        """Render `messages` with the row's system prompt, tools, template variables and images."""
        if isinstance(row["system"], str) and not any(message["role"] == "system" for message in messages):
            messages = [{"role": "system", "content": row["system"]}, *messages]
        settings = decoded(row["chat_template_kwargs"], "'chat_template_kwargs' must be an object") or {}
        if not isinstance(settings, dict):
            raise DataError(f"'chat_template_kwargs' must be an object; got {settings!r:.80}.")
        try:
            tools = tools_of(row["tools"] or row["functions"])
        except DataError:  # data sets also use these names for labels and notes
            tools = []
            self._notes["chat(s) are read without their 'tools' or 'functions', which are not JSON schemas"] += 1
        if tools:
            settings = settings | {"tools": tools}
        source = self._plain or self._tokenizer.get_chat_template(None, tools or None)
        vision = self._vision
        if vision is not None:
            messages = [*map(vision.adapted, with_media(messages, {name: row[name] for name in COLUMNS}, row.record))]
        if any(MEDIA in message for message in messages):
            if vision is None:
                raise DataError(
                    "a message's content must be text or parts of text, since the model reads no images or videos. "
                    "Remove that part, or name a vision-language model."
                )
            source = vision.template or source
        examples = chat_examples(Chat(messages, settings), self._template(source), self._limit, self._notes)
        return (x if vision is None else vision.with_bos(x, self._encoder) for x in map(_checked, examples))


class _Layout(NamedTuple):
    columns: tuple[str, ...]  # a record fills the layout if it has them all, and the last is not blank
    examples: Callable[[Layouts, _Row], Iterator[Example | Tokens | Pair]]


LAYOUTS: dict[str, _Layout] = {
    "messages": _Layout(("messages",), partial(Layouts._conversation, name="messages")),
    "completion": _Layout(("prompt", "completion"), Layouts._completion),
    "text": _Layout(("text",), Layouts._text),
    "pairs": _Layout(("chosen", "rejected"), Layouts._pair),
    "sharegpt": _Layout(("conversations",), partial(Layouts._conversation, name="conversations")),
    "alpaca": _Layout(("instruction", "output"), Layouts._alpaca),
    "tokens": _Layout(("input_ids",), Layouts._tokens),
}
_MASKS = ("assistant_masks", "completion_mask", "loss_mask")


def _checked(example: Example) -> Example:
    """Refuse text that is not valid Unicode, and drop an example that is only white space."""
    if not example.text.isascii() and re.search("[\ud800-\udfff]", example.text):
        raise DataError("it holds half of a surrogate pair, which is not text. Remove it.")
    return DROPPED if example.text.isspace() else example


def _instruction(row: _Row) -> list[Message]:
    """Return Alpaca's prompt as messages, after any `history` of questions with their answers."""
    needed = "'history' must be a list of [question, answer]"
    history = decoded(row["history"], needed) or []
    if not isinstance(history, list) or not all(isinstance(each, list) and len(each) == 2 for each in history):
        raise DataError(f"{needed}; got {history!r:.80}.")
    earlier = [{"role": role, "content": text} for each in history for role, text in zip(("user", "assistant"), each)]
    question = "\n\n".join(filter(None, (row.text("instruction"), row.text("input"))))
    return messages_of([*earlier, {"role": "user", "content": question}], "history")


def _integers(row: _Row, name: str, length: int | None = None) -> np.ndarray:
    """Return a cell as int32. It must be a flat list, and have `length` items if that is given."""
    needed = f"{name!r} must be a list of whole numbers" + (f", one for each of the {length} tokens" if length else "")
    value = decoded(row[name], needed)
    is_flat = isinstance(value, list) and set(map(type, value)) <= {int, bool} and length in (None, len(value))
    if not is_flat or (value and not -(2**31) <= min(value) <= max(value) < 2**31):
        raise DataError(f"{needed}; got {value[:8] if isinstance(value, list) else value!r:.80}.")
    return np.array(value, np.int32)
