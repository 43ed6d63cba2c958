"""Files that are read by byte range, on a filesystem or in memory. A read fails if its file has changed."""

import contextlib
import io
import operator
import os
import stat
import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import NamedTuple, cast

import numpy as np

from jaxloader.errors import DataError
from jaxloader.storage import mounts

HEAD_BYTES = 4096
"""The number of bytes at the start of a file that is enough to detect its format."""

_LONG_READ = 1 << 17  # The kernel's read-ahead is turned off for reads shorter than this.
_MOUNT_READ = 1 << 20  # A longer read from a network mount is split, so that its parts overlap in time.
_OPEN_SECONDS = 0.5  # How long a thread waits for the others to open a file. One of them may have failed.
_version = operator.attrgetter("st_size", "st_mtime_ns", "st_ino")


class FileChangedError(DataError):
    """The file called `name` is no longer the version that was opened."""

    name: str


class ReadRequest(NamedTuple):
    """A request to fill `target` with the bytes of `file` that start at `offset`."""

    file: "File"
    offset: int
    target: memoryview


class File:
    """One version of a file. It holds no open descriptor, and it pickles as its path and version."""

    name: str
    """The name for messages and spans. It contains no secrets."""
    size: int
    remote = False
    """Whether a read waits for a network, so that callers should ask for many ranges at once."""
    advice = "Restore the original file, or call load_tokens again to read the new content."
    """The last sentence of the error about a changed file. The code that opens a file may replace it."""

    @staticmethod
    def fill(requests: Sequence[ReadRequest]) -> None:
        """Serves requests for files of this class, concurrently where that helps."""
        raise NotImplementedError

    def check(self) -> None:
        """Raises `DataError` if the file has changed. It does nothing where every read checks that itself."""

    def read(self, offset: int, count: int) -> bytes:
        """Returns `count` bytes from `offset`, or fewer if the file ends."""
        target = bytearray(max(0, min(count, self.size - offset)))
        if target:
            self.fill([ReadRequest(self, offset, memoryview(target))])
        return bytes(target)

    def changed(self, how: str) -> FileChangedError:
        """Returns the error to raise when the file is no longer the version that was opened."""
        error = FileChangedError(f"{self.name} changed after it was opened: {how}. {self.advice}")
        error.name = self.name
        return error


def fill(requests: Iterable[ReadRequest]) -> None:
    """Serves requests for files of any classes."""
    by_class = defaultdict(list)
    for request in requests:
        by_class[type(request.file).fill].append(request)
    for serve, group in by_class.items():
        serve(group)


