"""Keeps the interpreter from exiting while a background thread decodes a file.

Python stops a daemon thread when it next asks for the GIL. If the thread is inside Arrow, that aborts the process.
"""

import atexit
import contextlib
import threading
import time
from collections.abc import Iterator

_LONGEST_WAIT = 10
"""In seconds. Decoding takes milliseconds, but a disk may hang."""

_exiting = threading.Event()
_decoding: set[int] = set()


@contextlib.contextmanager
def delaying_exit() -> Iterator[None]:
    """Marks work that the exit waits for. Once the exit has begun, a daemon thread ends instead of starting it."""
    thread = threading.current_thread()
    _decoding.add(id(thread))
    try:
        if thread.daemon and _exiting.is_set():
            raise SystemExit
        yield
    finally:
        _decoding.discard(id(thread))


@atexit.register
def _wait_for_decoding() -> None:
    _exiting.set()
    deadline = time.monotonic() + _LONGEST_WAIT
    while time.monotonic() < deadline and any(id(thread) in _decoding for thread in threading.enumerate()):
        time.sleep(0.002)
