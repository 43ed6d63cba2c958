"""Locations behind URLs: in a bucket, on a web server or on the Hugging Face Hub."""

import contextlib
import io
import os
import re
import tempfile
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Self, TypeVar
from urllib.parse import SplitResult, urlsplit

from jaxloader.arguments import integer
from jaxloader.errors import DataError
from jaxloader.storage import atomic_write
from jaxloader.storage.files import File, FileStream
from jaxloader.storage.locations import FileInfo, Listing, Location, LookupCache, is_url, natural_key
from jaxloader.storage.redaction import redact_url
from jaxloader.storage.remote import files
from jaxloader.storage.remote.cache import SLOT_BYTES, PageCache, PagedFile, cache_key, download, whole_copy
from jaxloader.storage.remote.concurrency import concurrently, run
from jaxloader.storage.remote.connection import Connection
from jaxloader.storage.remote.driver import Address, Driver, Entry, Settings, info_from_entry
from jaxloader.storage.remote.files import RemoteFile
from jaxloader.storage.remote.http import quote_url

BUFFER_BYTES = 16 << 20
"""A stream fetches this many bytes at once, and an upload sends at most this many in one request."""

_HTML_CONFIRMATIONS = 3
_PARALLEL_DELETES = 64
_VERSIONED_URL = re.compile(
    r"(s3a?://.*)\?versionId=(.+)|(gc?s://.*)(?:\?generation=|#)([0-9]+)", re.IGNORECASE
)

T = TypeVar("T")


@dataclass(frozen=True, repr=False)
class Server:
    """Translates between the paths that we show, which have no secrets, and the addresses that a driver requests.

    A shown path starts with `public`. For the driver, `private` replaces that, and `query` is appended. So the
    files next to a user's file are requested with the same login and signature.
    """

    host: str
    public: str
    private: str
    connection: Connection = field(compare=False)
    cache: PageCache | str | None = field(compare=False)
    """A string is the folder for whole copies."""
    query: str | None = None
    """None unless this is a web server."""
    pin: tuple[str, str] | None = None
    """The path whose version the user chose, and that version."""

    def address(self, path: str) -> Address:
        rest = path.removeprefix(self.public)
        if self.query is not None:
            rest = quote_url(rest + self.query).replace("#", "%23")
        return Address(self.private + rest, self.pin[1] if self.pin and path == self.pin[0] else None)


@dataclass(unsafe_hash=True, repr=False)
class RemoteLocation(Location):
    """A `Location` whose methods make requests to a server."""

    _server: Server

    remote = True

    def __post_init__(self) -> None:
        self.is_http = self._server.query is not None
        self.streamed = not isinstance(self._server.cache, str)
        self._address = self._server.address(self.path)

    def __reduce__(self) -> tuple[object, ...]:
        return RemoteLocation, (self.path, self.typed, None, self._server)

    def _at(self, path: str, typed: str) -> Self:
        return type(self)(path, typed, self.lookups, self._server)

    @property
    def _driver(self) -> Driver:
        return self._server.connection.driver

    async def _with_retries(self, attempt: Callable[[], Awaitable[T]]) -> T:
        return await self._server.connection.with_retries(self.path, self._address, attempt)

    # Looking up

    def info(self) -> FileInfo:
        known = self.lookups.infos if self.lookups else {}
        if self.path not in known:
            known[self.path] = self._request_info()
        if (info := known[self.path]) is None:
            raise self.not_found_error()
        return info

    def _request_info(self) -> FileInfo | None:
        driver, earlier = self._driver, list[FileInfo]()

        async def attempt() -> FileInfo | None:
            info = await driver.info(self._address)
            if info is None or (info.ranges and (not info.page or self.path.endswith((".html", ".htm")))):
                return info
            # A server that is briefly down also sends a page or ignores the range. So we ask again to confirm.
            earlier.append(info)
            if info.page and sum(each.page for each in earlier) >= _HTML_CONFIRMATIONS:
                return info
            if info.page or earlier.count(info) < 2:
                raise ConnectionError("the server describes the file differently each time")
            return info

        # A path that is above the host or the bucket cannot exist.
        if self.path.startswith(self._server.public):
            with contextlib.suppress(FileNotFoundError):
                return run(self._with_retries(attempt))
        return None

    def is_file(self) -> bool:
        """Raises `PermissionError` if access is denied."""
        with contextlib.suppress(FileNotFoundError):
            return bool(self.info())
        return False

    exists = is_file  # In a bucket, a file may have the same name as a folder.

    def _has(self, name: str) -> bool:
        # A missing file is reported as forbidden if we may not list, or if the signature is for another file.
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
                f"{self.path} is a glob, but a web server cannot list files. Pass a list of their URLs."
            )
        # fsspec's wildcards match hidden names too, unlike a shell's.
        found = [path for path, _ in self._entries("glob") if path.count("/.") <= self.path.count("/.")]
        return [self._at(path, path) for path in sorted(set(found), key=natural_key)]

    def _entries(self, method: str) -> list[tuple[str, FileInfo | None]]:
        """Returns the paths from the filesystem's `ls` or `glob`, each with its info, or with None for a folder."""
        try:
            result = run(
                self._with_retries(partial(self._driver.call, method, self._address.path, detail=True))
            )
        except FileNotFoundError:
            return []
        entries: Iterable[Entry] = result.values() if isinstance(result, dict) else result
        found = [
            (self._server.public + entry["name"].strip("/"), info_from_entry(entry)) for entry in entries
        ]
        if self.lookups:  # A listing describes the current version, and not one that the user pinned.
            self.lookups.infos.update((p, f) for p, f in found if f and not self._server.address(p).pinned)
        return found

    # Reading

    def _remote_file(self, assumed: FileInfo | None = None) -> RemoteFile:
        info = self._cached_info() or assumed
        # A listing may name the version differently from `info`, which is checked after each read.
        if info is None or (info.version and not self._driver.versioned_reads):
            info = self._request_info()
        if info is None:
            raise self.not_found_error()
        return RemoteFile(self._server.connection, self._address, self.path, info)

    def _cached_info(self) -> FileInfo | None:
        return self.lookups.infos.get(self.path) if self.lookups else None

    def file(self, size: int | None = None) -> File:
        assumed = None if size is None else FileInfo(size, None)
        file, cache = self._remote_file(assumed), self._server.cache
        if isinstance(cache, str):
            return whole_copy(file, cache)
        if not file.info.ranges and file.size > files.MAX_BYTES_WITHOUT_RANGES:
            raise DataError(
                f"{self.path} is on a server that ignores range requests, so every batch would download its "
                f"{file.size:,} bytes. Pass cache_dir=, without cache_limit, to download it once."
            )
        if cache:
            return PagedFile(file, cache_key(file, named_by_content=file.info is assumed), cache)
        return file

    def open(self) -> IO[bytes]:
        file = self._remote_file()
        if file.info.ranges:
            return io.BufferedReader(FileStream(file), min(BUFFER_BYTES, max(1, file.size)))
        with contextlib.ExitStack() as stack:  # This server can only send the whole file.
            download(file, copy := stack.enter_context(tempfile.TemporaryFile()))
            stack.pop_all()
        return copy

    def read(self) -> bytes | None:
        # If the file changes during the read, as a lease often does, read the new version.
        for _ in range(0 if self._cached_info() else 3):
            with contextlib.suppress(DataError):
                return super().read()
        return super().read()

    # Writing

    def publish(self, file: IO[bytes], *, replace: bool = True) -> None:
        if not replace and self._request_info():
            raise atomic_write.created_meanwhile(self.path)
        driver, small = self._driver, file.seek(0, os.SEEK_END) <= BUFFER_BYTES

        async def attempt() -> None:
            file.seek(0)
            if small:
                await driver.call("pipe_file", self._address.path, file.read())
            else:
                await driver.upload(f"/dev/fd/{file.fileno()}", self._address.path)

        run(self._with_retries(attempt))

    def create(self, data: bytes) -> bool:
        driver = self._driver

        async def attempt() -> None:
            try:
                await driver.call("pipe_file", self._address.path, data, mode="create")
            except OSError:  # Each service has its own error for a file that exists.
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


