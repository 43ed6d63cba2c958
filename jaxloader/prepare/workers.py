"""The pipeline on this machine's cores.

Tokenizers release the GIL, so a few threads do well. Parsing records and collecting ids does not, so many
cores get a process each. These are started afresh: forking is not safe once JAX runs, and `multiprocessing`
would run the user's script again.
"""

import contextlib
import functools
import multiprocessing.connection
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from jaxloader.prepare.encoding import Prepared, prepare
from jaxloader.prepare.inputs import Part
from jaxloader.prepare.parcels import Parcel, Settings
from jaxloader.prepare.pipeline import Advance, Outcome, Workers, write_part
from jaxloader.processes import THREADS_VARIABLE, cores
from jaxloader.storage.locks import Lock

MOST_THREADS = 4
"""More workers than this are processes."""
WORTH_PROCESSES = 1 << 27
"""The bytes of input that repay the second which they take to start."""


def on_this_machine(
    lock: Lock, settings: Settings, parts: list[Part], count: int | None, advance: Advance
) -> list[Outcome]:
    # Even one thread would be too many, since the reader encodes too, to cut long documents.
    if not settings.encoder.engine.thread_safe and count in (None, 1):
        return [write_part(lock, settings, in_this_thread(settings), advance, part) for part in parts]
    count = count or cores()
    large = sum(part.size for part in parts) >= WORTH_PROCESSES
    if count <= MOST_THREADS or not large or settings.encoder.foreign:
        with _pool(functools.partial(prepare, settings), count, 2 * count) as workers:
            return [write_part(lock, settings, workers, advance, part) for part in parts]
    # Decompressing, hashing and writing release the GIL, so several parts are read at once.
    readers = min(len(parts), -(-count // MOST_THREADS))
    with (
        ThreadPoolExecutor(readers, "jaxloader-read") as reading,
        _processes(settings) as elsewhere,
        _pool(elsewhere, count, 2 * count // readers) as workers,  # Closing it stops the readers too.
    ):
        return list(reading.map(functools.partial(write_part, lock, settings, workers, advance), parts))


def in_this_thread(settings: Settings) -> Workers:
    return Workers(lambda parcel, encode: functools.partial(prepare, settings, parcel, encode), 0)


@contextlib.contextmanager
def _pool(work: Callable[[Parcel, bool], Prepared], count: int, ahead: int) -> Iterator[Workers]:
    pool = ThreadPoolExecutor(count, "jaxloader-encode")
    try:
        yield Workers(lambda parcel, encode: pool.submit(work, parcel, encode).result, ahead)
    finally:
        pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def _processes(settings: Settings) -> Iterator[Callable[[Parcel, bool], Prepared]]:
    """A function like `prepare`, for which each thread that calls it has a process."""
    pickled, own = pickle.dumps(settings), threading.local()
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), THREADS_VARIABLE: "1"}

    def start() -> multiprocessing.connection.Connection:
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            command = [sys.executable, "-P", "-c", f"import {__name__} as w; w.serve({theirs.fileno()})"]
            # In a session of its own it gets no Ctrl-C. It ends when the pipe closes, however that happens.
            process = subprocess.Popen(
                command, env=environment, pass_fds=[theirs.fileno()], start_new_session=True
            )
        stack.enter_context(process)
        stack.callback(process.kill)
        stack.enter_context(ours).send_bytes(pickled)
        return ours

    def elsewhere(parcel: Parcel, encode: bool) -> Prepared:
        try:
            own.pipe = getattr(own, "pipe", None) or start()
            own.pipe.send((parcel, encode))
            result = own.pipe.recv()
        except (EOFError, ConnectionError):
            raise OSError(
                "A worker process ended early, perhaps for lack of memory. Run again with fewer --workers."
            ) from None
        if isinstance(result, Exception):
            raise result
        return result

    with contextlib.ExitStack() as stack:
        yield elsewhere


def serve(descriptor: int) -> None:
    """The life of a worker process."""
    pipe = multiprocessing.connection.Connection(descriptor)
    with contextlib.suppress(EOFError, OSError):
        settings = pipe.recv()
        while True:
            parcel, encode = pipe.recv()
            try:
                result: Prepared | Exception = prepare(settings, parcel, encode)
            except Exception as error:
                result = error
            pipe.send(result)
