"""`tokenize` beside the bare tokenizer and nanoGPT's way, and its peak memory.

The text is the standard library's source, cut into records of 4,000 characters. The tokenizer is GPT-2's, or
one like it, trained here, where the hub cannot be reached. All three contenders use every core:

- bare: `encode_batch_fast` on texts that are already in memory, 1,000 a call. It reads and writes nothing,
  and does not take the ids out of the library.
- jaxloader: `tokenize`, from a JSON Lines file to a finished corpus folder.
- nanoGPT's way: `datasets` reads that file, `map` encodes a record at a time in a process for each core,
  and the ids are copied into a memmap. It uses the same tokenizer; nanoGPT itself uses tiktoken.

Peak memory is the resident size of a fresh `jaxloader tokenize`, for records and for one text file.
"""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

import jaxloader as jl
from bench.harness import Report, medians, seconds

_RECORD = 4000
_CHARACTERS = 8_000_000
_END = "<|endoftext|>"


def _texts() -> list[str]:
    files = sorted(Path(sysconfig.get_paths()["stdlib"]).glob("*.py"))
    text = "".join(file.read_text(errors="replace") for file in files)
    text = (text * (_CHARACTERS // len(text) + 1))[:_CHARACTERS]
    return [text[at : at + _RECORD] for at in range(0, len(text), _RECORD)]


def _write_records(path: Path, texts: list[str]) -> Path:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def _tokenizer_file(scratch: Path, texts: list[str]) -> Path:
    from huggingface_hub import hf_hub_download
    from tokenizers import ByteLevelBPETokenizer

    path = scratch / "tokenizer.json"
    try:
        shutil.copy(hf_hub_download("openai-community/gpt2", "tokenizer.json"), path)
    except OSError:
        print("  The hub cannot be reached, so a byte-level BPE trained here stands in for GPT-2.")
        trained = ByteLevelBPETokenizer()
        trained.train_from_iterator(texts, 16_000, special_tokens=[_END], show_progress=False)
        trained.save(str(path))
    return path


def _nanogpt(source: Path, tokenizer_file: Path, out: Path) -> float:
    """Seconds, without imports. It forks, so it has a process in which no tokenizer has started threads."""
    import datasets
    from tokenizers import Tokenizer

    datasets.disable_progress_bars()
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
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


def _speed(report: Report, scratch: Path, texts: list[str], tokenizer_file: Path) -> None:
    from tokenizers import Tokenizer

    source, out = _write_records(scratch / "records.jsonl", texts), scratch / "corpus"
    bare, ours = Tokenizer.from_file(str(tokenizer_file)), jl.load_tokenizer(tokenizer_file, eos=_END)

    def encode_bare() -> None:
        for at in range(0, len(texts), 1000):
            bare.encode_batch_fast(texts[at : at + 1000], add_special_tokens=False)

    def tokenize(path: Path) -> float:
        shutil.rmtree(out, ignore_errors=True)
        return seconds(lambda: jl.tokenize(path, ours, out))

    times = medians({"bare": lambda: seconds(encode_bare), "jaxloader": lambda: tokenize(source)}, rounds=5)
    ids = jl.load_tokens(out)[:]
    for name, time in times.items():
        report.figure(f"{name}, records", len(ids) / time / 1e6, "M tok/s")
    report.figure("jaxloader / bare", times["bare"] / times["jaxloader"], "x", at_least=0.9)

    if importlib.util.find_spec("datasets") is None:
        report.skip("nanoGPT's way", "needs datasets")
        return
    with ProcessPoolExecutor(1, get_context("spawn")) as peer:

        def nanogpt() -> float:
            return peer.submit(_nanogpt, source, tokenizer_file, scratch / "train.bin").result()

        times = medians({"nanoGPT": nanogpt, "jaxloader": lambda: tokenize(source)}, rounds=2)
    if not np.array_equal(ids, np.fromfile(scratch / "train.bin", np.uint16)):
        raise AssertionError("nanoGPT's way gave other ids")
    report.figure("nanoGPT's way, records", len(ids) / times["nanoGPT"] / 1e6, "M tok/s")
    report.figure("jaxloader / nanoGPT's way", times["nanoGPT"] / times["jaxloader"], "x", at_least=1.5)


def _peak_megabytes(source: Path, tokenizer_file: Path, out: Path) -> float:
    # A child's peak starts at its parent's size, so the command is started by a small process.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-m", "jaxloader", "tokenize", str(source), "--out", str(out), "--overwrite"]
    # Two workers, so that the small input too is enough to fill every queue.
    command += ["--tokenizer", str(tokenizer_file), "--eos", _END, "--workers", "2"]
    peak = int(subprocess.check_output([sys.executable, "-c", measure, *command]))
    return peak / (1e6 if sys.platform == "darwin" else 1e3)


def _memory(report: Report, scratch: Path, texts: list[str], tokenizer_file: Path) -> None:
    texts = texts[: len(texts) // 4]
    for kind, name in (("records", "memory.jsonl"), ("one text file", "memory.txt")):
        peaks = []
        for times in (1, 10):
            if kind == "records":
                _write_records(scratch / name, texts * times)
            else:
                (scratch / name).write_text("".join(texts * times))
            peaks.append(_peak_megabytes(scratch / name, tokenizer_file, scratch / "corpus"))
        report.figure(f"peak memory, {kind}", peaks[1], "MB")
        report.figure(f"peak memory at ten times the input, {kind}", peaks[1] / peaks[0], "x", at_most=1.1)


def run(report: Report, scratch: Path) -> None:
    try:
        import tokenizers  # noqa: F401
    except ImportError:
        report.skip("tokenize", "needs jaxloader[hf]")
        return
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        texts = _texts()
        tokenizer_file = _tokenizer_file(Path(folder), texts)
        _speed(report, Path(folder), texts, tokenizer_file)
        _memory(report, Path(folder), texts, tokenizer_file)
