"""Reads files of records: decompression, text decoding, the parsers of each format, and field lookup."""

# ruff: noqa: F401
from jaxloader.records.batches import LazyRecordBatch, RecordBatch, flatten_batches
from jaxloader.records.compression import FileContent, read_content
from jaxloader.records.decoding import find_surrogate, read_text, stream_text
from jaxloader.records.fields import Raw, describe, field, fold, text_field
from jaxloader.records.formats import RECORD_SUFFIXES, read_batches, suffix_of
from jaxloader.records.load import iter_file_records, iter_records, load_records, record_files
from jaxloader.records.locations import (
    JsonObject,
    LocatedRecord,
    RecordList,
    RecordLocation,
    known_locations,
    quoted,
    with_locations,
)
from jaxloader.records.nested_values import parse_nested
