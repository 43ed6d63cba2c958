"""What the chunks of a stream must have in common, and the schema in which each chunk's rows are read."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np

from jaxloader.datasets.base import Source, schema_of
from jaxloader.datasets.rows import Rows, common_schema, conform, sides, width
from jaxloader.errors import DataError

_KINDS = {"": "training rows", "prompt.": "prompts", "chosen.": "preference pairs"}


class StreamSchema:
    """Compares each chunk with the first one that has rows, and makes their rows alike where it can.

    The loader compiles its program for the first chunk's schema, so a later chunk is read in that schema if it fits.
    One that does not, because it has larger ids or is the first to be packed, gets a schema that holds both.
    """

    def __init__(self, first: Source) -> None:
        self._first = first
        # JAX's choice of dtypes is a setting of the thread, and other threads will read the rows.
        self._dtypes = {
            name: np.dtype(jax.dtypes.canonicalize_dtype(column.dtype))
            for name, column in first.columns.items()
            if column.dtype.kind in "biuf"
        }

    def check(self, chunk: Source) -> None:
        """Raises `DataError` unless the rows of `chunk` can share a batch with those of the first chunk."""
        first, rows = schema_of(self._first), schema_of(chunk)
        differences: dict[str, Sequence[object]] = {
            "kind of rows": [_KINDS[sides(each)[0]] for each in (rows, first)],
            "context_len": [width(rows), width(first)],
            "columns": [sorted(chunk.columns), sorted(self._first.columns)],
        }
        for what, (now, before) in differences.items():
            if now != before:
                raise DataError(
                    f"All chunks of a stream must have the same {what}, but build gave {now} for this one and "
                    f"{before} for the first. Make the same kind of dataset from every chunk."
                )

    def of(self, chunk: Source, columns: Sequence[str]) -> Rows:
        """Returns the schema for these columns of a chunk that has passed `check`."""
        first, own = schema_of(self._first, columns), schema_of(chunk, columns)
        for name in columns:
            key = f"columns.{name}"
            if chunk.columns[name].dtype.kind not in "biuf" or own[key].shape[2:] != first[key].shape[2:]:
                raise DataError(
                    f"The column {name!r} has {chunk.columns[name].dtype} values of shape {own[key].shape[1:]} for "
                    f"each row of this chunk, but {first[key].dtype} values of shape {first[key].shape[1:]} in the "
                    "first. Make it alike in every chunk."
                )
            first[key], own[key] = (rows[key].astype(self._dtypes[name]) for rows in (first, own))
        schema = common_schema([first, own])
        # The most examples in a packed row varies from chunk to chunk, so there is room for one for each token.
        for key in schema.keys() & {f"{side}tails" for side in sides(schema)}:
            schema[key] = np.empty((0, width(schema)), schema[key].dtype)
        return schema


def convert(rows: Rows, schema: Rows) -> Rows:
    """Returns `rows` with the columns, shapes and dtypes of `schema`. Raises if a column's value would change."""
    rows = conform(rows, schema)
    for key in schema:
        if key.startswith("columns."):
            _check_fits(key.removeprefix("columns."), rows[key], schema[key].dtype)
    return {key: rows[key].astype(like.dtype, copy=False) for key, like in schema.items()}


def changes_batches(schema: Rows, wider: Rows) -> bool:
    """Whether rows in the `wider` schema make batches of another shape: with segment ids, or a column by token."""
    return any(
        column.ndim != schema[key].ndim if key in schema else key.rpartition(".")[2] == "ends"
        for key, column in wider.items()
    )


def _check_fits(name: str, values: np.ndarray, dtype: np.dtype) -> None:
    """Only floats may be rounded, and not to infinity."""
    if values.dtype == dtype:
        return
    with np.errstate(over="ignore", invalid="ignore"):
        cast = values.astype(dtype)
        if values.dtype.kind == dtype.kind == "f":
            changed = np.isinf(cast) != np.isinf(values)
        else:
            changed = (cast.astype(values.dtype) != values) | ((cast < 0) != (values < 0))
    if changed.any():
        raise DataError(
            f"The column {name!r} holds {values[changed][0]}, which does not fit in {dtype}. A column keeps the "
            "dtype that it has in the stream's first chunk. Convert the values in build, such as with float(), so "
            "that every chunk has the same dtype. For 64-bit values, turn on jax_enable_x64."
        )
