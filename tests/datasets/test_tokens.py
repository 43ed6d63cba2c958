import pickle

import grain
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxloader as jl
from tests.batches import assert_same, write_documents


def isolated_row(tokens, ends, start, length):
    """One row, a token at a time."""
    labels, segment_ids, positions, segment, position = [], [], [], 1, 0
    for at in range(start, start + length):
        labels.append(-100 if at + 1 in ends else tokens[at + 1])
        segment_ids.append(segment)
        positions.append(position)
        segment, position = (segment + 1, 0) if at + 1 in ends else (segment, position + 1)
    inputs = np.array(tokens[start : start + length])
    return jl.Batch(
        inputs, np.array(labels), segment_ids=np.array(segment_ids), positions=np.array(positions)
    )


@given(st.lists(st.integers(0, 2**31 - 1), min_size=1, max_size=40), st.integers(1, 12), st.integers(1, 15))
def test_windows_equal_a_plain_loop(tokens, length, stride):
    expected = [
        (tokens[s : s + length], tokens[s + 1 : s + length + 1])
        for s in range(0, len(tokens) - length, stride)
    ]
    data = jl.TokenDataset(tokens, length, stride)
    assert len(data) == len(expected)
    assert [(x.tolist(), y.tolist()) for x, y in data] == expected


@given(
    st.lists(st.sampled_from([0, 1, 65535]), min_size=10, max_size=40), st.integers(1, 9), st.integers(1, 5)
)
def test_isolation_by_end_id_equals_a_plain_loop(tokens, length, stride):
    data = jl.TokenDataset(np.array(tokens, np.uint16), length, stride, isolate_documents=True, eos_id=0)
    ends = {at + 1 for at, token in enumerate(tokens) if token == 0}
    batch = jl.DataLoader(data, len(data)).host_batch(0)
    for index in range(len(data)):
        expected = isolated_row(tokens, ends, index * stride, length)
        assert_same(data[index], expected)
        assert batch.labels[index].tolist() == expected.labels.tolist()
        assert batch.segment_ids[index].tolist() == expected.segment_ids.tolist()


def test_isolation_uses_document_ends_unless_an_end_id_is_given(tmp_path):
    tokens, ends = list(range(300, 330)), [1, 2, 9, 16, 30]
    corpus = write_documents(tmp_path / "a.ds", tokens, ends)
    by_ends, by_id = (jl.TokenDataset(corpus, 7, isolate_documents=True, eos_id=eos) for eos in (None, 304))
    loader = jl.DataLoader(by_ends, 23)
    for index in range(23):
        assert_same(by_ends[index], isolated_row(tokens, ends, index, 7))
        assert_same(by_id[index], isolated_row(tokens, [5], index, 7))
    assert_same(loader.on_device().batch(0), loader.host_batch(0))


def test_positions_do_not_wrap_in_very_long_rows():
    row = jl.TokenDataset(np.ones(70_001, np.uint8), 70_000, isolate_documents=True, eos_id=0)[0]
    assert row.positions.tolist() == list(range(70_000))


def test_rows_index_like_a_list_and_are_copies():
    tokens = np.arange(6, dtype=np.int32)
    data = jl.TokenDataset(tokens, 2)
    assert (
        data[-1].inputs.tolist() == [3, 4]
        and data[-1].inputs.dtype == np.int32
        and data[0].segment_ids is None
    )
    data[0].inputs[:] = 9
    assert tokens[0] == 0
    for index in (4, -5):
        with pytest.raises(IndexError):
            data[index]


def test_it_is_a_grain_source_and_pickles_as_its_paths(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(100_000, dtype=np.int32))
    data = jl.TokenDataset(jl.load_tokens(tmp_path / "a.npy"), 4)
    assert grain.MapDataset.source(data).batch(2)[1].inputs.tolist() == [[2, 3, 4, 5], [3, 4, 5, 6]]
    assert len(pickle.dumps(data)) < 5000
    assert_same(pickle.loads(pickle.dumps(data))[77], data[77])


@pytest.mark.parametrize(
    ("dtype", "bad", "vocab_size", "cause"),
    [
        (np.int8, -1, 1000, "is negative"),
        (np.int16, -7, None, "is negative"),
        (np.int64, -(2**40), None, "is negative"),
        (np.uint32, 2**31, None, "does not fit in int32"),
        (np.int64, 2**32 + 1, None, "does not fit in int32"),
        (np.uint64, 2**63, None, "does not fit in int32"),
        (np.uint16, 50, 50, "is not below vocab_size 50"),
    ],
)
def test_a_bad_id_is_named_with_its_place_and_never_wraps(tmp_path, dtype, bad, vocab_size, cause):
    tokens = np.ones(20, dtype)
    tokens[13] = bad
    np.save(tmp_path / "ids.npy", tokens)
    data = jl.TokenDataset(jl.load_tokens(tmp_path / "ids.npy"), 4, vocab_size=vocab_size)
    assert data[8].labels.tolist() == [1] * 4
    with pytest.raises(jl.DataError, match=rf"Id {bad} at token 13 .*ids\.npy.* {cause}"):
        data[9]


@given(st.integers(1, 6), st.integers(1, 9), st.integers(0, 40), st.integers(0, 40))
def test_covering_gives_the_rows_that_hold_a_stretch(length, stride, start, stop):
    data = jl.TokenDataset(range(30), length, stride)
    expected = [i for i, (x, y) in enumerate(data) if {*x, *y} & set(range(start, stop))]
    assert list(data.covering(start, stop)) == expected


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"context_len": 0}, ValueError, "context_len must be"),
        ({"context_len": "8"}, TypeError, "context_len must be an integer"),
        ({"stride": 0}, ValueError, "stride must be"),
        ({"vocab_size": 0}, ValueError, "vocab_size must be"),
        ({"eos_id": 9, "vocab_size": 9}, ValueError, "eos_id must be from 0 to 8"),
        ({"isolate_documents": True}, ValueError, "Pass eos_id="),
        ({"isolate_documents": True, "eos_id": 128_001}, ValueError, "cannot occur among uint16"),
        ({"isolate_documents": "no"}, TypeError, "True or False"),
    ],
)
def test_bad_arguments_fail_at_once(options, error, message):
    with pytest.raises(error, match=message):
        jl.TokenDataset(np.arange(9, dtype=np.uint16), **{"context_len": 2} | options)
