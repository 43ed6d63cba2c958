"""Keeps Python code on a background thread from delaying the training thread.

Each JAX call releases the GIL. While another thread runs Python, getting it back takes one thread switch interval,
which is 5 ms by default. A training step makes several such calls.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator

_SHORT_INTERVAL = 0.0005

_lock = threading.Lock()
_intervals_before: list[float] = []


@contextlib.contextmanager
def short_switch_interval() -> Iterator[None]:
    """Shortens the process's thread switch interval, until every thread has left this context."""
    with _lock:
        _intervals_before.append(sys.getswitchinterval())
        sys.setswitchinterval(min(_intervals_before[-1], _SHORT_INTERVAL))
    try:
        yield
    finally:
        with _lock:
            sys.setswitchinterval(_intervals_before.pop())
