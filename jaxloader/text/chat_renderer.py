"""Turns a chat into text, with the ranges of its special tokens and of the characters that are learned."""

import functools
from typing import NamedTuple

from jaxloader.errors import DataError
from jaxloader.records import quoted
from jaxloader.text.chat_template import ChatTemplate, TemplateError, Variables
from jaxloader.text.dropped_content import CALLS, Dropped, find_dropped
from jaxloader.text.engines.base import Marked, Range
from jaxloader.text.messages import ROLES, Chat, Message, text_of
from jaxloader.text.special_tokens import SpecialTokens
from jaxloader.text.tool_calls import CALL_ID, ToolFormats, with_other_arguments
from jaxloader.text.turns import Turn, TurnFinder

PLAIN_ANSWER = {"role": "assistant", "content": "A"}
SAMPLE_REASONING = "Reasoning of the sample."
_SAMPLE_TOOL = {
    "name": "f",
    "description": "A tool.",
    "parameters": {"type": "object", "properties": {"a": {"type": "string", "description": "A text."}}},
}


class Rendered(NamedTuple):
    """A chat as text."""

    marked: Marked
    turns: list[Turn]
    """The answers that are learned. Their ranges index the template's output. For `marked`, use its own."""
    dropped: list[Dropped]
    """What the template left out."""
    has_literal_special_token: bool
    """Whether a message starts or ends with the text of a special token."""


class AnswerKind(NamedTuple):
    """The features of an answer that templates treat differently."""

    reasoning: str = ""
    """Where its reasoning is: in a "field", "inline" in the content, or "" if it has none."""
    has_calls: bool = False
    followed_by: str = ""
    """"question" if the user speaks again later, otherwise "message" if anything follows, otherwise ""."""
    after_question: bool = True
    """Whether the user has spoken before it. Some templates keep only the reasoning that follows a question."""

    @classmethod
    def of(cls, messages: list[Message], n: int) -> "AnswerKind":
        message, later = messages[n], [m["role"] for m in messages[n + 1 :]]
        inline = "inline" if "</think>" in text_of(message) else ""
        followed_by = "question" if "user" in later else "message" if later else ""
        reasoning = "field" if message.get("reasoning_content") else inline
        after_question = any(m["role"] == "user" for m in messages[:n])
        return cls(reasoning, "tool_calls" in message, followed_by, after_question)

    def sample(self, variables: Variables | None = None, calls: int = 1) -> Chat:
        """Returns a short chat in which message 1 is an answer of this kind."""
        question: Message = {"role": "user", "content": "Q"}
        answer: Message = {"role": "assistant", "content": "" if self.has_calls else "A"}
        later: list[Message] = [question, PLAIN_ANSWER] if self.followed_by == "question" else []
        if self.reasoning == "field":
            answer |= dict.fromkeys(("thinking", "reasoning_content"), SAMPLE_REASONING)
        elif self.reasoning:
            answer["content"] = f"<think>\n{SAMPLE_REASONING}\n</think>\n\n{answer['content']}"
        if self.has_calls:
            call = {"id": CALL_ID, "type": "function", "function": {"name": "f", "arguments": {"a": "b"}}}
            result = {"role": "tool", "name": "f", "tool_call_id": CALL_ID, "content": "R"}
            answer["tool_calls"] = [call] * calls
            later = [result, PLAIN_ANSWER, *later] if self.followed_by else []
        tools: list[object] | None = [_SAMPLE_TOOL] if self.has_calls else None
        first = question if self.after_question else {"role": "system", "content": "S"}
        return Chat([first, answer, *later], tools, 0, dict(variables or {}))


class _Prepared(NamedTuple):
    """A chat in the form that the template accepts, with typed special tokens escaped, and its text."""

    messages: list[Message]
    variables: Variables
    text: str
    has_literal_special_token: bool


