"""Inputs and outputs in SeaweedFS and in an emulator of GCS, and inputs on a web server, all on loopback."""

import functools
import gzip
import http.server
import json
import threading
import uuid

import numpy as np
import pytest

import jaxloader as jl
from jaxloader.storage import locks
from jaxloader.storage.discovery import locate
from jaxloader.storage.remote import urls
from tests.prepare.support import (
    as_jsonl,
    as_parquet,
    byte_ids,
    command,
    contents,
    documents_in,
    sentences,
    stall_at_shard,
    wait_for,
    write,
)

pytestmark = pytest.mark.slow

TEXTS = sentences(200)


@pytest.fixture
def url(s3):
    return f"{s3.url}/{uuid.uuid4().hex}"


@pytest.fixture
def source(tmp_path):
    write(tmp_path / "in/2.jsonl.gz", gzip.compress(as_jsonl(TEXTS[:100]), mtime=0))
    write(tmp_path / "in/10.parquet", as_parquet(TEXTS[100:199]))
    write(tmp_path / "in/sub/last one.txt", TEXTS[199])
    write(tmp_path / "in/.hidden", "not read")
    return tmp_path / "in"


def objects(bucket, url):
    return {path.rpartition("/")[2]: bucket.filesystem.cat_file(path) for path in bucket.filesystem.find(url)}


@pytest.mark.parametrize("pattern", ["", "/", "/**"])
def test_from_bucket_to_bucket_gives_the_bytes_of_a_local_run(bucket, source, tmp_path, pattern, monkeypatch):
    url = bucket.url
    if pattern:  # Large files are read by range, and sent from disk.
        monkeypatch.setattr("jaxloader.prepare.inputs._PREFETCH_BYTES", 0)
        monkeypatch.setattr(urls, "BUFFER_BYTES", 3000)
    bucket.filesystem.put(f"{source}/", f"{url}/in", recursive=True)
    run = functools.partial(
        jl.tokenize, tokenizer="bytes", shard_size=4000, storage_options=bucket.storage_options
    )
    summary = run(f"{url}/in{pattern}", out=f"{url}/out")
    run(source, out=tmp_path / "local")
    assert objects(bucket, f"{url}/out") == contents(tmp_path / "local")
    assert documents_in(tmp_path / "local") == byte_ids(TEXTS)
    assert run(source, out=f"{url}/out/").reused == summary.shards
    assert jl.inspect(summary, storage_options=bucket.storage_options) == jl.inspect(tmp_path / "local")


def test_a_bucket_refuses_a_second_run_and_resumes_after_sigkill(bucket, source, tmp_path, monkeypatch):
    url = bucket.url
    monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 0.5)
    stall = "from jaxloader.storage import locks\nlocks.HEARTBEAT_SECONDS = 0.1"
    stall += stall_at_shard(3, tmp_path / "stalled")
    run = functools.partial(
        jl.tokenize, source, "bytes", shard_size=2000, storage_options=bucket.storage_options
    )
    arguments = ("tokenize", source, "--tokenizer", "bytes", "--out", url, "--shard-size", 2000)
    access = {"env": bucket.environment} if url.startswith("s3") else {}
    arguments += () if access else ("--storage-options", json.dumps(bucket.storage_options))
    with command(*arguments, before=stall, **access) as process:
        try:
            wait_for((tmp_path / "stalled").exists)
            with pytest.raises(OSError, match="Another run is writing"):
                run(url)
        finally:
            process.kill()
    with pytest.raises(jl.DataError, match="finished"):
        jl.load_tokens(url, storage_options=bucket.storage_options)
    assert run(url).reused == 2
    run(tmp_path / "local")
    assert objects(bucket, url) == contents(tmp_path / "local")


def test_of_runs_that_start_together_in_a_bucket_one_gets_the_folder(s3, url, monkeypatch):
    monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 0.5)
    barrier, results = threading.Barrier(4), []

    def compete():
        folder = locate(url, s3.storage_options)
        barrier.wait()
        try:
            with locks.locked(folder):
                results.append("held")
                wait_for(lambda: len(results) == 4)
        except BlockingIOError:
            results.append("refused")

    threads = [threading.Thread(target=compete) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(results) == ["held", "refused", "refused", "refused"]


def test_a_run_that_stood_still_past_its_lease_cannot_finish(s3, url, monkeypatch):
    folder = locate(url, s3.storage_options)
    monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 600)
    with locks.locked(folder) as sleeper:
        monkeypatch.setattr(locks.time, "sleep", lambda _: None)
        with locks.locked(folder), pytest.raises(OSError, match="another run took it over"):
            sleeper.check()


