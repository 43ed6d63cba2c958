"""Records from JSON of any layout: objects, or lists of them, in a row."""

import contextlib
import io
import re
from collections.abc import Generator, Iterator

from jaxloader.errors import DataError
from jaxloader.records.batches import Row
from jaxloader.records.decoding import text_file
from jaxloader.records.fields import KNOWN_FIELDS, describe, fold
from jaxloader.records.json_scanner import GAP, InvalidJsonError, JsonScanner, ValueTooLargeError, fault
from jaxloader.records.locations import JsonObject, RecordLocation, quoted
from jaxloader.terminal import counted, warn

# A first object that is longer than this may be a wrapper too large to hold, and is told by its beginning.
_LOOKAHEAD = 2_000_000
_LINE_IN_BRACKETS = re.compile(r"\[[^\n{]*[^\s\[{,][ \t]*\n\{")
_GOES_ON_BELOW = re.compile(r'[^\n]*\n[ \t"]')
_END_OF_LINE = re.compile(r"[ \t]*,?[ \t]*(?:\n|\Z|(?=[{\ufeff\x1a\x1e\xa0#]|//))")
_LIST_OF_OBJECTS = re.compile(r"\[\s*(?=\{)")


def read_json(
    blocks: Iterator[bytes], name: str, line: int | None = None, named_jsonl: bool = False
) -> Iterator[Row]:
    """The records of a whole file, or of a part that begins on `line`, between two objects at the top level.

    `named_jsonl` says that the file's name is that of JSON Lines.
    """
    cursor, count = JsonScanner(text_file(blocks, None), line or 1), 0
    try:
        if not line and cursor.peek() == "{":
            yield from _held_by_first_object(cursor, name, named_jsonl)
        while not line and cursor.peek() == "[" and not _LINE_IN_BRACKETS.match(cursor.text, cursor.at):
            count = yield from _array(cursor, name, count)
        yield from _objects(cursor, name)
    except InvalidJsonError as error:
        raise DataError(f"{RecordLocation(name, cursor.line, 0)}: {error}.") from None


def _row(value: object, name: str, line: int | None, entry: int | None) -> Row:
    if isinstance(value, dict):
        if not (problem := fault(value)):
            return value, line, entry
    elif isinstance(value, InvalidJsonError):
        problem = str(value)
    else:
        problem = f'a record must be an object such as {{"text": "..."}}, not {describe(value)}'
    return DataError(f"{RecordLocation(name, line, 0, entry)}: {problem}."), line, entry


def _objects(cursor: JsonScanner, name: str) -> Iterator[Row]:
    one_a_line = False
    while cursor.peek():
        line = cursor.line
        try:
            value, end = cursor.look()
            if match := _END_OF_LINE.match(cursor.text, end):
                end = match.end()
            elif isinstance(value, dict):
                rest = quoted(cursor.text[end : end + 100].partition("\n")[0])
                raise InvalidJsonError(
                    f"the record is not valid JSON: {rest} follows its closing brace. Mend or remove it"
                )
        except InvalidJsonError as error:
            # Inside a record of several lines, the next line might pass for a record of its own.
            if not one_a_line and _GOES_ON_BELOW.match(cursor.text, cursor.at):
                raise
            value = error
        else:
            cursor.move(end)
            one_a_line = cursor.line <= line + 1
        yield _row(value, name, line, None)
        if cursor.line == line and not isinstance(value, dict):
            cursor.skip_line()


def _items(cursor: JsonScanner, closing: str) -> Iterator[int]:
    """Stops at each item of the list or object at the cursor, for the caller to take. Gives its number."""
    cursor.at += 1
    count = 0
    while (character := cursor.peek()) != closing:
        if not character:
            items = counted(count, "record" if closing == "]" else "key")
            raise InvalidJsonError(f"the JSON is cut off: the file ends after {items}. Copy or save it again")
        yield count
        count += 1
        if cursor.text.startswith(",", cursor.at) or (character := cursor.peek()) == ",":
            cursor.at += 1
        elif character not in (closing, ""):
            raise InvalidJsonError(
                f"the JSON is not valid: a comma must come before {quoted(character)}. Add one"
            )
    cursor.at += 1


def _keys(cursor: JsonScanner) -> Iterator[str]:
    """The keys of the object at the cursor. After each, the caller must take the value that follows."""
    for _ in _items(cursor, "}"):
        if not isinstance(key := cursor.take(), str) or cursor.peek() != ":":
            raise InvalidJsonError(
                "the JSON is cut off or not valid: a key and a colon must come here. Mend the file"
            )
        cursor.at += 1
        cursor.peek()
        yield key


def _array(cursor: JsonScanner, name: str, count: int = 0) -> Generator[Row, None, int]:
    """The records of the list at the cursor, which follow `count` others. Returns the new count."""
    previous = cursor.line
    for _ in _items(cursor, "]"):
        line, entry = cursor.line, count if cursor.line == previous else None
        try:
            value = cursor.take()
        except InvalidJsonError as error:
            raise DataError(f"{RecordLocation(name, line, 0, entry)}: {error}.") from None
        yield _row(value, name, line, entry)
        previous, count = cursor.line, count + 1
    return count


