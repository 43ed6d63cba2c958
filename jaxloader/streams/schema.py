"""The one layout of rows that all the chunks of a stream are brought to."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np

from jaxloader.datasets.base import Source, form_of
from jaxloader.datasets.rows import Rows, conformed, named, sides, width
from jaxloader.errors import DataError

_KINDS = {"": "training rows", "prompt.": "prompts", "chosen.": "preference pairs"}


class Schema:
    """The names, shapes and dtypes of a stream's rows. They are fixed when the first chunk has been built.

    A later chunk may have larger ids, more examples in a row, or a mask that the first one lacks. So the schema
    is the most general one for the first chunk's kind of rows: `int32` ids, with every label written out.
    """

    def __init__(self, first: Source) -> None:
        self._first, self._first_rows = first, form_of(first)
        self._tokens = _general_layout(self._first_rows)
        # JAX's choice of dtypes is a setting of the thread, and other threads will read the rows.
        self._dtypes = {
            name: np.dtype(jax.dtypes.canonicalize_dtype(column.dtype))
            for name, column in first.columns.items()
            if column.dtype.kind in "biuf"
        }
        self._layouts: dict[tuple[str, ...], Rows] = {}

    def empty_rows(self, columns: Sequence[str]) -> Rows:
        """Returns zero rows with these columns of the data, which show the layout."""
        if (layout := self._layouts.get(tuple(columns))) is None:
            rows = form_of(self._first, columns)
            own = {name: rows[f"columns.{name}"].astype(self._dtypes[name]) for name in columns}
            layout = self._layouts[tuple(columns)] = self._tokens | named("columns", own)
        return dict(layout)

    def check(self, chunk: Source) -> None:
        """Raises `DataError` unless the rows of `chunk` can share a batch with those of the first chunk."""
        first, rows = self._first_rows, form_of(chunk)
        differences = {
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
        if f"{sides(rows)[0]}ends" in rows.keys() - first.keys():
            raise DataError(
                "The rows of this chunk have segment ids, but those of the first chunk have none, and all batches "
                "must have the same fields. Use pack or isolate_documents=True for every chunk."
            )

    def convert(self, rows: Rows, columns: Sequence[str]) -> Rows:
        """Returns the rows of a chunk that has passed `check`, in this schema."""
        layout = self.empty_rows(columns)
        for name in columns:
            key = f"columns.{name}"
            rows[key] = _convert_column(name, rows[key], layout[key])
        rows = conformed(rows, layout)
        return {name: rows[name].astype(like.dtype, copy=False) for name, like in layout.items()}


def _general_layout(rows: Rows) -> Rows:
    layout, length = {}, width(rows)
    for side in sides(rows):
        shapes = {"ids": (length + 1,), "length": (), "pad": ()}
        if side != "prompt.":
            shapes["labels"] = (length,)
        layout |= {side + name: np.empty((0, *shape), np.int32) for name, shape in shapes.items()}
        flags = np.empty((0, -(-length // 8)), np.uint8)
        if side != "prompt.":
            layout[f"{side}learned"] = flags
        if f"{side}ends" in rows:
            layout[f"{side}ends"] = flags
    return layout


def _convert_column(name: str, values: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Casts a column to the first chunk's dtype. Only floats may be rounded, and not to infinity."""
    if values.dtype.kind not in "biuf" or values.ndim > like.ndim or values.shape[2:] != like.shape[2:]:
        raise DataError(
            f"The column {name!r} has {values.dtype} values of shape {values.shape[1:]} for each row of this chunk, "
            f"but {like.dtype} values of shape {like.shape[1:]} in the first. Make it alike in every chunk."
        )
    if values.dtype == like.dtype:
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        cast = values.astype(like.dtype)
        if values.dtype.kind == like.dtype.kind == "f":
            changed = np.isinf(cast) != np.isinf(values)
        else:
            changed = (cast.astype(values.dtype) != values) | ((cast < 0) != (values < 0))
    if changed.any():
        raise DataError(
            f"The column {name!r} holds {values[changed][0]}, which does not fit in {like.dtype}. A column keeps the "
            "dtype that it has in the stream's first chunk. Convert the values in build, such as with float(), so "
            "that every chunk has the same dtype. For 64-bit values, turn on jax_enable_x64."
        )
    return cast
