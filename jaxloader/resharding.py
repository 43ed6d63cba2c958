"""Helpers for the functions of a batch, which take NumPy arrays, sharded JAX arrays and tracers alike."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxloader.aliases import Array

Function = TypeVar("Function", bound=Callable[..., Any])


def jit_if_on_devices(*static_argnums: int) -> Callable[[Function], Function]:
    """Returns a decorator that runs a function under `jax.jit` if any of its arguments holds a JAX array.

    Outside `jit`, each Python number in an operation is a transfer to the device, which `jax.transfer_guard` may
    forbid. If all arguments are NumPy arrays, the function is called directly, and its results stay on the host.
    """

    def decorate(function: Function) -> Function:
        jitted = jax.jit(function, static_argnums=static_argnums)

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            on_devices = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(args))
            return (jitted if on_devices else function)(*args)

        return cast(Function, call)

    return decorate


def with_whole_rows(array: Array, axis: int = -1) -> Array:
    """Returns `array` with its tokens, which lie along `axis`, not split over devices.

    Only explicit mesh axes need this, because JAX refuses to slice or reshape an axis that they split.
    """
    if not isinstance(array, jax.Array):
        return np.asarray(array)
    spec = list(jax.typeof(array).sharding.spec)
    if len(spec) < array.ndim or spec[axis] is None:
        return array
    spec[axis] = None
    return jax.sharding.reshard(array, _sharding(array).update(spec=PartitionSpec(*spec)))


def sharded_like(array: Array, original: Array) -> Array:
    """Returns `array` with the sharding of `original`, from which it was made by reordering or cutting the rows."""
    if not isinstance(original, jax.Array):
        return array
    sharding = jax.typeof(original).sharding
    if any(sharding.spec):
        return jax.sharding.reshard(array, _sharding(original))
    if not isinstance(original, jax.core.Tracer):
        is_named = isinstance(original.sharding, NamedSharding)
        return jax.device_put(array, original.sharding) if is_named else array
    if array.ndim < 2 or sharding.mesh.empty:
        return array
    # On automatic axes only the compiler knows the sharding. It gives both operands of a `where` the same one, as long
    # as it cannot see which is chosen. This reshaping of the original moves no entry to another device.
    other = original.reshape(len(original), array.shape[1], -1, *array.shape[2:]).swapaxes(1, 2)
    other = other.reshape(array.shape).astype(array.dtype)
    return jax.numpy.where(jax.lax.optimization_barrier(False), other, array)


def _sharding(array: Array) -> NamedSharding:
    return jax.typeof(array).sharding if isinstance(array, jax.core.Tracer) else array.sharding
