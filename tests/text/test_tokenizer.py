import json
import pickle
import shutil
import subprocess
import sys
import types

import numpy as np
import pytest
import sentencepiece
import tokenizers

import jaxloader as jl
from jaxloader.text.engines import huggingface_versions
from jaxloader.text.tokenizer import encoder_of
from tests.text_helpers import GPT2, SMOL, T5, hub_folder, ours, theirs
from tests.tokenizer_specs import DESIGNS, as_object, gpt2_like, pieces_model, runnable, saved, word_level

TEXTS = ["", "Hello, world!", "  two\n\nlines\tand 😀 é", "x" * 3000]

RELEASED = [
    (GPT2, "188a38447d5a021b", "7e208180cd975947"),
    (T5, "0aad6a9ef48b44b6", "ca1330225a1efdd5"),
    (SMOL, "99626042b2124a2e", "218bbd9043c31fd6"),
]


def test_bytes_are_utf8_with_an_end_id():
    tok = jl.load_tokenizer("bytes")
    assert tok.encode_batch(TEXTS) == [list(text.encode()) for text in TEXTS]
    assert (tok.vocab_size, tok.eos_id, tok.bos_id) == (257, 256, None)
    assert tok.decode(np.array([104, 256, 0xC3])) == "h<|endoftext|>\ufffd"


@pytest.mark.slow
@pytest.mark.parametrize(("name", "eos_id", "size"), [(GPT2, 50256, 50257), (T5, 1, 32100), (SMOL, 2, 49152)])
def test_hub_tokenizers_follow_their_file_and_add_no_ids(name, eos_id, size, unavailable):
    folder = hub_folder(name, unavailable)
    tok, reference = (
        jl.load_tokenizer(name),
        runnable(tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))),
    )
    assert (tok.eos_id, tok.vocab_size, encoder_of(tok).name) == (eos_id, size, name)
    assert tok.encode_batch(TEXTS) == [reference.encode(text, add_special_tokens=False).ids for text in TEXTS]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "fingerprint", "digest"), RELEASED)
def test_a_hub_tokenizer_has_its_released_hashes_wherever_it_lies(
    name, fingerprint, digest, unavailable, tmp_path
):
    folder = hub_folder(name, unavailable)
    copy = shutil.copytree(folder, tmp_path / "copy")
    for encoder in map(encoder_of, (ours(folder), jl.load_tokenizer(copy / "tokenizer.json"))):
        assert (encoder.fingerprint, encoder.digest[:16]) == (fingerprint, digest)
    changed = encoder_of(jl.load_tokenizer(ours(folder), eos=7))
    assert changed.fingerprint != fingerprint and changed.digest[:16] != digest


TYPED = "a <|endoftext|> </s> <|im_end|> <pad> <extra_id_0> ＜/s＞"


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, T5, SMOL])
def test_special_spellings_stay_text_also_after_pickling(name, unavailable):
    folder = hub_folder(name, unavailable)
    added = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    for tok in (ours(folder), pickle.loads(pickle.dumps(ours(folder)))):
        # T5 has no "<", so that is its unknown token.
        assert set(tok.encode(TYPED)) & {token["id"] for token in added} == ({2} if name == T5 else set())
    assert name == T5 or ours(folder).decode(ours(folder).encode(TYPED)) == TYPED


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, T5, SMOL])
def test_a_transformers_object_has_its_files_fingerprint_and_keeps_text_as_text(name, unavailable, needs):
    needs("transformers")
    folder = hub_folder(name, unavailable)
    tok = jl.load_tokenizer(theirs(folder))
    assert encoder_of(tok).fingerprint == encoder_of(ours(folder)).fingerprint
    assert set(tok.encode(TYPED)) & set(theirs(folder).all_special_ids) <= ({2} if name == T5 else set())


def test_t5s_sentencepiece_model_gives_sentencepieces_ids(unavailable):
    path = hub_folder(T5, unavailable) / "spiece.model"
    reference, tok = sentencepiece.SentencePieceProcessor(model_file=str(path)), jl.load_tokenizer(path)
    assert tok.encode_batch(TEXTS) == reference.encode(TEXTS)
    assert (tok.eos_id, tok.bos_id) == (1, None)
    with pytest.raises(ValueError, match=r"'<\|endoftext\|>' is not one token"):
        jl.load_tokenizer(path, eos="<|endoftext|>")


