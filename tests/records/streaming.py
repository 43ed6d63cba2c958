"""Reads an open file, so that a test can give a pipe or a failing disk."""

from jaxloader.records import read_batches, read_content
from jaxloader.records.batches import flatten_batches


def stream_records(file, name, on_bad=None):
    return flatten_batches(read_batches(read_content(file, name)), on_bad)
