import numpy as np
import pytest

import jaxloader as jl
from tests.batches import numbered, write_documents
from tests.documents import documents, held


def test_tokens_are_cut_at_the_rounded_fraction():
    first, rest = jl.split(np.arange(1001), 0.99)
    assert first[:].tolist() == list(range(991)) and rest[:].tolist() == list(range(991, 1001))
    assert [len(part) for part in jl.split(rest, 0.5)] == [5, 5]


@pytest.mark.parametrize(("end", "cut"), [(795, 795), (820, 820), (821, 800), (100, 800)])
def test_the_cut_moves_only_to_a_document_end_close_by(tmp_path, end, cut):
    first, rest = jl.split(write_documents(tmp_path / "a.ds", range(1000), [50, end, 1000]), 0.8)
    assert (len(first), rest[0]) == (cut, cut)
    assert first.document_ends[-1] == cut and rest.document_ends[-1] == 1000 - cut


def test_records_are_shuffled_first_only_with_a_seed():
    records = [{"n": n} for n in range(20)]
    assert jl.split(records, 0.9) == (records[:18], records[18:])
    first, rest = jl.split(records, 0.9, seed=0)
    assert first != records[:18] and sorted(first + rest, key=lambda record: record["n"]) == records


def test_an_instruction_dataset_splits_into_datasets_that_remember_their_records():
    data = jl.ExampleDataset([{"input_ids": [n, n, n]} for n in range(10)], 4)
    parts = jl.split(data, 0.7, seed=1)
    assert [[int(row.inputs[0]) for row in part] for part in parts] == list(jl.split(range(10), 0.7, seed=1))
    assert jl.DataLoader(parts[1], 1).explain(0)[0].spans[0].record == parts[1][0].inputs[0]


@pytest.mark.parametrize(
    ("data", "fraction", "seed", "error", "message"),
    [
        (numbered(9), 0.5, None, TypeError, "Split the corpus"),
        ("tokens.bin", 0.5, None, TypeError, "load_tokens"),
        (np.arange(9), 0.5, 1, ValueError, "takes no seed"),
        ([1, 2], 90, None, ValueError, "between 0 and 1"),
        ([1, 2], float("nan"), None, ValueError, "between 0 and 1"),
        ([1, 2], "0.5", None, TypeError, "must be a number"),
        ([1, 2, 3], 0.99, None, ValueError, "0.99 of 3 items leaves one part empty"),
    ],
)
def test_bad_splits_are_refused(data, fraction, seed, error, message):
    with pytest.raises(error, match=message):
        jl.split(data, fraction, seed=seed)


def test_split_records_still_know_their_file_and_line(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"instruction": "a", "output": "b"}\n{"instruction": "c"}\n')
    _, rest = jl.split(jl.load_records(tmp_path / "a.jsonl"), 0.5)
    with pytest.raises(jl.DataError, match=r"a\.jsonl, line 2"):
        jl.AlpacaDataset(rest, jl.load_tokenizer("bytes"), 64)


def test_a_seed_splits_a_corpus_by_whole_documents_in_their_order():
    docs = documents([n % 7 for n in range(50)])
    parts = jl.split(held(docs, [20]), 0.9, seed=3)
    for part, numbers in zip(parts, map(sorted, jl.split(range(50), 0.9, seed=3)), strict=True):
        assert part.columns["number"].tolist() == numbers
        assert list(part) == [i for n in numbers for i in docs[n].ids]


@pytest.mark.parametrize("value", [int, float, lambda n: n / 8, lambda n: -n, lambda n: f"é{n}"])
def test_a_value_has_one_side_in_records_datasets_and_corpora_whatever_else_they_hold(value):
    values = [value(n % 200) for n in range(500)]
    records = [{"input_ids": [1, 2], "prompt": value} for value in values]
    first, rest = ([record["prompt"] for record in part] for part in jl.split(records, 0.8, by="prompt"))
    assert not set(first) & set(rest) and 140 < len(set(first)) < 180
    assert first == [value for value in values if value not in rest]
    corpus = held(documents([1] * 500)).with_columns(prompt=values)
    for data in (corpus, jl.ExampleDataset(records, 4, keep=["prompt"])):
        parts = jl.split(data, 0.8, by="prompt", seed=0)
        assert [part.columns["prompt"].tolist() for part in parts] == [first, rest]
    fewer = jl.split(records[99:30:-1], 0.8, by="prompt")[1]
    assert [record["prompt"] for record in fewer] == [value for value in values[99:30:-1] if value in rest]
    assert jl.split(records, 0.8, by="prompt", seed=1) != jl.split(records, 0.8, by="prompt")


@pytest.mark.parametrize(
    ("value", "seed", "word"),
    [
        (0, 0, 1373881703),
        (1, 0, 2250725618),
        (-1, 0, 1417179606),
        (1099511627776, 7, 4193268184),
        (0.5, 0, 2399553241),
        ("", 0, 3697127477),
        ("naïve", 4294967295, 1483881830),
        ([{"role": "user", "content": "é"}], 0, 2449098697),
    ],
)
def test_the_hash_of_a_value_never_changes(value, seed, word):
    records = [{"v": value}, *({"v": n} for n in range(2, 999))]
    assert jl.split(records, (word + 0.5) / 2**32, by="v", seed=seed)[0][0] is records[0]
    assert jl.split(records, word / 2**32, by="v", seed=seed)[1][0] is records[0]


@pytest.mark.parametrize(
    ("data", "by", "error", "message"),
    [
        ([{"a": 1}, {"b": 2}], "a", jl.DataError, "record 1: .*no value for 'a'.*'b'"),
        ([{"a": 1}, {"a": 1.0}, {"a": True}], "a", ValueError, "fall on one side"),
        ([{"a": 1}], len, TypeError, "name of a column"),
        (np.arange(9), "a", ValueError, "no column 'a'"),
        (jl.ExampleDataset([{"input_ids": [1, 2]}], 4), "a", ValueError, "keep="),
        (jl.pack(jl.ExampleDataset([{"input_ids": [1, 2]}], 4)), "a", TypeError, "Split first"),
    ],
)
def test_bad_splits_by_a_value_are_refused(data, by, error, message):
    with pytest.raises(error, match=message):
        jl.split(data, 0.5, by=by)


def test_a_column_with_a_value_for_each_token_cannot_split():
    data = jl.ExampleDataset([{"input_ids": [1, 2], "weight": [3]}] * 2, 2, keep="weight")
    with pytest.raises(ValueError, match="for each token"):
        jl.split(data, 0.5, by="weight")
