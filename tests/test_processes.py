"""The pool of worker processes. The features that use it test it through their public names."""

import gc
import os
import signal
import socket
import threading
import time

import pytest

from jaxloader import processes
from jaxloader.processes import ProcessPool, WorkerDied
from tests.prepare.support import python, wait_for, write


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.fixture(scope="module")
def pool():
    with ProcessPool(1, {"calls": 0}) as pool:
        yield pool


def test_a_worker_keeps_its_state_between_tasks(pool):
    def count(state, step):
        state["calls"] += step
        return state["calls"], os.getpid()

    assert [pool.submit(count, step).result() for step in (2, 3)] == [(2, *pool.pids), (5, *pool.pids)]


def test_a_large_message_arrives_whole(pool):
    data = os.urandom(3_000_000)
    assert pool.submit(lambda _, data: data[::-1], data).result() == data[::-1]


def test_an_exception_keeps_its_class_message_and_notes(pool):
    class Picky(ValueError):
        def __init__(self, row, reason):
            super().__init__(f"row {row}: {reason}")
            self.row = row

    def fail(_, with_lock):
        error = Picky(7, "no good")
        error.add_note("a note")
        error.lock = with_lock and threading.Lock()
        raise error

    for with_lock in (False, True):
        error = pool.submit(fail, with_lock).exception()
        assert (type(error), str(error), error.__notes__) == (Picky, "row 7: no good", ["a note"])
        assert "in fail" in str(error.__cause__)
    assert pool.submit(fail, False).exception().row == 7
    assert pool.submit(lambda _: open("/no/such/file")).exception().filename == "/no/such/file"  # noqa: SIM115


def test_what_cannot_be_pickled_fails_only_its_own_task(pool):
    for future in (pool.submit(lambda _: threading.Lock()), pool.submit(print, threading.Lock())):
        with pytest.raises(TypeError, match="cannot pickle"):
            future.result()
    assert pool.submit(lambda _: 1).result() == 1


def test_a_warning_is_given_in_the_parent(pool):
    import warnings

    with pytest.warns(UserWarning, match="from afar"):
        pool.submit(lambda _: warnings.warn("from afar", stacklevel=1)).result()


def test_a_state_that_cannot_be_loaded_gives_its_error():
    class Unloadable:
        def __reduce__(self):
            return __import__, ("no_such_module",)

    with ProcessPool(1, Unloadable()) as pool, pytest.raises(ModuleNotFoundError, match="no_such_module"):
        pool.submit(id).result()


def test_a_worker_that_is_killed_halfway_through_a_result_gives_an_error():
    def die_while_sending(_):
        def sendall(connection, data, flags):
            connection.send(data[: max(8, len(data) // 2)])
            if len(data) > 8:
                os.kill(os.getpid(), signal.SIGKILL)

        socket.socket.sendall = sendall
        return bytes(1_000_000)

    with ProcessPool(1) as pool:
        for future in (pool.submit(die_while_sending), pool.submit(id)):
            with pytest.raises(WorkerDied, match="out of memory"):
                future.result(60)


def test_a_default_timeout_for_sockets_does_not_reach_the_workers():
    socket.setdefaulttimeout(0.001)
    try:
        pool = ProcessPool(1, "state")
    finally:
        socket.setdefaulttimeout(None)
    with pool:
        for _ in range(2):
            assert pool.submit(lambda state: time.sleep(0.02) or state).result(60) == "state"
            time.sleep(0.02)


def test_a_result_that_does_not_fit_in_memory_is_not_taken_for_the_next_one(monkeypatch):
    def scarce(size):
        if size > 10_000:
            raise MemoryError
        return bytearray(size)

    monkeypatch.setattr(processes, "bytearray", scarce, raising=False)
    with ProcessPool(1) as pool:
        for future in (pool.submit(lambda _: bytes(20_000)), pool.submit(id)):
            with pytest.raises(WorkerDied, match="not enough memory"):
                future.result(60)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "9000000 100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_a_containers_limit_bounds_the_number_of_cores(tmp_path, monkeypatch, files, expected):
    for name, text in files.items():
        write(tmp_path / name, text + "\n")
    monkeypatch.setattr(processes, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)
    assert processes.cores() == expected


@pytest.mark.slow
def test_a_fork_and_a_default_sigpipe_give_errors_and_classes_of_the_main_program_come_back():
    program = """
import dataclasses, os, signal
from jaxloader.processes import ProcessPool, WorkerDied
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
@dataclasses.dataclass
class Point:
    x: int
pool = ProcessPool(1, Point(1))
print(pool.submit(lambda point: Point(point.x + 1)).result() == Point(2), flush=True)
if not (child := os.fork()):
    try:
        pool.submit(id)
    except RuntimeError as error:
        print("fork" in str(error), flush=True)
    os._exit(0)
os.waitpid(child, 0)
os.kill(pool.pids[0], signal.SIGKILL)
os.waitid(os.P_PID, pool.pids[0], os.WEXITED | os.WNOWAIT)
print(type(pool.submit(id).exception()) is WorkerDied)
"""
    with python(program) as process:
        assert process.communicate(timeout=60)[0] == "True\n" * 3


def test_workers_end_with_a_pool_that_is_dropped_and_leave_no_future_waiting():
    pool = ProcessPool(1)
    futures = [pool.submit(lambda _: time.sleep(600)) for _ in range(3)]
    (pid,) = pool.pids
    del pool
    gc.collect()
    wait_for(lambda: not is_running(pid) and all(future.done() for future in futures))


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_a_busy_worker_ends_with_its_parent(ending):
    program = f"""
import os, time
from jaxloader.processes import ProcessPool
pool = ProcessPool(1)
pool.submit(id).result()
pool.submit(lambda _: time.sleep(600))
time.sleep(0.1)
{ending}
"""
    with python(program) as process:
        assert process.communicate(timeout=60) == ("", "")  # The worker holds these pipes until it ends.


@pytest.mark.slow
def test_a_script_with_no_main_guard_runs_once_and_its_workers_compute_as_it_does():
    program = """
import os, jax
from jaxloader.processes import ProcessPool
jax.config.update("jax_enable_x64", True)
print("started", jax.numpy.arange(3).dtype)
os.environ["JAX_PLATFORMS"] = "tpu"
pool = ProcessPool(1)
print(*pool.submit(lambda _: (jax.default_backend(), jax.numpy.arange(3).dtype)).result())
"""
    with python(program) as process:
        assert process.communicate(timeout=120)[0] == "started int64\ncpu int64\n"
