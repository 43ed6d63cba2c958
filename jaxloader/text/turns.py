"""Finds the characters that are learned in a rendered chat, for any template.

An answer is learned from where the text stops following the template's generation prompt, through the token that
ends its turn. An empty thinking block at its start is skipped.

To find those places, we replace a message with a probe string and compare the two renderings. Searching for the
message's content does not work, and neither does rendering a prefix of the chat, because templates trim, reorder
and rewrite turns.
"""

import bisect
import functools
import json
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxloader.errors import DataError
from jaxloader.text.chat_template import ChatTemplate, TemplateError, Variables
from jaxloader.text.engines.base import Range
from jaxloader.text.messages import Message, text_of, with_arguments
from jaxloader.text.schemas import REASONING_FIELDS

PROBE = "730591826407315928604"
"""Digits survive every filter that changes case, trims or escapes."""
_ANCHOR = PROBE[::-1]
_NUMBERED_PROBE = re.compile(PROBE + r"(\d{7})")
_TAG = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{2,30}\]"
_THINKING_TAGS = (
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"),
)
_MAX_CACHED_SAMPLES = 256

_Render = Callable[..., str]
"""`ChatTemplate.render`, with one chat's variables filled in."""


class Turn(NamedTuple):
    """One answer in the rendered text."""

    number: int
    """The index of its message."""
    ranges: list[Range]
    """The characters that are learned, including the end tag."""
    end_tag: str
    """The tag that ends the turn, or "" if the template writes none."""
    prompt_end: int
    """Where the text stops following the generation prompt."""
    prompt_rest: str
    """The rest of the generation prompt, which the text lacks. It is "" if the text follows all of it."""
    lost_calls: bool = False
    """Whether the message has tool calls that the template leaves out."""

    @property
    def skips_thought(self) -> bool:
        """Whether an empty thinking block lies between the prompt and the first learned character."""
        return self.ranges[0][0] != self.prompt_end


class _PromptSample(NamedTuple):
    """What a template writes between a question and its answer, as seen in a sample chat."""

    prompt: str | None
    """In the generation prompt. It is None if `add_generation_prompt` adds nothing."""
    starts: dict[str, tuple[int, str]]
    """Maps each text seen in training to where in it the prompt ends, and the rest of the prompt."""


