"""The records that belong to a byte range of a file.

A line of JSON Lines or a Parquet row group belongs to the range where it starts. Any other file can only be
read from the front, so all its records belong to its first range.
"""

from __future__ import annotations

import codecs
import contextlib
import enum
import io
import itertools
import re
import threading
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from typing import IO, Any, NamedTuple, cast

import numpy as np

from jaxloader.errors import DataError
from jaxloader.records import (
    RecordBatch,
    RecordLocation,
    parquet_reader,
    read_batches,
    read_content,
)
from jaxloader.records.jsonl_reader import JsonLinesBatch
from jaxloader.records.locations import ErrorHandler
from jaxloader.storage.files import File, FileStream
from jaxloader.storage.locations import Location
from jaxloader.streams.shutdown import delaying_exit
from jaxloader.streams.sizes import record_sizes
from jaxloader.terminal import recorded_warnings, warn

_BATCH_BYTES = 2**17
_HEAD_BYTES = 2**14
_LONGEST_FIRST_LINE = 2**20
_READ_BYTES = 2**20
_LARGEST_PRELOAD = 2**23
_FOOTER_BYTES_KEPT = 2**24

_SEQUENTIAL_NAME = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz|csv|tsv)$", re.IGNORECASE)
_JSON_LINES_HEAD = re.compile(rb"\{[^\n]*\}[ \t\r]*\n\s*\{")
_RECORD_START = b"\n{"


class Layout(enum.Enum):
    """How a file's records are divided among its ranges."""

    JSON_LINES = enum.auto()
    PARQUET = enum.auto()
    SEQUENTIAL = enum.auto()


class LocatedBatch(NamedTuple):
    """Neighbouring records of a file, with a `DataError` in place of each one that cannot be read."""

    records: Sequence[Any]
    locations: Sequence[tuple]
    """The fields of each record's `RecordLocation`, as a plain tuple, which the garbage collector does not track."""


class FooterCache:
    """The parsed footers of the Parquet files that were used last. Thread-safe.

    A footer can take megabytes, so those of thousands of files cannot all be kept.
    """

    def __init__(self) -> None:
        self._footers: OrderedDict[Location, Any] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()
        self.row_group_bytes = 0
        """The mean size of a row group in the file that was indexed last."""

    def open(self, location: Location, stream: FileStream) -> Any:
        """Returns a `pyarrow.parquet.ParquetFile` that reads from `stream`."""
        table = parquet_reader.open_parquet(
            cast(IO[bytes], stream), str(location), self._footers.get(location)
        )
        with self._lock:
            if self._footers.pop(location, None) is None:
                self._bytes += table.metadata.serialized_size
            self._footers[location] = table.metadata
            while self._bytes > _FOOTER_BYTES_KEPT and len(self._footers) > 1:
                self._bytes -= self._footers.popitem(last=False)[1].serialized_size
        return table


