"""What the writers of all formats share: the chunks that they take, a growing array, and their summary."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jaxloader.corpus.manifest import Manifest
from jaxloader.terminal import counted


class Origins(NamedTuple):
    """Where `count` consecutive documents came from: `file`, starting at line or record `number`."""

    file: str
    unit: str | None = None
    """Either "line" or "record", or None if the document is the whole file."""
    number: int = 0
    count: int = 1  # type: ignore[assignment]


def origins_of(file: str, unit: str, numbers: np.ndarray) -> list[Origins]:
    """Groups the documents at these lines or records of one file into consecutive runs.

    >>> [(run.number, run.count) for run in origins_of("a.jsonl", "line", np.array([1, 2, 3, 7]))]
    [(1, 3), (7, 1)]
    """
    starts = np.flatnonzero(np.diff(numbers, prepend=numbers[:1]) != 1)
    counts = np.diff(starts, append=len(numbers))
    return [Origins(file, unit, *run) for run in zip(numbers[starts].tolist(), counts.tolist(), strict=True)]


def describe_origin(file: str, unit: str | None, number: int) -> str:
    """Formats where a document came from. `file` is empty for a record of an iterable.

    >>> describe_origin("a.jsonl", "line", 17), describe_origin("", "record", 3)
    ('a.jsonl:17', 'record 3')
    """
    if unit == "line":
        return f"{file}:{number}"
    return f"{file}{', ' if file else ''}{unit} {number}" if unit else str(file)


class TokenChunk(NamedTuple):
    """Some ids, and the documents that end among them. A document may have started in an earlier chunk."""

    ids: np.ndarray
    ends: np.ndarray | None = None
    """Exclusive, and counted from the first of `ids`. None if the source does not know its documents."""
    mask: np.ndarray | None = None
    """Which of the ids are learned. None if all are."""
    columns: Mapping[str, np.ndarray] = MappingProxyType({})
    """One number, boolean or text for each document."""
    origins: Sequence[Origins] = ()

    def cut(self, at: int) -> tuple["TokenChunk", "TokenChunk"]:
        """Splits the chunk into the first `at` ids, with the documents that end in them, and the rest."""
        closed = 0 if self.ends is None else int(self.ends.searchsorted(at, "right"))
        head = self._part(slice(at), range(closed))
        tail = self._part(slice(at, None), range(closed, 0 if self.ends is None else len(self.ends)))
        return head, tail

    def _part(self, ids: slice, documents: range) -> "TokenChunk":
        chosen, origins, first = slice(documents.start, documents.stop), [], 0
        for run in self.origins:
            start, stop = max(first, documents.start), min(first + run.count, documents.stop)
            if start < stop:
                origins.append(run._replace(number=run.number + start - first, count=stop - start))
            first += run.count
        return TokenChunk(
            self.ids[ids],
            None if self.ends is None else self.ends[chosen] - (ids.start or 0),
            None if self.mask is None else self.mask[ids],
            {name: values[chosen] for name, values in self.columns.items()},
            origins,
        )


_STEP = 1 << 20


def id_dtype(largest: int) -> np.dtype:
    """Returns the dtype in which ids up to `largest` are stored."""
    return np.dtype(np.uint16 if largest < 1 << 16 else np.uint32)


class GrowingArray:
    """An array that is appended to a file before its length and its final dtype are known.

    It is little-endian, and starts after `offset` bytes that are left for a header.
    """

    def __init__(self, file: IO[bytes], dtype: DTypeLike = np.uint16, offset: int = 0) -> None:
        self.file, self.dtype, self.length = file, np.dtype(dtype).newbyteorder("<"), 0
        self._offset = offset

    def append(self, values: np.ndarray) -> None:
        """Appends values, which must fit the dtype."""
        self._put(self.length, values)
        self.length += len(values)

    def append_ids(self, ids: np.ndarray) -> None:
        """Appends ids. The first id that needs 32 bits widens the whole array."""
        if ids.itemsize > 2 == self.dtype.itemsize:
            self.widen(id_dtype(int(ids.max(initial=0))))
        self.append(ids)

    def widen(self, dtype: np.dtype) -> None:
        """Converts the numbers so far to a type that holds `dtype` too."""
        self.convert(np.result_type(self.dtype, dtype))

    def convert(self, dtype: np.dtype) -> None:
        """Converts the numbers so far to `dtype`, which must hold them and be at least as wide."""
        old, self.dtype = self.dtype, dtype.newbyteorder("<")
        if self.dtype != old:
            # From the end, so that nothing is overwritten before it is read.
            for start in reversed(range(0, self.length, _STEP)):
                self._put(start, self._get(start, old))

    def __iter__(self) -> Iterator[np.ndarray]:
        """Yields the numbers so far, in blocks."""
        return (self._get(start, self.dtype) for start in range(0, self.length, _STEP))

    def _get(self, start: int, dtype: np.dtype) -> np.ndarray:
        self.file.seek(self._offset + start * dtype.itemsize)
        return np.frombuffer(self.file.read(min(_STEP, self.length - start) * dtype.itemsize), dtype)

    def _put(self, start: int, values: np.ndarray) -> None:
        self.file.seek(self._offset + start * self.dtype.itemsize)
        self.file.write(np.ascontiguousarray(values, self.dtype).data)


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Describes a corpus that was written or verified. It can be used as a path, as in `load_tokens(summary)`."""

    path: str
    dtype: str
    tokens: int
    documents: int | None
    """None where the output has no document ends."""
    shards: int = 1
    reused: int = 0
    """How many of the shards an earlier run had finished."""
    skipped: int = 0
    """How many bad records or files were left out."""

    def __fspath__(self) -> str:
        return self.path

    def __str__(self) -> str:
        documents = "" if self.documents is None else f" in {counted(self.documents, 'document')}"
        return (
            f"{self.path}: {counted(self.tokens, 'token')} ({self.dtype}){documents}"
            + (f", {counted(self.shards, 'shard')}" if self.shards > 1 or self.reused else "")
            + (f" ({self.reused:,} from an earlier run)" if self.reused else "")
            + (f", {counted(self.skipped, 'bad record')} skipped" if self.skipped else "")
        )


def summarize(path: str, manifest: Manifest, reused: int = 0) -> Summary:
    return Summary(
        path=path,
        dtype=manifest.dtype,
        tokens=manifest.tokens,
        documents=manifest.documents or None,
        shards=len(manifest.shards),
        reused=reused,
        skipped=manifest.skipped,
    )
