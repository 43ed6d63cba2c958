"""The inputs of `tokenize`: which files or records it reads, and how files are grouped into parts."""

import collections
import glob
import io
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any, NamedTuple

from jaxloader.corpus.discovery import abbreviate, is_metadata
from jaxloader.corpus.writer import is_corpus_file
from jaxloader.processes import ahead
from jaxloader.records import LocatedRecord, iter_records, suffix_of
from jaxloader.records.load import has_record_suffix
from jaxloader.storage.discovery import StorageOptions, list_files, locate_all, missing_shard_warnings
from jaxloader.storage.locations import Location
from jaxloader.terminal import warn

_PREFETCH_BYTES = 1 << 20  # Remote files up to this size are downloaded ahead of the reader.
_PREFETCH_FILES = 32
_URL = re.compile(r"\w+://")
_TEXT = re.compile(r"\s|\A[^./*]+\Z")  # It has white space, or nothing that most paths have.


class InputFile(NamedTuple):
    """A file to read."""

    location: Location
    name: str
    """The name that the corpus gives it in the origins of documents."""
    size: int
    version: str | None
    """A value that changes whenever the content does, or None if the server gives none."""


class Part(NamedTuple):
    """What one reader turns into shards: several small files, one large file, or an iterable of records."""

    number: int
    files: tuple[InputFile, ...] = ()
    records: Iterator[LocatedRecord] | None = None

    @property
    def size(self) -> int:
        return total_size(self.files)


def paths_or_records(inputs: Any) -> list[object] | Iterator[LocatedRecord]:
    """Returns a list of paths, or else an iterator over records and their locations. The first item decides."""
    if isinstance(inputs, str | os.PathLike):
        return [_refuse_text(inputs)]
    if isinstance(inputs, list | tuple) and inputs and _is_path(inputs[0]):
        return list(map(_refuse_text, inputs))
    if isinstance(inputs, Mapping) and all(_is_path(key) and not _is_text(key) for key in inputs):
        return list(inputs)
    records = iter_records(inputs)
    head = list(itertools.islice(records, 1))
    records = itertools.chain(head, records)
    if not head or _is_path(head[0][0]):
        return [_refuse_text(path) for path, _ in records]
    if not isinstance(first := head[0][0], Mapping | None):
        raise TypeError(
            f'Each item of inputs is expected to be a path, a URL or a record such as {{"text": "Hello"}}, but '
            f"the first is {first!r:.60} ({type(first).__name__})."
        )
    return records


def _is_path(item: object) -> bool:
    return isinstance(item, str | os.PathLike)


def _is_text(item: object) -> bool:
    """Whether this is a string that names no file, and looks more like text than like a misspelled path."""
    if not isinstance(item, str) or _URL.match(item) or not _TEXT.search(item):
        return False
    path = os.path.expanduser(item)
    return "\0" in path or not (os.path.lexists(path) or any(glob.iglob(path, recursive=True)))


def _refuse_text(item: object) -> object:
    if _is_text(item):
        shown = repr(item) if "\n" in str(item) or len(str(item)) > 200 else item
        raise FileNotFoundError(
            f"There is no file at {shown:.200}. A string is always read as a path. To tokenize the text itself, "
            'pass records in Python, as in [{"text": ...}].'
        )
    return item


def list_inputs(
    paths: Iterable[object], options: StorageOptions, output: Location | None = None
) -> list[InputFile]:
    """Lists the files that paths, folders, globs and URLs refer to, except those of a corpus in `output`."""
    files: list[Location] = []
    for given in locate_all(paths, options):
        found = [
            file
            for file in list_files(given)
            if not (output and is_corpus_file(file.name) and file.parent.real_path == output.real_path)
        ]
        if not found:
            raise FileNotFoundError(
                f"There is no file at {given}, apart from the corpus being written there."
            )
        if skipped := _non_data_files(found):
            names = abbreviate([file.name for file in found if file in skipped])
            warn(
                f"Skipped files in {given} that are not data: {names}. To read such a file, name it as an input."
            )
        if found != [given]:  # If the user names one file of a set, they mean only that one.
            for warning in missing_shard_warnings(found):
                warn(warning)
        files += [file for file in found if file not in skipped]
    if not files:
        raise ValueError("inputs is empty. Give at least one file, folder, glob, URL or record.")
    path, count = collections.Counter(file.path for file in files).most_common(1)[0]
    if count > 1:
        warn(f"{path} is among the inputs {count} times, and is read each time.")
    named = zip(files, relative_names(files), strict=True)
    return [InputFile(file, name, *file.info()[:2]) for file, name in named]


def relative_names(files: list[Location]) -> list[str]:
    """Returns the files' paths relative to the folder that holds them all, which are the same on any machine."""
    paths = [file.path for file in files]
    shared = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071  commonpath would break URLs.
    return [path[shared:] for path in paths]


def _non_data_files(files: list[Location]) -> set[Location]:
    """Returns files such as README.md that come with a dataset. In a folder of Markdown or code, all is data."""
    if records := set(filter(has_record_suffix, files)):
        return {file for file in files if file not in records and is_metadata(file.name)}
    notes = {file for file in files if is_metadata(file.name.partition(".")[0])}
    return notes if {suffix_of(file.name) for file in files if file not in notes} == {".txt"} else set()


def total_size(files: Iterable[InputFile]) -> int:
    return sum(file.size for file in files)


def group_into_parts(files: list[InputFile], size: int) -> list[Part]:
    """Groups consecutive files into parts of at most `size` bytes. A larger file is a part by itself."""
    groups: list[list[InputFile]] = []
    room = 0
    for file in files:
        if not groups or file.size > room:
            groups.append([])
            room = size
        groups[-1].append(file)
        room -= file.size
    return [Part(number, tuple(group)) for number, group in enumerate(groups)]


def open_files(files: Iterable[InputFile]) -> Iterator[tuple[InputFile, IO[bytes]]]:
    """Yields each file, open until the next is taken. Small remote files are downloaded ahead, many at once."""
    pool = ThreadPoolExecutor(_PREFETCH_FILES, thread_name_prefix="jaxloader-fetch")

    def prefetch(file: InputFile) -> tuple[InputFile, Future[bytes | None] | None]:
        is_small = file.location.remote and 0 < file.size <= _PREFETCH_BYTES
        return file, pool.submit(file.location.read) if is_small else None

    try:
        for file, download in ahead(map(prefetch, files), _PREFETCH_FILES):
            data = download.result() if download else None
            with file.location.open() if data is None else io.BytesIO(data) as stream:
                yield file, stream
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
