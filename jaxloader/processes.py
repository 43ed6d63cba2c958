"""The pool of worker processes that `tokenize`, the fine-tuning datasets and `DataLoader` share.

Each worker is a fresh interpreter. Forking is not safe once JAX has started its threads, and the "spawn" method of
`multiprocessing` runs the user's script again. Each worker also has a socket of its own. The executors of the
standard library and of loky share one pipe, and hang if a worker is killed while it writes a large result to it.
"""

import collections
import contextlib
import functools
import math
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self, TypeVar

from jaxloader.pickling import dumps

Result = TypeVar("Result")

THREADS_VARIABLE = "RAYON_NUM_THREADS"
"""Limits the threads of one call to a tokenizer. `tokenizers` 0.2x reads it, and we pass it on to the others."""

# These options change what JAX computes, so a worker must have the parent's values.
_JAX_OPTIONS = ("jax_enable_x64", "jax_default_prng_impl", "jax_threefry_partitionable")
_HEADER_BYTES = 8
_PARENT_CHECK_SECONDS = 0.2
# Without this flag, writing to a dead worker would kill a program that has restored the default for SIGPIPE.
_SEND_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0)
_CGROUP = Path("/sys/fs/cgroup")


class WorkerDied(ChildProcessError):
    """A worker process was killed, or crashed. The pool runs no more tasks."""


def cores() -> int:
    """Returns how many CPU cores this process may use."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(count, _cpu_quota(_CGROUP) or count)


@functools.cache
def _cpu_quota(cgroup: Path) -> int | None:
    """Returns a container's limit in cores, if it has one. A container sees all the cores of its host."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # Versions 2 and 1.
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in names).split())
            return math.ceil(quota / period) if quota > 0 else None
    return None


def ahead(items: Iterable[Result], count: int) -> Iterator[Result]:
    """Yields the items in order, while staying `count` items ahead in `items`.

    If taking an item submits a task, this keeps that many tasks in flight.
    """
    taken: collections.deque[Result] = collections.deque()
    for item in items:
        taken.append(item)
        if len(taken) > count:
            yield taken.popleft()
    yield from taken


