"""Building, packing and delivering 50,000 instructions with GPT-2, and building 4,000 chats with SmolLM2.

The records are cut from the English of Python's own help, in log-normal lengths.

- Building is `AlpacaDataset` from a list of dicts, at a context of 512. The floor is one batch call of the
  installed `tokenizers` on the same prompts and responses, already formatted, whose ids are never collected.
  The peer is `datasets.map`, making the same inputs and labels with transformers' tokenizer.
- Chats have six turns. The peer is one `apply_chat_template` of them all, with tokenizing and without masks.
- Those two peers are slow, so they are timed once. They run in the interpreter that the environment variable
  PEER_PYTHON names, or else in this one, since transformers cannot be installed beside tokenizers 1.0.
- Packing is `pack`, which also lays the rows out, beside TRL's `pack_dataset` with best-fit decreasing.
- Delivery is shuffled packed batches as ready JAX arrays. The peer is Grain at its fastest: threads off,
  the same rows packed beforehand, and a row's four arrays stacked, so that a batch is one `device_put`.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tracemalloc
import warnings
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import grain
import jax
import numpy as np

import jaxloader as jl
from bench.harness import Report, delivery_rate, medians, seconds
from bench.tokens import warm_up

RECORDS, CONTEXT, BATCH = 50_000, 512, 32
CHATS, CHAT_CONTEXT = 4_000, 8_192
TOKENIZER, CHAT_TOKENIZER = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def make_records(chat_count: int = CHATS) -> tuple[list[dict[str, str]], list[dict[str, Any]]]:
    """The instructions and the chats."""
    words = [word for word in " ".join(topics.values()).split() if any(map(str.isalpha, word))]
    rng = np.random.default_rng(0)

    def text(median: int, spread: float) -> str:
        start = rng.integers(len(words) - 1000)
        return " ".join(words[start : start + 1 + int(rng.lognormal(np.log(median), spread))])

    records = [
        {"instruction": text(7, 0.4), "input": text(5, 0.8) if n % 5 < 2 else "", "output": text(11, 1.0)}
        for n in range(RECORDS)
    ]
    turns = [("user", 15), ("assistant", 50)] * 3
    chats = [
        [{"role": role, "content": text(length, 0.6)} for role, length in turns] for _ in range(chat_count)
    ]
    return records, [{"messages": messages} for messages in chats]


def run(report: Report, scratch: Path) -> None:
    warnings.filterwarnings("ignore", "Of .* records")
    try:
        tokenizer, chat_tokenizer = jl.load_tokenizer(TOKENIZER), jl.load_tokenizer(CHAT_TOKENIZER)
    except (FileNotFoundError, ModuleNotFoundError) as error:
        report.skip("instructions", f"a tokenizer is out of reach ({error})")
        return
    print(f"  tokenizers {importlib.import_module('tokenizers').__version__}")
    records, chats = make_records()
    building_chats(report, chats, chat_tokenizer, scratch)
    data = building(report, records, tokenizer, scratch)
    report.figure("mean length of an example", data.stats.tokens / RECORDS, "tokens")
    packing(report, data)
    delivery(report, data)
    memory(report, records[: RECORDS // 10], tokenizer)


def building(
    report: Report, records: list[dict[str, str]], tokenizer: jl.Tokenizer, scratch: Path
) -> jl.AlpacaDataset:
    import tokenizers
    from huggingface_hub import hf_hub_download

    bare = tokenizers.Tokenizer.from_str(
        Path(hf_hub_download(TOKENIZER, "tokenizer.json")).read_text("utf-8")
    )
    encode = bare.compile().encode_batch if hasattr(bare, "compile") else bare.encode_batch_fast
    formatted = [
        {"prompt": jl.alpaca_format(r["instruction"], r["input"]), "output": r["output"]} for r in records
    ]
    texts = [text for record in formatted for text in record.values()]
    built = []
    contenders = {
        "jaxloader": lambda: seconds(lambda: built.append(jl.AlpacaDataset(records, tokenizer, CONTEXT))),
        "bare tokenizer": lambda: seconds(lambda: encode(texts, add_special_tokens=False)),
    }
    times = medians(contenders, rounds=3)
    for name, time in times.items():
        report.figure(f"build: {name}", time, "s")
    ours = times["jaxloader"]
    # Beside tokenizers 1.0 the time is that of reading the records, so no bound on this ratio can hold.
    bound = None if hasattr(bare, "compile") else 1.3
    report.figure(
        "build: our time over the bare tokenizer's", ours / times["bare tokenizer"], "x", at_most=bound
    )
    if peer := peer_result(report, "instructions", TOKENIZER, formatted, scratch):
        report.figure("build: datasets.map", peer[0], "s")
        report.figure("build: speed over datasets.map", peer[0] / ours, "x", at_least=2.5)
    return built[0]


def building_chats(
    report: Report, chats: list[dict[str, Any]], tokenizer: jl.Tokenizer, scratch: Path
) -> None:
    import tokenizers

    built = []
    build = partial(seconds, lambda: built.append(jl.ChatDataset(chats, tokenizer, CHAT_CONTEXT).stats))
    ours = medians({"jaxloader": build}, rounds=3)["jaxloader"]
    report.figure("chats: mean length", built[0].tokens / CHATS, "tokens")
    report.figure("chats: jaxloader", ours, "s")
    if peer := peer_result(report, "chats", CHAT_TOKENIZER, chats, scratch):
        assert peer[1] == built[0].tokens + CHATS, "the peer made other ids"  # A chat's last id is no input.
        goal = 1.5 if hasattr(tokenizers.Tokenizer, "compile") else None
        report.figure("chats: apply_chat_template", peer[0], "s")
        report.figure("chats: speed over apply_chat_template", peer[0] / ours, "x", at_least=goal)


def peer_result(report: Report, kind: str, tokenizer: str, records: list[Any], scratch: Path) -> list[float]:
    """The seconds that transformers takes, and how many ids it makes. It is empty if that cannot run."""
    (path := scratch / f"{kind}.json").write_text(json.dumps(records))
    python, program = (
        os.environ.get("PEER_PYTHON", sys.executable),
        Path(__file__).with_name("transformers_peer.py"),
    )
    done = subprocess.run([python, "-I", program, kind, tokenizer, path], capture_output=True, text=True)
    if done.returncode:
        report.skip(
            f"{kind}: transformers", f"{done.stderr.splitlines()[-1]}; PEER_PYTHON names another Python"
        )
        return []
    return json.loads(done.stdout.splitlines()[-1])


def packing(report: Report, data: jl.AlpacaDataset) -> None:
    report.figure("pack: slots filled", 100 * jl.pack(data).stats.fill, "%", at_least=99)
    contenders = {"jaxloader": lambda: seconds(lambda: jl.pack(data))}
    if absent := missing("trl", "transformers"):
        report.skip("pack: TRL", absent)
    else:
        import datasets
        import pyarrow
        from trl.data_utils import pack_dataset

        datasets.disable_progress_bars()
        batch = jl.DataLoader(data, RECORDS).host_batch(0)
        # Every example ends with a learned label, unless it fills the row.
        lengths = CONTEXT - batch.loss_mask[:, ::-1].argmax(axis=1)
        real, offsets = np.arange(CONTEXT) < lengths[:, None], np.r_[0, lengths.cumsum()]
        columns = {"input_ids": batch.inputs[real], "labels": batch.labels[real]}
        table = datasets.Dataset.from_dict(
            {k: pyarrow.ListArray.from_arrays(offsets, v) for k, v in columns.items()}
        )

        def theirs() -> Any:
            return pack_dataset(table, CONTEXT, strategy="bfd")

        report.figure("pack: slots filled by TRL", 100 * lengths.sum() / (len(theirs()) * CONTEXT), "%")
        contenders["TRL"] = lambda: seconds(theirs)
    times = medians(contenders, rounds=3)
    for name, time in times.items():
        report.figure(f"pack: {name}", 1000 * time, "ms")
    if not absent:
        report.figure("pack: speed over TRL", times["TRL"] / times["jaxloader"], "x", at_least=5)


def delivery(report: Report, data: jl.AlpacaDataset) -> None:
    packed = jl.pack(data)
    rows = np.stack(jax.tree.leaves(jl.DataLoader(packed, len(packed)).host_batch(0)), axis=1)
    peer = grain.MapDataset.source(list(rows)).shuffle(0).repeat().batch(BATCH)
    streams = {
        "packed, jaxloader": iter(jl.DataLoader(packed, BATCH, shuffle=True)),
        "packed, Grain": map(jax.device_put, peer.to_iter_dataset(grain.ReadOptions(0, 0))),
        "padded, jaxloader": iter(jl.DataLoader(data, BATCH, shuffle=True)),
    }
    warm_up(streams.values())
    rates = medians({name: partial(delivery_rate, s, BATCH * CONTEXT, 0.4) for name, s in streams.items()}, 5)
    for name, rate in rates.items():
        report.figure(f"deliver {BATCH}x{CONTEXT}: {name}", rate, "Mtok/s")
    report.figure(
        "deliver: speed over Grain", rates["packed, jaxloader"] / rates["packed, Grain"], "x", at_least=3
    )


def memory(report: Report, records: list[dict[str, str]], tokenizer: jl.Tokenizer) -> None:
    held = {}
    for context in (CONTEXT, 64 * CONTEXT):
        tracemalloc.start()
        data = jl.AlpacaDataset(records, tokenizer, context)
        held[context] = tracemalloc.get_traced_memory()[0] / data.stats.tokens
        tracemalloc.stop()
        report.figure(f"memory held at a context of {context:,}", held[context], "B/token")
    report.figure(
        "memory: growth with 64 times the context", held[64 * CONTEXT] / held[CONTEXT], "x", at_most=1.1
    )


def missing(*packages: str) -> str:
    return ", ".join(f"{name} is not installed" for name in packages if not importlib.util.find_spec(name))