class RecordFile:
    """A listed file, which is not opened until one of its ranges is read. Thread-safe."""

    def __init__(self, location: Location, size: int, footers: FooterCache) -> None:
        self.location, self.size, self._footers = location, size, footers
        # Going by the name saves opening thousands of files only to find that a range is not their first.
        self._layout = Layout.SEQUENTIAL if _SEQUENTIAL_NAME.search(location.name) else None
        self._file: File | None = None
        self._group_starts: Sequence[int] = ()
        self._first_rows: Sequence[int] = ()
        self._lock = threading.Lock()

    @property
    def is_indexed(self) -> bool:
        """Whether it is known how the records are divided among the ranges."""
        return self._layout is not None

    def may_have_records(self, start: int, stop: int) -> bool:
        """False if what has been read of the file so far shows that the range is empty."""
        if self._layout is Layout.PARQUET:
            return bool(self._row_groups(start, stop))
        return self._layout is not Layout.SEQUENTIAL or start == 0

    def batches(self, start: int, stop: int, skip: int) -> Iterator[LocatedBatch]:
        """Yields the records of the range from byte `start` to byte `stop`, without the first `skip`."""
        is_whole_file = start == 0 and stop >= self.size
        layout = Layout.SEQUENTIAL if is_whole_file else self.index()
        if layout is Layout.PARQUET:
            yield from self._parquet_batches(self._row_groups(start, stop), skip)
        elif layout is Layout.JSON_LINES:
            yield from _without_first(skip, self._json_lines_batches(start, stop))
        elif start == 0:
            yield from _without_first(skip, self._sequential_batches())

    def _opened(self) -> File:
        if self._file is None:
            file = self.location.file()
            if file.size != self.size:
                raise DataError(
                    f"{self.location} had {self.size:,} bytes when the stream listed it, and now has "
                    f"{file.size:,}. Restore the file, or make a new stream and start a new run."
                )
            self._file = file
        return self._file

    def index(self) -> Layout:
        """Finds the file's layout, and where its row groups start."""
        with self._lock:
            if self._layout is None and self.location.name.endswith(".parquet"):
                with contextlib.suppress(DataError):  # Trying the footer first saves a request for the head.
                    self._index_row_groups()
            if self._layout is None:
                head = self._opened().read(0, _HEAD_BYTES)
                if head.startswith(parquet_reader.MAGIC):
                    self._index_row_groups()
                else:
                    self._layout = Layout.JSON_LINES if self._is_json_lines(head) else Layout.SEQUENTIAL
            return cast(Layout, self._layout)

    def _sequential_batches(self) -> Iterator[LocatedBatch]:
        with io.BufferedReader(FileStream(self._opened()), min(self.size, _READ_BYTES)) as stream:
            for batch in read_batches(read_content(stream, str(self.location)), size=_BATCH_BYTES):
                yield _batch_of(batch.read())

    # JSON Lines

    def _is_json_lines(self, head: bytes) -> bool:
        """Whether the file starts as UTF-8 text with an object on its first line and another after it."""
        try:
            codecs.getincrementaldecoder("utf-8")().decode(head)
        except UnicodeDecodeError:
            return False
        while head.removeprefix(codecs.BOM_UTF8).startswith(b"{"):
            if _JSON_LINES_HEAD.match(head.removeprefix(codecs.BOM_UTF8)):
                return True
            if len(head) >= min(self.size, _LONGEST_FIRST_LINE) or b"\n" in head.rstrip():
                break
            head += self._opened().read(len(head), 3 * len(head))
        return False

    def _json_lines_batches(self, start: int, stop: int) -> Iterator[LocatedBatch]:
        offset, data = self._lines_in(start, stop)
        if not data:
            return
        if start == 0:
            yield _batch_of(
                JsonLinesBatch(str(self.location), data.removeprefix(codecs.BOM_UTF8), 1, ()).read()
            )
            return
        # The lines before this range have not been counted, so records are known by their byte offsets.
        name = str(self.location)
        table = JsonLinesBatch(f"{name} (counting lines from byte {offset})", data, 1, ()).read()
        line_starts = list(itertools.accumulate(map(len, data.splitlines(True)), initial=offset))
        locations = [(name, None, 0, None, line_starts[line - 1]) for line in table.lines or ()]
        records = list(table.records)
        for index in [index for index, record in enumerate(records) if type(record) is DataError]:
            problem = str(records[index]).removeprefix(str(table.place(index)))
            records[index] = DataError(f"{RecordLocation(*locations[index])}{problem}")
            records[index].add_note(
                f"The file was read from the middle, so its lines are counted from byte {offset}."
            )
        yield LocatedBatch(records, locations)

    def _lines_in(self, start: int, stop: int) -> tuple[int, bytes]:
        """Returns the offset and the bytes of the records that start in the range."""
        file, base = self._opened(), max(0, start - 1)
        margin = max(2**10, (stop - start) // 8)  # It usually holds the rest of the last record.
        data = file.read(base, stop + margin - base)
        first = data.find(_RECORD_START, 0, stop - base) + 1 if start else 0
        if start and not first:
            return start, b""
        searched = stop - 1 - base
        while (last := data.find(_RECORD_START, searched)) < 0 and base + len(data) < self.size:
            searched, margin = len(data) - 1, 4 * margin
            data += file.read(base + len(data), margin)
        return base + first, data[first : last + 1 or None]

    # Parquet

    def _index_row_groups(self) -> None:
        with parquet_reader.parquet_errors(str(self.location)):
            footer = self._footers.open(self.location, FileStream(self._opened())).metadata
            groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
            starts = [group.column(0).data_page_offset if group.num_columns else 0 for group in groups]
        # An empty group may state any offset. Each group must still belong to one range, in the file's order.
        self._group_starts = np.maximum.accumulate(np.clip(starts, 0, self.size - 1)).astype(np.int64).data
        self._first_rows = np.cumsum([0, *(group.num_rows for group in groups)]).data
        self._footers.row_group_bytes = self.size // max(1, len(groups))
        self._layout = Layout.PARQUET

    def _row_groups(self, start: int, stop: int) -> range:
        return range(bisect_left(self._group_starts, start), bisect_left(self._group_starts, stop))

    def _parquet_batches(self, groups: range, skip: int) -> Iterator[LocatedBatch]:
        name, next_row = str(self.location), self._first_rows[groups.start] + skip
        for index in groups:
            if self._first_rows[index + 1] <= next_row:
                continue
            stream = _PreloadingStream(self._opened())
            table = self._footers.open(self.location, stream)
            if self._opened().remote:
                stream.preload(*_byte_span(table.metadata.row_group(index)))
            first_row = self._first_rows[index]
            for batch in parquet_reader.row_group_batches(table, name, index, first_row, (), _BATCH_BYTES):
                # Rows that were given before are dropped here, before they become Python objects.
                if (dropped := max(0, next_row - batch.first)) < len(batch.rows):
                    rest = batch._replace(rows=batch.rows.slice(dropped), first=batch.first + dropped)
                    yield _batch_of(rest.read())


class _PreloadingStream(FileStream):
    """A file as a stream, part of which can be fetched in one request. Arrow would make one for each column."""

    _start, _data = 0, memoryview(b"")

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._read_range = file.read

    def preload(self, start: int, stop: int) -> None:
        if 0 <= start < stop <= start + _LARGEST_PRELOAD:
            self._start, self._data = start, memoryview(self._read_range(start, stop - start))

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        offset, count = self.tell() - self._start, len(buffer)
        if not 0 <= offset <= len(self._data) - count:
            return super().readinto(buffer)
        memoryview(buffer).cast("B")[:] = self._data[offset : offset + count]
        self.seek(count, io.SEEK_CUR)
        return count


class RangeReader:
    """Takes the records of one range, a few at a time."""

    def __init__(self, batches: Iterator[LocatedBatch], taken: int, pool: Executor | None) -> None:
        """With a `pool`, each batch is fetched there before it is needed."""
        self.taken = taken
        """How many of the range's records have been taken, bad ones included."""
        self._batches, self._pool = batches, pool
        self._batch, self._index = LocatedBatch((), ()), 0
        self._size_before = [0]
        """The total size of the batch's records before each index."""
        self._fetched = pool.submit(_next_batch, batches) if pool else None

    def take(self, wanted: int, parts: list[LocatedBatch], on_bad: ErrorHandler) -> int:
        """Appends records to `parts` until their size reaches `wanted` or the range ends. Returns that size."""
        given = 0
        while given < wanted and (self._index < len(self._batch.records) or self._advance()):
            (records, locations), sizes, start = self._batch, self._size_before, self._index
            stop = min(bisect_left(sizes, sizes[start] + wanted - given), len(records))
            parts.append(_good_records(records[start:stop], locations[start:stop], on_bad))
            given += sizes[stop] - sizes[start]
            self._index, self.taken = stop, self.taken + stop - start
        return given

    def _advance(self) -> bool:
        """Moves to the next batch, and returns whether there is one."""
        batch, messages = self._fetched.result() if self._fetched else _next_batch(self._batches)
        for message in messages:
            warn(message)
        if batch is None:
            return False
        if self._pool:
            self._fetched = self._pool.submit(_next_batch, self._batches)
        self._batch, self._index = batch, 0
        self._size_before = [0, *itertools.accumulate(record_sizes(batch.records))]
        return True


def _next_batch(batches: Iterator[LocatedBatch]) -> tuple[LocatedBatch | None, list[str]]:
    """The warnings come with the batch, so that they are issued by the thread that builds the chunk."""
    with delaying_exit(), recorded_warnings(quiet=True) as messages:
        return next(batches, None), messages


def _batch_of(table: RecordBatch) -> LocatedBatch:
    return LocatedBatch(table.records, list(map(tuple, table.places(0))))


def _without_first(count: int, batches: Iterator[LocatedBatch]) -> Iterator[LocatedBatch]:
    for records, locations in batches:
        if count < len(records):
            yield LocatedBatch(records[count:], locations[count:])
        count = max(0, count - len(records))


def _good_records(records: Sequence[Any], locations: Sequence[tuple], on_bad: ErrorHandler) -> LocatedBatch:
    if DataError not in map(type, records):
        return LocatedBatch(records, locations)
    for record in records:
        if type(record) is DataError:
            on_bad(record)
    good = [index for index, record in enumerate(records) if type(record) is not DataError]
    return LocatedBatch([records[index] for index in good], [locations[index] for index in good])


def _byte_span(group: Any) -> tuple[int, int]:
    """The first byte of a Parquet row group, and the byte after its last."""
    columns = [group.column(index) for index in range(group.num_columns)]
    starts = [column.dictionary_page_offset or column.data_page_offset for column in columns]
    stops = [start + column.total_compressed_size for start, column in zip(starts, columns, strict=True)]
    return min(starts, default=0), max(stops, default=0)
