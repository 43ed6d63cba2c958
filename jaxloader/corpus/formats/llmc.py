"""llm.c: a header of 256 int32s (magic number, version, token count, zeros), then the ids."""

import struct
from collections.abc import Iterable
from functools import partial

import numpy as np

from jaxloader.arguments import INT32_MAX
from jaxloader.corpus.formats.base import (
    Candidate,
    Format,
    Target,
    checked_extent,
    damaged_file_error,
    write_ids,
)
from jaxloader.corpus.output import Summary, TokenChunk
from jaxloader.corpus.shards import Shard
from jaxloader.errors import DataError

HEADER = 1024
STREAMS: dict[int, tuple[int, np.dtype]] = {20240520: (1, np.dtype("<u2")), 20240801: (7, np.dtype("<u4"))}
"""The version and dtype that go with each magic number."""

_OTHERS = {20240522: "evaluation examples", 20240328: "a tokenizer", 20240326: "model weights"}
_damaged = partial(damaged_file_error, "llm.c file")


def read(candidate: Candidate) -> Shard | None:
    file, head = candidate.file, candidate.head
    magic, version, count = struct.unpack("<3I", head[:12].ljust(12, b"\0"))
    if magic in _OTHERS:
        raise DataError(
            f"{file.name} is an llm.c file of {_OTHERS[magic]} (magic number {magic}), not a stream of "
            "tokens. Leave it out."
        )
    if magic not in STREAMS:
        blank = not any(head[12:HEADER])
        if blank and count and file.size in (HEADER + 2 * count, HEADER + 4 * count):
            raise _damaged(file, f"its header has the magic number {magic}, not one of {list(STREAMS)}")
        return None
    if file.size < HEADER:
        raise _damaged(file, f"its header takes {HEADER:,} bytes, but the file has {file.size:,}")
    expected, dtype = STREAMS[magic]
    if version != expected:
        raise _damaged(
            file, f"it has version {version}, but the magic number {magic} goes with version {expected}"
        )
    return Shard("llmc", checked_extent(file, HEADER, count, dtype, "its llm.c header"))


def write(target: Target, chunks: Iterable[TokenChunk]) -> Summary:
    _check_count(target.tokens or 0)
    with target.temporary_files() as (file,):
        ids = write_ids(file, chunks, HEADER)
        _check_count(ids.length)
        magic = next(magic for magic, (_, dtype) in STREAMS.items() if dtype == ids.dtype)
        file.seek(0)
        file.write(struct.pack("<3i", magic, STREAMS[magic][0], ids.length))
    return target.summary(ids.dtype.name, ids.length)


def _check_count(count: int) -> None:
    if count > INT32_MAX:
        raise DataError(
            f"An llm.c file holds at most {INT32_MAX:,} tokens, and this corpus has {count:,}. "
            "Convert it in parts (jl.split makes them), or choose another format."
        )


FORMAT = Format("llmc", "llm.c's header, then the ids", read, write)
