"""Runs many requests at once on fsspec's event loop."""

import asyncio
import statistics
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import TypeVar

T = TypeVar("T")

# Time is counted in ticks of the event loop, so that a pause of this process does not look like a slow server.
_TICK_SECONDS = 0.02
MIN_SLOW_TICKS = 8
_SLOW_FACTOR = 4


def run(work: Coroutine[object, None, T]) -> T:
    """Runs `work` on the event loop and waits for its result. Ctrl-C cancels it."""
    from fsspec.asyn import get_loop

    future = asyncio.run_coroutine_threadsafe(work, get_loop())
    try:
        return future.result()
    finally:
        future.cancel()


async def concurrently(
    work: Callable[[T], Awaitable[object]], items: Iterable[T], limit: int, slots: asyncio.Semaphore
) -> None:
    """Runs `work` on at most `limit` items at a time. The first failure cancels the others.

    A worker keeps its slot until no items are left. So when calls share `slots`, the earliest call finishes
    first, and that is the one whose batches are needed first.
    """
    waiting = deque(items)

    async def worker() -> None:
        async with slots:
            while waiting:
                await work(waiting.popleft())

    workers = [asyncio.ensure_future(worker()) for _ in range(min(limit, len(waiting)))]
    try:
        await asyncio.gather(*workers)
    finally:
        for each in workers:
            each.cancel()


class RequestHedger:
    """Cancels and repeats a request that takes far longer than the others of the same read.

    A read is as slow as its slowest request, and a request is rarely slow twice. The budget for repeats is a
    tenth of `count` requests, plus a few each second, so a server that is slow overall gets little extra load.
    """

    def __init__(self, count: int) -> None:
        self._budget = 2 + count / 10
        self._now = 0
        self._durations: deque[int] = deque(maxlen=64)
        self._running: dict[asyncio.Timeout, tuple[int, int]] = {}

    def __enter__(self) -> "RequestHedger":
        self._schedule_tick()
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()

    async def __call__(self, request: Callable[[], Awaitable[T]]) -> T:
        for attempt in (1, 2):  # The second attempt gets twice as long, and the third has no limit.
            started = self._now
            try:
                async with asyncio.timeout(None) as timeout:
                    self._running[timeout] = started, attempt
                    result = await request()
                self._durations.append(self._now - started)
                return result
            except TimeoutError:
                if not timeout.expired():
                    raise
            finally:
                self._running.pop(timeout, None)
        return await request()

    def _schedule_tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._now += 1
        self._budget += 0.1
        if self._durations:
            allowed = max(MIN_SLOW_TICKS, _SLOW_FACTOR * statistics.median(self._durations))
            for timeout, (started, attempt) in list(self._running.items()):
                if self._budget >= 1 and self._now - started > attempt * allowed:
                    self._budget -= 1
                    del self._running[timeout]
                    timeout.reschedule(0)
        self._schedule_tick()
