"""`cache_dir`: encodes the records once, into a file whose name is a hash of everything that decides its content.

Such a file is called an entry. It holds, in this order:

1. each array that `chunks.py` describes, in one piece;
2. a CRC-32 for each block of those arrays (see `stored.py`);
3. a header in JSON, which says where the arrays are;
4. a footer with the sizes of parts 1 and 3, and a CRC-32 of parts 2 and 3.
"""

import contextlib
import copy
import errno
import hashlib
import io
import json
import os
import pickle
import struct
import sys
import time
import zlib
from collections.abc import Iterator, Mapping, Sized
from typing import IO, Any

import filelock
import msgspec
import numpy as np

from jaxloader.arguments import as_numpy
from jaxloader.corpus.output import GrowingArray
from jaxloader.corpus.writer import checksum
from jaxloader.datasets.building import RecordReader, encode_records
from jaxloader.datasets.chunks import Arrays, BuildReport, ChunkEncoder
from jaxloader.datasets.stored import BLOCK_BYTES, Checksums, StoredArray
from jaxloader.errors import DataError
from jaxloader.records import iter_records
from jaxloader.storage import mounts
from jaxloader.storage.discovery import locate
from jaxloader.storage.files import Extent
from jaxloader.storage.locations import Location
from jaxloader.terminal import printable, recorded_warnings, warn

_FORMAT = 3
"""Part of an entry's name. Raise it when the arrays or the file's layout change."""
_FOOTER = struct.Struct("<QQI")
_SMALL_ENTRY_BYTES = 1 << 22
"""An entry up to this size is checked whole when it is opened."""
_READ_ON_OPENING = ("sizes", "length", "nothing_to_learn", "value_counts")
_SETTLED_SECONDS = 2
"""Some file systems keep times no finer than this, so a second edit this soon after the first might not show."""


class _Header(msgspec.Struct):
    arrays: dict[str, tuple[int, int, str]]
    """The offset, length and dtype of each array."""
    report: BuildReport
    warnings: list[str]
    """The warnings that reading the record files gave. Opening the entry gives them again."""


def encode_cached(
    records: RecordReader, encoder: ChunkEncoder, workers: int | None, cache_dir: object
) -> tuple[dict[str, StoredArray], BuildReport]:
    """Opens the entry for these records. If it is missing or damaged, one process builds it while others wait."""
    folder = _cache_folder(cache_dir)
    settings = [_FORMAT, encoder.recipe.key(), encoder.context_len, encoder.on_overflow, encoder.skip_bad]
    hashes = [_file_hash(file, folder) for file in records.files]
    entry = folder / f"examples-{_hash([settings, hashes or _records_hash(records)])[:32]}"
    with contextlib.ExitStack() as stack:
        if not (found := _open(entry)):
            with _explaining_read_only(folder):
                stack.enter_context(_build_lock(entry))
            found = _open(entry)
        if found:
            for message in found[1].warnings:
                warn(message)
        else:
            with _explaining_read_only(folder):
                draft = stack.enter_context(folder.temporary_file())
            _write(draft, folder, records, encoder, workers)
            if hashes != [_file_hash(file, folder) for file in records.files]:
                raise DataError(
                    "The records changed while they were being read, so nothing was cached. Try again."
                )
            # If locks do not reach other hosts, one of them may already be reading its own entry.
            if not _open(entry):
                entry.publish(draft)
            found = _open(entry)
    if not found:
        raise DataError(f"{entry} was damaged or deleted as soon as it was written. Try another cache_dir.")
    return found[0], found[1].report


def _cache_folder(cache_dir: object) -> Location:
    if not isinstance(cache_dir, str | os.PathLike):
        raise TypeError(f"cache_dir must be the path of a folder, not {cache_dir!r:.60}.")
    if (folder := locate(cache_dir)).remote:
        raise ValueError("cache_dir must be a local or mounted folder, not a URL.")
    if os.path.isfile(folder.path):
        raise NotADirectoryError(f"cache_dir must be a folder, but {folder} is a file.")
    return folder


