"""What `tokenize` reads, and what it makes of it."""

import csv
import gzip
import importlib
import io
import json
import os
import sys
import threading
import tracemalloc

import numpy as np
import pytest

import jaxloader as jl
from jaxloader.corpus.corpus import store_of
from tests.prepare.support import (
    Counting,
    as_jsonl,
    as_parquet,
    byte_ids,
    contents,
    documents_in,
    manifest_of,
    python,
    sentences,
    write,
)
from tests.tokenizer_specs import as_object, gpt2_like

zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
TEXTS = [*sentences(40), "a\u2028b\x85c", "<|endoftext|>", 'a "quoted", comma']


def as_csv(texts, delimiter=","):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([("id", "text"), *enumerate(texts)])
    return file.getvalue().encode()


def origins(folder):
    shards = store_of(jl.load_tokens(folder)).shards
    return [shard.origin(number) for shard in shards for number in range(shard.documents.ends.length)]


FORMS = {
    "a.jsonl": as_jsonl,
    "a.JSON": lambda texts: json.dumps([{"text": text} for text in texts], indent=1).encode(),
    "a.csv": as_csv,
    "a.tsv": lambda texts: as_csv(texts, "\t"),
    "a.parquet": as_parquet,
    "part-00000": as_jsonl,
    "data.00001": as_jsonl,
    "table": as_parquet,
}
PACKINGS = {"": bytes, ".gz": gzip.compress, ".zst": zstd.compress}


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("name", FORMS)
def test_each_record_is_a_document_closed_by_the_end_id(tmp_path, name, packing):
    source = write(tmp_path / (name + packing), PACKINGS[packing](FORMS[name](TEXTS)))
    summary = jl.tokenize(source, "bytes", tmp_path / "out")
    assert documents_in(tmp_path / "out") == byte_ids(TEXTS)
    assert (summary.tokens, summary.documents) == (sum(map(len, byte_ids(TEXTS))), len(TEXTS))


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("text", ["", "a,b\r\n1,2\r\n", "[1] A note\n", "é" * 400_000], ids=len)
def test_a_whole_text_file_is_one_document(tmp_path, text, packing):
    jl.tokenize(
        write(tmp_path / f"a.txt{packing}", PACKINGS[packing](text.encode())), "bytes", tmp_path / "out"
    )
    assert documents_in(tmp_path / "out") == byte_ids([text])


def test_records_in_a_text_file_get_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="a.txt is read as one text, but looks like JSON"):
        assert (
            jl.tokenize(write(tmp_path / "a.txt", as_jsonl(TEXTS)), "bytes", tmp_path / "out").documents == 1
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["own", "gpt2", "smollm2", "t5-json", "t5-model"])
def test_the_ids_are_the_tokenizers_own(libraries, tmp_path, name):
    tokenizer, encode = libraries(name)
    texts = [*sentences(200), ""]
    jl.tokenize(write(tmp_path / "a.jsonl", as_jsonl(texts)), tokenizer, tmp_path / "out")
    assert documents_in(tmp_path / "out") == [[*encode(text), tokenizer.eos_id] for text in texts]


@pytest.mark.slow
def test_a_typed_end_token_ends_no_document(libraries, tmp_path):
    jl.tokenize(write(tmp_path / "a.txt", "a<|endoftext|>b"), libraries("gpt2")[0], tmp_path / "out")
    assert documents_in(tmp_path / "out")[0].count(50256) == 1


def test_a_large_vocabulary_gets_wide_ids_and_a_false_size_is_refused(tmp_path):
    class CodePoints:
        eos_id, vocab_size = 0, 0x110000

        def encode(self, text):
            return list(map(ord, text))

    source = write(tmp_path / "a.txt", "a😀")
    assert jl.tokenize(source, CodePoints(), tmp_path / "wide").dtype == "uint32"
    assert documents_in(tmp_path / "wide") == [[97, 0x1F600, 0]]
    CodePoints.vocab_size = 1000
    with pytest.raises(jl.DataError, match="gave the id 128,512, but says that its vocab_size is 1,000"):
        jl.tokenize(source, CodePoints(), tmp_path / "narrow")


