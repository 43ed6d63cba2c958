"""The same bytes from threads, from processes, from each version of `tokenizers`, and from the first release."""

import gzip
import hashlib
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

import jaxloader as jl
from jaxloader.prepare import checkpoints, pipeline, workers
from tests.prepare.support import (
    as_jsonl,
    as_parquet,
    command,
    contents,
    sentences,
    stall_at_shard,
    wait_for,
    write,
)
from tests.tokenizer_specs import DESIGNS, as_object, runnable, saved

# A manifest holds the hash of every other file. The first release wrote the one from the file.
PINNED = json.loads((Path(__file__).parents[1] / "fixtures/tokenized-v1.json").read_text())
SHARD_SIZE = 30_000


def inputs_in(folder):
    write(folder / "a.jsonl", as_jsonl(sentences(1500)).replace(b'1907"}\n', b'1907"}\n\n'))
    write(
        folder / "b.csv", "id,text\n" + "".join(f'{n},"{text}"\n' for n, text in enumerate(sentences(400, 1)))
    )
    write(folder / "c.txt", " ".join(sentences(4000, 2)))
    write(
        folder / "d.json", json.dumps([{"text": text} for text in ["", " ".join(sentences(1200, 3)), "last"]])
    )
    for number, text in enumerate(sentences(20, 4)):
        write(folder / f"e/{number}.txt", text)
    return folder


def run(tmp_path, out, tokenizer=None, **options):
    tokenizer = jl.load_tokenizer(tokenizer or saved(DESIGNS["llama 2"], tmp_path / "llama"), eos="</s>")
    return jl.tokenize(tmp_path / "in", tokenizer, tmp_path / out, shard_size=SHARD_SIZE, **options)


def manifest_hash(folder):
    return hashlib.sha256((folder / "manifest.json").read_bytes()).hexdigest()


@pytest.fixture
def in_processes(monkeypatch):
    """Makes two workers processes, and gives those that have been started."""
    started, start = [], subprocess.Popen

    def noting(*args, **options):
        started.append(start(*args, **options))
        return started[-1]

    monkeypatch.setattr(workers, "MOST_THREADS", 1)
    monkeypatch.setattr(workers, "LARGE_INPUT", 0)
    monkeypatch.setattr(pipeline, "READER_THREAD_FROM", 0)
    monkeypatch.setattr(subprocess, "Popen", noting)
    return started


@pytest.mark.slow
def test_a_corpus_has_the_same_bytes_under_each_version(tmp_path):
    inputs_in(tmp_path / "in")
    run(tmp_path, "file")
    run(tmp_path, "object", runnable(as_object(DESIGNS["llama 2"])))
    assert {name: manifest_hash(tmp_path / name) for name in ("file", "object")} == PINNED["manifests"]


@pytest.mark.parametrize("given", ["file", "object"])
def test_an_unfinished_run_of_tokenizers_0_23_goes_on(tmp_path, given):
    spec, texts = DESIGNS["llama 2"], ["the fox", "a dog", "some answer"]
    tokenizer = jl.load_tokenizer(
        saved(spec, tmp_path / "llama") if given == "file" else as_object(spec), eos="</s>"
    )
    source = write(tmp_path / "a.jsonl", as_jsonl(texts))
    for name, content in PINNED["unfinished"][given].items():
        write(tmp_path / "out" / name, content.encode("latin-1"))
    assert jl.tokenize(source, tokenizer, tmp_path / "out", shard_size=1).reused == 2
    jl.tokenize(source, tokenizer, tmp_path / "fresh", shard_size=1)
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def test_a_corpus_that_knows_an_object_by_its_saved_text_is_still_its_corpus(tmp_path):
    source = as_object(DESIGNS["llama 2"])
    write(tmp_path / "in/a.txt", "the fox")
    run(tmp_path, "out", source)
    manifest = json.loads((path := tmp_path / "out/manifest.json").read_text())
    manifest["tokenizer"]["digest"] = hashlib.sha256(f"{source.to_str()} 2".encode()).hexdigest()
    path.write_text(json.dumps(manifest))
    assert run(tmp_path, "out", source).reused == 1


@pytest.mark.slow
def test_processes_write_the_bytes_of_threads_and_report_bad_lines(tmp_path, in_processes):
    inputs_in(tmp_path / "in")
    write(tmp_path / "in/f.parquet", as_parquet(sentences(50)))
    write(tmp_path / "in/g.jsonl.gz", gzip.compress(as_jsonl(sentences(900)) + b"{broken\n"))
    with pytest.raises(jl.DataError, match=r"(?s)g\.jsonl\.gz, line 901.*--skip-bad"):
        run(tmp_path, "processes", workers=2)
    with pytest.warns(UserWarning, match="Skipped 1 bad record"):
        assert run(tmp_path, "processes", workers=2, skip_bad=True).reused > 5
        run(tmp_path, "threads", workers=1, skip_bad=True)
    assert contents(tmp_path / "processes") == contents(tmp_path / "threads")
    assert len(in_processes) == 4 and all(process.returncode is not None for process in in_processes)


@pytest.mark.slow
def test_a_worker_process_that_dies_stops_the_run_which_then_goes_on(tmp_path, in_processes, monkeypatch):
    write(tmp_path / "in/a.jsonl", as_jsonl(sentences(3000)))
    save = checkpoints.save

    def killing(*args):
        for process in in_processes:
            os.kill(process.pid, signal.SIGKILL)
        save(*args)

    with (
        monkeypatch.context() as patch,
        pytest.raises(OSError, match=r"worker process was killed.*fewer --workers"),
    ):
        patch.setattr(checkpoints, "save", killing)
        run(tmp_path, "out", workers=2)
    assert run(tmp_path, "out", workers=1).reused >= 1
    run(tmp_path, "fresh", workers=1)
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


@pytest.mark.slow
def test_worker_processes_end_with_a_run_that_is_killed(tmp_path):
    source = write(tmp_path / "a.jsonl", as_jsonl(sentences(2000)))
    before = "from jaxloader.prepare import workers; workers.MOST_THREADS = workers.LARGE_INPUT = 1"
    arguments = (
        "tokenize",
        source,
        "--tokenizer",
        "bytes",
        "--out",
        tmp_path / "out",
        "--shard-size",
        SHARD_SIZE,
    )
    with command(
        *arguments, "--workers", 2, before=before + stall_at_shard(3, tmp_path / "stalled")
    ) as process:
        try:
            wait_for((tmp_path / "stalled").exists)
        finally:
            process.kill()
        process.communicate(timeout=60)  # The workers share its stderr, which ends only when they do.
    assert jl.tokenize(source, "bytes", tmp_path / "out", shard_size=SHARD_SIZE).reused == 2
    jl.tokenize(source, "bytes", tmp_path / "fresh", shard_size=SHARD_SIZE)
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")
