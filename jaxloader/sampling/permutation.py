"""A keyed bijection on [0, n): a Feistel network with cycle-walking. docs/reference/order.md specifies it."""

from collections.abc import Callable

import numpy as np

from jaxloader.aliases import Array
from jaxloader.sampling.keys import GOLDEN, Words, scramble

ROUNDS = 12
_MIN_SIDE_BITS = 3  # With sides under 8, the network cannot reach all orders evenly.

_Cell = tuple[Words, Words]


def permute(values: Array, n: int, key: tuple[Words, Words], *, inverse: bool = False) -> Array:
    """Applies the permutation with `key` to `values`, which have one axis and are in [0, n).

    The key's words hold one entry, or one for each value. NumPy values give int64, and JAX values int32.
    """
    if n == 1:
        return values
    # A value is a cell in a grid of `height` rows. The width is a power of two, so it is even, which odd
    # permutations need. The grid overshoots n by less than a row, so that few values have to walk.
    bits = max(_MIN_SIDE_BITS, ((n - 1).bit_length() + 1) // 2)
    mask = np.uint32(2**bits - 1)
    height = np.uint32(max(2**_MIN_SIDE_BITS, -(-n >> bits)))
    last_row, last_column = map(np.uint32, divmod(n - 1, 2**bits))
    xp = values.__array_namespace__()
    offsets = (np.arange(ROUNDS, dtype=np.uint32) * np.uint32(GOLDEN))[:, None]
    round_keys = scramble(key[0] + offsets) ^ key[1]

    def network(cell: _Cell, keys: Words) -> _Cell:
        row, column = cell
        for number in reversed(range(ROUNDS)) if inverse else range(ROUNDS):
            if number % 2:
                shift = scramble(row ^ keys[number])
                column = (column - shift if inverse else column + shift) & mask
            else:
                shift = scramble(column ^ keys[number])
                shift -= shift // height * height  # NumPy vectorises `//` by a constant, but not `%`.
                row = row + (height - shift if inverse else shift)
                row = xp.minimum(row, row - height)  # The difference wraps to a huge word if row < height.
        return row, column

    def outside(cell: _Cell) -> Array:
        row, column = cell
        return (row > last_row) | ((row == last_row) & (column > last_column))

    start = (values >> bits).astype(np.uint32), values.astype(np.uint32) & mask
    walk = _walk_on_host if xp is np else _walk_traced
    row, column = walk(network, outside, start, round_keys)
    return (row.astype(values.dtype) << bits) | column.astype(values.dtype)


def _walk_on_host(network: Callable, outside: Callable, cell: _Cell, keys: Words) -> _Cell:
    """Applies the network repeatedly to the cells that are outside the range, until none is."""
    row, column = cell = network(cell, keys)
    left = np.flatnonzero(outside(cell))
    while left.size:
        cell = network((row[left], column[left]), keys if keys.shape[1] == 1 else keys[:, left])
        row[left], column[left] = cell
        left = left[outside(cell)]
    return row, column


def _walk_traced(network: Callable, outside: Callable, cell: _Cell, keys: Words) -> _Cell:
    """Does the same with fixed shapes. The network appears once in the program, to keep compilation short."""
    import jax
    import jax.numpy as jnp

    def advance(state: tuple[_Cell, Array]) -> tuple[_Cell, Array]:
        cell, moving = state
        cell = jax.tree.map(lambda new, old: jnp.where(moving, new, old), network(cell, keys), cell)
        return cell, outside(cell)

    # Under `shard_map` the loop's state must vary wherever the keys do, from its start.
    zero = keys[0] & 0
    cell = cell[0] + zero, cell[1] + zero
    return jax.lax.while_loop(lambda state: state[1].any(), advance, (cell, cell[0] == cell[0]))[0]
