"""A stream as one iterator sees it: the next chunk is built in the background, and errors wait for their step."""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxloader.datasets.rows import Rows
from jaxloader.errors import RetryStep
from jaxloader.streams.source import Failures, StreamSource


class ReadAhead:
    """Reads a stream for one iterator, and builds the next chunk while the current one is drawn from.

    Every error is raised as a `RetryStep`. A chunk that has failed is not built again until the iterator has
    raised its error and made a new `ReadAhead`, so that no error goes unseen.
    """

    remote = False

    def __init__(self, source: StreamSource, use_threads: bool) -> None:
        self._source, self._use_threads = source, use_threads
        self._failures: Failures = {}
        self._last_index = -1
        self._requests: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        # One thread builds every chunk, because malloc keeps a separate heap for each thread, and rarely shrinks it.
        self._thread = threading.Thread(
            target=_serve, args=(self._requests,), name="jaxloader stream", daemon=True
        )
        self._started = threading.Lock()
        self.close = weakref.finalize(self, self._requests.put, None)
        """Ends the thread. Freeing this object does too, but the traceback of an error can keep it alive."""

    def total_rows(self, start: int, stop: int) -> int | None:
        """Like `StreamSource.total_rows`."""
        with _as_chunk_failure():
            return self._source.total_rows(start, stop, self._failures)

    def schema_between(self, start: int, stop: int, columns: Sequence[str]) -> Rows:
        """Like `StreamSource.schema_between`."""
        with _as_chunk_failure():
            chunks = self._source.chunks_between(start, stop, self._failures) if start < stop else {}
            return self._source.schema(chunks, columns)

    def rows(self, ranks: np.ndarray, columns: Sequence[str] = ()) -> Rows:
        """Like `StreamSource.rows`."""
        if not len(ranks):
            return self._source.rows(ranks, columns)
        with _as_chunk_failure():
            chunks = self._source.chunks_between(int(ranks[0]), int(ranks[-1]) + 1, self._failures)
            if self._use_threads and (index := max(chunks)) != self._last_index:
                self._last_index = index
                self._requests.put(
                    functools.partial(_build_after, self._source, self._failures, index, len(chunks[index]))
                )
                if self._started.acquire(blocking=False):
                    self._thread.start()
            return self._source.read(chunks, ranks, columns)


def _serve(requests: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    while request := requests.get():
        if requests.empty():  # Otherwise the iterator has already moved on, or has been closed.
            request()
        del request


def _build_after(source: StreamSource, failures: Failures, index: int, rows: int) -> None:
    """Builds the next chunk, and also the one after it if the first is small, as at the end of an epoch."""
    with contextlib.suppress(Exception):  # It is in `failures`, for the step that needs the chunk.
        chunk = source.chunk(index + 1, failures)
        if chunk is not None and 2 * len(chunk) < rows:
            source.chunk(index + 2, failures)


@contextlib.contextmanager
def _as_chunk_failure() -> Iterator[None]:
    try:
        yield
    except RetryStep:
        raise
    except Exception as error:
        raise RetryStep(error) from None
