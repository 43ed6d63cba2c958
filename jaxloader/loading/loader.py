"""`DataLoader`, the public entry point. It checks its arguments, and hands the work to a `StepReader`."""

from __future__ import annotations

import dataclasses
import functools
import pickle
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import grain
import jax
from jax.sharding import Sharding

from jaxloader.aliases import Dataset, Tree
from jaxloader.arguments import INT32_MAX, flag, integer, position, seed_value
from jaxloader.datasets.base import RowDataset
from jaxloader.datasets.checks import check_dataset
from jaxloader.datasets.mixture import Mixture, StreamedDataset, as_mixture, uses_carry, warn_of_drift
from jaxloader.datasets.rows import width
from jaxloader.datasets.tokens import TokenDataset, WindowSource
from jaxloader.devices import layout
from jaxloader.devices.placement import Placer
from jaxloader.devices.resident import ResidentLoader, make_resident
from jaxloader.loading.columns import column_names
from jaxloader.loading.delivery import Delivery, launch, stack_end
from jaxloader.loading.failures import Failure
from jaxloader.loading.feed import Feed
from jaxloader.loading.iterator import LoaderIterator
from jaxloader.loading.pipeline import Pipeline
from jaxloader.loading.reports import Explanation, Usage, explain, usage
from jaxloader.loading.samples import Collator, Transform
from jaxloader.loading.search import Matches, search
from jaxloader.loading.step_reader import StepReader
from jaxloader.sampling.blocks import BlockOrder
from jaxloader.sampling.plan import Plan
from jaxloader.sampling.samplers import MAX_SIZE, Sampler, order_of, sequential_indices, shuffled_indices
from jaxloader.sampling.schedule import Stages, as_stages, skipped_steps
from jaxloader.terminal import counted, warn