def test_word_level_models_keep_special_spellings_as_text():
    source = as_object(word_level(["[UNK]", "[END]", "a"], ["[UNK]", "[END]"], ["<think>"]))
    assert jl.load_tokenizer(source, eos="[END]").encode("a [END] <think>") == [2, 0, 3]


def test_the_users_object_is_unchanged_and_its_truncation_and_padding_are_ignored():
    spec, text = gpt2_like(added=["<think>"]), "the quick brown fox<think>"
    expected = runnable(as_object(spec)).encode(text).ids
    spec["truncation"] = {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    padding = {
        "strategy": {"Fixed": 30},
        "direction": "Right",
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "!",
    }
    source = as_object({**spec, "padding": padding})
    before = source.to_str()
    assert (
        jl.load_tokenizer(source).encode(text) == jl.load_tokenizer(runnable(source)).encode(text) == expected
    )
    assert spec["added_tokens"][-1]["id"] == expected[-1] and len(runnable(source).encode(text).ids) == 30
    assert source.to_str() == before and not getattr(source, "encode_special_tokens", False)


@pytest.mark.parametrize("design", DESIGNS)
def test_each_text_of_a_batch_gets_the_ids_that_it_has_alone(design):
    library, tok = runnable(as_object(DESIGNS[design])), jl.load_tokenizer(as_object(DESIGNS[design]))
    texts = [*TEXTS, " the ", "\n", "<think>", "e", "\u0301"] * 5
    for more in ([], ["the fox " * 9000], [f"the{huggingface_versions._JOINER}fox"]):
        assert tok.encode_batch(texts + more) == [library.encode(text).ids for text in texts + more]


def test_a_vocabulary_with_a_gap_keeps_its_ids():
    spec = word_level(["[UNK]", "a", "b", "c"], ["[UNK]"])
    spec["model"]["vocab"].update(b=4, c=5)
    tok = jl.load_tokenizer(as_object(spec))
    assert (
        tok.encode_batch(["a b", "c"]) == [[1, 4], [5]]
        and tok.decode([4, 5]) == "b c"
        and tok.vocab_size == 6
    )


def test_dropout_is_switched_off():
    text = "the quick brown fox " * 20
    assert jl.load_tokenizer(as_object(gpt2_like(model={"dropout": 0.5}))).encode(text) == (
        runnable(as_object(gpt2_like())).encode(text).ids
    )


@pytest.mark.parametrize("template", [["<s>", "A"], ["<s>", "A", "</s>"], ["A", "</s>"]])
def test_the_start_id_is_the_one_that_the_tokenizer_puts_first(template):
    pieces = [
        {"Sequence" if name == "A" else "SpecialToken": {"id": name, "type_id": 0}} for name in template
    ]
    ids = {name: {"id": name, "ids": [i], "tokens": [name]} for i, name in enumerate(["<s>", "</s>"], 1)}
    pair = [*pieces, {"Sequence": {"id": "B", "type_id": 0}}]
    processor = {"type": "TemplateProcessing", "single": pieces, "pair": pair, "special_tokens": ids}
    tok = jl.load_tokenizer(as_object({**DESIGNS["mistral"], "post_processor": processor}))
    assert tok.bos_id == (1 if template[0] == "<s>" else None) and not {1, 2} & set(tok.encode("the"))


@pytest.mark.parametrize(
    ("configs", "eos"),
    [
        ({}, "<end>"),
        ({"tokenizer_config": {"eos_token": "<end>"}}, None),
        ({"tokenizer_config": {"additional_special_tokens": ["<end>"]}}, 1),
        ({"generation_config": {"eos_token_id": [1, "ID", 2**40]}}, None),
    ],
)
@pytest.mark.parametrize("model", ["added to BPE", "among the words"])
def test_an_end_token_that_the_file_does_not_call_special_stays_text(tmp_path, model, configs, eos):
    words = word_level(["[UNK]", "a", "<end>"], ["[UNK]"], ["<think>"])
    spec = gpt2_like([], ["<end>", "<think>"]) if model == "added to BPE" else words
    end, think = map(runnable(as_object(spec)).token_to_id, ["<end>", "<think>"])
    folder = saved(spec, tmp_path, **json.loads(json.dumps(configs).replace('"ID"', str(end))))
    tok = pickle.loads(pickle.dumps(jl.load_tokenizer(folder, eos=eos)))
    ids = tok.encode("a <end> <think>")
    assert end not in ids and think in ids and tok.decode([end]) == "<end>" and tok.token_bytes[end] == 0
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "a <end> a"}]
    template = "{% for m in messages %}{{ m.content }} <end> {% endfor %}"
    assert jl.ChatDataset([chat], tok, 32, template=template)[0].labels.tolist().count(end) == 1


