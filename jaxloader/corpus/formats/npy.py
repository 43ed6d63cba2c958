"""NumPy's `.npy`, holding a one-dimensional array of integers."""

import io
import re
import warnings
from collections.abc import Iterable
from functools import partial
from typing import IO

import numpy as np

from jaxloader.corpus.formats.base import (
    Candidate,
    Format,
    Target,
    checked_extent,
    damaged_file_error,
    write_ids,
)
from jaxloader.corpus.output import GrowingArray, Summary, TokenChunk
from jaxloader.corpus.shards import Shard
from jaxloader.errors import DataError
from jaxloader.storage.files import Extent, File

MAGIC = b"\x93NUMPY"
HEADER = 128
"""The bytes that NumPy writes before an array of one dimension, whatever its length."""

_LONGEST_HEADER = 10_000
# The header that NumPy writes. NumPy's parser handles any other, but is too slow for 10,000 shards.
_USUAL = re.compile(
    rb"\{'descr': '([<>|][iu][1248])', 'fortran_order': False, 'shape': \(([0-9]{1,19}),\), \} *\n"
)
_damaged = partial(damaged_file_error, ".npy file")


def read(candidate: Candidate) -> Shard | None:
    if not candidate.head.startswith(MAGIC):
        return None
    return Shard("npy", read_header(candidate.file, candidate.head, "iu"))


def read_header(file: File, head: bytes, kinds: str) -> Extent:
    """Locates the array in `file`, which begins with `head`. Its dtype must have one of these kinds."""
    version = head[6:8]
    if not head.startswith(MAGIC) or version not in (b"\1\0", b"\2\0", b"\3\0"):
        raise _damaged(file, "it does not begin with the magic number and a version from 1.0 to 3.0")
    start = 10 if version == b"\1\0" else 12
    offset = start + int.from_bytes(head[8:start], "little")
    if offset > file.size:
        raise _damaged(file, f"its header takes {offset:,} bytes, but the file has {file.size:,}")
    if offset > _LONGEST_HEADER:
        raise _damaged(file, f"its header claims {offset:,} bytes")
    header = head[:offset] if offset <= len(head) else file.read(0, offset)
    if usual := _USUAL.fullmatch(header, start):
        shape, dtype = (int(usual[2]),), np.dtype(usual[1].decode())
    else:
        shape, dtype = _parse(file, header)
    if dtype.hasobject:
        raise DataError(
            f"{file.name} holds pickled Python objects, which are never loaded. Join the documents with "
            "np.concatenate and save that array."
        )
    if dtype.kind not in kinds:
        raise DataError(
            f"{file.name} holds {dtype}, and ids must be integers. Save them with .astype(np.int32)."
        )
    if len(shape) != 1:
        raise DataError(
            f"{file.name} has the shape {shape}, and a token file must have one dimension. Save it with "
            ".reshape(-1), or pass np.load(path, mmap_mode='r').reshape(-1) in place of a corpus."
        )
    return checked_extent(file, offset, shape[0], dtype, "its .npy header")


def _parse(file: File, header: bytes) -> tuple[tuple[int], np.dtype]:
    parse = np.lib.format.read_array_header_1_0 if header[6] == 1 else np.lib.format.read_array_header_2_0
    try:
        with warnings.catch_warnings(action="ignore"):
            shape, _, dtype = parse(io.BytesIO(header[8:]))
    except Exception:  # It goes through Python's own parser, which raises errors of many kinds.
        raise _damaged(file, "its header cannot be read") from None
    return shape, dtype  # type: ignore[return-value]


def write_header(array: GrowingArray) -> IO[bytes]:
    """Writes the header into the room that `array` left for it, and returns the file."""
    array.file.seek(0)
    fields = {"descr": array.dtype.str, "fortran_order": False, "shape": (array.length,)}
    np.lib.format.write_array_header_1_0(array.file, fields)
    return array.file


def write(target: Target, chunks: Iterable[TokenChunk]) -> Summary:
    with target.temporary_files() as (file,):
        write_header(ids := write_ids(file, chunks, HEADER))
    return target.summary(ids.dtype.name, ids.length)


FORMAT = Format("npy", "one NumPy array", read, write)
