"""Pacing for one iterator: how many threads it uses, how many steps make a job, and how far it reads ahead."""

from __future__ import annotations

import functools
import math
import time
from collections import Counter

import jax
from jax.sharding import Sharding

from jaxloader.datasets.rows import width
from jaxloader.devices import layout
from jaxloader.devices.placement import Placer
from jaxloader.devices.programs import BlockShape, Program
from jaxloader.loading.delivery import Delivery, Sent
from jaxloader.loading.failures import Failure
from jaxloader.loading.prefetch import Stage, in_background
from jaxloader.loading.step_reader import Block, StepReader
from jaxloader.loading.workers import WorkerProcesses

# Narrow rows are read, sent and widened in blocks of many steps, within these limits for each device.
_BLOCK_TOKENS = 2**21
_BLOCK_BYTES = 2**24
_BLOCK_BATCHES = 64
"""The time to compile the widening program grows with the number of batches or stacks that it returns."""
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
    """Decides the size of an iterator's jobs, and provides the two stages that run them: `read` and `send`.

    The arguments are those of `DataLoader`, and `stack` is the `n` of `DataLoader.stacked`.
    """

    def __init__(
        self,
        reader: StepReader,
        sharding: Sharding | None,
        *,
        pin_memory: bool,
        prefetch: int | None,
        workers: int,
        processes: int,
        stack: int | None,
    ) -> None:
        self.plan, self._reader, self._sharding = reader.plan, reader, sharding
        self._prefetch, self._processes, self._steps_per_batch = prefetch, processes, stack or 1
        self._remote = reader.remote
        default_threads = _REMOTE_THREADS if self._remote and not reader.collates else 1
        # With two threads for each process, a worker finds its next job waiting when it finishes one.
        self.threads = 0 if prefetch == 0 else max(workers or default_threads, 2 * processes)
        self._placer = Placer(sharding, pin_memory, in_background if self.threads else None)
        self._delivery = Delivery(reader, self._placer, stack)
        self._group_steps = 1
        self._block_steps: dict[int, int] = {}
        self._steps_sent: Counter[int] = Counter()
        self._workers: WorkerProcesses | None = None
        self.reset()

    def reset(self) -> None:
        """Frees the rows that were cached for later steps, and ends the worker processes."""
        reader = self._reader.for_iterator(use_threads=self.threads > 0)
        self._blocks = functools.cache(reader.blocks)
        workers, self._workers = (
            self._workers,
            WorkerProcesses(reader, self._processes) if self._processes else None,
        )
        if workers is not None:
            workers.close()

    @property
    def stages(self) -> list[Stage]:
        """Sending to several devices is slow enough to get a thread of its own."""
        several = self._sharding is not None and len(self._sharding.addressable_devices) > 1
        return [self.read, self.send] if several else [self.read_and_send]

    def read_and_send(self, steps: range) -> list[Sent | Failure]:
        return self.send(self.read(steps))

    def read(self, steps: range) -> list[Block | Failure]:
        """Reads the steps of one job on the host."""
        began, workers = time.perf_counter(), self._workers
        blocks = workers.read_blocks(steps) if workers else self._blocks(len(steps))[steps.start]
        if self._reader.collates and not self._reader.custom_collator and isinstance(blocks[0], Block):
            size = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(blocks[0].content))
            quick = time.perf_counter() - began < _GROUP_SECONDS_PER_STEP * len(steps)
            grouped = quick and (self.threads == 1 or workers is not None)
            self._group_steps = min(_GROUP_STEPS, _GROUP_BYTES // max(size, 1)) if grouped else 1
        return blocks

    def send(self, blocks: list[Block | Failure]) -> list[Sent | Failure]:
        """Transfers what `read` returned to the devices."""
        results = self._delivery.send(blocks)
        if isinstance(block := blocks[-1], Block) and not self._reader.collates:
            self._compile_when_due(block)
        return results

    def pace(self, step: int, *, urgent: bool = False) -> tuple[int, int]:
        """Returns the number of steps in the job that starts at `step`, and how many steps may be in flight.

        An `urgent` job holds one batch or stack, so that it arrives soon.
        """
        size, each = self.plan.batch_size.at(step), self._steps_per_batch
        full = self._job_steps(size)
        length = each if urgent else min(full, (self.plan.alike_until(step) - step) // each * each)
        if length > each and not self._reader.collates and not self._program(size, length).ready:
            length = min(length, self._whole_batches(_HOST_WIDENED_STEPS))
        if length <= each:
            length = self._delivery.stack_end(step) - step
        return length, each + self._steps_ahead(full)

    def _compile_when_due(self, block: Block) -> None:
        """Starts to compile the widening program once the host has widened enough steps to fill the queue.

        Tracing holds the GIL and slows the reading threads down, so the training loop needs those steps meanwhile.
        A loader that is used for only a few steps compiles nothing.
        """
        length, step = self._job_steps(block.size), block.steps.stop
        self._steps_sent[block.size] += len(block.steps)
        due = self._steps_sent[block.size] >= self._steps_ahead(length) - self._whole_batches(
            _HOST_WIDENED_STEPS
        )
        if due and step + length <= self.plan.alike_until(step - 1):
            self._placer.compile(self._program(block.size, length))

    def _program(self, size: int, steps: int) -> Program:
        shape = BlockShape(size, steps // self._steps_per_batch, self._delivery.stack)
        return self._placer.widening_program(self._reader.schema, shape)

    def _steps_ahead(self, job_steps: int) -> int:
        if self._prefetch is not None:
            return self._prefetch + -self._prefetch % self._steps_per_batch
        jobs = _STREAM_JOBS_AHEAD if self.plan.streams else _JOBS_AHEAD
        return max(max(jobs, 2 * self.threads) * job_steps, _REMOTE_STEPS_AHEAD * self._remote)

    def _job_steps(self, size: int) -> int:
        if not self._reader.collates and size not in self._block_steps:
            self._block_steps[size] = self._largest_block(size)
        steps = self._group_steps if self._reader.collates else self._block_steps[size]
        # Two jobs must fit in the user's limit, so that one is prepared while the other is used.
        return self._whole_batches(steps if self._prefetch is None else min(steps, self._prefetch // 2))

    def _largest_block(self, size: int) -> int:
        schema, held = self._reader.schema, len(self._reader.held_rows(size))
        rows = max(size // layout.parts(self._sharding, 0), held // _BLOCK_DEVICES)
        row_bytes = sum(column.itemsize * math.prod(column.shape[1:]) for column in schema.values())
        steps = min(_BLOCK_TOKENS // width(schema), _BLOCK_BYTES // row_bytes) // rows
        steps = min(steps, _BLOCK_BATCHES * self._steps_per_batch)
        if self.plan.streams:
            steps = min(steps, _STREAM_BLOCK_TOKENS // (size * width(schema)))
        return min(steps, _REMOTE_BLOCK_ROWS // held) if self._remote else steps

    def _whole_batches(self, steps: int) -> int:
        """Rounds `steps` down to whole stacks, but to no less than one batch or stack."""
        return max(1, steps // self._steps_per_batch) * self._steps_per_batch
