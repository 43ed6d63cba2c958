"""Decodes a file's bytes. An invalid byte becomes a surrogate, so that it affects only its own record.

Python's codecs do the decoding. We choose the codec ourselves, because chardet and charset-normalizer both
take short Windows-1252 text, and UTF-8 with one invalid byte, for other code pages and garble them.
"""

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

_BINARY_FORMATS = {
    rb"PK\x03\x04": "a ZIP archive or an Excel workbook. Extract it, or save the sheet as CSV",
    rb"\xd0\xcf\x11\xe0": "an Excel or Word document. Save it as CSV or text",
    rb"%PDF-\d": "a PDF document. Extract its text first",
    rb".{257}ustar[\0 ]": "a tar archive. Extract it",
    rb"PAR1\x15": "a Parquet file. Read it as records",
    rb"ARROW1\0|\xff\xff\xff\xff": "an Arrow file. Save it as Parquet or JSON Lines",
    rb"\x80[\x02-\x05]": "a pickle, which jaxloader never loads. Save it as JSON Lines",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
_WIDE_ENCODINGS = {"utf-32-le": 4, "utf-32-be": 4, "utf-16-le": 2, "utf-16-be": 2}
"""The encodings besides UTF-8 that need no byte-order mark, and the size of an ASCII character in each."""
_ASCII = bytes(range(128))
_CONTROL = re.compile(r"[\0-\x08\x0b\x0e-\x19\x1c\x1d\x1f]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def stream_text(file: IO[bytes], name: str) -> Iterator[str]:
    """Yields the text of a file, which may be compressed, in chunks. Only a byte-order mark is removed."""
    return read_text(read_content(file, name))


def read_text(content: FileContent) -> Iterator[str]:
    """Like `stream_text`, for the result of `read_content`."""
    line = 1
    for text in codecs.iterdecode(utf8_blocks(content), "utf-8", "surrogateescape"):
        if surrogate := find_surrogate(text):
            line += text.count("\n", 0, surrogate.start())
            raise DataError(f"{content.name}, line {line}: the text {describe_surrogate(surrogate[0])}.")
        line += text.count("\n")
        yield text


def text_file(blocks: Iterator[bytes], newline: str | None) -> IO[str]:
    """Returns blocks of UTF-8 as a text file. `newline` has the same meaning as for `open`."""
    binary = io.BufferedReader(BlockFile(blocks), BLOCK_BYTES)
    return io.TextIOWrapper(binary, "utf-8", "surrogateescape", newline)


def count_newlines(data: bytes) -> int:
    """Returns the number of line feeds. This is three times as fast as `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


def find_surrogate(text: str) -> re.Match[str] | None:
    """Finds the first surrogate in `text`. A surrogate is not a character, and tokenizers refuse it."""
    if not text.isascii():
        try:
            text.encode()  # This is much faster than the search.
        except UnicodeEncodeError:
            return _SURROGATE.search(text)
    return None


def describe_surrogate(surrogate: str) -> str:
    """Returns the end of a sentence that explains what `find_surrogate` found."""
    code = ord(surrogate)
    if 0xDC80 <= code <= 0xDCFF:
        return (
            f"holds the byte 0x{code - 0xDC00:02X} (or the escape \\u{code:04x}), which is not valid UTF-8. "
            "Save the file as UTF-8, or remove that byte"
        )
    return f"holds \\u{code:04x}, half of a character (a lone surrogate). Fix or remove it"


def utf8_blocks(content: FileContent) -> Iterator[bytes]:
    """Yields the content converted to UTF-8, without a byte-order mark."""
    encoding = _unicode_encoding(content)
    if encoding == "utf-8":
        yield from _utf8_or_windows_1252(content.blocks, content.name)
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


def _unicode_encoding(content: FileContent) -> str:
    """Returns the encoding of the byte-order mark, or else the first one in which the content looks like text."""
    for magic, description in _BINARY_FORMATS.items():
        if re.match(magic, content.head, re.S):
            raise DataError(f"{content.name} is {description}.")
    if (marked := json.detect_encoding(content.head)) in ("utf-8-sig", "utf-16", "utf-32"):
        return marked
    sample = content.head[:4096]
    if _has_few_controls(sample.decode("utf-8", "ignore"), one_in=20):
        return "utf-8"
    for encoding, width in _WIDE_ENCODINGS.items():
        # Token ids also decode as UTF-16, but to many control characters and little ASCII.
        text = sample.decode(encoding, "ignore")
        if _has_few_controls(text, one_in=200) and width * sum(map(str.isascii, text)) >= len(sample) / 10:
            return encoding
    raise DataError(f"{content.name} is not text. If it should be, save it as UTF-8.")


def _has_few_controls(text: str, one_in: int) -> bool:
    return len(_CONTROL.findall(text)) <= max(1, len(text) / one_in)


def _utf8_or_windows_1252(blocks: Iterator[bytes], name: str) -> Iterator[bytes]:
    """Passes UTF-8 through. Converts from Windows-1252 if the first non-ASCII bytes are mostly invalid UTF-8."""
    line, first_line, utf8_score = 1, None, 0
    for block in blocks:
        if not block.isascii():
            if first_line is None:  # The block may end inside its only non-ASCII character.
                block += next(blocks, b"")
            utf8_score += _utf8_score(block)
            if utf8_score >= 0 and first_line is None:
                yield from itertools.chain([block[:BLOCK_BYTES], block[BLOCK_BYTES:]], blocks)
                return
            rest = block.lstrip(_ASCII)
            here = line + block.count(b"\n", 0, -len(rest))
            if utf8_score >= 0:
                raise DataError(
                    f"{name} mixes encodings: line {first_line} is not UTF-8, but the text from line {here} on "
                    "is. Save the whole file as UTF-8."
                )
            if _is_non_latin(block):
                raise DataError(
                    f"{name}, line {here}: the text from here on is not UTF-8, UTF-16 or Windows-1252. "
                    "Save the file as UTF-8."
                )
            if first_line is None:
                first_line = here
                warn(
                    f"{name} is not UTF-8 (line {here} has the byte 0x{rest[0]:02X}), so it is read as "
                    "Windows-1252. If that is wrong, save the file as UTF-8."
                )
            block = block.decode("cp1252", "surrogateescape").encode("utf-8", "surrogateescape")
        line += count_newlines(block)
        yield block


def _utf8_score(block: bytes) -> int:
    """Weighs valid non-ASCII characters against invalid bytes. They count more, as they rarely occur by chance."""
    text = block.decode("utf-8", "ignore")
    return 4 * (len(text) - len(text.encode("ascii", "ignore"))) - (len(block) - len(text.encode()))


def _is_non_latin(block: bytes) -> bool:
    """Returns whether most non-ASCII bytes form long runs, as in Cyrillic or Chinese but no Western language."""
    runs = [run for run in re.findall(rb"[\x80-\xff]{4,}", block) if len(set(run)) > 2]
    return sum(map(len, runs)) > max(11, len(block.translate(None, _ASCII)) / 2)
