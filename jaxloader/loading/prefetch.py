"""The background threads that prefetch steps and compile programs.

Grain's thread pool loses an element after an exception or Ctrl-C, and can delay the interpreter's exit. Here the
training thread uses only operations that are atomic in C, so an interrupt between any two lines does no harm.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxloader.loading.failures import Failure

Stage = Callable[[Any], Any]
"""One part of a job's work. The first stage is given the job's steps, and each later one the previous result."""

_EXIT_GRACE = 0.2
"""How many seconds the interpreter's exit waits for threads that are still reading a dataset."""


class Job:
    """Consecutive steps to prepare."""

    def __init__(self, steps: range) -> None:
        self.steps = steps
        self.result: Any = None
        """What the last stage returned. If a stage raised, a list with one `Failure` that skips no step."""
        self.launched: Any = None
        """For the iterator: what it has made of the result."""
        self.cancelled = False
        self._running = threading.Lock()
        self._running.acquire()

    def finish(self, result: Any) -> None:
        self.result = result
        self._running.release()

    def wait(self) -> None:
        """Returns once the job has a result, or is cancelled."""
        while self.result is None and not self.cancelled:
            self._running.acquire(timeout=0.2)  # A signal handler may cancel the job, or raise.


class ThreadPool:
    """Daemon threads that run jobs through `stages`. The first stage has `size` threads, and later ones have one.

    The threads hold no reference to the pool, so they end when it is garbage-collected.
    """

    def __init__(self, stages: Sequence[Stage], size: int) -> None:
        self.pid = os.getpid()
        self._queues: list[queue.SimpleQueue] = [queue.SimpleQueue() for _ in stages]
        stopped: list[bool] = []
        self.stop = weakref.finalize(self, _stop, self._queues, stopped)
        self.stop.atexit = False  # `_before_exit` calls it.
        workers = list(zip(stages, self._queues, [*self._queues[1:], None], strict=True))
        self._threads = [
            threading.Thread(target=_work, args=(*worker, stopped), name="jaxloader", daemon=True)
            for worker in workers[:1] * size + workers[1:]
        ]
        for thread in self._threads:
            _threads[thread] = self.stop
            thread.start()

    def submit(self, job: Job) -> None:
        self._queues[0].put((job, job.steps))

    def close(self, timeout: float) -> None:
        """Stops the threads, and waits up to `timeout` seconds for them to finish their current jobs."""
        self.stop()
        _join(self._threads, timeout)


def _stop(queues: list[queue.SimpleQueue], stopped: list[bool]) -> None:
    stopped.append(True)
    for waiting in queues:
        waiting.put(None)


def _work(
    stage: Stage, inbox: queue.SimpleQueue, outbox: queue.SimpleQueue | None, stopped: list[bool]
) -> None:
    while (task := inbox.get()) is not None and not stopped:
        _run(stage, outbox, *task)
        del task
    inbox.put(None)  # Wakes the next thread of this stage.


def _run(stage: Stage, outbox: queue.SimpleQueue | None, job: Job, value: Any) -> None:
    if job.cancelled:
        return
    try:
        value = stage(value)
    except BaseException as error:
        value, outbox = [Failure(job.steps.start, error, skips_step=False)], None
    if outbox is None:
        job.finish(value)
    else:
        outbox.put((job, value))


def in_background(work: Callable[[], None]) -> None:
    """Runs `work`, which compiles a program, on a new thread. The interpreter's exit waits for it."""

    def run() -> None:
        with contextlib.suppress(Exception), using_jax():
            work()

    if not exiting.is_set():
        thread = threading.Thread(target=run, name="jaxloader compiler", daemon=True)
        _threads[thread] = lambda: None
        with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
            thread.start()


def _join(threads: list[threading.Thread], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    for thread in threads:
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(max(0, deadline - time.monotonic()))


_threads: weakref.WeakKeyDictionary[threading.Thread, Callable] = weakref.WeakKeyDictionary()
_inside_jax: set[int] = set()
exiting = threading.Event()
"""Set when the interpreter starts to exit. After that, no background thread starts any work."""


@contextlib.contextmanager
def using_jax() -> Iterator[None]:
    """Marks work that the interpreter's exit must wait for: stopping a daemon thread inside JAX aborts the process."""
    if threading.current_thread() not in _threads:
        yield
        return
    _inside_jax.add(threading.get_ident())
    try:
        if exiting.is_set():
            raise SystemExit
        yield
    finally:
        _inside_jax.discard(threading.get_ident())


@atexit.register
def _before_exit() -> None:
    exiting.set()
    running = dict(_threads)
    for stop in running.values():
        stop()
    _join(list(running), _EXIT_GRACE)
    _join([thread for thread in running if thread.ident in _inside_jax], 60)
