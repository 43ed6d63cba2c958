"""Columns with a value for each token, such as log-probabilities, advantages or a teacher's top-k ids.

A user may give a value for each token, each label or each learned label. It is always stored by label, so that it
lines up with `batch.labels`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxloader.arguments import as_numpy, position
from jaxloader.corpus.ragged import copy_runs, fetch_if_remote, offsets
from jaxloader.datasets.stored import StoredArray
from jaxloader.errors import DataError
from jaxloader.records import RecordLocation, quoted
from jaxloader.storage.concatenated import ConcatenatedArray
from jaxloader.text.tokenized import array_from_list

_EXACT_IN_FLOAT = 2**53
_SCAN_VALUES = 1 << 20
_COMMON_DTYPES = frozenset(map(np.dtype, ["bool", "int32", "int64", "float32", "float64"]))
_UNITS = ("token", "label", "learned label")
_COUNTS = "{:,} tokens, {:,} labels and {:,} learned labels"
_ADVICE = {
    "type": "Store it in the same way everywhere.",
    "shape": "All axes but the first must be the same everywhere.",
    "length": "Give a value for each token, for each label or for each learned label, in the same way everywhere.",
    "precision": "Joining them as floats would round the integer. Store only integers, or store it as text.",
}


def is_array(value: object) -> bool:
    """Returns whether a column's value is a list or an array, and not a single number or string."""
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


class ColumnChecker:
    """Checks that the values that different records give to a column can be stored together.

    It remembers where it first saw each kind of value, so that an error can name both places. Records may be
    checked in chunks, each with a checker of its own, which are then merged in order.
    """

    def __init__(self) -> None:
        # For a column and one of the aspects in `_ADVICE`: the options that a value left open, with its
        # description and place. Two values conflict if they have no option in common.
        self._seen: dict[tuple[str, str], dict[tuple[object, ...], tuple[str, str]]] = {}
        self._array_forms: set[tuple[object, ...]] = set()

    def add_scalar(self, name: str, value: object, where: RecordLocation | str) -> None:
        """Checks one number, boolean or string."""
        if isinstance(value, str):
            self._add(name, "type", ("text",), f"the text {quoted(value)}", where)
            return
        self._add(name, "type", ("number",), "a number", where)
        if isinstance(value, float):
            self._add(name, "precision", ("float",), "a float", where)
        elif isinstance(value, int) and abs(value) > _EXACT_IN_FLOAT and float(value) != value:
            self._add(name, "precision", ("integer",), f"the integer {value}", where)

    def add_array(self, name: str, values: TokenValues, where: RecordLocation | str) -> None:
        """Checks the array of one record or example."""
        array = values.by_label
        form = (name, values.units, array.shape[1:], array.dtype, len(array) > 0)
        if form in self._array_forms and array.dtype != np.int64:  # Only those need their values checked.
            return
        self._array_forms.add(form)
        self._add(name, "type", ("array",), "an array", where)
        if values.units:
            self._add(name, "length", values.units, values.describe(), where)
        if not len(array):
            return
        self._add(
            name, "shape", (array.shape[1:],), f"an array of shape {_shape_text(array.shape[1:])}", where
        )
        if array.dtype.kind == "f":
            self._add(name, "precision", ("float",), "an array of floats", where)
        elif _too_large_for_floats(array):
            self._add(name, "precision", ("integer",), "an array with integers above 2**53", where)

    def merge(self, later: ColumnChecker) -> None:
        """Checks the values that `later` has seen against those seen here."""
        for (name, aspect), seen in later._seen.items():
            for options, (description, where) in seen.items():
                self._add(name, aspect, options, description, where)

    def _add(
        self,
        name: str,
        aspect: str,
        options: tuple[object, ...],
        description: str,
        where: RecordLocation | str,
    ) -> None:
        seen = self._seen.setdefault((name, aspect), {})
        if options in seen:
            return
        seen[options] = description, str(where)
        for other_options, (other_description, other_where) in seen.items():
            if set(options).isdisjoint(other_options):
                raise DataError(
                    f"{where}: the column {name!r} is {description}, but it is {other_description} in "
                    f"{other_where}. {_ADVICE[aspect]}"
                )


class TokenValues(NamedTuple):
    """One record's or example's array, lined up with its labels."""

    by_label: np.ndarray
    """A value for each label. It is empty if the user's array was, since its dtype and shape are then unknown."""
    units: tuple[str, ...]
    """What the user's array can have one value for: "token", "label" or "learned label"."""
    counts: tuple[int, int, int]
    """How many of each of those the record or example has."""

    def describe(self) -> str:
        count = self.counts[_UNITS.index(self.units[0])]
        return f"an array with a value for each {self.units[0]} ({count:,} values for {_COUNTS.format(*self.counts)})"


