"""Many records at a time: every reader gives runs, and a run gives a table."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from jaxloader.errors import DataError
from jaxloader.records.fields import text_field
from jaxloader.records.locations import JsonObject, RecordLocation

Row = tuple[JsonObject | DataError, int | None, int | None]
"""A record or its error, with the `line` and `entry` of its `RecordLocation`."""


class LazyRecordBatch(Protocol):
    """Some records of a file. It pickles and stands alone, so that any process can parse it."""

    def read(self) -> "RecordBatch": ...


class RecordBatch(NamedTuple):
    """Neighbouring records of a file."""

    file: str
    records: Sequence[Any]
    """Dicts. In the place of a bad record that reading can go on after, its `DataError`."""
    lines: Sequence[int] | None
    entries: Sequence[int] | None
    """The records' numbers in the file, where no line tells them apart."""

    def read(self) -> "RecordBatch":
        return self

    def place(self, index: int) -> RecordLocation:
        line, entry = (numbers[index] if numbers else None for numbers in (self.lines, self.entries))
        return RecordLocation(self.file, line, index, entry)

    def places(self, first: int) -> Iterator[RecordLocation]:
        """The places of the records, where `first` came before this table."""
        lines, entries = (numbers or itertools.repeat(None) for numbers in (self.lines, self.entries))
        numbers = range(first, first + len(self.records))
        values = zip(itertools.repeat(self.file), lines, numbers, entries)
        return map(
            tuple.__new__, itertools.repeat(RecordLocation), values
        )  # Three times as quick as calling Place.

    def texts(self, name: str) -> list[str | DataError]:
        """What `text_field` gives for each record, or else the error of the record or its field."""
        texts = [record.get(name) if type(record) is dict else record for record in self.records]
        if set(map(type, texts)) == {str}:  # The readers have checked the strings.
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


def tables(
    file: str, blocks: Iterator[bytes], size: int, read: Callable[[Iterator[bytes]], Iterator[Row]]
) -> Iterator[RecordBatch]:
    """The rows that `read` makes of `blocks`, for a format that must be parsed from its beginning."""
    taken = 0
    rows: list[Row] = []

    def measured() -> Iterator[bytes]:
        nonlocal taken
        for block in blocks:
            taken += len(block)
            yield block

    for row in read(measured()):
        if rows and (taken >= size or (row[2] is None) != (rows[0][2] is None)):
            yield batch_of(file, rows)
            rows, taken = [], 0
        rows.append(row)
        if type(row[0]) is DataError:  # It may stop the caller, and the way to the next record may be long.
            yield batch_of(file, rows)
            rows = []
    if rows:
        yield batch_of(file, rows)
