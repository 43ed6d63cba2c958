"""Tying an error to its step."""

from collections.abc import Sequence

import numpy as np

from jaxloader.sampling.plan import FILLER, Draw


def blame(error: Exception, step: int, names: Sequence[str] = (), draw: Draw | None = None) -> Exception:
    """The error to raise for `error`, with a note that names the step and the rows of `draw`."""
    if isinstance(error, StopIteration):
        # Left as it is, it would end the training loop as if the data had run out.
        cause, error = error, RuntimeError("StopIteration was raised while a batch was being made")
        error.__cause__ = cause
    rows = ""
    if draw is not None:
        real = np.flatnonzero(draw.source.ravel() != FILLER)
        shown = [
            f"{index} of source {names[source]!r}" if len(names) > 1 else str(index)
            for source, index in zip(draw.source.ravel()[real[:8]], draw.row.ravel()[real[:8]], strict=True)
        ]
        more = f" and {len(real) - len(shown)} more" if len(real) > len(shown) else ""
        rows = f", {'index' if len(real) == 1 else 'indices'} {', '.join(shown)}{more}" if shown else ""
    error.add_note(f"Raised while loading step {step}{rows}.")
    return error
