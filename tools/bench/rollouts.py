"""Columns with a value for each token: what they cost a loader, and the path from rollouts to a batch.

- Delivery is shuffled packed batches as ready JAX arrays, without columns and with two of `float32`.
- The path is `ExampleDataset`, `pack`, a new `DataLoader` and `batch(0)`, on 8 CPU devices. Each round has 256 new
  rollouts of 64 to 1,024 tokens, with a mask, old log-probabilities for each answer token and an advantage. They are
  timed as NumPy arrays, and as the Python lists that an inference server returns.
"""

import statistics
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

import jaxloader as jl
from bench.harness import Report, delivery_rate, medians, seconds
from bench.tokens import warm_up

ROLLOUTS, MAX_TOKENS, ROWS, ROUNDS = 256, 1024, 176, 15
SHAPES = [(32, 512), (64, 2048)]


def make_rollouts(rng: np.random.Generator, count: int, max_tokens: int) -> list[dict[str, Any]]:
    rollouts = []
    for length in rng.integers(max_tokens // 16, max_tokens + 1, count):
        learned = np.arange(length) >= rng.integers(1, max_tokens // 16)
        rollouts.append(
            {
                "input_ids": rng.integers(0, 150_000, length, np.int32),
                "completion_mask": learned,
                "old_logps": -rng.random(learned.sum(), np.float32),
                "ref_logps": -rng.random(learned.sum(), np.float32),
                "advantage": rng.normal(),
            }
        )
    return rollouts


def to_batch(rollouts: list[dict[str, Any]], mesh: Mesh) -> None:
    columns = ["old_logps", "advantage"]
    packed = jl.pack(jl.ExampleDataset(rollouts, MAX_TOKENS, keep=columns))
    assert len(packed) <= ROWS
    jax.block_until_ready(jl.DataLoader(packed, ROWS, epochs=1, sharding=mesh, columns=columns).batch(0))


def rollouts_to_batch(report: Report, rng: np.random.Generator) -> None:
    mesh, compilations = Mesh(jax.devices(), "data"), []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, duration_secs, **_: compilations.append(event) if "backend_compile" in event else None
    )
    jax.jit(lambda x: x + 1)(0)
    assert compilations, "This version of JAX does not report compilations."
    to_batch(make_rollouts(rng, ROLLOUTS, MAX_TOKENS), mesh)
    compilations.clear()
    for form, convert in {
        "arrays": lambda value: value,
        "lists": lambda value: np.array(value).tolist(),
    }.items():
        times = []
        for _ in range(ROUNDS):
            rollouts = make_rollouts(rng, ROLLOUTS, MAX_TOKENS)
            rollouts = [{name: convert(value) for name, value in rollout.items()} for rollout in rollouts]
            times.append(seconds(partial(to_batch, rollouts, mesh)))
        report.figure(
            f"{ROLLOUTS} rollouts as {form} to a batch", 1000 * statistics.median(times), "ms", at_most=25
        )
    report.figure("compilations after the first batch", len(compilations), "", at_most=0)


def delivery(report: Report, rng: np.random.Generator) -> None:
    columns = ["old_logps", "ref_logps"]
    for rows, width in SHAPES:
        packed = jl.pack(jl.ExampleDataset(make_rollouts(rng, 10_000, width // 2), width, keep=columns))
        with (
            iter(jl.DataLoader(packed, rows, shuffle=True)) as plain,
            iter(jl.DataLoader(packed, rows, shuffle=True, columns=columns)) as with_columns,
        ):
            streams = {"no columns": plain, "two columns": with_columns}
            warm_up(streams.values())
            rates = medians(
                {name: partial(delivery_rate, s, rows * width, 0.4) for name, s in streams.items()}, 5
            )
        for name, rate in rates.items():
            report.figure(f"deliver {rows}x{width}: {name}", rate, "Mtok/s")
        ratio = rates["two columns"] / rates["no columns"]
        report.figure(f"deliver {rows}x{width}: two columns / none", ratio, "x", at_least=1 / 3)


def run(report: Report, scratch: Path) -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    rng = np.random.default_rng(0)
    rollouts_to_batch(report, rng)
    delivery(report, rng)
