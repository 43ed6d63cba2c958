"""Tokenize text files or records into a corpus folder.

Each record is one document. So is each text file, unless there is a --separator. The
end id is added after each document. Files that end in .jsonl, .json, .csv, .tsv or
.parquet hold records, and any file may be compressed. After a failure, the same
command resumes from the finished shards.

examples:
  jaxloader tokenize books/ --tokenizer bytes --out corpus
  jaxloader tokenize stories.txt --separator '<|endoftext|>' --tokenizer bytes --out corpus
  jaxloader tokenize 'web/*.jsonl.zst' --tokenizer openai-community/gpt2 --out corpus \\
      --max-tokens 20e6
  jaxloader tokenize web.parquet --keep score url --tokenizer tokenizer.model --out corpus
  jaxloader tokenize s3://raw/code --field content --tokenizer tokenizer.model \\
      --out s3://tokens/code --ray auto
"""

import argparse
import os

import jaxloader as jl
from jaxloader.cli import options
from jaxloader.processes import THREADS_VARIABLE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="a file, folder, glob or URL")
    options.add_tokenizer(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="the folder or URL to write")
    options.add_field(parser)
    parser.add_argument(
        "--keep",
        action="extend",
        nargs="+",
        metavar="FIELD",
        help="store these fields of the records as columns of the corpus",
    )
    parser.add_argument(
        "--separator",
        type=options.escaped_text,
        metavar="TEXT",
        help="the text between the documents of a text file; '\\n' gives one document for each line",
    )
    parser.add_argument(
        "--max-tokens",
        type=options.count,
        metavar="N",
        help="stop after the document that brings the corpus to N tokens, such as 20e6",
    )
    parser.add_argument("--bos", action="store_true", help="put the start id before each document")
    parser.add_argument(
        "--workers", type=options.positive, metavar="N", help="how many cores to use (default: all)"
    )
    parser.add_argument("--ray", metavar="ADDRESS", help='work on this Ray cluster: HOST:PORT, or "auto"')
    parser.add_argument(
        "--skip-bad", action="store_true", help="skip and count bad records, instead of stopping"
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace the corpus in DIR; other files there are kept"
    )
    parser.add_argument(
        "--shard-size",
        type=options.size,
        metavar="SIZE",
        help="the bytes of text in a shard, such as 256M (default: grows with the input)",
    )
    options.add_storage_options(parser)


def run(args: argparse.Namespace) -> object:
    if args.workers and not args.ray:
        # Hugging Face tokenizers have one thread pool for the whole process. A library function must not resize it.
        os.environ.setdefault(THREADS_VARIABLE, str(args.workers))
    args.tokenizer = jl.load_tokenizer(args.tokenizer, eos=vars(args).pop("eos"))
    return jl.tokenize(**vars(args))
