"""Describe token files: format, size, range of ids and lengths of documents.

examples:
  jaxloader inspect corpus
  jaxloader inspect 'fineweb_*.bin' --json
"""

import argparse
import json
import sys
from typing import Any

import jaxloader as jl
from jaxloader.cli import options

_BAR = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a token file, folder, glob or URL")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--full", action="store_true", help="read all of a large corpus, not a sample")
    options.add_dtype(parser)
    options.add_storage_options(parser)


def run(args: argparse.Namespace) -> str:
    path = args.paths if len(args.paths) > 1 else args.paths[0]
    info = jl.inspect(path, dtype=args.dtype, full=args.full, storage_options=args.storage_options)
    return json.dumps(info, indent=2) if args.json else _format(info)


def _format(info: dict[str, Any]) -> str:
    tokenizer, lengths = info["tokenizer"], info["lengths"]
    sampled = " (in a sample; --full reads all)" if info["sampled"] else ""
    rows = {
        "format": info["format"],
        "dtype": info["dtype"],
        "files": f"{info['files']:,}",
        "tokenizer": tokenizer and f"{tokenizer['name']}, end id {tokenizer['eos_id']}",
        "tokens": f"{info['tokens']:,}",
        "ids": info["tokens"] and f"{info['min_id']} to {info['max_id']}{sampled}",
        "documents": "not recorded" if info["documents"] is None else f"{info['documents']:,}",
        "learned": "learned" in info and f"{info['learned']:.1%} of the tokens{sampled}",
        "columns": ", ".join(info.get("columns", ())),
        "skipped": info["skipped"] and f"{info['skipped']:,} (bad records)",
        "lengths": lengths
        and f"{lengths['min']:,} to {lengths['max']:,} tokens, mean {lengths['mean']:,.1f}",
    }
    lines = [f"{name:<10} {value}" for name, value in rows.items() if value]
    return "\n".join(lines + (_histogram(lengths["histogram"]) if lengths else []))


def _histogram(bins: list[dict[str, int]]) -> list[str]:
    mark = "█" if (sys.stdout.encoding or "").lower().startswith("utf") else "#"
    tallest = max(row["documents"] for row in bins)
    width, count_width = len(f"{bins[-1]['max']:,}"), len(f"{tallest:,}")
    return [
        f"  {row['min']:>{width},} to {row['max']:>{width},}  {row['documents']:>{count_width},}  "
        f"{mark * -(-row['documents'] * _BAR // tallest)}".rstrip()
        for row in bins
    ]
