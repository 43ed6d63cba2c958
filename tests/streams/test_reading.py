"""Streams from servers and from many files, what they read, and real tokenizers."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest

import jaxloader as jl
from tests.storage.conftest import botocore_session, bucket, gcs, no_proxy, remote, server, site  # noqa: F401
from tests.streams.support import drawn, numbered, numbers, one_row_each, write, write_files
from tests.tokenizer_specs import WORDS, gpt2_like, saved

# ruff: noqa: F811

SUFFIXES = [".jsonl", ".parquet", ".jsonl.gz"]


def rows(inputs, storage_options=None):
    data = jl.stream(inputs, one_row_each, buffer=2**20, storage_options=storage_options)
    return drawn(jl.DataLoader(data, 64, shuffle=True, epochs=1))


def write_one_of_each(folder):
    return [write(folder / f"{n}{end}", numbered(100 * n, 100 * n + 100)) for n, end in enumerate(SUFFIXES)]


def test_a_server_gives_the_rows_that_a_disk_gives(site, remote):
    files = write_one_of_each(site)
    assert rows([f"{remote.url}/{file.name}" for file in files], remote.storage_options) == rows(files)


@pytest.mark.slow
def test_a_folder_on_the_hub_gives_the_rows_that_a_disk_gives(site, server):
    (site / "a.bin").unlink()
    files = write_one_of_each(site)
    assert rows("hf://datasets/org/bucket", {"endpoint": server.url, "token": False}) == rows(files)


@pytest.mark.slow
def test_a_folder_in_a_bucket_gives_the_rows_that_a_disk_gives(tmp_path, bucket):
    files = write_one_of_each(tmp_path)
    for file in files:
        bucket.filesystem.pipe_file(f"{bucket.url}/{file.name}", file.read_bytes())
    assert rows(bucket.url, bucket.storage_options) == rows(files)


def test_a_server_that_fails_now_and_then_changes_nothing(site, server):
    files = write_one_of_each(site)
    server.faults = itertools.cycle([None, 503, None, None, "cut", None, None])
    assert rows([f"{server.url}/bucket/{file.name}" for file in files]) == rows(files)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_a_first_batch_and_a_restore_fetch_only_a_small_part_of_a_file(site, server, suffix):
    records = [{"n": n, "text": f"{n:09}" * 100} for n in range(5_000)]
    size = write(site / f"a{suffix}", records, row_group_size=20).stat().st_size

    def batches(inputs):
        return iter(jl.DataLoader(jl.stream(inputs, one_row_each, buffer=2**17), 4, shuffle=True, prefetch=0))

    remote_batches, local = batches(f"{server.url}/bucket/a{suffix}"), batches(site / f"a{suffix}")
    assert numbers([next(remote_batches)]) == numbers([next(local)])
    assert server.sent < size / 5
    local.seek(1_000)
    server.sent = 0
    remote_batches.set_state(local.get_state())
    assert numbers([next(remote_batches)]) == numbers([next(local)])
    assert server.sent < size / 5


def test_remote_ranges_are_fetched_side_by_side(site, server):
    write(site / "a.jsonl", numbered(0, 2_000))
    data = jl.stream(f"{server.url}/bucket/a.jsonl", one_row_each, buffer=2**20)
    server.delay = 0.05
    jl.DataLoader(data, 4, shuffle=True)
    assert server.busiest >= 4


@pytest.mark.slow
def test_the_footers_of_many_parquet_files_are_fetched_side_by_side_and_change_no_order(site, server):
    (site / "a.bin").unlink()
    for number in range(60):
        write(site / f"{number}.parquet", numbered(100 * number, 100 * number + 100), row_group_size=50)

    def first_rows(inputs, storage_options=None):
        data = jl.stream(inputs, one_row_each, buffer=2**16, storage_options=storage_options)
        return numbers([jl.DataLoader(data, 16, shuffle=True).host_batch(0)])

    server.delay = 0.1
    assert first_rows("hf://datasets/org/bucket", {"endpoint": server.url, "token": False}) == first_rows(
        site
    )
    assert server.busiest > 8


@pytest.mark.slow
def test_listing_a_folder_on_the_hub_fetches_none_of_its_files(site, server):
    (site / "a.bin").unlink()
    write_files(site, files=200, each=1)
    jl.stream(
        "hf://datasets/org/bucket", one_row_each, storage_options={"endpoint": server.url, "token": False}
    )
    assert len(server.requests) < 10 and not any("/resolve/" in path for path in server.requests)


@pytest.mark.slow
def test_a_program_may_end_while_a_chunk_is_being_read(tmp_path):
    """A daemon thread that is stopped inside Arrow would abort the process."""
    write(tmp_path / "a.parquet", numbered(0, 20_000), row_group_size=2_000)
    (tmp_path / "program.py").write_text(
        "import jaxloader as jl\n"
        "data = jl.stream(['a.parquet'] * 500, lambda records: jl.TokenDataset([1, 2], 1))\n"
        "batches = iter(jl.DataLoader(data, 1, shuffle=True))\n"
        "print(len([next(batches) for _ in range(3)]))\n"
    )
    ended = subprocess.run([sys.executable, "program.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (0, "3\n"), ended.stderr


def test_a_file_that_is_wrongly_named_as_parquet_is_read_by_its_content(tmp_path):
    path = write(tmp_path / "a.jsonl", numbered(0, 100))
    assert rows(path) == rows(path.rename(tmp_path / "a.parquet"))


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz"])
def test_opening_ten_thousand_files_costs_only_their_listing(tmp_path, suffix):
    first = write(tmp_path / f"0{suffix}", numbered(0, 100))
    for number in range(1, 10_000):
        os.link(first, tmp_path / f"{number}{suffix}")
    opened = set()
    recording = [True]
    sys.addaudithook(lambda event, args: recording and event == "open" and opened.add(str(args[0])))
    try:
        data = jl.stream(tmp_path, one_row_each, buffer=2**16)
        assert not any(path.endswith(suffix) for path in opened)
        jl.DataLoader(data, 8, shuffle=True).host_batch(0)
    finally:
        recording.clear()
    assert 8 <= sum(path.endswith(suffix) for path in opened) < 30


def test_an_empty_file_is_named_in_a_warning(tmp_path):
    (write_files(tmp_path, files=1, each=5) / "empty.jsonl").touch()
    with pytest.warns(UserWarning, match="empty.jsonl"):
        assert sorted(rows(tmp_path)) == list(range(5))


def test_text_is_tokenized_as_the_tokenizers_library_does_it(tmp_path, needs):
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(WORDS, rng.integers(1, 60))) for _ in range(300)]
    path = write(tmp_path / "a.parquet", [{"text": text} for text in texts])
    tokenizer = jl.load_tokenizer(saved(gpt2_like(), tmp_path), eos="<|endoftext|>")
    library = needs("tokenizers").Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    library = library.compile() if hasattr(library, "compile") else library

    def build(records):
        return jl.ExampleDataset(jl.tokenize(records, tokenizer), 400)

    [batch] = jl.DataLoader(jl.stream(path, build, buffer=2**14), 300, shuffle=True, epochs=1)
    found = [[int(x[0]), *y[y >= 0].tolist()] for x, y in zip(*map(np.asarray, batch), strict=True)]
    expected = [
        [*each.ids, tokenizer.eos_id] for each in library.encode_batch(texts, add_special_tokens=False)
    ]
    assert sorted(found) == sorted(expected) != found
