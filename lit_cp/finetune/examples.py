"""Turn a record into text to tokenise, and say which characters of it are to be learnt."""

import re
from typing import Any, Literal, NamedTuple

from jinja2 import TemplateError

from lit_cp.finetune.sources import DataError, Record, TextPart

# For a tokenizer that has no chat template of its own.
PLAIN_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:\n{{ message.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
_OPEN, _CLOSE = "\U000f0000", "\U000f0001"  # private-use characters that mark a reply while the template is applied


class Example(NamedTuple):
    text: str
    kind: Literal["text", "completion", "chat"] = "text"
    learnt: tuple[tuple[int, int], ...] = ()  # character spans; all of a plain text is learnt
    is_last: bool = True  # False where the document goes on in the next example


def example_of(item: Record | TextPart, tokenizer: Any, column: str | None) -> Example:
    if isinstance(item, TextPart):
        return Example(item.text, is_last=item.is_last)
    example = _from_record(item, tokenizer, column)
    if re.search("[\ud800-\udfff]", example.text):
        raise DataError(f"{item.place}, holds half of a surrogate pair, which is not text. Remove it.")
    return example


def _from_record(record: Record, tokenizer: Any, column: str | None) -> Example:
    fields = {str(name).strip().lower(): value for name, value in record.fields.items()}

    def text(name: str) -> str:
        if not isinstance(fields[name], str | None):
            raise DataError(f"{record.place}: {name!r} must be text, but is a {type(fields[name]).__name__}.")
        return fields[name] or ""

    def conversation(*names: str) -> Example:
        return _chat(record.place, [message for name in names for message in fields[name]], tokenizer)

    if column is not None and (name := column.strip().lower()) in fields:
        return conversation(name) if isinstance(fields[name], list) else Example(text(name))
    if column is None and fields.get("messages") is not None:
        if not isinstance(fields["messages"], list):
            raise DataError(f"{record.place}: 'messages' must be a list of objects with a role and a content.")
        return conversation("messages")
    if column is None and {"prompt", "completion"} <= fields.keys():
        if isinstance(fields["prompt"], list) and isinstance(fields["completion"], list):
            return conversation("prompt", "completion")
        whole = text("prompt") + text("completion")
        return Example(whole, "completion", ((len(text("prompt")), len(whole)),) if text("completion") else ())
    if column is None and "text" in fields:
        return Example(text("text"))
    wanted = repr(column) if column else "'text', 'prompt' with 'completion', or 'messages'"
    raise DataError(
        f"{record.place}, has no column {wanted}; its columns are {list(record.fields)}. Rename one, or name the one "
        "to train on with --data.column."
    )


def _chat(place: str, messages: list[Any], tokenizer: Any) -> Example:
    """Replies are found by marking them, since a template may write earlier turns differently as the chat grows."""
    messages = [_message(place, message) for message in messages]
    if not messages:
        return Example("")

    def render(chat: list[dict[str, Any]]) -> str:
        try:
            template = None if tokenizer.chat_template else PLAIN_CHAT_TEMPLATE
            return tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False)
        except TemplateError as error:
            raise DataError(f"{place}: the model's chat template refuses this conversation: {error}") from error

    def marked(content: str) -> str:
        """Inside any outer white space, which templates may trim."""
        start, stop = len(content) - len(content.lstrip()), len(content.rstrip())
        return f"{content[:start]}{_OPEN}{content[start:stop]}{_CLOSE}{content[stop:]}" if content.strip() else content

    text = render(messages)
    with_marks = render([m | {"content": marked(m["content"])} if m["role"] == "assistant" else m for m in messages])
    if re.sub(f"[{_OPEN}{_CLOSE}]", "", with_marks) != text or with_marks.count(_OPEN) != with_marks.count(_CLOSE):
        raise DataError(
            f"{place}: the model's chat template rewrites the assistant's replies, so they cannot be located. Give "
            "this conversation as a prompt and a completion."
        )
    marks = [match.start() - before for before, match in enumerate(re.finditer(f"[{_OPEN}{_CLOSE}]", with_marks))]
    return Example(text, "chat", tuple(zip(marks[::2], marks[1::2])))


def _message(place: str, message: Any) -> dict[str, Any]:
    fields = {str(name).lower(): value for name, value in message.items()} if isinstance(message, dict) else {}
    if not isinstance(fields.get("role"), str) or not isinstance(fields.get("content", 0), str | None):
        raise DataError(
            f"{place}: each message must be an object with a 'role' and a text 'content'; got {message!r:.80}."
        )
    given = {name: value for name, value in fields.items() if value is not None}
    return given | {"role": fields["role"].strip().lower(), "content": fields["content"] or ""}
