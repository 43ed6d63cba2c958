"""What the loader needs from a built-in dataset."""

from __future__ import annotations

import abc
from typing import Any, ClassVar

import jax
import numpy as np

from jaxloader.arguments import position
from jaxloader.datasets.rows import RowPairs, Rows, widen
from jaxloader.spans import Span


class RowDataset(abc.ABC):
    """An immutable dataset of rows of `context_len` tokens that are read many at a time.

    It is a base class, not a Protocol, so that every dataset shares one `__getitem__`. The underscored
    methods are for the rest of the package, not for users.
    """

    context_len: int
    _SETTINGS: ClassVar[tuple[str, ...]] = ("context_len", "pad_id")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._SETTINGS and name in vars(self):
            raise AttributeError(f"{name} cannot change, since loaders rely on it. Make a new dataset.")
        super().__setattr__(name, value)

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def _rows(self, indices: np.ndarray) -> Rows | RowPairs:
        """The rows at `indices` (int64, one axis, in range, perhaps none), in one vectorised, thread-safe
        read. The arrays are fresh and C-contiguous, and their structure and dtypes never vary."""

    @abc.abstractmethod
    def _spans(self, index: int) -> tuple[Span, ...]:
        """Where the row at `index` came from."""

    @abc.abstractmethod
    def _fingerprint(self) -> dict[str, str | int | bool | None]:
        """What decides the rows, under the names by which an error reports a difference.

        It is stored in iterator state, so its keys and the way that its values are computed never change.
        """

    def _real_lengths(self, indices: np.ndarray) -> np.ndarray:
        """How many inputs of each row come before its padding. Asked of rows without segment ids."""
        return np.full(len(indices), self.context_len)

    def _no_rows(self) -> Rows | RowPairs:
        """An empty read, which shows the structure and dtypes of every read."""
        return self._rows(np.empty(0, np.int64))

    def __getitem__(self, index: int) -> Any:
        rows = self._rows(np.array([position(index, len(self))], np.int64))
        return jax.tree.map(lambda leaf: leaf[0], widen(rows))
