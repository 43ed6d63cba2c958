"""From steps to batches on the devices: the pipeline and the placer, and how much they do at once."""

from __future__ import annotations

import functools
from typing import Any, Literal

from jax.sharding import Sharding

from jaxloader.loading import layout
from jaxloader.loading.blame import blame
from jaxloader.loading.pipeline import Pipeline, Reader
from jaxloader.loading.placement import GROUP_STEPS, Placer
from jaxloader.loading.prefetch import Failure, using_jax
from jaxloader.loading.reading import RowReader
from jaxloader.sampling.plan import Plan

_BLOCK_TOKENS = 2**20
_BLOCK_STEPS = 64
_BLOCKS_AHEAD = 3

Scope = Literal["held", "whole", "host"]
"""What the reader needs and gives: the rows that this process holds; all rows; all rows, to stay on the host."""


class Feed:
    """Prepares any steps, on any thread."""

    def __init__(
        self, plan: Plan, reader: Reader, fills: bool, sharding: Sharding | None, scope: Scope
    ) -> None:
        self.plan, self._reader, self._sharding, self._scope = plan, reader, sharding, scope
        held = functools.partial(layout.held_rows, sharding if scope == "held" else None)
        self._blocks = functools.cache(Pipeline(plan, reader, fills, held).blocks)

    def batches(self, placer: Placer, start: int, stop: int) -> list[Any]:
        """The batches of these steps, which must be alike in size."""
        block = self._blocks(stop - start)[start]
        if self._scope == "host":
            return [block.content]
        try:
            with using_jax():
                if isinstance(self._reader, RowReader):
                    return placer.rows(block, self._reader.context_len)
                return [placer.samples(block, whole=self._scope == "whole")]
        except Exception as error:
            raise blame(error, start)  # noqa: B904

    def outcomes(self, placer: Placer, start: int, stop: int) -> list[Any]:
        """The same, with a `Failure` for each step that fails. One bad step does not spoil its block."""
        try:
            return self.batches(placer, start, stop)
        except Exception as error:
            if stop - start == 1:
                return [Failure(error)]
        return [outcome for step in range(start, stop) for outcome in self.outcomes(placer, step, step + 1)]

    def pace(self, step: int, prefetch: int | None, threads: int) -> tuple[int, int]:
        """How many steps make a block from `step` on, and how many may be prepared ahead."""
        length = 1
        if isinstance(self._reader, RowReader):
            rows = len(layout.held_rows(self._sharding, self.plan.batch_size.at(step)))
            length = min(_BLOCK_STEPS, _BLOCK_TOKENS // (rows * self._reader.context_len))
            # Two blocks must fit in what the user allows, so that one is prepared while the other is used.
            length = max(1, length if prefetch is None else min(length, prefetch // 2))
            if length > GROUP_STEPS:
                length -= length % GROUP_STEPS
        return length, max(_BLOCKS_AHEAD, 2 * threads) * length if prefetch is None else prefetch
