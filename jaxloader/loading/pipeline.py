"""The work in one of an iterator's jobs: reading its steps, here or in worker processes, and sending them."""

from __future__ import annotations

import functools
import time

from jax.sharding import Sharding

from jaxloader.devices.placement import Placer
from jaxloader.devices.programs import BlockShape, Program
from jaxloader.loading.delivery import Delivery, Sent
from jaxloader.loading.failures import Failure
from jaxloader.loading.feed import Feed
from jaxloader.loading.prefetch import Stage, in_background, using_jax
from jaxloader.loading.step_reader import Block, StepReader
from jaxloader.loading.workers import WorkerProcesses
from jaxloader.streams.read_ahead import ReadAhead


class Pipeline:
    """Provides the two stages of a job, `read` and `send`, which may run on any thread.

    The arguments are those of `DataLoader`, and `stack` is the `n` of `DataLoader.stacked`.
    """

    def __init__(
        self,
        reader: StepReader,
        feed: Feed,
        sharding: Sharding | None,
        *,
        pin_memory: bool,
        processes: int,
        stack: int | None,
    ) -> None:
        self._reader, self._feed, self._processes, self._stack = reader, feed, processes, stack
        self._several_devices = sharding is not None and len(sharding.addressable_devices) > 1
        self._placer = Placer(sharding, pin_memory, in_background if feed.threads else None)
        self._delivery = Delivery(reader, self._placer, stack)
        self._workers: WorkerProcesses | None = None
        self._streams: list[ReadAhead] = []
        self.reset()

    def reset(self) -> None:
        """Frees the rows that were cached for later steps, and ends the worker processes and streams' threads."""
        reader, old_workers = self._reader.for_iterator(use_threads=self._feed.threads > 0), self._workers
        if self._processes and reader.streams:
            # Each worker would have to build every chunk. So this process reads, and they transform and collate.
            self._workers = WorkerProcesses(reader.make_batch, self._processes)
            reader.make_batch = self._workers.make_batch
        elif self._processes:
            self._workers = WorkerProcesses(reader, self._processes)
        self._blocks = functools.cache(reader.blocks)
        old_streams, self._streams = self._streams, list(reader.streams.values())
        for stream in old_streams:
            stream.close()
        if old_workers is not None:
            old_workers.close()

    @property
    def stages(self) -> list[Stage]:
        """Sending to several devices is slow enough to get a thread of its own."""
        return [self.read, self.send] if self._several_devices else [self.read_and_send]

    def read_and_send(self, steps: range) -> list[Sent | Failure]:
        return self.send(self.read(steps))

    def read(self, steps: range) -> list[Block | Failure]:
        """Reads the steps of one job into host memory."""
        began = time.perf_counter()
        if self._workers is not None and not self._reader.streams:
            blocks = self._workers.read_blocks(steps)
        else:
            blocks = self._blocks(len(steps))[steps.start]
        if isinstance(blocks[0], Block):
            self._feed.record_read(blocks[0], (time.perf_counter() - began) / len(steps))
        return blocks

    @using_jax()
    def send(self, blocks: list[Block | Failure]) -> list[Sent | Failure]:
        """Transfers what `read` returned to the devices, and starts to compile the widening program when it is due."""
        results, last = self._delivery.send(blocks), blocks[-1]
        if (
            isinstance(last, Block)
            and not self._reader.per_sample
            and (steps := self._feed.record_sent(last))
        ):
            self._placer.compile(self._program(last.size, steps))
        return results

    def is_compiled(self, size: int, steps: int) -> bool:
        """Returns whether the devices can widen a block of `steps` steps of `size` rows."""
        return self._program(size, steps).ready

    def _program(self, size: int, steps: int) -> Program:
        shape = BlockShape(size, steps // (self._stack or 1), self._stack)
        return self._placer.widening_program(self._reader.schema, shape)
