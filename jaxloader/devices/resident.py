"""`DataLoader.on_device`: a copy of the tokens on each device, from which compiled code makes batches."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxloader.aliases import Array
from jaxloader.arguments import INT32_MAX, integer
from jaxloader.batch import Batch
from jaxloader.datasets.rows import bits, widen
from jaxloader.datasets.tokens import WindowSource, WindowSpec
from jaxloader.devices import layout
from jaxloader.devices.placement import Placer
from jaxloader.devices.settings import relaxed_checks
from jaxloader.sampling.plan import Plan
from jaxloader.sampling.samplers import Sampler, order_of, sample, traced_row_keys
from jaxloader.terminal import counted


@dataclasses.dataclass(frozen=True)
class _StaticSettings:
    """The settings that are fixed when the program is compiled."""

    sampler: Sampler
    n: int
    seed: int
    first_rank: int
    skip: tuple[tuple[int, int], ...]
    batch_size: int
    window_spec: WindowSpec
    tokens: int
    columns: frozenset[str]
    """Those of the loader's own columns that were asked for."""
    steps: int
    end: tuple[int, int] | None
    """The step and row just past the end of a finite run."""
    sharding: Sharding | None


class _DeviceCorpus(NamedTuple):
    """A corpus on the devices. A field that the loader does not need is None."""

    ids: Array
    mask: Array
    """One bit for each token, set if it is learned."""
    is_last: Array
    """One bit for each token, set where a document ends. Reading these bits is faster than searching `ends`."""
    ends: Array
    columns: dict[str, Array]
    """Like `ends`, these leave out empty documents."""


@functools.partial(jax.tree_util.register_dataclass, data_fields=["_corpus"], meta_fields=["_static"])
@dataclasses.dataclass(frozen=True, eq=False)
class ResidentLoader:
    """A pytree that holds the tokens on each device. `DataLoader.on_device` returns one.

    Pass it to `jit` as an argument. If a function closes over it, the tokens become a constant in the program.
    """

    _corpus: _DeviceCorpus
    _static: _StaticSettings

    def batch(self, step: Array) -> Batch:
        """Makes a batch on the devices. It can be called inside `jit` or `lax.scan`.

        Args:
            step: An integer, which may be traced.

        Returns:
            The loader's batch of `step`. If a traced step is past the end, every row is masked.

        >>> import jaxloader as jl
        >>> jl.DataLoader(jl.TokenDataset(range(9), 2), 2).on_device().batch(1).inputs.tolist()
        [[2, 3], [3, 4]]
        """
        if not isinstance(step, jax.core.Tracer):
            step = np.int32(integer("step", step, 0, min(INT32_MAX, self._static.steps - 1)))
        elif step.ndim or not jnp.issubdtype(step.dtype, jnp.integer):
            raise TypeError(f"step must be one integer, not {jax.typeof(step)}")
        with relaxed_checks():
            return _batch(self._static, self._corpus, step)

    def __repr__(self) -> str:
        static = self._static
        shape = f"{static.batch_size} x {static.window_spec.context_len}"
        return f"ResidentLoader({counted(static.n, 'row')}, batches of {shape})"


def make_resident(
    plan: Plan,
    source: WindowSource,
    sharding: Sharding | None,
    own: frozenset[str],
    dtypes: Mapping[str, np.dtype],
) -> ResidentLoader:
    """Checks the tokens of `source` and copies them to each device, with the data's columns named in `dtypes`."""
    if source.store.length + source.spec.context_len * source.spec.score_once > INT32_MAX:
        raise ValueError(
            f"on_device can hold fewer than 2**31 tokens, and this corpus has {source.store.length:,}. Iterate over "
            "the loader instead, or take a part of the corpus with split."
        )
    if sum(plan.skip.values()) > INT32_MAX:
        raise ValueError("on_device can skip fewer than 2**31 steps in all. Iterate over the loader instead.")
    static = _StaticSettings(
        sampler=plan.sampler,
        n=len(source),
        seed=plan.seed,
        first_rank=plan.first_epoch * len(source),
        skip=tuple((step, count) for step, count in plan.skip.items() if step <= INT32_MAX),
        batch_size=plan.batch_size[0],
        window_spec=source.spec._replace(stride=min(source.spec.stride, INT32_MAX)),
        tokens=source.store.length,
        columns=own,
        steps=plan.steps,
        end=None
        if plan.rows is None
        else plan.step_at(min(plan.rows, plan.position_before_skip(plan.steps))),
        sharding=sharding,
    )
    return ResidentLoader(jax.tree.map(Placer(sharding).replicated, _read_corpus(source, dtypes)), static)


