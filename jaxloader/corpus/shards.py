"""What a format's reader finds in a file: where the ids lie, and what else is known of its documents."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxloader.corpus.index import DocumentIndex, ShardIndex
from jaxloader.corpus.manifest import TokenizerInfo
from jaxloader.corpus.ragged import bounds_of
from jaxloader.spans import Span
from jaxloader.storage.extent import Extent
from jaxloader.storage.files import MemoryFile
from jaxloader.storage.joined import JoinedArray


class Shard(NamedTuple):
    """One token file, or one array. It must pickle, with its functions."""

    format: str
    tokens: Extent
    documents: ShardIndex | None = None
    origin: Callable[[int], str | None] | None = None
    """Names the text of a document, given its number within the shard."""
    mask: Extent | None = None
    """A `uint8` for each token: 1 if it is learned as a label, and 0 if not. Without it, all are.

    Examples whose labels are not their ids have wider numbers here: see `text.tokenized.marks_of`.
    """
    columns: Mapping[str, Callable[[], np.ndarray]] = {}
    """Each reads a value for every document: numbers, booleans, or text as `np.dtypes.StringDType`."""
    tokenizer: TokenizerInfo | None = None
    record: Callable[[int], Span] | None = None
    """Where each document was made of one record: names that record, in place of a span of the ids."""


_ONES = 1 << 24


class JoinedShards:
    """`first_documents` gives the number by which spans name each shard's first document."""

    def __init__(self, shards: Sequence[Shard], first_documents: Sequence[int] | None = None) -> None:
        self.shards = tuple(shards)
        tokens = [shard.tokens for shard in shards]
        indexes = [shard.documents for shard in shards if shard.documents]
        self.ids = JoinedArray(tokens)
        self.index = DocumentIndex(tokens, indexes) if len(indexes) == len(shards) else None
        self._bounds = bounds_of([shard.tokens.length for shard in shards])
        counts = [shard.documents.ends.length if shard.documents else 0 for shard in shards]
        self.first_documents = first_documents or bounds_of(counts)[:-1].tolist()

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "mask"}

    @cached_property
    def mask(self) -> JoinedArray | None:
        """Not 0 for each token that is learned, or None if all are."""
        if not any(shard.mask for shard in self.shards):
            return None
        longest = max(0 if shard.mask else shard.tokens.length for shard in self.shards)
        ones = MemoryFile(np.ones(min(longest, _ONES), np.uint8))
        extents = []
        for shard in self.shards:
            sizes = (min(left, _ONES) for left in range(shard.tokens.length, 0, -_ONES))
            extents += [shard.mask] if shard.mask else [Extent(ones, 0, n, ones.array.dtype) for n in sizes]
        return JoinedArray(extents)

    def spans(self, start: int, stop: int) -> list[Span]:
        """Where tokens `start` to `stop` lie, cut at the bounds of files and documents."""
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
    """The shards of all `parts` as one, and where each part begins. A part that comes twice is held once."""
    distinct = list(dict.fromkeys(parts))
    if len(distinct) == 1:
        return parts[0], [0] * len(parts)
    firsts = dict(zip(distinct, bounds_of([part.ids.length for part in distinct]).tolist(), strict=False))
    shards = [shard for part in distinct for shard in part.shards]
    numbers = [number for part in distinct for number in part.first_documents]
    return JoinedShards(shards, numbers), [firsts[part] for part in parts]


Index = ShardIndex  # FORWARDER
