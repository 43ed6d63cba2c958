"""Lets only one run write to a folder at a time. The lock is released even if that run is killed."""

import contextlib
import errno
import fcntl
import os
import re
import secrets
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from jaxloader.storage.locations import Location

UNFINISHED_NAME = "UNFINISHED"
"""The file that marks a folder as locked, or as left incomplete."""
UNFINISHED_NOTICE = (
    b"jaxloader has not finished writing this folder. Run the same command again to continue.\n"
)
LEASE_NAME_PATTERN = UNFINISHED_NAME + r"\.lease-([0-9]+)"

HEARTBEAT_SECONDS = 2.0
_MISSED_HEARTBEATS = 5


@dataclass(frozen=True)
class Lock:
    """The right to write to a folder. It pickles, so that worker processes can check it."""

    folder: Location
    marker: bytes

    @property
    def held(self) -> bool:
        return (self.folder / UNFINISHED_NAME).read() == self.marker

    def check(self) -> None:
        """Raises `OSError` if this run has lost the lock."""
        if not self.held:
            raise OSError(
                f"{self.folder} is no longer held by this run: another run took it over, or its file "
                f"{UNFINISHED_NAME} was removed. On a cluster, every node must see the same folder: use a "
                "shared filesystem or a bucket."
            )


@contextlib.contextmanager
def locked(folder: Location) -> Iterator[Lock]:
    """Locks `folder` and marks it as unfinished. The marker file stays until the caller deletes it."""
    lock = Lock(folder, UNFINISHED_NOTICE + f"run {secrets.token_hex(16)}\n".encode())
    with _lease(lock) if folder.remote else _flock(lock, folder.path):
        yield lock


def _already_locked(folder: Location) -> OSError:
    return BlockingIOError(
        f"Another run is writing to {folder}. Wait until it ends, stop it, or choose another folder."
    )


@contextlib.contextmanager
def _flock(lock: Lock, folder: str) -> Iterator[None]:
    os.makedirs(folder, exist_ok=True)
    path = os.path.join(folder, UNFINISHED_NAME)
    with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "r+b", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The previous run may have finished and deleted the file since we opened it.
            held = os.path.samestat(os.fstat(file.fileno()), os.stat(path))
        except (BlockingIOError, FileNotFoundError):
            held = False
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            # This filesystem has no locks. Lustre can be mounted that way.
            with _lease(lock):
                yield
            return
        if not held:
            raise _already_locked(lock.folder)
        file.write(lock.marker)
        file.truncate()
        os.close(os.dup(file.fileno()))  # On a network mount, other machines see a write only after a close.
        yield


@contextlib.contextmanager
def _lease(lock: Lock) -> Iterator[None]:
    """Locks a folder where there is no `flock`, as in a bucket.

    The holder keeps rewriting a lease file, and a lease that stops changing has expired. Leases are numbered
    and created exclusively, so if two runs find an expired lease, only one of them continues.
    """
    folder = lock.folder
    old = {
        int(match[1]): match[0]
        for name in folder.names()
        if (match := re.fullmatch(LEASE_NAME_PATTERN, name))
    }
    if old and _is_alive(folder / old[max(old)]):
        raise _already_locked(folder)
    name = f"{UNFINISHED_NAME}.lease-{max(old, default=0) + 1}"
    if not (folder / name).create(lock.marker):
        raise _already_locked(folder)
    stop = threading.Event()

    def renew() -> None:
        while not stop.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                if lock.held:
                    (folder / name).write(lock.marker + secrets.token_hex(8).encode())

    heartbeat = threading.Thread(target=renew, name="jaxloader-lease", daemon=True)
    heartbeat.start()
    try:
        (folder / UNFINISHED_NAME).write(lock.marker)
        folder.delete(old.values())
        yield
    finally:
        stop.set()
        heartbeat.join()
        with contextlib.suppress(OSError):
            folder.delete([name])


def _is_alive(lease: Location) -> bool:
    first = lease.read()
    for _ in range(2 * _MISSED_HEARTBEATS):
        time.sleep(HEARTBEAT_SECONDS / 2)
        if (now := lease.read()) != first:
            return now is not None
    return False
