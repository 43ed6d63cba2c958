"""Errors that belong to a step: noting where they came from, and holding them until the step is requested."""

from collections.abc import Sequence

from jaxloader.sampling.plan import FILLER, Draw

_MAX_ROWS_SHOWN = 8


class Failure:
    """An error that `next` raises when it reaches `step`.

    If `skips_step`, the step's rows could not be read or sent, and the iterator moves past it. Otherwise the cause is
    an interrupt, a dead worker process or a stream's chunk, and the following `next` tries the same step again.
    """

    def __init__(self, step: int, error: BaseException, *, skips_step: bool = True) -> None:
        self.step, self.error, self.skips_step = step, error, skips_step


class EndOfStream(IndexError):
    """The step is past the end of a finite run over a stream. That end is known only once it has been read."""


def add_step_note(
    error: Exception, step: int, names: Sequence[str] = (), draw: Draw | None = None
) -> Exception:
    """Returns the error to raise for `error`, with a note that names the step and the rows in `draw`."""
    if isinstance(error, StopIteration):
        # It would end the training loop as if the data had run out.
        cause, error = error, RuntimeError("StopIteration was raised while a batch was being made.")
        error.__cause__ = cause
    drawn = [] if draw is None else zip(draw.source.tolist(), draw.dataset_index.tolist(), strict=True)
    real = [(source, index) for source, index in dict.fromkeys(drawn) if source != FILLER]
    shown = [
        f"{index} of source {names[source]!r}" if len(names) > 1 else str(index)
        for source, index in real[:_MAX_ROWS_SHOWN]
    ]
    more = f" and {len(real) - len(shown)} more" if len(real) > len(shown) else ""
    rows = f", {'index' if len(real) == 1 else 'indices'} {', '.join(shown)}{more}" if shown else ""
    error.add_note(f"Raised while loading step {step}{rows}.")
    return error
