"""The fast reader of JSON Lines. It cuts a file into batches of bytes that can be parsed independently."""

import functools
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jiter

from jaxloader.records import limits
from jaxloader.records.batches import LazyRecordBatch, RecordBatch, batch_of, parsed_batches
from jaxloader.records.decoding import count_newlines
from jaxloader.records.fields import matching
from jaxloader.records.json_reader import read_json
from jaxloader.records.json_scanner import SCALAR_TYPES, spelled_float
from jaxloader.records.locations import JsonObject

RECORD_BOUNDARY = re.compile(rb"\}\r?\n(?=\{)")
"""In valid JSON, this occurs only between two top-level objects, even if they are pretty-printed."""
FIRST_BOUNDARY_WITHIN = 1 << 20
"""A file that has no boundary within this many bytes is parsed as one long JSON value."""

_MAX_KEYS = 1000  # Every distinct key is looked up in every record.
_PLAIN_TYPES = SCALAR_TYPES | {str}


class JsonLinesBatch(NamedTuple):
    """Bytes of a file that start on `line`, and that start and end at record boundaries."""

    file: str
    data: bytes
    line: int
    fields: tuple[str, ...]
    """The fields that will be used. If it is empty, all are."""

    def read(self) -> RecordBatch:
        try:
            records = self._parse_lines()
        except ValueError:  # The general reader accepts more layouts, and explains the errors.
            return batch_of(self.file, list(read_json(iter([self.data]), self.file, self.line)))
        return RecordBatch(self.file, records, range(self.line, self.line + len(records)), None)

    def _parse_lines(self) -> list[JsonObject]:
        """Parses one object from each line, and raises `ValueError` for anything else."""
        records = [
            jiter.from_json(line, cache_mode="keys", catch_duplicate_keys=True, float_mode="lossless-float")
            for line in (self.data.splitlines() if b"\r" in self.data else io.BytesIO(self.data))
        ]
        if set(map(type, records)) != {dict} or len(keys := tuple(set().union(*records))) > _MAX_KEYS:
            raise ValueError
        for key in matching(keys, self.fields) if self.fields else keys:
            if not _PLAIN_TYPES.issuperset(map(type, map(dict.get, records, itertools.repeat(key)))):
                for record in records:
                    if type(record.get(key)) not in _PLAIN_TYPES:
                        record[key] = _convert_floats(record[key], depth=2)
        return records


def _convert_floats(value: Any, depth: int) -> object:
    """Replaces jiter's floats in `value` with Python floats that remember their spelling."""
    if type(value) is jiter.LosslessFloat:
        return spelled_float(bytes(value).decode())
    if depth > limits.MAX_DEPTH:
        raise ValueError
    if not _PLAIN_TYPES.issuperset(map(type, value.values() if type(value) is dict else value)):
        for key, item in value.items() if type(value) is dict else enumerate(value):
            if type(item) not in _PLAIN_TYPES:
                value[key] = _convert_floats(item, depth + 1)
    return value


def json_batches(
    blocks: Iterator[bytes],
    name: str,
    fields: tuple[str, ...],
    size: int,
    named_jsonl: bool = True,
    first_line: int | None = None,
) -> Iterator[LazyRecordBatch]:
    """Cuts JSON into batches at record boundaries. What has none, such as one long list, is parsed here.

    Args:
        blocks: The content, in UTF-8.
        name: The file's name, for messages.
        fields: The fields that will be used. If it is empty, all are.
        size: The approximate number of bytes in a batch.
        named_jsonl: Whether the file has a suffix of JSON Lines.
        first_line: If given, `blocks` are a part of a JSON Lines file, which starts at a record on this line.
    """
    buffer, line, is_jsonl = bytearray(), first_line or 1, first_line is not None
    for block in blocks:
        searched = len(buffer) - 3  # A boundary may span two blocks.
        buffer += block
        limit = limits.MAX_CHARACTERS if is_jsonl else size + FIRST_BOUNDARY_WITHIN
        if len(buffer) > limit or buffer[:1] != b"{":
            break
        while boundary := RECORD_BOUNDARY.search(buffer, max(size, searched)):
            data, searched, is_jsonl = bytes(memoryview(buffer)[: boundary.end()]), 0, True
            del buffer[: len(data)]
            yield JsonLinesBatch(name, data, line, fields)
            line += len(data.splitlines()) if b"\r" in data else count_newlines(data)
    else:
        if buffer and (is_jsonl or RECORD_BOUNDARY.search(buffer)):
            yield JsonLinesBatch(name, bytes(buffer), line, fields)
            return
    parse = functools.partial(read_json, name=name, line=line if is_jsonl else None, named_jsonl=named_jsonl)
    yield from parsed_batches(name, itertools.chain([bytes(buffer)], blocks), size, parse)
