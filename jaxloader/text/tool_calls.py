"""Converts tools and tool calls to the format that a chat template reads.

A tool or a call may be stored bare or under a "function" key. A tool, or the arguments of a call, may be an object
or JSON text. A template that expects another format seldom fails: it leaves things out, or encodes them twice. So
we try each format once on a sample, and convert a record only if its own format comes out wrong.
"""

import functools
import json

from jaxloader.records import JsonObject, parse_nested
from jaxloader.records.nested_values import drop_null_padding
from jaxloader.text.chat_template import ChatTemplate
from jaxloader.text.fields import Record
from jaxloader.text.messages import Chat, with_arguments
from jaxloader.text.turns import PROBE, try_render

_NAME, _ABOUT, _KEY, _VALUE = (f"{letter}{PROBE}" for letter in "nakv")
_ARGUMENTS = {_KEY: _VALUE}
_SCHEMA = {
    "name": _NAME,
    "description": _ABOUT,
    "parameters": {"type": "object", "properties": {_KEY: {"type": "string", "description": "Text."}}},
}
_OTHER_KEYS = ("parameters", "args")  # What Llama and LangChain call arguments.
_QUESTION = {"role": "user", "content": "Hi"}
_ANSWER = {"role": "assistant", "content": "Hello"}
CALL_ID = "a" * 9  # Mistral's templates insist on this length.
_NULL_ARGUMENTS = (
    "Tool calls in {records} have null arguments, which are kept. If a table added them as padding, read the "
    "table itself, give each record its 'tools', or save the arguments as JSON text."
)


class ToolFormats:
    """Converts tools and calls for one template."""

    def __init__(self, template: ChatTemplate) -> None:
        self._render = template.render

    def convert_tool(self, tool: object) -> object:
        if isinstance(tool, str) and "text" in self._tool_formats:
            return tool
        if not isinstance(parsed := parse_nested(tool), dict):
            return tool
        is_wrapped = isinstance(parsed.get("function"), dict)
        if ("wrapped" if is_wrapped else "bare") in self._tool_formats:
            return parsed
        return parsed["function"] if is_wrapped else {"type": "function", "function": parsed}

    def convert_call(self, call: JsonObject) -> JsonObject:
        (wrapped, as_text), function = _format_of(call), call.get("function", call)
        if "arguments" not in function and any((wrapped, key) in self._other_keys for key in function):
            return call
        forms = [(w, t) for w in (wrapped, not wrapped) for t in (as_text, not as_text)]
        form = next((form for form in forms if form in self._call_formats), forms[0])
        return call if form == forms[0] and "arguments" in function else _in_format(call, *form)

    @functools.cached_property
    def _tool_formats(self) -> set[str]:
        """The formats in which the template writes the most of a tool."""
        forms = {"bare": _SCHEMA, "wrapped": {"type": "function", "function": _SCHEMA}}
        texts = {name: self._sample_tool(tool) for name, tool in forms.items()}
        written = {name: sum(part in text for part in (_NAME, _ABOUT, _KEY)) for name, text in texts.items()}
        best = {name for name in forms if written[name] == max(written.values())}
        text = json.dumps(_SCHEMA)
        return best | ({"text"} if text in self._sample_tool(text) else set())

    @functools.cached_property
    def _call_formats(self) -> set[tuple[bool, bool]]:
        """The formats, as `_format_of` gives them, in which the template writes a whole call and encodes it once."""
        forms = set()
        for wrapped in (True, False):
            of_object, of_text = (self._sample_call(wrapped, as_text) for as_text in (False, True))
            if of_object:
                forms.add((wrapped, False))
            # If the template prints an object with repr, it was written for JSON text.
            if of_text and (
                not of_object or repr(_ARGUMENTS) in of_object or _equal_but_for_spaces(of_text, of_object)
            ):
                forms.add((wrapped, True))
        return forms

    @functools.cached_property
    def _other_keys(self) -> set[tuple[bool, str]]:
        """The other keys under which the template finds arguments, each with whether the call is wrapped."""
        return {(w, key) for w in (True, False) for key in _OTHER_KEYS if self._sample_call(w, False, key)}

    def _sample_call(self, wrapped: bool, as_text: bool, key: str = "arguments") -> str:
        """Renders a chat with one call. Returns "" if its name or arguments are missing from the text."""
        call = _in_format({"id": CALL_ID, "name": _NAME, "arguments": _ARGUMENTS}, wrapped, as_text)
        function = call.get("function", call)
        function[key] = function.pop("arguments")
        text = try_render(self._render, [_QUESTION, {**_ANSWER, "content": "", "tool_calls": [call]}], {})
        return text if _NAME in text and _VALUE in text else ""

    def _sample_tool(self, tool: object) -> str:
        return try_render(self._render, [_QUESTION, _ANSWER], {"tools": [tool]})


