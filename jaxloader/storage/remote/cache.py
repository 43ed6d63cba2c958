"""Caches remote files on a local disk: as whole copies, or with `cache_limit`, as the pages that were read."""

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
from jaxloader.storage.remote.files import RemoteFile, copy_to_requests, fetch
from jaxloader.terminal import printable, progress, warn

PAGE_BYTES = 4096
FILE_NAME = "jaxloader-pages-1"

_ENTRY = struct.Struct("<12sIQ")
_LAST_USED = struct.Struct("<Q")
_SLOTS_PER_SET = 64  # With this many, few pages are evicted before the file is nearly full.

SLOT_BYTES = _ENTRY.size + PAGE_BYTES

_PARALLEL_TRANSFERS = 8
# These query parameters grant access and expire. Any other parameter may select the object.
_SIGNATURE_PARAMETER = re.compile(
    r"(x-amz-[\w-]+|x-goog-[\w-]+|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id|token"
    r"|s(ig|[eptrv]|pr|k\w+))=",
    re.IGNORECASE,
)


def cache_key(file: RemoteFile, *, named_by_content: bool = False) -> str:
    """Returns a hash that identifies this version of this object."""
    query = [
        part
        for part in file.address.path.partition("?")[2].split("&")
        if not _SIGNATURE_PARAMETER.match(part)
    ]
    version: object = None if named_by_content else file.info.version
    if not version and not named_by_content:
        version = file.read(0, HEAD_BYTES), file.read(max(0, file.size - HEAD_BYTES), HEAD_BYTES)
    identity = (file.connection.endpoint, file.name, query, file.size, version)
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:32]


def whole_copy(file: RemoteFile, folder: str) -> LocalFile:
    """Returns the copy of this version of `file` in `folder`, and downloads it if no process has done so."""
    readable = re.sub(r"[^A-Za-z0-9._-]", "_", file.name.rpartition("/")[2])[-80:]
    path = os.path.join(folder, f"{cache_key(file)}-{readable}")

    def is_cached() -> bool:
        return os.path.isfile(path) and os.path.getsize(path) == file.size

    if not is_cached():
        os.makedirs(folder, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not is_cached():
                with atomic_write.temporary_file(folder) as copy:
                    download(file, copy)
                    atomic_write.publish(copy, path)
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
    """A remote file that is read in whole pages, which are cached in `pages` under `key`."""

    remote = True

    def __init__(self, source: RemoteFile, key: str, pages: "PageCache") -> None:
        self.source, self.key, self.pages = source, key, pages
        self.name, self.size = source.name, source.size

    @staticmethod
    def fill(requests: Sequence[ReadRequest]) -> None:
        gaps = [(each, gap) for each in requests if (gap := cast(PagedFile, each.file)._read_cached(each))]
        RemoteFile.fill([gap for _, gap in gaps])
        for request, (_, start, content) in gaps:
            file = cast(PagedFile, request.file)
            copy_to_requests([request], start, content)
            file.pages.put(file.key, start // PAGE_BYTES, content)

    def _read_cached(self, request: ReadRequest) -> ReadRequest | None:
        """Copies the cached pages. If any are missing, returns a request from the first of those to the last."""
        missing = []
        for number in range(
            request.offset // PAGE_BYTES, -(-(request.offset + len(request.target)) // PAGE_BYTES)
        ):
            if (
                page := self.pages.get(self.key, number, min(PAGE_BYTES, self.size - number * PAGE_BYTES))
            ) is None:
                missing.append(number)
            else:
                copy_to_requests([request], number * PAGE_BYTES, page)
        if not missing:
            return None
        start, stop = missing[0] * PAGE_BYTES, min(self.size, (missing[-1] + 1) * PAGE_BYTES)
        return ReadRequest(self.source, start, memoryview(bytearray(stop - start)))


class PageCache:
    """Pages of remote files in one local file of a limited size. Threads and processes share it without locks.

    The file is a set-associative cache. A page's name selects a set of slots, and the page replaces the least
    recently used one. Each set starts with an entry for each slot: the page's name, its checksum, and the time
    of its last use.

    A page is used only if its checksum matches. So a killed process, a full disk or two concurrent writers can
    only cause a miss, and the page is then fetched again.
    """

    def __init__(self, folder: str, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._sets = -(-(limit // SLOT_BYTES) // _SLOTS_PER_SET)
        self._slots = limit // SLOT_BYTES // self._sets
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
        if os.fstat(descriptor).st_size > self._limit:  # It was created with a higher limit.
            os.ftruncate(descriptor, 0)
        return descriptor

    def get(self, key: str, number: int, size: int) -> bytes | None:
        """Returns page `number` of the file `key`, which must be `size` bytes long, or None if it is not cached."""
        with contextlib.suppress(OSError):
            name, start, entries = self._set_of(key, number)
            if (at := entries.find(name)) >= 0 and not at % _ENTRY.size:
                page = os.pread(self._descriptor, size, self._slot_offset(start, at // _ENTRY.size))
                if _checksum(name, page) == _ENTRY.unpack_from(entries, at)[1]:
                    with contextlib.suppress(OSError):
                        used = start + at + _ENTRY.size - _LAST_USED.size
                        os.pwrite(self._descriptor, _LAST_USED.pack(time.time_ns()), used)
                    return page
        return None

    def put(self, key: str, first: int, content: memoryview) -> None:
        """Stores the pages in `content`, starting with page `first`. If writing fails, it warns once."""
        try:
            for number, at in enumerate(range(0, len(content), PAGE_BYTES), first):
                name, start, entries = self._set_of(key, number)
                uses = [-1 if held == name else used for held, _, used in _ENTRY.iter_unpack(entries)]
                slot, page = uses.index(min(uses)), content[at : at + PAGE_BYTES]
                os.pwrite(self._descriptor, page, self._slot_offset(start, slot))
                entry = _ENTRY.pack(name, _checksum(name, page), time.time_ns())
                os.pwrite(self._descriptor, entry, start + slot * _ENTRY.size)
        except OSError as error:
            if not self._warned:
                self._warned = True
                warn(
                    f"The cache in {self._folder} cannot store more: {error.strerror}. Reading continues from the "
                    "server. Make room there, or lower cache_limit."
                )

    def _set_of(self, key: str, number: int) -> tuple[bytes, int, bytes]:
        """Returns a page's name, and the offset and the entries of its set."""
        name = hashlib.blake2b(f"{key} {number}".encode(), digest_size=12).digest()
        start, size = int.from_bytes(name) % self._sets * self._slots * SLOT_BYTES, self._slots * _ENTRY.size
        return name, start, os.pread(self._descriptor, size, start).ljust(size, b"\0")

    def _slot_offset(self, start: int, slot: int) -> int:
        return start + self._slots * _ENTRY.size + slot * PAGE_BYTES


def _checksum(name: bytes, page: bytes | memoryview) -> int:
    return zlib.crc32(page, zlib.crc32(name))
