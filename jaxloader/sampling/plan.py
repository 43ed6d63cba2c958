"""The order of a run: maps a step and a row to a source and an index, and back.

A run is one sequence of rows. A *position* counts rows from its start, and a *rank* counts the rows of
one source.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jaxloader.sampling import interleave
from jaxloader.sampling.interleave import ONE_ROW, Shares, Split
from jaxloader.sampling.keys import halves, source_seed
from jaxloader.sampling.samplers import MAX_POSITION, Sampler, order_of
from jaxloader.sampling.schedule import Stages

FILLER = -1
"""The source of a row past the end of a finite run."""


class Draw(NamedTuple):
    """The source, index and rank of some rows of some steps, as arrays of one shape."""

    source: np.ndarray
    """The source's number in the plan, or FILLER."""
    dataset_index: np.ndarray
    """The index into that source."""
    rank: np.ndarray
    """How many rows that source gave before this one."""


class _Segment(NamedTuple):
    """Consecutive steps with one batch size and no skipped rows. The other fields describe the first step."""

    step: int
    reached: int
    position: int
    size: int


class _Stage(NamedTuple):
    """A stage of the weights."""

    start: int
    """Its first position."""
    tree: Split | str
    given: Counter[str]
    """The rows that each source gave before it."""
    debts: dict[str, int]
    """How far each source is behind the sum of its shares at `start`, in units of 2**-64 rows."""


