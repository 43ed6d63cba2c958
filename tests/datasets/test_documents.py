"""Example datasets as documents: made of a corpus, selected, joined and packed, with their columns."""

import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxloader as jl
from tests.documents import all_rows, as_record, corpora, documents, held, labels
from tests.pages import ROOT
from tests.text_helpers import PLAIN_CHAT, assistant, small_bpe, user

pytestmark = pytest.mark.filterwarnings("ignore:Of ")
SUM = {"instruction": "1+1", "output": "2"}
PAIR = {"prompt": "p", "chosen": "a", "rejected": "b"}


def fit(docs, width, on_overflow):
    """The examples that the guide describes."""
    for doc in docs:
        starts = range(0, max(1, len(doc.ids) - 1), width) if on_overflow == "split" else [0]
        for s in starts if on_overflow != "drop" or len(doc.ids) <= width + 1 else []:
            yield doc._replace(ids=doc.ids[s : s + width + 1], learned=doc.learned[s : s + width + 1])


def assert_holds(data, examples, width):
    """`data` has these examples, a row each, and so has its packing, a segment each."""
    data = pickle.loads(pickle.dumps(data))
    assert data.columns["number"].tolist() == [doc.number for doc in examples]
    learned = [sum(doc.learned[1:]) for doc in examples]
    assert (data.stats.tokens, data.stats.learned_tokens, data.stats.nothing_to_learn) == (
        sum(len(doc.ids[1:]) for doc in examples),
        sum(learned),
        learned.count(0),
    )
    if not examples:
        return
    batch = all_rows(data, "number")
    assert batch.inputs.tolist() == [(doc.ids[:-1] + [0] * width)[:width] for doc in examples]
    assert batch.labels.tolist() == [(labels(doc) + [-100] * width)[:width] for doc in examples]
    assert batch.columns["number"].tolist() == [doc.number for doc in examples]

    batch = all_rows(jl.pack(data), "number")
    segments = [
        (
            batch.inputs[r, own].tolist(),
            batch.labels[r, own].tolist(),
            batch.columns["number"][r, own].tolist(),
        )
        for r, row in enumerate(batch.segment_ids)
        for own in (row == k for k in range(1, row.max() + 1))
    ]
    expected = [
        (doc.ids[:-1], labels(doc), [doc.number] * len(doc.ids[1:])) for doc in examples if doc.ids[1:]
    ]
    assert sorted(segments) == sorted(expected)
    assert not batch.columns["number"][batch.segment_ids == 0].any()


