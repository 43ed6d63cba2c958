"""The examples of a fine-tuning dataset, and the `Source` that gives a padded row for each.

Examples are stored like the documents of a corpus. An example of `n + 1` ids has `n` inputs and `n` labels.
Truncating, splitting, selecting and concatenating change only an index, and copy no ids.
"""

from __future__ import annotations

import dataclasses
import hashlib
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxloader.arguments import IGNORE_INDEX, INT32_MAX, first_outside
from jaxloader.corpus.columns import Columns, take_columns
from jaxloader.corpus.ragged import (
    copy_runs,
    fetch_if_remote,
    read_runs,
    rows_with_runs,
)
from jaxloader.corpus.store import Selection
from jaxloader.datasets.base import Fingerprint, RowTokens
from jaxloader.datasets.rows import Rows, add_prefix, bits
from jaxloader.datasets.stored import Checksums
from jaxloader.datasets.token_columns import TokenColumn
from jaxloader.errors import DataError
from jaxloader.spans import Span
from jaxloader.storage.files import MemoryFile
from jaxloader.text.encoder import Encoder
from jaxloader.text.recipe import Recipe
from jaxloader.text.tokenized import decode_labels
from jaxloader.text.tokenizer import encoder_of

SCAN_TOKENS = 1 << 20
"""How many tokens to read at a time in a pass over the whole dataset."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    """Counts that describe a fine-tuning dataset. A pair is one example, and both its sides count as tokens."""

    records: int
    """How many records, or documents of a corpus, were given."""
    examples: int
    """How many examples were made of them."""
    rows: int
    """The dataset's length. It equals `examples` until they are packed."""
    truncated: int
    """How many examples were cut to `context_len`."""
    dropped: int
    """How many examples `on_overflow="drop"` left out."""
    skipped: int = 0
    """How many bad records `on_error="skip"` left out."""
    nothing_to_learn: int
    """How many examples have no learned label. A pair counts if either side has none, or both are the same."""
    longest: int
    """The `context_len` that would hold every example whole."""
    tokens: int
    """How many inputs are not padding."""
    learned_tokens: int
    """How many labels count towards the loss."""
    fill: float
    """The fraction of all positions that is not padding."""


def tokens_per_row(stats: Stats) -> RowTokens:
    return RowTokens(stats.tokens / max(stats.rows, 1), stats.learned_tokens / max(stats.rows, 1))


class RecordCounts(NamedTuple):
    """What the examples do not show about their records. After `select`, `records` counts examples."""

    records: int
    dropped: int = 0
    skipped: int = 0
    longest: int = 0


