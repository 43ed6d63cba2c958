"""`verify`, which checks a corpus folder against its manifest."""

import os
from concurrent.futures import ThreadPoolExecutor

from jaxloader.corpus.formats.folder import open_shard, read_manifest
from jaxloader.corpus.manifest import MANIFEST_NAME, Manifest
from jaxloader.corpus.output import Summary, summarize
from jaxloader.corpus.writer import checksum
from jaxloader.errors import DataError
from jaxloader.storage.discovery import StorageOptions, locate
from jaxloader.storage.locations import Location
from jaxloader.terminal import counted, progress

_THREADS = 8
_NAMED_FILES = 20


def verify(path: str | os.PathLike[str], *, storage_options: StorageOptions = None) -> Summary:
    """Checks that a corpus folder is complete and undamaged, for example after copying it.

    Every file is read, and its checksum is compared with the one in the manifest.

    Args:
        path: a folder or URL that `tokenize` or `convert` wrote.
        storage_options: settings for the fsspec filesystem of a URL.

    Returns:
        A summary with `path`, `dtype`, `tokens`, `documents`, `shards` and `skipped`.

    Raises:
        DataError: if any file is damaged or missing. The message names the files.

    >>> import tempfile
    >>> import jaxloader as jl
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     verify(jl.tokenize([{"text": "Hi"}], "bytes", folder)).tokens
    3
    """
    folder = corpus_folder(path, storage_options)
    manifest = require_manifest(folder)
    if found := check_files(folder, manifest):
        more = [f"and {len(found) - _NAMED_FILES:,} more"] if len(found) > _NAMED_FILES else []
        raise DataError(
            "\n  ".join([f"{folder} has {counted(len(found), 'bad file')}:", *found[:_NAMED_FILES], *more])
            + "\nRestore them from a copy, or make the corpus again with --overwrite."
        )

    def compare_counts(number: int) -> None:
        for read in open_shard(folder, manifest, number, lazily=False).columns.values():
            read()

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(compare_counts, range(len(manifest.shards))))
    return summarize(str(folder), manifest)


def corpus_folder(path: str | os.PathLike[str], storage_options: StorageOptions) -> Location:
    """Locates a corpus folder, given its path or, as `load_tokens` allows, the path of its manifest."""
    location = locate(path, storage_options)
    return location.parent if location.name == MANIFEST_NAME else location


def require_manifest(folder: Location) -> Manifest:
    """Reads the manifest of a corpus folder, and raises an error if there is none."""
    if manifest := read_manifest(folder):
        return manifest
    raise (DataError if folder.names() else FileNotFoundError)(
        f"{folder} is not a corpus folder: there is no {folder / MANIFEST_NAME}. Only a folder "
        "written by `jaxloader tokenize` or `jaxloader convert` has checksums."
    )


def check_files(folder: Location, manifest: Manifest) -> list[str]:
    """Returns a message for each file of a corpus that is missing or damaged."""
    pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="jaxloader-verify")
    try:
        checks = [
            [pool.submit(check_file, folder / n, s.sha256[n]) for n in s.files] for s in manifest.shards
        ]
        found = []
        with progress("verifying", manifest.tokens, " tokens") as bar:
            for shard, futures in zip(manifest.shards, checks, strict=True):
                found += [text for future in futures if (text := future.result())]
                bar.update(shard.tokens)
        return found
    finally:
        pool.shutdown(cancel_futures=True)


def check_file(file: Location, expected: str) -> str | None:
    """Returns a message if the file is missing or does not have the expected checksum."""
    try:
        with file.open() as stream:
            found = checksum(stream)
    except FileNotFoundError:
        return f"{file.name} is missing"
    return None if found == expected else f"{file.name} has the checksum {found[:12]}, not {expected[:12]}"
