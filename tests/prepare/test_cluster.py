"""`--ray`, on a real Ray cluster on loopback."""

import contextlib
import gzip
import json
import os
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

import jaxloader as jl
from tests.prepare.support import as_jsonl, command, contents, python, sentences, wait_for, write

pytestmark = [pytest.mark.xdist_group("ray"), pytest.mark.slow]  # So that only one cluster is started.

HEAD = """
import sys, ray
context = ray.init(
    "local", _node_ip_address="127.0.0.1", _temp_dir=sys.argv[1], include_dashboard=False,
    num_cpus=2, num_gpus=0, resources={"TPU": 0}, object_store_memory=100 << 20,
)
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
"""


@pytest.fixture(scope="module")
def cluster():
    """The cluster's address, and the environment for a process that uses it."""
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as home:  # A socket's path must be short.
        # Without this file Ray asks the clouds' metadata servers where it is, even with usage stats off.
        write(Path(home, "ray_bootstrap_config.yaml"), "{}")
        environment = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            # Otherwise it swaps 127.0.0.1 for the address from which it would reach a public DNS server.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",  # The head makes one in HOME.
            "RAY_memory_monitor_refresh_ms": "0",
        }
        with python(HEAD, home, env=environment, stdin=subprocess.PIPE, stderr=None) as head:
            address = head.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield address, environment


@pytest.fixture
def source(tmp_path):
    write(tmp_path / "in/big.jsonl.gz", gzip.compress(as_jsonl(sentences(5000, words=30)), mtime=0))
    write(tmp_path / "in/long.txt", " ".join(sentences(6000)))
    for number, text in enumerate(sentences(30)):
        write(tmp_path / f"in/tiny/{number}.txt", text)
    return tmp_path / "in"


def on_cluster(cluster, *args, **settings):
    address, environment = cluster
    process = command("tokenize", *args, "--ray", address, env=environment, **settings)
    return (*process.communicate(), process.returncode)


def test_the_bytes_are_those_of_one_machine_and_warnings_come_back(cluster, source, own_model, tmp_path):
    write(source / "old.jsonl", b'{"text": "caf\xe9"}\n{broken\n')
    arguments = ("in", "--tokenizer", own_model, "--out", "ray", "--shard-size", 300_000)
    _, errors, status = on_cluster(cluster, *arguments, cwd=tmp_path)
    assert status == 1 and "old.jsonl, line 2" in errors and "--skip-bad" in errors
    assert "Traceback" not in errors
    output, errors, status = on_cluster(cluster, *arguments, "--skip-bad", cwd=tmp_path)
    assert status == 0 and "from an earlier run" in output and "1 bad record skipped" in output
    assert "is read as Windows-1252" in errors
    with pytest.warns(UserWarning):
        jl.tokenize(source, own_model, tmp_path / "local", shard_size=300_000, skip_bad=True)
    assert contents(tmp_path / "ray") == contents(tmp_path / "local")


def test_a_cluster_stops_at_max_tokens_where_one_machine_does(cluster, source, tmp_path):
    arguments = ("--tokenizer", "bytes", "--out", tmp_path / "ray", "--max-tokens", "1e5")
    _, errors, status = on_cluster(cluster, source, *arguments)
    assert status == 0, errors
    jl.tokenize(source, "bytes", tmp_path / "local", max_tokens=100_000)
    assert contents(tmp_path / "ray") == contents(tmp_path / "local")


# The first process to encode the marked record, and the first to read past a finished shard, each say who
# they are and hang. Only a reader encodes the contexts of a text file, of 192 characters.
HANGING = """
import os, pathlib, time
class Hanging:
    vocab_size, eos_id, notes = 257, 256, pathlib.Path(__file__).parent
    def encode(self, text):
        is_context = len(text) == 192 and "long one" in text
        role = "encoder" if text == "hang here" else "reader" if is_context else None
        if role and not (self.notes / role).exists() and any(self.notes.glob("ray/*.receipt-*")):
            (self.notes / "draft").write_text(str(os.getpid()))
            (self.notes / "draft").rename(self.notes / role)
            time.sleep(600)
        return list(text.encode())
"""


def test_killed_workers_change_nothing(cluster, tmp_path):
    address, environment = cluster
    texts = [*sentences(5000, words=30), "hang here", *sentences(3000, 1, words=30)]
    source = write(tmp_path / "in/a.jsonl.gz", gzip.compress(as_jsonl(texts))).parent
    write(source / "b.txt.gz", gzip.compress(b"long one " * 40_000))  # Small enough to be in the same part.
    write(tmp_path / "hanging.py", HANGING)
    script = f"""
import jaxloader as jl, hanging, ray
ray.init({address!r})
jl.tokenize({str(source)!r}, hanging.Hanging(), "ray", shard_size=200_000, ray={address!r})
assert ray.is_initialized()
jl.tokenize({str(source)!r}, hanging.Hanging(), "local", shard_size=200_000)
"""
    with python(script, env=environment, cwd=tmp_path, stdout=None, stderr=None) as process:
        try:
            for role in ("encoder", "reader"):
                wait_for(lambda role=role: (tmp_path / role).exists() or process.poll() is not None)
                os.kill(int((tmp_path / role).read_text()), signal.SIGKILL)
            assert process.wait(300) == 0
        finally:
            process.kill()
    assert contents(tmp_path / "ray") == contents(tmp_path / "local")


def test_a_cluster_reads_from_and_writes_to_a_bucket(cluster, s3, source, tmp_path):
    url = f"{s3.url}/on-ray"
    s3.filesystem.put(f"{source}/", f"{url}/in", recursive=True)
    options = ("--storage-options", json.dumps(s3.storage_options), "--workers", 9, "--shard-size", 300_000)
    _, errors, status = on_cluster(
        cluster, f"{url}/in", "--tokenizer", "bytes", "--out", f"{url}/out", *options
    )
    assert status == 0, errors
    s3.filesystem.get(f"{url}/out/", str(tmp_path / "ray"), recursive=True)
    jl.tokenize(source, "bytes", tmp_path / "local", shard_size=300_000)
    assert contents(tmp_path / "ray") == contents(tmp_path / "local")


def test_an_address_where_nothing_answers_fails_at_once(source, tmp_path):
    with contextlib.closing(socket.socket()) as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError, match=r"No Ray cluster answers.*ray start --head"):
            jl.tokenize(source, "bytes", tmp_path / "out", ray=f"127.0.0.1:{unused.getsockname()[1]}")
    with pytest.raises(ValueError, match="HOST:PORT"):
        jl.tokenize(source, "bytes", tmp_path / "out", ray="6379")
