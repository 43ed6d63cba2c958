"""Remote objects as files. No byte is passed on unless its answer is of the version that was opened."""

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

LARGEST_REQUEST = 8 << 20
"""The most bytes in one request."""
MOST_SKIPPED = 16 << 20
"""The largest object that is read from a server that ignores `Range`, in bytes."""
_LARGEST_HEDGED = 2 << 20
_DENIALS = 7  # Access to a file that has opened is seldom really gone: a token may be on its way.

Sink = Callable[[int, bytes], None]
"""Takes bytes of an object, and the offset at which they belong. After a failure it gets them again."""


class Transfer(NamedTuple):
    """The bytes of one request."""

    file: "RemoteFile"
    start: int
    stop: int
    sink: Sink


class RemoteFile(File):
    """One version of an object: that of `info`, or else of the first answer that states one."""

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
            # A server that ignores ranges sends everything each time, so it is asked once.
            for served in ([request] for request in group) if file.info.ranges else [group]:
                start, stop = min(r.offset for r in served), max(r.offset + len(r.target) for r in served)
                transfers += file.transfers(start, stop, partial(deliver, served))
        fetch(transfers)

    def transfers(self, start: int, stop: int, sink: Sink) -> list[Transfer]:
        """What to `fetch` so that `sink` gets these bytes."""
        step = LARGEST_REQUEST if self.info.ranges else max(1, stop - start)
        return [Transfer(self, at, min(stop, at + step), sink) for at in range(start, stop, step)]

    async def _fetch(self, start: int, stop: int, sink: Sink, hedge: RequestHedger) -> None:
        failures = 0

        async def attempt() -> None:
            nonlocal start, failures
            if failures == 2:  # Perhaps the object has changed in a way that a failing read does not show.
                with contextlib.suppress(OSError):
                    self._compare(await self.connection.driver.info(self.address))
            try:
                while start < stop:  # A server may send less than it is asked for.
                    request = partial(self._request, start, stop, sink)
                    small = self.info.ranges and stop - start <= _LARGEST_HEDGED
                    start = await (hedge(request) if small else request())
            except Exception as error:
                failures += not isinstance(error, ThrottledError)
                raise

        await self._with_retries(attempt)

    async def _request(self, start: int, stop: int, sink: Sink) -> int:
        """Gives `sink` some of these bytes, from the first on, and says up to where."""
        answer = await self.connection.driver.get(self.address, self.info.version, start, stop)
        with contextlib.closing(answer):
            self._trust(answer)
            at, stop = answer.start, stop if answer.stop is None else min(stop, answer.stop)
            if not at <= start < stop or start - at > MOST_SKIPPED:
                raise ConnectionError(
                    f"the server answered from byte {at:,} when it was asked for byte {start:,}"
                )
            end = self.size if answer.stop is None else stop  # Without a length, only its end shows its size.
            while at < end and (data := await answer.read(min(end - at, 1 << 20))):
                if at + len(data) > start and at < stop:
                    sink(max(at, start), data[max(0, start - at) : stop - at])
                at += len(data)
            if at < end or (answer.stop is None and await answer.read(1)):
                raise ConnectionError(f"the server's answer does not end at byte {end:,}, as it should")
        return stop

    def _trust(self, answer: Response) -> None:
        """Raises unless the answer is of this file. What is not even a range of it is a fault that may pass."""
        seen, difference = answer.info, self._difference(answer.info)
        if seen.page and not self.info.page and (difference or not seen.ranges):
            raise ConnectionError("the server sent a web page in place of the file")
        http.refuse_unreadable(answer, self.address.path)
        nameless = (self.info.version and not seen.version) or (self.info.ranges and answer.stop is None)
        if not seen.ranges and (difference or nameless):
            raise ConnectionError("the server sent something else in place of the file")
        self._compare(seen)

    def _compare(self, seen: FileInfo | None) -> None:
        if seen is None:
            raise self.changed("it is no longer there")
        if seen.page > self.info.page or seen.ranges < self.info.ranges:
            return  # A notice that the server is down says nothing of the file.
        if difference := self._difference(seen):
            raise self.changed(difference)
        if seen.version and not self.info.version:
            self.info = self.info._replace(version=seen.version)

    def _difference(self, seen: FileInfo) -> str | None:
        if seen.size not in (self.size, -1):
            return f"it had {self.size:,} bytes and now has {seen.size:,}"
        if seen.version and self.info.version and seen.version.strip('"') != self.info.version.strip('"'):
            return "the server has another version of it"
        return None

    async def _confirm(self) -> None:
        async def attempt() -> None:
            self._compare(await self.connection.driver.info(self.address))

        await self._with_retries(attempt)

    async def _with_retries(self, attempt: Callable[[], Awaitable[None]]) -> None:
        with contextlib.suppress(FileNotFoundError):
            return await self.connection.with_retries(self.name, self.address, attempt, denials=_DENIALS)
        raise self.changed("it is no longer there")


def fetch(transfers: Sequence[Transfer], most: int = CONNECTIONS) -> None:
    """Makes these requests, `most` at a time."""
    unconfirmed = [
        f for f in {transfer.file for transfer in transfers} if not f.connection.driver.versioned_reads
    ]

    async def work(slots: asyncio.Semaphore) -> None:
        with RequestHedger(len(transfers)) as hedge:
            await concurrently(
                lambda t: t.file._fetch(t.start, t.stop, t.sink, hedge), transfers, most, slots
            )
        await concurrently(RemoteFile._confirm, unconfirmed, most, slots)

    if transfers:
        run(work(transfers[0].file.connection.driver.slots))


def deliver(requests: Sequence[ReadRequest], at: int, data: bytes | memoryview) -> None:
    """Copies `data`, which belongs at offset `at`, to the requests that want any of it."""
    for _, offset, target in requests:
        low, high = max(at, offset), min(at + len(data), offset + len(target))
        if low < high:
            target[low - offset : high - offset] = data[low - at : high - at]
