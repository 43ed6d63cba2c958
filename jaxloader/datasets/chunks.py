"""Encodes one chunk of records into the flat arrays of a fine-tuning dataset.

`ChunkEncoder.read` parses each record and renders its template. `ChunkEncoder.encode` then tokenizes the whole chunk
and cuts its examples to `context_len`. The result is these arrays:

    ids N, mask N       The ids of all examples end to end, and which are learned. N is 0, or 1 for a rejected side.
                        A mask wider than one byte also encodes labels: see `text.tokenized.encode_labels`.
    sizes N             How many ids each example has.
    length              Each example's inputs before any cut. Of a pair, the longer side's.
    learned             How many labels each example learns.
    nothing_to_learn    Whether it learns none, or is a pair whose sides are the same.
    place FIELD         The fields of its record's `RecordLocation`, plus 1, so that 0 stands for None.
    numbers NAME        A kept column of numbers.
    text NAME           A kept column of text, as JSON Lines.
    values NAME         A kept column with a value for each token, by label and flattened.
    value_counts NAME   How many labels of each example have an entry in `values NAME`: all of them, or none.

Worker processes import this module, so it must not import JAX.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from jaxloader.corpus.ragged import bounds_of, offsets, ranges
from jaxloader.datasets.token_columns import ColumnChecker, TokenValues, align_with_labels, is_array
from jaxloader.errors import DataError
from jaxloader.records import LocatedRecord, RecordLocation
from jaxloader.records.keeping import kept_value, needed_value
from jaxloader.text.marked import Sequences
from jaxloader.text.notes import NoteCounts, count_notes, merge_notes
from jaxloader.text.recipe import Recipe
from jaxloader.text.tokenized import TokenizedRecipe, learned_labels

Arrays = dict[str, np.ndarray]
"""The arrays of one chunk, by name. Arrays of the same name are concatenated, in a dtype that holds them all."""
PLACE_FIELDS = tuple(name for name in RecordLocation._fields if name != "file")

_ERRORS_SHOWN = 5
_SAME_SIDES = "In {pairs} the sides are the same within context_len. Remove any such pair."


class BuildReport(msgspec.Struct):
    """Everything but the arrays that encoding the records finds out. A cache entry stores it as JSON."""

    records_hash: str = ""
    files: dict[str, int] = {}
    """The number that stands for each record file in the array "place file"."""
    entry_shapes: dict[str, tuple[int, ...]] = {}
    """The shape of one token's value in each per-token column."""
    notes: NoteCounts = {}
    records: int = 0
    dropped: int = 0
    skipped: int = 0
    longest: int = 0
    errors: list[str] = []
    """The messages of the first few records that were skipped."""


class _Record(NamedTuple):
    """A record that has been read and not yet tokenized."""

    position: int
    """Its position in the chunk, counting bad records too."""
    place: RecordLocation
    items: list
    """Its examples, usually one, in the form that the recipe encodes."""
    kept: list
    """For each kept column, a scalar, or a list with an array for each example."""


@dataclasses.dataclass
class RecordChunk:
    """Consecutive records. Reading fills in `records`, and encoding replaces them with `arrays`."""

    records: list[_Record] = dataclasses.field(default_factory=list)
    arrays: Arrays = dataclasses.field(default_factory=dict)
    report: BuildReport = dataclasses.field(default_factory=BuildReport)
    checker: ColumnChecker = dataclasses.field(default_factory=ColumnChecker)
    content: bytes = b""
    """What the records say. Iterator states hold a hash of it."""
    skipped: dict[int, str] = dataclasses.field(default_factory=dict)
    """The error of each bad record, by its position."""
    failure: Exception | None = None
    """The error that ended the chunk. It is raised in its turn, so that the user sees the earliest one."""

    def merge_into(self, report: BuildReport) -> None:
        """Adds this chunk's counts to the dataset's `report`, and renumbers this chunk's files to match."""
        own = self.report
        if own.files:
            numbers = [0, *(report.files.setdefault(file, len(report.files)) + 1 for file in own.files)]
            self.arrays["place file"] = _narrow(numbers)[self.arrays["place file"]]
        report.entry_shapes |= own.entry_shapes
        merge_notes(report.notes, own.notes)
        report.records += own.records
        report.dropped += own.dropped
        report.skipped += own.skipped
        report.longest = max(report.longest, own.longest)
        report.errors = [*report.errors, *own.errors][:_ERRORS_SHOWN]
        if (
            _SAME_SIDES in report.notes
        ):  # Where this note first appears depends on the chunks, so it goes last.
            report.notes[_SAME_SIDES] = report.notes.pop(_SAME_SIDES)


