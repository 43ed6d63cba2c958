"""The lazy sequence that `Corpus.document_ends` gives."""

from functools import cached_property

import numpy as np

from jaxloader.corpus.index import DocumentIndex
from jaxloader.corpus.lazy import LazyIntegers


class DocumentEnds(LazyIntegers):
    """The exclusive end of each document of a corpus. An item is an `int`, and a slice an `int64` array."""

    def __init__(self, index: DocumentIndex, start: int, stop: int, total: int) -> None:
        self._index, self._start, self._stop, self._total = index, start, stop, total

    @cached_property
    def _documents(self) -> range:
        """Those of the whole corpus that lie in this part of it, wholly or not."""
        if self._start == self._stop:
            return range(0)
        first, last = 0, self._index.length
        if self._start:
            first = int(self._index.search(np.array([self._start]))[0])
        if self._stop < self._total:
            last = int(self._index.search(np.array([self._stop]))[0])
            if last == 0 or self._index.read(last - 1, last)[0] < self._stop:
                last += 1
        return range(first, last)

    def __len__(self) -> int:
        return len(self._documents)

    def __repr__(self) -> str:
        return f"DocumentEnds({len(self):,} documents)"

    def _read(self, start: int, stop: int) -> np.ndarray:
        first = self._documents.start
        return self._clip(self._index.read(first + start, first + stop))

    def _take(self, documents: np.ndarray) -> np.ndarray:
        return self._clip(self._index.take(documents + self._documents.start))

    def _clip(self, ends: np.ndarray) -> np.ndarray:
        return np.minimum(ends, self._stop) - self._start

    def _search(self, positions: np.ndarray) -> np.ndarray:
        """Like `np.searchsorted(ends, positions, side="right")`."""
        places = np.asarray(positions, np.int64) + self._start
        found = self._index.search(places) - self._documents.start
        return np.where(places >= self._stop, len(self), np.clip(found, 0, len(self)))
