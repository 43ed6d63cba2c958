"""`convert` from documents, from records that hold ids, and from views of a corpus."""

import gzip
import itertools
import json
import re
import shlex
import tracemalloc
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxloader as jl
from jaxloader.cli.main import main
from tests.prepare.support import as_jsonl, contents, documents_in, manifest_of, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

DOCUMENTS = [[5, 6, 7], [8], [9, 10, 11, 12]]
LEARNED = [[0, 1, 1], [1], [0, 0, 1, 1]]
RECORDS = [
    {"id": number, "input_ids": ids, "labels": np.where(learned, ids, -100).tolist()}
    for number, (ids, learned) in enumerate(zip(DOCUMENTS, LEARNED, strict=True))
]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def learned_in(folder):
    """Whether each id is learned, read with no code of the package."""
    shards = manifest_of(folder)["shards"]
    masks = (np.load(folder / s["mask_file"]) if "mask_file" in s else [True] * s["tokens"] for s in shards)
    return [int(learned) for mask in masks for learned in mask]


def flat(lists):
    return list(itertools.chain.from_iterable(lists))


def reusing_a_buffer():
    buffer = np.zeros(4, np.int32)
    for ids in DOCUMENTS:
        buffer[: len(ids)] = ids
        yield buffer[: len(ids)]


