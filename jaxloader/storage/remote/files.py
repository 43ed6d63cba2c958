"""Remote objects as files. Bytes are used only if their response is for the version that was opened."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple, cast

from jaxloader.storage.files import File, ReadRequest
from jaxloader.storage.locations import FileInfo
from jaxloader.storage.remote import http
from jaxloader.storage.remote.concurrency import RequestHedger, concurrently, run
from jaxloader.storage.remote.connection import Connection
from jaxloader.storage.remote.driver import CONNECTIONS, Address, Response
from jaxloader.storage.remote.errors import ThrottledError

MAX_REQUEST_BYTES = 8 << 20
MAX_BYTES_WITHOUT_RANGES = 16 << 20
"""The size of the largest object that we read by range from a server that ignores `Range`."""

_MAX_HEDGED_BYTES = 2 << 20
_DENIED_RETRIES = 7

Sink = Callable[[int, bytes], None]
"""Receives an offset and the object's bytes from there. After a retry, it may receive the same bytes again."""


class Transfer(NamedTuple):
    """The range of one request, and where its bytes go."""

    file: "RemoteFile"
    start: int
    stop: int
    sink: Sink


class RemoteFile(File):
    """One version of an object: the one in `info`, or else the one in the first response that states a version."""

    remote = True

    def __init__(self, connection: Connection, address: Address, name: str, info: FileInfo) -> None:
        self.connection, self.address, self.name = connection, address, name
        self.info, self.size = info, info.size

    @staticmethod
    def fill(requests: Sequence[ReadRequest]) -> None:
        by_file: dict[RemoteFile, list[ReadRequest]] = defaultdict(list)
        for request in requests:
            by_file[cast(RemoteFile, request.file)].append(request)
        transfers = []
        for file, group in by_file.items():
            # A server that ignores ranges sends the whole file each time, so we ask it only once.
            for served in ([request] for request in group) if file.info.ranges else [group]:
                start, stop = min(r.offset for r in served), max(r.offset + len(r.target) for r in served)
                transfers += file.transfers(start, stop, partial(copy_to_requests, served))
        fetch(transfers)

    def transfers(self, start: int, stop: int, sink: Sink) -> list[Transfer]:
        """Returns the transfers to `fetch` so that `sink` receives these bytes."""
        step = MAX_REQUEST_BYTES if self.info.ranges else max(1, stop - start)
        return [Transfer(self, at, min(stop, at + step), sink) for at in range(start, stop, step)]

    async def _fetch(self, start: int, stop: int, sink: Sink, hedged: RequestHedger) -> None:
        failures = 0

        async def attempt() -> None:
            nonlocal start, failures
            if failures == 2:  # The reads may be failing because the object has changed.
                with contextlib.suppress(OSError):
                    self._check_version(await self.connection.driver.info(self.address))
            try:
                while start < stop:  # A server may send fewer bytes than we asked for.
                    request = partial(self._request, start, stop, sink)
                    small = self.info.ranges and stop - start <= _MAX_HEDGED_BYTES
                    start = await (hedged(request) if small else request())
            except Exception as error:
                failures += not isinstance(error, ThrottledError)
                raise

        await self._with_retries(attempt)

    async def _request(self, start: int, stop: int, sink: Sink) -> int:
        """Gives `sink` the bytes from `start` that one response contains, and returns where they end."""
        response = await self.connection.driver.get(self.address, self.info.version, start, stop)
        with contextlib.closing(response):
            self._check_response(response)
            at, stop = response.start, stop if response.stop is None else min(stop, response.stop)
            if not at <= start < stop or start - at > MAX_BYTES_WITHOUT_RANGES:
                raise ConnectionError(
                    f"the server answered from byte {at:,} when we asked for byte {start:,}"
                )
            # A body without a stated length is read to its end, since only that shows its size.
            end = self.size if response.stop is None else stop
            while at < end and (data := await response.read(min(end - at, 1 << 20))):
                if at + len(data) > start and at < stop:
                    sink(max(at, start), data[max(0, start - at) : stop - at])
                at += len(data)
            if at < end or (response.stop is None and await response.read(1)):
                raise ConnectionError(f"the server's response should end at byte {end:,}, but does not")
        return stop

    def _check_response(self, response: Response) -> None:
        """Raises `DataError` for another version of this file, and a retryable error for any other content."""
        info, difference = response.info, self._difference(response.info)
        if info.page and not self.info.page and (difference or not info.ranges):
            raise ConnectionError("the server sent a web page instead of the file")
        http.check_readable(response, self.address.path)
        unidentified = (self.info.version and not info.version) or (
            self.info.ranges and response.stop is None
        )
        if not info.ranges and (difference or unidentified):
            raise ConnectionError("the server sent something else instead of the file")
        self._check_version(info)

    def _check_version(self, info: FileInfo | None) -> None:
        if info is None:
            raise self.changed("it no longer exists")
        if (info.page and not self.info.page) or (self.info.ranges and not info.ranges):
            return  # This may be a maintenance notice, which says nothing about the file.
        if difference := self._difference(info):
            raise self.changed(difference)
        if info.version and not self.info.version:
            self.info = self.info._replace(version=info.version)

    def _difference(self, info: FileInfo) -> str | None:
        if info.size not in (self.size, -1):
            return f"it had {self.size:,} bytes and now has {info.size:,}"
        if info.version and self.info.version and info.version.strip('"') != self.info.version.strip('"'):
            return "the server has another version of it"
        return None

    async def _check_unchanged(self) -> None:
        async def attempt() -> None:
            self._check_version(await self.connection.driver.info(self.address))

        await self._with_retries(attempt)

    async def _with_retries(self, attempt: Callable[[], Awaitable[None]]) -> None:
        retries = _DENIED_RETRIES if self.connection.driver.retries_denied_reads else 0
        with contextlib.suppress(FileNotFoundError):
            return await self.connection.with_retries(
                self.name, self.address, attempt, denied_retries=retries
            )
        raise self.changed("it no longer exists")


def fetch(transfers: Sequence[Transfer], limit: int = CONNECTIONS) -> None:
    """Makes these requests, at most `limit` at a time."""
    files = {transfer.file for transfer in transfers}
    unchecked = [file for file in files if not file.connection.driver.versioned_reads]

    async def work(slots: asyncio.Semaphore) -> None:
        with RequestHedger(len(transfers)) as hedged:
            await concurrently(
                lambda each: each.file._fetch(each.start, each.stop, each.sink, hedged),
                transfers,
                limit,
                slots,
            )
        await concurrently(RemoteFile._check_unchanged, unchecked, limit, slots)

    if transfers:
        run(work(transfers[0].file.connection.driver.slots))


def copy_to_requests(requests: Sequence[ReadRequest], at: int, data: bytes | memoryview) -> None:
    """Copies `data`, which is at offset `at` of the file, to each request that overlaps it."""
    for _, offset, target in requests:
        low, high = max(at, offset), min(at + len(data), offset + len(target))
        if low < high:
            target[low - offset : high - offset] = data[low - at : high - at]
