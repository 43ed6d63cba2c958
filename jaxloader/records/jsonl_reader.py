"""JSON Lines cut into runs of bytes, which are parsed quickly and apart from each other."""

import functools
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jiter

from jaxloader.records import limits
from jaxloader.records.batches import LazyRecordBatch, RecordBatch, batch_of, tables
from jaxloader.records.decoding import count_newlines
from jaxloader.records.fields import matching
from jaxloader.records.json_reader import read_json
from jaxloader.records.json_scanner import SCALARS, spelled_float
from jaxloader.records.locations import JsonObject

# In valid JSON this stands only between two values at the top level, however they are laid out.
_BORDER = re.compile(rb"\}\r?\n(?=\{)")
_FIRST_RECORD = 1 << 20  # A file with no border this early is taken for one long value.
_MAX_KEYS = 1000  # Each is looked for in every record.
_FINISHED = SCALARS | {str}


class _Lines(NamedTuple):
    file: str
    data: bytes
    line: int
    fields: tuple[str, ...]

    def read(self) -> RecordBatch:
        try:
            records = self._one_a_line()
        except ValueError:  # The general reader takes more, and says what is wrong with the rest.
            return batch_of(self.file, list(read_json(iter([self.data]), self.file, self.line)))
        return RecordBatch(self.file, records, range(self.line, self.line + len(records)), None)

    def _one_a_line(self) -> list[JsonObject]:
        records = [
            jiter.from_json(line, cache_mode="keys", catch_duplicate_keys=True, float_mode="lossless-float")
            for line in (self.data.splitlines() if b"\r" in self.data else io.BytesIO(self.data))
        ]
        if set(map(type, records)) != {dict} or len(keys := tuple(set().union(*records))) > _MAX_KEYS:
            raise ValueError
        for key in matching(keys, self.fields) if self.fields else keys:
            if not _FINISHED.issuperset(map(type, map(dict.get, records, itertools.repeat(key)))):
                for record in records:
                    if type(record.get(key)) not in _FINISHED:
                        record[key] = _finished(record[key], 2)
        return records


def _finished(value: Any, depth: int) -> object:
    """`value` with our floats in place of the parser's."""
    if type(value) is jiter.LosslessFloat:
        return spelled_float(bytes(value).decode())
    if depth > limits.MAX_DEPTH:
        raise ValueError
    if not _FINISHED.issuperset(map(type, value.values() if type(value) is dict else value)):
        for key, item in value.items() if type(value) is dict else enumerate(value):
            if type(item) not in _FINISHED:
                value[key] = _finished(item, depth + 1)
    return value


def json_batches(
    blocks: Iterator[bytes], name: str, fields: tuple[str, ...], size: int, named_lines: bool
) -> Iterator[LazyRecordBatch]:
    """Cuts a file between its objects. What cannot be cut, such as one long list, is parsed here."""
    held, line = bytearray(), 1
    for block in blocks:
        searched = len(held) - 3
        held += block
        if len(held) > (limits.MAX_CHARACTERS if line > 1 else size + _FIRST_RECORD) or held[:1] != b"{":
            break
        while border := _BORDER.search(held, max(size, searched)):
            data, searched = bytes(memoryview(held)[: border.end()]), 0
            del held[: len(data)]
            yield _Lines(name, data, line, fields)
            line += len(data.splitlines()) if b"\r" in data else count_newlines(data)
    else:
        if line > 1 or _BORDER.search(held):
            yield _Lines(name, bytes(held), line, fields)
            return
    read = functools.partial(read_json, name=name, line=line if line > 1 else None, named_lines=named_lines)
    yield from tables(name, itertools.chain([bytes(held)], blocks), size, read)
