"""Turning the blocks that were read into batches, or stacks of batches, on the devices.

This takes two calls. `Delivery.send` transfers the data, and may run on any thread. `launch` runs the compiled
programs that finish the batches, and must run on the thread that called `next`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxloader.aliases import Tree
from jaxloader.devices.leaves import batch_shape, stack_batches
from jaxloader.devices.placement import Launch, Placer, widen_on_host
from jaxloader.devices.programs import BlockShape
from jaxloader.loading.failures import Failure, add_step_note
from jaxloader.loading.step_reader import Block, StepReader
from jaxloader.sampling.plan import Plan


class Sent(NamedTuple):
    """Batches that are on their way to the devices."""

    bounds: range
    """Batch `i` covers the steps from `bounds[i]` up to `bounds[i + 1]`: one step, or several for a stack."""
    finish: Launch


Ready = dict[int, tuple[Tree | Failure, int]]
"""For each step at which `next` may be called: its batch or `Failure`, and the step that follows."""


def launch(results: list[Sent | Failure]) -> Ready:
    """Finishes what `Delivery.send` returned."""
    ready: Ready = {}
    for result in results:
        if isinstance(result, Failure):
            ready[result.step] = result, result.step + result.skips_step
        else:
            ready.update(
                zip(result.bounds[:-1], zip(result.finish(), result.bounds[1:], strict=True), strict=True)
            )
    return ready


def stack_end(plan: Plan, step: int, n: int) -> int:
    """Returns the step after the stack of `n` that starts at `step`, unless a step in it fails or changes shape."""
    size_changes = (start for start in plan.batch_size if start > step)
    return min(step + n, plan.steps, *size_changes)


class Delivery:
    """Sends a reader's blocks to the devices: as one batch for each step, or in stacks of `stack` steps."""

    def __init__(self, reader: StepReader, placer: Placer, stack: int | None) -> None:
        self._placer, self._stack = placer, stack
        self._plan, self._per_sample = reader.plan, reader.per_sample
        self._has_global_batch, self._stays_on_host = reader.custom_collator, reader.stays_on_host

    def send(self, blocks: list[Block | Failure]) -> list[Sent | Failure]:
        """Transfers blocks of consecutive steps. What cannot be transferred becomes a `Failure`.

        A failure or a change of shape moves the start of every later stack. So the last steps may not fill a stack.
        They are left out, and the iterator asks for them again.
        """
        return self._send_steps(blocks) if self._stack is None else self._send_stacks(blocks, self._stack)

    def _send_steps(self, blocks: list[Block | Failure]) -> list[Sent | Failure]:
        good = [block for block in blocks if isinstance(block, Block)]
        if self._per_sample and 1 < len(good) == len(blocks):
            with contextlib.suppress(Exception):  # The loop below finds the step at fault.
                return [self._send_together(good)]
        results: list[Sent | Failure] = []
        for block in blocks:
            if isinstance(block, Failure):
                results.append(block)
                continue
            try:
                results.append(self._send_together([block]))
            except Exception as error:
                results += _failures(block.steps, error)
        return results

    def _send_together(self, blocks: list[Block]) -> Sent:
        """Sends one block of narrow rows, or several collated batches."""
        steps, size = range(blocks[0].steps.start, blocks[-1].steps.stop), blocks[0].size
        if self._per_sample:
            finish = self._send_batches([block.content for block in blocks], size, stacked=False)
        else:
            finish = self._placer.send_rows(blocks[0].content, BlockShape(size, len(steps), None))
        return Sent(range(steps.start, steps.stop + 1), finish)

    def _send_stacks(self, blocks: list[Block | Failure], stack: int) -> list[Sent | Failure]:
        if len(blocks) == 1 and isinstance(block := blocks[0], Block) and not self._per_sample:
            length = min(stack, len(block.steps))
            finish = self._placer.send_rows(
                block.content, BlockShape(block.size, len(block.steps) // length, length)
            )
            return [Sent(range(block.steps.start, block.steps.stop + 1, length), finish)]
        results: list[Sent | Failure] = []
        for group in self._groups((step for block in blocks for step in self._host_batches(block)), stack):
            if isinstance(group, Failure):
                results.append(group)
                continue
            start, batches = group[0].steps.start, [step.content for step in group]
            try:
                stacked = batches if self._stays_on_host else stack_batches(batches)
                finish = self._send_batches([stacked], group[0].size, stacked=True)
            except Exception as error:  # The steps have one shape, so the first is as wrong as any.
                return [*results, *_failures(group[0].steps, error)]
            results.append(Sent(range(start, start + len(group) + 1, len(group)), finish))
        return results

    def _host_batches(self, block: Block | Failure) -> Sequence[Block | Failure]:
        """Splits a block into the NumPy batches of single steps, in the dtypes that they will have on the devices."""
        if isinstance(block, Failure) or self._stays_on_host:
            return [block]
        try:
            batches = [block.content] if self._per_sample else widen_on_host(block.content, len(block.steps))
            batches = self._placer.with_jax_dtypes(batches)
        except Exception as error:
            return _failures(block.steps, error)
        return [Block(range(s, s + 1), block.size, b) for s, b in zip(block.steps, batches, strict=True)]

    def _groups(self, steps: Iterable[Block | Failure], stack: int) -> Iterator[list[Block] | Failure]:
        """Groups single steps into stacks. A last group that more steps could join is left out."""
        group: list[Block] = []
        for step in steps:
            if group and (isinstance(step, Failure) or self._shape(step) != self._shape(group[0])):
                yield group
                group = []
            if isinstance(step, Failure):
                yield step
                continue
            group.append(step)
            if step.steps.stop == stack_end(self._plan, group[0].steps.start, stack):
                yield group
                group = []

    def _shape(self, step: Block) -> object:
        return step.size if self._stays_on_host else (step.size, batch_shape(step.content))

    def _send_batches(self, batches: list[Tree], size: int, stacked: bool) -> Launch:
        if self._stays_on_host:
            return lambda: batches
        return self._placer.send_batches(batches, size, whole=self._has_global_batch, stacked=stacked)


def _failures(steps: range, error: Exception) -> list[Failure]:
    error = add_step_note(error, steps.start)
    return [Failure(step, error) for step in steps]
