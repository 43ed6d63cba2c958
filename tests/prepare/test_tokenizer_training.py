import csv
import gzip
import json
import lzma
import random
import textwrap
from pathlib import Path

import pytest
import sentencepiece
from hypothesis import example, given
from hypothesis import strategies as st

import jaxloader as jl
from jaxloader.cli.main import main
from jaxloader.prepare import tokenizer_training
from tests.prepare.support import as_jsonl, write

SOURCE = Path(textwrap.__file__).read_text()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("vocabulary") / "new" / "tok.model"
    return jl.train_tokenizer([SOURCE + "▁▁ ▅ \0 \ufdd0"], 600, path), path


@given(st.text(st.sampled_from("▁ \ufdd0\ufdd1\0\r\n\ta<s>") | st.characters(codec="utf-8")))
@example("a▁b\0c\r\n  d\t</s><unk>\ufeff\ufffd ﬁ ①")
@example(" " + "long" * 30_000 + " ")
def test_any_text_round_trips(model, text):
    tok, _ = model
    ids = tok.encode(text)
    assert tok.decode(ids) == text
    assert not {0, tok.bos_id, tok.eos_id} & set(ids)


def test_sentencepiece_itself_agrees_with_the_model(model):
    tok, path = model
    plain, text = sentencepiece.SentencePieceProcessor(model_file=str(path)), "a▁b \n" + SOURCE
    assert plain.encode(text) == tok.encode(text) and plain.decode(tok.encode(text)) == text
    assert len(plain) == tok.vocab_size == 600
    assert len(tok.encode(SOURCE)) < len(SOURCE) / 2


def test_the_same_text_gives_the_same_file_quietly_in_every_form(tmp_path, capfd):
    (folder := tmp_path / "texts").mkdir()
    (folder / "a.txt").write_text(SOURCE)
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(SOURCE.encode("utf-16")))
    (tmp_path / "a.jsonl").write_text(json.dumps({"id": "zzzz", "text": SOURCE}))
    paths = [folder, str(folder / "a.txt"), [str(tmp_path / "a.txt.gz")], [tmp_path / "a.jsonl"]]
    with open(tmp_path / "a.csv", "w", newline="") as file:
        csv.writer(file).writerows([("id", "text"), ("zzzz", SOURCE)])
    (tmp_path / "a.jsonl.xz").write_bytes(lzma.compress((tmp_path / "a.jsonl").read_bytes()))
    paths += [tmp_path / "a.csv", tmp_path / "a.jsonl.xz"]
    models = set()
    for number, source in enumerate([SOURCE, [SOURCE], iter([SOURCE]), *paths]):
        jl.train_tokenizer(source, 400, tmp_path / f"{number}.model")
        models.add((tmp_path / f"{number}.model").read_bytes())
    assert len(models) == 1
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_the_function_and_the_command_give_the_same_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    long = SOURCE * 15  # It is read in several blocks.
    write(tmp_path / "in/1.txt", long)
    write(tmp_path / "in/2.jsonl", as_jsonl(["zzzz " * 50]))
    write(tmp_path / "in/3", as_jsonl(["qqqq " * 50]))
    write(tmp_path / "in/10.json", json.dumps([{"instruction": "xxxx " * 50, "output": "yyyy " * 50}]))
    write(tmp_path / "in/README.md", "wwww " * 5000)
    jl.train_tokenizer([long, *(f"{letter * 4} " * 50 for letter in "zqxy")], 400, "texts")
    with pytest.warns(UserWarning, match="Skipped files .*README.md"):
        jl.train_tokenizer("in", 400, "folder")
        jl.train_tokenizer("in/*", 400, "glob")
        assert main(["train-tokenizer", "in", "--vocab-size", "400", "--out", "command"]) == 0
    assert len({Path(name).read_bytes() for name in ("texts", "folder", "glob", "command")}) == 1


def test_one_long_line_without_spaces_is_trained_on(tmp_path):
    text = "".join(random.Random(0).choices(["abc", "def", "ghi"], k=40_000))
    assert len(jl.train_tokenizer([text], 280, tmp_path / "m").encode(text)) < len(text) / 3


def test_more_characters_than_ids_fall_back_to_bytes(tmp_path):
    text = "".join(map(chr, range(0x4E00, 0x5000))) * 2
    tok = jl.train_tokenizer([text], 270, tmp_path / "m")
    assert tok.vocab_size == 270 and tok.decode(tok.encode(text)) == text


def test_a_large_input_is_sampled_evenly_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(tokenizer_training, "SAMPLE_CHARACTERS", 1000)
    assert tokenizer_training._sample(f"{n:05}" for n in range(10_000)) == [
        f"{n:05}" for n in range(0, 10_000, 64)
    ]


def test_errors_name_the_limit_and_leave_the_old_file(tmp_path):
    (out := tmp_path / "m").write_text("old")
    with pytest.raises(ValueError, match="at least 260"):
        jl.train_tokenizer([SOURCE], 100, out)
    with pytest.raises(jl.DataError, match="no text"):
        jl.train_tokenizer(["", " \n"], 300, out)
    for misspelt in ("corpus.txt", ["data/corpus"], tmp_path / "none"):
        with pytest.raises(FileNotFoundError):
            jl.train_tokenizer(misspelt, 300, out)
    with pytest.raises(jl.DataError, match=r"5,000 is too large .* at most \d+ tokens") as error:
        jl.train_tokenizer(["a little text"], 5000, out)
    assert list(tmp_path.iterdir()) == [out] and out.read_text() == "old"
    most = int(str(error.value).split("at most ")[1].split()[0])
    assert jl.train_tokenizer(["a little text"], most, out).vocab_size == most
