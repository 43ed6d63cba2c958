"""Helpers for ragged data: runs of unequal lengths, each given by its start and its length.

Each function takes a fixed number of array operations, however many runs there are.
"""

from itertools import pairwise

import numpy as np

from jaxloader.storage.concatenated import ConcatenatedArray
from jaxloader.storage.files import Extent, MemoryFile

_WIDTHS = np.array([1, 16, 128])  # Few, because each width costs several calls that release the GIL.


def ranges(starts: np.ndarray | int, lengths: np.ndarray) -> np.ndarray:
    """Concatenates `arange(start, start + length)` for each pair.

    >>> ranges(np.array([10, 20]), np.array([3, 2])).tolist()
    [10, 11, 12, 20, 21]
    """
    numbers = np.repeat(starts - offsets(lengths), lengths)
    numbers += np.arange(len(numbers))
    return numbers


def offsets(lengths: np.ndarray) -> np.ndarray:
    """Returns where each run starts if runs of these lengths are concatenated."""
    return lengths.cumsum(dtype=np.int64) - lengths


def bounds_of(lengths: np.ndarray | list[int]) -> np.ndarray:
    """Returns 0, followed by where each run ends if runs of these lengths are concatenated."""
    bounds = np.zeros(len(lengths) + 1, np.int64)
    bounds[1:] = lengths
    return bounds.cumsum(out=bounds)


def memory_extent(array: np.ndarray) -> Extent:
    """Wraps a contiguous array so that it can be read like part of a file."""
    return Extent(MemoryFile(array), 0, len(array), array.dtype)


def fetch_if_remote(
    array: ConcatenatedArray, starts: np.ndarray, lengths: np.ndarray
) -> tuple[ConcatenatedArray, np.ndarray]:
    """Returns a local array that holds these runs, and their starts in it. Remote runs are fetched together."""
    if not (array.remote and len(starts)):
        return array, starts
    numbers, places = array.fetch(starts, starts + lengths)
    return ConcatenatedArray([memory_extent(numbers)]), places


def copy_runs(
    array: ConcatenatedArray, starts: np.ndarray, lengths: np.ndarray, target: np.ndarray, places: np.ndarray
) -> None:
    """Copies each run of `array` to its offset in `places` within the contiguous `target`, seen as flat.

    NumPy copies only windows of one width at a time. So a run is covered with the widest windows that fit in
    it, the last of which overlaps the one before, and nothing outside a run is read or written.
    """
    kinds = _WIDTHS.searchsorted(lengths, "right").astype(np.uint8)
    order = kinds.argsort(kind="stable")[len(kinds) - np.count_nonzero(kinds) :]
    kinds, lengths = kinds[order] - 1, lengths[order]
    widths = _WIDTHS[kinds]
    counts = (lengths + widths - 1) // widths
    bounds = bounds_of(counts)
    steps = np.repeat(widths, counts) * ranges(0, counts)
    steps[bounds[1:] - 1] = lengths - widths
    sources, places = np.repeat(starts[order], counts) + steps, np.repeat(places[order], counts) + steps
    cuts = bounds[kinds.searchsorted(np.arange(len(_WIDTHS) + 1))].tolist()
    for width, (low, high) in zip(_WIDTHS.tolist(), pairwise(cuts), strict=True):
        if low < high:
            whole = np.dtype(f"V{width * target.itemsize}")
            slots = np.ndarray((target.size - width + 1,), whole, target, strides=(target.itemsize,))
            found = array.windows(sources[low:high], width).astype(target.dtype, copy=False)
            slots[places[low:high]] = found.view(whole)[:, 0]


def read_runs(array: ConcatenatedArray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Reads these runs, and returns them concatenated."""
    result = np.empty(int(lengths.sum()), array.dtype)
    copy_runs(*fetch_if_remote(array, starts, lengths), lengths, result, offsets(lengths))
    return result


def rows_with_runs(
    array: ConcatenatedArray,
    starts: np.ndarray,
    lengths: np.ndarray,
    places: np.ndarray,
    shape: tuple[int, int],
) -> np.ndarray:
    """Returns new rows with each run of a local `array` at its flat offset. Values between runs are arbitrary."""
    count, width = shape
    if array.length < width:
        result = np.zeros(shape, array.dtype)
    else:
        # Each row starts as the window around its middle run. That run is most of the row, and is copied only once.
        rows = places // width
        columns = places - rows * width
        origins, firsts = starts - columns, np.zeros(count, np.int64)
        middle = (columns <= width // 2) & (width // 2 < columns + lengths)
        middle &= (origins >= 0) & (origins <= array.length - width)
        firsts[rows[middle]] = origins[middle]
        result, lengths = array.windows(firsts, width), lengths * ~middle
    copy_runs(array, starts, lengths, result, places)
    return result
