"""The connection to one server. This is the only layer that retries."""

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
from jaxloader.storage.remote.http import HttpDriver
from jaxloader.storage.remote.hub import HubDriver
from jaxloader.storage.remote.s3 import S3Driver
from jaxloader.terminal import warn

DRIVERS = {
    "http": HttpDriver,
    "https": HttpDriver,
    "s3": S3Driver,
    "s3a": S3Driver,
    "gs": GcsDriver,
    "gcs": GcsDriver,
    "hf": HubDriver,
}

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 10.0
"""The pauses between attempts, in seconds. The first retry is immediate, and then the pause doubles."""
MAX_ATTEMPTS, MAX_SECONDS = 10, 50.0
"""We give up on a request after this many failures in a row, or after this long."""
MAX_THROTTLED_SECONDS = 600.0
"""How long a request waits for a server that is throttling."""
_WARN_AFTER_SECONDS, _WARN_EVERY_SECONDS = 3.0, 60.0

T = TypeVar("T")
_jitter = random.SystemRandom()


class Connection:
    """A URL's server and options. It pickles, and each process that uses it creates its own driver."""

    def __init__(self, url: str, options: Settings) -> None:
        self._url, self._options = url, options
        self._drivers: dict[int, Driver] = {}
        self._next_warning = 0.0

    def __reduce__(self) -> tuple[object, ...]:
        return Connection, (self._url, self._options)

    @property
    def driver(self) -> Driver:
        """This process's driver. First use it outside the event loop, as a new filesystem may wait for that loop."""
        if (process := os.getpid()) not in self._drivers:
            kind = DRIVERS.get(self._url.partition("://")[0].lower(), Driver)
            self._drivers.setdefault(process, kind(self._url, self._options))
        return self._drivers[process]

    @property
    def endpoint(self) -> str:
        """The service's address, which distinguishes buckets that have the same name."""
        given = self._options.get("endpoint_url") or (self._options.get("client_kwargs") or {}).get(
            "endpoint_url"
        )
        return redact_url(str(given or os.environ.get("AWS_ENDPOINT_URL", "")))

    async def with_retries(
        self, name: str, address: Address, attempt: Callable[[], Awaitable[T]], *, denied_retries: int = 0
    ) -> T:
        """Returns the result of `attempt`, and retries it with exponential backoff.

        A `PermissionError` is retried `denied_retries` times. The final error names `name` and has no secrets.
        """
        url = address.path if "://" in address.path else name  # A web URL may have secrets to remove.
        started = throttled_until = time.monotonic()
        failures = 0
        for number in itertools.count():
            try:
                return await attempt()
            except DataError:
                raise
            except Exception as error:
                failure = redacted_error(error, url, self._options)
                requested_pause = error.seconds if isinstance(error, ThrottledError) else None
                retry_denial = isinstance(failure, PermissionError) and failures < denied_retries
                if not is_retryable(error) and not retry_denial:
                    break
            # The jitter keeps the hosts of a run from all retrying at the same moment.
            pause = min(FIRST_PAUSE * 2 ** min(number, 20) / 2, LONGEST_PAUSE) * _jitter.uniform(0.5, 1)
            now = time.monotonic()
            if requested_pause is None:
                failures, pause = failures + 1, pause if number else 0
                give_up = failures >= MAX_ATTEMPTS or now >= throttled_until + MAX_SECONDS
            else:
                failures, pause = 0, max(pause, requested_pause)
                throttled_until = now + pause
                give_up = throttled_until >= started + MAX_THROTTLED_SECONDS
            if give_up:
                failure = type(failure)(
                    f"{failure}. Gave up after {number + 1} attempts in {now - started:.0f} s."
                )
                break
            if requested_pause is not None and throttled_until > started + _WARN_AFTER_SECONDS:
                self._warn_of_throttling(failure, now)
            await asyncio.sleep(pause)
        raise failure

    def _warn_of_throttling(self, failure: Exception, now: float) -> None:
        if now >= self._next_warning:
            self._next_warning = now + _WARN_EVERY_SECONDS
            minutes = MAX_THROTTLED_SECONDS / 60
            warn(f"{failure}. The server is throttling requests, so we wait for up to {minutes:.0f} minutes.")
