"""What `Tokenizer` needs from each kind of tokenizer."""

import abc
import itertools
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

END_OF_TEXT = "<|endoftext|>"

Range = tuple[int, int]
"""Characters of a text, from the first to one past the last."""


class Marked(NamedTuple):
    """A text in which some spellings stand for special tokens, and some characters are to be learned."""

    text: str
    specials: list[Range]
    learned: list[Range]


class Engine(abc.ABC):
    """Turns text into ids and back. It pickles whole, and never adds an id by itself."""

    size: int | None = None
    """One more than the largest id."""
    thread_safe = True
    specials: dict[str, int]
    """The tokens that plain text never gives, by their spelling."""

    @abc.abstractmethod
    def encode(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all the texts end to end, and how many each has. A special's spelling stays text."""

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
    def content(self) -> bytes:
        """Everything that decides the ids."""

    def encode_marked(self, items: list[Marked]) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each text its ids, and for each id whether it overlaps a learned character."""
        cuts = [self._cuts(item) for item in items]
        plain = [
            item.text[start:stop]
            for item, ranges in zip(items, cuts, strict=True)
            for start, stop, special in ranges
            if not special
        ]
        encoded = iter(self._encode_with_offsets(plain))
        results = []
        for item, ranges in zip(items, cuts, strict=True):
            ids: list[int] = []
            offsets: list[Range] = []
            for start, stop, special in ranges:
                if special:
                    ids.append(self.specials[item.text[start:stop]])
                    offsets.append((start, stop))
                else:
                    part, places = next(encoded)
                    ids += part
                    offsets += [(start + first, start + last) for first, last in places]
            results.append((np.array(ids, np.int64), overlapping(offsets, item.learned)))
        return results

    def _cuts(self, item: Marked) -> list[tuple[int, int, bool]]:
        """The parts that are encoded apart, and whether each is a special token."""
        specials = set(item.specials)
        bounds = {0, len(item.text), *itertools.chain(*item.specials), *self._extra_bounds(item)}
        return [(a, b, (a, b) in specials) for a, b in itertools.pairwise(sorted(bounds))]

    def _extra_bounds(self, item: Marked) -> Iterable[int]:
        """An engine that cannot tell where its tokens lie must also cut where learning starts and stops."""
        inside = {at for start, stop in item.specials for at in range(start + 1, stop)}
        return set(itertools.chain(*item.learned)) - inside

    def _encode_with_offsets(self, texts: list[str]) -> list[tuple[list[int], list[Range]]]:
        parts = unflatten(*self.encode(texts))
        return [(ids, [(0, len(text))] * len(ids)) for ids, text in zip(parts, texts, strict=True)]


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def overlapping(offsets: Sequence[Range], ranges: Sequence[Range]) -> np.ndarray:
    """For each token, whether it overlaps one of the ranges, which are in order and apart."""
    if not ranges:
        return np.zeros(len(offsets), bool)
    places = np.fromiter(itertools.chain.from_iterable(offsets), np.int64, 2 * len(offsets))
    starts = places[0::2]
    # A token without characters (a word's mark, or the first bytes of a character) goes with what follows.
    stops = np.maximum(places[1::2], starts + 1)
    firsts, lasts = np.array(ranges).T
    return firsts.searchsorted(stops) > lasts.searchsorted(starts, side="right")


def flatten(lists: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Lists of ids as one array, and their lengths."""
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    return np.fromiter(itertools.chain.from_iterable(lists), np.int32, int(lengths.sum())), lengths


def unflatten(ids: np.ndarray, lengths: np.ndarray) -> list[list[int]]:
    """The inverse of `flatten`."""
    flat = ids.tolist()
    return [flat[a:b] for a, b in itertools.pairwise([0, *lengths.cumsum().tolist()])]
