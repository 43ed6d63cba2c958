"""A stream as one loader sees it: a `Source` whose index is a row's rank over all chunks and epochs."""

from __future__ import annotations

import contextlib
import threading
import weakref
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxloader.datasets.base import Fingerprint, RowTokens, Source
from jaxloader.datasets.rows import Rows, common_schema
from jaxloader.errors import DataError, RetryStep
from jaxloader.sampling.samplers import MAX_SIZE
from jaxloader.spans import Span
from jaxloader.streams.building import Chunk, ChunkBuilder
from jaxloader.streams.chunks import ChunkStart
from jaxloader.terminal import warn

_RECENT_CHUNKS = 3
_EMPTY_CHUNKS_BEFORE_WARNING = 100


class CountedChunk(NamedTuple):
    """What is remembered of a chunk after its rows have been freed."""

    start: ChunkStart
    rows: int
    stop: int
    """The rank after the chunk's last row."""


class Progress(NamedTuple):
    """How far a run has read a stream."""

    chunks: list[CountedChunk]
    """The chunks up to that of the last row that was drawn."""
    fingerprint: Fingerprint
    """The fingerprint of the last of those chunks."""

    @property
    def rows(self) -> int:
        return self.chunks[-1].stop

    @property
    def epoch(self) -> int:
        return self.chunks[-1].start.epoch