def align_with_labels(
    name: str, value: object, learned: np.ndarray, where: RecordLocation | str
) -> TokenValues:
    """Lines a user's array up with the labels of a sequence. `learned` has a flag for each label."""
    array = _as_numbers(name, value, where)
    counts = len(learned) + 1, len(learned), int(np.count_nonzero(learned))
    if not len(array) and not len(learned):
        return TokenValues(array, (), counts)
    units = _matching_units(counts[0] == len(array), counts[1] == len(array), counts[2] == len(array))
    if not units:
        raise DataError(
            f"{where}: the column {name!r} has {len(array):,} values, but there are {_COUNTS.format(*counts)}. "
            "Give one value for each token, for each label or for each learned label."
        )
    if units[0] == "token":
        array = array[1:]  # The first token is never a label.
    elif units[0] == "learned label" and len(array):
        array, given = np.zeros((len(learned), *array.shape[1:]), array.dtype), array
        array[learned] = given
    return TokenValues(array, units, counts)


@functools.cache
def _matching_units(*matches: bool) -> tuple[str, ...]:
    return tuple(itertools.compress(_UNITS, matches))


def _as_numbers(name: str, value: Any, where: RecordLocation | str) -> np.ndarray:
    """Returns a copy of a user's list or array, as a NumPy array of booleans, integers or floats."""
    if type(value) is np.ndarray and value.ndim == 1 and value.dtype in _COMMON_DTYPES:
        return value.copy()
    if isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise DataError(f"{where}: the column {name!r} is a masked array. Fill it first, with .filled(0).")
    if isinstance(value, np.ndarray) and value.dtype == object:  # pandas holds nested lists like this.
        value = value.tolist()
    try:
        array = array_from_list(value) if isinstance(value, list | tuple) else as_numpy(value).copy()
    except (ValueError, RecursionError):  # The rows have different lengths.
        array = np.array(None)
    if array.dtype.kind == "V" and np.can_cast(array.dtype, np.float32):  # Such as bfloat16.
        array = array.astype(np.float32)
    if not array.ndim or array.dtype.kind not in "biuf" or array.itemsize > 8 or 0 in array.shape[1:]:
        raise DataError(
            f"{where}: the column {name!r} must be a rectangular array of numbers, with one entry for each "
            f"token, but it is {value!r:.60}. To keep another kind of list, store it as JSON text."
        )
    if array.dtype == np.uint64 and array.max(initial=0) < 2**63:
        array = array.astype(np.int64)  # NumPy would join uint64 and a signed type as floats.
    if array.dtype == np.uint64 or (array.dtype == np.float64 and _rounded_an_integer(value, array)):
        raise DataError(
            f"{where}: the column {name!r} holds an integer that is too large to store exactly. Use only "
            "integers below 2**63, or integers below 2**53 among floats."
        )
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _rounded_an_integer(value: object, floats: np.ndarray) -> bool:
    # The sum of squares is a quick way to see that all values are small.
    if not isinstance(value, list | tuple) or np.vdot(floats, floats) < float(_EXACT_IN_FLOAT) ** 2:
        return False
    if not (large := abs(floats) >= _EXACT_IN_FLOAT).any():
        return False
    items = np.array(value, object)[large]
    return any(isinstance(item, int | np.integer) and float(item) != int(item) for item in items)


def _too_large_for_floats(array: np.ndarray) -> bool:
    if array.dtype != np.int64 or not array.size:
        return False
    return max(int(array.max()), -int(array.min())) > _EXACT_IN_FLOAT


def _shape_text(entry_shape: tuple[int, ...]) -> str:
    return f"[{', '.join(['n', *map(str, entry_shape)])}]"


class _Part:
    """The flat values of a column in one of the datasets that were concatenated."""

    def __init__(self, stored: StoredArray) -> None:
        self.stored, self.dtype = stored, stored.extent.dtype
        # `ConcatenatedArray` reads integers, so the values are copied as unsigned integers of the same size.
        self._bits = ConcatenatedArray([stored.extent._replace(dtype=np.dtype(f"u{self.dtype.itemsize}"))])

    def copy(self, starts: np.ndarray, lengths: np.ndarray, target: np.ndarray, places: np.ndarray) -> None:
        """Copies runs of the values to their flat `places` in `target`, which is 0 there."""
        self.stored.verify(starts, lengths)
        own = target if target.dtype == self.dtype else np.zeros(target.shape, self.dtype)
        copy_runs(*fetch_if_remote(self._bits, starts, lengths), lengths, own.view(self._bits.dtype), places)
        if own is not target:
            np.copyto(target, own, where=own.view(self._bits.dtype) != 0)


