"""`workers=` on the fine-tuning datasets."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
import warnings

import jax
import pytest

import jaxloader as jl
from jaxloader.datasets import building
from tests.text_helpers import PLAIN_CHAT, assistant, small_bpe, user

pytestmark = pytest.mark.slow
CHATS = [
    {"messages": [user(f"Say {n}."), assistant("é" * (n % 40)), user("Again."), assistant(f"{n}")], "id": n}
    for n in range(120)
]
INSTRUCTIONS = [{"instruction": f"Say {n}.", "output": f"{n}"} for n in range(60)]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(building, "_TASK_BYTES", 1000)
    monkeypatch.setattr(building, "_CHUNK_CHARACTERS", 300)


@pytest.fixture
def tasks(monkeypatch):
    """Makes any input count as large, and collects what is sent to workers."""
    sent = []

    class Pool(building.ProcessPool):
        def submit(self, function, *args):
            sent.append(future := super().submit(function, *args))
            future.exception()  # So that the workers are ready before the records run out.
            return future

    monkeypatch.setattr(building, "ProcessPool", Pool)
    monkeypatch.setattr(building, "cores", lambda: 2)
    monkeypatch.setattr(building, "thread_limit", lambda: None)
    monkeypatch.setattr(building, "_SECONDS_WORTH_WORKERS", 0)
    return sent


def everything(kind, *args, **options):
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as told:
        data = kind(*args, **options)
    loader = jl.DataLoader(data, len(data), columns=list(data.columns), prefetch=0)
    return (
        [leaf.tolist() for leaf in jax.tree.leaves(loader.host_batch(0))],
        (loader.explain(0), iter(loader).get_state(), data.stats, data.stop_ids),
        [str(warning.message) for warning in told],
    )


def test_chats_from_files_are_the_same_with_any_workers(tmp_path, tasks):
    lines = list(map(json.dumps, CHATS))
    (tmp_path / "a.jsonl").write_text("\n".join([*lines[:70], "{}", "{broken", *lines[70:90]]))
    (tmp_path / "b.jsonl").write_text("\n".join([*lines[90:], '{"id": 1}']))
    arguments = jl.ChatDataset, tmp_path / "*.jsonl", small_bpe(), 80
    options = {"template": PLAIN_CHAT, "learn": "each", "keep": "id", "on_error": "skip"}
    alone = everything(*arguments, **options, workers=1)
    assert "3 skipped" in alone[2][0] and "truncated" in alone[2][0] and not tasks
    for more in ({}, {"workers": 3, "cache_dir": tmp_path / "cache"}):
        assert everything(*arguments, **options, **more) == alone
        assert len(tasks) > 5
        tasks.clear()


@pytest.mark.parametrize("kind", ["pairs", "prompts", "ids"])
def test_each_other_kind_is_the_same_with_workers(kind):
    def reusing_one_list():
        ids = [1]
        for n in range(60):
            ids.append(n * 2000)
            # A lock cannot be pickled, so that record is read in this process.
            yield {"input_ids": ids, "w": [n / 2] * len(ids), "extra": threading.Lock() if n == 30 else 0}

    pairs = [{"prompt": f"{n}?", "chosen": f"{n}", "rejected": f"{n % 50}"} for n in range(60)]
    make = {
        "pairs": lambda **options: jl.PreferenceDataset(pairs, "bytes", 64, **options),
        "prompts": lambda **options: jl.PromptDataset(CHATS, "bytes", 200, template=PLAIN_CHAT, **options),
        "ids": lambda **options: jl.ExampleDataset(
            reusing_one_list(), 9, on_overflow="split", keep="w", **options
        ),
    }[kind]
    assert everything(make, workers=2) == everything(make, workers=1)


def test_a_users_own_code_stays_in_this_process_unless_workers_is_given(tasks):
    class Own:
        eos_id = 0

        def encode(self, text):
            return [os.getpid()]

    def template(record):
        return f"{os.getpid()} "

    for options in ({"tokenizer": "bytes", "template": template}, {"tokenizer": Own()}):
        here, by_default, in_workers = (
            jl.AlpacaDataset(INSTRUCTIONS, context_len=16, workers=workers, **options)[-1].inputs.tolist()
            for workers in (1, None, 2)
        )
        assert here == by_default != in_workers


def test_by_default_this_process_goes_on_if_workers_cannot_start(tasks, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    assert len(jl.AlpacaDataset(INSTRUCTIONS, "bytes", 64)) == 60 and not tasks


def test_the_first_bad_record_is_the_one_that_is_named():
    def records():
        yield from [*INSTRUCTIONS[:41], {"instruction": "No answer."}, *INSTRUCTIONS, {}]
        raise OSError("The connection was lost.")

    with pytest.raises(jl.DataError, match="record 41"):
        jl.AlpacaDataset(records(), "bytes", 64, workers=2)
    with pytest.raises(OSError, match="connection was lost"):
        jl.AlpacaDataset(records(), "bytes", 64, workers=2, on_error="skip")


def test_a_worker_that_dies_is_an_error_and_leaves_no_process(tmp_path):
    def template(record):
        (tmp_path / str(os.getpid())).touch()
        if record.instruction == "Say 50.":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.001)
        return "Q"

    with pytest.raises(ChildProcessError, match=r"killed.*workers=1"):
        jl.AlpacaDataset(INSTRUCTIONS, "bytes", 64, template=template, workers=2)
    pids = [int(file.name) for file in tmp_path.iterdir()]
    assert pids
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_bad_values_of_workers_and_a_template_that_cannot_be_sent_are_refused():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="Pass workers=1"):
        jl.AlpacaDataset(INSTRUCTIONS, "bytes", 64, template=lambda record: lock and "Q", workers=2)
    for workers, error in ((0, ValueError), (1.5, TypeError)):
        with pytest.raises(error, match="workers"):
            jl.AlpacaDataset(INSTRUCTIONS, "bytes", 64, workers=workers)


def test_a_worker_does_not_import_jax():
    modules = "jaxloader.datasets.building, jaxloader.text.chats, jaxloader.text.pairs"
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; assert 'jax' not in sys.modules"], check=True
    )
