"""The way to one server, and the only layer that retries."""

import asyncio
import itertools
import os
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from jaxloader.errors import DataError
from jaxloader.storage.redaction import redact_url
from jaxloader.storage.remote.driver import Address, Driver, Settings
from jaxloader.storage.remote.errors import ThrottledError, is_retryable, redacted_error
from jaxloader.storage.remote.gcs import GcsDriver
from jaxloader.storage.remote.http import WebDriver
from jaxloader.storage.remote.s3 import S3Driver
from jaxloader.terminal import warn

DRIVERS = {
    "http": WebDriver,
    "https": WebDriver,
    "s3": S3Driver,
    "s3a": S3Driver,
    "gs": GcsDriver,
    "gcs": GcsDriver,
}

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 10.0
"""In seconds. The second attempt follows at once, and then the pause doubles."""
ATTEMPTS, SECONDS = 10, 50.0
"""A request that keeps failing is given up after so many attempts, or so long."""
THROTTLED_SECONDS = 600.0
"""So long a request waits for a server that says it is busy."""
_QUIET_SECONDS, _WARNING_SECONDS = 3.0, 60.0

T = TypeVar("T")
_jitter = random.SystemRandom()


class Connection:
    """Each process that uses it opens its own driver."""

    def __init__(self, url: str, options: Settings) -> None:
        self._url, self._options = url, options
        self._drivers: dict[int, Driver] = {}
        self._next_warning = 0.0

    def __reduce__(self) -> tuple[object, ...]:
        return Connection, (self._url, self._options)

    @property
    def driver(self) -> Driver:
        """The first use must be outside the event loop, which a filesystem may wait for as it opens."""
        if (process := os.getpid()) not in self._drivers:
            kind = DRIVERS.get(self._url.partition("://")[0].lower(), Driver)
            self._drivers.setdefault(process, kind(self._url, self._options))
        return self._drivers[process]

    @property
    def endpoint(self) -> str:
        """Tells apart services whose buckets have the same names."""
        given = self._options.get("endpoint_url") or (self._options.get("client_kwargs") or {}).get(
            "endpoint_url"
        )
        return redact_url(str(given or os.environ.get("AWS_ENDPOINT_URL", "")))

    async def with_retries(
        self, name: str, address: Address, attempt: Callable[[], Awaitable[T]], *, denials: int = 0
    ) -> T:
        """The result of `attempt`, tried again after any failure that may pass, and after so many `denials`."""
        url = address.path if "://" in address.path else name  # A web URL has secrets to scrub.
        began = calm = time.monotonic()
        failures = 0
        for number in itertools.count():
            try:
                return await attempt()
            except DataError:
                raise
            except Exception as error:
                failure = redacted_error(error, url, self._options)
                asked = error.seconds if isinstance(error, ThrottledError) else None
                if not is_retryable(error) and not (
                    isinstance(failure, PermissionError) and failures < denials
                ):
                    break
            # Jitter keeps the hosts of a run from coming back all at once.
            pause = min(FIRST_PAUSE * 2 ** min(number, 20) / 2, LONGEST_PAUSE) * _jitter.uniform(0.5, 1)
            now = time.monotonic()
            if asked is None:
                failures, pause = failures + 1, pause if number else 0
                patient = failures < ATTEMPTS and now < calm + SECONDS
            else:
                failures, pause = 0, max(pause, asked)
                calm = now + pause
                patient = calm < began + THROTTLED_SECONDS
            if not patient:
                failure = type(failure)(
                    f"{failure}. Gave up after {number + 1} attempts in {now - began:.0f} s"
                )
                break
            if asked is not None and calm > began + _QUIET_SECONDS and now >= self._next_warning:
                self._next_warning = now + _WARNING_SECONDS
                warn(
                    f"{failure}. The server is throttling: waiting, for up to {THROTTLED_SECONDS / 60:.0f} minutes"
                )
            await asyncio.sleep(pause)
        raise failure
