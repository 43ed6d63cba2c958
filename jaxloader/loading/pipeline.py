"""The Grain pipeline: steps, then indices, then rows. An element is a whole step or a block of them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import grain
import jax
import numpy as np

from jaxloader.datasets.rows import widen
from jaxloader.loading.blame import blame
from jaxloader.loading.reading import RowReader
from jaxloader.loading.samples import SampleReader
from jaxloader.sampling.plan import Draw, Plan

Reader = RowReader | SampleReader
RowChooser = Callable[[int], np.ndarray]
"""From the size of a batch to the rows of it that are wanted, in rising order."""

_CHUNK_ROWS = 32_768
"""How many indices are computed at once. A NumPy permutation has a large cost per call and a small one per row."""


class Block(NamedTuple):
    """What was read for consecutive steps. Being a tuple, it is never the None that Grain would drop."""

    steps: range
    size: int
    """The rows in each step's global batch."""
    content: Any


class Pipeline:
    """Reads chosen rows of any steps. It pickles if its data does, and holds nothing of the devices."""

    def __init__(self, plan: Plan, reader: Reader, fills: bool, choose_rows: RowChooser = np.arange) -> None:
        self._plan, self._reader, self._fills, self._choose_rows = plan, reader, fills, choose_rows
        self._drawn: tuple[range, Draw | None] = range(0), None

    def blocks(self, length: int) -> grain.MapDataset[Block]:
        """Element `s` is the block of `length` steps from step `s`. They must be alike in size."""
        count = sys.maxsize if self._plan.rows is None else self._plan.steps
        return grain.MapDataset.range(count).map(functools.partial(self._draw, length)).map(self._read)

    def host_batches(self) -> grain.MapDataset[Any]:
        """Element `s` is step `s` in NumPy."""
        return self.blocks(1).map(self._to_element)

    def to_host(self, block: Block) -> Any:
        """The batch of a block of one step."""
        if isinstance(self._reader, SampleReader):
            return block.content
        return widen(jax.tree.map(lambda leaf: leaf[0], block.content))

    def _to_element(self, block: Block) -> Any:
        if (batch := self.to_host(block)) is None:
            raise blame(TypeError("The collator returned None, which Grain would drop"), block.steps.start)
        return batch

    def _draw(self, length: int, step: int) -> Block:
        plan, steps = self._plan, range(self._plan.within(step), step + length)
        size = plan.rows_in(step, self._fills)
        known, draw = self._drawn  # One read, since other threads replace the pair.
        if draw is None or step < known.start or steps.stop > known.stop:
            rows = self._choose_rows(size)
            ahead = _CHUNK_ROWS // len(rows)
            # Work ahead only for a reader that moves forward. A user's sampler may fail at any step.
            if plan.order == "custom" or draw is None or not known.start <= step <= known.stop + ahead:
                ahead = 0
            known = range(step, max(steps.stop, min(step + ahead, plan.alike_until(step))))
            try:
                draw = plan.draw(known, rows)
            except Exception as error:
                raise blame(error, step)  # noqa: B904
            self._drawn = known, draw
        part = slice(step - known.start, steps.stop - known.start)
        return Block(steps, size, Draw(draw.source[part], draw.row[part], draw.rank[part]))

    def _read(self, block: Block) -> Block:
        return Block(block.steps, block.size, self._reader.read(block.steps, block.content))