def test_folders_and_globs_are_in_natural_order_and_a_list_keeps_its_own(tmp_path):
    names = ["2.txt", "10.txt", "sub/1.txt", "x[1].txt"]
    for name in [*names, ".hidden", ".git/config"]:
        write(tmp_path / "in" / name, name)
    (tmp_path / "in/sub/up").symlink_to(tmp_path / "in")
    cases = [
        (tmp_path / "in", names),
        (f"{tmp_path}/in/[0-9]*.txt", names[:2]),
        (f"file://{tmp_path}/in/x[1].txt", names[3:]),
        ((tmp_path / "in" / name for name in names[::-1]), names[::-1]),
    ]
    for number, (inputs, expected) in enumerate(cases):
        jl.tokenize(inputs, "bytes", tmp_path / str(number))
        assert documents_in(tmp_path / str(number)) == byte_ids(expected)


PAPERWORK = ["README.md", "LICENSE", "load.py", "_SUCCESS", "dataset_info.json"]


@pytest.mark.parametrize("pattern", ["", "/*"])
@pytest.mark.parametrize(
    ("name", "others"), [("a.jsonl", PAPERWORK), ("a.txt", ["README.md", "LICENSE.txt"])]
)
def test_the_paperwork_of_a_data_set_is_left_out_and_named(tmp_path, name, others, pattern):
    write(tmp_path / "in" / name, as_jsonl(["data"]) if name == "a.jsonl" else "data")
    for other in others:
        write(tmp_path / "in" / other, "paper")
    with pytest.warns(UserWarning, match="Skipped files .*LICENSE.*name it") as caught:
        jl.tokenize(f"{tmp_path}/in{pattern}", "bytes", tmp_path / "out")
    assert documents_in(tmp_path / "out") == byte_ids(["data"]) and len(caught) == 1
    assert (
        jl.tokenize([tmp_path / "in" / name, tmp_path / "in/README.md"], "bytes", tmp_path / "both").documents
        == 2
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "names", [["README.md"], ["README.md", "guide.md"], ["LICENSE", "README.md", "a.py", "requirements.txt"]]
)
def test_a_folder_of_markdown_or_code_is_all_read(tmp_path, names):
    for name in names:
        write(tmp_path / "in" / name, name)
    jl.tokenize(tmp_path / "in", "bytes", tmp_path / "out")
    assert sorted(documents_in(tmp_path / "out")) == byte_ids(names)


def test_a_recursive_glob_reads_each_file_once_and_a_repeated_input_warns(tmp_path):
    source = write(tmp_path / "in/a/b/c.txt", "c")
    assert jl.tokenize(f"{tmp_path}/in/**", "bytes", tmp_path / "once").documents == 1
    with pytest.warns(UserWarning, match="c.txt is among the inputs 2 times"):
        assert jl.tokenize([tmp_path / "in", source], "bytes", tmp_path / "twice").documents == 2


def test_the_output_may_lie_inside_the_input_folder(tmp_path):
    write(tmp_path / "a.txt", "a")
    for overwrite in (False, False, True):
        assert jl.tokenize(tmp_path, "bytes", tmp_path / "out", overwrite=overwrite).documents == 1


def test_documents_are_named_by_file_and_line_or_record(tmp_path):
    write(tmp_path / "in/a.jsonl", '{"text": "1"}\n{"text": "2"}\n\n{"text": "3"}\n')
    write(tmp_path / "in/b.parquet", as_parquet(["4", "5"]))
    write(tmp_path / "in/c.csv", 'id,text\n1,"6\n6"\n2,7\n')
    write(tmp_path / "in/d/é.txt", "8")
    expected = ["a.jsonl:1", "a.jsonl:2", "a.jsonl:4", "b.parquet, record 0", "b.parquet, record 1"]
    for size in (1, 10**6):
        jl.tokenize(tmp_path / "in", "bytes", tmp_path / str(size), shard_size=size)
        assert origins(tmp_path / str(size)) == [*expected, "c.csv:2", "c.csv:4", "d/é.txt"]


def test_load_tokens_opens_the_result_and_explain_names_its_documents(tmp_path):
    source = write(tmp_path / "web.jsonl", as_jsonl(["abc", "defg", "hi"]))
    corpus = jl.load_tokens(jl.tokenize(source, "bytes", tmp_path / "out", shard_size=5))
    assert corpus[:].tolist() == [*b"abc", 256, *b"defg", 256, *b"hi", 256]
    assert list(corpus.document_ends) == [4, 9, 12]
    (row,) = jl.DataLoader(jl.TokenDataset(corpus, 4), 1).explain(7)
    assert [span.origin for span in row.spans] == ["web.jsonl:2", "web.jsonl:3"]


