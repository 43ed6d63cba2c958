"""Pacing for one iterator: how many threads it uses, how many steps make a job, and how far it reads ahead."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable

import jax
from jax.sharding import Sharding

from jaxloader.datasets.rows import width
from jaxloader.devices import layout
from jaxloader.loading.delivery import stack_end
from jaxloader.loading.step_reader import Block, StepReader

# Narrow rows are read, sent and widened in blocks of many steps, within these limits for each device.
_BLOCK_TOKENS = 2**21
_BLOCK_BYTES = 2**24
_BLOCK_BATCHES = 64
"""The time to compile the widening program grows with the number of batches or stacks that it returns."""
_BLOCK_PLAIN_BATCHES = 128
"""The same limit for rows that have nothing but ids, whose program compiles many times as fast."""
_BLOCK_DEVICES = 4
"""Each device adds to the fixed cost of a block, so blocks grow with the number of devices, up to this many."""
_HOST_WIDENED_STEPS = 4
"""The steps in a job until the program has compiled. Widening on the host is slower, so jobs are kept short."""
_JOBS_AHEAD = 3

_REMOTE_THREADS = 3
_REMOTE_BLOCK_ROWS = 512
"""Enough rows to keep the connections to remote storage busy, and few enough to arrive soon."""
_REMOTE_STEPS_AHEAD = 32

# A stream's first chunks are small, and a job waits until all of its rows have been built. So its jobs are short.
_STREAM_BLOCK_TOKENS = 2**18
_STREAM_JOBS_AHEAD = 8

# Handing over a collated batch can cost as much as making it, so quick and small ones go in groups.
_GROUP_SECONDS_PER_STEP = 0.002
_GROUP_BYTES = 2**24
_GROUP_STEPS = 8


class Feed:
    """Decides the size of an iterator's jobs, and how many are in flight. It reads and sends nothing itself.

    The arguments are those of `DataLoader`, and `stack` is the `n` of `DataLoader.stacked`.

    Attributes:
        threads: The number of threads that read. With 0, `next` does all the work.
    """

    def __init__(
        self,
        reader: StepReader,
        sharding: Sharding | None,
        *,
        prefetch: int | None,
        workers: int,
        processes: int,
        stack: int | None,
    ) -> None:
        self._reader, self._plan, self._sharding = reader, reader.plan, sharding
        self._prefetch, self._steps_per_batch = prefetch, stack or 1
        default_threads = _REMOTE_THREADS if reader.remote and not reader.per_sample else 1
        # With two threads for each process, a worker finds its next job waiting when it finishes one.
        self.threads = 0 if prefetch == 0 else max(workers or default_threads, 2 * processes)
        # Several threads are meant for steps that wait, and those should run side by side.
        self._may_group = (
            reader.per_sample and not reader.custom_collator and (self.threads == 1 or processes > 0)
        )
        self._group_steps = 1
        self._block_steps: dict[int, int] = {}
        self._steps_sent: Counter[int] = Counter()

    def pace(self, step: int, is_compiled: Callable[[int, int], bool], *, urgent: bool) -> tuple[int, int]:
        """Returns the number of steps in the job that starts at `step`, and how many steps may be in flight.

        Args:
            step: The job's first step.
            is_compiled: Given a batch size and a number of steps, says whether the devices can widen such a block.
            urgent: Whether `next` is waiting for this job. It then holds one batch or stack, so that it arrives soon.
        """
        size, each = self._plan.batch_size.at(step), self._steps_per_batch
        full = self._job_steps(size)
        length = each if urgent else min(full, (self._plan.uniform_steps_end(step) - step) // each * each)
        if length > each and not self._reader.per_sample and not is_compiled(size, length):
            length = min(length, self._whole_batches(_HOST_WIDENED_STEPS))
        if length <= each:
            length = stack_end(self._plan, step, each) - step
        return length, each + self._steps_ahead(full)

    def record_read(self, first: Block, seconds_per_step: float) -> None:
        """Adapts the size of later jobs to a job that has been read, whose first block is `first`."""
        if self._may_group:
            size = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(first.content))
            quick = seconds_per_step < _GROUP_SECONDS_PER_STEP
            self._group_steps = min(_GROUP_STEPS, _GROUP_BYTES // max(size, 1)) if quick else 1

    def record_sent(self, block: Block) -> int | None:
        """Counts a block of narrow rows as sent. If a program is due, returns the steps in the blocks to compile for.

        It is due once the host has widened enough steps to fill the queue. Tracing holds the GIL and slows the
        reading threads down, so the training loop needs those steps meanwhile. A loader that is used for only a few
        steps compiles nothing.
        """
        length, step = self._job_steps(block.size), block.steps.stop
        self._steps_sent[block.size] += len(block.steps)
        enough = self._steps_ahead(length) - self._whole_batches(_HOST_WIDENED_STEPS)
        another_block_follows = step + length <= self._plan.uniform_steps_end(step - 1)
        return length if self._steps_sent[block.size] >= enough and another_block_follows else None

    def _steps_ahead(self, job_steps: int) -> int:
        if self._prefetch is not None:
            return self._prefetch + -self._prefetch % self._steps_per_batch
        jobs = _STREAM_JOBS_AHEAD if self._plan.streams else _JOBS_AHEAD
        return max(max(jobs, 2 * self.threads) * job_steps, _REMOTE_STEPS_AHEAD * self._reader.remote)

    def _job_steps(self, size: int) -> int:
        if not self._reader.per_sample and size not in self._block_steps:
            self._block_steps[size] = self._largest_block(size)
        steps = self._group_steps if self._reader.per_sample else self._block_steps[size]
        # Two jobs must fit in the user's limit, so that one is prepared while the other is used.
        return self._whole_batches(steps if self._prefetch is None else min(steps, self._prefetch // 2))

    def _largest_block(self, size: int) -> int:
        schema, held = self._reader.schema, len(self._reader.held_rows(size))
        rows = max(size // layout.parts(self._sharding, 0), held // _BLOCK_DEVICES)
        row_bytes = sum(column.itemsize * math.prod(column.shape[1:]) for column in schema.values())
        steps = min(_BLOCK_TOKENS // width(schema), _BLOCK_BYTES // row_bytes) // rows
        batches = _BLOCK_PLAIN_BATCHES if len(schema) == 1 else _BLOCK_BATCHES
        steps = min(steps, batches * self._steps_per_batch)
        if self._plan.streams:
            steps = min(steps, _STREAM_BLOCK_TOKENS // (size * width(schema)))
        return min(steps, _REMOTE_BLOCK_ROWS // held) if self._reader.remote else steps

    def _whole_batches(self, steps: int) -> int:
        """Rounds `steps` down to whole stacks, but to no less than one batch or stack."""
        return max(1, steps // self._steps_per_batch) * self._steps_per_batch
