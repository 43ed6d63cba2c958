"""The recipes for preference pairs and prompts, which take either a chat template or an Alpaca template."""

import os
import re
from collections.abc import Mapping

import numpy as np

from jaxloader.errors import DataError
from jaxloader.records import RecordLocation
from jaxloader.text.alpaca import TEMPLATES
from jaxloader.text.chat_renderer import Rendered
from jaxloader.text.chat_template import Variables
from jaxloader.text.chats import ChatRecipe, before_learned, content_of
from jaxloader.text.engines.base import Marked, Range
from jaxloader.text.fields import Fields, Record
from jaxloader.text.instructions import Exchange, InstructionRecipe, PlainTemplate
from jaxloader.text.marked import Sequences
from jaxloader.text.messages import (
    Chat,
    Message,
    holds_messages,
    make_chat,
    make_question,
    prompt_messages,
    read_answer,
    read_history,
    read_messages,
    text_of,
)
from jaxloader.text.notes import NoteCounts
from jaxloader.text.recipe import LONE_RECORD, Recipe
from jaxloader.text.schemas import PAIRS, SIDES
from jaxloader.text.turns import shared_length

AnyTemplate = PlainTemplate | os.PathLike[str] | None

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|User|Assistant): ?")
_ANSWER_HEADING = re.compile(r"\n(?:Assistant|ASSISTANT|AI|Bot|### (?:Assistant|Response)):")
_MIN_DISTINCT_LENGTH = 16
_NOT_IN_SIDES = (
    "The sides of {records} are whole conversations in which the 'prompt' does not appear, so it is left out. If "
    "it belongs before them, make it their first message."
)
_TWO_PROMPTS = (
    "The sides of {pairs} differ before their first answer, so they have two prompts. Give both sides the same "
    "prompt, unless you intend this."
)
_GUESSED = (
    "There is no prompt in {pairs}, so the words that both sides start with are used as the prompt. To be exact, "
    "save the prompt in a field of its own."
)
_REPEATED = (
    "Both sides of {pairs} start by repeating the prompt, so the prompt is learned. Remove it from the sides."
)
_DIFFER_EARLY = (
    "The transcripts of {pairs} differ before their last question, so that question is learned. To learn only "
    "the answers, use a chat template, such as template='default'."
)
_UNUSED_CHAT_TEMPLATE = (
    "The tokenizer has a chat template, but the first record holds no messages, so the Alpaca template is used. "
    "Pass template='default' to use the chat template, or template='short' to keep the Alpaca one."
)


def choose_recipe(
    first: object,
    tokenizer: object,
    fields: Fields,
    template: AnyTemplate,
    variables: Variables | None,
    bos: bool | None,
) -> Recipe:
    """Returns the recipe for pairs or prompts that suits `template` or, if that is None, the `first` record."""
    is_chat = isinstance(first, list | tuple) or (
        isinstance(first, Mapping)
        and holds_messages(fields.of(first, LONE_RECORD), (*SIDES, "prompt", "messages"))
    )
    if template is None and variables is None and not is_chat:
        return TextPairRecipe(tokenizer, fields, None, bos)
    if callable(template) or (isinstance(template, str) and template in TEMPLATES):
        if variables is not None:
            raise ValueError(f"template_vars is for chat templates, not for template={template!r:.60}.")
        return TextPairRecipe(tokenizer, fields, template, bos)
    if bos is not None:
        raise ValueError("bos is for Alpaca templates. A chat template writes its own start token.")
    return ChatPairRecipe(tokenizer, fields, template, variables)


