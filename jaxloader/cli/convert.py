"""Write token files in another format.

formats:
  jaxloader  a folder of .npy shards, with document ends and checksums
  raw        ids with no header, as nanoGPT reads them
  npy        one NumPy array
  llmc       llm.c's header, then the ids
  megatron   DST.bin and DST.idx, with document ends
  gob        one Go []int

examples:
  jaxloader convert corpus train.bin --to raw
  jaxloader convert 'fineweb_*.bin' s3://tokens/fineweb --to jaxloader
"""

import argparse

import jaxloader as jl
from jaxloader.cli import options
from jaxloader.terminal import printable

_FORMATS = ("jaxloader", "raw", "npy", "llmc", "megatron", "gob")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("src", metavar="SRC", help="a token file, folder, quoted glob or URL")
    parser.add_argument("dst", metavar="DST", help="the file, folder or URL to write")
    parser.add_argument("--to", required=True, choices=_FORMATS, metavar="FORMAT", help=", ".join(_FORMATS))
    parser.add_argument("--overwrite", action="store_true", help="replace DST if it exists")
    options.add_dtype(parser)
    options.add_storage_options(parser)


def run(args: argparse.Namespace) -> None:
    summary = jl.convert(
        args.src,
        args.dst,
        args.to,
        dtype=args.dtype,
        overwrite=args.overwrite,
        storage_options=args.storage_options,
    )
    print(printable(str(summary)))
