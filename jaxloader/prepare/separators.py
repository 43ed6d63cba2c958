"""Splits the text of a file into documents at a separator, in bounded memory."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxloader.terminal import warn

MAX_SEPARATOR = 1000
"""The most characters in a separator."""
LONG_DOCUMENT = 1 << 18
"""A document with more characters than this is not held in memory whole."""

_LINE_END = "(?>\r\n|\r|\n)"
_LINE_END_CHARACTERS = "\r\n"


class ShortDocuments(NamedTuple):
    """Consecutive documents, with the line of the file on which each starts."""

    texts: list[str]
    lines: list[int]


class LongDocument(NamedTuple):
    """One document, whose `blocks` must be read to their end before the next document is taken."""

    blocks: Iterator[str]
    line: int


def split_at_separator(
    blocks: Iterable[str], separator: str, file_name: str
) -> Iterator[ShortDocuments | LongDocument]:
    r"""Yields the documents of a text that arrives in blocks.

    The separator is dropped, along with line ends at either end of a document, and so are empty documents. A line
    end in the separator matches `\n`, `\r\n` or `\r`.

    >>> list(split_at_separator(["One.\n##\n\nTwo\r\nlines.#", "#\n"], "##", "a.txt"))
    [ShortDocuments(texts=['One.'], lines=[1]), ShortDocuments(texts=['Two\r\nlines.'], lines=[4])]
    """
    return _Splitter(blocks, separator, file_name).documents()


class _Splitter:
    """`_text` has been read but not yet handed out. It starts on line `_line` of the file."""

    def __init__(self, blocks: Iterable[str], separator: str, file_name: str) -> None:
        self._blocks, self._separator, self._file_name = _keep_crlf_together(blocks), separator, file_name
        literals = re.split(_LINE_END, separator)
        self._pattern = re.compile(_LINE_END.join(map(re.escape, literals)))
        self._lines_in_separator = len(literals) - 1
        self._text, self._line = "", 1

    def documents(self) -> Iterator[ShortDocuments | LongDocument]:
        found_separator = False
        for block in itertools.chain(self._blocks, [None]):
            parts = self._split(self._text + (block or ""))
            found_separator |= len(parts) > 1
            self._text = "" if block is None else parts.pop()  # The last part goes on in the next block.
            if (short := self._short_documents(parts)).texts:
                yield short
            if len(rest := self._text.lstrip(_LINE_END_CHARACTERS)) > LONG_DOCUMENT:
                self._take(len(self._text) - len(rest))
                yield LongDocument(self._long_document(), self._line)
                if not (found_separator or self._text):
                    warn(
                        f"The separator {self._separator!r} does not occur in {self._file_name}, so the whole file "
                        "is one document. Check the separator's spelling."
                    )

    def _split(self, text: str) -> list[str]:
        if self._lines_in_separator and "\r" in text:
            return self._pattern.split(text)
        return text.split(re.sub(_LINE_END, "\n", self._separator))  # The same, but faster.

    def _short_documents(self, parts: list[str]) -> ShortDocuments:
        documents, line = ShortDocuments([], []), self._line
        for part in parts:
            if text := part.strip(_LINE_END_CHARACTERS):
                documents.texts.append(text)
                documents.lines.append(line + _count_line_ends(part[: part.index(text[0])]))
            line += _count_line_ends(part) + self._lines_in_separator
        self._line = line
        return documents

    def _long_document(self) -> Iterator[str]:
        """Yields the text up to the next separator, or to the end of the file."""
        while not (match := self._pattern.search(self._text)):
            if (block := next(self._blocks, None)) is None:
                break
            # The end of the text may be the start of a separator, and line ends before that would be dropped.
            yield self._take(len(self._text[: -2 * len(self._separator)].rstrip(_LINE_END_CHARACTERS)))
            self._text += block
        yield self._take(match.start() if match else len(self._text)).rstrip(_LINE_END_CHARACTERS)

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        self._line += _count_line_ends(taken)
        return taken


def _count_line_ends(text: str) -> int:
    count = text.count("\n")
    return count + text.count("\r") - text.count("\r\n") if "\r" in text else count


def _keep_crlf_together(blocks: Iterable[str]) -> Iterator[str]:
    """Moves a carriage return at the end of a block to the next one."""
    carried = ""
    for block in blocks:
        block = carried + block
        carried = "\r" if block.endswith("\r") else ""
        yield block.removesuffix("\r")
    yield carried
