"""Files that get their names only when they are complete."""

import contextlib
import errno
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO

PARTIAL_NAME_PATTERN = r"\.jaxloader-[0-9a-f]{16}\.partial"
"""The names that a file may have on its way."""
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

# A cut-off file of raw ids looks like a whole one. With this start, that of a broken .npy, it is refused.
_PLACEHOLDER = b"\x93NUMPY\xff\xff"


@contextlib.contextmanager
def temporary_file(folder: str) -> Iterator[IO[bytes]]:
    """A new file in `folder` that has no name, and so vanishes with this process unless it is published."""
    try:
        os.makedirs(folder, exist_ok=True)
        with _unnamed(folder) as file:
            yield file
    except OSError as error:
        if error.errno in DISK_FULL:  # It would not say which disk.
            raise OSError(error.errno, f"{os.strerror(error.errno)} in {folder}. Make room there.") from None
        raise


def publish(draft: IO[bytes], path: str, *, replace: bool = True) -> None:
    """Gives the content of `draft`, which was made in the folder of `path`, that name."""
    folder = os.path.dirname(path)
    partial = os.path.join(folder, f".jaxloader-{secrets.token_hex(8)}.partial")
    draft.flush()
    os.fsync(draft.fileno())  # After a failure here, even a copy of the draft may not hold what was written.
    try:
        try:
            _link(draft, partial)
        except OSError:
            _copy(draft, partial)
        if not replace and os.path.lexists(path):
            raise appeared(path)
        os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)
    _sync(folder)


def appeared(name: str) -> FileExistsError:
    return FileExistsError(f"Something else created {name} while it was being written. That file was kept.")


def _unnamed(folder: str) -> IO[bytes]:
    try:
        # Not tempfile's, whose O_EXCL forbids giving it a name later.
        return open(os.open(folder, os.O_RDWR | os.O_TMPFILE, 0o666), "w+b")
    except (AttributeError, OSError):
        return tempfile.TemporaryFile(dir=folder, prefix=".jaxloader-")


def _link(draft: IO[bytes], path: str) -> None:
    descriptors = os.open("/proc/self/fd", os.O_RDONLY)
    try:
        os.link(str(draft.fileno()), path, src_dir_fd=descriptors, follow_symlinks=True)
    finally:
        os.close(descriptors)


def _copy(draft: IO[bytes], path: str) -> None:
    """For systems that cannot name a file that has no name, such as macOS and NFS."""
    draft.seek(0)
    start = draft.read(len(_PLACEHOLDER))
    with open(path, "xb") as file:
        file.write(_PLACEHOLDER[: len(start)])
        shutil.copyfileobj(draft, file, 1 << 20)
        file.seek(0)
        file.write(start)
        file.flush()
        os.fsync(file.fileno())


def _sync(folder: str) -> None:
    """Makes a new name outlast a power cut, where the filesystem lets a folder be synced."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
