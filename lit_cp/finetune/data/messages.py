"""Bring OpenAI's and ShareGPT's ways of writing a conversation into the one that chat templates read."""

import json
from typing import Any, NamedTuple

from lit_cp.finetune.data.records import DataError, decoded

# Has a "role" and a text "content". An assistant's may have "tool_calls", "reasoning_content" and a "weight" of 0.
Message = dict[str, Any]
# A message with images or videos lists them under MEDIA, and its content has a MARK where each one stands.
MEDIA, MARK = "Media", "\ufdd0"  # the data's own keys are put in lower case, and Unicode keeps this one out of text

_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_MEDIA_KINDS = {
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("video", "video_url"), "video"),
}
_NO_CALLS = ("", "none", "nan", "n/a")  # as tables and dataframes write an absent value


class Chat(NamedTuple):
    """A conversation, with all else that its chat template is given."""

    messages: list[Message]
    settings: dict[str, Any]  # the template's other variables, `tools` among them


class MediaPart(NamedTuple):
    """An image or a video, as the record gives it."""

    kind: str
    given: Any = None  # None if it is in a column
    fps: Any = None


def messages_of(value: Any, column: str) -> list[Message]:
    """Normalise a cell to a list of `Message`. `column` names it in errors."""
    needed = f"{column!r} must be a list of objects with a role and a content"
    listed = decoded(value, needed)
    if not isinstance(listed, list | dict):
        raise DataError(f"{needed}, but is a {type(listed).__name__}.")
    return [_message(message) for message in _as_list(listed)]


def tools_of(value: Any) -> list[dict[str, Any]]:
    """Normalise a cell to a list of tool schemas, with a bare function wrapped as OpenAI's API has it."""
    needed = "'tools' must be a list of JSON schemas"
    tools = [decoded(tool, needed) for tool in _as_list(decoded(value, needed))]
    if not all(isinstance(tool, dict) for tool in tools):
        raise DataError(f"{needed}; got {value!r:.80}.")
    return [tool if "function" in tool or "name" not in tool else _as_function(tool) for tool in tools]


def masked(messages: list[Message]) -> list[Message]:
    """Return copies of `messages` that are context only: none of their tokens is in the loss mask."""
    return [message | {"weight": 0} for message in messages]


def in_parts(message: Message, always: bool) -> Message:
    """Turn the content into a list of typed parts, as a processor's template reads it.

    Unless `always`, a message of text alone stays as it is.
    """
    if MEDIA not in message and not (always and isinstance(message["content"], str)):
        return message
    first, *rest = message["content"].split(MARK) if MEDIA in message else [message["content"]]
    parts = [{"type": "text", "text": first}] if first or not rest else []
    for medium, text in zip(message.get(MEDIA, ()), rest):
        parts.append({"type": medium.kind})
        if text:
            parts.append({"type": "text", "text": text})
    return message | {"content": parts}


def _message(given: Any) -> Message:
    """Normalise one message's role, content, reasoning and tool calls. Its other keys are kept for the template."""
    fields = {str(name).strip().lower(): value for name, value in given.items()} if isinstance(given, dict) else {}
    role, content = _take(fields, "role", "from"), _take(fields, "content", "value")
    calls, reasoning = _take(fields, "tool_calls", "function_call"), _take(fields, *_REASONING)
    if not isinstance(role, str) or (content is None and not calls and not reasoning and not _has_content(given)):
        raise DataError(
            "each message must be an object with a 'role' and a 'content', or a 'from' and a 'value'; got "
            f"{given!r:.80}."
        )
    role = role.strip().lower()
    if role == "function_call":
        calls, content = content, None
    message = {name: value for name, value in fields.items() if value is not None} | {"role": _ROLES.get(role, role)}
    if message["role"] == "tool" and not isinstance(content, str | None) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    message["content"], thoughts, media = _read_content(content)
    if media:
        message[MEDIA] = media
    if not isinstance(reasoning, str | None):
        message["unread_reasoning"], reasoning = reasoning, None
    if (reasoning or thoughts).strip():
        message["reasoning_content"] = reasoning or thoughts
    is_placeholder = isinstance(calls, str) and calls.strip().lower() in _NO_CALLS
    if calls and not is_placeholder and (listed := decoded(calls, "'tool_calls' must be a list of objects")):
        message["tool_calls"] = [_call(call) for call in _as_list(listed)]
    return message


def _has_content(given: dict[str, Any]) -> bool:
    """Return False if a message may hold its text under an unknown key. It is then refused, not read as empty."""
    names = {str(name).strip().lower() for name in given}
    return bool(names & {"content", "value"}) or names <= {"role", "from", "name", "tool_call_id", "weight"}


def _take(fields: dict[str, Any], *names: str) -> Any:
    """Remove all of `names` from `fields`, and return the first value that is not blank."""
    values = [fields.pop(name, None) for name in names]
    return next((value for value in values if value not in (None, "")), None)


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _read_content(content: Any) -> tuple[str, str, list[MediaPart]]:
    """Split a message's content into its text, its reasoning, and its images and videos."""
    if isinstance(content, str | None):
        return content or "", "", []
    texts, thoughts, media = list[str](), list[str](), list[MediaPart]()
    for part in _as_list(content):
        fields = part if isinstance(part, dict) else {"text": part}
        kind = fields.get("type", next((key for key in _MEDIA_KINDS if fields.get(key)), "text"))
        if medium := _MEDIA_KINDS.get(str(kind)):
            keys = (medium, f"{medium}_url", "path", "url", "frames", "bytes")
            media.append(
                MediaPart(medium, next((fields[key] for key in keys if fields.get(key)), None), fields.get("fps"))
            )
            texts.append(MARK)
            continue
        text = fields.get("text", fields.get(str(kind)))
        if kind not in ("text", "input_text", "output_text", "refusal", *_REASONING) or not isinstance(text, str):
            raise DataError(f"a message's content must be text or parts of text; got {part!r:.80}. Remove that part.")
        (thoughts if kind in _REASONING else texts).append(text)
    return "".join(texts), "".join(thoughts), media


def _call(given: Any) -> dict[str, Any]:
    """Normalise a tool call to OpenAI's form. Its arguments stay as given: an object, or JSON text."""
    needed = "a tool call must be an object with a 'name' and 'arguments'"
    call = decoded(given, needed)
    if isinstance(call, dict) and "function" not in call:
        call = _as_function(call)
    function = call["function"] if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise DataError(f"{needed}; got {given!r:.80}.")
    arguments = function.get("arguments") or function.get("parameters") or {}
    return call | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _as_function(bare: dict[str, Any]) -> dict[str, Any]:
    """Wrap a bare schema or call as `{"type": "function", "function": ...}`, with its id outside."""
    outside = {key: bare[key] for key in bare.keys() & {"id"}}
    return {"type": "function", **outside, "function": {k: v for k, v in bare.items() if k not in ("id", "type")}}


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
