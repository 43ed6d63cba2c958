"""The three samplers. Each describes one endless stream of indices, of which a step is a slice."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxloader.arguments import INT32_MAX, integer, seed_value
from jaxloader.sampling.keys import Use, Words, make_key
from jaxloader.sampling.permutation import permute

MAX_SIZE = 2**62
MAX_POSITION = 2**63 - 1

Sampler = Callable[[int, int, Any, Any], Any]


class _Place(NamedTuple):
    """Stream positions divided by n: the quotient's two words, and the remainder."""

    high: Words
    low: Words
    offset: Any


def sequential_indices(n: int, batch_size: int, seed: Any, step: Any) -> Any:
    """0, 1, 2, ... wrapping at `n`. The seed plays no part.

    Like the other samplers, it gives an array of shape `step.shape + (batch_size,)`: NumPy `int64`, or JAX
    `int32` if `step` or `seed` is a JAX value, in which case it traces and needs `n < 2**31`.

    >>> sequential_indices(5, 3, seed=0, step=1).tolist()
    [3, 4, 0]
    """
    return sample("sequential", n, batch_size, seed, step)


def shuffled_indices(n: int, batch_size: int, seed: Any, step: Any) -> Any:
    """Every index below `n` once an epoch, in a new order each epoch.

    >>> sorted(shuffled_indices(5, 5, seed=0, step=7).tolist())
    [0, 1, 2, 3, 4]
    """
    return sample("shuffled", n, batch_size, seed, step)


def random_indices(n: int, batch_size: int, seed: Any, step: Any) -> Any:
    """Indices below `n`, uniform and with replacement.

    >>> random_indices(1000, 4, seed=0, step=np.arange(3)).shape
    (3, 4)
    """
    return sample("random", n, batch_size, seed, step)


SAMPLERS: dict[str, Sampler] = {
    "sequential": sequential_indices,
    "shuffled": shuffled_indices,
    "random": random_indices,
}


def shuffled_offset(n: int, seed: int, epoch: int, index: int) -> int:
    """How far into `epoch` the shuffle draws `index`."""
    key = make_key(Use.SHUFFLE, seed, *_halves(np.array([epoch])))
    return int(permute(np.array([index]), n, key, inverse=True)[0])


def sample(order: str, n: Any, batch_size: Any, seed: Any, step: Any, skip: int = 0) -> Any:
    """The sampler named `order`, with step 0 beginning `skip` positions into the stream."""
    n = integer("n", n, 1, MAX_SIZE)
    batch_size = integer("batch_size", batch_size, 1, INT32_MAX)
    traced_seed, traced_step = _is_jax(seed), _is_jax(step)
    if (traced_seed or traced_step) and n > INT32_MAX:
        raise ValueError(
            f"With a JAX step or seed, n must be below 2**31, not {n:,}. Pass both as Python or NumPy integers."
        )
    if traced_seed:
        if seed.ndim:
            raise TypeError(f"seed must be one integer, not an array of shape {seed.shape} or a PRNG key")
        seed = _checked("seed", seed, 2**32 - 1).astype(np.uint32)
    else:
        seed = seed_value(seed)
    step = _checked("step", step, MAX_POSITION // batch_size - 1)
    divide = _divide_traced if traced_step else _divide_on_host
    # In the random order each position is an epoch of its own, and takes the first index of its shuffle.
    high, low, indices = divide(step.reshape(-1, 1), batch_size, skip, 1 if order == "random" else n)
    if traced_seed and not traced_step:
        indices = seed.__array_namespace__().asarray(indices.astype(np.int32))
    if order != "sequential":
        indices = permute(
            indices, n, make_key(Use.RANDOM if order == "random" else Use.SHUFFLE, seed, high, low)
        )
    return indices.reshape(*step.shape, batch_size)


def _is_jax(value: Any) -> bool:
    jax = sys.modules.get("jax")  # Whoever holds a JAX value has imported it; nobody else should pay.
    return jax is not None and isinstance(value, jax.Array)


def _checked(name: str, value: Any, maximum: int) -> Any:
    """`value` as an array of integers in [0, maximum]. The range of a tracer cannot be checked."""
    if not _is_jax(value):
        value = np.asarray(integer(name, value, 0, maximum) if np.ndim(value) == 0 else value)
    if getattr(value.dtype, "kind", None) not in ("i", "u"):
        raise TypeError(f"{name} must hold integers, not {value.dtype}")
    if value.size and not (_is_jax(value) and isinstance(value, sys.modules["jax"].core.Tracer)):
        known = np.asarray(value)
        integer(name, known.min(), 0, maximum)
        integer(name, known.max(), 0, maximum)
    return value


def _halves(values: np.ndarray) -> tuple[Words, Words]:
    return (values >> 32).astype(np.uint32), values.astype(np.uint32)


def _divide_on_host(steps: np.ndarray, batch_size: int, skip: int, n: int) -> _Place:
    positions = (steps.astype(np.int64) * batch_size + np.arange(skip, skip + batch_size)).ravel()
    epochs = positions // n
    if epochs.size and epochs.min() == epochs.max():
        epochs = epochs[:1]  # One key then serves every row.
    return _Place(*_halves(epochs), positions - epochs * n)


def _divide_traced(steps: Any, batch_size: int, skip: int, n: int) -> _Place:
    """Divides `skip + step * batch_size + row` by n in 32-bit words, by adding up the step's bits' shares."""
    import jax
    import jax.numpy as jnp

    def add(total: _Place, part: _Place) -> _Place:
        offset = total.offset + part.offset
        spill = (offset >= n).astype(np.uint32)
        low = total.low + part.low
        carry = (low < part.low) | (low + spill < low)
        return _Place(total.high + part.high + carry, low + spill, offset - spill * np.uint32(n))

    def add_bit(bit: Any, total: _Place) -> _Place:
        is_set = ((steps >> bit.astype(steps.dtype)) & 1).astype(np.uint32)
        return add(total, _Place(*(words[bit] * is_set for words in shares)))

    def divided(position: int) -> np.ndarray:
        return np.array([*divmod(position // n % 2**64, 2**32), position % n], np.uint32)

    bits = 8 * steps.dtype.itemsize
    shares = jnp.asarray(np.stack([divided(batch_size << bit) for bit in range(bits)], axis=1))
    zero = (steps & 0).astype(np.uint32)
    first = jax.lax.fori_loop(0, bits, add_bit, _Place(*(zero + word for word in divided(skip))))
    rows = jnp.arange(batch_size, dtype=np.uint32)
    high, low, offset = add(first, _Place(np.uint32(0), rows // n, rows % n))
    return _Place(high.ravel(), low.ravel(), offset.ravel().astype(np.int32))
