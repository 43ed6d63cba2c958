"""`next` from a shuffled file beside the previous release, in two processes that take turns.

The release is taken from the git history. Two copies of the same code can differ by several percent in such a race.
"""

import contextlib
import functools
import io
import multiprocessing
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path
from typing import Any

from bench.harness import Report, delivery_rate, medians
from bench.tokens import SHAPES, shuffled, token_file, wait_for_compilers, warm

RELEASE = "f2d4e17"
MAX_QUEUED_STEPS = 512
ROOT = Path(__file__).parents[2]


def _import_from(folder: Path) -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] == "jaxloader"]:
        del sys.modules[name]
    sys.path.insert(0, str(folder))
    import jaxloader

    assert Path(jaxloader.__file__).is_relative_to(folder), jaxloader.__file__


@functools.cache
def _batches(path: Path, batch_size: int, context_len: int) -> Iterator[Any]:
    import jaxloader as jl

    batches = shuffled(jl.TokenDataset(jl.load_tokens(path), context_len), batch_size)
    for _ in range(2):  # Once to start compiling, and once to use up the steps that the host widened.
        for _ in range(MAX_QUEUED_STEPS):
            next(batches)
        wait_for_compilers()
    return batches


def _rate(path: Path, shape: tuple[int, int]) -> float:
    batches = _batches(path, *shape)
    warm(path)
    return delivery_rate(batches, shape[0] * shape[1], 0.3)


def _rate_in(process: Executor, path: Path, shape: tuple[int, int]) -> float:
    return process.submit(_rate, path, shape).result()


def run(report: Report, scratch: Path) -> None:
    archive = subprocess.run(
        ["git", "-C", ROOT, "archive", RELEASE, "jaxloader"], capture_output=True, check=False
    )
    if archive.returncode:
        return report.skip("the previous release", f"needs a git checkout that has the commit {RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(scratch / RELEASE, filter="data")
    path, spawn = token_file(scratch), multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        processes = {
            name: stack.enter_context(ProcessPoolExecutor(1, spawn, _import_from, (folder.resolve(),)))
            for name, folder in (("now", ROOT), (RELEASE, scratch / RELEASE))
        }
        for shape in SHAPES:
            turns = {
                name: functools.partial(_rate_in, process, path, shape) for name, process in processes.items()
            }
            rates, title = medians(turns, rounds=11), f"{shape[0]}x{shape[1]}"
            for name, rate in rates.items():
                report.figure(f"{title}: {name}", rate, "M tokens/s")
            report.figure(f"{title}: now / {RELEASE}", rates["now"] / rates[RELEASE], "x", at_least=1)