def test_an_end_token_that_is_ordinary_text_still_encodes_that_text():
    tok = jl.load_tokenizer(as_object(word_level(["[UNK]", "a", "."], ["[UNK]"])), eos=".")
    assert tok.encode("a .") == [1, 2]


@pytest.mark.parametrize("name", ["bytes", "gpt2", "llama 3", "gemma", "pieces"])
def test_token_bytes_add_up_to_the_text_and_leave_out_special_tokens(name):
    exact = {
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "add_dummy_prefix": False,
    }
    if name == "pieces":
        tok = jl.load_tokenizer(sentencepiece.SentencePieceProcessor(model_proto=pieces_model(**exact)))
    else:
        tok = (
            jl.load_tokenizer(name)
            if name == "bytes"
            else jl.load_tokenizer(as_object(DESIGNS[name]), eos="</s>")
        )
    assert tok.token_bytes.shape == (tok.vocab_size,) and tok.token_bytes[tok.eos_id] == 0
    for text in [*TEXTS, "the lazy dog<think></s> <0x41>"]:
        assert tok.token_bytes[tok.encode(text)].sum() == len(text.encode())


def test_token_bytes_of_an_object_come_from_it_or_are_refused():
    class LikeTiktoken:
        n_vocab = 3

        def encode(self, text):
            return [0, 0]

        def token_byte_values(self):
            return [b"\xc3", b"abc"]

        def encode_single_token(self, token):
            return {b"abc": 0, b"\xc3": 1}[token]

    assert jl.load_tokenizer(LikeTiktoken()).token_bytes.tolist() == [3, 1, 0]
    del LikeTiktoken.token_byte_values
    with pytest.raises(TypeError, match="LikeTiktoken does not give the bytes"):
        _ = jl.load_tokenizer(LikeTiktoken()).token_bytes


def test_a_library_that_cannot_be_driven_is_named_and_not_the_file(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", types.SimpleNamespace(__version__="7.0", Tokenizer=object))
    with pytest.raises(
        ImportError, match=r"cannot work with the installed package tokenizers 7\.0.*pip install"
    ):
        jl.load_tokenizer(saved(gpt2_like(), tmp_path))


def test_a_file_that_the_installed_library_refuses_names_its_version(tmp_path):
    with pytest.raises(
        jl.DataError, match=f"tokenizer.json cannot .* tokenizers {tokenizers.__version__} refuses"
    ):
        jl.load_tokenizer(saved(gpt2_like(normalizer={"type": "NotYetInvented"}), tmp_path))


def test_a_processors_own_settings_add_no_ids():
    model = pieces_model()
    source = sentencepiece.SentencePieceProcessor(model_proto=model, add_bos=True, add_eos=True, out_type=str)
    tok = pickle.loads(pickle.dumps(jl.load_tokenizer(source)))
    assert tok.encode("the fox") == sentencepiece.SentencePieceProcessor(model_proto=model).encode("the fox")
    assert (tok.bos_id, tok.eos_id, encoder_of(tok).start_id) == (1, 2, 1)
    assert tok.decode([1, *tok.encode("the fox"), 2]) == "<s>the fox</s>"


def test_absent_sentencepiece_ids_are_none(tmp_path):
    (tmp_path / "m.model").write_bytes(pieces_model(bos_id=-1, eos_id=-1))
    tok = jl.load_tokenizer(tmp_path)
    assert (tok.bos_id, tok.eos_id) == (None, None)


def test_a_model_beside_another_tokenizers_config_warns_and_keeps_its_own_end(tmp_path):
    (tmp_path / "m.model").write_bytes(pieces_model())
    saved(gpt2_like(), tmp_path, tokenizer_config={"eos_token": "<|endoftext|>"})
    with pytest.warns(UserWarning, match="model's own '</s>' is used"):
        assert jl.load_tokenizer(tmp_path / "m.model").eos_id == 2


ADDED_TOKENS = {
    "added_tokens": {"<tool>": 300, "</s>": 2},
    "tokenizer_config": {"added_tokens_decoder": {"2": {"content": "</s>"}, "300": {"content": "<tool>"}}},
}


@pytest.mark.parametrize("config", ADDED_TOKENS)
@pytest.mark.parametrize("kind", ["SentencePiece", "tokenizer.json"])
def test_added_tokens_that_the_file_lacks_are_named(tmp_path, config, kind):
    if kind == "SentencePiece":
        (tmp_path / "tokenizer.model").write_bytes(pieces_model())
    else:
        saved(DESIGNS["llama 2"], tmp_path)
    (tmp_path / f"{config}.json").write_text(json.dumps(ADDED_TOKENS[config]))
    with pytest.warns(UserWarning, match=r"adds 1 token that tokenizer\.\w+ lacks \('<tool>'\)"):
        assert len(jl.load_tokenizer(tmp_path).encode("<tool>")) > 1


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*added_tokens.json:UserWarning")
def test_the_advice_for_added_tokens_gives_their_ids(tmp_path, needs):
    (tmp_path / "tokenizer.model").write_bytes(pieces_model())
    (tmp_path / "added_tokens.json").write_text('{"<tool>": 300}')
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    source = needs("transformers").AutoTokenizer.from_pretrained(tmp_path)
    source.save_pretrained(tmp_path / "saved")
    for spec in (source, tmp_path / "saved"):
        assert jl.load_tokenizer(spec).encode("<tool>") == [300]


@pytest.mark.parametrize(
    "kind", ["folder", "file", "SentencePiece", pytest.param("transformers", marks=pytest.mark.slow)]
)
def test_the_end_ids_of_the_generation_config_stop_generation(tmp_path, needs, kind):
    if kind == "SentencePiece":
        (tmp_path / "tokenizer.model").write_bytes(pieces_model())
    else:
        saved(DESIGNS["llama 2"], tmp_path, tokenizer_config={"eos_token": "</s>"})
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 2, 2**40]}))
    spec = tmp_path / "tokenizer.json" if kind == "file" else tmp_path
    if kind == "transformers":
        spec = needs("transformers").PreTrainedTokenizerFast.from_pretrained(tmp_path)
    tok = pickle.loads(pickle.dumps(jl.load_tokenizer(spec)))
    data = jl.AlpacaDataset([{"instruction": "the fox", "output": "a dog"}], tok, 256)
    assert (tok.eos_id, data.stop_ids) == (2, (2, 1))