class TurnFinder:
    """Finds answers in the text that one template writes. `special` matches the tokenizer's special tokens."""

    def __init__(self, template: ChatTemplate, special: re.Pattern[str]) -> None:
        self._template, self._special = template, special
        self._tag = re.compile(f"(?:{special.pattern})|{_TAG}")
        # To a template that has no thinking tags of its own, they are ordinary text.
        tags = [pair for pair in _THINKING_TAGS if any(map(template.mentions, pair))]
        opening, closing = ("|".join(re.escape(pair[k]) for pair in tags) or "(?!)" for k in (0, 1))
        self._empty_thought = re.compile(rf"\s*(?P<open>(?:{opening})\s*)?(?:{closing})(?P<space>\s*)")
        self._samples: dict[tuple[object, ...], _PromptSample] = {}
        self._outlines: dict[tuple[str, ...], list[str]] = {}

        after_question, after_middle, after_last = _sample_gaps(template.render)
        endings = sorted(self._find_endings(after_question, after_middle, after_last), key=len, reverse=True)
        self._endings = {ending: "".join(self._tag.findall(ending)[-1:]) for ending in endings}
        """Maps each text that ends a turn to its last tag."""
        self.last_end_tag = self._end_turn(after_last, 0)[1]
        """The tag that ends the last answer of a chat, or "" if there is none."""

    def find(
        self, messages: list[Message], variables: Variables, text: str, numbers: list[int]
    ) -> list[Turn]:
        """Finds the answers with these message numbers in `text`, which is the rendering of `messages`."""
        render = functools.partial(self._template.render, variables=variables)
        sample = self._prompt_sample(variables)
        if (contents := self._find_contents(messages, variables, text, numbers)) is None:
            return [self._find_turn(render, sample, messages, text, n) for n in numbers]
        turns = []
        for n in numbers:
            start, end = contents[n]
            found = _start_as_in_sample(sample, text, start) if messages[n - 1]["role"] == "user" else None
            prompt_end, rest = found or self._find_start(render, sample, messages, text, n)
            end, end_tag = self._end_turn(text, end)
            start = self._skip_empty_thought(text, prompt_end, messages[n])
            turns.append(Turn(n, [(min(start, end), end)], end_tag, prompt_end, rest))
        return turns

    def has_generation_prompt(self, variables: Variables) -> bool:
        """Whether `add_generation_prompt` changes what the template writes."""
        return self._prompt_sample(variables).prompt is not None

    def is_empty_thought(self, text: str) -> bool:
        """Whether `text` is an opening and a closing thinking tag, with only white space around them."""
        match = self._empty_thought.fullmatch(text)
        return bool(match and match["open"])

    def _find_contents(
        self, messages: list[Message], variables: Variables, text: str, numbers: list[int]
    ) -> dict[int, Range] | None:
        """Finds the content of all the answers at once, if each is written as it is. This is the usual case.

        Returns None for any other case, such as answers with reasoning or tool calls.
        """
        if not variables and all(len(m) == 2 and type(m.get("content")) is str for m in messages):
            # Plain chats with the same roles nearly always have the same outline, which saves a rendering.
            everyone = range(len(messages))
            if (roles := tuple([message["role"] for message in messages])) not in self._outlines:
                if len(self._outlines) >= _MAX_CACHED_SAMPLES:
                    self._outlines.clear()
                self._outlines[roles] = _outline(self._template.render, messages, everyone)
            if contents := _match_outline(self._outlines[roles], messages, everyone, text):
                return contents
        if any("tool_calls" in messages[n] or any(map(messages[n].get, REASONING_FIELDS)) for n in numbers):
            return None
        render = functools.partial(self._template.render, variables=variables)
        return _match_outline(_outline(render, messages, numbers), messages, numbers, text)

    # Where an answer starts.

    def _find_start(
        self, render: _Render, sample: _PromptSample, messages: list[Message], text: str, n: int
    ) -> tuple[int, str]:
        """Returns `Turn.prompt_end` and `Turn.prompt_rest` for answer `n`."""
        # Some templates write earlier turns differently in a prompt and in training. So we put an anchor at the end
        # of the previous message, and compare only what follows it.
        anchored = _replace(messages, n - 1, _append(messages[n - 1], _ANCHOR)) if n else messages
        tail, anchor = try_render(render, anchored).partition(_ANCHOR)[2], _ANCHOR
        if not tail or not text.endswith(tail):
            anchored, tail, anchor = messages, text, ""
        offset = len(text) - len(tail)

        def after_anchor(rendering: str) -> str:
            return rendering.partition(anchor)[2] if anchor else rendering

        prompt = ""
        if n and sample.prompt is not None:
            prompt = after_anchor(try_render(render, anchored[:n], add_generation_prompt=True))
        if prompt:
            if tail.startswith(prompt):
                return offset + len(prompt), ""
            # If the two differ before the previous turn has ended, learning from there would learn that turn.
            closed = after_anchor(try_render(render, anchored[:n], add_generation_prompt=False))
            if (shared := self._shared_start(tail, prompt)) >= len(closed) > 0 and tail.startswith(closed):
                return offset + shared, prompt[shared:]

        # Without a usable generation prompt, the text before a plain answer stands in for it.
        plain = _with_text(
            {key: messages[n][key] for key in ("role", "content") if key in messages[n]}, PROBE
        )
        probed = _replace(anchored, n, plain)
        around = _split_at_probe(render, probed) or _split_at_probe(render, probed[: n + 1])
        if around is None:
            raise _not_found(n, "its content is not written exactly once")
        header = after_anchor(around[0])
        shared = self._shared_start(tail, header)
        return offset + shared, prompt or header[shared:]

    def _prompt_sample(self, variables: Variables) -> _PromptSample:
        """Returns the sample for a chat's variables. Only short values can be switches, so others are left out."""
        switches = {
            name: value
            for name, value in variables.items()
            if isinstance(value, int) or (isinstance(value, str) and len(value) <= 20)
        }
        if (key := tuple(map(repr, switches.items()))) not in self._samples:
            if len(self._samples) >= _MAX_CACHED_SAMPLES:
                self._samples.clear()
            self._samples[key] = self._make_prompt_sample(
                functools.partial(self._template.render, variables=switches)
            )
        return self._samples[key]

    def _make_prompt_sample(self, render: _Render) -> _PromptSample:
        for chat in _sample_chats():
            if after := _texts_after_probes(try_render(render, chat)):
                break
        else:
            return _PromptSample("" if self._template.mentions("add_generation_prompt") else None, {})
        closed, prompt = (
            _texts_after_probes(try_render(render, chat[:-1], add_generation_prompt=flag)).get(3, "")
            for flag in (False, True)
        )
        gaps = sorted({after[n] for n in (1, 3) if n in after}, key=len, reverse=True)
        if prompt == closed:
            return _PromptSample(None, {gap: (len(gap), "") for gap in gaps})
        starts = {}
        for gap in gaps:
            if (shared := self._shared_start(gap, prompt)) == len(prompt) or (
                shared >= len(closed) and gap.startswith(closed)
            ):
                starts[gap] = shared, prompt[shared:]
        return _PromptSample(prompt, starts)

    def _skip_empty_thought(self, text: str, start: int, message: Message) -> int:
        if not (match := self._empty_thought.match(text, start)):
            return start
        # White space that the answer itself starts with, such as indentation, is learned.
        content = text_of(message)
        indent = content[: len(content) - len(content.lstrip())].lstrip("\n")
        return match.end() - len(indent) if match["space"].endswith(indent) else match.end()

    def _shared_start(self, text: str, prompt: str) -> int:
        """Returns how much of `prompt` the text starts with, in whole tags and words."""
        if text.startswith(prompt):
            return len(prompt)
        shared = shared_length(text, prompt)
        return min(self._word_start(text, shared), self._word_start(prompt, shared))

    def _word_start(self, text: str, at: int) -> int:
        """Moves `at` back to the start of any tag or word that it is in, since two of those may start alike."""
        for tag in self._tag.finditer(text, max(0, at - 64), at + 64):
            if tag.start() < at < tag.end():
                return tag.start()
        while 0 < at < len(text) and text[at - 1].isalpha() and text[at].isalpha():
            at -= 1
        return at

    # Where an answer ends.

    def _find_turn(
        self, render: _Render, sample: _PromptSample, messages: list[Message], text: str, n: int
    ) -> Turn:
        """Finds one answer of any kind. This takes several renderings."""
        message = messages[n]
        prompt_end, rest = self._find_start(render, sample, messages, text, n)
        start = self._skip_empty_thought(text, prompt_end, message)
        calls = self._end_calls(render, messages, text, n) if "tool_calls" in message else None
        ranges, end_tag = ([(start, calls[0])], calls[1]) if calls else ([], "")
        if not calls or text_of(message):
            if around := _split_at_probe(render, _replace(messages, n, _with_text(message, PROBE))):
                end = max(start, len(text) - shared_length(text[::-1], around[1][::-1]))
                if not calls or end > calls[0]:  # Some templates put the tool results before the content.
                    first = max(calls[0], shared_length(text, around[0])) if calls else start
                    end, end_tag = self._end_turn(text, end)
                    ranges.append((first, end))
            elif not calls:
                raise _not_found(n, "its content is not written exactly once")
        for others in (range(n - 1, -1, -1), range(n + 1, len(messages))):
            other = next((k for k in others if messages[k]["role"] != "assistant"), None)
            if other is not None and _covers(render, messages, text, other, ranges):
                raise _not_found(n, f"it changes the text on the far side of message {other}")
        return Turn(n, ranges, end_tag, prompt_end, rest, lost_calls="tool_calls" in message and not calls)

    def _find_endings(self, after_question: str, after_middle: str, after_last: str) -> set[str]:
        """Returns the texts that end an answer, given what follows a question, a middle answer and the last."""
        question_tags = self._tag.findall(after_question)
        shared = after_last[: shared_length(after_middle, after_last)]
        if first := self._tag.search(shared):
            # Further tags are part of the ending too, unless they open the next turn.
            end = first.end()
            while (more := self._tag.match(shared, end)) and more[0] not in question_tags[1:]:
                end = more.end()
            return {shared[:end]}
        endings = set()
        if first := self._tag.search(after_last):
            endings.add(after_last[: first.end()])
        tag = self._tag.search(after_middle)
        if tag and tag[0] in question_tags[:1] and not after_middle[: tag.start()].strip():
            return endings | {after_middle[: tag.end()]}
        shared = after_last[: self._word_start(after_last, len(shared))]
        return endings | ({shared.rstrip() or shared} - {""})

    def _end_turn(self, text: str, at: int) -> tuple[int, str]:
        """Returns the end of the turn whose content ends `at`, and its end tag."""
        for ending, tag in self._endings.items():
            if text.startswith(ending, at):
                return at + len(ending), tag
        # Some models end a turn by writing the token of the next role.
        found = None if self._endings else self._special.match(text, at)
        return (found.end(), found[0]) if found else (at, "")

    def _end_calls(
        self, render: _Render, messages: list[Message], text: str, n: int
    ) -> tuple[int, str] | None:
        """Like `_end_turn`, for an answer's tool calls. Returns None if the template leaves them out."""
        *earlier, call = messages[n]["tool_calls"]
        as_text = isinstance(call.get("function", call).get("arguments"), str)
        call = with_arguments(call, json.dumps({"probe": PROBE}) if as_text else {"probe": PROBE})
        probed = _replace(messages, n, {**messages[n], "tool_calls": [*earlier, call]})
        if (around := _split_at_probe(render, probed)) is None:
            return None
        # The turn ends where the chat would end if nothing came after it.
        tail, alone = around[1], _split_at_probe(render, probed[: n + 1])
        own = tail[: self._word_start(tail, shared_length(tail, alone[1]))] if alone else tail
        found = [own.index(ending) for ending in self._endings if ending in own]
        if not found and not alone:
            raise _not_found(n, "nothing shows where its tool calls end")
        end, end_tag = self._end_turn(tail, min(found, default=len(own.rstrip())))
        if not found and (self._endings or not end_tag):
            end = len(own.rstrip())
            end_tag = next((tag[0] for tag in self._tag.finditer(own) if tag.end() == end), "")
        if not text.endswith(tail[end:]):
            raise _not_found(n, "its tool calls change the text after them")
        return len(text) - len(tail) + end, end_tag


