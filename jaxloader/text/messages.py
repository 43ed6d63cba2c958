"""Reads a record as a `Chat`, whichever of the common formats its messages or flat fields are in."""

import datetime
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from jaxloader.errors import DataError
from jaxloader.records import (
    JsonObject,
    Raw,
    RecordLocation,
    describe,
    field,
    find_surrogate,
    fold,
    parse_nested,
    text_field,
)
from jaxloader.text.fields import Record
from jaxloader.text.schemas import REASONING_FIELDS, TREE

Message = JsonObject
ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_CALL_ROLES = ("function_call", "tool_call")
"""Roles whose content is a tool call."""
_ROLE_NAMES = {
    **{role: role for role in ROLES},
    "human": "user",
    **dict.fromkeys(("observation", "function_response", "tool_response"), "tool"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "ai", "model"), "assistant"),
}
_OWN_KEYS = frozenset({"role", "from", "content", "value", "tool_calls", "function_call"})
_YES_NO = dict.fromkeys(("1", "1.0", "true", "yes", "on"), True)
_YES_NO |= dict.fromkeys(("0", "0.0", "false", "no", "off"), False)
_LEARN_FLAGS = frozenset(
    "weight loss train training trainable loss_mask step_loss_mask loss_weight loss_scale".split()  # noqa: SIM905
)
_MASKED = "masked"
_UNKNOWN_FLAG = re.compile(r"(?:\A|_)(?:train(?:ing|able)?|learn|loss|mask|ignore)(?:_|\Z)")
_IGNORED_FLAG = (
    "The flag {key!r} in the messages of {{records}} has no effect: an answer is learned whole or not at all, and "
    "other messages are never learned. For a finer mask, pass ids and labels to ExampleDataset."
)
_UNKNOWN_SWITCH = (
    "The field 'enable_thinking' of {records} is neither true nor false, and is read as true. Store true or false, "
    "or put the value into 'chat_template_kwargs' to pass it to the template unchanged."
)
_SECOND_SYSTEM = (
    "The system field of {records} is left out, since the messages begin with another system message. Keep one of "
    "the two."
)
_UNANSWERED = (
    "The messages of {{records}} end without an answer, and the field {key!r} is left out. If it is the answer, "
    "pass fields={{'response': {key!r}}}."
)
_PREFILLED = (
    "The prompt of {records} ends with the assistant's message, which is treated as the answer and left out. "
    "If you intend that, save the conversation under 'messages'."
)
_BLANK_CELL = [{"role": "assistant", "content": ""}]


class Chat(NamedTuple):
    """A conversation, in the form that chat templates take.

    Saved states hold a hash of the JSON of the first three fields.
    """

    messages: list[Message]
    tools: list[object] | None
    prompt_messages: int
    """The number of messages at the start that belong to the prompt, and so are never learned."""
    variables: JsonObject
    """The record's own variables for the template."""

    def prompt(self) -> list[Message]:
        """Returns the messages before the record's response or, if it has none, before a final answer."""
        messages, shared = self.messages, self.prompt_messages
        answers = [n for n in range(shared, len(messages)) if messages[n]["role"] == "assistant"]
        if answers and shared and messages[shared - 1]["role"] != "system":
            return messages[: answers[0]]
        return messages[:-1] if messages[-1]["role"] == "assistant" else messages


def read_chat(record: Record, answered: bool = True) -> Chat:
    """Reads the record's conversation. With `answered=False`, a flat record may lack its response."""
    if keys := record.keys_of("messages"):
        messages = read_messages(record, keys[0])
        if messages[-1]["role"] != "assistant":
            if (answer := _read_response(record)) and answer != _BLANK_CELL:
                return make_chat(record, messages + answer, len(messages))
            if answered and (key := record.unused_like("response") or record.unused_like("chosen")):
                record.note(_UNANSWERED.format(key=key))
        return make_chat(record, messages, 0)
    if messages := prompt_messages(record):
        if not (answer := _read_response(record)) and not answered and messages[-1]["role"] == "assistant":
            record.note(_PREFILLED)
        return make_chat(record, messages + answer, len(messages))
    messages = [*read_history(record), make_question(record.text("prompt"), record)]
    if answered or record.has("response"):
        messages += read_answer(record, "response")
    return make_chat(record, messages, 0)


def holds_messages(record: Record, names: tuple[str, ...]) -> bool:
    return any(is_messages(record.raw[key]) for name in names for key in record.keys_of(name))


