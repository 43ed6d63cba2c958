"""Reads the inputs of `tokenize` in order, and cuts them into tasks.

One thread does this for each part of the input, so it leaves as much as it can to the workers.
"""

import itertools
import re
from collections.abc import Iterable, Iterator

import numpy as np

from jaxloader.corpus.output import Origins, origins_of
from jaxloader.errors import DataError
from jaxloader.prepare import long_documents
from jaxloader.prepare.inputs import InputFile, Part, open_files
from jaxloader.prepare.origins import RecordOrigins
from jaxloader.prepare.separators import LongDocument, split_at_separator
from jaxloader.prepare.tasks import BadRecord, Documents, Settings, Task, UnparsedRecords
from jaxloader.records import (
    RECORD_SUFFIXES,
    FileContent,
    LocatedRecord,
    RecordLocation,
    read_batches,
    read_content,
    read_text,
    suffix_of,
    text_field,
)
from jaxloader.records.decoding import find_surrogate
from jaxloader.records.fields import path_prefixes
from jaxloader.records.keeping import kept_value
from jaxloader.records.parquet_reader import MAGIC as PARQUET_MAGIC
from jaxloader.terminal import warn

# The time and memory that a document costs beside its text, expressed in characters.
_DOCUMENT_COST = 128
_MEANINGFUL_SUFFIX = re.compile(r"\.(?!(gz|gzip|zst|zstd|bz2|xz)$)[a-z][a-z0-9]*")
_JSON_OBJECT = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


def read_tasks(part: Part, settings: Settings) -> Iterator[tuple[Task, int]]:
    """Yields each task of a part, with how many of the part's bytes or records have been read."""
    if part.records is not None:
        return _tasks_from_records(part.records, settings)
    return _merge_small(_tasks_from_files(part.files, settings), settings.task_size)


# Files


def holds_records(name: str, content: FileContent) -> bool:
    """Returns whether a file holds records or plain text.

    Text can look like anything, so the file's suffix decides. The content is used only if there is no suffix.
    """
    suffix = suffix_of(name)
    if suffix in RECORD_SUFFIXES or content.head.startswith(PARQUET_MAGIC):
        return True
    has_suffix = bool(_MEANINGFUL_SUFFIX.fullmatch(suffix))
    looks_like_json = bool(_JSON_OBJECT.match(content.head[:256]))
    if looks_like_json and has_suffix:
        warn(
            f"{content.name} is read as one text, but looks like JSON. If it holds records, rename it to end in "
            ".jsonl."
        )
    return looks_like_json and not has_suffix


def _tasks_from_files(files: Iterable[InputFile], settings: Settings) -> Iterator[tuple[Task, int]]:
    position = 0
    for file, stream in open_files(files):
        content = read_content(stream, str(file.location))
        if holds_records(file.name, content):
            batches = read_batches(
                content, (settings.field, *path_prefixes(settings.keep)), size=settings.task_size
            )
            tasks: Iterable[Task] = (UnparsedRecords(file.name, batch) for batch in batches)
        else:
            tasks = _tasks_from_text_file(file.name, content, settings)
        for task in tasks:
            yield task, position + stream.tell()
        position += file.size


def _tasks_from_text_file(name: str, content: FileContent, settings: Settings) -> Iterator[Documents]:
    blocks = read_text(content)
    try:
        # An error at the start makes this a bad file, which can be skipped. A later one always stops the run.
        start = list(itertools.islice(blocks, 2))
        if settings.keep:
            raise DataError(
                f"{content.name} is a text file, so it has no fields to keep. With keep, give only files of records."
            )
    except DataError as error:
        yield Documents([], [], bad=[(0, error)])
        return

    blocks = itertools.chain(start, blocks)
    if settings.separator is not None:
        for found in split_at_separator(blocks, settings.separator, content.name):
            if isinstance(found, LongDocument):
                yield from _tasks_from_long_document(
                    found.blocks, Origins(name, "line", found.line), settings
                )
            else:
                origins = origins_of(name, "line", np.array(found.lines))
                yield Documents(found.texts, origins, from_text_files=True)
    elif len(start) < 2:
        yield Documents(["".join(start)], [Origins(name)], from_text_files=True)
    else:
        yield from _tasks_from_long_document(blocks, Origins(name), settings)


def _tasks_from_long_document(
    blocks: Iterable[str], origin: Origins, settings: Settings
) -> Iterator[Documents]:
    for piece in long_documents.pieces_for(settings.encoder, blocks, origin.file):
        yield Documents([piece.text], [origin], piece=piece, from_text_files=True)


def _merge_small(tasks: Iterator[tuple[Task, int]], task_size: int) -> Iterator[tuple[Task, int]]:
    """Merges consecutive short documents from text files into tasks of about `task_size` characters."""
    texts: list[str] = []
    origins: list[Origins] = []
    size = merged_position = 0
    try:
        for task, position in tasks:
            is_small = isinstance(task, Documents) and task.from_text_files and not task.piece
            if is_small and isinstance(task, Documents):
                texts += task.texts
                origins += task.origins
                size += sum(map(len, task.texts)) + _DOCUMENT_COST * len(task.texts)
                merged_position = position
            if texts and (size >= task_size or not is_small):
                yield Documents(texts, origins, from_text_files=True), merged_position
                texts, origins, size = [], [], 0
            if not is_small:
                yield task, position
    except Exception:
        if texts:  # With max_tokens the run may stop before it gets to the error.
            yield Documents(texts, origins, from_text_files=True), merged_position
        raise
    if texts:
        yield Documents(texts, origins, from_text_files=True), merged_position


# Records from an iterable


def _tasks_from_records(records: Iterator[LocatedRecord], settings: Settings) -> Iterator[tuple[Task, int]]:
    count = 0
    while True:
        documents, error = _read_records(records, settings)
        if read := len(documents.texts) + len(documents.bad):
            count += read
            yield documents, count
        if error:
            raise error
        if not read or (documents.bad and not settings.skip_bad):
            return


def _read_records(records: Iterator[LocatedRecord], settings: Settings) -> tuple[Documents, Exception | None]:
    """Takes one task's worth of records. Also returns the error that the iterable raised, if it did.

    The values are taken out at once, since an iterable may yield the same dict again with other values.
    """
    field, room = settings.field, settings.task_size
    texts: list[str] = []
    origins = RecordOrigins()
    kept: list[object] = []  # The kept values of one record after another.
    bad: list[BadRecord] = []
    failure = None
    try:
        for record, location in records:
            try:
                text = record.get(field) if type(record) is dict else None
                if type(text) is not str or (not text.isascii() and find_surrogate(text)):
                    text = _text_of(record, location, field)
                if settings.keep:
                    kept += [kept_value(record, location, name) for name in settings.keep]
            except DataError as error:
                bad.append((len(texts), error.with_traceback(None)))
                room = room - _DOCUMENT_COST if settings.skip_bad else 0
            else:
                texts.append(text)
                origins.add(location)
                room -= len(text) + _DOCUMENT_COST
            if room <= 0:
                break
    except Exception as error:
        failure = error
    columns = {name: kept[n :: len(settings.keep)] for n, name in enumerate(settings.keep)}
    return Documents(texts, origins.table(), columns, bad), failure


def _text_of(record: object, location: RecordLocation, field: str) -> str:
    try:
        return text_field(record, location, field)
    except DataError as error:
        error.add_note("To read the text from another field, pass field=.")
        raise
