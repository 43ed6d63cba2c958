"""Other loaders over the same token file, each set up as its own documentation advises."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grain
import jax
import numpy as np


class Windows:
    """A row at a time, as Grain and PyTorch want a dataset. It pickles as its path, for worker processes."""

    def __init__(self, path: Path, context_len: int) -> None:
        self.path, self.context_len = path, context_len
        self.tokens = np.asarray(np.memmap(path, np.uint16, "r"))

    def __reduce__(self) -> tuple[Any, ...]:
        return Windows, (self.path, self.context_len)

    def __len__(self) -> int:
        return (len(self.tokens) - 1) // self.context_len

    def __getitem__(self, index: int) -> np.ndarray:
        start = index * self.context_len
        return self.tokens[start : start + self.context_len + 1].astype(np.int32)


def _placed(windows: Any) -> Any:
    windows = np.asarray(windows)
    return jax.device_put((windows[:, :-1], windows[:, 1:]))


def grain_rows(path: Path, batch_size: int, context_len: int) -> Iterator[Any]:
    """A row an element, with the threads off, as Grain advises for data in memory."""
    rows = grain.MapDataset.source(Windows(path, context_len)).shuffle(0).repeat().batch(batch_size)
    return map(_placed, rows.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)))


def pytorch(path: Path, batch_size: int, context_len: int, workers: int = 0) -> Iterator[Any]:
    """A map-style dataset in a shuffling `DataLoader`, with persistent workers if it has any."""
    import torch

    options = {"persistent_workers": True, "multiprocessing_context": "spawn"} if workers else {}
    loader: Any = torch.utils.data.DataLoader(
        Windows(path, context_len),  # type: ignore[arg-type]
        batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=workers,
        **options,  # type: ignore[arg-type]
    )
    return map(_placed, itertools.chain.from_iterable(itertools.repeat(loader)))


def hugging_face(path: Path, batch_size: int, context_len: int) -> Iterator[Any]:
    """Rows cut beforehand into an Arrow table in memory, shuffled, and read by `iter` in NumPy format."""
    import datasets
    import pyarrow

    tokens, width = np.fromfile(path, np.uint16), context_len + 1
    column = pyarrow.FixedSizeListArray.from_arrays(tokens[: len(tokens) // width * width], width)
    table = datasets.Dataset(pyarrow.table({"ids": column}), fingerprint="rows").with_format(
        "numpy", dtype=np.int32
    )
    for epoch in itertools.count():
        for batch in table.shuffle(epoch, keep_in_memory=True).iter(batch_size, drop_last_batch=True):
            yield _placed(batch["ids"])


def nanogpt(path: Path, batch_size: int, context_len: int) -> Iterator[Any]:
    """nanoGPT's way: a new map for each batch, random starts, and x and y stacked from int64 tensors."""
    import torch

    while True:
        tokens = np.memmap(path, np.uint16, "r")
        starts = torch.randint(len(tokens) - context_len, (batch_size,))
        sides = []
        for shift in (0, 1):
            rows = [tokens[start + shift : start + shift + context_len].astype(np.int64) for start in starts]
            sides.append(torch.stack(list(map(torch.from_numpy, rows))).numpy())
        yield jax.device_put(tuple(sides))
