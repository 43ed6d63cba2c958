"""The path or URL of a file or folder. The rest of the package reaches all storage through `Location`."""

import contextlib
import glob
import os
import re
import stat
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import IO, NamedTuple, Self

from jaxloader.errors import DataError
from jaxloader.storage import atomic_write, mounts
from jaxloader.storage.files import File, LocalFile

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::)")
_NUMBER = re.compile(r"([0-9]+)")


class FileInfo(NamedTuple):
    """What a filesystem or a server reports about a file."""

    size: int
    version: str | None
    """A value that changes whenever the content does, or None if the server reports none."""
    ranges: bool = True
    """Whether the server supports range requests. If not, it always sends the whole file."""
    page: bool = False
    """Whether the file is an HTML page. Some servers send one instead of the status "not found"."""


class Listing(NamedTuple):
    """The names in a folder."""

    files: Collection[str]
    folders: Collection[str]


class LookupCache(NamedTuple):
    """The results of earlier lookups, by path."""

    listings: dict[str, Listing | None]
    infos: dict[str, FileInfo | None]


@dataclass(unsafe_hash=True, repr=False)
class Location:
    """A local path, which need not exist. The subclass `RemoteLocation` has the same methods for a URL.

    It is hashable and it pickles. Its `str` is what the user typed, without any secrets.
    """

    path: str
    """An absolute path, or a URL without secrets."""
    typed: str = field(compare=False)
    lookups: LookupCache | None = field(compare=False)
    """If this is None, every lookup goes to the filesystem or the server."""

    remote = False
    """Whether this is a URL."""
    is_http = False
    """Whether this is on a web server, which cannot be listed or written to."""
    streamed = False
    """Whether `file()` makes requests to a server, as opposed to reading a local file or a downloaded copy."""

    def __str__(self) -> str:
        return self.typed

    def __repr__(self) -> str:
        return f"Location({self.path!r})"

    def __reduce__(self) -> tuple[object, ...]:
        return Location, (self.path, self.typed, None)

    def __truediv__(self, name: str) -> Self:
        child = self._at(
            f"{self.path.rstrip('/')}/{name}", f"{self.typed.rstrip('/')}/{name}".removeprefix("./")
        )
        if "/" not in name:
            child.parent = self  # Computing it again would take a tenth of the time to open a shard.
        return child

    def _at(self, path: str, typed: str) -> Self:
        return type(self)(path, typed, self.lookups)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @cached_property
    def parent(self) -> Self:
        path = self.path.rpartition("/")[0] or "/"
        above, name = os.path.split(self.typed.rstrip("/"))
        return self._at(path, (above or ".") if name == self.name and not self.remote else path)

    @property
    def real_path(self) -> str:
        """The path with symbolic links resolved, to tell whether two locations are the same."""
        return self.path if self.remote else os.path.realpath(self.path)

    @property
    def slow(self) -> bool:
        """Whether this is a URL or on a network mount, so that files are best opened many at a time."""
        return self.remote or mounts.is_network(self.path)

    # Looking up

    def info(self) -> FileInfo:
        """Returns the size and version of this file, or raises `FileNotFoundError`."""
        try:
            status = os.stat(self.path)
        except (FileNotFoundError, NotADirectoryError):
            raise self.not_found_error() from None
        if stat.S_ISDIR(status.st_mode):
            raise self.not_found_error()
        if not stat.S_ISREG(status.st_mode):
            raise DataError(
                f"{self.path} is a pipe or a device, which cannot be read twice. Save it to a file."
            )
        # No program can set ctime, so it reveals an edit that kept the size and restored the modification time.
        return FileInfo(status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}")

    def not_found_error(self) -> FileNotFoundError:
        return FileNotFoundError(f"There is no file at {self}.")

    def is_file(self) -> bool:
        """Returns whether this is a file. A pipe or a broken link counts, so that it is not silently skipped."""
        return self.exists() and not os.path.isdir(self.path)

    def exists(self) -> bool:
        """Returns whether something has this name, so that a new file cannot take it."""
        return os.path.lexists(self.path)

    def has(self, name: str) -> bool:
        """Returns whether this folder contains an optional file, such as the index of a token file."""
        if self.lookups and (listing := self.lookups.listings.get(self.path)):
            return name in listing.files
        return self._has(name)

    def _has(self, name: str) -> bool:
        return (self / name).is_file()

    def listing(self, *, needed: bool = False) -> Listing | None:
        """Returns the content of this folder, or None if there is no such folder.

        If a server denies permission to list, this returns None too, unless the listing is `needed`.
        """
        listings = self.lookups.listings if self.lookups else {}
        try:
            if self.path not in listings:
                listings[self.path] = self._list()
        except PermissionError:
            if needed or not self.remote:
                raise
        return listings.get(self.path)

    def _list(self) -> Listing | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.path) as entries:
            is_folder = {entry.name: entry.is_dir() for entry in entries}
            files = {name for name in is_folder if not is_folder[name]}
            return Listing(files, [name for name in is_folder if is_folder[name]])
        return None

    def names(self) -> list[str]:
        """Returns the names of the files and folders in this folder, which need not exist."""
        if listing := self.listing(needed=True):
            return sorted([*listing.files, *listing.folders])
        if not self.is_http and (self.is_file() or (not self.remote and self.parent.is_file())):
            raise NotADirectoryError(f"{self} must be a folder, but it or its parent is a file.")
        return []

    def is_glob(self) -> bool:
        """Returns whether this contains a wildcard. A real file may have such a name, so look for one first."""
        return any(mark in self.typed for mark in "*?[")

    def glob(self) -> list[Self]:
        """Returns the matching files and folders in natural order. Wildcards do not match hidden names."""
        found = {path.rstrip("/") for path in glob.glob(self.typed, recursive=True)}
        return [self._at(absolute_path(path), path) for path in sorted(found, key=natural_key)]

    # Reading

    def file(self, size: int | None = None) -> File:
        """Opens the current version of the file, to read by range.

        Args:
            size: The file's size, if it is known and the file is named after its content. For a `streamed`
                file this saves a request, and every read checks the size instead.
        """
        return LocalFile(self.path)

    def open(self) -> IO[bytes]:
        """Opens the file as a seekable stream. For a URL, reading fails if the file has been replaced."""
        return open(self.path, "rb")

    def read(self) -> bytes | None:
        """Returns the whole content of a small file, or None if it does not exist."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), self.open() as stream:
            return stream.read()
        return None

    # Writing

    def temporary_file(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        """Opens a file without a name, to write and then `publish` in this folder. Otherwise it disappears."""
        return atomic_write.temporary_file(None if self.remote else self.path)

    def publish(self, file: IO[bytes], *, replace: bool = True) -> None:
        """Atomically makes the content of a `temporary_file` appear at this location."""
        atomic_write.publish(file, self.path, replace=replace)

    def write(self, data: bytes) -> None:
        """Atomically writes `data` to this file."""
        with self.parent.temporary_file() as file:
            file.write(data)
            self.publish(file)

    def create(self, data: bytes) -> bool:
        """Writes this file only if it does not exist, and returns whether it now contains `data`."""
        os.makedirs(self.parent.path, exist_ok=True)
        with contextlib.suppress(FileExistsError), open(self.path, "xb") as file:
            file.write(data)
        return self.read() == data

    def delete(self, names: Iterable[str]) -> None:
        """Deletes these files from this folder, and ignores those that do not exist."""
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                os.unlink((self / name).path)


def require_file_name(file: Location) -> Location:
    """Returns `file`, or raises if it names a folder."""
    if str(file).endswith("/") or os.path.isdir(file.path):
        raise IsADirectoryError(f"{file} is a folder. Pass the name of the file to write.")
    return file


def absolute_path(path: str) -> str:
    """Like `os.path.abspath`, but also correct where ".." follows a symbolic link."""
    if ".." in path.split("/"):
        head, tail = os.path.split(path.rstrip("/"))
        path = os.path.join(os.path.realpath(head), tail)
    return os.path.abspath(path)


def is_url(path: object) -> bool:
    """Returns whether `path` is a string that starts with a protocol, such as `s3://`."""
    return isinstance(path, str) and "://" in path and _URL.match(path) is not None


def natural_key(name: str) -> tuple[tuple[tuple[str | int, ...], ...], str]:
    """A key that sorts paths folder by folder and compares digits as numbers, in any locale.

    >>> sorted(["part10.bin", "part2.bin"], key=natural_key)
    ['part2.bin', 'part10.bin']
    """
    return tuple(map(_split_numbers, name.split("/"))), name


@lru_cache(64)
def _split_numbers(name: str) -> tuple[str | int, ...]:
    parts = _NUMBER.split(name)
    parts[1::2] = map(int, parts[1::2])
    return tuple(parts)
