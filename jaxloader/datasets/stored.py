"""The flat arrays that hold a dataset's examples, in memory or in a cache entry.

A cache entry may be larger than memory, so it is not checked when it is opened. It has a checksum for each block,
and a block is checked the first time that anything is read from it.
"""

from __future__ import annotations

import contextlib
import os
import zlib
from typing import NamedTuple

import numpy as np

from jaxloader.corpus.ragged import memory_extent, ranges
from jaxloader.errors import DataError
from jaxloader.storage.files import Extent, File, MemoryFile, ReadRequest

BLOCK_BYTES = 1 << 15
_BLOCKS_PER_READ = 32


class Checksums:
    """The CRC-32 of each block in the first `size` bytes of the cache entry at `path`. Thread-safe."""

    def __init__(self, path: str, file: File, size: int, expected: np.ndarray) -> None:
        self.path, self.file, self._size, self._expected = path, file, size, expected
        self._verified = np.zeros(len(expected), bool)
        self._damage: str | None = None

    def verify(self, extent: Extent, starts: np.ndarray, lengths: np.ndarray) -> None:
        """Raises `DataError` if any of these runs of numbers in `extent` is damaged."""
        begins = extent.offset + starts * extent.dtype.itemsize
        firsts, lasts = begins // BLOCK_BYTES, (begins + lengths * extent.dtype.itemsize - 1) // BLOCK_BYTES
        touched = ranges(firsts, lasts - firsts + 1)
        blocks = sorted(set(touched[~self._verified[touched]].tolist()))
        if blocks and self._damage:
            raise DataError(self._damage)
        for at in range(0, len(blocks), _BLOCKS_PER_READ):
            self._verify_blocks(blocks[at : at + _BLOCKS_PER_READ])

    def _verify_blocks(self, blocks: list[int]) -> None:
        requests = [
            ReadRequest(self.file, start, memoryview(bytearray(min(BLOCK_BYTES, self._size - start))))
            for start in (block * BLOCK_BYTES for block in blocks)
        ]
        self.file.fill(requests)
        for block, request in zip(blocks, requests, strict=True):
            if zlib.crc32(request.target) != self._expected[block]:
                raise self._damaged(request.offset)
            self._verified[block] = True

    def _damaged(self, offset: int) -> DataError:
        # Removing the entry lets a job that restarts by itself recover.
        advice = "Delete it and create the dataset again, which rebuilds it."
        with contextlib.suppress(OSError):
            os.unlink(self.path)
            advice = "It has been deleted. Create the dataset again to rebuild it."
        self._damage = (
            f"The cache entry {self.path} is damaged: the checksum at byte {offset:,} is wrong. {advice}"
        )
        return DataError(self._damage)


class StoredArray(NamedTuple):
    """A flat array. It has `checksums` if it lies in a cache entry."""

    extent: Extent
    checksums: Checksums | None = None

    @classmethod
    def in_memory(cls, array: np.ndarray) -> StoredArray:
        return cls(memory_extent(array))

    def verify(self, starts: np.ndarray, lengths: np.ndarray) -> None:
        """Raises `DataError` if any of these runs is damaged."""
        if self.checksums:
            self.checksums.verify(self.extent, starts, lengths)

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Returns the values from `start` to `stop`. The caller must not change them."""
        stop = self.extent.length if stop is None else stop
        if isinstance(self.extent.file, MemoryFile):
            return self.extent.file.array[start:stop]
        self.verify(np.array([start]), np.array([stop - start]))
        return self.extent.read(start, stop)
