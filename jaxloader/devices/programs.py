"""The compiled programs that finish batches on the devices.

A background thread may compile a program and transfer its inputs, but only the thread that calls `next` launches it.
JAX requires programs to be launched in one order on every device, and loading a CUDA module while another thread's
NCCL kernel runs can hang. No program here has a collective, so processes do not have to launch them together.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxloader.aliases import Array, Tree
from jaxloader.datasets.rows import Rows, widen
from jaxloader.devices import layout
from jaxloader.devices.buffers import ALIGNMENT, aligned_empty
from jaxloader.gil import short_switch_interval
from jaxloader.terminal import warn

Signature = tuple[tuple[tuple[int, ...], np.dtype], ...]
"""The shape and dtype of each array in a list."""

# Spreading such a simple kernel over threads costs more than it gains, and takes cores from the reading thread.
_CPU_OPTIONS: Any = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


class BlockShape(NamedTuple):
    """How the rows of a block are cut into batches."""

    size: int
    """The number of rows in each step's global batch."""
    batches: int
    """The number of batches, or of stacks."""
    stack: int | None
    """The number of steps in a stack, or None if the batches are not stacked."""

    @property
    def steps(self) -> int:
        return self.batches * (self.stack or 1)


class Program(abc.ABC):
    """A function that is compiled ahead of time. Until it is `ready`, its work is done without it."""

    def __init__(self, platform: str) -> None:
        self._options = _CPU_OPTIONS if platform == "cpu" else None
        self.requested = self.ready = False

    @abc.abstractmethod
    def trace(self) -> jax.stages.Traced:
        """Traces the function for the shapes and shardings of its inputs."""

    def compile(self) -> None:
        """Compiles the program without running it."""
        try:
            with short_switch_interval():  # Tracing is pure Python.
                lowered = self.trace().lower()
            self._executable = lowered.compile(self._options)
            self.ready = True
        except Exception as error:
            self.disable(error)

    def disable(self, error: Exception) -> None:
        """Stops using a program that cannot be compiled or launched."""
        self.ready = False
        warn(
            "The program that prepares batches on the devices failed, so the host will go on preparing them. The "
            f"batches are the same, but loading is slower. The error was {type(error).__name__}: {error!s:.300}"
        )


class IdentityProgram(Program):
    """Returns its arguments. Calling it transfers many small arrays at a fraction of the cost of `device_put`."""

    def __init__(self, sharding: Sharding | None, platform: str, signature: Signature) -> None:
        super().__init__(platform)
        self._sharding, self._signature = sharding, signature

    def trace(self) -> jax.stages.Traced:
        placement: Any = {} if self._sharding is None else {"out_shardings": self._sharding}
        # Without donation it would copy the arrays again.
        identity = jax.jit(list, donate_argnums=0, **placement)
        return identity.trace([jax.ShapeDtypeStruct(*array) for array in self._signature])

    def launch(self, arrays: list[np.ndarray]) -> list[jax.Array]:
        return self._executable(arrays)


