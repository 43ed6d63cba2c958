"""Where a record came from, and how a reader tells of trouble there."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self

from jaxloader.errors import DataError
from jaxloader.terminal import printable

JsonObject = dict[str, Any]
"""A record as a file holds it, or an object inside one."""
ErrorHandler = Callable[[DataError], None]
"""Is given the error of each bad record that a reader can go on after. It raises to stop the reader."""


class RecordLocation(NamedTuple):
    """A record's place, whose `str` opens a message.

    >>> print(RecordLocation("data.jsonl", 17, 16), RecordLocation(None, None, 16), sep="; ")
    data.jsonl, line 17; record 16
    """

    file: str | None
    line: int | None
    """The line, from 1, on which the record begins."""
    number: int
    """The record's number from 0, among the records as they were given."""
    entry: int | None = None
    """Its number from 0 in its file, where no line tells it from the others."""

    def __str__(self) -> str:
        parts = [] if self.file is None else [printable(self.file)]
        if self.line is not None:
            parts.append(f"line {self.line}")
        if self.entry is not None or self.line is None:
            parts.append(f"record {self.number if self.entry is None else self.entry}")
        return ", ".join(parts)


LocatedRecord = tuple[object, RecordLocation]
"""Whatever was given as a record, with its place."""


class RecordList(list[Any]):
    """A list that knows each record's file and line, also once it is shuffled, sliced or added to another.

    The places are kept here and not in the records, which JAX would not take for dicts if they were
    of a subclass.
    """

    def __init__(self, records: Iterable[object] = (), origins: Iterable[LocatedRecord] = ()) -> None:
        super().__init__(records)
        # Holding the record keeps its id from being used again.
        self._origins = {id(origin[0]): origin for origin in origins}

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return with_locations(found, self) if isinstance(index, slice) else found

    def __add__(self, other: list) -> list:
        return self.copy().__iadd__(other) if isinstance(other, list) else NotImplemented

    def __iadd__(self, other: Iterable[object]) -> Self:  # type: ignore[misc]
        self.extend(other)
        return self

    def extend(self, other: Iterable[object]) -> None:
        super().extend(other)
        if isinstance(other, RecordList):
            self._origins.update(other._origins)

    def copy(self) -> list:
        return with_locations(self, self)

    def __reduce__(self) -> tuple[object, ...]:
        return RecordList, (list(self), list(self._origins.values()))


def with_locations(records: list, source: object) -> list:
    """`records`, which were taken from `source`, with the places that it knows."""
    if not isinstance(source, RecordList):
        return records
    return RecordList(records, filter(None, map(source._origins.get, map(id, records))))


def locations_of(records: RecordList) -> Iterator[LocatedRecord]:
    """Each record with its place, numbered as the list now stands."""
    for number, record in enumerate(records):
        _, place = records._origins.get(id(record)) or (record, RecordLocation(None, None, number))
        yield record, place if place.number == number else place._replace(number=number)


def quoted(text: object) -> str:
    """A user's key or text, short and safe enough for a message."""
    text = str(text)
    return repr(text if len(text) <= 60 else text[:57] + "...")
