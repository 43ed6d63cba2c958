"""Remote files kept on a local disk: whole copies, or with a limit, the pages that have been read."""

import contextlib
import hashlib
import os
import re
import struct
import time
import weakref
import zlib
from collections.abc import Sequence
from functools import cached_property
from typing import IO, cast

from filelock import FileLock

from jaxloader.storage import atomic_write
from jaxloader.storage.files import HEAD_BYTES, File, LocalFile, ReadRequest
from jaxloader.storage.remote.files import RemoteFile, deliver, fetch
from jaxloader.terminal import printable, progress, warn

_PARALLEL_TRANSFERS = 8
# Query parameters that grant access and expire. Any other may choose the object.
_SIGNING = re.compile(
    r"(x-amz-[\w-]+|x-goog-[\w-]+|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id|token"
    r"|s(ig|[eptrv]|pr|k\w+))=",
    re.IGNORECASE,
)


def identity(file: RemoteFile, *, named_by_content: bool = False) -> str:
    """A hash that no other object or version has."""
    query = [part for part in file.address.path.partition("?")[2].split("&") if not _SIGNING.match(part)]
    version: object = None if named_by_content else file.info.version
    if not version and not named_by_content:
        version = file.read(0, HEAD_BYTES), file.read(max(0, file.size - HEAD_BYTES), HEAD_BYTES)
    info = (file.connection.endpoint, file.name, query, file.size, version)
    return hashlib.sha256(repr(info).encode()).hexdigest()[:32]


def whole_copy(file: RemoteFile, folder: str) -> LocalFile:
    """The copy of this version of `file` in `folder`, which is downloaded if no process has done so."""
    readable = re.sub(r"[^A-Za-z0-9._-]", "_", file.name.rpartition("/")[2])[-80:]
    path = os.path.join(folder, f"{identity(file)}-{readable}")

    def is_there() -> bool:
        return os.path.isfile(path) and os.path.getsize(path) == file.size

    if not is_there():
        os.makedirs(folder, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not is_there():
                with atomic_write.temporary_file(folder) as draft:
                    download(file, draft)
                    atomic_write.publish(draft, path)
    return LocalFile(path, file.name)


def download(file: RemoteFile, target: IO[bytes]) -> None:
    """Writes all of `file` to a local file."""
    with progress(printable(file.name), file.size, "B") as bar:

        def write(offset: int, data: bytes) -> None:
            target.seek(offset)
            bar.update(target.write(data))

        fetch(file.transfers(0, file.size, write), _PARALLEL_TRANSFERS)
    target.seek(0)


class PagedFile(File):
    """A remote file that is read in whole pages, which are kept in `pages` under `key`."""

    remote = True

    def __init__(self, source: RemoteFile, key: str, pages: "PageCache") -> None:
        self.source, self.key, self.pages = source, key, pages
        self.name, self.size = source.name, source.size

    @staticmethod
    def fill(requests: Sequence[ReadRequest]) -> None:
        gaps = [(each, gap) for each in requests if (gap := cast(PagedFile, each.file)._serve_kept(each))]
        RemoteFile.fill([gap for _, gap in gaps])
        for request, (_, start, content) in gaps:
            file = cast(PagedFile, request.file)
            deliver([request], start, content)
            file.pages.put(file.key, start // PAGE, content)

    def _serve_kept(self, request: ReadRequest) -> ReadRequest | None:
        """Serves what is kept, and gives a request to the source for the first missing page to the last."""
        missing = []
        for number in range(request.offset // PAGE, -(-(request.offset + len(request.target)) // PAGE)):
            if (page := self.pages.get(self.key, number, min(PAGE, self.size - number * PAGE))) is None:
                missing.append(number)
            else:
                deliver([request], number * PAGE, page)
        if not missing:
            return None
        start, stop = missing[0] * PAGE, min(self.size, (missing[-1] + 1) * PAGE)
        return ReadRequest(self.source, start, memoryview(bytearray(stop - start)))


PAGE = 4096
FILE_NAME = "jaxloader-pages-1"

_ENTRY = struct.Struct("<12sIQ")
_USED = struct.Struct("<Q")
_SLOTS = 64  # With so many in a set, hardly a page is dropped before the file is nearly full.

SMALLEST = _ENTRY.size + PAGE


class PageCache:
    """Threads and processes may share it. It pickles as its place."""

    def __init__(self, folder: str, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._sets = -(-(limit // SMALLEST) // _SLOTS)
        self._slots = limit // SMALLEST // self._sets
        self._warned = False

    def __reduce__(self) -> tuple[type["PageCache"], tuple[str, int]]:
        return PageCache, (self._folder, self._limit)

    @cached_property
    def _descriptor(self) -> int:
        os.makedirs(self._folder, exist_ok=True)
        descriptor = os.open(
            os.path.join(self._folder, FILE_NAME), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666
        )
        weakref.finalize(self, os.close, descriptor).atexit = False
        if os.fstat(descriptor).st_size > self._limit:  # It was made under a higher limit.
            os.ftruncate(descriptor, 0)
        return descriptor

    def get(self, key: str, number: int, size: int) -> bytes | None:
        """Page `number` of the file `key`, which has `size` bytes, if it is kept."""
        with contextlib.suppress(OSError):
            name, start, entries = self._set_of(key, number)
            if (at := entries.find(name)) >= 0 and not at % _ENTRY.size:
                page = os.pread(self._descriptor, size, self._place(start, at // _ENTRY.size))
                if _checksum(name, page) == _ENTRY.unpack_from(entries, at)[1]:
                    with contextlib.suppress(OSError):
                        used = start + at + _ENTRY.size - _USED.size
                        os.pwrite(self._descriptor, _USED.pack(time.time_ns()), used)
                    return page
        return None

    def put(self, key: str, first: int, content: memoryview) -> None:
        """Keeps the pages in `content`, from page `first` on. If the disk will not have them, it warns once."""
        try:
            for number, at in enumerate(range(0, len(content), PAGE), first):
                name, start, entries = self._set_of(key, number)
                uses = [-1 if held == name else used for held, _, used in _ENTRY.iter_unpack(entries)]
                slot, page = uses.index(min(uses)), content[at : at + PAGE]
                os.pwrite(self._descriptor, page, self._place(start, slot))
                entry = _ENTRY.pack(name, _checksum(name, page), time.time_ns())
                os.pwrite(self._descriptor, entry, start + slot * _ENTRY.size)
        except OSError as error:
            if not self._warned:
                self._warned = True
                warn(
                    f"The cache in {self._folder} cannot keep more: {error.strerror}. Reading goes on from the "
                    "server. Make room there, or lower cache_limit"
                )

    def _set_of(self, key: str, number: int) -> tuple[bytes, int, bytes]:
        """A page's name, and the offset and the entries of its set."""
        name = hashlib.blake2b(f"{key} {number}".encode(), digest_size=12).digest()
        start, size = int.from_bytes(name) % self._sets * self._slots * SMALLEST, self._slots * _ENTRY.size
        return name, start, os.pread(self._descriptor, size, start).ljust(size, b"\0")

    def _place(self, start: int, slot: int) -> int:
        return start + self._slots * _ENTRY.size + slot * PAGE


def _checksum(name: bytes, page: bytes | memoryview) -> int:
    return zlib.crc32(page, zlib.crc32(name))
