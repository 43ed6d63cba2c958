"""Records from an open file of any format, found from its content."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator

from jaxloader.errors import DataError
from jaxloader.records import limits, parquet_reader
from jaxloader.records.batches import LazyRecordBatch, parsed_batches
from jaxloader.records.compression import BLOCK_BYTES, FileContent
from jaxloader.records.csv_reader import find_dialect, read_csv
from jaxloader.records.decoding import text_file, utf8_blocks
from jaxloader.records.json_scanner import GAP
from jaxloader.records.jsonl_reader import json_batches
from jaxloader.records.locations import quoted
from jaxloader.terminal import warn

_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines")
_TABLE_SUFFIXES = (".csv", ".tsv")
RECORD_SUFFIXES = (".json", *_LINES_SUFFIXES, *_TABLE_SUFFIXES, ".parquet", ".pq")

_SUFFIX = re.compile(r"(\.\w+?)(?:\.(?:gz|gzip|zst|zstd|bz2|xz))*$")
_JSON_START = re.compile(r'\{\s*+["}]|\[\s*+(?:[\[{\]]|//|\Z)')
_JSON_LINE = re.compile(r'[ \t]*\{[ \t]*"')


def read_batches(
    content: FileContent,
    fields: Iterable[str] | None = None,
    *,
    size: int = 1 << 18,
    may_be_empty: bool = True,
) -> Iterator[LazyRecordBatch]:
    """The records of a file, in runs. Damage after which the next record cannot be found for sure raises.

    Args:
        fields: If given, the only fields that will be used. Others may be left out, or left unchecked.
        size: About how many bytes a run holds. Of CSV and of a JSON list, it holds at least a block.
        may_be_empty: Whether an empty file only warns, as one shard of many should.
    """
    name, fields = content.name, tuple(fields or ())
    if content.head.startswith(parquet_reader.MAGIC):
        return parquet_reader.parquet_batches(content, fields, size)
    blocks: Iterator[bytes] = filter(None, utf8_blocks(content))
    ahead = []
    for block in blocks:
        ahead.append(block)
        if len(ahead) > 1 and ahead[-2].strip():
            break
        if len(ahead) * BLOCK_BYTES > limits.MAX_CHARACTERS:
            raise DataError(f"{name}, line 1: {limits.TOO_BLANK}.")
    blocks, sample = itertools.chain(ahead, blocks), b"".join(ahead).decode("utf-8", "surrogateescape")
    if not sample.strip(" \t\r\n\ufeff"):
        if not may_be_empty:
            raise DataError(f"{name} is empty. Export or download it again.")
        warn(f"{name} is empty.")
        return iter(())

    suffix, start = suffix_of(name), GAP.match(sample).end()  # type: ignore[union-attr]
    json = json_batches(blocks, name, fields, size, suffix in _LINES_SUFFIXES)
    if _JSON_START.match(sample, start):
        return json
    lines = text_file(iter(ahead), "").readlines(2 * BLOCK_BYTES)
    if len(ahead) > 1 and len(lines) > 2:
        lines.pop()  # It may be cut short.
    named_json, named_table = suffix in (".json", *_LINES_SUFFIXES), suffix in _TABLE_SUFFIXES
    objects = sum(map(bool, map(_JSON_LINE.match, lines)))
    bracketed = sample.startswith(("{", "["), start)
    if not named_table and (bracketed or 2 * objects > len(lines) or (named_json and objects)):
        return json
    if re.match(r"<(!doctype|html|\?xml)", sample[start : start + 10], re.I):
        raise DataError(f"{name} is a web page or XML, not records. Download the raw file, not its page.")
    if dialect := find_dialect(lines, named_table):
        return parsed_batches(name, blocks, size, functools.partial(read_csv, name=name, dialect=dialect))
    if named_json:
        return json
    raise DataError(
        f"{name}, line 1: this is not JSON, JSON Lines, Parquet, or a table with a header row. It begins "
        f"{quoted(sample[:200].strip())}. Save the records in one of those formats."
    )


def suffix_of(name: str) -> str:
    """The suffix under any of compression, in lower case: ".csv" for "A.CSV.gz"."""
    return match[1] if (match := _SUFFIX.search(name.lower())) else ""
