"""How a table was saved, told from its first lines: separator, quoting, and which row is the header."""

import functools
import importlib.util
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

from jaxloader.errors import DataError
from jaxloader.records import limits
from jaxloader.records.batches import Row
from jaxloader.records.decoding import describe_surrogate, find_surrogate, text_file
from jaxloader.records.fields import KNOWN_FIELDS, fold
from jaxloader.records.locations import RecordLocation, quoted
from jaxloader.terminal import warn

NO_SEPARATOR = "\udfff"  # For a table of one column: no sound text holds a surrogate.
DECLARATION = re.compile(r'"?sep=([^"\r\n])"?[\s,;]*', re.I)  # The line by which Excel is told the separator.
_SEPARATORS = ",\t;|"
_MAX_TITLE_ROWS = 30
_SAMPLE_ROWS = 200
_WORD = re.compile(r"\s*(?:[^\W\d][\w.-]*)?\s*")


class Dialect(NamedTuple):
    separator: str
    header_line: int = 0
    """How many lines stand above the header."""
    spaced: bool = False
    """Whether a space follows each separator."""
    quoted: bool = True
    """Whether quotes enclose cells, or are text like any other."""

    def reader(self, lines: Iterable[str], strict: bool = True) -> Any:
        csv = csv_module()
        quoting = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        return csv.reader(
            lines, delimiter=self.separator, skipinitialspace=self.spaced, quoting=quoting, strict=strict
        )


@functools.cache
def csv_module() -> Any:
    """An instance of Python's CSV parser for us alone, since its limit on a cell is a setting of the module."""
    spec: Any = importlib.util.find_spec("_csv")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(2 * limits.MAX_CHARACTERS)
    return module


def find_dialect(lines: list[str], named_table: bool) -> Dialect | None:
    """The dialect that fits the first lines of a file best, or None if they are no table."""
    separators = _SEPARATORS + NO_SEPARATOR
    if declared := DECLARATION.fullmatch(lines[0]):
        separators, lines = declared[1], ["\n", *lines[1:]]
    readings = [reading for separator in separators for reading in _readings(lines, separator, named_table)]
    return max(readings, key=lambda reading: reading[0])[1] if readings else None


def _readings(
    lines: list[str], separator: str, named_table: bool
) -> Iterator[tuple[tuple[float, ...], Dialect]]:
    """For each row that could be the header, the evidence for it, strongest first, and the dialect."""
    above: list[list[str]] = []
    for line, header in itertools.islice(
        _sample_rows(lines, Dialect(separator, spaced=True)), _MAX_TITLE_ROWS
    ):
        titles, above = above, [*above, header]
        names, width = [fold(cell) for cell in header if cell.strip()], _width(header)
        known, words = len(KNOWN_FIELDS.intersection(names)), all(map(_WORD.fullmatch, header))
        if (len(header) == 1) != (separator == NO_SEPARATOR) or max(map(len, names)) > 200:
            continue
        if not all(_is_title(row, width, known > 1) for row in titles):
            continue
        spaced = lines[line].count(separator) == lines[line].count(separator + " ") > 0
        dialect = Dialect(separator, line, spaced, not _quotes_are_text(lines[line:], separator))
        body = [row for _, row in itertools.islice(_sample_rows(lines[line:], dialect), 1, _SAMPLE_ROWS)]
        share = sum(_width(row) <= width <= len(row) for row in body) / len(body) if body else 1
        prose = len(header) == 1 or share < 0.9 or not body or any(len(name.split()) > 4 for name in names)
        if (prose and not known and not named_table) or (titles and not body and known < 2):
            continue
        first, fits, several = not titles and not _is_comment(header), share == 1, width > 1
        evidence = (
            first and fits and several and words and len(names) >= width - (not header[0]),
            known > 1,
            first and fits and (several or known > 0),
            known > 0 and ((first and several) or (words and fits)),
            # Below a lone word, rows that all split alike. A single column seldom has bare commas or tabs.
            fits and (len(titles) == 1 or (several and separator in ",\t")),
            first and fits and words,
            share >= 0.5 and several and not _is_comment(header),
            several or not any(other in lines[line] for other in _SEPARATORS),
            -len(titles),
            share,
            width,
        )
        yield evidence, dialect


