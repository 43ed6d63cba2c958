"""Finds the parts of a chat that its template leaves out, so that the dataset can warn about them.

Most texts can simply be found in the rendering, in order. If a text is not found, or is too short for a match to
prove anything, we add probes to it and render the chat once more. A template may trim or escape a text, but a probe
survives whenever the text does.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

from jaxloader.text.chat_template import ChatTemplate, TemplateError, Variables
from jaxloader.text.messages import Message, text_of
from jaxloader.text.schemas import REASONING_FIELDS
from jaxloader.text.turns import PROBE

CALLS, REASONING, _TOOLS = "the tool calls", "the reasoning", "the tools"
_MIN_DISTINCT_LENGTH = 12
_PARTS = {
    **dict.fromkeys(REASONING_FIELDS, REASONING),
    "content": "",
    **dict.fromkeys(("tool_calls", "function_calls"), CALLS),
    **dict.fromkeys(("tools", "functions"), _TOOLS),
    "refusal": "a refusal",
    "images": "images",
}
# A probe goes at the end of the text and of each tagged block, because templates cut out reasoning by its tags.
_ENDS = re.compile(r"(?<=[^\s>])(?=\s*</\w+>|\s*\Z)")


class Dropped(NamedTuple):
    """Something that the template left out."""

    number: int | None
    """The message that it is in, if any."""
    what: str
    """Its description for a warning."""


def find_dropped(
    template: ChatTemplate, messages: list[Message], variables: Variables, text: str, learned: Collection[int]
) -> list[Dropped]:
    """Returns what is missing from `text`, which is `template.render(messages, variables)`."""
    unsure: list[tuple[int, str]] = []
    at = 0
    for n, message in enumerate(messages):
        for key in ("content",) if len(message) == 2 and "content" in message else _PARTS:
            if not (value := message.get(key)):
                continue
            is_distinct = isinstance(value, str) and len(value := value.strip()) >= _MIN_DISTINCT_LENGTH
            if is_distinct and (found := text.find(value, at)) >= 0:
                at = found + (0 if key in REASONING_FIELDS else len(value))
            # Templates drop the reasoning of earlier answers on purpose. That matters only if they are learned.
            elif value and (message["role"] != "assistant" or n in learned or key == "tool_calls"):
                unsure.append((n, key))
    if not unsure and not variables.get("tools"):
        return []

    probed, expected = list(map(dict, messages)), {}
    for n, key in unsure:
        # The same reasoning is stored under several keys, so they share a probe.
        probe = f"{PROBE}{n:07}{list(_PARTS.values()).index(_PARTS[key])}"
        probed[n][key] = _with_probes(messages[n][key], probe)
        expected[probe] = Dropped(n, _describe(messages[n], key)), repr(probed[n][key]).count(probe)
    if tools := variables.get("tools"):
        variables = {**variables, "tools": _with_probes(tools, probe := f"{PROBE}99999999")}
        expected[probe] = Dropped(None, _TOOLS), repr(variables["tools"]).count(probe)
    try:
        text = template.render(probed, variables)
    except TemplateError:  # The template inspects these texts, so it does not ignore them.
        return []
    return [dropped for probe, (dropped, count) in expected.items() if text.count(probe) < count]


def _describe(message: Message, key: str) -> str:
    if key == "content" and message["role"] == "assistant" and "</think>" in text_of(message):
        return REASONING
    return _PARTS[key] or f"text from the {message['role']!r} messages"


def _with_probes(value: object, probe: str) -> object:
    """Adds probes to a text, or to each text and name in a list of parts, tools or calls."""
    if isinstance(value, str):
        probed = _ENDS.sub(probe, value)
        return value + probe if probed == value and value.strip() else probed
    if isinstance(value, dict):
        return value | {
            key: _with_probes(value[key], probe) for key in ("text", "name", "function") if key in value
        }
    return [_with_probes(item, probe) for item in value] if isinstance(value, list) else value
