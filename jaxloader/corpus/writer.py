"""Writes a corpus folder: its shards, and the lock and manifest that make it a corpus.

Shards are named after their content. So a new corpus can be written beside the one that it replaces, and writing the
manifest switches from one to the other atomically.
"""

import contextlib
import dataclasses
import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import IO

import msgspec
import numpy as np
from numpy.typing import DTypeLike

from jaxloader.corpus.columns import common_dtype
from jaxloader.corpus.formats import npy
from jaxloader.corpus.manifest import (
    KIND,
    MANIFEST_NAME,
    SHARD_FILE,
    Manifest,
    ShardEntry,
    TokenizerInfo,
    parse_manifest,
)
from jaxloader.corpus.output import GrowingArray, Origins, TokenChunk
from jaxloader.errors import DataError
from jaxloader.storage.atomic_write import PARTIAL_NAME_PATTERN
from jaxloader.storage.locations import Location
from jaxloader.storage.locks import LEASE_NAME_PATTERN, UNFINISHED_NAME, UNFINISHED_NOTICE, Lock, locked

SHARD_TOKENS = 1 << 28
"""`write_folder` ends a shard with the document that takes it to this many ids."""

_BLOCK = 1 << 20


def checksum(file: IO[bytes]) -> str:
    """Returns the SHA-256 of the whole file."""
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


class ShardWriter(contextlib.ExitStack):
    """Streams one shard to temporary files. Nothing appears in the folder before `publish`.

    Ids are stored as `dtype`, unless one of them needs 32 bits. A document's origin and columns may come in any chunk,
    as long as they come in order.
    """

    def __init__(self, folder: Location, dtype: DTypeLike) -> None:
        super().__init__()
        self._folder = folder
        self._ids, self._ends = self._array(dtype), self._array(np.int64)
        self._mask: GrowingArray | None = None
        self._columns: dict[str, GrowingArray | _TextColumn] = {}
        self._origins = self._temporary_file()
        self._origin_count = 0
        self._next_origin: tuple[str, str | None, int] | None = None
        self.last_end = 0

    @property
    def dtype(self) -> np.dtype:
        return self._ids.dtype

    @property
    def tokens(self) -> int:
        return self._ids.length

    def add(self, chunk: TokenChunk) -> None:
        if chunk.ends is not None and len(chunk.ends):
            self._ends.append(chunk.ends + self.tokens)
            self.last_end = int(chunk.ends[-1]) + self.tokens
        if self._mask is None and chunk.mask is not None and not chunk.mask.all():
            self._mask = self._array(bool)
            for start in range(0, self.tokens, _BLOCK):
                self._mask.append(np.ones(min(_BLOCK, self.tokens - start), bool))
        if self._mask is not None:
            self._mask.append(np.ones(len(chunk.ids), bool) if chunk.mask is None else chunk.mask)
        self._ids.append_ids(chunk.ids)
        for name, values in chunk.columns.items():
            if len(values):
                self._add_column(name, values)
        for run in chunk.origins:
            self._add_origins(run)

    def publish(self, part: int, index: int, text_sha256: str | None = None) -> ShardEntry:
        """Moves the files into the folder, closes the writer, and returns the entry for the manifest."""
        with self:
            temporaries = {"tokens.npy": npy.write_header(self._ids)}
            if self._ends.length:
                temporaries["ends.npy"] = npy.write_header(self._ends)
            if self._origin_count:
                temporaries["origins.jsonl"] = self._origins
            if self._mask is not None:
                temporaries["mask.npy"] = npy.write_header(self._mask)
            columns = {}
            for number, (name, column) in enumerate(self._columns.items()):
                if column.length != self._ends.length:
                    raise DataError(
                        f"Not every document has a value for the column {name!r}. Give each document one."
                    )
                text = isinstance(column, _TextColumn)
                columns[name] = f"column-{number}.{'jsonl' if text else 'npy'}"
                temporaries[columns[name]] = (
                    column.file if isinstance(column, _TextColumn) else npy.write_header(column)
                )
            sums = {suffix: checksum(temporary) for suffix, temporary in temporaries.items()}
            names = {suffix: _file_name(part, index, sums.values(), suffix) for suffix in temporaries}
            for suffix, temporary in temporaries.items():
                (self._folder / names[suffix]).publish(temporary)
        return ShardEntry(
            tokens=self.tokens,
            documents=self._ends.length,
            tokens_file=names["tokens.npy"],
            ends_file=names.get("ends.npy"),
            origins_file=names.get("origins.jsonl"),
            mask_file=names.get("mask.npy"),
            column_files={name: names[suffix] for name, suffix in columns.items()},
            sha256={names[suffix]: sums[suffix] for suffix in temporaries},
            text_sha256=text_sha256,
        )

    def _temporary_file(self) -> IO[bytes]:
        return self.enter_context(self._folder.temporary_file())

    def _array(self, dtype: DTypeLike) -> GrowingArray:
        return GrowingArray(self._temporary_file(), dtype, npy.HEADER)

    def _add_column(self, name: str, values: np.ndarray) -> None:
        numbers = values.dtype.kind in "biuf"
        if name not in self._columns:
            self._columns[name] = (
                self._array(values.dtype) if numbers else _TextColumn(self._temporary_file())
            )
        column = self._columns[name]
        if numbers != isinstance(column, GrowingArray):
            raise DataError(f"The column {name!r} holds both numbers and text. Make it all one or the other.")
        if isinstance(column, GrowingArray):
            if column.dtype == np.uint64 and values.dtype.kind == "i" and values.min() >= 0:
                values = values.astype(np.uint64)
            # Earlier values are read back only if the type must change, which happens a few times at most.
            earlier = (
                [np.empty(0, column.dtype)]
                if np.result_type(column.dtype, values) == column.dtype
                else column
            )
            column.convert(common_dtype(name, [*earlier, values]))
        column.append(values)

    def _add_origins(self, run: Origins) -> None:
        file, unit, number, count = run
        if unit is None or (file, unit, number) != self._next_origin:
            line = {"document": self._origin_count, "file": file, **({unit: number} if unit else {})}
            self._origins.write(json.dumps(line).encode() + b"\n")
        self._next_origin = file, unit, number + count
        self._origin_count += count


