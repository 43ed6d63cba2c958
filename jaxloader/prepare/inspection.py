"""`inspect`, which describes a corpus in a few numbers."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jaxloader.arguments import flag
from jaxloader.corpus.corpus import Corpus, store_of
from jaxloader.corpus.load import Path, load_tokens
from jaxloader.corpus.manifest import MANIFEST_NAME, as_json
from jaxloader.corpus.store import Store
from jaxloader.prepare.verification import corpus_folder, require_manifest
from jaxloader.storage.discovery import StorageOptions
from jaxloader.terminal import progress

_BLOCK = 1 << 20
# A corpus with more blocks than this is only sampled.
_LOCAL_BLOCKS, _REMOTE_BLOCKS = 1024, 16


def inspect(
    path: Corpus | Path | Iterable[Path],
    *,
    dtype: DTypeLike | None = None,
    full: bool = False,
    storage_options: StorageOptions = None,
) -> dict[str, Any]:
    """Describes token data: its format, its size, the range of its ids and the lengths of its documents.

    Args:
        path: a `Corpus`, or anything that `load_tokens` opens.
        dtype: the dtype of the ids in a raw file, if it cannot be told from the content.
        full: read all of a very large corpus. By default, the range of ids, the lengths and "learned" then come
            from evenly spaced samples, and "sampled" is true.
        storage_options: settings for the fsspec filesystem of URLs.

    Returns:
        A dict that can be saved as JSON. Its keys are "format", "dtype", "files", "tokens", "documents", "min_id",
        "max_id", "lengths" (with "min", "max", "mean" and "histogram"), "tokenizer", "skipped" and "sampled". A
        value that the files do not record is None. A corpus with a loss mask also has "learned", the fraction of
        its tokens that are learned. A corpus with columns has their names in "columns".

    >>> import jaxloader as jl
    >>> info = inspect(jl.tokenize([{"text": "Hi"}, {"text": "there"}], "bytes"))
    >>> info["tokens"], info["documents"], info["lengths"]["max"]
    (9, 2, 6)
    """
    store = store_of(
        path if isinstance(path, Corpus) else load_tokens(path, dtype, storage_options=storage_options)
    )
    documents = store.document_count if store.has_ends else None
    longest = max(store.length, documents or 0)
    max_blocks = longest + 1 if flag("full", full) else _REMOTE_BLOCKS if store.remote else _LOCAL_BLOCKS
    skipped = None
    if store.tokenizer and isinstance(path, str | os.PathLike):
        folder = corpus_folder(path, storage_options)
        skipped = require_manifest(folder).skipped if folder.has(MANIFEST_NAME) else None
    smallest, largest, learned = _id_statistics(store, max_blocks)
    return {
        "format": store.format,
        "dtype": store.dtype.name,
        "files": len(store.shards),
        "tokens": store.length,
        "documents": documents,
        "min_id": smallest,
        "max_id": largest,
        "lengths": _length_statistics(store, max_blocks) if documents else None,
        "tokenizer": store.tokenizer and as_json(store.tokenizer),
        "skipped": skipped,
        "sampled": longest > max_blocks * _BLOCK,
        **({} if learned is None else {"learned": learned}),
        **({"columns": list(store.columns)} if store.columns else {}),
    }


def _starts(length: int, max_blocks: int) -> range:
    """Returns where the blocks to read start: all blocks, or at most `max_blocks` that are evenly spaced."""
    return range(0, length, max(_BLOCK, -(-length // max_blocks)))


def _id_statistics(store: Store, max_blocks: int) -> tuple[int | None, int | None, float | None]:
    """Returns the smallest and the largest id, and the fraction that is learned if there is a mask."""
    starts, lows, highs, read, learned = _starts(store.length, max_blocks), [], [], 0, 0
    with progress("reading", min(store.length, len(starts) * _BLOCK), " tokens") as bar:
        for start in starts:
            stop = min(start + _BLOCK, store.length)
            block, mask = store.read(start, stop), store.read_learned(start, stop)
            lows.append(int(block.min()))
            highs.append(int(block.max()))
            if mask is not None:
                read, learned = read + len(mask), learned + int(mask.sum())
            bar.update(len(block))
    return min(lows, default=None), max(highs, default=None), learned / read if read else None


def _length_statistics(store: Store, max_blocks: int) -> dict[str, object]:
    count = store.document_count
    floors = np.array([0, *(1 << power for power in range(63))])
    counts, lows, highs = np.zeros(len(floors), np.int64), [], []
    for start in _starts(count, max_blocks):
        begin = store.read_ends(start - 1, start) if start else 0
        lengths = np.diff(store.read_ends(start, min(start + _BLOCK, count)), prepend=begin)
        counts += np.bincount(floors.searchsorted(lengths, "right") - 1, minlength=len(floors))
        lows.append(int(lengths.min()))
        highs.append(int(lengths.max()))
    used = np.flatnonzero(counts)
    histogram = [
        {"min": int(floors[row]), "max": max(0, 2 * int(floors[row]) - 1), "documents": int(counts[row])}
        for row in range(used[0], used[-1] + 1)
    ]
    return {"min": min(lows), "max": max(highs), "mean": store.length / count, "histogram": histogram}
