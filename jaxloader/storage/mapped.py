"""The fast path for local data: windows are copied from memory-mapped files and from arrays in memory."""

import mmap
import os
import resource
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from jaxloader.storage import address_space
from jaxloader.storage.address_space import MAX_ITEM_BYTES, MAX_ROWS_WITH_GIL, MIN_ROWS_TO_PRELOAD, ArrayGroup
from jaxloader.storage.files import Extent, File, LocalFile, MemoryFile

MOST_MAPS = 32_000
"""The limit for all corpora of a process together. It is half of what Linux allows."""
SMALL_CORPUS_BYTES = 64 << 20
"""Up to this size, the kernel's read-ahead quickly loads everything, so we leave paging to it."""
ALWAYS_CHECKED_FILES = 16
"""If a read touches at most this many files, each of them is checked for changes every time."""
CHECKS_PER_SECOND = 1000

_UNMAPPED = -1
_FIRST_FILE = np.zeros(1, np.int64)
_COLD_SAMPLE, _WARM_SAMPLE = 32, 8  # The number of rows that are sampled for page faults.
_RESAMPLE_SECONDS = 0.05

_readers: "weakref.WeakSet[MappedReader]" = weakref.WeakSet()
_readers_lock = threading.Lock()


def mapped_reader(extents: Sequence[Extent], bounds: np.ndarray) -> "MappedReader | None":
    """Returns a reader, or None if the files are too many or larger than memory.

    Random reads of a map that is larger than memory make the process's page tables grow without limit.
    """
    sizes = [extent.file.size for extent in extents if _is_mappable(extent.file)]
    with _readers_lock:
        if sum(sizes) > memory_size() or len(sizes) + sum(reader.maps for reader in _readers) > MOST_MAPS:
            return None
        reader = MappedReader(extents, bounds)
        _readers.add(reader)
    return reader


def gather_windows(array: np.ndarray, starts: np.ndarray, width: int) -> np.ndarray:
    """Returns a new array of the `width` items from each of `starts` in the contiguous `array`."""
    count, size = len(array) - width + 1, array.itemsize
    if len(starts) >= MIN_ROWS_TO_PRELOAD:
        array[starts]
    if len(starts) > MAX_ROWS_WITH_GIL and width * size <= MAX_ITEM_BYTES:
        # NumPy copies faster when a whole row is one item.
        items = np.ndarray((count,), f"V{width * size}", array, 0, (size,))
        return items[starts].view(array.dtype).reshape(len(starts), width)
    return np.ndarray((count, width), array.dtype, array, 0, (size, size))[starts]


class _Crossings(NamedTuple):
    """The rows that span several files, as parallel lists."""

    rows: Sequence[int] = ()
    first_files: Sequence[int] = ()
    last_files: Sequence[int] = ()
    offsets: Sequence[int] = ()
    """Where each row starts in its first file."""