def test_a_user_defined_end_piece_stays_text(tmp_path):
    path = tmp_path / "m.model"
    path.write_bytes(pieces_model(bos_id=-1, eos_id=-1, user_defined_symbols=["<|endoftext|>", "<think>"]))
    tok = jl.load_tokenizer(path)
    ids = tok.encode("<|endoftext|><think>")
    assert tok.eos_id == 1 and 1 not in ids and ids[-1] == 2
    assert 2 not in jl.load_tokenizer(tok, eos="<think>").encode("<think>")


def test_the_end_id_is_chosen_in_the_documented_order(tmp_path):
    spec = gpt2_like(["<|endoftext|>", "<a>", "<b>", "<c>"])
    end, a, b, c = (token["id"] for token in spec["added_tokens"])
    assert jl.load_tokenizer(saved(spec, tmp_path)).eos_id is None
    assert jl.load_tokenizer(saved(spec, tmp_path, config={"eos_token_id": [a, c]})).eos_id == a
    saved(spec, tmp_path, tokenizer_config={"eos_token": {"content": "<b>"}})
    assert jl.load_tokenizer(tmp_path).eos_id == b
    assert jl.load_tokenizer(tmp_path, eos="<c>").eos_id == jl.load_tokenizer(tmp_path, eos=c).eos_id == c
    assert jl.load_tokenizer(as_object(gpt2_like())).eos_id == end


@pytest.mark.slow
def test_a_transformers_object_declares_its_own_end(needs):
    spec = gpt2_like(["<|endoftext|>", "<a>"])
    source = needs("transformers").PreTrainedTokenizerFast(tokenizer_object=as_object(spec), eos_token="<a>")
    assert jl.load_tokenizer(source).eos_id == spec["added_tokens"][1]["id"]


@pytest.mark.slow
def test_a_tokenizer_without_a_fast_backend_keeps_text_as_text(needs):
    transformers = needs("transformers")
    tok = jl.load_tokenizer(transformers.ByT5Tokenizer())
    assert tok.encode("a</s>") == [byte + 3 for byte in b"a</s>"]
    assert (tok.eos_id, tok.vocab_size) == (1, 384)


