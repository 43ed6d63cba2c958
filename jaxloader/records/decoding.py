"""Bytes as text. What is no character becomes a surrogate, so that it spoils only its own record."""

import codecs
import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import IO

import numpy as np

from jaxloader.errors import DataError
from jaxloader.records.compression import BLOCK_BYTES, BlockFile, FileContent, read_content
from jaxloader.terminal import warn

_NOT_TEXT = {
    rb"PK\x03\x04": "a ZIP archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    rb"\xd0\xcf\x11\xe0": "an Excel or Word document. Save it as CSV or text",
    rb"%PDF-\d": "a PDF document. Extract its text first",
    rb".{257}ustar[\0 ]": "a tar archive. Unpack it",
    rb"PAR1\x15": "a Parquet file. Read it as records",
    rb"ARROW1\0|\xff\xff\xff\xff": "an Arrow file. Save it as Parquet or JSON Lines",
    rb"\x80[\x02-\x05]": "a pickle, which is never loaded. Save it as JSON Lines",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
_UNMARKED = {"utf-8": 1, "utf-32-le": 4, "utf-32-be": 4, "utf-16-le": 2, "utf-16-be": 2}
"""The encodings that are read without a byte-order mark, with their bytes for an ASCII character."""
_ASCII = bytes(range(128))
_CONTROL = re.compile(r"[\0-\x08\x0b\x0e-\x19\x1c\x1d\x1f]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def stream_text(file: IO[bytes], name: str) -> Iterator[str]:
    """The text of a file, compressed or not, in chunks. Only a byte-order mark is left out."""
    return read_text(read_content(file, name))


def read_text(content: FileContent) -> Iterator[str]:
    """As `stream_text`, for a file that has been looked into."""
    line = 1
    for text in codecs.iterdecode(utf8_blocks(content), "utf-8", "surrogateescape"):
        if broken := find_surrogate(text):
            line += text.count("\n", 0, broken.start())
            raise DataError(f"{content.name}, line {line}: the text {describe_surrogate(broken[0])}.")
        line += text.count("\n")
        yield text


def text_file(blocks: Iterator[bytes], newline: str | None) -> IO[str]:
    """Blocks of UTF-8 as a file of text. `newline` is as for `open`."""
    return io.TextIOWrapper(
        io.BufferedReader(BlockFile(blocks), BLOCK_BYTES), "utf-8", "surrogateescape", newline
    )


def count_newlines(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))  # Thrice as quick as `count`.


def find_surrogate(text: str) -> re.Match[str] | None:
    """The first place in `text` that is no character, and that no tokenizer would take."""
    if not text.isascii():
        try:
            text.encode()  # Much quicker than the search.
        except UnicodeEncodeError:
            return _SURROGATE.search(text)
    return None


def describe_surrogate(surrogate: str) -> str:
    """What `find_surrogate` found, to follow the subject of a sentence."""
    code = ord(surrogate)
    if 0xDC80 <= code <= 0xDCFF:
        return (
            f"holds the byte 0x{code - 0xDC00:02X} (or the escape \\u{code:04x}), which is no character. "
            "Save the file as UTF-8, or mend that place"
        )
    return f"holds \\u{code:04x}, half of a character (a lone surrogate). Mend or remove it"


def utf8_blocks(content: FileContent) -> Iterator[bytes]:
    """The content in UTF-8, without a byte-order mark."""
    encoding = _encoding(content)
    if encoding == "utf-8":
        yield from _or_windows_1252(content.blocks, content.name)
        return
    line = 1
    try:
        for text in codecs.iterdecode(content.blocks, encoding, "surrogateescape"):
            line += text.count("\n")
            yield text.encode("utf-8", "surrogateescape")
    except UnicodeDecodeError as error:
        line += error.object[: error.start].decode(error.encoding, "ignore").count("\n")
        raise DataError(
            f"{content.name}, line {line}: the {encoding[:6].upper()} text is cut off or damaged "
            f"({error.reason}). Copy or save the file again."
        ) from None


def _encoding(content: FileContent) -> str:
    """That of the byte-order mark, or else the first in which the content is text. Refuses what is no text."""
    for magic, what in _NOT_TEXT.items():
        if re.match(magic, content.head, re.S):
            raise DataError(f"{content.name} is {what}.")
    if (marked := json.detect_encoding(content.head)) not in _UNMARKED:
        return marked
    sample = content.head[:4096]
    for encoding, width in _UNMARKED.items():
        text = sample.decode(encoding, "ignore")
        few_controls = len(_CONTROL.findall(text)) <= max(1, len(text) / (20 if width == 1 else 200))
        # Token ids decode as UTF-16 too, but to little ASCII and many control codes.
        if few_controls and (width == 1 or 10 * width * sum(map(str.isascii, text)) >= len(sample)):
            return encoding
    raise DataError(f"{content.name} is not text. If it is meant to be, save it as UTF-8.")


def _or_windows_1252(blocks: Iterator[bytes], name: str) -> Iterator[bytes]:
    """Keeps two promises: Windows-1252 is read, and a stray byte in UTF-8 spoils only its record.

    Neither charset-normalizer nor chardet keeps both. They garble all of such a UTF-8 file, and take
    Cyrillic for Windows-1252.
    """
    line, first, margin = 1, 0, 0
    for block in blocks:
        if not block.isascii():
            block += b"" if first else next(blocks, b"")  # It may end inside its only such character.
            text = block.decode("utf-8", "ignore")
            right, wrong = len(text) - len(text.encode("ascii", "ignore")), len(block) - len(text.encode())
            margin += 4 * right - wrong  # Two characters of Windows-1252 can be one of UTF-8 by chance.
            if margin >= 0 and not first:
                yield from itertools.chain([block[:BLOCK_BYTES], block[BLOCK_BYTES:]], blocks)
                return
            rest = block.lstrip(_ASCII)
            here = line + block.count(b"\n", 0, -len(rest))
            if margin >= 0:
                raise DataError(
                    f"{name} mixes encodings: line {first} is not UTF-8, but the text from line {here} on "
                    f"is. Mend line {first}, and any like it."
                )
            if _is_another_script(block):
                raise DataError(
                    f"{name}, line {here}: the text from here on is not UTF-8, UTF-16 or Windows-1252. "
                    "Save the file as UTF-8."
                )
            if not first:
                first = here
                warn(
                    f"{name} is not UTF-8 (line {here} has the byte 0x{rest[0]:02X}), so it is read as "
                    "Windows-1252. Save the file as UTF-8 if that is wrong."
                )
            block = block.decode("cp1252", "surrogateescape").encode("utf-8", "surrogateescape")
        line += count_newlines(block)
        yield block


def _is_another_script(block: bytes) -> bool:
    """Whether most bytes past ASCII come in long runs, as in Cyrillic or Chinese but no Western language."""
    runs = [run for run in re.findall(rb"[\x80-\xff]{4,}", block) if len(set(run)) > 2]
    return sum(map(len, runs)) > max(11, len(block.translate(None, _ASCII)) / 2)


find_broken = find_surrogate  # FORWARDER
describe_broken = describe_surrogate  # FORWARDER