class StreamSource:
    """Counts the rows of a stream's chunks, and keeps the last few chunks in memory. Thread-safe.

    A chunk's index counts from the start of the run, over all epochs. The counts only grow, and any chunk can be
    built again from its start, so all of this is a cache: a row depends on nothing but its rank.
    """

    remote = False
    """Reads from a network happen while a chunk is built, so more reading threads would not help."""

    def __init__(self, builder: ChunkBuilder, epochs: int | None) -> None:
        """Builds chunks until one has rows. With `epochs`, the stream ends after that many."""
        self._builder, self._epochs = builder, epochs
        self._counted: list[CountedChunk] = []
        self._next_start: ChunkStart | None = ChunkStart(0, 0, ())
        """Where the first chunk that has not been counted starts. None once the stream has ended."""
        self._fingerprints: dict[int, Fingerprint] = {}
        self._built: weakref.WeakValueDictionary[int, Chunk] = weakref.WeakValueDictionary()
        self._recent: deque[Chunk] = deque(maxlen=_RECENT_CHUNKS)
        self._in_use: list[Chunk] = []
        self._changed, self._busy = threading.Condition(), False
        self._warned_of_empty_chunks = False
        [self._first] = self.chunks_between(0, 1).values()
        self.first_chunk: Source = self._first.source
        self.pad_id: int = self._first.pad_id

    def __reduce__(self) -> tuple[object, ...]:
        return StreamSource, (self._builder, self._epochs)

    def __len__(self) -> int:
        return MAX_SIZE

    @property
    def columns(self) -> Mapping[str, np.ndarray]:
        """The first chunk's columns, which have the names and dtypes of every chunk's."""
        return self.first_chunk.columns

    def rows(self, indices: np.ndarray, columns: Sequence[str] = ()) -> Rows:
        """Returns the rows at these ranks, which must be in increasing order."""
        if not len(indices):
            return dict(self._builder.schema(self._first, columns))
        return self.read(self.chunks_between(int(indices[0]), int(indices[-1]) + 1), indices, columns)

    def spans(self, index: int) -> tuple[Span, ...]:
        [(number, chunk)] = self.chunks_between(index, index + 1).items()
        [row] = chunk.rows_at(np.array([index - self._first_rank(number)])).tolist()
        return chunk.source.spans(row)

    def fingerprint(self) -> Fingerprint:
        return self._builder.reader.fingerprint()

    def row_tokens(self) -> RowTokens:
        return RowTokens(None, None)

    def epoch_of(self, rank: int) -> int:
        """The epoch of a row that has been read."""
        return self._counted[self._index_of(rank)].start.epoch

    def total_rows(self, start: int, stop: int, failures: Failures | None = None) -> int | None:
        """Returns the number of rows in all epochs, if the stream ends before rank `stop`. Otherwise None.

        If chunks must be built to find that out, those from rank `start` on are kept for the read that follows.
        """
        if self._rows_counted() < stop:
            self.chunks_between(start, stop, failures)
        return self._rows_counted() if self._rows_counted() < stop else None

    def chunks_between(self, start: int, stop: int, failures: Failures | None = None) -> dict[int, Chunk]:
        """Returns by index the chunks that hold the ranks from `start` to `stop`, as far as the stream has them."""
        chunks, index = {}, self._index_of(start)
        while self._first_rank(index) < stop:
            if index >= len(self._counted) or self._counted[index].rows:
                if (chunk := self.chunk(index, failures)) is None:
                    break
                if len(chunk) and self._counted[index].stop > start:
                    chunks[index] = chunk
            index += 1
        self._in_use = list(chunks.values())
        return chunks

    def schema(self, chunks: Mapping[int, Chunk], columns: Sequence[str]) -> Rows:
        """Returns a schema that holds the rows of these chunks, and those of the first chunk."""
        schemas = [self._builder.schema(chunk, columns) for chunk in chunks.values() or [self._first]]
        return schemas[0] if len(schemas) == 1 else common_schema(schemas)

    def schema_between(self, start: int, stop: int, columns: Sequence[str]) -> Rows:
        """Returns a schema that holds the rows from rank `start` to rank `stop`."""
        return self.schema(self.chunks_between(start, stop) if start < stop else {}, columns)

    def read(self, chunks: Mapping[int, Chunk], ranks: np.ndarray, columns: Sequence[str]) -> Rows:
        """Returns the rows at `ranks`, which are in increasing order and lie in these chunks."""
        parts, schema = [], self.schema(chunks, columns)
        for index, chunk in chunks.items():
            first = self._first_rank(index)
            start, stop = np.searchsorted(ranks, [first, first + len(chunk)])
            if start < stop:
                parts.append(self._builder.read(chunk, ranks[start:stop] - first, columns, schema))
        if len(parts) == 1:
            return parts[0]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def chunk(self, index: int, failures: Failures | None = None) -> Chunk | None:
        """Returns a chunk that has been counted, or the one after those. None if the stream has ended before it.

        An error is stored in `failures`, and while it is there, `RetryStep` is raised without another try.
        """
        with self._changed:
            while (chunk := self._built.get(index)) is None and self._busy:
                self._changed.wait()
        if chunk is None:
            with self._exclusive():
                chunk = self._built.get(index)
                if chunk is None:
                    chunk = self._try_building(index, {} if failures is None else failures)
        return chunk

    def progress(self, rows_drawn: int) -> Progress:
        """Returns what a state must hold once this many rows have been drawn."""
        if total := self.total_rows(rows_drawn - 1, rows_drawn):
            rows_drawn = total
        if not rows_drawn:
            return Progress([], {})
        last = self._index_of(rows_drawn - 1)
        if last not in self._fingerprints:
            self.chunk(last)
        return Progress(self._counted[: last + 1], self._fingerprints[last])

    def accepts(self, start: ChunkStart) -> bool:
        """Whether a chunk of a saved state can start there."""
        return self._builder.reader.is_valid(start.bookmark)

    def restore(self, saved: Progress) -> str | None:
        """Takes over the counts of a saved state, after building its last chunk to check them.

        Returns:
            None on success. Otherwise nothing has changed, and the result is a sentence that says what differs.
        """
        last, (start, rows, _) = len(saved.chunks) - 1, saved.chunks[-1]
        with self._exclusive():
            is_counted = self._counted[last : last + 1] == saved.chunks[last:]
            chunk = self._built.get(last) if is_counted else None
            if chunk is None:
                chunk = self._builder.build(start, last)
            if chunk is None or len(chunk) != rows or chunk.fingerprint != saved.fingerprint:
                before = {"number of rows": rows, **saved.fingerprint}
                now = {"number of rows": len(chunk), **chunk.fingerprint} if chunk else {"number of rows": 0}
                return self._difference(start, before, now)
            for old, new in zip(saved.chunks, self._counted, strict=False):
                if old != new:
                    counts = ({"number of rows": c.rows, "start": c.start.bookmark} for c in (old, new))
                    return self._difference(old.start, *counts)
            if last >= len(self._counted):
                self._counted, self._next_start = saved.chunks, chunk.next_start
            self._keep(last, chunk)
        return None

    def _difference(self, start: ChunkStart, before: Mapping[str, object], now: Mapping[str, object]) -> str:
        keys = [key for key in now if before.get(key) != now[key]]
        changes = "".join(f" Its {key} was {before.get(key)} and is now {now[key]}." for key in keys)
        return (
            f"{start} of {self._builder.label} differs from the saved state.{changes} Use the same files, "
            "tokenizer and build function as the saved run."
        )

    def _rows_counted(self) -> int:
        return self._counted[-1].stop if self._counted else 0

    def _first_rank(self, index: int) -> int:
        return self._counted[index - 1].stop if index else 0

    def _index_of(self, rank: int) -> int:
        """The index of the chunk that holds `rank`, or of the first chunk that has not been counted."""
        return bisect_right(self._counted, rank, key=lambda chunk: chunk.stop)

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Lets one thread build at a time. Unlike with a lock, others can go on as soon as their chunk exists."""
        with self._changed:
            self._changed.wait_for(lambda: not self._busy)
            self._busy = True
        try:
            yield
        finally:
            with self._changed:
                self._busy = False
                self._changed.notify_all()

    def _try_building(self, index: int, failures: Failures) -> Chunk | None:
        if index in failures:
            raise RetryStep(failures[index])
        try:
            chunk = self._build_again(index) if index < len(self._counted) else self._build_next()
        except Exception as error:
            failures[index] = error
            raise
        if chunk is not None:
            self._keep(index, chunk)
        return chunk

    def _build_again(self, index: int) -> Chunk:
        start, rows, _ = self._counted[index]
        chunk = self._builder.build(start, index)
        if (
            chunk is None
            or len(chunk) != rows
            or chunk.fingerprint != self._fingerprints.get(index, chunk.fingerprint)
        ):
            raise DataError(
                f"Building {start} of {self._builder.label} again gave other rows than before. The files must not "
                "change during a run, and build must always make the same dataset of the same records."
            )
        return chunk

    def _build_next(self) -> Chunk | None:
        while (start := self._next_start) is not None:
            self._warn_of_empty_chunks()
            if (chunk := self._builder.build(start, len(self._counted))) is not None:
                self._counted.append(CountedChunk(start, len(chunk), self._rows_counted() + len(chunk)))
                self._next_start = chunk.next_start
                return chunk
            if self._first_rank(len(self._counted) - start.number) == self._rows_counted():
                cause = "build made no rows of its records" if start.number else "its inputs have no records"
                raise DataError(
                    f"Epoch {start.epoch} of {self._builder.label} has no rows, because {cause}. Check the inputs, "
                    "any filter in build, and that a chunk has more than context_len tokens."
                )
            self._next_start = None if start.epoch + 1 == self._epochs else ChunkStart(start.epoch + 1, 0, ())
        return None

    def _warn_of_empty_chunks(self) -> None:
        """An epoch without rows is an error only at its end, which may be hours away or never come."""
        first = len(self._counted) - _EMPTY_CHUNKS_BEFORE_WARNING
        if first < 0 or self._warned_of_empty_chunks or self._first_rank(first) < self._rows_counted():
            return
        self._warned_of_empty_chunks = True
        warn(
            f"The {_EMPTY_CHUNKS_BEFORE_WARNING} chunks from {self._counted[first].start} of {self._builder.label} "
            "gave no rows, and the loader waits until one does. Check any filter in build, and that a chunk has "
            "more than context_len tokens."
        )

    def _keep(self, index: int, chunk: Chunk) -> None:
        self._built[index], self._fingerprints[index] = chunk, chunk.fingerprint
        if len(chunk):
            self._recent.append(chunk)


Failures = dict[int, Exception]
"""The errors that one iterator has met, by the index of the chunk."""
