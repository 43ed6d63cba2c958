"""Records from whatever a user gives: files, a table in memory, or any iterable."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxloader.errors import DataError
from jaxloader.records import limits
from jaxloader.records.batches import LazyRecordBatch
from jaxloader.records.compression import FileContent, read_content
from jaxloader.records.formats import RECORD_SUFFIXES, flatten_batches, read_batches, suffix_of
from jaxloader.records.locations import ErrorHandler, LocatedRecord, RecordList, RecordLocation, locations_of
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


def load_records(path: str | os.PathLike[str] | list[str | os.PathLike[str]]) -> list[dict[str, Any]]:
    r"""The records of JSON, JSON Lines, CSV, TSV or Parquet files, plain or compressed, as dicts.

    `path` is a file, a folder, a glob or a URL, or a list of those. Format, compression and encoding are found
    from the content. A bad record raises `DataError` with its file, line and field. The list remembers each
    record's line, so that a dataset's errors can name it too.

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
    """As `iter_records`, but for paths alone."""
    if (files := record_files(path)) is None:
        raise TypeError(
            f"path must be the path of one file, a folder, a glob or a URL, or a list of those, not {path!r:.60}"
        )
    return iter_records(files)


def iter_records(records: Any, on_bad: ErrorHandler | None = None) -> Iterator[LocatedRecord]:
    """Each record of files or an iterable, with its place.

    With `on_bad`, the error of a record that cannot be parsed goes there, and reading goes on.
    """
    if isinstance(records, RecordList):
        return locations_of(records)
    if files := record_files(records):
        return flatten_batches(file_batches(files), on_bad)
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
    return ((record, RecordLocation(None, None, number)) for number, record in enumerate(records))


_PATH = re.compile(r"\S*[/*]\S*")
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
"""What Hugging Face's `datasets` writes beside its records."""


def record_files(records: object, storage_options: StorageOptions = None) -> list[Location] | None:
    """The files that `records` names, in order, or None if it is no path or list of paths.

    The result can be given in place of `records`, which lists and warns only once.
    """
    given: Sequence = records if isinstance(records, list | tuple) else [records]
    if not given or not all(isinstance(item, str | bytes | os.PathLike | Location) for item in given):
        return None
    if isinstance(given[0], Location):
        return list(given)
    paths = list(map(os.fsdecode, given))
    if isinstance(records, list | tuple) and isinstance(given[0], str) and not _looks_like_path(paths[0]):
        return None  # Texts, which are to be refused as records.
    return [file for location in locate_all(paths, storage_options) for file in _files_at(location)]


def has_record_suffix(file: Location) -> bool:
    return suffix_of(file.name) in RECORD_SUFFIXES and file.name not in _METADATA


def _looks_like_path(text: str) -> bool:
    return bool(_PATH.fullmatch(text)) or suffix_of(text) in RECORD_SUFFIXES or os.path.exists(text)


def _files_at(location: Location) -> list[Location]:
    try:
        files = list_files(location)
    except FileNotFoundError:
        if os.path.isdir(location.path):
            raise IsADirectoryError(
                f"{location} is a folder without files. Give a file of records."
            ) from None
        raise
    wanted = [file for file in files if has_record_suffix(file)]
    if wanted and (others := sorted(set(files) - set(wanted), key=str)):
        warn(
            f"{location}: files that are not named as records are left out ({len(others):,}: "
            f"{', '.join(file.name for file in others[:5])}). To choose the files, give a glob or a list."
        )
    files = wanted or files
    if files != [location]:  # One part that is named by itself is meant by itself.
        for warning in (*missing_shard_warnings(files), *mixed_split_warnings([file.path for file in files])):
            warn(warning)
    return files


def file_batches(files: list[Location]) -> Iterator[LazyRecordBatch]:
    """The runs of files whose records are all to be kept."""
    for location in files:
        with location.open() as file:
            content = read_content(file, str(location))
            if not content.plain and file.seekable():
                _refuse_bomb(content, location.info().size)
                file.seek(0)
                content = read_content(file, content.name)
            yield from read_batches(content, may_be_empty=len(files) > 1)


def _refuse_bomb(content: FileContent, packed: int) -> None:
    """Measures a compressed file first, which is quick beside filling the memory with its records."""
    for size in itertools.accumulate(map(len, content.blocks)):
        if size > max(limits.MAX_CHARACTERS, limits.MAX_EXPANSION * packed):
            raise DataError(
                f"{content.name}: its {packed:,} bytes expand to over {size:,}, past the limit of "
                f"{limits.MAX_EXPANSION} times. If that is right, decompress the file first."
            )
