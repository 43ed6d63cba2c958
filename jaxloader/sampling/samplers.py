"""The samplers. Each defines an endless sequence of indices, and a step is a slice of it."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from jaxloader.aliases import Array
from jaxloader.arguments import INT32_MAX, integer, seed_value
from jaxloader.sampling.blocks import BlockOrder
from jaxloader.sampling.keys import Use, Words, halves, make_key, row_keys
from jaxloader.sampling.permutation import permute

MAX_SIZE = 2**62
MAX_POSITION = 2**63 - 1

Sampler = Callable[[int, int, Array, Array], Array]


class Order(Protocol):
    """How a built-in sampler arranges an epoch. Its `str` is stored in iterator state, so it must never change."""

    def index(self, offsets: Array, n: int, seed: Words | int, epoch: tuple[Words, Words]) -> Array:
        """Returns the index at each offset, in NumPy or JAX. The epoch's `halves` hold one entry, or one for each."""

    def offset(self, indices: np.ndarray, n: int, seed: int, epoch: tuple[Words, Words]) -> np.ndarray:
        """Returns the offset within the epoch at which each index is drawn: the inverse of `index`."""


@dataclass(frozen=True)
class _Permuted:
    """An order that applies the permutation keyed for `use` to each epoch, or none if `use` is None."""

    name: str
    use: Use | None

    def __str__(self) -> str:
        return self.name

    def index(self, offsets: Array, n: int, seed: Words | int, epoch: tuple[Words, Words]) -> Array:
        return offsets if self.use is None else permute(offsets, n, make_key(self.use, seed, *epoch))

    def offset(self, indices: np.ndarray, n: int, seed: int, epoch: tuple[Words, Words]) -> np.ndarray:
        if self.use is None:
            return indices
        return permute(indices, n, make_key(self.use, seed, *epoch), inverse=True)


_SEQUENTIAL = _Permuted("sequential", None)
_SHUFFLED = _Permuted("shuffled", Use.SHUFFLE)
_RANDOM = _Permuted("random", Use.RANDOM)


class _Divided(NamedTuple):
    """Positions divided by n: the quotient's two words, and the remainder."""

    high: Words
    low: Words
    offset: Array


def sequential_indices(n: int, batch_size: int, seed: Array, step: Array) -> Array:
    """The sampler that draws rows in order: 0, 1, 2, ..., starting again at `n`.

    Args:
        n: The number of rows in the dataset.
        batch_size: The number of indices for each step.
        seed: Not used. All samplers take the same arguments.
        step: A step, or an array of steps.

    Returns:
        Indices of shape `step.shape + (batch_size,)`. They are NumPy `int64`, or JAX `int32` if `step` or `seed` is
        a JAX value. The function can then be traced, and needs `n < 2**31`.

    >>> sequential_indices(5, 3, seed=0, step=1).tolist()
    [3, 4, 0]
    """
    return sample(_SEQUENTIAL, n, batch_size, seed, step)


def shuffled_indices(n: int, batch_size: int, seed: Array, step: Array) -> Array:
    """The sampler behind `shuffle=True`. It draws every row once in each epoch, in a new order each time.

    Args:
        n: The number of rows in the dataset.
        batch_size: The number of indices for each step.
        seed: An integer from 0 to 2**32 - 1, which decides the order.
        step: A step, or an array of steps.

    Returns:
        Indices of shape `step.shape + (batch_size,)`. They are NumPy `int64`, or JAX `int32` if `step` or `seed` is
        a JAX value. The function can then be traced, and needs `n < 2**31`.

    >>> sorted(shuffled_indices(5, 5, seed=0, step=7).tolist())
    [0, 1, 2, 3, 4]
    """
    return sample(_SHUFFLED, n, batch_size, seed, step)


def random_indices(n: int, batch_size: int, seed: Array, step: Array) -> Array:
    """The sampler that draws rows uniformly at random, with replacement.

    Args:
        n: The number of rows in the dataset.
        batch_size: The number of indices for each step.
        seed: An integer from 0 to 2**32 - 1, which decides the order.
        step: A step, or an array of steps.

    Returns:
        Indices of shape `step.shape + (batch_size,)`. They are NumPy `int64`, or JAX `int32` if `step` or `seed` is
        a JAX value. The function can then be traced, and needs `n < 2**31`.

    >>> random_indices(1000, 4, seed=0, step=np.arange(3)).shape
    (3, 4)
    """
    return sample(_RANDOM, n, batch_size, seed, step)


def block_shuffle(block: int = 64, open_blocks: int = 1024) -> Sampler:
    """Makes a sampler for buckets and slow disks, with which an iterator reads neighbouring rows together.

    The rows are cut into blocks, and the blocks are shuffled. Several blocks at a time then take turns to give a row,
    each in a shuffled order. Every row is drawn once in each epoch, and the blocks' borders move each epoch.

    Args:
        block: The number of neighbouring rows in a block.
        open_blocks: How many blocks take turns. More blocks mix the data better, and take more memory.

    Returns:
        A sampler to pass to `DataLoader` as `sampler=`. It takes the same arguments as `shuffled_indices`.

    >>> sorted(block_shuffle(block=2, open_blocks=2)(7, 7, seed=0, step=3).tolist())
    [0, 1, 2, 3, 4, 5, 6]
    """
    sizes = integer("block", block, 1, INT32_MAX), integer("open_blocks", open_blocks, 1, INT32_MAX)
    return _Sampler(BlockOrder(*sizes))


