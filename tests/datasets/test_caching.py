import errno
import json
import os
import pickle
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import jax
import numpy as np
import pytest
from tqdm import tqdm

import jaxloader as jl
from jaxloader.datasets import building, caching, stored
from jaxloader.storage.locations import Location
from tests.forked import output_of
from tests.pages import ROOT
from tests.storage.web_server import serving
from tests.text_helpers import PLAIN_CHAT, assistant, small_bpe, text_of, user

pytestmark = pytest.mark.filterwarnings("ignore:Of ")
RECORDS = [
    {"instruction": f"Say {n}.", "output": "é" * (n + 1), "id": f"№{n}", "score": n if n < 9 else n / 4}
    for n in range(30)
]
KINDS = {
    "alpaca": (
        lambda r: r,
        lambda path, **more: jl.AlpacaDataset(path, "bytes", 70, on_overflow="drop", **more),
    ),
    "chat": (
        lambda r: {"messages": [user(r["instruction"]), assistant(r["output"])]},
        lambda path, **more: jl.ChatDataset(path, "bytes", 40, template=PLAIN_CHAT, **more),
    ),
    "pairs": (
        lambda r: {"prompt": r["instruction"], "chosen": r["output"], "rejected": "éé"},
        lambda path, **more: jl.PreferenceDataset(path, "bytes", 70, **more),
    ),
    "examples": (
        lambda r: {"input_ids": [1, 2, 5000 * len(r["output"])], "labels": [1, 2 + (r["score"] == 5), -100]},
        lambda path, **more: jl.ExampleDataset(path, 1, on_overflow="split", **more),
    ),
}


