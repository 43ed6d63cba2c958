"""Collects the output of `tokenize` into a corpus in memory."""

from functools import partial

import numpy as np

from jaxloader.corpus.columns import common_dtype
from jaxloader.corpus.corpus import Corpus
from jaxloader.corpus.index import ShardIndex
from jaxloader.corpus.manifest import TokenizerInfo
from jaxloader.corpus.output import TokenChunk
from jaxloader.corpus.ragged import memory_extent
from jaxloader.corpus.shards import Shard
from jaxloader.prepare.origins import OriginTable


class CorpusBuilder:
    """Takes chunks in order, and concatenates them into one corpus."""

    def __init__(self, dtype: np.dtype, column_names: tuple[str, ...], tokenizer: TokenizerInfo) -> None:
        self.tokens = 0
        self._tokenizer = tokenizer
        self._ids, self._ends = [np.empty(0, dtype)], [np.empty(0, np.int64)]
        self._columns: dict[str, list[np.ndarray]] = {name: [] for name in column_names}
        self._origins: list[OriginTable] = []

    def add(self, chunk: TokenChunk) -> None:
        self._ids.append(chunk.ids)
        if chunk.ends is not None and len(chunk.ends):
            self._ends.append(chunk.ends + self.tokens)
            for name, parts in self._columns.items():
                parts.append(chunk.columns[name])
            self._origins.append(OriginTable.concatenate([chunk.origins]))
        self.tokens += len(chunk.ids)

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
            origin=OriginTable.concatenate(self._origins).describe,
            columns={name: partial(np.asarray, column) for name, column in columns.items()},
            tokenizer=self._tokenizer,
        )
        return Corpus([shard])
