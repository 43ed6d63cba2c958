"""Write token files, or records that hold input_ids, in another format.

examples:
  jaxloader convert corpus train.bin --to raw
  jaxloader convert 'fineweb_*.bin' s3://tokens/fineweb --to jaxloader
  jaxloader convert 'tokenized/*.parquet' corpus --to jaxloader --keep score
"""

import argparse

import jaxloader as jl
from jaxloader.cli import options
from jaxloader.corpus.formats.registry import FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("src", metavar="SRC", help="a file, folder, quoted glob or URL")
    parser.add_argument("dst", metavar="DST", help="the file, folder or URL to write")
    parser.add_argument(
        "--to", required=True, choices=list(FORMATS), metavar="FORMAT", help="one of the formats below"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace DST if it exists")
    parser.add_argument(
        "--keep",
        action="extend",
        nargs="+",
        metavar="FIELD",
        help="store these fields of the records as columns",
    )
    options.add_dtype(parser)
    options.add_storage_options(parser)
    formats = "".join(f"  {name:<10} {format.about}\n" for name, format in FORMATS.items())
    parser.epilog = f"formats:\n{formats}\n{parser.epilog}"


def run(args: argparse.Namespace) -> object:
    return jl.convert(**vars(args))