MAX_WORKERS = 1024


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DataLoader:
    """Loads batches onto the devices. Each batch is a pure function of the data, the seed and the step.

    A loader is immutable. Iterate over it to get its batches in order, with prefetching and a state that can be
    saved, or call `batch(step)` for any one of them.

    Args:
        data: A dataset, which is anything with `len` and integer indexing; a `stream`; or a mixture from `mix`.
        batch_size: The number of rows in a step, over all devices and processes. Pass `stages` for a schedule.
        shuffle: Whether to draw the rows in a new random order in each epoch. Each row is drawn once an epoch.
        seed: Decides the order, the random numbers of `transform`, and the column "key". From 0 to 2**32 - 1.
        sampler: A function `(n, batch_size, seed, step) -> indices` that sets the order, in place of `shuffle`.
        epochs: End after `epochs * len(data)` rows. Each row is then drawn `epochs` times, unless the sampler is
            `random_indices` or your own. By default the loader never ends.
        drop_last: Whether to drop a last batch that is not full. If it is kept, jaxloader's datasets fill it up
            with masked rows, and other datasets give a short batch.
        sharding: Where batches go: a `Sharding`, a `Device`, or a `Mesh` with at most one axis longer than 1, over
            which the rows are split. By default they go to JAX's default device.
        transform: A function `(row, rng) -> row` that is applied to each row before batching. `rng` is a NumPy
            generator that depends only on the seed and the row's place in the run.
        collate: A function that turns a list of samples into a batch. The default is `stack_collate`.
        workers: The number of threads that prepare steps. 0 chooses one, or three for remote data. Use more when
            reading waits for I/O. The batches and their order do not depend on it.
        processes: The number of worker processes in which an iterator reads, transforms and collates. Use them when
            that work is slow Python code. The batches, state and errors are the same as without.
        prefetch: How many steps may be prepared ahead. By default the loader chooses. 0 starts no thread.
        pin_memory: Whether to send batches through page-locked host memory. It has no effect on a CPU, or without
            a `sharding`.
        columns: The names to put in `batch.columns`: "source", "index", "length", "key", or columns of the data.
        skip: `{step: n}` leaves out `n` steps' worth of rows before `step`, for example to avoid a loss spike.

    >>> loader = DataLoader(TokenDataset([0, 1, 2, 3, 4, 5], context_len=2), batch_size=2)
    >>> x, y = loader.batch(1)
    >>> x.tolist(), y.tolist()
    ([[2, 3], [3, 4]], [[3, 4], [4, 5]])
    """

    data: Dataset
    batch_size: int | Stages[int]
    _: dataclasses.KW_ONLY
    shuffle: bool = False
    seed: int = 0
    sampler: Sampler | None = None
    epochs: int | None = None
    drop_last: bool = False
    sharding: Any = None
    transform: Transform | None = None
    collate: Collator | None = None
    workers: int = 0
    processes: int = 0
    prefetch: int | None = None
    pin_memory: bool = False
    columns: Sequence[str] | None = None
    skip: Mapping[int, int] | None = None

    def __post_init__(self) -> None:
        if self.columns is not None:
            object.__setattr__(self, "columns", column_names(self.columns))
        self._check_arguments()
        if self.skip is not None:
            object.__setattr__(self, "skip", dict(self._plan.skip))
        if self.skip:
            self._require_built_in_sampler("skip=")
        self._check_shapes()
        self._warn_of_overlapping_blocks()
        warn_of_drift(self._plan)

    def __iter__(self) -> LoaderIterator:
        return self._iterator(stack=None)

    def __len__(self) -> int:
        if self.epochs is None:
            raise TypeError("This loader is endless, so it has no len. Pass epochs=, or use loader.epoch(e).")
        if self._streams:
            raise TypeError(
                "A loader over a stream has no len, because its length is known only at the end. Count the steps "
                "as you iterate, or tokenize the records first."
            )
        return self._plan.steps

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        plan = self._plan
        if isinstance(self.data, RowDataset | Mixture | StreamedDataset):
            data = repr(self.data)
        else:
            data = f"{type(self.data).__name__} of {counted(len(self.data), 'sample')}"
        if self.epochs is None:
            length = "endless"
        else:
            length = counted(self.epochs, "epoch") if self._streams else counted(len(self), "step")
        start = f" from epoch {plan.first_epoch}" if plan.first_epoch else ""
        options = {"columns": self.columns, "skip": self.skip, "sharding": self._sharding}
        extras = "".join(f", {name}={value}" for name, value in options.items() if value)
        return (
            f"DataLoader({data}, batch_size={self.batch_size}, {plan.order} order, seed={plan.seed}, "
            f"{length}{start}{extras})"
        )

    def __copy__(self) -> Self:
        return self

    def __getstate__(self) -> dict[str, object]:
        try:
            pickle.dumps(self.sharding)
        except (TypeError, pickle.PicklingError):
            raise TypeError(
                "A loader with a sharding cannot be pickled, because devices cannot be. Pickle loader.to_grain(), "
                "which gives the same batches in NumPy, or dataclasses.replace(loader, sharding=None)."
            ) from None
        return vars(self)

    @property
    def sources(self) -> tuple[str, ...]:
        """The names of the datasets in a mixture, sorted. The column "source" is an index into this tuple.

        >>> DataLoader(range(10), 2).sources
        ('main',)
        """
        return self._plan.names

    def batch(self, step: int) -> Tree:
        """Returns the batch of `step` on the devices. The time that this takes does not depend on `step`.

        A stream is the exception: the first time that a step is asked for, all the chunks before it are built.

        >>> DataLoader(range(10), 2).batch(3).tolist()
        [6, 7]
        """
        return self._batch_or_stack(step, stack=None)

    def host_batch(self, step: int) -> Tree:
        """Returns the whole batch of `step` as NumPy arrays, whatever the sharding.

        >>> DataLoader(range(10), 2).host_batch(3)
        array([6, 7])
        """
        return self._reader.host_batch(self._checked_step(step))

    def stacked(self, n: int) -> StackedLoader:
        """Groups consecutive steps into stacks, for `lax.scan` or for accumulating gradients.

        Args:
            n: The number of steps in a stack. A stack is shorter where the run ends, where the shape of the batch
                changes, and before a step that fails.

        Returns:
            An iterable over stacks, whose arrays have the shape `[n, batch_size, ...]` and are sharded on the second
            axis. Its iterators have the same `step` and state as this loader's.

        >>> [stack.tolist() for stack in DataLoader(range(6), 2, epochs=1).stacked(2)]
        [[[0, 1], [2, 3]], [[4, 5]]]
        """
        return StackedLoader(self, integer("n", n, 1, INT32_MAX))

    def epoch(self, epoch: int) -> DataLoader:
        """Returns a finite loader over one epoch of this loader's order. Its steps are counted from 0.

        >>> len(DataLoader(range(10), 4, shuffle=True).epoch(7))
        3
        """
        self._refuse_streams("epoch()")
        self._require_built_in_sampler("epoch()")
        if self._plan.skip:
            raise ValueError(
                "epoch() counts its steps from 0, so skip= would skip other rows. Leave skip out."
            )
        if isinstance(self.data, Mixture):
            raise ValueError(
                "A mixture has no epochs, because each source runs through its own. Count steps."
            )
        first = integer("epoch", epoch, 0, MAX_SIZE // len(self.data))
        settings = {field.name: getattr(self, field.name) for field in dataclasses.fields(DataLoader)}
        settings["epochs"] = 1
        return _EpochLoader(**settings, _first_epoch=first)

    def to_grain(self) -> grain.MapDataset:
        """Returns a Grain dataset whose element `s` is `host_batch(s)`. It can be pickled if the data can.

        >>> DataLoader(range(10), 2).to_grain().map(lambda batch: -batch)[1]
        array([-2, -3])
        """
        self._refuse_streams("to_grain()")
        return self._reader.to_grain()

    def explain(self, step: int) -> Explanation:
        """Shows where each row of `step` came from.

        Returns:
            A sequence with the `.source`, `.index`, `.epoch` and `.spans` of each row. It prints as a table.

        >>> [(row.index, row.epoch) for row in DataLoader(range(3), 2).explain(1)]
        [(2, 0), (0, 1)]
        """
        return explain(self._reader, self._checked_step(step))

    def usage(self, steps: int) -> Usage:
        """Counts how much of each source the first `steps` steps use, without reading them.

        Returns:
            A dict from each source's name to its `.rows`, `.tokens`, `.learned_tokens` and `.epochs`. It prints as
            a table.

        >>> DataLoader(range(10), 4).usage(5)["main"].epochs
        2.0
        """
        return usage(self._reader, integer("steps", steps))

    def find(self, index: int, epoch: int = 0, source: str | None = None) -> tuple[int, int]:
        """Finds when a row of the data is drawn. This is the inverse of `explain`.

        Args:
            index: The index of the row in its dataset.
            epoch: The epoch of that dataset.
            source: The name of the dataset, if the data is a mixture.

        Returns:
            The step, and the row's position in that step's batch.

        >>> DataLoader(range(10), 4).find(7)
        (1, 3)
        """
        self._require_invertible_order("find()")
        plan = self._plan
        if source is None and len(plan.names) == 1:
            source = plan.names[0]
        if source is None or source not in plan.sizes:
            raise ValueError(f"source must be one of {list(plan.names)}, not {source!r}")
        found = plan.find(source, integer("epoch", epoch), position(index, plan.sizes[source]))
        if found is None:
            raise ValueError(
                f"This loader never draws index {index} of source {source!r} in epoch {epoch}. That row is outside "
                "the loader's epochs, in a dropped last batch, left out by skip=, or after the source's last stage."
            )
        return found

    def search(
        self, text: str | Iterable[int], tokenizer: object = None, *, steps: int | None = None
    ) -> Matches:
        """Finds the steps and rows in which the model sees a text. It scans the data once, not the steps.

        Args:
            text: A text, which is found as whole words, or a list of ids, which is matched exactly.
            tokenizer: For a text, the tokenizer that made the data, or anything that `load_tokenizer` takes.
            steps: How many steps to search, from step 0. By default, all steps of a loader with `epochs`.

        Returns:
            A tuple that prints as a table. It has a match for each place where the text starts in a row's
            inputs, in the order of the run, with `.step`, `.row`, `.source`, `.index` and `.position`.

        >>> loader = DataLoader(TokenDataset(range(100), context_len=10, stride=10), batch_size=2)
        >>> loader.search([38, 39, 40], steps=4)
        step  row  source  index  position
        1     1    main    3      8
        """
        self._require_invertible_order("search()")
        return search(self._plan, self._reader.sources, text, tokenizer, steps)

    def on_device(self) -> ResidentLoader:
        """Copies a `TokenDataset` to each device, so that batches can be made inside `jit` or `lax.scan`.

        Returns:
            A pytree whose `.batch(step)` gives the same batches as this loader, and accepts a traced step.

        >>> resident = DataLoader(TokenDataset(range(9), 2), 2).on_device()
        >>> jax.jit(lambda resident, step: resident.batch(step).inputs)(resident, 1).tolist()
        [[2, 3], [3, 4]]
        """
        self._refuse_streams("on_device()")
        if not isinstance(self.data, TokenDataset):
            raise TypeError(
                f"on_device needs a TokenDataset, not {type(self.data).__name__}. Iterate over the loader instead."
            )
        [source] = self._reader.sources.values()
        if self._reader.per_sample or not isinstance(source, WindowSource) or len(self._plan.batch_size) > 1:
            raise ValueError(
                "on_device cannot run a transform or a collator, or change the batch size, inside a compiled "
                "loop. Leave those out, or iterate over the loader instead."
            )
        return make_resident(self._plan, source, self._sharding, *self._reader.columns)

    @functools.cached_property
    def _plan(self) -> Plan:
        datasets, shares = as_mixture(self.data)
        return Plan(
            sizes={name: MAX_SIZE if name in self._streams else len(data) for name, data in datasets.items()},
            shares=shares,
            batch_size=as_stages(self.batch_size, lambda size: integer("batch_size", size, 1, INT32_MAX)),
            sampler=self.sampler or (shuffled_indices if self.shuffle else sequential_indices),
            seed=seed_value(self.seed),
            first_epoch=getattr(self, "_first_epoch", 0),
            epochs=None if self.epochs is None else integer("epochs", self.epochs, 1, MAX_SIZE),
            drop_last=flag("drop_last", self.drop_last),
            skip=skipped_steps(self.skip),
            carry=uses_carry(self.data),
            streams=self._streams,
        )

    @functools.cached_property
    def _streams(self) -> frozenset[str]:
        """The names of the sources that are streams."""
        datasets = as_mixture(self.data)[0]
        return frozenset(name for name, data in datasets.items() if isinstance(data, StreamedDataset))

    @functools.cached_property
    def _reader(self) -> StepReader:
        """Reads all rows of a step."""
        return StepReader(self.data, self._plan, self.transform, self.collate, self.columns or ())

    @functools.cached_property
    def _local_reader(self) -> StepReader:
        """Reads only the rows that this process's devices hold."""
        reader, plan, sharding = self._reader, self._plan, self._sharding
        if sharding is None or sharding.is_fully_addressable or reader.custom_collator:
            return reader
        sizes = {*plan.batch_size.values(), reader.batch_size(plan.steps - 1)}
        return reader.for_rows({size: layout.held_rows(sharding, size) for size in sizes})

    @functools.cached_property
    def _sharding(self) -> Sharding | None:
        sharding = layout.resolve(self.sharding)
        return None if self._reader.stays_on_host else sharding

    def _iterator(self, stack: int | None) -> LoaderIterator:
        reader, sharding, processes = self._local_reader, self._sharding, self.processes
        feed = Feed(
            reader, sharding, prefetch=self.prefetch, workers=self.workers, processes=processes, stack=stack
        )
        pipeline = Pipeline(
            reader, feed, sharding, pin_memory=self.pin_memory, processes=processes, stack=stack
        )
        return LoaderIterator(self._reader, feed, pipeline)

    def _batch_or_stack(self, step: int, stack: int | None) -> Tree:
        step, reader = self._checked_step(step), self._local_reader
        delivery = Delivery(reader, Placer(self._sharding, self.pin_memory), stack)
        first = delivery.send(reader.read_blocks(range(step, stack_end(self._plan, step, stack or 1))))[:1]
        batch, _ = launch(first)[step]
        if isinstance(batch, Failure):
            raise batch.error
        return batch

    def _checked_step(self, step: object) -> int:
        if isinstance(step, jax.core.Tracer):
            raise TypeError(
                "A loader reads on the host, so its step cannot be traced. Use loader.on_device()."
            )
        return self._plan.check_step(integer("step", step))

    def _check_arguments(self) -> None:
        for name in ("sampler", "transform", "collate"):
            if (function := getattr(self, name)) is not None and not callable(function):
                raise TypeError(f"{name} must be a function or None, not {function!r:.60}")
        integer("workers", self.workers, 0, MAX_WORKERS)
        integer("processes", self.processes, 0, MAX_WORKERS)
        if self.prefetch is not None:
            integer("prefetch", self.prefetch)
        flag("pin_memory", self.pin_memory)
        if flag("shuffle", self.shuffle) and self.sampler is not None:
            raise ValueError("shuffle=True and sampler= both set the order. Pass only one of them.")
        if self.sampler is not None:
            self._refuse_streams("sampler=")
        if "index" in (self.columns or ()):
            self._refuse_streams('The column "index"')
        if not isinstance(self.data, Mixture | StreamedDataset):
            check_dataset(self.data, "The dataset")
        if isinstance(self.data, Mixture) and self.epochs is not None:
            raise ValueError("A mixture is endless, so it takes no epochs=. Stop at a step of your choice.")
        if isinstance(self.batch_size, dict):
            raise TypeError(f"batch_size is a dict. For a schedule, pass stages({self.batch_size}).")
        if isinstance(self.data, Mixture) or isinstance(self.batch_size, Stages):
            self._require_built_in_sampler("A mixture or a schedule")

    def _check_shapes(self) -> None:
        plan, reader, sharding = self._plan, self._reader, self._sharding
        for size in plan.batch_size.values():
            layout.check_divides(sharding, 0, size, "batch_size")
        if not reader.per_sample:
            layout.check_row_length(sharding, width(reader.schema))
        if not plan.steps and 0 in plan.skip:
            raise ValueError(
                f"skip={plan.skip} leaves no batch: there are {plan.rows} rows. Skip fewer steps."
            )
        if not plan.steps:
            raise ValueError(
                f"drop_last=True leaves no batch: there are {plan.rows} rows, and batch_size is "
                f"{plan.batch_size[0]}. Use a smaller batch_size, or drop_last=False."
            )
        last = reader.batch_size(plan.steps - 1)
        layout.check_divides(sharding, 0, last, "The short last batch of", "Pass drop_last=True.")

    def _warn_of_overlapping_blocks(self) -> None:
        order = order_of(self._plan.sampler)
        if not (isinstance(order, BlockOrder) and order.block > 1):
            return
        for data in as_mixture(self.data)[0].values():
            if isinstance(data, TokenDataset) and data.stride < data.context_len and len(data) > 1:
                warn(
                    f"With stride={data.stride} and context_len={data.context_len}, the rows of a block are near "
                    "copies of each other, and block_shuffle draws them close together. "
                    f"Pass stride={data.context_len}, or shuffle=True."
                )
                return

    def _refuse_streams(self, feature: str) -> None:
        if self._streams:
            raise ValueError(
                f"{feature} does not work with a stream, because its rows have no fixed indices. Make a corpus of the "
                "records with tokenize first, and load that."
            )

    def _require_built_in_sampler(self, feature: str) -> None:
        if self._plan.order == "custom":
            raise ValueError(
                f"{feature} does not work with a sampler of your own, because it needs the steps to be consecutive "
                "slices of one order. Use shuffle=, or one of jaxloader's samplers."
            )

    def _require_invertible_order(self, feature: str) -> None:
        self._refuse_streams(feature)
        self._require_built_in_sampler(feature)
        if self._plan.order == "random":
            raise ValueError(
                f"random_indices may draw an index many times or never. {feature} needs shuffle=True."
            )


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _EpochLoader(DataLoader):
    """A loader whose step 0 is at the start of a later epoch."""

    _first_epoch: int = 0


class StackedLoader:
    """A loader's steps in stacks of `n`. `DataLoader.stacked` returns one."""

    def __init__(self, loader: DataLoader, n: int) -> None:
        self._loader, self._n = loader, n

    def __iter__(self) -> LoaderIterator:
        return self._loader._iterator(self._n)

    def __repr__(self) -> str:
        return f"{self._loader!r}.stacked({self._n})"

    def batch(self, step: int) -> Tree:
        """Returns the stack that starts at `step`, which need not be a multiple of `n`.

        >>> DataLoader(range(10), 2).stacked(2).batch(1).tolist()
        [[2, 3], [4, 5]]
        """
        return self._loader._batch_or_stack(step, self._n)
