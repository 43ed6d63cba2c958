"""`loader.stacked(n)` from a shuffled file, beside a NumPy loop that also stacks, the plain loop, and `next`.

The stacking loop gathers all `n` steps at once, and sends x and y with one `device_put`.
"""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import jaxloader as jl
from bench.harness import Report, delivery_rate, medians, seconds
from bench.tokens import numpy_loop, token_file, warm, warm_up

# The batch size, the context length, the steps in a stack, and the goal over the plain loop.
CASES = ((32, 256, 64, 20), (64, 1024, 32, None))


def stacking_loop(path: Path, batch_size: int, context_len: int, n: int) -> Iterator[Any]:
    windows = sliding_window_view(np.memmap(path, np.uint16, "r"), context_len + 1)
    rng = np.random.default_rng(0)
    while True:
        rows = windows[rng.integers(0, len(windows), (n, batch_size))].astype(np.int32)
        yield jax.device_put((rows[..., :-1], rows[..., 1:]))


def run(report: Report, scratch: Path) -> None:
    path = token_file(scratch)
    for batch_size, context_len, n, goal in CASES:
        loader = jl.DataLoader(jl.TokenDataset(jl.load_tokens(path), context_len), batch_size, shuffle=True)
        tokens = batch_size * context_len
        contenders = {
            "stacked": (iter(loader.stacked(n)), n * tokens),
            "next": (iter(loader), tokens),
            "stacking NumPy loop": (stacking_loop(path, batch_size, context_len, n), n * tokens),
            "plain NumPy loop": (numpy_loop(path, batch_size, context_len), tokens),
        }
        warm_up([batches for batches, _ in contenders.values()])
        turns = {
            name: functools.partial(delivery_rate, *contender, 0.3) for name, contender in contenders.items()
        }
        rates = medians({"": lambda: seconds(lambda: warm(path)), **turns})
        title = f"stacked({n}) at {batch_size}x{context_len}"
        for name in contenders:
            report.figure(f"{title}: {name}", rates[name], "M tokens/s")
        for name, at_least in (("stacking NumPy loop", 1.5), ("plain NumPy loop", goal), ("next", None)):
            report.figure(f"{title} / {name}", rates["stacked"] / rates[name], "x", at_least=at_least)
