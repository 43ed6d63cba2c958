"""Records from folders, globs, lists of paths and URLs."""

import functools
import gzip
import http.server
import os
import threading

import pytest

import jaxloader as jl
from jaxloader.records import iter_records

pytestmark = pytest.mark.filterwarnings("error")

RECORDS = [{"text": letter} for letter in "abcd"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "data"
    (folder / "z").mkdir(parents=True)
    (folder / "part2.jsonl").write_text('{"text": "a"}\n{"text": "b"}\n')
    (folder / "part10.jsonl.gz").write_bytes(gzip.compress(b'\n{"text": "c"}\n'))
    (folder / "z" / "more.csv").write_text("text\nd\n")
    (folder / ".hidden.jsonl").write_text('{"text": "no"}\n')
    return folder


@pytest.mark.parametrize("given", ["data", "data/", "data/**", "d*/*", ["data/part*", "data/z/more.csv"]])
def test_many_files_are_read_in_natural_order_and_each_record_keeps_its_place(folder, given):
    for records in (given, jl.load_records(given)):
        assert [(record, place.number, str(place)) for record, place in iter_records(records)] == [
            (RECORDS[0], 0, "data/part2.jsonl, line 1"),
            (RECORDS[1], 1, "data/part2.jsonl, line 2"),
            (RECORDS[2], 2, "data/part10.jsonl.gz, line 2"),
            (RECORDS[3], 3, "data/z/more.csv, line 2"),
        ]


def test_a_list_keeps_its_own_order(folder):
    assert jl.load_records((folder / "z", b"data/part2.jsonl")) == [RECORDS[3], *RECORDS[:2]]


def test_a_list_of_texts_is_not_taken_for_paths(folder):
    assert [record for record, _ in iter_records(["Tell me a story.", "Why?"])] == [
        "Tell me a story.",
        "Why?",
    ]
    with pytest.raises(FileNotFoundError, match=r"absent\.jsonl"):
        iter_records(["absent.jsonl"])


def test_other_files_in_a_folder_are_left_out_and_told(folder):
    for name in ("README.md", "_SUCCESS", "dataset_info.json"):
        (folder / name).write_text('{"text": "no"}')
    with pytest.warns(UserWarning, match=r"not data: README.md, _SUCCESS, dataset_info.json"):
        assert jl.load_records(folder) == RECORDS
    assert jl.load_records("data/README.md") == [{"text": "no"}]


@pytest.mark.parametrize("names", [("train-0.csv", "test-0.csv"), ("train/0.csv", "test/0.csv")])
def test_held_out_records_do_not_join_the_training_ones_in_silence(tmp_path, names):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("text\na\n")
    with pytest.warns(UserWarning, match=r"train\S* and \S*test\S* are read as one"):
        assert len(jl.load_records(tmp_path)) == 2
    assert len(jl.load_records(tmp_path / "train*")) == 1


def test_an_empty_file_among_many_only_warns(folder):
    (folder / "part0.jsonl").touch()
    with pytest.warns(UserWarning, match=r"part0\.jsonl is empty"):
        assert jl.load_records("data") == RECORDS


def test_reading_goes_on_after_a_bad_line_which_keeps_its_number(folder):
    (folder / "part3.jsonl").write_text('{"text": oops}\n{"text": "x"}\n')
    errors = []
    found = [(record["text"], place.number) for record, place in iter_records("data", errors.append)]
    assert found == [("a", 0), ("b", 1), ("x", 3), ("c", 4), ("d", 5)]
    assert [str(error).partition(":")[0] for error in errors] == ["data/part3.jsonl, line 1"]


def test_a_pipe_is_read():
    reading, writing = os.pipe()
    os.write(writing, gzip.compress(b'{"text": "a"}\n'))
    os.close(writing)
    assert jl.load_records(f"/dev/fd/{reading}") == RECORDS[:1]
    os.close(reading)


@pytest.mark.slow
def test_a_url_is_read_and_named_without_its_secrets(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    (folder / "odd.csv").write_text("body\nx|y\nz\n")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}"
        found = list(iter_records([f"{root}/part10.jsonl.gz?token=secret", f"{root}/odd.csv?download=true"]))
        server.shutdown()
    assert [record for record, _ in found] == [RECORDS[2], {"body": "x|y"}, {"body": "z"}]
    assert str(found[0][1]).startswith(f"{root}/part10.jsonl.gz") and "secret" not in str(found[0][1])


def test_a_set_that_lacks_a_part_is_told_of_unless_one_part_is_named(tmp_path):
    (data := tmp_path / "data").mkdir()
    for number in (0, 2):
        (data / f"train-0000{number}-of-00003.jsonl").write_text('{"text": "a"}\n')
    assert jl.load_records(data / "train-00000-of-00003.jsonl") == [{"text": "a"}]
    with pytest.warns(UserWarning, match="2 of the 3 files .* number 1 is missing"):
        assert len(jl.load_records(data)) == 2
    with pytest.warns(UserWarning, match="2 of the 3 files .* number 1 is missing"):
        assert jl.tokenize(data, "bytes", tmp_path / "corpus", workers=1).documents == 2
