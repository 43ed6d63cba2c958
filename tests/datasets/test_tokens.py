import itertools
import pickle

import grain
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxloader as jl
from tests.batches import assert_same, corpus_of, write_documents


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


@st.composite
def cuttings(draw):
    documents = draw(st.lists(st.lists(st.integers(1, 4), max_size=12), min_size=1, max_size=8))
    documents[draw(st.integers(0, len(documents) - 1))] += [3, 4]
    size, length = sum(map(len, documents)), draw(st.integers(1, 40))
    isolation = draw(st.sampled_from([None, {}, {"eos_id": 1}, {"bos_id": 2}]))
    return {
        "documents": documents,
        "mask": draw(st.none() | st.lists(st.booleans(), min_size=size, max_size=size)),
        "chosen": draw(st.none() | st.lists(st.integers(0, len(documents) - 1), min_size=1, max_size=9)),
        "length": length,
        "stride": draw(st.integers(1, length)),
        "options": {
            "score_once": draw(st.booleans()),
            "isolate_documents": isolation is not None,
            **(isolation or {}),
        },
    }


def plain_rows(documents, mask, chosen, length, stride, options):
    """Each row's inputs, labels, segment ids, positions and document numbers, a token at a time."""
    flags = iter(mask or itertools.repeat(True))
    marked = [
        [(token, next(flags), number) for token in document] for number, document in enumerate(documents)
    ]
    picked = [marked[number] for number in chosen or range(len(marked))]
    tokens = [(*item, at == len(items)) for items in picked for at, item in enumerate(items, 1)]
    rows, scored = [], 0
    for start in range(0, len(tokens), stride):
        if start + length >= len(tokens) and not (options["score_once"] and scored < len(tokens) - 1):
            break
        row, segment, position = [], 1, 0
        for at in range(start, min(start + length, len(tokens) - 1)):
            (token, _, number, ends), (label, learned, _, _) = tokens[at], tokens[at + 1]
            ends = token == 1 if "eos_id" in options else label == 2 if "bos_id" in options else ends
            ends = ends and options["isolate_documents"]
            learned = learned and not ends and not (options["score_once"] and at < scored)
            row.append([token, label if learned else -100, segment, position, number + 1])
            segment, position = (segment + 1, 0) if ends else (segment, position + 1)
        scored = start + length
        rows.append(row + [[0, -100, 0, 0, 0]] * (length - len(row)))
    return rows


@pytest.mark.slow
@settings(max_examples=150)
@given(cuttings())
def test_masks_selections_markers_and_columns_equal_a_plain_loop(case):
    corpus = corpus_of(case["documents"], case["mask"]).with_columns(
        number=np.arange(len(case["documents"])) + 1
    )
    corpus = (
        corpus if case["chosen"] is None else corpus.select(np.array(case["chosen"]) - len(case["documents"]))
    )
    data, expected = (
        jl.TokenDataset(corpus, case["length"], case["stride"], **case["options"]),
        plain_rows(**case),
    )
    assert len(data) == len(expected)
    if expected:
        batch = jl.DataLoader(data, 2 * len(data), columns=["number"]).host_batch(0)
        found = [batch.inputs, batch.labels, batch.segment_ids, batch.positions, batch.columns["number"]]
        assert (batch.segment_ids is not None) == case["options"]["isolate_documents"]
        for array, wanted in zip(found, np.moveaxis(expected * 2, 2, 0), strict=True):
            assert array is None or array.tolist() == wanted.tolist()


@pytest.mark.parametrize(
    ("count", "length", "stride"), [(1000, 256, 256), (1000, 256, 100), (257, 256, 1), (2, 9, 3)]
)
def test_score_once_makes_each_token_but_the_first_a_label_once(count, length, stride):
    loader = jl.DataLoader(
        jl.TokenDataset(range(count), length, stride, score_once=True), 4, shuffle=True, epochs=1
    )
    assert sorted(label for b in loader.to_grain() for label in b.labels[b.loss_mask]) == list(
        range(1, count)
    )
    assert loader.usage(len(loader))["main"].learned_tokens == count - 1
    assert loader.explain(loader.find(-1)[0])[loader.find(-1)[1]].spans[-1].stop == count


