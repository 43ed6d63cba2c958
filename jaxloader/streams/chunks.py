"""Which records go into each chunk of a stream. docs/reference/streams.md specifies this order."""

from __future__ import annotations

import hashlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxloader.datasets.base import Fingerprint
from jaxloader.errors import DataError
from jaxloader.records import iter_records
from jaxloader.sampling.keys import Use, halves, make_key
from jaxloader.sampling.permutation import permute
from jaxloader.storage.locations import Location
from jaxloader.streams.ranges import FooterCache, LocatedBatch, RangeReader, RecordFile
from jaxloader.terminal import warn

OPEN_RANGES = 8
"""How many ranges take turns to give records when the stream is shuffled."""
RANGES_PER_BUFFER = 512
_TURNS_PER_CHUNK = 64
_LARGEST_FIRST_CHUNK = 2**18
_FETCH_THREADS = 32
_MOST_RANGES_AHEAD = 16
_MOST_FILES_AHEAD = 64
_POSITIONS_AT_ONCE = 4096

Bookmark = tuple[int, ...]
"""A place within an epoch, as the integers that a saved state holds. It is empty at the start of the epoch."""
_Turn = tuple[int, RangeReader]
"""A range's position in the epoch's order, and its reader."""


class ChunkStart(NamedTuple):
    """Everything that is needed to read one chunk, without reading the chunks before it."""

    epoch: int
    number: int
    """The chunk's number within its epoch, from 0."""
    bookmark: Bookmark

    def __str__(self) -> str:
        return f"chunk {self.number}" + (f" of epoch {self.epoch}" if self.epoch else "")


class ChunkReader(Protocol):
    """Reads the records of any chunk. It is not thread-safe."""

    def read(self, start: ChunkStart) -> tuple[list[LocatedBatch], Bookmark] | None:
        """Returns the chunk's records in parts, and the next chunk's bookmark. Returns None at the epoch's end."""

    def is_valid(self, bookmark: Bookmark) -> bool:
        """Whether a bookmark from a saved state can be one of this reader's."""

    def fingerprint(self) -> Fingerprint:
        """What decides the chunks, as far as it is known without reading them."""


class FunctionChunks:
    """The `ChunkReader` for a user's function from a chunk's number to its records."""

    def __init__(self, function: Callable[[int], Any], skip_bad: bool) -> None:
        self._function, self._on_bad = function, _warn_of_skipping if skip_bad else None

    def read(self, start: ChunkStart) -> tuple[list[LocatedBatch], Bookmark] | None:
        if (records := self._function(start.number)) is None:
            return None
        if type(records) in (list, tuple) and all(isinstance(record, str | bytes) for record in records):
            records = iter(records)  # These are raw records for `build` to parse, and not paths.
        located = list(iter_records(records, self._on_bad))
        return [LocatedBatch([record for record, _ in located], [location for _, location in located])], ()

    def is_valid(self, bookmark: Bookmark) -> bool:
        return not bookmark

    def fingerprint(self) -> Fingerprint:
        return {"inputs": "a function"}


