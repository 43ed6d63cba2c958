"""S3, read through signed links: botocore takes ten times the CPU for a request."""

import os
import re
import ssl
import time
from typing import Any

from jaxloader.storage.locations import FileInfo
from jaxloader.storage.remote import http
from jaxloader.storage.remote.driver import Address, Response, Settings, most_connections
from jaxloader.storage.remote.errors import RequestRejectedError, error_for_status

_LINK_SECONDS = 600
_REFUSALS_BORNE = 128
# The options that a signed link honours in full. Any other keeps every request with botocore.
_PLAIN = {
    "key",
    "secret",
    "token",
    "username",
    "password",
    "anon",
    "profile",
    "endpoint_url",
    "client_kwargs",
}
_PLAIN_CLIENT = {
    "region_name",
    "endpoint_url",
    "aws_access_key_id",
    "aws_secret_access_key",
    "aws_session_token",
}
# S3 Express and access points have signatures of their own, which botocore must be left to choose.
_OWN_SIGNATURE = re.compile(r"\w+://(arn:|[^/]*--xa?-s3(/|$))", re.IGNORECASE)


class S3Driver(http.HttpDriver):
    """Where a link is refused botocore tries next, so it has the last word on access."""

    package = "s3fs"

    def __init__(self, url: str, options: Settings) -> None:
        ordinary = not _OWN_SIGNATURE.match(url)
        config = {
            "max_pool_connections": most_connections(),
            "retries": {"total_max_attempts": 1},  # Only we retry.
            "read_timeout": http.SILENCE,
            **({"signature_version": "s3v4"} if ordinary else {}),  # Links are otherwise signed the old way.
            **(options.get("config_kwargs") or {}),
        }
        super().__init__(url, {**options, "config_kwargs": config})
        self.filesystem.retries = 1
        given = self.filesystem.storage_options  # With those from fsspec's own configuration.
        plain = (
            set(given) - {"use_listings_cache", "config_kwargs"} <= _PLAIN
            and set(given.get("client_kwargs") or ()) <= _PLAIN_CLIENT
            and "config_kwargs" not in options
        )
        self._web = _link_driver() if ordinary and plain and not http.proxy_settings() else None
        self._links: dict[Address, tuple[Address, float]] = {}
        self._refusals = 0

    async def call(self, method: str, *args: object, **options: object) -> Any:
        try:
            return await super().call(method, *args, **options)
        except OSError as error:
            # s3fs rewords botocore's error, and keeps it as the cause.
            if not isinstance(response := getattr(error.__cause__, "response", None), dict):
                raise
            reply, said = response["ResponseMetadata"], response["Error"]
            if reply["HTTPStatusCode"] == 416:
                raise http.RangeNotSatisfiableError("the server has no such bytes") from None
            status = 408 if said.get("Code") == "RequestTimeout" else reply["HTTPStatusCode"]  # It is a 400.
            detail = f"{said.get('Message')} ({said.get('Code')})"
            raise error_for_status(status, detail, reply["HTTPHeaders"].get("retry-after")) from None

    async def info(self, address: Address) -> FileInfo | None:
        return await super().info(address) if self.filesystem.split_path(address.path)[1] else None

    async def get(self, address: Address, version: str | None, start: int, stop: int) -> Response:
        # Links that are refused again and again where botocore is not are of no use with this service.
        if self._web and self._refusals < _REFUSALS_BORNE:
            try:
                answer = await self._web.get(await self._link(address), None, start, stop)
                self._refusals = 0
                return answer
            except (PermissionError, RequestRejectedError, ssl.SSLError):
                self._links.pop(address, None)
        bucket, key, _ = self.filesystem.split_path(address.path)
        asked = {"Bucket": bucket, "Key": key, **_version(address), **http.range_header(start, stop)}
        reply = await self.call("call_s3", "get_object", **asked)
        head, body = reply["ResponseMetadata"], reply["Body"]
        self._refusals += 1
        return http.parse_response(head["HTTPStatusCode"], head["HTTPHeaders"], body.read, body.close)

    async def _link(self, address: Address) -> Address:
        link, renewal = self._links.get(address, (address, 0.0))
        if time.monotonic() >= renewal:
            link = Address(await self.call("url", address.path, 2 * _LINK_SECONDS, **_version(address)))
            self._links[address] = link, time.monotonic() + _LINK_SECONDS
        return link

    async def upload(self, local: str, path: str) -> None:
        await self.call("put_file", local, path, max_concurrency=2)  # Or s3fs holds ten parts of 50 MB.


def _version(address: Address) -> dict[str, str]:
    return {"VersionId": address.pinned} if address.pinned else {}


def _link_driver() -> http.WebDriver | None:
    """Trusts the same certificates as botocore has been told to."""
    try:
        trust = ssl.create_default_context(cafile=os.environ.get("AWS_CA_BUNDLE") or None)
    except OSError:
        return None
    return http.WebDriver("https://", {"allow_redirects": False, "ssl": trust})