def test_a_mask_holds_for_its_own_source_in_a_mixture():
    masked, plain = (jl.TokenDataset(corpus_of([[1, 2, 3, 4]], mask), 3) for mask in ([1, 0, 1, 0], None))
    batch = jl.DataLoader(jl.mix({"a": masked, "b": plain}, {"a": 1, "b": 1}), 2).host_batch(0)
    assert batch.labels.tolist() == [[-100, 3, -100], [2, 3, 4]]


def test_a_state_is_refused_under_other_scoring_or_another_marker():
    def batches(**options):
        return iter(
            jl.DataLoader(jl.TokenDataset(range(41), 4, 4, isolate_documents=True, **options), 2, prefetch=0)
        )

    next(saved := batches(eos_id=3))
    for options in ({"bos_id": 3}, {"eos_id": 3, "score_once": True}):
        with pytest.raises(jl.StateError):
            batches(**options).set_state(saved.get_state())


@pytest.mark.slow
def test_segments_on_the_device_equal_those_on_the_host_across_words_of_bits():
    rng = np.random.default_rng(0)
    tokens = np.concatenate([rng.integers(0, most, 400) for most in (1, 2, 30, 1000)])
    loader = jl.DataLoader(jl.TokenDataset(tokens, 131, 25, isolate_documents=True, eos_id=0), 59)
    assert_same(jax.device_get(loader.on_device().batch(0)), loader.host_batch(0))


@pytest.mark.filterwarnings("error")
def test_an_end_id_that_has_no_effect_or_is_not_the_corpuss_is_told(tmp_path):
    (tmp_path / "a.txt").write_text("some text")
    jl.tokenize(tmp_path / "a.txt", "bytes", tmp_path / "corpus")
    corpus = jl.load_tokens(tmp_path / "corpus")
    jl.TokenDataset(corpus, 4, isolate_documents=True, eos_id=256)
    with pytest.warns(UserWarning, match="eos_id is 2, but .* the id 256 closes each document"):
        jl.TokenDataset(corpus, 4, isolate_documents=True, eos_id=2)
    with pytest.warns(UserWarning, match="bos_id is 256, but .* no id opens each document"):
        jl.TokenDataset(corpus, 4, isolate_documents=True, bos_id=256)
    with pytest.warns(UserWarning, match="no effect without isolate_documents=True"):
        jl.TokenDataset(corpus, 4, eos_id=256)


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


@given(st.integers(1, 6), st.integers(1, 9), st.integers(0, 30), st.integers(0, 30))
def test_covering_gives_the_rows_that_hold_a_stretch(length, stride, start, stop):
    data = jl.TokenDataset(range(30), length, stride)
    expected = [i for i, (x, y) in enumerate(data) if {*x, *y} & set(range(start, stop))]
    rows = data.covering(start, stop)
    assert list(rows) == expected and rows.start <= rows.stop


def test_covering_refuses_offsets_past_the_end_and_warns_of_a_stop_there():
    data = jl.TokenDataset(range(100), 10, 10)
    for start, stop in ((100, 101), (180, 200), (180, 20)):
        with pytest.raises(ValueError, match="past the end of this dataset's 100 tokens"):
            data.covering(start, stop)
    with pytest.warns(UserWarning, match="past the end"):
        assert data.covering(75, 200) == range(7, 9)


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
        ({"isolate_documents": True, "bos_id": 128_000}, ValueError, "cannot occur among uint16"),
        ({"bos_id": 1}, ValueError, "Pass the two together"),
        ({"isolate_documents": True, "bos_id": 1, "eos_id": 1}, ValueError, "no eos_id"),
        ({"score_once": True, "stride": 3}, ValueError, "stride 3 is above context_len 2"),
        ({"isolate_documents": "no"}, TypeError, "True or False"),
    ],
)
def test_bad_arguments_fail_at_once(options, error, message):
    with pytest.raises(error, match=message):
        jl.TokenDataset(np.arange(9, dtype=np.uint16), **{"context_len": 2} | options)