@pytest.mark.parametrize(
    ("ids", "error"), [([-1], jl.DataError), ([2**31], jl.DataError), ([1.5], TypeError), ([[1]], TypeError)]
)
def test_bad_ids_from_an_object_never_wrap(ids, error):
    source = type("Odd", (), {"encode": lambda self, text: ids})()
    with pytest.raises(error, match=r"Odd\.encode"):
        jl.load_tokenizer(source).encode("a")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"just some text", "not a SentencePiece model"),
        (b'{"model": ', "not a whole tokenizer.json"),
        (b'{"eos_token": "a"}', "not a whole tokenizer.json"),
    ],
)
def test_a_file_that_is_no_tokenizer_is_named(tmp_path, content, message):
    (path := tmp_path / "tok.model").write_bytes(content)
    with pytest.raises(jl.DataError, match=rf"tok\.model .*{message}"):
        jl.load_tokenizer(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_tokenizer_json_saved_by_an_editor_loads(tmp_path, encoding):
    source = as_object(gpt2_like())
    (tmp_path / "tokenizer.json").write_text(source.to_str(pretty=True), encoding, newline="\r\n")
    assert jl.load_tokenizer(tmp_path).encode("the fox") == runnable(source).encode("the fox").ids


def test_bad_specs_and_arguments_name_their_cause(tmp_path):
    for missing in (tmp_path, tmp_path / "none", "none.model", "./none"):
        with pytest.raises(FileNotFoundError, match="tokenizer"):
            jl.load_tokenizer(missing)
    with pytest.raises(TypeError, match="encode"):
        jl.load_tokenizer(None)
    with pytest.raises(ValueError, match="from 0 to 256, not 257"):
        jl.load_tokenizer("bytes", eos=257)
    with pytest.raises(jl.DataError, match=r"-100 .*not learned"):
        jl.load_tokenizer("bytes").decode([1, -100])
    with pytest.raises(jl.DataError, match="'<gone>'"):
        jl.load_tokenizer(saved(gpt2_like(), tmp_path, tokenizer_config={"eos_token": "<gone>"}))


def test_a_text_that_cannot_be_encoded_is_named():
    pieces = sentencepiece.SentencePieceProcessor(model_proto=pieces_model())
    for spec in ("bytes", as_object(gpt2_like()), pieces):
        with pytest.raises(jl.DataError, match=r"text 1 .*surrogate"):
            jl.load_tokenizer(spec).encode_batch(["fine", "cut \ud83d"])
        with pytest.raises(TypeError, match="text 0 must be a str"):
            jl.load_tokenizer(spec).encode_batch([None])


def test_long_work_is_cut_into_batches_without_changing_ids(monkeypatch):
    monkeypatch.setattr("jaxloader.text.encoder.BATCH_CHARACTERS", 7)
    assert jl.load_tokenizer("bytes").encode_batch(TEXTS * 3) == [list(text.encode()) for text in TEXTS * 3]


@pytest.mark.slow
def test_tokenizers_import_neither_jax_nor_grain():
    code = (
        "import sys, jaxloader as j; j.load_tokenizer, j.train_tokenizer, j.load_alpaca; print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"jax", "grain", "tokenizers", "transformers"} & set(modules)


@pytest.mark.parametrize(
    "config",
    [
        {"added_tokens_decoder": ["<s>"]},
        {"added_tokens_decoder": {"0": "<s>"}},
        {"additional_special_tokens": 3},
        {"extra_special_tokens": True},
        {"chat_template": ["{{ messages }}"]},
        {"chat_template": [{"name": "default"}]},
        {"chat_template": {"default": 3}},
    ],
)
def test_a_config_of_the_wrong_shape_is_named_with_its_key(tmp_path, config):
    with pytest.raises(jl.DataError, match=f"{tmp_path.name}.*{next(iter(config))}"):
        jl.load_tokenizer(saved(gpt2_like(), tmp_path, tokenizer_config=config))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_template_file_saved_by_an_editor_reads_like_a_clean_one(tmp_path, encoding):
    template = "{% for m in messages %}é\n{{ m.content }}{{ eos_token }}{% endfor %}"
    path = tmp_path / "chat_template.jinja"
    path.write_text(template, encoding, newline="\r\n")
    assert encoder_of(jl.load_tokenizer(saved(gpt2_like(), tmp_path))).declared.templates == {
        "default": template
    }
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    row = jl.ChatDataset([chat], "bytes", 9, template=path)[0]
    assert row.inputs.tolist() == [*"é\na".encode(), 256, *"é\nb".encode()]
