"""`tokenize` beside the bare tokenizer and nanoGPT's way, the cores that it can use, and its peak memory.

The text is the source of the installed Python and its packages, cut into records of 4,000 characters.
It measures the installed `tokenizers`, with more text for 1.0 than for 0.2x. Every contender uses every core:

- bare: the library's batch call on texts that are already in memory, 1,000 a call. It reads and writes
  nothing, and does not take the ids out of the library.
- jaxloader: `tokenize`, from a file to a finished corpus folder.
- in memory: `tokenize`, from a list of records to a corpus in memory, as a stream's `build` calls it.
- decoding: just the decompression of the zstd file, or the reading of the Parquet file into Python's strings.
- nanoGPT's way: `datasets` reads the JSON Lines file, `map` encodes a record at a time in a process for each
  core, and the ids are copied into a memmap. It uses the same tokenizer; nanoGPT itself uses tiktoken.

The cores that one file can keep busy are the CPU time of a run with worker processes over that of its
busiest thread, which reads the file or writes the shards.
Peak memory is the resident size of a fresh `jaxloader tokenize`.
"""

import importlib.util
import itertools
import json
import os
import resource
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import jaxloader as jl
from bench.harness import Report, medians, seconds
from jaxloader.prepare import pipeline, workers
from jaxloader.text.engines.huggingface_versions import is_fast

_RECORD = 4000
_END = "<|endoftext|>"
_MODELS = {"GPT-2": "openai-community/gpt2", "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct"}


