"""Times transformers on the records in a JSON file, and prints the seconds and the count of ids.

transformers cannot share an environment with tokenizers 1.0, so this is a program of its own, which imports
nothing of ours: `python transformers_peer.py chats|mapped_chats|instructions TOKENIZER FILE`.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def chats(tokenizer: Any, records: list[dict[str, Any]]) -> Callable[[], int]:
    """All the chats in one call, which is its fastest way. It makes no mask."""
    conversations = [record["messages"] for record in records]
    return lambda: sum(map(len, tokenizer.apply_chat_template(conversations, return_dict=True)["input_ids"]))


def mapped_chats(tokenizer: Any, records: list[dict[str, Any]]) -> Callable[[], int]:
    """`datasets.map` in batches, with a process for each core. It makes no mask."""
    import datasets

    datasets.disable_progress_bars()
    table = datasets.Dataset.from_list(records)

    def rows(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
        ids = tokenizer.apply_chat_template(batch["messages"], return_dict=True)["input_ids"]
        return {"input_ids": ids, "count": list(map(len, ids))}

    options = {"batched": True, "num_proc": os.cpu_count(), "remove_columns": table.column_names}
    return lambda: sum(table.map(rows, new_fingerprint="rows", **options)["count"][:])


def instructions(tokenizer: Any, records: list[dict[str, str]]) -> Callable[[], int]:
    """`datasets.map`, a record at a time, over prompts that are formatted already."""
    import datasets

    datasets.disable_progress_bars()
    table, end = datasets.Dataset.from_list(records), tokenizer.eos_token_id

    def row(record: dict[str, str]) -> dict[str, Any]:
        prompt, response = tokenizer.encode(record["prompt"]), [*tokenizer.encode(record["output"]), end]
        inputs, labels = (prompt + response)[:-1], ([-100] * len(prompt) + response)[1:]
        return {"inputs": inputs, "labels": labels, "count": len(inputs) + 1}

    # A fingerprint of our own spares it from hashing the tokenizer.
    return lambda: sum(table.map(row, remove_columns=table.column_names, new_fingerprint="rows")["count"][:])


if __name__ == "__main__":
    import transformers

    kind, name, path = sys.argv[1:]
    transformers.logging.set_verbosity_error()
    tokenizer, records = transformers.AutoTokenizer.from_pretrained(name), json.loads(Path(path).read_text())
    prepare = {"chats": chats, "mapped_chats": mapped_chats, "instructions": instructions}[kind]
    prepare(tokenizer, records[:10])()  # Compiles the template, and starts the threads.
    work, start = prepare(tokenizer, records), time.perf_counter()
    count = work()
    print(json.dumps([time.perf_counter() - start, count]))