class WideningProgram(Program):
    """Turns a block of narrow rows, which is sent in one transfer for each column, into batches or stacks.

    Each device receives complete rows, even if their tokens are sharded, as `[1, batches, rows, ...]`.
    """

    def __init__(self, sharding: Any, platform: str, schema: Rows, shape: BlockShape) -> None:
        super().__init__(platform)
        self._sharding, self._schema, self._shape = sharding, schema, shape
        self.input_sharding = sharding and layout.for_ndim(sharding, 0)
        self._device_rows = [slice(0, shape.size)]
        if sharding is not None and sharding.num_devices > 1:
            held = layout.for_ndim(sharding, 1).addressable_devices_indices_map((shape.size,))
            devices = [device for device in sharding.mesh.devices.flat if device in held]
            self._device_rows = [
                layout.among_held(sharding, shape.size, held[device][0]) for device in devices
            ]
            # Where the mesh spans processes, the program runs on a mesh of only this process's devices.
            mesh = sharding.mesh if sharding.is_fully_addressable else Mesh(devices, ("local",))
            self.input_sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))

    def arrange(self, column: np.ndarray) -> np.ndarray:
        """Rearranges a column as `[devices, batches, rows, ...]`, with each device's part contiguous."""
        shape, tail = self._shape, column.shape[1:]
        if len(self._device_rows) == 1:
            return column.reshape(1, shape.batches, -1, *tail)
        pieces = [column.reshape(shape.steps, -1, *tail)[:, rows] for rows in self._device_rows]
        count = pieces[0].size
        padded = aligned_empty((len(pieces), count + -count % ALIGNMENT), column.dtype)
        arranged = np.stack(pieces, out=padded[:, :count].reshape(len(pieces), *pieces[0].shape))
        return arranged.reshape(len(pieces), shape.batches, -1, *tail)

    def trace(self) -> jax.stages.Traced:
        shape, inputs, rows = self._shape, self.input_sharding, self._device_rows[0]
        leading = len(self._device_rows), shape.batches, (shape.stack or 1) * (rows.stop - rows.start)
        columns = {
            name: jax.ShapeDtypeStruct((*leading, *column.shape[1:]), column.dtype, sharding=inputs)
            for name, column in self._schema.items()
        }
        # Given each batch's number as an argument, XLA compiles one kernel for all batches instead of one for each.
        numbers = [np.int32(number) for number in range(shape.batches)]
        self._numbers = jax.device_put(numbers, inputs and layout.for_ndim(inputs, 0))
        if self._sharding is not None and self._sharding.num_devices > 1:
            return self._on_several_devices().trace(columns, self._numbers)

        def widen_all(rows: Rows, numbers: list[jax.Array]) -> list[Tree]:
            return [_widen_one(rows, number, shape.stack) for number in numbers]

        placement: Any = {} if self._sharding is None else {"out_shardings": self._sharding}
        return jax.jit(widen_all, **placement).trace(columns, self._numbers)

    def launch(self, columns: dict[str, Array]) -> list[Tree]:
        batches = self._executable(columns, self._numbers)
        if self._sharding is None or self._sharding.is_fully_addressable:
            return batches
        return [jax.tree.map(self._as_global, batch, self._empty, self._outputs) for batch in batches]

    def _on_several_devices(self) -> Any:
        sharding, mesh, shape = self._sharding, self.input_sharding.mesh, self._shape
        self._empty = widen(self._schema)
        unstacked = jax.tree.map(lambda leaf: layout.for_leaf(sharding, leaf), self._empty)
        with_stack_axis: Callable = layout.stacked if shape.stack else lambda sharding: sharding
        self._outputs = outputs = jax.tree.map(with_stack_axis, unstacked)
        if not sharding.is_fully_addressable:
            local = NamedSharding(mesh, self.input_sharding.spec, memory_kind=sharding.memory_kind)
            outputs = jax.tree.map(lambda _: with_stack_axis(local), outputs)

        @jax.jit
        def own_part(rows: Rows, number: jax.Array) -> Tree:
            own_tokens = functools.partial(_own_tokens, mesh, 2 if shape.stack else 1)
            return jax.tree.map(own_tokens, _widen_one(rows, number, shape.stack), unstacked)

        widen_all = jax.shard_map(
            lambda rows, numbers: [own_part(rows, number) for number in numbers],
            mesh=mesh,
            in_specs=(self.input_sharding.spec, PartitionSpec()),
            out_specs=[jax.tree.map(lambda leaf: leaf.spec, outputs)] * shape.batches,
            check_vma=False,
        )
        return jax.jit(widen_all, out_shardings=[outputs] * shape.batches)

    def _as_global(self, local: jax.Array, like: np.ndarray, sharding: Sharding) -> jax.Array:
        """Presents an array on this process's devices as its part of the global array. Nothing is copied."""
        stack, size = self._shape.stack, self._shape.size
        shape = (*([stack] if stack else []), size, *like.shape[1:])
        return jax.make_array_from_single_device_arrays(
            shape, sharding, [s.data for s in local.addressable_shards]
        )


@functools.partial(jax.jit, static_argnums=2)
def _widen_one(rows: Rows, number: jax.Array, stack: int | None) -> Tree:
    """Widens the batch or stack with this `number`, from one device's part of a block."""
    take = functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    batch = widen({name: take(column[0], number) for name, column in rows.items()})
    return (
        batch if stack is None else jax.tree.map(lambda leaf: leaf.reshape(stack, -1, *leaf.shape[1:]), batch)
    )


def _own_tokens(mesh: Mesh, axis: int, leaf: jax.Array, sharding: Any) -> jax.Array:
    """Cuts this device's tokens out of whole rows. Segments are counted from a row's start, so it needed them all."""
    if (parts := layout.parts(sharding, 1)) == 1:
        return leaf
    indices = sharding.addressable_devices_indices_map((layout.parts(sharding, 0), leaf.shape[axis]))
    firsts = jax.numpy.array([indices[device][1].start for device in mesh.devices.flat], np.int32)
    first = firsts[jax.lax.axis_index(mesh.axis_names)]
    return jax.lax.dynamic_slice_in_dim(leaf, first, leaf.shape[axis] // parts, axis)
