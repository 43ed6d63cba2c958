"""A file or folder in a bucket or on a web server."""

import contextlib
import io
import os
import re
import tempfile
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Self, TypeVar
from urllib.parse import SplitResult, quote, urlsplit

from jaxloader.arguments import integer
from jaxloader.errors import DataError
from jaxloader.storage import atomic_write
from jaxloader.storage.files import File, FileStream
from jaxloader.storage.locations import FileInfo, Listing, Location, LookupCache, is_url, natural_key
from jaxloader.storage.redaction import redact_url
from jaxloader.storage.remote import files
from jaxloader.storage.remote.cache import SMALLEST, PageCache, PagedFile, download, identity, whole_copy
from jaxloader.storage.remote.concurrency import concurrently, run
from jaxloader.storage.remote.connection import Connection
from jaxloader.storage.remote.driver import Address, Driver, Entry, Settings, info_from_entry
from jaxloader.storage.remote.files import RemoteFile

BUFFER = 16 << 20
"""So many bytes of a stream are fetched at once, and up to so many are sent in one request."""

_PAGES_BELIEVED = 3
_PARALLEL_DELETES = 64

T = TypeVar("T")


@dataclass(frozen=True, repr=False)
class Server:
    """Its paths begin with `public`. For the driver that becomes `private`, and `query` is added.

    So side files on a web server are asked for with the login and the signature of the user's URL.
    """

    host: str
    public: str
    private: str
    connection: Connection = field(compare=False)
    cache: PageCache | str | None = field(compare=False)
    """A folder is for whole copies."""
    query: str | None = None
    """None unless it is a web server."""
    pin: tuple[str, str] | None = None
    """The one path whose version the user has chosen, and that version."""

    def address(self, path: str) -> Address:
        rest = path.removeprefix(self.public)
        if self.query is not None:  # What is quoted already stays as it is.
            rest = quote(rest + self.query, "%/?:@&=+$,;~*'()![]")
        return Address(self.private + rest, self.pin[1] if self.pin and path == self.pin[0] else None)