def _held_by_first_object(cursor: JsonScanner, name: str, named_jsonl: bool) -> Iterator[Row]:
    """The records inside the first object, if it holds them all. Otherwise none, and the cursor stays."""
    try:
        whole, end = cursor.look(_LOOKAHEAD)
    except InvalidJsonError:
        # A wrapper's reader can name the very record. Of JSON Lines, the first line is merely long or bad.
        key = wrapper_key(_beginning(cursor.text[cursor.at :]))
        if key and (fold(key) in WRAPPER_KEYS or _GOES_ON_BELOW.match(cursor.text, cursor.at)):
            return _wrapped(cursor, name, key)
        try:
            whole, end = cursor.look()
        except InvalidJsonError as error:
            return _wrapped(cursor, name, key) if key and isinstance(error, ValueTooLargeError) else iter(())
    if not GAP.fullmatch(cursor.text, end):
        return iter(())
    is_a_line = named_jsonl and cursor.text.find("\n", cursor.at, end) < 0
    if (key := wrapper_key(whole)) and (not is_a_line or fold(key) in WRAPPER_KEYS):
        return _wrapped(cursor, name, key)
    rows = frame_rows(whole)
    if rows and is_a_line:
        warn(
            f"{name} is one line, laid out as pandas saves a table, so it is read as {counted(len(rows), 'row')}."
        )
    if rows is None and (rows := column_rows(whole)):
        warn(
            f"{name} is one object of equally long lists, so they are read as {counted(len(rows), 'record')}."
        )
    if not rows:
        return iter(())
    if any(isinstance(part, dict) and type(part) is not dict for part in (whole, *whole.values())):
        raise InvalidJsonError(fault(whole))  # A key is given twice, which the rows no longer show.
    cursor.move(end)
    return (_row(row, name, None, number) for number, row in enumerate(rows))


def _beginning(text: str) -> JsonObject:
    """The object that `text` begins, as far as it can be read. A list that cannot has its first object."""
    cursor = JsonScanner(io.StringIO(), text=text)
    members: JsonObject = {}
    with contextlib.suppress(InvalidJsonError):
        for key in _keys(cursor):
            members[key] = None
            if opening := _LIST_OF_OBJECTS.match(cursor.text, cursor.at):
                members[key] = [{}]
                members[key] = [JsonScanner(io.StringIO(), text=cursor.text[opening.end() :]).take()]
            cursor.take()
    return members


def _wrapped(cursor: JsonScanner, name: str, records_key: str) -> Iterator[Row]:
    others, found = [], False
    for key in _keys(cursor):
        if key == records_key and not found and cursor.peek() == "[":
            found = True
            yield from _array(cursor, name)
        elif key == records_key or (
            fold(key) in WRAPPER_KEYS and _LIST_OF_OBJECTS.match(cursor.text, cursor.at)
        ):
            raise InvalidJsonError(
                f"there are records under both {quoted(records_key)} and {quoted(key)}. "
                "Save each list as a file of its own"
            )
        else:
            cursor.take()
            others.append(quoted(key))
    if cursor.peek():
        raise InvalidJsonError(
            f"more follows the object whose {quoted(records_key)} was read as the list of records. "
            "Save the records as one list, or as JSON Lines"
        )
    if others:
        left_out = ", ".join(others[:12])
        warn(f"{name}: the records are read from {quoted(records_key)}, and {left_out} beside it left out.")


WRAPPER_KEYS = frozenset(
    """annotations data dataset dev documents entries examples instances items records results rows samples
    test train val validation""".split()  # noqa: SIM905
)


def wrapper_key(whole: JsonObject) -> str | None:
    """The key of the list of records, as in {"version": 2, "data": [...]}, unless `whole` is a record."""
    if _is_record(whole):
        return None
    for key, value in whole.items():
        holds_objects = isinstance(value, list) and value and isinstance(value[0], dict)
        if holds_objects and (fold(key) in WRAPPER_KEYS or len(whole) == 1 or _is_record(value[0])):
            return key
    return next((key for key, value in whole.items() if value == [] and fold(key) in WRAPPER_KEYS), None)


def frame_rows(whole: JsonObject) -> list[JsonObject] | None:
    """The rows of a table in one of the layouts that pandas writes, or None."""
    values = list(whole.values())
    if values and all(isinstance(value, dict) and value for value in values):
        if all(map(str.isdecimal, whole)):  # orient="index"
            return values
        labels = values[0].keys()
        if all(map(str.isdecimal, labels)) and all(
            value.keys() == labels for value in values
        ):  # The default.
            return [{key: column[label] for key, column in whole.items()} for label in labels]
    if whole.keys() - {"index"} == {"columns", "data"}:  # orient="split"
        names, rows = whole["columns"], whole["data"]
        if (
            _all_are(names, str)
            and len(set(names)) == len(names)
            and _all_are(rows, list)
            and all(len(row) == len(names) for row in rows)
        ):
            return [dict(zip(names, row, strict=True)) for row in rows]
    return None


def column_rows(whole: JsonObject) -> list[JsonObject] | None:
    """The rows of {"prompt": ["a", "b"], "completion": ["c", "d"]}, or None.

    One column must be text under a known name, since {"input_ids": [...], "labels": [...]} is one record.
    """
    columns = list(whole.values())
    if not _all_are(columns, list) or len(set(map(len, columns))) != 1:
        return None
    if not any(
        fold(key) in KNOWN_FIELDS and column and _all_are(column, str) for key, column in whole.items()
    ):
        return None
    return [dict(zip(whole, row, strict=True)) for row in zip(*columns, strict=True)]


def _is_record(value: JsonObject) -> bool:
    return not KNOWN_FIELDS.isdisjoint(map(fold, value))


def _all_are(values: object, cls: type) -> bool:
    return isinstance(values, list) and all(isinstance(value, cls) for value in values)
