"""`loader.search`, against a search by brute force through the batches themselves."""

import io
import re
import tracemalloc
import warnings

import numpy as np
import pytest
from tqdm import tqdm

import jaxloader as jl
from jaxloader.loading import search
from tests.text_helpers import GPT2, PLAIN_CHAT, SMOL, T5, assistant, hub_folder, ours, small_bpe, user
from tests.tokenizer_specs import DESIGNS, saved

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# The id 900 is always followed by the rest of the needle, and 899 by all of it but the end. So a row holds the start
# of the needle exactly where its inputs hold 900, however the row's end cuts it.
NEEDLE = [900, 5, 6, 7, 901]


def documents(seed, count=14):
    rng = np.random.default_rng(seed)
    parts = [NEEDLE, [899, 5, 6, 7, 901], [1], [5, 6], [2, 3, 4]]
    return [
        [i for part in rng.integers(5, size=rng.integers(1, 6)) for i in parts[part]] + [8]
        for _ in range(count)
    ]


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    corpus = jl.load_tokens(jl.convert(documents(0), tmp_path_factory.mktemp("corpus"), "jaxloader"))
    selection = corpus.select([9, 2, 2, 13, 0, 5, 7, 7, 1])
    records = [{"input_ids": ids} for ids in documents(1)]
    split = jl.ExampleDataset(records, 7, on_overflow="split")
    return {
        **{f"stride {stride}": jl.TokenDataset(corpus, 7, stride) for stride in (1, 3, 7, 11)},
        "scored once": jl.TokenDataset(corpus, 7, 4, score_once=True, isolate_documents=True),
        "second part": jl.TokenDataset(jl.split(corpus, 0.5)[1], 7, 7),
        "array": jl.TokenDataset(np.concatenate(documents(2)), 7, 5),
        "selection": jl.TokenDataset(selection, 7, 2),
        "truncated documents": jl.ExampleDataset(selection, 7),
        "split documents": jl.ExampleDataset(selection, 7, on_overflow="split"),
        "packed documents": jl.pack(jl.ExampleDataset(selection, 7, on_overflow="split")),
        "split records": split,
        "selected pieces": split.select(np.arange(0, len(split), 2)[::-1]),
        "packed records": jl.pack(
            jl.concat([split, jl.ExampleDataset(corpus, 7, on_overflow="drop"), split])
        ),
    }


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(search, "_CHUNK", 23)


def found(matches):
    return [(each.step, each.row, each.source, each.index, each.position) for each in matches]


def by_brute_force(loader, steps):
    expected = []
    for step in range(steps):
        origins = loader.explain(step)
        for row, position in np.argwhere(loader.host_batch(step).inputs == NEEDLE[0]).tolist():
            expected.append((step, row, origins[row].source, origins[row].index, position))
    assert expected
    return expected


def test_every_kind_of_dataset_gives_the_rows_that_hold_the_start(datasets):
    for name, data in datasets.items():
        loader = jl.DataLoader(data, 50, shuffle=True, seed=3, epochs=2)
        assert found(loader.search(NEEDLE)) == by_brute_force(loader, len(loader)), name


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": True, "skip": {0: 1, 4: 3, 9: 2}},
        {"sampler": jl.block_shuffle(3, 2)},
        {"sampler": jl.block_shuffle(500, 2), "epochs": 2, "drop_last": True},
    ],
)
def test_every_order_gives_the_steps_that_draw_them(datasets, options):
    loader = jl.DataLoader(datasets["stride 7"], jl.stages({0: 3, 5: 7}), **options)
    steps = len(loader) if loader.epochs else 9
    assert found(loader.search(NEEDLE, steps=9)) == by_brute_force(loader, min(9, steps))
    assert loader.search(NEEDLE, steps=0) == ()


def test_a_later_epoch_counts_its_steps_from_zero(datasets):
    loader = jl.DataLoader(datasets["selection"], 16, shuffle=True).epoch(5)
    assert found(loader.search(NEEDLE)) == by_brute_force(loader, len(loader))


@pytest.mark.parametrize("carry", [False, True])
def test_a_mixture_with_stages_and_skipped_rows(datasets, carry):
    a, b, c = names = ["stride 3", "selection", "packed records"]
    weights = jl.stages({0: {a: 1}, 2: {a: 1, b: 2.3, c: 5}, 3: {b: 1, c: 0.1}, 6: {a: 3, b: 1, c: 2}})
    mixture = jl.mix({name: datasets[name] for name in names}, weights, carry=carry)
    loader = jl.DataLoader(mixture, jl.stages({0: 9, 4: 31}), shuffle=True, seed=1, skip={3: 2})
    assert found(loader.search(NEEDLE, steps=10)) == by_brute_force(loader, 10)


