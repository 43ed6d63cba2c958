"""Columns: named arrays with one value for each document or example, read when they are first used."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from jaxloader.arguments import as_numpy
from jaxloader.errors import DataError

RESERVED = ("source", "index", "length", "key", "place")
"""The names of the columns that the loader and the functions of a batch make."""
TEXT = np.dtypes.StringDType()

Reader = Callable[[], np.ndarray]

_MAX_DEPTH = 16
_LARGEST_EXACT_INTEGER = 2**53  # A float64 holds every integer up to this one.


class _LazyColumn:
    """A reader that keeps its result. It pickles without that result.

    `depth` counts the lazy columns that it was derived from, one after another.
    """

    def __init__(self, read: Reader, depth: int = 0) -> None:
        # Selecting in a loop would otherwise keep every earlier column alive, and overflow the stack.
        if depth > _MAX_DEPTH:
            read, depth = partial(np.asarray, read()), 0
        self._read, self.depth = read, depth
        self._array: np.ndarray | None = None

    def __call__(self) -> np.ndarray:
        if self._array is None:
            array = self._read().view()
            array.flags.writeable = False
            self._array = array
        return self._array

    def __reduce__(self) -> tuple[object, ...]:
        return _LazyColumn, (self._read, self.depth)


def _lazy(read: Reader) -> _LazyColumn:
    return read if isinstance(read, _LazyColumn) else _LazyColumn(read)


class Columns(Mapping[str, np.ndarray]):
    """Maps names to read-only arrays with one value for each document or example."""

    def __init__(self, readers: Mapping[str, Reader]) -> None:
        self._columns = {name: _lazy(read) for name, read in readers.items()}

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._columns:
            raise KeyError(
                f"There is no column {name!r:.60}; the columns are {list(self)}. Add columns with keep= or "
                "with_columns. Concatenated data has only the columns that all of its parts have."
            )
        return self._columns[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __repr__(self) -> str:
        return f"Columns({', '.join(map(repr, self))})"


def readers_of(columns: Columns) -> dict[str, Reader]:
    """Returns a reader for each column. No reader keeps any other column alive."""
    return dict(columns._columns)


def take_columns(columns: Columns, documents: np.ndarray | Reader) -> Columns:
    """Returns the columns of these documents, which may be given by a function that is called later."""
    return Columns(
        {
            name: _LazyColumn(partial(_take, column, documents), column.depth + 1)
            for name, column in columns._columns.items()
        }
    )


def _take(read: Reader, documents: np.ndarray | Reader) -> np.ndarray:
    return read()[documents() if callable(documents) else documents]


def concat_columns(parts: Sequence[Mapping[str, Reader]]) -> Columns:
    """Concatenates the columns that all of `parts` have."""
    columns = {}
    for name in parts[0] if parts else ():
        if all(name in part for part in parts):
            readers = [part[name] for part in parts]
            depth = 1 + max(_lazy(read).depth for read in readers)
            columns[name] = _LazyColumn(partial(_concat, name, readers), depth)
    return Columns(columns)


def _concat(name: str, readers: Sequence[Reader]) -> np.ndarray:
    arrays = [read() for read in readers]
    arrays = [array for array in arrays if len(array)] or arrays[:1]
    if len(arrays) == 1:
        return arrays[0]
    return np.concatenate(arrays, dtype=common_dtype(name, arrays), casting="unsafe")


def common_dtype(name: str, arrays: Sequence[np.ndarray]) -> np.dtype:
    """Returns the dtype that holds every value of these parts of a column exactly, or raises if none does."""
    if len({array.dtype.kind == "T" for array in arrays}) > 1:
        raise DataError(
            f"The column {name!r} holds text in some parts of the data and numbers in others. Make it all text "
            "or all numbers."
        )
    dtype = np.result_type(*{array.dtype for array in arrays})
    integers = [array for array in arrays if array.dtype.kind in "biu"]
    if dtype.kind != "f":
        return dtype
    if len(integers) == len(arrays):  # NumPy promotes uint64 and a signed type to float64.
        low, high = min(int(a.min(initial=0)) for a in arrays), max(int(a.max(initial=0)) for a in arrays)
        if high < 2**63 or low >= 0:
            return np.dtype(np.int64 if high < 2**63 else np.uint64)
        raise TypeError(
            f"The column {name!r} must hold numbers of up to 64 bits, but no such type holds both {low} and {high}. "
            "Store it as text."
        )
    for array in integers:
        if array.itemsize == 8:
            _check_not_rounded(name, array[np.abs(array.astype(float)) >= _LARGEST_EXACT_INTEGER].tolist())
    return dtype


def _check_not_rounded(name: str, integers: Iterable[int]) -> None:
    for integer in integers:
        if float(integer) != integer:
            raise DataError(
                f"The column {name!r} holds both floats and the integer {integer}, which would be rounded as a "
                "float. Make its values all integers, all floats or all text."
            )


def add_columns(columns: Columns, count: int, more: Mapping[str, ArrayLike]) -> Columns:
    """Returns `columns` with a user's arrays added or replaced. Each must have `count` values."""
    readers = readers_of(columns)
    for name, values in more.items():
        array = as_column(values, check_column_name(name))
        if len(array) != count:
            raise ValueError(
                f"The column {name!r} has {len(array):,} values, but it needs {count:,}: one for each document "
                "or example, after any were dropped."
            )
        readers[name] = partial(np.asarray, array)
    return Columns(readers)


