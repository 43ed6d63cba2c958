"""The results of `DataLoader.explain` and `DataLoader.usage`."""

from __future__ import annotations

from dataclasses import astuple, dataclass
from fractions import Fraction

import numpy as np

from jaxloader.loading.step_reader import StepReader
from jaxloader.sampling.plan import FILLER
from jaxloader.spans import Span
from jaxloader.terminal import table


@dataclass(frozen=True)
class Origin:
    """Where one row of a batch came from.

    Attributes:
        source: The name of the dataset. It is None for a filler row, as are `index` and `epoch`.
        index: The index of the row in that dataset. For a stream, it is the number of rows before it in the run.
        epoch: The epoch of that dataset in which the row was drawn.
        spans: The files, documents or records that the row was made from.
    """

    source: str | None
    index: int | None
    epoch: int | None
    spans: tuple[Span, ...]


class Explanation(tuple[Origin, ...]):
    """The `Origin` of each row of a step. It prints as a table."""

    def __repr__(self) -> str:
        lines: list[list[object]] = [["row", "source", "index", "epoch", "spans"]]
        for row, origin in enumerate(self):
            place = (origin.source, origin.index, origin.epoch)
            cells = [row, *("-" if cell is None else cell for cell in place)]
            for span in origin.spans or ("",):
                lines.append([*cells, span])
                cells = [""] * len(cells)
        return table(lines)


def explain(reader: StepReader, step: int) -> Explanation:
    """Returns the origin of each row of `step`."""
    plan, origins = reader.ending_in(range(step, step + 1)).plan, []
    draw = plan.draw(range(step, step + 1), np.arange(reader.batch_size(step)))
    for source, index, rank in zip(*(array[0].tolist() for array in draw), strict=True):
        if source == FILLER:
            origins.append(Origin(None, None, None, ()))
            continue
        name = plan.names[source]
        epoch = reader.streams[name].epoch_of(rank) if name in plan.streams else rank // plan.sizes[name]
        origins.append(Origin(name, index, epoch, reader.sources[name].spans(index)))
    return Explanation(origins)


@dataclass(frozen=True)
class SourceUsage:
    """How much of one source some steps use. A count that cannot be known is None.

    Attributes:
        rows: The number of rows drawn.
        tokens: The number of inputs that are not padding. For a dataset of examples, it is estimated from the
            average row.
        learned_tokens: The number of labels that are not masked, estimated in the same way.
        epochs: How many passes over the source that makes, including the rows that `skip` left out.
    """

    rows: int
    tokens: int | None
    learned_tokens: int | None
    epochs: float | None


class Usage(dict[str, SourceUsage]):
    """The `SourceUsage` of each source, by name. It prints as a table."""

    def __repr__(self) -> str:
        lines = [["source", "rows", "tokens", "learned tokens", "epochs"]]
        for name, used in self.items():
            counts = ["-" if count is None else f"{count:,}" for count in astuple(used)[:-1]]
            lines.append([name, *counts, "-" if used.epochs is None else f"{used.epochs:,.3f}"])
        return table(lines)


def usage(reader: StepReader, steps: int) -> Usage:
    """Returns how much of each source the first `steps` steps use."""
    plan = reader.plan
    if plan.epochs is not None and (steps := min(steps, plan.steps)):
        plan = reader.plan_for(range(steps - 1, steps))  # A stream may end before that.
    rows, skipped = plan.used(steps)
    result = Usage()
    for name, size in plan.sizes.items():
        means = reader.sources[name].row_tokens()
        tokens, learned = (None if mean is None else round(Fraction(mean) * rows[name]) for mean in means)
        epochs = None if name in plan.streams else (rows[name] + skipped[name]) / size
        result[name] = SourceUsage(rows[name], tokens, learned, epochs)
    return result
