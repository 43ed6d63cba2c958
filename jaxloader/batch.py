"""The types of the batches that a loader gives: `Batch`, `Pair` and `Prompts`."""

from __future__ import annotations

import dataclasses
import operator
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import jax

from jaxloader.aliases import Array, Tree
from jaxloader.arguments import IGNORE_INDEX
from jaxloader.resharding import jit_if_on_devices, with_whole_rows

T = TypeVar("T")


def _pytree(kind: type[T]) -> type[T]:
    """Registers a dataclass as a pytree whose last field, `columns`, is a child only when it is not None.

    Orbax matches children by name, even those that are None, and older checkpoints hold batches without `columns`.
    """
    names = tuple(field.name for field in dataclasses.fields(kind))  # type: ignore[arg-type]
    keys = tuple(map(jax.tree_util.GetAttrKey, names))
    with_columns, without = operator.attrgetter(*names), operator.attrgetter(*names[:-1])

    def flatten(value: Any) -> tuple[tuple[Array, ...], None]:
        return (without if value.columns is None else with_columns)(value), None

    def flatten_with_keys(value: Any) -> tuple[Tree, None]:
        return tuple(zip(keys, flatten(value)[0], strict=False)), None

    def unflatten(_: None, children: Iterable[Array]) -> T:
        value = object.__new__(kind)
        vars(value).update(zip(names, children, strict=False))
        return value

    jax.tree_util.register_pytree_with_keys(kind, flatten_with_keys, unflatten, flatten)
    return kind


def is_per_token(name: str, column: Array) -> bool:
    """Returns whether a column of a batch of `[B, T]` inputs has a value for each token."""
    return column.ndim > 1 and name != "key"


@jit_if_on_devices()
def _is_learned(labels: Array) -> Array:
    return labels != IGNORE_INDEX


@jit_if_on_devices()
def _unshift(inputs: Array, labels: Array) -> tuple[Array, Array]:
    # A mesh axis that divides `T` cannot divide `T + 1`.
    inputs, labels = with_whole_rows(inputs), with_whole_rows(labels)
    xp, other_axes = inputs.__array_namespace__(), [(0, 0)] * (inputs.ndim - 1)
    labels = xp.pad(labels, [*other_axes, (1, 0)], constant_values=IGNORE_INDEX)
    learned = labels != IGNORE_INDEX
    return xp.where(learned, labels, xp.pad(inputs, [*other_axes, (0, 1)])), learned


@_pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """Inputs and their next-token labels, as a pytree of `int32 [B, T]` arrays. It unpacks as `inputs, labels`.

    One row of a dataset is a `Batch` too, without the first axis.

    Attributes:
        inputs: The token ids that the model reads.
        labels: The id that should follow each input, or `IGNORE_INDEX` where nothing is learned.
        segment_ids: Which document or example of the row each input belongs to, counted from 1, with 0 for padding.
            It is None unless the rows are packed, or their documents are isolated.
        positions: Each input's position in its segment. It is None whenever `segment_ids` is.
        columns: The arrays that `DataLoader(columns=...)` asks for, by name, or None. Each has the shape `[B]`, or
            lines up with `labels` as `[B, T, ...]`. The column `"key"` is `[B, 2]`.

    >>> import numpy as np
    >>> batch = Batch(np.array([[5, 6, 0]]), np.array([[6, 7, IGNORE_INDEX]]))
    >>> x, y = batch
    >>> batch.loss_mask.tolist()
    [[True, True, False]]
    """

    inputs: Array
    labels: Array
    _: dataclasses.KW_ONLY
    segment_ids: Array = None
    positions: Array = None
    columns: dict[str, Array] | None = None

    def __iter__(self) -> Iterator[Array]:
        if self.segment_ids is not None:
            warnings.warn(
                "Unpacking this Batch as `x, y` drops its segment ids, so the documents in a row would "
                "attend to each other. Use batch.inputs, batch.labels, batch.positions and "
                "jaxloader.attention_mask(batch).",
                stacklevel=2,
            )
        return iter((self.inputs, self.labels))

    @property
    def loss_mask(self) -> Array:
        """A boolean array like `labels`, which is True where a label is learned."""
        return _is_learned(self.labels)

    @property
    def row_mask(self) -> Array:
        """A boolean array `[B]`, which is True for each row that has a learned label."""
        return self.loss_mask.any(axis=-1)

    def replace(self, **changes: Array) -> Batch:
        """Returns a copy in which the named fields are replaced.

        >>> Batch([5, 6], [6, 7]).replace(labels=[6, IGNORE_INDEX]).labels
        [6, -100]
        """
        return dataclasses.replace(self, **changes)

    def unshifted(self) -> tuple[Array, Array]:
        """Converts the batch for a trainer that shifts the ids by itself. The batch must have no segment ids.

        Returns:
            The ids, as `[B, T + 1]` including the last label, and a mask that is True at the ids that are learned.

        >>> import numpy as np
        >>> ids, mask = Batch(np.array([[5, 6, 0]]), np.array([[IGNORE_INDEX, 7, IGNORE_INDEX]])).unshifted()
        >>> ids.tolist(), mask.tolist()
        ([[5, 6, 7, 0]], [[False, False, True, False]])
        """
        if "place" in (self.columns or ()):
            raise ValueError(
                "unshifted needs the tokens in order, but zigzag has reordered them. Leave zigzag out."
            )
        if self.segment_ids is not None:
            raise ValueError(
                "unshifted cannot take segment ids: a segment's last label and the next one's first input would "
                "need the same position. Leave out pack and isolate_documents."
            )
        return _unshift(self.inputs, self.labels)


@_pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Pair:
    """A batch of preference pairs, as a pytree. It unpacks as `chosen, rejected`.

    Attributes:
        chosen: The prompts with their preferred answers.
        rejected: The same prompts with their other answers.
        columns: As in `Batch`. In packed rows they line up with `chosen`.

    >>> import numpy as np
    >>> prompt = np.array([[5]])
    >>> chosen, rejected = Pair(Batch(prompt, np.array([[6]])), Batch(prompt, np.array([[7]])))
    >>> rejected.labels.tolist()
    [[7]]
    """

    chosen: Batch
    rejected: Batch
    _: dataclasses.KW_ONLY
    columns: dict[str, Array] | None = None

    def __iter__(self) -> Iterator[Batch]:
        return iter((self.chosen, self.rejected))

    @property
    def row_mask(self) -> Array:
        """A boolean array `[B]`, which is True for each row that has a learned label on either side."""
        return self.chosen.row_mask | self.rejected.row_mask


@_pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Prompts:
    """A batch of prompts to generate from, as a pytree of `[B, T]` arrays.

    Attributes:
        inputs: The token ids, padded on the left, so that every answer starts at the same position.
        mask: True at the real tokens, and False at the padding.
        positions: Each token's position, counted from the first real token.
        columns: As in `Batch`.

    >>> import numpy as np
    >>> Prompts(np.array([[0, 5, 6]]), np.array([[False, True, True]]), np.array([[0, 0, 1]])).row_mask.tolist()
    [True]
    """

    inputs: Array
    mask: Array
    positions: Array
    _: dataclasses.KW_ONLY
    columns: dict[str, Array] | None = None

    @property
    def row_mask(self) -> Array:
        """A boolean array `[B]`, which is False for the rows that only fill up a last batch."""
        return self.mask.any(axis=-1)