def prompt_messages(record: Record) -> list[Message]:
    """Returns the prompt if it is saved as messages, and [] otherwise."""
    key = next((key for key in record.keys_of("prompt") if is_messages(record.raw[key])), None)
    return [] if key is None else read_messages(record, key)


def make_question(instruction: str, record: Record) -> Message:
    """Returns the user's message: the instruction, then the record's input after a blank line."""
    return {"role": "user", "content": "\n\n".join(filter(None, [instruction, record.text("input", False)]))}


def read_history(record: Record) -> list[Message]:
    """Reads the earlier exchanges of a flat record, which are saved as messages or as pairs of texts."""
    items = as_list(record.get("history"), record.place, "history")
    if all(isinstance(item, Mapping) for item in items):
        return read_messages(record, record.keys_of("history")[0]) if items else []
    pairs = list(map(parse_nested, to_json_types(items, record.place, "history")))
    if not all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in pairs):
        raise DataError(f"{record.place}: history must hold messages, or [question, answer] pairs of texts.")
    return [
        {"role": role, "content": pair[n]} for pair in pairs for n, role in enumerate(("user", "assistant"))
    ]


def make_chat(record: Record, messages: list[Message], shared: int) -> Chat:
    """Returns a chat of these messages, with the record's system prompt, tools and variables."""
    place = record.place
    if (system := record.text("system", False)) and messages[0]["role"] != "system":
        messages, shared = [{"role": "system", "content": system}, *messages], shared + 1
    elif system.strip() and system.strip() not in text_of(messages[0]):
        record.note(_SECOND_SYSTEM)
    tools = record.get("tools")
    tools = None if tools is None else to_json_types(as_list(tools, place, "tools"), place, "tools") or None
    return Chat(messages, tools, shared, _read_variables(record))


def _read_response(record: Record) -> list[Message]:
    """Reads the response that follows a prompt of messages, if there is one."""
    key = min(record.keys_of("response"), key=lambda key: fold(key) != "completion", default=None)
    return [] if key is None else read_answer(record, "response", key)


def _read_variables(record: Record) -> JsonObject:
    given, thinking = record.get("chat_template_kwargs"), record.get("enable_thinking")
    if given is None and thinking is None:
        return {}
    given = {} if given == "null" else parse_nested(given) or {}
    if not isinstance(given, Mapping):
        raise DataError(f"{record.place}: chat_template_kwargs must be an object, not {describe(given)}.")
    if fold(thinking) not in ("", "none", "null", "nan"):
        if fold(thinking) not in _YES_NO:
            record.note(_UNKNOWN_SWITCH)
        given = {"enable_thinking": _YES_NO.get(fold(thinking), True), **given}
    given = {name: value for name, value in given.items() if value is not None}
    return to_json_types(given, record.place, "chat_template_kwargs")


# Messages.


def is_messages(value: object) -> bool:
    """Whether a value is one or more messages, perhaps saved as JSON text, rather than plain text."""
    if not isinstance(value, str):
        return isinstance(value, list | tuple | Mapping) or getattr(value, "ndim", 0) > 0
    items = parse_nested(value) if value.startswith(("[", "{")) else None
    if isinstance(items, dict):  # A side of a pair may be one answer, outside any list.
        items = [items] if _ROLE_NAMES.get(fold(field(items, "role", "from"))) == "assistant" else None
    if not items or not isinstance(items, list):
        return False
    return all(
        isinstance(item, dict)
        and field(item, "role", "from")
        and field(item, "content", "value", "tool_calls")
        for item in map(parse_nested, items)
    )


def read_answer(record: Record, name: str, key: str | None = None) -> list[Message]:
    """Reads a field that holds messages or the text of one answer. `key` chooses among the keys for `name`."""
    if not record.has(name):
        record.text(name)  # This raises the error that explains what is missing.
    if is_messages(record.use(key := key or record.keys_of(name)[0])):
        return read_messages(record, key)
    return [{"role": "assistant", "content": text_field(record.raw, record.place, key)}]


