"""Windows gathered from mapped files and arrays: the fast path."""

import mmap
import threading
import weakref
from collections.abc import Sequence

import numpy as np

from jaxloader.corpus import memory
from jaxloader.corpus.files import LocalFile, MemoryFile
from jaxloader.corpus.shards import Extent
from jaxloader.corpus.watch import Watch

MOST_MAPS = 32_000
"""For all corpora of a process together: half of what Linux allows."""

_UNREADY, _SCATTERED, _IN_ORDER = range(3)
_PROBE_EVERY = 64
_live: "weakref.WeakSet[MappedReader]" = weakref.WeakSet()
_live_lock = threading.Lock()


def mapped_reader(extents: Sequence[Extent], bounds: np.ndarray) -> "MappedReader | None":
    """A reader, unless the files are remote, too many, or so large that page tables would grow and grow."""
    if any(extent.file.remote for extent in extents):
        return None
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
        self._origins = np.zeros(len(extents), np.int64)  # Position p is at address origin + p * size.
        self._modes = np.full(len(extents), _UNREADY, np.int8)
        self._watch = Watch([extent.file for extent in extents])
        self._lock = threading.Lock()
        self._cold = self.maps > 0

    def windows(self, starts: np.ndarray, width: int, dtype: np.dtype) -> np.ndarray:
        """The `width` numbers from each of `starts`, which are at least one and lie in range."""
        mode = _IN_ORDER if _in_order(starts, width) else _SCATTERED
        if len(self._extents) == 1:
            files = None
            self._extents[0].file.check()
            if self._modes[0] != mode:
                self._prepare(0, mode)
        else:
            files = self._bounds[1:].searchsorted(starts, "right")
            crossing = np.flatnonzero(starts + width > self._bounds[1:][files])
            lasts = self._bounds[1:].searchsorted(starts[crossing] + width)
            self._touch(files, crossing, lasts, mode)

        if self._cold and mode == _SCATTERED:
            self._order_pages(starts, width, np.zeros_like(starts) if files is None else files)
        faults = memory.major_faults()
        if files is None:
            rows = memory.rows_of(self._arrays[0], starts, width).astype(dtype, copy=False)
        else:
            rows = self._gather(starts, width, dtype, files, crossing)
            self._patch(rows, starts, files, crossing, lasts)
        if mode == _SCATTERED:
            self._cold = self.maps > 0 and memory.major_faults() > faults
        return rows

    def _touch(self, files: np.ndarray, crossing: np.ndarray, lasts: np.ndarray, mode: int) -> None:
        """Makes every file that these rows lie in safe to read."""
        marks = np.zeros(len(self._extents), bool)
        marks[files] = True
        for first, last in zip(files[crossing].tolist(), lasts.tolist(), strict=True):
            marks[first : last + 1] = True
        touched = np.flatnonzero(marks)
        self._watch.check(touched)
        for number in touched[self._modes[touched] != mode].tolist():
            self._prepare(number, mode)

    def _prepare(self, number: int, mode: int) -> None:
        file, offset, length, dtype = self._extents[number]
        with self._lock:
            if number not in self._arrays:
                content = file.array if isinstance(file, MemoryFile) else memory.map_file(file)  # type: ignore[arg-type]
                array = self._arrays[number] = np.ndarray((length,), dtype, content, offset)
                self._origins[number] = array.ctypes.data - int(self._bounds[number]) * dtype.itemsize
            if isinstance(file, LocalFile):
                # Read-ahead multiplies what scattered rows take from the disk, and rows in order need it.
                advice = mmap.MADV_RANDOM if mode == _SCATTERED else mmap.MADV_NORMAL
                memory.advise(self._arrays[number].ctypes.data - offset, file.size, advice)
            self._modes[number] = mode

    def _order_pages(self, starts: np.ndarray, width: int, files: np.ndarray) -> None:
        """Has the disk fetch the rows side by side. A few are left out: their faults show if it is needed."""
        wanted = self._mapped[files]
        wanted[_PROBE_EVERY // 2 :: _PROBE_EVERY] = False
        starts, files = starts[wanted], files[wanted]
        addresses = self._origins[files] + starts * self._sizes[files]
        sizes = np.minimum(width, self._bounds[files + 1] - starts) * self._sizes[files]
        for address, size in zip(addresses.tolist(), sizes.tolist(), strict=True):
            memory.advise(address, size, mmap.MADV_WILLNEED)

    def _gather(
        self, starts: np.ndarray, width: int, dtype: np.dtype, files: np.ndarray, crossing: np.ndarray
    ) -> np.ndarray:
        """One copy for all files of a dtype. Rows that cross files come out blank."""
        blank = np.zeros(width, np.int64)
        sizes = self._dtypes[0].itemsize if len(self._dtypes) == 1 else self._sizes[files]
        addresses = self._origins[files] + starts * sizes
        addresses[crossing] = blank.ctypes.data
        if len(self._dtypes) == 1:
            stored = self._dtypes[0]
            return memory.rows_at(addresses, width * stored.itemsize).view(stored).astype(dtype, copy=False)
        rows = np.empty((len(starts), width), dtype)
        for kind, stored in enumerate(self._dtypes):
            if len(chosen := np.flatnonzero(self._kinds[files] == kind)):
                rows[chosen] = memory.rows_at(addresses[chosen], width * stored.itemsize).view(stored)
        return rows

    def _patch(
        self, rows: np.ndarray, starts: np.ndarray, files: np.ndarray, crossing: np.ndarray, lasts: np.ndarray
    ) -> None:
        firsts = files[crossing]
        offsets = starts[crossing] - self._bounds[firsts]
        for row, first, last, offset in np.stack([crossing, firsts, lasts, offsets], 1).tolist():
            rest = rows[row]
            for number in range(first, last + 1):
                piece = self._arrays[number][offset : offset + len(rest)]
                if piece.dtype == rest.dtype:
                    rest.data[: len(piece)] = piece.data.cast("B").cast(rest.data.format)  # Keeps the GIL.
                else:
                    rest[: len(piece)] = piece
                rest, offset = rest[len(piece) :], 0


def _in_order(starts: np.ndarray, width: int) -> bool:
    """Whether the rows seem to run through one stretch, judging by three of them."""
    count = len(starts)
    if count < 3:
        return width >= 1 << 15
    first, middle, last = starts.item(0), starts.item(count // 2), starts.item(-1)
    return first <= middle <= last <= first + 4 * count * width
