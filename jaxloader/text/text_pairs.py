"""Preference pairs of plain texts, whose sides may each hold the prompt too, as hh-rlhf's transcripts do."""

import re

from jaxloader.errors import DataError
from jaxloader.records import Place
from jaxloader.text.conversations import holds_messages
from jaxloader.text.engines.base import Marked
from jaxloader.text.fields import Record
from jaxloader.text.instructions import Exchange, InstructionRecipe
from jaxloader.text.notes import Tally
from jaxloader.text.schemas import SIDES
from jaxloader.text.turns import shared_length

_HEADING = re.compile(r"\n(?:Assistant|ASSISTANT|AI|Bot|### (?:Assistant|Response)):")
_DISTINCT = 16
_GUESSED = (
    "There is no prompt in {pairs}, so the words that both sides begin with are taken for it. To be exact, give "
    "it a field of its own."
)
_REPEATED = "Both sides of {pairs} begin by repeating the prompt, which is so learned. Cut it from the sides."
_PARTED_EARLY = (
    "The transcripts of {pairs} part before their last question, which is so learned. A chat template, such as "
    "template='default', learns only the answers."
)


class TextPairs(InstructionRecipe):
    def read(self, record: Record) -> tuple[list[Exchange], bytes]:
        chosen, rejected = map(record.text, SIDES)
        instruction = record.text("prompt", False)
        if shared := self._prompt_in_sides(record, instruction, chosen, rejected):
            answers = [chosen[len(shared) :], rejected[len(shared) :]]
            if any(map(_HEADING.search, answers)):
                record.note(_PARTED_EARLY)
            prompt = Marked(shared, [], []) if callable(self.template) else shared
            return self.with_responses(record, prompt, shared, answers)
        if len(instruction) >= _DISTINCT and all(side.startswith(instruction) for side in (chosen, rejected)):
            record.note(_REPEATED)
        return self.with_responses(record, *self.read_question(record), [chosen, rejected])

    def read_prompt(self, record: Record, tally: Tally = {}) -> tuple[list[Exchange], bytes]:
        return self.read(record) if record.has(*SIDES) else super().read_prompt(record, tally)

    def record(self, raw: object, place: Place, for_prompt: bool = False) -> Record:
        record = super().record(raw, place, for_prompt)
        is_chat = record.has("messages") and not record.has("prompt") and not callable(self.template)
        if is_chat or holds_messages(record, (*SIDES, "prompt")):
            raise DataError(
                f"{place}: the record holds messages, which an Alpaca template cannot take. "
                "Pass template='default' for the tokenizer's chat template, 'chatml', or Jinja text."
            )
        return record

    def _prompt_in_sides(self, record: Record, instruction: str, chosen: str, rejected: str) -> str:
        """The prompt, where the sides hold it. It is already in its final form, so it meets no template."""
        shared = chosen[: shared_length(chosen, rejected)]
        transcript = shared[: max((heading.end() for heading in _HEADING.finditer(shared)), default=0)]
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
