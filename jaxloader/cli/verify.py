"""Check every checksum of a corpus folder.

If any file is damaged or missing, the command names it and exits with status 1.

examples:
  jaxloader verify corpus
  jaxloader verify s3://tokens/web
"""

import argparse

import jaxloader as jl
from jaxloader.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="DIR", help="a corpus folder or its URL")
    options.add_storage_options(parser)


def run(args: argparse.Namespace) -> str:
    return f"{jl.verify(**vars(args))}. Every checksum is right."