def _texts(characters: int) -> list[str]:
    """Returns distinct texts. Repeats would be too easy, since the library caches the words that it has seen."""
    folders = dict.fromkeys(Path(sysconfig.get_paths()[name]) for name in ("stdlib", "purelib"))
    sources = (
        file.read_text(errors="replace") for folder in folders for file in sorted(folder.rglob("*.py"))
    )
    records = (text[at : at + _RECORD] for text in sources for at in range(0, len(text) - _RECORD, _RECORD))
    return list(itertools.islice(records, characters // _RECORD))


def _write_records(path: Path, texts: list[str]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
    return path


def _library(file: Path) -> Any:
    from tokenizers import Tokenizer

    tokenizer: Any = Tokenizer.from_file(str(file))
    return tokenizer.compile() if is_fast() else tokenizer


def _timer(source: Path, tokenizer: jl.Tokenizer, **options: Any) -> Callable[[], float]:
    def tokenize() -> float:
        shutil.rmtree(out := source.with_name("corpus"), ignore_errors=True)
        return seconds(lambda: jl.tokenize(source, tokenizer, out, **options))

    return tokenize


def _speed(report: Report, name: str, source: Path, texts: list[str], file: Path) -> None:
    bare = _library(file)

    def encode_bare() -> None:
        for at in range(0, len(texts), 1000):
            (bare.encode_batch if is_fast() else bare.encode_batch_fast)(
                texts[at : at + 1000], add_special_tokens=False
            )

    tokenizer, records = jl.load_tokenizer(file, eos=_END), [{"text": text} for text in texts]
    timers = {
        "bare": lambda: seconds(encode_bare),
        "jaxloader": _timer(source, tokenizer),
        "in memory": lambda: seconds(lambda: jl.tokenize(records, tokenizer)),
    }
    times = medians(timers, rounds=5 if is_fast() else 3)
    tokens = len(jl.load_tokens(source.with_name("corpus")))
    for contender, taken in times.items():
        report.figure(f"{name}, {contender}", tokens / taken / 1e6, "M tok/s")
    for contender in ("jaxloader", "in memory"):
        ratio = times["bare"] / times[contender]
        report.figure(f"{name}, {contender} / bare", ratio, "x", at_least=0.65 if is_fast() else 0.9)


def _other_formats(report: Report, source: Path, texts: list[str], tokenizer: jl.Tokenizer) -> None:
    import pyarrow.parquet

    zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
    packed, table = source.with_suffix(".jsonl.zst"), source.with_suffix(".parquet")
    packed.write_bytes(zstd.compress(source.read_bytes()))
    pyarrow.parquet.write_table(
        pyarrow.table({"text": texts}), table, row_group_size=1000, use_dictionary=False
    )

    def decompress() -> None:
        with zstd.open(packed) as file:
            while file.read(1 << 18):
                pass

    def read_table() -> None:
        for batch in pyarrow.parquet.ParquetFile(table).iter_batches(256, use_threads=False):
            batch.to_pydict()

    timers = {
        "plain": _timer(source, tokenizer),
        "zstd": _timer(packed, tokenizer),
        "Parquet": _timer(table, tokenizer),
    }
    timers |= {"zstd decoding": lambda: seconds(decompress), "Parquet decoding": lambda: seconds(read_table)}
    times = medians(timers, rounds=3)
    for name in ("zstd", "Parquet"):
        allowed = times["plain"] + times[f"{name} decoding"]
        report.figure(
            f"time from {name} / (from JSON Lines + decoding)", times[name] / allowed, "x", at_most=1
        )


def _cores(report: Report, source: Path, tokenizer: jl.Tokenizer) -> None:
    def cpu_seconds(path: Path) -> np.ndarray:
        """Returns the CPU time of all processes, of the thread that reads, and of the one that writes."""
        reader_time, read_tasks = [], pipeline.read_tasks

        def reading(*args: Any) -> Iterator[Any]:
            yield from read_tasks(*args)
            reader_time.append(time.thread_time())

        def used() -> float:
            return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) + time.process_time()

        before, writer_before = used(), time.thread_time()
        with (
            mock.patch.multiple(workers, MOST_THREADS=1, LARGE_INPUT=0),
            mock.patch.multiple(pipeline, READER_THREAD_FROM=0, read_tasks=reading),
        ):
            _timer(path, tokenizer, workers=2, shard_size=1 << 25)()
        return np.array([used() - before, *reader_time, time.thread_time() - writer_before])

    # Subtracting a short run removes the time that the workers take to start.
    short = source.with_name("short.jsonl")
    short.write_bytes(source.read_bytes()[: 1 << 22].rpartition(b"\n")[0])
    total, *threads = cpu_seconds(source) - cpu_seconds(short)
    report.figure("cores that one file can keep busy, at most", total / max(threads), "cores")


def _nanogpt(source: Path, file: Path, out: Path) -> float:
    """Returns the seconds taken, without imports. It forks, so it needs a process with no tokenizer threads."""
    import datasets

    datasets.disable_progress_bars()
    tokenizer = _library(file)
    end = tokenizer.token_to_id(_END)

    def encode(record: dict[str, Any]) -> dict[str, Any]:
        ids = [*tokenizer.encode(record["text"], add_special_tokens=False).ids, end]
        return {"ids": ids, "len": len(ids)}

    def prepare(cache: str) -> None:
        data = datasets.Dataset.from_json(str(source), cache_dir=cache)
        data = data.map(encode, remove_columns=["text"], num_proc=os.cpu_count())
        array, at = np.memmap(out, np.uint16, "w+", shape=(sum(data["len"]),)), 0
        for index in range(8):
            ids = np.concatenate(data.shard(8, index, contiguous=True).with_format("numpy")[:]["ids"])
            array[at : at + len(ids)], at = ids, at + len(ids)
        array.flush()

    with tempfile.TemporaryDirectory(dir=out.parent) as cache:
        return seconds(lambda: prepare(cache))


def _against_nanogpt(report: Report, source: Path, file: Path) -> None:
    if importlib.util.find_spec("datasets") is None:
        report.skip("nanoGPT's way", "needs datasets")
        return
    with ProcessPoolExecutor(1, get_context("spawn")) as peer:
        theirs = peer.submit(_nanogpt, source, file, source.with_name("train.bin")).result()
    ours = _timer(source, jl.load_tokenizer(file, eos=_END))()
    if not np.array_equal(
        jl.load_tokens(source.with_name("corpus"))[:], np.fromfile(source.with_name("train.bin"), np.uint16)
    ):
        raise AssertionError("nanoGPT's way gave other ids")
    report.figure("jaxloader / nanoGPT's way", theirs / ours, "x", at_least=1.5)


def _peak_megabytes(source: Path, file: Path) -> float:
    # A child's peak starts at its parent's size, so the command is started by a small process.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [
        sys.executable,
        "-m",
        "jaxloader",
        "tokenize",
        str(source),
        "--out",
        str(source.with_name("corpus")),
    ]
    # Two workers, so that the small input too is enough to fill every queue.
    command += ["--overwrite", "--tokenizer", str(file), "--eos", _END, "--workers", "2"]
    peak = int(subprocess.check_output([sys.executable, "-c", measure, *command]))
    return peak / (1e6 if sys.platform == "darwin" else 1e3)


def _memory(report: Report, scratch: Path, texts: list[str], file: Path) -> None:
    for kind, name in (("records", "memory.jsonl"), ("one text file", "memory.txt")):
        peaks = []
        for times in (1, 10):
            if kind == "records":
                _write_records(scratch / name, texts * times)
            else:
                (scratch / name).write_text("".join(texts * times))
            peaks.append(_peak_megabytes(scratch / name, file))
        report.figure(f"peak memory, {kind}", peaks[1], "MB")
        report.figure(f"peak memory at ten times the input, {kind}", peaks[1] / peaks[0], "x", at_most=1.1)


def run(report: Report, scratch: Path) -> None:
    try:
        import tokenizers
        from huggingface_hub import hf_hub_download

        files = {name: Path(hf_hub_download(model, "tokenizer.json")) for name, model in _MODELS.items()}
    except (ImportError, OSError):
        report.skip("tokenize", "needs jaxloader[hf], and the Hugging Face hub")
        return
    print(f"  With tokenizers {tokenizers.__version__}")
    with tempfile.TemporaryDirectory(dir=scratch) as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "tokenizers 1.0 gives the same corpus")
        texts = _texts(80_000_000 if is_fast() else 4_000_000)
        source = _write_records(Path(folder, "records.jsonl"), texts)
        for name, file in files.items():
            _speed(report, name, source, texts, file)
        if is_fast():
            tokenizer = jl.load_tokenizer(files["GPT-2"], eos=_END)
            _other_formats(report, source, texts, tokenizer)
            _cores(report, source, tokenizer)
        _against_nanogpt(report, _write_records(source, texts[:5000]), files["GPT-2"])
        _memory(report, Path(folder), texts[: 2500 if is_fast() else 400], files["GPT-2"])
