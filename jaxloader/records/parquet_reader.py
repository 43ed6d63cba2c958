"""Records from Parquet, a few rows at a time."""

import collections
import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxloader.errors import DataError
from jaxloader.extras import require
from jaxloader.records import limits
from jaxloader.records.batches import LazyRecordBatch, RecordBatch
from jaxloader.records.compression import FileContent
from jaxloader.records.fields import matching
from jaxloader.records.locations import JsonObject, RecordLocation, quoted
from jaxloader.records.nested_values import arrow_records

MAGIC = b"PAR1\x15"  # With the first byte of a page header or the footer, so that a CSV may begin "PAR1".
_BATCH_ROWS = 256  # A group's stated size is of its encoded pages, and a repeated value is there only once.
_UNREADABLE = (ValueError, OverflowError, RecursionError)


class _Rows(NamedTuple):
    file: str
    rows: Any
    """A `pyarrow.Table`."""
    first: int

    def read(self) -> RecordBatch:
        entries = range(self.first, self.first + len(self.rows))
        if self.rows.nbytes <= limits.MAX_CHARACTERS:
            with contextlib.suppress(*_UNREADABLE):
                return RecordBatch(self.file, arrow_records(self.rows), None, entries)
        return RecordBatch(self.file, list(map(self._record, entries)), None, entries)

    def _record(self, entry: int) -> JsonObject | DataError:
        row, place = self.rows.slice(entry - self.first, 1), RecordLocation(self.file, None, entry, entry)
        if row.nbytes > limits.MAX_CHARACTERS:
            return DataError(f"{place}: {limits.TOO_LARGE}.")
        record: JsonObject = {}
        for name in row.schema.names:
            try:
                record |= arrow_records(row.select([name]))[0]
            except _UNREADABLE as error:
                return DataError(
                    f"{place}: the field {quoted(name)} cannot be read ({str(error)!r:.200}). "
                    "Mend or remove the record."
                )
        return record


def parquet_batches(content: FileContent, fields: tuple[str, ...], size: int) -> Iterator[LazyRecordBatch]:
    arrow = require("pyarrow", "parquet", "Reading a Parquet file")
    parquet = require("pyarrow.parquet", "parquet", "Reading a Parquet file")
    name, file = content.name, content.plain
    with contextlib.ExitStack() as stack:
        if not (file and file.seekable()):  # Its table of contents is at the end.
            file = stack.enter_context(tempfile.TemporaryFile())
            file.writelines(content.blocks)
        try:
            table = parquet.ParquetFile(
                file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
            yield from _runs(arrow, table, name, fields, size)
        except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
            # Arrow reports damage as a bare OSError too. One with a number or a type is the file system's.
            if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
                raise
            raise DataError(
                f"{name}: the Parquet file is cut off or damaged ({str(error).strip()!r:.200}). "
                "Download or copy it again."
            ) from None


def _runs(arrow: Any, table: Any, name: str, fields: tuple[str, ...], size: int) -> Iterator[LazyRecordBatch]:
    names = tuple(table.schema_arrow.names)
    for column, count in collections.Counter(names).items():
        if count > 1:
            raise DataError(f"{name}: {count} columns are named {quoted(column)}. Keep one of them.")
    # Where a field is missing, the error is to list all that are there.
    found = fields and all(matching(names, (field,)) for field in fields)
    columns = list(dict.fromkeys(matching(names, fields))) if found else None
    first = 0
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        rows = max(1, min(_BATCH_ROWS, size * group.num_rows // max(1, group.total_byte_size)))
        end, batches = first + group.num_rows, table.iter_batches(rows, [index], columns, use_threads=False)
        for batch in batches:
            held, room = [batch], size - batch.nbytes
            while room > size / 4 and (batch := next(batches, None)) is not None:
                held.append(batch)
                room -= batch.nbytes
            yield _Rows(name, arrow.Table.from_batches(held), first)
            first += sum(map(len, held))
        if first != end:
            raise OSError(f"a group of {group.num_rows:,} rows holds {first - end + group.num_rows:,}")
