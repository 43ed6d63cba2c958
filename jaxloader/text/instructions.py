"""The recipe for instructions: a prompt from an Alpaca template or a function, then a response."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxloader.arguments import choice, flag
from jaxloader.corpus.ragged import offsets
from jaxloader.text.alpaca import TEMPLATES
from jaxloader.text.encoder import check_text
from jaxloader.text.engines.base import END_OF_TEXT, Encoded, Marked
from jaxloader.text.fields import Fields, Record
from jaxloader.text.marked import Sequences
from jaxloader.text.messages import is_messages
from jaxloader.text.notes import EMPTY_ANSWER, TYPED_TOKEN
from jaxloader.text.recipe import Recipe
from jaxloader.text.special_tokens import SpecialTokens
from jaxloader.text.tokenizer import encoder_of, load_tokenizer

PlainTemplate = str | Callable[[Any], str]
"""A name in TEMPLATES, or a function from a record to its prompt."""
Exchange = tuple[str | Marked, *tuple[str, ...]]
"""The prompt, followed by the response of each side. The prompt is `Marked` if a function made it."""
_AS_JSON = (
    "The prompt of {records} is a list of messages saved as text, and is read as plain text. For chats, use "
    "ChatDataset."
)


class InstructionRecipe(Recipe[Exchange]):
    """Encodes the prompt and the response separately, and learns only the response."""

    def __init__(
        self, tokenizer: object, fields: Fields, template: PlainTemplate, bos: bool | None, eos: bool
    ) -> None:
        self.tokenizer = tokenizer = load_tokenizer(tokenizer)
        self.encoder, self.fields = encoder_of(tokenizer), fields
        self.template = template
        self.template_name = "function" if callable(template) else choice("template", template, TEMPLATES)
        self._specials = SpecialTokens(self.encoder.specials)
        self._eos = flag("eos", eos)
        if eos and tokenizer.eos_id is None and not self.encoder.ends_with_text:
            raise ValueError(
                f"{self.encoder.name} declares no end token, so responses cannot be ended. "
                "Pass eos= to load_tokenizer, as in load_tokenizer(spec, eos='</s>')."
            )
        start = self.encoder.start_id if bos is None else tokenizer.bos_id if flag("bos", bos) else None
        if bos and start is None:
            raise ValueError(f"bos=True, but {self.encoder.name} has no start token. Leave bos out.")
        self._start_id = start

    def options(self) -> list[object]:
        if callable(self.template):
            raise ValueError(
                "cache_dir cannot tell when a template function changes. Pass template='short' or 'stanford', "
                "or write the format as Jinja text for ChatDataset, PreferenceDataset or PromptDataset. To keep the "
                "function, leave cache_dir out."
            )
        return [self.template, self._start_id, self._eos]

    def read(self, record: Record) -> tuple[list[Exchange], bytes]:
        return self.with_responses(record, *self.read_question(record), [record.text("response")])

    def read_question(self, record: Record) -> tuple[str | Marked, str]:
        """Returns the prompt, and the content that it was made from."""
        template = self.template
        instruction, input = record.text("prompt", not callable(template)), record.text("input", False)
        if self._specials.at_edge(instruction):
            record.note(TYPED_TOKEN)
        if not callable(template):
            if instruction[:1] == "[" and is_messages(instruction):
                record.note(_AS_JSON)
            return TEMPLATES[template](instruction, input), f"{instruction}\0{input}"
        record.use_all()
        try:
            text = template(_TemplateRecord(self.fields.of(self._specials.escape(record.raw), record.place)))
        except Exception as error:
            error.add_note(f"while the template function made the prompt of {record.place}")
            raise
        check_text(text, f"the template function's result for {record.place}")
        return self._specials.unescape(text, []), f"{instruction}\0{input}"

    def with_responses(
        self, record: Record, prompt: str | Marked, content: str, responses: list[str]
    ) -> tuple[list[Exchange], bytes]:
        for response in responses:
            if not response or response.isspace():
                record.note(EMPTY_ANSWER)
            elif self._specials.at_edge(response):
                record.note(TYPED_TOKEN)
        return [(prompt, *responses)], "\0".join([content, *responses]).encode()

    def encode(self, items: list[Exchange]) -> list[Sequences]:
        prompts, *sides = zip(*items, strict=True)
        prompt = self._encode_prompts(prompts)
        texts = [marked.text for marked in prompts] if callable(self.template) else prompts
        end_id, results = self.encoder.eos_id, []
        for responses in sides:
            if self._eos and end_id is None:
                responses = tuple(response + END_OF_TEXT for response in responses)
            ids, lengths = self.encoder.encode_after(texts, responses)
            if self._eos and end_id is not None:
                ids, lengths = np.insert(ids, lengths.cumsum(), end_id), lengths + 1
            results.append(_joined(prompt, Encoded(ids, lengths)))
        return results

    def read_prompt(self, record: Record) -> tuple[list[Exchange], bytes]:
        return self.with_responses(record, *self.read_question(record), [])

    def encode_prompts(self, items: list[Exchange]) -> list[np.ndarray]:
        ids, lengths = self._encode_prompts([item[0] for item in items])
        return np.split(ids, lengths.cumsum()[:-1])

    def stop_ids(self) -> tuple[int, ...]:
        end_id = self.encoder.eos_id
        end_id = self.encoder.token_id(END_OF_TEXT) if end_id is None else end_id
        return tuple(dict.fromkeys(i for i in (end_id, *self.encoder.generation_eos_ids) if i is not None))

    def _encode_prompts(self, prompts: Sequence) -> Encoded:
        if callable(self.template):
            ids, _, lengths = self.encoder.encode_marked(prompts)
        else:
            ids, lengths = self.encoder.encode(prompts)
        if self._start_id is None:
            return Encoded(ids, lengths)
        starts = offsets(lengths)
        # A template function may have written the start token itself.
        lacks = (lengths == 0) | (np.append(ids, np.int64(-1))[starts] != self._start_id)
        return Encoded(np.insert(ids, starts[lacks], self._start_id), lengths + lacks)


class _TemplateRecord(dict[str, object]):
    """The record that a template function receives: its own keys, plus the attributes of an `Alpaca`."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self.instruction, self.input = record.text("prompt", False), record.text("input", False)
        super().__init__({"instruction": self.instruction, "input": self.input, **record.raw})

    @property
    def response(self) -> str:
        return self._record.text("response")


def _joined(prompts: Encoded, responses: Encoded) -> Sequences:
    """Joins each prompt to its response. Only the response is learned."""
    lengths = np.stack([prompts.lengths, responses.lengths], axis=1)
    learned = np.repeat(np.tile([False, True], len(lengths)), lengths.ravel())
    ids = np.empty(len(learned), np.int32)
    ids[~learned], ids[learned] = prompts.ids, responses.ids
    return Sequences(ids, learned, lengths.sum(axis=1))