class BuildInfo(NamedTuple):
    """How some examples were made."""

    recipe: Recipe
    records_hash: str | None = None
    """A hash of the records' content, whatever their file format, or None for a corpus. States store it."""
    checksums: Checksums | None = None
    """Set if the examples lie in a cache entry."""


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """The `Source` of an unpacked dataset. Example `i` is document `i` of each side."""

    sides: tuple[Selection, ...]
    """One, or the chosen and the rejected side. A document has at most `context_len + 1` ids. The first side has the
    columns that hold one value for each example."""
    context_len: int
    pad_id: int
    example_stats: Columns
    """For each example: `length`, `learned` and `nothing_to_learn`, as `chunks.py` describes them."""
    record_counts: RecordCounts
    builds: tuple[BuildInfo, ...]
    """One for each dataset that was concatenated."""
    token_columns: Mapping[str, TokenColumn] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return self.sides[0].document_count

    @property
    def examples(self) -> Examples:
        """These examples. A packed source has the same attribute."""
        return self

    @property
    def kind(self) -> str:
        """Whether these are "examples", "pairs" or "prompts"."""
        if self.builds[0].recipe.prompts_only:
            return "prompts"
        return "pairs" if len(self.sides) > 1 else "examples"

    @property
    def encoders(self) -> list[Encoder]:
        """The tokenizers that made the ids."""
        return [encoder_of(build.recipe.tokenizer) for build in self.builds if build.recipe.tokenizer]

    @property
    def from_records(self) -> bool:
        """Whether all examples were made of records, and none is a document of a corpus."""
        return all(build.records_hash for build in self.builds)

    @property
    def in_memory(self) -> bool:
        return self.from_records and all(isinstance(s.tokens.file, MemoryFile) for s in self.sides[0].shards)

    @property
    def columns(self) -> Mapping[str, Any]:
        scalars = self.sides[0].columns
        return _AllColumns(scalars, self.token_columns) if self.token_columns else scalars

    @property
    def remote(self) -> bool:
        return self.sides[0].remote

    def select(self, indices: np.ndarray) -> Examples:
        return dataclasses.replace(
            self,
            sides=tuple(side.select(indices) for side in self.sides),
            example_stats=take_columns(self.example_stats, indices),
            record_counts=RecordCounts(len(indices)),
            token_columns={name: column[indices] for name, column in self.token_columns.items()},
        )

    def verify(self, indices: np.ndarray | None = None) -> None:
        """Raises `DataError` if these examples, or all, lie in a damaged cache entry. Call it before reading ids."""
        if not (entries := {id(b.checksums.file): b.checksums for b in self.builds if b.checksums}):
            return
        indices = np.arange(len(self)) if indices is None else indices
        for side in self.sides:
            starts, sizes, first = side.starts[indices], side.lengths(indices), 0
            for shard in side.shards:
                if (checksums := entries.get(id(shard.tokens.file))) and shard.mask:
                    own = (first <= starts) & (starts < first + shard.tokens.length)
                    checksums.verify(shard.tokens, starts[own] - first, sizes[own])
                    checksums.verify(shard.mask, starts[own] - first, sizes[own])
                first += shard.tokens.length

    def rows(self, indices: np.ndarray, columns: Sequence[str] = ()) -> Rows:
        self.verify(indices)
        sides = [self._padded_rows(side, indices) for side in self.sides]
        shape, values = (len(indices), self.context_len), {}
        for name in columns:
            if name in self.token_columns:
                values[name] = self.token_columns[name].gather(indices, np.arange(shape[0]) * shape[1], shape)
            else:
                values[name] = self.columns[name][indices]
        return self.join_sides(sides) | add_prefix("columns", values)

    def _padded_rows(self, side: Selection, indices: np.ndarray) -> Rows:
        starts, sizes, rows = side.starts[indices], side.lengths(indices), np.arange(len(indices))
        width, lengths = self.context_len, input_counts(sizes)
        array, local_starts = fetch_if_remote(side.files.ids, starts, sizes)
        ids = rows_with_runs(array, local_starts, sizes, rows * (width + 1), (len(rows), width + 1))
        return {
            "ids": checked_ids(ids, side, indices, rows),
            "length": lengths.astype(np.int32),
            "pad": np.full(len(rows), self.pad_id, np.int32),
            **label_columns(side, starts, lengths, rows * width, (len(rows), width)),
        }

    def join_sides(self, sides: Sequence[Rows]) -> Rows:
        """Combines the rows of each side, under the names that `widen` expects for this kind of example."""
        if self.kind == "pairs":
            return add_prefix("chosen", sides[0]) | add_prefix("rejected", sides[1])
        return add_prefix("prompt", sides[0]) if self.kind == "prompts" else sides[0]

    def learned_flags(self) -> Iterator[np.ndarray]:
        """Yields for each example whether each of its labels is learned."""
        self.verify()
        mask = self.sides[0].files.mask
        for starts, lengths in scan_examples(self.sides[0]):
            flags = (
                np.ones(lengths.sum(), bool) if mask is None else read_runs(mask, starts + 1, lengths) != 0
            )
            yield from np.split(flags, lengths.cumsum())[:-1]

    def spans(self, index: int) -> tuple[Span, ...]:
        return self.sides[0].spans(*self.sides[0].bounds[index : index + 2].tolist())

    @cached_property
    def lengths(self) -> np.ndarray:
        """How many inputs of each example are not padding, on both sides together."""
        lengths = np.array(sum(input_counts(np.diff(side.bounds)) for side in self.sides), np.int32)
        lengths.flags.writeable = False
        return lengths

    @cached_property
    def stats(self) -> Stats:
        tokens = sum(side.length - int(np.count_nonzero(np.diff(side.bounds))) for side in self.sides)
        uncut_lengths, counts = self.example_stats["length"], self.record_counts
        return Stats(
            records=counts.records,
            examples=len(self),
            rows=len(self),
            truncated=int((uncut_lengths > self.context_len).sum()),
            dropped=counts.dropped,
            skipped=counts.skipped,
            nothing_to_learn=int(self.example_stats["nothing_to_learn"].sum()),
            longest=max(int(uncut_lengths.max(initial=0)), counts.longest),
            tokens=tokens,
            learned_tokens=int(self.example_stats["learned"].sum()),
            fill=tokens / max(1, len(self) * self.context_len * len(self.sides)),
        )

    def row_tokens(self) -> RowTokens:
        return tokens_per_row(self.stats)

    def fingerprint(self) -> Fingerprint:
        return self.fingerprint_with(self.content_hash, packed=False)

    def fingerprint_with(self, content_hash: str, *, packed: bool) -> Fingerprint:
        """Returns the fingerprint of rows that are made of these examples and have this hash."""
        shape = {"context_len": self.context_len, "pad_id": self.pad_id, "packed": packed}
        if not any(build.records_hash for build in self.builds):
            return {**shape, "corpus": content_hash}
        return {
            "records": _distinct([build.records_hash for build in self.builds]),
            "tokenizer": _distinct([encoder.fingerprint for encoder in self.encoders]),
            "template": _distinct([build.recipe.template_name for build in self.builds]),
            **shape,
            # This covers everything else that changes a token: a start id, template variables, dropped rows.
            "ids and labels": content_hash,
        }

    @cached_property
    def content_hash(self) -> str:
        """A hash of every input and label, or of a sample if there is a corpus. States store it, so it is fixed."""
        self.verify()
        if not self.from_records:
            return self.sides[0].fingerprint()
        return hashlib.sha256(b"".join(map(_digest, self.sides))).hexdigest()[:16]


