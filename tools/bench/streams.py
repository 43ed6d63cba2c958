"""`stream` beside `datasets` streaming and a hand-tuned loop: its rate, start, waits, memory and resuming.

Every contender reads Parquet, encodes with GPT-2 on all cores, and delivers JAX arrays of 32 x 1024 tokens. The
text is the source of the installed Python and its packages, in records of 4,000 characters and row groups of
1,000 records. Larger inputs repeat the same files. The goals are for `tokenizers` 1.0.

- jaxloader: a shuffled stream of `TokenDataset`s, with the default `buffer`, for one epoch from its first chunk.
- tuned loop: reads 1,000 records at a time in order, and keeps the ids in arrays. It cannot shuffle or resume.
- datasets: streaming, with a shuffle buffer of 10,000 records and a batched `map` that encodes. It is slower, so it
  gets a quarter of the data.

The trainer sleeps for 10 ms a step, with a batch size that takes half of our measured rate. Peak memory is the
resident size of a fresh process after one epoch, with a buffer of 8 MB so that both inputs reach full-sized chunks.
Resuming is measured twice: after 35 chunks of the usual size, and after 1,000 with a buffer and row groups of a 64th
of that. There the fixed costs of restoring, such as parsing the state and the files' footers, weigh far more.
"""

import functools
import gc
import importlib.util
import itertools
import os
import statistics
import sysconfig
import time
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxloader as jl
from bench.harness import Report, medians, seconds
from bench.process import status_mb

_MODEL, _END_ID = "openai-community/gpt2", 50256
_ROWS, _CONTEXT = 32, 1024
_RECORD, _FILES = 4000, 8
_CHARACTERS = 64_000_000
_STEP_SECONDS = 0.01


