"""Helpers for tests that compare batches."""

import contextlib
from unittest import mock

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import jaxloader as jl
from jaxloader.corpus.corpus import array_shard
from jaxloader.corpus.shards import ShardIndex
from jaxloader.loading import pipeline


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(got), np.asarray(wanted))


def numbered(rows, context_len=4, first=0):
    """A dataset in which each row's first input is `first` plus its index."""
    return jl.TokenDataset(np.arange(first, first + rows + context_len, dtype=np.int32), context_len)


def firsts(batch):
    return np.asarray(batch.inputs)[:, 0].tolist()


def corpus_of(documents, mask=None, dtype=np.uint16):
    """A corpus in memory with these documents, and perhaps a flag for each token that says if it is learned."""
    ids = array_shard(np.array([token for document in documents for token in document], dtype))
    ends = array_shard(np.cumsum([len(document) for document in documents])).tokens
    mask = None if mask is None else array_shard(np.array(mask, np.uint8)).tokens
    return jl.Corpus([ids._replace(documents=ShardIndex(ends), mask=mask)])


@contextlib.contextmanager
def compiling_at_once():
    """Iterators made here wait for their programs, so that a short test reaches the steps that use them."""
    with mock.patch.object(pipeline, "in_background", lambda work: work()):
        yield


def layouts():
    """Each kind of `sharding`, on the 8 CPU devices."""
    devices = np.array(jax.devices("cpu"))
    grid = Mesh(devices.reshape(4, 2), ("data", "model"))
    explicit = Mesh(devices.reshape(2, 4), ("data", "model"), axis_types=(AxisType.Explicit,) * 2)
    return {
        "none": None,
        "device": devices[3],
        "single": jax.sharding.make_single_device_sharding(devices[5]),
        "mesh": jax.make_mesh((8,), ("data",), devices=list(devices)),
        "mesh with a short axis": Mesh(devices[:4].reshape(1, 4), ("model", "data")),
        "mesh of one": Mesh(devices[6:7], ("data",)),
        "tensor": NamedSharding(grid, PartitionSpec("data")),
        "both axes": NamedSharding(grid, PartitionSpec(("model", "data"))),
        "sequence": NamedSharding(explicit, PartitionSpec("data", "model")),
        "sequence alone": NamedSharding(grid, PartitionSpec(None, "data")),
        "replicated": NamedSharding(grid, PartitionSpec()),
        "shuffled devices": Mesh(devices[[5, 2, 7, 0, 3, 6, 1, 4]], ("data",)),
    }


def write_documents(path, tokens, ends):
    """A datatrove file, which states where its documents end."""
    np.array(tokens, "<u2").tofile(path)
    np.array(ends, "<u8").tofile(f"{path}.index")
    path.with_name(f"{path.name}.metadata").write_text("gpt2|2\n")
    return jl.load_tokens(path)
