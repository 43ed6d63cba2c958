"""`tokenize` of iterables, into memory, with a separator, and up to a number of tokens."""

import itertools
import json
import os
import pickle
import re
import threading
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxloader as jl
from jaxloader.cli.main import main
from jaxloader.prepare import separators
from tests.prepare.support import (
    END,
    Counting,
    as_jsonl,
    byte_ids,
    contents,
    documents_in,
    sentences,
    write,
)
from tests.tokenizer_specs import DESIGNS, as_object, runnable

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TEXTS = [*sentences(60), ""]
RECORDS = [{"text": text, "score": number / 2, "url": f"é{number}"} for number, text in enumerate(TEXTS)]


def documents_of(corpus):
    return [ids.tolist() for ids in np.split(corpus[:], corpus.document_ends[:])[:-1]]


def origins_of(corpus):
    (row,) = jl.DataLoader(jl.TokenDataset(corpus, len(corpus) - 1), 1).explain(0)
    return [span.origin for span in row.spans]


def up_to(max_tokens, documents):
    """The documents through the one that reaches `max_tokens`."""
    before = itertools.accumulate(map(len, documents), initial=0)
    return [ids for ids, count in zip(documents, before, strict=False) if count < max_tokens]


# Iterables, and corpora in memory


def reusing_one_dict():
    record = {}
    for other in RECORDS:
        record.update(other)
        yield record


ITERABLES = {
    "a list": lambda needs: RECORDS,
    "a generator": lambda needs: iter(RECORDS),
    "one dict": lambda needs: reusing_one_dict(),
    "Arrow": lambda needs: needs("pyarrow").Table.from_pylist(RECORDS),
    "pandas": lambda needs: needs("pandas").DataFrame(RECORDS),
    "Hugging Face": lambda needs: needs("datasets").Dataset.from_list(RECORDS),
    "streaming": lambda needs: needs("datasets").Dataset.from_list(RECORDS).to_iterable_dataset(),
    "Grain": lambda needs: needs("grain").MapDataset.source(RECORDS),
    "Grain, iterated": lambda needs: needs("grain").MapDataset.source(RECORDS).to_iter_dataset(),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (n > 3)) for n, name in enumerate(ITERABLES)]
)
@pytest.mark.parametrize("in_memory", [False, True])
def test_any_iterable_of_records_gives_documents_columns_and_origins(tmp_path, needs, name, in_memory):
    out = None if in_memory else tmp_path
    corpus = jl.tokenize(ITERABLES[name](needs), "bytes", out, keep=["score", "url"], shard_size=1000)
    corpus = corpus if in_memory else jl.load_tokens(corpus)
    assert documents_of(corpus) == byte_ids(TEXTS) and corpus.dtype == np.uint16
    for column in ("score", "url"):
        assert corpus.columns[column].tolist() == [record[column] for record in RECORDS]
    assert origins_of(corpus) == [f"record {number}" for number in range(len(TEXTS))]


@pytest.mark.parametrize("design", ["llama 2", "gpt2"])
def test_a_corpus_in_memory_has_the_librarys_ids(design):
    source = as_object(DESIGNS[design])
    tok, texts = jl.load_tokenizer(source, eos=2), [*sentences(200), "long " * 20_000, ""]
    expected = [[*runnable(source).encode(text, add_special_tokens=False).ids, 2] for text in texts]
    assert documents_of(jl.tokenize([{"text": text} for text in texts], tok)) == expected


def test_a_corpus_in_memory_is_like_the_folder_of_the_same_files(tmp_path):
    write(tmp_path / "in/a.jsonl", as_jsonl(TEXTS[:5]) + b"\n" + as_jsonl(TEXTS[5:]))
    write(tmp_path / "in/b.txt", "a long one " * 60_000)
    stored = jl.load_tokens(jl.tokenize(tmp_path / "in", "bytes", tmp_path / "out"))
    corpus = pickle.loads(pickle.dumps(jl.tokenize(tmp_path / "in", "bytes")))
    assert documents_of(corpus) == documents_of(stored) and origins_of(corpus) == origins_of(stored)
    assert jl.inspect(corpus)["tokenizer"] == jl.inspect(stored)["tokenizer"]
    assert documents_of(corpus.select([3, 1])) == byte_ids([TEXTS[3], TEXTS[1]])
    run = iter(jl.DataLoader(jl.TokenDataset(stored, 8), 2, shuffle=True))
    next(run)
    resumed = iter(jl.DataLoader(jl.TokenDataset(corpus, 8), 2, shuffle=True))
    resumed.set_state(run.get_state())
    assert np.array_equal(next(resumed).labels, next(run).labels)