def parse_keep(keep: str | Iterable[str] | None) -> tuple[str, ...]:
    """Checks a user's `keep=`, and returns its names, sorted."""
    if isinstance(keep, Mapping) or not isinstance(keep, Iterable | None):
        raise TypeError(f"keep must be a list of the names of fields, not {keep!r:.60}")
    return tuple(sorted(set(map(check_column_name, [keep] if isinstance(keep, str) else keep or ()))))


def check_column_name(name: object) -> str:
    """Returns `name`, or raises if a column of the data may not have it."""
    if not isinstance(name, str) or not name:
        raise TypeError(f"The name of a column must be text, not {name!r:.60}")
    if name in RESERVED:
        raise ValueError(
            f"The name {name!r} is reserved for a column that the loader makes, as are "
            f"{', '.join(repr(other) for other in RESERVED if other != name)}. Give yours another name."
        )
    return name


def as_column(values: ArrayLike, name: str) -> np.ndarray:
    """Checks a user's numbers, booleans or texts, and returns them as a new array."""
    if np.ma.is_masked(values):
        raise TypeError(f"The column {name!r} is a masked array. Give every item a value, with .filled(0).")
    # NumPy would turn the numbers of a list that also holds text into text.
    array = np.array(values, object) if isinstance(values, list | tuple) else as_numpy(values).copy()
    if array.ndim != 1:
        raise ValueError(
            f"The column {name!r} needs one value for each document or example, not the shape {array.shape}."
        )
    if array.dtype.kind == "O":
        items = array.tolist()
        kind = str if items and isinstance(items[0], str) else numbers.Real | np.bool_
        if not all(issubclass(found, kind) for found in set(map(type, items))):
            odd = next(item for item in items if not isinstance(item, kind))
            raise TypeError(
                f"The column {name!r} must hold only numbers and booleans, or only text, but holds {odd!r:.60}."
            )
        array = np.array(items, TEXT if kind is str else None)
        if array.dtype.kind == "f" and items and all(isinstance(item, numbers.Integral) for item in items):
            # Some are past 2**63, as hashes are. Floats would round them.
            array = np.array(list(map(int, items)), np.uint64 if min(items) >= 0 else object)
        elif array.dtype.kind == "f":
            large = (items[at] for at in np.flatnonzero(np.abs(array, dtype=float) >= _LARGEST_EXACT_INTEGER))
            _check_not_rounded(name, (int(item) for item in large if isinstance(item, numbers.Integral)))
    if array.dtype.kind in "UT":
        return array.astype(TEXT, copy=False)
    if array.dtype.kind in "biuf":
        return array
    if np.can_cast(array.dtype, np.float32):  # Such as bfloat16.
        return array.astype(np.float32)
    raise TypeError(
        f"The column {name!r} must hold numbers of up to 64 bits, booleans or text, not {array.dtype}."
    )