def test_ids_match_across_documents_only_where_a_row_runs_across_them():
    records = [{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5, 6]}]
    assert not jl.DataLoader(jl.ExampleDataset(records, 4), 2).search([2, 3, 4], steps=1)
    assert len(jl.DataLoader(jl.TokenDataset(range(9), 4, 4), 2).search([2, 3, 4], steps=1)) == 1


@pytest.mark.parametrize("packed", [False, True])
def test_a_pair_names_the_side_that_holds_the_text(packed):
    records = [{"prompt": f"Is a fox {n}?", "chosen": "no " * n, "rejected": "A fox."} for n in range(1, 5)]
    pairs = jl.PreferenceDataset(records, "bytes", 400)
    loader = jl.DataLoader(jl.pack(pairs) if packed else pairs, 4, shuffle=True, epochs=1)
    matches, batch = loader.search("fox", "bytes"), loader.host_batch(0)
    assert sorted(match.side for match in matches) == ["chosen"] * 4 + ["rejected"] * 8
    for match in matches:
        assert getattr(batch, match.side).inputs[match.row, match.position :][:3].tolist() == list(b"fox")


def test_prompts_are_found_behind_their_padding():
    prompts = jl.PromptDataset([{"prompt": "A fox " + "!" * n} for n in range(3)], "bytes", 300)
    loader = jl.DataLoader(prompts, 3, epochs=1)
    matches, batch = loader.search("fox", "bytes"), loader.host_batch(0)
    assert [batch.inputs[each.row, each.position :][:3].tolist() for each in matches] == [list(b"fox")] * 3
    assert not loader.search([*batch.inputs[0, -3:], 0])


BEFORE = ["", "so ", "so\n", "so\n\n", "so (", 'so "', "so-", "so...", "so \u201c", "so:  ", "un"]
AFTER = ["", " and", "\nand", "\n\n", ".", '.")', ", and", "'s", "'ll", "?!\n", "\r\n", "ish"]


def check_whole_words(tok, text):
    pages = [before + text + after for before in BEFORE for after in AFTER] + ["nothing here"]
    ids = [[*each, tok.eos_id] for each in tok.encode_batch(pages)]
    loader = jl.DataLoader(jl.ExampleDataset([{"input_ids": each} for each in ids], 200), 256, epochs=1)
    edge = [r"(?<!\w)" * text[0].isalnum(), r"(?!\w)" * text[-1].isalnum()]
    matches = loader.search(text, tok)
    assert [pages[each.index] for each in matches] == [
        p for p in pages if re.search(re.escape(text).join(edge), p)
    ]
    decoded = tok.decode(tok.encode(text)).strip()
    for each in matches:
        row = ids[each.index]
        assert decoded in tok.decode(row[each.position :]) and decoded not in tok.decode(
            row[each.position + 1 :]
        )


TEXTS = ["the", "hello world", '"Why," said the naïve cat, who was not there at all, "is it 1234?"']


@pytest.mark.parametrize("text", TEXTS)
def test_text_is_found_as_whole_words_among_bytes(monkeypatch, text):
    monkeypatch.setattr(search, "_CHUNK", 1000)
    check_whole_words(jl.load_tokenizer("bytes"), text)


@pytest.mark.slow
@pytest.mark.parametrize("design", ["gpt2", "llama 3", "lower case", "llama 2", "mistral", "gemma"])
def test_text_is_found_as_whole_words_by_each_kind_of_tokenizer(tmp_path, design):
    tok = jl.load_tokenizer(saved(DESIGNS[design], tmp_path), eos="</s>")
    for text in TEXTS:
        check_whole_words(tok, text)


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, SMOL, T5])
def test_text_is_found_as_whole_words_by_real_tokenizers(unavailable, name):
    for text in TEXTS:
        check_whole_words(ours(hub_folder(name, unavailable)), text)


def test_text_is_found_where_rows_cut_it_and_in_a_script_without_spaces():
    text = "the cat sat; 数据加载器很快; the cat sat"
    loader = jl.DataLoader(jl.TokenDataset(text.encode(), 5, 5), 2, epochs=1)
    assert found(loader.search("cat sat", "bytes")) == [(0, 0, "main", 0, 4), (4, 0, "main", 8, 0)]
    assert found(loader.search("加载器", "bytes")) == [(1, 1, "main", 3, 4)]


def test_a_word_beside_an_end_id_is_whole_though_the_ends_are_not_recorded():
    tok = jl.load_tokenizer(small_bpe(), eos="<|endoftext|>")
    corpus = jl.tokenize([{"text": text} for text in ("hello", "hello", "othello", "say hello")], tok)
    for tokens in (corpus, corpus[:]):
        loader = jl.DataLoader(jl.TokenDataset(tokens, len(corpus) - 1), 1, epochs=1)
        assert len(loader.search("hello", tok)) == 3