@dataclass(unsafe_hash=True, repr=False)
class RemoteLocation(Location):
    """Does what `Location` says, with requests to its server."""

    _server: Server

    remote = True

    def __post_init__(self) -> None:
        self.is_http = self._server.query is not None
        self.streamed = not isinstance(self._server.cache, str)
        self._address = self._server.address(self.path)

    def __reduce__(self) -> tuple[object, ...]:
        return RemoteLocation, (self.path, self.typed, None, self._server)

    def _at(self, path: str, typed: str) -> Self:
        return type(self)(path, typed, self.seen, self._server)

    @property
    def _driver(self) -> Driver:
        return self._server.connection.driver

    async def _with_retries(self, attempt: Callable[[], Awaitable[T]]) -> T:
        return await self._server.connection.with_retries(self.path, self._address, attempt)

    # Looking

    def info(self) -> FileInfo:
        known = self.seen.info if self.seen else {}
        if self.path not in known:
            known[self.path] = self._ask_for_facts()
        if (info := known[self.path]) is None:
            raise self.absent()
        return info

    def _ask_for_facts(self) -> FileInfo | None:
        driver, answers = self._driver, list[FileInfo]()

        async def attempt() -> FileInfo | None:
            info = await driver.info(self._address)
            if info is None or (info.ranges and (not info.page or self.path.endswith((".html", ".htm")))):
                return info
            # A server that is down for a moment answers so too, and does not say it again.
            answers.append(info)
            if info.page and sum(answer.page for answer in answers) >= _PAGES_BELIEVED:
                return info
            if info.page or answers.count(info) < 2:
                raise ConnectionError("the server describes the file differently each time")
            return info

        # Nothing lies beside a host or a bucket.
        if self.path.startswith(self._server.public):
            with contextlib.suppress(FileNotFoundError):
                return run(self._with_retries(attempt))
        return None

    def is_file(self) -> bool:
        """Raises if access is denied."""
        with contextlib.suppress(FileNotFoundError):
            return bool(self.info())
        return False

    exists = is_file  # In a bucket, a folder is in no file's way.

    def _has(self, name: str) -> bool:
        # Without the right to list, or with a signature for another object, "absent" is spelled "forbidden".
        with contextlib.suppress(FileNotFoundError, PermissionError):
            return not (self / name).info().page
        return False

    def _list(self) -> Listing | None:
        files, folders = set[str](), set[str]()
        for path, info in [] if self.is_http else self._entries("ls"):
            above, _, name = path.rpartition("/")
            if above == self.path:
                (files if info else folders).add(name)
        return Listing(files, folders) if files or folders else None

    def glob(self) -> list[Self]:
        if self.is_http:
            raise DataError(
                f"{self.path} is a glob, but a web server lists no files. Pass a list of their URLs"
            )
        # fsspec's wildcards match hidden names too, unlike a shell's.
        found = [path for path, _ in self._entries("glob") if path.count("/.") <= self.path.count("/.")]
        return [self._at(path, path) for path in sorted(set(found), key=natural_key)]

    def _entries(self, method: str) -> list[tuple[str, FileInfo | None]]:
        """The paths that the filesystem's `ls` or `glob` gives, with their facts unless they are folders."""
        try:
            answer = run(
                self._with_retries(partial(self._driver.call, method, self._address.path, detail=True))
            )
        except FileNotFoundError:
            return []
        entries: Iterable[Entry] = answer.values() if isinstance(answer, dict) else answer
        found = [
            (self._server.public + entry["name"].strip("/"), info_from_entry(entry)) for entry in entries
        ]
        if self.seen:  # A listing describes the live version, whichever the user has chosen.
            self.seen.info.update((p, f) for p, f in found if f and not self._server.address(p).pinned)
        return found

    # Reading

    def _object(self, assumed: FileInfo | None = None) -> RemoteFile:
        info = self._known() or assumed
        # A listing may spell the version otherwise than the checks after each read will.
        if info is None or (info.version and not self._driver.versioned_reads):
            info = self._ask_for_facts()
        if info is None:
            raise self.absent()
        return RemoteFile(self._server.connection, self._address, self.path, info)

    def _known(self) -> FileInfo | None:
        return self.seen.info.get(self.path) if self.seen else None

    def file(self, size: int | None = None) -> File:
        assumed = None if size is None else FileInfo(size, None)
        file, cache = self._object(assumed), self._server.cache
        if isinstance(cache, str):
            return whole_copy(file, cache)
        if not file.info.ranges and file.size > files.MOST_SKIPPED:
            raise DataError(
                f"{self.path} is on a server that ignores range requests, so every batch would download its "
                f"{file.size:,} bytes. Pass cache_dir=, without cache_limit, to download it once"
            )
        if cache:
            return PagedFile(file, identity(file, named_by_content=file.info is assumed), cache)
        return file

    def open(self) -> IO[bytes]:
        file = self._object()
        if file.info.ranges:
            return io.BufferedReader(FileStream(file), min(BUFFER, max(1, file.size)))
        with contextlib.ExitStack() as stack:  # Such a server sends all or nothing.
            download(file, copy := stack.enter_context(tempfile.TemporaryFile()))
            stack.pop_all()
        return copy

    def read(self) -> bytes | None:
        # Unless one has been listed any version will do, and a lease is rewritten all the time.
        for _ in range(0 if self._known() else 3):
            with contextlib.suppress(DataError):
                return super().read()
        return super().read()

    # Writing

    def temporary_file(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        return atomic_write.temporary_file(tempfile.gettempdir())

    def publish(self, draft: IO[bytes], *, replace: bool = True) -> None:
        if not replace and self._ask_for_facts():
            raise atomic_write.appeared(self.path)
        driver, small = self._driver, draft.seek(0, os.SEEK_END) <= BUFFER

        async def attempt() -> None:
            draft.seek(0)
            if small:
                await driver.call("pipe_file", self._address.path, draft.read())
            else:
                await driver.upload(f"/dev/fd/{draft.fileno()}", self._address.path)

        run(self._with_retries(attempt))

    def create(self, data: bytes) -> bool:
        driver = self._driver

        async def attempt() -> None:
            try:
                await driver.call("pipe_file", self._address.path, data, mode="create")
            except OSError:  # Services spell "it exists" in many ways.
                if not await driver.call("exists", self._address.path):
                    raise

        run(self._with_retries(attempt))
        return self.read() == data

    def delete(self, names: Iterable[str]) -> None:
        driver = self._driver

        async def remove(file: RemoteLocation) -> None:
            with contextlib.suppress(FileNotFoundError):
                await file._with_retries(partial(driver.call, "rm_file", file._address.path))

        run(concurrently(remove, [self / name for name in names], _PARALLEL_DELETES, driver.slots))


_PINNED = re.compile(r"(s3a?://.*)\?versionId=(.+)|(gc?s://.*)(?:\?generation=|#)([0-9]+)", re.IGNORECASE)


class UrlResolver:
    """Locates URLs. Those on one host share a connection."""

    def __init__(self, options: Settings, cache_dir: object, cache_limit: object) -> None:
        self._options, self._cache = dict(options), _cache(cache_dir, cache_limit)
        self._connections, self._seen = dict[str, Connection](), dict[Server, LookupCache]()

    def locate(self, url: str) -> RemoteLocation:
        server, path = self._server_of(url)
        return RemoteLocation(
            path, redact_url(url), self._seen.setdefault(server, LookupCache({}, {})), server
        )

    def _server_of(self, url: str) -> tuple[Server, str]:
        """The server that holds `url`, and the path on it."""
        version = None
        if pinned := _PINNED.fullmatch(url):
            url, version = filter(None, pinned.groups())
        chained = "::" in url.partition("/")[0]
        host = url if chained else "/".join(url.split("/")[:3])
        connection = self._connections.setdefault(host, Connection(url, self._options))
        if url.lower().startswith(("http://", "https://")):
            parts = _split(url)
            public = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
            private, query = f"{parts.scheme}://{parts.netloc}", f"?{parts.query}" if parts.query else ""
            return Server(host, public, private, connection, self._cache, query), public + parts.path.rstrip(
                "/"
            )
        strip, whole = connection.driver.filesystem._strip_protocol, redact_url(url).rstrip("/")
        within = strip(whole.split("::")[-1 if chained else 0]).strip("/")
        public = whole.removesuffix(within) if whole.endswith(within) else whole.split("://")[0] + "://"
        root, path = "/" if strip(redact_url(url)).startswith("/") else "", public + within
        pin = (path, version) if version else None
        return Server(host, public, root, connection, self._cache, pin=pin), path


def _split(url: str) -> SplitResult:
    # The URL is not shown: a password that holds such a sign cannot be told from the rest.
    with contextlib.suppress(ValueError):
        if (parts := urlsplit(url)).port != 0:
            return parts
    raise ValueError(
        "A web URL has no valid host and port. If its password holds one of / ? # [ ], spell that with "
        "urllib.parse.quote(password, safe='')"
    )


def _cache(folder: object, limit: object) -> PageCache | str | None:
    if folder is None:
        if limit is not None:
            raise ValueError("cache_limit bounds the folder cache_dir, so pass cache_dir= too")
        return None
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"cache_dir must be the path of a folder, not {type(folder).__name__}")
    if is_url(folder):
        raise ValueError("cache_dir must be a local folder, not a URL")
    path = os.path.abspath(os.path.expanduser(folder))
    if os.path.lexists(path) and not os.path.isdir(path):
        raise NotADirectoryError(f"cache_dir must be a folder, but {path} is a file")
    if limit is None:
        return path
    if isinstance(limit, float) and limit.is_integer():  # Such as 200e9.
        limit = int(limit)
    return PageCache(path, integer("cache_limit, a number of bytes,", limit, SMALLEST))
