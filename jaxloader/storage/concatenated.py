"""Numbers in many files as one array, read by range or as many windows at once."""

import os
from collections.abc import Sequence

import numpy as np

from jaxloader.errors import DataError
from jaxloader.storage import files, memory
from jaxloader.storage.files import Extent
from jaxloader.storage.mapped import MappedReader, mapped_reader


class ConcatenatedArray:
    """`extents` laid end to end. Ranges no more than `gap` numbers apart are fetched as one."""

    def __init__(self, extents: Sequence[Extent], gap: int = 0) -> None:
        self.dtype = _common_dtype({extent.dtype for extent in extents})
        self._extents = [extent for extent in extents if extent.length]
        self._bounds = np.cumsum([0, *(extent.length for extent in self._extents)], dtype=np.int64)
        self.length = int(self._bounds[-1])
        remote = np.array([False, *(extent.file.remote for extent in self._extents)])
        self.remote = bool(remote.any())
        self._borders = self._bounds[np.flatnonzero(remote[1:] != remote[:-1])]  # Remote, local, remote, ...
        self._gap = gap
        self._may_wrap = self.dtype.kind == "i" and any(e.dtype.str[1:] == "u8" for e in extents)
        self._reader: MappedReader | None = None
        self._process: int | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_reader": None, "_process": None}

    def read(self, start: int, stop: int) -> np.ndarray:
        """A fresh array of the numbers from `start` to `stop`."""
        return self._runs(np.array([start]), np.array([stop]))

    def windows(self, starts: np.ndarray, width: int) -> np.ndarray:
        """A fresh [len(starts), width] array of the numbers from each start."""
        if not len(starts) or not width:
            return np.empty((len(starts), width), self.dtype)
        if starts.view(np.uint64).max() > self.length - width:  # A negative start is a huge one here.
            raise IndexError(f"a window of {width:,} lies outside the {self.length:,} numbers")
        if not self.remote:
            return self._map_windows(starts, width)
        first, last = (self._borders.searchsorted(at, "right") for at in (starts, starts + (width - 1)))
        far = (first % 2 == 1) | (first != last)
        if far.all() or not far.any():
            return (self._fetch_windows if far[0] else self._map_windows)(starts, width)
        # Local rows are gathered in place. A remote row borrows a local start until it is fetched.
        rows = self._map_windows(np.where(far, starts[far.argmin()], starts), width)
        rows[far] = self._fetch_windows(starts[far], width)
        return rows

    def _map_windows(self, starts: np.ndarray, width: int) -> np.ndarray:
        """Windows of local files, from their maps where they can have any."""
        if self._process != os.getpid():  # A forked child must not share its parent's locks and events.
            self._reader = None if self._may_wrap else mapped_reader(self._extents, self._bounds)
            self._process = os.getpid()
        if reader := self._reader:
            try:
                return reader.windows(starts, width, self.dtype)
            except memory.MapError:
                self._reader = None
        return self._fetch_windows(starts, width)

    def _fetch_windows(self, starts: np.ndarray, width: int) -> np.ndarray:
        return memory.rows_of(*self.fetch(starts, starts + width), width)

    def fetch(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """An array with each stretch that these ranges cover, read once, and where each range begins in it."""
        order = starts.argsort()
        firsts, reach = starts[order], np.maximum.accumulate(stops[order])
        breaks = np.flatnonzero(firsts[1:] > reach[:-1] + self._gap)
        firsts, stops = firsts[np.append(0, breaks + 1)], reach[np.append(breaks, -1)]
        moves = np.cumsum(stops - firsts) - stops
        return self._runs(firsts, stops), starts + moves[firsts.searchsorted(starts, "right") - 1]

    def _runs(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """The numbers of these ranges, one after another, in one round of requests."""
        result = np.empty(int((stops - starts).sum()), self.dtype)
        numbers = self._bounds.searchsorted(starts, "right") - 1
        offsets, sizes = starts - self._bounds[numbers], stops - starts
        requests, conversions, done = [], [], 0
        for number, offset, left in zip(numbers.tolist(), offsets.tolist(), sizes.tolist(), strict=True):
            while left:
                extent = self._extents[number]
                count = min(left, extent.length - offset)
                target = result[done : done + count]
                if extent.dtype != self.dtype:
                    conversions.append((extent, target, target := np.empty(count, extent.dtype)))
                requests.append(extent.request(offset, target))
                number, offset, left, done = number + 1, 0, left - count, done + count
        files.fill(requests)
        for extent, target, stored in conversions:
            if self._may_wrap and int(stored.max()) >= 2**63:
                raise DataError(f"{extent.file.name} holds the id {stored.max()}, which no vocabulary has")
            target[:] = stored
        return result


def _common_dtype(dtypes: set[np.dtype]) -> np.dtype:
    common = np.result_type(*dtypes).newbyteorder("=")
    # NumPy joins uint64 and a signed type as a float.
    return np.dtype(common.name if common.kind in "iu" else np.int64)
