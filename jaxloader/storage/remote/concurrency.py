"""Many requests at once, on fsspec's event loop."""

import asyncio
import statistics
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import TypeVar

T = TypeVar("T")

# Time is counted in ticks of the loop, so that a process that stood still does not blame the server.
_TICK = 0.02
FEWEST_TICKS = 8
_TIMES_USUAL = 4


def run(work: Coroutine[object, None, T]) -> T:
    """Does `work` on the loop, and waits. Ctrl-C cancels it."""
    from fsspec.asyn import get_loop

    future = asyncio.run_coroutine_threadsafe(work, get_loop())
    try:
        return future.result()
    finally:
        future.cancel()


async def concurrently(
    work: Callable[[T], Awaitable[object]], items: Iterable[T], most: int, slots: asyncio.Semaphore
) -> None:
    """Does `work` for `most` items at a time. The first failure ends the others.

    A worker keeps its slot while items are left. So of calls that share `slots` the earliest ends first, as
    the earliest block is needed first.
    """
    waiting = deque(items)

    async def worker() -> None:
        async with slots:
            while waiting:
                await work(waiting.popleft())

    workers = [asyncio.ensure_future(worker()) for _ in range(min(most, len(waiting)))]
    try:
        await asyncio.gather(*workers)
    finally:
        for each in workers:
            each.cancel()


class RequestHedger:
    """Drops a request that takes far longer than the others of its read, and makes it again.

    A read is as slow as its slowest request, and a slow answer is seldom slow twice. A tenth of `count`
    requests may be made again, and a few more each second, so a server that is slow for all gets little more to do.
    """

    def __init__(self, count: int) -> None:
        self._left = 2 + count / 10
        self._now = 0
        self._took: deque[int] = deque(maxlen=64)
        self._running: dict[asyncio.Timeout, tuple[int, int]] = {}

    def __enter__(self) -> "RequestHedger":
        self._timer = asyncio.get_running_loop().call_later(_TICK, self._tick)
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()

    async def __call__(self, request: Callable[[], Awaitable[T]]) -> T:
        for patience in (1, 2):
            began = self._now
            try:
                async with asyncio.timeout(None) as limit:
                    self._running[limit] = began, patience
                    result = await request()
                self._took.append(self._now - began)
                return result
            except TimeoutError:
                if not limit.expired():
                    raise
            finally:
                self._running.pop(limit, None)
        return await request()

    def _tick(self) -> None:
        self._now += 1
        self._left += 0.1
        if self._took:
            allowed = max(FEWEST_TICKS, _TIMES_USUAL * statistics.median(self._took))
            for limit, (began, patience) in list(self._running.items()):
                if self._left >= 1 and self._now - began > patience * allowed:
                    self._left -= 1
                    del self._running[limit]
                    limit.reschedule(0)
        self.__enter__()
