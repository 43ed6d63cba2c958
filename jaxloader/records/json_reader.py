"""The general reader of JSON: a series of objects, a list of them, or one object that contains them all."""

import contextlib
import io
import re
from collections.abc import Generator, Iterator

from jaxloader.errors import DataError
from jaxloader.records.batches import Row
from jaxloader.records.decoding import text_file
from jaxloader.records.fields import KNOWN_FIELDS, describe, fold
from jaxloader.records.json_scanner import (
    IGNORED,
    InvalidJsonError,
    JsonScanner,
    ValueTooLargeError,
    find_problem,
)
from jaxloader.records.locations import JsonObject, RecordLocation, quoted
from jaxloader.terminal import counted, warn

# A first object that is longer than this may be a wrapper that does not fit in memory, so we judge by its start.
_LOOKAHEAD = 2_000_000
# This is JSON Lines whose first line starts with a bracket, and not a list of records.
_BAD_FIRST_LINE = re.compile(r"\[[^\n{]*[^\s\[{,][ \t]*\n\{")
_CONTINUES_ON_NEXT_LINE = re.compile(r'[^\n]*\n[ \t"]')
_END_OF_LINE = re.compile(r"[ \t]*,?[ \t]*(?:\n|\Z|(?=[{\ufeff\x1a\x1e\xa0#]|//))")
_LIST_OF_OBJECTS = re.compile(r"\[\s*(?=\{)")
_WRAPPER_KEYS = frozenset(
    """annotations data dataset dev documents entries examples instances items records results rows samples
    test train val validation""".split()  # noqa: SIM905
)


def read_json(
    blocks: Iterator[bytes], name: str, line: int | None = None, named_jsonl: bool = False
) -> Iterator[Row]:
    """Yields a record or an error for each object.

    Args:
        blocks: The content, in UTF-8.
        name: The file's name, for messages.
        line: If given, `blocks` are a part of the file that starts between two top-level objects, on this line.
        named_jsonl: Whether the file has a suffix of JSON Lines.
    """
    scanner, count = JsonScanner(text_file(blocks, None), line or 1), 0
    try:
        if not line and scanner.next_character() == "{":
            yield from _read_container(scanner, name, named_jsonl)
        while (
            not line
            and scanner.next_character() == "["
            and not _BAD_FIRST_LINE.match(scanner.text, scanner.at)
        ):
            count = yield from _read_list(scanner, name, count)
        yield from _read_objects(scanner, name)
    except InvalidJsonError as error:
        raise DataError(f"{RecordLocation(name, scanner.line, 0)}: {error}.") from None


def _row(value: object, name: str, line: int | None, entry: int | None) -> Row:
    if isinstance(value, dict):
        if not (problem := find_problem(value)):
            return value, line, entry
    elif isinstance(value, InvalidJsonError):
        problem = str(value)
    else:
        problem = f'a record must be an object such as {{"text": "..."}}, not {describe(value)}'
    return DataError(f"{RecordLocation(name, line, 0, entry)}: {problem}."), line, entry


def _read_objects(scanner: JsonScanner, name: str) -> Iterator[Row]:
    """Reads a series of objects. After invalid JSON it continues on the next line, if that is safe."""
    one_per_line = False
    while scanner.next_character():
        line = scanner.line
        try:
            value, end = scanner.peek_value()
            if match := _END_OF_LINE.match(scanner.text, end):
                end = match.end()
            elif isinstance(value, dict):
                rest = quoted(scanner.text[end : end + 100].partition("\n")[0])
                raise InvalidJsonError(
                    f"the record is not valid JSON: {rest} follows its closing brace. Fix or remove the record"
                )
        except InvalidJsonError as error:
            # In a record that has several lines, the next line could be mistaken for a record.
            if not one_per_line and _CONTINUES_ON_NEXT_LINE.match(scanner.text, scanner.at):
                raise
            value = error
        else:
            scanner.move(end)
            one_per_line = scanner.line <= line + 1
        yield _row(value, name, line, None)
        if scanner.line == line and not isinstance(value, dict):
            scanner.skip_line()


