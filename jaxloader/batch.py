"""The values that a loader gives."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import jax

IGNORE_INDEX = -100
"""The label of a position that is not learned."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """Inputs and next-token labels, as a pytree of `int32` arrays. A dataset's row is an unbatched one.

    `segment_ids` and `positions` are set where rows hold several documents or examples. Segment ids count
    from 1 in each row, with 0 for padding; positions restart at 0 in each segment.

    >>> import numpy as np
    >>> batch = Batch(np.array([[5, 6, 0]]), np.array([[6, 7, IGNORE_INDEX]]))
    >>> x, y = batch
    >>> batch.loss_mask.tolist()
    [[True, True, False]]
    """

    inputs: Any
    labels: Any
    _: dataclasses.KW_ONLY
    segment_ids: Any = None
    positions: Any = None

    def __iter__(self) -> Iterator[Any]:
        if self.segment_ids is not None:
            warnings.warn(
                "Unpacking this Batch as `x, y` drops its segment ids, so the documents in a row would "
                "attend to each other. Use batch.inputs, batch.labels, batch.positions and "
                "jaxloader.attention_mask(batch).",
                stacklevel=2,
            )
        return iter((self.inputs, self.labels))

    @property
    def loss_mask(self) -> Any:
        """True where a label is learned."""
        return self.labels != IGNORE_INDEX

    @property
    def row_mask(self) -> Any:
        """True for each row that has anything to learn."""
        return self.loss_mask.any(axis=-1)

    def replace(self, **changes: Any) -> Batch:
        """A copy with the named fields changed."""
        return dataclasses.replace(self, **changes)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Pair:
    """The two sides of a preference, as a pytree of two `Batch`es. It unpacks as `chosen, rejected`."""

    chosen: Batch
    rejected: Batch

    def __iter__(self) -> Iterator[Batch]:
        return iter((self.chosen, self.rejected))

    @property
    def row_mask(self) -> Any:
        """True for each row that has anything to learn, on either side."""
        return self.chosen.row_mask | self.rejected.row_mask
