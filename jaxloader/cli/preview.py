"""Show records as the model will see them, with the learned tokens marked.

The first record decides whether the file holds instructions, chats, preference pairs or token ids.
Instructions go through a chat template if --template names one; "default" is the tokenizer's own.
The whole file is read, so any bad record is reported and the summary covers all records.

examples:
  jaxloader preview instructions.json --tokenizer openai-community/gpt2
  jaxloader preview chats.jsonl --tokenizer model/ --context-len 1024 --pack
  jaxloader preview sums.parquet --tokenizer model/ --fields '{"prompt": "question", "response": "answer"}'
"""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import jaxloader as jl
from jaxloader.arguments import integer
from jaxloader.cli import options
from jaxloader.errors import DataError
from jaxloader.spans import Span
from jaxloader.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="records in JSON, JSON Lines, CSV, TSV or Parquet")
    options.add_tokenizer(parser)
    add("--context-len", type=int, default=2048, metavar="N", help="the length of a row (default: 2048)")
    add("--fields", type=options.json_object, metavar="JSON", help="the file's names for ours, as in fields=")
    add("--template", metavar="NAME", help="short, stanford, default, chatml, Jinja text, or a file of it")
    add("--template-vars", type=options.json_object, metavar="JSON", help="variables for a chat template")
    add("--learn", choices=("all", "last", "each"), help="which answers of a chat to learn (default: all)")
    add(
        "--on-overflow", choices=("truncate", "drop", "error"), default="truncate", help="(default: truncate)"
    )
    add("--pack", action="store_true", help="show packed rows")
    add("--rows", type=int, default=3, metavar="N", help="how many rows to show (default: 3)")
    add("--start", type=int, default=0, metavar="N", help="the first row to show (default: 0)")
    add("--limit", type=int, metavar="N", help="read only the first N records")
    add("--color", choices=("auto", "always", "never"), default="auto", help="(default: auto)")


def run(args: argparse.Namespace) -> str:
    # These import JAX, which the other commands must not wait for.
    from jaxloader.datasets.base import source_of
    from jaxloader.datasets.building import RecordReader
    from jaxloader.datasets.finetuning import kind_of
    from jaxloader.datasets.rows import widen
    from jaxloader.display import Shown, decoded_rows

    integer("--rows", args.rows, 1)
    integer("--start", args.start)
    records = RecordReader(args.file)
    if args.limit is not None:
        records.located = itertools.islice(records.located, integer("--limit", args.limit, 1))
    if records.first is None:
        raise DataError(f"{args.file} holds no records.")
    tokenizer = jl.load_tokenizer(args.tokenizer, eos=args.eos)
    data = _dataset(records, kind_of(records.first, args.fields), tokenizer, args)
    data = jl.pack(data) if args.pack else data
    if args.start >= max(1, len(data)):
        raise ValueError(f"--start must be below the number of rows, {len(data):,}, not {args.start:,}.")
    indices = np.arange(args.start, min(args.start + args.rows, len(data)))
    names = [f"row {i} ({printable(_origins(source_of(data).spans(i)))})" for i in indices]
    rows = decoded_rows(widen(source_of(data).rows(indices)), tokenizer, names)
    print(repr(Shown(rows, len(data) - len(indices), {"always": True, "never": False}.get(args.color))))
    return repr(data)


def _origins(spans: Sequence[Span]) -> str:
    names = [span.origin or f"record {span.record}" for span in spans]
    return ", ".join(names if len(names) <= 4 else [*names[:3], f"{len(names) - 3} more"])


def _dataset(records: object, kind: str, tokenizer: "jl.Tokenizer", args: argparse.Namespace) -> Any:
    from jaxloader.text.alpaca import TEMPLATES
    from jaxloader.text.tokenizer import encoder_of

    template = args.template
    names = [*TEMPLATES, "default", "chatml", *encoder_of(tokenizer).declared.templates]
    if template and template not in names and "{" not in template:
        if not Path(template).is_file():
            choices = ", ".join(dict.fromkeys(names))
            raise ValueError(f"--template must be {choices}, Jinja text or a file, not {template!r}.")
        template = Path(template)
    common = {"context_len": args.context_len, "on_overflow": args.on_overflow, "fields": args.fields}
    chat = {"template": template, "template_vars": args.template_vars}
    if kind == "chats" or (kind == "instructions" and template and template not in TEMPLATES):
        return jl.ChatDataset(records, tokenizer, **common, **chat, learn=args.learn or "all")
    if args.learn is not None:
        raise ValueError(f"--learn is for chats, and {args.file} holds {kind}.")
    if kind == "pairs":
        return jl.PreferenceDataset(records, tokenizer, **common, **chat)
    if args.template_vars is not None:
        raise ValueError(f"--template-vars is for chats, and {args.file} holds none.")
    if kind == "ids":
        if template:
            raise ValueError(f"--template is for text, and {args.file} holds token ids.")
        return jl.ExampleDataset(records, **common)
    return jl.AlpacaDataset(records, tokenizer, **common, template=template or "short")
