"""A file or folder, on a disk or behind a URL. The rest of the package reaches storage through this."""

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
from jaxloader.storage import atomic_write
from jaxloader.storage.files import File, LocalFile


class FileInfo(NamedTuple):
    """What a disk or a server says of a file."""

    size: int
    version: str | None
    """Changes whenever the content does. None if the server tells none."""
    ranges: bool = True
    """False if the server sends the whole file, whatever is asked for."""
    page: bool = False
    """Whether it is a web page, which some servers send in place of "not found"."""


class Listing(NamedTuple):
    """The names in a folder."""

    files: Collection[str]
    folders: Collection[str]


class LookupCache(NamedTuple):
    """The answers that have been given, by path."""

    listings: dict[str, Listing | None]
    info: dict[str, FileInfo | None]


@dataclass(unsafe_hash=True, repr=False)
class Location:
    """A place on this machine's disks. Its subclass `remote.urls.Url` does the same behind a URL.

    It need not exist. It hashes and pickles, and its `str` is as the user typed it, but for secrets.
    """

    path: str
    """An absolute path, or a URL without secrets."""
    typed: str = field(compare=False)
    seen: LookupCache | None = field(compare=False)

    remote = False
    is_http = False
    """A web server lists nothing and takes no writes."""
    streamed = False
    """Whether `file()` is read over the network, rather than from a disk or a whole copy on one."""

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
            child.parent = self  # Working it out again would take a tenth of the time to open a shard.
        return child

    def _at(self, path: str, typed: str) -> Self:
        return type(self)(path, typed, self.seen)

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
        """`path` with links followed, to tell whether two locations are one."""
        return self.path if self.remote else os.path.realpath(self.path)

    facts = property(lambda self: self.info)  # FORWARDER: facts -> info
    on_the_web = property(lambda self: self.is_http)  # FORWARDER: on_the_web -> is_http
    draft = property(lambda self: self.temporary_file)  # FORWARDER: draft -> temporary_file

    # Looking

    def info(self) -> FileInfo:
        """The size and version of this file. Raises `FileNotFoundError` if there is none."""
        if os.path.isdir(self.path):
            raise self.absent()
        try:
            status = os.stat(self.path)
        except (FileNotFoundError, NotADirectoryError):
            raise self.absent() from None
        if not stat.S_ISREG(status.st_mode):
            raise DataError(
                f"{self.path} is a pipe or a device, which cannot be read twice. Save it to a file."
            )
        # No program can set ctime, so it shows an edit that kept the size and put the date back.
        return FileInfo(status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}")

    def absent(self) -> FileNotFoundError:
        return FileNotFoundError(f"There is no file at {self}.")

    def is_file(self) -> bool:
        """A pipe or a link to nothing counts, so that it is reported rather than left out."""
        return self.exists() and not os.path.isdir(self.path)

    def exists(self) -> bool:
        """Whether a new file cannot take this name."""
        return os.path.lexists(self.path)

    def has(self, name: str) -> bool:
        """Whether this folder holds a file that may well be absent, such as a side file."""
        if self.seen and (listing := self.seen.listings.get(self.path)):
            return name in listing.files
        return self._has(name)

    def _has(self, name: str) -> bool:
        return (self / name).is_file()

    def listing(self, *, needed: bool = False) -> Listing | None:
        """What this folder holds. None if there is none, or a server will not list it and it is not `needed`."""
        listings = self.seen.listings if self.seen else {}
        try:
            if self.path not in listings:
                listings[self.path] = self._list()
        except PermissionError:
            if needed or not self.remote:
                raise
        return listings.get(self.path)

    def _list(self) -> Listing | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.path) as entries:
            kinds = {entry.name: entry.is_dir() for entry in entries}
            return Listing({name for name in kinds if not kinds[name]}, list(filter(kinds.get, kinds)))
        return None

    def names(self) -> list[str]:
        """The files and folders in this folder, which need not exist."""
        if listing := self.listing(needed=True):
            return sorted([*listing.files, *listing.folders])
        if not self.is_http and (self.is_file() or (not self.remote and self.parent.is_file())):
            raise NotADirectoryError(f"{self} is a file, or inside one, but must be a folder.")
        return []

    def is_glob(self) -> bool:
        """Whether this holds a wildcard. A file may have such a name, so look for that first."""
        return is_glob(self.typed)

    def glob(self) -> list[Self]:
        """The files and folders that match, in natural order. As in a shell, no wildcard takes hidden names."""
        found = {path.rstrip("/") for path in glob.glob(self.typed, recursive=True)}
        return [self._at(absolute(path), path) for path in sorted(found, key=natural_key)]

    # Reading

    def file(self, size: int | None = None) -> File:
        """This version of the file, to read by range.

        For a `streamed` file that is named after its content, `size` saves the request. Each read checks it.
        """
        return LocalFile(self.path)

    def open(self) -> IO[bytes]:
        """The content as a stream that can seek. A remote read fails if the file has been replaced."""
        return open(self.path, "rb")

    def read(self) -> bytes | None:
        """The whole content of a small file, or None if there is none."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), self.open() as stream:
            return stream.read()
        return None

    # Writing

    def temporary_file(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        """A file without a name, to fill and then `publish` in this folder. If not, it vanishes."""
        return atomic_write.temporary_file(self.path)

    def publish(self, draft: IO[bytes], *, replace: bool = True) -> None:
        """Makes `draft` this file, whole or not at all."""
        atomic_write.publish(draft, self.path, replace=replace)

    def write(self, data: bytes) -> None:
        """Makes `data` this file, whole or not at all."""
        with self.parent.temporary_file() as draft:
            draft.write(data)
            self.publish(draft)

    def create(self, data: bytes) -> bool:
        """Writes this file unless it exists, in one step, and says whether it now holds `data`."""
        os.makedirs(self.parent.path, exist_ok=True)
        with contextlib.suppress(FileExistsError), open(self.path, "xb") as file:
            file.write(data)
        return self.read() == data

    def delete(self, names: Iterable[str]) -> None:
        """Deletes those of these files in this folder that exist."""
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                os.unlink((self / name).path)


def require_file_name(file: Location) -> Location:
    """`file`, unless it names a folder."""
    if str(file).endswith("/") or os.path.isdir(file.path):
        raise IsADirectoryError(f"{file} is a folder. Name the file to write.")
    return file


def absolute(path: str) -> str:
    if ".." in path.split("/"):  # After a link, ".." is not what the text suggests.
        head, tail = os.path.split(path.rstrip("/"))
        path = os.path.join(os.path.realpath(head), tail)
    return os.path.abspath(path)


_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::)")
_NUMBER = re.compile(r"([0-9]+)")


def natural_key(name: str) -> tuple[tuple[tuple[str | int, ...], ...], str]:
    """Sorts paths folder by folder, with runs of digits as numbers, whatever the locale.

    >>> sorted(["part10.bin", "part2.bin"], key=natural_key)
    ['part2.bin', 'part10.bin']
    """
    return tuple(map(_runs, name.split("/"))), name


@lru_cache(64)
def _runs(part: str) -> tuple[str | int, ...]:
    runs = _NUMBER.split(part)
    runs[1::2] = map(int, runs[1::2])
    return tuple(runs)


def is_url(path: object) -> bool:
    """Whether `path` is text that begins with a protocol, such as `s3://`."""
    return isinstance(path, str) and "://" in path and _URL.match(path) is not None


def is_glob(path: str) -> bool:
    """Whether `path` holds a wildcard."""
    return any(mark in path for mark in "*?[")


as_file = require_file_name  # FORWARDER
