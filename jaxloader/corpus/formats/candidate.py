"""A file whose format is not known yet."""

from typing import NamedTuple

import numpy as np

from jaxloader.corpus.files import File
from jaxloader.corpus.shards import Extent
from jaxloader.corpus.storage import Storage
from jaxloader.errors import DataError

COPY_AGAIN = "Copy, download or write it again"


class Candidate(NamedTuple):
    storage: Storage
    path: str
    file: File
    head: bytes
    """The first `EDGE` bytes."""
    dtype: np.dtype | None
    """What the user says the ids are."""


def ids_to_the_end(file: File, offset: int, count: int, dtype: np.dtype, source: str) -> Extent:
    """The `count` ids from `offset`, which `source` promises and which must fill the file exactly."""
    size = offset + count * dtype.itemsize
    if size != file.size:
        fault = "is cut off" if file.size < size else "is too long"
        raise DataError(
            f"{file.name} {fault}: {source} promises {count:,} {dtype.name} tokens, which make {size:,} "
            f"bytes, but the file has {file.size:,}. {COPY_AGAIN}"
        )
    return Extent(file, offset, count, dtype)
