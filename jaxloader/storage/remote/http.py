"""Range requests over HTTP. S3, GCS and the Hugging Face Hub are read this way too.

We do not use fsspec's reads, because they discard the status and the headers. Only those show which bytes of
which version a response contains.
"""

import asyncio
import contextlib
import re
import urllib.request
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote, urljoin

from jaxloader.errors import DataError
from jaxloader.storage.locations import FileInfo
from jaxloader.storage.redaction import redact_url
from jaxloader.storage.remote.driver import Address, Driver, Response, Settings, max_connections
from jaxloader.storage.remote.errors import RangeNotSatisfiableError, RequestRejectedError, error_for_status

if TYPE_CHECKING:
    import aiohttp
    import yarl

TIMEOUT_SECONDS = 20.0
"""A request fails if it receives nothing for this long."""

_CONTENT_RANGE = re.compile(r"bytes (\d+)-(-?\d+)/(\d+)")
_AIOHTTP_DEFAULT_CONNECTIONS = 100
_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 10
_CREDENTIAL_HEADERS = ("authorization", "cookie", "proxy-authorization")


class BaseHttpDriver(Driver):
    """Gets an object's size and version by requesting its first byte, because a signed URL allows only GET."""

    versioned_reads = True

    async def info(self, address: Address) -> FileInfo | None:
        try:
            with contextlib.closing(await self.get(address, None, 0, 1)) as response:
                if not response.info.page:
                    check_readable(response, address.path)
                if response.stop is not None:
                    return response.info
                size = 0
                while chunk := await response.read(1 << 20):
                    size += len(chunk)
                return response.info._replace(size=size)
        except RangeNotSatisfiableError:
            return FileInfo(0, "empty")


class _Target(NamedTuple):
    """A URL to request, with the headers and aiohttp options that may be sent to its host."""

    url: "yarl.URL"
    headers: dict[str, str]
    options: dict[str, Any]
    version: str | None = None
    """The file's version, if the redirect to this URL stated it."""

    def redirected(self, headers: Mapping[str, str]) -> "_Target":
        """Returns the target of a redirect that has these response headers."""
        import yarl

        url = yarl.URL(urljoin(str(self.url), quote_url(headers.get("location", ""))), encoded=True)
        if url.scheme not in ("http", "https") or not url.host:
            raise RequestRejectedError("the server redirected to an address that is not a web URL")
        sent, dropped = self.headers, {"params"}
        if url.origin() != self.url.origin():  # The user's credentials are only for the host that they named.
            sent = {name: value for name, value in sent.items() if name.lower() not in _CREDENTIAL_HEADERS}
            dropped |= {"auth", "cookies"}
        elif url.user is None and self.url.user is not None:
            url = url.with_user(self.url.user).with_password(self.url.password)
        options = {name: value for name, value in self.options.items() if name not in dropped}
        # The Hub's own name for a version stays the same, whichever of its download servers it redirects to.
        return _Target(url, sent, options, headers.get("x-linked-etag") or self.version)


