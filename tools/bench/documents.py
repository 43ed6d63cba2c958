"""Views of a corpus of 500-token documents at 64x1024, and the cost of their index at 10M documents.

Rates are shuffled batches as ready JAX arrays. The packed examples are as many documents again, given as
records and so held in memory. Host time is the CPU time of one read of 1,024 rows, without the loader. The large
corpora are sparse files, since selecting and packing read no ids; their memory is the peak of all that Python
allocates.
"""

import os
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import jaxloader as jl
from bench.harness import Report, medians, seconds
from bench.tokens import TOKENS, race, shuffled, token_file
from jaxloader.datasets.base import RowDataset, source_of

BATCH_SIZE, CONTEXT_LEN, DOCUMENT = 64, 1024, 500
BLOCK_ROWS = 1024


def run(report: Report, scratch: Path) -> None:
    delivery(report, scratch)
    scale(report, scratch)


def _ends(count: int) -> np.ndarray:
    """Lengths with a long tail, as those of web pages have: one in nine is longer than a row."""
    return (
        (np.random.default_rng(0).lognormal(np.log(DOCUMENT) - 0.5, 1, count) + 2).astype(np.int64).cumsum()
    )


def _corpus(path: Path, ends: np.ndarray) -> jl.Corpus:
    ends.astype("<u8").tofile(f"{path}.index")
    Path(f"{path}.metadata").write_text("gpt2|2\n")
    return jl.load_tokens(path)


def _half(corpus: jl.Corpus) -> np.ndarray:
    return np.random.default_rng(1).random(len(corpus.document_ends or ())) < 0.5


def _packed(documents: object) -> RowDataset:
    return jl.pack(jl.ExampleDataset(documents, CONTEXT_LEN, on_overflow="split"))


def _reader(data: RowDataset) -> Callable[[], float]:
    rng, source = np.random.default_rng(0), source_of(data)

    def cpu_seconds() -> float:
        indices, start = rng.integers(0, len(data), BLOCK_ROWS), time.thread_time()
        source.rows(indices)
        return time.thread_time() - start

    return cpu_seconds


def delivery(report: Report, scratch: Path) -> None:
    tokens, path, ends = token_file(scratch), scratch / "documents.ds", _ends(TOKENS // DOCUMENT)
    path.unlink(missing_ok=True)
    os.link(tokens, path)
    corpus = _corpus(path, np.append(ends[ends < TOKENS], TOKENS))
    records = ({"input_ids": ids} for ids in np.split(corpus[: ends[49_999]], ends[:49_999]))
    datasets = {
        "plain windows": jl.TokenDataset(corpus, CONTEXT_LEN),
        "windows over a random half": jl.TokenDataset(corpus.select(_half(corpus)), CONTEXT_LEN),
        "packed examples": _packed(records),
        "packed documents": _packed(corpus),
    }
    rates = race({n: shuffled(d, BATCH_SIZE) for n, d in datasets.items()}, BATCH_SIZE * CONTEXT_LEN, [path])
    for name, rate in rates.items():
        report.figure(name, rate, "M tokens/s")
    for name, base, goal in (
        ("windows over a random half", "plain windows", 0.5),
        ("packed documents", "packed examples", 0.8),
    ):
        report.figure(f"{name} / {base}", rates[name] / rates[base], "x", at_least=goal)
    times = medians({name: _reader(data) for name, data in datasets.items()}, rounds=51)
    for name in list(times)[1:]:
        report.figure(f"host time: {name} / plain windows", times[name] / times["plain windows"], "x")


def scale(report: Report, scratch: Path) -> None:
    times = {}
    for count in (1_000_000, 10_000_000):
        ends, path = _ends(count), scratch / f"documents-{count}.ds"
        path.touch()
        os.truncate(path, 2 * int(ends[-1]))
        corpus = _corpus(path, ends)
        choices = {"half": _half(corpus), "all": np.ones(count, bool)}
        work = {name: partial(_select_and_pack, path, mask) for name, mask in choices.items()}
        times[count] = medians({"": partial(seconds, work["half"])}, rounds=3)[""]
    report.figure("selecting half of 10M documents, and packing them", times[count], "s", at_most=10)
    report.figure("the same / with 1M documents", times[count] / times[count // 10], "x", at_most=15)
    for name, select_and_pack in work.items():
        tracemalloc.start()
        select_and_pack()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        report.figure(f"peak memory, selecting {name}", peak / count, "B/document", at_most=64)


def _select_and_pack(path: Path, mask: np.ndarray) -> None:
    _packed(jl.load_tokens(path).select(mask))