def test_a_bucket_keeps_what_is_not_ours(bucket, source):
    url = bucket.url
    bucket.filesystem.pipe_file(f"{url}/mine.txt", b"mine")
    run = functools.partial(jl.tokenize, source, "bytes", storage_options=bucket.storage_options)
    with pytest.raises(FileExistsError, match=r"it holds mine\.txt"):
        run(url)
    with pytest.raises(NotADirectoryError):
        run(f"{url}/mine.txt")
    run(url, overwrite=True, shard_size=4000)
    run(url, overwrite=True)
    assert len(objects(bucket, url)) == 5 and objects(bucket, url)["mine.txt"] == b"mine"


def test_convert_and_verify_work_in_a_bucket(bucket, source, tmp_path):
    url = bucket.url
    options = {"storage_options": bucket.storage_options}
    jl.tokenize(source, "bytes", tmp_path / "local")
    jl.convert(tmp_path / "local", f"{url}/m", "megatron", **options)
    with pytest.raises(FileExistsError):
        jl.convert(tmp_path / "local", f"{url}/m", "megatron", **options)
    jl.convert(f"{url}/m.bin", f"{url}/corpus", "jaxloader", **options)
    assert jl.verify(f"{url}/corpus", **options).documents == 200
    jl.convert(f"{url}/corpus", tmp_path / "back", "jaxloader", **options)
    assert documents_in(tmp_path / "back") == byte_ids(TEXTS)
    (shard,) = bucket.filesystem.glob(f"{url}/corpus/*.tokens.npy")
    bucket.filesystem.pipe_file(shard, bucket.filesystem.cat_file(shard)[:-1] + b"\x00")
    with pytest.raises(jl.DataError, match=shard.rpartition("/")[2]):
        jl.verify(f"{url}/corpus", **options)


def test_a_large_output_is_sent_in_parts(bucket):
    url = bucket.url
    ids = np.arange(55_000_000, dtype=np.uint16)
    jl.convert(ids, f"{url}/ids.npy", "npy", storage_options=bucket.storage_options)
    result = jl.load_tokens(f"{url}/ids.npy", storage_options=bucket.storage_options)
    assert len(result) == len(ids) and np.array_equal(result[-1000:], ids[-1000:])
    bucket.filesystem.rm_file(f"{url}/ids.npy")


def test_wrong_keys_are_an_error_that_does_not_show_them(s3, url, source):
    options = json.dumps({**s3.storage_options, "key": "WRONGKEY0123", "secret": "wrong-secret-4567"})
    process = command("tokenize", source, "--tokenizer", "bytes", "--out", url, "--storage-options", options)
    _, errors = process.communicate()
    assert process.returncode == 1 and "credentials" in errors
    assert not any(text in errors for text in ("WRONGKEY", "wrong-secret", "Traceback"))


@pytest.fixture
def web(source):
    """Python's own server, which ignores ranges. It drops every third connection half way."""
    requests = iter(range(10**6))

    class Flaky(http.server.SimpleHTTPRequestHandler):
        def copyfile(self, file, output):
            output.write(file.read(100 if next(requests) % 3 == 2 else -1))

        def log_message(self, *_):
            pass

    handler = functools.partial(Flaky, directory=source.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_flaky_web_server_gives_whole_inputs_and_a_signature_is_never_stored(web, tmp_path):
    inputs = [
        f"{web}/in/{name}?signature=s3cr3t-value" for name in ("2.jsonl.gz", "10.parquet", "sub/last one.txt")
    ]
    jl.tokenize(inputs, "bytes", tmp_path / "out")
    assert documents_in(tmp_path / "out") == byte_ids(TEXTS)
    assert b"s3cr3t" not in b"".join(contents(tmp_path / "out").values())
    assert jl.verify(f"{web}/out").documents == 200
    with pytest.raises(FileNotFoundError) as caught:
        jl.tokenize(f"{web}/missing.txt?signature=s3cr3t-value", "bytes", tmp_path / "other")
    assert "missing.txt" in str(caught.value) and "s3cr3t" not in str(caught.value)
    with pytest.raises(ValueError, match="is on a web server"):
        jl.tokenize(inputs, "bytes", f"{web}/new")
