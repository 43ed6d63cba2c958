"""`Corpus`: token files or an array as one lazy sequence of ids."""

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
from jaxloader.storage.files import HEAD_BYTES, Extent, LocalFile
from jaxloader.terminal import warn

_CHUNK = 1 << 20


class _LazyIntegers:
    """A read-only sequence whose items are `int`s and whose slices are new arrays."""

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
            raise ValueError("This sequence is read on demand, so it cannot become an array without a copy.")
        return np.asarray(self[:], dtype)


def _sliced(read: Callable[[int, int], np.ndarray], length: int, key: slice) -> np.ndarray:
    """Returns `read(0, length)[key]`, while holding little more than the result in memory."""
    wanted = range(length)[key]
    if not wanted:
        return read(0, 0)
    if wanted.step == 1:
        return read(wanted.start, wanted.stop)
    count = max(1, _CHUNK // abs(wanted.step))
    parts = (wanted[at : at + count] for at in range(0, len(wanted), count))
    ranges = (sorted((part[0], part[-1])) for part in parts)
    return np.concatenate([read(low, high + 1)[:: wanted.step].copy() for low, high in ranges])


class DocumentEnds(_LazyIntegers):
    """The exclusive end of each document of a corpus. An item is an `int`, and a slice an `int64` array."""

    def __repr__(self) -> str:
        return f"DocumentEnds({len(self):,} documents)"


class Corpus(_LazyIntegers):
    """A read-only sequence of token ids, in any number of files. `load_tokens` and `tokenize` make one.

    `corpus[i]` is an `int` and `corpus[a:b]` is a new NumPy array. Only the ids that you ask for are read. Pass a
    corpus to `TokenDataset` for windows of its tokens, or to `ExampleDataset` for a row for each document.

    A corpus is thread-safe, and pickles as its paths. Reading a file that has changed since it was opened raises
    `DataError`.

    >>> from jaxloader import tokenize
    >>> corpus = tokenize([{"text": "Hi"}, {"text": "you"}], "bytes")
    >>> len(corpus), corpus[:3].tolist(), list(corpus.document_ends)
    (7, [72, 105, 256], [3, 7])
    """

    def __init__(self, shards: Sequence[Shard] | Store) -> None:
        self._store = shards if isinstance(shards, Store) else Store(JoinedShards(shards))
        super().__init__(self._store.length, self._store.read)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of slices, in native byte order. If the files differ in dtype, it is one that holds them all."""
        return self._store.dtype

    @property
    def document_ends(self) -> DocumentEnds | None:
        """A lazy sequence of each document's exclusive end, or None if the files do not record them."""
        store = self._store
        return DocumentEnds(store.document_count, store.read_ends) if store.has_ends else None

    @property
    def columns(self) -> Mapping[str, np.ndarray]:
        """Read-only arrays by name, with one value for each document. Each is read when it is first used."""
        return self._store.columns

    def documents(self) -> Iterator[np.ndarray]:
        """Iterates over the documents, to hash, score or decode each. It reads the files in large blocks.

        Returns:
            An iterator over each document's ids, in order. Each array has the corpus's `dtype`.

        >>> from jaxloader import tokenize
        >>> [ids.tolist() for ids in tokenize([{"text": "Hi"}, {"text": "you"}], "bytes").documents()]
        [[72, 105, 256], [121, 111, 117, 256]]
        """
        return _iter_documents(store_with_documents(self, "documents()"))

    def with_columns(self, /, **columns: ArrayLike) -> Corpus:
        """Adds values of your own to the documents, such as the scores of a classifier. It writes no file.

        Args:
            **columns: For each name, one number, boolean or text for each document. A column that already has
                that name is replaced.

        Returns:
            A new corpus over the same ids.

        >>> from jaxloader import tokenize
        >>> corpus = tokenize([{"text": "Hi"}, {"text": "you"}], "bytes")
        >>> corpus.with_columns(score=[0.5, 2.0]).columns["score"].tolist()
        [0.5, 2.0]
        """
        store = store_with_documents(self, "with_columns")
        return Corpus(store.with_columns(add_columns(store.columns, store.document_count, columns)))

    def select(self, documents: ArrayLike) -> Corpus:
        """Filters, reorders or repeats the documents, without copying any ids.

        Args:
            documents: A boolean mask, or document numbers in any order. A number may be given more than once.

        Returns:
            A corpus of those documents, end to end, with their columns.

        >>> from jaxloader import tokenize
        >>> corpus = tokenize([{"text": "Hi"}, {"text": "you"}], "bytes")
        >>> corpus.select([False, True])[:].tolist()
        [121, 111, 117, 256]
        """
        store = store_with_documents(self, "select")
        return Corpus(
            selection_of(store).select(selected_indices(documents, store.document_count, "documents"))
        )

    def __repr__(self) -> str:
        store, whole = self._store, self._store.files
        parts = [f"{len(self):,} {self.dtype} tokens"]
        if not isinstance(store, Selection) and len(self) < whole.ids.length:
            parts.append(f"[{store.start}:{store.start + len(self)}] of {whole.ids.length:,}")
        elif whole.index:
            origin = f" selected from {whole.index.length:,}" if isinstance(store, Selection) else ""
            parts.append(f"{store.document_count:,} documents{origin}")
        if store.columns:
            parts.append(f"columns {list(store.columns)}")
        if name := store.shards[0].tokens.file.name:
            more = f" and {len(store.shards) - 1:,} more" if len(store.shards) > 1 else ""
            parts.append(f"{store.format}: {name!r}{more}")
        return f"Corpus({', '.join(parts)})"


def _iter_documents(store: Store) -> Iterator[np.ndarray]:
    block, block_start, start = store.read(0, 0), 0, 0
    for end in DocumentEnds(store.document_count, store.read_ends):
        if end > block_start + len(block):
            block, block_start = store.read(start, min(max(end, start + _CHUNK), store.length)), start
        yield block[start - block_start : end - block_start]
        start = end


def store_of(corpus: Corpus) -> Store:
    """Returns the store behind a corpus, through which the rest of the package reads it."""
    return corpus._store


def store_with_documents(corpus: Corpus, use: str) -> Store:
    """Returns the store of a corpus, or raises if it has no document ends. `use` names what needs them."""
    if not corpus._store.has_ends:
        raise ValueError(
            f"{use} needs to know where documents end, but this corpus does not record that. Cut its ids into "
            "documents, and save those with convert(documents, folder, 'jaxloader')."
        )
    return corpus._store


def selected_indices(choice: ArrayLike, count: int, what: str) -> np.ndarray:
    """Checks a user's boolean mask or indices into `count` items, and returns them as a new array of indices."""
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
        raise IndexError(f"Index {high if high >= count else low} is out of range for {count:,} {what}")
    if len(array) == count > 2 and low >= 0 and high <= 1:
        warn(
            f"select got {count:,} zeros and ones, and treats them as indices. For a mask, add .astype(bool)."
        )
    indices = array.astype(np.int64)
    return indices % count if low < 0 else indices


def as_corpus(tokens: Corpus | ArrayLike) -> Corpus:
    """Returns `tokens` if it is a corpus, and otherwise a corpus over that array, list or range of ids."""
    return tokens if isinstance(tokens, Corpus) else Corpus([array_shard(tokens)])


def array_shard(tokens: object) -> Shard:
    """Wraps an array of ids as a shard. A contiguous array is not copied, and a memmap is read from its file."""
    array = _integers(tokens)
    extent = _mapped_extent(array)
    if extent is None:
        # In native byte order, since pickling converts an array to that, and the extent would not notice.
        array = np.require(array, array.dtype.newbyteorder("="), ("C", "A"))
        extent = memory_extent(array)
    return Shard("array", extent)


def _integers(tokens: object) -> np.ndarray:
    if isinstance(tokens, str | os.PathLike):
        raise TypeError(
            f"tokens must be a corpus, an array or a list of ids, not a {type(tokens).__name__}. Open a "
            "token file with load_tokens(path), or turn text into ids with a tokenizer's encode(text)."
        )
    if isinstance(tokens, bytes):
        return np.frombuffer(tokens, np.uint8)
    if isinstance(tokens, range):
        return np.arange(tokens.start, tokens.stop, tokens.step, dtype=np.int64)
    if np.ma.is_masked(tokens):
        raise TypeError("tokens is a masked array. Pass tokens.compressed() or tokens.filled(id).")
    try:
        array = np.asarray(tokens)
    except ValueError:
        raise ValueError("tokens must be one flat sequence of ids. Join the documents end to end.") from None
    if array.ndim == 0:
        raise TypeError(f"tokens must be a corpus, an array or a list of ids, not {type(tokens).__name__}")
    if array.ndim > 1:
        raise ValueError(f"tokens must have one dimension, not the shape {array.shape}. Use .reshape(-1).")
    if array.dtype.kind in "iu":
        return array
    if isinstance(tokens, list | tuple) and all(type(i) is int or isinstance(i, np.integer) for i in tokens):
        for place, value in enumerate(tokens):
            if not -(2**63) <= int(value) < 2**63:
                raise DataError(f"The id {value} at token {place:,} does not fit in int32")
        return np.array([int(value) for value in tokens], np.int64)
    raise TypeError(f"tokens must be integers, not {array.dtype}")


def _mapped_extent(array: np.ndarray) -> Extent | None:
    """Returns where `array` is in a file, if it is part of an `np.memmap` whose file still holds these ids."""
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and root.filename):
        return None
    if root.mode == "c" or not array.flags.c_contiguous or not len(array):
        return None
    offset = root.offset + array.ctypes.data - root.ctypes.data
    if (size := root.base.size()) < offset + array.nbytes:
        raise DataError(f"{root.filename} was cut to {size:,} bytes after it was mapped. Write it again.")
    try:
        file = LocalFile(os.fspath(root.filename))
    except (OSError, DataError):
        return None
    extent = Extent(file, offset, len(array), array.dtype)
    count = min(len(array), HEAD_BYTES)
    starts = {0, (len(array) - count) // 2, len(array) - count}
    same = file.size == size and all(
        np.array_equal(extent.read(s, s + count), array[s : s + count]) for s in starts
    )
    return extent if same else None
