"""Reading and writing on a real FUSE mount, which behaves like a mounted bucket."""

import errno
import io
import json
import os
import pickle
import threading
import uuid
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from bench.fuse import MountError, mounted

import jaxloader as jl
from jaxloader.corpus.corpus import store_of
from jaxloader.storage import mounts
from tests.corpus.writers import FORMATS, write
from tests.storage.samples import ENDS, IDS, ROWS, assert_same, rows


@pytest.fixture(scope="module")
def fuse(tmp_path_factory, unavailable):
    root = tmp_path_factory.mktemp("fuse")
    (root / "bucket").mkdir()
    try:
        with mounted(root / "bucket", root / "mount") as controls:
            yield root, controls
    except MountError as error:
        unavailable(f"needs a FUSE mount, with mfusepy and libfuse 3: {error}")


@pytest.fixture
def mount(fuse):
    """An empty folder, as `path` on the mount and as `bucket` behind it."""
    (root, controls), name = fuse, uuid.uuid4().hex
    (root / "bucket" / name).mkdir()
    controls.delay = controls.failing = controls.busiest = 0
    return SimpleNamespace(path=root / "mount" / name, bucket=root / "bucket" / name, controls=controls)


@pytest.mark.parametrize("kind", FORMATS)
def test_every_format_is_read_from_a_mount_without_a_map(mount, kind):
    path = write(kind, mount.bucket / "a", IDS, ENDS)
    corpus = jl.load_tokens(mount.path / path.name)
    for each in (corpus, pickle.loads(pickle.dumps(corpus))):
        assert_same(each, jl.load_tokens(path))
        assert str(mount.path) not in Path("/proc/self/maps").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 20])
def test_the_rows_of_a_shuffled_batch_are_read_concurrently(mount, shards):
    ids = np.tile(IDS, 20)
    for number, part in enumerate(np.split(ids, shards)):
        np.save(mount.bucket / f"{number}.npy", part)
    remote, local = (
        jl.DataLoader(jl.TokenDataset(jl.load_tokens(folder), 64), 32, shuffle=True)
        for folder in (mount.path, mount.bucket)
    )
    mount.controls.delay, mount.controls.busiest = 0.1, 0
    assert np.array_equal(remote.batch(0).inputs, local.batch(0).inputs)
    assert mount.controls.busiest >= 8


@pytest.mark.slow
def test_rows_are_read_concurrently_from_a_mount_that_drops_its_cache_at_each_open(fuse, tmp_path):
    (bucket := tmp_path / "bucket").mkdir()
    np.save(bucket / "a.npy", ids := np.tile(IDS, 20))
    starts = np.arange(32) * 50_000
    with mounted(bucket, tmp_path / "mount", keep_cache=False) as controls:
        store = store_of(jl.load_tokens(tmp_path / "mount/a.npy"))
        controls.delay = 0.2
        assert np.array_equal(store.windows(starts, 9), ids[starts[:, None] + np.arange(9)])
        assert controls.busiest >= 28


@pytest.fixture
def unfinished_call():
    """A call to `run_in_threads` of which one task goes on until the returned event is set."""
    started, release = threading.Event(), threading.Event()
    tasks = [lambda: None, lambda: started.set() or release.wait(60)]
    (caller := threading.Thread(target=mounts.run_in_threads, args=[tasks])).start()
    assert started.wait(60)
    yield release
    release.set()
    caller.join(60)


def test_a_call_that_needs_every_thread_opens_nothing_amid_another_calls_reads(unfinished_call, monkeypatch):
    monkeypatch.setattr(mounts, "_PATIENCE", 60)
    seen = []
    tasks = [lambda: seen.append(unfinished_call.is_set())]
    mounts.run_in_threads(tasks * 2)  # There are threads for these.
    threading.Timer(0.1, unfinished_call.set).start()
    mounts.run_in_threads(tasks * mounts.READ_THREADS)
    assert seen == [False] * 2 + [True] * mounts.READ_THREADS


def test_a_read_that_hangs_does_not_stop_other_calls(unfinished_call, monkeypatch):
    monkeypatch.setattr(mounts, "_PATIENCE", 0.01)
    (
        caller := threading.Thread(target=mounts.run_in_threads, args=[[lambda: None] * mounts.READ_THREADS])
    ).start()
    caller.join(30)
    assert not caller.is_alive()