class _TextColumn:
    """A column of text, written as one JSON string on each line."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.length = file, 0

    def append(self, values: np.ndarray) -> None:
        self.file.write(msgspec.json.Encoder().encode_lines(values.tolist()))
        self.length += len(values)


def _file_name(part: int, index: int, checksums: Iterable[str], suffix: str) -> str:
    """Names a shard's file. The name includes a hash of the content, so it always means the same bytes."""
    return (
        f"shard-{part:05}-{index:05}-{hashlib.sha256(''.join(checksums).encode()).hexdigest()[:16]}.{suffix}"
    )


def write_folder(
    folder: Location,
    chunks: Iterable[TokenChunk],
    *,
    overwrite: bool = False,
    tokenizer: TokenizerInfo | None = None,
) -> Manifest:
    """Writes these chunks to `folder` as a corpus. Their ids must be from 0 to 2**31 - 1."""
    with locked_for_writing(folder, overwrite, resuming=False) as lock:
        written = list(_write_shards(folder, chunks))
        dtype = written[-1][1]
        shards = (
            entry if own == dtype else _widen_shard(folder, entry, index)
            for index, (entry, own) in enumerate(written)
        )
        manifest = Manifest(dtype=dtype.name, tokenizer=tokenizer, shards=tuple(shards))
        write_manifest(lock, manifest)
    return manifest


def _write_shards(folder: Location, chunks: Iterable[TokenChunk]) -> Iterator[tuple[ShardEntry, np.dtype]]:
    with contextlib.ExitStack() as stack:
        writer, index = stack.enter_context(ShardWriter(folder, np.uint16)), 0
        for chunk in chunks:
            while (room := _ids_that_fit(writer, chunk)) < len(chunk.ids):
                head, chunk = chunk.cut(room)
                writer.add(head)
                yield writer.publish(0, index), writer.dtype
                writer, index = stack.enter_context(ShardWriter(folder, writer.dtype)), index + 1
            writer.add(chunk)
        yield writer.publish(0, index), writer.dtype


def _ids_that_fit(writer: ShardWriter, chunk: TokenChunk) -> int:
    """Returns how many of the chunk's ids belong in the current shard."""
    wanted = SHARD_TOKENS - writer.tokens
    if chunk.ends is None or writer.last_end >= SHARD_TOKENS:
        return max(0, wanted)
    closing = chunk.ends[chunk.ends >= wanted]
    return int(closing[0]) if len(closing) else len(chunk.ids)


def _widen_shard(folder: Location, entry: ShardEntry, index: int) -> ShardEntry:
    """Rewrites with 32-bit ids a shard that was finished before any id needed them."""
    with (folder / entry.tokens_file).open() as narrow, folder.temporary_file() as temporary:
        ids = GrowingArray(temporary, np.uint32, npy.HEADER)
        narrow.seek(npy.HEADER)
        while data := narrow.read(_BLOCK):
            ids.append(np.frombuffer(data, "<u2"))
        digest = checksum(npy.write_header(ids))
        name = _file_name(0, index, [digest], "tokens.npy")
        (folder / name).publish(temporary)
    others = {file: entry.sha256[file] for file in entry.files[1:]}
    return dataclasses.replace(entry, tokens_file=name, sha256={name: digest, **others})


OVERWRITE = "--overwrite (overwrite=True in Python)"
# Files with this name are deleted, so it must never match a user's file.
CHECKPOINT_FILE = UNFINISHED_NAME + r"\.receipt-[0-9]{5,}(-[0-9]{5,})?\.json"
"""Matches the files from which `tokenize` resumes after a failure."""