class ChatPairRecipe(ChatRecipe):
    """Reads a pair as two chats with one prompt."""

    def read(self, record: Record) -> tuple[list[list[Marked]], bytes]:
        chats = _read_chats(record)
        return [_align([side for chat in chats for side in self.render(chat, record)])], content_of(chats)

    def read_prompt(self, record: Record) -> tuple[list[list[Marked]], bytes]:
        if not record.has(*SIDES):
            return super().read_prompt(record)
        chats = _read_chats(record)
        return self.render_prompt(chats[0], record), content_of(chats)

    def encode(self, items: list[list[Marked]]) -> list[Sequences]:
        """Makes sure that both sides have the same prompt ids, even if one answer merges with the prompt's end."""
        sides = super().encode(items)
        prompts = zip(*map(before_learned, sides), strict=True)
        uneven = [
            n for n, pair in enumerate(prompts) if not np.array_equal(*pair) and _share_prompt(*items[n])
        ]
        return [
            _replace_sequences(side, {n: self._encode_apart(items[n][k]) for n in uneven})
            for k, side in enumerate(sides)
        ]

    def _encode_apart(self, side: Marked) -> Sequences:
        """Encodes the prompt and the rest separately, so that no token spans the end of the prompt."""
        # A space at the end of the prompt goes with the next word, as it does in any text.
        prompt = side.text[: side.learned[0][0]].rstrip(" ")
        rest = _slice(_learn_from(len(prompt), side), len(prompt), len(side.text))
        return self.encoder.encode_marked([_slice(side, 0, len(prompt)), rest], ["", prompt])


class TextPairRecipe(InstructionRecipe):
    """Reads a pair of plain texts. Each side may also contain the prompt, as hh-rlhf's transcripts do."""

    def __init__(
        self, tokenizer: object, fields: Fields, template: PlainTemplate | None, bos: bool | None
    ) -> None:
        super().__init__(tokenizer, fields, template or "short", bos, eos=fields.schema == PAIRS)
        self._ignores_chat_template = template is None and "default" in self.encoder.declared.templates

    def warnings(self, notes: NoteCounts) -> list[str]:
        return super().warnings(notes) + (
            [_UNUSED_CHAT_TEMPLATE] if self._ignores_chat_template and notes else []
        )

    def read(self, record: Record) -> tuple[list[Exchange], bytes]:
        chosen, rejected = map(record.text, SIDES)
        instruction = record.text("prompt", False)
        if shared := self._prompt_in_sides(record, instruction, chosen, rejected):
            answers = [chosen[len(shared) :], rejected[len(shared) :]]
            if any(map(_ANSWER_HEADING.search, answers)):
                record.note(_DIFFER_EARLY)
            prompt = Marked(shared, [], []) if callable(self.template) else shared
            return self.with_responses(record, prompt, shared, answers)
        if len(instruction) >= _MIN_DISTINCT_LENGTH and all(
            side.startswith(instruction) for side in (chosen, rejected)
        ):
            record.note(_REPEATED)
        return self.with_responses(record, *self.read_question(record), [chosen, rejected])

    def read_prompt(self, record: Record) -> tuple[list[Exchange], bytes]:
        return self.read(record) if record.has(*SIDES) else super().read_prompt(record)

    def record(self, raw: object, place: RecordLocation, for_prompt: bool = False) -> Record:
        record = super().record(raw, place, for_prompt)
        is_chat = record.has("messages") and not record.has("prompt") and not callable(self.template)
        if is_chat or holds_messages(record, (*SIDES, "prompt")):
            raise DataError(
                f"{place}: the record holds messages, which an Alpaca template cannot take. "
                "Pass template='default' for the tokenizer's chat template, 'chatml', or Jinja text."
            )
        return record

    def _prompt_in_sides(self, record: Record, instruction: str, chosen: str, rejected: str) -> str:
        """Returns the prompt if the sides contain it, and "" otherwise. It needs no template."""
        shared = chosen[: shared_length(chosen, rejected)]
        transcript = shared[: max((heading.end() for heading in _ANSWER_HEADING.finditer(shared)), default=0)]
        holds_prompt = transcript.strip().startswith(instruction.strip()) and not record.text("input", False)
        if transcript and holds_prompt:
            # A template function may make a prompt of other fields.
            prompt = self.read_question(record)[0] if callable(self.template) else ""
            return "" if isinstance(prompt, Marked) and prompt.text.strip() else transcript
        if callable(self.template) or record.has("prompt") or record.may_have("prompt"):
            return ""
        if words := shared.rpartition(" ")[0]:
            record.note(_GUESSED)
        return words


