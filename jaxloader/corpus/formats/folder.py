"""jaxloader's own format: a folder of `.npy` shards with their documents' data, listed by a manifest."""

import bisect
import functools
import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from typing import cast

import msgspec
import numpy as np

from jaxloader.corpus.columns import TEXT
from jaxloader.corpus.formats import npy
from jaxloader.corpus.formats.base import Format, Target, last_end
from jaxloader.corpus.index import ShardIndex, unsorted_ends_error
from jaxloader.corpus.manifest import (
    KIND,
    MANIFEST_NAME,
    REPAIR_ADVICE,
    SHARD_FILE,
    Manifest,
    is_text_column,
    parse_manifest,
)
from jaxloader.corpus.output import Summary, TokenChunk, describe_origin, summarize
from jaxloader.corpus.shards import Shard
from jaxloader.corpus.writer import write_folder
from jaxloader.errors import DataError
from jaxloader.storage.files import HEAD_BYTES, Extent, File, ReadRequest, fill
from jaxloader.storage.locations import Location
from jaxloader.storage.locks import UNFINISHED_NAME

_LARGEST_MANIFEST = 256 << 20
_FEW_SHARDS = 8  # A remote corpus with more shards checks each one only when it is first read.


def read_manifest(folder: Location) -> Manifest | None:
    """Returns the manifest if `folder` is a corpus folder, or else None. Raises if the corpus is unfinished."""
    if not folder.has(MANIFEST_NAME):
        if folder.has(UNFINISHED_NAME):
            raise DataError(
                f"{folder.path} is an unfinished corpus: it has no {MANIFEST_NAME} yet. Wait for the command "
                "that writes it, or run that command again to finish it."
            )
        return None
    file = (folder / MANIFEST_NAME).file()
    if KIND.encode() not in (head := file.read(0, HEAD_BYTES)):
        names = folder.names()
        if len(names) > 1 and not any(re.fullmatch(SHARD_FILE, name) for name in names):
            return None  # Other tools use that name too.
    if file.size > _LARGEST_MANIFEST:
        raise DataError(
            f"{file.name} has {file.size:,} bytes, which is too large for a manifest. {REPAIR_ADVICE}."
        )
    return parse_manifest(head + file.read(len(head), file.size), file.name)


def opens_lazily(folder: Location, manifest: Manifest) -> bool:
    """Returns whether the shards of this remote corpus are opened without any request."""
    return len(manifest.shards) > _FEW_SHARDS and folder.streamed and (folder / MANIFEST_NAME).info().ranges


def open_shard(folder: Location, manifest: Manifest, number: int, *, lazily: bool) -> Shard:
    """Opens one shard. It is checked against the manifest now or, with `lazily`, when it is first read."""
    entry = manifest.shards[number]
    array = functools.partial(_array, folder, lazily=lazily)
    tokens = array(entry.tokens_file, entry.tokens, np.dtype(manifest.dtype))
    index = mask = None
    if entry.ends_file:
        index = ShardIndex(array(entry.ends_file, entry.documents, np.dtype(np.int64), last=entry.tokens))
    if entry.mask_file:
        mask = array(entry.mask_file, entry.tokens, np.dtype(bool))._replace(dtype=np.dtype(np.uint8))
    columns = {
        name: functools.partial(_column, folder / file, entry.sha256[file], entry.documents)
        for name, file in entry.column_files.items()
    }
    origin = _OriginsFile(folder / entry.origins_file) if entry.origins_file else None
    return Shard("jaxloader", tokens, index, origin, mask, columns, manifest.tokenizer)


def _array(
    folder: Location, name: str, length: int, dtype: np.dtype, *, last: int | None = None, lazily: bool
) -> Extent:
    """Opens the array in a `.npy` file. With `last`, it holds document ends, which must rise to that value."""
    location = folder / name
    if lazily and re.fullmatch(SHARD_FILE, name):  # Only such a name always means the same bytes.
        dtype = dtype.newbyteorder("<")
        return Extent(_LazyShardFile(location, length, dtype, last), npy.HEADER, length, dtype)
    extent = _open_array(location, length, dtype)
    if last is not None and last_end(extent) != last:
        raise unsorted_ends_error(extent.file)
    return extent


def _listed_file(location: Location) -> File:
    if not location.is_file():
        raise DataError(f"{location.path} is missing, though {MANIFEST_NAME} lists it. {REPAIR_ADVICE}.")
    return location.file()


def _open_array(location: Location, length: int, dtype: np.dtype) -> Extent:
    file = _listed_file(location)
    return _checked(file, file.read(0, 2 * npy.HEADER), length, dtype)