class UrlResolver:
    """Turns URLs into locations. URLs with the same host share a connection."""

    def __init__(self, options: Settings, cache_dir: object, cache_limit: object) -> None:
        self._options, self._cache = dict(options), _checked_cache(cache_dir, cache_limit)
        self._connections, self._lookups = dict[str, Connection](), dict[Server, LookupCache]()

    def locate(self, url: str) -> RemoteLocation:
        server, path = self._server_of(url)
        return RemoteLocation(
            path, redact_url(url), self._lookups.setdefault(server, LookupCache({}, {})), server
        )

    def _server_of(self, url: str) -> tuple[Server, str]:
        """Returns the server of `url`, and the path to show for it."""
        version = None
        if pinned := _VERSIONED_URL.fullmatch(url):
            url, version = filter(None, pinned.groups())
        chained = "::" in url.partition("/")[0]  # Such as zip://a.bin::s3://bucket/a.zip.
        host = url if chained else "/".join(url.split("/")[:3])
        connection = self._connections.setdefault(host, Connection(url, self._options))
        if url.lower().startswith(("http://", "https://")):
            parts = _split(url)
            public = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
            private, query = f"{parts.scheme}://{parts.netloc}", f"?{parts.query}" if parts.query else ""
            server = Server(host, public, private, connection, self._cache, query)
            return server, public + parts.path.rstrip("/")
        strip, whole = connection.driver.filesystem._strip_protocol, redact_url(url).rstrip("/")
        within = strip(whole.split("::")[-1 if chained else 0]).strip("/")
        public = whole.removesuffix(within) if whole.endswith(within) else whole.split("://")[0] + "://"
        root, path = "/" if strip(redact_url(url)).startswith("/") else "", public + within
        pin = (path, version) if version else None
        return Server(host, public, root, connection, self._cache, pin=pin), path


def _split(url: str) -> SplitResult:
    # The error does not show the URL, because we cannot tell where such a password ends.
    with contextlib.suppress(ValueError):
        if (parts := urlsplit(url)).port != 0:
            return parts
    raise ValueError(
        "A web URL has no valid host and port. If its password contains any of / ? # [ ], encode it with "
        "urllib.parse.quote(password, safe='')."
    )


def _checked_cache(folder: object, limit: object) -> PageCache | str | None:
    """Validates `cache_dir` and `cache_limit`, and returns the cache that they ask for."""
    if folder is None:
        if limit is not None:
            raise ValueError("cache_limit limits the size of cache_dir, so pass cache_dir= too.")
        return None
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"cache_dir must be the path of a folder, not {type(folder).__name__}.")
    if is_url(folder):
        raise ValueError("cache_dir must be a local folder, not a URL.")
    path = os.path.abspath(os.path.expanduser(folder))
    if os.path.lexists(path) and not os.path.isdir(path):
        raise NotADirectoryError(f"cache_dir must be a folder, but {path} is a file.")
    if limit is None:
        return path
    if isinstance(limit, float) and limit.is_integer():  # Such as 200e9.
        limit = int(limit)
    return PageCache(path, integer("cache_limit, a number of bytes,", limit, SLOT_BYTES))
