"""Resharding for functions that work along a row whose tokens are split over devices. NumPy arrays pass through."""

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxloader.aliases import Array


def with_whole_rows(array: Array) -> Array:
    """Reshards `array` so that its last axis is not split over devices.

    Only explicit mesh axes need this, since they refuse to slice or reshape a split axis.
    """
    if not isinstance(array, jax.Array):
        return np.asarray(array)
    spec = jax.typeof(array).sharding.spec
    if len(spec) < array.ndim or spec[-1] is None:
        return array
    return jax.sharding.reshard(array, _sharding(array).update(spec=PartitionSpec(*spec[:-1], None)))


def sharded_like(array: Array, model: Array) -> Array:
    """Gives `array` the sharding of `model`. The two have the same size, but `array` may have shorter rows."""
    if not isinstance(model, jax.Array):
        return array
    if any(jax.typeof(model).sharding.spec):
        return jax.sharding.reshard(array, _sharding(model))
    if not isinstance(model, jax.core.Tracer):
        return jax.device_put(array, model.sharding) if isinstance(model.sharding, NamedSharding) else array
    if array.ndim != 2 or jax.typeof(model).sharding.mesh.empty:
        return array
    # On automatic axes only the compiler knows the sharding, and it passes that on through a choice between two
    # arrays, unless it can see which is chosen. This reshaping of the model moves no entry to another device.
    other = model.reshape(len(model), array.shape[-1], -1).mT.reshape(array.shape).astype(array.dtype)
    return jax.numpy.where(jax.lax.optimization_barrier(False), other, array)


def _sharding(array: Array) -> NamedSharding:
    return jax.typeof(array).sharding if isinstance(array, jax.core.Tracer) else array.sharding