def _items(scanner: JsonScanner, closing: str) -> Iterator[int]:
    """Advances to each item of the current list or object, and yields its index. The caller must read the item."""
    scanner.at += 1
    count = 0
    while (character := scanner.next_character()) != closing:
        if not character:
            items = counted(count, "record" if closing == "]" else "key")
            raise InvalidJsonError(f"the JSON is cut off: the file ends after {items}. Copy or save it again")
        yield count
        count += 1
        if scanner.text.startswith(",", scanner.at) or (character := scanner.next_character()) == ",":
            scanner.at += 1
        elif character not in (closing, ""):
            raise InvalidJsonError(
                f"the JSON is not valid: a comma must come before {quoted(character)}. Add one"
            )
    scanner.at += 1


def _keys(scanner: JsonScanner) -> Iterator[str]:
    """Yields the keys of the current object. After each key, the caller must read its value."""
    for _ in _items(scanner, "}"):
        if not isinstance(key := scanner.read_value(), str) or scanner.next_character() != ":":
            raise InvalidJsonError(
                "the JSON is cut off or not valid: expected a key and a colon. Fix the file"
            )
        scanner.at += 1
        scanner.next_character()
        yield key


def _read_list(scanner: JsonScanner, name: str, count: int = 0) -> Generator[Row, None, int]:
    """Yields the records of the current list, which follow `count` earlier ones, and returns the new count."""
    previous = scanner.line
    for _ in _items(scanner, "]"):
        line, entry = scanner.line, count if scanner.line == previous else None
        try:
            value = scanner.read_value()
        except InvalidJsonError as error:
            raise DataError(f"{RecordLocation(name, line, 0, entry)}: {error}.") from None
        yield _row(value, name, line, entry)
        previous, count = scanner.line, count + 1
    return count


def _read_container(scanner: JsonScanner, name: str, named_jsonl: bool) -> Iterator[Row]:
    """Returns the records if the first object contains them all. Otherwise returns none, without advancing."""
    try:
        first, end = scanner.peek_value(_LOOKAHEAD)
    except InvalidJsonError:
        # The object is long or invalid. If it is a wrapper, reading it piece by piece can name the bad record.
        key = _wrapper_key(_parse_prefix(scanner.text[scanner.at :]))
        if key and (fold(key) in _WRAPPER_KEYS or _CONTINUES_ON_NEXT_LINE.match(scanner.text, scanner.at)):
            return _read_wrapper(scanner, name, key)
        try:
            first, end = scanner.peek_value()
        except InvalidJsonError as error:
            return (
                _read_wrapper(scanner, name, key)
                if key and isinstance(error, ValueTooLargeError)
                else iter(())
            )
    if not IGNORED.fullmatch(scanner.text, end):
        return iter(())
    is_jsonl_line = named_jsonl and scanner.text.find("\n", scanner.at, end) < 0
    if (key := _wrapper_key(first)) and (not is_jsonl_line or fold(key) in _WRAPPER_KEYS):
        return _read_wrapper(scanner, name, key)
    rows = _pandas_rows(first)
    if rows and is_jsonl_line:
        warn(
            f"{name} is one line in the layout of a pandas table, so it is read as {counted(len(rows), 'row')}."
        )
    if rows is None and (rows := _rows_from_columns(first)):
        warn(
            f"{name} is one object whose lists have equal lengths, so it is read as {counted(len(rows), 'record')}."
        )
    if not rows:
        return iter(())
    if any(isinstance(part, dict) and type(part) is not dict for part in (first, *first.values())):
        raise InvalidJsonError(find_problem(first))  # The rows would hide this duplicate key.
    scanner.move(end)
    return (_row(row, name, None, number) for number, row in enumerate(rows))


