"""One array of numbers that is stored in many files, and is read by range or as many windows at once."""

import os
from collections.abc import Sequence

import numpy as np

from jaxloader.errors import DataError
from jaxloader.storage.address_space import MapError
from jaxloader.storage.files import Extent, fill
from jaxloader.storage.mapped import MappedReader, gather_windows, mapped_reader


class ConcatenatedArray:
    """The concatenation of `extents`. Ranges that are at most `gap` numbers apart are fetched in one request."""

    def __init__(self, extents: Sequence[Extent], gap: int = 0) -> None:
        self.dtype = _common_dtype({extent.dtype for extent in extents})
        self._extents = [extent for extent in extents if extent.length]
        self._bounds = np.cumsum([0, *(extent.length for extent in self._extents)], dtype=np.int64)
        self.length = int(self._bounds[-1])
        remote = np.array([False, *(extent.file.remote for extent in self._extents)])
        self.remote = bool(remote.any())
        # The positions where the files switch from local to remote, then back to local, and so on.
        self._switches = self._bounds[np.flatnonzero(remote[1:] != remote[:-1])]
        self._gap = gap
        self._may_overflow = self.dtype.kind == "i" and any(e.dtype.str[1:] == "u8" for e in extents)
        self._reader: MappedReader | None = None
        self._process: int | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_reader": None, "_process": None}

    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns a new array of the numbers from `start` to `stop`."""
        return self._read_ranges(np.array([start]), np.array([stop]))

    def windows(self, starts: np.ndarray, width: int) -> np.ndarray:
        """Returns a new array of shape [len(starts), width], with the numbers from each start."""
        if not len(starts) or not width:
            return np.empty((len(starts), width), self.dtype)
        if starts.view(np.uint64).max() > self.length - width:  # As uint64, a negative start is too large.
            raise IndexError(f"A window of {width:,} numbers lies outside the array of {self.length:,}.")
        if not self.remote:
            return self._local_windows(starts, width)
        first, last = (self._switches.searchsorted(at, "right") for at in (starts, starts + (width - 1)))
        is_remote = (first % 2 == 1) | (first != last)
        if is_remote.all() or not is_remote.any():
            return (self._fetch_windows if is_remote[0] else self._local_windows)(starts, width)
        # Gather a local row in place of each remote one, and then overwrite it.
        rows = self._local_windows(np.where(is_remote, starts[is_remote.argmin()], starts), width)
        rows[is_remote] = self._fetch_windows(starts[is_remote], width)
        return rows

    def fetch(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Reads many ranges at once, and merges those that overlap or nearly touch.

        Returns:
            An array that contains all the ranges, and the index at which each range starts in it.
        """
        order = starts.argsort()
        firsts, reach = starts[order], np.maximum.accumulate(stops[order])
        breaks = np.flatnonzero(firsts[1:] > reach[:-1] + self._gap)
        firsts, stops = firsts[np.append(0, breaks + 1)], reach[np.append(breaks, -1)]
        shifts = np.cumsum(stops - firsts) - stops
        return self._read_ranges(firsts, stops), starts + shifts[firsts.searchsorted(starts, "right") - 1]

    def _local_windows(self, starts: np.ndarray, width: int) -> np.ndarray:
        """Reads from memory maps, or with plain reads if the files cannot be mapped."""
        if self._process != os.getpid():  # A forked child must not share its parent's locks.
            self._reader = None if self._may_overflow else mapped_reader(self._extents, self._bounds)
            self._process = os.getpid()
        if reader := self._reader:
            try:
                return reader.windows(starts, width, self.dtype)
            except MapError:
                self._reader = None
        return self._fetch_windows(starts, width)

    def _fetch_windows(self, starts: np.ndarray, width: int) -> np.ndarray:
        return gather_windows(*self.fetch(starts, starts + width), width)

    def _read_ranges(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Returns the numbers of these ranges, concatenated. All requests are made at once."""
        result = np.empty(int((stops - starts).sum()), self.dtype)
        numbers = self._bounds.searchsorted(starts, "right") - 1
        offsets, sizes = starts - self._bounds[numbers], stops - starts
        requests, conversions, done = [], [], 0
        for number, offset, left in zip(numbers.tolist(), offsets.tolist(), sizes.tolist(), strict=True):
            while left:
                extent = self._extents[number]
                count = min(left, extent.length - offset)
                target = stored = result[done : done + count]
                if extent.dtype != self.dtype:
                    stored = np.empty(count, extent.dtype)
                    conversions.append((extent, target, stored))
                requests.append(extent.request(offset, stored))
                number, offset, left, done = number + 1, 0, left - count, done + count
        fill(requests)
        for extent, target, stored in conversions:
            if self._may_overflow and int(stored.max()) >= 2**63:
                raise DataError(f"{extent.file.name} holds the id {stored.max()}, which no vocabulary has.")
            target[:] = stored
        return result


def _common_dtype(dtypes: set[np.dtype]) -> np.dtype:
    common = np.result_type(*dtypes).newbyteorder("=")
    # NumPy promotes uint64 with a signed type to a float.
    return np.dtype(common.name if common.kind in "iu" else np.int64)
