"""Runs the tasks of `tokenize` on this machine's cores.

Tokenizers release the GIL, so a few threads do well. Parsing records and collecting ids hold the GIL, so a large
input on many cores gets a process for each core.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from jaxloader.prepare.pipeline import Workers
from jaxloader.prepare.tasks import Settings, Task, TaskResult, run_task
from jaxloader.processes import ProcessPool, WorkerDied, cores

MOST_THREADS = 4
"""With more workers than this, a large input is encoded in processes."""
LARGE_INPUT = 1 << 27
"""The bytes of input that make up for the time that processes take to start."""


def uses_processes(settings: Settings, count: int | None, size: int) -> bool:
    """Returns whether `size` bytes of input are encoded in processes. A user's own tokenizer object never is."""
    return (count or cores()) > MOST_THREADS and size >= LARGE_INPUT and not settings.encoder.is_user_object


def concurrent_parts(settings: Settings, count: int | None, size: int) -> int:
    """Returns how many parts to read at once. Decompressing, hashing and writing all release the GIL."""
    return -(-(count or cores()) // MOST_THREADS) if uses_processes(settings, count, size) else 1


@contextlib.contextmanager
def local_workers(settings: Settings, count: int | None, size: int) -> Iterator[Workers]:
    """Starts `count` workers, by default one for each core, for an input of `size` bytes."""
    if not settings.encoder.engine.thread_safe and count in (None, 1):
        # Even one worker thread would be too many, since the reader also encodes, to cut long documents.
        yield calling_thread(settings)
    elif uses_processes(settings, count, size):
        with ProcessPool(count := count or cores(), settings) as processes:
            try:
                yield Workers(lambda task, encode: processes.submit(run_task, task, encode).result, 2 * count)
            except WorkerDied as error:
                raise WorkerDied(f"{error} Run the command again with fewer --workers.") from None
    else:
        threads = ThreadPoolExecutor(count := count or cores(), "jaxloader-encode")
        try:
            yield Workers(
                lambda task, encode: threads.submit(run_task, settings, task, encode).result, 2 * count
            )
        finally:
            threads.shutdown(cancel_futures=True)


def calling_thread(settings: Settings) -> Workers:
    """Runs each task on the thread that waits for its result."""

    def submit(task: Task, encode: bool) -> Callable[[], TaskResult]:
        return functools.partial(run_task, settings, task, encode)

    return Workers(submit, 0)