def _read_chats(record: Record) -> list[Chat]:
    """Reads the whole conversation of each side."""
    chosen, rejected = (read_answer(record, name) for name in SIDES)
    prompt = _read_prompt(record)
    if prompt[-1:] in (chosen, rejected):  # Some datasets keep one side's conversation under `messages`.
        prompt = prompt[:-1]
    if all(transcripts := [_parse_transcript(side, prompt) for side in (chosen, rejected)]):
        prompt, (chosen, rejected) = [], transcripts
    elif chosen[0]["role"] != "assistant" == rejected[0]["role"] and chosen[-1 - len(prompt) : -1] == prompt:
        prompt = chosen[:-1]  # ms-swift saves one whole conversation, and another last answer for it.
    if chosen[0]["role"] != "assistant" and rejected[0]["role"] != "assistant":
        chosen, rejected = (_missing_prompt(prompt, side, record) + side for side in (chosen, rejected))
        shared = shared_length(chosen[:-1], rejected[:-1])
        one, other = chosen[shared], rejected[shared]
        if one != other and "assistant" not in (one["role"], other["role"]):
            record.note(_TWO_PROMPTS)
    elif prompt:
        shared = len(prompt)
        chosen, rejected = (side if side[:shared] == prompt else prompt + side for side in (chosen, rejected))
    else:
        raise record.incomplete("prompt")
    return [make_chat(record, side, shared) for side in (chosen, rejected)]


def _align(rendered: list[Rendered]) -> list[Marked]:
    """Where both sides answer the same turn, makes them learn from the same character.

    A template may write an empty thinking block on one side where the other side starts to reason.
    """
    sides = [side.marked for side in rendered]
    if not all(side.learned for side in sides):
        return sides
    start = min(side.learned[0][0] for side in sides)
    if len({(side.turns[0].number, side.marked.text[:start]) for side in rendered}) > 1:
        return sides
    return [_learn_from(start, side) for side in sides]


def _read_prompt(record: Record) -> list[Message]:
    if messages := prompt_messages(record):
        return messages
    if keys := record.keys_of("messages"):
        return read_messages(record, keys[0])
    asked = make_question(record.text("prompt", False), record)
    return [*read_history(record), asked] if asked["content"] else []


def _parse_transcript(side: list[Message], prompt: list[Message]) -> list[Message]:
    """Returns the turns of a side that is the text of a whole conversation, prompt included. Otherwise []."""
    text = text_of(side[0])
    if len(side) > 1 or not text.startswith("".join(map(text_of, prompt))):
        return []
    before, *parts = _SPEAKER.split(text)
    roles = ["assistant" if speaker == "Assistant" else "user" for speaker in parts[::2]]
    turns = [{"role": role, "content": content} for role, content in zip(roles, parts[1::2], strict=True)]
    return turns if not before and roles[:1] == ["user"] and roles[-1] == "assistant" else []


def _missing_prompt(prompt: list[Message], side: list[Message], record: Record) -> list[Message]:
    """Returns the part of the prompt that a side does not repeat. The side does not start with an answer."""
    if [message["role"] for message in prompt] == ["user"]:
        if not any(str(prompt[0]["content"]).strip() in str(message.get("content")) for message in side):
            record.note(_NOT_IN_SIDES)
        return []
    if side[:1] == prompt[:1]:
        return []
    if side[0]["role"] == "system" and side[1:2] == prompt[:1]:
        return []
    return next(prompt[:n] for n in range(len(prompt) + 1) if side[: len(prompt) - n] == prompt[n:])


def _learn_from(start: int, side: Marked) -> Marked:
    return side._replace(learned=[(start, side.learned[0][1]), *side.learned[1:]])


def _share_prompt(*sides: Marked) -> bool:
    return (
        all(side.learned for side in sides) and len({side.text[: side.learned[0][0]] for side in sides}) == 1
    )


def _slice(marked: Marked, start: int, stop: int) -> Marked:
    def within(ranges: list[Range]) -> list[Range]:
        return [(a - start, b - start) for a, b in ranges if start <= a and b <= stop]

    return Marked(marked.text[start:stop], within(marked.specials), within(marked.learned))


def _replace_sequences(sequences: Sequences, changed: dict[int, Sequences]) -> Sequences:
    """Returns `sequences`, with those at the indices in `changed` replaced."""
    if not changed:
        return sequences
    ids, learned = (np.split(flat, sequences.lengths.cumsum()[:-1]) for flat in sequences[:2])
    for n, sequence in changed.items():
        ids[n], learned[n], _ = sequence
    return Sequences(np.concatenate(ids), np.concatenate(learned), np.array(list(map(len, ids))))
