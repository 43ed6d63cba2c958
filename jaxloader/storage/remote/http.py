"""Range requests over HTTP, which is how S3 and GCS are read too.

fsspec's own reads drop the status and the headers, which alone tell what the bytes are.
"""

import contextlib
import re
import urllib.request
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any

from jaxloader.errors import DataError
from jaxloader.storage.locations import FileInfo
from jaxloader.storage.redaction import redact_url
from jaxloader.storage.remote.driver import Address, Driver, Response, Settings, most_connections
from jaxloader.storage.remote.errors import RequestRejectedError, error_for_status

if TYPE_CHECKING:
    import aiohttp

SILENCE = 20.0
"""After so many seconds without a byte, a request has failed."""

_CONTENT_RANGE = re.compile(r"bytes (\d+)-(-?\d+)/(\d+)")
_AIOHTTP_CONNECTIONS = 100


class RangeNotSatisfiableError(ConnectionError):
    """The object has no bytes from where they were asked for."""


class HttpDriver(Driver):
    """Learns of an object by asking for its first byte, since a signed URL is good for GET only."""

    versioned_reads = True

    async def info(self, address: Address) -> FileInfo | None:
        try:
            with contextlib.closing(await self.get(address, None, 0, 1)) as answer:
                if not answer.info.page:
                    refuse_unreadable(answer, address.path)
                if answer.stop is not None:
                    return answer.info
                size = 0
                while chunk := await answer.read(1 << 20):
                    size += len(chunk)
                return answer.info._replace(size=size)
        except RangeNotSatisfiableError:
            return FileInfo(0, "empty")


class WebDriver(HttpDriver):
    package = "aiohttp"

    def __init__(self, url: str, options: Settings) -> None:
        client = {**proxy_settings(), **(options.get("client_kwargs") or {})}
        # Spelling a signed URL anew would void its signature.
        super().__init__(url, {"encoded": True, **options, "client_kwargs": client})
        self._options = {
            "timeout": self.filesystem.client_kwargs.get("timeout") or timeout(),
            **self.filesystem.kwargs,
        }
        self._headers = {**(self._options.pop("headers", None) or {}), "Accept-Encoding": "identity"}

    async def get(self, address: Address, version: str | None, start: int, stop: int) -> Response:
        session, url = await self.filesystem.set_session(), self.filesystem.encode_url(address.path)
        reply = await send(session, url, headers=self._headers | range_header(start, stop), **self._options)
        return parse_response(reply.status, reply.headers, reply.content.read, reply.release)


def range_header(start: int, stop: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{stop - 1}"}


def timeout() -> object:
    import aiohttp

    return aiohttp.ClientTimeout(sock_connect=SILENCE, sock_read=SILENCE)


def proxy_settings() -> dict[str, bool]:
    """Has a session follow `http_proxy` and `https_proxy`, if they are set: it looks anew for each request."""
    return {"trust_env": True} if {"http", "https"} & set(urllib.request.getproxies()) else {}


async def send(
    session: Any, url: object, *, busy: bool = False, **options: object
) -> "aiohttp.ClientResponse":
    """aiohttp's response to a GET, with the body as it is stored. Raises unless the status is 200 or 206."""
    if session.connector.limit == _AIOHTTP_CONNECTIONS:  # fsspec makes the session, and takes no limit.
        session.connector._limit = most_connections()
    reply = await session.get(url, **options | {"auto_decompress": False})
    if reply.status in (200, 206):
        return reply
    async with reply:
        if reply.status == 416:
            raise RangeNotSatisfiableError("the server has no such bytes")
        body = (await reply.content.read(2000)).decode(errors="replace")
    # Only S3's and GCS's own words are shown. Any other body may repeat the request, with its keys.
    said = re.search(r'<Code>(\w+)</Code>|"message": *"([^"]*)"', body)
    detail = f"{reply.reason} ({said[1] or said[2]})" if said else str(reply.reason)
    raise error_for_status(reply.status, detail, reply.headers.get("Retry-After"), busy=busy)


def parse_response(
    status: int,
    headers: Mapping[str, str],
    read: Callable[[int], Awaitable[bytes]],
    close: Callable[[], object],
    versions: tuple[str, ...] = ("etag", "last-modified"),
) -> Response:
    """What the headers of a 200 or a 206 say of its body. The first of `versions` that is there counts."""
    length = headers.get("content-length")
    start, stop, size = (0, None, -1) if length is None else (0, int(length), int(length))
    stated = headers.get("content-range")
    if ranged := status == 206 or stated is not None:
        if not (match := _CONTENT_RANGE.fullmatch(stated or "")):
            raise RequestRejectedError(f"the server sent the range {stated!r:.60}, which states no size")
        start, stop, size = int(match[1]), int(match[2]) + 1, int(match[3])
    page = headers.get("content-type", "").lower().startswith("text/html")
    info = FileInfo(size, next(filter(None, map(headers.get, versions)), None), ranged, page)
    framed = stop is not None or "chunked" in headers.get("transfer-encoding", "").lower()
    return Response(info, start, stop, read, close, headers.get("content-encoding"), framed)


def refuse_unreadable(answer: Response, path: str) -> None:
    """Raises unless the body is the file's own bytes, and its end can be told from a cut."""
    refuse_encoded(answer.encoding, path)
    if not answer.framed:
        raise ConnectionError(
            "the server ignores range requests and states no length, so a cut file would look whole. "
            "Download the file, or serve it from elsewhere"
        )


def refuse_encoded(encoding: str | None, path: str) -> None:
    """The size and the ranges of an encoded object are not the file's, unless it is named as a gzip file."""
    for coding in encoding.lower().replace(",", " ").split() if encoding else ():
        if coding not in ("identity", "aws-chunked") and not (
            coding == "gzip" and redact_url(path).endswith(".gz")
        ):
            raise DataError(
                f"{redact_url(path)} is served with the Content-Encoding {coding!r:.30}, so it cannot be read by "
                "range. Upload it again without that encoding, or download it"
            )
