"""Preference pairs as two conversations with one prompt."""

import re

import numpy as np

from jaxloader.text.chat_format import Rendered
from jaxloader.text.chats import ChatRecipe, before_learned
from jaxloader.text.conversations import Chat, history, prompt_messages, question, with_setting
from jaxloader.text.engines.base import Marked, Range
from jaxloader.text.fields import Record
from jaxloader.text.marked import Sequences
from jaxloader.text.messages import Message, read_answer, read_messages, text_of
from jaxloader.text.notes import Tally
from jaxloader.text.schemas import SIDES
from jaxloader.text.turns import shared_length

_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|User|Assistant): ?")
_NOT_IN_SIDES = (
    "The sides of {records} are whole conversations in which the 'prompt' does not appear, so it is left out. If "
    "it belongs before them, make it their first message."
)
_TWO_PROMPTS = (
    "The sides of {pairs} part before any answer does, so they have two prompts. Give both the same one, unless "
    "that is meant."
)


class ChatPairs(ChatRecipe):
    def chats(self, record: Record) -> list[Chat]:
        chosen, rejected = (read_answer(record, name) for name in SIDES)
        prompt = _prompt(record)
        if prompt[-1:] in (chosen, rejected):  # Some sets keep one side's conversation under `messages`.
            prompt = prompt[:-1]
        if all(transcripts := [_transcript(side, prompt) for side in (chosen, rejected)]):
            prompt, (chosen, rejected) = [], transcripts
        elif (
            chosen[0]["role"] != "assistant" == rejected[0]["role"]
            and chosen[-1 - len(prompt) : -1] == prompt
        ):
            prompt = chosen[:-1]  # ms-swift saves one whole conversation, and another last answer for it.
        if chosen[0]["role"] != "assistant" and rejected[0]["role"] != "assistant":
            chosen, rejected = (_unrepeated(prompt, side, record) + side for side in (chosen, rejected))
            shared = shared_length(chosen[:-1], rejected[:-1])
            one, other = chosen[shared], rejected[shared]
            if one != other and "assistant" not in (one["role"], other["role"]):
                record.note(_TWO_PROMPTS)
        elif prompt:
            shared = len(prompt)
            chosen, rejected = (
                side if side[:shared] == prompt else prompt + side for side in (chosen, rejected)
            )
        else:
            raise record.incomplete("prompt")
        return [with_setting(record, side, shared) for side in (chosen, rejected)]

    def marked(self, rendered: list[Rendered]) -> list[Marked]:
        """Where the sides answer the same turn, both are learned from the same character.

        A template may write an empty thinking block on one side where the other begins to reason.
        """
        sides = super().marked(rendered)
        if len(sides) == 1 or not all(side.learned for side in sides):
            return sides
        start = min(side.learned[0][0] for side in sides)
        if len({(r.turns[0].number, r.marked.text[:start]) for r in rendered}) > 1:
            return sides
        return [_learned_from(start, side) for side in sides]

    def encode(self, items: list[list[Marked]]) -> list[Sequences]:
        sides = super().encode(items)
        prompts = zip(*map(before_learned, sides), strict=True)
        uneven = [
            n for n, pair in enumerate(prompts) if not np.array_equal(*pair) and _share_prompt(*items[n])
        ]
        return [
            _with(side, {n: self._encode_apart(items[n][k]) for n in uneven}) for k, side in enumerate(sides)
        ]

    def read_prompt(self, record: Record, tally: Tally = {}) -> tuple[list[list[Marked]], bytes]:
        return self.read(record) if record.has(*SIDES) else super().read_prompt(record, tally)

    def encode_prompts(self, items: list[list[Marked]]) -> list[np.ndarray]:
        """Of a pair, the ids that both sides begin with."""
        if all(len(item) == 1 for item in items):
            return super().encode_prompts(items)
        sides = self.encode([[item[0], item[-1]] for item in items])  # A lone chat stands for both sides.
        prompts = zip(*map(before_learned, sides), strict=True)
        return [a[: shared_length(a.tolist(), b.tolist())] for a, b in prompts]

    def _encode_apart(self, side: Marked) -> Sequences:
        """The prompt and the rest, each encoded by itself, so that no token spans the prompt's end."""
        # A space that ends the prompt goes with the word after it, as it does in any text.
        prompt = side.text[: side.learned[0][0]].rstrip(" ")
        rest = _cut(_learned_from(len(prompt), side), len(prompt), len(side.text))
        return self.encoder.encode_marked([_cut(side, 0, len(prompt)), rest], ["", prompt])


def _prompt(record: Record) -> list[Message]:
    if messages := prompt_messages(record):
        return messages
    if keys := record.keys_of("messages"):
        return read_messages(record, keys[0])
    asked = question(record.text("prompt", False), record)
    return [*history(record), asked] if asked["content"] else []


def _transcript(side: list[Message], prompt: list[Message]) -> list[Message]:
    """The turns of a side that is the text of a whole conversation, the prompt included. Else none."""
    text = text_of(side[0])
    if len(side) > 1 or not text.startswith("".join(map(text_of, prompt))):
        return []
    before, *parts = _SPEAKER.split(text)
    roles = ["assistant" if speaker == "Assistant" else "user" for speaker in parts[::2]]
    turns = [{"role": role, "content": content} for role, content in zip(roles, parts[1::2], strict=True)]
    return turns if not before and roles[:1] == ["user"] and roles[-1] == "assistant" else []


def _unrepeated(prompt: list[Message], side: list[Message], record: Record) -> list[Message]:
    """What must go before a side that does not begin with an answer, and so may repeat the prompt."""
    if [message["role"] for message in prompt] == ["user"]:
        if not any(str(prompt[0]["content"]).strip() in str(message.get("content")) for message in side):
            record.note(_NOT_IN_SIDES)
        return []
    if side[:1] == prompt[:1]:
        return []
    if side[0]["role"] == "system" and side[1:2] == prompt[:1]:
        return []
    return next(prompt[:n] for n in range(len(prompt) + 1) if side[: len(prompt) - n] == prompt[n:])


def _learned_from(start: int, side: Marked) -> Marked:
    return side._replace(learned=[(start, side.learned[0][1]), *side.learned[1:]])


def _share_prompt(*sides: Marked) -> bool:
    return (
        all(side.learned for side in sides) and len({side.text[: side.learned[0][0]] for side in sides}) == 1
    )


def _cut(marked: Marked, start: int, stop: int) -> Marked:
    def within(ranges: list[Range]) -> list[Range]:
        return [(a - start, b - start) for a, b in ranges if start <= a and b <= stop]

    return Marked(marked.text[start:stop], within(marked.specials), within(marked.learned))


def _with(sequences: Sequences, changed: dict[int, Sequences]) -> Sequences:
    """The sequences with other ids at some numbers."""
    if not changed:
        return sequences
    ids, learned = (np.split(flat, sequences.lengths.cumsum()[:-1]) for flat in sequences[:2])
    for n, sequence in changed.items():
        ids[n], learned[n], _ = sequence
    return Sequences(np.concatenate(ids), np.concatenate(learned), np.array(list(map(len, ids))))
