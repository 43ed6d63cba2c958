"""`keep=` and `bos=`."""

import json

import numpy as np
import pyarrow.parquet
import pytest

import jaxloader as jl
from tests.prepare.support import (
    Counting,
    as_jsonl,
    byte_ids,
    contents,
    documents_in,
    manifest_of,
    sentences,
    write,
)

RECORDS = [
    {"text": text, "score": number / 4, "year": 1900 + number, "good": number % 3 == 0, "url": f"é\n{number}"}
    for number, text in enumerate(sentences(60))
]
KEPT = ["score", "year", "good", "url"]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def columns_in(folder):
    columns = jl.load_tokens(folder).columns
    return {name: np.asarray(columns[name]).tolist() for name in columns}


class Starting(Counting):
    vocab_size, bos_id = 258, 257


@pytest.mark.parametrize("shard_size", [700, None])
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_kept_fields_become_columns_of_their_own_type(tmp_path, name, shard_size):
    write(tmp_path / "a.jsonl", lines(RECORDS))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    jl.tokenize(tmp_path / name, "bytes", tmp_path / "out", keep=KEPT, shard_size=shard_size)
    assert columns_in(tmp_path / "out") == {name: [record[name] for record in RECORDS] for name in KEPT}
    assert [jl.load_tokens(tmp_path / "out").columns[name].dtype.kind for name in KEPT[:3]] == ["f", "i", "b"]
    assert documents_in(tmp_path / "out") == byte_ids(record["text"] for record in RECORDS)


@pytest.mark.parametrize("value", [{}, {"score": None}, {"score": [1]}, {"score": 2**70}])
def test_a_record_without_a_value_to_keep_is_named_or_skipped_with_the_rest_aligned(tmp_path, value):
    source = write(
        tmp_path / "a.jsonl", lines([RECORDS[1], {"text": "odd", **value}, {"score": 9}, RECORDS[2]])
    )
    with pytest.raises(jl.DataError, match=r"(?s)a\.jsonl, line 2: .*'score'.*--skip-bad"):
        jl.tokenize(source, "bytes", tmp_path / "out", keep="score")
    with pytest.warns(UserWarning, match="Skipped 2 bad records"):
        jl.tokenize(source, "bytes", tmp_path / "out", keep="score", skip_bad=True)
    assert columns_in(tmp_path / "out") == {"score": [0.25, 0.5]}
    assert documents_in(tmp_path / "out") == byte_ids([RECORDS[1]["text"], RECORDS[2]["text"]])


@pytest.mark.parametrize("shard_size", [1, 100, None])
def test_a_field_of_both_numbers_and_text_is_refused(tmp_path, shard_size):
    source = write(tmp_path / "a.jsonl", lines([{"text": "a" * 30, "id": 1}, {"text": "b", "id": "x"}]))
    with pytest.raises(jl.DataError, match="'id'"):
        jl.tokenize(source, "bytes", tmp_path / "out", keep=["id"], shard_size=shard_size)


def test_a_text_file_has_no_fields_to_keep(tmp_path):
    with pytest.raises(jl.DataError, match=r"a\.txt is a text file, so it has no fields"):
        jl.tokenize(write(tmp_path / "a.txt", "a"), "bytes", tmp_path / "out", keep=["id"])


def test_a_columns_bytes_do_not_depend_on_how_the_work_is_shared_out(tmp_path, monkeypatch):
    source = write(
        tmp_path / "a.jsonl", lines({"text": "a" * 9, "n": 1 if n < 100 else 0.5} for n in range(150))
    )
    for size in (1, 10_000):
        monkeypatch.setattr("jaxloader.text.engines.base.Engine.task_size", size)
        jl.tokenize(source, "bytes", tmp_path / str(size), keep="n", shard_size=1000)
    assert contents(tmp_path / "1") == contents(tmp_path / "10000")
    assert columns_in(tmp_path / "1") == {"n": [1] * 100 + [0.5] * 50}


def test_the_start_id_opens_each_document_once_also_a_long_one(tmp_path):
    texts = ["short", "", "long record " * 10_000, "long file " * 40_000]
    write(tmp_path / "in/a.jsonl", as_jsonl(texts[:3]))
    write(tmp_path / "in/b.txt", texts[3])
    jl.tokenize(tmp_path / "in", Starting(), tmp_path / "out", bos=True)
    assert documents_in(tmp_path / "out") == [[257, *ids] for ids in byte_ids(texts)]
    assert manifest_of(tmp_path / "out")["tokenizer"]["bos_id"] == 257


@pytest.mark.parametrize("change", ["bos", "another field", "no field", "another value"])
def test_work_done_with_other_options_is_never_taken_for_done(tmp_path, change):
    source, out = write(tmp_path / "in/b.jsonl", lines(RECORDS)).parent, tmp_path / "out"
    write(source / "a.jsonl", lines(RECORDS[:9]))
    then = {"keep": ["score"], "shard_size": 700}
    now = then | {"bos": {"bos": True}, "another field": {"keep": ["year"]}, "no field": {"keep": []}}.get(
        change, {}
    )
    jl.tokenize(source, Starting(), tmp_path / "finished", **then)
    with pytest.raises(KeyboardInterrupt):
        jl.tokenize(source, Starting(fail_at=RECORDS[50]["text"]), out, **then)
    if change == "another value":
        write(source / "a.jsonl", lines([{**RECORDS[0], "score": 9.0}, *RECORDS[1:9]]))
    with pytest.raises(FileExistsError, match="already holds a corpus, made"):
        jl.tokenize(source, Starting(), tmp_path / "finished", **now)
    with pytest.warns(UserWarning, match="had changed since the unfinished run"):
        jl.tokenize(source, Starting(), out, **now)
    jl.tokenize(source, Starting(), tmp_path / "fresh", **now)
    assert contents(out) == contents(tmp_path / "fresh")