def read_messages(record: Record, key: str) -> list[Message]:
    messages: list[Message] = []
    for number, item in enumerate(as_list(record.use(key), record.place, key)):
        if type(item) is dict and len(item) == 2:  # The fast path, for nearly every message.
            role, content = item.get("role", item.get("from")), item.get("content", item.get("value"))
            if type(role) is type(content) is str and role in _ROLE_NAMES and not find_surrogate(content):
                messages.append({"role": _ROLE_NAMES[role], "content": content})
                continue
        message = _read_message(item := parse_nested(item), record, f"{key}[{number}]")
        # ms-swift saves each call of a turn as a message of its own.
        if field(item, "role") == "tool_call" and messages and messages[-1]["role"] == "assistant":
            messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message.get("tool_calls", [])
            _check_part_flags([message], messages[-1], record)
        else:
            messages.append(message)
    if not messages:
        raise DataError(f"{record.place}: the field {key!r} holds no messages. Remove the record.")
    return messages


def text_of(message: Message) -> str:
    content = message.get("content", "")
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def with_arguments(call: JsonObject, arguments: object) -> JsonObject:
    """Returns a copy of a tool call, which may be stored under "function", with other arguments."""
    function = {**call.get("function", call), "arguments": arguments}
    return {**call, "function": function} if "function" in call else function


def _read_message(item: object, record: Record, name: str) -> Message:
    place = record.place
    if not isinstance(item, Mapping):
        path = name.replace("[", ".").removesuffix("]")
        advice = f" To read just this text, give its path, {path!r}, in fields=." * isinstance(item, str)
        raise DataError(
            f"{place}: {name} must be an object with 'role' and 'content', not {describe(item)}.{advice}"
        )
    if any(is_messages(item.get(key)) and len(item[key]) for key in ("replies", "children")):
        raise DataError(f"{place}: {name} is {TREE}.")
    where = f"{place}, {name}"
    role = fold(text_field(item, where, "role", "from"))
    message: Message = {"role": "assistant" if role in _CALL_ROLES else _ROLE_NAMES.get(role, role)}
    content = field(item, "content", "value")
    calls = list(map(parse_nested, as_list(field(item, "tool_calls"), place, f"{name}.tool_calls")))
    if role in _CALL_ROLES:
        calls, content = [{"type": "function", "function": f} for f in as_list(content, place, name)], None
    elif not calls and (function := field(item, "function_call")):
        calls = [{"type": "function", "function": parse_nested(function)}]
    if not all(
        isinstance(call, Mapping) and isinstance(call.get("function", call), Mapping) for call in calls
    ):
        raise DataError(f"{place}: each of {name}.tool_calls must be an object with a name and arguments.")
    others = {key: value for key, value in item.items() if value is not None and fold(key) not in _OWN_KEYS}
    others = to_json_types(others | ({"tool_calls": calls} if calls else {}), place, name)
    if content is not None and not isinstance(content, str) and is_messages(content):
        others |= _read_parts(content, {**message, "content": "", **others}, record, f"{name}.content")
        message["content"] = others["content"]
    elif content is not None or not calls:
        has_null = any(fold(key) in ("content", "value") for key in item)
        required = content is not None or not has_null
        message["content"] = text_field(item, where, "content", "value", required=required)
    message |= others
    if message["role"] == "assistant" and message.get("weight", 1) not in (0, 1):
        raise DataError(
            f"{place}: {name}.weight is {message['weight']!r:.60}, but a turn is learned whole or not at all. "
            "Make it the number 1 or 0."
        )
    # Templates differ in the name under which they look for reasoning.
    if (reasoning := next((message[key] for key in REASONING_FIELDS if key in message), None)) is not None:
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    return message


def _read_parts(content: object, message: Message, record: Record, name: str) -> Message:
    """Reads a list of content parts. Returns the message's `content`, and any reasoning and calls among them."""
    place, is_answer = record.place, message["role"] == "assistant"
    given = [{"text": part} if isinstance(part, str) else part for part in as_list(content, place, name)]
    texts, thoughts, calls = [], [], []
    for number, part in enumerate(given):
        kind = field(part, "type") if isinstance(part, Mapping) else describe(part)
        where = f"{place}, {name}[{number}]"
        if is_answer and kind in ("reasoning", "thinking"):
            thoughts.append(_part_reasoning(part, where))
        elif is_answer and kind in ("tool_call", "tool_use"):
            calls += to_json_types(_part_calls(part, where), place, name)
        elif kind in (None, "text", "input_text", "output_text") and field(part, "text", "value") is not None:
            texts.append({"type": "text", "text": text_field(part, where, "text", "value")})
        else:
            advice = (
                "Save a tool's result as a string"
                if message["role"] == "tool"
                else "Remove it, or the record"
            )
            raise DataError(
                f"{place}: {name}[{number}] is not a text part (its type: {kind!r:.60}). {advice}."
            )
    _check_part_flags(given, message, record)
    found: Message = {"content": texts or "" if thoughts or calls else texts}
    if thoughts:
        beside = next((message[key] for key in REASONING_FIELDS if message.get(key)), None)
        if beside is not None and beside != "".join(thoughts):
            raise DataError(
                f"{place}: {name} holds reasoning, and so does a field of its message. Keep only one."
            )
        found |= dict.fromkeys(("thinking", "reasoning_content"), "".join(thoughts))
    if calls and calls != message.get("tool_calls"):
        found["tool_calls"] = [*message.get("tool_calls", ()), *calls]
    return found