def _sample_rows(lines: list[str], dialect: Dialect) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the index of its first line."""
    reader, line = dialect.reader(lines, strict=False), 0
    for row in reader:
        if _width(row):
            yield line, row
        line = reader.line_num


def _is_title(row: list[str], width: int, header_is_sure: bool) -> bool:
    """Above a sure header, "Saved Jan 5, 2024" is a title even if it has as many cells as the table."""
    filled = sum(bool(cell.strip()) for cell in row)
    return filled < width or _is_comment(row) or (header_is_sure and not all(map(_WORD.fullmatch, row)))


def _is_comment(row: list[str]) -> bool:
    return row[0].startswith("#") and row[0] != "#" and KNOWN_FIELDS.isdisjoint(map(fold, row))


def _quotes_are_text(lines: list[str], separator: str) -> bool:
    """Whether the table was written by joining its cells, as much TSV is, with no quoting at all.

    It was if each line is a whole row, and no writer that quotes would have put the quotes so.
    """
    if (
        separator not in ("\t", NO_SEPARATOR)
        or len({line.count(separator) for line in lines if line.strip()}) > 1
    ):
        return False
    # In a single column any lines are whole rows, so there a quote inside a bare cell is too weak a sign.
    bare = r'[^"\t\r\n]*+' if separator == "\t" else r'(?!")[^\r\n]*+'
    cell = rf'(?: *"(?:[^"]++|"")*+(?:" *|\Z)|{bare})'
    return not re.fullmatch(rf"(?:{cell}(?:[{separator}\r\n]|\Z))*+", "".join(lines))


def _width(row: list[str]) -> int:
    """The number of cells up to the last that holds anything."""
    return next((number for number in range(len(row), 0, -1) if row[number - 1].strip()), 0)


_QUOTE_CELLS = 'Put a cell that holds a separator, quote or line break in quotes, and double ("") its own'


def read_csv(blocks: Iterator[bytes], name: str, dialect: Dialect) -> Iterator[Row]:
    file = text_file(blocks, newline="")
    above = [file.readline() for _ in range(dialect.header_line)]
    if titles := [line for line in above if line.strip(' \t\r\n,;|"') and not DECLARATION.fullmatch(line)]:
        warn(
            f"{name}: the header is taken to be line {dialect.header_line + 1}, and the title above it "
            f"({quoted(titles[0].strip())}) is left out. Remove the title to silence this."
        )
    rows = _rows(file, dialect, name)
    line, header = next(rows, (1, "there is no header. Add one"))
    if isinstance(header, str):
        raise DataError(f"{name}, line {line}: {header}.")
    names, repeated = _names(header, f"{name}, line {line}"), False
    for line, row in rows:
        # In a single column, a cell may well be the word that names it.
        if len(row) > 1 and row[-1] == header[-1] and list(map(fold, row)) == list(map(fold, header)):
            if not repeated:
                warn(f"{name}: line {line} repeats the header, so it and any like it are left out.")
            repeated = True
        elif problem := row if isinstance(row, str) else _problem(row, names):
            yield DataError(f"{RecordLocation(name, line, 0)}: {problem}."), line, None
        else:
            yield dict(zip(names, row, strict=False)), line, None


def _rows(file: IO[str], dialect: Dialect, name: str) -> Iterator[tuple[int, list[str] | str]]:
    """Each row that is not blank, or what is wrong with one that reading can go on after, with its line."""
    held: list[str] = []  # The lines of the row at hand, which begins on `line`.
    line, blank, may_doubt = dialect.header_line + 1, 0, dialect.separator == "\t"

    # DOS's end of a file, and the fence round a table that was copied from a chat.
    endings = [["\x1a"]] if dialect.separator == NO_SEPARATOR else [["\x1a"], ["```"]]

    def lines() -> Iterator[str]:
        size = 0
        while text := file.readline(limits.MAX_CHARACTERS + 1):
            if (size := len(text) + (size if held else 0)) > limits.MAX_CHARACTERS:
                raise DataError(f"{name}, line {line}: {limits.TOO_LARGE}, or close its open quote.")
            held.append(text)
            yield text

    reader = dialect.reader(lines())
    while True:
        line += len(held)
        held.clear()
        try:
            if (row := next(reader, None)) is None:
                return
        except csv_module().Error as error:
            cause = (
                "a quote is never closed" if "end of data" in str(error) else "text follows a closing quote"
            )
            row = _mend(held, dialect) or f"{cause}. {_QUOTE_CELLS}"
            if isinstance(row, str) and len(held) > 1:  # Nothing tells where the next row begins.
                raise DataError(
                    f"{name}, line {line}: {cause} (the row runs to line {line + len(held) - 1}). {_QUOTE_CELLS}."
                ) from None
        if may_doubt and len(held) > 1 and all(part.count("\t") + 1 == len(row) for part in held):
            may_doubt = False
            warn(
                f"{name}: lines {line} to {line + len(held) - 1} are read as one row with a quoted cell, though "
                "each could be a row of its own. If they are, save the file as CSV or JSON Lines."
            )
        if any(map(str.strip, row)) and row not in endings:
            blank = 0
            yield line, row
        elif (blank := blank + 1) > limits.MAX_BLANK_ROWS:
            raise DataError(
                f"{name}, line {line}: over {limits.MAX_BLANK_ROWS:,} rows on end are blank. Remove them."
            )


def _mend(lines: list[str], dialect: Dialect) -> list[str] | None:
    """The cells of a row with text after a closing quote, if they are beyond doubt."""
    text, separator = "".join(lines).rstrip("\r\n"), re.escape(dialect.separator)
    cell = re.compile(rf'(?: *"((?:[^"]++|"")*+)" *|(?!")([^{separator}\r\n]*+))(?:({separator})|\Z)')
    cells, at = [], 0
    while match := cell.match(text, at):  # Only spaces follow the quote.
        cells.append(match[2] if match[1] is None else match[1].replace('""', '"'))
        if not match[3]:
            return cells
        at = match.end()
    if len(lines) == 1 and dialect.separator in ("\t", NO_SEPARATOR):
        return text.split(dialect.separator)  # The first sign that this file quotes nothing.
    return None


def _names(header: list[str], where: str) -> list[str]:
    names = [cell.strip().strip("\ufeff") for cell in header]
    while names and not names[-1]:
        names.pop()
    names = [name or f"column {number}" for number, name in enumerate(names, 1)]
    if broken := find_surrogate("".join(names)):
        raise DataError(f"{where}: the header {describe_surrogate(broken[0])}.")
    columns: dict[str, int] = {}
    for number, name in enumerate(names, 1):
        if columns.setdefault(name, number) != number:
            raise DataError(
                f"{where}: columns {columns[name]} and {number} are both named {quoted(name)}. "
                "Rename or remove one."
            )
    return names


def _problem(row: list[str], names: list[str]) -> str | None:
    if len(row) < len(names):
        return (
            f"the row has {len(row)} of the header's {len(names)} cells, and so no field "
            f"{quoted(names[len(row)])}. Add the missing cells, even if empty, or remove the row"
        )
    if len(row) > len(names) and any(map(str.strip, row[len(names) :])):
        return (
            f"the row has {len(row)} cells, but the header has {len(names)} and ends with the field "
            f"{quoted(names[-1])}. {_QUOTE_CELLS}"
        )
    for name, cell in zip(names, row, strict=False):
        if not cell.isascii() and (broken := find_surrogate(cell)):
            return f"the field {quoted(name)} {describe_surrogate(broken[0])}"
    return None
