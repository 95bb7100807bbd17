"""From a conversation to documents in which each of the assistant's turns follows the prompt that it is served with.

A turn joins the document of the turn before if its prompt begins with that document. Where the template has rewritten
the earlier turns, as by dropping their reasoning, it begins a document of its own.
"""

from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

from lit_cp.finetune.data.messages import MARK, MEDIA, Chat, Message
from lit_cp.finetune.data.records import NOTHING, DataError, Example, Medium, Notes
from lit_cp.finetune.data.room import Room
from lit_cp.finetune.data.template import THOUGHT, ChatTemplate

RECENT = 12  # messages in a history before it is shortened


class _Document(NamedTuple):
    example: Example
    turns: int
    notes: Notes


def chat_examples(chat: Chat, template: ChatTemplate, room: Room, notes: Notes) -> Iterator[Example]:
    chat = template.adapted(Chat([_clipped(message, room) for message in chat.messages], chat.settings), notes)
    turns = deque(_learnt_turns(chat, template, notes))
    if not turns:
        yield NOTHING
    while turns:
        prompt = template.prompt(_before(chat, turns[0]))
        if not room.fits(prompt):
            skipped = _skip(chat, turns)
            notes["turn(s) are not learnt, since their prompts fill a sequence. Raise --data.seq_len"] += skipped
            yield NOTHING
            continue
        document = _document(chat, turns, prompt, template, room, shorten=True)
        document = document or _document(chat, turns, prompt, template, room, shorten=False)
        assert document is not None
        del prompt
        for _ in range(document.turns):
            turns.popleft()
        notes.update(document.notes)
        yield document.example if turns else _with_ending(document.example, chat, template)


def _clipped(message: Message, room: Room) -> Message:
    """A thought and its answer are clipped apart, since a template may drop the thought."""
    texts = {name: message[name].split(THOUGHT, 1) for name in ("content", "reasoning_content") if name in message}
    return message | {name: THOUGHT.join(map(room.clipped, parts)) for name, parts in texts.items()}


def _learnt_turns(chat: Chat, template: ChatTemplate, notes: Notes) -> Iterator[int]:
    was_asked = False
    for index, message in enumerate(chat.messages):
        was_asked |= message["role"] == "user"
        says = (message["content"] or "").strip() or message.keys() & {"tool_calls", "reasoning_content"}
        if message["role"] != "assistant" or message.get("weight") == 0 or not says:
            continue
        if message.get("weight", 1) != 1:
            notes["turn(s) have a 'weight' that is neither 0 nor 1, and are learnt in full"] += 1
        if message.get("unread_reasoning"):
            notes["turn(s) have reasoning that is not text, and are learnt without it"] += 1
        if not was_asked:
            try:
                template.prompt(_before(chat, index))
            except DataError:
                notes["opening turn(s) are not learnt, since the chat template has no prompt for them"] += 1
                continue
        yield index


def _document(
    chat: Chat, turns: deque[int], prompt: str, template: ChatTemplate, room: Room, shorten: bool
) -> _Document | None:
    """As many of `turns` as one document holds. `prompt` is the first one's.

    To render the whole history for each turn takes quadratic time. With `shorten` only its opening and its last
    messages are rendered, and the result is None if the whole history then proves to be written differently.
    """
    history, last = _before(chat, turns[0]), turns[0]
    texts, spans, stops, notes = [], [], set(), Counter[str]()
    seen, length, is_shortened = "", 0, False  # `seen` is the document so far, as `history` renders it
    for turn in turns:
        if turn > last:
            history.messages.extend(chat.messages[last:turn])
            prompt = template.prompt(history)
            if not prompt.startswith(seen):
                break
        reply = template.reply(history, prompt, chat.messages[turn])
        texts += [prompt[len(seen) :], reply.text]
        start = length + len(texts[-2])
        spans += [(max(start + first, length), start + stop) for first, stop in reply.learnt]
        stops |= {reply.stop} if reply.stop else set()
        notes.update(reply.notes)
        last, length = turn, start + len(reply.text)
        if turn == turns[-1] or room.is_overrun(texts, length):
            break
        if shorten and len(history.messages) > RECENT:
            with suppress(DataError):
                shorter = Chat(_shortened(history.messages), chat.settings)
                history, prompt, is_shortened = shorter, template.prompt(shorter), True
        seen = prompt + reply.text
    if is_shortened and len(texts) > 2 and "".join(texts[:-1]) != template.prompt(_before(chat, last)):
        return None
    example = Example("".join(texts), "chat", tuple(spans), stops=frozenset(stops), media=_media(_before(chat, last)))
    return _Document(example, len(texts) // 2, notes)


def _shortened(messages: list[Message]) -> list[Message]:
    """The instructions, the user's last message, and the assistant's last one since then with its results."""
    opening = list(takewhile(lambda message: message["role"] in ("system", "developer"), messages))
    latest = {message["role"]: index for index, message in enumerate(messages)}
    asked = latest.get("user", len(opening))
    return [*opening, messages[asked], *messages[max(latest.get("assistant", 0), asked + 1) :]]


def _skip(chat: Chat, turns: deque[int]) -> int:
    """Drops the turns whose prompts are no shorter than the first's. Only a user's message makes a history shrink."""
    asked = (index for index in range(turns[0], len(chat.messages)) if chat.messages[index]["role"] == "user")
    is_shortest = chat.messages[turns[0] - 1]["role"] == "user"
    until = len(chat.messages) if is_shortest else next(asked, len(chat.messages))
    before = len(turns)
    while turns and turns[0] < until:
        turns.popleft()
    return before - len(turns)


def _with_ending(example: Example, chat: Chat, template: ChatTemplate) -> Example:
    """What the template writes after the last learnt turn, so that a plain chat is exactly its rendering."""
    whole = template.whole(chat)
    return example._replace(text=whole) if whole.startswith(example.text) and _media(chat) == example.media else example


def _media(chat: Chat) -> tuple[Medium, ...]:
    """Without those whose marks were clipped."""
    return tuple(x for m in chat.messages if MEDIA in m for x in m[MEDIA][: m["content"].count(MARK)])


def _before(chat: Chat, turn: int) -> Chat:
    return Chat(chat.messages[:turn], chat.settings)