def _part_reasoning(part: Raw, where: str) -> str:
    keys = ("thinking", "reasoning", "text", "value")
    if isinstance(inner := field(part, *keys), list):  # Mistral nests text parts inside a thinking part.
        return "".join(text_field(item, where, "text") for item in inner)
    return text_field(part, where, *keys)


def _part_calls(part: Raw, where: str) -> list[JsonObject]:
    """Returns the calls in a part, which has them under a key, perhaps as JSON text, or is itself a call."""
    inner = parse_nested(field(part, "value", "tool_call", "function", "text") or part)
    calls = []
    for call in inner if isinstance(inner, list) else [inner]:
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise DataError(
                f"{where}: a tool call must be an object with a name and arguments, or one in JSON."
            )
        arguments = field(function, "arguments", "input", "parameters", "args") or {}
        ids = {"id": call_id} if (call_id := call.get("id", part.get("id"))) else {}
        calls.append(
            {**ids, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
        )
    return calls


def as_list(value: object, place: RecordLocation, name: str) -> list:
    """Reads a list, which may be saved as text. Null gives [], and a single object gives a list of that object."""
    if isinstance(value, list | tuple) or isinstance(value := parse_nested(value, f"{place}: {name}"), list):
        return list(value)
    if isinstance(value, Mapping):
        return [value]
    if value is None or (isinstance(value, str) and value.strip() in ("", "null")):
        return []
    raise DataError(f"{place}: {name} must be a list, or one in JSON, not {describe(value)}.")


def to_json_types(value: object, place: RecordLocation, name: str) -> Any:
    """Returns a copy that has only JSON's types, so that a template cannot call methods of the user's objects."""

    def simplify(item: object) -> object:
        if isinstance(item, Mapping):
            return dict(item)
        if isinstance(item, datetime.date | datetime.time):
            return item.isoformat()
        if hasattr(item, "tolist"):
            return item.tolist()
        raise TypeError(f"it holds {describe(item)}")

    if not value:
        return value
    try:
        return json.loads(json.dumps(value, default=simplify, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise DataError(f"{place}: {name} must be plain JSON data ({error}).") from None


# Flags on a message that say whether it is learned.


def is_learned(message: Raw, record: Record) -> bool:
    """Whether a message is an answer that no flag excludes. Notes any flag that cannot be obeyed."""
    is_answer = message["role"] == "assistant"
    if len(message) == 2:
        return is_answer
    flags = _flags(message)
    for key, learned in flags.items():
        # Some files give every message the weight 1, which is meant for the answers.
        if learned is None or (learned and not is_answer and key not in ("weight", _MASKED)):
            record.note(_IGNORED_FLAG.format(key=key))
    return is_answer and False not in flags.values()


def _check_part_flags(parts: Iterable[Raw], message: Raw, record: Record) -> None:
    """Notes any flag on a part that contradicts the message as a whole."""
    for part in parts:
        for key, learned in _flags(part).items():
            if learned != is_learned(message, record):
                record.note(_IGNORED_FLAG.format(key=key))


def _flags(message: Raw) -> dict[str, bool | None]:
    """Maps each flag to whether it asks for learning, or to None if that is unclear."""
    flags: dict[str, bool | None] = {}
    for key, value in message.items():
        name = fold(key)
        if value is not None and (name in _LEARN_FLAGS or name == _MASKED):
            says = _YES_NO.get(fold(value))
            flags[name] = not says if name == _MASKED and says is not None else says
        elif (_UNKNOWN_FLAG.search(name) and value not in (None, [], "")) or (
            name == "label" and value is False
        ):
            flags[name] = None
    return flags