class MappedReader:
    """Reads windows of `extents`, which start at the positions `bounds`. A file is mapped on first use."""

    def __init__(self, extents: Sequence[Extent], bounds: np.ndarray) -> None:
        self._extents, self._bounds = extents, bounds
        self._is_mapped = np.array([_is_mappable(extent.file) for extent in extents])
        self.maps = int(self._is_mapped.sum())
        self._dtypes = list(dict.fromkeys(extent.dtype for extent in extents))
        self._dtype_numbers = np.array([self._dtypes.index(extent.dtype) for extent in extents])
        item_sizes = [extent.dtype.itemsize for extent in extents]
        self._group = ArrayGroup(item_sizes)
        self._bytes: dict[int, memoryview] = {}
        self._advice = np.full(len(extents), _UNMAPPED, np.int8)
        self._checker = ChangeChecker([extent.file for extent in extents])
        self._paging = PagingPolicy(int((np.diff(bounds) * item_sizes)[self._is_mapped].sum()))
        self._lock = threading.Lock()

    def windows(self, starts: np.ndarray, width: int, dtype: np.dtype) -> np.ndarray:
        """Returns the `width` numbers from each of `starts`. There must be a start, and all must be in range."""
        if len(self._extents) == 1:
            # Any NumPy call may release the GIL, so the most common case makes as few calls as it can.
            self._extents[0].file.check()
            files, touched = None, _FIRST_FILE
        else:
            files, touched, crossings = self._find_files(starts, width)
            self._checker.check(touched)

        scattered = not _is_sequential(starts, width)
        self._map_and_advise(touched, read_ahead=self._paging.read_ahead or not scattered)
        if scattered:
            self._paging.sample(len(starts), lambda few: self._touch(starts, files, few))
            if self._paging.cold:
                self._map_and_advise(touched, read_ahead=False)
                self._prefetch(starts, width, np.zeros_like(starts) if files is None else files)

        faults = major_faults()
        if files is None:
            rows = gather_windows(self._group.arrays[0], starts, width).astype(dtype, copy=False)
        else:
            rows = self._gather(starts, width, dtype, files, crossings.rows)
            self._fill_crossings(rows, crossings)
        if scattered:
            self._paging.record_faults(major_faults() - faults)
        return rows

    def _find_files(self, starts: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray, _Crossings]:
        """Returns the first file of each row, all the files that the rows touch, and the rows that span files."""
        stops = self._bounds[1:]
        files = stops.searchsorted(starts, "right")
        is_touched = np.zeros(len(stops), bool)
        is_touched[files] = True
        crossings = _Crossings()
        if len(rows := np.flatnonzero(starts + width > stops[files])):
            firsts, lasts = files[rows], stops.searchsorted(starts[rows] + width)
            crossings = _Crossings(
                *np.array([rows, firsts, lasts, starts[rows] - self._bounds[firsts]]).tolist()
            )
            is_touched[lasts] = True
            for first, last in zip(crossings.first_files, crossings.last_files, strict=True):
                if last > first + 1:
                    is_touched[first:last] = True
        return files, np.flatnonzero(is_touched), crossings

    def _map_and_advise(self, touched: np.ndarray, *, read_ahead: bool) -> None:
        advice = mmap.MADV_NORMAL if read_ahead else mmap.MADV_RANDOM
        for number in touched[self._advice[touched] != advice].tolist():
            with self._lock:
                if number not in self._group.arrays:
                    self._map(number)
                if self._is_mapped[number]:
                    address_space.advise(self._group.arrays[number], advice)
                self._advice[number] = advice

    def _map(self, number: int) -> None:
        file, offset, length, dtype = self._extents[number]
        if isinstance(file, LocalFile):
            descriptor = file.open()
            try:
                file.verify(descriptor)
                content = address_space.map_file(descriptor, file.size)
            finally:
                os.close(descriptor)
        else:
            content = cast(MemoryFile, file).array
        array = np.ndarray((length,), dtype, content, offset)
        self._bytes[number] = array.view(np.uint8).data
        self._group.add(number, array, int(self._bounds[number]))

    def _touch(self, starts: np.ndarray, files: np.ndarray | None, rows: slice) -> None:
        """Reads one byte of each of these rows."""
        self._group.gather(_FIRST_FILE if files is None else files[rows], starts[rows], 1)

    def _prefetch(self, starts: np.ndarray, width: int, files: np.ndarray) -> None:
        """Asks the disk for all rows at once. Page faults would fetch them one after another."""
        starts, files = starts[self._is_mapped[files]], files[self._is_mapped[files]]
        self._group.prefetch(files, starts, np.minimum(width, self._bounds[files + 1] - starts))

    def _gather(
        self, starts: np.ndarray, width: int, dtype: np.dtype, files: np.ndarray, skipped: Sequence[int]
    ) -> np.ndarray:
        """Copies the rows, with one call for each stored dtype. The rows in `skipped` are zeros."""
        if len(self._dtypes) == 1:
            stored = self._dtypes[0]
            rows = self._group.gather(files, starts, width * stored.itemsize, skipped)
            return rows.view(stored).astype(dtype, copy=False)
        rows, dtype_numbers = np.zeros((len(starts), width), dtype), self._dtype_numbers[files]
        dtype_numbers[list(skipped)] = -1
        for number, stored in enumerate(self._dtypes):
            if len(chosen := np.flatnonzero(dtype_numbers == number)):
                rows[chosen] = self._group.gather(
                    files[chosen], starts[chosen], width * stored.itemsize
                ).view(stored)
        return rows

    def _fill_crossings(self, rows: np.ndarray, crossings: _Crossings) -> None:
        # If no conversion is needed, memoryviews copy short pieces faster than arrays do, and keep the GIL.
        as_bytes = self._dtypes == [rows.dtype]
        target: Any = rows.reshape(-1).view(np.uint8).data if as_bytes else rows.reshape(-1)
        sources, unit = (self._bytes, rows.itemsize) if as_bytes else (self._group.arrays, 1)
        width = rows.shape[1] * unit
        for row, first, last, offset in zip(*crossings, strict=True):
            at, stop, offset = row * width, (row + 1) * width, offset * unit
            for number in range(first, last + 1):
                piece = sources[number][offset : offset + stop - at]
                target[at : at + len(piece)] = piece
                at, offset = at + len(piece), 0


