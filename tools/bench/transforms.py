"""A transform that takes 2 ms of pure Python for each row: on 2 processes, on one thread, and in PyTorch.

Each loader shuffles the same dataset in batches of 16, and delivers ready `jax.Array`s. PyTorch has 2 persistent,
forked workers and collates with NumPy. Rates are measured once the workers have started, and each turn first uses up
what was prefetched while the others ran.
"""

import functools
import importlib.util
import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxloader as jl
from bench.harness import Report, medians, seconds

ROW_SECONDS = 0.002
BATCH_SIZE = 16
DRAINED_STEPS = 14
"""More than any contender prefetches."""
TIMED_STEPS = 40
SETTLE_SECONDS = 0.5
"""Long enough for the previous contender to fill its queue and go idle."""


def slow_transform(iterations: int, row: np.ndarray, rng: object = None) -> np.ndarray:
    total = 0
    for number in range(iterations):
        total += number * number
    return row + total % 2


class Transformed:
    """The dataset with the transform inside, as PyTorch takes it."""

    def __init__(self, rows: np.ndarray, iterations: int) -> None:
        self.rows, self.iterations = rows, iterations

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> np.ndarray:
        return slow_transform(self.iterations, self.rows[index])


def pytorch(data: Any) -> Iterator[Any]:
    from torch.utils.data import DataLoader

    loader = DataLoader(
        data,
        BATCH_SIZE,
        shuffle=True,
        num_workers=2,
        collate_fn=np.array,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    return map(jax.device_put, iter(loader))


def rows_per_second(batches: Iterator[Any]) -> float:
    def draw(steps: int) -> None:
        for batch in itertools.islice(batches, steps):
            batch.block_until_ready()

    time.sleep(SETTLE_SECONDS)
    draw(DRAINED_STEPS)
    return TIMED_STEPS * BATCH_SIZE / seconds(lambda: draw(TIMED_STEPS))


def run(report: Report, scratch: Path) -> None:
    rows = np.random.default_rng(0).integers(0, 50_000, (16_384, 256), np.int32)
    trial = min(seconds(lambda: slow_transform(100_000, rows[0])) for _ in range(9))
    iterations = round(100_000 * ROW_SECONDS / trial)
    contenders = {}
    if importlib.util.find_spec("torch"):  # First, so that it forks before JAX has threads.
        contenders["PyTorch, 2 workers"] = pytorch(Transformed(rows, iterations))
    else:
        report.skip("PyTorch", "torch is not installed")
    transform = functools.partial(slow_transform, iterations)
    for name, processes in (("one thread", 0), ("2 processes", 2)):
        batches = iter(
            jl.DataLoader(rows, BATCH_SIZE, shuffle=True, transform=transform, processes=processes)
        )
        report.figure(f"time to the first batch: {name}", seconds(batches.__next__), "s")
        contenders[name] = batches
        time.sleep(SETTLE_SECONDS)
    rates = medians({name: functools.partial(rows_per_second, b) for name, b in contenders.items()}, rounds=5)
    for name, rate in rates.items():
        report.figure(name, rate, "rows/s")
    for name, goal in (("one thread", 1.6), ("PyTorch, 2 workers", 1)):
        if name in rates:
            report.figure(f"2 processes / {name}", rates["2 processes"] / rates[name], "x", at_least=goal)