_TEMPORARY_FILE = re.compile("|".join([SHARD_FILE, CHECKPOINT_FILE, PARTIAL_NAME_PATTERN]))


def is_corpus_file(name: str) -> bool:
    """Returns whether writing a corpus can create a file with this name."""
    return name in (MANIFEST_NAME, UNFINISHED_NAME) or bool(
        _TEMPORARY_FILE.fullmatch(name) or re.fullmatch(LEASE_NAME_PATTERN, name)
    )


def _has_checkpoints(names: Iterable[str]) -> bool:
    """Returns whether a folder with these files holds work from which `tokenize` can resume."""
    return any(re.fullmatch(CHECKPOINT_FILE, name) for name in names)


def existing_corpus(folder: Location, overwrite: bool) -> Manifest | None:
    """Returns the finished corpus in `folder`, unless it may be overwritten. Raises if other files are there."""
    names = folder.names()
    marker, manifest = (
        (folder / name).read() if name in names else None for name in (UNFINISHED_NAME, MANIFEST_NAME)
    )
    if marker and not marker.startswith(UNFINISHED_NOTICE[:9]):
        raise _name_taken_error(folder, UNFINISHED_NAME)
    if manifest is not None:
        if KIND.encode() not in manifest and not any(re.fullmatch(SHARD_FILE, name) for name in names):
            raise _name_taken_error(folder, MANIFEST_NAME)
        try:
            return None if overwrite else parse_manifest(manifest, str(folder / MANIFEST_NAME))
        except DataError as error:
            raise FileExistsError(f"{error} To replace the corpus, pass {OVERWRITE}.") from None
    others = sorted(
        name for name in names if not name.startswith((".", UNFINISHED_NAME)) and name != "lost+found"
    )
    if others and not marker and not overwrite:
        raise FileExistsError(
            f"{folder} is not empty, and is not a jaxloader corpus: it holds {others[0]}"
            f"{f' and {len(others) - 1:,} more' if others[1:] else ''}. Choose another folder, or pass "
            f"{OVERWRITE} to write the corpus beside those files."
        )
    return None


def _name_taken_error(folder: Location, name: str) -> FileExistsError:
    return FileExistsError(
        f"{folder / name} was not written by jaxloader, and a corpus needs that name. "
        "Move the file, or choose another folder."
    )


def _check_no_corpus(folder: Location, overwrite: bool) -> None:
    """Raises unless a new corpus may be written to `folder`."""
    if existing_corpus(folder, overwrite):
        raise FileExistsError(f"{folder} already holds a corpus. Choose another folder, or pass {OVERWRITE}.")


@contextlib.contextmanager
def locked_for_writing(folder: Location, overwrite: bool, *, resuming: bool = True) -> Iterator[Lock]:
    """Locks `folder` while a corpus is written to it. The caller must end with `write_manifest`.

    A caller that is not `resuming` does not use checkpoints, and needs `overwrite` to discard them.
    """
    _check_no_corpus(folder, overwrite)
    with locked(folder) as lock:
        before, manifest = set(folder.names()), (folder / MANIFEST_NAME).read()
        try:
            if manifest is not None:  # Another run may have finished since the check.
                _check_no_corpus(folder, overwrite)
            if not (resuming or overwrite) and _has_checkpoints(before):
                raise FileExistsError(
                    f"{folder} holds an unfinished run of tokenize. Choose another folder, or pass {OVERWRITE}."
                )
            yield lock
        except BaseException as error:
            with contextlib.suppress(OSError):
                lock.check()
                temporary = set(filter(_TEMPORARY_FILE.fullmatch, folder.names()))
                if _has_checkpoints(temporary):
                    error.add_note(f"Finished shards are kept in {folder}: run the same command to resume.")
                elif (folder / MANIFEST_NAME).read() == manifest:  # Otherwise this run did finish.
                    folder.delete(temporary - before)
                    # Files that an earlier run left keep their marker.
                    folder.delete([] if manifest is None and temporary & before else [UNFINISHED_NAME])
            raise


def write_manifest(lock: Lock, manifest: Manifest) -> None:
    """Finishes the corpus: writes its manifest, and deletes the files that it does not list."""
    lock.check()
    (lock.folder / MANIFEST_NAME).write(manifest.to_bytes())
    _delete_unlisted(lock.folder, manifest)


def remove_leftovers(folder: Location) -> None:
    """Removes what a killed run has left beside a finished corpus."""
    if UNFINISHED_NAME in folder.names():
        with locked(folder):
            if manifest := existing_corpus(folder, overwrite=False):
                _delete_unlisted(folder, manifest)


def _delete_unlisted(folder: Location, manifest: Manifest) -> None:
    needed = {name for shard in manifest.shards for name in shard.files}
    folder.delete(name for name in folder.names() if _TEMPORARY_FILE.fullmatch(name) and name not in needed)
    folder.delete([UNFINISHED_NAME])
