"""What `Tokenizer` needs from each kind of tokenizer."""

import abc
import hashlib
import itertools
import os
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxloader.corpus.runs import bounds_of, offsets, ranges
from jaxloader.processes import THREADS_VARIABLE

END_OF_TEXT = "<|endoftext|>"

Range = tuple[int, int]
"""Characters of a text, from the first to one past the last."""


class Marked(NamedTuple):
    """A text in which some spellings stand for special tokens, and some characters are to be learned."""

    text: str
    specials: list[Range]
    learned: list[Range]


class Encoded(NamedTuple):
    """The ids of some texts end to end, as int32, and how many each text has."""

    ids: np.ndarray
    lengths: np.ndarray

    def take(self, numbers: np.ndarray) -> "Encoded":
        """The texts with these numbers, in this order."""
        lengths = self.lengths[numbers]
        return Encoded(self.ids[ranges(offsets(self.lengths)[numbers], lengths)], lengths)

    def lists(self) -> list[list[int]]:
        flat = self.ids.tolist()
        return [flat[a:b] for a, b in itertools.pairwise(bounds_of(self.lengths).tolist())]


class Surroundings(NamedTuple):
    """What a special token does to the text round it."""

    left: int = 0
    """How many characters of white space before it are part of it, at most."""
    right: int = 0
    continued: bool = False
    """Whether the text after it is a continuation, and not encoded as a new text."""


class Engine(abc.ABC):
    """Turns text into ids and back. It pickles whole, and never adds an id by itself."""

    size: int | None = None
    """One more than the largest id."""
    thread_safe = True
    parcel_size = 1 << 18
    """The bytes of text that a worker of `tokenize` takes at a time: some milliseconds' worth, at least."""
    cuts_exactly = True
    """Whether a long text has places where it can be cut with no effect on its ids."""
    advice: str | None = None
    """How the same ids could be had much faster."""
    specials: dict[str, int]
    """The tokens that plain text never gives, by their spelling."""
    surroundings: Mapping[str, Surroundings] = {}
    """Of the special tokens that do anything to the text round them."""
    locates = False
    """Whether it has `locate`. If not, a text is encoded in parts, cut where learning starts and stops."""

    @abc.abstractmethod
    def encode(self, texts: list[str], end_id: int | None = None) -> Encoded:
        """The ids of the texts, with `end_id` after each. A special token's spelling stays text."""

    @abc.abstractmethod
    def decode(self, ids: list[int]) -> str:
        """The text of the ids, with special tokens spelled out."""

    @abc.abstractmethod
    def token_id(self, token: str) -> int | None:
        """The id of the one token with this spelling."""

    @abc.abstractmethod
    def vocabulary(self) -> list[str]:
        """What each id means. Saved iterator states hold a hash of this, so it never changes."""

    @abc.abstractmethod
    def token_bytes(self) -> list[int]:
        """How many bytes of text each id stands for."""

    @abc.abstractmethod
    def content(self) -> bytes:
        """The tokenizer as it was given. Corpus folders hold a hash of this."""

    def essence(self) -> str:
        """A hash of all that decides the ids, however it was saved."""
        return hashlib.sha256(self.content()).hexdigest()

    def with_special(self, ids: Collection[int]) -> "Engine":
        """An engine in which these ids are special tokens, but for those that are ordinary text."""
        return self

    @property
    def continuation(self) -> "Engine":
        """An engine for text that goes on from other text, and so gets no space put before it."""
        return self

    def locate(self, texts: list[str], encoded: Encoded, places: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """For a place inside each text: how many of its tokens end by there, and how many start before."""
        raise NotImplementedError


def thread_limit() -> int | None:
    limit = os.environ.get(THREADS_VARIABLE, "")
    return int(limit) or None if limit.isdecimal() else None


def flatten(rows: Sequence[Sequence[int] | np.ndarray], end_id: int | None = None) -> Encoded:
    """The ids of each text, as lists or arrays, joined, with `end_id` after each."""
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    if end_id is not None:
        end = np.array([end_id])
        rows, lengths = [part for row in rows for part in (row, end)], lengths + 1
    return Encoded(np.concatenate([np.empty(0, np.int32), *rows], dtype=np.int32, casting="unsafe"), lengths)


def joined(parts: Sequence[Encoded]) -> Encoded:
    """The texts of all the parts, of which there is at least one."""
    return parts[0] if len(parts) == 1 else Encoded(*map(np.concatenate, zip(*parts, strict=True)))