@pytest.mark.slow
@settings(max_examples=50)
@given(corpora(), st.integers(1, 400), st.sampled_from(["truncate", "drop", "split"]), st.data())
def test_rows_and_columns_stay_aligned_through_overflow_select_concat_and_pack(
    case, width, on_overflow, data
):
    docs, corpus = case
    width = max(width, len(corpus) // 50)
    of_corpus = jl.ExampleDataset(corpus, width, on_overflow=on_overflow)
    of_records = jl.ExampleDataset(map(as_record, docs), width, on_overflow=on_overflow, keep=["number"])
    examples = list(fit(docs, width, on_overflow))
    assert_holds(of_corpus, examples, width)
    assert_holds(of_records, examples, width)
    assert of_corpus.stats == of_records.stats

    others = documents([width + 1, 2], first=20_000)
    joined = jl.concat([of_records, jl.ExampleDataset(held(others), width), of_corpus, of_records])
    examples = [*examples, *others, *examples, *examples]
    indices = [*data.draw(st.lists(st.integers(0, len(examples) - 1), max_size=20)), -1]
    assert_holds(joined.select(indices), [examples[n] for n in indices], width)


def test_split_documents_give_every_token_but_the_first_as_a_label_once():
    docs = documents([1, 2, 8, 9, 10, 17, 18, 100], masked=False)
    data = jl.ExampleDataset(held(docs), 8, on_overflow="split")
    batch = all_rows(jl.pack(data))
    assert sorted(batch.labels[batch.loss_mask].tolist()) == [i for doc in docs for i in doc.ids[1:]]
    assert (data.stats.records, data.stats.truncated, data.stats.longest) == (8, 0, 99)


def test_long_documents_are_told_or_refused():
    corpus = held(documents([3, 20, 30]))
    with pytest.warns(UserWarning, match="Of 3 documents, 2 truncated.* 29 would hold.*'split'"):
        jl.ExampleDataset(corpus, 8)
    with pytest.warns(UserWarning, match="2 dropped"):
        jl.ExampleDataset(corpus, 8, on_overflow="drop")
    with pytest.raises(jl.DataError, match="document 1: the example has 19 tokens"):
        jl.ExampleDataset(corpus, 8, on_overflow="error")


@pytest.mark.parametrize(("bad", "dtype"), [(-1, "i2"), (2**31, "u4"), (2**32 + 5, "i8")])
@pytest.mark.parametrize("place", [0, 2])
def test_an_id_that_no_batch_can_hold_is_named(bad, dtype, place):
    docs = documents([3, 3])
    docs[1].ids[place] = bad
    data = jl.ExampleDataset(held(docs, dtypes=[dtype]), 4)
    for rows in (data, jl.pack(data)):
        with pytest.raises(jl.DataError, match=f"Id {bad} at .*document 1"):
            rows[-1]


def test_joined_examples_keep_their_files_lines_and_stop_ids(tmp_path):
    (tmp_path / "sums.jsonl").write_text(f"{json.dumps(SUM)}\n" * 2)
    (tmp_path / "web.jsonl").write_text('{"text": "a"}\n{"text": "b"}\n')
    jl.tokenize(tmp_path / "web.jsonl", "bytes", tmp_path / "corpus", workers=1)
    sums = jl.AlpacaDataset(tmp_path / "sums.jsonl", "bytes", 64)
    chats = jl.ChatDataset([{"messages": [user("a"), assistant("b")]}], "bytes", 64, template=PLAIN_CHAT)
    both = jl.concat([sums, jl.ExampleDataset(jl.load_tokens(tmp_path / "corpus").select([1]), 64), chats])
    spans = [span for row in jl.DataLoader(both, 4).explain(0) for span in row.spans]
    assert [(span.origin, span.document, span.record) for span in spans] == [
        ("sums.jsonl:1", None, 0),
        ("sums.jsonl:2", None, 1),
        ("web.jsonl:2", 1, None),
        (None, None, 0),
    ]
    assert both.stop_ids == (256,) and jl.concat([sums, sums]).prompt(SUM) == sums.prompt(SUM)
    with pytest.raises(ValueError, match="several templates"):
        both.prompt(SUM)
    with pytest.raises(ValueError, match="different tokenizers"):
        jl.concat([both.select([2]), jl.AlpacaDataset([SUM], small_bpe(), 64)])
    with pytest.raises(ValueError, match="different tokenizers"):
        jl.concat(
            [
                jl.ExampleDataset(jl.load_tokens(tmp_path / "corpus"), 64),
                jl.AlpacaDataset([SUM], small_bpe(), 64),
            ]
        )


@pytest.mark.filterwarnings("ignore:The labels of")
def test_labels_that_are_not_the_ids_survive_joining_and_packing():
    plain = jl.ExampleDataset([{"input_ids": [1, 2, 3]}], 4)
    odd = jl.ExampleDataset([{"input_ids": [4, 5, 0], "labels": [9, -100, 2**31 - 1]}], 4)
    assert jl.pack(jl.concat([plain, odd]))[0].labels.tolist() == [2, 3, -100, 2**31 - 1]


@pytest.mark.parametrize(
    ("parts", "error", "cause"),
    [
        (lambda a: [], ValueError, "at least one"),
        (lambda a: a, TypeError, "list of fine-tuning datasets"),
        (lambda a: [a, jl.pack(a)], TypeError, "item 1 is a PackedDataset"),
        (lambda a: [a, jl.TokenDataset(range(99), 64)], TypeError, "mix"),
        (lambda a: [a, jl.PreferenceDataset([PAIR], "bytes", 64)], TypeError, "Pairs join only pairs"),
        (lambda a: [a, jl.AlpacaDataset([SUM], "bytes", 65)], ValueError, "context_len=65"),
    ],
)
def test_what_cannot_be_one_dataset_is_refused(parts, error, cause):
    with pytest.raises(error, match=cause):
        jl.concat(parts(jl.AlpacaDataset([SUM], "bytes", 64)))


def test_joined_data_has_the_columns_that_all_parts_have():
    data = jl.AlpacaDataset([SUM], "bytes", 64)
    both = jl.concat([data.with_columns(a=[1], b=[1], c=[1]), data.with_columns(a=[2.5], c=["x"])])
    assert list(both.columns) == ["a", "c"] and both.columns["a"].tolist() == [1, 2.5]
    with pytest.raises(jl.DataError, match="text in some parts"):
        both.columns["c"]


def test_states_tell_views_and_joins_apart():
    corpus, records = held(documents([5] * 4)), [as_record(doc) for doc in documents([5] * 4)]
    views = [
        jl.ExampleDataset(part, 8) for part in (corpus.select([0, 1]), corpus.select([1, 0]), records[:2])
    ]
    views += [jl.concat([a.select([0]), b.select([1])]) for a, b in (views[:2], views[1:3], views[2:0:-1])]
    views += [jl.pack(jl.ExampleDataset(corpus, 8)), jl.pack(jl.ExampleDataset(corpus, 8)).select([1, 0])]
    states = [json.dumps(iter(jl.DataLoader(view, 1, prefetch=0)).get_state()) for view in views]
    assert len(set(states)) == len(views)


def test_kept_fields_become_columns_of_their_own_kind(monkeypatch):
    monkeypatch.setattr("jaxloader.datasets.building._CHUNK_CHARACTERS", 1)
    records = [
        {**SUM, "Label": True, "score": 1, "id": np.int64(2**40), "answer": "é"},
        {**SUM, "Label": False, "score": 0, "id": 0, "answer": "dropped", "output": "x" * 99},
        {**SUM, "Label": False, "score": 0.5, "id": -1, "answer": ""},
    ]
    data = jl.AlpacaDataset(records, "bytes", 64, on_overflow="drop", keep=["label", "score", "id", "answer"])
    assert {name: (column.tolist(), column.dtype.kind) for name, column in data.columns.items()} == {
        "label": ([True, False], "b"),
        "score": ([1, 0.5], "f"),
        "id": ([2**40, -1], "i"),
        "answer": (["é", ""], "T"),
    }
    assert not hasattr(jl.pack(data), "columns")


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ({}, "no value for 'x'.*'instruction', 'output'"),
        ({"x": None}, "no value for 'x'"),
        ({"x": [1]}, "is a list"),
        ({"x": 2**64}, "up to 64 bits"),
        ({"x": "1"}, "is the text '1', but it is a number in record 0"),
    ],
)
def test_a_field_that_cannot_be_kept_is_named(second, cause):
    with pytest.raises(jl.DataError, match=f"record 1: .*{cause}"):
        jl.AlpacaDataset([{**SUM, "x": 1}, {**SUM, **second}], "bytes", 64, keep="x")


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"keep": ["index"]}, ValueError, "reserved"),
        ({"keep": {"a": "b"}}, TypeError, "list of the names"),
        ({"keep": [1]}, TypeError, "must be text"),
        ({"on_error": "ignore"}, ValueError, "'raise', 'skip'"),
        ({"on_overflow": "split"}, ValueError, "on_overflow"),
    ],
)
def test_bad_options_are_refused(options, error, cause):
    with pytest.raises(error, match=cause):
        jl.AlpacaDataset([SUM], "bytes", 64, **options)


