"""What a token format is, and what the readers and writers of all formats share."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np

from jaxloader.corpus.index import unsorted_ends_error
from jaxloader.corpus.manifest import TokenizerInfo
from jaxloader.corpus.output import Chunk, GrowingArray, Summary
from jaxloader.corpus.shards import Shard
from jaxloader.errors import DataError
from jaxloader.storage.extent import Extent
from jaxloader.storage.files import EDGE, File
from jaxloader.storage.locations import Location, as_file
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
    """The first `EDGE` bytes."""
    dtype: np.dtype | None
    """What the user says the ids are."""


class Target(NamedTuple):
    """Where a format is to write, and what is known beforehand of the ids."""

    location: Location
    overwrite: bool
    check_room: Callable[[Sequence[Location]], None]
    """Raises unless these files, the first of which holds the ids, may be written and will read back."""
    tokens: int | None = None
    tokenizer: TokenizerInfo | None = None

    @contextlib.contextmanager
    def drafts(self, *side_names: str) -> Iterator[list[IO[bytes]]]:
        """Files to fill, which then become `location` and its side files of these names."""
        folder = as_file(self.location).parent
        files = [folder / name for name in (self.location.name, *side_names)]
        self.check_room(files)
        with contextlib.ExitStack() as stack:
            drafts = [stack.enter_context(folder.temporary_file()) for _ in files]
            yield drafts
            # Ids without their side files would open as raw ones. So they are deleted first, and published last.
            if self.overwrite and side_names:
                folder.delete([self.location.name])
            for file, draft in reversed(list(zip(files, drafts, strict=True))):
                file.publish(draft, replace=self.overwrite)

    def summary(self, dtype: str, tokens: int, documents: int | None = None) -> Summary:
        return Summary(path=str(self.location), dtype=dtype, tokens=tokens, documents=documents)


class Format(NamedTuple):
    """A way to store ids."""

    name: str
    about: str
    """One line, for the command's help."""
    read: Callable[[Candidate], Shard | None]
    """Gives None if the file is of another format."""
    write: Callable[[Target, Iterable[Chunk]], Summary]
    holds: tuple[str, ...] = ()
    """Which of a chunk's "ends", "mask" and "columns" it writes."""
    side_files: Callable[[Location], list[Location]] = lambda _: []
    """The files that would be read along with this one."""
    owner: Callable[[Location], Location | None] = lambda _: None
    """The token file, which may be missing, that this is a side file of."""


def damaged_file_error(kind: str, file: File, cause: str) -> DataError:
    return DataError(f"{file.name} is a damaged or cut-off {kind}: {cause}. {COPY_AGAIN}")


def side_file(location: Location) -> tuple[File, bytes]:
    """A file that describes a token file, and its first bytes."""
    file = location.file()
    if (head := file.read(0, EDGE)).startswith(LFS):
        raise DataError(f"{file.name} is {LFS_POINTER}")
    return file, head


def checked_extent(file: File, offset: int, count: int, dtype: np.dtype, source: str) -> Extent:
    """The `count` ids from `offset`, which `source` promises and which must fill the file exactly."""
    size = offset + count * dtype.itemsize
    if size != file.size:
        fault = "is cut off" if file.size < size else "is too long"
        raise DataError(
            f"{file.name} {fault}: {source} promises {count:,} {dtype.name} tokens, which make {size:,} "
            f"bytes, but the file has {file.size:,}. {COPY_AGAIN}"
        )
    return Extent(file, offset, count, dtype)


def last_end(ends: Extent) -> int:
    """The end of the last document. The ends just before it are checked now, and others when they are read."""
    last = np.append(0, ends.read(max(0, ends.length - _CHECKED_ENDS), ends.length))
    if (last[1:] < last[:-1]).any():
        raise unsorted_ends_error(ends.file)
    return int(last[-1])


def write_ids(
    file: IO[bytes], chunks: Iterable[Chunk], offset: int = 0, ends: GrowingArray | None = None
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
