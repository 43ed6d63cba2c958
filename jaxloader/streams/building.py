"""From a chunk's records to its rows: calling the user's `build`, and reporting what goes wrong there."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxloader.datasets.base import Fingerprint, RowDataset, Source, source_of
from jaxloader.datasets.rows import Rows
from jaxloader.errors import DataError
from jaxloader.records import RecordList, known_locations
from jaxloader.sampling.keys import Use, Words, halves, make_key
from jaxloader.sampling.permutation import permute
from jaxloader.streams.chunks import ChunkReader, ChunkStart
from jaxloader.streams.ranges import LocatedBatch
from jaxloader.streams.schema import StreamSchema, convert
from jaxloader.terminal import recorded_warnings, warn

Build = Callable[[list[Any]], Any]

_MOST_ROWS_PERMUTED_AT_ONCE = 2**18
_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z0-9])")
_DETAILS = re.compile(r"""\n.*|\(.*?\)|'.*?'|".*?"|\S*[\d/.]\w\S*""", re.DOTALL)
_LONG_WORD = re.compile(r"[a-z]{4,}[a-rt-z]")


@dataclass(eq=False)
class Chunk:
    """The dataset that was built from one chunk, and the order of its rows."""

    start: ChunkStart
    next_start: ChunkStart
    source: Source
    rows: int
    pad_id: int
    fingerprint: Fingerprint
    key: tuple[Words, Words] | None
    """The key of the rows' permutation, or None if they keep their order."""
    schemas: dict[tuple[str, ...], Rows] = field(default_factory=dict)
    """The results of `ChunkBuilder.schema`, by the names of the columns."""

    def __len__(self) -> int:
        return self.rows

    def rows_at(self, offsets: np.ndarray) -> np.ndarray:
        """Returns the dataset's indices for the rows that are drawn at these offsets into the chunk."""
        if self.key is None:
            return offsets
        # One call to permute costs as much as thousands of rows do, so a small chunk is permuted whole.
        if self.rows <= _MOST_ROWS_PERMUTED_AT_ONCE:
            return self._permutation[offsets]
        return permute(offsets, self.rows, self.key)

    @cached_property
    def _permutation(self) -> np.ndarray:
        return permute(np.arange(self.rows), self.rows, self.key)  # type: ignore[arg-type]


class ChunkBuilder:
    """Builds any chunk of a stream for one loader. Only one thread may call `build` at a time."""

    def __init__(self, reader: ChunkReader, build: Build, seed: int | None, label: str) -> None:
        """With `seed=None`, a chunk's rows keep their order. `label` is what messages call the stream."""
        self.reader, self._build, self._seed, self.label = reader, build, seed, label
        self._schema: StreamSchema | None = None
        self._warned: set[frozenset[str]] = set()

    def __reduce__(self) -> tuple[object, ...]:
        return ChunkBuilder, (self.reader, self._build, self._seed, self.label)

    def build(self, start: ChunkStart, index: int) -> Chunk | None:
        """Returns the chunk at `start`, which is number `index` of the run, or None if the epoch ends there."""
        with _NamingErrors(start, self.label), self._warning_once():
            if (read := self.reader.read(start)) is None:
                return None
            parts, bookmark = read
            dataset = self._dataset(parts)
            while parts:  # Freeing a million records in one go would hold the GIL for a tenth of a second.
                parts.pop()
            next_start = ChunkStart(start.epoch, start.number + 1, bookmark)
            if dataset is None:
                return Chunk(start, next_start, None, 0, 0, {}, None)  # type: ignore[arg-type]
            source = source_of(dataset)
            self._schema = self._schema or StreamSchema(source)
            self._schema.check(source)
            key = None
            if self._seed is not None:
                key = make_key(Use.STREAM_ROWS, self._seed, *halves(np.array([index])))
            pad_id = getattr(dataset, "pad_id", 0)
            return Chunk(start, next_start, source, len(source), pad_id, dict(source.fingerprint()), key)

    def schema(self, chunk: Chunk, columns: Sequence[str]) -> Rows:
        """Returns the schema in which `chunk` is read with these columns. It also holds the first chunk's rows."""
        if (schema := chunk.schemas.get(tuple(columns))) is None:
            assert self._schema is not None
            with _NamingErrors(chunk.start, self.label):
                schema = chunk.schemas[tuple(columns)] = self._schema.of(chunk.source, columns)
        return schema

    def read(self, chunk: Chunk, offsets: np.ndarray, columns: Sequence[str], schema: Rows) -> Rows:
        """Returns the rows that are drawn at these offsets into `chunk`, in a schema that can hold them."""
        with _NamingErrors(chunk.start, self.label):
            return convert(chunk.source.rows(chunk.rows_at(offsets), columns), schema)

    def _dataset(self, parts: list[LocatedBatch]) -> RowDataset | None:
        """Returns what `build` makes of the records, or None if there are no rows."""
        records = RecordList()
        for part in parts:
            records.extend_located(*part)
        if not records:
            return None
        with known_locations(records):
            dataset = self._build(records)
        if not isinstance(dataset, RowDataset) or type(dataset).__getitem__ is not RowDataset.__getitem__:
            raise TypeError(
                f"build must return one of jaxloader's datasets, not {type(dataset).__name__}. For text, return "
                "TokenDataset(tokenize(records, tokenizer), context_len, stride=context_len)."
            )
        return dataset if len(dataset) else None

    @contextlib.contextmanager
    def _warning_once(self) -> Iterator[None]:
        """Hides progress bars, and issues only the warnings that say something new."""
        messages: list[str] = []
        try:
            with recorded_warnings(quiet=True) as messages:
                yield
        finally:
            for message in messages:
                if not (kinds := _kinds_of(message)) <= self._warned:
                    self._warned |= kinds
                    warn(message)


def _kinds_of(message: str) -> set[frozenset[str]]:
    """The long words of each sentence, which stay the same when only counts, names and quotations differ."""
    sentences = _SENTENCE_END.split(_DETAILS.sub("", message))
    return {frozenset(_LONG_WORD.findall(sentence)) for sentence in sentences}


class _NamingErrors(NamedTuple):
    """Adds the chunk to the message of a `DataError`, and to the notes of any other error, which keeps its type.

    It is a class because `contextlib.contextmanager` would not let it replace a `StopIteration`.
    """

    start: ChunkStart
    label: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, Exception):
            return
        chunk = f"{self.start} of {self.label}"
        if isinstance(error, StopIteration):  # It would end the training loop as if the data had run out.
            raise RuntimeError(f"StopIteration was raised in {chunk}.") from error
        if type(error) is DataError:
            error.args = (f"In {chunk}: {error}",)
        else:
            error.add_note(f"Raised in {chunk}.")