def _outline(render: _Render, messages: list[Message], numbers: Sequence[int]) -> list[str]:
    """Returns the texts around the contents of these messages, or [] unless each is written once, in order."""
    probed = list(messages)
    for n in numbers:
        probed[n] = _with_text(messages[n], f"{PROBE}{n:07}")
    parts = _NUMBERED_PROBE.split(try_render(render, probed))
    return parts[::2] if list(map(int, parts[1::2])) == list(numbers) else []


def _match_outline(
    outline: list[str], messages: list[Message], numbers: Sequence[int], text: str
) -> dict[int, Range] | None:
    """Returns where each content is, if `text` is the outline filled with those contents, trimmed or not."""
    if not outline or not text.startswith(outline[0]):
        return None
    ranges, at = {}, len(outline[0])
    for n, following in zip(numbers, outline[1:], strict=True):
        written = content = text_of(messages[n])
        if not text.startswith(content + following, at):
            for written in (content.strip(), content.lstrip("\n"), content.lstrip(), content.rstrip()):
                if text.startswith(written + following, at):
                    break
            else:
                return None
        ranges[n] = at, at + len(written)
        at += len(written) + len(following)
    return ranges if at == len(text) else None


def _start_as_in_sample(sample: _PromptSample, text: str, content_start: int) -> tuple[int, str] | None:
    """Like `_find_start`, without rendering, if the text before the answer is the same as in the sample."""
    for gap, (shared, rest) in sample.starts.items():
        if text.endswith(gap, 0, content_start):
            end = content_start - len(gap) + shared
            if text.startswith(rest, end):  # The answer may itself start with the rest, such as "<think>".
                return end + len(rest), ""
            return None if text.startswith(rest[0], end) and shared == len(gap) else (end, rest)
    return None


