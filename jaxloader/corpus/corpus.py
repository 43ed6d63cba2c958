"""Token files, or an array, as one lazy sequence of ids."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jaxloader.arguments import position
from jaxloader.corpus.columns import add_columns
from jaxloader.corpus.ragged import memory_extent
from jaxloader.corpus.shards import JoinedShards, Shard
from jaxloader.corpus.store import Selection, Store, selection_of
from jaxloader.errors import DataError
from jaxloader.storage.extent import Extent
from jaxloader.storage.files import EDGE, LocalFile
from jaxloader.terminal import warn

_CHUNK = 1 << 20


class _LazyIntegers:
    """An item is an `int`, and a slice a new array."""

    def __init__(self, length: int, read: Callable[[int, int], np.ndarray]) -> None:
        self._length, self._read = length, read

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, key: int) -> int: ...
    @overload
    def __getitem__(self, key: slice) -> np.ndarray: ...
    def __getitem__(self, key: int | slice) -> int | np.ndarray:
        if isinstance(key, slice):
            return _sliced(self._read, len(self), key)
        number = position(key, len(self))
        return int(self._read(number, number + 1)[0])

    def __iter__(self) -> Iterator[int]:
        for start in range(0, len(self), _CHUNK):
            yield from self[start : start + _CHUNK].tolist()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("this sequence is read on demand, so it cannot be an array without a copy")
        return np.asarray(self[:], dtype)


def _sliced(read: Callable[[int, int], np.ndarray], length: int, key: slice) -> np.ndarray:
    """`read(0, length)[key]`, holding little more than the result."""
    chosen = range(length)[key]
    if not chosen:
        return read(0, 0)
    if chosen.step == 1:
        return read(chosen.start, chosen.stop)
    count = max(1, _CHUNK // abs(chosen.step))
    parts = (chosen[at : at + count] for at in range(0, len(chosen), count))
    ranges = (sorted((part[0], part[-1])) for part in parts)
    return np.concatenate([read(low, high + 1)[:: chosen.step].copy() for low, high in ranges])


class DocumentEnds(_LazyIntegers):
    """The exclusive end of each document of a corpus. An item is an `int`, and a slice an `int64` array."""

    def __repr__(self) -> str:
        return f"DocumentEnds({len(self):,} documents)"


class Corpus(_LazyIntegers):
    """Token ids as one read-only sequence, however many files hold them. `load_tokens` makes one.

    `corpus[i]` is an `int` and `corpus[a:b]` a new NumPy array; only what is asked for is read. A corpus is
    safe to share between threads, and pickles as its paths. Reading a file that has changed since it was
    opened raises `DataError`.
    """

    def __init__(self, shards: Sequence[Shard] | Store) -> None:
        self._store = shards if isinstance(shards, Store) else Store(JoinedShards(shards))
        super().__init__(self._store.length, self._store.read)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of slices: the files' own, or one that holds them all, in this machine's byte order."""
        return self._store.dtype

    @property
    def document_ends(self) -> DocumentEnds | None:
        """A lazy sequence of each document's exclusive end, or None if the files do not record them."""
        store = self._store
        return DocumentEnds(store.document_count, store.read_ends) if store.has_ends else None

    @property
    def columns(self) -> Mapping[str, np.ndarray]:
        """Read-only arrays with one value for each document, by name. Each is read when it is first used."""
        return self._store.columns

    def with_columns(self, /, **columns: ArrayLike) -> Corpus:
        """A copy with these columns too. Each has one number, boolean or text for each document."""
        store = store_with_documents(self, "with_columns")
        return Corpus(store.with_columns(add_columns(store.columns, store.document_count, columns)))

    def select(self, documents: ArrayLike) -> Corpus:
        """A corpus of some documents, with their columns. It holds an index, and copies no ids.

        `documents` is a boolean mask, or document numbers in any order. A number that repeats up-samples.
        """
        store = store_with_documents(self, "select")
        return Corpus(
            selection_of(store).select(selected_indices(documents, store.document_count, "documents"))
        )

    def __repr__(self) -> str:
        store, whole = self._store, self._store.files
        facts = [f"{len(self):,} {self.dtype} tokens"]
        if not isinstance(store, Selection) and len(self) < whole.ids.length:
            facts.append(f"[{store.start}:{store.start + len(self)}] of {whole.ids.length:,}")
        elif whole.index:
            origin = f" selected from {whole.index.length:,}" if isinstance(store, Selection) else ""
            facts.append(f"{store.document_count:,} documents{origin}")
        if store.columns:
            facts.append(f"columns {list(store.columns)}")
        if name := store.shards[0].tokens.file.name:
            more = f" and {len(store.shards) - 1:,} more" if len(store.shards) > 1 else ""
            facts.append(f"{store.format}: {name!r}{more}")
        return f"Corpus({', '.join(facts)})"