@dataclass(frozen=True)
class Plan:
    """One sequence of rows, cut into steps. A plain dataset is a mixture of one source."""

    sizes: Mapping[str, int]
    shares: Stages[Shares]
    batch_size: Stages[int]
    sampler: Sampler
    seed: int
    first_epoch: int = 0
    epochs: int | None = None
    drop_last: bool = False
    skip: Mapping[int, int] = field(default_factory=dict)
    """How many steps' worth of rows are skipped before some steps."""
    carry: bool = False
    """Whether each stage makes up for the rounding of the stages before it."""
    streams: frozenset[str] = frozenset()
    """The sources that order their own rows. For these, a row's index is its rank."""

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(self.sizes)

    @cached_property
    def seeds(self) -> tuple[int, ...]:
        return tuple(source_seed(self.seed, name) for name in self.names)

    @cached_property
    def order(self) -> str:
        """The name of our sampler, or "custom" for a user's."""
        return str(order_of(self.sampler) or "custom")

    @cached_property
    def rows(self) -> int | None:
        """How many rows a finite run has, those of a dropped last batch included."""
        return None if self.epochs is None else self.epochs * self.sizes[self.names[0]]

    @cached_property
    def steps(self) -> int:
        """How many steps there are; for an endless run, how many have positions that fit in 63 bits."""
        whole, rest = self.step_at(self._max_rows if self.rows is None else min(self.rows, self._max_rows))
        return whole + (self.rows is not None and rest > 0 and not self.drop_last)

    def check_step(self, step: int) -> int:
        """Returns `step`, or raises IndexError if it is past the end."""
        if step >= self.steps:
            raise IndexError(f"step {step} is past the end: this loader has {self.steps} steps")
        return step

    def position(self, step: int) -> int:
        """Returns the position of the first row of `step`, assuming that all earlier steps are full."""
        segment = self._segments[bisect_right(self._segments, step, key=lambda segment: segment.step) - 1]
        return segment.position + (step - segment.step) * segment.size

    def position_before_skip(self, step: int) -> int:
        """Returns the position where the step before `step` ends, which is before any rows skipped there."""
        return self.position(step) - self.skip.get(step, 0) * self.batch_size.at(step)

    def step_at(self, position: int) -> tuple[int, int]:
        """Returns the step and row at `position`. A position that is skipped has a negative row."""
        segment = self._segments[bisect_right(self._segments, position, key=lambda each: each.reached) - 1]
        steps = max(0, (position - segment.position) // segment.size)
        return segment.step + steps, position - segment.position - steps * segment.size

    def rows_in(self, step: int, filled: bool) -> int:
        """Returns the number of rows in `step`. `filled` says whether a short last batch is padded with rows."""
        size = self.batch_size.at(step)
        return size if filled or self.rows is None else min(size, self.rows - self.position(step))

    def uniform_steps_end(self, step: int) -> int:
        """Returns the next step that has another number of real rows or follows skipped rows, or else the end."""
        partial = self.steps if self.rows is None else self.step_at(self.rows)[0]
        return min(bound for bound in (*self.batch_size, *self.skip, partial, self.steps) if bound > step)

    def draw(self, steps: range, rows: np.ndarray) -> Draw:
        """Draws these `rows` of `steps` as arrays [steps, rows]. The steps must end by `uniform_steps_end`."""
        size = self.batch_size.at(steps.start)
        positions = self.position(steps.start) + size * np.arange(len(steps))[:, None] + rows
        if len(self.names) > 1:
            return Draw(*(array.reshape(positions.shape) for array in self._draw_mixed(positions.ravel())))
        ranks = positions + self._first_rank
        if self.order == "custom":
            indices = np.stack([self._call_custom_sampler(step, size)[rows] for step in steps])
        else:
            indices = self._indices(0, ranks)
        source = np.zeros(positions.shape, np.int32)
        if self.rows is not None:
            source[positions >= self.rows] = FILLER
        return Draw(source, indices, ranks)

    def rows_drawn_before(self, position: int) -> Counter[str]:
        """Counts how many of the rows before `position` each source gave."""
        stage = self._stages[self._stage_number(position)]
        return stage.given + Counter(interleave.count(stage.tree, position - stage.start))

    def used(self, steps: int) -> tuple[Counter[str], Counter[str]]:
        """Counts the rows that each source gave to the first `steps` steps, and the rows that were skipped."""
        steps = min(steps, self.steps)
        skipped: Counter[str] = Counter()
        for step in self.skip:
            if step < steps:
                skipped += self.rows_drawn_before(self.position(step)) - self.rows_drawn_before(
                    self.position_before_skip(step)
                )
        return self.rows_drawn_before(
            min(self.position_before_skip(steps), self.rows or self._max_rows)
        ) - skipped, skipped

    def find(self, name: str, epoch: int, index: int) -> tuple[int, int] | None:
        """Returns the step and row that draw `index` in a source's `epoch`, or None. Not for random orders."""
        n, seed, order = self.sizes[name], self.seeds[self.names.index(name)], order_of(self.sampler)
        if order is None or not 0 <= epoch * n - self._first_rank < self._max_rows:
            return None
        [offset] = order.offset(np.array([index]), n, seed, halves(np.array([epoch]))).tolist()
        return self.locate(name, epoch * n + offset)

    def locate(self, name: str, rank: int) -> tuple[int, int] | None:
        """Returns the step and row that hold a source's row of this rank, or None if no step does."""
        rank -= self._first_rank
        if not 0 <= rank < self._totals[name]:
            return None
        stage = self._stages[bisect_right(self._stages, rank, key=lambda stage: stage.given[name]) - 1]
        step, row = self.step_at(
            stage.start + interleave.position_of(stage.tree, name, rank - stage.given[name])
        )
        return (step, row) if row >= 0 else None

    def drift(self) -> dict[str, tuple[int, int]]:
        """Returns, for each source, the rows that it gave before the last stage and the rows that were due."""
        last = self._stages[-1]
        return {
            name: (last.given[name], last.given[name] + round(debt / ONE_ROW))
            for name, debt in last.debts.items()
        }

    def carry_matters(self, step: int) -> bool:
        """Returns whether `carry` changes the interleaving of any stage that begins before `step`."""
        return any(
            start < step and interleave.build_tree(shares, stage.debts) != interleave.build_tree(shares)
            for (start, shares), stage in zip(self.shares.items(), self._stages, strict=True)
        )

    @property
    def _first_rank(self) -> int:
        return self.first_epoch * self.sizes[self.names[0]]

    @property
    def _max_rows(self) -> int:
        return MAX_POSITION - self._first_rank - 1

    @cached_property
    def _segments(self) -> list[_Segment]:
        segments, last = [], _Segment(0, 0, 0, 0)
        for step in sorted({*self.batch_size, *self.skip}):
            reached, size = last.position + (step - last.step) * last.size, self.batch_size.at(step)
            segments.append(last := _Segment(step, reached, reached + self.skip.get(step, 0) * size, size))
        return segments

    @cached_property
    def _totals(self) -> Counter[str]:
        """How many rows each source gives in the whole run."""
        return self.rows_drawn_before(min(self.position_before_skip(self.steps), self.rows or self._max_rows))

    @cached_property
    def _stages(self) -> list[_Stage]:
        stages = [_Stage(0, interleave.build_tree(self.shares[0]), Counter(), {})]
        for (_, last_shares), (step, shares) in pairwise(self.shares.items()):
            last, start = stages[-1], min(self.position_before_skip(step), MAX_POSITION)
            length, given, debts = start - last.start, last.given.copy(), dict(last.debts)
            for name, count in interleave.count(last.tree, length).items():
                numerator, denominator = last_shares[name].as_integer_ratio()
                given[name] += count
                debts[name] = (
                    debts.get(name, 0) + length * ONE_ROW * numerator // denominator - count * ONE_ROW
                )
            stages.append(
                _Stage(start, interleave.build_tree(shares, debts if self.carry else None), given, debts)
            )
        return stages

    def _stage_number(self, position: int) -> int:
        return bisect_right(self._stages, position, key=lambda stage: stage.start) - 1

    def _indices(self, source: int, ranks: np.ndarray) -> np.ndarray:
        if self.names[source] in self.streams:
            return ranks
        return self.sampler(self.sizes[self.names[source]], 1, self.seeds[source], ranks)[..., 0]

    def _draw_mixed(self, positions: np.ndarray) -> Draw:
        draw = Draw(np.empty(positions.shape, np.int32), np.empty_like(positions), np.empty_like(positions))
        if not positions.size:
            return draw
        stages = self._stages[
            self._stage_number(int(positions[0])) : self._stage_number(int(positions[-1])) + 1
        ]
        bounds = np.searchsorted(positions, [stage.start for stage in stages] + [MAX_POSITION]).tolist()
        slots_of: dict[str, list[np.ndarray]] = {}
        for stage, (start, stop) in zip(stages, pairwise(bounds), strict=True):
            here = positions[start:stop] - stage.start
            for name, ranks, slots in interleave.assign(stage.tree, here, np.arange(start, stop)):
                draw.rank[slots] = ranks + stage.given[name]
                slots_of.setdefault(name, []).append(slots)
        # A call of the sampler has a large fixed cost, so each source pays it once for all stages.
        for name, parts in slots_of.items():
            source, slots = self.names.index(name), np.concatenate(parts)
            draw.source[slots], draw.dataset_index[slots] = source, self._indices(source, draw.rank[slots])
        return draw

    def _call_custom_sampler(self, step: int, size: int) -> np.ndarray:
        n = self.sizes[self.names[0]]
        indices = np.asarray(self.sampler(n, size, self.seed, step))
        if indices.shape != (size,) or indices.dtype.kind not in "iu":
            raise ValueError(
                f"The sampler must return {size} integers for step {step}, but returned {indices.dtype} values "
                f"of shape {indices.shape}"
            )
        if (outside := indices[(indices < 0) | (indices >= n)]).size:
            raise IndexError(
                f"The sampler gave index {outside[0]} for step {step}, but the dataset has {n} rows"
            )
        return indices.astype(np.int64)
