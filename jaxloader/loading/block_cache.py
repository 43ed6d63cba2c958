"""The cache that lets an iterator under `block_shuffle` read each block of neighbouring rows only once."""

import functools
import threading
from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np

from jaxloader.datasets.base import Source, schema_of
from jaxloader.datasets.rows import Rows
from jaxloader.errors import DataError
from jaxloader.sampling.blocks import BlockOrder, Runs

_READ_ROWS = 2**13
"""How many rows are read from the source at once: enough for many parallel requests, in little memory."""
_KEPT_ROWS = 2**15
"""Threads can be a few thousand rows apart, so at least this many rows are kept, and at least two groups."""


class BlockCache:
    """Serves the rows of one source from the most recent groups of open blocks. Thread-safe."""

    def __init__(self, source: Source, columns: Sequence[str], order: BlockOrder, seed: int) -> None:
        self._source, self._columns, self._order, self._seed = source, columns, order, seed
        self._schema = schema_of(source, columns)
        n = len(source)
        shape = min(order.open_blocks, -(-n // order.block)), min(order.block, n)
        kept = max(2, _KEPT_ROWS // (shape[0] * shape[1]))
        new_group = functools.partial(_Group, self._schema, shape)
        self._group = functools.lru_cache(kept)(lambda epoch, number: new_group())
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """A copy starts empty."""
        return BlockCache, (self._source, self._columns, self._order, self._seed)

    def rows(self, indices: np.ndarray, ranks: np.ndarray) -> Rows:
        """Returns the rows at `indices`. `ranks` are their positions in the source's shuffled order."""
        n, order = len(self._source), self._order
        runs = order.runs(ranks, n, self._seed)
        epochs, (numbers, lanes) = ranks // n, np.divmod(runs.slot, order.open_blocks)
        rows = {
            name: np.empty((len(ranks), *like.shape[1:]), like.dtype) for name, like in self._schema.items()
        }
        firsts = np.flatnonzero(np.diff(epochs, prepend=-1) | np.diff(numbers, prepend=-1)).tolist()
        for part in map(slice, firsts, [*firsts[1:], None]):
            with self._lock:
                group = self._group(epochs[part.start], numbers[part.start])
            try:
                self._open(group, lanes[part], Runs(*(array[part] for array in runs)))
            except DataError:  # A bad row must fail only its own step, not every step that uses its block.
                return self._source.rows(indices, self._columns)
            for name, held in group.rows.items():
                rows[name][part] = held[lanes[part], (indices[part] - runs.first[part]) % n]
        return rows

    def _open(self, group: "_Group", lanes: np.ndarray, runs: Runs) -> None:
        """Reads the blocks in these lanes, or waits for the threads that are already reading them."""
        reading: Future[bool] = Future()
        with self._lock:
            wanted = dict(zip(lanes.tolist(), range(len(lanes)), strict=True))
            others = {group.reads[lane] for lane in wanted if lane in group.reads}
            ours = {lane: row for lane, row in wanted.items() if lane not in group.reads}
            group.reads.update(dict.fromkeys(ours, reading))
        try:
            rows, step = np.array(list(ours.values()), np.int64), max(1, _READ_ROWS // self._order.block)
            for at in range(0, len(rows), step):
                chosen = rows[at : at + step]
                self._read(group, lanes[chosen], runs.first[chosen], runs.size[chosen])
        except BaseException:
            with self._lock:
                group.reads = {lane: read for lane, read in group.reads.items() if read is not reading}
            reading.set_result(False)
            raise
        reading.set_result(True)
        if not all(read.result() for read in others):
            self._open(group, lanes, runs)

    def _read(self, group: "_Group", lanes: np.ndarray, firsts: np.ndarray, counts: np.ndarray) -> None:
        blocks, within = np.nonzero(np.arange(counts.max()) < counts[:, None])
        rows = self._source.rows((firsts[blocks] + within) % len(self._source), self._columns)
        for name, held in group.rows.items():
            held[lanes[blocks], within] = rows[name]


class _Group:
    """The blocks that are open together, as arrays `[lane, row]` with one lane for each block.

    A lane takes memory only once it has been read.
    """

    def __init__(self, schema: Rows, shape: tuple[int, int]) -> None:
        self.rows = {name: np.empty((*shape, *like.shape[1:]), like.dtype) for name, like in schema.items()}
        self.reads: dict[int, Future[bool]] = {}
        """For each lane that a thread has started to read: whether the read succeeded."""