def store_of(corpus: Corpus) -> Store:
    """What the rest of the package reads a corpus through."""
    return corpus._store


def store_with_documents(corpus: Corpus, use: str) -> Store:
    """The store of a corpus that records its documents, as `use` needs."""
    if not corpus._store.has_ends:
        raise ValueError(
            f"{use} needs to know where documents end, and these tokens do not say. Cut them into a list or a "
            "stream of documents, and save that: convert(documents, folder, 'jaxloader')."
        )
    return corpus._store


def selected_indices(choice: ArrayLike, count: int, what: str) -> np.ndarray:
    """A user's boolean mask or indices as fresh indices among `count` documents or examples."""
    array = np.asarray(choice)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "biu"):
        raise TypeError(
            f"select takes a flat array of booleans or of integers, not {type(choice).__name__} of "
            f"{array.dtype} with the shape {array.shape}."
        )
    if array.dtype.kind == "b":
        if len(array) != count:
            raise ValueError(f"The mask has {len(array):,} values, but there are {count:,} {what}.")
        return np.flatnonzero(array)
    low, high = int(array.min(initial=0)), int(array.max(initial=0))
    if array.size and (low < -count or high >= count):
        raise IndexError(f"index {high if high >= count else low} is out of range for {count:,} {what}")
    if len(array) == count > 2 and low >= 0 and high <= 1:
        warn(
            f"select got {count:,} zeros and ones, and takes them as indices. For a mask, add .astype(bool)."
        )
    indices = array.astype(np.int64)
    return indices % count if low < 0 else indices


def as_corpus(tokens: Corpus | ArrayLike) -> Corpus:
    """`tokens` if it is a corpus, else a corpus of the ids in this array, list or range."""
    return tokens if isinstance(tokens, Corpus) else Corpus([array_shard(tokens)])


def array_shard(tokens: object) -> Shard:
    """`tokens` as a shard. A contiguous array is not copied, and a mapped one is known by its file."""
    array = _integers(tokens)
    extent = _mapped_extent(array)
    if extent is None:
        # In native byte order, since pickling would turn it into that behind the extent's back.
        array = np.require(array, array.dtype.newbyteorder("="), ("C", "A"))
        extent = memory_extent(array)
    return Shard("array", extent)


def _integers(tokens: object) -> np.ndarray:
    if isinstance(tokens, str | os.PathLike):
        raise TypeError(
            f"tokens must be a corpus, an array or a list of ids, not a {type(tokens).__name__}. Open a "
            "token file with load_tokens(path), or turn text into ids with a tokenizer's encode(text)"
        )
    if isinstance(tokens, bytes):
        return np.frombuffer(tokens, np.uint8)
    if isinstance(tokens, range):
        return np.arange(tokens.start, tokens.stop, tokens.step, dtype=np.int64)
    if np.ma.is_masked(tokens):
        raise TypeError("tokens is a masked array. Pass tokens.compressed() or tokens.filled(id)")
    try:
        array = np.asarray(tokens)
    except ValueError:
        raise ValueError("tokens must be one flat sequence of ids. Join the documents end to end") from None
    if array.ndim == 0:
        raise TypeError(f"tokens must be a corpus, an array or a list of ids, not {type(tokens).__name__}")
    if array.ndim > 1:
        raise ValueError(f"tokens must have one dimension, not the shape {array.shape}. Use .reshape(-1)")
    if array.dtype.kind in "iu":
        return array
    if isinstance(tokens, list | tuple) and all(type(i) is int or isinstance(i, np.integer) for i in tokens):
        for place, value in enumerate(tokens):
            if not -(2**63) <= int(value) < 2**63:
                raise DataError(f"the id {value} at token {place:,} does not fit in int32")
        return np.array([int(value) for value in tokens], np.int64)
    raise TypeError(f"tokens must be integers, not {array.dtype}")


def _mapped_extent(array: np.ndarray) -> Extent | None:
    """Where `array` lies in a file, if it is part of an `np.memmap` whose file still holds these ids."""
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and root.filename):
        return None
    if root.mode == "c" or not array.flags.c_contiguous or not len(array):
        return None
    offset = root.offset + array.ctypes.data - root.ctypes.data
    if (size := root.base.size()) < offset + array.nbytes:
        raise DataError(f"{root.filename} was cut to {size:,} bytes after it was mapped. Write it again")
    try:
        file = LocalFile(os.fspath(root.filename))
    except (OSError, DataError):
        return None
    extent = Extent(file, offset, len(array), array.dtype)
    count = min(len(array), EDGE)
    starts = {0, (len(array) - count) // 2, len(array) - count}
    same = file.size == size and all(
        np.array_equal(extent.read(s, s + count), array[s : s + count]) for s in starts
    )
    return extent if same else None


documents_of = store_with_documents  # FORWARDER
chosen = selected_indices  # FORWARDER
