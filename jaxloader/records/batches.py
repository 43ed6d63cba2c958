"""Batches of records. Every reader yields lazy batches, and reading one gives a `RecordBatch`."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from jaxloader.errors import DataError
from jaxloader.records.fields import text_field
from jaxloader.records.locations import ErrorHandler, JsonObject, LocatedRecord, RecordLocation

Row = tuple[JsonObject | DataError, int | None, int | None]
"""A record or its error, with the `line` and the `entry` of its `RecordLocation`."""


class LazyRecordBatch(Protocol):
    """Consecutive records of a file, which may not be parsed yet. It pickles, so any process can read it."""

    def read(self) -> "RecordBatch": ...


class RecordBatch(NamedTuple):
    """Consecutive parsed records of a file."""

    file: str
    records: Sequence[Any]
    """The records, as dicts. A bad record that can be skipped is replaced by its `DataError`."""
    lines: Sequence[int] | None
    entries: Sequence[int] | None
    """The records' indices in the file, where line numbers cannot identify them."""

    def read(self) -> "RecordBatch":
        return self

    def place(self, index: int) -> RecordLocation:
        """Returns the location of one record."""
        line, entry = (numbers[index] if numbers else None for numbers in (self.lines, self.entries))
        return RecordLocation(self.file, line, index, entry)

    def places(self, first: int) -> Iterator[RecordLocation]:
        """Returns the locations of all records, numbered from `first`."""
        lines, entries = (numbers or itertools.repeat(None) for numbers in (self.lines, self.entries))
        numbers = range(first, first + len(self.records))
        values = zip(itertools.repeat(self.file), lines, numbers, entries, itertools.repeat(None))
        # This is three times as fast as calling RecordLocation.
        return map(tuple.__new__, itertools.repeat(RecordLocation), values)

    def texts(self, name: str) -> list[str | DataError]:
        """Returns the field `name` of each record as text, or the error of that record or field."""
        texts = [record.get(name) if type(record) is dict else record for record in self.records]
        if set(map(type, texts)) == {str}:  # The readers have already validated the strings.
            return texts  # type: ignore[return-value]
        return [
            text if isinstance(text, str | DataError) else self._text(index, name)
            for index, text in enumerate(texts)
        ]

    def _text(self, index: int, name: str) -> str | DataError:
        try:
            return text_field(self.records[index], self.place(index), name)
        except DataError as error:
            error.add_note("--field (field= in Python) chooses the field that holds the text.")
            return error


def batch_of(file: str, rows: list[Row]) -> RecordBatch:
    records, lines, entries = zip(*rows, strict=True)
    return RecordBatch(file, records, None if None in lines else lines, None if None in entries else entries)


def parsed_batches(
    file: str, blocks: Iterator[bytes], size: int, parse: Callable[[Iterator[bytes]], Iterator[Row]]
) -> Iterator[RecordBatch]:
    """Parses a format that must be read from its start, and groups its rows by about `size` bytes."""
    consumed = 0
    rows: list[Row] = []

    def counted_blocks() -> Iterator[bytes]:
        nonlocal consumed
        for block in blocks:
            consumed += len(block)
            yield block

    for row in parse(counted_blocks()):
        record, _, entry = row
        # Either all rows of a batch have an `entry`, or none has.
        if rows and (consumed >= size or (entry is None) != (rows[0][2] is None)):
            yield batch_of(file, rows)
            rows, consumed = [], 0
        rows.append(row)
        # Report an error at once: the caller may stop there, and the next record may be far away.
        if type(record) is DataError:
            yield batch_of(file, rows)
            rows = []
    if rows:
        yield batch_of(file, rows)


def flatten_batches(
    batches: Iterable[LazyRecordBatch], on_bad: ErrorHandler | None
) -> Iterator[LocatedRecord]:
    """Yields each record with its location.

    A bad record raises its error. If `on_bad` is given, the error is passed to it instead, and the record
    still counts in the numbering.
    """
    count = 0
    for lazy_batch in batches:
        batch = lazy_batch.read()
        for pair in zip(batch.records, batch.places(count), strict=True):
            if type(pair[0]) is dict:
                yield pair
            elif on_bad:
                on_bad(pair[0])
            else:
                raise pair[0]
        count += len(batch.records)