def test_an_iterable_whose_length_is_not_implemented_is_read():
    class Streaming:
        def __iter__(self):
            return iter([{"text": "a"}, {"text": "b"}])

        def __len__(self):
            raise NotImplementedError

    assert jl.tokenize(Streaming(), "bytes")[:].tolist() == [ord("a"), END, ord("b"), END]


def test_loaded_records_keep_their_lines(tmp_path):
    records = jl.load_records(write(tmp_path / "web.jsonl", as_jsonl("ab") + b"\n" + as_jsonl("c")))
    assert origins_of(jl.tokenize(records[::-1], "bytes")) == ["web.jsonl:4", "web.jsonl:2", "web.jsonl:1"]


@pytest.mark.parametrize("shard_size", [1, 1000, None])
def test_records_of_several_files_keep_their_origins_in_any_order(tmp_path, shard_size):
    records = jl.load_records([write(tmp_path / f"{name}.jsonl", as_jsonl("xyz")) for name in "ab"])
    mixed = records[3:5] + records[2:3] + [{"text": "new"}] + records[:2] + records[5:]
    expected = ["b.jsonl:1", "b.jsonl:2", "a.jsonl:3", "record 3", "a.jsonl:1", "a.jsonl:2", "b.jsonl:3"]
    assert origins_of(jl.tokenize(mixed, "bytes", shard_size=shard_size)) == expected
    assert (
        origins_of(jl.load_tokens(jl.tokenize(mixed, "bytes", tmp_path / "out", shard_size=shard_size)))
        == expected
    )


@pytest.mark.parametrize("records", [[], iter(())])
def test_no_records_give_an_empty_corpus_but_no_folder(tmp_path, records):
    corpus = jl.tokenize(records, "bytes")
    assert (len(corpus), len(corpus.document_ends), corpus.dtype) == (0, 0, np.uint16)
    with pytest.raises(ValueError, match="inputs is empty"):
        jl.tokenize(records, "bytes", tmp_path / "out")


@pytest.mark.parametrize(
    "bad", [{"body": "x"}, {"text": None}, {"text": "\ud83d"}, {"text": ["x"]}, None, "x"]
)
def test_a_bad_record_is_named_or_skipped(bad):
    records = [{"text": "a"}, bad, {"text": "b"}]
    with pytest.raises(jl.DataError, match=r"(?s)record 1: .*skip_bad"):
        jl.tokenize(records, "bytes")
    with pytest.warns(UserWarning, match="Skipped 1 bad record"):
        corpus = jl.tokenize(records, "bytes", skip_bad=True)
    assert (documents_of(corpus), origins_of(corpus)) == (byte_ids("ab"), ["record 0", "record 2"])


@pytest.mark.parametrize("shard_size", [1, None])
@pytest.mark.parametrize("values", [(2**53 + 1, 0.5), (1, "x")])
def test_kept_values_that_no_one_column_holds_are_refused(tmp_path, values, shard_size):
    with pytest.raises(jl.DataError, match="'id'"):
        jl.tokenize(
            [{"text": "a", "id": value} for value in values], "bytes", keep="id", shard_size=shard_size
        )


@pytest.mark.parametrize(
    "text", ["Hello", "Once upon a time.\nThe [end] *", "word " * 5000, "a b/c.d\0"], ids=len
)
def test_text_given_as_a_string_shows_how_to_pass_it(text):
    for inputs in (text, [text], itertools.repeat(text)):
        with pytest.raises(FileNotFoundError, match=re.escape('[{"text": ...}]')):
            jl.tokenize(inputs, "bytes")
    with pytest.raises(TypeError, match=re.escape("[record]")):
        jl.tokenize({"text": text}, "bytes")


