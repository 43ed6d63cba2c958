"""Columns keep their values exactly, and do not pile up when a corpus is derived in a loop."""

import gc
import pickle
import weakref

import numpy as np
import pytest

import jaxloader as jl
from jaxloader.corpus.output import TokenChunk
from jaxloader.corpus.writer import ShardWriter
from jaxloader.storage.discovery import locate

BIG = 2**53 + 1


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return jl.load_tokens(
        jl.convert([[1, 2], [3], [4, 5, 6]], tmp_path_factory.mktemp("corpus"), "jaxloader")
    )


def examples(values):
    return jl.ExampleDataset([{"input_ids": [1, 2]}] * len(values), 4).with_columns(value=values)


def test_a_replaced_column_is_freed(corpus):
    first = corpus.with_columns(score=np.zeros(3), other=[1, 2, 3])
    old = weakref.ref(first.columns["score"].base)
    derived = [
        each.with_columns(score=np.ones(2)) for each in (first.select([0, 1]), jl.split(first, 0.5)[0])
    ]
    derived.append(first.with_columns(score=np.ones(3)))
    del first
    gc.collect()
    assert old() is None and [each.columns["other"].tolist() for each in derived] == [
        [1, 2],
        [1, 2],
        [1, 2, 3],
    ]


@pytest.mark.parametrize("select", [False, True])
def test_a_corpus_can_be_derived_any_number_of_times(corpus, select):
    corpus = corpus.with_columns(name=["a", "b", "c"])
    for number in range(1201):
        corpus = (corpus.select([1, 2, 0]) if select else corpus).with_columns(score=[number] * 3)
    columns = pickle.loads(pickle.dumps(corpus)).columns
    assert ("".join(columns["name"]), columns["score"][0]) == ("bca" if select else "abc", 1200)


def test_a_token_dataset_that_is_remade_in_a_loop_frees_the_old_columns(corpus):
    data = jl.TokenDataset(corpus.with_columns(name=["a", "b", "c"], score=np.zeros(3)), 2)
    old = weakref.ref(data.tokens.columns["score"].base)
    for number in range(1201):
        data = jl.TokenDataset(data.tokens.with_columns(score=[number] * 3), 2)
    assert old() is None
    loader = pickle.loads(pickle.dumps(jl.DataLoader(data, 1, columns=["score"])))
    assert loader.host_batch(0).columns["score"].tolist() == [[1200, 1200]]


@pytest.mark.parametrize("values", [[BIG, 0.5], [0.5, BIG]])
@pytest.mark.parametrize("out", [False, True])
def test_keep_refuses_an_integer_that_a_float_would_round(tmp_path, values, out):
    records = [{"text": "Hi", "value": value} for value in values]
    with pytest.raises(jl.DataError, match=f"integer {BIG}"):
        jl.tokenize(records, "bytes", tmp_path / "corpus" if out else None, keep=["value"])


@pytest.mark.parametrize("big", [BIG, -BIG, np.int64(BIG), 2**63 - 1, 2**64 - 1])
def test_an_integer_that_a_float_would_round_is_refused(corpus, big):
    with pytest.raises(jl.DataError, match=f"integer {big}, which would be rounded"):
        corpus.with_columns(value=[big, 0.5, 1])
    with pytest.raises(jl.DataError, match=f"integer {big}, which would be rounded"):
        jl.concat([examples([0.5]), examples([big])]).columns["value"]


@pytest.mark.parametrize("values", [[2**53, 0.5], [2**60, 0.5], [2**64 - 1, 5], [5, 2**64 - 1]])
def test_numbers_that_one_type_holds_are_kept_exactly(values):
    assert examples(values).columns["value"].tolist() == values
    assert jl.concat([examples([value]) for value in values]).columns["value"].tolist() == values


def written(folder, values):
    with ShardWriter(locate(str(folder)), np.uint16) as writer:
        for value in values:
            writer.add(TokenChunk(np.array([1]), np.array([1]), columns={"value": np.array([value])}))
        return np.load(folder / writer.publish(0, 0).column_files["value"]).tolist()


def test_a_column_that_changes_type_while_it_is_written_is_exact_or_refused(tmp_path):
    for values in ([BIG, 2**64 - 1, 7], [True, 3, 0.5]):
        assert written(tmp_path, values) == values
    for values in ([BIG, 0.5], [0.5, BIG], [-1, 2**64 - 1], [2**64 - 1, -1]):
        with pytest.raises((jl.DataError, TypeError), match=r"'value' .*holds both"):
            written(tmp_path, values)