class _AllColumns(Mapping[str, Any]):
    """A read-only view of the per-example and the per-token columns. Reads no column until it is asked for."""

    def __init__(self, scalars: Columns, token_columns: Mapping[str, TokenColumn]) -> None:
        self._columns: ChainMap[str, Any] = ChainMap(token_columns, scalars)  # type: ignore[arg-type]

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(f"There is no column {name!r:.60}. The columns are {list(self)}.")
        return self._columns[name]

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __repr__(self) -> str:
        return f"Columns({', '.join(map(repr, self))})"


def _distinct(names: Sequence[str | None]) -> str | None:
    return "+".join(dict.fromkeys(filter(None, names))) or None


def _digest(side: Selection) -> bytes:
    """Hashes the lengths, inputs and labels, whatever their dtype and layout."""
    assert side.files.mask is not None
    hashes = [hashlib.sha256(input_counts(np.diff(side.bounds)).astype("<i8").data)]
    hashes += [hashlib.sha256(), hashlib.sha256()]
    for starts, lengths in scan_examples(side):
        mask = read_runs(side.files.mask, starts + 1, lengths)
        labels = decode_labels(read_runs(side.files.ids, starts + 1, lengths), mask)
        hashes[1].update(read_runs(side.files.ids, starts, lengths).astype("<i4").data)
        hashes[2].update(np.where(mask, labels, IGNORE_INDEX).astype("<i4", copy=False).data)
    return b"".join(part.digest() for part in hashes)


def scan_examples(side: Selection) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the start in the files and the input count of every example, in groups that are small to read."""
    cuts = side.bounds.searchsorted(np.arange(SCAN_TOKENS, side.length, SCAN_TOKENS)).tolist()
    for low, high in zip([0, *cuts], [*cuts, side.document_count], strict=True):
        yield side.starts[low:high], input_counts(np.diff(side.bounds[low : high + 1]))


# Reading rows. Packed rows use these too.


def input_counts(sizes: np.ndarray) -> np.ndarray:
    """Returns how many inputs examples with these numbers of ids have."""
    return np.maximum(sizes - 1, 0)


def label_columns(
    side: Selection, starts: np.ndarray, lengths: np.ndarray, places: np.ndarray, shape: tuple[int, int]
) -> Rows:
    """Returns the columns "learned" and "labels", where needed, for examples at these flat `places` of the rows."""
    if side.files.mask is None:
        return {}
    mask = np.zeros(shape, side.files.mask.dtype)
    copy_runs(*fetch_if_remote(side.files.mask, starts + 1, lengths), lengths, mask, places)
    if mask.itemsize == 1:  # A wider mask also encodes labels: see `encode_labels`.
        return {"learned": bits(mask)}
    next_ids = np.zeros(shape, np.int32)
    copy_runs(*fetch_if_remote(side.files.ids, starts + 1, lengths), lengths, next_ids, places)
    return {"learned": bits(mask != 0), "labels": decode_labels(next_ids, mask)}


def checked_ids(ids: np.ndarray, side: Selection, examples: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Returns `ids` in at most 32 bits, after checking that they fit. `examples[i]` lies in row `rows[i]`."""
    if first_outside(ids) is not None:
        # The bad value may lie in the padding, which holds whatever came next in the file.
        for example in examples[np.any((ids < 0) | (ids > INT32_MAX), axis=1)[rows]].tolist():
            start, stop = side.bounds[example : example + 2].tolist()
            if (at := first_outside(own := side.read(start, stop))) is not None:
                raise DataError(
                    f"Id {own[at]} at {side.spans(start + at, start + at + 1)[0]} is not from 0 to {INT32_MAX:,}. "
                    f"Check that the tokens really are {side.dtype}."
                )
    return ids.astype(np.int32) if ids.itemsize > 4 else ids