@pytest.mark.slow
def test_the_bytes_are_the_same_for_any_workers_and_wherever_the_input_lies(tmp_path, own_model):
    results = []
    for workers in (1, 2, 7):
        home = tmp_path / f"copy{workers}"
        write(home / "in/big.jsonl.gz", gzip.compress(as_jsonl(sentences(4000, words=30)), mtime=0))
        write(home / "in/long.txt", " ".join(sentences(5000)))
        for number, text in enumerate(sentences(50)):
            write(home / f"in/tiny/{number}.txt", text)
        jl.tokenize(home / "in", own_model, home / "out", workers=workers, shard_size=300_000)
        results.append(contents(home / "out"))
    assert len(results[0]) > 10
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("layout", ["one file", "many files", "one text"])
def test_all_workers_encode_at_once(tmp_path, layout):
    barrier, met = threading.Barrier(3), threading.Event()

    class Meeting(Counting):
        def encode(self, text):
            if threading.current_thread() is not threading.main_thread() and not met.is_set():
                barrier.wait(60)
                met.set()
            return list(text.encode())

    texts = ["word " * 1000] * 250
    if layout == "many files":
        for number, text in enumerate(texts):
            write(tmp_path / f"in/{number}.txt", text)
    else:
        write(tmp_path / "in/a", as_jsonl(texts) if layout == "one file" else "".join(texts))
    jl.tokenize(tmp_path / "in", Meeting(), tmp_path / "out", workers=3)
    assert met.is_set()


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
@pytest.mark.slow
def test_memory_does_not_grow_with_the_input(tmp_path, name):
    line = as_jsonl(["word " * 400]) if name == "a.jsonl" else b"word " * 400
    source = write(tmp_path / name, line * 15_000)
    tracemalloc.start()
    try:
        jl.tokenize(source, "bytes", tmp_path / "out", workers=1, shard_size=1 << 30)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < source.stat().st_size / 3


@pytest.mark.slow
def test_it_works_in_a_script_that_has_started_jax_and_has_no_main_guard(tmp_path, own_model):
    source = write(tmp_path / "a.jsonl", as_jsonl(TEXTS))
    script = write(
        tmp_path / "script.py",
        "import jax, jaxloader as jl\njax.numpy.ones(2).block_until_ready()\n"
        f"out = jl.tokenize({str(source)!r}, {str(own_model)!r}, {str(tmp_path / 'out')!r}, workers=2)\n"
        "print(out.documents)",
    )
    output, errors = python(
        f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')"
    ).communicate()
    assert output == f"{len(TEXTS)}\n" and "fork" not in errors


BAD_LINES = [
    '{"text": "cut',
    '{"other": 1}',
    '{"text": null}',
    '{"text": ["a"]}',
    '{"text": "\\ud83d"}',
    "[1]",
]


@pytest.mark.parametrize("line", BAD_LINES)
def test_a_bad_line_is_named_by_file_and_number(tmp_path, line):
    source = write(tmp_path / "web.jsonl", as_jsonl(["a", "b"]) + f"{line}\n".encode() + as_jsonl(["c"]))
    with pytest.raises(jl.DataError, match=r"(?s)web\.jsonl, line 3.*--skip-bad"):
        jl.tokenize(source, "bytes", tmp_path / "out")
    assert not os.listdir(tmp_path / "out")


def test_a_flag_skips_and_counts_bad_lines_and_files(tmp_path):
    lines = b"".join(as_jsonl([str(n)]) + f"{line}\n".encode() for n, line in enumerate(BAD_LINES))
    write(tmp_path / "in/a.jsonl", lines)
    write(tmp_path / "in/b.pdf", b"%PDF-1.7\n\x00\x01")
    with pytest.warns(UserWarning, match=r"Skipped 7 bad records, beginning with:\n.*a.jsonl, line 2"):
        summary = jl.tokenize(tmp_path / "in", "bytes", tmp_path / "out", skip_bad=True, shard_size=4)
    assert documents_in(tmp_path / "out") == byte_ids("012345")
    assert summary.skipped == manifest_of(tmp_path / "out")["skipped"] == 7


@pytest.mark.parametrize("name", ["a.txt.gz", "a.jsonl.gz"])
def test_a_cut_off_archive_is_never_skipped_half_way(tmp_path, name):
    packed = gzip.compress(as_jsonl(sentences(30_000)).replace(b"{", b" " if "txt" in name else b"{"), 1)
    source = write(tmp_path / name, packed[:-1000])
    with pytest.raises(jl.DataError, match=f"{name}: the gzip data is cut off"):
        jl.tokenize(source, "bytes", tmp_path / "out", skip_bad=True)


