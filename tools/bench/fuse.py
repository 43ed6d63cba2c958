"""A real FUSE mount that imitates a mounted bucket. The tests use it too.

It serves a folder from a separate process. Like gcsfuse 3, it cannot read back a new file that has been
deleted. It also refuses writes that are out of order, for which gcsfuse falls back on a slower method.
"""

import contextlib
import ctypes
import errno
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class MountError(Exception):
    """This machine cannot make a FUSE mount."""


class Controls(ctypes.Structure):
    """Settings and counters, in memory that is shared with the mount's process."""

    _fields_ = (
        ("delay", ctypes.c_double),  # Seconds for each read.
        ("failing", ctypes.c_int),  # Whether reads fail with EIO.
        ("reads", ctypes.c_int),
        ("busiest", ctypes.c_int),  # The largest number of reads that were in progress at once.
    )


def _controls(path: Path) -> Controls:
    import mmap

    with path.open("r+b") as file:
        return Controls.from_buffer(mmap.mmap(file.fileno(), 0))


@contextlib.contextmanager
def mounted(folder: Path, mount_point: Path, *, keep_cache: bool = True) -> Iterator[Controls]:
    """Mounts `folder`. gcsfuse keeps the page cache when a file is opened, and many other filesystems do not."""
    mount_point.mkdir(exist_ok=True)
    shared = mount_point.with_suffix(".controls")
    shared.write_bytes(bytes(Controls()))
    command = [sys.executable, __file__, str(folder), str(mount_point), str(shared), str(int(keep_cache))]
    # Without -P, this folder's modules would hide those of the standard library.
    with subprocess.Popen(
        [command[0], "-P", *command[1:]], stdin=subprocess.PIPE, stderr=subprocess.PIPE
    ) as server:
        try:
            while not mount_point.is_mount():
                if server.poll() is not None:
                    assert server.stderr
                    raise MountError(server.stderr.read().decode().strip()[-300:])
                time.sleep(0.01)
            yield _controls(shared)
        finally:
            server.communicate()  # Closing its input makes it unmount.


def _serve(folder: str, mount_point: str, shared: str, keep_cache: str) -> None:
    import signal

    import mfusepy

    controls, lock, busy = _controls(Path(shared)), threading.Lock(), set[int]()

    class Bucket(mfusepy.Operations):
        use_ns = True

        def init_with_config(self, connection: Any, config: Any) -> None:
            connection.max_background = connection.congestion_threshold = 128

        def getattr(self, path: str, descriptor: int | None = None) -> dict[str, int]:
            status = os.lstat(folder + path)
            return {
                "st_mode": status.st_mode,
                "st_nlink": 1,
                "st_size": status.st_size,
                "st_mtime": status.st_mtime_ns,
            }

        def readdir(self, path: str, descriptor: int) -> list[str]:
            return [".", "..", *os.listdir(folder + path)]

        def open(self, path: str, flags: int) -> int:
            return os.open(folder + path, flags & (os.O_ACCMODE | os.O_TRUNC))

        def create(self, path: str, mode: int, flags: int = 0) -> int:
            return os.open(folder + path, os.O_RDWR | os.O_CREAT, mode)

        def read(self, path: str, size: int, offset: int, descriptor: int) -> bytes:
            with lock:
                busy.add(threading.get_ident())
                controls.reads, controls.busiest = controls.reads + 1, max(controls.busiest, len(busy))
            time.sleep(controls.delay)
            with lock:
                busy.remove(threading.get_ident())
            if controls.failing or not os.fstat(descriptor).st_nlink:
                raise mfusepy.FuseOSError(errno.EIO)
            return os.pread(descriptor, size, offset)

        def write(self, path: str, data: bytes, offset: int, descriptor: int) -> int:
            status = os.fstat(descriptor)
            if (
                offset not in (0, status.st_size)
                or offset + len(data) < status.st_size
                or not status.st_nlink
            ):
                raise mfusepy.FuseOSError(errno.ENOTSUP)
            return os.pwrite(descriptor, data, offset)

        def release(self, path: str, descriptor: int) -> None:
            os.close(descriptor)

        def truncate(self, path: str, length: int, descriptor: int | None = None) -> None:
            os.truncate(folder + path, length)

        def mkdir(self, path: str, mode: int) -> None:
            os.mkdir(folder + path, mode)

        def unlink(self, path: str) -> None:
            os.unlink(folder + path)

        def rename(self, old: str, new: str) -> None:
            if ".fuse_hidden" in new:  # libfuse would keep a deleted file under this name while it is open.
                os.unlink(folder + old)
            else:
                os.rename(folder + old, folder + new)

    def stop_with_parent() -> None:
        sys.stdin.read()
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    threading.Thread(target=stop_with_parent, daemon=True).start()
    mfusepy.FUSE(Bucket(), mount_point, foreground=True, kernel_cache=keep_cache == "1", max_threads=128)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
