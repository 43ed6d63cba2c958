"""`DataLoader(processes=)`. Each iterator starts interpreters, so a test checks several things with one."""

import dataclasses
import importlib
import os
import subprocess
import sys
import threading
import time
import warnings
from typing import NamedTuple

import jax
import numpy as np
import pytest

import jaxloader as jl
from tests.batches import assert_same, layouts, numbered
from tests.streams.support import one_row_each, tens

pytestmark = pytest.mark.slow


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def assert_they_end(pids):
    deadline = time.monotonic() + 20
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert pids and not any(map(is_running, pids))


def test_batches_state_and_errors_are_those_of_threads():
    class BadRowError(Exception):
        def __init__(self, row, reason):
            super().__init__(f"row {row} {reason}")

    def transform(row, rng):
        if row.inputs[0] == 42:
            raise BadRowError(42, "is bad")
        return row.replace(inputs=row.inputs + rng.integers(99, dtype=np.int32))

    threads = jl.DataLoader(numbered(99), 8, epochs=1, transform=transform, sharding=layouts()["mesh"])
    expected, found = iter(threads), iter(dataclasses.replace(threads, processes=2))
    for step in [*range(13), 2, 3]:
        expected.seek(step), found.seek(step)
        if step != 5:
            assert_same(next(found), next(expected))
        else:
            with pytest.raises(BadRowError, match="row 42 is bad") as caught:
                next(found)
            assert caught.value.__notes__ == ["Raised while loading step 5, index 42."]
            expected.seek(6)
        assert found.get_state() == expected.get_state()


@pytest.mark.parametrize("ending", ["close", "delete"])
def test_the_work_is_done_in_other_processes_which_end_with_the_iterator(ending):
    loader = jl.DataLoader(range(99), 2, processes=1, transform=lambda row, rng: (row, os.getpid()))
    stacks = iter(loader.stacked(3))
    rows, pids = next(stacks)
    assert rows.tolist() == [[0, 1], [2, 3], [4, 5]] and os.getpid() not in np.asarray(pids)
    if ending == "close":
        stacks.close()
    else:
        del stacks
    assert_they_end(set(pids.ravel().tolist()))


def test_a_worker_that_dies_gives_an_error_and_skips_no_step(tmp_path):
    (fuse := tmp_path / "fuse").touch()

    def transform(row, rng):
        if row == 3 and fuse.exists():
            fuse.unlink()
            os._exit(7)
        return row

    batches = iter(jl.DataLoader(range(8), 1, epochs=1, processes=1, transform=transform))
    seen = []
    with pytest.raises(ChildProcessError, match=r"(?s)status 7.*No step was skipped"):
        for batch in batches:
            seen += batch.tolist()
    assert batches.step == len(seen) <= 3
    assert seen + [int(batch[0]) for batch in batches] == list(range(8))


def test_a_stream_is_built_here_and_transformed_in_the_workers(tmp_path):
    (fuse := tmp_path / "fuse").touch()
    parent, lock = os.getpid(), threading.Lock()  # With the lock, the stream cannot be pickled.

    def transform(row, rng):
        if row.inputs[0] == 9 and os.getpid() != parent and fuse.exists():
            fuse.unlink()
            os._exit(7)
        if row.inputs[0] == 21:
            raise KeyError("bad row")
        return row.replace(inputs=row.inputs + rng.integers(99, dtype=np.int32))

    data = jl.stream(
        lambda chunk: tens(chunk) if chunk < 3 else None, lambda records: lock and one_row_each(records)
    )
    threads = jl.DataLoader(data, 4, epochs=1, transform=transform)
    batches, found, errors = iter(dataclasses.replace(threads, processes=1)), [], []
    while len(errors) < 3:
        try:
            found.append(next(batches))
        except (ChildProcessError, KeyError, StopIteration) as error:
            errors.append(error)
    assert all(map(isinstance, errors, [ChildProcessError, KeyError, StopIteration]))
    assert_same(found, [threads.host_batch(step) for step in (0, 1, 2, 3, 4, 6, 7)])


def test_pytrees_that_workers_cannot_import_are_collated_as_without_them_or_refused():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Tagged:
        value: int
        tag: int = dataclasses.field(default=3, metadata={"static": True})

    class Box:
        def __init__(self, value):
            self.value = value

    jax.tree_util.register_pytree_node(Box, lambda box: ([box.value], None), lambda _, values: Box(*values))

    class Named(NamedTuple):
        value: int

    def transform(row, rng):
        return (Tagged(Box(row).value), Named(row)) if row < 2 else Box(row)

    batches = iter(jl.DataLoader(range(9), 2, processes=1, transform=transform))
    tagged, named = next(batches)
    assert tagged.value.tolist() == named.value.tolist() == [0, 1]
    assert type(tagged.tag) is int and tagged.tag == 3
    with pytest.raises(TypeError, match=r"Box cannot be flattened in a worker.*module that you import"):
        next(batches)


