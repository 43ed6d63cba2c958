"""What a `sharding` argument means: which part of a batch each of this process's devices holds."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, make_single_device_sharding


def resolve(sharding: Any) -> Sharding | None:
    """Converts the user's argument to a `NamedSharding`, a sharding of one device, or None."""
    if isinstance(sharding, jax.Device):
        sharding = make_single_device_sharding(sharding)
    elif isinstance(sharding, Mesh):
        sharding = _rows_over(sharding)
    if sharding is None:
        return None
    if isinstance(sharding, NamedSharding):
        usable = isinstance(sharding.mesh, Mesh)
    else:
        usable = isinstance(sharding, Sharding) and sharding.num_devices == 1
    if not usable:
        raise TypeError(
            "sharding must be a Mesh, a NamedSharding(mesh, spec) on real devices, a Device or None, "
            f"not {sharding!r:.100}"
        )
    return sharding


def _rows_over(mesh: Mesh) -> NamedSharding:
    long = [name for name, size in mesh.shape.items() if size > 1]
    if len(long) > 1:
        raise ValueError(
            f"The mesh {dict(mesh.shape)} has several axes over which the rows could be split. Choose one with "
            f"sharding=NamedSharding(mesh, PartitionSpec({long[0]!r})), or use them all with "
            f"sharding=NamedSharding(mesh, PartitionSpec({tuple(long)!r}))."
        )
    return NamedSharding(mesh, PartitionSpec(*(long or mesh.axis_names[:1])))


def mesh_axes(sharding: Sharding | None, axis: int) -> tuple[str, ...]:
    """Returns the names of the mesh axes that split one axis of a batch."""
    if not isinstance(sharding, NamedSharding) or axis >= len(sharding.spec):
        return ()
    names = sharding.spec[axis]
    return () if names is None else names if isinstance(names, tuple) else (names,)


def parts(sharding: Sharding | None, axis: int) -> int:
    """Returns the number of parts into which one axis of a batch is split."""
    if not isinstance(sharding, NamedSharding):
        return 1
    return math.prod(sharding.mesh.shape[name] for name in mesh_axes(sharding, axis))


def check_divides(sharding: Sharding | None, axis: int, size: int, what: str, advice: str = "") -> None:
    """Raises if the mesh cannot split `size` evenly along `axis`. The message starts with `what`."""
    if size % (count := parts(sharding, axis)):
        above = size + -size % count
        near = f"{above - count} or {above}" if above > count else above
        raise ValueError(
            f"{what} {size} cannot be divided among the {count} devices along {mesh_axes(sharding, axis)}. "
            + (advice or f"Use a multiple of {count}, such as {near}.")
        )


def check_row_length(sharding: Sharding | None, context_len: int) -> None:
    """Raises if the sharding does not fit arrays of shape `[rows, context_len]`."""
    if isinstance(sharding, NamedSharding) and len(sharding.spec) > 2:
        raise ValueError(
            f"A batch has 2 axes, rows and tokens, but {sharding.spec} names {len(sharding.spec)}"
        )
    check_divides(sharding, 1, context_len, "context_len")


def for_ndim(sharding: Any, ndim: int) -> Any:
    """Returns the sharding for an array with `ndim` axes. For ndim 0 it replicates."""
    if isinstance(sharding, NamedSharding) and len(sharding.spec) > ndim:
        return sharding.update(spec=PartitionSpec(*sharding.spec[:ndim]))
    return sharding


def for_leaf(sharding: Any, leaf: np.ndarray | jax.Array) -> Any:
    """Returns the sharding for an array whose first axis is the rows. A random key's two words are never split."""
    is_key = leaf.dtype == np.uint32 and leaf.shape[1:] == (2,)
    return for_ndim(sharding, 1 if is_key else leaf.ndim)


def stacked(sharding: Any) -> Any:
    """Returns the sharding for a stack of such arrays, whose new first axis is not split."""
    if isinstance(sharding, NamedSharding):
        return sharding.update(spec=PartitionSpec(None, *sharding.spec))
    return sharding


@functools.lru_cache(maxsize=256)
def held_rows(sharding: Sharding | None, size: int) -> np.ndarray:
    """Returns the rows of a batch of `size` that this process must read, in increasing order.

    These are the rows that its devices hold. A process that has none of the devices still reads one row, to learn
    the shapes and dtypes of the batch.
    """
    rows = np.arange(size)
    if sharding is not None and not sharding.addressable_devices:
        rows = rows[:1]
    elif sharding is not None:
        indices = for_ndim(sharding, 1).addressable_devices_indices_map((size,))
        rows = np.unique(np.concatenate([rows[index] for index in indices.values()]))
    rows.flags.writeable = False
    return rows


def among_held(sharding: Sharding | None, size: int, rows: slice) -> slice:
    """Returns where one device's `rows` of the global batch are found in `held_rows`."""
    start, stop, _ = rows.indices(size)
    first = int(np.searchsorted(held_rows(sharding, size), start))
    return slice(first, first + stop - start)
