"""Rows as Python objects: reading a user's dataset, and transforming and collating the samples of a step."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxloader.aliases import Dataset, Tree
from jaxloader.arguments import as_numpy
from jaxloader.batch import IGNORE_INDEX, Batch, Pair, Prompts
from jaxloader.datasets.base import Fingerprint, RowDataset, RowTokens, source_of
from jaxloader.datasets.rows import Rows, widen
from jaxloader.devices.leaves import arrays_in, map_arrays
from jaxloader.errors import DataError
from jaxloader.loading.failures import add_step_note
from jaxloader.sampling.keys import row_generator
from jaxloader.sampling.plan import FILLER, Draw, Plan
from jaxloader.spans import Span
from jaxloader.terminal import warn

Transform = Callable[[Tree, np.random.Generator], Tree]
Collator = Callable[[list[Tree]], Tree]
MakeBatch = Callable[[list[Tree], int, Draw], Tree]
"""`make_batch` with its first three arguments bound."""
_AddNote = Callable[[Exception, slice], Exception]


def is_built_in(data: object) -> bool:
    """Whether `data` can be read through its `Source`. A user's subclass that overrides `__getitem__` cannot."""
    return isinstance(data, RowDataset) and type(data).__getitem__ is RowDataset.__getitem__


class UserDataset:
    """Reads samples from any object with `len` and integer indexing, and describes it as a `Source` would."""

    def __init__(self, data: Dataset) -> None:
        self._data = data
        self._source = source_of(data) if isinstance(data, RowDataset) else None

    def __len__(self) -> int:
        return len(self._data)

    def read(self, indices: list[int], add_note: _AddNote) -> list[Tree]:
        """Returns the samples at `indices`.

        An error is raised as `add_note(error, failed)`, where `indices[failed]` are the samples at fault.
        """
        method = _batched_getter(type(self._data))  # type: ignore[arg-type]
        samples = (
            self._read_batched(method, indices, add_note) if method else self._read_each(indices, add_note)
        )
        grain = sys.modules.get("grain")
        if grain and isinstance(self._data, grain.MapDataset):
            for slot, sample in enumerate(samples):
                if sample is None:
                    error = DataError(
                        "The Grain dataset has no element at this index, which happens after .filter(). A batch "
                        "needs every row, so filter the source before you make a MapDataset of it."
                    )
                    raise add_note(error, slice(slot, slot + 1))
        return samples

    def spans(self, index: int) -> tuple[Span, ...]:
        return (Span(record=index),) if self._source is None else self._source.spans(index)

    def fingerprint(self) -> Fingerprint:
        return {} if self._source is None else self._source.fingerprint()

    def row_tokens(self) -> RowTokens:
        return (
            self._source.row_tokens() if self._source and is_built_in(self._data) else RowTokens(None, None)
        )

    def _read_batched(self, method: str, indices: list[int], add_note: _AddNote) -> list[Tree]:
        try:
            samples = list(getattr(self._data, method)(indices))
            if len(samples) != len(indices):
                raise DataError(f"{method} returned {len(samples)} samples for {len(indices)} indices.")
        except Exception as error:
            self._read_each(indices, add_note)  # If one sample is at fault, this raises and names it.
            raise add_note(error, slice(None))  # noqa: B904
        return samples

    def _read_each(self, indices: list[int], add_note: _AddNote) -> list[Tree]:
        data, samples = self._data, []
        try:
            for index in indices:
                samples.append(data[index])
        except Exception as error:
            raise add_note(error, slice(len(samples), len(samples) + 1))  # noqa: B904
        return samples


@functools.lru_cache(maxsize=64)
def _batched_getter(cls: type) -> str | None:
    """The name of the method that reads many samples at once, unless a subclass overrides `__getitem__` alone."""
    for base in cls.__mro__:
        # PyTorch and Hugging Face use the first name, and Grain the second.
        for name in ("__getitems__", "_getitems"):
            if vars(base).get(name):
                return name
        if "__getitem__" in vars(base):
            break
    return None


def split_rows(rows: Rows) -> list[Tree]:
    """Turns narrow rows into one unbatched `Batch`, `Pair` or `Prompts` for each row."""
    leaves, structure = jax.tree.flatten(widen(rows))
    return [jax.tree.unflatten(structure, row) for row in zip(*leaves, strict=True)]


def make_batch(
    plan: Plan, transform: Transform | None, collate: Collator, samples: list[Tree], step: int, draw: Draw
) -> Tree:
    """Transforms and collates the `samples` that `step` has drawn."""
    if transform is not None:
        samples = _transformed(plan, transform, samples, step, draw)
    try:
        batch = collate(samples)
    except Exception as error:
        raise add_step_note(error, step, plan.names, draw)  # noqa: B904
    if draw.source[-1] == FILLER:
        _warn_if_fillers_unmarked(batch, draw.source == FILLER, step)
    return batch


def _transformed(plan: Plan, transform: Transform, samples: list[Tree], step: int, draw: Draw) -> list[Tree]:
    results: list[Tree] = []
    try:
        for sample, source, rank in zip(samples, draw.source.tolist(), draw.rank.tolist(), strict=True):
            row = transform(sample, row_generator(plan.seeds[source], rank))
            if row is None:
                raise TypeError("The transform returned None. It must return the row, changed or not.")
            results.append(_mask_filler(row) if source == FILLER else row)
    except Exception as error:
        failed = Draw(*(array[[len(results)]] for array in draw))
        raise add_step_note(error, step, plan.names, failed)  # noqa: B904
    return results


def _mask_filler(row: Tree) -> Tree:
    """Masks a filler row again after a transform, which may have made new labels or weights from its inputs."""
    if not isinstance(row, Batch | Pair | Prompts):
        return row
    changes: dict[str, Any]
    if isinstance(row, Pair):
        changes = {"chosen": _mask_filler(row.chosen), "rejected": _mask_filler(row.rejected)}
    elif isinstance(row, Prompts):
        changes = {"mask": np.zeros_like(row.mask)}
    else:
        changes = {"labels": np.full_like(row.labels, IGNORE_INDEX)}
    if row.columns is not None:
        changes["columns"] = {
            name: value if name in ("source", "index") else map_arrays(np.zeros_like, _as_array(value))
            for name, value in row.columns.items()
        }
    return dataclasses.replace(row, **changes)


def _as_array(value: Tree) -> Tree:
    return np.asarray(value) if isinstance(value, int | float) else value


def _warn_if_fillers_unmarked(batch: Tree, fillers: np.ndarray, step: int) -> None:
    """Warns if no array in a last batch lets a loss tell the filler rows from the real ones."""
    arrays = map(as_numpy, arrays_in(batch))
    by_row = [array for array in arrays if array.shape[:1] == fillers.shape and array.size]

    def marks_fillers(array: np.ndarray) -> bool:
        """Negative labels or indices mark them, and so does a mask that is zero there."""
        is_mask = ((array == 0) | (array == 1)).all() and (array.any() or fillers.all())
        return bool((array[fillers] < 0).all() or (is_mask and not array[fillers].any()))

    if by_row and not any(map(marks_fillers, by_row)):
        warn(
            f"Step {step} is filled up with {fillers.sum()} masked rows, but the result of the transform or collator "
            "no longer marks them, so they would be learned. Return row.replace(...), keep row.labels or "
            "row.loss_mask in the result and apply it in the loss, or pass drop_last=True."
        )