class ProcessPool:
    """Runs functions in `size` worker processes, each of which holds a copy of `state`.

    The state, functions, arguments and results are pickled with cloudpickle, so lambdas and a notebook's classes
    work. The state is sent to each worker once. An exception or a warning in a worker is raised again here.

    Workers see no accelerator and ignore Ctrl-C. They end when the pool is closed or garbage-collected, or when
    this process ends in any way. All methods are thread-safe.
    """

    def __init__(self, size: int, state: object = None) -> None:
        pickled_state, environment = dumps(state), _worker_environment()
        self._workers = workers = _Workers()
        self._finalizer = weakref.finalize(self, workers.close)
        try:
            for _ in range(size):
                workers.start(pickled_state, environment)
        except BaseException:
            self.close()
            raise

    @property
    def pids(self) -> list[int]:
        """The workers' process ids."""
        return [process.pid for process in self._workers.processes]

    def submit(self, function: Callable[..., Result], /, *args: object) -> Future[Result]:
        """Runs `function(state, *args)` in the next free worker.

        If any worker has died, the future raises `WorkerDied`.
        """
        if os.getpid() != self._workers.owner:  # A fork has none of the threads that feed the workers.
            raise RuntimeError(
                "Worker processes cannot be used from a fork of the process that started them. Make the loader's "
                "iterator after forking."
            )
        future: Future[Result] = Future()
        with self._workers.lock:
            if self._workers.closed:
                raise RuntimeError("The process pool is closed.")
            self._workers.tasks.put((future, function, args))
        return future

    def close(self) -> None:
        """Kills the workers, without waiting for their tasks. Unfinished futures are cancelled or fail."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Workers:
    """The processes of a pool, each with a thread that feeds it.

    This is separate from `ProcessPool` so that the threads do not keep an unused pool alive.
    """

    def __init__(self) -> None:
        self.processes: list[subprocess.Popen] = []
        self.tasks: queue.SimpleQueue[tuple[Future, Callable, tuple] | None] = queue.SimpleQueue()
        self.lock, self.closed = threading.Lock(), False
        self.owner = os.getpid()
        self._failure: str | None = None
        self._shown_warnings: dict = {}

    def start(self, pickled_state: bytes, environment: dict[str, str]) -> None:
        ours, theirs = socket.socketpair()
        for end in (ours, theirs):
            end.settimeout(None)  # The user may have set a default timeout.
        with theirs:
            program = f"import {__name__} as module; module.serve({theirs.fileno()}, {self.owner})"
            process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", program],
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # So that Ctrl-C goes only to this process.
            )
        self.processes.append(process)
        arguments = process, ours, [pickled_state]  # In a list, so that the thread can let go of it.
        threading.Thread(target=self._feed, args=arguments, name="jaxloader-worker", daemon=True).start()

    def close(self) -> None:
        if os.getpid() != self.owner:  # A fork of the owner is exiting.
            return
        with self.lock:
            self.closed = True
        for process in self.processes:
            process.kill()
            self.tasks.put(None)
        for process in self.processes:
            with contextlib.suppress(subprocess.TimeoutExpired):  # It may be stuck in a read from a mount.
                process.wait(1)

    def _feed(self, process: subprocess.Popen, connection: socket.socket, state: list[bytes]) -> None:
        with connection:
            with contextlib.suppress(OSError):  # The first task will find that the worker is gone.
                _send(connection, state.pop())
            while task := self.tasks.get():
                self._run(process, connection, *task)
                del task

    def _run(
        self,
        process: subprocess.Popen,
        connection: socket.socket,
        future: Future,
        function: Callable,
        args: tuple,
    ) -> None:
        if self.closed:
            future.cancel()
        if not future.set_running_or_notify_cancel():
            return
        try:
            reply = self._exchange(process, connection, dumps((function, args)))
            result, error, caught = pickle.loads(reply)
            for message, category, filename, line in caught:
                warnings.warn_explicit(message, category, filename, line, registry=self._shown_warnings)
        except BaseException as problem:
            result, error = None, problem
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(error)

    def _exchange(self, process: subprocess.Popen, connection: socket.socket, request: bytes) -> bytearray:
        if self._failure is None:
            try:
                _send(connection, request)
                return _receive(connection)
            except (EOFError, OSError):
                self._failure = "The process pool was closed." if self.closed else _describe_exit(process)
            except MemoryError:  # The rest of this message would be taken for the next one.
                self._failure = "There was not enough memory to receive a worker process's result."
        raise WorkerDied(self._failure)


def _describe_exit(process: subprocess.Popen) -> str:
    try:
        status = process.wait(1)
    except subprocess.TimeoutExpired:
        return "A worker process closed its connection."
    if status == -signal.SIGKILL:
        return "A worker process was killed, perhaps because the machine ran out of memory."
    if status < 0:
        return f"A worker process was ended by signal {-status} ({signal.strsignal(-status)})."
    return f"A worker process exited unexpectedly, with status {status}."


def _worker_environment() -> dict[str, str]:
    # There is a worker for each core, so each should use one thread.
    environment = {"OMP_NUM_THREADS": "1", **os.environ, THREADS_VARIABLE: "1"}
    environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    environment |= {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    environment.pop("JAX_PLATFORM_NAME", None)
    if config := getattr(sys.modules.get("jax"), "config", None):
        environment |= {
            name.upper(): str(getattr(config, name)) for name in _JAX_OPTIONS if hasattr(config, name)
        }
    return environment


# The worker's side


def serve(descriptor: int, parent: int) -> None:
    """The main function of a worker process: runs tasks from the socket until the parent closes it."""
    connection = socket.socket(fileno=descriptor)
    # If a process that a task starts kept the socket open, the parent would not notice this one's death.
    connection.set_inheritable(False)
    os.register_at_fork(after_in_child=connection.close)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()

    caught: list[tuple] = []
    warnings.showwarning = lambda message, category, filename, lineno, *_, **__: caught.append(
        (str(message), category, filename, lineno)
    )
    with contextlib.suppress(EOFError, OSError):
        state, state_error = _attempt(pickle.loads, _receive(connection))
        while True:
            request = _receive(connection)
            result, error = (None, state_error) if state_error else _attempt(_call, state, request)
            reply, error = _attempt(dumps, (result, error, caught))
            _send(connection, reply or dumps((None, error, [])))
            caught.clear()
    os._exit(0)  # Threads that a task has started must not keep the worker alive.


def _call(state: object, request: bytearray) -> object:
    function, args = pickle.loads(request)
    return function(state, *args)


def _attempt(function: Callable, *args: object) -> tuple[Any, BaseException | None]:
    try:
        return function(*args), None
    except BaseException as error:
        return None, error


def _exit_with(parent: int) -> None:
    """Ends this worker when its parent is gone, even in the middle of a task."""
    while os.getppid() == parent:
        time.sleep(_PARENT_CHECK_SECONDS)
    os._exit(1)


# Messages


def _send(connection: socket.socket, message: bytes) -> None:
    connection.sendall(len(message).to_bytes(_HEADER_BYTES, "little"), _SEND_FLAGS)
    connection.sendall(message, _SEND_FLAGS)


def _receive(connection: socket.socket) -> bytearray:
    return _receive_exactly(connection, int.from_bytes(_receive_exactly(connection, _HEADER_BYTES), "little"))


def _receive_exactly(connection: socket.socket, size: int) -> bytearray:
    rest = memoryview(data := bytearray(size))
    while rest:
        # With MSG_WAITALL a large message takes one call, so the GIL has to be taken back only once.
        if not (count := connection.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise EOFError
        rest = rest[count:]
    return data