def remove_null_padding(chat: Chat, record: Record) -> Chat:
    """Removes the nulls that Arrow adds to give every object in a column the same keys.

    In JSON that was exported from a table, they look like any other null. A null argument is padding if its tool
    does not declare it. Without the tool we cannot tell, so the argument is kept and noted.
    """
    if not chat.tools and not any("tool_calls" in message for message in chat.messages):
        return chat
    tools = [drop_null_padding(tool) if _has_null_property(tool) else tool for tool in chat.tools or ()]
    declared = {}
    for tool in filter(lambda tool: isinstance(tool, dict), map(parse_nested, tools)):
        schema = tool.get("function", tool)
        if isinstance(schema, dict) and isinstance(parameters := schema.get("parameters"), dict):
            declared[str(schema.get("name"))] = parameters.get("properties", parameters)

    def cleaned(call: JsonObject) -> JsonObject:
        function = call.get("function", call)
        if not isinstance(arguments := function.get("arguments"), dict) or None not in arguments.values():
            return call
        if not isinstance(names := declared.get(str(function.get("name"))), dict):
            record.note(_NULL_ARGUMENTS)
            return call
        arguments = {key: value for key, value in arguments.items() if value is not None or key in names}
        return with_arguments(call, arguments)

    messages = [
        {**message, "tool_calls": list(map(cleaned, message["tool_calls"]))}
        if "tool_calls" in message
        else message
        for message in chat.messages
    ]
    return chat._replace(messages=messages, tools=tools or None)


def _has_null_property(schema: object) -> bool:
    """Whether a property's definition is null, which can only be padding."""
    if not isinstance(schema, dict):
        return False
    properties = schema.get("properties")
    if isinstance(properties, dict) and None in properties.values():
        return True
    return any(map(_has_null_property, schema.values()))


def with_other_arguments(call: JsonObject) -> JsonObject:
    """Returns the call with its arguments as JSON text if they were an object, and the reverse."""
    wrapped, as_text = _format_of(call)
    return _in_format(call, wrapped, not as_text)


def _format_of(call: JsonObject) -> tuple[bool, bool]:
    """Returns whether the call is stored under "function", and whether its arguments are text."""
    return "function" in call, isinstance(call.get("function", call).get("arguments"), str)


def _in_format(call: JsonObject, wrapped: bool, as_text: bool) -> JsonObject:
    function = dict(call.get("function", call))
    if "arguments" not in function:
        function["arguments"] = next((function.pop(key) for key in _OTHER_KEYS if key in function), {})
    arguments = function["arguments"]
    if as_text and not isinstance(arguments, str):
        function["arguments"] = json.dumps(arguments, ensure_ascii=False)
    elif not as_text and isinstance(arguments, str):
        function["arguments"] = parse_nested(arguments) if arguments.strip() else {}
    if "function" in call:
        return (
            {**call, "function": function}
            if wrapped
            else {key: call[key] for key in call.keys() & {"id"}} | function
        )
    if not wrapped:
        return function
    ids = {"id": function.pop("id")} if "id" in function else {}
    return {**ids, "type": function.pop("type", "function"), "function": function}


def _equal_but_for_spaces(one: str, other: str) -> bool:
    return "".join(one.split()) == "".join(other.split())
