"""The `Source` protocol, through which every row reaches a loader, and the base class of the public datasets."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import numpy as np

from jaxloader.aliases import Tree
from jaxloader.arguments import position
from jaxloader.datasets.rows import Rows, widen
from jaxloader.spans import Span

Fingerprint = Mapping[str, str | int | bool | None]


class RowTokens(NamedTuple):
    """The mean number of real inputs and of learned labels in a row, or None if it is unknown.

    Both sides of a pair count together.
    """

    real: float | None
    learned: float | None


class Source(Protocol):
    """Numbered rows that never change. A source is thread-safe, and pickles if its data does."""

    def __len__(self) -> int: ...

    def rows(self, indices: np.ndarray, columns: Sequence[str] = ()) -> Rows:
        """Returns the rows at `indices`, in one vectorized read. `rows.py` describes the result.

        `indices` is a flat `int64` array, which is in range and may be empty. The arrays in the result are new and
        C-contiguous. Their names, trailing shapes and dtypes are the same in every read.

        Each name in `columns` adds that column of the data to the part "columns". It has the shape `[n]` if it has
        one value for each row, and otherwise `[n, T, ...]`, with 0 in the padding.
        """

    def spans(self, index: int) -> tuple[Span, ...]:
        """Returns where the row at `index` came from."""

    def fingerprint(self) -> Fingerprint:
        """Returns what decides the rows, under the names by which a `StateError` reports a difference.

        Iterator states store it, so its keys and the way that its values are computed never change.
        """

    def row_tokens(self) -> RowTokens:
        """Returns the mean numbers of tokens in a row, without reading the rows."""

    @property
    def columns(self) -> Mapping[str, Any]:
        """The data's own columns: an array with one value for each document or example, or a `TokenColumn`."""

    @property
    def remote(self) -> bool:
        """Whether a read waits for a network, so that several reads should run at once."""


class RowDataset:
    """An immutable dataset of rows of `context_len` tokens. It is the public interface of a `Source`."""

    context_len: int
    _SETTINGS: ClassVar[tuple[str, ...]] = ("context_len", "pad_id")

    def __init__(self, source: Source) -> None:
        self._source = source

    def __setattr__(self, name: str, value: object) -> None:
        if name in self._SETTINGS and name in vars(self):
            raise AttributeError(f"{name} cannot change, because loaders rely on it. Make a new dataset.")
        super().__setattr__(name, value)

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> Tree:
        rows = self._source.rows(np.array([position(index, len(self))], np.int64))
        return jax.tree.map(lambda leaf: leaf[0], widen(rows))


def source_of(dataset: RowDataset) -> Source:
    """Returns the source behind one of our datasets."""
    return dataset._source


def schema_of(source: Source, columns: Sequence[str] = ()) -> Rows:
    """Reads zero rows, which shows the names, trailing shapes and dtypes of every read."""
    return source.rows(np.empty(0, np.int64), columns)


def column_values(column: Any) -> Iterable[np.ndarray]:
    """Returns the values of one of `Source.columns` as flat arrays, without loading a per-token column whole."""
    return [column] if isinstance(column, np.ndarray) else column.scan()
