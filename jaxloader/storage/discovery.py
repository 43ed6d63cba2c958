"""Turns the paths, folders, globs and URLs that a user gives into locations and lists of files."""

import collections
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from urllib.parse import unquote

from jaxloader.storage.locations import (
    Location,
    LookupCache,
    absolute_path,
    is_url,
    natural_key,
    require_file_name,
)
from jaxloader.storage.redaction import redact_url

StorageOptions = Mapping[str, object] | None
"""The `storage_options` argument, which is passed on to fsspec."""

_SHARD_NAME = re.compile(r"(.*?)([0-9]+)([-_.]of[-_.]([0-9]{1,9})(?![0-9]).*)", re.DOTALL)
_TRAINING_SPLIT, _EVALUATION_SPLIT = (
    re.compile(rf"(?<![a-z])({names})(?![a-z])", re.IGNORECASE)
    for names in ("train|training", "val|valid|validation|test|dev|eval")
)


def locate(given: object, storage_options: StorageOptions = None) -> Location:
    """Returns the location of a path or URL. It caches nothing, so it always sees the current state.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as data:
    ...     (locate(data) / "a.txt").write(b"whole or not at all")
    ...     locate(data).names(), locate(f"{data}/a.txt").file().read(9, 3)
    (['a.txt'], b'not')
    """
    return replace(locate_all([given], storage_options)[0], lookups=None)


def locate_all(
    given: Iterable[object],
    storage_options: StorageOptions = None,
    *,
    cache_dir: object = None,
    cache_limit: object = None,
) -> list[Location]:
    """Returns the locations of a user's inputs. They share connections, and cache what they look up.

    With `cache_dir`, the remote files that they open are stored there. These are whole copies, or with
    `cache_limit`, only the pages that have been read.
    """
    if not isinstance(storage_options, Mapping | None):
        raise TypeError(f"storage_options must be a dict, not {type(storage_options).__name__}.")
    paths, lookups = list(map(_path_or_url, given)), LookupCache({}, {})
    if any(map(is_url, paths)) or cache_dir is not None or cache_limit is not None:
        # This is imported late, so that programs with only local files do not import asyncio.
        from jaxloader.storage.remote.urls import UrlResolver

        resolver = UrlResolver(storage_options or {}, cache_dir, cache_limit)
    return [
        resolver.locate(path) if is_url(path) else Location(absolute_path(path), path, lookups)
        for path in paths
    ]


def locate_output_folder(given: object, storage_options: StorageOptions = None) -> Location:
    """Like `locate`, but refuses a location that cannot be written to."""
    if (path := _path_or_url(given)).lower().startswith(("http://", "https://")):
        raise ValueError(
            f"{redact_url(path)} is on a web server. Write to a folder or a bucket (s3://, gs://)."
        )
    return locate(path, storage_options)


def locate_output_file(given: object, storage_options: StorageOptions = None) -> Location:
    """Like `locate_output_folder`, but also refuses a folder."""
    return require_file_name(locate_output_folder(given, storage_options))


def _path_or_url(given: object) -> str:
    """Returns `given` as a string. A file:// URL becomes a path."""
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"Expected a path or URL, not {given!r:.60} ({type(given).__name__}).")
    text = os.fsdecode(given)
    if not text:
        raise ValueError("The path is empty.")
    if text.startswith("file://"):
        text = text.removeprefix("file://")
        text = text if os.path.lexists(text) else unquote(text)
    return os.path.expanduser(text)


def walk(folder: Location, _parents: tuple[str, ...] = ()) -> Iterator[tuple[Location, list[str], list[str]]]:
    """Like `os.walk`, yields each folder with the names of its subfolders (in natural order) and of its files.

    The caller can skip a subfolder by removing its name. Symbolic links are followed, unless they form a cycle.
    """
    if (real := folder.real_path) in _parents:
        return
    files, folders = folder.listing(needed=True) or ((), ())
    subfolders = sorted(folders, key=natural_key)
    yield folder, subfolders, sorted(files)
    for name in subfolders:
        yield from walk(folder / name, (*_parents, real))


def list_files(location: Location) -> list[Location]:
    """Returns the files of a path, folder or glob, in natural order. A hidden file must be named to be included."""
    literal = not location.is_glob() or location.exists()
    files = set()
    for match in [location] if literal else location.glob():
        if match.is_file():
            files.add(match)
            continue
        for folder, subfolders, names in walk(match):
            subfolders[:] = [name for name in subfolders if not name.startswith(".")]
            files.update(folder / name for name in names if not name.startswith("."))
    if not files:
        raise FileNotFoundError(
            f"There is no file at {location}. (Hidden files are read only if you name them.)"
        )
    return sorted(files, key=lambda file: natural_key(file.path))


def mixed_split_warnings(paths: Sequence[str]) -> Iterator[str]:
    """Yields a warning if some of these files are named as training data and others as evaluation data."""
    shared = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 (commonpath does not handle URLs)
    if training := next((path for path in paths if _TRAINING_SPLIT.search(path, shared)), None):
        for path in paths:
            if _EVALUATION_SPLIT.search(path, shared) and not _TRAINING_SPLIT.search(path, shared):
                yield f"{training} and {path} are read as one set of data. Pass a separate glob for each split."
                return


def missing_shard_warnings(files: Sequence[Location]) -> Iterator[str]:
    """Yields a warning for each set of shards, such as `part-00002-of-00004.bin`, that is incomplete."""
    matches = ((file, _SHARD_NAME.fullmatch(file.name)) for file in files if "of" in file.name)
    # A set is identified by its folder and by its prefix, suffix and total.
    sets = {(file.parent, match.group(1, 3, 4)) for file, match in matches if match}
    for folder in sorted({folder for folder, _ in sets}, key=str):
        listing, numbers = folder.listing(), collections.defaultdict(set)
        for match in filter(None, map(_SHARD_NAME.fullmatch, listing.files if listing else ())):
            numbers[match.group(1, 3, 4)].add(int(match[2]))
        for key, present in sorted(numbers.items()):
            prefix, suffix, total = key[0], key[1], int(key[2])
            if (folder, key) in sets and len(present) < total:
                first = int(total in present and 0 not in present)  # Shards are numbered from 0 or from 1.
                missing = next(number for number in range(first, total + 1) if number not in present)
                yield (
                    f"{folder.path} holds {len(present):,} of the {total:,} files {prefix}*{suffix}: "
                    f"number {missing} is missing, so the data is incomplete. Copy or download the other files."
                )