ITERABLES = {
    "lists": lambda: DOCUMENTS,
    "tuples": lambda: tuple(map(tuple, DOCUMENTS)),
    "a generator of arrays": lambda: (np.array(ids, np.uint64) for ids in DOCUMENTS),
    "iterators": lambda: map(iter, DOCUMENTS),
    "an array of arrays": lambda: np.array([np.array(ids) for ids in DOCUMENTS], object),
    "one buffer": reusing_a_buffer,
    "records": lambda: ({"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in DOCUMENTS),
}


@pytest.mark.parametrize("name", ITERABLES)
def test_any_iterable_of_id_sequences_becomes_documents(tmp_path, name):
    summary = jl.convert(ITERABLES[name](), tmp_path, "jaxloader")
    assert (summary.tokens, summary.documents, summary.dtype) == (8, 3, "uint16")
    assert (documents_in(tmp_path), manifest_of(tmp_path)["format"]) == (DOCUMENTS, 1)


def test_the_rows_of_an_array_are_documents(tmp_path):
    jl.convert(np.arange(6).reshape(2, 3), tmp_path, "jaxloader")
    assert documents_in(tmp_path) == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize("to", ["jaxloader", "raw", "npy", "llmc", "megatron", "datatrove", "gob"])
def test_a_stream_reaches_every_format_even_if_a_wide_id_comes_last(tmp_path, monkeypatch, to):
    monkeypatch.setattr("jaxloader.prepare.convert.CHUNK_TOKENS", 7)
    monkeypatch.setattr("jaxloader.corpus.output._STEP", 5)
    documents = [*(list(range(100 * n, 100 * n + n)) for n in range(12)), [70_000]]
    with warnings.catch_warnings(action="ignore"):
        corpus = jl.load_tokens(jl.convert(iter(documents), tmp_path / "out", to))
    assert list(corpus) == flat(documents)
    if to in ("jaxloader", "megatron", "datatrove"):
        assert list(corpus.document_ends) == np.cumsum(list(map(len, documents))).tolist()


@pytest.mark.parametrize(
    ("documents", "cause"),
    [
        ([], "no tokens"),
        ([[], []], "no tokens"),
        ([[1, 2], [3, -100]], "document 1 holds -100.*labels"),
        ([[1, 2], [], [2**31]], "document 2 holds 2147483648"),
        ([[1, 2], [1.5]], "document 1 must be a flat sequence of integers"),
        ([[1, 2], [[3], [4, 5]]], "document 1 must be a flat"),
        ([[1, 2], None], "document 1 must be a flat"),
        ([[1, 2], b"\x01\x02"], "document 1 .*np.frombuffer"),
        (["some text"], "document 0 .*encode"),
        ([1, 2], "document 0 must be a flat"),
        ([{"text": "Hi"}], "record 0.*input_ids"),
        (
            [{"input_ids": [5, 6]}, {"input_ids": [5, 6], "labels": [6, -100]}],
            "record 1: the id 5 has the label 6",
        ),
    ],
)
def test_a_bad_document_is_named_and_nothing_is_left(tmp_path, monkeypatch, documents, cause):
    monkeypatch.setattr("jaxloader.prepare.convert.CHUNK_TOKENS", 1)
    monkeypatch.setattr("jaxloader.corpus.writer.SHARD_TOKENS", 1)
    with pytest.raises(jl.DataError, match=cause):
        jl.convert(iter(documents), tmp_path, "jaxloader")
    assert contents(tmp_path) == {}


def test_a_source_that_fails_leaves_the_corpus_that_it_was_to_replace(tmp_path, monkeypatch):
    def failing():
        yield from [*DOCUMENTS, [1], [2], [3]]
        raise KeyboardInterrupt

    monkeypatch.setattr("jaxloader.prepare.convert.CHUNK_TOKENS", 1)
    monkeypatch.setattr("jaxloader.corpus.writer.SHARD_TOKENS", 1)
    jl.convert(DOCUMENTS, tmp_path, "jaxloader")
    before = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        jl.convert(failing(), tmp_path, "jaxloader", overwrite=True)
    assert contents(tmp_path) == before


def parquet(path, needs):
    needs("pyarrow.parquet").write_table(needs("pyarrow").Table.from_pylist(RECORDS), path)
    return path


def two_files(folder):
    write(folder / "part10.jsonl", lines(RECORDS[2:]))
    write(folder / "part2.jsonl", lines(RECORDS[:2]))
    return folder


SOURCES = {
    "labels": lambda *_: RECORDS,
    "a mask": lambda *_: ({"input_ids": i, "loss_mask": m} for i, m in zip(DOCUMENTS, LEARNED, strict=True)),
    "padding": lambda *_: (
        {"input_ids": [*i, 0], "completion_mask": [*m, 1], "attention_mask": [1] * len(i) + [0]}
        for i, m in zip(DOCUMENTS, LEARNED, strict=True)
    ),
    "packed": lambda *_: [
        {"input_ids": flat(DOCUMENTS), "loss_mask": flat(LEARNED), "seq_lengths": [3, 1, 4]}
    ],
    "JSON Lines": lambda folder, _: write(folder / "a.jsonl", lines(RECORDS)),
    "gzip under any name": lambda folder, _: write(folder / "a.bin", gzip.compress(lines(RECORDS))),
    "a folder": lambda folder, _: two_files(folder / "in"),
    "a glob": lambda folder, _: two_files(folder / "in") / "*.jsonl",
    "Parquet": lambda folder, needs: parquet(folder / "a.parquet", needs),
    "Hugging Face": lambda _, needs: needs("datasets").Dataset.from_list(RECORDS),
    "Hugging Face, streamed": lambda _, needs: (
        needs("datasets").Dataset.from_list(RECORDS).to_iterable_dataset()
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * name.startswith("Hugging")) for name in SOURCES]
)
def test_records_keep_their_mask(tmp_path, needs, name):
    jl.convert(SOURCES[name](tmp_path, needs), out := tmp_path / "out", "jaxloader")
    assert (documents_in(out), learned_in(out), manifest_of(out)["format"]) == (DOCUMENTS, flat(LEARNED), 2)


@pytest.mark.parametrize("in_a_file", [False, True])
def test_other_fields_are_named_as_dropped_and_the_advice_keeps_them(tmp_path, in_a_file):
    packed = {"input_ids": flat(DOCUMENTS[1:]), "seq_lengths": [1, 4]}
    records = [
        {**RECORDS[0], "score": 0.5, "meta": {"url": "a"}},
        {**packed, "score": 2, "meta": {"url": "b"}},
    ]
    source = write(tmp_path / "a.jsonl", lines(records)) if in_a_file else records
    with pytest.warns(UserWarning, match=r"drops these fields .*: 'score', 'meta'\..*keep=\['score'\]"):
        jl.convert(source, tmp_path / "without", "jaxloader")
    corpus = jl.load_tokens(jl.convert(source, tmp_path / "with", "jaxloader", keep=["score", "meta.url"]))
    assert corpus.columns["score"].tolist() == [0.5, 2, 2] and corpus.columns["meta.url"].tolist() == [*"abb"]
    with pytest.raises(jl.DataError, match="no value for 'year'"):
        jl.convert(source, tmp_path / "other", "jaxloader", keep="year")
    with pytest.raises(ValueError, match="src holds only token ids"):
        jl.convert(corpus, tmp_path / "other", "jaxloader", keep="score")


def test_datasets_over_the_result_honour_the_mask_and_name_each_records_line(tmp_path):
    corpus = jl.load_tokens(jl.convert(two_files(tmp_path / "in"), tmp_path / "out", "jaxloader"))
    rows = jl.TokenDataset(corpus, 7)
    assert rows[0].labels.tolist() == [6, 7, 8, -100, -100, 11, 12]
    (row,) = jl.DataLoader(rows, 1).explain(0)
    assert [span.origin for span in row.spans] == ["part2.jsonl:1", "part2.jsonl:2", "part10.jsonl:1"]


@pytest.mark.parametrize("name", ["Parquet", "JSON Lines", "a folder"])
def test_the_advice_for_records_given_to_load_tokens_works(tmp_path, needs, name):
    source = SOURCES[name](tmp_path, needs)
    with pytest.raises(jl.DataError) as caught:
        jl.load_tokens(source)
    advice = re.search(r"`jaxloader (convert[^`]*)`", str(caught.value))[1]
    names = {"SRC": str(source), "DST": str(tmp_path / "out")}
    assert main([names.get(word, word) for word in shlex.split(advice)]) == 0
    assert list(jl.load_tokens(tmp_path / "out")) == flat(DOCUMENTS)


@pytest.mark.parametrize("content", [as_jsonl(["Hi"]), b"Some plain text.\n" * 9])
def test_text_given_to_convert_is_sent_to_tokenize(tmp_path, content):
    with pytest.raises(jl.DataError, match="jaxloader tokenize"):
        jl.convert(write(tmp_path / "a", content), tmp_path / "out", "jaxloader")


def test_a_file_of_records_is_not_replaced_by_its_own_ids(tmp_path):
    source = write(tmp_path / "a.jsonl", lines(RECORDS))
    with pytest.raises(FileExistsError, match="a part of the source"):
        jl.convert(source, source, "raw", overwrite=True)


@pytest.mark.parametrize("to", ["raw", "npy", "llmc", "megatron", "datatrove", "gob"])
def test_a_format_without_room_for_a_mask_or_columns_warns(tmp_path, to):
    corpus = jl.load_tokens(jl.convert(RECORDS, tmp_path / "in", "jaxloader")).with_columns(score=[1, 2, 3])
    with pytest.warns(UserWarning) as caught:
        jl.convert(corpus, tmp_path / "out", to)
    said = " ".join(str(warning.message) for warning in caught)
    assert "cannot hold a mask, so the 3 masked tokens will be learned" in said
    assert "cannot hold columns, so these are dropped: 'score'" in said


def test_a_selection_keeps_its_tokenizer_and_may_replace_its_own_folder(tmp_path):
    folder = tmp_path / "corpus"
    jl.tokenize(write(tmp_path / "a.jsonl", as_jsonl(["a", "b", "c"])), "bytes", folder)
    facts = manifest_of(folder)["tokenizer"]
    jl.convert(jl.load_tokens(folder).select([2, 0]), folder, "jaxloader", overwrite=True)
    assert (documents_in(folder), manifest_of(folder)["tokenizer"]) == ([[99, 256], [97, 256]], facts)
    mixed = [folder, jl.convert(DOCUMENTS, tmp_path / "m", "megatron")]
    assert jl.inspect(jl.convert(mixed, tmp_path / "mixed", "jaxloader"))["tokenizer"] is None
    with pytest.raises(TypeError, match="list of corpora"):
        jl.convert([jl.load_tokens(folder)], tmp_path / "other", "jaxloader")


@pytest.mark.slow
@settings(max_examples=30)
@given(
    st.lists(
        st.lists(st.tuples(st.sampled_from([0, 7, 65_535, 65_536]), st.booleans()), max_size=6), max_size=8
    ),
    st.lists(st.integers(0, 8), max_size=8),
    st.integers(1, 12),
    st.integers(1, 12),
)
def test_a_selection_is_saved_with_its_mask_and_columns_however_it_is_cut(
    tmp_path_factory, documents, picks, chunk, shard
):
    folder, documents = tmp_path_factory.mktemp("selection"), [[(1, True)], *documents]
    picks = [0, *(pick % len(documents) for pick in picks)]
    records = [{"input_ids": [i for i, _ in d], "loss_mask": [m for _, m in d]} for d in documents]
    numbers = range(len(documents))
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr("jaxloader.prepare.convert.CHUNK_TOKENS", chunk)
        patch.setattr("jaxloader.corpus.writer.SHARD_TOKENS", shard)
        corpus = jl.load_tokens(jl.convert(records, folder / "all", "jaxloader"))
        corpus = corpus.with_columns(number=list(numbers), title=[f"No. {n}" for n in numbers])
        saved = jl.load_tokens(jl.convert(corpus.select(picks), folder / "some", "jaxloader"))
    assert documents_in(folder / "some") == [records[pick]["input_ids"] for pick in picks]
    assert learned_in(folder / "some") == flat(records[pick]["loss_mask"] for pick in picks)
    assert saved.columns["number"].tolist() == picks
    assert saved.columns["title"].tolist() == [f"No. {pick}" for pick in picks]


@pytest.mark.parametrize("to", ["jaxloader", "megatron"])
def test_an_iterable_streams(tmp_path, monkeypatch, to):
    monkeypatch.setattr("jaxloader.prepare.convert.CHUNK_TOKENS", 20_000)
    tracemalloc.start()
    try:
        summary = jl.convert((np.full(5000, n) for n in range(1000)), tmp_path / "out", to)
        assert tracemalloc.get_traced_memory()[1] < 4_000_000 < summary.tokens
    finally:
        tracemalloc.stop()
