"""Building 30,000 chats of six turns with SmolLM2 on all cores, and opening their cache.

- The baseline is `workers=1`. Its tokenizer still has threads, so with `tokenizers` 0.2x, whose encoding is most of
  the work, it already uses every core. The goal is for `tokenizers` 1.0, where the template is most of the work.
  Workers take a fixed time to start, so the gain depends on the template. It is measured with SmolLM2's own, which
  is simple, and with Qwen3's if `trl` is installed.
- The peer is `datasets.map` with `num_proc`, calling `apply_chat_template` on batches. It makes no masks. It runs in
  the interpreter that the environment variable PEER_PYTHON names, or else in this one.
- The cache is built from, and opened with, a Hugging Face dataset.

Each build takes many seconds, so it is timed once.
"""

import importlib.util
import shutil
from functools import partial
from pathlib import Path
from typing import Any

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

    def build(records: object, **options: Any) -> float:
        return seconds(
            lambda: stats.append(jl.ChatDataset(records, tokenizer, CHAT_CONTEXT, **options).stats)
        )

    def compare(name: str, template: Path | None) -> float:
        build(chats[:10], template=template)
        stats.clear()
        alone, together = build(chats, template=template, workers=1), build(chats, template=template)
        assert stats[0] == stats[1], "the builds differ"
        report.figure(f"{name}: workers=1", alone, "s")
        report.figure(f"{name}: the default, on {cores()} cores", together, "s")
        goal = 1.6 if hasattr(tokenizers.Tokenizer, "compile") else None
        report.figure(f"{name}: speed of the default over workers=1", alone / together, "x", at_least=goal)
        return together

    if (trl := importlib.util.find_spec("trl")) and trl.origin:
        compare("Qwen3's template", Path(trl.origin).parent / "chat_templates/qwen3.jinja")
    else:
        report.skip("Qwen3's template", "trl is not installed")
    together = compare("SmolLM2's template", None)
    if peer := peer_result(report, "mapped_chats", CHAT_TOKENIZER, chats, scratch):
        assert peer[1] == stats[0].tokens + CHATS, "the peer made other ids"  # A chat's last id is no input.
        report.figure("SmolLM2's template: datasets.map with num_proc", peer[0], "s")
        report.figure("SmolLM2's template: speed over datasets.map", peer[0] / together, "x")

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
