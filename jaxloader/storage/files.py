"""Bytes on a local disk or in memory, read by range, and known to be the bytes that were opened."""

import io
import operator
import os
import stat
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from jaxloader.errors import DataError

HEAD_BYTES = 4096
"""How many bytes from the start of a file are enough to tell its format."""

_LONG_READ = 1 << 17
_version = operator.attrgetter("st_size", "st_mtime_ns", "st_ino")


class ReadRequest(NamedTuple):
    """Asks for `target` to be filled with the bytes of `file` from `offset`."""

    file: "File"
    offset: int
    target: memoryview


class File:
    """One version of a file. Holds no descriptor, and pickles as its place and version."""

    name: str
    """For messages and spans: free of secrets."""
    size: int
    remote = False

    @staticmethod
    def fill(requests: Sequence[ReadRequest]) -> None:
        """Serves requests, all for files of this kind, as concurrently as the kind allows."""
        raise NotImplementedError

    def check(self) -> None:
        """Raises `DataError` if the file has changed. Does nothing where each read finds that out."""

    def read(self, offset: int, count: int) -> bytes:
        """`count` bytes from `offset`, or as many as there are."""
        target = bytearray(max(0, min(count, self.size - offset)))
        if target:
            self.fill([ReadRequest(self, offset, memoryview(target))])
        return bytes(target)

    def changed(self, how: str) -> DataError:
        return DataError(
            f"{self.name} changed after it was opened: {how}. Put the original back, or call load_tokens "
            "again to read the new content"
        )


def fill(requests: Iterable[ReadRequest]) -> None:
    """Serves requests for files of any kinds."""
    by_kind = defaultdict(list)
    for request in requests:
        by_kind[type(request.file).fill].append(request)
    for serve, group in by_kind.items():
        serve(group)


class FileStream(io.RawIOBase):
    """A file as a stream that can seek."""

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
    """A regular file, known by its absolute path, size, modification time and inode."""

    def __init__(self, path: str, name: str | None = None) -> None:
        self.path = path
        self.name = name or path
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Opening a pipe would wait for a writer.
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise DataError(f"{self.name} is not a regular file. Save the ids to a file and pass that")
            self.size, self._modified, self._inode = _version(status)
            self._head = _checksum_head(descriptor)
        finally:
            os.close(descriptor)

    def open(self) -> int:
        """A descriptor, for the caller to verify and close."""
        try:
            return os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        except (FileNotFoundError, NotADirectoryError):
            raise self.changed("it is no longer there") from None

    def verify(self, descriptor: int) -> None:
        """Raises `DataError` unless `descriptor` is this version of the file."""
        status = os.fstat(descriptor)
        if status.st_size != self.size:
            raise self.changed(f"it had {self.size:,} bytes and now has {status.st_size:,}")
        if status.st_mtime_ns != self._modified:
            raise self.changed("its modification time is different")
        if status.st_ino != self._inode:
            # Mounted buckets, which have no device, number the same file anew from time to time.
            if os.major(status.st_dev) or _checksum_head(descriptor) != self._head:
                raise self.changed("another file has taken its place")
            self._inode = status.st_ino

    def check(self) -> None:
        try:
            if _version(os.stat(self.path)) == (self.size, self._modified, self._inode):
                return
        except (FileNotFoundError, NotADirectoryError):
            pass
        self._read_each([], _read_fully)

    def read(self, offset: int, count: int) -> bytes:
        if not 0 < count <= HEAD_BYTES:
            return super().read(offset, count)
        descriptor = self.open()  # The short way, for the headers of thousands of shards.
        try:
            data = os.pread(descriptor, count, offset)
            self.verify(descriptor)
        finally:
            os.close(descriptor)
        return data if len(data) == min(count, self.size - offset) else super().read(offset, count)

    def _read_each(
        self, requests: list[ReadRequest], read: Callable[[int, ReadRequest], bool]
    ) -> list[ReadRequest]:
        """Applies `read` under one descriptor, and returns the requests that it did not finish."""
        descriptor = self.open()
        try:
            if requests and len(requests[0].target) < _LONG_READ:
                _advise(descriptor, 0, 0, "RANDOM")
            unfinished = [request for request in requests if not read(descriptor, request)]
            self.verify(descriptor)  # Afterwards, so that a write during the reads is seen too.
            return unfinished
        finally:
            os.close(descriptor)

    @staticmethod
    def fill(requests: Sequence[ReadRequest]) -> None:
        groups: dict[LocalFile, list[ReadRequest]] = defaultdict(list)
        for request in requests:
            groups[cast(LocalFile, request.file)].append(request)
        if len(requests) > 2:
            # Every miss is on its way from the disk before the first one is waited for.
            groups = {file: file._read_each(group, _read_or_order) for file, group in groups.items()}
        for file, group in groups.items():
            if group and file._read_each(group, _read_fully):
                raise file.changed(f"it ends before its {file.size:,} bytes")


def _checksum_head(descriptor: int) -> int:
    _advise(descriptor, 0, 0, "RANDOM")
    return zlib.crc32(os.pread(descriptor, HEAD_BYTES, 0))


def _advise(descriptor: int, offset: int, count: int, advice: str) -> None:
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, offset, count, getattr(os, f"POSIX_FADV_{advice}"))


def _read_or_order(descriptor: int, request: ReadRequest) -> bool:
    """Reads what the page cache holds, or tells the kernel to fetch it."""
    _, offset, target = request
    try:
        if os.preadv(descriptor, [target], offset, os.RWF_NOWAIT) == len(target):
            return True
    except (OSError, AttributeError):  # A miss, or a system that cannot tell. A real fault will come again.
        pass
    _advise(descriptor, offset, len(target), "WILLNEED")
    return False


def _read_fully(descriptor: int, request: ReadRequest) -> bool:
    _, offset, target = request
    while target and (count := os.preadv(descriptor, [target[: 1 << 30]], offset)):
        offset, target = offset + count, target[count:]
    return not target


class MemoryFile(File):
    """A contiguous array that stands in for a file."""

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
    """The array that `decode` makes of `source`. It pickles without the array, and decodes again."""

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


class Extent(NamedTuple):
    """`length` numbers of `dtype`, side by side in `file` from byte `offset`."""

    file: File
    offset: int
    length: int
    dtype: np.dtype

    def request(self, start: int, target: np.ndarray) -> ReadRequest:
        """Asks for `target`, a contiguous array of this dtype, to be filled from number `start`."""
        return ReadRequest(self.file, self.offset + start * self.dtype.itemsize, target.view(np.uint8).data)

    def read(self, start: int, stop: int) -> np.ndarray:
        """The numbers from `start` to `stop`."""
        numbers = np.empty(stop - start, self.dtype)
        if stop > start:
            self.file.fill([self.request(start, numbers)])
        return numbers


EDGE = HEAD_BYTES  # FORWARDER
Request = ReadRequest  # FORWARDER