@contextlib.contextmanager
def _explaining_read_only(folder: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        raise PermissionError(
            error.errno,
            f"cache_dir {folder} is read-only, and it has no intact entry for these records and options. Pass a "
            "cache_dir that you can write to, leave cache_dir out, or build the dataset once with write access.",
        ) from None


@contextlib.contextmanager
def _build_lock(entry: Location) -> Iterator[None]:
    """Holds the right to build `entry`. The operating system releases it if the process dies."""
    os.makedirs(entry.parent.path, exist_ok=True)
    lock = filelock.FileLock(f"{entry.path}.lock")
    try:
        lock.acquire(timeout=5)
    except filelock.Timeout:
        print(printable(f"Waiting for another process, which is building {entry}"), file=sys.stderr)
        lock.acquire()
    except NotImplementedError:  # The file system has no locks, so each process builds for itself.
        pass
    try:
        yield
    finally:
        lock.release()


def _open(entry: Location) -> tuple[dict[str, StoredArray], _Header] | None:
    """Returns None if the entry is missing, or if a part that is checked now is damaged."""
    try:
        file = entry.file()
        if file.size < _FOOTER.size:
            return None
        array_bytes, header_bytes, crc = _FOOTER.unpack(file.read(file.size - _FOOTER.size, _FOOTER.size))
        blocks = -(-array_bytes // BLOCK_BYTES)
        if array_bytes + 4 * blocks + header_bytes + _FOOTER.size != file.size:
            return None
        tail = file.read(array_bytes, 4 * blocks + header_bytes)
        if zlib.crc32(tail) != crc:
            return None
        header = msgspec.convert(json.loads(tail[4 * blocks :]), _Header)
        checksums = Checksums(entry.path, file, array_bytes, np.frombuffer(tail, "<u4", blocks))
        arrays = {
            name: StoredArray(Extent(file, offset, length, np.dtype(dtype)), checksums)
            for name, (offset, length, dtype) in header.arrays.items()
        }
        for name, array in arrays.items():
            if array_bytes <= _SMALL_ENTRY_BYTES or name.startswith(_READ_ON_OPENING):
                array.verify(np.zeros(1, np.int64), np.array([array.extent.length]))
    except (FileNotFoundError, ValueError):
        return None
    file.advice = (
        "It is an entry of cache_dir, which must stay in place while it is in use. Create the dataset again to "
        "rebuild it; saved iterator states stay valid."
    )
    return arrays, header


def _write(
    draft: IO[bytes], folder: Location, records: RecordReader, encoder: ChunkEncoder, workers: int | None
) -> None:
    """Encodes the records into a temporary file for each array, and then copies those into `draft`."""
    growing: dict[str, GrowingArray] = {}
    locations = {}

    def add(arrays: Arrays) -> None:
        for name, array in arrays.items():
            if name not in growing:
                growing[name] = GrowingArray(stack.enter_context(folder.temporary_file()), array.dtype)
            growing[name].widen(array.dtype)
            growing[name].append(array)

    with contextlib.ExitStack() as stack, recorded_warnings() as warnings:
        report = encode_records(records, encoder, workers, add)
        for name, array in growing.items():
            draft.write(bytes(-draft.tell() % 8))
            locations[name] = draft.tell(), array.length, array.dtype.str
            draft.writelines(part.data for part in array)
            array.file.truncate(0)  # Frees the space now.
    array_bytes = draft.tell()
    draft.seek(0)
    crcs = np.fromiter(map(zlib.crc32, iter(lambda: draft.read(BLOCK_BYTES), b"")), "<u4")
    # msgspec's own JSON would refuse the surrogates that stand for undecodable bytes in a file's name.
    header = json.dumps(msgspec.to_builtins(_Header(locations, report, warnings))).encode()
    tail = crcs.tobytes() + header
    draft.write(tail + _FOOTER.pack(array_bytes, len(header), zlib.crc32(tail)))


# Hashes of the records


def _file_hash(file: Location, folder: Location) -> str:
    """Hashes a record file's content, and its name, which `explain` and warnings show.

    The hash is saved in `folder` and used again, provided that any edit would change the file's size or version.
    """
    info = file.info()
    # Switching a link or renaming a folder can put another file of the same size and dates at this path. A FUSE
    # mount may give one file a new inode at any time.
    inode = None if file.remote or mounts.is_fuse(file.path) else os.stat(file.path).st_ino
    saved = folder / f"hash-{_hash([str(file), file.real_path, inode, info.size, info.version])[:32]}"
    if known := saved.read():
        return known.decode(errors="replace")
    if file.remote:
        reliable = info.version is not None and not file.is_http  # A web server's may be only a date.
    else:
        reliable = time.time() - os.stat(file.path).st_ctime > _SETTLED_SECONDS
    with file.open() as stream:
        digest = _hash([str(file), checksum(stream)])
    if reliable and file.info() == info:
        with contextlib.suppress(OSError):  # A cache that is complete may be read-only.
            saved.write(digest.encode())
    return digest


class _Hasher(io.RawIOBase):
    """A file that only hashes what is written to it."""

    def __init__(self) -> None:
        self.digest = hashlib.sha256()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.digest.update(data)
        return memoryview(data).nbytes


class _ValuePickler(pickle.Pickler):
    """Pickles the arrays of other libraries as their values.

    Their own pickles may hold only a path, which hides a change, or a memory address, which differs in each run.
    """

    def reducer_override(self, value: Any) -> Any:
        if hasattr(type(value), "__array__") and not isinstance(value, np.ndarray | np.generic):
            # An array that cannot be converted cannot reach a row either.
            with contextlib.suppress(TypeError, ValueError, RuntimeError):
                return tuple, ([type(value).__name__, as_numpy(value)],)
        return NotImplemented


def _records_hash(records: RecordReader) -> str:
    """Hashes records that are in memory."""
    if arrow_hash := _arrow_hash(records.given):
        return arrow_hash
    # A length alone does not show that records can be read twice: a progress bar around a generator has one.
    repeatable = isinstance(records.given, Sized) and hasattr(records.given, "__getitem__")
    hasher, copies = _Hasher(), []
    # Nothing loads this pickle. In fast mode it depends only on values, and not on which are the same object.
    pickler = _ValuePickler(hasher, protocol=4)
    pickler.fast = True
    for record, place in iter_records(records.given) if repeatable else records.located:
        record = dict(record) if isinstance(record, Mapping) else record
        try:
            pickler.dump((record, tuple(place)))
        except (pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError) as error:
            raise DataError(f"{place}: the record cannot be hashed ({error}). Leave cache_dir out.") from None
        if not repeatable:  # A generator may fill the same dict or list again.
            copies.append((copy.deepcopy(record), place))
    if not repeatable:
        records.located = iter(copies)
    return hasher.digest.hexdigest()


def _arrow_hash(records: Any) -> str | None:
    """Hashes the buffers of an Arrow table or a Hugging Face dataset. Returns None for anything else.

    A dataset's own fingerprint would not do: it stands for the steps that made the data, and not for the data.
    """
    # Neither library is imported here, since records of their types mean that the user has done so.
    pyarrow, datasets = sys.modules.get("pyarrow"), sys.modules.get("datasets")
    if pyarrow and type(records) is pyarrow.Table:
        tables, description = [records], []
    elif type(records) is getattr(datasets, "Dataset", None) and records.format["type"] is None:
        # With a format or a transform, the records would differ from what the buffers hold.
        tables, description = _tables_of(records), [repr(records.features), repr(records.format)]
    else:
        return None
    hasher = _Hasher()
    hasher.write(json.dumps(description).encode())
    for table in tables:
        with pyarrow.ipc.new_stream(hasher, table.schema.remove_metadata()) as stream:  # type: ignore[union-attr]
            stream.write_table(table)
    return hasher.digest.hexdigest()


def _tables_of(dataset: Any) -> Any:
    """Returns Arrow tables that decide the records of a Hugging Face dataset."""
    # After `shuffle`, `select` or `filter`, the dataset is a table and a list of indices into it. Gathering those
    # rows is slow, so the whole table is hashed instead, unless the dataset is a small part of it.
    indices = vars(dataset).get("_indices")
    if indices is not None and 20 * len(dataset) >= len(dataset.data):
        return [dataset.data.table, indices.table]
    return dataset.with_format("arrow").iter(4096)


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