def test_another_field_can_be_chosen_and_a_wrong_one_lists_the_fields(tmp_path):
    source = write(tmp_path / "a.jsonl", as_jsonl(TEXTS, "content"))
    with pytest.raises(jl.DataError, match=r"(?s)its fields are 'content'.*--field"):
        jl.tokenize(source, "bytes", tmp_path / "out")
    with pytest.raises(jl.DataError, match=r"has no documents. Skipped 43 bad records"):
        jl.tokenize(source, "bytes", tmp_path / "out", skip_bad=True)
    assert not os.listdir(tmp_path / "out")
    jl.tokenize(source, "bytes", tmp_path / "out", field="content")
    assert documents_in(tmp_path / "out") == byte_ids(TEXTS)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"inputs": "missing.txt"}, FileNotFoundError, "no file at missing.txt"),
        ({"inputs": "*.nothing"}, FileNotFoundError, r"no file at \*.nothing"),
        ({"inputs": []}, ValueError, "inputs is empty"),
        ({"inputs": [np.int64(3)]}, TypeError, "expected to be a path"),
        ({"inputs": "pipe"}, jl.DataError, "pipe is a pipe"),
        ({"out": "a.txt"}, NotADirectoryError, "a.txt must be a folder"),
        ({"out": ""}, ValueError, "path is empty"),
        ({"workers": 0}, ValueError, "workers must be"),
        ({"shard_size": 1.5}, TypeError, "shard_size must be an integer"),
        ({"overwrite": "no"}, TypeError, "overwrite must be True or False"),
        ({"field": None}, TypeError, "field must be"),
        ({"bos": True}, ValueError, "bytes has no start token"),
        ({"keep": ["source"]}, ValueError, "'source' is reserved"),
        ({"keep": 3}, TypeError, "keep must be"),
        ({"ray": True}, TypeError, "ray must be"),
        (
            {"tokenizer": type("Endless", (), {"encode": lambda _, text: [1, 2]})()},
            ValueError,
            "no end token",
        ),
    ],
)
def test_bad_arguments_fail_before_anything_is_written(tmp_path, monkeypatch, change, error, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.txt", "a")
    os.mkfifo("pipe")
    with pytest.raises(error, match=message):
        jl.tokenize(**{"inputs": "a.txt", "tokenizer": "bytes", "out": "out", **change})
    assert sorted(os.listdir()) == ["a.txt", "pipe"]


def test_a_users_own_receipts_are_read_and_kept(tmp_path):
    names = ["receipt-00000.json", "receipt-20417.json"]
    for name in names:
        write(tmp_path / name, as_jsonl([name]))
    jl.tokenize(tmp_path, "bytes", tmp_path, overwrite=True)
    assert documents_in(tmp_path) == byte_ids(names)
    assert [(tmp_path / name).read_bytes() for name in names] == [as_jsonl([name]) for name in names]


def test_a_users_object_is_called_from_one_thread_unless_more_are_asked_for(tmp_path):
    threads = set()

    class Stateful(Counting):
        def encode(self, text):
            threads.add(threading.get_ident())
            return super().encode(text)

    texts = [" ".join(sentences(2000, seed)) for seed in range(6)]  # Long enough to be cut.
    jl.tokenize(write(tmp_path / "a.jsonl", as_jsonl(texts)), Stateful(), tmp_path / "out")
    assert threads == {threading.get_ident()}
    assert documents_in(tmp_path / "out") == byte_ids(texts)


def test_a_long_run_with_the_slow_library_says_once_how_to_get_the_fast_one(tmp_path, monkeypatch, recwarn):
    source, tokenizer = write(tmp_path / "a.jsonl", as_jsonl(TEXTS)), as_object(gpt2_like())
    jl.tokenize(source, tokenizer, tmp_path / "short")
    monkeypatch.setattr("jaxloader.prepare.tokenization.LONG_RUN", 1000)
    jl.tokenize(source, "bytes", tmp_path / "bytes")
    assert not recwarn.list
    jl.tokenize(source, tokenizer, tmp_path / "long", shard_size=500)
    told = ['pip install "tokenizers>=1"' in str(warning.message) for warning in recwarn]
    assert told == ([] if hasattr(tokenizer, "compile") else [True])


def test_a_manifests_path_stands_for_its_folder(tmp_path):
    summary = jl.tokenize(write(tmp_path / "a.jsonl", as_jsonl(TEXTS)), "bytes", tmp_path / "out")
    manifest = tmp_path / "out/manifest.json"
    assert jl.verify(manifest) == summary
    assert jl.inspect(manifest)["tokenizer"]["name"] == "bytes"
    jl.convert(manifest, tmp_path / "copy", "jaxloader")
    assert contents(tmp_path / "copy") == contents(tmp_path / "out")
