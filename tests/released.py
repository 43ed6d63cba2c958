"""What a release promises, as plain values: its interface, and what it stores for each kind of data.

`python -m tests.released NAME` writes those that are new to `tests/fixtures/NAME.json`, for `test_released.py`
to hold later code to.
"""

import argparse
import dataclasses
import hashlib
import inspect
import json
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import jaxloader as jl
from jaxloader.cli import main

FIXTURES = Path(__file__).parent / "fixtures"
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
STEP = 3

TEXTS = [f"Document {n} says: " + "naïve words, 語 and\nmore " * (n * 7 % 11) + "." for n in range(40)]
RECORDS = [
    {"instruction": f"Repeat {n}.", "input": "x" * (n % 3), "output": text[:70]}
    for n, text in enumerate(TEXTS)
]
PAIRS = [{"prompt": f"Say {n}.", "chosen": text[:60], "rejected": "No."} for n, text in enumerate(TEXTS)]
CHATS = [
    {
        "messages": [
            *[{"role": "system", "content": "Be brief."}] * (n % 2),
            *[{"role": "user", "content": f"Say {n}."}, {"role": "assistant", "content": text[:30]}]
            * (1 + n % 3),
        ]
    }
    for n, text in enumerate(TEXTS)
]
CHAT_PAIRS = [
    {"prompt": chat["messages"][:-1], "chosen": chat["messages"][-1:], "rejected": "No."} for chat in CHATS
]
EXAMPLES = [
    {"input_ids": list(range(n, 2 * n + 2)), "labels": [-100] * (n // 2) + list(range(n + n // 2, 2 * n + 2))}
    for n in range(20)
]


class CodePoints:
    def encode(self, text):
        return list(map(ord, text))


def stored():
    return jl.load_tokens(FIXTURES / "corpus-v1")


def alpaca(tokenizer="bytes", **options):
    return jl.AlpacaDataset(RECORDS, tokenizer, 256, **options)


def windows_of(records):
    return jl.TokenDataset(jl.tokenize(records, "bytes"), 8, 8, isolate_documents=True)


def weighted():
    records = [record | {"weight": np.arange(len(record["input_ids"])) / 4} for record in EXAMPLES]
    return jl.pack(jl.ExampleDataset(records, 24, keep=["weight"]))


DATASETS = {
    "a long corpus": lambda: jl.TokenDataset(np.arange(100_000) * 7919 % 50_000, 64, 999),
    "a corpus folder": lambda: jl.TokenDataset(stored(), 8, 3, vocab_size=2**17),
    "the first part of a corpus": lambda: jl.TokenDataset(
        jl.split(stored(), 0.6)[0], 4, isolate_documents=True
    ),
    "the second part of a corpus": lambda: jl.TokenDataset(
        jl.split(stored(), 0.4)[1], 4, isolate_documents=True
    ),
    "isolated by an id": lambda: jl.TokenDataset(
        np.arange(200) % 13, 16, 5, isolate_documents=True, eos_id=12
    ),
    "alpaca": alpaca,
    "alpaca, stanford": lambda: alpaca(template="stanford", pad_id=70_000),
    "alpaca, a function": lambda: alpaca(template=lambda record: f"Q: {record['instruction']}\nA: "),
    "alpaca, truncated": lambda: jl.AlpacaDataset(RECORDS, "bytes", 80),
    "alpaca, dropped": lambda: jl.AlpacaDataset(RECORDS, "bytes", 100, on_overflow="drop"),
    "alpaca, a bare encoder": lambda: alpaca(CodePoints()),
    "alpaca, split": lambda: jl.split(alpaca(), 0.7, seed=2)[0],
    "packed": lambda: jl.pack(alpaca(pad_id=9)),
    "split, then packed": lambda: jl.pack(jl.split(alpaca(), 0.7, seed=2)[0]),
    "packed, then split": lambda: jl.split(jl.pack(alpaca()), 0.3, seed=2)[1],
    "chats": lambda: jl.ChatDataset(CHATS, "bytes", 400, template="chatml"),
    "chats, packed": lambda: jl.pack(jl.ChatDataset(CHATS, "bytes", 400, template="chatml")),
    "pairs": lambda: jl.PreferenceDataset(PAIRS, "bytes", 80),
    "pairs of chats": lambda: jl.PreferenceDataset(CHAT_PAIRS, "bytes", 400, template="chatml"),
    "examples": lambda: jl.ExampleDataset(EXAMPLES, 16),
    "examples, packed": lambda: jl.pack(jl.ExampleDataset(EXAMPLES, 24)),
    "examples whose labels are other ids": lambda: jl.pack(
        jl.ExampleDataset([{"input_ids": [1, 2, n], "labels": [-100, 70_000, n + 1]} for n in range(9)], 4)
    ),
    "examples too short to learn from": lambda: jl.pack(
        jl.ExampleDataset([{"input_ids": list(range(n % 4))} for n in range(30)], 3)
    ),
    "a mixture of kinds": lambda: jl.mix(
        {"packed": jl.pack(alpaca()), "padded": alpaca(), "windows": jl.TokenDataset(np.arange(999), 256)},
        {"packed": 1, "padded": 2, "windows": 3},
    ),
    "a corpus folder with a mask": lambda: jl.TokenDataset(jl.load_tokens(FIXTURES / "corpus-v2"), 4),
    "a selection": lambda: jl.TokenDataset(stored().select([2, 0, 2]), 4, isolate_documents=True),
    "documents, split at random": lambda: jl.TokenDataset(jl.split(stored(), 0.6, seed=3)[0], 4),
    "documents, packed": lambda: jl.pack(jl.ExampleDataset(stored(), 6, on_overflow="split")),
    "scored once": lambda: jl.TokenDataset(np.arange(70), 16, 9, score_once=True),
    "isolated by a start id": lambda: jl.TokenDataset(
        np.arange(200) % 13, 16, 5, isolate_documents=True, bos_id=0
    ),
    "alpaca, split by a field": lambda: jl.split(alpaca(keep=["instruction"]), 0.7, by="instruction")[0],
    "alpaca, no end id": lambda: alpaca(eos=False),
    "chats, the last answer": lambda: jl.ChatDataset(CHATS, "bytes", 400, template="chatml", learn="last"),
    "chats of flat records": lambda: jl.ChatDataset(RECORDS, "bytes", 400, template="chatml"),
    "pairs, packed": lambda: jl.pack(jl.PreferenceDataset(PAIRS, "bytes", 200)),
    "prompts": lambda: jl.PromptDataset(RECORDS, "bytes", 80),
    "joined": lambda: jl.concat([alpaca(), alpaca(template="stanford")]),
    "chats, each answer": lambda: jl.ChatDataset(CHATS, "bytes", 400, template="chatml", learn="each"),
    "prompts of chats": lambda: jl.PromptDataset(CHATS, "bytes", 400, template="chatml"),
    "a corpus in memory": lambda: windows_of({"text": text} for text in TEXTS),
    "a mixture that carries": lambda: jl.mix(
        {"a": jl.TokenDataset(np.arange(99), 4), "b": jl.TokenDataset(np.arange(99, 200), 4)},
        jl.stages({step: {"a": "1/9", "b": 1 + step % 2} for step in range(12)}),
        carry=True,
    ),
    "a stream of a file": lambda: jl.stream(FIXTURES / "stream-v1.jsonl", windows_of, buffer=2048),
    "a stream of a function": lambda: jl.stream(lambda n: [{"text": TEXTS[n % 40]}], windows_of),
}
LOADER_OPTIONS = {
    "with columns": {"columns": ("source", "index", "length", "key")},
    "with steps skipped": {"skip": {2: 5}},
    "shuffled in blocks": {"shuffle": False, "sampler": jl.block_shuffle(4, 3)},
}
DATASETS |= dict.fromkeys(LOADER_OPTIONS, DATASETS["a long corpus"])
DATASETS["a value for each token"] = weighted
LOADER_OPTIONS["a value for each token"] = {"columns": ("weight",)}
WITH_HUB = {
    "alpaca, GPT-2": (GPT2, alpaca),
    "pairs, GPT-2": (GPT2, lambda tokenizer: jl.PreferenceDataset(PAIRS, tokenizer, 64)),
    "chats, SmolLM2": (SMOL, lambda tokenizer: jl.ChatDataset(CHATS, tokenizer, 160)),
    "pairs of chats, SmolLM2": (SMOL, lambda tokenizer: jl.PreferenceDataset(CHAT_PAIRS, tokenizer, 160)),
}


def loader_of(data, name=None):
    return jl.DataLoader(
        data, 4, **{"shuffle": True, "seed": 1, "prefetch": 0} | LOADER_OPTIONS.get(name, {})
    )


def outcome(data, name):
    """What a user gets from `data`: its rows, where they came from, and its figures."""
    loader, digest = loader_of(data, name), hashlib.sha256()
    for step in range(12):
        for leaf in jax.tree.leaves(loader.host_batch(step)):
            digest.update(f"{leaf.dtype}{leaf.tolist()}".encode())
    spans = [str(span).replace(str(FIXTURES), "") for row in loader.explain(0) for span in row.spans]
    stats = dataclasses.asdict(data.stats) if hasattr(data, "stats") else {}
    return {"batches": digest.hexdigest()[:16], "spans": spans, **stats}


def state_of(data, name):
    batches = iter(loader_of(data, name))
    batches.seek(STEP)
    return batches.get_state()


def written(tokenizer, folder):
    """A hash of each file that `tokenize` writes, and `convert` after it."""
    source, out = folder / "texts.jsonl", folder / "out"
    source.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    out.mkdir()
    jl.tokenize(source, tokenizer, out / "corpus", shard_size=2_000, workers=1)
    for name in ("jaxloader", "raw", "npy", "llmc", "megatron", "gob"):
        jl.convert(out / "corpus", out / f"as-{name}", name)
    files = sorted(path for path in out.rglob("*") if path.is_file())
    return {str(path.relative_to(out)): hashlib.sha256(path.read_bytes()).hexdigest()[:16] for path in files}


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    defaults = ["" if p.default is p.empty else f"={p.default!r}" for p in listed]
    return [[p.kind.name, p.name + default] for p, default in zip(listed, defaults, strict=True)]


def public_objects():
    """Each public name, and a value of each type that only calls give."""
    loader = loader_of(DATASETS["a corpus folder"]())
    objects = {name: getattr(jl, name) for name in jl.__all__ if name not in ("Corpus", "Tokenizer")}
    objects |= {f"causal_lm.{name}": getattr(jl.causal_lm, name) for name in jl.causal_lm.__all__}
    return objects | {
        "a batch": loader.host_batch(0),
        "a corpus": stored(),
        "a loader": loader,
        "an iterator": iter(loader),
        "a resident loader": loader.on_device(),
        "a row's origin": loader.explain(0)[0],
        "a span": loader.explain(0)[0].spans[0],
        "a schedule": jl.stages({0: 1}),
        "a summary": jl.verify(FIXTURES / "corpus-v1"),
        "a token dataset": loader.data,
        "a tokenizer": jl.load_tokenizer("bytes"),
        "an example dataset": alpaca(),
        "a packed dataset": jl.pack(alpaca()),
        "a dataset's stats": alpaca().stats,
        "a source's usage": loader.usage(1)["main"],
        "a stacked loader": loader.stacked(2),
        "a match": loader.search(loader.host_batch(0).inputs[0, :1].tolist(), steps=1)[0],
        "a stream": DATASETS["a stream of a file"](),
        "a pair": loader_of(DATASETS["pairs"]()).host_batch(0),
        "some prompts": loader_of(DATASETS["prompts"]()).host_batch(0),
    }


def interface():
    """The parameters of everything public that can be called, and None for any other attribute."""

    def described(value):
        ours = getattr(value, "__module__", "").startswith("jaxloader")
        is_error = isinstance(value, type) and issubclass(value, Exception)
        return parameters(value) if ours and callable(value) and not is_error else None

    found = {}
    for name, value in public_objects().items():
        found[name] = described(value)
        if " " in name:
            found |= {f"{name}: {key}": described(getattr(value, key)) for key in dir(value) if key[0] != "_"}
    return found


def flags():
    """Each argument of each command: how many values it takes, its default and its choices."""
    [commands] = (a for a in main._parser()._actions if isinstance(a, argparse._SubParsersAction))
    return {
        f"{command} {name}": [action.nargs, action.required, action.default, sorted(action.choices or ())]
        for command, parser in commands.choices.items()
        for number, action in enumerate(parser._actions)
        for name in action.option_strings or [f"argument {number}"]
    }


def releases():
    return [json.loads(path.read_text()) for path in sorted(FIXTURES.glob("release-*.json"))]


def record():
    datasets = {name: make() for name, make in DATASETS.items()}
    datasets |= {name: make(tokenizer) for name, (tokenizer, make) in WITH_HUB.items()}
    pins = {f"interface/{name}": value for name, value in interface().items()}
    pins |= {f"flags/{name}": value for name, value in flags().items()}
    pins |= {f"outcome/{name}": outcome(data, name) for name, data in datasets.items()}
    pins |= {f"state/{name}": state_of(data, name) for name, data in datasets.items()}
    for tokenizer in ("bytes", GPT2, SMOL):
        with tempfile.TemporaryDirectory() as folder:
            pins[f"written/{tokenizer}"] = written(tokenizer, Path(folder))
    return pins


if __name__ == "__main__":
    known = [pin for release in releases() for pin in release.items()]
    pins = json.loads(json.dumps(record())).items()
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in pins if (key, value) not in known]
    with (FIXTURES / f"{sys.argv[1]}.json").open("x") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")