class FileChunks:
    """The `ChunkReader` for record files.

    The files are cut into byte ranges, and each epoch puts the ranges in an order. A few ranges are open at a
    time, and take turns to give records. When one runs out, the next range in the order replaces it.

    A bookmark is the position in that order of the next range to open, followed by two numbers for each open
    range: its position, and how many records it has given.
    """

    def __init__(
        self, listing: Sequence[tuple[Location, int]], buffer: int, seed: int | None, skip_bad: bool
    ) -> None:
        """`listing` has each file with its size. With `seed=None`, the ranges are read in order, one at a time."""
        self._listing, self._buffer, self._seed, self._skip_bad = listing, buffer, seed, skip_bad
        self._order = _RangeOrder(listing, max(1, buffer // RANGES_PER_BUFFER), seed)
        self._cursor: _Cursor | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return FileChunks, (self._listing, self._buffer, self._seed, self._skip_bad)

    def read(self, start: ChunkStart) -> tuple[list[LocatedBatch], Bookmark] | None:
        # The cursor is put back only after a success, because an error leaves it in the middle of a chunk.
        cursor, self._cursor = self._cursor, None
        if cursor is None or not cursor.is_at(start):
            cursor = _Cursor(self._order, start)
        size = room = chunk_size(self._buffer, start)
        # Remote ranges are requested before their turn, but only a few while chunks are still small.
        ahead = 4 + (_MOST_RANGES_AHEAD - 4) * size // self._buffer if self._order.remote else 0
        parts: list[LocatedBatch] = []
        while room > 0 and (turn := cursor.next_turn(ahead)):
            _, reader = turn
            wanted = min(room, max(1, size // _TURNS_PER_CHUNK))
            given = reader.take(wanted, parts, self._bad_record)
            room -= given
            if given >= wanted:
                cursor.open.append(turn)
        if room == size:
            return None
        self._cursor = cursor
        return parts, cursor.bookmark()

    def is_valid(self, bookmark: Bookmark) -> bool:
        opened = bookmark[1::2]
        return not bookmark or (
            len(bookmark) % 2 == 1
            and len(opened) <= self._order.most_open
            and max(opened, default=-1) < bookmark[0] <= self._order.count
        )

    def fingerprint(self) -> Fingerprint:
        sizes = np.array([size for _, size in self._listing], "<i8")
        digest = hashlib.sha256(sizes.tobytes()).hexdigest()[:16]
        return {
            "list of file sizes": f"{digest} (files: {len(sizes)}, bytes: {sizes.sum()})",
            "buffer": self._buffer,
        }

    def _bad_record(self, error: DataError) -> None:
        if not self._skip_bad:
            error.add_note('To leave out records that cannot be read, pass on_error="skip" to stream().')
            raise error
        _warn_of_skipping(error)


class _RangeOrder:
    """The byte ranges of some files, and their order in each epoch."""

    def __init__(self, listing: Sequence[tuple[Location, int]], range_size: int, seed: int | None) -> None:
        self._footers = FooterCache()
        files = [RecordFile(location, size, self._footers) for location, size in listing]
        self._requested: set[RecordFile] = set()
        self._files, self._range_size, self._seed = files, range_size, seed
        self._first_ranges = np.cumsum([0, *(-(-file.size // range_size) for file in files)])
        self.count = int(self._first_ranges[-1])
        self.most_open = 1 if seed is None else OPEN_RANGES
        # Finding out whether a path is on a network mount takes a system call, so only the first is asked.
        self.remote = files[0].location.slow or any(file.location.remote for file in files)
        self._pool = ThreadPoolExecutor(_FETCH_THREADS, "jaxloader-fetch") if self.remote else None

    def readers_from(self, epoch: int, first: int) -> Iterator[_Turn]:
        """Yields each range from position `first` on, except those that are known to be empty."""
        for start in range(first, self.count, _POSITIONS_AT_ONCE):
            positions = range(start, min(start + _POSITIONS_AT_ONCE, self.count))
            ranges = list(self.locate(epoch, positions))
            for at, (file, offset) in enumerate(ranges):
                if file.may_have_records(offset, offset + self._range_size):
                    yield start + at, self.reader(file, offset, 0)
                    if not file.is_indexed:
                        self._index_ahead(ranges, at + 1)

    def _index_ahead(self, ranges: list[tuple[RecordFile, int]], first: int) -> None:
        """Starts to fetch the footers for the ranges from `first` on, as far as the next few row groups need them.

        Where a row group is much longer than a range, most ranges are empty, and only their file's footer shows it.
        """
        empty_per_group = max(0, self._footers.row_group_bytes // self._range_size - 1)
        for file, _ in ranges[first : first + min(OPEN_RANGES * empty_per_group, _MOST_FILES_AHEAD)]:
            if self._pool and file.size > self._range_size and file not in self._requested:
                self._requested.add(file)
                self._pool.submit(
                    file.index
                )  # If it fails, the range's own reader tries again and reports it.

    def locate(self, epoch: int, positions: Sequence[int]) -> Iterator[tuple[RecordFile, int]]:
        """Returns the file and the first byte of the range at each position."""
        numbers = np.array(positions, np.int64)
        if self._seed is not None and positions:
            key = make_key(Use.STREAM_RANGES, self._seed, *halves(np.array([epoch])))
            numbers = permute(numbers, self.count, key)
        files = np.searchsorted(self._first_ranges, numbers, "right") - 1
        offsets = (numbers - self._first_ranges[files]) * self._range_size
        return zip(map(self._files.__getitem__, files.tolist()), offsets.tolist(), strict=True)

    def reader(self, file: RecordFile, offset: int, taken: int) -> RangeReader:
        """Returns a reader for the range at `offset`, which has already given `taken` records."""
        batches = file.batches(offset, offset + self._range_size, taken)
        return RangeReader(batches, taken, self._pool)


class _Cursor:
    """The open ranges of an epoch. It is kept between chunks, so that reading goes on where it stopped."""

    def __init__(self, order: _RangeOrder, start: ChunkStart) -> None:
        self._order, self._epoch = order, start.epoch
        self._position, *rest = start.bookmark or (0,)
        positions, counts = rest[::2], rest[1::2]
        ranges = zip(positions, order.locate(start.epoch, positions), counts, strict=True)
        self.open = deque((at, order.reader(file, offset, taken)) for at, (file, offset), taken in ranges)
        self._upcoming: deque[_Turn] = deque()
        self._later = order.readers_from(start.epoch, self._position)

    def bookmark(self) -> Bookmark:
        return (self._position, *(number for at, reader in self.open for number in (at, reader.taken)))

    def is_at(self, start: ChunkStart) -> bool:
        return self._epoch == start.epoch and self.bookmark() == start.bookmark

    def next_turn(self, ahead: int) -> _Turn | None:
        """Removes and returns the range whose turn it is: a new one if there is room, or else the first in line.

        Readers are made for up to `ahead` ranges that come later.
        """
        if (vacant := self._order.most_open - len(self.open)) > 0:
            wanted = max(vacant, ahead) if ahead else 1
            self._upcoming.extend(itertools.islice(self._later, max(0, wanted - len(self._upcoming))))
            if self._upcoming:
                self._position = self._upcoming[0][0] + 1
                return self._upcoming.popleft()
            self._position = self._order.count
        return self.open.popleft() if self.open else None


def chunk_size(buffer: int, start: ChunkStart) -> int:
    """How many bytes of values the chunk should hold.

    The first chunk is small, so that training starts soon. Chunks then grow by a quarter each: the next one must
    be built in the time that the trainer spends on the current one, and doubling would make it wait.
    """
    if start.epoch:
        return buffer
    size = max(1, min(buffer // 32, _LARGEST_FIRST_CHUNK))
    for _ in range(start.number):
        if (size := size + -(-size // 4)) >= buffer:
            return buffer
    return size


def _warn_of_skipping(error: DataError) -> None:
    warn(f"The stream skips records that cannot be read. The first is this one:\n{error}")
