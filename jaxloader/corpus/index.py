"""The document ends of many shards as one sorted sequence. A large index is searched without being read whole."""

from collections.abc import Sequence
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np

from jaxloader.corpus.ragged import bounds_of, ranges
from jaxloader.errors import DataError
from jaxloader.storage.concatenated import ConcatenatedArray
from jaxloader.storage.files import Extent, File

MAX_ENDS_IN_MEMORY = 4_000_000
"""An index with at most this many ends is loaded into memory when it is first used."""
MAX_REMOTE_ENDS_IN_MEMORY = 131_072


class ShardIndex(NamedTuple):
    """Where the documents of a shard end. All its numbers are 64-bit."""

    ends: Extent
    """Each document's exclusive end within the shard, counted in tokens, or in sequences given `offsets`."""
    offsets: Extent | None = None
    """The byte at which each sequence begins."""


def unsorted_ends_error(file: File) -> DataError:
    return DataError(
        f"{file.name} is damaged: its document ends do not rise from 0 to the length of its token file. Copy "
        "or write both files again."
    )


class InMemoryIndex:
    """Document ends in memory, with the same methods as `DocumentIndex`."""

    def __init__(self, ends: np.ndarray) -> None:
        self.ends, self.length = ends, len(ends)
        self._total = int(ends[-1]) if len(ends) else 0
        self._shift = (self._total // max(1, len(ends))).bit_length()

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.ends[start:stop].copy()

    def take(self, documents: np.ndarray) -> np.ndarray:
        return self.ends[documents]

    def search(self, positions: np.ndarray) -> np.ndarray:
        return self.ends.searchsorted(positions, "right")

    def boundaries(self, starts: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        rows, documents = self.near(starts, width, unfinished=False)
        columns = self.ends[documents] - starts[rows]
        inside = np.flatnonzero((columns > 0) & (columns < width))
        return _distinct(rows[inside], columns[inside])

    def near(self, starts: np.ndarray, width: int, *, unfinished: bool) -> tuple[np.ndarray, np.ndarray]:
        """Returns sorted pairs of a window and a document: the documents that end in it, and a few neighbours.

        With `unfinished`, they include the document that continues past the window.
        """
        firsts = self._firsts[starts >> self._shift].astype(np.int64)
        counts = (
            self._firsts[((starts + width) >> self._shift) + 1] - firsts + (unfinished and self.length > 0)
        )
        return np.repeat(np.arange(len(starts)), counts), ranges(firsts, counts)

    @cached_property
    def _firsts(self) -> np.ndarray:
        """The document of every `2**shift`-th token. The table has about one entry for each document.

        It finds a window's documents in one lookup, whereas a binary search has a cache miss at every step.
        """
        firsts = self.search(np.arange((self._total >> self._shift) + 2) << self._shift)
        return np.minimum(firsts, self.length - 1).astype(np.min_scalar_type(-self.length - 1))


def _distinct(rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Removes repeats from sorted positions. An empty document ends where the one before it does."""
    repeats = np.flatnonzero((columns[1:] == columns[:-1]) & (rows[1:] == rows[:-1]))
    return (np.delete(rows, repeats), np.delete(columns, repeats)) if len(repeats) else (rows, columns)


class DocumentIndex:
    """The exclusive ends of all documents, counted in tokens from the start of the first shard."""

    def __init__(self, tokens: Sequence[Extent], indexes: Sequence[ShardIndex]) -> None:
        self._files = [index.ends.file for index in indexes]
        remote = any(file.remote for file in self._files)
        self._max_in_memory = MAX_REMOTE_ENDS_IN_MEMORY if remote else MAX_ENDS_IN_MEMORY
        self._width = 512 if remote else 32  # A request costs the same for a few kilobytes as for one number.
        self._token_bounds = bounds_of([ids.length for ids in tokens])
        self.document_bounds = bounds_of([index.ends.length for index in indexes])
        self._sequence_bounds = bounds_of([index.offsets.length if index.offsets else 0 for index in indexes])
        self._id_sizes = np.array([ids.dtype.itemsize for ids in tokens])
        self._ends = ConcatenatedArray([index.ends for index in indexes], gap=self._width)
        offsets = [index.offsets for index in indexes if index.offsets]
        self._offsets = ConcatenatedArray(offsets, gap=16 * self._width) if offsets else None
        self.length = self._ends.length
        self._in_memory: InMemoryIndex | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_in_memory": None}

    def read(self, start: int, stop: int) -> np.ndarray:
        """Reads the ends of documents `start` to `stop`."""
        if self._in_memory is not None:
            return self._in_memory.read(start, stop)
        ends = self._ends.read(start, stop)
        first, last = self._shards_of(np.array([start, max(start, stop - 1)])).tolist()
        for shard in range(first, min(last + 1, len(self._files))):
            low, high = np.maximum(self.document_bounds[shard : shard + 2] - start, 0).tolist()
            for at in range(low, min(high, len(ends)), 1 << 18):  # In pieces, to bound the temporaries.
                piece = ends[max(low, at) : min(high, at + (1 << 18))]
                piece[:] = self._decode(piece[None], np.array([shard]))[0]
        if len(wrong := np.flatnonzero(ends[1:] < ends[:-1])):
            raise unsorted_ends_error(self._files[self._shards_of(start + wrong)[0]])
        return ends

    def take(self, documents: np.ndarray) -> np.ndarray:
        """Reads the ends of these documents."""
        if self._in_memory is not None:
            return self._in_memory.take(documents)
        return self._decode(self._ends.windows(documents, 1), self._shards_of(documents))[:, 0]

    def search(self, positions: np.ndarray) -> np.ndarray:
        """Counts how many ends are at or before each position, by interpolation search."""
        if (table := self._table()) is not None:
            return table.search(positions)
        total = self._token_bounds[-1]
        found = np.where(positions < 0, 0, self.length)
        rows = np.flatnonzero((positions >= 0) & (positions < total))
        targets = positions[rows]
        shards = self._token_bounds.searchsorted(targets, "right") - 1
        # The answer lies in [low, high]. Document `low` begins at `below`, and `high` ends at `above`.
        low, high = self.document_bounds[shards], self.document_bounds[shards + 1] - 1
        below, above = self._token_bounds[shards], self._token_bounds[shards + 1]
        for turn in count():
            if not len(rows):
                break
            # Interpolation takes three or four turns on real data. Bisection bounds the worst case.
            share = 0.5 if turn > 3 and turn % 2 == 0 else (targets - below) / np.maximum(above - below, 1)
            guess = low + (share * (high - low)).astype(np.int64)
            first, ends = self._windows(np.maximum(low, np.minimum(guess, high) - self._width // 2), shards)
            passed = (ends <= targets[:, None]).sum(axis=1)
            found[rows] = first + passed
            after, before = passed == ends.shape[1], (passed == 0) & (first > low)
            low, below = np.where(after, first + passed, low), np.where(after, ends[:, -1], below)
            high, above = np.where(before, first, high), np.where(before, ends[:, 0], above)
            if len(wrong := np.flatnonzero(low > high)):
                raise unsorted_ends_error(self._files[shards[wrong[0]]])
            state = np.stack([rows, targets, shards, low, high, below, above])
            rows, targets, shards, low, high, below, above = state[:, after | before]
        return found

    def boundaries(self, starts: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows and columns where a document starts in these windows, except in a window's first column."""
        if (table := self._table()) is not None:
            return table.boundaries(starts, width)
        # Each window's ends are read in order, starting from its first document.
        rows, documents, cells = np.arange(len(starts)), self.search(starts), [np.empty(0, np.int64)]
        while len(rows):
            shards = self._shards_of(documents)
            first, ends = self._windows(documents, shards)
            columns = ends - starts[rows, None]
            inside, place = np.nonzero((columns > 0) & (columns < width))
            cells.append(rows[inside] * width + columns[inside, place])
            documents = np.minimum(first + ends.shape[1], self.document_bounds[shards + 1])
            more = (columns[:, -1] < width - 1) & (documents < self.length)
            rows, documents = rows[more], documents[more]
        return _distinct(*np.divmod(np.sort(np.concatenate(cells)), width))

    def _table(self) -> InMemoryIndex | None:
        if self._in_memory is None and self.length <= self._max_in_memory:
            self._in_memory = InMemoryIndex(self.read(0, self.length))
        return self._in_memory

    def _shards_of(self, documents: np.ndarray) -> np.ndarray:
        return self.document_bounds.searchsorted(documents, "right") - 1

    def _windows(self, documents: np.ndarray, shards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Reads a run of ends around each of `documents`, and returns each run's first document and its ends.

        Entries that belong to another shard are replaced by the start or the end of the row's own shard.
        """
        width = min(self._width, self.length)
        first = np.minimum(documents, self.length - width)
        stored = self._ends.windows(first, width)
        low, high = self.document_bounds[shards] - first, self.document_bounds[shards + 1] - first
        if len(rows := np.flatnonzero((low > 0) | (high < width))):
            columns = np.arange(width)
            inside = stored[rows[:, None], np.minimum(columns, high[rows, None] - 1)]
            stored[rows] = np.where(columns < low[rows, None], 0, inside)
        return first, self._decode(stored, shards)

    def _decode(self, stored: np.ndarray, shards: np.ndarray) -> np.ndarray:
        """Checks rows of a shard's stored numbers, and converts them to ends in the whole corpus."""
        starts, stops = self._token_bounds[shards], self._token_bounds[shards + 1]
        if self._offsets is not None:
            sequences = self._sequence_bounds[shards + 1] - self._sequence_bounds[shards]
            self._check(stored, np.where(sequences > 0, sequences, stops - starts), shards)
            rows = np.flatnonzero(sequences)
            numbers, own = stored[rows], shards[rows, None]
            places = self._sequence_bounds[own] + np.minimum(numbers, sequences[rows, None] - 1)
            tokens = self._offsets.windows(places.ravel(), 1).reshape(places.shape) // self._id_sizes[own]
            stored[rows] = np.where(numbers == sequences[rows, None], (stops - starts)[rows, None], tokens)
        self._check(stored, stops - starts, shards)
        return stored + starts[:, None]

    def _check(self, rows: np.ndarray, limits: np.ndarray, shards: np.ndarray) -> None:
        falling, outside = rows[:, 1:] < rows[:, :-1], (rows[:, 0] < 0) | (rows[:, -1] > limits)
        if falling.any() or outside.any():
            raise unsorted_ends_error(self._files[shards[(falling.any(axis=1) | outside).argmax()]])
