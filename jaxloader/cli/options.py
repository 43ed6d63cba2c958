"""Options that several commands share."""

import argparse
import fractions
import json
import re


def positive(text: str) -> int:
    """Parses a whole number above 0."""
    if not re.fullmatch(r"[0-9]{1,18}", text) or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def count(text: str) -> int:
    """Parses a large whole number above 0, such as 20000000, 20_000_000, 20e6 or 2.5e9."""
    if re.fullmatch(r"[0-9][0-9_]{0,30}(\.[0-9]{1,18})?([eE]\+?[0-9]{1,2})?", text):
        number = fractions.Fraction(text.replace("_", ""))
        if number > 0 and number.denominator == 1:
            return int(number)
    raise argparse.ArgumentTypeError(f"must be a whole number above 0, such as 5000 or 20e6, not {text!r}")


def escaped_text(text: str) -> str:
    r"""Parses text in which \n, \r, \t, \f, \0 and \\ have their usual meanings, since a shell passes them as typed."""
    escapes = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "0": "\0", "\\": "\\"}
    return re.sub(r"\\(.)", lambda match: escapes.get(match[1], match[0]), text)


def size(text: str) -> int:
    """Parses a size in bytes, such as 4096, 64K, 256M or 2G."""
    match = re.fullmatch(r"([0-9]{1,12})(?:([KMG])I?)?B?", text.upper())
    if not match or not int(match[1]):
        raise argparse.ArgumentTypeError(f"must be a size such as 64K, 256M or 2G, not {text!r}")
    return int(match[1]) * 1024 ** " KMG".index(match[2] or " ")


def add_tokenizer(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tokenizer",
        required=True,
        metavar="SPEC",
        help='a SentencePiece .model, a tokenizer.json, a folder, a hub name, or "bytes"',
    )
    parser.add_argument(
        "--eos",
        type=lambda text: int(text) if text.isdecimal() else text,
        metavar="TOKEN",
        help="the end token, as its id or spelling (default: the tokenizer's own)",
    )


def add_field(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--field", default="text", help="the field that holds a record's text (default: text)"
    )


def add_dtype(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype",
        choices=[f"{sign}int{bits}" for sign in ("u", "") for bits in (8, 16, 32, 64)],
        metavar="DTYPE",
        help="the dtype of a raw file, such as uint16, if it cannot be told from the content",
    )


def add_storage_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--storage-options",
        type=json_object,
        metavar="JSON",
        help="settings for the fsspec filesystem of URLs, such as '{\"anon\": true}'",
    )


def json_object(text: str) -> dict[str, object]:
    """Parses a JSON object."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        # The text may hold credentials, so the message does not show it.
        raise argparse.ArgumentTypeError("must be a JSON object, such as '{\"name\": true}'")
    return value
