"""Reading steps on the host. `next`, `batch`, `host_batch` and `to_grain` all go through `StepReader.read`."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxloader.aliases import Dataset, Tree
from jaxloader.arguments import as_numpy
from jaxloader.datasets.base import Source, schema_of, source_of
from jaxloader.datasets.mixture import Mixture, as_mixture, check_sources_agree
from jaxloader.datasets.rows import Rows, common_schema, conform, pad_rows, widen
from jaxloader.datasets.tokens import JoinedWindows
from jaxloader.devices.leaves import map_arrays
from jaxloader.errors import DataError, RetryStep
from jaxloader.loading.block_cache import BlockCache
from jaxloader.loading.collate import default_collate, list_collate, stack_collate
from jaxloader.loading.columns import choose_columns
from jaxloader.loading.failures import EndOfStream, Failure, add_step_note
from jaxloader.loading.samples import (
    Collator,
    MakeBatch,
    Transform,
    UserDataset,
    is_built_in,
    make_batch,
    split_rows,
)
from jaxloader.loading.state import RunInfo
from jaxloader.sampling.blocks import BlockOrder
from jaxloader.sampling.plan import FILLER, Draw, Plan
from jaxloader.sampling.samplers import order_of
from jaxloader.streams.read_ahead import ReadAhead
from jaxloader.streams.schema import changes_batches
from jaxloader.streams.stream import open_stream

if TYPE_CHECKING:
    import grain

_DRAW_AHEAD_ROWS = 32_768
"""How many indices are computed at once. A permutation has a large cost for each call, and a small one for each row."""


class Block(NamedTuple):
    """What was read for some consecutive steps."""

    steps: range
    size: int
    """The number of rows in each step's global batch."""
    content: Rows | Tree
    """The narrow rows of the steps, one step after another. If the reader works `per_sample`, the batch of one step."""


class _ReadStepsSeparately(Exception):
    """The steps of a block may have batches of different shapes. `_try_block` then reads each step by itself."""


class _DrawnSteps(NamedTuple):
    """The rows that some consecutive steps draw, and the loader's columns that follow from the draw alone."""

    steps: range
    size: int
    draw: Draw
    columns: Rows


