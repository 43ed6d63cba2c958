"""Building, packing and delivering 50,000 instructions with GPT-2 at a context of 512.

The records are cut from the English of Python's own help, in log-normal lengths.

- Building is `AlpacaDataset` from a list of dicts. The floor is one `encode_batch_fast` of the same prompts
  and responses, already formatted, whose ids are never collected. The peer is `datasets.map`, a record at a
  time, making the same inputs and labels with transformers' tokenizer. It is slow, so it is timed once.
- Packing is `pack`, which also lays the rows out, beside TRL's `pack_dataset` with best-fit decreasing.
- Delivery is shuffled packed batches as ready JAX arrays. The peer is Grain at its fastest: threads off,
  the same rows packed beforehand, and a row's four arrays stacked, so that a batch is one `device_put`.
"""

import importlib.util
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

RECORDS, CONTEXT, BATCH = 50_000, 512, 32
TOKENIZER = "openai-community/gpt2"


def make_records() -> list[dict[str, str]]:
    words = [word for word in " ".join(topics.values()).split() if any(map(str.isalpha, word))]
    rng = np.random.default_rng(0)

    def text(median: int, spread: float) -> str:
        start = rng.integers(len(words) - 1000)
        return " ".join(words[start : start + 1 + int(rng.lognormal(np.log(median), spread))])

    return [
        {"instruction": text(7, 0.4), "input": text(5, 0.8) if n % 5 < 2 else "", "output": text(11, 1.0)}
        for n in range(RECORDS)
    ]


def run(report: Report, scratch: Path) -> None:
    warnings.filterwarnings("ignore", "Of .* records")
    try:
        tokenizer = jl.load_tokenizer(TOKENIZER)
    except (FileNotFoundError, ModuleNotFoundError) as error:
        report.skip("instructions", f"{TOKENIZER} is out of reach ({error})")
        return
    records = make_records()
    data = building(report, records, tokenizer)
    report.figure("mean length of an example", data.stats.tokens / RECORDS, "tokens")
    packing(report, data)
    delivery(report, data)
    memory(report, records[: RECORDS // 10], tokenizer)


def building(report: Report, records: list[dict[str, str]], tokenizer: jl.Tokenizer) -> jl.AlpacaDataset:
    import tokenizers

    bare = tokenizers.Tokenizer.from_pretrained(TOKENIZER)
    texts = [text for r in records for text in (jl.alpaca_format(r["instruction"], r["input"]), r["output"])]
    built = []
    contenders = {
        "jaxloader": lambda: seconds(lambda: built.append(jl.AlpacaDataset(records, tokenizer, CONTEXT))),
        "bare encode_batch_fast": lambda: seconds(
            lambda: bare.encode_batch_fast(texts, add_special_tokens=False)
        ),
    }
    times = medians(contenders, rounds=3)
    if absent := missing("datasets", "transformers"):
        report.skip("build: datasets.map", absent)
    else:
        times["datasets.map"] = mapping_time(records)
    for name, time in times.items():
        report.figure(f"build: {name}", time, "s")
    ours = times["jaxloader"]
    report.figure(
        "build: our time over the bare tokenizer's", ours / times["bare encode_batch_fast"], "x", at_most=1.3
    )
    if not absent:
        report.figure("build: speed over datasets.map", times["datasets.map"] / ours, "x", at_least=2.5)
    return built[0]


def mapping_time(records: list[dict[str, str]]) -> float:
    import datasets
    import transformers

    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    table, end = datasets.Dataset.from_list(records), tokenizer.eos_token_id

    def row(record: dict[str, str]) -> dict[str, list[int]]:
        prompt = tokenizer.encode(jl.alpaca_format(record["instruction"], record["input"]))
        response = [*tokenizer.encode(record["output"]), end]
        inputs, labels = (prompt + response)[:-1], ([-100] * len(prompt) + response)[1:]
        return {"inputs": inputs[:CONTEXT], "labels": labels[:CONTEXT]}

    # A fingerprint of our own spares it from hashing the tokenizer.
    return seconds(lambda: table.map(row, remove_columns=table.column_names, new_fingerprint="rows"))


def packing(report: Report, data: jl.AlpacaDataset) -> None:
    report.figure("pack: slots filled", 100 * jl.pack(data).stats.fill, "%", at_least=99)
    contenders = {"jaxloader": lambda: seconds(lambda: jl.pack(data))}
    if absent := missing("trl"):
        report.skip("pack: TRL", absent)
    else:
        import datasets
        import pyarrow
        from trl.data_utils import pack_dataset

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
    for stream in streams.values():
        delivery_rate(stream, 1, 0.5)  # Compiles.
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
