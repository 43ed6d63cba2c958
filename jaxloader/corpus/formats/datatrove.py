"""datatrove: raw ids in NAME.ds, document ends in NAME.ds.index, and the ids' width in NAME.ds.metadata.

NAME.ds.loss, if there is one, has a byte for each id that says whether it is learned.
"""

import os
import re
from collections.abc import Iterable

import numpy as np

from jaxloader.corpus.formats.base import (
    Candidate,
    Format,
    Target,
    checked_extent,
    damaged_file_error,
    last_end,
    side_file,
    write_ids,
)
from jaxloader.corpus.formats.raw import UINT32, guess_dtype
from jaxloader.corpus.index import ShardIndex
from jaxloader.corpus.output import GrowingArray, Summary, TokenChunk
from jaxloader.corpus.shards import Shard
from jaxloader.errors import DataError
from jaxloader.storage.files import Extent
from jaxloader.storage.locations import Location
from jaxloader.terminal import warn

_SIDE_SUFFIXES = (".index", ".metadata", ".loss")


def read(candidate: Candidate) -> Shard | None:
    if not (sides := {os.path.splitext(side.name)[1]: side for side in side_files(candidate.location)}):
        return None
    file, (index, metadata, loss) = candidate.file, map(sides.get, _SIDE_SUFFIXES)
    width, count = _metadata(metadata) if metadata else (None, None)
    if index:
        count = last_end(ends := _ends(index))
        documents, source = ShardIndex(ends), f"its index {ends.file.name}"
    elif width is not None:
        warn(f"{file.name}.index is missing, so {file.name} has no document ends")
        documents, source = None, f"{file.name}.metadata"
        count = -(-file.size // width) if count is None else count
    else:
        return None
    if width is None and file.size not in (2 * count, 4 * count):
        raise DataError(
            f"{file.name} and its index disagree: {count:,} tokens make {2 * count:,} or {4 * count:,} "
            f"bytes, but the file has {file.size:,}. Copy both files again."
        )
    dtype = np.dtype(f"<u{width or (file.size // count if count else 2)}")
    if width is None and count >= 128 and guess_dtype(candidate.head) == UINT32:
        dtype = UINT32  # If the file was cut off at exactly half, the size check below reports that.
    tokens, mask = checked_extent(file, 0, count, dtype, source), None
    if loss:
        mask = checked_extent(side_file(loss)[0], 0, count, np.dtype(np.uint8), source)
    return Shard("datatrove", tokens, documents, mask=mask)


def _metadata(location: Location) -> tuple[int | None, int | None]:
    """Returns the bytes per id and the token count, or None for each that is missing, as in old files."""
    file, head = side_file(location)
    first, second, *_ = (line.strip() for line in (*head.splitlines(), b"", b""))
    _, bar, width = first.rpartition(b"|")
    if bar and width not in (b"2", b"4"):
        cause = f"its first line must end with |2 or |4, the bytes per id, not with {width!r:.40}"
        raise damaged_file_error("datatrove metadata file", file, cause)
    return int(width) if bar else None, int(second) if re.fullmatch(rb"[0-9]{1,19}", second) else None


def _ends(location: Location) -> Extent:
    file, _ = side_file(location)
    if file.size % 8:
        raise damaged_file_error(
            "datatrove index", file, f"its {file.size:,} bytes are not a whole number of 8-byte ends"
        )
    return Extent(file, 0, file.size // 8, np.dtype("<i8"))


def side_files(file: Location) -> list[Location]:
    folder, name = file.parent, file.name
    return [folder / (name + end) for end in _SIDE_SUFFIXES if folder.has(name + end)]


def owner(side: Location) -> Location | None:
    if not side.name.endswith(_SIDE_SUFFIXES):
        return None
    folder, (stem, suffix) = side.parent, os.path.splitext(side.name)
    if folder.has(stem):
        return folder / stem
    if suffix == ".metadata" and folder.has(f"000_{stem}"):  # The merger's total for 000_NAME.ds and so on.
        return folder / f"000_{stem}"
    return folder / stem if stem.endswith(".ds") else None


def write(target: Target, chunks: Iterable[TokenChunk]) -> Summary:
    name = target.location.name
    with target.temporary_files(f"{name}.index", f"{name}.metadata") as (file, index, metadata):
        ids = write_ids(file, chunks, ends=(ends := GrowingArray(index, np.int64)))
        tokenizer = re.sub(r"[|\s]", "_", target.tokenizer.name) if target.tokenizer else "unknown"
        lines = f"{tokenizer}|{ids.dtype.itemsize}\n{ids.length}\n{ids.length} T"
        metadata.write(lines.encode(errors="replace"))
    return target.summary(ids.dtype.name, ids.length, ends.length)


FORMAT = Format(
    "datatrove",
    "DST, DST.index and DST.metadata, with document ends",
    read,
    write,
    ("ends",),
    side_files,
    owner,
)
