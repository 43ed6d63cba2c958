"""Megatron: raw ids in NAME.bin, and their dtype, sequences and documents in NAME.idx."""

import os
import struct
from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO

import numpy as np

from jaxloader.arguments import INT32_MAX
from jaxloader.corpus.formats.base import (
    Candidate,
    Format,
    Target,
    checked_extent,
    damaged_file_error,
    side_file,
    write_ids,
)
from jaxloader.corpus.index import ShardIndex
from jaxloader.corpus.output import GrowingArray, Summary, TokenChunk
from jaxloader.corpus.shards import Shard
from jaxloader.errors import DataError
from jaxloader.storage.files import Extent, File
from jaxloader.storage.locations import Location

MAGIC = b"MMIDIDX\0\0"

_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
_CHECKED = 4096  # This many entries at each end are checked on opening; the others when they are read.
_damaged = partial(damaged_file_error, "Megatron index")


def side_files(file: Location) -> list[Location]:
    """Returns the index of a token file. NAME.idx belongs to NAME.bin if that exists, or else to any NAME.*."""
    folder, name = file.parent, file.name
    for stem in (os.path.splitext(name)[0], name):
        if folder.has(f"{stem}.idx") and (name == f"{stem}.bin" or not folder.has(f"{stem}.bin")):
            return [folder / f"{stem}.idx"]
    return []


def owner(side: Location) -> Location | None:
    if not side.name.endswith(".idx"):
        return None
    folder, stem = side.parent, side.name.removesuffix(".idx")
    for name in (f"{stem}.bin", stem):
        if folder.has(name):
            return folder / name
    siblings = listing.files if (listing := folder.listing()) else ()
    renamed = [name for name in siblings if os.path.splitext(name)[0] == stem and name != side.name]
    return folder / (renamed[0] if len(renamed) == 1 else f"{stem}.bin")


def read(candidate: Candidate) -> Shard | None:
    if not (found := side_files(candidate.location)):
        return None
    file, (index, head) = candidate.file, side_file(found[0])
    dtype, sequences, bound_count = _header(index, head, file)
    lengths = Extent(index, _HEADER.size, sequences, np.dtype("<i4"))
    offsets = Extent(index, _HEADER.size + 4 * sequences, sequences, np.dtype("<i8"))
    bounds = Extent(index, _HEADER.size + 12 * sequences, bound_count, np.dtype("<i8"))

    size = 0
    for start, stop in _both_ends(sequences):
        sizes, places = lengths.read(start, stop).astype(np.int64) * dtype.itemsize, offsets.read(start, stop)
        begins = places[0] >= 0 and not places[0] % dtype.itemsize if start else places[0] == 0
        if not (begins and sizes.min() >= 0 and np.array_equal(np.diff(places), sizes[:-1])):
            raise _damaged(index, "the offsets of its sequences do not follow from their lengths")
        size = int(places[-1]) + int(sizes[-1])
    tokens = checked_extent(file, 0, size // dtype.itemsize, dtype, f"its index {index.name}")

    for start, stop in _both_ends(bound_count):
        values = bounds.read(start, stop)
        closed = stop < bound_count or values[-1] == sequences or bound_count == 1
        if (values[1:] < values[:-1]).any() or (start == 0 and values[0] != 0) or not closed:
            raise _damaged(index, f"its document bounds do not rise from 0 to its {sequences:,} sequences")
    if bound_count <= 1 and sequences:  # Its writer never closed a document.
        return Shard("megatron", tokens)
    ends = Extent(index, bounds.offset + 8, max(0, bound_count - 1), bounds.dtype)
    return Shard("megatron", tokens, ShardIndex(ends, offsets))


def _header(index: File, head: bytes, file: File) -> tuple[np.dtype, int, int]:
    if not MAGIC.startswith(head[: len(MAGIC)]):
        raise DataError(
            f"{index.name} is beside {file.name}, but is not a Megatron index: it begins with "
            f"{head[:9]!r}, not {MAGIC!r}. Copy it again, or move it away to read the token file alone."
        )
    if len(head) < _HEADER.size:
        raise _damaged(index, f"its header takes {_HEADER.size} bytes, but the file has {index.size}")
    _, version, code, sequences, bounds = _HEADER.unpack_from(head)
    if version != 1:
        raise _damaged(index, f"its version is {version}, not 1")
    if code not in _DTYPES:
        raise _damaged(index, f"its dtype code is {code}, not one from 1 to 8")
    if (dtype := np.dtype(_DTYPES[code])).kind == "f":
        raise DataError(
            f"{index.name} describes {dtype} values, and ids must be integers. Pass a token dataset."
        )
    size = _HEADER.size + 12 * sequences + 8 * bounds
    if index.size not in (size, size + sequences):  # A multimodal index ends with a byte for each sequence.
        raise _damaged(
            index,
            f"{sequences:,} sequences and {bounds:,} document bounds take {size:,} bytes, but the file has "
            f"{index.size:,}",
        )
    return dtype, sequences, bounds


def _both_ends(count: int) -> list[tuple[int, int]]:
    if count > 2 * _CHECKED:
        return [(0, _CHECKED), (count - _CHECKED, count)]
    return [(0, count)] if count else []


def write(target: Target, chunks: Iterable[TokenChunk]) -> Summary:
    folder, name = target.location.parent, target.location.name
    stem = name[:-4] if name.endswith((".bin", ".idx")) else name
    target = target._replace(location=folder / f"{stem}.bin")
    with target.temporary_files(f"{stem}.idx") as (file, index), folder.temporary_file() as scratch:
        ids = write_ids(file, chunks, ends=(ends := GrowingArray(scratch, np.int64)))
        dtype = ids.dtype if ids.dtype == np.uint16 else np.dtype("<i4")
        write_index(index, ends, dtype)
    return target.summary(dtype.name, ids.length, ends.length)


def write_index(
    file: IO[bytes], ends: Iterable[np.ndarray], dtype: np.dtype, longest: int = INT32_MAX
) -> None:
    """Writes the index of documents with these ends. `ends` is iterated several times.

    A document is one sequence, or several where it has more than `longest` tokens.
    """

    def blocks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The lengths of the sequences, and how many of them each document has."""
        previous = 0
        for block in ends:
            lengths, previous = np.diff(block, prepend=previous), block[-1]
            counts = np.maximum(1, -(-lengths // longest))
            sequences = np.full(counts.sum(), longest, np.int64)
            sequences[np.cumsum(counts) - 1] = lengths - (counts - 1) * longest
            yield sequences, counts

    sequence_count, documents = np.sum([(len(lengths), len(counts)) for lengths, counts in blocks()], axis=0)
    code = next(code for code, name in _DTYPES.items() if dtype == name)
    file.write(_HEADER.pack(MAGIC, 1, code, sequence_count, documents + 1))
    file.writelines(lengths.astype("<i4").data for lengths, _ in blocks())
    file.writelines(_running(lengths * dtype.itemsize for lengths, _ in blocks()))
    file.writelines(_running(counts for _, counts in blocks()))
    file.write(struct.pack("<q", sequence_count))


def _running(blocks: Iterable[np.ndarray]) -> Iterator[memoryview]:
    """Yields the exclusive cumulative sum of these blocks, as little-endian int64."""
    total = 0
    for block in blocks:
        sums = total + np.cumsum(block)
        yield (sums - block).astype("<i8").data
        total = sums[-1]


FORMAT = Format(
    "megatron", "DST.bin and DST.idx, with document ends", read, write, ("ends",), side_files, owner
)
