"""`split`: divides data into a training part and a held-out part."""

import hashlib
import json
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxloader.arguments import seed_value
from jaxloader.corpus.corpus import Corpus, as_corpus, store_of, store_with_documents
from jaxloader.corpus.store import Store
from jaxloader.datasets.example_base import FineTuningDataset, UnpackedDataset
from jaxloader.datasets.mixture import StreamedDataset
from jaxloader.datasets.tokens import TokenDataset
from jaxloader.records import iter_records, with_locations
from jaxloader.records.keeping import needed_value
from jaxloader.sampling.keys import Use, hash_words
from jaxloader.sampling.samplers import shuffled_indices
from jaxloader.terminal import counted

_MAX_MOVE_DIVISOR = 10
"""A cut moves to a document end by at most a tenth of the smaller part."""


def split(data: Any, fraction: float, *, seed: int | None = None, by: str | None = None) -> tuple[Any, Any]:
    """Divides data into two parts, such as a training set and a validation set.

    Args:
        data: A corpus, a token array, a list of records, or a dataset of examples such as a `ChatDataset`.
        fraction: The share of the first part, between 0 and 1. Without `seed` or `by`, that part is the first
            `round(fraction * len(data))` items, and a corpus is cut at a document's end if one is close.
        seed: If given, the items are chosen at random. The items of a corpus are then its documents, and each
            part keeps their order.
        by: The name of a column, or of a field of the records. Each item then goes to the side that a hash of its
            value and `seed` picks. So equal values stay together, and adding items moves none.

    Returns:
        Two lists for a list, two datasets for a dataset, and two corpora for a corpus or a token array. No ids are
        copied.

    >>> split(["a", "b", "c", "d"], 0.75)
    (['a', 'b', 'c'], ['d'])
    """
    if isinstance(data, TokenDataset):
        raise TypeError(
            "The windows of a TokenDataset overlap, so splitting it would leak training tokens into the "
            "held-out part. Split the corpus, and make a TokenDataset of each part."
        )
    if isinstance(data, StreamedDataset):
        raise TypeError(
            "A stream cannot be split, because its length is unknown. Hold out some of its files, filter the "
            "records by a hash in its build function, or make a corpus with tokenize and split that."
        )
    is_tokens = isinstance(data, Corpus) or (hasattr(data, "__array__") and getattr(data, "ndim", 0) == 1)
    is_records = isinstance(data, Sequence) and not isinstance(data, str | bytes | Mapping)
    if not (is_tokens or is_records or isinstance(data, FineTuningDataset)):
        raise TypeError(
            f"split takes a corpus, a token array, a list or a dataset of examples, not {type(data).__name__}. "
            "Open a file with load_tokens or load_records first, and split a mixture's sources one by one."
        )
    data, fraction = as_corpus(data) if is_tokens else data, _fraction(fraction)
    seed = None if seed is None else seed_value(seed)
    if by is not None:
        first = _in_first_part(_numbers(data, by), fraction, seed or 0)
        if first.all() or not first.any():
            raise ValueError(
                f"The values of {by!r} in {counted(len(first), 'item')} all fall on one side. Split by something with "
                "more distinct values, move the fraction towards 0.5, or try another seed."
            )
        return _subset(data, np.flatnonzero(first)), _subset(data, np.flatnonzero(~first))
    if is_tokens and seed is None:
        store = store_of(data)
        cut = _to_document_end(store, _cut(len(data), fraction))
        return Corpus(store.view(0, cut)), Corpus(store.view(cut, len(data)))
    use = "Cutting tokens in one place takes no seed. With seed=, split picks whole documents, so it"
    n = store_with_documents(data, use).document_count if is_tokens else len(data)
    cut = _cut(n, fraction)
    parts = np.split(np.arange(n) if seed is None else shuffled_indices(n, n, seed, 0), [cut])
    first, rest = (_subset(data, np.sort(part) if is_tokens else part) for part in parts)
    return first, rest


def _subset(data: Any, indices: np.ndarray) -> Any:
    if isinstance(data, Corpus | FineTuningDataset):
        return data.select(indices)
    items = [data[index] for index in indices.tolist()]
    return with_locations(items, data)  # So that errors still name the file and line.


def _fraction(fraction: object) -> float:
    if isinstance(fraction, bool) or not isinstance(fraction, numbers.Real):
        raise TypeError(f"fraction must be a number, such as 0.99, not {fraction!r:.60}")
    if not 0 < float(fraction) < 1:
        raise ValueError(f"fraction must lie between 0 and 1, such as 0.99, not {fraction}")
    return float(fraction)


def _cut(n: int, fraction: float) -> int:
    cut = round(fraction * n)
    if not 0 < cut < n:
        raise ValueError(
            f"A fraction of {fraction} of {counted(n, 'item')} leaves one part empty. Move it towards 0.5."
        )
    return cut


def _to_document_end(store: Store, cut: int) -> int:
    if not store.has_ends:
        return cut
    after = int(store.documents_at(np.array([cut]))[0])
    nearest = min(store.read_ends(max(0, after - 1), after + 1).tolist(), key=lambda end: abs(end - cut))
    return nearest if abs(nearest - cut) * _MAX_MOVE_DIVISOR <= min(cut, store.length - cut) else cut


def _in_first_part(values: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Returns which items go to the first part. docs/reference/order.md specifies this, and it can never change."""
    high, low = (values >> np.uint64(32)).astype(np.uint32), values.astype(np.uint32)
    return hash_words(Use.SPLIT, seed, high, low) < np.float64(fraction * 2**32)


def _numbers(data: object, by: object) -> np.ndarray:
    """Returns the `uint64` that represents each item's value."""
    if not isinstance(by, str):
        raise TypeError(f"by must be the name of a column or a field, not {by!r:.60}")
    if isinstance(data, Sequence):
        values = (needed_value(record, place, by, "by=") for record, place in iter_records(data))
        return np.fromiter(map(_number, values), np.uint64)
    if not isinstance(data, Corpus | UnpackedDataset):
        raise TypeError("A packed row holds many values of a column. Split first, and then pack each part.")
    if by not in data.columns:
        raise ValueError(
            f"There is no column {by!r} to split by; the columns are {list(data.columns)}. Add it with keep= or "
            "with_columns."
        )
    column = data.columns[by]
    if not isinstance(column, np.ndarray):
        raise ValueError(
            f"The column {by!r} has a value for each token. Split by a column with one value for each example."
        )
    if column.dtype.kind in "biu":
        return column.astype(np.uint64)
    return np.fromiter(map(_number, column), np.uint64, len(column))


def _number(value: object) -> int:
    value = _plain(value) if hasattr(value, "tolist") else value
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value) % 2**64
    if not isinstance(value, str):
        value = json.dumps(value, sort_keys=True, separators=(",", ":"), default=_plain)
    return int.from_bytes(hashlib.sha256(value.encode(errors="surrogatepass")).digest()[:8], "big")


def _plain(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)
