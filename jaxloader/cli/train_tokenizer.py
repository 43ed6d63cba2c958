"""Train a SentencePiece tokenizer on text files or records.

The tokenizer can encode and decode any text without change. A large input is
sampled evenly.

examples:
  jaxloader train-tokenizer books/ --vocab-size 8000 --out tokenizer.model
  jaxloader train-tokenizer 'code/*.parquet' --field content --vocab-size 32000 --out code.model
"""

import argparse

from jaxloader.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="a file, folder, glob or URL")
    parser.add_argument(
        "--vocab-size",
        required=True,
        type=options.positive,
        metavar="N",
        help="the number of ids, including 256 bytes and 3 special tokens",
    )
    parser.add_argument("--out", required=True, metavar="FILE", help="the model file to write")
    options.add_field(parser)
    parser.add_argument("--overwrite", action="store_true", help="replace FILE if it exists")
    options.add_storage_options(parser)


def run(args: argparse.Namespace) -> str:
    from jaxloader.prepare.inputs import list_inputs
    from jaxloader.prepare.tokenizer_training import read_texts, train_on
    from jaxloader.storage.discovery import locate_output_file

    out = locate_output_file(args.out, args.storage_options)
    if out.exists() and not args.overwrite:
        raise FileExistsError(f"{out} exists. Choose another name, or pass --overwrite.")
    texts = read_texts(list_inputs(args.inputs, args.storage_options), args.field)
    tokenizer = train_on(texts, args.vocab_size, out)
    return f"{out}: {tokenizer.vocab_size:,} ids, with the end id {tokenizer.eos_id}"
