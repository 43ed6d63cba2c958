"""Moving what was read onto the devices.

Nothing here runs a collective, or launches a program on an array that spans processes. So it is safe on any
thread, and processes need not keep in step.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

from jaxloader.datasets.rows import widen
from jaxloader.errors import DataError
from jaxloader.loading import layout
from jaxloader.loading.buffers import ALIGNMENT, aligned_empty, warm_allocator
from jaxloader.loading.collate import as_numpy
from jaxloader.loading.pipeline import Block

GROUP_STEPS = 8
"""Steps in one transfer. XLA compiles a kernel for each step of a group, and reuses them for other groups."""


class Placer:
    """Places blocks as JAX's settings stood on the thread that made it."""

    def __init__(self, sharding: Sharding | None, pin_memory: bool) -> None:
        self._sharding = sharding
        self._default_device = jax.config.jax_default_device  # type: ignore[attr-defined]
        self._x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
        self._pinned = pin_memory and can_pin(next(iter(self._target().addressable_devices)))
        self._usual_shapes: list[tuple[int, ...]] | None = None
        warm_allocator()

    def rows(self, block: Block, context_len: int) -> list[Any]:
        """A batch for each step of a block of narrow rows: they are sent as they are, and widened there."""
        route = _route(self._sharding, block.size, context_len)
        leaves, structure = jax.tree.flatten(block.content)
        groups = [
            structure.unflatten(
                [_staged(leaf[first : first + GROUP_STEPS], route, context_len) for leaf in leaves]
            )
            for first in range(0, len(block.steps), GROUP_STEPS)
        ]
        with self._settings():
            if self._pinned:
                groups = jax.tree.map(lambda leaf: self._put(leaf, route.staging or self._target()), groups)
            elif len(route.pieces) > 1 or route.finish:
                groups = jax.device_put(groups, route.staging)
            batches = route.program(groups)
            return jax.tree.map(route.finish, batches) if route.finish else batches

    def samples(self, block: Block, whole: bool) -> Any:
        """A collated batch with its numeric arrays placed. Unless it is `whole`, it has just the held rows."""
        leaves, structure = jax.tree.flatten(block.content)
        numeric = [number for number, leaf in enumerate(leaves) if _is_numeric(leaf)]
        if not numeric:
            return block.content
        with self._settings():
            # A user's collator may reuse its buffers, and JAX may go on reading them.
            arrays = [_canonical(leaves[number], copy=whole) for number in numeric]
            shapes = [array.shape for array in arrays]
            self._usual_shapes = self._usual_shapes or shapes
            if self._pinned or isinstance(self._sharding, NamedSharding):
                placed = [self._spread(array, block.size, whole) for array in arrays]
            elif shapes == self._usual_shapes:
                placed = _passage(self._sharding)(arrays)
            else:
                placed = jax.device_put(arrays, self._sharding)
        for number, array in zip(numeric, placed, strict=True):
            leaves[number] = array
        return _in_order_of(block.content, structure.unflatten(leaves))

    def replicated(self, array: np.ndarray) -> jax.Array:
        """A copy of `array`, which nobody else may hold, on each device."""
        with self._settings():
            if self._sharding is None:
                return jax.device_put(array)
            return self._put(array, layout.for_rank(self._sharding, 0))

    def _spread(self, array: np.ndarray, size: int, whole: bool) -> jax.Array:
        if whole and array.shape[:1] != (size,):
            return self._put(array, layout.for_rank(self._target(), 0))
        sharding = layout.for_rank(self._target(), array.ndim)
        for axis in range(1, array.ndim):
            layout.check_divides(sharding, axis, array.shape[axis], f"Axis {axis} of the batch, of length")
        if whole or len(array) == size:
            return self._put(array, sharding)
        return self._assemble(
            (size, *array.shape[1:]),
            sharding,
            lambda index: array[layout.among_held(sharding, size, index[0]), *index[1:]],
        )

    def _put(self, array: np.ndarray, sharding: Sharding) -> jax.Array:
        return self._assemble(array.shape, sharding, array.__getitem__)

    def _assemble(self, shape: tuple[int, ...], sharding: Sharding, piece: Callable) -> jax.Array:
        if not self._pinned:
            return jax.make_array_from_callback(shape, sharding, piece)
        shards = []
        for device, index in sharding.addressable_devices_indices_map(shape).items():
            staged = jax.device_put(piece(index), SingleDeviceSharding(device, memory_kind="pinned_host"))
            shards.append(
                jax.device_put(staged, SingleDeviceSharding(device, memory_kind=sharding.memory_kind))
            )
        return jax.make_array_from_single_device_arrays(shape, sharding, shards)

    def _target(self) -> Sharding:
        if self._sharding is not None:
            return self._sharding
        device = self._default_device
        return SingleDeviceSharding(
            device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]
        )

    @contextlib.contextmanager
    def _settings(self) -> Iterator[None]:
        """JAX's settings hold for one thread. The caller's mesh and transfer guard are not about our work."""
        with (
            jax.default_device(self._default_device),
            jax.enable_x64(self._x64),
            jax.transfer_guard_host_to_device("allow"),
            contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None),
        ):
            yield


