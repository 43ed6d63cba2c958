"""Where documents came from, stored in arrays.

A stream tokenizes millions of short records. An object for each would take much memory, and would make Python's
garbage collector hold the GIL for a long time.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from jaxloader.corpus.output import Origins, describe_origin
from jaxloader.corpus.ragged import offsets
from jaxloader.records import RecordLocation

Source = tuple[str, str | None]
"""The `file` and the `unit` of an `Origins`."""


class OriginTable(Sequence[Origins]):
    """Runs of consecutive documents. A row of `runs` has an index into `sources`, a `number` and a `count`."""

    def __init__(self, sources: list[Source], runs: np.ndarray) -> None:
        self.sources, self.runs = sources, runs

    @classmethod
    def of_documents(cls, sources: list[Source], indices: Sequence[int], numbers: Sequence[int]) -> Self:
        """Makes the table from each document's index into `sources`, and its number in that source."""
        index, number = np.array(indices, np.int64), np.array(numbers, np.int64)
        starts = np.flatnonzero((np.diff(index, prepend=-1) != 0) | (np.diff(number, prepend=0) != 1))
        counts = np.diff(starts, append=len(index))
        return cls(sources, np.stack([index[starts], number[starts], counts], axis=1))

    @classmethod
    def concatenate(cls, parts: Iterable[Sequence[Origins]]) -> Self:
        """Joins tables, or other sequences of origins."""
        sources: dict[Source, int] = {}
        runs = [np.empty((0, 3), np.int64)]
        for part in parts:
            if isinstance(part, OriginTable):
                indices = np.array([sources.setdefault(key, len(sources)) for key in part.sources], np.int64)
                runs.append(np.column_stack([indices[part.runs[:, 0]], part.runs[:, 1:]]))
            else:
                rows = [(sources.setdefault(run[:2], len(sources)), *run[2:]) for run in part]
                runs.append(np.array(rows, np.int64).reshape(-1, 3))
        return cls(list(sources), np.concatenate(runs))

    def __len__(self) -> int:
        return len(self.runs)

    def __getitem__(self, run: Any) -> Any:
        index, number, count = self.runs[run].tolist()
        file, unit = self.sources[index]
        return Origins(file, unit, number, count)

    def __iter__(self) -> Iterator[Origins]:
        for index, number, count in self.runs.tolist():
            file, unit = self.sources[index]
            yield Origins(file, unit, number, count)

    def describe(self, document: int) -> str:
        """Returns the origin of one document, as `explain` shows it."""
        run = int(self._first_documents.searchsorted(document, "right")) - 1
        file, unit, number, _ = self[run]
        return describe_origin(file, unit, number + document - int(self._first_documents[run]))

    @functools.cached_property
    def _first_documents(self) -> np.ndarray:
        return offsets(self.runs[:, 2])


class RecordOrigins:
    """Collects the locations of records into an `OriginTable`."""

    def __init__(self) -> None:
        self._sources: dict[tuple[str | None, str], int] = {}
        self._indices: list[int] = []
        self._numbers: list[int] = []

    def add(self, location: RecordLocation) -> None:
        """A record's origin is its position in its file if that is known, or else its number among the records."""
        file, line, number, entry, offset = location
        if file is None:
            unit = "record"
        elif entry is not None:
            unit, number = "record", entry
        elif line is not None:
            unit, number = "line", line
        else:
            unit, number = "byte", offset or 0
        self._indices.append(self._sources.setdefault((file, unit), len(self._sources)))
        self._numbers.append(number)

    def table(self) -> OriginTable:
        # A corpus holds no absolute paths.
        sources: list[Source] = [((file or "").rpartition("/")[2], unit) for file, unit in self._sources]
        return OriginTable.of_documents(sources, self._indices, self._numbers)
