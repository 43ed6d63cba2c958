"""A long document in pieces gets the ids that the tokenizer's own library gives it in one call."""

import argparse
import inspect
import random
import re

import pytest

import jaxloader as jl
from jaxloader.prepare import long_documents
from tests.prepare.support import documents_in, sentences, write
from tests.tokenizer_specs import DESIGNS, as_object, runnable

REAL = [pytest.param(name, marks=pytest.mark.slow) for name in ("gpt2", "smollm2", "t5-json", "t5-model")]
TOKENIZERS = ["bytes", "own", *REAL]
LENGTH = 8000


def _random(parts, seed=0):
    rng = random.Random(seed)
    return "".join(rng.choices(parts, k=LENGTH))[:LENGTH]


TEXTS = {
    "prose": " ".join(sentences(300))[:LENGTH],
    "code": inspect.getsource(argparse)[20_000 : 20_000 + LENGTH],
    "words without spaces": _random(re.findall("[a-z]+", " ".join(sentences(30)))),
    "japanese": _random([*"雨の日は静かです川に石橋", "。", "東京"]),
    "digits": _random("0123456789"),
    "dna": _random("ACGT"),
    "base64": _random("ABCXYZabcxyz0189+/"),
    "marks and emoji": _random(
        ["e\u0301", "ﬁ", "👩\u200d👩\u200d👧", "\u1100\u1161", "\u2581", "\x01", "a", "'s", "'"]
    ),
    "white space": _random([" ", "  ", "\n", "\r\n", "\t", "\u00a0", "a", "it's"]),
    "runs": _random(
        [unit * count for unit in ("a", " ", "=-", "0", "\n", "abc", "\x01") for count in (7, 333)]
    ),
}


def stitched(text, encode, chunk=1000):
    chunks = [text[at : at + chunk] for at in range(0, len(text), chunk)]
    parts = list(long_documents.cut(chunks, encode, "the text", size=301))
    assert [part.last for part in parts] == [False] * (len(parts) - 1) + [True]
    return [i for part in parts for i in encode(part.text)[len(part.context_ids) :]], len(parts)


@pytest.mark.parametrize("kind", TEXTS)
@pytest.mark.parametrize("name", TOKENIZERS)
def test_pieces_give_the_ids_of_the_whole(libraries, name, kind):
    tokenizer, encode = libraries(name)
    ids, count = stitched(TEXTS[kind], encode)
    whole = encode(TEXTS[kind])
    if name == "t5-model" and kind in ("digits", "base64", "runs"):
        # Rounding decides between splits that score alike, so `tokenize` gives it whole documents.
        score = encode.__self__.get_score
        assert sum(map(score, ids)) == pytest.approx(sum(map(score, whole)), abs=0.05)
        assert tokenizer.decode(ids) == tokenizer.decode(whole)
    else:
        assert ids == whole
    # T5 has one unknown token for any run of Japanese, so there is nowhere to cut it.
    assert count > 3 or (name.startswith("t5") and kind == "japanese")


@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_long_file_and_a_long_record_get_the_tokenizers_own_ids(libraries, name, tmp_path):
    tokenizer, encode = libraries(name)
    text = TEXTS["prose"] * 8 + TEXTS["words without spaces"] * 10 + TEXTS["japanese"] * 9 + TEXTS["code"] * 3
    write(tmp_path / "in/1.txt", text)
    write(tmp_path / "in/2.csv", f'text\nshort\n"{text[:90_000]}"\nlast\n')
    jl.tokenize(tmp_path / "in", tokenizer, tmp_path / "out")
    expected = [[*encode(part), tokenizer.eos_id] for part in (text, "short", text[:90_000], "last")]
    assert documents_in(tmp_path / "out") == expected


@pytest.mark.parametrize("design", DESIGNS)
def test_pieces_give_the_ids_of_the_whole_where_a_normaliser_changes_the_text(design):
    library, tokenizer = runnable(as_object(DESIGNS[design])), jl.load_tokenizer(as_object(DESIGNS[design]))
    text = "".join(TEXTS[kind][:2500] for kind in ("marks and emoji", "white space", "prose", "code"))
    ids, count = stitched(text, tokenizer.encode)
    assert ids == library.encode(text).ids and count > 3


def test_a_run_whose_tokens_are_counted_from_its_start_is_not_cut_out_of_step():
    def in_threes(text):
        return [hash(token) for token in re.findall(r"\d{1,3}|\D", text)]

    for start in range(3):
        text = "x" * start + "1234567" * 500 + " and " + "7" * 9000 + " end" * 2000
        ids, count = stitched(text, in_threes)
        assert ids == in_threes(text) and count > 3


def test_text_is_read_only_a_little_ahead_of_the_piece():
    drawn = []

    def chunks():
        for number in range(1000):
            drawn.append(number)
            yield "word " * 2000

    for count, piece in enumerate(long_documents.cut(chunks(), str.encode, "the text"), 1):
        assert len(piece.text) < 1.2 * long_documents.PIECE_SIZE
        assert len(drawn) * 10_000 < (count + 1) * (long_documents.PIECE_SIZE + 10)
    assert len(drawn) == 1000


def test_a_run_that_cannot_be_cut_is_refused_before_it_fills_the_memory(monkeypatch):
    monkeypatch.setattr(long_documents, "LONGEST_PIECE", 200_000)
    endless = iter(lambda: "a" * 10_000, None)
    with pytest.raises(jl.DataError, match=r"huge\.txt has a run of over 200,000 characters"):
        list(long_documents.cut(endless, lambda text: [len(text)], "huge.txt"))


def test_a_tokenizer_that_looks_far_ahead_is_refused_not_miscut(tmp_path):
    class LooksAhead:
        eos_id = 0

        def encode(self, text):
            return [ord(character) + ("!" in text) for character in text]

    source = write(tmp_path / "long.txt", "word " * 20_000 + "!")
    with pytest.raises(jl.DataError, match="cannot be encoded in pieces"):
        jl.tokenize(source, LooksAhead(), tmp_path / "out")


@pytest.mark.slow
def test_a_unigram_model_whose_rounding_depends_on_position_gets_its_text_whole(libraries, tmp_path):
    tokenizer, encode = libraries("t5-model")
    text = "Polixenes, be quiet. " * 12_000  # The two best splits of that name are 0.002 apart.
    assert encode(text) != encode(text[:21]) * 12_000
    jl.tokenize(write(tmp_path / "long.txt", text), tokenizer, tmp_path / "out")
    assert documents_in(tmp_path / "out") == [[*encode(text), tokenizer.eos_id]]


@pytest.mark.slow
def test_past_the_limit_such_a_model_gets_pieces_and_a_warning(libraries, tmp_path, monkeypatch):
    monkeypatch.setattr(long_documents, "LONGEST_PIECE", 100_000)
    tokenizer, encode = libraries("t5-model")
    text = "The river is quiet. " * 12_000
    with pytest.warns(UserWarning, match=r"long\.txt has over 100,000 characters") as caught:
        jl.tokenize(write(tmp_path / "long.txt", text), tokenizer, tmp_path / "out")
    assert len(caught) == 1
    assert documents_in(tmp_path / "out") == [[*encode(text), tokenizer.eos_id]]