def test_chats_are_found_in_a_cache_and_behind_a_transform(tmp_path):
    records = [{"messages": [user(f"Is {n} a fox?"), assistant(f"No, {n} is a hen.")]} for n in range(12)]
    chats = jl.ChatDataset(records, "bytes", 128, template=PLAIN_CHAT, cache_dir=tmp_path)
    for data in (chats, jl.pack(chats)):
        loader = jl.DataLoader(data, 2, shuffle=True, epochs=1, transform=lambda row, _: row)
        [match] = loader.search("1 is a hen", "bytes")
        inputs = loader.host_batch(match.step).inputs[match.row]
        assert inputs[match.position - 1 :][:11].tolist() == list(b" 1 is a hen")


def test_another_tokenizer_than_the_one_that_made_the_data_gives_a_warning():
    records = [{"prompt": "hello world", "completion": "hello"}]
    windows = jl.TokenDataset(jl.tokenize([{"text": "hello world"}], "bytes"), 4)
    for data in (windows, jl.AlpacaDataset(records, "bytes", 300)):
        loader = jl.DataLoader(data, 1, epochs=1)
        with pytest.warns(UserWarning, match="'main' was made with the tokenizer 'bytes'"):
            loader.search("hello", small_bpe())
        with warnings.catch_warnings(action="error"):
            assert loader.search("hello", "bytes")


def test_the_progress_bar_counts_each_token_once_whatever_the_steps(monkeypatch, datasets):
    bars = []

    def progress(description, total, unit):
        bars.append(tqdm(total=total, file=io.StringIO()))
        return bars[-1]

    monkeypatch.setattr(search, "progress", progress)
    data = datasets["stride 3"]
    jl.DataLoader(data, 4, shuffle=True).search(NEEDLE, steps=200)
    assert [(bar.n, bar.total) for bar in bars] == [(len(data.tokens),) * 2]


def test_matches_print_as_a_table():
    loader = jl.DataLoader(jl.TokenDataset(range(9), 4, 4), 1)
    assert (
        str(loader.search([6], steps=2)) == "step  row  source  index  position\n1     0    main    1      2"
    )
    assert str(loader.search([6], steps=120)).endswith("\n... and 10 more rows")
    assert str(loader.search([70_000], steps=2)) == "No matches."


def test_memory_does_not_grow_with_the_corpus_or_the_steps(monkeypatch):
    monkeypatch.setattr(search, "_CHUNK", 1 << 16)
    tokens = np.zeros(20_000_000, np.uint16)
    tokens[12_345_678:][:5] = NEEDLE
    loader = jl.DataLoader(jl.TokenDataset(tokens, 8, 8), 1, shuffle=True)
    loader.search(NEEDLE, steps=0)
    tracemalloc.start()
    try:
        matches = loader.search(NEEDLE, steps=10_000_000)
        assert tracemalloc.get_traced_memory()[1] < 2e6
    finally:
        tracemalloc.stop()
    assert [(each.step, each.row) for each in matches] == [
        loader.find(12_345_678 // 8, epoch)
        for epoch in range(5)
        if loader.find(12_345_678 // 8, epoch)[0] < 10**7
    ]


@pytest.mark.parametrize(
    ("options", "arguments", "error", "message"),
    [
        ({}, ([1],), TypeError, "needs steps="),
        ({"epochs": 1}, ("text",), TypeError, "pass the tokenizer"),
        ({"epochs": 1}, (" \n", "bytes"), ValueError, "nothing to search for"),
        ({"epochs": 1}, ([],), ValueError, "at least one id"),
        ({"epochs": 1}, ([-100],), ValueError, "from 0 to"),
        ({"epochs": 1}, (["a", "b"], "bytes"), TypeError, "one text or one flat list"),
        ({"epochs": 1, "sampler": jl.random_indices}, ([1],), ValueError, "needs shuffle=True"),
        ({"epochs": 1, "sampler": lambda *_: [0]}, ([1],), ValueError, "sampler"),
        (
            {"data": jl.stream(lambda _: [1], lambda _: jl.TokenDataset(range(9), 4))},
            ([1],),
            ValueError,
            "tokenize",
        ),
        ({"epochs": 1, "data": [[1, 2]]}, ([1],), TypeError, "dataset of your own"),
    ],
)
def test_what_cannot_be_searched_is_refused(options, arguments, error, message):
    loader = jl.DataLoader(**{"data": jl.TokenDataset(range(9), 4), "batch_size": 1, **options})
    with pytest.raises(error, match=message):
        loader.search(*arguments)