@dataclasses.dataclass(frozen=True)
class ChunkEncoder:
    """Encodes chunks of records with a dataset's settings. It keeps no state, so workers can have copies of it."""

    recipe: Recipe
    context_len: int
    on_overflow: str
    """With "split", examples are stored whole. `examples_from_arrays` cuts them afterwards, by an index."""
    skip_bad: bool

    def read(self, records: Iterator[LocatedRecord], max_size: float = float("inf")) -> RecordChunk:
        """Takes records from the iterator until their content has about `max_size` bytes."""
        chunk, contents, size = RecordChunk(), [], 0
        try:
            for raw, place in records:
                if (content := self._read_record(raw, place, chunk)) is not None:
                    contents.append(content)
                    size += len(content)
                chunk.report.records += 1
                if (size := size + 40) >= max_size:  # Even an empty record takes some work.
                    break
        except Exception as error:
            chunk.failure = error
        chunk.content = b"\0".join([*contents, b""])
        return chunk

    def _read_record(self, raw: object, place: RecordLocation, chunk: RecordChunk) -> bytes | None:
        """Adds a record to `chunk` and returns its content, or None if it is skipped."""
        recipe, names = self.recipe, self.recipe.fields.keep
        try:
            if isinstance(raw, DataError):
                raise raw
            record = recipe.record(raw, place, recipe.prompts_only)
            items, content = recipe.read_prompt(record) if recipe.prompts_only else recipe.read(record)
            kept = self._kept_values(raw, place, items) if names else []
        except DataError as error:
            self._skip(chunk, chunk.report.records, error)
            return None
        # A conflict between two records is never skipped, because the earlier one may be the bad one.
        for number, value in enumerate(kept):
            if isinstance(value, TokenValues):
                chunk.checker.add_array(names[number], value, place)
                kept[number] = [item.own_values(value.by_label) for item in items]
            else:
                chunk.checker.add_scalar(names[number], value, place)
        count_notes(chunk.report.notes, record.notes(), place)
        chunk.records.append(_Record(chunk.report.records, place, items, kept))
        return content

    def _kept_values(self, raw: object, place: RecordLocation, items: list) -> list[Any]:
        """Returns the record's value for each kept column. Only records of ids may have a value for each token."""
        takes_arrays, values = isinstance(self.recipe, TokenizedRecipe), list[Any]()
        for name in self.recipe.fields.keep:
            value = needed_value(raw, place, name, "keep=")
            if takes_arrays and is_array(value):
                values.append(align_with_labels(name, value, learned_labels(items), place))
            elif isinstance(value, float):  # The commonest case, which needs no checks.
                values.append(float(value))
            else:
                values.append(kept_value(raw, place, name))
        return values

    def _skip(self, chunk: RecordChunk, position: int, error: DataError) -> None:
        if not self.skip_bad:
            raise error
        chunk.skipped[position] = str(error)

    def encode(self, chunk: RecordChunk) -> RecordChunk:
        """Tokenizes the chunk's records, and replaces them with arrays."""
        records, chunk.records = chunk.records, []
        try:
            sides = self._tokenize(records)
        except DataError:  # The tokenizer does not say which record it refused.
            records = [record for record in records if self._can_tokenize(record, chunk)]
            sides = self._tokenize(records)
        if sides:
            chunk.arrays = self._arrays(records, sides, chunk.report)
        chunk.report.skipped = len(chunk.skipped)
        chunk.report.errors = [chunk.skipped[position] for position in sorted(chunk.skipped)[:_ERRORS_SHOWN]]
        return chunk

    def _tokenize(self, records: list[_Record]) -> list[Sequences]:
        if not (items := [item for record in records for item in record.items]):
            return []
        if not self.recipe.prompts_only:
            return self.recipe.encode(items)
        ids = np.concatenate(prompts := self.recipe.encode_prompts(items), dtype=np.int32)
        return [Sequences(ids, np.zeros(len(ids), bool), np.array(list(map(len, prompts))))]

    def _can_tokenize(self, record: _Record, chunk: RecordChunk) -> bool:
        try:
            self._tokenize([record])
        except DataError as error:
            self._skip(chunk, record.position, DataError(f"{record.place}: {error}"))
            return False
        return True

    def _arrays(self, records: list[_Record], sides: list[Sequences], report: BuildReport) -> Arrays:
        """Applies `on_overflow`, and returns the arrays of the examples that remain."""
        context_len, prompts_only = self.context_len, self.recipe.prompts_only
        places = [record.place for record in records for _ in record.items]
        same = _same_sides(sides, context_len) if len(sides) > 1 else np.zeros(len(places), bool)
        # An example's last id is never an input. So a prompt gets a spare id, and so does an empty example.
        sides = [_with_spare_id(side, (side.lengths == 0) | prompts_only) for side in sides]
        lengths = np.max([side.lengths for side in sides], axis=0) - 1
        too_long = lengths > context_len
        if self.on_overflow == "error" and too_long.any():
            first, options = too_long.argmax(), "'drop'" if prompts_only else "'truncate' or 'drop'"
            raise too_long_error(str(places[first]), lengths[first], context_len, options)
        kept = ~too_long | (self.on_overflow != "drop")
        report.dropped, report.longest = int((~kept).sum()), int(lengths.max())
        for number in np.flatnonzero(same & kept).tolist():
            count_notes(report.notes, [_SAME_SIDES], places[number])

        arrays, learned = _place_arrays(list(itertools.compress(places, kept)), report.files), []
        for number, (ids, mask, whole) in enumerate(sides):
            sizes = whole[kept] if self.on_overflow == "split" else np.minimum(whole[kept], context_len + 1)
            if sizes.sum() < len(ids):
                remaining = ranges(offsets(whole)[kept], sizes)
                ids, mask = ids[remaining], mask[remaining]
            mask[offsets(sizes)] = 0  # The first id is never a label.
            arrays[f"ids {number}"] = ids.astype(np.uint16 if ids.max(initial=0) < 2**16 - 1 else np.int32)
            arrays[f"mask {number}"] = mask.view(f"u{mask.itemsize}")
            arrays[f"sizes {number}"] = sizes.astype(np.int32)
            learned.append(count_learned(mask, sizes))
        arrays["length"], arrays["learned"] = lengths[kept], np.sum(learned, axis=0)
        arrays["nothing_to_learn"] = ((np.min(learned, axis=0) == 0) | same[kept]) & (not prompts_only)
        return arrays | self._column_arrays(records, kept, report)

    def _column_arrays(self, records: list[_Record], kept: np.ndarray, report: BuildReport) -> Arrays:
        arrays: Arrays = {}
        for number, name in enumerate(self.recipe.fields.keep):
            if not isinstance(records[0].kept[number], list):
                values = [record.kept[number] for record in records for _ in record.items]
                arrays |= _scalar_arrays(name, list(itertools.compress(values, kept)))
                continue
            values = [array for record in records for array in record.kept[number]]
            limit = None if self.on_overflow == "split" else self.context_len
            values = [array[:limit] for array in itertools.compress(values, kept)]
            arrays[f"value_counts {name}"] = np.array(list(map(len, values)), np.int32)
            if filled := [array for array in values if len(array)]:
                arrays[f"values {name}"] = np.concatenate(filled).reshape(-1)
                report.entry_shapes[name] = filled[0].shape[1:]
        return arrays


