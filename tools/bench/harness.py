"""Timing and reporting, shared by the benchmark's sections."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any


def medians(contenders: Mapping[str, Callable[[], float]], rounds: int = 7) -> dict[str, float]:
    """Each contender's median figure. They take turns, so that a slow spell of the machine hits them all."""
    figures: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            figures[name].append(measure())
    return {name: statistics.median(values) for name, values in figures.items()}


def seconds(work: Callable[[], object]) -> float:
    """How long one call takes."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def delivery_rate(batches: Iterator[Any], tokens_per_step: int, duration: float = 0.5) -> float:
    """Million tokens a second delivered as ready JAX arrays.

    A fifth of `duration` runs first, untimed, to use up what a prefetching loader prepared while it waited.
    """
    import jax

    def draw(limit: float) -> float:
        steps, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < limit:
            for leaf in jax.tree.leaves(next(batches)):
                leaf.block_until_ready()
            steps += 1
        return steps * tokens_per_step / elapsed / 1e6

    draw(duration / 5)
    return draw(duration)


@dataclass
class Report:
    """Prints figures as they come, and keeps them."""

    rows: list[dict[str, Any]] = field(default_factory=list)

    def figure(
        self,
        name: str,
        value: float,
        unit: str,
        *,
        at_least: float | None = None,
        at_most: float | None = None,
    ) -> None:
        """Records one figure, with its goal if it has one. The unit of a ratio is "x"."""
        goal = (
            f">= {at_least:g}" if at_least is not None else f"<= {at_most:g}" if at_most is not None else ""
        )
        met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
        self.rows.append({"name": name, "value": value, "unit": unit, "goal": goal, "met": bool(met)})
        verdict = f"goal {goal}: {'met' if met else 'MISSED'}" if goal else ""
        print(f"  {name:<68} {value:>10,.2f} {unit:<10} {verdict}".rstrip(), flush=True)

    def skip(self, name: str, reason: str) -> None:
        """Says why a figure is missing."""
        print(f"  {name:<68} not measured: {reason}", flush=True)
