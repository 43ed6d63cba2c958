"""Shuffled batches at 64x1024, from a real FUSE mount that takes 40 ms for each read.

The training loop waits 250 ms a step, in sleeps of 1 ms. A sleep that ends late shows that another thread held
the GIL. The same loop on a local file shows how late the machine itself wakes a thread. The peer is `np.memmap`
with a prefetching thread. A rate's time runs from a new iterator. Each run
has its own seed, so that few of its rows are in the page cache.
"""

import gc
import itertools
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxloader as jl
from bench.fuse import Controls, MountError, mounted
from bench.harness import Report, seconds

TOKENS = 2 * 10**9
BATCH_SIZE, CONTEXT_LEN = 64, 1024
READ_SECONDS, STEP_SECONDS = 0.04, 0.25
STEPS = 40
START_STEPS = 8  # During these, the loader is still getting ahead.


def run(report: Report, scratch: Path) -> None:
    (folder := scratch / "mounted").mkdir(exist_ok=True)
    local, remote = folder / "train.bin", scratch / "mount/train.bin"
    np.random.default_rng(0).integers(0, 50257, 10**6, dtype=np.uint16).tofile(local)
    os.truncate(local, 2 * TOKENS)  # The rest of the file is a hole.
    with iter(shuffled(local, 0)) as batches:
        report_waits(report, "local file", batches, STEPS // 2)
    try:
        # gcsfuse keeps a file's cached pages when it is opened again. Many other filesystems drop them.
        for label, keep_cache in (("mount", True), ("mount that drops its cache", False)):
            with mounted(folder, remote.parent, keep_cache=keep_cache) as controls:
                controls.delay = READ_SECONDS
                measure(report, label, remote, local, controls)
                if keep_cache:
                    report_waits(report, "mount, np.memmap", memmap_batches(remote), 1)
    except MountError as error:
        report.skip("a corpus on a mount", f"needs mfusepy, libfuse 3 and permission to mount: {error}")
    local.unlink()


def shuffled(path: Path, seed: int) -> jl.DataLoader:
    data = jl.TokenDataset(jl.load_tokens(path, "uint16"), CONTEXT_LEN)
    return jl.DataLoader(data, BATCH_SIZE, shuffle=True, seed=seed)


def measure(report: Report, label: str, remote: Path, local: Path, controls: Controls) -> None:
    loader, expected = shuffled(remote, 1), shuffled(local, 1).batch(0)
    one_by_one = BATCH_SIZE * READ_SECONDS
    first = seconds(partial(loader.batch, 0))
    if not np.array_equal(loader.batch(0).inputs, expected.inputs):
        raise AssertionError("the batch from the mount differs from the local one")
    report.figure(f"{label}: one batch", first * 1e3, "ms")
    report.figure(f"{label}: its speed over reading rows in turn", one_by_one / first, "x", at_least=8)
    report.figure(f"{label}: reads in progress at once", controls.busiest, "")
    with iter(shuffled(remote, 2)) as batches:
        report_waits(report, label, batches, STEPS, at_most=20)
    time.sleep(2)  # Let the reads that were prefetching end.
    with iter(shuffled(remote, 3)) as batches:
        elapsed = seconds(lambda: jax.block_until_ready(list(itertools.islice(batches, STEPS))))
    report.figure(f"{label}: rate", STEPS * BATCH_SIZE / elapsed, "rows/s")


def report_waits(
    report: Report, label: str, batches: Iterator[Any], steps: int, at_most: float | None = None
) -> None:
    """Runs the training loop. The wait for the first batch does not count."""
    next(batches)
    gc.collect()  # Otherwise Python's first full collection after the imports, of 0.1 s, may fall into the loop.
    waits, delays = [], []
    for _ in range(steps):
        end = time.perf_counter() + STEP_SECONDS
        while time.perf_counter() < end:
            delays.append(seconds(partial(time.sleep, 0.001)) - 0.001)
        waits.append(seconds(partial(next, batches)))
    report.figure(f"{label}: longest hold during a step", max(delays) * 1e3, "ms", at_most=at_most)
    report.figure(f"{label}: longest wait in next", max(waits) * 1e3, "ms", at_most=at_most)
    if later := waits[START_STEPS:]:
        report.figure(f"{label}: the same, after step {START_STEPS}", max(later) * 1e3, "ms", at_most=at_most)


def memmap_batches(path: Path) -> Iterator[Any]:
    tokens, rng = np.memmap(path, np.uint16, "r"), np.random.default_rng(4)

    def read() -> Any:
        starts = rng.integers(0, TOKENS - CONTEXT_LEN, BATCH_SIZE)
        return jax.device_put(np.stack([tokens[start : start + CONTEXT_LEN + 1] for start in starts]))

    with ThreadPoolExecutor(1) as pool:
        batch = read()
        while True:
            following = pool.submit(read)
            yield batch
            batch = following.result()
