"""The conversation in a record: its messages, or its flat fields as one exchange."""

from collections.abc import Mapping
from typing import NamedTuple

from jaxloader.errors import DataError
from jaxloader.records import JsonObject, describe, fold, nested
from jaxloader.text.fields import Record
from jaxloader.text.messages import Message, as_list, is_messages, plain, read_answer, read_messages, text_of

_SECOND_SYSTEM = (
    "The system field of {records} is left out, since the messages begin with another system message. Keep one of "
    "the two."
)
_UNANSWERED = (
    "The messages of {{records}} end without an answer, and the field {key!r} is left out. If it is the answer, "
    "pass fields={{'response': {key!r}}}."
)
_PREFILLED = (
    "The prompt of {records} ends with the assistant's message, which is taken for the answer and left out. If "
    "that is meant, save it under 'messages'."
)
_BLANK_CELL = [{"role": "assistant", "content": ""}]


class Chat(NamedTuple):
    """A conversation, in which the assistant's turns from `shared` on are learned.

    Saved states hold a hash of the JSON of the first three fields.
    """

    messages: list[Message]
    tools: list[object] | None
    shared: int
    variables: JsonObject
    """What the record says to the template."""


def read_chat(record: Record, answered: bool = True) -> Chat:
    """The record's conversation. Unless it must be `answered`, a flat record may lack its response."""
    if keys := record.keys_of("messages"):
        messages = read_messages(record, keys[0])
        if messages[-1]["role"] != "assistant":
            if (answer := _answer(record)) and answer != _BLANK_CELL:
                return with_setting(record, messages + answer, len(messages))
            if answered and (key := record.unused_like("response") or record.unused_like("chosen")):
                record.note(_UNANSWERED.format(key=key))
        return with_setting(record, messages, 0)
    if messages := prompt_messages(record):
        if not (answer := _answer(record)) and not answered and messages[-1]["role"] == "assistant":
            record.note(_PREFILLED)
        return with_setting(record, messages + answer, len(messages))
    messages = [*history(record), question(record.text("prompt"), record)]
    if answered or record.has("response"):
        messages += read_answer(record, "response")
    return with_setting(record, messages, 0)


def holds_messages(record: Record, names: tuple[str, ...]) -> bool:
    return any(is_messages(record.raw[key]) for name in names for key in record.keys_of(name))


def prompt_messages(record: Record) -> list[Message]:
    """The prompt, if it is saved as messages."""
    key = next((key for key in record.keys_of("prompt") if is_messages(record.raw[key])), None)
    return [] if key is None else read_messages(record, key)


def question(instruction: str, record: Record) -> Message:
    """An instruction, and the record's input after a blank line."""
    return {"role": "user", "content": "\n\n".join(filter(None, [instruction, record.text("input", False)]))}


def history(record: Record) -> list[Message]:
    """The exchanges before a flat record's own, which are saved as messages or as pairs of texts."""
    items = as_list(record.get("history"), record.place, "history")
    if all(isinstance(item, Mapping) for item in items):
        return read_messages(record, record.keys_of("history")[0]) if items else []
    pairs = list(map(nested, plain(items, record.place, "history")))
    if not all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in pairs):
        raise DataError(f"{record.place}: history must hold messages, or [question, answer] pairs of texts.")
    return [
        {"role": role, "content": pair[n]} for pair in pairs for n, role in enumerate(("user", "assistant"))
    ]


def with_setting(record: Record, messages: list[Message], shared: int) -> Chat:
    """The messages with the record's own system prompt, tools and variables."""
    place = record.place
    if (system := record.text("system", False)) and messages[0]["role"] != "system":
        messages, shared = [{"role": "system", "content": system}, *messages], shared + 1
    elif system.strip() and system.strip() not in text_of(messages[0]):
        record.note(_SECOND_SYSTEM)
    tools = record.get("tools")
    tools = None if tools is None else plain(as_list(tools, place, "tools"), place, "tools") or None
    return Chat(messages, tools, shared, _variables(record))


def _answer(record: Record) -> list[Message]:
    """What follows a prompt of messages."""
    key = min(record.keys_of("response"), key=lambda key: fold(key) != "completion", default=None)
    return [] if key is None else read_answer(record, "response", key)


def _variables(record: Record) -> JsonObject:
    given, thinking = record.get("chat_template_kwargs"), record.get("enable_thinking")
    if given is None and thinking is None:
        return {}
    given = {} if given == "null" else nested(given) or {}
    if not isinstance(given, Mapping):
        raise DataError(f"{record.place}: chat_template_kwargs must be an object, not {describe(given)}.")
    if thinking not in (None, ""):
        given = {"enable_thinking": fold(thinking) not in ("false", "0", "0.0"), **given}
    given = {name: value for name, value in given.items() if value is not None}
    return plain(given, record.place, "chat_template_kwargs")