class StepReader:
    """Reads any steps of a run into host memory.

    It is thread-safe, knows nothing about devices, and can be pickled if the data, transform and collator can.

    Attributes:
        plan: Decides which rows each step has.
        sources: The data by name: a `Source` for each dataset if `built_in`, and otherwise a `UserDataset`.
        streams: The sources that are streams, by name. A stream is read as a `Source` even if not `built_in`.
        built_in: Whether all datasets are jaxloader's own. Their rows are read as arrays, and a last batch that is
            not full gets masked filler rows. Other datasets are read as Python samples, and their last batch is short.
        per_sample: Whether Python handles each row: for a user's dataset, a transform or a collator. Otherwise the
            rows stay narrow (see `datasets/rows.py`), and many steps are read at once.
        make_batch: Transforms and collates the samples of a step, if `per_sample`.
        custom_collator: Whether the collator does more than stack rows. Then every process must read all rows.
        stays_on_host: Whether batches are lists of samples that are never sent to a device.
        remote: Whether reads wait for a network.
    """

    def __init__(
        self,
        data: Dataset | Mixture,
        plan: Plan,
        transform: Transform | None,
        collate: Collator | None,
        columns: Sequence[str],
    ) -> None:
        datasets = as_mixture(data)[0]
        self.plan, self._has_transform = plan, transform is not None
        self.make_batch: MakeBatch = functools.partial(make_batch, plan, transform, collate or stack_collate)
        self.built_in = all(name in plan.streams or is_built_in(each) for name, each in datasets.items())
        self.custom_collator = collate not in (None, stack_collate, default_collate)
        self.per_sample = not self.built_in or transform is not None or self.custom_collator
        self.stays_on_host = collate is list_collate
        if columns and not self.built_in:
            raise TypeError(
                "columns= only works with jaxloader's datasets. For samples of your own, put the values in each "
                "sample, and take random numbers from the rng that transform= is given."
            )
        open_source = source_of if self.built_in else UserDataset
        self.streams: dict[str, Any] = {
            name: open_stream(each, plan, name) for name, each in datasets.items() if name in plan.streams
        }
        self.sources: dict[str, Any] = {
            name: self.streams.get(name) or open_source(each) for name, each in datasets.items()
        }
        if self.streams and self.built_in:  # mix() has checked only the sources that are not streams.
            check_sources_agree(
                self.sources | {name: each.first_chunk for name, each in self.streams.items()}
            )
        self.columns = choose_columns(columns, self.sources)
        self._pad_id = getattr(self.streams.get(plan.names[0], data), "pad_id", 0)
        can_join = self.built_in and len(datasets) > 1 and not self.columns.data_names
        self._joined_windows = JoinedWindows.of(tuple(self.sources.values())) if can_join else None
        self._held_rows: Mapping[int, np.ndarray] = {}
        self._block_caches: list[BlockCache] = []
        self._drawn: _DrawnSteps | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_drawn": None}

    def for_rows(self, held_rows: Mapping[int, np.ndarray]) -> StepReader:
        """Returns a reader that reads only `held_rows[size]`, in increasing order, of each batch of `size` rows."""
        reader = copy.copy(self)
        reader._held_rows = held_rows
        return reader

    def for_iterator(self, use_threads: bool = False) -> StepReader:
        """Returns a reader for steps that are read in order.

        It keeps the open blocks of `block_shuffle` in memory. With `use_threads`, it builds a stream's next chunk
        in the background.
        """
        reader = copy.copy(self)
        reader.streams = {name: ReadAhead(stream, use_threads) for name, stream in self.streams.items()}
        reader.sources = self.sources | reader.streams
        reader._block_caches = self._new_block_caches()
        return reader

    @functools.cached_property
    def remote(self) -> bool:
        drawn = {name for shares in self.plan.shares.values() for name in shares}
        return self.built_in and any(self.sources[name].remote for name in drawn)

    @functools.cached_property
    def schema(self) -> Rows:
        """Zero rows with the names, widths and dtypes of a block's narrow rows. Only for `built_in` data."""
        rows, nothing = self._source_schema, np.empty(0, np.int64)
        from_draw = self.columns.from_draw(self.plan, Draw(nothing, nothing, nothing))
        return rows | from_draw | self.columns.from_rows(rows)

    @functools.cached_property
    def run_info(self) -> RunInfo:
        """What a saved state records about this run. It is computed on first use, because fingerprints read data."""
        fingerprints = {name: source.fingerprint() for name, source in self.sources.items()}
        return RunInfo(
            self.plan, fingerprints, self._has_transform or "key" in self.columns.own, self.streams
        )

    def batch_size(self, step: int) -> int:
        """The number of rows in the global batch of `step`, including filler rows."""
        return self.plan.rows_in(step, self.built_in)

    def held_rows(self, size: int) -> np.ndarray:
        """The rows that are read of a batch of `size`."""
        return self._held_rows[size] if size in self._held_rows else np.arange(size)

    def plan_for(self, steps: range) -> Plan:
        """Builds the chunks of streams as far as `steps` need them, and returns the plan that holds for those steps.

        That is `plan`, unless a stream with `epochs` ends before them or within them. Then it is the finite plan.
        Every process builds the same chunks here, whichever rows it holds, so all meet an error at the same step.
        """
        plan = self.plan
        if self.streams:
            before, after = self._ranks_around(steps)
            for name, stream in self.streams.items():
                if (total := stream.total_rows(before[name], after[name])) is not None:
                    return dataclasses.replace(plan, sizes={name: total}, epochs=1)
        return plan

    def _ranks_around(self, steps: range) -> tuple[Mapping[str, int], Mapping[str, int]]:
        """Returns how many rows each source has given before `steps`, and after them."""
        plan = self.plan
        return plan.rows_drawn_before(plan.position(steps.start)), plan.rows_drawn_before(
            plan.position_before_skip(steps.stop)
        )

    def ending_in(self, steps: range) -> StepReader:
        """Returns a reader with `plan_for(steps)`. Raises `EndOfStream` unless that plan has all of `steps`."""
        if (plan := self.plan_for(steps)) is self.plan:
            return self
        if not plan.steps and not steps.start:
            raise ValueError(
                f"The stream has {plan.rows:,} rows, which leaves no batch. Use a smaller batch_size, "
                "drop_last=False, or a smaller skip."
            )
        if steps.stop > plan.steps:
            raise EndOfStream(f"step {steps[-1]} is past the end: this loader has {plan.steps} steps")
        reader = copy.copy(self)
        reader.plan, reader._drawn = plan, None
        return reader

    def read(self, steps: range) -> Block:
        """Reads `steps`, which must end by `plan.uniform_steps_end(steps.start)`. With `per_sample`, one step."""
        drawn = self.ending_in(steps)._draw(steps)
        if not self.per_sample:
            return Block(steps, drawn.size, self._read_rows(drawn))
        samples = split_rows(self._read_rows(drawn)) if self.built_in else self._read_samples(drawn)
        return Block(steps, drawn.size, self.make_batch(samples, steps.start, drawn.draw))

    def host_batch(self, step: int) -> Tree:
        """The batch of `step` as NumPy arrays."""
        content = self.read(range(step, step + 1)).content
        return content if self.per_sample else widen(content)

    def read_blocks(self, steps: range) -> list[Block | Failure]:
        """Reads any `steps` in as few blocks as possible. A step that cannot be read gets a `Failure`."""
        results, start = [], steps.start
        while start < steps.stop:
            stop = start + 1 if self.per_sample else min(steps.stop, self.plan.uniform_steps_end(start))
            results += self._try_block(range(start, stop))
            start = stop
        return results

    def blocks(self, length: int) -> grain.MapDataset[list[Block | Failure]]:
        """The Grain pipeline that an iterator reads: element `s` is `read_blocks` of `length` steps from `s`."""
        return self._step_numbers().map(lambda step: self.read_blocks(range(step, step + length)))

    def to_grain(self) -> grain.MapDataset[Tree]:
        """A Grain dataset whose element `s` is `host_batch(s)`."""
        return self._step_numbers().map(self._grain_element)

    def _step_numbers(self) -> grain.MapDataset[int]:
        import grain  # It takes seconds to import, and worker processes do not need it.

        return grain.MapDataset.range(sys.maxsize if self.plan.rows is None else self.plan.steps)

    def _grain_element(self, step: int) -> Tree:
        if (batch := self.host_batch(step)) is None:
            raise add_step_note(TypeError("The collator returned None, which Grain would drop."), step)
        return batch

    def _try_block(self, steps: range) -> list[Block | Failure]:
        try:
            block = self.read(steps)
            if self.custom_collator and not self.stays_on_host:
                # The collator may write its next batch into the same buffers.
                block = block._replace(
                    content=map_arrays(lambda leaf: np.array(as_numpy(leaf)), block.content)
                )
            return [block]
        except (RetryStep, EndOfStream) as error:
            if len(steps) == 1:
                cause = error if isinstance(error, EndOfStream) else error.error
                return [Failure(steps.start, cause, skips_step=False)]
        except Exception as error:
            # Remote storage has already retried, so asking again for each step would only take longer to fail.
            if len(steps) == 1 or (self.remote and isinstance(error, OSError)):
                return [Failure(step, error) for step in steps]
        return [result for step in steps for result in self._try_block(range(step, step + 1))]

    # Which rows the steps draw.

    def _draw(self, steps: range) -> _DrawnSteps:
        step = self.plan.check_step(steps.start)
        drawn = self._drawn  # Read it once, because other threads replace it.
        if drawn is None or step < drawn.steps.start or steps.stop > drawn.steps.stop:
            drawn = self._drawn = self._draw_ahead(steps, drawn)
        each = len(drawn.draw.dataset_index) // len(drawn.steps)
        slots = slice((step - drawn.steps.start) * each, (steps.stop - drawn.steps.start) * each)
        columns = {name: column[slots].copy() for name, column in drawn.columns.items()}
        return _DrawnSteps(steps, drawn.size, _select(drawn.draw, slots), columns)

    def _draw_ahead(self, steps: range, previous: _DrawnSteps | None) -> _DrawnSteps:
        """Draws `steps`, and also the steps after them if the reader is moving forward."""
        plan, step = self.plan, steps.start
        size = self.batch_size(step)
        rows = self.held_rows(size)
        ahead = _DRAW_AHEAD_ROWS // len(rows)
        moving_forward = previous is not None and previous.steps.start <= step <= previous.steps.stop + ahead
        if moving_forward and plan.order != "custom":  # A user's sampler may fail at any step.
            steps = range(step, max(steps.stop, min(step + ahead, plan.uniform_steps_end(step))))
        try:
            draw = Draw(*(array.ravel() for array in plan.draw(steps, rows)))
        except Exception as error:
            raise add_step_note(error, step)  # noqa: B904
        return _DrawnSteps(steps, size, draw, self.columns.from_draw(plan, draw))

    # Built-in datasets, which are read as arrays.

    def _read_rows(self, drawn: _DrawnSteps) -> Rows:
        draw = drawn.draw
        real = draw if draw.source[-1] != FILLER else _select(draw, draw.source != FILLER)
        schema = self._schema_with_streams(drawn.steps) if self.streams else None
        try:
            rows = self._gather(real, self._block_caches, schema)
        except Exception as error:
            if isinstance(error, DataError) and len(drawn.steps) == 1:
                real = self._first_bad_row(real, schema)
            raise add_step_note(error, drawn.steps.start, self.plan.names, real)  # noqa: B904
        if real is not draw:
            rows = pad_rows(rows, len(draw.dataset_index), self._pad_id)
        return rows | drawn.columns | self.columns.from_rows(rows)

    def _schema_with_streams(self, steps: range) -> Rows:
        """Returns `_source_schema`, widened for the chunks that `steps` draw from, in this process or any other."""
        before, after = self._ranks_around(steps)
        names, usual = self.columns.data_names, self._source_schema
        chunks = [
            each.schema_between(before[name], after[name], names) for name, each in self.streams.items()
        ]
        schema = common_schema([usual, *chunks])
        if len(steps) > 1 and changes_batches(usual, schema):
            raise _ReadStepsSeparately  # A step's batch must not depend on the steps beside it.
        return schema | self.columns.from_data(schema)

    def _gather(self, draw: Draw, caches: Sequence[BlockCache], schema: Rows | None) -> Rows:
        """Reads each source once, through its cache if there are any, and interleaves the rows.

        A `schema` takes the place of `_source_schema`.
        """
        sources: list[Source] = list(self.sources.values())

        def read(number: int, slots: slice | np.ndarray) -> Rows:
            if caches:
                return caches[number].rows(draw.dataset_index[slots], draw.rank[slots])
            return sources[number].rows(draw.dataset_index[slots], self.columns.data_names)

        if len(sources) == 1:
            return conform(read(0, slice(None)), schema) if schema else read(0, slice(None))
        if not caches and self._joined_windows is not None:
            with contextlib.suppress(DataError):  # The source's own error, below, locates the fault better.
                return self._joined_windows.rows(draw.source, draw.dataset_index)
        schema, count = schema or self._source_schema, len(draw.dataset_index)
        mixed = {name: np.empty((count, *like.shape[1:]), like.dtype) for name, like in schema.items()}
        for number, slots in _slots_by_source(draw):
            for name, column in conform(read(number, slots), schema).items():
                mixed[name][slots] = column
        return mixed

    def _first_bad_row(self, draw: Draw, schema: Rows | None) -> Draw:
        """Bisects a draw that cannot be read, to find the row that the error message should name."""
        while len(draw.dataset_index) > 1:
            middle = len(draw.dataset_index) // 2
            for half in (_select(draw, slice(middle)), _select(draw, slice(middle, None))):
                try:
                    self._gather(half, (), schema)
                except Exception:
                    draw = half
                    break
            else:
                break
        return draw

    @functools.cached_property
    def _source_schema(self) -> Rows:
        """Zero rows with the names, widths and dtypes that can hold the rows of every source."""
        schema = common_schema(
            [schema_of(source, self.columns.data_names) for source in self.sources.values()]
        )
        return schema | self.columns.from_data(schema)

    def _new_block_caches(self) -> list[BlockCache]:
        order = order_of(self.plan.sampler)
        if not (self.built_in and isinstance(order, BlockOrder)):
            return []
        pairs = zip(self.sources.values(), self.plan.seeds, strict=True)
        return [BlockCache(source, self.columns.data_names, order, seed) for source, seed in pairs]

    # Python samples.

    def _read_samples(self, drawn: _DrawnSteps) -> list[Tree]:
        draw, datasets = drawn.draw, list(self.sources.values())

        def read(number: int, part: Draw) -> list[Tree]:
            def add_note(error: Exception, failed: slice) -> Exception:
                return add_step_note(error, drawn.steps.start, self.plan.names, _select(part, failed))

            if self.plan.names[number] in self.streams:
                return split_rows(datasets[number].rows(part.rank))
            return datasets[number].read(part.dataset_index.tolist(), add_note)

        if len(datasets) == 1:
            return read(0, draw)
        samples: dict[int, Tree] = {}
        for number, slots in _slots_by_source(draw):
            samples.update(zip(slots.tolist(), read(number, _select(draw, slots)), strict=True))
        return [samples[slot] for slot in range(len(samples))]


def _select(draw: Draw, slots: slice | np.ndarray | list[int]) -> Draw:
    return Draw(draw.source[slots], draw.dataset_index[slots], draw.rank[slots])


def _slots_by_source(draw: Draw) -> Iterator[tuple[int, np.ndarray]]:
    """Yields the number of each source that `draw` uses, and the positions of its rows in `draw`."""
    for number in np.flatnonzero(np.bincount(draw.source)).tolist():
        yield number, np.flatnonzero(draw.source == number)
