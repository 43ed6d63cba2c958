"""Schedules: values that change at given steps."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from jaxloader.arguments import integer

T = TypeVar("T")
U = TypeVar("U")


class Stages(Mapping[int, T], Generic[T]):
    """An immutable mapping from the first step of each stage to its value, in order. See `stages`."""

    def __init__(self, values: Mapping[int, T]) -> None:
        self._values = dict(sorted(values.items()))
        self._starts = tuple(self._values)

    def __getitem__(self, start: int) -> T:
        return self._values[start]

    def __iter__(self) -> Iterator[int]:
        return iter(self._starts)

    def __len__(self) -> int:
        return len(self._starts)

    def __repr__(self) -> str:
        return f"stages({self._values})"

    def at(self, step: int) -> T:
        """Returns the value that applies at `step`."""
        return self._values[self._starts[bisect_right(self._starts, integer("step", step)) - 1]]


def stages(values: Mapping[int, T]) -> Stages[T]:
    """Makes a schedule for a loader's batch size or a mixture's weights.

    Args:
        values: A dict from a step to the value that applies from that step until the next. It must include step 0.

    Returns:
        An immutable mapping, to pass as `batch_size=` to `DataLoader` or as `weights=` to `mix`. Its method
        `at(step)` returns the value at any step.

    >>> stages({0: 128, 2_000: 512}).at(1_999)
    128
    """
    if not isinstance(values, Mapping):
        raise TypeError(f"stages takes a dict from step to value, such as {{0: 128}}, not {values!r:.60}")
    checked = {integer("A stage's step", start): value for start, value in values.items()}
    if 0 not in checked:
        raise ValueError(f"The first stage must begin at step 0, but the stages begin at {sorted(checked)}")
    return Stages(checked)


def as_stages(value: Any, check: Callable[[Any], U]) -> Stages[U]:
    """Converts a schedule or a constant to a schedule of checked values, dropping stages that change nothing."""
    kept: dict[int, U] = {}
    for start, given in (value if isinstance(value, Stages) else {0: value}).items():
        checked = check(given)
        if not kept or checked != next(reversed(kept.values())):
            kept[start] = checked
    return Stages(kept)


def skipped_steps(skip: Any) -> dict[int, int]:
    """Checks a loader's `skip`, and returns it sorted, without the entries that skip nothing."""
    if not isinstance(skip, Mapping | None):
        raise TypeError(
            f"skip must be a dict from a step to a number of steps, such as {{12_000: 200}}, not {skip!r:.60}"
        )
    counts = {
        integer("A step in skip", step, 0, 2**62): integer(f"skip[{step}]", count, 0, 2**62)
        for step, count in (skip or {}).items()
    }
    return {step: count for step, count in sorted(counts.items()) if count}
