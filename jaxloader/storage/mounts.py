"""FUSE and network filesystems: detecting them (on Linux only), and reading from them in many threads."""

import contextlib
import functools
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait

READ_THREADS = 64
"""The number of reads from network mounts that a process makes at once."""
_PATIENCE = 2.0  # How many seconds a call waits for another call's task, which may hang.

_NETWORK_TYPES = frozenset(
    """9p afs beegfs ceph cifs coda glusterfs gpfs lustre nfs nfs4 panfs pvfs2 smb3 virtiofs
    wekafs""".split()  # noqa: SIM905
)
_LOCAL_FUSE_TYPE = "fuse.fuse-overlayfs"  # The root filesystem of a rootless container.


def filesystem_type(path: str | int) -> str:
    """Returns the type of the filesystem, such as "ext4" or "fuse.gcsfuse", or "" if it is unknown.

    `path` is a descriptor or an absolute path. A path that does not exist takes the type of its folder.
    """
    try:
        device = os.stat(path).st_dev
    except OSError:
        return "" if isinstance(path, int) or path in ("", "/") else filesystem_type(os.path.dirname(path))
    return _type_of_device(device, int(time.monotonic()))


def is_fuse(path: str | int) -> bool:
    """Returns whether `path` is on a FUSE mount, such as a mounted bucket or Google Drive."""
    return _is_fuse_type(filesystem_type(path))


def is_network(path: str | int) -> bool:
    """Returns whether reading `path` may wait for a network. Every FUSE mount is assumed to do so."""
    kind = filesystem_type(path)
    return kind in _NETWORK_TYPES or _is_fuse_type(kind)


def _is_fuse_type(kind: str) -> bool:
    return kind.partition(".")[0] in ("fuse", "fuseblk") and kind != _LOCAL_FUSE_TYPE


@functools.lru_cache(64)
def _type_of_device(device: int, second: int) -> str:
    """Looks in the mount table. The result is cached for a `second`, as a corpus may have thousands of files."""
    number = f"{os.major(device)}:{os.minor(device)}"
    with contextlib.suppress(OSError), open("/proc/self/mountinfo", errors="replace") as table:
        for line in table:
            if line.split()[2] == number:
                return line.partition(" - ")[2].split()[0]
    return ""


def run_in_threads(tasks: Sequence[Callable[[], None]]) -> None:
    """Runs blocking reads concurrently and waits for them. An error cancels the reads that have not started.

    The tasks of one call start together, once there are threads for them all. If each started as a thread came
    free, it would open its file amid the reads of the previous call, and on many mounts wait for every one of them.
    """
    if len(tasks) == 1:
        return tasks[0]()
    (waiting, lock, earlier), futures = _task_queue(os.getpid()), [Future[None]() for _ in tasks]
    try:
        with lock:
            while earlier and len(earlier) + len(tasks) > READ_THREADS:
                wait([earlier.popleft()], _PATIENCE)
            for task, future in zip(tasks, futures, strict=True):
                waiting.put((task, future))
                earlier.append(future)
        for future in futures:
            future.result()
    finally:
        for future in futures:
            future.cancel()


@functools.cache
def _task_queue(process_id: int) -> "tuple[queue.SimpleQueue, threading.Lock, deque[Future]]":
    """Starts the threads of this process. A forked child does not inherit its parent's.

    Returns their queue, a lock for adding to it, and the futures of the tasks that were added last.

    They are daemons. `ThreadPoolExecutor` would delay the program's exit until all prefetching reads were done.
    """
    waiting: queue.SimpleQueue = queue.SimpleQueue()

    def run(task: Callable[[], None], future: Future[None]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                task()
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)

    def work() -> None:
        while True:
            run(*waiting.get())

    for _ in range(READ_THREADS):
        threading.Thread(target=work, name="jaxloader-mount", daemon=True).start()
    return waiting, threading.Lock(), deque()