def _sample_chats() -> list[list[Message]]:
    """Returns chats of numbered probes, the usual form first. Message 3 is the last question, and 4 its answer."""
    roles = ["system", "user", "assistant", "user", "assistant"]
    chat = [{"role": role, "content": f"{PROBE}{n:07}"} for n, role in enumerate(roles)]
    return [chat[1:], chat, chat[3:]]


def _texts_after_probes(text: str) -> dict[int, str]:
    parts = _NUMBERED_PROBE.split(text)
    return dict(zip(map(int, parts[1::2]), parts[2::2], strict=True))


def _sample_gaps(render: _Render) -> tuple[str, str, str]:
    """Returns what the template writes after a question, after a middle answer, and after the last answer."""
    first_error = None
    for chat in _sample_chats():
        try:
            after = _texts_after_probes(render(chat))
        except TemplateError as error:
            first_error = first_error or error
            continue
        if 4 in after:
            return after.get(3, ""), after.get(2, after[4]), after[4]
    reason = first_error or "it does not write the assistant's content"
    raise DataError(
        f"cannot find the assistant's turns in this chat template ({reason}). Pass another template=."
    )


def _covers(render: _Render, messages: list[Message], text: str, other: int, ranges: list[Range]) -> bool:
    """Whether the ranges include message `other`, which has another role."""
    content = text_of(messages[other]).strip()
    if not content or not any(content in text[start:end] for start, end in ranges):
        return False
    around = _split_at_probe(render, _replace(messages, other, _with_text(messages[other], PROBE)))
    return around is not None and any(start <= len(around[0]) < end for start, end in ranges)


def shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    """Returns the length of the common prefix of `a` and `b`."""
    return bisect.bisect_left(range(1, min(len(a), len(b)) + 1), True, key=lambda n: a[:n] != b[:n])


def try_render(render: _Render, *args: object, **options: object) -> str:
    """Returns the rendering, or "" if the template raises an error."""
    try:
        return render(*args, **options)
    except TemplateError:
        return ""


def _split_at_probe(render: _Render, messages: list[Message]) -> list[str] | None:
    """Returns the texts before and after the probe, or None unless it is written exactly once."""
    parts = try_render(render, messages).split(PROBE)
    return parts if len(parts) == 2 else None


def _with_text(message: Message, text: str) -> Message:
    as_parts = isinstance(message.get("content"), list)
    message = {**message, "content": [{"type": "text", "text": text}] if as_parts else text}
    message.pop("function_calls", None)  # OLMo's calls are text that continues the content.
    return message


def _append(message: Message, text: str) -> Message:
    return _with_text(message, text_of(message) + text)


def _replace(messages: list[Message], number: int, message: Message) -> list[Message]:
    return [*messages[:number], message, *messages[number + 1 :]]


def _not_found(number: int, reason: str) -> DataError:
    return DataError(
        f"cannot find message {number} in what the chat template writes: {reason}. Pass another template=."
    )
