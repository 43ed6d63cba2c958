"""S3. Reads go through presigned links, because a request through botocore takes ten times the CPU time."""

import os
import re
import ssl
import time
from typing import Any

from jaxloader.storage.locations import FileInfo
from jaxloader.storage.remote import http
from jaxloader.storage.remote.driver import Address, Response, Settings, max_connections
from jaxloader.storage.remote.errors import RangeNotSatisfiableError, RequestRejectedError, error_for_status

_LINK_SECONDS = 600
_MAX_REFUSALS = 128
# A presigned link supports these options. If any other is given, all requests go through botocore.
_LINK_OPTIONS = {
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
_LINK_CLIENT_OPTIONS = {
    "region_name",
    "endpoint_url",
    "aws_access_key_id",
    "aws_secret_access_key",
    "aws_session_token",
}
# S3 Express and access points use other kinds of signature, which botocore must choose.
_OWN_SIGNATURE = re.compile(r"\w+://(arn:|[^/]*--xa?-s3(/|$))", re.IGNORECASE)


class S3Driver(http.BaseHttpDriver):
    """If a link is refused, the request is made through botocore, so only botocore can deny access."""

    package = "s3fs"

    def __init__(self, url: str, options: Settings) -> None:
        ordinary = not _OWN_SIGNATURE.match(url)
        config = {
            "max_pool_connections": max_connections(),
            "retries": {"total_max_attempts": 1},  # Only we retry.
            "read_timeout": http.TIMEOUT_SECONDS,
            **({"signature_version": "s3v4"} if ordinary else {}),  # Otherwise links use version 2.
            **(options.get("config_kwargs") or {}),
        }
        super().__init__(url, {**options, "config_kwargs": config})
        self.filesystem.retries = 1
        given = self.filesystem.storage_options  # This includes the options from fsspec's configuration.
        links_work = (
            set(given) - {"use_listings_cache", "config_kwargs"} <= _LINK_OPTIONS
            and set(given.get("client_kwargs") or ()) <= _LINK_CLIENT_OPTIONS
            and "config_kwargs" not in options
        )
        self._http = _link_driver() if ordinary and links_work and not http.proxy_settings() else None
        self._links: dict[Address, tuple[Address, float]] = {}
        self._refusals = 0

    async def call(self, method: str, *args: object, **options: object) -> Any:
        try:
            return await super().call(method, *args, **options)
        except OSError as error:
            # s3fs rewords botocore's error, and keeps it as the cause.
            if not isinstance(response := getattr(error.__cause__, "response", None), dict):
                raise
            reply, details = response["ResponseMetadata"], response["Error"]
            if reply["HTTPStatusCode"] == 416:
                raise RangeNotSatisfiableError from None
            # S3 reports a timeout with the status 400.
            status = 408 if details.get("Code") == "RequestTimeout" else reply["HTTPStatusCode"]
            detail = f"{details.get('Message')} ({details.get('Code')})"
            raise error_for_status(
                status, detail, reply["HTTPHeaders"], throttles_with_503=details.get("Code") == "SlowDown"
            ) from None

    async def info(self, address: Address) -> FileInfo | None:
        return await super().info(address) if self.filesystem.split_path(address.path)[1] else None

    async def get(self, address: Address, version: str | None, start: int, stop: int) -> Response:
        # Stop using links if this service keeps refusing them, but accepts botocore's requests.
        if self._http and self._refusals < _MAX_REFUSALS:
            try:
                response = await self._http.get(await self._link(address), None, start, stop)
                self._refusals = 0
                return response
            except (PermissionError, RequestRejectedError, ssl.SSLError):
                self._links.pop(address, None)
        bucket, key, _ = self.filesystem.split_path(address.path)
        arguments = {"Bucket": bucket, "Key": key, **_version(address), **http.range_header(start, stop)}
        reply = await self.call("call_s3", "get_object", **arguments)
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
        await self.call("put_file", local, path, max_concurrency=2)  # The default holds ten parts of 50 MB.


def _version(address: Address) -> dict[str, str]:
    return {"VersionId": address.pinned} if address.pinned else {}


def _link_driver() -> http.HttpDriver | None:
    """Returns a driver for presigned links, which trusts the same certificates as botocore."""
    try:
        trust = ssl.create_default_context(cafile=os.environ.get("AWS_CA_BUNDLE") or None)
    except OSError:
        return None
    return http.HttpDriver("https://", {"allow_redirects": False, "ssl": trust})
