"""Building 30,000 chats of six turns with SmolLM2 on all cores, and opening their cache.

- The baseline is `workers=1`. Its tokenizer still has threads, so with `tokenizers` 0.2x, whose encoding is most of
  the work, it already uses every core. The goal is for `tokenizers` 1.0, where the template is most of the work.
- The peer is `datasets.map` with `num_proc`, calling `apply_chat_template` on batches. It makes no masks. It runs in
  the interpreter that the environment variable PEER_PYTHON names, or else in this one.
- The cache is built from, and opened with, a Hugging Face dataset.

Each build takes many seconds, so it is timed once.
"""

import importlib.util
import shutil
from functools import partial
from pathlib import Path

import jaxloader as jl
from bench.harness import Report, medians, seconds
from bench.instructions import CHAT_CONTEXT, CHAT_TOKENIZER, make_records, peer_result
from jaxloader.processes import cores

CHATS = 30_000


def run(report: Report, scratch: Path) -> None:
    try:
        tokenizer = jl.load_tokenizer(CHAT_TOKENIZER)
    except (FileNotFoundError, ModuleNotFoundError) as error:
        report.skip("chats", f"the tokenizer is out of reach ({error})")
        return
    tokenizers = importlib.import_module("tokenizers")
    print(f"  tokenizers {tokenizers.__version__}")
    chats, stats = make_records(CHATS)[1], []

    def build(records: object, **options: object) -> float:
        make = partial(jl.ChatDataset, records, tokenizer, CHAT_CONTEXT, **options)  # type: ignore[arg-type]
        return seconds(lambda: stats.append(make().stats))

    build(chats[:10])
    stats.clear()
    alone, together = build(chats, workers=1), build(chats)
    report.figure("build: workers=1", alone, "s")
    report.figure(f"build: the default, on {cores()} cores", together, "s")
    goal = 1.6 if hasattr(tokenizers.Tokenizer, "compile") else None
    report.figure("build: speed of the default over workers=1", alone / together, "x", at_least=goal)
    if peer := peer_result(report, "mapped_chats", CHAT_TOKENIZER, chats, scratch):
        assert peer[1] == stats[0].tokens + CHATS, "the peer made other ids"  # A chat's last id is no input.
        report.figure("build: datasets.map with num_proc", peer[0], "s")
        report.figure("build: speed over datasets.map", peer[0] / together, "x")

    if importlib.util.find_spec("datasets"):
        table, cache = importlib.import_module("datasets").Dataset.from_list(chats), scratch / "chat-cache"
        shutil.rmtree(cache, ignore_errors=True)
        built = build(table, cache_dir=cache)
        opened = medians({"": partial(build, table, cache_dir=cache)}, rounds=5)[""]
        report.figure("cache: building from a Hugging Face dataset", built, "s")
        report.figure("cache: opening", 1000 * opened, "ms")
        report.figure("cache: opening / building", 100 * opened / built, "%", at_most=2)
        shutil.rmtree(cache)
    else:
        report.skip("cache", "datasets is not installed")
    assert len(set(stats)) == 1, "the builds differ"
