"""Inputs to prepare, and plain ways to read what comes out."""

import io
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

END = 256
WORDS = [
    "the",
    "a",
    "river",
    "stone",
    "carried",
    "quietly",
    "1907",
    "over",
    "naïve",
    "bridge,",
    "“under”",
    "雨",
    "and;",
    "its",
    "light.\n",
]


def sentences(count, seed=0, words=12):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(1, 2 * words))) for _ in range(count)]


def as_jsonl(texts, field="text"):
    return "".join(json.dumps({field: text}) + "\n" for text in texts).encode()


def as_parquet(texts):
    import pyarrow.parquet

    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), file, row_group_size=7)
    return file.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def byte_ids(texts):
    return [[*text.encode(), END] for text in texts]


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def documents_in(folder):
    """Each document's ids, read as docs/reference/corpus-folder.md says, with no code of the package."""
    documents = []
    for shard in manifest_of(folder)["shards"]:
        tokens, ends = np.load(folder / shard["tokens_file"]), np.load(folder / shard["ends_file"])
        assert ends.dtype == np.int64 and ends[-1] == len(tokens) == shard["tokens"]
        documents += [part.tolist() for part in np.split(tokens, ends[:-1])]
    return documents


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def python(code, *args, **settings):
    """Starts a Python process that can import the package and these tests."""
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), **settings.pop("env", {})}
    settings = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **settings}
    # A test run that was started in the background ignores Ctrl-C, and would pass that on.
    code = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n{code}"
    return subprocess.Popen([sys.executable, "-c", code, *map(str, args)], env=environment, **settings)


def command(*args, before="", **settings):
    """Starts `jaxloader ARGS`, after the Python statements `before`."""
    return python(
        f"import sys\n{before}\nfrom jaxloader.cli.main import main\nsys.exit(main())", *args, **settings
    )


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)
    return result


def stall_at_shard(number, signal_file):
    """Statements that make a run touch `signal_file` and hang, as it is about to publish that many shards."""
    return f"""
import itertools, pathlib, sys, time
from jaxloader.storage.locks import Lock
count, check = itertools.count(1), Lock.check
def stalling(lock):
    if (caller := sys._getframe(1)).f_code.co_name == "_write_shards" and next(count) == {number}:
        for earlier in caller.f_locals["publishing"]:
            earlier.result()
        pathlib.Path({str(signal_file)!r}).touch()
        time.sleep(600)
    check(lock)
Lock.check = stalling
"""


class Counting:
    """The tokenizer "bytes" as a user's object that counts its work, and can fail."""

    vocab_size, eos_id = 257, END

    def __init__(self, fail_at=None):
        self.seen, self.fail_at = [], fail_at

    def encode(self, text):
        if text == self.fail_at:
            raise KeyboardInterrupt
        self.seen.append(text)
        return list(text.encode())
