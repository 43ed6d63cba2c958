"""The store of documents: flat ids, document ends, a mask of what is learned, and columns.

A store is a view of shards, and copies none of their ids. `Store` is one contiguous range of them, and needs no index
in memory. `Selection` holds any of their documents, in any order.
"""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Self

import numpy as np

from jaxloader.corpus.columns import Columns, concat_columns, readers_of, take_columns
from jaxloader.corpus.index import DocumentIndex, InMemoryIndex
from jaxloader.corpus.manifest import TokenizerInfo
from jaxloader.corpus.ragged import bounds_of, fetch_if_remote, offsets, read_runs, rows_with_runs
from jaxloader.corpus.shards import JoinedShards, Shard, join_shards
from jaxloader.spans import Span
from jaxloader.storage.concatenated import ConcatenatedArray


class Store:
    """The `length` tokens of `files` from `start`. That is all of them, unless `view` made this store.

    Positions and document numbers count from the store's own start. They are `int64`, and must be in range. A store is
    immutable and thread-safe, and every read returns a new array.
    """

    def __init__(self, files: JoinedShards) -> None:
        self.files, self.start, self.length = files, 0, files.ids.length
        # An empty shard may not know the names of the columns.
        filled = [shard for shard in files.shards if shard.documents and shard.documents.ends.length]
        self.columns = concat_columns(
            [shard.columns for shard in filled or files.shards[:1]] if files.index else []
        )

    def view(self, start: int, stop: int) -> Store:
        """Returns a store of tokens `start` to `stop`. The documents at its two ends may be partial."""
        # Without its columns, so that those which the view replaces are freed.
        documents = partial(self.with_columns(Columns({})).documents_within, start, stop)
        view = self.with_columns(take_columns(self.columns, documents))
        vars(view).pop("_documents", None)
        view.start, view.length = self.start + int(start), int(stop - start)
        return view

    def with_columns(self, columns: Columns) -> Self:
        other = copy.copy(self)
        other.columns = columns
        return other

    # The files

    @property
    def dtype(self) -> np.dtype:
        return self.files.ids.dtype

    @property
    def shards(self) -> tuple[Shard, ...]:
        """All shards under the store, including those that it takes nothing from."""
        return self.files.shards

    @property
    def format(self) -> str:
        return "+".join(dict.fromkeys(shard.format for shard in self.shards))

    @property
    def tokenizer(self) -> TokenizerInfo | None:
        """The tokenizer of the first shard that records one."""
        return next((shard.tokenizer for shard in self.shards if shard.tokenizer), None)

    @property
    def remote(self) -> bool:
        return self.files.ids.remote

    @property
    def has_ends(self) -> bool:
        """Whether the files record document ends. The methods on documents need them."""
        return self.files.index is not None

    @property
    def has_mask(self) -> bool:
        return self.files.mask is not None

    def spans(self, start: int, stop: int) -> tuple[Span, ...]:
        """Returns where tokens `start` to `stop` come from, split at the ends of files and documents."""
        return tuple(self.files.spans(self.start + int(start), self.start + int(stop)))

    # The ids

    def read(self, start: int, stop: int) -> np.ndarray:
        """Reads the ids from `start` to `stop`."""
        return self._read(self.files.ids, start, stop)

    def read_learned(self, start: int, stop: int) -> np.ndarray | None:
        """Reads whether each id from `start` to `stop` is learned as a label. Returns None if there is no mask."""
        return None if self.files.mask is None else self._read(self.files.mask, start, stop) != 0

    def windows(self, starts: np.ndarray, width: int) -> np.ndarray:
        """Reads a `[len(starts), width]` array of the ids from each start."""
        return self._windows(self.files.ids, starts, width)

    def learned(self, starts: np.ndarray, width: int) -> np.ndarray | None:
        """Reads whether each id of these windows is learned as a label. Returns None if there is no mask."""
        return None if self.files.mask is None else self._windows(self.files.mask, starts, width) != 0

    def learned_share(self) -> float:
        """Returns the fraction of tokens that are learned, estimated from a sample if there are many."""
        if self.files.mask is None or not self.length:
            return 1.0
        return float((_sample(self.length, partial(self._windows, self.files.mask)) != 0).mean())

    def fingerprint(self) -> str:
        """Identifies the ids, and the mask if its sample hides any token. Saved states hold this value."""
        if self.files.mask is None or self.learned_share() == 1:
            return self._ids_fingerprint()
        mask = fingerprint(self.length, partial(self._windows, self.files.mask))
        return f"{self._ids_fingerprint()}, mask {mask}"

    def _ids_fingerprint(self) -> str:
        return fingerprint(self.length, self.windows)

    def _read(self, array: ConcatenatedArray, start: int, stop: int) -> np.ndarray:
        return array.read(self.start + start, self.start + stop)

    def _windows(self, array: ConcatenatedArray, starts: np.ndarray, width: int) -> np.ndarray:
        return array.windows(self._absolute(starts), width)

    def _absolute(self, positions: np.ndarray) -> np.ndarray:
        positions = np.asarray(positions, np.int64)
        return positions + self.start if self.start else positions

    # The documents

    @property
    def document_count(self) -> int:
        return len(self._documents)

    def read_ends(self, start: int, stop: int) -> np.ndarray:
        """Reads the exclusive ends of documents `start` to `stop`."""
        first = self._documents.start
        return self._own(self._index.read(first + start, first + stop))

    def documents_at(self, positions: np.ndarray) -> np.ndarray:
        """Returns the document of each position: how many ends are at or before it. Positions may be out of range."""
        found = self._index.search(self._absolute(positions)) - self._documents.start
        count = self.document_count
        return np.where(positions >= self.length, count, np.clip(found, 0, count))

    def boundaries(self, starts: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the sorted rows and columns where a document starts in these windows, except in column 0."""
        return self._index.boundaries(self._absolute(starts), width)

    def ends_fingerprint(self) -> str:
        """Identifies the document ends. Saved states hold this value."""

        def runs(starts: np.ndarray, width: int) -> np.ndarray:
            documents = self._documents.start + starts[:, None] + np.arange(width)
            return self._own(self._index.take(documents.ravel()))

        return fingerprint(self.document_count, runs) if self.has_ends else "none"

    @property
    def _index(self) -> DocumentIndex | InMemoryIndex:
        if self.files.index is None:
            raise ValueError("This corpus does not record where its documents end.")
        return self.files.index

    @cached_property
    def _documents(self) -> range:
        """The numbers that this store's documents have in `_index`."""
        if self.length == self.files.ids.length:
            return range(self._index.length)
        return Store(self.files)._overlapping(self.start, self.start + self.length)

    def _overlapping(self, start: int, stop: int) -> range:
        """Returns the documents that are wholly or partly in tokens `start` to `stop`."""
        if start == stop:
            return range(0)
        first = int(self.documents_at(np.array([start]))[0]) if start else 0
        if stop == self.length:
            return range(first, self.document_count)
        last = int(self.documents_at(np.array([stop]))[0])
        return range(first, last + (last == 0 or int(self.read_ends(last - 1, last)[0]) < stop))

    def documents_within(self, start: int, stop: int) -> np.ndarray:
        found = self._overlapping(start, stop)
        return np.arange(found.start, found.stop)

    def _own(self, ends: np.ndarray) -> np.ndarray:
        """Converts ends in `_index` to ends in this store, in place."""
        ends -= self.start
        return np.minimum(ends, self.length, out=ends)


class Selection(Store):
    """Documents in any order, as an index into the files that hold them.

    Document `i` starts at `starts[i]` in `files`, and is at `bounds[i] : bounds[i + 1]` in this store.
    """

    def __init__(self, files: JoinedShards, starts: np.ndarray, bounds: np.ndarray, columns: Columns) -> None:
        self.files, self.starts, self.bounds, self.columns = files, starts, bounds, columns
        self.start, self.length, self._documents = 0, int(bounds[-1]), range(len(starts))

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_index"}

    @cached_property
    def _index(self) -> InMemoryIndex:
        return InMemoryIndex(self.bounds[1:])

    def lengths(self, documents: np.ndarray) -> np.ndarray:
        lengths = self.bounds[1:][documents]
        lengths -= self.bounds[documents]
        return lengths

    def select(self, documents: np.ndarray) -> Selection:
        """Returns these documents, in this order. It keeps the array, which must not change afterwards."""
        bounds = bounds_of(self.lengths(documents))
        return Selection(self.files, self.starts[documents], bounds, take_columns(self.columns, documents))

    def view(self, start: int, stop: int) -> Selection:
        documents = self.documents_within(start, stop)
        starts, lengths = self._clipped(documents, start, stop)
        return Selection(self.files, starts, bounds_of(lengths), take_columns(self.columns, documents))

    def spans(self, start: int, stop: int) -> tuple[Span, ...]:
        starts, lengths = self._runs(np.array([start]), stop - start)
        runs = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
        return tuple(span for run in runs for span in self.files.spans(*run))

    def _read(self, array: ConcatenatedArray, start: int, stop: int) -> np.ndarray:
        return read_runs(array, *self._runs(np.array([start]), stop - start))

    def _windows(self, array: ConcatenatedArray, starts: np.ndarray, width: int) -> np.ndarray:
        firsts, lengths = self._runs(starts, width)
        array, firsts = fetch_if_remote(array, firsts, lengths)
        return rows_with_runs(array, firsts, lengths, offsets(lengths), (len(starts), width))

    def _runs(self, starts: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the starts in the files and the lengths of the runs that make up these windows, in order."""
        if len(starts) and not 0 <= starts.min() <= starts.max() <= self.length - width:
            raise IndexError(f"A window of {width:,} is outside the {self.length:,} tokens")
        rows, documents = self._index.near(starts, width, unfinished=True)
        lows = starts[rows]
        firsts, lengths = self._clipped(documents, lows, lows + width)
        real = np.flatnonzero(lengths > 0)
        return firsts[real], lengths[real]

    def _clipped(
        self, documents: np.ndarray, low: np.ndarray | int, high: np.ndarray | int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the part of each document that is between two positions, as runs in the files."""
        begins = self.bounds[documents]
        low, high = np.maximum(begins, low), np.minimum(self.bounds[1:][documents], high)
        return self.starts[documents] + (low - begins), high - low

    def _ids_fingerprint(self) -> str:
        digest = hashlib.sha256()
        for array in (self.starts, self.bounds):
            digest.update(np.ascontiguousarray(array, "<i8").data)
        ids = self.files.ids
        return f"{fingerprint(ids.length, ids.windows)}, index {digest.hexdigest()[:32]}"


def selection_of(store: Store) -> Selection:
    """Returns the same documents as a `Selection`, which holds their index in memory."""
    if isinstance(store, Selection):
        return store
    bounds = np.zeros(store.document_count + 1, np.int64)
    bounds[1:] = store.read_ends(0, store.document_count)
    starts = bounds[:-1] + store.start if store.start else bounds[:-1]
    return Selection(store.files, starts, bounds, store.columns)


def join_selections(parts: Sequence[Selection]) -> Selection:
    """Concatenates the documents of `parts`."""
    files, firsts = join_shards([part.files for part in parts])
    starts = np.concatenate([part.starts + first for part, first in zip(parts, firsts, strict=True)])
    bounds = bounds_of(np.concatenate([np.diff(part.bounds) for part in parts]))
    filled = [part for part in parts if part.document_count] or parts
    return Selection(files, starts, bounds, concat_columns([readers_of(part.columns) for part in filled]))


WindowReader = Callable[[np.ndarray, int], np.ndarray]
"""Reads a `[len(starts), width]` array of the numbers from each start."""

_SAMPLE_RUNS = 128
_SAMPLE_RUN_LENGTH = 256


def fingerprint(length: int, windows: WindowReader) -> str:
    """Identifies a long sequence of integers by its length and a hash of evenly spaced runs.

    Saved states hold this value, so it can never change. docs/reference/token-formats.md has the definition.
    """
    return f"{length}:{hashlib.sha256(_sample(length, windows).astype('<i8').tobytes()).hexdigest()[:32]}"


def _sample(length: int, windows: WindowReader) -> np.ndarray:
    """Reads the evenly spaced runs that a fingerprint covers."""
    if length <= _SAMPLE_RUNS * _SAMPLE_RUN_LENGTH:
        return windows(np.zeros(1, np.int64), length)
    starts = [run * (length - _SAMPLE_RUN_LENGTH) // (_SAMPLE_RUNS - 1) for run in range(_SAMPLE_RUNS)]
    return windows(np.array(starts, np.int64), _SAMPLE_RUN_LENGTH)
