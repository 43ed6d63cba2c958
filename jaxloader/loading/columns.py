"""The columns that `DataLoader(columns=)` adds to a batch: the loader's own four, and those of the data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxloader.arguments import INT32_MAX
from jaxloader.datasets.base import Source, column_values
from jaxloader.datasets.rows import Rows, add_prefix, lengths, sides
from jaxloader.sampling.keys import halves, row_keys
from jaxloader.sampling.plan import FILLER, Draw, Plan

_OWN = ("source", "index", "length", "key")


class ColumnChoice(NamedTuple):
    """The columns that the user asked for."""

    own: frozenset[str]
    """Those that the loader computes: "source", "index", "length" and "key"."""
    dtypes: Mapping[str, np.dtype]
    """Those that come from the data, with their dtypes in a batch."""

    @property
    def data_names(self) -> tuple[str, ...]:
        return tuple(self.dtypes)

    def from_draw(self, plan: Plan, draw: Draw) -> Rows:
        """Returns the columns that depend only on which rows are drawn. The arrays of `draw` have one axis."""
        real, columns = draw.source != FILLER, {}
        if "source" in self.own:
            columns["source"] = draw.source.astype(np.int32)
        if "index" in self.own:
            columns["index"] = np.where(real, draw.dataset_index, -1).astype(np.int32)
        if "key" in self.own:
            seeds = np.array(plan.seeds, np.uint32)[draw.source]
            columns["key"] = row_keys(seeds, halves(draw.rank)) * real[:, None]
        return add_prefix("columns", columns)

    def from_data(self, rows: Rows) -> Rows:
        """Returns the data's columns in `rows`, cast to the dtypes that they have in a batch."""
        return {
            key: rows[key].astype(dtype, copy=False)
            for key, dtype in add_prefix("columns", self.dtypes).items()
        }

    def from_rows(self, rows: Rows) -> Rows:
        """Returns the columns that depend on the content of the rows: the data's, and "length"."""
        if "length" not in self.own:
            return self.from_data(rows)
        length = np.sum([lengths(rows, side) for side in sides(rows)], 0, np.int32)
        return self.from_data(rows) | {"columns.length": length}


def column_names(columns: Iterable[str] | None) -> tuple[str, ...]:
    """Checks the `columns` argument of a loader, and returns it as a tuple."""
    if isinstance(columns, str):
        raise TypeError(f"columns must be a sequence of names. For one, pass columns=[{columns!r:.60}].")
    names = () if columns is None else tuple(columns) if isinstance(columns, Iterable) else (columns,)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(
            f'columns must be a sequence of names, such as ("source", "key"), not {columns!r:.60}'
        )
    return names


def choose_columns(names: Sequence[str], sources: Mapping[str, Source]) -> ColumnChoice:
    """Checks that every source can put each of these columns into a batch."""
    for label, source in sources.items():
        if "index" in names and len(source) - 1 > INT32_MAX:
            raise ValueError(
                f"The column 'index' is int32, and {_describe(label, sources)} has {len(source):,} rows. Leave it "
                "out and use loader.explain(step), or give a TokenDataset a larger stride."
            )
    dtypes = {name: _batch_dtype(name, sources) for name in names if name not in _OWN}
    return ColumnChoice(frozenset(names).difference(dtypes), dtypes)


def _batch_dtype(name: str, sources: Mapping[str, Source]) -> np.dtype:
    """Returns the dtype that JAX gives a column of the data. Raises if some value would not fit in it."""
    arrays = {}
    for label, source in sources.items():
        if name not in source.columns:
            raise ValueError(
                f"There is no column {name!r:.60} in {_describe(label, sources)}, which offers "
                f"{[*_OWN, *source.columns]}. Add it with keep= or with_columns, before packing or cutting windows."
            )
        arrays[label] = source.columns[name]
        if arrays[label].dtype.kind not in "biuf":
            raise TypeError(
                f"The column {name!r} of {_describe(label, sources)} holds text, which cannot go into a batch. Ask "
                f"for 'index', and look it up on the host: data.columns[{name!r}][index]."
            )
    dtype = np.result_type(*(array.dtype for array in arrays.values()))
    if dtype.kind == "f" and all(array.dtype.kind != "f" for array in arrays.values()):
        dtype = np.dtype(np.int64)  # NumPy promotes uint64 and a signed type to a float.
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
    for label, array in arrays.items():
        if (value := _value_out_of_range(array, dtype)) is not None:
            raise ValueError(
                f"The column {name!r} of {_describe(label, sources)} holds {value}, which does not fit in JAX's "
                f"{dtype}. Ask for 'index' and look it up on the host, or turn on jax_enable_x64."
            )
    return dtype


def _value_out_of_range(column: Any, dtype: np.dtype) -> np.number | None:
    """Returns a value that `dtype` cannot hold, if there is one. Floats may be rounded, but not to infinity."""
    if np.can_cast(column.dtype, dtype):
        return None
    for array in column_values(column):
        with np.errstate(over="ignore", invalid="ignore"):
            cast = array.astype(dtype)
        wrong = np.isinf(cast) != np.isinf(array) if array.dtype.kind == "f" else cast != array
        if wrong.any():
            return array.flat[wrong.argmax()]
    return None


def _describe(label: str, sources: Mapping[str, Source]) -> str:
    return f"source {label!r}" if len(sources) > 1 else "the data"