def test_a_corpus_takes_no_options_of_records():
    with pytest.raises(TypeError, match="without keep"):
        jl.ExampleDataset(held(documents([3])), 8, keep=["number"])
    with pytest.raises(TypeError, match="ExampleDataset"):
        jl.AlpacaDataset(held(documents([3])), "bytes", 8)


@pytest.mark.filterwarnings("ignore:.*left out")
def test_the_path_of_a_corpus_is_not_read_as_records():
    with pytest.raises(TypeError, match="load_tokens"):
        jl.ExampleDataset(ROOT / "tests/fixtures/corpus-v1", 8)


def test_bad_records_are_skipped_counted_and_the_first_five_named(tmp_path):
    good = json.dumps(PAIR)
    (tmp_path / "a.jsonl").write_text("\n".join(['{"prompt": oops}', good, *['{"prompt": "p"}'] * 5, good]))
    with pytest.warns(UserWarning, match="Of 8 records, 6 skipped") as told:
        data = jl.PreferenceDataset(tmp_path / "a.jsonl", "bytes", 64, on_error="skip")
    assert [n for n in range(9) if f"a.jsonl, line {n}" in str(told[0].message)] == [1, 3, 4, 5, 6]
    assert (len(told), len(data), data.stats.skipped, data.stats.records) == (1, 2, 6, 8)
    assert [row.spans[0].origin for row in jl.DataLoader(data, 2).explain(0)] == ["a.jsonl:2", "a.jsonl:8"]
    with pytest.raises(jl.DataError, match="All 2 records are bad"):
        jl.AlpacaDataset([{"question": "q"}] * 2, "bytes", 64, on_error="skip")


def test_a_record_that_fails_in_the_tokenizer_is_named_or_skipped():
    class Picky:
        def encode(self, text):
            return [-1 if letter == "!" else ord(letter) for letter in text]

    records = [SUM, {**SUM, "output": "2!"}, SUM]
    with pytest.raises(jl.DataError, match="record 1: "):
        jl.AlpacaDataset(records, Picky(), 64)
    stats = jl.AlpacaDataset(records, Picky(), 64, on_error="skip").stats
    assert (stats.records, stats.examples, stats.skipped) == (3, 2, 1)
