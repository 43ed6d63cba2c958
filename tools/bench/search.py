"""`loader.search` for a ten-word text in 300M tokens, which are in the page cache, with GPT-2's tokenizer.

The ids are drawn with Zipf's law, so the text's common words are as common as in real text. The text is planted
100 times. Memory is the peak of all that Python and NumPy allocate.
"""

import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np

import jaxloader as jl
from bench.harness import Report, medians, seconds
from bench.tokens import EOS_ID, TOKENS, warm

TEXT = "It was the best of times and the worst too"
PLANTED, DOCUMENT, CONTEXT_LEN = 100, 500, 1024


def _corpus(path: Path, needle: list[int]) -> jl.Corpus:
    rng = np.random.default_rng(0)
    frequent_first = np.array([*dict.fromkeys([*needle[1:], *range(EOS_ID)])], np.uint16)
    odds = 1 / np.arange(2, EOS_ID + 2)
    ids = np.resize(rng.choice(frequent_first, 10_000_000, p=odds / odds.sum()), TOKENS)
    for document in rng.choice(TOKENS // DOCUMENT, PLANTED, replace=False):
        ids[document * DOCUMENT + 100 :][: len(needle)] = needle
    ids.tofile(path)
    np.arange(DOCUMENT, TOKENS + 1, DOCUMENT, dtype="<u8").tofile(f"{path}.index")
    Path(f"{path}.metadata").write_text("gpt2|2\n")
    return jl.load_tokens(path)


def _peak_mb(corpus: jl.Corpus, tok: jl.Tokenizer) -> float:
    loader = jl.DataLoader(jl.TokenDataset(corpus, CONTEXT_LEN, CONTEXT_LEN), 64, shuffle=True, epochs=1)
    tracemalloc.start()
    loader.search(TEXT, tok)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def run(report: Report, scratch: Path) -> None:
    try:
        tok = jl.load_tokenizer("openai-community/gpt2")
    except (OSError, ImportError) as error:
        report.skip("search", f"needs GPT-2's tokenizer from the hub: {error}")
        return
    path = scratch / "search.ds"
    corpus = _corpus(path, tok.encode(f" {TEXT}."))
    shuffled = corpus.select(np.random.default_rng(1).permutation(TOKENS // DOCUMENT))
    datasets = {
        "windows": jl.TokenDataset(corpus, CONTEXT_LEN, CONTEXT_LEN),
        "windows over shuffled documents": jl.TokenDataset(shuffled, CONTEXT_LEN, CONTEXT_LEN),
        "packed documents": jl.pack(jl.ExampleDataset(corpus, CONTEXT_LEN)),
    }
    searches = {
        name: partial(jl.DataLoader(data, 64, shuffle=True, epochs=1).search, TEXT, tok)
        for name, data in datasets.items()
    }
    warm(path)
    for name, search in searches.items():
        if (count := len(search())) != PLANTED:
            raise RuntimeError(f"The search of {name} found the text {count} times, not {PLANTED}")
    for name, time in medians(
        {name: partial(seconds, each) for name, each in searches.items()}, rounds=3
    ).items():
        report.figure(name, TOKENS / time / 1e6, "M tokens/s", at_least=200)
    little, much = (_peak_mb(part, tok) for part in (jl.split(corpus, 0.1)[0], corpus))
    report.figure("peak memory, searching windows", much, "MB", at_most=32)
    report.figure("the same / for a tenth of the tokens", much / little, "x", at_most=1.25)
    path.unlink()
