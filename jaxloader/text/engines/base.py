"""The interface that each kind of tokenizer implements, and the types that it uses."""

import abc
import hashlib
import itertools
import os
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxloader.corpus.ragged import bounds_of, offsets, ranges
from jaxloader.processes import THREADS_VARIABLE

END_OF_TEXT = "<|endoftext|>"

Range = tuple[int, int]
"""A range of characters in a text, with an exclusive end."""


class Marked(NamedTuple):
    """A text, with the ranges that stand for special tokens and the ranges that are learned."""

    text: str
    specials: list[Range]
    learned: list[Range]


class Encoded(NamedTuple):
    """The concatenated int32 ids of several texts, and the number of ids in each text."""

    ids: np.ndarray
    lengths: np.ndarray

    def take(self, numbers: np.ndarray) -> "Encoded":
        """Returns the texts with these indices, in this order."""
        lengths = self.lengths[numbers]
        return Encoded(self.ids[ranges(offsets(self.lengths)[numbers], lengths)], lengths)

    def lists(self) -> list[list[int]]:
        flat = self.ids.tolist()
        return [flat[a:b] for a, b in itertools.pairwise(bounds_of(self.lengths).tolist())]


class Surroundings(NamedTuple):
    """How a special token affects the text around it."""

    left: int = 0
    """The most characters of white space before the token that it absorbs."""
    right: int = 0
    """The same, after the token."""
    continued: bool = False
    """Whether the text after the token is encoded as a continuation, with no space put before it."""


class Engine(abc.ABC):
    """Converts text to ids and back. An engine can be pickled, and never adds a start or end id by itself."""

    size: int | None = None
    """One more than the largest id."""
    thread_safe = True
    task_size = 1 << 18
    """The bytes of text that a worker of `tokenize` takes at a time. They should take a few milliseconds or more."""
    cuts_exactly = True
    """Whether a long text can be encoded in pieces without changing its ids."""
    advice: str | None = None
    """A message that tells the user how to get the same ids much faster, if there is a way."""
    specials: dict[str, int]
    """The ids of the special tokens, by spelling. Plain text never encodes to them."""
    surroundings: Mapping[str, Surroundings] = {}
    """An entry for each special token that affects the text around it."""
    locates = False
    """Whether `locate` is implemented. If not, a text is cut where learning starts and stops, and encoded in parts."""

    @abc.abstractmethod
    def encode(self, texts: list[str], end_id: int | None = None) -> Encoded:
        """Encodes the texts, and adds `end_id` after each. A special token's spelling is encoded as plain text."""

    @abc.abstractmethod
    def decode(self, ids: list[int]) -> str:
        """Returns the text of the ids, including special tokens."""

    @abc.abstractmethod
    def token_id(self, token: str) -> int | None:
        """Returns the id of the token with this spelling, or None if there is no such token."""

    @abc.abstractmethod
    def vocabulary(self) -> list[str]:
        """Returns the token of each id. Saved iterator states hold a hash of this, so it must never change."""

    @abc.abstractmethod
    def token_bytes(self) -> list[int]:
        """Returns how many bytes of text each id stands for."""

    @abc.abstractmethod
    def content(self) -> bytes:
        """Returns the serialized tokenizer, as it was given. Corpus folders hold a hash of this."""

    def canonical_hash(self) -> str:
        """Returns a hash of everything that affects the ids. It does not depend on how the tokenizer was saved."""
        return hashlib.sha256(self.content()).hexdigest()

    def with_special(self, ids: Collection[int]) -> "Engine":
        """Returns an engine in which these ids are special tokens, except for any that encode ordinary text."""
        return self

    @property
    def continuation(self) -> "Engine":
        """An engine that puts no space before a text, for text that continues other text."""
        return self

    def locate(self, texts: list[str], encoded: Encoded, places: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Maps one character position in each text to tokens.

        Returns how many of the text's tokens end at or before the position, and how many start before it.
        """
        raise NotImplementedError


def thread_limit() -> int | None:
    """Returns the most threads that one call to a tokenizer may use, if the environment sets a limit."""
    limit = os.environ.get(THREADS_VARIABLE, "")
    return int(limit) or None if limit.isdecimal() else None


def flatten(rows: Sequence[Sequence[int] | np.ndarray], end_id: int | None = None) -> Encoded:
    """Concatenates a list or an array of ids for each text, and adds `end_id` after each."""
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    if end_id is not None:
        end = np.array([end_id])
        rows, lengths = [part for row in rows for part in (row, end)], lengths + 1
    return Encoded(np.concatenate([np.empty(0, np.int32), *rows], dtype=np.int32, casting="unsafe"), lengths)


def joined(parts: Sequence[Encoded]) -> Encoded:
    """Concatenates the parts. There must be at least one."""
    return parts[0] if len(parts) == 1 else Encoded(*map(np.concatenate, zip(*parts, strict=True)))
