import numpy as np
import pytest

import jaxloader as jl
from tests.batches import numbered, write_documents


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
