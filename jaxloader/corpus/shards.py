"""What a format's reader finds in a file: where the ids lie, and where the documents end."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxloader.corpus.files import File, Request


class Extent(NamedTuple):
    """`length` numbers of `dtype`, side by side in `file` from byte `offset`."""

    file: File
    offset: int
    length: int
    dtype: np.dtype

    def request(self, start: int, target: np.ndarray) -> Request:
        """Asks for `target`, a contiguous array of this dtype, to be filled from number `start`."""
        return Request(self.file, self.offset + start * self.dtype.itemsize, target.view(np.uint8).data)

    def read(self, start: int, stop: int) -> np.ndarray:
        """The numbers from `start` to `stop`."""
        numbers = np.empty(stop - start, self.dtype)
        if stop > start:
            self.file.fill([self.request(start, numbers)])
        return numbers


class Index(NamedTuple):
    """Where the documents of a shard end. All its numbers are 64-bit."""

    ends: Extent
    """Each document's exclusive end within the shard, counted in tokens, or in sequences given `offsets`."""
    offsets: Extent | None = None
    """The byte at which each sequence begins."""


class Shard(NamedTuple):
    """One token file, or one array."""

    format: str
    tokens: Extent
    documents: Index | None = None
    origin: Callable[[int], str | None] | None = None
    """Names the text of a document, given its number within the shard."""
