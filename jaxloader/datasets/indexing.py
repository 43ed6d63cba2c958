"""Makes `Examples` by building an index over stored ids: the arrays of encoded records, or a corpus.

Truncating, dropping and splitting a corpus's documents change only that index.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np

from jaxloader.corpus.columns import TEXT, Columns, take_columns
from jaxloader.corpus.ragged import (
    bounds_of,
    memory_extent,
    offsets,
    ranges,
    read_runs,
)
from jaxloader.corpus.shards import JoinedShards, Shard, ShardIndex
from jaxloader.corpus.store import Selection, Store, selection_of
from jaxloader.datasets.chunks import PLACE_FIELDS, BuildReport, ChunkEncoder, count_learned, too_long_error
from jaxloader.datasets.examples import BuildInfo, Examples, RecordCounts, input_counts, scan_examples
from jaxloader.datasets.stored import StoredArray
from jaxloader.datasets.token_columns import TokenColumn
from jaxloader.records import RecordLocation
from jaxloader.spans import Span

# Examples from encoded records


def examples_from_arrays(
    arrays: Mapping[str, StoredArray], report: BuildReport, encoder: ChunkEncoder, pad_id: int
) -> Examples:
    """Returns the examples that the arrays of `chunks.py` hold. It reads their sizes, and no ids."""
    checksums, keep = next((array.checksums for array in arrays.values()), None), encoder.recipe.fields.keep
    per_token = [name for name in keep if f"value_counts {name}" in arrays]
    arrays = defaultdict(lambda: StoredArray.in_memory(np.empty(0, np.uint8)), arrays)  # Without records.
    places = {field: arrays[f"place {field}"] for field in ("file", *PLACE_FIELDS)}
    record = partial(_record_span, tuple(report.files), places)
    columns = Columns({name: _column_reader(arrays, name) for name in keep if name not in per_token})
    sides = []
    for number in range(encoder.recipe.sides):
        bounds = bounds_of(arrays[f"sizes {number}"].read())
        ids, mask = arrays[f"ids {number}"].extent, arrays[f"mask {number}"].extent
        files = JoinedShards(
            [Shard("examples", ids, ShardIndex(memory_extent(bounds[1:])), mask=mask, record=record)]
        )
        sides.append(Selection(files, bounds[:-1], bounds, Columns({}) if number else columns))
    whole = examples = Examples(
        tuple(sides),
        encoder.context_len,
        pad_id,
        Columns({name: arrays[name].read for name in ("length", "learned", "nothing_to_learn")}),
        RecordCounts(report.records, report.dropped, report.skipped, report.longest),
        (BuildInfo(encoder.recipe, report.records_hash, checksums),),
    )
    if encoder.on_overflow == "split" and report.longest > encoder.context_len:
        whole.verify()  # Counting what each piece learns reads the mask.
        pieces = examples_from_documents(sides[0], whole.builds[0], encoder.context_len, "split", pad_id)
        examples = dataclasses.replace(pieces, record_counts=whole.record_counts)
    token_columns = {
        name: _token_column(arrays, name, report.entry_shapes.get(name, ()), sides[0], examples.sides[0])
        for name in per_token
    }
    return dataclasses.replace(examples, token_columns=token_columns)


def _column_reader(arrays: Mapping[str, StoredArray], name: str) -> Callable[[], np.ndarray]:
    return (
        partial(_read_text, arrays[f"text {name}"])
        if f"text {name}" in arrays
        else arrays[f"numbers {name}"].read
    )


def _read_text(lines: StoredArray) -> np.ndarray:
    return np.array(msgspec.json.Decoder().decode_lines(lines.read().data), TEXT)


def _token_column(
    arrays: Mapping[str, StoredArray],
    name: str,
    entry_shape: tuple[int, ...],
    whole: Selection,
    pieces: Selection,
) -> TokenColumn:
    """Returns a per-token column for `pieces`, which are the stored examples `whole` or parts of them."""
    counts = arrays[f"value_counts {name}"].read()
    owners = whole.bounds.searchsorted(pieces.starts, "right") - 1
    starts = np.where(counts[owners] > 0, offsets(counts)[owners] + pieces.starts - whole.starts[owners], -1)
    lengths = input_counts(np.diff(pieces.bounds))
    return TokenColumn.from_flat(arrays[f"values {name}"], entry_shape, starts, lengths)


def _record_span(files: Sequence[str], places: Mapping[str, StoredArray], example: int) -> Span:
    stored = {field: int(array.read(example, example + 1)[0]) for field, array in places.items()}
    fields: dict[str, Any] = {field: value - 1 if value else None for field, value in stored.items()}
    if fields["file"] is not None:
        fields["file"] = files[fields["file"]]
    place = RecordLocation(**fields)
    return Span(file=place.file, record=place.number, origin=place.origin)


# Examples from the documents of a corpus


def examples_from_documents(
    store: Store, build: BuildInfo, context_len: int, on_overflow: str, pad_id: int
) -> Examples:
    """Returns an example for each document. `on_overflow` says what happens to those longer than a row."""
    side = uncut = selection_of(store)
    sizes = np.diff(uncut.bounds)
    too_long = np.flatnonzero(sizes > context_len + 1)
    counts = RecordCounts(len(sizes), longest=max(int(sizes.max(initial=0)) - 1, 0))
    if len(too_long) and on_overflow == "error":
        [span, *_] = uncut.spans(*uncut.bounds[too_long[0] : too_long[0] + 2].tolist())
        raise too_long_error(
            str(span), int(sizes[too_long[0]]) - 1, context_len, "'split', 'truncate' or 'drop'"
        )
    if len(too_long) and on_overflow == "drop":
        side = uncut = uncut.select(np.flatnonzero(sizes <= context_len + 1))
        counts = counts._replace(dropped=len(too_long))
    elif len(too_long) and on_overflow == "split":
        side = uncut = _split_documents(uncut, sizes, too_long, context_len)
    elif len(too_long):
        sizes[too_long] = context_len + 1
        side = Selection(uncut.files, uncut.starts, bounds_of(sizes), uncut.columns)
    # These are computed when they are first used, because counting learned labels reads the whole mask.
    learned = Columns({"learned": partial(_learned_counts, side)})
    example_stats = {
        "length": partial(_input_counts_of, uncut),
        "learned": partial(learned.__getitem__, "learned"),
        "nothing_to_learn": partial(_is_zero, learned, "learned"),
    }
    return Examples((side,), context_len, pad_id, Columns(example_stats), counts, (build,))


def _split_documents(
    whole: Selection, sizes: np.ndarray, too_long: np.ndarray, context_len: int
) -> Selection:
    """Cuts long documents into pieces of `context_len` labels. A piece starts at the last id of the one before."""
    extra_pieces = (sizes[too_long] - 2) // context_len
    owners, skips = np.repeat(too_long, extra_pieces), ranges(1, extra_pieces) * context_len
    later_sizes = np.minimum(sizes[owners] - skips, context_len + 1)
    sizes[too_long] = context_len + 1
    bounds = np.insert(sizes, np.append(0, owners + 1), np.append(np.int64(0), later_sizes))
    starts = np.insert(whole.starts, owners + 1, whole.starts[owners] + skips)
    columns = take_columns(whole.columns, partial(_document_of_each_piece, len(sizes), owners))
    return Selection(whole.files, starts, bounds.cumsum(out=bounds), columns)


def _document_of_each_piece(count: int, owners: np.ndarray) -> np.ndarray:
    return np.insert(np.arange(count), owners + 1, owners)


def _input_counts_of(side: Selection) -> np.ndarray:
    return input_counts(np.diff(side.bounds))


def _learned_counts(side: Selection) -> np.ndarray:
    if (mask := side.files.mask) is None:
        return _input_counts_of(side)
    return np.concatenate(
        [
            count_learned(read_runs(mask, starts + 1, lengths), lengths)
            for starts, lengths in scan_examples(side)
        ]
    )


def _is_zero(columns: Columns, name: str) -> np.ndarray:
    return columns[name] == 0