class HttpDriver(BaseHttpDriver):
    """Reads from a web server.

    If a file's URL redirects, later reads go straight to the link that it redirected to, until that link is
    refused. Servers that hand out signed links, such as the Hub, limit how often one may ask for them.
    """

    package = "aiohttp"

    def __init__(self, url: str, options: Settings) -> None:
        client = {**proxy_settings(), **(options.get("client_kwargs") or {})}
        # Credentials go with each request and not with the session, so that a redirect can leave them out.
        session_headers, auth = dict(client.pop("headers", None) or {}), client.pop("auth", None)
        # Quoting a signed URL again would invalidate its signature.
        super().__init__(url, {"encoded": True, **options, "client_kwargs": client})
        self._options = {
            "timeout": self.filesystem.client_kwargs.get("timeout") or timeout(),
            **({"auth": auth} if auth else {}),
            **self.filesystem.kwargs,
        }
        self._follows_redirects = self._options.pop("allow_redirects", True)
        headers = self._options.pop("headers", None) or {}
        self._headers = {**session_headers, **headers, "Accept-Encoding": "identity"}
        self._links: dict[Address, _Target | None] = {}  # None means that there is no link to reuse.
        self._resolving: dict[Address, asyncio.Future[Exception | None]] = {}

    async def info(self, address: Address) -> FileInfo | None:
        if self._links.get(address):  # The link may be for an older version.
            del self._links[address]
        return await super().info(address)

    async def get(self, address: Address, version: str | None, start: int, stop: int) -> Response:
        byte_range = range_header(start, stop)
        if not self._follows_redirects:
            return _response(await self._send(self._original(address), byte_range), None)
        for _ in range(2):  # The second time is for a link that another read has just renewed.
            while resolving := self._resolving.get(address):
                if error := await asyncio.shield(resolving):
                    raise error
            if not (link := self._links.get(address)):
                break
            try:
                return _response(await self._send(link, byte_range), link.version)
            except (PermissionError, FileNotFoundError, RequestRejectedError):  # The link has expired.
                if self._links.get(address) is link:
                    del self._links[address]
        if address in self._links or address in self._resolving:
            return await self._resolve(address, byte_range)
        # Other reads of this file wait for this one, and then share its link or its error.
        resolving = self._resolving[address] = asyncio.get_running_loop().create_future()
        failure = None
        try:
            return await self._resolve(address, byte_range)
        except Exception as error:
            failure = error
            raise
        finally:
            del self._resolving[address]
            resolving.set_result(failure)

    async def _resolve(self, address: Address, byte_range: dict[str, str]) -> Response:
        """Requests the file's own URL, follows any redirects, and remembers the last link."""
        target, is_direct = self._original(address), address in self._links
        for redirects in range(_MAX_REDIRECTS + 1):
            reply = None if is_direct else await self._hub_redirect(target)
            reply = reply or await self._send(target, byte_range, redirects=True)
            if reply.status not in _REDIRECTS:
                response = _response(reply, target.version)
                reusable = redirects and response.info.ranges and not response.info.page
                self._links[address] = target if reusable else None
                return response
            async with reply:
                await reply.content.read(1 << 16)  # An unread body would close the connection.
            target = target.redirected(reply.headers)
        raise RequestRejectedError(f"the server redirected more than {_MAX_REDIRECTS} times")

    async def _hub_redirect(self, target: _Target) -> "aiohttp.ClientResponse | None":
        """Asks a `/resolve/` URL of the Hub for its redirect with HEAD, as the Hub's own client does.

        If that request had a `Range`, the link would be signed for that range only, and could not be reused.
        """
        if "/resolve/" in target.url.path:
            with contextlib.suppress(PermissionError, RequestRejectedError):  # The server may refuse HEAD.
                reply = await self._send(target, {}, redirects=True, method="HEAD")
                if reply.status in _REDIRECTS:
                    return reply
                reply.release()
        return None

    def _original(self, address: Address) -> _Target:
        return _Target(self.filesystem.encode_url(address.path), self._headers, self._options)

    async def _send(
        self, target: _Target, byte_range: dict[str, str], redirects: bool = False, method: str = "GET"
    ) -> "aiohttp.ClientResponse":
        return await send(
            await self.filesystem.set_session(),
            target.url,
            method=method,
            also_accepted=_REDIRECTS if redirects else (),
            headers=target.headers | byte_range,
            allow_redirects=False,
            **target.options,
        )


def _response(reply: "aiohttp.ClientResponse", version: str | None) -> Response:
    response = parse_response(reply.status, reply.headers, reply.content.read, reply.release)
    return response._replace(info=response.info._replace(version=version)) if version else response


def quote_url(text: str) -> str:
    """Quotes only the characters that a URL cannot contain, so that a signed URL stays exactly as it is."""
    return quote(text, "%/?#:@&=+$,;~*'()![]", errors="surrogateescape")