@dataclass(frozen=True, repr=False)
class _Sampler:
    """The sampler of an order that has settings."""

    _order: Order

    def __call__(self, n: int, batch_size: int, seed: Array, step: Array) -> Array:
        return sample(self._order, n, batch_size, seed, step)

    def __repr__(self) -> str:
        return str(self._order)


_ORDERS = ((sequential_indices, _SEQUENTIAL), (shuffled_indices, _SHUFFLED), (random_indices, _RANDOM))


def order_of(sampler: Sampler) -> Order | None:
    """Returns the order behind a built-in sampler, or None for a user's sampler."""
    if isinstance(sampler, _Sampler):
        return sampler._order
    return next((order for ours, order in _ORDERS if ours is sampler), None)


def traced_row_keys(batch_size: int, seed: int, step: Array, skip: int) -> Array:
    """Computes the `key` column of a plain dataset at a JAX `step`. Step 0 starts at position `skip`."""
    high, low, _ = _divide_traced(step.reshape(1, 1), batch_size, skip, 1)
    return row_keys(seed, (high, low))


def sample(order: Order, n: int, batch_size: int, seed: Array, step: Array, skip: int = 0) -> Array:
    """Returns the indices of `step` in this order. Step 0 starts at position `skip`."""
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
    divide = _compiled(_divide_traced, 1, 2, 3) if traced_step else _divide_on_host
    # In the random order each position is an epoch of its own, and takes the first index of its shuffle.
    high, low, indices = divide(step.reshape(-1, 1), batch_size, skip, 1 if order == _RANDOM else n)
    if traced_seed and not traced_step:
        indices = indices.astype(np.int32)
    index = _compiled(type(order).index, 0, 2) if traced_seed or traced_step else type(order).index
    return index(order, indices, n, seed if traced_seed else np.uint32(seed), (high, low)).reshape(
        *step.shape, batch_size
    )


@functools.cache
def _compiled(function: Callable[..., Array], *static: int) -> Callable[..., Array]:
    """Jits a function once. Outside `jit`, its loops would otherwise be compiled again at every call."""
    return sys.modules["jax"].jit(function, static_argnums=static)


def _is_jax(value: object) -> bool:
    jax = sys.modules.get("jax")  # A caller with a JAX value has imported JAX, and others need not.
    return jax is not None and isinstance(value, jax.Array)


def _checked(name: str, value: Array, maximum: int) -> Array:
    """Returns `value` as an array of integers in [0, maximum]. The range of a tracer cannot be checked."""
    if not _is_jax(value):
        value = np.asarray(integer(name, value, 0, maximum) if np.ndim(value) == 0 else value)
    if getattr(value.dtype, "kind", None) not in ("i", "u"):
        raise TypeError(f"{name} must hold integers, not {value.dtype}")
    if value.size and not (_is_jax(value) and isinstance(value, sys.modules["jax"].core.Tracer)):
        known = np.asarray(value)
        integer(name, known.min(), 0, maximum)
        integer(name, known.max(), 0, maximum)
    return value


def _divide_on_host(steps: np.ndarray, batch_size: int, skip: int, n: int) -> _Divided:
    positions = (steps.astype(np.int64) * batch_size + np.arange(skip, skip + batch_size)).ravel()
    epochs = positions // n
    if epochs.size and epochs.min() == epochs.max():
        epochs = epochs[:1]  # One key then serves every row.
    return _Divided(*halves(epochs), positions - epochs * n)


def _divide_traced(steps: Array, batch_size: int, skip: int, n: int) -> _Divided:
    """Divides `skip + step * batch_size + row` by n in 32-bit words, by summing a part for each bit of `step`."""
    import jax
    import jax.numpy as jnp

    def add(total: _Divided, part: _Divided) -> _Divided:
        offset = total.offset + part.offset
        spill = (offset >= n).astype(np.uint32)
        low = total.low + part.low
        carry = (low < part.low) | (low + spill < low)
        return _Divided(total.high + part.high + carry, low + spill, offset - spill * np.uint32(n))

    def add_bit(bit: Array, total: _Divided) -> _Divided:
        is_set = ((steps >> bit.astype(steps.dtype)) & 1).astype(np.uint32)
        return add(total, _Divided(*(words[bit] * is_set for words in shares)))

    def divided(position: int) -> np.ndarray:
        return np.array([*divmod(position // n % 2**64, 2**32), position % n], np.uint32)

    bits = 8 * steps.dtype.itemsize
    shares = jnp.asarray(np.stack([divided(batch_size << bit) for bit in range(bits)], axis=1))
    zero = (steps & 0).astype(np.uint32)
    first = jax.lax.fori_loop(0, bits, add_bit, _Divided(*(zero + word for word in divided(skip))))
    rows = jnp.arange(batch_size, dtype=np.uint32)
    high, low, offset = add(first, _Divided(np.uint32(0), rows // n, rows % n))
    return _Divided(high.ravel(), low.ravel(), offset.ravel().astype(np.int32))
