"""Checks that what a user passes to a loader or a mixture is a dataset."""

from collections.abc import Mapping
from os import PathLike

from jaxloader.aliases import Dataset
from jaxloader.corpus.corpus import Corpus
from jaxloader.datasets.tokens import TokenDataset
from jaxloader.errors import DataError
from jaxloader.sampling.samplers import MAX_SIZE
from jaxloader.terminal import counted


def check_dataset(data: Dataset, name: str) -> None:
    """Raises unless a loader can draw rows from `data`. The message begins with `name`."""
    if isinstance(data, Corpus):
        raise TypeError(f"{name} is a corpus. Cut it into rows first: TokenDataset(corpus, context_len).")
    if isinstance(data, str | bytes | PathLike):
        raise TypeError(
            f"{name} is a path or text. Open it first: TokenDataset(load_tokens(path), context_len)."
        )
    if isinstance(data, Mapping) and data and 0 not in data:
        raise TypeError(
            f"{name} is a mapping with the keys {list(data)[:5]}. Pass one of its datasets, or mix(sources, weights)."
        )
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise TypeError(
            f"{name} must have len() and integer indexing, which {type(data).__name__} lacks. "
            "If it is an iterable that fits in memory, pass list(it)."
        )
    if len(data) > MAX_SIZE:
        raise ValueError(
            f"{name} has over 2**62 rows. If it repeats forever, remove that: the loader repeats it."
        )
    if len(data) == 0 and isinstance(data, TokenDataset):
        raise DataError(
            f"{name} has no rows: its corpus holds {counted(len(data.tokens), 'token')}, and a row with context_len "
            f"{data.context_len} needs {2 if data.score_once else data.context_len + 1}. Use more tokens or a "
            "smaller context_len."
        )
    if len(data) == 0:
        raise DataError(f"{name} is empty: it has 0 rows, so there is nothing to put into a batch.")