def _read_corpus(source: WindowSource, dtypes: Mapping[str, np.dtype]) -> _DeviceCorpus:
    store, window_spec = source.store, source.spec
    used = (len(source) - 1) * window_spec.stride + window_spec.context_len + 1
    ids = source.checked(store.read(0, min(used, store.length))[None], np.zeros(1, np.int64))[0]
    mask, is_last, ends, columns = store.read_learned(0, len(ids)), None, None, {}
    if dtypes or window_spec.uses_ends:
        ends = store.read_ends(0, store.document_count)
        filled = np.diff(ends, prepend=0) > 0
        ends, flags = ends[filled].astype(np.int32), np.zeros(max(used, store.length), bool)
        flags[ends - 1] = True
        is_last = bits(flags)
        columns = {name: store.columns[name][filled].astype(dtype) for name, dtype in dtypes.items()}
    ids = np.pad(ids, (0, used - len(ids))) if used > len(ids) else ids
    return _DeviceCorpus(
        ids, None if mask is None else bits(mask), is_last, ends if dtypes else None, columns
    )


@functools.partial(jax.jit, static_argnums=0)
def _batch(static: _StaticSettings, corpus: _DeviceCorpus, step: jax.Array) -> Batch:
    part, sharding = functools.partial(_device_part, static), static.sharding
    if not isinstance(sharding, NamedSharding):
        return part(corpus, step)
    columns = {name: sharding.spec for name in corpus.columns}
    columns |= dict.fromkeys(static.columns, layout.for_ndim(sharding, 1).spec)
    segments = sharding.spec if static.window_spec.isolation else None
    specs = Batch(
        sharding.spec, sharding.spec, segment_ids=segments, positions=segments, columns=columns or None
    )
    each = jax.shard_map(part, mesh=sharding.mesh, in_specs=PartitionSpec(), out_specs=specs, check_vma=False)
    return each(corpus, step)


def _device_part(static: _StaticSettings, corpus: _DeviceCorpus, step: jax.Array) -> Batch:
    """Makes one device's part of the batch."""

    def own(array: jax.Array, axis: int) -> jax.Array:
        if not (names := layout.mesh_axes(static.sharding, axis)):
            return array
        size = array.shape[axis] // layout.parts(static.sharding, axis)
        return jax.lax.dynamic_slice_in_dim(array, jax.lax.axis_index(names) * size, size, axis)

    indices, keys, real = (own(array, 0) for array in _draw(static, step))
    window_spec, count = static.window_spec, static.window_spec.context_len
    starts = indices * window_spec.stride
    places = starts[:, None] + jnp.arange(count + 1, dtype=np.int32)[None]
    ids = jax.vmap(lambda start: jax.lax.dynamic_slice_in_dim(corpus.ids, start, count + 1))(starts)
    mask, is_last = (
        None if packed is None else (packed[places >> 3] >> (places & 7).astype(np.uint8) & 1).astype(bool)
        for packed in (corpus.mask, corpus.is_last)
    )
    rows = window_spec.rows(starts, ids, mask, None if is_last is None else bits(is_last[:, :-1]))
    length = jnp.where(real, jnp.minimum(static.tokens - 1 - starts, count), 0)
    columns = {
        "source": jnp.where(real, 0, -1).astype(np.int32),
        "index": jnp.where(real, indices, -1),
        "length": length,
        "key": keys * real[:, None],
    }
    columns = {name: columns[name] for name in static.columns}
    if is_last is not None and corpus.columns:
        passed = jnp.cumsum(is_last, axis=1) - is_last
        documents = (jnp.searchsorted(corpus.ends, starts, "right")[:, None] + passed)[:, :-1]
        inside = jnp.arange(count)[None] < length[:, None]
        for name, values in corpus.columns.items():
            columns[name] = own(jnp.where(inside, values[documents], values.dtype.type(0)), 1)
    batch = widen(rows | {"length": length, "pad": jnp.zeros_like(length)})
    return jax.tree.map(lambda leaf: own(leaf, 1), batch).replace(columns=columns or None)


def _draw(static: _StaticSettings, step: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns each row's index and key, and whether it is real. Compiled code cannot raise, so bad rows are masked."""
    n, size, seed = static.n, static.batch_size, static.seed
    in_stream = step.astype(np.uint32) if static.skip and step.dtype.itemsize < 8 else step
    for start, count in static.skip:
        in_stream += (step >= start).astype(in_stream.dtype) * count
    if order := order_of(static.sampler):
        indices = sample(order, n, size, seed, in_stream, static.first_rank)
    else:
        indices = jnp.asarray(static.sampler(n, size, seed, step), jnp.int32)
    real = (step >= 0) & (indices >= 0) & (indices < n)
    if static.end is not None and static.end[0] <= INT32_MAX:
        last_step, last_rows = static.end
        real &= (step < last_step) | ((step == last_step) & (jnp.arange(size) < last_rows))
    if "key" not in static.columns:
        return indices, jnp.zeros((size, 2), np.uint32), real
    return indices, traced_row_keys(size, seed, in_stream, static.first_rank), real
