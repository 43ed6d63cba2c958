"""Detects the format of a file from its content, and chooses the reader."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator

from jaxloader.errors import DataError
from jaxloader.records import limits, parquet_reader
from jaxloader.records.batches import LazyRecordBatch, parsed_batches
from jaxloader.records.compression import BLOCK_BYTES, FileContent
from jaxloader.records.csv_dialect import find_dialect
from jaxloader.records.csv_reader import read_csv
from jaxloader.records.decoding import text_file, utf8_blocks
from jaxloader.records.json_scanner import IGNORED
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
    """Returns the records of a file in batches. Damage that hides where the next record starts raises `DataError`.

    Args:
        content: The result of `read_content`.
        fields: If given, the only fields that will be used. Others may be missing or not validated.
        size: The approximate number of bytes in a batch. For CSV and JSON lists it is at least one block.
        may_be_empty: Whether an empty file gives a warning instead of an error, as suits one shard of many.
    """
    name, fields = content.name, tuple(fields or ())
    if content.head.startswith(parquet_reader.MAGIC):
        return parquet_reader.parquet_batches(content, fields, size)
    blocks: Iterator[bytes] = filter(None, utf8_blocks(content))
    head = _first_blocks(blocks, name)
    blocks, sample = itertools.chain(head, blocks), b"".join(head).decode("utf-8", "surrogateescape")
    if not sample.strip(" \t\r\n\ufeff"):
        if not may_be_empty:
            raise DataError(f"{name} is empty. Export or download it again.")
        warn(f"{name} is empty.")
        return iter(())

    suffix, start = suffix_of(name), IGNORED.match(sample).end()  # type: ignore[union-attr]
    as_json = json_batches(blocks, name, fields, size, suffix in _LINES_SUFFIXES)
    if _JSON_START.match(sample, start):
        return as_json
    # This is a table, or JSON whose first record is damaged.
    lines = text_file(iter(head), "").readlines(2 * BLOCK_BYTES)
    if len(head) > 1 and len(lines) > 2:
        lines.pop()  # It may be incomplete.
    named_json, named_table = suffix in (".json", *_LINES_SUFFIXES), suffix in _TABLE_SUFFIXES
    objects = sum(map(bool, map(_JSON_LINE.match, lines)))
    bracketed = sample.startswith(("{", "["), start)
    if not named_table and (bracketed or 2 * objects > len(lines) or (named_json and objects)):
        return as_json
    if re.match(r"<(!doctype|html|\?xml)", sample[start : start + 10], re.I):
        raise DataError(f"{name} is a web page or XML, not records. Download the raw file, not its page.")
    if dialect := find_dialect(lines, named_table):
        return parsed_batches(name, blocks, size, functools.partial(read_csv, name=name, dialect=dialect))
    if named_json:
        return as_json
    raise DataError(
        f"{name}, line 1: this is not JSON, JSON Lines, Parquet, or a table with a header row. It starts with "
        f"{quoted(sample[:200].strip())}. Save the records in one of those formats."
    )


def _first_blocks(blocks: Iterator[bytes], name: str) -> list[bytes]:
    """Takes blocks up to the first one that is not blank, and one more."""
    head: list[bytes] = []
    for block in blocks:
        head.append(block)
        if len(head) > 1 and head[-2].strip():
            break
        if len(head) * BLOCK_BYTES > limits.MAX_CHARACTERS:
            raise DataError(f"{name}, line 1: {limits.TOO_BLANK}.")
    return head


def suffix_of(name: str) -> str:
    """Returns a file's suffix in lower case, ignoring any compression: ".csv" for "A.CSV.gz"."""
    return match[1] if (match := _SUFFIX.search(name.lower())) else ""
