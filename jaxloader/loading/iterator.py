"""The prefetching, checkpointable iterator over a loader's batches."""

from __future__ import annotations

import os
from collections import deque
from typing import Any, NoReturn, Self

import grain

from jaxloader.aliases import Tree
from jaxloader.arguments import integer
from jaxloader.loading.delivery import Ready, launch
from jaxloader.loading.failures import EndOfStream, Failure
from jaxloader.loading.feed import Feed
from jaxloader.loading.pipeline import Pipeline
from jaxloader.loading.prefetch import Job, ThreadPool, exiting
from jaxloader.loading.state import restored_step, saved_state
from jaxloader.loading.step_reader import StepReader

_CLOSE_TIMEOUT = 2.0


class LoaderIterator(grain.DatasetIterator):
    """Yields a loader's batches in order, and prefetches them on background threads. `iter(loader)` returns one.

    Its position is just the number `step`, so it can be saved and restored in constant time. If a step's data is
    bad, `next` raises the error and moves past that step. After an error in a stream, it tries the same step again.
    Use an iterator from one thread at a time.

    >>> import jaxloader as jl
    >>> loader = jl.DataLoader(range(100), 2)
    >>> batches = iter(loader)
    >>> next(batches).tolist()
    [0, 1]
    >>> resumed = iter(loader)
    >>> resumed.set_state(batches.get_state())
    >>> resumed.step, next(resumed).tolist()
    (1, [2, 3])
    """

    def __init__(self, reader: StepReader, feed: Feed, pipeline: Pipeline) -> None:
        super().__init__()
        self._reader, self._feed, self._pipeline = reader, feed, pipeline
        self._step = 0
        self._ready: Ready = {}
        self._jobs: deque[Job] = deque()
        self._pool: ThreadPool | None = None

    @property
    def step(self) -> int:
        """The step that `next` will return."""
        return self._step

    def __next__(self) -> Tree:
        step = self._step
        try:
            if step not in self._ready:
                self._ready = self._wait_for(step)
            batch, next_step = self._ready[step]
            if type(batch) is not Failure:
                self._step = next_step
                return batch
        except BaseException:
            # Ctrl-C may come after the step was counted, and before the batch was returned.
            self._step = step
            raise
        failure, self._step = batch, next_step
        if isinstance(failure.error, EndOfStream):
            self._release()
            raise StopIteration
        if not failure.skips_step:
            self._cancel_jobs()
            self._pipeline.reset()
        # The error's traceback refers to this frame. Dropping our references to the error avoids a cycle, so that an
        # iterator that is no longer used is freed at once, and its threads end.
        error = failure.error
        del failure.error
        try:
            raise error
        finally:
            del error

    def seek(self, step: int) -> None:
        """Makes `step` the next step, in constant time. Unlike `set_state`, it does not compare the runs.

        >>> import jaxloader as jl
        >>> batches = iter(jl.DataLoader(range(100), 2))
        >>> batches.seek(10)
        >>> next(batches).tolist()
        [20, 21]
        """
        step = integer("step", step, 0, self._reader.plan.steps)
        if step != self._step:
            self._cancel_jobs()
            self._step = step

    def get_state(self) -> dict[str, Any]:
        """Returns the position as a small JSON value. It can be restored on any mesh and number of processes.

        >>> import jaxloader as jl
        >>> iter(jl.DataLoader(range(100), 2)).get_state()["step"]
        0
        """
        return saved_state(self._reader.run_info, self._step)

    def set_state(self, state: dict[str, Any]) -> None:
        """Moves to the step at which `get_state` returned `state`.

        Args:
            state: What `get_state` returned, perhaps after a round trip through JSON or a checkpoint library.

        Raises:
            StateError: If this loader would not have given the same batches before that step. The message says what
                differs, and the iterator does not move.
        """
        self.seek(restored_step(self._reader.run_info, state))

    def start_prefetch(self) -> None:
        """Starts to prepare batches now, instead of at the first `next`."""
        if self._feed.threads and not self._closed:
            self._submit_jobs(self._step)

    def close(self) -> None:
        """Ends the threads and worker processes, and frees the prefetched batches. Deleting the iterator does too."""
        super().close()
        self._release()

    def __del__(self) -> None:
        """Overrides Grain's, which would wait in `close`. The pool stops its threads when it is freed."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "An iterator cannot be pickled or copied. Save get_state(), and restore it with set_state."
        )

    def __repr__(self) -> str:
        return f"LoaderIterator(step={self._step}{', closed' if self._closed else ''})"

    def _wait_for(self, step: int) -> Ready:
        """Returns the batches of the job that holds `step`. The iterator launches programs only here."""
        self._assert_not_closed()
        self._ready = {}  # Frees the batches that have been used, before more are made.
        if step >= self._reader.plan.steps:
            self._release()
            raise StopIteration
        if self._feed.threads and not exiting.is_set():
            jobs = self._submit_jobs(step)
            job = jobs[0]
            job.wait()
            self._assert_not_closed()
            if job.result is not None:
                # The next job is launched too, so that the devices widen it while this one's batches are used.
                for finished in list(jobs)[:2]:
                    if finished.result is not None and finished.launched is None:
                        finished.launched = launch(finished.result)
                        finished.result = []  # Frees the narrow rows.
                return job.launched
        length, _ = self._feed.pace(step, self._pipeline.is_compiled, urgent=True)
        return launch(self._pipeline.read_and_send(range(step, step + length)))

    def _submit_jobs(self, step: int) -> deque[Job]:
        """Queues jobs from `step` on, as far as the feed allows. Returns the queue, whose first job is for `step`."""
        if self._pool is None:
            self._pool = ThreadPool(self._pipeline.stages, self._feed.threads)
        elif self._pool.pid != os.getpid():
            raise RuntimeError(
                "This iterator was started before the process forked, and its threads and JAX's do not survive a "
                "fork. Start processes with 'spawn', or call loader.host_batch(step) in the child."
            )
        urgent = not self._jobs
        while self._jobs and self._jobs[0].steps.stop <= step:
            self._jobs.popleft()
        if self._jobs and self._jobs[0].steps.start != step and step not in self._ready:
            self._cancel_jobs()  # A short stack has moved the start of all later stacks.
        jobs = self._jobs
        start = jobs[-1].steps.stop if jobs else step
        while start < self._reader.plan.steps:
            length, in_flight = self._feed.pace(
                start, self._pipeline.is_compiled, urgent=urgent and start == step
            )
            if start > step and start + length > step + in_flight:
                break
            job = Job(range(start, start + length))
            self._pool.submit(job)
            jobs.append(job)
            start += length
        return jobs

    def _cancel_jobs(self) -> None:
        self._ready = {}
        jobs, self._jobs = self._jobs, deque()
        for job in jobs:
            job.cancelled = True

    def _release(self) -> None:
        self._cancel_jobs()
        self._pipeline.reset()
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close(_CLOSE_TIMEOUT)
