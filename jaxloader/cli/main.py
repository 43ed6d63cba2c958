"""The entry point. It runs a command, and turns an error into a message and an exit status."""

import argparse
import importlib
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import jaxloader
from jaxloader.errors import DataError
from jaxloader.terminal import printable

# Each command is a module with `add_arguments(parser)` and `run(args)`, which returns what to print. The first line
# of the module's docstring is the command's summary, and the rest is shown at the end of its help.
COMMANDS = ("tokenize", "train-tokenizer", "inspect", "convert", "verify", "preview")

BAD_DATA, BAD_USAGE = 1, 2

_EPILOG = """\
examples:
  jaxloader train-tokenizer texts/ --vocab-size 8000 --out tokenizer.model
  jaxloader tokenize texts/ --tokenizer tokenizer.model --out corpus
  jaxloader inspect corpus

`jaxloader COMMAND --help` describes a command. Results go to stdout, progress and
errors to stderr. The exit status is 1 for bad data and 2 for bad usage."""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break when a later release adds an option.
        settings.update(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter)
        super().__init__(**settings)

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="jaxloader", description="Prepare and examine data for training language models.", epilog=_EPILOG
    )
    parser.add_argument("--version", action="version", version=f"jaxloader {jaxloader.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"jaxloader.cli.{name.replace('-', '_')}")
        summary, _, details = (module.__doc__ or "").partition("\n")
        command = commands.add_parser(name, help=summary, description=summary, epilog=details.strip("\n"))
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _print_message(kind: str, message: object) -> None:
    print(f"jaxloader: {kind}: {printable(str(message))}", file=sys.stderr)


def _fail(error: Exception, status: int) -> int:
    _print_message("error", "\n".join([str(error), *getattr(error, "__notes__", ())]))
    return status


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line, by default that of this process, and returns the exit status."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal may not support Unicode.
    try:
        try:
            args = _parser().parse_args(argv)
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: _print_message("warning", message)
                print(printable(str(vars(args).pop("run")(args))))
                return 0
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt as interrupt:
        print("\n".join(["jaxloader: interrupted", *getattr(interrupt, "__notes__", ())]), file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes stdout once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (DataError, OSError) as error:
        return _fail(error, BAD_DATA)
    except (ValueError, TypeError, ImportError) as error:
        return _fail(error, BAD_USAGE)