@pytest.mark.parametrize("reads", ["a dataset", "a stream"])
def test_an_imported_pytree_must_be_registered_where_workers_see_it(tmp_path, monkeypatch, reads):
    definition = (
        "import dataclasses, jax\n@dataclasses.dataclass\nclass Row:\n    value: int\n    tag: int = 3\n"
    )
    (tmp_path / "plain_rows.py").write_text(definition)
    (tmp_path / "registered_rows.py").write_text(
        definition + "jax.tree_util.register_dataclass(Row, ['value'], ['tag'])\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("plain_rows", "registered_rows"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    plain, registered = map(importlib.import_module, ("plain_rows", "registered_rows"))

    data = range(99) if reads == "a dataset" else jl.stream(tens, one_row_each)
    loader = jl.DataLoader(
        data, 2, processes=1, prefetch=1, transform=lambda row, rng: (registered.Row(1), plain.Row(1))
    )
    batches = iter(loader)
    static, stacked = (row.tag for row in next(batches))
    assert type(static) is int and stacked.tolist() == [3, 3]

    jax.tree_util.register_dataclass(plain.Row, ["value"], ["tag"])
    batches.seek(10)
    with pytest.raises(TypeError, match=r"plain_rows\.Row is a registered pytree in this process, but not"):
        next(batches)
    assert batches.step == 10


def test_a_flax_pytree_is_refused_only_if_it_would_lose_its_fields_in_a_worker(needs):
    struct = needs("flax.struct")

    @struct.dataclass
    class Decorated:
        value: int
        tag: int = struct.field(pytree_node=False, default=3)

    batch = next(iter(jl.DataLoader(range(9), 2, processes=1, transform=lambda row, rng: Decorated(row))))
    assert batch.value.tolist() == [0, 1] and type(batch.tag) is int

    class Row(struct.PyTreeNode):
        value: int = 0

    batches = iter(jl.DataLoader(range(9), 2, processes=1, transform=lambda row, rng: Row(row)))
    with pytest.raises(TypeError, match="Row would lose its fields"):
        next(batches)


def test_classes_that_come_back_from_a_worker_keep_their_methods_and_attributes():
    @dataclasses.dataclass
    class Row:
        value: int

        def scaled(self):
            return self.value * scale

    class BadRowError(Exception):
        seen = 0

    def transform(row, rng):
        if row == 2:
            raise BadRowError
        return Row(row)

    scale = 1
    batches = iter(jl.DataLoader(range(9), 1, processes=1, prefetch=0, transform=transform))
    next(batches)
    scale, BadRowError.seen = 10, 5
    assert next(batches).scaled().tolist() == [10]
    with pytest.raises(BadRowError):
        next(batches)
    assert BadRowError.seen == 5


def test_a_batch_that_cannot_be_pickled_is_explained_and_skips_no_step():
    batches = iter(jl.DataLoader(range(9), 2, processes=1, transform=lambda row, rng: threading.Lock()))
    with pytest.raises(TypeError, match="the batches must survive pickling"):
        next(batches)
    assert batches.step == 0


def test_data_that_cannot_be_pickled_is_named_and_skips_no_step():
    lock = threading.Lock()
    batches = iter(jl.DataLoader(range(9), 2, processes=1, transform=lambda row, rng: lock and row))
    with pytest.raises(TypeError, match=r"cannot be pickled.*workers="):
        next(batches)
    assert batches.step == 0


def test_a_script_needs_no_main_guard_and_may_exit_while_a_worker_is_busy(tmp_path):
    (script := tmp_path / "train.py").write_text("""
import dataclasses, os, time, jax, jaxloader as jl
print("started", int(jax.numpy.ones(2).sum()))

@dataclasses.dataclass
class Row:
    pid: int

def transform(n, rng):
    if n >= 500:
        open(__file__ + ".busy", "w").close()
        time.sleep(999)
    return Row(os.getpid())

batches = iter(jl.DataLoader(range(999), 1, processes=1, transform=transform))
batch = next(batches)
batches.seek(500)
batches.start_prefetch()
while not os.path.exists(__file__ + ".busy"):
    time.sleep(0.01)
print(type(batch) is Row, batch.pid[0])
""")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=90, check=True)
    *words, pid = done.stdout.split()
    assert words == ["started", "2", "True"]
    assert_they_end([int(pid)])


def test_a_workers_warning_that_filters_make_an_error_is_not_blamed_on_pickling():
    def transform(sample, rng):
        if sample == 0:  # A worker gives each warning once, and may be sent step 1 first.
            warnings.warn("an odd sample", stacklevel=1)
        return sample

    with (
        warnings.catch_warnings(),
        iter(jl.DataLoader(range(8), 4, transform=transform, processes=1)) as batches,
    ):
        warnings.filterwarnings("error", "an odd sample")
        with pytest.raises(UserWarning, match="an odd sample") as raised:
            next(batches)
    assert "pickling" not in "".join(getattr(raised.value, "__notes__", []))
