"""`load_tokens`: opens local or remote token files of any format as one corpus."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import compress
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from jaxloader.corpus import file_warnings
from jaxloader.corpus.corpus import Corpus
from jaxloader.corpus.discovery import FileFinder, TokenFile, abbreviate
from jaxloader.corpus.formats.base import Candidate
from jaxloader.corpus.formats.raw import AmbiguousWidthError
from jaxloader.corpus.formats.registry import FORMATS
from jaxloader.corpus.shards import Shard
from jaxloader.errors import DataError
from jaxloader.storage.discovery import StorageOptions, locate_all
from jaxloader.storage.files import HEAD_BYTES
from jaxloader.storage.locations import natural_key
from jaxloader.terminal import warn

Path = str | os.PathLike[str]
T = TypeVar("T")
U = TypeVar("U")

_PARALLEL_OPENS = 16


def load_tokens(
    path: Path | Iterable[Path],
    dtype: DTypeLike | None = None,
    *,
    storage_options: StorageOptions = None,
    cache_dir: Path | None = None,
    cache_limit: int | None = None,
) -> Corpus:
    """Opens token files as one lazy sequence of ids. Each file's format is detected from its content.

    Args:
        path: A file, Megatron prefix, folder, glob or URL, or a list of these. A list keeps its order; a
            folder or glob is in natural name order, with `2` before `10`.
        dtype: The type of the ids in files that have no header. It is needed only if their content does
            not show it.
        storage_options: Passed to the fsspec filesystem of each URL: credentials, an endpoint, headers.
        cache_dir: A local folder to download whole remote files to, once. Without it, only the ranges that
            are asked for are read.
        cache_limit: The most bytes to keep in `cache_dir`. With it, nothing is downloaded ahead: what is read
            is kept, and the least recently used data is removed to make room.

    Returns:
        A `Corpus`. Only headers and a few samples have been read so far.

    Raises:
        FileNotFoundError: A file is missing, or a glob matches nothing.
        DataError: A file is damaged, is not token ids, or needs `dtype`.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as data:
    ...     np.save(f"{data}/part2.npy", [5, 6, 7])
    ...     np.save(f"{data}/part10.npy", [8, 9])
    ...     corpus = load_tokens(f"{data}/part*.npy")
    ...     len(corpus), corpus[1:4]
    (5, array([6, 7, 8]))
    """
    stated = _id_dtype(dtype)
    given = locate_all(_entries(path), storage_options, cache_dir=cache_dir, cache_limit=cache_limit)
    slow = any(location.slow for location in given)
    finder = FileFinder()
    groups = _map(finder.find, given, slow)
    # A list such as sorted(glob("data/*")) names a token file and its side files.
    named = {file.location for group in groups for file in group if not file.by_side_file}
    files = [file for group in groups for file in group if not (file.by_side_file and file.location in named)]

    # Masks and offsets are filtered by name first, since many of them would not even open.
    auxiliary = file_warnings.AuxiliaryFiles(asked=set(given))
    files = auxiliary.filter_by_name(files)
    opened = list(_open_all(files, stated, slow))
    wanted = auxiliary.filter(files, [each.looks_auxiliary for each in opened])
    shards = [each.shard for each in compress(opened, wanted)]
    _check(shards, stated)

    if skipped := sorted(set(finder.skipped), key=natural_key):
        warn(
            f"Skipped files that are not token files: {abbreviate(skipped)}. To read them, name them, or match them "
            "with a glob."
        )
    for warning in (
        *auxiliary.warnings(),
        *file_warnings.file_set_warnings(groups, given),
        *file_warnings.shard_warnings(shards),
    ):
        warn(warning)
    return Corpus(shards)


def _id_dtype(dtype: DTypeLike | None) -> np.dtype | None:
    if dtype is None:
        return None
    try:
        if (result := np.dtype(dtype)).kind in "iu":
            return result
    except (TypeError, ValueError):
        pass
    # A mapping is not shown, because it is probably storage_options, which may hold secrets.
    given = "a mapping" if isinstance(dtype, Mapping) else f"{dtype!r:.60}"
    raise TypeError(f"dtype must be an integer type such as 'uint16' or 'uint32', not {given}")


def _entries(path: Path | Iterable[Path]) -> list[str]:
    single = isinstance(path, str | bytes | os.PathLike | Mapping | Corpus)
    entries = []
    for entry in path if isinstance(path, Iterable) and not single and not hasattr(path, "read") else [path]:
        if not isinstance(entry, str | bytes | os.PathLike):
            raise TypeError(
                f"path must be a file, folder, glob or URL, or a list of these, not {type(entry).__name__}. "
                "An array of ids needs no loading: pass it to TokenDataset."
            )
        entries.append(os.fsdecode(entry))
    if not entries:
        raise FileNotFoundError("path is an empty list: it names no token files")
    if "" in entries:
        raise FileNotFoundError("path is an empty string: it names no token file")
    # A set has no order, and Path.glob gives the disk's, which differs between hosts.
    return entries if isinstance(path, Sequence | np.ndarray) else sorted(entries, key=natural_key)


def _map(work: Callable[[T], U], items: Sequence[T], parallel: bool) -> list[U]:
    if not parallel or len(items) == 1:
        return [work(item) for item in items]
    pool = ThreadPoolExecutor(_PARALLEL_OPENS)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class _Opened(NamedTuple):
    shard: Shard
    looks_auxiliary: bool = False


def _open(token_file: TokenFile, dtype: np.dtype | None) -> _Opened | AmbiguousWidthError:
    if token_file.listed:
        return _Opened(token_file.listed())
    file = token_file.location.file()
    candidate = Candidate(token_file.location, file, file.read(0, HEAD_BYTES), dtype)
    try:
        shard = next(shard for format in FORMATS.values() if (shard := format.read(candidate)))
    except AmbiguousWidthError as error:
        return error
    return _Opened(shard, file_warnings.looks_auxiliary(shard, candidate.head))


def _open_all(files: list[TokenFile], dtype: np.dtype | None, parallel: bool) -> Iterator[_Opened]:
    results = _map(partial(_open, dtype=dtype), files, parallel)
    # A short last shard may not show how wide its ids are, so it takes the width of the other raw files.
    raw = [each.shard for each in results if isinstance(each, _Opened) and each.shard.format == "raw"]
    widths = {shard.tokens.dtype for shard in raw}
    for file, result in zip(files, results, strict=True):
        if isinstance(result, AmbiguousWidthError) and len(widths) == 1 and widths <= set(result.plausible):
            result = _open(file, *widths)
        if isinstance(result, AmbiguousWidthError):
            raise DataError(*result.args)
        yield result


def _check(shards: list[Shard], dtype: np.dtype | None) -> None:
    for shard in shards:
        # An empty shard is allowed if it has an index, because parallel writers leave such shards.
        if not shard.tokens.length and not (shard.documents and any(s.tokens.length for s in shards)):
            raise DataError(
                f"{shard.tokens.file.name} is empty: it holds 0 tokens. Write it again, or leave it out."
            )
    if dtype is not None and not any(shard.format == "raw" for shard in shards):
        for shard in shards:
            if shard.tokens.length and shard.tokens.dtype.name != dtype.name:
                raise DataError(
                    f"{shard.tokens.file.name} is a {shard.format} file of {shard.tokens.dtype.name} ids, "
                    f"but dtype={dtype.name!r} was passed. Leave dtype out: it is for files with no header."
                )
