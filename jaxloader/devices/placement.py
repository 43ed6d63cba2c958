"""Transferring what was read to the devices.

A `Placer` only transfers and compiles, which is safe on any thread and needs no other process. What needs a program
is left to the `Launch` that it returns, which the thread that calls `next` runs.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding, make_single_device_sharding

from jaxloader.aliases import Tree
from jaxloader.datasets.rows import Rows, widen
from jaxloader.devices import layout
from jaxloader.devices.buffers import LARGE, warm_allocator
from jaxloader.devices.leaves import arrays_in, map_arrays, with_jax_dtype
from jaxloader.devices.programs import BlockShape, IdentityProgram, Program, Signature, WideningProgram
from jaxloader.devices.settings import relaxed_checks

P = TypeVar("P", bound=Program)

Launch = Callable[[], list[Tree]]
"""Returns the batches that were sent. It may launch a program, so a background thread must not call it."""


class Placer:
    """Sends batches to the devices of a sharding, under the JAX settings of the thread that created it.

    Args:
        sharding: As `layout.resolve` returns it.
        pin_memory: Whether to send through page-locked memory, where the platform has it.
        in_background: Runs a function on another thread. Without it, the placer compiles nothing.
    """

    def __init__(
        self,
        sharding: Sharding | None,
        pin_memory: bool = False,
        in_background: Callable[[Callable[[], None]], None] | None = None,
    ) -> None:
        self._sharding, self._in_background = sharding, in_background
        self._default_device = default = jax.config.jax_default_device  # type: ignore[attr-defined]
        self._x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
        if sharding is None:
            device: Any = (
                default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]
            )
        else:
            device = next(iter(sharding.addressable_devices or sharding.device_set))
        self._platform = device.platform
        self._holds_devices = sharding is None or bool(sharding.addressable_devices)
        # An array that went through pinned memory is committed to its device. Without a sharding, batches must not
        # be, so that `jit` can move them to where the weights are.
        self._pinned = pin_memory and sharding is not None and self._holds_devices and can_pin(device)
        self._plain_put = self._holds_devices and not self._pinned and not isinstance(sharding, NamedSharding)
        self._first_signatures: dict[int, Signature] = {}  # For each number of arrays.
        self._programs: dict[Hashable, Any] = {}
        warm_allocator()

    def send_rows(self, rows: Rows, shape: BlockShape) -> Launch:
        """Sends the narrow rows that this process holds of a block. Without a program, the host widens them first."""
        program = self.widening_program(rows, shape)

        def without_program() -> list[Tree]:
            batches = widen_on_host(rows, shape.batches, shape.stack)
            return self._put_batches(batches, shape.size, whole=False, stacked=shape.stack is not None)

        with self._settings():
            if not program.ready:
                batches = without_program()
                return lambda: batches
            columns = [program.arrange(with_jax_dtype(column)) for column in rows.values()]
            if self._pinned:
                sent = [self._put(column, program.input_sharding) for column in columns]
            else:
                sent = jax.device_put(columns, program.input_sharding)
        inputs = dict(zip(rows, sent, strict=True))
        return functools.partial(self._launch, program, lambda: program.launch(inputs), without_program)

    def send_batches(self, batches: list[Tree], size: int, *, whole: bool, stacked: bool) -> Launch:
        """Sends the numeric arrays of collated batches, or of stacks of them. Other leaves stay as they are.

        Args:
            batches: Their arrays must not be written to afterwards.
            size: The number of rows in a global batch.
            whole: Whether the batches have all their rows, or only those that this process holds.
            stacked: Whether the arrays have a first axis for the steps.
        """
        with self._settings():
            arrays = list(map(with_jax_dtype, arrays_in(batches)))
            if not arrays:
                return lambda: batches
            program = self._identity_program(arrays)

            def without_program() -> list[Tree]:
                return _with_arrays(batches, self._put_arrays(arrays, size, whole, stacked))

            if program is not None and program.ready:
                return functools.partial(
                    self._launch,
                    program,
                    lambda: _with_arrays(batches, program.launch(arrays)),
                    without_program,
                )
            placed = without_program()
        if program is not None:
            self.compile(program)
        return lambda: placed

    def with_jax_dtypes(self, batches: list[Tree]) -> list[Tree]:
        """Casts the numeric arrays to the dtypes that they will have on the devices."""
        with self._settings():
            return map_arrays(with_jax_dtype, batches)

    def replicated(self, array: np.ndarray) -> jax.Array:
        """Puts a copy of `array` on each device. The array must not be written to afterwards."""
        with self._settings():
            if self._sharding is None:
                return jax.device_put(array)
            return self._put(array, layout.for_ndim(self._sharding, 0))

    def widening_program(self, rows: Rows, shape: BlockShape) -> WideningProgram:
        """Returns the program for blocks of this shape, whose columns are like those of `rows`."""

        def make() -> WideningProgram:
            with self._settings():
                schema = {name: with_jax_dtype(column[:0]).copy() for name, column in rows.items()}
            sharding = self._sharding if self._holds_devices else None  # Such a program is never compiled.
            return WideningProgram(sharding, self._platform, schema, shape)

        columns = frozenset((name, column.shape[1:], column.dtype) for name, column in rows.items())
        return self._program((columns, shape), make)

    def compile(self, program: Program) -> None:
        """Starts to compile `program` in the background, unless that has been done before."""
        if self._in_background and self._holds_devices and not program.requested:
            program.requested = True
            self._in_background(self._settings()(program.compile))

    def _identity_program(self, arrays: list[np.ndarray]) -> IdentityProgram | None:
        """Returns a program for small arrays whose shapes stay the same, or None where it would not pay."""
        if not self._plain_put or any(array.nbytes >= LARGE for array in arrays):
            return None
        signature = tuple((array.shape, array.dtype) for array in arrays)
        if signature != self._first_signatures.setdefault(len(arrays), signature):
            return None
        return self._program(signature, lambda: IdentityProgram(self._sharding, self._platform, signature))

    def _program(self, key: Hashable, make: Callable[[], P]) -> P:
        if key not in self._programs:
            shared = _program_cache((self._sharding, self._default_device, self._x64, key))
            self._programs[key] = shared.get("program") or shared.setdefault("program", make())
        return self._programs[key]

    def _launch(self, program: Program, with_program: Launch, without_program: Launch) -> list[Tree]:
        with self._settings():
            if program.ready:
                try:
                    return with_program()
                except Exception as error:
                    program.disable(error)
            return without_program()

    def _put_batches(self, batches: list[Tree], size: int, whole: bool, stacked: bool) -> list[Tree]:
        leaves, structure = jax.tree.flatten(batches)
        return jax.tree.unflatten(
            structure, self._put_arrays(list(map(with_jax_dtype, leaves)), size, whole, stacked)
        )

    def _put_arrays(self, arrays: list[np.ndarray], size: int, whole: bool, stacked: bool) -> list[jax.Array]:
        if self._plain_put:
            return jax.device_put(arrays, self._sharding)
        return [self._put_sharded(array, size, whole, stacked) for array in arrays]

    def _put_sharded(self, array: np.ndarray, size: int, whole: bool, stacked: bool) -> jax.Array:
        """Splits an array over the devices by its rows. An array that has no axis of rows is replicated."""
        step, row_axis = (array[0], 1) if stacked else (array, 0)
        if whole and step.shape[:1] != (size,):
            return self._put(array, layout.for_ndim(self._sharding, 0))
        by_row = layout.for_leaf(self._sharding, step)
        for axis in range(1, step.ndim):
            layout.check_divides(by_row, axis, step.shape[axis], f"Axis {axis} of the batch, of length")
        sharding = layout.stacked(by_row) if stacked else by_row
        if len(step) == size:
            return self._put(array, sharding)

        def piece(index: tuple[slice, ...]) -> np.ndarray:
            rows = layout.among_held(by_row, size, index[row_axis])
            return array[*index[:row_axis], rows, *index[row_axis + 1 :]]

        return self._assemble((*array.shape[:row_axis], size, *step.shape[1:]), array.dtype, sharding, piece)

    def _put(self, array: np.ndarray, sharding: Sharding) -> jax.Array:
        return self._assemble(array.shape, array.dtype, sharding, array.__getitem__)

    def _assemble(
        self, shape: tuple[int, ...], dtype: np.dtype, sharding: Sharding, piece: Callable
    ) -> jax.Array:
        """Makes a global array from the `piece` for each local device. `device_put` would run a collective."""
        if self._holds_devices and not self._pinned:
            return jax.make_array_from_callback(shape, sharding, piece)
        shards = []
        for device in sharding.addressable_devices:
            index = sharding.addressable_devices_indices_map(shape)[device]
            pinned = jax.device_put(
                piece(index), make_single_device_sharding(device, memory_kind="pinned_host")
            )
            shards.append(
                jax.device_put(pinned, make_single_device_sharding(device, memory_kind=sharding.memory_kind))
            )
        return jax.make_array_from_single_device_arrays(shape, sharding, shards, dtype=dtype)

    @contextlib.contextmanager
    def _settings(self) -> Iterator[None]:
        """JAX's settings are per thread. This applies the creator's, and suspends the caller's trace and mesh."""
        with (
            jax.core.eval_context(),
            jax.disable_jit(False),
            jax.default_device(self._default_device),
            jax.enable_x64(self._x64),
            relaxed_checks(),
            contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None),
        ):
            yield


def widen_on_host(rows: Rows, batches: int, stack: int | None = None) -> list[Tree]:
    """Widens a block of narrow rows with NumPy, and cuts it into so many batches or stacks."""
    leaves, structure = jax.tree.flatten(widen(rows))
    leading = (batches,) if stack is None else (batches, stack)
    parts = [leaf.reshape(*leading, len(leaf) // math.prod(leading), *leaf.shape[1:]) for leaf in leaves]
    return [jax.tree.unflatten(structure, batch) for batch in zip(*parts, strict=True)]


def can_pin(device: Any) -> bool:
    """Whether `device` has page-locked host memory that could help. A CPU reads host memory in place."""
    return device.platform != "cpu" and any(m.kind == "pinned_host" for m in device.addressable_memories())


def _with_arrays(batches: list[Tree], arrays: list[jax.Array]) -> list[Tree]:
    remaining = iter(arrays)
    return map_arrays(lambda _: next(remaining), batches)


@functools.lru_cache(maxsize=256)
def _program_cache(key: Hashable) -> dict[str, Any]:
    """A slot for the program with this key, which all loaders in the process share."""
    return {}