class ChangeChecker:
    """Checks files for changes before their maps are read, because reading a truncated map kills the process.

    For a read that touches many files, calling `stat` on each would cost more than the read. So the checks are
    then limited to about `CHECKS_PER_SECOND` in all.
    """

    def __init__(self, files: Sequence[File]) -> None:
        self._files = files
        self._interval = len(files) / CHECKS_PER_SECOND
        self._next_check = np.full(len(files), -np.inf)

    def check(self, touched: np.ndarray) -> None:
        """Raises `DataError` if one of the files with these numbers is checked and has changed."""
        if len(touched) <= ALWAYS_CHECKED_FILES:
            for number in touched.tolist():
                self._files[number].check()
            return
        now = time.monotonic()
        for number in touched[self._next_check[touched] <= now].tolist():
            self._files[number].check()
            # Up to a second's worth of unused checks is saved up, so occasional reads are always checked.
            # The intervals vary, so that the files do not all become due in the same read.
            interval = self._interval * (1 - number % 64 / 128)
            self._next_check[number] = max(self._next_check[number], now - 1) + interval


class PagingPolicy:
    """Decides how scattered rows are read from the disk, by counting page faults.

    While the files are cold (not in the page cache), the kernel's read-ahead would load a hundred times the
    bytes that the rows need. So it is turned off, and we prefetch exactly the pages of each read. Prefetching
    halves the speed of warm reads, so it stops as early as it can. For files that take a small share of
    memory, that is when most rows are already cached, since read-ahead then fills the gaps quickly.

    `mincore` cannot replace this, as it reports nothing about files of other users. Threads may race on this
    state, which only costs time.
    """

    def __init__(self, size: int) -> None:
        self._small, self._fits = size <= SMALL_CORPUS_BYTES, size <= memory_size() // 4
        self.cold = not self._small
        self._sampled = self._missed = 0
        self._warm_until = 0.0

    @property
    def read_ahead(self) -> bool:
        return self._small or (self._fits and not self.cold)

    def sample(self, rows: int, touch: Callable[[slice], object]) -> None:
        """Updates `cold` before a read of `rows` rows. `touch` must read one byte of each row in a slice."""
        if self._small or (not self.cold and time.monotonic() < self._warm_until):
            return
        wanted = _COLD_SAMPLE if self.cold else _WARM_SAMPLE
        chosen, faults = slice(0, rows, -(-rows // wanted)), major_faults()
        touch(chosen)
        self._missed += major_faults() - faults
        self._sampled += len(range(rows)[chosen])
        if self._sampled >= wanted * 3 // 4:
            # The two thresholds differ, so that the policy does not switch back and forth.
            threshold = (0.25 if self.cold else 0.7) if self._fits else 0
            self.cold = self._missed / max(1, self._sampled) > threshold
            self._sampled = self._missed = 0

    def record_faults(self, faults: int) -> None:
        """Records the number of major page faults in a whole read."""
        self._warm_until = 0.0 if faults else time.monotonic() + _RESAMPLE_SECONDS
        if faults > _COLD_SAMPLE and not self._fits:
            self.cold = True


def major_faults() -> int:
    """Returns how many times this thread has waited for the disk while reading memory."""
    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_majflt


@cache
def memory_size() -> int:
    """Returns the bytes of memory of the machine, or the limit of this process's container if that is lower."""
    size = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        try:
            return min(size, int(Path(limit).read_text()))
        except (OSError, ValueError):
            continue
    return size


def _is_mappable(file: File) -> bool:
    return isinstance(file, LocalFile) and not file.remote


def _is_sequential(starts: np.ndarray, width: int) -> bool:
    """Estimates from three of the rows whether all of them lie in one contiguous region."""
    count = len(starts)
    if count < 3:
        return width >= 1 << 15
    first, middle, last = starts.item(0), starts.item(count // 2), starts.item(-1)
    return first <= middle <= last <= first + 4 * count * width
