"""Writes files so that each appears under its name either complete or not at all."""

import contextlib
import errno
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO

from jaxloader.storage import mounts

PARTIAL_NAME_PATTERN = r"\.jaxloader-[0-9a-f]{16}\.partial"
"""Matches the name that a file has just before it gets its final one."""
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

# A truncated file of raw ids looks like a complete one. While it starts with this broken .npy header, it is refused.
_PLACEHOLDER = b"\x93NUMPY\xff\xff"


@contextlib.contextmanager
def temporary_file(folder: str | None) -> Iterator[IO[bytes]]:
    """Opens a file without a name, to write, read back and then `publish` in `folder`.

    If it is not published, it disappears, even when the process is killed. It is made in `folder`, so that
    publishing needs no copy. For a FUSE mount, or for None, it is made in the system's temporary folder,
    because gcsfuse cannot read back a file without a name.
    """
    if folder is not None:
        os.makedirs(folder, exist_ok=True)
    if folder is None or mounts.is_fuse(folder):
        folder, way_out = tempfile.gettempdir(), "Make room there, or set TMPDIR to another folder."
    else:
        way_out = "Make room there."
    try:
        with _open_unnamed(folder) as file:
            yield file
    except OSError as error:
        if error.errno in DISK_FULL and not error.filename:  # Python's message would not say which disk.
            raise OSError(error.errno, f"{os.strerror(error.errno)} in {folder}. {way_out}") from None
        raise


def publish(file: IO[bytes], path: str, *, replace: bool = True) -> None:
    """Makes the content of a `temporary_file` appear at `path`."""
    folder = os.path.dirname(path)
    partial = os.path.join(folder, f".jaxloader-{secrets.token_hex(8)}.partial")
    file.flush()
    os.fsync(file.fileno())  # If this fails, even a copy of the file may not have what was written.
    try:
        try:
            _link(file, partial)
        except OSError:
            _copy(file, partial)
        if not replace and os.path.lexists(path):
            raise created_meanwhile(path)
        os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)
    _sync_folder(folder)


def created_meanwhile(name: str) -> FileExistsError:
    return FileExistsError(f"Another program created {name} while we were writing it. That file was kept.")


def _open_unnamed(folder: str) -> IO[bytes]:
    try:
        # `tempfile` passes O_EXCL, which forbids giving the file a name later.
        return open(os.open(folder, os.O_RDWR | os.O_TMPFILE, 0o666), "w+b")
    except (AttributeError, OSError):
        return tempfile.TemporaryFile(dir=folder, prefix=".jaxloader-")


def _link(file: IO[bytes], path: str) -> None:
    descriptors = os.open("/proc/self/fd", os.O_RDONLY)
    try:
        os.link(str(file.fileno()), path, src_dir_fd=descriptors, follow_symlinks=True)
    finally:
        os.close(descriptors)


def _copy(file: IO[bytes], path: str) -> None:
    """Replaces `_link` where a file without a name cannot be given one, as on macOS, NFS and FUSE."""
    file.seek(0)
    # A mounted bucket uploads a file as it is written, so there we never go back to replace a placeholder.
    start = b"" if mounts.is_fuse(os.path.dirname(path)) else file.read(len(_PLACEHOLDER))
    try:
        with open(path, "xb") as copy:
            copy.write(_PLACEHOLDER[: len(start)])
            shutil.copyfileobj(file, copy, 1 << 20)
            if start:
                copy.seek(0)
                copy.write(start)
            copy.flush()
            os.fsync(copy.fileno())
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.path.dirname(path)) from None


def _sync_folder(folder: str) -> None:
    """Makes a new name survive a power failure, if the filesystem can sync a folder."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
