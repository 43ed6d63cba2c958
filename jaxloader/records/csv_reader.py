"""The reader of CSV and TSV files."""

import re
from collections.abc import Iterator
from typing import IO

from jaxloader.errors import DataError
from jaxloader.records import limits
from jaxloader.records.batches import Row
from jaxloader.records.csv_dialect import NO_SEPARATOR, SEPARATOR_LINE, Dialect, csv_module
from jaxloader.records.decoding import describe_surrogate, find_surrogate, text_file
from jaxloader.records.fields import fold
from jaxloader.records.locations import RecordLocation, quoted
from jaxloader.terminal import warn

_QUOTING_ADVICE = (
    'If a cell contains a separator, quote or line break, put it in quotes and write its quotes as ""'
)


def read_csv(blocks: Iterator[bytes], name: str, dialect: Dialect) -> Iterator[Row]:
    """Yields a record or an error for each row of a table in UTF-8."""
    file = text_file(blocks, newline="")
    above = [file.readline() for _ in range(dialect.header_line)]
    if titles := [line for line in above if line.strip(' \t\r\n,;|"') and not SEPARATOR_LINE.fullmatch(line)]:
        warn(
            f"{name}: the header is taken to be line {dialect.header_line + 1}, and the title above it "
            f"({quoted(titles[0].strip())}) is skipped. Remove the title to silence this warning."
        )
    rows = _rows(file, dialect, name)
    line, header = next(rows, (1, "there is no header row. Add one"))
    if isinstance(header, str):
        raise DataError(f"{name}, line {line}: {header}.")
    names, warned = _column_names(header, f"{name}, line {line}"), False
    for line, row in rows:
        # In a table with one column, a cell may well be the same as the column's name.
        if len(row) > 1 and row[-1] == header[-1] and list(map(fold, row)) == list(map(fold, header)):
            if not warned:
                warn(f"{name}: line {line} repeats the header. All such lines are skipped.")
            warned = True
        elif problem := row if isinstance(row, str) else _find_problem(row, names):
            yield DataError(f"{RecordLocation(name, line, 0)}: {problem}."), line, None
        else:
            yield dict(zip(names, row, strict=False)), line, None


def _rows(file: IO[str], dialect: Dialect, name: str) -> Iterator[tuple[int, list[str] | str]]:
    """Yields the line and the cells of each row that is not blank. A row that can be skipped yields a message."""
    row_lines: list[str] = []  # The text of the current row, which starts on `line`.
    line, blank_rows, may_be_ambiguous = dialect.header_line + 1, 0, dialect.separator == "\t"
    # These are the end-of-file mark of DOS, and the closing fence of a table that was copied from Markdown.
    end_marks = [["\x1a"]] if dialect.separator == NO_SEPARATOR else [["\x1a"], ["```"]]

    def lines() -> Iterator[str]:
        size = 0
        while text := file.readline(limits.MAX_CHARACTERS + 1):
            if (size := len(text) + (size if row_lines else 0)) > limits.MAX_CHARACTERS:
                raise DataError(f"{name}, line {line}: {limits.TOO_LARGE}, or close its open quote.")
            row_lines.append(text)
            yield text

    reader = dialect.reader(lines())
    while True:
        line += len(row_lines)
        row_lines.clear()
        try:
            if (row := next(reader, None)) is None:
                return
        except csv_module().Error as error:
            is_unclosed = "end of data" in str(error)  # The csv module has only one class of error.
            cause = "a quote is never closed" if is_unclosed else "text follows a closing quote"
            row = _parse_leniently(row_lines, dialect) or f"{cause}. {_QUOTING_ADVICE}"
            if isinstance(row, str) and len(row_lines) > 1:  # We cannot know where the next row starts.
                last = line + len(row_lines) - 1
                raise DataError(
                    f"{name}, line {line}: {cause} (the row runs to line {last}). {_QUOTING_ADVICE}."
                ) from None
        if may_be_ambiguous and len(row_lines) > 1 and {t.count("\t") + 1 for t in row_lines} == {len(row)}:
            may_be_ambiguous = False
            warn(
                f"{name}: lines {line} to {line + len(row_lines) - 1} are read as one row with a quoted cell, "
                "but each could also be a separate row. If they are, save the file as CSV or JSON Lines."
            )
        if any(map(str.strip, row)) and row not in end_marks:
            blank_rows = 0
            yield line, row
        elif (blank_rows := blank_rows + 1) > limits.MAX_BLANK_ROWS:
            raise DataError(
                f"{name}, line {line}: more than {limits.MAX_BLANK_ROWS:,} consecutive rows are blank. Remove them."
            )


def _parse_leniently(lines: list[str], dialect: Dialect) -> list[str] | None:
    """Returns the cells of a row that has text after a closing quote, if they are unambiguous."""
    text, separator = "".join(lines).rstrip("\r\n"), re.escape(dialect.separator)
    cell = re.compile(rf'(?: *"((?:[^"]++|"")*+)" *|(?!")([^{separator}\r\n]*+))(?:({separator})|\Z)')
    cells, at = [], 0
    while match := cell.match(text, at):  # This accepts spaces after a closing quote.
        cells.append(match[2] if match[1] is None else match[1].replace('""', '"'))
        if not match[3]:
            return cells
        at = match.end()
    if len(lines) == 1 and dialect.separator in ("\t", NO_SEPARATOR):
        return text.split(dialect.separator)  # The file is unquoted, but its first lines did not show that.
    return None


def _column_names(header: list[str], where: str) -> list[str]:
    names = [cell.strip().strip("\ufeff") for cell in header]
    while names and not names[-1]:
        names.pop()
    names = [name or f"column {number}" for number, name in enumerate(names, 1)]
    if surrogate := find_surrogate("".join(names)):
        raise DataError(f"{where}: the header {describe_surrogate(surrogate[0])}.")
    columns: dict[str, int] = {}
    for number, name in enumerate(names, 1):
        if columns.setdefault(name, number) != number:
            raise DataError(
                f"{where}: columns {columns[name]} and {number} are both named {quoted(name)}. "
                "Rename or remove one."
            )
    return names


def _find_problem(row: list[str], names: list[str]) -> str | None:
    """Returns a message if `row` is not a valid record."""
    if len(row) < len(names):
        return (
            f"the row has {len(row)} of the header's {len(names)} cells, so it has no field "
            f"{quoted(names[len(row)])}. Add the missing cells, which may be empty, or remove the row"
        )
    if len(row) > len(names) and any(map(str.strip, row[len(names) :])):
        return (
            f"the row has {len(row)} cells, but the header has {len(names)} and ends with the field "
            f"{quoted(names[-1])}. {_QUOTING_ADVICE}"
        )
    for name, cell in zip(names, row, strict=False):
        if not cell.isascii() and (surrogate := find_surrogate(cell)):
            return f"the field {quoted(name)} {describe_surrogate(surrogate[0])}"
    return None
