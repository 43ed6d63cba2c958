"""Packs several examples into each row, by best-fit decreasing.

Which examples share a row is a released format, which docs/reference/order.md specifies.
"""

from __future__ import annotations

import bisect
import dataclasses
import hashlib
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from jaxloader.corpus.ragged import bounds_of, fetch_if_remote, ranges, rows_with_runs
from jaxloader.corpus.store import Selection
from jaxloader.datasets.base import Fingerprint, RowTokens, source_of
from jaxloader.datasets.example_base import FineTuningDataset
from jaxloader.datasets.examples import (
    SCAN_TOKENS,
    Examples,
    Stats,
    checked_ids,
    input_counts,
    label_columns,
    tokens_per_row,
)
from jaxloader.datasets.rows import Rows, add_prefix, bits_at, widen
from jaxloader.spans import Span


class PackedDataset(FineTuningDataset):
    """The dataset that `pack` returns."""


def pack(dataset: FineTuningDataset) -> PackedDataset:
    """Packs the examples of a fine-tuning dataset into fewer, fuller rows of the same length.

    Each example appears once and whole, with the same inputs, labels and columns. Give the model `batch.positions`
    and `attention_mask(batch)`, so that the examples in a row do not attend to each other.

    Args:
        dataset: An `AlpacaDataset`, `ChatDataset`, `PreferenceDataset` or `ExampleDataset`, or the result of
            `concat`. Pairs are packed by their longer side, and segment `k` of both sides is the same pair.

    Returns:
        A dataset whose rows have `segment_ids` and `positions`.

    >>> from jaxloader import ExampleDataset
    >>> records = [{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5, 6, 7]}]
    >>> row = pack(ExampleDataset(records, context_len=6))[0]
    >>> row.inputs.tolist(), row.segment_ids.tolist(), row.positions.tolist()
    ([4, 5, 6, 1, 2, 0], [1, 1, 1, 2, 2, 0], [0, 1, 2, 0, 1, 0])
    """
    if isinstance(dataset, PackedDataset):
        return dataset
    if not (isinstance(dataset, FineTuningDataset) and isinstance(examples := source_of(dataset), Examples)):
        raise TypeError(
            f"pack takes an AlpacaDataset, ChatDataset, PreferenceDataset or ExampleDataset, not "
            f"{type(dataset).__name__}. Wrap a corpus or tokenized records in ExampleDataset. The rows of a "
            "TokenDataset are already full."
        )
    if examples.kind == "prompts":
        raise TypeError("Prompts cannot be packed, because generation continues from the end of each row.")
    width = examples.context_len
    dtype = np.uint16 if width + 1 < 2**16 else np.int32  # A corpus may have 100M documents.
    lengths = _space_needed(
        examples, reduce(np.maximum, (np.diff(s.bounds).astype(dtype) for s in examples.sides))
    )
    order, bounds = _arrange(lengths, width)
    segments = np.diff(bounds)
    if not lengths.all():  # Any number of examples without inputs fit in a row, and they make no segment.
        segments = np.add.reduceat(lengths[order] > 0, bounds[:-1], dtype=np.int32)
    return PackedDataset(PackedRows(examples, order, bounds, int(segments.max(initial=1))))


def _space_needed(examples: Examples, sizes: np.ndarray) -> np.ndarray:
    """Returns how many positions examples with these numbers of ids take.

    An empty side of a pair takes one, so that both sides have the same segments.
    """
    minimum = 1 if len(examples.sides) == 2 else 0
    return np.maximum(sizes, minimum + 1) - 1


# Which examples share a row


