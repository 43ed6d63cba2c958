"""Decides which source of a mixture fills each position, with a tree of Bresenham splits.

docs/reference/order.md specifies the arithmetic. Fractions of a row are integers in units of 2**-64.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from itertools import accumulate
from typing import NamedTuple

import numpy as np

Shares = Mapping[str, Fraction]
"""The share of the rows for each source that has a weight. They are positive and add up to 1."""

ONE_ROW = 2**64


class Split(NamedTuple):
    """A node of the tree. A leaf is the name of a source.

    Of its first `p` positions, `(p * slope + offset) // ONE_ROW` go to the left, clamped to `[0, p]`.
    """

    slope: int
    offset: int
    left: Split | str
    right: Split | str
    middle: str
    """The first name on the right side."""


def build_tree(shares: Shares, debts: Mapping[str, int] | None = None) -> Split | str:
    """Builds the balanced tree over the sources, in order of name.

    `debts` holds the rows that each source is owed by earlier stages. Each split pays them back first.
    """
    names = sorted(shares)
    # Sums of integers are many times faster than sums of fractions, and a run may have thousands of stages.
    scale = math.lcm(*(share.denominator for share in shares.values()))
    weights = [0, *accumulate(shares[name].numerator * (scale // shares[name].denominator) for name in names)]
    owed = [0, *accumulate((debts or {}).get(name, 0) for name in names)]

    def build(start: int, stop: int) -> Split | str:
        if stop - start == 1:
            return names[start]
        middle = (start + stop) // 2
        slope = (weights[middle] - weights[start]) * ONE_ROW // (weights[stop] - weights[start])
        # A split cannot change what its two sides are owed together, so it spreads that evenly.
        lead = owed[middle] - owed[start] - (owed[stop] - owed[start]) * (middle - start) // (stop - start)
        return Split(slope, ONE_ROW // 2 + lead, build(start, middle), build(middle, stop), names[middle])

    return build(0, len(names))


def count(tree: Split | str, length: int) -> dict[str, int]:
    """Counts how many of the first `length` positions each source fills."""
    if isinstance(tree, str):
        return {tree: length}
    left = min(max((length * tree.slope + tree.offset) // ONE_ROW, 0), length)
    return count(tree.left, left) | count(tree.right, length - left)


def assign(
    tree: Split | str, positions: np.ndarray, slots: np.ndarray
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yields, for each source among `positions`, its name, its ranks there, and their entries of `slots`."""
    if not positions.size:
        return
    if isinstance(tree, str):
        yield tree, positions, slots
        return
    lead, offset = divmod(tree.offset, ONE_ROW)
    before, fraction = _multiply_add(positions, tree.slope, offset)
    goes_left = fraction > ONE_ROW - 1 - tree.slope  # One more position would overflow into the count.
    if lead:  # Only then can the count leave [0, p]. The bounds are moved so that no sum overflows.
        after = np.clip(before + goes_left, -lead, positions + 1 - lead) + lead
        before = np.clip(before, -lead, positions - lead) + lead
        goes_left = after > before
    left, right = np.flatnonzero(goes_left), np.flatnonzero(~goes_left)
    yield from assign(tree.left, before[left], slots[left])
    yield from assign(tree.right, (positions - before)[right], slots[right])


def position_of(tree: Split | str, name: str, rank: int) -> int:
    """Finds the position at which a source gives its row number `rank`, which it must reach."""
    if isinstance(tree, str):
        return rank
    if name < tree.middle:
        side, slope, offset = tree.left, tree.slope, tree.offset
    else:  # The right side's count follows the same formula with these values.
        side, slope, offset = tree.right, ONE_ROW - tree.slope, ONE_ROW - 1 - tree.offset
    rank = position_of(side, name, rank)
    return max(rank, ((rank + 1) * ONE_ROW - offset - 1) // slope) if slope else rank


def _multiply_add(positions: np.ndarray, slope: int, offset: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the high and low 64 bits of `positions * slope + offset`, which no NumPy integer can hold."""
    p, word = positions.view(np.uint64), 2**32 - 1
    p_high, p_low, (s_high, s_low) = p >> 32, p & word, divmod(slope, 2**32)
    first = p_high * s_low + ((p_low * s_low + (offset & word)) >> 32) + (offset >> 32)
    second = p_low * s_high + (first & word)
    high = p_high * s_high + (first >> 32) + (second >> 32)
    return high.view(np.int64), p * np.uint64(slope) + np.uint64(offset)