def _parse_prefix(text: str) -> JsonObject:
    """Returns the complete members of the object that `text` starts. An incomplete list keeps its first object."""
    scanner = JsonScanner(io.StringIO(), text=text)
    members: JsonObject = {}
    with contextlib.suppress(InvalidJsonError):
        for key in _keys(scanner):
            members[key] = None
            if opening := _LIST_OF_OBJECTS.match(scanner.text, scanner.at):
                members[key] = [{}]
                members[key] = [JsonScanner(io.StringIO(), text=scanner.text[opening.end() :]).read_value()]
            scanner.read_value()
    return members


def _read_wrapper(scanner: JsonScanner, name: str, records_key: str) -> Iterator[Row]:
    """Yields the records of the list under `records_key` in the current object."""
    others, found = [], False
    for key in _keys(scanner):
        if key == records_key and not found and scanner.next_character() == "[":
            found = True
            yield from _read_list(scanner, name)
        elif key == records_key or (
            fold(key) in _WRAPPER_KEYS and _LIST_OF_OBJECTS.match(scanner.text, scanner.at)
        ):
            raise InvalidJsonError(
                f"there are records under both {quoted(records_key)} and {quoted(key)}. "
                "Save each list as a file of its own"
            )
        else:
            scanner.read_value()
            others.append(quoted(key))
    if scanner.next_character():
        raise InvalidJsonError(
            f"the records were read from {quoted(records_key)}, but the file continues after that object. "
            "Save the records as one list, or as JSON Lines"
        )
    if others:
        ignored = ", ".join(others[:12])
        warn(f"{name}: the records are read from {quoted(records_key)}. Other keys are ignored: {ignored}.")


def _wrapper_key(first: JsonObject) -> str | None:
    """Returns the key of the records in an object like {"version": 2, "data": [...]}, or None for a record."""
    if _is_record(first):
        return None
    for key, value in first.items():
        holds_objects = isinstance(value, list) and value and isinstance(value[0], dict)
        if holds_objects and (fold(key) in _WRAPPER_KEYS or len(first) == 1 or _is_record(value[0])):
            return key
    return next((key for key, value in first.items() if value == [] and fold(key) in _WRAPPER_KEYS), None)


def _pandas_rows(first: JsonObject) -> list[JsonObject] | None:
    """Returns the rows of a table in a layout of pandas' `to_json`, or None."""
    values = list(first.values())
    if values and all(isinstance(value, dict) and value for value in values):
        if all(map(str.isdecimal, first)):  # orient="index"
            return values
        labels = values[0].keys()  # orient="columns"
        if all(map(str.isdecimal, labels)) and all(value.keys() == labels for value in values):
            return [{key: column[label] for key, column in first.items()} for label in labels]
    if first.keys() - {"index"} == {"columns", "data"}:  # orient="split"
        names, rows = first["columns"], first["data"]
        if (
            _all_are(names, str)
            and len(set(names)) == len(names)
            and _all_are(rows, list)
            and all(len(row) == len(names) for row in rows)
        ):
            return [dict(zip(names, row, strict=True)) for row in rows]
    return None


def _rows_from_columns(first: JsonObject) -> list[JsonObject] | None:
    """Returns the rows of {"prompt": ["a", "b"], "completion": ["c", "d"]}, or None.

    One column must be text with a known field name, because {"input_ids": [...], "labels": [...]} is one record.
    """
    columns = list(first.values())
    if not _all_are(columns, list) or len(set(map(len, columns))) != 1:
        return None
    if not any(
        fold(key) in KNOWN_FIELDS and column and _all_are(column, str) for key, column in first.items()
    ):
        return None
    return [dict(zip(first, row, strict=True)) for row in zip(*columns, strict=True)]


def _is_record(value: JsonObject) -> bool:
    return not KNOWN_FIELDS.isdisjoint(map(fold, value))


def _all_are(values: object, cls: type) -> bool:
    return isinstance(values, list) and all(isinstance(value, cls) for value in values)
