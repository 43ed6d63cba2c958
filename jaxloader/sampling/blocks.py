"""The block shuffle: which block, and which row of that block, comes at each offset of an epoch."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxloader.aliases import Array
from jaxloader.sampling.keys import Use, Words, halves, hash_words, make_key
from jaxloader.sampling.permutation import permute


class Runs(NamedTuple):
    """The block of each of some rows: its slot, and its `size` indices from `first`, which wrap around at `n`."""

    slot: np.ndarray
    first: np.ndarray
    size: np.ndarray


@dataclass(frozen=True)
class BlockOrder:
    """Shuffles blocks of `block` neighbouring rows, and interleaves `open_blocks` of them at a time.

    A block's *slot* is its place in the epoch's order of blocks. The rows left over after the whole blocks
    make one short block, in the last slot. docs/reference/order.md specifies all of it.
    """

    block: int
    open_blocks: int

    def __str__(self) -> str:
        return f"block_shuffle(block={self.block}, open_blocks={self.open_blocks})"

    def index(self, offsets: Array, n: int, seed: Words | int, epoch: tuple[Words, Words]) -> Array:
        xp, (whole, rest) = offsets.__array_namespace__(), divmod(n, self.block)
        slots, turns = self._slots(offsets, n)
        key = self._row_key(slots, seed, epoch)
        # Each permutation gets values within its range, so that its walk ends.
        rows = permute(turns, self.block, key) if whole else turns
        if rest:
            rows = xp.where(slots == whole, permute(xp.minimum(turns, rest - 1), rest, key), rows)
        return _wrapped(self._first(slots, n, seed, epoch), rows, n)

    def offset(self, indices: np.ndarray, n: int, seed: int, epoch: tuple[Words, Words]) -> np.ndarray:
        whole, rest = divmod(n, self.block)
        shift = _shift(np.zeros(len(epoch[0]), np.int64), n, seed, epoch)
        slots, rows = np.divmod((indices - shift) % n, self.block)
        is_short, turns = slots == whole, rows
        if whole:
            key = make_key(Use.BLOCKS, seed, *epoch)
            slots = np.where(is_short, whole, permute(np.minimum(slots, whole - 1), whole, key, inverse=True))
            turns = permute(rows, self.block, self._row_key(slots, seed, epoch), inverse=True)
        if rest:
            key = self._row_key(slots, seed, epoch)
            turns = np.where(is_short, permute(np.minimum(rows, rest - 1), rest, key, inverse=True), turns)
        lane = slots % self.open_blocks
        lanes = np.minimum(self.open_blocks, whole - (slots - lane))
        short_turns = np.where(lanes < self.open_blocks, np.minimum(turns, rest), 0)
        return (slots - lane) * self.block + turns * lanes + short_turns + lane

    def runs(self, ranks: np.ndarray, n: int, seed: int) -> Runs:
        """Returns the blocks that hold the rows of these ranks."""
        epochs, offsets = np.divmod(ranks, n)
        slots, _ = self._slots(offsets, n)
        counts = np.where(slots == n // self.block, n % self.block, self.block)
        return Runs(slots, self._first(slots, n, seed, halves(epochs)), counts)

    def _slots(self, offsets: Array, n: int) -> tuple[Array, Array]:
        """Returns the slot of the block at each offset, and how many rows that block has given before."""
        xp, (whole, rest) = offsets.__array_namespace__(), divmod(n, self.block)
        lanes = whole % self.open_blocks  # The whole blocks of the last group.
        rounds, lane = divmod(offsets, self.open_blocks)
        group, turn = divmod(rounds, self.block)
        # In the last group the short block takes turns too, until it runs out.
        late = offsets - (whole - lanes) * self.block
        with_short = late < rest * (lanes + 1)
        late_turn, late_lane = divmod(
            xp.where(with_short, late, late - rest), xp.where(with_short, lanes + 1, max(lanes, 1))
        )
        return (
            xp.where(late < 0, group * self.open_blocks + lane, whole - lanes + late_lane),
            xp.where(late < 0, turn, late_turn),
        )

    def _first(self, slots: Array, n: int, seed: Words | int, epoch: tuple[Words, Words]) -> Array:
        """Returns the first index of the block in each slot."""
        xp, whole, numbers = slots.__array_namespace__(), n // self.block, slots
        if whole:
            shuffled = permute(xp.minimum(slots, whole - 1), whole, make_key(Use.BLOCKS, seed, *epoch))
            numbers = xp.where(slots == whole, whole, shuffled)
        return _wrapped(numbers * self.block, _shift(slots[: len(epoch[0])] * 0, n, seed, epoch), n)

    @staticmethod
    def _row_key(slots: Array, seed: Words | int, epoch: tuple[Words, Words]) -> tuple[Words, Words]:
        first, second = make_key(Use.BLOCK_ROWS, seed, *epoch)
        return hash_words(first, *halves(slots)), hash_words(second, *halves(slots))


def _shift(zeros: Array, n: int, seed: Words | int, epoch: tuple[Words, Words]) -> Array:
    """Returns the index at which an epoch's first block starts."""
    return permute(zeros, n, make_key(Use.BORDERS, seed, *epoch))


def _wrapped(a: Array, b: Array, n: int) -> Array:
    """Computes `(a + b) % n` for values below `n`, without any sum that could overflow."""
    total = a - (n - b)
    return total.__array_namespace__().where(total < 0, total + n, total)