def _arrange(lengths: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the examples' indices, row after row, and where each row begins and ends among them."""
    rows = _best_fit(np.sort(lengths)[::-1], width)
    bounds, by_row = bounds_of(np.bincount(rows)), _stable_argsort(rows)
    del rows  # Memory use peaks in the next line.
    return _stable_argsort(width - lengths)[by_row], bounds


def _stable_argsort(keys: np.ndarray) -> np.ndarray:
    """Sorts each key together with its index, which is faster than `argsort` once they outgrow the CPU's caches."""
    both = keys.astype(np.uint64)
    both <<= np.uint64(32)
    both |= np.arange(len(keys), dtype=np.uint32)
    both.sort()
    return both.astype(np.uint32)


def _best_fit(lengths: np.ndarray, width: int) -> np.ndarray:
    """Returns a row for each of the descending `lengths`: the row with the least room that holds it.

    Among rows with equal room, it takes the one that has had that room longest. A row that takes one example is
    also the best fit for the next of the same length, until it is too full. So examples are placed in runs.
    """
    waiting: dict[int, array[int]] = {}  # The rows with each amount of room, oldest first.
    rooms: list[int] = []  # The keys of `waiting`, ascending.
    row_count = 0
    visited = array("I")
    visits = []  # A count of rows in `visited`, and how many examples each of them takes.
    for length, left in _runs_of_equal(lengths):
        while left:
            at = bisect.bisect_left(rooms, length)
            room = rooms[at] if at < len(rooms) else width
            each = min(left, room // length) if length else left
            if at < len(rooms):
                queue = waiting[room]
                rows = queue[: left // each]
                del queue[: len(rows)]
                if not queue:
                    del waiting[room], rooms[at]
            else:
                rows = array("I", range(row_count, row_count + left // each))
                row_count += len(rows)
            visited += rows
            visits.append((len(rows), each))
            left -= len(rows) * each
            room -= length * each
            if room not in waiting:
                bisect.insort(rooms, room)
            waiting.setdefault(room, array("I")).extend(rows)

    counts, takes = np.array(visits, np.int64).reshape(-1, 2).T
    return np.repeat(np.frombuffer(visited, np.uint32), np.repeat(takes, counts))


def _runs_of_equal(lengths: np.ndarray) -> list[tuple[int, int]]:
    """Returns each run of equal lengths, as the length and its count."""
    if not len(lengths):
        return []
    bounds = np.concatenate([[0], np.flatnonzero(lengths[1:] != lengths[:-1]) + 1, [len(lengths)]])
    return list(zip(lengths[bounds[:-1]].tolist(), np.diff(bounds).tolist(), strict=True))


# Reading packed rows


class _Layout(NamedTuple):
    """Where each example lies in some packed rows."""

    rows: np.ndarray
    segments: np.ndarray
    """How many examples come before it in its row."""
    offsets: np.ndarray
    """The position of its first input in the row."""
    lengths: np.ndarray
    row_lengths: np.ndarray
    """For each row, how many inputs are not padding."""

    @classmethod
    def of(cls, lengths: np.ndarray, counts: np.ndarray) -> _Layout:
        """Lays out examples of these `lengths` in rows of `counts` examples each. No count is 0."""
        rows, firsts, bounds = (
            np.repeat(np.arange(len(counts)), counts),
            bounds_of(counts),
            bounds_of(lengths),
        )
        row_bounds = bounds[firsts]
        segments, offsets = np.arange(len(rows)) - firsts[rows], bounds[:-1] - row_bounds[rows]
        return cls(rows, segments, offsets, lengths, np.diff(row_bounds))

    def broadcast(self, values: np.ndarray, width: int) -> np.ndarray:
        """Returns `[rows, width]`, with each example's value at all its positions, and 0 in the padding."""
        ends = self.rows.searchsorted(np.arange(len(self.row_lengths)), "right")
        repeats = np.insert(self.lengths, ends, width - self.row_lengths)
        return np.repeat(np.insert(values, ends, 0), repeats).reshape(len(self.row_lengths), width)


class PackedRows:
    """The `Source` of a packed dataset. Row `i` holds the examples `order[bounds[i] : bounds[i + 1]]`."""

    def __init__(self, examples: Examples, order: np.ndarray, bounds: np.ndarray, max_segments: int) -> None:
        self.examples, self.order, self.bounds, self.max_segments = examples, order, bounds, max_segments
        # If the examples are in memory anyway, all rows are assembled once, and reading one is a plain copy.
        self._table = self._read_all(self._assemble) if examples.in_memory else None
        self._column_tables: Rows = {}

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def columns(self) -> Mapping[str, Any]:
        return self.examples.columns

    @property
    def remote(self) -> bool:
        return self.examples.remote

    def select(self, indices: np.ndarray) -> PackedRows:
        members, counts = self._members(indices)
        examples = self.examples.select(members)
        return PackedRows(examples, np.arange(len(members)), bounds_of(counts), self.max_segments)

    def locate(self, examples: np.ndarray, side: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Returns the row of each of these examples, and the position of its first input in that row."""
        layout = self._layout(self.examples.sides[side], self.order.astype(np.int64), np.diff(self.bounds))
        slots = np.empty(len(self.order), np.int64)
        slots[self.order] = np.arange(len(self.order))
        return layout.rows[slots[examples]], layout.offsets[slots[examples]]

    def rows(self, indices: np.ndarray, columns: Sequence[str] = ()) -> Rows:
        if self._table is None:
            rows = self._assemble(indices)
        else:
            rows = {name: column.take(indices, axis=0) for name, column in self._table.items()}
        if not columns:
            return rows
        tables = {name: table for name in columns if (table := self._column_table(name)) is not None}
        values = {name: table.take(indices, axis=0) for name, table in tables.items()}
        if others := [name for name in columns if name not in tables]:
            values |= self._assemble_columns(others, indices)
        return rows | add_prefix("columns", {name: values[name] for name in columns})

    def _column_table(self, name: str) -> np.ndarray | None:
        """Returns a column for all rows, if it has one number for each token and is in memory. Others are too large."""
        column = self.examples.token_columns.get(name)
        if self._table is None or column is None or column.entry_shape or not column.in_memory:
            return None
        if name not in self._column_tables:
            self._column_tables |= self._read_all(partial(self._assemble_columns, [name]))
        return self._column_tables[name]

    def _assemble_columns(self, names: Sequence[str], indices: np.ndarray) -> Rows:
        members, counts = self._members(indices)
        layout, width = self._layout(self.examples.sides[0], members, counts), self.examples.context_len
        places, columns = layout.rows * width + layout.offsets, {}
        for name in names:
            if name in self.examples.token_columns:
                columns[name] = self.examples.token_columns[name].gather(
                    members, places, (len(indices), width)
                )
            else:
                columns[name] = layout.broadcast(self.columns[name][members], width)
        return columns

    def _members(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the examples of these rows in turn, and how many each row has."""
        firsts = self.bounds[indices]
        counts = self.bounds[1:][indices] - firsts
        return self.order[ranges(firsts, counts)].astype(np.int64), counts

    def _layout(self, side: Selection, members: np.ndarray, counts: np.ndarray) -> _Layout:
        return _Layout.of(_space_needed(self.examples, side.lengths(members)), counts)

    def _assemble(self, indices: np.ndarray) -> Rows:
        members, counts = self._members(indices)
        self.examples.verify(members)
        return self.examples.join_sides(
            [self._assemble_side(s, members, counts) for s in self.examples.sides]
        )

    def _assemble_side(self, side: Selection, members: np.ndarray, counts: np.ndarray) -> Rows:
        layout, count, width = self._layout(side, members, counts), len(counts), self.examples.context_len
        starts, sizes = side.starts[members], side.lengths(members)
        lengths, places = input_counts(sizes), layout.rows * width + layout.offsets
        id_places = places + layout.rows  # A row of ids is one wider than a row of inputs.
        array, local_starts = fetch_if_remote(side.files.ids, starts, sizes)
        ids = rows_with_runs(array, local_starts, lengths, id_places, (count, width + 1))
        ids.put(id_places[layout.lengths > lengths], 0)  # The input that stands for an empty side of a pair.
        # An example's last id is a label and no input, so it has no place in `ids`.
        filled, tails = np.flatnonzero(lengths), np.zeros((count, self.max_segments), side.dtype)
        last_ids = array.windows((local_starts + lengths)[filled], 1)[:, 0]
        tails[layout.rows[filled], layout.segments[filled]] = last_ids
        present = np.flatnonzero(layout.lengths)
        return {
            "ids": checked_ids(ids, side, members, layout.rows),
            "tails": checked_ids(tails, side, members, layout.rows),
            "ends": bits_at(
                layout.rows[present], (layout.offsets + layout.lengths - 1)[present], (count, width)
            ),
            "length": layout.row_lengths.astype(np.int32),
            "pad": np.full(count, self.examples.pad_id, np.int32),
            **label_columns(side, starts, lengths, places, (count, width)),
        }

    def _read_all(self, assemble: Callable[[np.ndarray], Rows]) -> Rows:
        """Assembles every row, with little memory beyond the result."""
        if len(self) * self.examples.context_len <= SCAN_TOKENS:
            return assemble(np.arange(len(self)))
        schema = assemble(np.empty(0, np.int64))
        table = {name: np.empty((len(self), *empty.shape[1:]), empty.dtype) for name, empty in schema.items()}
        for indices in self._scan():
            for name, column in assemble(indices).items():
                table[name][indices] = column
        return table

    def _scan(self) -> Iterator[np.ndarray]:
        """Yields the indices of all rows, in groups that are small to read."""
        step = max(1, SCAN_TOKENS // self.examples.context_len)
        return (np.arange(start, min(start + step, len(self))) for start in range(0, len(self), step))

    def spans(self, index: int) -> tuple[Span, ...]:
        members = self.order[self.bounds[index] : self.bounds[index + 1]].tolist()
        return tuple(span for member in members for span in self.examples.spans(member))

    @cached_property
    def stats(self) -> Stats:
        stats = self.examples.stats
        positions = len(self) * self.examples.context_len * len(self.examples.sides)
        return dataclasses.replace(stats, rows=len(self), fill=stats.tokens / max(1, positions))

    def row_tokens(self) -> RowTokens:
        return tokens_per_row(self.stats)

    def fingerprint(self) -> Fingerprint:
        return self.examples.fingerprint_with(self._content_hash, packed=True)

    @cached_property
    def _content_hash(self) -> str:
        """States store this hash, so the way that it is computed is fixed."""
        if self.examples.from_records and len(self.examples.sides) == 1:
            hashes = [hashlib.sha256() for _ in range(3)]
            for batch in map(widen, map(self.rows, self._scan())):
                for digest, leaf in zip(hashes, (batch.inputs, batch.labels, batch.segment_ids), strict=True):
                    digest.update(np.ascontiguousarray(leaf, "<i4").data)
            return hashlib.sha256(b"".join(digest.digest() for digest in hashes)).hexdigest()[:16]
        digest = hashlib.sha256(self.order.astype("<u4").data)
        digest.update(self.bounds.astype("<i8").data)
        return f"{self.examples.content_hash}, rows {digest.hexdigest()[:16]}"
