"""A driver makes single attempts at requests to one service. This one works with any fsspec filesystem.

The modules `http`, `s3`, `gcs` and `hub` have faster drivers, which also see the version in each response.
"""

import asyncio
import io
import resource
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from jaxloader.extras import require
from jaxloader.storage.locations import FileInfo
from jaxloader.storage.remote.errors import redacted_error

CONNECTIONS = 160
"""The number of concurrent requests to one server. At 30 to 50 ms each, they keep the event loop busy."""

_VERSION_KEYS = ("generation", "ETag", "etag", "blob_id", "mtime", "last_modified", "LastModified", "created")

Entry = Mapping[str, Any]
"""What fsspec reports about a file or folder."""
Settings = Mapping[str, Any]
"""The arguments of an fsspec filesystem."""


class Address(NamedTuple):
    """The name by which a driver requests an object."""

    path: str
    """For a web server this is the whole URL, which may contain a signature."""
    pinned: str | None = None
    """The version that the user's URL asks for."""


class Response(NamedTuple):
    """The response to a range request. It may contain other bytes than were requested."""

    info: FileInfo
    """Describes the whole object. The size is -1 if the response does not state it."""
    start: int
    stop: int | None
    """None if the body has no stated length, and runs to the end of the object."""
    read: Callable[[int], Awaitable[bytes]]
    close: Callable[[], object]
    encoding: str | None = None
    framed: bool = True
    """False if only the end of the connection ends the body, so that truncation cannot be detected."""


class Driver:
    """Requests through the methods of an fsspec filesystem."""

    package, extra = "fsspec", "remote"
    versioned_reads = False
    """Whether a response states the object's version. If not, the caller checks `info` after reading."""
    retries_denied_reads = True
    """Whether a denied read of an open file is retried. Access is rarely revoked, but a token may be late."""

    def __init__(self, url: str, options: Settings) -> None:
        self.slots = asyncio.Semaphore(max_connections())
        purpose = f"Using a {url.partition('://')[0].lower()}:// URL"
        require(self.package, self.extra, purpose)
        fsspec = require("fsspec", "remote", purpose)
        try:
            uncached = {"use_listings_cache": False, "skip_instance_cache": True}
            self.filesystem = fsspec.core.url_to_fs(url, **{**uncached, **options})[0]
            # fsspec's default `cat_file` opens the file, and then reads megabytes ahead.
            inherited = type(self.filesystem).cat_file is fsspec.AbstractFileSystem.cat_file
            self._read_options = (
                {"cache_type": "none"} if inherited and not self.filesystem.async_impl else {}
            )
            return
        except Exception as error:
            failure = redacted_error(error, url, options)
        raise failure

    async def call(self, method: str, *args: object, **options: object) -> Any:
        """Calls a method of the filesystem."""
        if self.filesystem.async_impl:
            return await getattr(self.filesystem, f"_{method}")(*args, **options)
        return await asyncio.to_thread(getattr(self.filesystem, method), *args, **options)

    async def info(self, address: Address) -> FileInfo | None:
        """Returns the size and version of an object, or None for a folder."""
        return info_from_entry(await self.call("info", address.path))

    async def get(self, address: Address, version: str | None, start: int, stop: int) -> Response:
        """Requests the bytes from `start` to `stop`, of `version` if the service supports that."""
        data = await self.call("cat_file", address.path, start=start, end=stop, **self._read_options)
        if len(data) != stop - start:
            raise ConnectionError(f"the server sent {len(data):,} bytes instead of {stop - start:,}")
        body = io.BytesIO(data)

        async def read(count: int) -> bytes:
            return body.read(count)

        return Response(FileInfo(-1, None), start, stop, read, body.close)

    async def upload(self, local: str, path: str) -> None:
        """Uploads a large local file in parts."""
        await self.call("put_file", local, path)


def max_connections() -> int:
    """Returns `CONNECTIONS`, or less if the process has a low limit on open files."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return CONNECTIONS if files == resource.RLIM_INFINITY else min(CONNECTIONS, files // 4)


def info_from_entry(entry: Entry) -> FileInfo | None:
    """Returns None for a folder, and for an empty object whose name ends in a slash, which marks a folder."""
    if entry["type"] == "directory" or (entry["name"].endswith("/") and not entry["size"]):
        return None
    return FileInfo(
        int(entry["size"]), next((str(entry[key]) for key in _VERSION_KEYS if entry.get(key)), None)
    )
