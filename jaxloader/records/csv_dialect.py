"""Detects a table's separator, quoting and header row from its first lines.

`csv.Sniffer` cannot do this: it knows nothing of title rows, and it takes a letter for the separator of a table
with one column.
"""

import functools
import importlib.util
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jaxloader.records import limits
from jaxloader.records.fields import KNOWN_FIELDS, fold

NO_SEPARATOR = "\udfff"
"""The separator of a table with one column. Valid text never contains a surrogate."""
SEPARATOR_LINE = re.compile(r'"?sep=([^"\r\n])"?[\s,;]*', re.I)
"""A first line such as `sep=;`, which tells Excel the separator."""

_SEPARATORS = ",\t;|"
_MAX_TITLE_ROWS = 30
_SAMPLE_ROWS = 200
_MAX_NAME_LENGTH = 200
_WORD = re.compile(r"\s*(?:[^\W\d][\w.-]*)?\s*")


class Dialect(NamedTuple):
    """How a table was saved."""

    separator: str
    header_line: int = 0
    """The number of lines above the header."""
    spaced: bool = False
    """Whether a space follows each separator."""
    quoted: bool = True
    """Whether quotes enclose cells. If not, they are ordinary text."""

    def reader(self, lines: Iterable[str], strict: bool = True) -> Any:
        """Returns a `csv.reader` of these lines."""
        csv = csv_module()
        quoting = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        return csv.reader(
            lines, delimiter=self.separator, skipinitialspace=self.spaced, quoting=quoting, strict=strict
        )


@functools.cache
def csv_module() -> Any:
    """Returns a private instance of Python's CSV module, because its limit on a cell's size is a global setting."""
    spec: Any = importlib.util.find_spec("_csv")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(2 * limits.MAX_CHARACTERS)
    return module


class _Header(NamedTuple):
    """A row that could be the header."""

    dialect: Dialect
    cells: list[str]
    titles: int
    """The number of rows above it that are not blank."""
    known: int
    """The number of its cells that are common field names."""
    fit: float
    """The share of the rows below it that have its number of cells."""


def find_dialect(lines: list[str], named_table: bool) -> Dialect | None:
    """Returns the dialect of a file that starts with `lines`, or None if it is not a table.

    Args:
        lines: The first lines, with their line ends.
        named_table: Whether the file's name ends in .csv or .tsv. If not, text that may be prose is refused.
    """
    separators = _SEPARATORS + NO_SEPARATOR
    if declared := SEPARATOR_LINE.fullmatch(lines[0]):
        separators, lines = declared[1], ["\n", *lines[1:]]
    headers = [header for each in separators for header in _possible_headers(lines, each, named_table)]
    best = min(headers, key=lambda h: (_rule(h), h.titles, -h.fit, -len(h.cells)), default=None)
    return best.dialect if best else None


def _rule(header: _Header) -> int:
    """Returns the number of the first rule that makes this row the header. The lowest number wins."""
    dialect, cells, titles, known, fit = header
    if _is_comment(cells):
        return 9
    first, fits, several = not titles, fit == 1, _width(cells) > 1
    words = all(map(_WORD.fullmatch, cells))
    if first and fits and several and words and all(map(str.strip, cells[1 : _width(cells)])):
        return 1  # The first row consists of words, and the other rows fit it.
    if known > 1:
        return 2
    if first and fits and (several or known):
        return 3
    if known and ((first and several) or (fits and words)):
        return 4
    if fits and (titles == 1 or (several and dialect.separator in ",\t")):
        return 5  # The rows below a title split alike. A single column rarely has unquoted commas or tabs.
    if first and fits and words:
        return 6  # One column, with an unfamiliar name.
    if several and fit >= 0.5:
        return 7
    return 8 if several or set(cells[0]).isdisjoint(_SEPARATORS) else 9


def _possible_headers(lines: list[str], separator: str, named_table: bool) -> Iterator[_Header]:
    """Yields each row that has only titles above it."""
    rows = list(itertools.islice(_sample_rows(lines, Dialect(separator, spaced=True)), _MAX_TITLE_ROWS))
    for titles, (line, cells) in enumerate(rows):
        names, width = [fold(cell) for cell in cells if cell.strip()], _width(cells)
        known = len(KNOWN_FIELDS.intersection(names))
        if (len(cells) == 1) != (separator == NO_SEPARATOR) or max(map(len, names)) > _MAX_NAME_LENGTH:
            continue
        if not all(_is_title(row, width, known > 1) for _, row in rows[:titles]):
            continue
        spaced = lines[line].count(separator) == lines[line].count(separator + " ") > 0
        dialect = Dialect(separator, line, spaced, not _is_unquoted(lines[line:], separator))
        body = [row for _, row in itertools.islice(_sample_rows(lines[line:], dialect), 1, _SAMPLE_ROWS)]
        fit = sum(_width(row) <= width <= len(row) for row in body) / len(body) if body else 1
        may_be_prose = len(cells) == 1 or fit < 0.9 or not body or any(len(n.split()) > 4 for n in names)
        if (known or named_table or not may_be_prose) and (body or not titles or known > 1):
            yield _Header(dialect, cells, titles, known, fit)


def _sample_rows(lines: list[str], dialect: Dialect) -> Iterator[tuple[int, list[str]]]:
    """Yields each row that is not blank, with the index of its first line."""
    reader, line = dialect.reader(lines, strict=False), 0
    for row in reader:
        if _width(row):
            yield line, row
        line = reader.line_num


def _is_title(row: list[str], width: int, above_known_fields: bool) -> bool:
    """A title has fewer cells than the header. Above known fields, so is any row like "Saved Jan 5, 2024"."""
    filled = sum(bool(cell.strip()) for cell in row)
    return filled < width or _is_comment(row) or (above_known_fields and not all(map(_WORD.fullmatch, row)))


def _is_comment(row: list[str]) -> bool:
    return row[0].startswith("#") and row[0] != "#" and KNOWN_FIELDS.isdisjoint(map(fold, row))


def _is_unquoted(lines: list[str], separator: str) -> bool:
    """Returns whether the table was written by joining its cells without any quoting, as TSV often is.

    That is so if every line is a whole row, and a CSV writer would not have placed the quotes as they are.
    """
    separator_counts = {line.count(separator) for line in lines if line.strip()}
    if separator not in ("\t", NO_SEPARATOR) or len(separator_counts) > 1:
        return False
    # With one column, any line is a whole row. So a quote in the middle of a cell is not enough evidence.
    bare = r'[^"\t\r\n]*+' if separator == "\t" else r'(?!")[^\r\n]*+'
    cell = rf'(?: *"(?:[^"]++|"")*+(?:" *|\Z)|{bare})'
    return not re.fullmatch(rf"(?:{cell}(?:[{separator}\r\n]|\Z))*+", "".join(lines))


def _width(row: list[str]) -> int:
    """Returns the number of cells, without the empty ones at the end."""
    return next((number for number in range(len(row), 0, -1) if row[number - 1].strip()), 0)
