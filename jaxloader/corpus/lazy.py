"""Indexing and iteration for sequences of integers that are read on demand."""

from collections.abc import Callable, Iterator
from typing import Any, overload

import numpy as np

from jaxloader.arguments import position

CHUNK = 1 << 20


class LazyIntegers:
    """An item is an `int`, and a slice a new array. A subclass gives its length and reads ranges."""

    def __len__(self) -> int:
        raise NotImplementedError

    def _read(self, start: int, stop: int) -> np.ndarray:
        raise NotImplementedError

    @overload
    def __getitem__(self, key: int) -> int: ...
    @overload
    def __getitem__(self, key: slice) -> np.ndarray: ...
    def __getitem__(self, key: int | slice) -> int | np.ndarray:
        if isinstance(key, slice):
            return _sliced(self._read, len(self), key)
        number = position(key, len(self))
        return int(self._read(number, number + 1)[0])

    def __iter__(self) -> Iterator[int]:
        for start in range(0, len(self), CHUNK):
            yield from self[start : start + CHUNK].tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("this sequence is read on demand, so it cannot be an array without a copy")
        return np.asarray(self[:], dtype)


def _sliced(read: Callable[[int, int], np.ndarray], length: int, key: slice) -> np.ndarray:
    """`read(0, length)[key]`, holding little more than the result."""
    chosen = range(length)[key]
    if not chosen:
        return read(0, 0)
    if chosen.step == 1:
        return read(chosen.start, chosen.stop)
    count = max(1, CHUNK // abs(chosen.step))
    parts = (chosen[at : at + count] for at in range(0, len(chosen), count))
    ranges = (sorted((part[0], part[-1])) for part in parts)
    return np.concatenate([read(low, high + 1)[:: chosen.step].copy() for low, high in ranges])