class TokenColumn(Sequence[np.ndarray]):
    """A read-only column with an array for each example. `column[i]` has one entry for each label of example `i`.

    An entry has the shape `entry_shape` and the type `dtype`. Indexing with a slice, a mask or an array of indices
    gives the column of those examples, and copies no values.
    """

    def __init__(self, parts: Sequence[_Part], entry_shape: tuple[int, ...], index: np.ndarray) -> None:
        """Column `i` of `index` has example `i`'s part, first entry and entry count. Part -1 means all zeros."""
        self._parts, self.entry_shape, self._index = tuple(parts), entry_shape, index
        self.dtype = np.result_type(*(part.dtype for part in parts)) if parts else np.dtype(np.float32)

    @classmethod
    def from_flat(
        cls, values: StoredArray | None, entry_shape: tuple[int, ...], starts: np.ndarray, lengths: np.ndarray
    ) -> TokenColumn:
        """Example `i` has `lengths[i]` entries of `values` from `starts[i]`, or zeros if that start is negative."""
        index = np.stack([np.where(starts < 0, -1, 0), starts, lengths]).astype(np.int64)
        return cls([_Part(values)] if values and values.extent.length else [], entry_shape, index)

    @classmethod
    def from_arrays(cls, name: str, values: Iterable[object], learned: Iterable[np.ndarray]) -> TokenColumn:
        """Makes a column of a user's array for each example. `learned` has each example's flags, by label."""
        checker, arrays, lengths = ColumnChecker(), [], []
        for number, (value, flags) in enumerate(zip(values, learned, strict=True)):
            aligned = align_with_labels(name, value, flags, f"example {number}")
            checker.add_array(name, aligned, f"example {number}")
            arrays.append(aligned.by_label)
            lengths.append(len(flags))
        counts = np.array(list(map(len, arrays)), np.int64)
        filled = [array for array in arrays if len(array)]
        return cls.from_flat(
            StoredArray.in_memory(np.concatenate(filled).reshape(-1)) if filled else None,
            filled[0].shape[1:] if filled else (),
            np.where(counts > 0, offsets(counts), -1),
            np.array(lengths, np.int64),
        )

    @classmethod
    def concatenate(cls, name: str, columns: Sequence[TokenColumn]) -> TokenColumn:
        """Returns the examples of each of `columns` in turn."""
        shapes = list(dict.fromkeys(column.entry_shape for column in columns if column._parts)) or [()]
        if len(shapes) > 1:
            raise DataError(
                f"The column {name!r} has the shape {_shape_text(shapes[0])} in one dataset and "
                f"{_shape_text(shapes[1])} in another. {_ADVICE['shape']}"
            )
        parts = list(dict.fromkeys(part for column in columns for part in column._parts))
        indexes = []
        for column in columns:
            renumbered = np.array([*map(parts.index, column._parts), -1])
            indexes.append(np.vstack([renumbered[column._index[0]], column._index[1:]]))
        result = cls(parts, shapes[0], np.hstack(indexes))
        integers = (array for column in columns if column.dtype == np.int64 for array in column.scan())
        if result.dtype.kind == "f" and any(map(_too_large_for_floats, integers)):
            raise DataError(
                f"The column {name!r} holds floats in one dataset and an integer above 2**53 in another. "
                f"{_ADVICE['precision']}"
            )
        return result

    @property
    def in_memory(self) -> bool:
        return not any(part.stored.checksums for part in self._parts)

    def __len__(self) -> int:
        return self._index.shape[1]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice) or np.ndim(index):
            return TokenColumn(self._parts, self.entry_shape, self._index[:, index])
        example = position(index, len(self))
        return self.gather(np.array([example]), np.zeros(1, np.int64), (1, self._index[2, example]))[0]

    def __repr__(self) -> str:
        return f"TokenColumn({len(self):,} arrays of {self.dtype} {_shape_text(self.entry_shape)})"

    def gather(self, examples: np.ndarray, places: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
        """Returns `[*shape, *entry_shape]`: each example's entries from its flat place in `shape`, 0 elsewhere."""
        result, size = np.zeros((*shape, *self.entry_shape), self.dtype), math.prod(self.entry_shape)
        numbers, starts, lengths = self._index[:, examples]
        for number, part in enumerate(self._parts):
            if len(own := np.flatnonzero(numbers == number)):
                part.copy(starts[own] * size, lengths[own] * size, result.reshape(-1), places[own] * size)
        return result

    def scan(self) -> Iterator[np.ndarray]:
        """Yields the values of all examples, as flat arrays of a bounded size."""
        lengths, step = self._index[2], max(1, _SCAN_VALUES // math.prod(self.entry_shape))
        cuts = offsets(lengths).searchsorted(np.arange(step, lengths.sum(), step))
        for examples in np.split(np.arange(len(self)), cuts):
            own = lengths[examples]
            yield self.gather(examples, offsets(own), (1, int(own.sum()))).reshape(-1)
