"""The only code that works with raw memory addresses. It does two things that Python's libraries cannot.

- It maps a file without keeping a descriptor open. `mmap.mmap` keeps one before Python 3.13, so a corpus of
  10,000 shards would exceed the limit on open files.
- It copies rows from many separate arrays in one NumPy call, by indexing a view of the whole address space.
  A shuffled batch has about one row in each shard that it touches, and a call for each shard is several
  times slower.
"""

import ctypes
import mmap
import os
import weakref
from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace

import numpy as np

MAX_ITEM_BYTES = (1 << 15) - 1
"""The longest row that is copied as one item. NumPy refuses a view whose rows add up to 2^63 bytes."""
MAX_ROWS_WITH_GIL = 500
"""When NumPy copies each row as one item, it releases the GIL only for more rows than this."""
MIN_ROWS_TO_PRELOAD = 32
"""From this many rows on, we first read one byte of each, so that their cache misses overlap in time."""

_ADDRESS_LIMIT = 1 << 48

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class MapError(OSError):
    """The operating system refused to map a file."""


def map_file(descriptor: int, size: int) -> np.ndarray:
    """Returns a file's bytes as a read-only array. They stay mapped until the array and its views are gone."""
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == -1:
        raise MapError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    array = _view(address, (size,), (1,), "|u1")
    # Do not unmap at exit, when a background thread may still be reading.
    weakref.finalize(array, _libc.munmap, address, size).atexit = False
    return array


def advise(array: np.ndarray, advice: int) -> None:
    """Tells the kernel how a mapped array will be read. `advice` is one of `mmap.MADV_*`."""
    _madvise(array.ctypes.data, array.nbytes, advice)


class ArrayGroup:
    """Contiguous arrays, numbered from 0, from which rows are copied in one call.

    Positions count items as if the arrays were concatenated. They are not checked: a row must lie inside an
    array that has been added, or the process may crash.
    """

    def __init__(self, item_sizes: Sequence[int]) -> None:
        self.arrays: dict[int, np.ndarray] = {}
        self._item_sizes = np.array(item_sizes)
        self._same_size = len(set(item_sizes)) == 1
        self._origins = np.zeros(len(item_sizes), np.int64)  # Position p has the address origin + p * size.

    def add(self, number: int, array: np.ndarray, first_position: int) -> None:
        self._origins[number] = array.ctypes.data - first_position * array.itemsize
        self.arrays[number] = array

    def gather(
        self, numbers: np.ndarray, positions: np.ndarray, size: int, skipped: Sequence[int] = ()
    ) -> np.ndarray:
        """Returns a new uint8 array of the `size` bytes at each position. The rows in `skipped` are zeros."""
        addresses = self._addresses(numbers, positions)
        if skipped:
            zeros = np.zeros(size, np.uint8)
            addresses[skipped] = zeros.ctypes.data
        if size > MAX_ITEM_BYTES or addresses.max() >= _ADDRESS_LIMIT - size:
            rows = np.empty((len(addresses), size), np.uint8)
            for row, address in zip(rows, addresses.tolist(), strict=True):
                ctypes.memmove(row.ctypes.data, address, size)
            return rows
        addresses -= 1
        if len(addresses) >= MIN_ROWS_TO_PRELOAD:
            _all_memory(1, True)[addresses]
        # Never bind the view to a name: a debugger that printed it would read unmapped memory.
        as_items = len(addresses) > MAX_ROWS_WITH_GIL
        return _all_memory(size, as_items)[addresses].view(np.uint8).reshape(len(addresses), size)

    def prefetch(self, numbers: np.ndarray, positions: np.ndarray, counts: np.ndarray) -> None:
        """Tells the kernel to start reading `counts` items from each position of mapped arrays."""
        sizes = counts * self._item_sizes[numbers]
        for address, size in zip(self._addresses(numbers, positions).tolist(), sizes.tolist(), strict=True):
            _madvise(address, size, mmap.MADV_WILLNEED)

    def _addresses(self, numbers: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return self._origins[numbers] + positions * self._item_sizes[0 if self._same_size else numbers]


def _madvise(address: int, size: int, advice: int) -> None:
    misalignment = address % mmap.PAGESIZE
    _libc.madvise(address - misalignment, size + misalignment, advice)


@lru_cache(64)
def _all_memory(size: int, as_items: bool) -> np.ndarray:
    """Returns a view whose row `i` is the `size` bytes at address `i + 1`. NumPy does not accept address 0."""
    if as_items:
        return _view(1, (_ADDRESS_LIMIT,), (1,), f"|V{size}")
    return _view(1, (_ADDRESS_LIMIT, size), (1, 1), "|u1")


def _view(address: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: str) -> np.ndarray:
    interface = {"version": 3, "data": (address, True), "shape": shape, "strides": strides, "typestr": dtype}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
