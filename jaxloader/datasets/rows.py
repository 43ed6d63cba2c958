"""Rows in the narrow form in which they travel from a dataset to the devices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxloader.batch import IGNORE_INDEX, Batch, Pair


class Rows(NamedTuple):
    """Rows along any leading axes, in any integer dtypes of at most 32 bits, with every id within int32.

    Without `labels`, `ids` holds windows of `context_len + 1`, from which inputs and labels are both cut.
    Segment ids and positions are then as wide, and a label from another segment than its input is masked.
    With them, `ids` holds the inputs, and a label that is not learned is `ignored(labels.dtype)`.
    """

    ids: Any
    labels: Any = None
    segment_ids: Any = None
    positions: Any = None


class RowPairs(NamedTuple):
    """The narrow form of a `Pair`."""

    chosen: Rows
    rejected: Rows


def narrowest(largest: int) -> np.dtype:
    """The dtype for values up to `largest`, with room left for `ignored`."""
    return np.dtype(np.uint16 if largest < 2**16 - 1 else np.int32)


def ignored(dtype: np.dtype) -> int:
    """How labels of this dtype spell IGNORE_INDEX: an unsigned one uses its largest value."""
    return int(np.iinfo(dtype).max) if dtype.kind == "u" else IGNORE_INDEX


def widen(rows: Rows | RowPairs) -> Any:
    """The `Batch` or `Pair` that the rows stand for, in fresh NumPy arrays or traced JAX ones."""
    if isinstance(rows, RowPairs):
        return Pair(widen(rows.chosen), widen(rows.rejected))
    if rows.labels is None:
        labels = rows.ids[..., 1:]
        learned = (
            None if rows.segment_ids is None else rows.segment_ids[..., 1:] == rows.segment_ids[..., :-1]
        )
        rows = jax.tree.map(lambda leaf: leaf[..., :-1], rows)
    else:
        labels = rows.labels
        learned = labels != labels.dtype.type(ignored(labels.dtype))
    if learned is not None:
        labels = labels.__array_namespace__().where(learned, labels.astype(np.int32), IGNORE_INDEX)
    batch = Batch(rows.ids, labels, segment_ids=rows.segment_ids, positions=rows.positions)
    return jax.tree.map(lambda leaf: leaf.astype(np.int32), batch)


def map_rows(function: Callable[[Rows], Any], rows: Rows | RowPairs) -> Any:
    """Applies `function` to the rows, or to each side of a pair."""
    return RowPairs(*map(function, rows)) if isinstance(rows, RowPairs) else function(rows)


def spelled_out(rows: Rows) -> Rows:
    """The same rows in int32 and with labels, a form that can hold any row."""
    batch = widen(rows)
    return Rows(batch.inputs, batch.labels, batch.segment_ids, batch.positions)