class Extent(NamedTuple):
    """An array of `length` numbers of `dtype`, stored contiguously in `file` from byte `offset`."""

    file: File
    offset: int
    length: int
    dtype: np.dtype

    def request(self, start: int, target: np.ndarray) -> ReadRequest:
        """Returns a request to fill `target`, a contiguous array of this dtype, from index `start`."""
        return ReadRequest(self.file, self.offset + start * self.dtype.itemsize, target.view(np.uint8).data)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns the numbers from `start` to `stop`."""
        numbers = np.empty(stop - start, self.dtype)
        if stop > start:
            self.file.fill([self.request(start, numbers)])
        return numbers


class FileStream(io.RawIOBase):
    """A seekable binary stream over a `File`."""

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readall(self) -> bytes:
        return self.read(max(0, self._file.size - self._position)) or b""

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        target = memoryview(buffer).cast("B")[: max(0, self._file.size - self._position)]
        if target:
            self._file.fill([ReadRequest(self._file, self._position, target)])
        self._position += len(target)
        return len(target)


class LocalFile(File):
    """A regular file on a disk or a mount, identified by its absolute path, size, modification time and inode.

    A file on a FUSE or network mount is `remote`. It is never memory-mapped, because a page fault would block
    its thread while that holds the GIL, and an I/O error would kill the process with SIGBUS.
    """

    def __init__(self, path: str, name: str | None = None) -> None:
        self.path = path
        self.name = name or path
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Opening a pipe would wait for a writer.
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise DataError(f"{self.name} is not a regular file. Save the data to a file and pass that.")
            self.size, self._modified, self._inode = _version(status)
            self.remote = mounts.is_network(descriptor)
            self._head_checksum = self._checksum_head(descriptor)
        finally:
            os.close(descriptor)

    def open(self) -> int:
        """Returns a descriptor, which the caller must `verify` and close."""
        try:
            return os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        except (FileNotFoundError, NotADirectoryError):
            raise self.changed("it no longer exists") from None

    def verify(self, descriptor: int) -> None:
        """Raises `DataError` unless `descriptor` refers to this version of the file."""
        status = os.fstat(descriptor)
        if status.st_size != self.size:
            raise self.changed(f"it had {self.size:,} bytes and now has {status.st_size:,}")
        if status.st_mtime_ns != self._modified:
            raise self.changed("its modification time is different")
        if status.st_ino != self._inode:
            # A filesystem without a block device, such as a mounted bucket, may give one file a new inode.
            if os.major(status.st_dev) or self._checksum_head(descriptor) != self._head_checksum:
                raise self.changed("it was replaced by another file")
            self._inode = status.st_ino

    def check(self) -> None:
        try:
            if _version(os.stat(self.path)) == (self.size, self._modified, self._inode):
                return
        except (FileNotFoundError, NotADirectoryError):
            pass
        self._read_all([])  # This finds out what is different.

    def read(self, offset: int, count: int) -> bytes:
        if not 0 < count <= HEAD_BYTES:
            return super().read(offset, count)
        descriptor = self.open()  # A fast path, for the headers of thousands of shards.
        try:
            data = bytearray(max(0, min(count, self.size - offset)))
            complete = self._read_fully(descriptor, offset, memoryview(data))
            self.verify(descriptor)
        finally:
            os.close(descriptor)
        return bytes(data) if complete else super().read(offset, count)

    @staticmethod
    def fill(requests: Sequence[ReadRequest]) -> None:
        on_disk: dict[LocalFile, list[ReadRequest]] = defaultdict(list)
        on_mount: dict[LocalFile, list[ReadRequest]] = defaultdict(list)
        for request in requests:
            (on_mount if request.file.remote else on_disk)[cast(LocalFile, request.file)].append(request)
        if len(requests) > 2:  # Ask the disk for every missing page before waiting for the first.
            on_disk = {file: file._try_each(group, _read_or_prefetch) for file, group in on_disk.items()}
        for file, group in on_disk.items():
            if group:
                file._read_all(group)
        if on_mount:
            LocalFile._read_in_threads(on_mount)

    @staticmethod
    def _read_in_threads(groups: dict["LocalFile", list[ReadRequest]]) -> None:
        """Spreads the reads over threads. Each has its own descriptor, as a mount may serialize reads on one.

        A file's threads all open it before any of them reads. On many FUSE mounts, opening a file drops its
        cached pages, and so waits for every read that is in progress.
        """
        tasks = []
        for file, group in groups.items():
            parts = [
                ReadRequest(file, offset + at, target[at : at + _MOUNT_READ])
                for _, offset, target in group
                for at in range(0, len(target), _MOUNT_READ)
            ]
            count = min(len(parts), -(-mounts.READ_THREADS // len(groups)))
            opened = threading.Barrier(count, timeout=_OPEN_SECONDS)
            tasks += [partial(file._read_all, parts[first::count], opened) for first in range(count)]
        mounts.run_in_threads(tasks)

    def _read_all(self, requests: list[ReadRequest], opened: threading.Barrier | None = None) -> None:
        if self._try_each(requests, self._read_fully, opened):
            raise self.changed(f"it now has fewer than {self.size:,} bytes")

    def _try_each(
        self,
        requests: list[ReadRequest],
        read: Callable[[int, int, memoryview], bool],
        opened: threading.Barrier | None = None,
    ) -> list[ReadRequest]:
        """Calls `read` for each request with one descriptor, and returns the requests that it did not finish."""
        descriptor = self.open()
        try:
            if opened:
                with contextlib.suppress(threading.BrokenBarrierError):
                    opened.wait()
            if requests and len(requests[0].target) < _LONG_READ:
                _fadvise(descriptor, 0, 0, "RANDOM")
            unfinished = [each for each in requests if not read(descriptor, each.offset, each.target)]
            self.verify(descriptor)  # Verifying afterwards also detects a write during the reads.
            return unfinished
        finally:
            os.close(descriptor)

    def _read_fully(self, descriptor: int, offset: int, target: memoryview) -> bool:
        """Fills `target`, and returns False if the file ends first."""
        try:
            while target and (count := os.preadv(descriptor, [target[: 1 << 30]], offset)):
                offset, target = offset + count, target[count:]
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.name) from None
        return not target

    def _checksum_head(self, descriptor: int) -> int:
        _fadvise(descriptor, 0, 0, "RANDOM")
        head = memoryview(bytearray(min(self.size, HEAD_BYTES)))
        self._read_fully(descriptor, 0, head)
        return zlib.crc32(head)


def _fadvise(descriptor: int, offset: int, count: int, advice: str) -> None:
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, offset, count, getattr(os, f"POSIX_FADV_{advice}"))


def _read_or_prefetch(descriptor: int, offset: int, target: memoryview) -> bool:
    """Fills `target` if the page cache has its bytes. Otherwise tells the kernel to fetch them, and returns False."""
    try:
        if os.preadv(descriptor, [target], offset, os.RWF_NOWAIT) == len(target):
            return True
    except (OSError, AttributeError):  # A miss, or no RWF_NOWAIT. A real error recurs in the blocking read.
        pass
    _fadvise(descriptor, offset, len(target), "WILLNEED")
    return False


class MemoryFile(File):
    """A contiguous array that is read as if it were a file."""

    name = ""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.size = array.nbytes

    @staticmethod
    def fill(requests: Sequence[ReadRequest]) -> None:
        for file in {request.file for request in requests}:
            file.check()
        for file, offset, target in requests:
            target[:] = cast(MemoryFile, file).array.view(np.uint8).data[offset : offset + len(target)]


class DecodedFile(MemoryFile):
    """The array that `decode` makes from `source`. It pickles without the array, and then decodes again."""

    def __init__(self, source: File, decode: Callable[[File], np.ndarray]) -> None:
        self.source, self._decode = source, decode
        self.name, self.size = source.name, self.array.nbytes

    @cached_property
    def array(self) -> np.ndarray:  # type: ignore[override]
        return self._decode(self.source)

    def check(self) -> None:
        self.source.check()

    def __getstate__(self) -> dict[str, object]:
        return {key: value for key, value in vars(self).items() if key != "array"}