def test_other_threads_run_while_a_read_waits(mount):
    IDS.tofile(mount.bucket / "a.bin")
    corpus = jl.load_tokens(mount.path / "a.bin", "uint16")
    data, reads = jl.TokenDataset(corpus, 64), mount.controls.reads
    mount.controls.delay = 0.2
    (reader := threading.Thread(target=data.__getitem__, args=[50_000])).start()
    turns = 0
    while reader.is_alive():  # A page fault would hold the GIL from the start of the read to its end.
        turns += mount.controls.reads > reads
        reader.join(0.001)
    assert turns > 5


@pytest.mark.parametrize("given", ["path", "memmap"])
def test_an_io_error_is_an_os_error_that_names_the_file_and_passes(mount, given):
    IDS.tofile(mount.bucket / "a.bin")
    path = mount.path / "a.bin"
    data = jl.TokenDataset(
        jl.load_tokens(path, "uint16") if given == "path" else np.memmap(path, "u2", "r"), 64
    )
    loader = jl.DataLoader(data, 32, shuffle=True)
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    mount.controls.failing = 1
    with pytest.raises(OSError, match=r"a\.bin") as caught:
        loader.batch(0)
    assert caught.value.errno == errno.EIO
    mount.controls.failing = 0
    expected = jl.DataLoader(jl.TokenDataset(IDS, 64), 32, shuffle=True).batch(0)
    assert np.array_equal(loader.batch(0).inputs, expected.inputs)


def test_a_file_that_changes_on_a_mount_is_refused(mount):
    IDS.tofile(mount.bucket / "a.bin")
    corpus = jl.load_tokens(mount.path / "a.bin")
    assert np.array_equal(rows(corpus), ROWS)
    os.truncate(mount.path / "a.bin", 1000)
    with pytest.raises(jl.DataError, match=r"a\.bin changed"):
        rows(corpus)


def test_tokenize_and_convert_write_to_a_mount(mount, tmp_path):
    source = tmp_path / "a.jsonl"
    source.write_text("".join(json.dumps({"text": f"text number {n}"}) + "\n" for n in range(200)))
    for out in (mount.path, tmp_path / "local"):
        jl.tokenize(source, "bytes", out / "corpus", shard_size=1000, workers=1)
        for kind in ("megatron", "datatrove"):
            jl.convert(out / "corpus", out / kind, kind)
    written, expected = (
        {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        for folder in (mount.bucket, tmp_path / "local")
    )
    assert written == expected and jl.verify(mount.path / "corpus").documents == 200


def test_caches_work_on_a_mount(mount, server):
    corpus = jl.load_tokens(f"{server.url}/bucket/a.bin", cache_dir=mount.path / "copies")
    assert np.array_equal(rows(corpus), ROWS)
    records = [{"input_ids": list(range(1, length))} for length in range(3, 40)]
    expected = [row.inputs.tolist() for row in jl.ExampleDataset(records, 64)]
    for _ in range(2):
        cached = jl.ExampleDataset(records, 64, cache_dir=mount.path / "examples")
        assert [row.inputs.tolist() for row in cached] == expected
    assert str(mount.path) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize(
    ("kind", "network"),
    [
        *((kind, True) for kind in ("fuse.gcsfuse", "fuse.drive", "fuse", "nfs4", "lustre", "cifs")),
        *((kind, False) for kind in ("ext4", "overlay", "tmpfs", "btrfs", "fuse.fuse-overlayfs", "fusectl")),
    ],
)
def test_a_network_mount_is_told_by_its_type(tmp_path, monkeypatch, kind, network):
    device = tmp_path.stat().st_dev
    table = f"9 1 {os.major(device)}:{os.minor(device)} / /my\\040data rw shared:1 - {kind} source rw\n"
    monkeypatch.setattr(mounts, "open", lambda *_, **__: io.StringIO(table), raising=False)
    monkeypatch.setattr(mounts, "_type_of_device", mounts._type_of_device.__wrapped__)
    assert mounts.is_network(f"{tmp_path}/not/yet/there") == network
