"""Google Cloud Storage. gcsfs finds the credentials, lists and writes. Each read is one GET of one generation."""

import functools
import json
import types
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from jaxloader.storage.locations import FileInfo
from jaxloader.storage.remote import http
from jaxloader.storage.remote.driver import Address, Driver, Response, Settings
from jaxloader.storage.remote.errors import TokenRefreshError, error_for_status

if TYPE_CHECKING:
    import aiohttp


class GcsDriver(Driver):
    package = "gcsfs"
    versioned_reads = True

    def __init__(self, url: str, options: Settings) -> None:
        session = {**http.proxy_settings(), **(options.get("session_kwargs") or {})}
        super().__init__(url, {**options, "session_kwargs": session})
        filesystem = self.filesystem
        if options.get("requests_timeout") is None:  # Older releases of gcsfs would wait forever.
            filesystem.requests_timeout = session.get("timeout") or http.timeout()
        self._payer = filesystem._get_params({}).get("userProject")
        # Only we retry. gcsfs has no setting for that, so we remove its decorator from the method that requests.
        if single_attempt := getattr(filesystem._request, "__wrapped__", None):
            filesystem._request = types.MethodType(single_attempt, filesystem)

    async def call(self, method: str, *args: object, **options: object) -> Any:
        try:
            return await super().call(method, *args, **options)
        except Exception as error:
            raise _translated(error) from None

    async def info(self, address: Address) -> FileInfo | None:
        # gcsfs's `info` also lists the bucket, which costs ten times as much and needs another permission.
        if not address.path.partition("/")[2]:
            return None
        async with await self._send(address, {"Accept-Encoding": "identity"}, media=False) as reply:
            body = await reply.read()
        try:
            metadata = json.loads(body)
            info = FileInfo(int(metadata["size"]), metadata.get("generation"))
        except (ValueError, LookupError, TypeError):
            raise ConnectionError("the server's response does not describe an object") from None
        http.check_encoding(metadata.get("contentEncoding"), address.path)
        return info

    async def get(self, address: Address, version: str | None, start: int, stop: int) -> Response:
        # Unless we accept gzip, GCS decompresses an object that is stored with that encoding, and sends all of it.
        headers = {**http.range_header(start, stop), "Accept-Encoding": "gzip"}
        reply = await self._send(Address(address.path, address.pinned or version), headers, media=True)
        return http.parse_response(
            reply.status, reply.headers, reply.content.read, reply.release, ("x-goog-generation",)
        )

    async def _send(
        self, address: Address, headers: dict[str, str], *, media: bool
    ) -> "aiohttp.ClientResponse":
        filesystem = self.filesystem
        try:
            filesystem.credentials.apply(headers)
        except Exception as error:
            raise _translated(error) from None
        return await http.send(
            await filesystem._set_session(),
            _url(filesystem._location, address, media, self._payer),
            throttles_with_503=True,
            headers=headers,
            timeout=filesystem.requests_timeout,
        )


@functools.lru_cache(4096)
def _url(endpoint: str, address: Address, media: bool, payer: str | None) -> object:
    """Returns the URL of an object's content if `media` is true, and otherwise of its metadata."""
    import yarl

    bucket, _, key = address.path.partition("/")
    query = {"alt": "media" if media else None, "generation": address.pinned, "userProject": payer}
    path = f"{'/download' * media}/storage/v1/b/{bucket}/o/{quote(key, safe='')}"
    return yarl.URL(endpoint + path, encoded=True).with_query({k: v for k, v in query.items() if v})


def _translated(error: Exception) -> Exception:
    """Translates an error of gcsfs into the one that we raise for its HTTP status."""
    from google.auth.exceptions import RefreshError

    # gcsfs reports a failed refresh as status 401, and keeps the real error as the cause.
    for each in (error, error.__cause__):
        if isinstance(each, RefreshError):
            return TokenRefreshError(
                f"the access token could not be refreshed ({each.args[0] if each.args else ''})"
            )
    status = 403 if str(error).startswith("Forbidden") else getattr(error, "code", None)
    return (
        error_for_status(status, f"({error})", throttles_with_503=True) if isinstance(status, int) else error
    )