def too_long_error(where: str, length: int, context_len: int, options: str) -> DataError:
    """Returns the error of `on_overflow="error"`. `options` lists the other values that the dataset takes."""
    return DataError(
        f"{where}: the example has {length:,} tokens, more than context_len={context_len}. Raise context_len, "
        f"or pass on_overflow={options}."
    )


def count_learned(mask: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Counts the nonzero entries in each of the consecutive runs of `mask` that have these lengths."""
    return np.diff(np.flatnonzero(mask).searchsorted(bounds_of(lengths)))


def _same_sides(sides: list[Sequences], context_len: int) -> np.ndarray:
    """Returns, for each pair, whether its sides have the same ids as far as a row holds them."""
    lengths = [np.minimum(side.lengths, context_len + 1) for side in sides]
    starts = [offsets(side.lengths) for side in sides]
    same = lengths[0] == lengths[1]
    for n in np.flatnonzero(same):
        first, second = (side.ids[at[n] :][: lengths[0][n]] for side, at in zip(sides, starts, strict=True))
        same[n] = np.array_equal(first, second)
    return same


def _with_spare_id(side: Sequences, needed: np.ndarray) -> Sequences:
    if not needed.any():
        return side
    ends = side.lengths.cumsum()[needed]
    return Sequences(np.insert(side.ids, ends, 0), np.insert(side.learned, ends, 0), side.lengths + needed)


def _place_arrays(places: Sequence[RecordLocation], files: dict[str, int]) -> Arrays:
    """Returns the arrays that say where each example came from, and adds new files to `files`."""
    arrays = {}
    for field, values in zip(RecordLocation._fields, zip(*places, strict=True), strict=False):
        if field == "file":
            values = tuple(None if file is None else files.setdefault(file, len(files)) for file in values)
        arrays[f"place {field}"] = _narrow([0 if value is None else value + 1 for value in values])
    return arrays


def _narrow(numbers: list[int]) -> np.ndarray:
    return np.array(numbers, np.min_scalar_type(max(numbers)))


def _scalar_arrays(name: str, values: list) -> Arrays:
    if not values:
        return {}
    if isinstance(values[0], str):
        return {f"text {name}": np.frombuffer(msgspec.json.Encoder().encode_lines(values), np.uint8)}
    return {f"numbers {name}": np.array(values)}