def save(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture
def path(tmp_path):
    return save(tmp_path / "a.jsonl", RECORDS)


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def entries(cache):
    return {file.name: file.stat().st_ino for file in cache.glob("examples-*") if not file.suffix}


def alpaca(records, cache=None, tokenizer="bytes", context_len=128, **options):
    return jl.AlpacaDataset(records, tokenizer, context_len, cache_dir=cache, **options)


def rows(data):
    return [
        leaf.tolist() for leaf in jax.tree.leaves(jl.DataLoader(data, len(data), prefetch=0).host_batch(0))
    ]


def all_that_shows(make):
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always", UserWarning)
        data = pickle.loads(pickle.dumps(make()))
    loaders = [jl.DataLoader(form, len(form), prefetch=0) for form in (data, jl.pack(data))]
    return (
        [
            (rows(loader.data), loader.explain(0), iter(loader).get_state(), loader.data.stats)
            for loader in loaders
        ],
        {name: (column.tolist(), column.dtype) for name, column in data.columns.items()},
        [str(warning.message) for warning in told],
        data.stop_ids,
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_cached_dataset_cannot_be_told_from_an_uncached_one(kind, tmp_path, cache, monkeypatch):
    monkeypatch.setattr(building, "_CHUNK_CHARACTERS", 200)
    shape, make = KINDS[kind]
    records = [{"id": record["id"], "score": record["score"], **shape(record)} for record in RECORDS]
    files = [save(tmp_path / "a.jsonl", [*records[:20], {}]), save(tmp_path / "empty.jsonl", [])]
    files.append(save(tmp_path / "b.jsonl", records[20:]))
    options = {"keep": ["id", "score"], "on_error": "skip"}
    plain = all_that_shows(lambda: make(files, **options))
    assert len(plain[2]) == 2 and "empty" in plain[2][0] and "1 skipped" in plain[2][1]
    assert all_that_shows(lambda: make(files, cache_dir=cache, **options)) == plain
    built = entries(cache)
    assert all_that_shows(lambda: make(files, cache_dir=cache, **options)) == plain
    assert entries(cache) == built and len(built) == 1


def test_whatever_changes_the_result_has_its_own_entry(path, cache):
    changes = [
        {},
        {"context_len": 129},
        {"template": "stanford", "context_len": 300},
        {"context_len": 300},
        {"on_overflow": "drop"},
        {"on_error": "skip"},
        {"keep": ["id"]},
        {"tokenizer": small_bpe()},
        {"tokenizer": small_bpe(added=["Say"])},
    ]
    for options in changes:
        assert rows(alpaca(path, cache, **options)) == rows(alpaca(path, **options))
    assert rows(alpaca(path, cache, pad_id=7)) == rows(alpaca(path, pad_id=7))
    assert len(entries(cache)) == len(changes)


@pytest.mark.parametrize("settled", [False, True])
def test_an_edit_that_keeps_the_size_and_date_is_seen(path, cache, monkeypatch, settled):
    monkeypatch.setattr(caching, "_SETTLED_SECONDS", -1 if settled else 1000)
    before, status = rows(alpaca(path, cache)), path.stat()
    assert len(list(cache.glob("hash-*"))) == settled
    while True:
        path.write_text(path.read_text().replace("Say", "Sky"))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        if not settled or path.stat().st_ctime_ns != status.st_ctime_ns:
            break
    assert before != rows(alpaca(path, cache)) == rows(alpaca(path))


@pytest.mark.parametrize("switch", [os.symlink, os.rename])
def test_another_file_of_the_same_size_and_dates_at_the_same_path_is_seen(
    tmp_path, cache, monkeypatch, switch
):
    # Files that are written within one tick of the file system's clock have the same dates.
    info = Location.info
    monkeypatch.setattr(Location, "info", lambda file: info(file)._replace(version="one tick"))
    monkeypatch.setattr(caching, "_SETTLED_SECONDS", -1)
    for n in (1, 2):
        (tmp_path / f"v{n}").mkdir()
        save(tmp_path / f"v{n}/a.jsonl", [{"input_ids": [n, n]}])
        switch(tmp_path / f"v{n}", tmp_path / "latest")
        assert jl.ExampleDataset(tmp_path / "latest/a.jsonl", 1, cache_dir=cache)[0].labels.tolist() == [n]
        os.rename(tmp_path / "latest", tmp_path / f"old{n}")


def test_a_file_that_is_only_touched_is_not_built_again(path, cache):
    alpaca(path, cache)
    built = entries(cache)
    os.utime(save(path, RECORDS), (0, 0))
    alpaca(path, cache)
    assert entries(cache) == built


def test_an_edit_during_the_build_is_refused_and_not_cached(path, cache, monkeypatch):
    def build(*arguments):
        save(path, RECORDS[1:])
        return building.encode_records(*arguments)

    monkeypatch.setattr(caching, "encode_records", build)
    with pytest.raises(jl.DataError, match="changed while"):
        alpaca(path, cache)
    assert not entries(cache)


def test_records_in_memory_are_known_by_their_content(cache):
    copies = json.loads(json.dumps(RECORDS))
    reused = {}
    for records in (RECORDS, copies, (reused.update(record) or reused for record in copies)):
        assert rows(alpaca(records, cache)) == rows(alpaca(RECORDS))
    assert len(entries(cache)) == 1
    copies[29]["output"] = "è" * 30
    assert rows(alpaca(copies, cache)) == rows(alpaca(copies))
    ids = np.arange(5000)
    for middle in (1, 2):
        ids[2500] = middle
        assert jl.ExampleDataset([{"input_ids": ids}], 5000, cache_dir=cache)[0].inputs[2500] == middle
    assert len(alpaca([], cache)) == 0


class ArrayOnDisk:
    """Pickles as its path, like an array of Zarr or TensorStore."""

    def __init__(self, path):
        self.path = path

    def __array__(self, dtype=None, copy=None):
        return np.load(self.path)


def test_an_array_that_pickles_without_its_values_is_known_by_them(tmp_path, cache):
    records = [{"input_ids": ArrayOnDisk(tmp_path / "ids.npy")}]
    for ids in ([1, 2, 3], [4, 5, 6]):
        np.save(tmp_path / "ids.npy", ids)
        assert jl.ExampleDataset(records, 2, cache_dir=cache)[0].labels.tolist() == ids[1:]


@pytest.mark.slow
def test_equal_pytorch_tensors_share_an_entry(cache, needs):
    torch = needs("torch")
    tensors = [torch.tensor([1, 2, 3]), torch.arange(9)[1:4], torch.tensor([1, 2, 4])]
    for ids in tensors:
        assert jl.ExampleDataset([{"input_ids": ids}], 2, cache_dir=cache)[0].labels[1] == int(ids[2])
    assert len(entries(cache)) == 2


def test_records_at_a_url_are_cached_until_they_change(path, cache):
    with serving(path.parent) as server:
        for records in (RECORDS, RECORDS, RECORDS[::-1]):
            save(path, records)
            assert rows(alpaca(f"{server.url}/a.jsonl", cache)) == rows(alpaca(records))
    assert len(entries(cache)) == 2


@pytest.mark.parametrize("size", [0, 5, 1000, -1])
def test_an_entry_that_was_cut_short_is_built_again(path, cache, size):
    expected = rows(alpaca(path, cache))
    [entry] = (cache / name for name in entries(cache))
    entry.write_bytes(entry.read_bytes()[:size])
    assert rows(alpaca(path, cache)) == expected


def flip_bit(data, at):
    data[at] ^= 1 << at % 8


def zero_bytes(data, at):
    data[at : at + 400] = bytes(len(data[at : at + 400]))


def ids_and_columns(data):
    loaders = [jl.DataLoader(form, len(form), columns=["score", "w"]) for form in (data, jl.pack(data))]
    batches = [[leaf.tolist() for leaf in jax.tree.leaves(loader.host_batch(0))] for loader in loaders]
    return batches, data.stats, data.columns["id"].tolist(), loaders[0].explain(0)


@pytest.mark.parametrize("damage", [flip_bit, zero_bytes])
@pytest.mark.parametrize("size", ["small", "large"])
def test_a_damaged_entry_is_built_again_or_named_and_never_gives_other_rows(cache, monkeypatch, damage, size):
    if size == "large":  # Such an entry is checked only as it is read.
        monkeypatch.setattr(caching, "_SMALL_ENTRY_BYTES", 0)
        monkeypatch.setattr(caching, "BLOCK_BYTES", 64)
        monkeypatch.setattr(stored, "BLOCK_BYTES", 64)
    records = [
        {"input_ids": range(n, 3 * n), "w": [n / 2] * 2 * n, "score": n, "id": f"№{n}"} for n in range(1, 13)
    ]

    def make():
        return jl.ExampleDataset(records, 24, keep=["w", "score", "id"], cache_dir=cache)

    expected, named = ids_and_columns(make()), 0
    [entry] = (cache / name for name in entries(cache))
    intact = entry.read_bytes()
    for at in [*range(0, len(intact), len(intact) // 19), len(intact) - 9, len(intact) - 1]:
        damage(damaged := bytearray(intact), at)
        entry.unlink()
        entry.write_bytes(damaged)
        try:
            found = ids_and_columns(make())
        except jl.DataError as error:
            assert f"{entry} is damaged" in str(error) and "Create the dataset again" in str(error)
            found, named = ids_and_columns(make()), named + 1
        assert found == expected
    assert (named > 0) == (size == "large")


def test_a_large_entry_is_checked_only_where_it_is_read(cache, monkeypatch):
    monkeypatch.setattr(caching, "_SMALL_ENTRY_BYTES", 0)
    records = [{"input_ids": np.full(50_000, n)} for n in range(1, 6)]
    jl.ExampleDataset(records, 50_000, cache_dir=cache)
    [entry] = (cache / name for name in entries(cache))
    content = bytearray(entry.read_bytes())
    flip_bit(content, content.index(np.full(100, 3, "<u2").tobytes()) + 50_000)
    entry.write_bytes(content)
    data = pickle.loads(pickle.dumps(jl.ExampleDataset(records, 50_000, cache_dir=cache)))
    assert data[0].inputs[-2] == 1 and data[4].inputs[-2] == 5
    for read in (lambda: data[2], lambda: jl.concat([data, data])[7], lambda: jl.pack(data)[2]):
        with pytest.raises(jl.DataError, match=f"{entry} is damaged"):
            read()


def test_template_variables_that_look_alike_as_json_have_their_own_entries(cache):
    template = "{{ [v] }}" + PLAIN_CHAT
    values = [
        {1: "a"},
        {"1": "a"},
        {True: "a"},
        {"true": "a"},
        [1],
        (1,),
        1,
        1.0,
        True,
        {1: 2, 3: 4},
        {3: 4, 1: 2},
    ]
    for value in values:
        options = {"template": template, "template_vars": {"v": value}}
        row = jl.ChatDataset(RECORDS[:1], "bytes", 64, cache_dir=cache, **options)[0]
        assert text_of(row).startswith(str([value]))


def test_a_template_function_is_refused_with_advice_that_works(path, cache):
    with pytest.raises(ValueError, match=r"'short' or 'stanford', or .* Jinja text for ChatDataset"):
        alpaca(path, cache, template=lambda record: "Q")
    assert len(alpaca(path, cache, template="stanford", context_len=300)) == len(RECORDS)
    assert len(jl.ChatDataset(path, "bytes", 128, template=PLAIN_CHAT, cache_dir=cache)) == len(RECORDS)


READER = """
import os, sys
import jaxloader as jl

def make(context_len):
    return jl.AlpacaDataset("a.jsonl", "bytes", context_len, cache_dir="cache")

make(128)
for name in os.listdir("cache"):
    os.chmod(f"cache/{name}", 0o444)
os.chmod("cache", 0o555)
os.chmod(".", 0o755)
user = os.getuid()
if user == 0:  # Permissions do not hold for root.
    os.seteuid(65534)
print(len(make(128)), 'rows')
try:
    make(129)
except PermissionError as error:
    print(error)
os.seteuid(user)
os.chmod("cache", 0o755)
"""


@pytest.mark.slow
def test_a_read_only_folder_is_read_and_says_what_to_do_if_it_lacks_the_entry():
    with tempfile.TemporaryDirectory() as folder:  # Other users cannot enter pytest's folders.
        save(Path(folder, "a.jsonl"), RECORDS)
        (script := Path(folder, "reader.py")).write_text(READER)
        output = output_of(folder, script)
    assert "30 rows" in output
    assert "cache is read-only" in output and "Pass a cache_dir that you can write to" in output


def test_an_entry_that_is_deleted_while_in_use_says_what_to_do(path, cache):
    data, expected = alpaca(path, cache), rows(alpaca(path))
    with iter(jl.DataLoader(data, 2, prefetch=0)) as batches:
        next(batches)
        state = batches.get_state()
    copy = pickle.dumps(data)
    shutil.rmtree(cache)
    with pytest.raises(jl.DataError, match=r"cache_dir.*Create the dataset again"):
        rows(pickle.loads(copy))
    with iter(jl.DataLoader(alpaca(path, cache), 2, prefetch=0)) as batches:
        batches.set_state(state)
        assert next(batches).inputs.tolist() == expected[0][2:4]


@pytest.mark.slow
def test_a_hugging_face_dataset_is_known_by_its_content(cache, needs):
    datasets = needs("datasets")
    records = [{key: record[key] for key in ("instruction", "output")} for record in RECORDS]
    table = datasets.Dataset.from_list(records)
    forms = [
        table,
        table.shuffle(seed=0),
        table.shuffle(seed=1),
        table.select(range(5)),
        table.select(range(5, 10)),
        table.shuffle(seed=0).select([3]),
        table.shuffle(seed=0).select([4]),
        table.map(lambda record: {"output": "a"}, new_fingerprint="same"),
        table.map(lambda record: {"output": "b"}, new_fingerprint="same"),
        table.rename_columns({"instruction": "output", "output": "instruction"}),
        table.with_transform(lambda batch: batch | {"output": ["c"] * len(batch["output"])}),
    ]
    for form in forms:
        assert rows(alpaca(form, cache)) == rows(alpaca(list(form)))
    assert len(built := entries(cache)) == len(forms)
    alpaca(datasets.Dataset.from_list(records), cache)
    assert entries(cache) == built


def test_a_full_disk_is_named_and_leaves_nothing(path, cache):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (100, 6000):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(OSError, match=f"{cache}. Make room") as error:
                alpaca(path, cache)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert error.value.errno == errno.EFBIG and sum(file.stat().st_size for file in cache.iterdir()) < 100
    assert rows(alpaca(path, cache)) == rows(alpaca(path))


def test_what_has_no_content_or_is_no_folder_is_refused(path, cache):
    class Bare:
        def encode(self, text):
            return list(text.encode())

    for options in ({"template": lambda record: "Q"}, {"tokenizer": Bare()}):
        with pytest.raises(ValueError, match="cache_dir"):
            alpaca(path, cache, **options)
    for place, error in (
        (True, TypeError),
        ("http://127.0.0.1:1/cache", ValueError),
        (path, NotADirectoryError),
    ):
        with pytest.raises(error, match="cache_dir"):
            alpaca(path, place)


BUILDER = """
import sys
import jaxloader as jl
from jaxloader.datasets import caching

def build(*given, build=caching.encode_records):
    def pause(arrays):
        given[-1](arrays)
        print("building", flush=True)
        input()
    return build(*given[:-1], pause)

caching.encode_records = build
jl.AlpacaDataset(sys.argv[1], "bytes", 128, cache_dir=sys.argv[2])
"""


@pytest.mark.slow
@pytest.mark.parametrize("killed", [False, True])
def test_one_process_builds_while_another_waits_and_takes_over_if_it_dies(path, cache, monkeypatch, killed):
    builds = []
    monkeypatch.setattr(
        caching, "encode_records", lambda *given: builds.append(1) or building.encode_records(*given)
    )
    command, pipes = [sys.executable, "-c", BUILDER, path, cache], {"stdin": -1, "stdout": -1}
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as first, ThreadPoolExecutor(1) as pool:
        try:
            assert first.stdout.readline() == "building\n"
            second = pool.submit(alpaca, path, cache)
            assert not wait([second], 0.3).done and not entries(cache)
            first.kill() if killed else first.communicate("\n")
            assert first.wait() == (-signal.SIGKILL if killed else 0)
        finally:
            first.kill()
    assert len(builds) == killed and rows(second.result()) == rows(alpaca(path))
    assert not list(cache.glob(".*"))


@pytest.mark.slow
def test_building_and_reading_take_no_more_memory_for_ten_times_the_tokens(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(building, "_CHUNK_CHARACTERS", 2**14)

    def peak(length):
        path = save(tmp_path / "a.jsonl", [{"instruction": "Go.", "output": "x" * length}] * 1000)
        tracemalloc.start()
        data = alpaca(path, cache, context_len=16_384, workers=1)
        assert jl.pack(data)[0].loss_mask.any() and data[-1].loss_mask.sum() == length + 1
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(10_000) < peak(1000) + 1000 * 9000 / 4


def test_a_progress_bar_round_a_generator_is_read_only_once(cache):
    for total in (len(RECORDS), None):
        records = tqdm((record for record in RECORDS), total=total, disable=True)
        assert len(jl.AlpacaDataset(records, "bytes", 200, cache_dir=cache / str(total))) == len(RECORDS)


def test_a_generator_may_grow_one_list_from_record_to_record(cache):
    def prefixes():
        ids = [1]
        for token in (2, 3, 4):
            ids.append(token)
            yield {"input_ids": ids}

    rows = jl.ExampleDataset(prefixes(), 3, cache_dir=cache)
    assert [row.labels.tolist() for row in rows] == [[2, -100, -100], [2, 3, -100], [2, 3, 4]]