def _write_files(folder: Path, characters: int, row_group: int) -> list[str]:
    import pyarrow.parquet

    roots = dict.fromkeys(Path(sysconfig.get_paths()[name]) for name in ("stdlib", "purelib"))
    sources = (file.read_text(errors="replace") for root in roots for file in sorted(root.rglob("*.py")))
    records = (text[at : at + _RECORD] for text in sources for at in range(0, len(text) - _RECORD, _RECORD))
    folder.mkdir(exist_ok=True)
    paths = [str(folder / f"{number}.parquet") for number in range(_FILES)]
    for path in paths:
        table = pyarrow.table({"text": list(itertools.islice(records, characters // _RECORD // _FILES))})
        pyarrow.parquet.write_table(table, path, row_group_size=row_group)
    return paths


def _loader(files: list[str], tokenizer: jl.Tokenizer, rows: int = _ROWS, **options: Any) -> jl.DataLoader:
    def build(records: list[Any]) -> jl.TokenDataset:
        return jl.TokenDataset(jl.tokenize(records, tokenizer), _CONTEXT, stride=_CONTEXT)

    return jl.DataLoader(jl.stream(files, build, **options), rows, shuffle=True, epochs=1, drop_last=True)


def _batches(ids: Iterable[np.ndarray]) -> Iterator[tuple[jax.Array, jax.Array]]:
    """Cuts arrays of ids into inputs and labels on the device."""
    held, size = np.empty(0, np.int32), _ROWS * _CONTEXT
    for more in ids:
        held = np.concatenate([held, more])
        while len(held) > size:
            yield jax.device_put((held[:size].reshape(_ROWS, -1), held[1 : size + 1].reshape(_ROWS, -1)))
            held = held[size:]


def _tuned_loop(files: list[str], library: Any) -> Iterator[Any]:
    import pyarrow.parquet

    end = np.array([_END_ID])

    def ids(texts: list[str]) -> np.ndarray:
        encodings = library.encode_batch(texts, add_special_tokens=False)
        arrays = (np.from_dlpack(each.ids_dlpack) if _is_fast() else each.ids for each in encodings)
        return np.concatenate([part for array in arrays for part in (array, end)], dtype=np.int32)

    tables = (table for file in files for table in pyarrow.parquet.ParquetFile(file).iter_batches(1000))
    return _batches(ids(table["text"].to_pylist()) for table in tables)


def _datasets(files: list[str], library: Any) -> Iterator[Any]:
    import datasets

    def encode(records: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        encodings = library.encode_batch(records["text"], add_special_tokens=False)
        return {"ids": [[*encoding.ids, _END_ID] for encoding in encodings]}

    # It sleeps for 5 s when its reading threads end. That is no part of its speed.
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
    data = datasets.IterableDataset.from_parquet(files).shuffle(seed=0, buffer_size=10_000)
    data = data.map(encode, batched=True, remove_columns="text")
    groups = (itertools.chain.from_iterable(records["ids"]) for records in data.iter(32))
    return _batches(np.fromiter(group, np.int32) for group in groups)


@functools.cache
def _is_fast() -> bool:
    return not version("tokenizers").startswith("0.")


def _rate(make: Any, *arguments: Any) -> float:
    """Million tokens a second over a whole pass, from the start to the last batch."""
    start = time.perf_counter()
    arrivals = [time.perf_counter() for batch in make(*arguments) if jax.block_until_ready(batch)]
    return len(arrivals) * _ROWS * _CONTEXT / (arrivals[-1] - start) / 1e6


def _first_batch(make: Any, *arguments: Any) -> float:
    start = time.perf_counter()
    batches = iter(make(*arguments))
    jax.block_until_ready(next(batches))
    taken = time.perf_counter() - start
    del batches
    time.sleep(0.2)  # Work that was started ahead must not slow the next contender.
    return taken * 1e3


def _against_peers(report: Report, files: list[str], tokenizer: jl.Tokenizer, library: Any) -> float:
    contenders = {
        "jaxloader": (_loader, files * 4, tokenizer),
        "tuned loop": (_tuned_loop, files * 4, library),
    }
    if importlib.util.find_spec("datasets"):
        contenders["datasets"] = (_datasets, files, library)
    else:
        report.skip("datasets", "the package is not installed")
    starts = medians({name: functools.partial(_first_batch, *call) for name, call in contenders.items()}, 3)
    rates = medians({name: functools.partial(_rate, *call) for name, call in contenders.items()}, 3)
    for name in contenders:
        report.figure(f"rate, {name}", rates[name], "M tok/s")
        report.figure(f"first batch, {name}", starts[name], "ms")
    report.figure("rate, jaxloader / tuned loop", rates["jaxloader"] / rates["tuned loop"], "x", at_least=0.8)
    if "datasets" in contenders:
        report.figure("rate, jaxloader / datasets", rates["jaxloader"] / rates["datasets"], "x", at_least=3)
        ratio = starts["jaxloader"] / starts["datasets"]
        report.figure("first batch, jaxloader / datasets", ratio, "x", at_most=0.5)
    return rates["jaxloader"]


def _waits(report: Report, files: list[str], tokenizer: jl.Tokenizer, rate: float) -> None:
    rows = max(1, round(rate * 1e6 / 2 * _STEP_SECONDS / _CONTEXT))
    waits = []
    gc.collect()  # The garbage of the other contenders is not ours to pause for.
    with iter(_loader(files * 7, tokenizer, rows)) as batches:
        while True:
            start = time.perf_counter()
            if jax.block_until_ready(next(batches, None)) is None:
                break
            waits.append((time.perf_counter() - start) * 1e3)
            time.sleep(_STEP_SECONDS)
    name = f"wait in {len(waits) - 1:,} steps of {rows} x {_CONTEXT}"
    report.figure(f"{name}, 99th percentile", float(np.percentile(waits[1:], 99)), "ms", at_most=5)
    report.figure(f"{name}, longest", max(waits[1:]), "ms", at_most=100)


def _peak_megabytes(files: list[str], tokenizer_file: str) -> float:
    warnings.simplefilter("ignore")
    for _ in _loader(files, jl.load_tokenizer(tokenizer_file, eos="<|endoftext|>"), buffer=2**23):
        pass
    return status_mb("VmHWM")


def _memory(report: Report, files: list[str], tokenizer_file: str) -> None:
    peaks = []
    for copies in (1, 10):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            peaks.append(pool.submit(_peak_megabytes, files * copies, tokenizer_file).result())
        report.figure(f"peak memory, {copies} times the data", peaks[-1], "MB")
    report.figure("peak memory, ten times the data / once", peaks[1] / peaks[0], "x", at_most=1.1)


def _resuming(report: Report, files: list[str], tokenizer: jl.Tokenizer, buffer: int, count: int) -> None:
    """Restores a state after `count` chunks. The last fifth of them, which are all full-sized, are timed."""
    make = functools.partial(_loader, files * 18, tokenizer, buffer=buffer)
    batches = iter(make())

    def advance_to(wanted: int) -> int:
        while (chunks := len(batches.get_state()["sources"]["main"]["stream"]["chunks"])) < wanted:
            batches.seek(batches.step + 20)
        return chunks

    batches.seek(1)
    before, start = advance_to(count * 4 // 5), time.perf_counter()
    chunks = advance_to(count)
    one_chunk, state = (time.perf_counter() - start) / (chunks - before), batches.get_state()

    def resume() -> float:
        resumed = iter(make())
        return seconds(lambda: resumed.set_state(state))

    restoring = statistics.median(resume() for _ in range(7))
    title = f"after {chunks:,} chunks of up to {buffer / 1e6:g} MB"
    report.figure(f"{title}: reading and building one", one_chunk * 1e3, "ms")
    report.figure(f"{title}: set_state", restoring * 1e3, "ms")
    report.figure(f"{title}: set_state / one chunk", restoring / one_chunk, "x", at_most=1.5)


def run(report: Report, scratch: Path) -> None:
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")
    import huggingface_hub
    import tokenizers

    warnings.simplefilter("ignore")
    try:
        file = huggingface_hub.hf_hub_download(_MODEL, "tokenizer.json")
    except OSError:
        return report.skip("streams", "the GPT-2 tokenizer could not be downloaded")
    tokenizer, library = jl.load_tokenizer(file, eos="<|endoftext|>"), tokenizers.Tokenizer.from_file(file)
    library = library.compile() if _is_fast() else library  # type: ignore[attr-defined]
    scale = 1 if _is_fast() else 32  # Version 0.23 encodes that much more slowly.
    files = _write_files(scratch / "stream", _CHARACTERS // scale, 1000)
    rate = _against_peers(report, files, tokenizer, library)
    _waits(report, files, tokenizer, rate)
    _memory(report, files, file)
    small_groups = _write_files(scratch / "stream-small", _CHARACTERS // scale, 16)
    _resuming(report, small_groups, tokenizer, _CHARACTERS // 64 // scale, 1000)
    _resuming(report, files, tokenizer, _CHARACTERS // scale, 35)
