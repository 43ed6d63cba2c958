"""The interface between a dataset and each kind of record: a recipe turns records into ids and a loss mask."""

import abc
import json
from typing import Generic, TypeVar

import numpy as np

from jaxloader.records import RecordLocation
from jaxloader.text.alpaca import Alpaca
from jaxloader.text.fields import Fields, Record
from jaxloader.text.marked import Sequences
from jaxloader.text.notes import EMPTY_ANSWER, NoteCounts, format_notes
from jaxloader.text.schemas import PAIRS, PROMPTS
from jaxloader.text.tokenizer import Tokenizer, encoder_of

ROWS_VERSION = 3
"""Part of every cache key. Raise it when a change gives any record different rows or notes."""
LONE_RECORD = RecordLocation(None, None, 0)
"""The place of a record that is given by itself, as to `prompt`."""

Item = TypeVar("Item")
"""An example that has been read but not yet encoded. Its type depends on the recipe."""


class Recipe(abc.ABC, Generic[Item]):
    """Reads records one at a time, and encodes them in batches.

    A recipe keeps no state about its records, so it can be pickled and sent to worker processes. It reports
    problems as notes on each record. The dataset counts those, and passes the counts to `warnings`.
    """

    fields: Fields
    tokenizer: Tokenizer | None = None
    template_name: str | None = None
    """Identifies the template in saved states."""

    @property
    def prompts_only(self) -> bool:
        """Whether the dataset holds only prompts, so that nothing is learned."""
        return self.fields.schema == PROMPTS

    @property
    def sides(self) -> int:
        """The number of sequences in an example: 2 for a preference pair, and otherwise 1."""
        return 2 if self.fields.schema == PAIRS else 1

    def record(self, raw: object, place: RecordLocation, for_prompt: bool = False) -> Record:
        """Wraps what the user gave as a `Record`. With `for_prompt`, that may be a bare string."""
        if for_prompt and self.tokenizer and isinstance(raw, str):
            raw = self.fields.holding("prompt", raw)
        return self.fields.of(vars(raw) if isinstance(raw, Alpaca) else raw, place)

    @abc.abstractmethod
    def read(self, record: Record) -> tuple[list[Item], bytes]:
        """Returns the record's examples, usually one, and its content. Raises DataError for a bad record.

        The content is the same whatever file or form the record came in. Saved states hold a hash of it.
        """

    @abc.abstractmethod
    def encode(self, items: list[Item]) -> list[Sequences]:
        """Returns the encoded sequences of each side."""

    def read_prompt(self, record: Record) -> tuple[list[Item], bytes]:
        """Like `read`, but only the prompt is needed, so the record may lack its answer."""
        return self.read(record)

    @abc.abstractmethod
    def encode_prompts(self, items: list[Item]) -> list[np.ndarray]:
        """Returns the ids of each item that `read_prompt` made."""

    def prompt(self, raw: object) -> list[int]:
        """Returns the ids from which a model generates the answer to one record."""
        items, _ = self.read_prompt(self.record(raw, LONE_RECORD, True))
        return self.encode_prompts(items)[0].tolist()

    def stop_ids(self) -> tuple[int, ...]:
        """Returns the ids that end an answer."""
        return ()

    def warnings(self, notes: NoteCounts) -> list[str]:
        """Returns the sentences of the dataset's warning, given the notes of all its records.

        Raises DataError for a mistake that shows only once all records have been read.
        """
        self.fields.check(notes)
        return format_notes(
            {note: notes[note] for note in notes if note != EMPTY_ANSWER or not self.prompts_only}
        )

    def options(self) -> list[object]:
        """Returns the settings, other than the tokenizer and fields, that affect rows or notes, as JSON values."""
        return []

    def key(self) -> str:
        """Returns the recipe's part of a cache key. Raises ValueError if a setting cannot be hashed."""
        parts = [ROWS_VERSION, type(self).__name__, self.prompts_only, *self.options(), self.fields.keep]
        encoder = self.tokenizer and encoder_of(self.tokenizer)
        return json.dumps([*parts, sorted(self.fields.renamed.items()), encoder and encoder.content_hash])