def test_an_interrupted_run_over_an_iterable_starts_again_and_a_finished_one_is_recognized(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        jl.tokenize(RECORDS, Counting(fail_at=TEXTS[50]), tmp_path, shard_size=500)
    assert not os.listdir(tmp_path)
    first = jl.tokenize(iter(RECORDS), Counting(), tmp_path, shard_size=500)
    assert first.reused == 0 and documents_in(tmp_path) == byte_ids(TEXTS)
    assert (
        jl.tokenize(iter(RECORDS), again := Counting(), tmp_path, shard_size=500).reused == first.shards > 3
    )
    assert not set(again.seen) & set(TEXTS)
    with pytest.raises(FileExistsError, match="made from other inputs"):
        jl.tokenize(RECORDS[:-1], Counting(), tmp_path, shard_size=500)


def test_an_iterable_is_read_on_the_callers_thread_and_its_error_is_raised_as_it_is():
    def records():
        for record in RECORDS:
            assert threading.current_thread() is threading.main_thread()
            yield record
        raise ConnectionError("the hub is down")

    with pytest.raises(ConnectionError, match="the hub is down"):
        jl.tokenize(records(), "bytes", workers=16, skip_bad=True, shard_size=200)


@pytest.mark.slow
def test_memory_does_not_grow_with_an_iterable(tmp_path):
    tracemalloc.start()
    try:
        records = ({"text": f"{number} " * 400} for number in range(15_000))
        assert (
            jl.tokenize(records, "bytes", tmp_path, workers=1).tokens > 3 * tracemalloc.get_traced_memory()[1]
        )
    finally:
        tracemalloc.stop()


# separator


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_separator_is_dropped_with_the_line_ends_beside_it(tmp_path, line_end):
    text = "\nOne.\n\nTwo. \n<|endoftext|>\n\n<|endoftext|><|endoftext|>\n Three<|endoftext|>Four\n<|endoftext|>\n"
    source = write(tmp_path / "a.txt", text.replace("\n", line_end))
    corpus = jl.load_tokens(jl.tokenize(source, "bytes", tmp_path / "out", separator="<|endoftext|>"))
    assert documents_of(corpus) == byte_ids([f"One.{line_end * 2}Two. ", " Three", "Four"])
    assert origins_of(corpus) == ["a.txt:2", "a.txt:8", "a.txt:8"]


def test_a_newline_gives_a_document_for_each_line_and_two_give_paragraphs(tmp_path):
    source = write(tmp_path / "a.txt", "a\r\nb\n\nc\rd\u2028e\r\n\r\n\r\n \n")
    lines = jl.tokenize(source, "bytes", separator="\n")
    assert documents_of(lines) == byte_ids(["a", "b", "c", "d\u2028e", " "])
    assert origins_of(lines) == [f"a.txt:{line}" for line in (1, 2, 4, 5, 8)]
    assert documents_of(jl.tokenize(source, "bytes", separator="\n\n")) == byte_ids(
        ["a\r\nb", "c\rd\u2028e", " "]
    )


@settings(max_examples=300)
@given(
    st.lists(st.text("ab#\r\n", max_size=12), max_size=8),
    st.sampled_from(["#", "##", "\n", "\r\n", "\n\n", "\n#\n", "a#\n"]),
    st.sampled_from([9, 1000]),
)
def test_documents_do_not_depend_on_where_blocks_end_or_on_their_length(blocks, separator, long):
    text, expected, start = "".join(blocks), [], 0
    pattern = re.sub("\r?\n", "(?>\r\n|\r|\n)", separator)
    for stop, next_start in [*(match.span() for match in re.finditer(pattern, text)), (len(text), None)]:
        if document := text[start:stop].strip("\r\n"):
            expected.append((document, len(text[: text.index(document, start) + 1].splitlines())))
        start = next_start
    found = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(separators, "LONG_DOCUMENT", long)
        patch.setattr(separators, "warn", lambda message: None)
        for item in separators.split_at_separator(blocks, separator, "a.txt"):
            if isinstance(item, separators.LongDocument):
                found.append(("".join(item.blocks), item.line))
            else:
                found += zip(item.texts, item.lines, strict=True)
    assert found == expected


def test_long_documents_small_files_and_records_go_together(tmp_path):
    long = "a long\nline " * 70_000
    write(tmp_path / "in/1.txt", f"first\n##\n{long}\n##\nlast")
    write(tmp_path / "in/2.txt", "alone")
    write(tmp_path / "in/3.jsonl", as_jsonl(["not ## cut"]))
    corpus = jl.load_tokens(jl.tokenize(tmp_path / "in", "bytes", tmp_path / "out", separator="##"))
    assert documents_of(corpus) == byte_ids(["first", long, "last", "alone", "not ## cut"])
    assert origins_of(corpus) == ["1.txt:1", "1.txt:3", "1.txt:70005", "2.txt:1", "3.jsonl:1"]


@pytest.mark.parametrize(("design", "marker"), [(None, "<|endoftext|>"), ("llama 2", "</s>")])
def test_an_end_token_in_text_files_is_told_once_and_the_advice_works(tmp_path, design, marker):
    tok = jl.load_tokenizer(as_object(DESIGNS[design]), eos=marker) if design else "bytes"
    for name in "ab":
        write(tmp_path / f"in/{name}.txt", f"the fox\n{marker}\nthe dog\n")
    with pytest.warns(UserWarning, match=r"a\.txt contains") as caught:
        assert jl.tokenize(tmp_path / "in", tok, tmp_path / "out", shard_size=1).documents == 2
    (advice,) = (re.search("separator='(.*?)'", str(warning.message))[1] for warning in caught)
    assert len(jl.tokenize(tmp_path / "in", tok, separator=advice).document_ends) == 4


def test_records_that_all_end_with_the_end_token_are_told():
    with pytest.warns(UserWarning, match="Records end with .*endoftext.*Remove it"):
        jl.tokenize([{"text": f"{text}<|endoftext|>\n"} for text in TEXTS], "bytes")


def test_a_separator_that_cannot_be_meant_is_told(tmp_path):
    source = write(tmp_path / "a.txt", "a line\n" * 50_000)
    with pytest.warns(UserWarning, match=r"separator '\\\\n' does not occur in .*a\.txt"):
        jl.tokenize(source, "bytes", separator="\\n")
    for inputs, separator, error in [
        (source, "", ValueError),
        (source, b"#", TypeError),
        (RECORDS, "#", ValueError),
        (write(tmp_path / "records.jsonl", '{"text": "a#b"}\n'), "#", ValueError),
    ]:
        with pytest.raises(error, match="separator"):
            jl.tokenize(inputs, "bytes", separator=separator)


def test_a_separator_splits_the_text_files_among_files_of_records(tmp_path):
    files = [write(tmp_path / "1.jsonl", '{"text": "a#b"}\n'), write(tmp_path / "2.txt", "c#d")]
    jl.tokenize(files, "bytes", tmp_path / "out", separator="#")
    assert documents_in(tmp_path / "out") == byte_ids(["a#b", "c", "d"])


def test_work_done_with_another_separator_is_not_reused(tmp_path):
    write(tmp_path / "in/1.txt", "a#b;c")
    write(tmp_path / "in/2.txt", "stop")
    with pytest.raises(KeyboardInterrupt):
        jl.tokenize(tmp_path / "in", Counting("stop"), tmp_path / "out", separator="#", shard_size=5)
    with pytest.warns(UserWarning, match="had changed"):
        jl.tokenize(tmp_path / "in", Counting(), tmp_path / "out", separator=";", shard_size=5)
    assert documents_in(tmp_path / "out") == byte_ids(["a#b", "c", "stop"])
    with pytest.raises(FileExistsError, match="separator"):
        jl.tokenize(tmp_path / "in", Counting(), tmp_path / "out", separator="#", shard_size=5)


# max_tokens


@pytest.fixture
def files(tmp_path):
    write(tmp_path / "in/1.jsonl", as_jsonl(TEXTS[:30]))
    for number in range(30, 35):
        write(tmp_path / f"in/{number}.txt", TEXTS[number])
    write(tmp_path / "in/99.jsonl", as_jsonl(TEXTS[35:]))
    return tmp_path / "in"


END_OF_FIRST_FILE = sum(map(len, byte_ids(TEXTS[:30])))


@pytest.mark.parametrize("max_tokens", [1, 700, END_OF_FIRST_FILE, END_OF_FIRST_FILE + 1, 3500, 10**9])
def test_max_tokens_gives_a_prefix_on_any_workers(tmp_path, files, max_tokens):
    expected = up_to(max_tokens, byte_ids(TEXTS))
    for workers in (1, 7):
        jl.tokenize(
            files, "bytes", tmp_path / str(workers), max_tokens=max_tokens, workers=workers, shard_size=900
        )
    assert documents_in(tmp_path / "1") == expected and contents(tmp_path / "1") == contents(tmp_path / "7")
    for inputs in (files, RECORDS):
        assert documents_of(jl.tokenize(inputs, "bytes", max_tokens=max_tokens, shard_size=900)) == expected
    again = jl.tokenize(files, "bytes", tmp_path / "1", max_tokens=max_tokens, shard_size=900)
    assert again.reused == again.shards


def test_max_tokens_finishes_a_long_document(tmp_path):
    write(tmp_path / "in/1.txt", long := "a long one " * 60_000)
    write(tmp_path / "in/2.txt", "next")
    assert jl.tokenize(tmp_path / "in", "bytes", tmp_path / "out", max_tokens=9).tokens == len(long) + 1


@pytest.mark.parametrize("workers", [1, 64])
def test_an_endless_iterable_is_read_only_a_little_further(workers):
    numbers = itertools.count()
    corpus = jl.tokenize(({"text": "x" * 999} for _ in numbers), "bytes", max_tokens=2e5, workers=workers)
    assert len(corpus) == 200_000 and corpus[-1] == END and next(numbers) < 260


@pytest.mark.parametrize("skip_bad", [False, True])
def test_what_is_wrong_after_the_last_document_does_not_matter(tmp_path, skip_bad):
    def failing():
        yield from [*RECORDS[:30], {"no": "text"}]
        raise ConnectionError

    write(tmp_path / "in/1.jsonl", as_jsonl(TEXTS[:30]) + b"{broken\n")
    write(tmp_path / "in/2.jsonl.gz", b"\x1f\x8b cut off")
    for name, inputs in (("files", tmp_path / "in"), ("iterable", failing())):
        summary = jl.tokenize(
            inputs, "bytes", tmp_path / name, max_tokens=END_OF_FIRST_FILE, skip_bad=skip_bad
        )
        assert (summary.documents, summary.skipped) == (30, 0)


@pytest.mark.parametrize("then", [None, 3900])
@pytest.mark.parametrize("now", [500, END_OF_FIRST_FILE, 3900, None])
def test_a_run_resumes_with_any_max_tokens(tmp_path, files, then, now):
    with pytest.raises(KeyboardInterrupt):
        jl.tokenize(files, Counting(fail_at=TEXTS[45]), tmp_path / "out", max_tokens=then, shard_size=300)
    assert jl.tokenize(files, Counting(), tmp_path / "out", max_tokens=now, shard_size=300).reused > 0
    jl.tokenize(files, Counting(), tmp_path / "fresh", max_tokens=now, shard_size=300)
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


@pytest.mark.parametrize(("then", "now"), [(700, 1500), (700, None), (1500, 700), (None, 700)])
def test_a_finished_corpus_of_another_length_is_not_called_done(tmp_path, files, then, now):
    jl.tokenize(files, "bytes", tmp_path / "out", max_tokens=then)
    with pytest.raises(FileExistsError, match="max_tokens"):
        jl.tokenize(files, "bytes", tmp_path / "out", max_tokens=now)


@pytest.mark.parametrize(("value", "error"), [(0, ValueError), (1.5, TypeError), ("20e6", TypeError)])
def test_max_tokens_is_a_positive_whole_number(value, error):
    with pytest.raises(error, match="max_tokens"):
        jl.tokenize(RECORDS, "bytes", max_tokens=value)


def test_the_command_takes_an_escaped_separator_and_a_count_with_an_exponent(tmp_path, capsys):
    source = write(tmp_path / "a.txt", "".join(f"line {number:04}\n" for number in range(500)))
    arguments = ["tokenize", str(source), "--tokenizer", "bytes", "--out", str(tmp_path / "out")]
    assert main([*arguments, "--separator", r"\n", "--max-tokens", "1.5e3"]) == 0
    assert json.loads((tmp_path / "out/manifest.json").read_text())["documents"] == 150
    with pytest.raises(SystemExit):
        main([*arguments, "--max-tokens", "1.5"])
    assert "such as 5000 or 20e6" in capsys.readouterr().err