class ChatRenderer:
    """Renders chats with one template, for one tokenizer. Its errors do not name the record."""

    def __init__(self, template: ChatTemplate, specials: SpecialTokens) -> None:
        self.template, self._specials = template, specials
        self.finder = TurnFinder(template, specials.pattern)
        self._tool_formats = ToolFormats(template)

    def render(self, chat: Chat, learned: list[int]) -> Rendered:
        """Renders a whole chat, in which the answers with the message numbers `learned` are learned."""
        prepared = self._prepare(chat)
        turns = self.finder.find(prepared.messages, prepared.variables, prepared.text, learned)
        ranges = sorted(span for turn in turns for span in turn.ranges)
        return self._finish(chat, prepared, turns, prepared.text, ranges)

    def render_prompt(self, chat: Chat) -> Rendered:
        """Renders the generation prompt for the answer that would follow `chat`.

        The prompt is the ids before the first learned one. Learned text is added only where it is needed to find
        where those ids end.
        """
        if not chat.messages or not self.finder.has_generation_prompt(chat.variables):
            return self.render(chat._replace(messages=[*chat.messages, PLAIN_ANSWER]), [len(chat.messages)])
        prepared = self._prepare(chat, add_generation_prompt=True)
        text = prepared.text
        if text.endswith(" "):  # Most tokenizers join this space to the first word of the answer.
            return self._finish(chat, prepared, [], text + "A", [(len(text), len(text) + 1)])
        return self._finish(chat, prepared, [], text, [])

    def render_answer(self, chat: Chat, n: int) -> Rendered:
        """Renders the generation prompt for answer `n`, followed by that answer as if it ended the chat."""
        chat = chat._replace(messages=chat.messages[: n + 1])
        messages, variables, text, _ = prepared = self._prepare(chat)
        [turn] = self.finder.find(messages, variables, text, [n])
        if n and self.finder.has_generation_prompt(variables):
            prompt = self.template.render(messages[:n], variables, add_generation_prompt=True)
        else:
            prompt = text[: turn.prompt_end]
        text, shift = prompt + text[turn.prompt_end : turn.ranges[-1][1]], len(prompt) - turn.prompt_end
        ranges = [(start + shift, end + shift) for start, end in turn.ranges]
        # Some templates end an answer only with the tag of the next role. The model must still learn to stop.
        if not self.finder.last_end_tag and not text.endswith(
            tag := self.end_tag("tool_calls" in messages[n])
        ):
            ranges.append((len(text), len(text) + len(tag)))
            text += tag
        return self._finish(chat, prepared, [turn], text, ranges)

    def end_tag(self, has_calls: bool) -> str:
        """Returns the tag that ends an answer in the middle of a chat, or "" if there is none."""
        return self._sample_answers.get((AnswerKind("", has_calls, "question"), 1), ("", ""))[1]

    def stop_tags(self) -> list[str]:
        """Returns the tags that end an answer or a tool call, except those that also occur inside an answer."""
        answers = self._sample_answers.values()
        return [tag for _, tag in answers if tag and not any(tag in inside for inside, _ in answers)]

    @functools.cached_property
    def _sample_answers(self) -> dict[tuple[AnswerKind, int], tuple[str, str]]:
        """Maps each kind of answer and number of calls to its learned text without the end tag, and that tag."""
        answers = {}
        for calls in (0, 1, 2):
            for reasoning in ("", "field"):
                for followed_by in ("", "question"):
                    kind = AnswerKind(reasoning, calls > 0, followed_by)
                    try:
                        messages, variables, text, _ = self._prepare(kind.sample(calls=calls))
                        [turn] = self.finder.find(messages, variables, text, [1])
                    except DataError:  # The template does not support this kind.
                        continue
                    learned = "".join(text[start:end] for start, end in turn.ranges)
                    answers[kind, max(calls, 1)] = learned.removesuffix(turn.end_tag), turn.end_tag
        return answers

    def _prepare(self, chat: Chat, **more: object) -> _Prepared:
        tools = {"tools": list(map(self._tool_formats.convert_tool, chat.tools))} if chat.tools else {}
        variables = self._specials.escape(chat.variables | tools) | more if chat.variables or tools else more
        if self._is_plain(chat.messages):
            return _Prepared(chat.messages, variables, self.template.render(chat.messages, variables), False)
        typed = any(self._specials.at_edge(text_of(message)) for message in chat.messages)
        # Templates disagree on whether content may be absent, and on whether arguments are JSON text.
        errors = []
        for change in (dict, _with_text_content, _with_other_arguments):
            messages = self._specials.escape([change(self._convert(message)) for message in chat.messages])
            try:
                return _Prepared(messages, variables, self.template.render(messages, variables), typed)
            except TemplateError as error:
                errors.append(error)
        raise errors[0]

    def _is_plain(self, messages: list[Message]) -> bool:
        """Whether the template can take the messages as they are. It can for most chats."""
        texts = [m.get("content") if len(m) == 2 and m["role"] in ROLES else None for m in messages]
        return set(map(type, texts)) == {str} and self._specials.is_safe("".join(texts))  # type: ignore[arg-type]

    def _convert(self, message: Message) -> Message:
        """Returns the message with its tool calls and content in the form that the template reads."""
        role, source = message["role"], self.template.source
        if role not in ROLES and f"'{role}'" not in source and f'"{role}"' not in source:
            raise DataError(
                f"a message has the role {quoted(role)}, which the chat template does not know. Rename it to "
                "'system', 'user', 'assistant' or 'tool'."
            )
        given = message.get("tool_calls")
        if given and (calls := list(map(self._tool_formats.convert_call, given))) != given:
            message = _with_text_content(message) | {"tool_calls": calls}
        if not isinstance(parts := message.get("content"), list):
            return message
        # Parts that together spell a special token are joined, so that the token is seen and escaped.
        spells_token = self._specials.pattern.search("".join(part["text"].strip() for part in parts))
        return message if self.template.accepts_parts and not spells_token else _with_text_content(message)

    def _finish(
        self, chat: Chat, prepared: _Prepared, turns: list[Turn], text: str, learned: list[Range]
    ) -> Rendered:
        messages, variables, whole_text, has_literal_special_token = prepared
        dropped = [Dropped(turn.number, CALLS) for turn in turns if turn.lost_calls]
        dropped += find_dropped(
            self.template, messages, variables, whole_text, [turn.number for turn in turns]
        )
        for name, value in chat.variables.items():
            if value not in ("", [], {}) and not self.template.mentions(name):
                dropped.append(Dropped(None, f"the variable {quoted(name)}"))
        marked = self._specials.unescape(text, [(start, end) for start, end in learned if start < end])
        return Rendered(marked, turns, dropped, has_literal_special_token)


def _with_text_content(message: Message) -> Message:
    return {**message, "content": text_of(message)}


def _with_other_arguments(message: Message) -> Message:
    calls = list(map(with_other_arguments, message.get("tool_calls", ())))
    return _with_text_content(message) | ({"tool_calls": calls} if calls else {})
