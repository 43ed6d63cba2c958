"""Shards, which describe one token file each, and their concatenation."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxloader.corpus.index import DocumentIndex, ShardIndex
from jaxloader.corpus.manifest import TokenizerInfo
from jaxloader.corpus.ragged import bounds_of
from jaxloader.spans import Span
from jaxloader.storage.concatenated import ConcatenatedArray
from jaxloader.storage.files import Extent, MemoryFile


class Shard(NamedTuple):
    """One token file or array, and what is known of its documents. It must pickle, including its functions."""

    format: str
    tokens: Extent
    documents: ShardIndex | None = None
    origin: Callable[[int], str | None] | None = None
    """Returns where the text of a document came from, given its number within the shard."""
    mask: Extent | None = None
    """A `uint8` for each token: 1 if it is learned as a label, and 0 if not. Without it, all are.

    Examples whose labels are not their ids have wider numbers here: see `text.tokenized.encode_labels`.
    """
    columns: Mapping[str, Callable[[], np.ndarray]] = {}
    """Each reads a value for every document: numbers, booleans, or text as `np.dtypes.StringDType`."""
    tokenizer: TokenizerInfo | None = None
    record: Callable[[int], Span] | None = None
    """If each document was made from one record: returns that record's span, to report in place of the ids'."""


_MAX_ONES = 1 << 24


class JoinedShards:
    """The concatenated shards that a corpus and all its views read.

    `first_documents` gives the number that spans report for each shard's first document.
    """

    def __init__(self, shards: Sequence[Shard], first_documents: Sequence[int] | None = None) -> None:
        self.shards = tuple(shards)
        tokens = [shard.tokens for shard in shards]
        indexes = [shard.documents for shard in shards if shard.documents]
        self.ids = ConcatenatedArray(tokens)
        self.index = DocumentIndex(tokens, indexes) if len(indexes) == len(shards) else None
        self._bounds = bounds_of([shard.tokens.length for shard in shards])
        counts = [shard.documents.ends.length if shard.documents else 0 for shard in shards]
        self.first_documents = first_documents or bounds_of(counts)[:-1].tolist()

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "mask"}

    @cached_property
    def mask(self) -> ConcatenatedArray | None:
        """Nonzero for each token that is learned as a label, or None if all tokens are."""
        if not any(shard.mask for shard in self.shards):
            return None
        longest = max(0 if shard.mask else shard.tokens.length for shard in self.shards)
        ones = MemoryFile(np.ones(min(longest, _MAX_ONES), np.uint8))
        extents = []
        for shard in self.shards:
            sizes = (min(left, _MAX_ONES) for left in range(shard.tokens.length, 0, -_MAX_ONES))
            extents += [shard.mask] if shard.mask else [Extent(ones, 0, n, ones.array.dtype) for n in sizes]
        return ConcatenatedArray(extents)

    def spans(self, start: int, stop: int) -> list[Span]:
        """Returns where tokens `start` to `stop` come from, split at the ends of files and documents."""
        if start >= stop:
            return []
        if self.index is None:
            low, high = self._bounds.searchsorted([start, stop - 1], "right").tolist()
            ends = self._bounds[low : high + 1]
        else:  # A file's end is a document's too.
            low, high = self.index.search(np.array([start, stop - 1])).tolist()
            ends = self.index.read(low, high + 1)
        spans = []
        for number, end in enumerate(np.minimum(ends, stop).tolist(), low):
            if end > start:
                spans.append(self._span(start, end, number))
                start = end
        return spans

    def _span(self, start: int, stop: int, document: int) -> Span:
        number = int(self._bounds.searchsorted(start, "right")) - 1
        shard, first = self.shards[number], int(self._bounds[number])
        file = shard.tokens.file.name or None
        if self.index is None:
            return Span(file=file, start=start - first, stop=stop - first)
        own = document - int(self.index.document_bounds[number])
        if shard.record:
            return shard.record(own)
        return Span(
            file=file,
            start=start - first,
            stop=stop - first,
            document=self.first_documents[number] + own,
            origin=shard.origin(own) if shard.origin else None,
        )


def join_shards(parts: Sequence[JoinedShards]) -> tuple[JoinedShards, list[int]]:
    """Concatenates the shards of `parts`, and returns where each part starts. A repeated part is held once."""
    distinct = list(dict.fromkeys(parts))
    if len(distinct) == 1:
        return parts[0], [0] * len(parts)
    firsts = dict(zip(distinct, bounds_of([part.ids.length for part in distinct]).tolist(), strict=False))
    shards = [shard for part in distinct for shard in part.shards]
    numbers = [number for part in distinct for number in part.first_documents]
    return JoinedShards(shards, numbers), [firsts[part] for part in parts]