def range_header(start: int, stop: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{stop - 1}"}


def timeout() -> object:
    import aiohttp

    return aiohttp.ClientTimeout(sock_connect=TIMEOUT_SECONDS, sock_read=TIMEOUT_SECONDS)


def proxy_settings() -> dict[str, bool]:
    """Makes a session use `http_proxy` and `https_proxy`. It costs time on each request, so only if they are set."""
    return {"trust_env": True} if {"http", "https"} & set(urllib.request.getproxies()) else {}


async def send(
    session: Any,
    url: object,
    *,
    method: str = "GET",
    also_accepted: tuple[int, ...] = (),
    throttles_with_503: bool = False,
    **options: Any,
) -> "aiohttp.ClientResponse":
    """Returns the reply to a request, with its body as it is stored. Raises unless the status is 200 or 206."""
    # fsspec creates the session, and has no option for this limit.
    if session.connector.limit == _AIOHTTP_DEFAULT_CONNECTIONS:
        session.connector._limit = max_connections()
    reply = await session.request(method, url, **options | {"auto_decompress": False})
    if reply.status in (200, 206) or reply.status in also_accepted:
        return reply
    async with reply:
        if reply.status == 416:
            raise RangeNotSatisfiableError
        body = (await reply.content.read(2000)).decode(errors="replace")
    # We show only the error codes of S3, GCS and the Hub. Any other body may repeat the request with its keys.
    match = re.search(r'<Code>(\w+)</Code>|"message": *"([^"]*)"', body)
    code = match[1] or match[2] if match else reply.headers.get("x-error-code")
    raise error_for_status(
        reply.status,
        f"{reply.reason} ({code})" if code else str(reply.reason),
        reply.headers,
        throttles_with_503=throttles_with_503 or code == "SlowDown",
    )


def parse_response(
    status: int,
    headers: Mapping[str, str],
    read: Callable[[int], Awaitable[bytes]],
    close: Callable[[], object],
    version_headers: tuple[str, ...] = ("etag", "last-modified"),
) -> Response:
    """Describes a reply with the status 200 or 206. The first of `version_headers` that it has is its version."""
    length = headers.get("content-length")
    start, stop, size = (0, None, -1) if length is None else (0, int(length), int(length))
    content_range = headers.get("content-range")
    if ranged := status == 206 or content_range is not None:
        if not (match := _CONTENT_RANGE.fullmatch(content_range or "")):
            raise RequestRejectedError(
                f"the server sent the range {content_range!r:.60}, which states no size"
            )
        start, stop, size = int(match[1]), int(match[2]) + 1, int(match[3])
    page = headers.get("content-type", "").lower().startswith("text/html")
    info = FileInfo(size, next(filter(None, map(headers.get, version_headers)), None), ranged, page)
    framed = stop is not None or "chunked" in headers.get("transfer-encoding", "").lower()
    return Response(info, start, stop, read, close, headers.get("content-encoding"), framed)


def check_readable(response: Response, path: str) -> None:
    """Raises unless the body consists of the file's own bytes, and we can detect if it is truncated."""
    check_encoding(response.encoding, path)
    if not response.framed:
        raise ConnectionError(
            "the server ignores range requests and states no length, so a truncated file would look complete. "
            "Download the file, or serve it from elsewhere"
        )


def check_encoding(encoding: str | None, path: str) -> None:
    """Refuses a `Content-Encoding`, which changes the size and the ranges. Gzip is allowed for a `.gz` file."""
    for coding in encoding.lower().replace(",", " ").split() if encoding else ():
        is_gz_file = coding == "gzip" and redact_url(path).endswith(".gz")
        if coding not in ("identity", "aws-chunked") and not is_gz_file:
            raise DataError(
                f"{redact_url(path)} is served with the Content-Encoding {coding!r:.30}, so it cannot be read by "
                "range. Upload it again without that encoding, or download it."
            )
