"""Where each record came from, for error messages and for `explain`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

from jaxloader.errors import DataError
from jaxloader.terminal import printable

JsonObject = dict[str, Any]
"""A record as a file stores it, or an object inside a record."""
ErrorHandler = Callable[[DataError], None]
"""Receives the error of each bad record that a reader can skip. It may raise to stop the reader."""


class RecordLocation(NamedTuple):
    """The position of a record. Its `str` is the start of an error message.

    >>> print(RecordLocation("data.jsonl", 17, 16), RecordLocation(None, None, 16), sep="; ")
    data.jsonl, line 17; record 16
    """

    file: str | None
    line: int | None
    """The line on which the record starts, counted from 1."""
    number: int
    """The record's index among all the records that the user gave."""
    entry: int | None = None
    """The record's index in its file. It is set only where a line number cannot identify the record."""
    offset: int | None = None
    """The byte at which the record starts. It is set only if the file was read from the middle."""

    def __str__(self) -> str:
        parts = [] if self.file is None else [printable(self.file)]
        if self.line is not None:
            parts.append(f"line {self.line}")
        if self.offset is not None:
            parts.append(f"byte {self.offset}")
        elif self.entry is not None or self.line is None:
            parts.append(f"record {self.number if self.entry is None else self.entry}")
        return ", ".join(parts)

    @property
    def origin(self) -> str | None:
        """The short form that `explain` shows, or None for a record that is not from a file.

        >>> RecordLocation("data/web.jsonl", 17, 0).origin, RecordLocation("a.parquet", None, 0, 5).origin
        ('web.jsonl:17', 'a.parquet, record 5')
        """
        if self.file is None:
            return None
        name = os.path.basename(self.file)
        if self.line is not None and self.entry is None:
            return f"{name}:{self.line}"
        return str(self._replace(file=name))


LocatedRecord = tuple[object, RecordLocation]
"""A value that the user gave as a record, and its location."""


class RecordList(list[Any]):
    """A list that remembers each record's location, even after it is shuffled, sliced or concatenated.

    The locations are stored in the list and not in the records, because JAX does not treat a subclass of
    `dict` as a dict.
    """

    def __init__(self, records: Iterable[object] = (), origins: Iterable[LocatedRecord] = ()) -> None:
        super().__init__(records)
        self._located: list[object] = []
        """The records that have a location. They are kept alive, so that Python cannot reuse their ids."""
        self._locations: dict[int, tuple] = {}
        """Plain tuples by id. The garbage collector would track each `RecordLocation`, and pause for a million."""
        for record, location in origins:
            self._located.append(record)
            self._locations[id(record)] = tuple(location)

    def extend_located(self, records: Sequence[object], locations: Iterable[tuple]) -> None:
        """Appends records, given the fields of each one's `RecordLocation`."""
        super().extend(records)
        self._located += records
        self._locations.update(zip(map(id, records), map(tuple, locations), strict=True))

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
            self._located += other._located
            self._locations.update(other._locations)

    def copy(self) -> list:
        return with_locations(self, self)

    def __reduce__(self) -> tuple[object, ...]:
        return RecordList, (list(self), self._origins_of(self._located))

    def _origins_of(self, records: Iterable[object]) -> list[LocatedRecord]:
        known = self._locations
        return [(record, RecordLocation(*known[id(record)])) for record in records if id(record) in known]


_known: ContextVar[RecordList | None] = ContextVar("known_locations", default=None)


@contextlib.contextmanager
def known_locations(records: RecordList) -> Iterator[None]:
    """Lets the objects in `records` keep their locations in any other iterable, such as a filtered list."""
    token = _known.set(records)
    try:
        yield
    finally:
        _known.reset(token)


def with_locations(records: list, source: object) -> list:
    """Returns `records`, which were taken from `source`, with the locations that `source` remembers."""
    if not isinstance(source, RecordList):
        return records
    return RecordList(records, source._origins_of(records))


def locations_of(records: Iterable[object]) -> Iterator[LocatedRecord]:
    """Pairs records in memory with their locations, and numbers them in their present order."""
    source = records if isinstance(records, RecordList) else _known.get()
    return _numbered(records, RecordList() if source is None else source)


def _numbered(records: Iterable[object], source: RecordList) -> Iterator[LocatedRecord]:
    known = source._locations
    new = tuple.__new__  # This runs for every record, and is three times as fast as calling RecordLocation.
    for number, record in enumerate(records):
        if (location := known.get(id(record))) is None:
            yield record, new(RecordLocation, (None, None, number, None, None))
        else:
            file, line, _, entry, offset = location
            yield record, new(RecordLocation, (file, line, number, entry, offset))


def quoted(text: object) -> str:
    """Shortens and escapes a user's key or text for a message."""
    text = str(text)
    return repr(text if len(text) <= 60 else text[:57] + "...")
