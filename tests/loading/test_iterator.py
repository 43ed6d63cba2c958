import gc
import itertools
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import jaxloader as jl
from jaxloader.devices.placement import Placer
from jaxloader.loading import iterator, prefetch
from tests.batches import firsts, numbered

threading_modes = pytest.mark.parametrize("options", [{"prefetch": 0}, {}, {"workers": 4}], ids=str)


class Calls:
    """A dataset of its own indices that calls `hook` on each."""

    def __init__(self, hook, length=1000):
        self.hook, self.length = hook, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.hook(index)
        return index


def failing_at(bad, error):
    def hook(index):
        if index == bad:
            raise error

    return hook


@pytest.fixture
def new_threads():
    """Returns the threads that have started since. By default it leaves out compilers, which come and go."""
    before = set(threading.enumerate())

    def started(ignoring="jaxloader compiler"):
        return {thread for thread in set(threading.enumerate()) - before if thread.name != ignoring}

    return started


def assert_they_end(threads):
    assert threads
    for thread in threads:
        thread.join(20)
        assert not thread.is_alive()


@threading_modes
@pytest.mark.parametrize("where", ["dataset", "transform", "collate"])
@pytest.mark.parametrize(("raised", "seen"), [(KeyError, KeyError), (StopIteration, RuntimeError)])
def test_an_error_fails_its_own_step_alone(options, where, raised, seen):
    hook = failing_at(5, raised)
    part = {
        "dataset": {"data": Calls(hook)},
        "transform": {"transform": lambda row, rng: hook(row) or row},
        "collate": {"collate": lambda rows: hook(rows[1]) or np.array(rows)},
    }[where]
    batches = iter(jl.DataLoader(**{"data": range(99), "batch_size": 2} | part | options))
    assert [next(batches).tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    with pytest.raises(seen) as caught:
        next(batches)
    assert caught.value.__notes__ == [
        f"Raised while loading step 2, {'indices 4, 5' if where == 'collate' else 'index 5'}."
    ]
    assert batches.step == batches.get_state()["step"] == 3 and next(batches).tolist() == [6, 7]


@threading_modes
def test_a_bad_id_fails_its_own_step_and_not_its_block(options):
    tokens = np.arange(2001)
    tokens[4 * 83 + 2] = -1
    batches = iter(jl.DataLoader(jl.TokenDataset(tokens, 4, 4), 4, **options))
    for step in range(100):
        if step == 20:
            with pytest.raises(jl.DataError, match="Id -1") as caught:
                next(batches)
            assert caught.value.__notes__ == ["Raised while loading step 20, index 83."]
        else:
            assert firsts(next(batches))[0] == 16 * step


def test_an_error_in_a_mixture_names_its_source():
    mixture = jl.mix({"good": range(9), "bad": Calls(failing_at(1, OSError))}, {"good": 1, "bad": 1})
    with pytest.raises(OSError, match="step 0, index 1 of source 'bad'"):
        jl.DataLoader(mixture, 8).batch(0)


def test_a_failed_batched_read_is_traced_to_its_index():
    class Batched(Calls):
        def __getitems__(self, indices):
            return [self[index] for index in indices]

    with pytest.raises(OSError, match="step 1, index 6"):
        jl.DataLoader(Batched(failing_at(6, OSError)), 4).batch(1)


@threading_modes
def test_ctrl_c_during_a_wait_loses_and_repeats_nothing(options):
    waiting, interrupted = threading.Event(), threading.Event()

    def hook(index):
        if index == 3 and not interrupted.is_set():
            waiting.wait(20)
            os.kill(os.getpid(), signal.SIGINT)
            interrupted.wait(20)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    batches = iter(jl.DataLoader(Calls(hook, 8), 1, epochs=1, **options))
    seen = [int(next(batches)[0]) for _ in range(3)]
    with pytest.raises(KeyboardInterrupt):
        waiting.set()
        next(batches)
    interrupted.set()
    signal.signal(signal.SIGINT, previous)
    assert batches.step == 3 and seen + [int(batch[0]) for batch in batches] == list(range(8))


@pytest.mark.slow
@pytest.mark.parametrize("ahead", [0, 4])
def test_an_interrupt_at_any_line_of_next_loses_and_repeats_nothing(ahead):
    loader, files = (
        jl.DataLoader(numbered(6), 1, epochs=1, prefetch=ahead),
        {iterator.__file__, prefetch.__file__},
    )
    for countdown in itertools.count():
        lines, interrupts, seen = itertools.count(), 0, []

        def trace(frame, event, _, lines=lines, countdown=countdown):
            if frame.f_code.co_filename not in files or frame.f_code.co_name in ("__del__", "_stop"):
                return None
            if event == "line" and next(lines) == countdown:
                raise KeyboardInterrupt
            return trace

        batches = iter(loader)
        while len(seen) < 6:
            sys.settrace(trace)
            try:
                seen.append(next(batches))
            except KeyboardInterrupt:
                interrupts += 1
            finally:
                sys.settrace(None)
            assert batches.step == len(seen)
        assert [firsts(batch)[0] for batch in seen] == list(range(6))
        if not interrupts:
            break
    assert countdown > 50


@threading_modes
def test_an_interrupt_raised_by_the_dataset_does_not_use_up_its_step(options):
    once = iter([KeyboardInterrupt])

    def hook(index):
        if index == 0 and (error := next(once, None)):
            raise error

    batches = iter(jl.DataLoader(Calls(hook), 2, **options))
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert next(batches).tolist() == [0, 1]


def test_prefetch_zero_starts_no_thread(new_threads):
    batches = iter(jl.DataLoader(numbered(9), 2, prefetch=0, workers=4))
    batches.start_prefetch()
    next(batches)
    assert not new_threads(ignoring=None)


def test_prefetch_reads_as_far_ahead_as_it_may_and_no_further():
    read, reached = [], threading.Event()
    batches = iter(
        jl.DataLoader(Calls(lambda i: read.append(i) or (i == 5 and reached.set())), 1, prefetch=5)
    )
    next(batches)
    assert reached.wait(20)
    time.sleep(0.1)
    assert read == list(range(6))


def test_workers_fetch_and_collate_side_by_side_in_order():
    together, fetcher = threading.Barrier(4, timeout=20), {}

    def hook(index):
        fetcher[index] = threading.get_ident()
        together.wait()

    def collate(samples):
        assert fetcher[samples[0]] == threading.get_ident()
        return samples

    assert list(jl.DataLoader(Calls(hook, 12), 1, epochs=1, workers=4, collate=collate)) == [
        [n] for n in range(12)
    ]


@pytest.mark.parametrize("bad", [None, 0, 3])
def test_a_dropped_iterator_leaves_no_threads_even_after_an_error(new_threads, bad):
    gc.disable()
    try:
        batches = iter(jl.DataLoader(Calls(failing_at(bad, KeyError)), 1, workers=3))
        try:  # noqa: SIM105 - `suppress` would keep the error, and so the iterator.
            next(batches)
        except KeyError:
            pass
        threads = new_threads()
        del batches
        assert_they_end(threads)
    finally:
        gc.enable()


def test_closing_or_running_out_ends_the_threads(new_threads):
    with iter(jl.DataLoader(numbered(99), 2, workers=2)) as closed:
        next(closed)
        finished = iter(jl.DataLoader(numbered(4), 2, epochs=1))
        next(finished)
        threads = new_threads()
    list(finished)
    assert_they_end(threads)
    with pytest.raises(ValueError, match="closed"):
        next(closed)


@pytest.mark.slow
def test_live_iterators_neither_hold_up_exit_nor_crash_it():
    program = """
import atexit
atexit.register(lambda: print([len(next(compiling).inputs) for _ in range(300)][-1]))
import threading, numpy as np, jaxloader as jl

class Stuck(list):
    def __getitem__(self, index):
        return threading.Event().wait() if index else 0

stuck = iter(jl.DataLoader(Stuck(range(9)), 1, workers=2))
next(stuck)
compiling = iter(jl.DataLoader(jl.TokenDataset(np.arange(9999), 64), 8))
next(compiling)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and done.stdout == "8\n" and "Exception" not in done.stderr, done.stderr


def test_the_exit_waits_for_a_thread_that_prepares_a_program(monkeypatch):
    waited_for, asked = [], threading.Event()

    def compile_program(placer, program):
        waited_for.append(threading.get_ident() in prefetch._inside_jax)
        asked.set()

    monkeypatch.setattr(Placer, "compile", compile_program)
    batches = iter(jl.DataLoader(numbered(99), 2, prefetch=8))
    list(itertools.islice(batches, 20))
    assert asked.wait(20) and all(waited_for)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_after_a_fork_a_started_iterator_raises_and_the_parents_goes_on():
    loader = jl.DataLoader(numbered(999), 2)
    batches = iter(loader)
    next(batches)
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(60)
        try:
            list(itertools.islice(batches, 500))
        except RuntimeError as error:
            os._exit("spawn" not in str(error) or firsts(loader.host_batch(1)) != [2, 3])
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0 and firsts(next(batches)) == [2, 3]


class Far(jl.TokenDataset):
    """Tokens that count as remote, and whose every read calls `hook` first."""

    def __init__(self, hook):
        super().__init__(np.arange(9999), 4)
        rows = self._source.rows
        vars(self._source).update(
            remote=True, rows=lambda at, *more: (len(at) and hook(at), rows(at, *more))[1]
        )


def test_reads_of_a_remote_source_overlap():
    together, calls = threading.Barrier(3, timeout=20), itertools.count()
    batches = iter(jl.DataLoader(Far(lambda _: next(calls) < 3 and together.wait()), 2))
    assert [firsts(next(batches))[0] for _ in range(70)] == list(range(0, 140, 2))


def test_a_remote_source_that_is_never_drawn_starts_no_more_threads(new_threads):
    batches = iter(jl.DataLoader(jl.mix({"far": Far(print), "near": numbered(9)}, {"near": 1}), 2))
    batches.start_prefetch()
    assert len(new_threads()) == 1


def test_a_remote_block_that_fails_is_not_asked_for_again_step_by_step():
    failures = []

    def hook(indices):
        if 3 in indices:
            failures.append(indices)
            raise TimeoutError

    batches = iter(jl.DataLoader(Far(hook), 1, prefetch=8))
    next(batches)
    for _ in range(4):
        with pytest.raises(TimeoutError):
            next(batches)
    assert firsts(next(batches)) == [5] and len(failures) == 1


def test_without_workers_one_thread_reads_each_sample_once_in_order():
    calls = []
    list(jl.DataLoader(Calls(lambda index: calls.append((index, threading.get_ident())), 200), 1, epochs=1))
    assert calls == [(index, calls[0][1]) for index in range(200)]


@pytest.mark.slow
def test_closing_from_a_signal_handler_ends_the_wait():
    release = threading.Event()
    batches = iter(
        jl.DataLoader(
            Calls(lambda _: (os.kill(os.getpid(), signal.SIGUSR1), release.wait(60)), 1), 1, epochs=1
        )
    )
    previous = signal.signal(signal.SIGUSR1, lambda *_: batches.close())
    try:
        with pytest.raises(ValueError, match="closed"):
            next(batches)
    finally:
        release.set()
        signal.signal(signal.SIGUSR1, previous)
