"""Special tokens, masks and continuations, for every design of tokenizer and every version of `tokenizers`."""

import hashlib
import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tokenizers

import jaxloader as jl
from jaxloader.text.engines.base import Marked
from jaxloader.text.tokenizer import encoder_of
from tests.tokenizer_specs import (
    DESIGNS,
    WORDS,
    as_object,
    gpt2_like,
    llama_like,
    pieces_model,
    runnable,
    saved,
    step,
)

# Fingerprints and digests are the first release's, and masks are from the offsets of tokenizers 0.23.
PINNED = json.loads((Path(__file__).parents[1] / "fixtures/tokenizers-v1.json").read_text())
SPECIALS = ["<s>", "</s>"]
BITS = [
    *WORDS[:5],
    " ",
    " ",
    "  ",
    "\n",
    "\n\n",
    "\t",
    ": ",
    "É",
    "e\u0301",
    "ﬁ",
    "日",
    "😀",
    "▁",
    "İ",
    "{",
    "12",
]


def marked_texts(count=300):
    rng = random.Random(0)
    for _ in range(count):
        bits = rng.choices([*BITS, "<think>", *SPECIALS], k=rng.randint(0, 9))
        bounds = list(itertools.accumulate(map(len, bits), initial=0))
        edges = sorted(rng.sample(bounds, min(4, len(bounds) // 2 * 2)))
        specials = [
            span for span, bit in zip(itertools.pairwise(bounds), bits, strict=True) if bit in SPECIALS
        ]
        yield Marked("".join(bits), specials, list(zip(edges[::2], edges[1::2], strict=True)))


def overlaps(offsets, learned):
    return [any(a < stop and max(b, a + 1) > start for start, stop in learned) for a, b in offsets]


def digest_of(mask):
    return hashlib.sha256(bytes(mask)).hexdigest()[:16]


def encoder(spec):
    return encoder_of(jl.load_tokenizer(as_object(spec), eos="</s>"))


@pytest.mark.parametrize("design", DESIGNS)
def test_ids_are_the_librarys_and_a_token_is_learned_if_it_overlaps_a_learned_character(design):
    items, library = list(marked_texts()), runnable(as_object(DESIGNS[design]))
    expected = [library.encode(item.text) for item in items]
    ids, learned, lengths = encoder(DESIGNS[design]).encode_marked(items)
    assert ids.tolist() == [i for part in expected for i in part.ids]
    assert lengths.tolist() == list(map(len, expected))
    if not hasattr(tokenizers, "CompiledTokenizer"):
        masks = [overlaps(part.offsets, item.learned) for part, item in zip(expected, items, strict=True)]
        assert learned.tolist() == [flag for mask in masks for flag in mask]
    assert digest_of(learned.tolist()) == PINNED[design]["mask"]


@pytest.mark.parametrize("design", DESIGNS)
def test_hashes_are_the_same_under_each_version_for_files_and_objects(design, tmp_path):
    source, pinned = as_object(DESIGNS[design]), PINNED[design]
    (tmp_path / "saved.json").write_text(source.to_str())
    given = [saved(DESIGNS[design], tmp_path / "file"), tmp_path / "saved.json", source, runnable(source)]
    file, saved_again, *objects = (encoder_of(jl.load_tokenizer(spec, eos="</s>")) for spec in given)
    assert {each.fingerprint for each in (file, saved_again, *objects)} == {pinned["fingerprint"]}
    assert file.digest == pinned["digest"] and file.content_hash == saved_again.content_hash
    assert {(each.name, each.digest) for each in objects} == {("Tokenizer", pinned["digest of an object"])}


def test_the_content_hash_changes_with_anything_that_changes_rows(tmp_path):
    reordered = gpt2_like()
    reordered["model"]["merges"].reverse()
    specs = [
        gpt2_like(),
        reordered,
        gpt2_like(prefix=True),
        gpt2_like(lstrip=True),
        gpt2_like(normalizer=step("NFC")),
    ]
    folders = [saved(spec, tmp_path / str(number)) for number, spec in enumerate(specs)]
    folders.append(
        saved(gpt2_like(), tmp_path / "chat", tokenizer_config={"chat_template": "{{ messages }}"})
    )
    loaded = [*map(jl.load_tokenizer, folders), jl.load_tokenizer(folders[0], eos=5)]
    assert len({encoder_of(tok).content_hash for tok in loaded}) == len(loaded)
    only_encode = type("Own", (), {"encode": lambda _, text: [1, 2]})()
    with pytest.raises(ValueError, match="only an object with an encode method"):
        _ = encoder_of(jl.load_tokenizer(only_encode)).content_hash


def test_sentencepiece_masks_follow_its_offsets():
    processor = sentencepiece.SentencePieceProcessor(model_proto=pieces_model())
    items = [item for item in marked_texts() if not item.specials]
    parts = [processor.encode(item.text, out_type="offset_mapping") for item in items]
    ids, learned, _ = encoder_of(jl.load_tokenizer(processor)).encode_marked(items)
    assert ids.tolist() == [i for part in parts for i in part["ids"]]
    masks = [overlaps(part["offsets"], item.learned) for part, item in zip(parts, items, strict=True)]
    assert learned.tolist() == [flag for mask in masks for flag in mask]


def test_a_character_that_the_vocabulary_lacks_shifts_no_mask():
    spec = gpt2_like(SPECIALS)
    vocab = spec["model"]["vocab"]
    vocab["unused"] = vocab.pop("~")
    ids, learned, _ = encoder(spec).encode_marked([Marked("~~~~the fox dog", [], [(7, 11)])])
    assert ids[learned].tolist() == [vocab["Ġfox"]]


def test_special_tokens_that_are_matched_after_normalising_are_never_lost():
    spec = llama_like(normalized=True)
    library, text = runnable(as_object(spec)), "<s>the fox </s>"
    ids, *_ = encoder(spec).encode_marked([Marked(text, [(0, 3), (11, 15)], [])])
    assert ids.tolist() == library.encode(text).ids
    # The library finds one only after a space, and would spell out the others.
    ids, *_ = encoder(spec).encode_marked([Marked("fox</s><s>", [(3, 7), (7, 10)], [])])
    assert ids.tolist() == [spec["model"]["vocab"]["▁fox"], 2, 1]


def tokenizer_that_marks_words(name):
    if name in DESIGNS:
        return jl.load_tokenizer(as_object(DESIGNS[name]))
    exact = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    model = pieces_model(**(exact if name == "exact pieces" else {}))
    return jl.load_tokenizer(sentencepiece.SentencePieceProcessor(model_proto=model))


SEAMS = [("Response:\n", "the end"), ("Answer: ", "the end"), ("Answer:", " the end"), ("Answer:", "the end")]


@pytest.mark.parametrize(
    "name", ["llama 2", "mistral", "marks always", "prefix space", "gpt2", "exact pieces"]
)
def test_a_continuation_gets_no_space_before_it(name):
    tok = tokenizer_that_marks_words(name)
    for (prompt, text), ids in zip(
        SEAMS, encoder_of(tok).encode_after(*zip(*SEAMS, strict=True)).lists(), strict=True
    ):
        assert tok.decode(tok.encode(prompt) + ids).lstrip() == prompt + text


@pytest.mark.parametrize("name", ["t5", "xlm", "pieces that drop white space"])
def test_a_word_mark_that_stands_for_dropped_white_space_stays(name):
    tok = tokenizer_that_marks_words(name)
    prompts, texts = zip(*SEAMS, strict=True)
    assert encoder_of(tok).encode_after(prompts, texts).lists() == [tok.encode("the end")] * 4


def test_a_model_that_drops_only_spaces_keeps_the_mark_just_where_one_was():
    model = pieces_model(normalization_rule_name="identity")
    tok = jl.load_tokenizer(sentencepiece.SentencePieceProcessor(model_proto=model))
    continued = encoder_of(tok).encode_after(*zip(*SEAMS, strict=True)).lists()
    assert [
        tok.decode(tok.encode(prompt) + ids) for (prompt, _), ids in zip(SEAMS, continued, strict=True)
    ] == [prompt + text for prompt, text in SEAMS]


@pytest.mark.parametrize("design", ["llama 2", "mistral"])
def test_text_after_a_special_token_is_encoded_as_in_one_text(design):
    whole = runnable(as_object(DESIGNS[design])).encode("a</s>the end").ids
    assert (
        encoder(DESIGNS[design]).encode_after(["a</s>"], ["the end"]).ids.tolist()
        == whole[whole.index(2) + 1 :]
    )


def test_marked_texts_may_be_continuations():
    spec = DESIGNS["llama 2"]
    vocab, item = spec["model"]["vocab"], Marked("the fox</s>", [(7, 11)], [(3, 11)])
    ids, learned, _ = encoder(spec).encode_marked([item, item], ["Answer:\n", ""])
    assert ids.tolist() == [vocab["the"], vocab["▁fox"], 2, vocab["▁the"], vocab["▁fox"], 2]
    assert np.array_equal(learned, [False, True, True] * 2)
