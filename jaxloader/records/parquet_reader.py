"""The reader of Parquet files."""

import collections
import contextlib
import tempfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from jaxloader.errors import DataError
from jaxloader.extras import require
from jaxloader.records import limits
from jaxloader.records.batches import LazyRecordBatch, RecordBatch
from jaxloader.records.compression import FileContent
from jaxloader.records.fields import matching
from jaxloader.records.locations import JsonObject, RecordLocation, quoted
from jaxloader.records.nested_values import arrow_records

MAGIC = b"PAR1\x15"
"""This includes the first byte of a page header or of the footer, so that a CSV file may start with "PAR1"."""

# A row group states its encoded size, which counts a repeated value only once. So we decode few rows at a time.
_ROWS_PER_READ = 256
_CONVERSION_ERRORS = (ValueError, OverflowError, RecursionError)


class ParquetBatch(NamedTuple):
    """Rows that have been decoded, but not yet converted to Python objects."""

    file: str
    rows: Any
    """A `pyarrow.Table`."""
    first: int
    """The index of the first row in the file."""

    def read(self) -> RecordBatch:
        entries = range(self.first, self.first + len(self.rows))
        if self.rows.nbytes <= limits.MAX_CHARACTERS:
            with contextlib.suppress(*_CONVERSION_ERRORS):
                return RecordBatch(self.file, arrow_records(self.rows), None, entries)
        return RecordBatch(self.file, list(map(self._record_or_error, entries)), None, entries)

    def _record_or_error(self, entry: int) -> JsonObject | DataError:
        row, location = self.rows.slice(entry - self.first, 1), RecordLocation(self.file, None, entry, entry)
        if row.nbytes > limits.MAX_CHARACTERS:
            return DataError(f"{location}: {limits.TOO_LARGE}.")
        record: JsonObject = {}
        for name in row.schema.names:
            try:
                record |= arrow_records(row.select([name]))[0]
            except _CONVERSION_ERRORS as error:
                return DataError(
                    f"{location}: the field {quoted(name)} cannot be read ({str(error)!r:.200}). "
                    "Fix or remove the record."
                )
        return record


def parquet_batches(content: FileContent, fields: tuple[str, ...], size: int) -> Iterator[LazyRecordBatch]:
    """Yields all rows of a file, in batches of about `size` bytes."""
    file = content.plain
    with contextlib.ExitStack() as stack:
        if not (file and file.seekable()):  # Reading starts with the footer, so the file must be seekable.
            file = stack.enter_context(tempfile.TemporaryFile())
            file.writelines(content.blocks)
        parquet, first_row = open_parquet(file, content.name), 0
        for index in range(parquet.num_row_groups):
            yield from row_group_batches(parquet, content.name, index, first_row, fields, size)
            first_row += parquet.metadata.row_group(index).num_rows


def open_parquet(file: IO[bytes], name: str, metadata: Any = None) -> Any:
    """Returns a `pyarrow.parquet.ParquetFile`. If `metadata` is given, the footer is not read again."""
    with parquet_errors(name):
        parquet = _import("pyarrow.parquet").ParquetFile(
            file, metadata=metadata, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        counts = collections.Counter(parquet.schema_arrow.names)
    for column, count in counts.items():
        if count > 1:
            raise DataError(f"{name}: {count} columns are named {quoted(column)}. Keep one of them.")
    return parquet


def row_group_batches(
    parquet: Any, name: str, index: int, first_row: int, fields: tuple[str, ...], size: int
) -> Iterator[ParquetBatch]:
    """Yields the rows of one row group.

    Args:
        parquet: A file from `open_parquet`.
        name: The file's name, for messages.
        index: The index of the row group.
        first_row: The number of rows in the earlier row groups.
        fields: The columns to read. If it is empty, all are read.
        size: The approximate number of bytes in a batch.
    """
    arrow = _import("pyarrow")
    with parquet_errors(name):
        names, group = tuple(parquet.schema_arrow.names), parquet.metadata.row_group(index)
        # If a field is missing, read all columns, so that the error can list them.
        all_found = fields and all(matching(names, (field,)) for field in fields)
        columns = list(dict.fromkeys(matching(names, fields))) if all_found else None
        step = max(1, min(_ROWS_PER_READ, size * group.num_rows // max(1, group.total_byte_size)))
        pieces, count = parquet.iter_batches(step, [index], columns, use_threads=False), 0
        for piece in pieces:
            joined, room = [piece], size - piece.nbytes
            while room > size / 4 and (piece := next(pieces, None)) is not None:
                joined.append(piece)
                room -= piece.nbytes
            yield ParquetBatch(name, arrow.Table.from_batches(joined), first_row + count)
            count += sum(map(len, joined))
    if count != group.num_rows:
        raise _damaged(name, f"a row group has {count:,} of its {group.num_rows:,} rows")


@contextlib.contextmanager
def parquet_errors(name: str) -> Iterator[None]:
    """Turns Arrow's errors about a damaged file into `DataError`, and lets I/O errors pass."""
    # Look the class up now. An unfinished reader may be closed at exit, when pyarrow's names are gone.
    damage = (_import("pyarrow").ArrowException, OSError, UnicodeDecodeError)
    try:
        yield
    except damage as error:
        # Arrow also reports damage as a plain OSError. A real I/O error has an errno or is of a subclass.
        if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
            raise
        raise _damaged(name, f"{str(error).strip()!r:.200}") from None


def _damaged(name: str, detail: str) -> DataError:
    return DataError(f"{name}: the Parquet file is cut off or damaged ({detail}). Download or copy it again.")


def _import(module: str) -> Any:
    return require(module, "parquet", "Reading a Parquet file")
