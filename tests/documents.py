"""Documents as plain lists, which tests hold stores and fine-tuning datasets to."""

from functools import partial
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

import jaxloader as jl
from jaxloader.corpus import ragged
from jaxloader.corpus.index import ShardIndex
from jaxloader.corpus.shards import Shard
from jaxloader.datasets.base import source_of
from jaxloader.datasets.rows import widen


class Document(NamedTuple):
    number: int
    ids: list[int]
    learned: list[bool]


def documents(lengths, *, masked=True, first=0):
    """No id comes twice, so that a row shows where each of its tokens came from."""
    rng, ends = np.random.default_rng(first), first + 1 + np.cumsum([0, *lengths])
    return [
        Document(n, list(range(ends[n], ends[n + 1])), (rng.random(length) < (0.7 if masked else 1)).tolist())
        for n, length in enumerate(lengths)
    ]


def _extent(values, dtype):
    return ragged.memory_extent(np.array(values, dtype))


def held(docs, cuts=(), dtypes=("u2", "u4", "i8")):
    """A corpus in memory with the column "number". A shard in which all is learned has no mask."""
    shards = []
    for n, (low, high) in enumerate(zip([0, *cuts], [*cuts, len(docs)], strict=True)):
        own = docs[low:high]
        mask = [flag for doc in own for flag in doc.learned]
        shards.append(
            Shard(
                "array",
                _extent([i for doc in own for i in doc.ids], dtypes[n % len(dtypes)]),
                ShardIndex(_extent(np.cumsum([len(doc.ids) for doc in own]), "i8")),
                mask=None if all(mask) else _extent(mask, "u1"),
                columns={"number": partial(np.array, [doc.number for doc in own], np.int64)},
            )
        )
    return jl.Corpus(shards)


@st.composite
def corpora(draw, longest=600):
    """Documents, and a corpus of them in up to three shards of which some may have no mask."""
    lengths = draw(st.lists(st.integers(0, 9) | st.integers(0, longest), min_size=1, max_size=12))
    cuts = sorted(draw(st.sets(st.integers(1, len(lengths)), max_size=2)) - {len(lengths)})
    unmasked = draw(st.sampled_from([0, *cuts, len(lengths)]))
    docs = documents(lengths, masked=False)[:unmasked] + documents(lengths)[unmasked:]
    return docs, held(docs, cuts)


def labels(doc):
    return [i if learned else -100 for i, learned in zip(doc.ids, doc.learned, strict=True)][1:]


def as_record(doc):
    return {"input_ids": doc.ids, "labels": [-100, *labels(doc)][: len(doc.ids)], "number": doc.number}


def all_rows(data, *columns):
    """Every row, as one batch of NumPy arrays."""
    return widen(source_of(data).rows(np.arange(len(data)), columns))
