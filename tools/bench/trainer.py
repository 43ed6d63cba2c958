"""What a trainer feels: how long a 5 ms step waits for data, the time to the first batch, and memory.

The step is a sleep, which like a wait for an accelerator leaves the host free. The time to the first batch
runs from opening the file, with JAX started. The longest wait is over 600 such steps after the first, from a
cold start, with a change of the batch size half-way. Memory is the process's own (RssAnon).
"""

import importlib.util
import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxloader as jl
from bench import peers
from bench.harness import Report, seconds
from bench.process import status_mb
from bench.tokens import EOS_ID, numpy_loop, shuffled, token_file

SHAPE = 64, 1024
STEP_SECONDS = 0.005


def _ours(path: Path, batch_size: int, context_len: int) -> Iterator[Any]:
    return shuffled(jl.TokenDataset(jl.load_tokens(path), context_len), batch_size)


def _wait_ms(batches: Iterator[Any]) -> float:
    time.sleep(STEP_SECONDS)
    return 1000 * seconds(lambda: jax.block_until_ready(next(batches)))


def _start(report: Report, title: str, path: Path, shape: tuple[int, int], **options: Any) -> None:
    """Measures a cold start, so no program for this shape may have been compiled before."""
    batch_size, context_len = shape
    title = f"{title}, {batch_size}x{context_len}"
    began = time.perf_counter()
    data = jl.TokenDataset(jl.load_tokens(path), context_len, **options)
    batches = shuffled(data, jl.stages({0: batch_size, 300: 2 * batch_size}))
    jax.block_until_ready(next(batches))
    report.figure(f"{title}: first batch", 1000 * (time.perf_counter() - began), "ms", at_most=50)
    report.figure(f"{title}: longest wait", max(_wait_ms(batches) for _ in range(600)), "ms", at_most=20)


def _memory(report: Report, path: Path) -> None:
    if not Path("/proc/self/status").exists():
        return report.skip("memory after a million steps", "needs Linux")
    batches = _ours(path, 32, 256)
    for count, name in ((10_000, "10,000"), (490_000, "500,000"), (500_000, "a million")):
        for _ in itertools.islice(batches, count):
            pass
        report.figure(f"32x256: own memory after {name} steps", status_mb("RssAnon"), "MB")


def run(report: Report, scratch: Path) -> None:
    path = token_file(scratch)
    jl.DataLoader, jl.load_tokens  # noqa: B018 - Imports are not timed.
    jax.block_until_ready(jax.device_put(0))
    makers: dict[str, Callable[..., Iterator[Any]]] = {"jaxloader": _ours}
    contenders = {}

    def start(name: str) -> None:
        began = time.perf_counter()
        contenders[name] = makers[name](path, *SHAPE)
        jax.block_until_ready(next(contenders[name]))
        report.figure(f"time to first batch: {name}", 1000 * (time.perf_counter() - began), "ms")

    for shape in (SHAPE, (32, 256)):  # The smaller shape has the larger program.
        _start(report, "plain rows", path, shape)
        _start(report, "documents isolated", path, shape, isolate_documents=True, eos_id=EOS_ID)
    start("jaxloader")
    _memory(report, path)  # Before the peers take theirs.
    importlib.import_module("datasets")
    makers |= {
        "NumPy loop": numpy_loop,
        "Grain": peers.grain_rows,
        "Hugging Face datasets": peers.hugging_face,
    }
    if importlib.util.find_spec("torch"):
        importlib.import_module("torch")
        makers |= {"PyTorch": peers.pytorch, "nanoGPT": peers.nanogpt}
        makers["PyTorch, 2 workers"] = lambda *arguments: peers.pytorch(*arguments, workers=2)  # type: ignore[misc]
    for name in list(makers)[1:]:
        start(name)

    waits: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(4):
        for name, batches in contenders.items():
            waits[name] += [_wait_ms(batches) for _ in range(250)]
    for name, values in waits.items():
        report.figure(f"wait for data, median: {name}", float(np.median(values)), "ms")
        report.figure(f"wait for data, 99th percentile: {name}", float(np.percentile(values, 99)), "ms")
