"""Collects the output of `tokenize` into a corpus in memory."""

from functools import partial

import numpy as np

from jaxloader.corpus.columns import common_dtype
from jaxloader.corpus.corpus import Corpus
from jaxloader.corpus.index import ShardIndex
from jaxloader.corpus.manifest import TokenizerInfo
from jaxloader.corpus.output import Chunk, Origins, describe_origin
from jaxloader.corpus.ragged import memory_extent, offsets
from jaxloader.corpus.shards import Shard


class CorpusBuilder:
    """Takes chunks in order, and concatenates them into one corpus."""

    def __init__(self, dtype: np.dtype, column_names: tuple[str, ...], tokenizer: TokenizerInfo) -> None:
        self.tokens = 0
        self._tokenizer = tokenizer
        self._ids, self._ends = [np.empty(0, dtype)], [np.empty(0, np.int64)]
        self._columns: dict[str, list[np.ndarray]] = {name: [] for name in column_names}
        self._sources: dict[tuple[str, str | None], int] = {}
        self._runs = [np.empty((0, 3), np.int64)]

    def add(self, chunk: Chunk) -> None:
        self._ids.append(chunk.ids)
        if chunk.ends is not None and len(chunk.ends):
            self._ends.append(chunk.ends + self.tokens)
            for name, parts in self._columns.items():
                parts.append(chunk.columns[name])
            self._runs.append(np.array(list(map(self._as_numbers, chunk.origins)), np.int64))
        self.tokens += len(chunk.ids)

    def _as_numbers(self, run: Origins) -> tuple[int, int, int]:
        return self._sources.setdefault((run.file, run.unit), len(self._sources)), run.number, run.count

    def build(self) -> Corpus:
        columns = {
            name: np.concatenate(parts, dtype=common_dtype(name, parts), casting="unsafe")
            if parts
            else np.empty(0)
            for name, parts in self._columns.items()
        }
        shard = Shard(
            "array",
            memory_extent(np.concatenate(self._ids)),
            ShardIndex(memory_extent(np.concatenate(self._ends))),
            origin=_OriginTable(list(self._sources), np.concatenate(self._runs)),
            columns={name: partial(np.asarray, column) for name, column in columns.items()},
            tokenizer=self._tokenizer,
        )
        return Corpus([shard])


class _OriginTable:
    """Says where each document came from. It holds arrays, since an object for each document would be far larger.

    Each row of `runs` is an index into `sources`, the number of a line or record, and a count of documents.
    """

    def __init__(self, sources: list[tuple[str, str | None]], runs: np.ndarray) -> None:
        self._sources, self._runs, self._first_documents = sources, runs, offsets(runs[:, 2])

    def __call__(self, document: int) -> str:
        run = int(self._first_documents.searchsorted(document, "right")) - 1
        source, number, _ = self._runs[run].tolist()
        return describe_origin(*self._sources[source], number + document - int(self._first_documents[run]))
