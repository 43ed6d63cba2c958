"""The token file that the sections share, and the peer that they all measure against."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bench.harness import delivery_rate, medians, seconds

TOKENS = 300_000_000
EOS_ID = 50_256
SHAPES = ((32, 256), (64, 1024), (256, 2048))


def token_file(scratch: Path) -> Path:
    """300M random `uint16` ids, with an end id after 1,000 on average, in the page cache."""
    path = scratch / "tokens.bin"
    if not path.exists():
        rng = np.random.default_rng(0)
        ids = rng.integers(0, EOS_ID, TOKENS, dtype=np.uint16)
        ids[rng.integers(0, TOKENS, TOKENS // 1000)] = EOS_ID
        ids.tofile(draft := path.with_suffix(".draft"))
        draft.rename(path)
    warm(path)
    return path


def warm(*paths: Path) -> None:
    """Brings files into the page cache, from which some virtual machines drop idle pages within seconds."""
    for path in paths:
        np.memmap(path, np.uint8, "r")[::4096].sum()


def numpy_loop(
    path: Path, batch_size: int, context_len: int, shuffle: bool = True, sharding: Any = None
) -> Iterator[Any]:
    """The fastest peer: one gather from a sliding-window view, then one `device_put` of x and y."""
    import jax

    windows = sliding_window_view(np.memmap(path, np.uint16, "r"), context_len + 1)
    rng, starts = np.random.default_rng(0), np.arange(-batch_size, 0) * context_len
    while True:
        if shuffle:
            starts = rng.integers(0, len(windows), batch_size)
        else:
            starts = (starts + batch_size * context_len) % len(windows)
        w = windows[starts].astype(np.int32)
        yield jax.device_put((w[:, :-1], w[:, 1:]), sharding)


def shuffled(data: Any, batch_size: Any, **options: Any) -> Iterator[Any]:
    """jaxloader with default settings."""
    import jaxloader as jl

    return iter(jl.DataLoader(data, batch_size, shuffle=True, **options))


def warm_up(contenders: Iterable[Iterator[Any]]) -> None:
    """Starts each iterator, and takes jaxloader's to the steps that its compiled programs make.

    It starts to compile once the host has widened a queue's worth of steps, and by the end of that it has queued more
    of them. The third round is for Python samples, whose jobs grow after the first has been timed.
    """
    for batches in contenders:
        for _ in range(3):
            next(batches)
        if type(batches).__module__.startswith("jaxloader"):
            for _ in range(3):
                _draw_queued_steps(batches)
                wait_for_compilers()


def wait_for_compilers() -> None:
    for thread in threading.enumerate():
        if thread.name == "jaxloader compiler":
            thread.join()


def _draw_queued_steps(batches: Any) -> None:
    stop = max((job.steps.stop for job in batches._jobs), default=0)
    while batches.step < stop:
        next(batches)


def race(
    contenders: Mapping[str, Iterator[Any]], tokens_per_step: int, files: Sequence[Path], rounds: int = 7
) -> dict[str, float]:
    """Each contender's median rate in million tokens a second, once all have compiled what they need."""
    warm_up(contenders.values())
    turns = {
        name: partial(delivery_rate, batches, tokens_per_step, 0.3) for name, batches in contenders.items()
    }
    rates = medians({"": lambda: seconds(lambda: warm(*files)), **turns}, rounds)
    return {name: rates[name] for name in contenders}