def can_pin(device: Any) -> bool:
    """Whether page-locked staging exists for `device`, and could help: a CPU reads host memory in place."""
    return device.platform != "cpu" and any(m.kind == "pinned_host" for m in device.addressable_memories())


class _Route(NamedTuple):
    """How the rows of one batch shape reach their devices."""

    pieces: list[tuple[slice, int, int]]
    """For each device: its rows among those held, and its first and last column, exclusive."""
    staging: Sharding | None
    """The sharding of the staged pieces, [devices, steps, rows, width]."""
    program: Callable
    finish: Callable | None


def _widen_steps(groups: list[Any]) -> list[Any]:
    return [
        widen(jax.tree.map(lambda leaf, step=step: leaf[0, step], group))
        for group in groups
        for step in range(jax.tree.leaves(group)[0].shape[1])
    ]


@functools.lru_cache(maxsize=256)
def _route(sharding: Any, size: int, context_len: int) -> _Route:
    if sharding is None or len(sharding.device_set) == 1:
        program = jax.jit(_widen_steps) if sharding is None else jax.jit(_widen_steps, out_shardings=sharding)
        return _Route(
            [(slice(None), 0, context_len)], sharding and layout.for_rank(sharding, 0), program, None
        )
    shape = (size, context_len)
    indices = sharding.addressable_devices_indices_map(shape)
    devices = [device for device in sharding.mesh.devices.flat if device in indices]
    pieces = [
        (layout.among_held(sharding, size, indices[device][0]), *indices[device][1].indices(context_len)[:2])
        for device in devices
    ]

    def to_global(local: jax.Array) -> jax.Array:
        shards = [shard.data for shard in local.addressable_shards]
        return jax.make_array_from_single_device_arrays(shape, sharding, shards)

    # Each device widens its own piece. Where the mesh spans processes, the program runs on a mesh of just
    # this one's devices, and its results are then named parts of the global array.
    output = sharding
    if not sharding.is_fully_addressable:
        output = NamedSharding(
            Mesh(devices, ("local",)), PartitionSpec("local"), memory_kind=sharding.memory_kind
        )
    staging = NamedSharding(output.mesh, PartitionSpec(output.mesh.axis_names))
    each = jax.shard_map(
        _widen_steps, mesh=output.mesh, in_specs=staging.spec, out_specs=output.spec, check_vma=False
    )
    program = jax.jit(each, out_shardings=output)
    return _Route(pieces, staging, program, None if output is sharding else to_global)


def _staged(leaf: np.ndarray, route: _Route, context_len: int) -> np.ndarray:
    """Each device's piece of `leaf [steps, rows, width]`, contiguous, along a new first axis."""
    if len(route.pieces) == 1 and route.pieces[0][1:] == (0, context_len):
        return leaf[None]
    overlap = leaf.shape[-1] - context_len
    pieces = [leaf[:, rows, start : stop + overlap] for rows, start, stop in route.pieces]
    count = pieces[0].size
    padded = aligned_empty((len(pieces), count + -count % ALIGNMENT), leaf.dtype)
    return np.stack(pieces, out=padded[:, :count].reshape(len(pieces), *pieces[0].shape))


@functools.lru_cache(maxsize=64)
def _passage(sharding: Sharding | None) -> Callable:
    """A program that does nothing: calling it moves arrays at a fraction of the cost of `device_put`."""
    return jax.jit(list) if sharding is None else jax.jit(list, out_shardings=sharding)


def _is_numeric(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind in "biufc" or (
            leaf.dtype.kind == "V" and jax.dtypes.issubdtype(leaf.dtype, np.number)
        )
    return hasattr(leaf, "__dlpack__") and hasattr(leaf, "__array__")


def _canonical(leaf: Any, copy: bool) -> np.ndarray:
    """`leaf` in the dtype that JAX would give it. JAX itself would let a large integer wrap."""
    array = as_numpy(leaf)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    if dtype.itemsize < array.itemsize and dtype.kind in "iu" and array.size:
        limits = np.iinfo(dtype)
        if array.min() < limits.min or array.max() > limits.max:
            place = np.unravel_index(np.argmax((array < limits.min) | (array > limits.max)), array.shape)
            raise DataError(
                f"The value {array[place]} at {list(map(int, place))} of an {array.dtype} array in the batch does "
                f"not fit in JAX's {dtype}. Leave it out, make it text, or turn on jax_enable_x64."
            )
    return array.astype(dtype, copy=copy)


def _in_order_of(model: Any, tree: Any) -> Any:
    """`tree` with its dicts' keys in the order of `model`'s. JAX sorts them, which breaks `x, y = d.values()`."""
    if type(model) is dict:
        return {key: _in_order_of(value, tree[key]) for key, value in model.items()}
    if type(model) in (list, tuple):
        return type(model)(map(_in_order_of, model, tree))
    return tree
