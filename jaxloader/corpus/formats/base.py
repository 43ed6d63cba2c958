"""The interface of a token format, and helpers that the readers and writers share."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np

from jaxloader.corpus.index import unsorted_ends_error
from jaxloader.corpus.manifest import TokenizerInfo
from jaxloader.corpus.output import GrowingArray, Summary, TokenChunk
from jaxloader.corpus.shards import Shard
from jaxloader.errors import DataError
from jaxloader.storage.files import HEAD_BYTES, Extent, File
from jaxloader.storage.locations import Location, require_file_name
from jaxloader.terminal import warn

COPY_AGAIN = "Copy, download or write it again"
LFS = b"version https://git-lfs"
LFS_POINTER = "a Git LFS pointer, not the file that it stands for. Run `git lfs pull`"

_CHECKED_ENDS = 8192


class Candidate(NamedTuple):
    """A file whose format is not known yet."""

    location: Location
    file: File
    head: bytes
    """The first `HEAD_BYTES` bytes."""
    dtype: np.dtype | None
    """The dtype that the user passed."""


class Target(NamedTuple):
    """Where a format writes to, and what is known in advance about the ids."""

    location: Location
    overwrite: bool
    check_files: Callable[[Sequence[Location]], None]
    """Raises unless these files, the first of which holds the ids, may be written and can be read back."""
    tokens: int | None = None
    tokenizer: TokenizerInfo | None = None

    @contextlib.contextmanager
    def temporary_files(self, *side_names: str) -> Iterator[list[IO[bytes]]]:
        """Yields temporary files, which then become `location` and its side files with these names."""
        folder = require_file_name(self.location).parent
        files = [folder / name for name in (self.location.name, *side_names)]
        self.check_files(files)
        with contextlib.ExitStack() as stack:
            temporaries = [stack.enter_context(folder.temporary_file()) for _ in files]
            yield temporaries
            # Ids without their side files would open as raw ones. So they are deleted first, and published last.
            if self.overwrite and side_names:
                folder.delete([self.location.name])
            for file, temporary in reversed(list(zip(files, temporaries, strict=True))):
                file.publish(temporary, replace=self.overwrite)

    def summary(self, dtype: str, tokens: int, documents: int | None = None) -> Summary:
        return Summary(path=str(self.location), dtype=dtype, tokens=tokens, documents=documents)


class Format(NamedTuple):
    """One file format for token ids."""

    name: str
    about: str
    """One line, for the command's help."""
    read: Callable[[Candidate], Shard | None]
    """Returns None if the file has another format."""
    write: Callable[[Target, Iterable[TokenChunk]], Summary]
    holds: tuple[str, ...] = ()
    """Which of a chunk's "ends", "mask" and "columns" it writes."""
    side_files: Callable[[Location], list[Location]] = lambda _: []
    """Returns the files that would be read along with this token file."""
    owner: Callable[[Location], Location | None] = lambda _: None
    """Returns the token file that a side file belongs to. That file may be missing."""


def damaged_file_error(kind: str, file: File, cause: str) -> DataError:
    return DataError(f"{file.name} is a damaged or cut-off {kind}: {cause}. {COPY_AGAIN}.")


def side_file(location: Location) -> tuple[File, bytes]:
    """Opens an index or another side file, and returns it with its first bytes."""
    file = location.file()
    if (head := file.read(0, HEAD_BYTES)).startswith(LFS):
        raise DataError(f"{file.name} is {LFS_POINTER}")
    return file, head


def checked_extent(file: File, offset: int, count: int, dtype: np.dtype, source: str) -> Extent:
    """Returns the `count` ids from `offset`, which must end at the end of the file. `source` gave the count."""
    size = offset + count * dtype.itemsize
    if size != file.size:
        fault = "is cut off" if file.size < size else "is too long"
        raise DataError(
            f"{file.name} {fault}: {source} promises {count:,} {dtype.name} tokens, which make {size:,} "
            f"bytes, but the file has {file.size:,}. {COPY_AGAIN}."
        )
    return Extent(file, offset, count, dtype)


def last_end(ends: Extent) -> int:
    """Returns the end of the last document. It checks the last ends now; the others are checked when read."""
    last = np.append(np.int64(0), ends.read(max(0, ends.length - _CHECKED_ENDS), ends.length))
    if (last[1:] < last[:-1]).any():
        raise unsorted_ends_error(ends.file)
    return int(last[-1])


def write_ids(
    file: IO[bytes], chunks: Iterable[TokenChunk], offset: int = 0, ends: GrowingArray | None = None
) -> GrowingArray:
    """Writes the ids after `offset` bytes, in 16 bits if they all fit, and the documents' ends to `ends`."""
    ids = GrowingArray(file, np.uint16, offset)
    for chunk in chunks:
        if ends is not None and chunk.ends is not None:
            ends.append(chunk.ends + ids.length)
        ids.append_ids(chunk.ids)
    if ends is not None and not ends.length:
        warn("The source has no document ends, so the index holds it as one document.")
        ends.append(np.array([ids.length]))
    return ids
