"""Reads the records that a user gives: paths, a table in memory, or any iterable."""

import contextlib
import itertools
import os
import re
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxloader.errors import DataError
from jaxloader.records import limits
from jaxloader.records.batches import LazyRecordBatch, flatten_batches
from jaxloader.records.compression import FileContent, read_content
from jaxloader.records.formats import RECORD_SUFFIXES, read_batches, suffix_of
from jaxloader.records.locations import ErrorHandler, LocatedRecord, RecordList, locations_of
from jaxloader.records.nested_values import table_records
from jaxloader.storage.discovery import (
    StorageOptions,
    list_files,
    locate_all,
    missing_shard_warnings,
    mixed_split_warnings,
)
from jaxloader.storage.locations import Location
from jaxloader.terminal import warn

_PATH = re.compile(r"\S*[/*]\S*")
_METADATA_FILES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
"""Hugging Face's `datasets` writes these next to its records."""


def load_records(path: str | os.PathLike[str] | list[str | os.PathLike[str]]) -> list[dict[str, Any]]:
    r"""Reads JSON, JSON Lines, CSV, TSV or Parquet files into a list of dicts.

    Use it to inspect, filter or change records before you build a dataset from them. The format, the
    compression and the text encoding are detected from the content.

    Args:
        path: A file, a folder, a glob or a URL, or a list of those.

    Returns:
        The records, in order. The list remembers the file and line of each record, so that a dataset's errors
        can name them.

    Raises:
        DataError: If a record cannot be read. The message names its file, line and field.

    Example:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "sums.csv")
        ...     _ = path.write_text("prompt;completion\n1 + 1;2\n")
        ...     load_records(path)
        [{'prompt': '1 + 1', 'completion': '2'}]
    """
    origins = list(iter_file_records(path))
    return RecordList((record for record, _ in origins), origins)


def iter_file_records(path: object) -> Iterator[LocatedRecord]:
    """Like `iter_records`, but accepts only paths."""
    if (files := record_files(path)) is None:
        raise TypeError(
            f"path must be the path of one file, a folder, a glob or a URL, or a list of those, not {path!r:.60}"
        )
    return iter_records(files)


def iter_records(records: Any, on_bad: ErrorHandler | None = None) -> Iterator[LocatedRecord]:
    """Yields each record of files, a table or an iterable, with its location.

    If `on_bad` is given, it receives the error of each record that cannot be parsed, and reading continues.
    """
    if isinstance(records, RecordList):
        return locations_of(records)
    if files := record_files(records):
        return _file_records(files, on_bad)
    if isinstance(records, Mapping):
        raise TypeError(
            f"records must be a path or an iterable of records, not a mapping with the keys "
            f"{list(records)!r:.80}. Pass [record] for one record, or choose one split of a dataset."
        )
    if (rows := table_records(records)) is not None:
        records = rows
    elif not isinstance(records, Iterable) and not hasattr(records, "__getitem__"):
        raise TypeError(f"records must be a path or an iterable of records, not {records!r:.60}")
    elif not isinstance(records, Iterable) and hasattr(records, "__len__"):  # It may never raise IndexError.
        records = map(records.__getitem__, range(len(records)))
    return locations_of(records)


def record_files(records: object, storage_options: StorageOptions = None) -> list[Location] | None:
    """Returns the files that `records` names, in order, or None if it is not a path or a list of paths.

    The result can be passed in place of `records`, so that folders are listed and warnings given only once.
    """
    given: Sequence = records if isinstance(records, list | tuple) else [records]
    if not given or not all(isinstance(item, str | bytes | os.PathLike | Location) for item in given):
        return None
    if isinstance(given[0], Location):
        return list(given)
    paths = list(map(os.fsdecode, given))
    if isinstance(records, list | tuple) and isinstance(given[0], str) and not _looks_like_path(paths[0]):
        return None  # This is a list of texts. The caller will report that they are not records.
    return [file for location in locate_all(paths, storage_options) for file in _record_files_at(location)]


def has_record_suffix(file: Location) -> bool:
    """Returns whether the file's name is that of a file of records."""
    return suffix_of(file.name) in RECORD_SUFFIXES and file.name not in _METADATA_FILES


def _looks_like_path(text: str) -> bool:
    return bool(_PATH.fullmatch(text)) or suffix_of(text) in RECORD_SUFFIXES or os.path.exists(text)


def _record_files_at(location: Location) -> list[Location]:
    try:
        files = list_files(location)
    except FileNotFoundError:
        if os.path.isdir(location.path):
            raise IsADirectoryError(
                f"{location} is a folder that has no files. Pass a file of records."
            ) from None
        raise
    wanted = [file for file in files if has_record_suffix(file)]
    if wanted and (others := sorted(set(files) - set(wanted), key=str)):
        names = ", ".join(file.name for file in others[:5])
        more = f" and {len(others) - 5:,} more" if len(others) > 5 else ""
        warn(
            f"Skipped files in {location} that are not data: {names}{more}. To choose the files yourself, "
            "pass a glob or a list."
        )
    files = wanted or files
    if files != [location]:  # A user who names one shard wants only that shard.
        for warning in (*missing_shard_warnings(files), *mixed_split_warnings([file.path for file in files])):
            warn(warning)
    return files


def _file_records(files: list[Location], on_bad: ErrorHandler | None) -> Iterator[LocatedRecord]:
    # Otherwise the traceback of a bad record's error would keep its file open.
    with contextlib.closing(_file_batches(files)) as batches:
        yield from flatten_batches(batches, on_bad)


def _file_batches(files: list[Location]) -> Generator[LazyRecordBatch, None, None]:
    for location in files:
        with location.open() as file:
            content = read_content(file, str(location))
            if not content.plain and file.seekable():
                _check_expansion(content, location.info().size)
                file.seek(0)
                content = read_content(file, content.name)
            yield from read_batches(content, may_be_empty=len(files) > 1)


def _check_expansion(content: FileContent, compressed_size: int) -> None:
    """Refuses a decompression bomb before its records can fill the memory."""
    for size in itertools.accumulate(map(len, content.blocks)):
        if size > max(limits.MAX_CHARACTERS, limits.MAX_EXPANSION * compressed_size):
            raise DataError(
                f"{content.name}: its {compressed_size:,} bytes expand to more than {size:,}, which exceeds the "
                f"limit of {limits.MAX_EXPANSION} times its size. If that is expected, decompress the file first."
            )