def _checked(file: File, head: bytes, length: int, dtype: np.dtype) -> Extent:
    extent = npy.read_header(file, head, "biu")
    if (extent.length, extent.dtype.str[1:]) != (length, dtype.str[1:]):
        raise DataError(
            f"{file.name} holds {extent.length:,} {extent.dtype.name} numbers, but {MANIFEST_NAME} lists "
            f"{length:,} {dtype.name}. {REPAIR_ADVICE}."
        )
    return extent


class _LazyShardFile(File):
    """A remote array that is known only from the manifest. Its header is fetched and checked with its first read."""

    remote = True

    def __init__(self, location: Location, length: int, dtype: np.dtype, last: int | None) -> None:
        self.name, self.size = location.path, npy.HEADER + length * dtype.itemsize
        self.file = location.file(self.size)
        self.location, self.length, self.dtype, self.last = location, length, dtype, last
        self.checked = False

    @staticmethod
    def fill(requests: Sequence[ReadRequest]) -> None:
        arrays = [cast(_LazyShardFile, request.file) for request in requests]
        heads = {array: bytearray(npy.HEADER) for array in arrays if not array.checked}
        reads = [request._replace(file=array.file) for array, request in zip(arrays, requests, strict=True)]
        try:
            fill([*(ReadRequest(array.file, 0, memoryview(head)) for array, head in heads.items()), *reads])
        except DataError:
            # The store says that a file has changed. If it never matched the manifest, opening it says how.
            for array in heads:
                _open_array(array.location, array.length, array.dtype)
            raise
        for array, head in heads.items():
            if _checked(array.file, bytes(head), array.length, array.dtype).dtype != array.dtype:
                raise DataError(
                    f"{array.name} is big-endian, which the files of a corpus never are. {REPAIR_ADVICE}."
                )
            array.checked = True
        for array, (_, offset, target) in zip(arrays, requests, strict=True):
            closes = array.last is not None and offset + len(target) == array.size
            if closes and int.from_bytes(target[-8:], "little") != array.last:
                raise unsorted_ends_error(array)


def _column(location: Location, sha256: str, documents: int) -> np.ndarray:
    file = _listed_file(location)
    data = file.read(0, file.size)
    if hashlib.sha256(data).hexdigest() != sha256:
        raise DataError(
            f"{file.name} is damaged: its checksum is not that in {MANIFEST_NAME}. {REPAIR_ADVICE}."
        )
    if is_text_column(location.name):
        try:
            values = np.array(msgspec.json.Decoder(str).decode_lines(data), TEXT)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise DataError(
                f"{file.name} does not hold a JSON string on each line ({error}). {REPAIR_ADVICE}."
            ) from None
    else:
        _, offset, length, dtype = npy.read_header(file, data[:HEAD_BYTES], "biuf")
        values = np.frombuffer(data, dtype, length, offset)
    if len(values) != documents:
        raise DataError(
            f"{file.name} has {len(values):,} values for {documents:,} documents. {REPAIR_ADVICE}."
        )
    return values


class _OriginsFile:
    """Looks up where a document of one shard came from, such as "web.jsonl:17"."""

    def __init__(self, location: Location) -> None:
        self.location = location

    def __call__(self, document: int) -> str | None:
        if (lines := _lines(self)) is None:
            return None
        try:
            after = bisect.bisect_right(lines, document, key=lambda line: json.loads(line)["document"])
            run = json.loads(lines[:after][-1])
            unit = next((unit for unit in ("line", "record") if unit in run), None)
            return describe_origin(run["file"], unit, run.get(unit, 0) + document - run["document"])
        except (ValueError, LookupError, TypeError, RecursionError):
            raise DataError(
                f"{self.location.path} is damaged: it does not say where document {document} of its shard came "
                "from. Run `jaxloader verify` on the corpus."
            ) from None


@functools.lru_cache(1)  # The documents of a row mostly share a shard.
def _lines(origins: _OriginsFile) -> list[bytes] | None:
    # Training does not need the origins, so a copy of a corpus may leave them out.
    location = origins.location
    return (location.read() or b"").splitlines() if location.parent.has(location.name) else None


def write(target: Target, chunks: Iterable[TokenChunk]) -> Summary:
    manifest = write_folder(target.location, chunks, overwrite=target.overwrite, tokenizer=target.tokenizer)
    return summarize(str(target.location), manifest)


FORMAT = Format(
    "jaxloader",
    "a folder of .npy shards, with document ends, a mask, columns and checksums",
    lambda _: None,  # Its shards are found through the manifest, and opened by `open_shard`.
    write,
    ("ends", "mask", "columns"),
)
