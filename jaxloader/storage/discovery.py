"""From what a user has typed to locations."""

import collections
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from urllib.parse import unquote

from jaxloader.storage.locations import (
    Location,
    LookupCache,
    absolute,
    is_url,
    natural_key,
    require_file_name,
)
from jaxloader.storage.redaction import redact_url

StorageOptions = Mapping[str, object] | None
"""A user's `storage_options`."""


def locate(given: object, storage_options: StorageOptions = None) -> Location:
    """A user's path or URL. It remembers nothing: each question goes to the disk or the server.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as data:
    ...     (locate(data) / "a.txt").write(b"whole or not at all")
    ...     locate(data).names(), locate(f"{data}/a.txt").file().read(9, 3)
    (['a.txt'], b'not')
    """
    return replace(locate_all([given], storage_options)[0], seen=None)


def locate_all(
    given: Iterable[object],
    storage_options: StorageOptions = None,
    *,
    cache_dir: object = None,
    cache_limit: object = None,
) -> list[Location]:
    """A user's inputs, for one look at them. They share connections, and remember what they have listed.

    With `cache_dir`, the remote files that they open are kept there: whole, or with `cache_limit`, as they are read.
    """
    if not isinstance(storage_options, Mapping | None):
        raise TypeError(f"storage_options must be a dict, not {type(storage_options).__name__}")
    texts, seen = list(map(_text_of, given)), LookupCache({}, {})
    if any(map(is_url, texts)) or cache_dir is not None or cache_limit is not None:
        from jaxloader.storage.remote.urls import UrlResolver  # Local files need not wait for asyncio.

        servers = UrlResolver(storage_options or {}, cache_dir, cache_limit)
    return [servers.locate(text) if is_url(text) else Location(absolute(text), text, seen) for text in texts]


def locate_output_folder(given: object, storage_options: StorageOptions = None) -> Location:
    """Like `locate`, but refuses what takes no writes."""
    if (text := _text_of(given)).lower().startswith(("http://", "https://")):
        raise ValueError(
            f"{redact_url(text)} is on a web server. Write to a folder or a bucket (s3://, gs://)."
        )
    return locate(text, storage_options)


def locate_output_file(given: object, storage_options: StorageOptions = None) -> Location:
    """Like `locate_output_folder`, but refuses a folder."""
    return require_file_name(locate_output_folder(given, storage_options))


def _text_of(given: object) -> str:
    """A user's path or URL. One that names a local file becomes its path."""
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"expected a path or URL, not {given!r:.60} ({type(given).__name__})")
    text = os.fsdecode(given)
    if not text:
        raise ValueError("the path is empty")
    if text.startswith("file://"):
        text = text.removeprefix("file://")
        text = text if os.path.lexists(text) else unquote(text)
    return os.path.expanduser(text)


def walk(folder: Location, _above: tuple[str, ...] = ()) -> Iterator[tuple[Location, list[str], list[str]]]:
    """Like `os.walk`: each folder, with the names of its folders, in natural order, and of its files.

    A name that the caller removes from the folders is not entered. Links are followed, but not back up.
    """
    if (real := folder.real_path) in _above:
        return
    files, folders = folder.listing(needed=True) or ((), ())
    inner = sorted(folders, key=natural_key)
    yield folder, inner, sorted(files)
    for name in inner:
        yield from walk(folder / name, (*_above, real))


def list_files(location: Location) -> list[Location]:
    """The files that a file, folder or glob stands for, in natural order. Hidden ones count only if named."""
    literal = not location.is_glob() or location.exists()
    files = set()
    for match in [location] if literal else location.glob():
        if match.is_file():
            files.add(match)
            continue
        for folder, inner, names in walk(match):
            inner[:] = [name for name in inner if not name.startswith(".")]
            files.update(folder / name for name in names if not name.startswith("."))
    if not files:
        raise FileNotFoundError(f"There is no file at {location}. (Hidden files are read only if named.)")
    return sorted(files, key=lambda file: natural_key(file.path))


_NUMBERED = re.compile(r"(.*?)([0-9]+)([-_.]of[-_.]([0-9]{1,9})(?![0-9]).*)", re.DOTALL)
_TRAINING, _HELD_OUT = (
    re.compile(rf"(?<![a-z])({names})(?![a-z])", re.IGNORECASE)
    for names in ("train|training", "val|valid|validation|test|dev|eval")
)


def mixed_split_warnings(paths: Sequence[str]) -> Iterator[str]:
    """A warning if the files of one folder or glob are named for training and for evaluation."""
    shared = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071 (URLs are no paths to commonpath)
    if training := next((path for path in paths if _TRAINING.search(path, shared)), None):
        for path in paths:
            if _HELD_OUT.search(path, shared) and not _TRAINING.search(path, shared):
                yield f"{training} and {path} are read as one set of data. Use a glob for each split"
                return


def missing_shard_warnings(files: Sequence[Location]) -> Iterator[str]:
    """A warning for each set such as `part-00002-of-00004.bin` whose folder lacks a part."""
    matches = ((file, _NUMBERED.fullmatch(file.name)) for file in files if "of" in file.name)
    sets = {(file.parent, match.group(1, 3, 4)) for file, match in matches if match}
    for folder in sorted({folder for folder, _ in sets}, key=str):
        listed, numbers = folder.listing(), collections.defaultdict(set)
        for match in filter(None, map(_NUMBERED.fullmatch, listed.files if listed else ())):
            numbers[match.group(1, 3, 4)].add(int(match[2]))
        for key, present in sorted(numbers.items()):
            if (folder, key) in sets and len(present) < (total := int(key[2])):
                first = int(total in present and 0 not in present)
                absent = next(number for number in range(first, total + 1) if number not in present)
                yield (
                    f"{folder.path} holds {len(present):,} of the {total:,} files {key[0]}*{key[1]}: "
                    f"number {absent} is missing, so a part of the data is too. Copy or download the rest"
                )
