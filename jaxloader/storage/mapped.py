"""Windows gathered from mapped files and arrays: the fast path."""

import mmap
import threading
import weakref
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from jaxloader.storage import memory
from jaxloader.storage.files import Extent, LocalFile, MemoryFile
from jaxloader.storage.paging import Paging
from jaxloader.storage.watch import Watch

MOST_MAPS = 32_000
"""For all corpora of a process together: half of what Linux allows."""

_UNMAPPED = -1
_FIRST = np.zeros(1, np.int64)
_live: "weakref.WeakSet[MappedReader]" = weakref.WeakSet()
_live_lock = threading.Lock()


def mapped_reader(extents: Sequence[Extent], bounds: np.ndarray) -> "MappedReader | None":
    """A reader of the local files, unless they are too many, or so large that page tables would grow and grow."""
    sizes = [extent.file.size for extent in extents if isinstance(extent.file, LocalFile)]
    with _live_lock:
        if sum(sizes) > memory.memory_size() or len(sizes) + sum(r.maps for r in _live) > MOST_MAPS:
            return None
        reader = MappedReader(extents, bounds)
        _live.add(reader)
    return reader


class MappedReader:
    """Reads windows of `extents`, laid end to end at `bounds`. A file is mapped when it is first touched."""

    def __init__(self, extents: Sequence[Extent], bounds: np.ndarray) -> None:
        self._extents, self._bounds = extents, bounds
        self._mapped = np.array([isinstance(extent.file, LocalFile) for extent in extents])
        self.maps = int(self._mapped.sum())
        self._dtypes = list(dict.fromkeys(extent.dtype for extent in extents))
        self._kinds = np.array([self._dtypes.index(extent.dtype) for extent in extents])
        self._sizes = np.array([extent.dtype.itemsize for extent in extents])
        self._arrays: dict[int, np.ndarray] = {}
        self._bytes: dict[int, memoryview] = {}
        self._origins = np.zeros(len(extents), np.int64)  # Position p is at address origin + p * size.
        self._advice = np.full(len(extents), _UNMAPPED, np.int8)
        self._watch = Watch([extent.file for extent in extents])
        self._paging = Paging(int((np.diff(bounds) * self._sizes)[self._mapped].sum()))
        self._lock = threading.Lock()

    def windows(self, starts: np.ndarray, width: int, dtype: np.dtype) -> np.ndarray:
        """The `width` numbers from each of `starts`, which are at least one and lie in range."""
        crossings: list[list[int]]
        if len(self._extents) == 1:
            # Each NumPy call may hand over the GIL, so the commonest case makes as few as it can.
            self._extents[0].file.check()
            files, touched, crossings = None, _FIRST, []
        else:
            files, touched, crossings = self._locate(starts, width)
            self._watch.check(touched)

        scattered = not _in_order(starts, width)
        self._prepare(touched, read_ahead=self._paging.read_ahead or not scattered)
        if scattered:
            self._paging.before(
                len(starts), lambda few: memory.rows_at(self._addresses(starts, files, few), 1)
            )
            if self._paging.cold:
                self._prepare(touched, read_ahead=False)
                self._order_pages(starts, width, np.zeros_like(starts) if files is None else files)

        faults = memory.major_faults()
        if files is None:
            rows = memory.rows_of(self._arrays[0], starts, width).astype(dtype, copy=False)
        else:
            rows = self._gather(starts, width, dtype, files, [crossing[0] for crossing in crossings])
            self._patch(rows, crossings)
        if scattered:
            self._paging.after(memory.major_faults() - faults)
        return rows

    def _locate(self, starts: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray, list[list[int]]]:
        """Each row's first file, all files touched, and the rows that cross files.

        A crossing is a row, its first and last file, and its place in the first.
        """
        stops = self._bounds[1:]
        files = stops.searchsorted(starts, "right")
        marks = np.zeros(len(stops), bool)
        marks[files] = True
        crossings = []
        if len(rows := np.flatnonzero(starts + width > stops[files])):
            firsts, lasts = files[rows], stops.searchsorted(starts[rows] + width)
            crossings = np.array([rows, firsts, lasts, starts[rows] - self._bounds[firsts]]).T.tolist()
            marks[lasts] = True
            for _, first, last, _ in crossings:
                if last > first + 1:
                    marks[first:last] = True
        return files, np.flatnonzero(marks), crossings

    def _prepare(self, touched: np.ndarray, *, read_ahead: bool) -> None:
        advice = mmap.MADV_NORMAL if read_ahead else mmap.MADV_RANDOM
        for number in touched[self._advice[touched] != advice].tolist():
            with self._lock:
                if number not in self._arrays:
                    self._map(number)
                file, offset, _, _ = self._extents[number]
                if self._mapped[number]:
                    memory.advise(self._arrays[number].ctypes.data - offset, file.size, advice)
                self._advice[number] = advice

    def _map(self, number: int) -> None:
        file, offset, length, dtype = self._extents[number]
        content = memory.map_file(file) if isinstance(file, LocalFile) else cast(MemoryFile, file).array
        array = np.ndarray((length,), dtype, content, offset)
        self._origins[number] = array.ctypes.data - int(self._bounds[number]) * dtype.itemsize
        self._bytes[number], self._arrays[number] = array.view(np.uint8).data, array

    def _addresses(
        self, starts: np.ndarray, files: np.ndarray | None, rows: slice = slice(None)
    ) -> np.ndarray:
        numbers = 0 if files is None else files[rows]
        return self._origins[numbers] + starts[rows] * self._sizes[numbers if len(self._dtypes) > 1 else 0]

    def _order_pages(self, starts: np.ndarray, width: int, files: np.ndarray) -> None:
        """Has the disk fetch the rows side by side, where page faults would fetch them in turn."""
        starts, files = starts[self._mapped[files]], files[self._mapped[files]]
        sizes = np.minimum(width, self._bounds[files + 1] - starts) * self._sizes[files]
        for address, size in zip(self._addresses(starts, files).tolist(), sizes.tolist(), strict=True):
            memory.advise(address, size, mmap.MADV_WILLNEED)

    def _gather(
        self, starts: np.ndarray, width: int, dtype: np.dtype, files: np.ndarray, crossing: list[int]
    ) -> np.ndarray:
        """One copy for all files of a dtype. The rows that cross files come out blank."""
        addresses = self._addresses(starts, files)
        if crossing:
            blank = np.zeros(width, np.int64)
            addresses[crossing] = blank.ctypes.data
        if len(self._dtypes) == 1:
            stored = self._dtypes[0]
            return memory.rows_at(addresses, width * stored.itemsize).view(stored).astype(dtype, copy=False)
        rows = np.empty((len(starts), width), dtype)
        for kind, stored in enumerate(self._dtypes):
            if len(chosen := np.flatnonzero(self._kinds[files] == kind)):
                rows[chosen] = memory.rows_at(addresses[chosen], width * stored.itemsize).view(stored)
        return rows

    def _patch(self, rows: np.ndarray, crossings: list[list[int]]) -> None:
        """Fills in the rows that cross files."""
        # Where no conversion is needed, memoryviews copy for less than arrays do, and keep the GIL.
        plain = self._dtypes == [rows.dtype]
        target: Any = rows.reshape(-1).view(np.uint8).data if plain else rows.reshape(-1)
        sources, unit = (self._bytes, rows.itemsize) if plain else (self._arrays, 1)
        width = rows.shape[1] * unit
        for row, first, last, offset in crossings:
            at, stop, offset = row * width, (row + 1) * width, offset * unit
            for number in range(first, last + 1):
                piece = sources[number][offset : offset + stop - at]
                target[at : at + len(piece)] = piece
                at, offset = at + len(piece), 0


def _in_order(starts: np.ndarray, width: int) -> bool:
    """Whether the rows seem to run through one stretch, judging by three of them."""
    count = len(starts)
    if count < 3:
        return width >= 1 << 15
    first, middle, last = starts.item(0), starts.item(count // 2), starts.item(-1)
    return first <= middle <= last <= first + 4 * count * width
