"""Runs of unequal lengths, copied with a few array operations however many there are."""

from itertools import pairwise

import numpy as np

from jaxloader.storage.extent import Extent
from jaxloader.storage.files import MemoryFile
from jaxloader.storage.joined import JoinedArray

_WIDTHS = np.array([1, 16, 128])  # Few, since each costs some calls that hand over the GIL.


def ranges(starts: np.ndarray | int, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` for each pair, end to end.

    >>> ranges(np.array([10, 20]), np.array([3, 2])).tolist()
    [10, 11, 12, 20, 21]
    """
    numbers = np.repeat(starts - offsets(lengths), lengths)
    numbers += np.arange(len(numbers))
    return numbers


def offsets(lengths: np.ndarray) -> np.ndarray:
    """Where each of these lengths begins, if they are laid end to end."""
    return lengths.cumsum(dtype=np.int64) - lengths


def bounds_of(lengths: np.ndarray | list[int]) -> np.ndarray:
    """0, and where each of these lengths ends."""
    bounds = np.zeros(len(lengths) + 1, np.int64)
    bounds[1:] = lengths
    return bounds.cumsum(out=bounds)


def memory_extent(array: np.ndarray) -> Extent:
    """A contiguous array, as if it lay in a file."""
    return Extent(MemoryFile(array), 0, len(array), array.dtype)


def fetch_if_remote(
    array: JoinedArray, starts: np.ndarray, lengths: np.ndarray
) -> tuple[JoinedArray, np.ndarray]:
    """A local array that holds these runs, and where each begins in it. Remote ones are fetched at once."""
    if not (array.remote and len(starts)):
        return array, starts
    numbers, places = array.fetch(starts, starts + lengths)
    return JoinedArray([memory_extent(numbers)]), places


def copy_runs(
    array: JoinedArray, starts: np.ndarray, lengths: np.ndarray, target: np.ndarray, places: np.ndarray
) -> None:
    """Copies each run to its flat place in the contiguous `target`.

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


def read_runs(array: JoinedArray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The numbers of these runs, one run after another."""
    result = np.empty(int(lengths.sum()), array.dtype)
    copy_runs(*fetch_if_remote(array, starts, lengths), lengths, result, offsets(lengths))
    return result


def rows_with_runs(
    array: JoinedArray, starts: np.ndarray, lengths: np.ndarray, places: np.ndarray, shape: tuple[int, int]
) -> np.ndarray:
    """Fresh rows with each run of a local `array` at its flat place. What lies between the runs means nothing."""
    count, width = shape
    if array.length < width:
        result = np.zeros(shape, array.dtype)
    else:
        # A row begins as the window round the run in its middle, which is most of it and is so copied only once.
        rows = places // width
        columns = places - rows * width
        origins, firsts = starts - columns, np.zeros(count, np.int64)
        middle = (columns <= width // 2) & (width // 2 < columns + lengths)
        middle &= (origins >= 0) & (origins <= array.length - width)
        firsts[rows[middle]] = origins[middle]
        result, lengths = array.windows(firsts, width), lengths * ~middle
    copy_runs(array, starts, lengths, result, places)
    return result
