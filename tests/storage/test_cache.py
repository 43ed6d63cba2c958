"""`cache_dir`, with and without `cache_limit`."""

import itertools
import os
import pickle
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest

from jaxloader import load_tokens
from jaxloader.storage.remote import files
from tests.storage.samples import IDS, ROWS, rows


def test_the_cache_downloads_each_version_once(server, site, remote, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_REQUEST_BYTES", 30_000)
    server.faults = iter([None, "cut", "short"] * 4)
    first = remote.open(cache_dir=tmp_path / "cache")
    server.always(None)
    server.sent = 0
    assert np.array_equal(rows(remote.open(cache_dir=tmp_path / "cache")), ROWS)
    assert server.sent < 200
    IDS[::-1].tofile(site / "a.bin")
    assert np.array_equal(remote.open(cache_dir=tmp_path / "cache")[:], IDS[::-1])
    assert np.array_equal(first[:], IDS)


def test_a_new_signature_finds_the_cached_copy_and_another_query_does_not(server, tmp_path):
    for query in ("X-Amz-Signature=1&id=7", "X-Amz-Signature=2&id=7", "id=8"):
        load_tokens(f"{server.url}/bucket/a.bin?{query}", cache_dir=tmp_path / "cache")
    assert len(list(tmp_path.glob("cache/*.bin"))) == 2


def test_a_failed_download_leaves_nothing_and_a_cut_copy_is_replaced(server, tmp_path):
    url, cache = f"{server.url}/bucket/a.bin", tmp_path / "cache"
    server.faults = itertools.chain([None], itertools.repeat("cut"))
    with pytest.raises(OSError, match="attempts"):
        load_tokens(url, cache_dir=cache)
    assert {path.suffix for path in cache.iterdir()} <= {".lock"}
    server.always(None)
    load_tokens(url, cache_dir=cache)
    os.truncate(next(cache.glob("*.bin")), 1000)
    assert np.array_equal(load_tokens(url, cache_dir=cache)[:], IDS)


@pytest.mark.slow
def test_processes_that_share_a_cache_download_once(server, tmp_path):
    server.delay = 0.1
    program = (
        "import sys, jaxloader as jl; print(jl.load_tokens(sys.argv[1], cache_dir=sys.argv[2])[:].sum())"
    )
    command = [sys.executable, "-c", program, f"{server.url}/bucket/a.bin", tmp_path / "cache"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    assert [int(process.communicate()[0]) for process in processes] == [IDS.sum()] * 3
    assert server.sent < 1.1 * IDS.nbytes


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_with_a_limit_only_what_is_read_is_fetched_and_only_once(server, remote, tmp_path):
    cache = {"cache_dir": tmp_path / "cache", "cache_limit": 1e6}
    corpus = remote.open(**cache)
    assert np.array_equal(corpus[50_000:50_100], IDS[50_000:50_100])
    assert server.sent < IDS.nbytes / 8
    assert np.array_equal(rows(corpus), ROWS)
    assert np.array_equal(corpus[:], IDS)
    others = [corpus, pickle.loads(pickle.dumps(corpus)), remote.open(**cache)]
    server.requests.clear()
    for each in others:
        assert np.array_equal(each[:], IDS) and np.array_equal(rows(each), ROWS)
    assert not server.requests


def test_a_limited_cache_tells_versions_and_files_apart(server, site, tmp_path):
    for name, ids in (("a.bin", IDS), ("b.bin", IDS[::-1]), ("a.bin", np.roll(IDS, 1))):
        ids.tofile(site / name)
        corpus = load_tokens(f"{server.url}/bucket/{name}", cache_dir=tmp_path / "cache", cache_limit=10**7)
        assert np.array_equal(corpus[:], ids)


def test_what_was_used_longest_ago_makes_room(server, tmp_path):
    corpus = load_tokens(f"{server.url}/bucket/a.bin", cache_dir=tmp_path / "cache", cache_limit=50_000)
    for start in range(10_000, 100_000, 3000):
        assert np.array_equal(corpus[start : start + 3000], IDS[start : start + 3000])
        corpus[:5]
        assert size_of(tmp_path / "cache") <= 50_000
    server.requests.clear()
    assert np.array_equal(corpus[:5], IDS[:5]) and np.array_equal(corpus[-3000:], IDS[-3000:])
    assert not server.requests
    assert np.array_equal(corpus[20_000:20_005], IDS[20_000:20_005]) and len(server.requests) == 1


def test_a_lower_limit_shrinks_the_folder(server, tmp_path):
    for limit in (10**6, 300_000, 5000):
        corpus = load_tokens(f"{server.url}/bucket/a.bin", cache_dir=tmp_path / "cache", cache_limit=limit)
        assert np.array_equal(corpus[:], IDS)
        assert 0 < size_of(tmp_path / "cache") <= limit


def test_any_damage_to_a_limited_cache_only_costs_requests(server, tmp_path):
    corpus = load_tokens(f"{server.url}/bucket/a.bin", cache_dir=tmp_path / "cache", cache_limit=400_000)
    corpus[:]
    (file,), rng = (tmp_path / "cache").iterdir(), np.random.default_rng(0)
    for count in (1, 5, 50, 5000):
        content = np.fromfile(file, np.uint8)
        content[rng.integers(0, len(content), count)] ^= 1
        content[: len(content) - count].tofile(file)
        assert np.array_equal(corpus[:], IDS)


def test_on_a_full_disk_a_limited_cache_warns_and_a_whole_copy_fails(server, tmp_path):
    url, cache = f"{server.url}/bucket/a.bin", tmp_path / "cache"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"in {cache}. Make room"):
            load_tokens(url, cache_dir=cache)
        with pytest.warns(UserWarning, match="cannot store more.*cache_limit") as said:
            corpus = load_tokens(url, cache_dir=cache, cache_limit=10**6)
            read = [corpus[:], corpus[:]]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(said) == 1 and all(np.array_equal(each, IDS) for each in [*read, corpus[:]])


CHURN = """
import sys, numpy as np, jaxloader as jl
corpus = jl.load_tokens(sys.argv[1], cache_dir=sys.argv[2], cache_limit=100_000)
ids = np.fromfile(sys.argv[3], np.uint16)
for number, start in enumerate(np.random.default_rng().integers(0, 80_000, 10**6).tolist()):
    assert np.array_equal(corpus[start : start + 20_000], ids[start : start + 20_000])
    if number == 30:
        print("running", flush=True)
"""


@pytest.mark.slow
def test_processes_share_a_limited_cache_through_sigkill(server, site, tmp_path):
    url, cache = f"{server.url}/bucket/a.bin", tmp_path / "cache"
    command = [sys.executable, "-c", CHURN, url, cache, site / "a.bin"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    try:
        assert [process.stdout.readline() for process in processes] == [b"running\n"] * 3
        corpus = load_tokens(url, cache_dir=cache, cache_limit=100_000)
        for process in processes:
            assert np.array_equal(rows(corpus), ROWS)
            process.kill()
            assert process.wait() == -signal.SIGKILL  # And not a failed assertion.
    finally:
        for process in processes:
            process.kill()
            process.communicate()
    assert np.array_equal(corpus[:], IDS) and size_of(cache) <= 100_000


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"cache_limit": 10**9}, ValueError, "pass cache_dir"),
        ({"cache_dir": "c", "cache_limit": 50}, ValueError, "number of bytes"),
        ({"cache_dir": "c", "cache_limit": "5GB"}, TypeError, "number of bytes"),
        ({"cache_dir": "c", "cache_limit": True}, TypeError, "number of bytes"),
        ({"cache_dir": "s3://bucket/c"}, ValueError, "local folder"),
        ({"cache_dir": __file__}, NotADirectoryError, "is a file"),
    ],
)
def test_a_bad_cache_is_refused_at_once(site, options, error, cause):
    with pytest.raises(error, match=cause):
        load_tokens(site / "a.bin", **options)
