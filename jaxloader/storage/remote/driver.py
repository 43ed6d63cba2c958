"""One attempt at one request, through any fsspec filesystem. `web`, `s3` and `gcs` know theirs better."""

import asyncio
import io
import resource
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from jaxloader.extras import require
from jaxloader.storage.locations import FileInfo
from jaxloader.storage.remote.errors import redacted_error

CONNECTIONS = 160
"""How many requests to one server are in flight at once. At 30 to 50 ms each, they keep the loop's thread busy."""

_VERSION_KEYS = ("generation", "ETag", "etag", "blob_id", "mtime", "last_modified", "LastModified", "created")

Entry = Mapping[str, Any]
"""What fsspec says of a file or folder."""
Settings = Mapping[str, Any]
"""Arguments for an fsspec filesystem."""


class Address(NamedTuple):
    """An object, as its driver knows it."""

    path: str
    """On a web server the whole URL, which may hold a signature."""
    pinned: str | None = None
    """The version that the user's URL asks for."""


class Response(NamedTuple):
    """What came back for a range. It may be other bytes than were asked for."""

    info: FileInfo
    """Of the object that it is from. The size is -1 if it states none."""
    start: int
    stop: int | None
    """None if it goes on to the object's end, wherever that is."""
    read: Callable[[int], Awaitable[bytes]]
    close: Callable[[], object]
    encoding: str | None = None
    framed: bool = True
    """False if only the end of the connection ends it, so that a cut cannot be seen."""


class Driver:
    """Its reads state no version, so the caller asks for `info` after them."""

    package = "fsspec"
    versioned_reads = False

    def __init__(self, url: str, options: Settings) -> None:
        self.slots = asyncio.Semaphore(most_connections())
        purpose = f"Using a {url.partition('://')[0].lower()}:// URL"
        fsspec = require("fsspec", "remote", purpose)
        require(self.package, "remote", purpose)
        try:
            fresh = {"use_listings_cache": False, "skip_instance_cache": True}
            self.filesystem = fsspec.core.url_to_fs(url, **{**fresh, **options})[0]
            # The inherited `cat_file` opens the file, and then reads megabytes ahead.
            inherited = type(self.filesystem).cat_file is fsspec.AbstractFileSystem.cat_file
            self._exactly = {"cache_type": "none"} if inherited and not self.filesystem.async_impl else {}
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
        """None for a folder."""
        return info_from_entry(await self.call("info", address.path))

    async def get(self, address: Address, version: str | None, start: int, stop: int) -> Response:
        """Asks for the bytes from `start` to `stop`, of `version` if the service takes one."""
        data = await self.call("cat_file", address.path, start=start, end=stop, **self._exactly)
        if len(data) != stop - start:
            raise ConnectionError(f"the server sent {len(data):,} bytes in place of {stop - start:,}")
        body = io.BytesIO(data)

        async def read(count: int) -> bytes:
            return body.read(count)

        return Response(FileInfo(-1, None), start, stop, read, body.close)

    async def upload(self, local: str, path: str) -> None:
        """Sends a large local file, in parts."""
        await self.call("put_file", local, path)


def most_connections() -> int:
    """`CONNECTIONS`, or fewer where the process may open few files."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return CONNECTIONS if files == resource.RLIM_INFINITY else min(CONNECTIONS, files // 4)


def info_from_entry(info: Entry) -> FileInfo | None:
    """None for a folder, or for an empty object whose name ends in a slash, which only marks one."""
    if info["type"] == "directory" or (info["name"].endswith("/") and not info["size"]):
        return None
    return FileInfo(int(info["size"]), next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), None))
