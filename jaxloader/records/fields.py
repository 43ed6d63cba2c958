"""Looks up the fields of a record, in any letter case and by path, and converts their values to text."""

import datetime
import functools
import numbers
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from jaxloader.errors import DataError
from jaxloader.records import limits
from jaxloader.records.decoding import describe_surrogate, find_surrogate
from jaxloader.records.locations import quoted
from jaxloader.records.nested_values import parse_nested

KNOWN_FIELDS = frozenset(
    """answer chosen completion content context conversation conversations input input_ids instruction labels
    messages output prompt question rejected response system text""".split()  # noqa: SIM905
)
"""Common field names. The readers use them to tell a header row from a title, and a record from a wrapper."""

Raw = Mapping[Any, Any]
"""A record as the user gave it. Its keys need not be strings."""

_TOO_LONG = 10**limits.MAX_DIGITS


class Spelled(float):
    """A JSON number that remembers its spelling, since 3.10 and 3.1 are different answers."""

    spelling: str


def fold(key: object) -> str:
    """Returns the form in which keys are compared: lowercase, without surrounding spaces."""
    return str(key).strip().strip("\ufeff\u200b").casefold()


def field(record: Raw, *names: str) -> Any:
    """Returns the value of the first of `names`, in any letter case, that is not null or NaN. Otherwise None.

    >>> field({"Output": None, "RESPONSE": "yes"}, "output", "response")
    'yes'
    """
    value = record.get(names[0])
    return _find(record, names)[1] if value is None or isinstance(value, float) else value


def field_at(record: Raw, path: str) -> Any:
    """Like `field`, but `path` may lead into nested values, including those that are saved as JSON text.

    A key that really contains a dot wins over a path.

    >>> record = {"meta": '{"turns": ["a", "b"]}', "a": {"b": 1}, "a.b": 2}
    >>> field_at(record, "meta.turns.1"), field_at(record, "a.b"), field_at(record, "meta.none")
    ('b', 2, None)
    """
    return field(record, path) if "." not in path else _follow(record, path)


def path_prefixes(paths: Iterable[str]) -> tuple[str, ...]:
    """Returns every top-level key that these paths could start with.

    >>> path_prefixes(["a.b.c", "d"])
    ('a', 'a.b', 'a.b.c', 'd')
    """
    prefixes = (".".join(path.split(".")[: n + 1]) for path in paths for n in range(path.count(".") + 1))
    return tuple(dict.fromkeys(prefixes))


def _follow(value: object, path: str) -> Any:
    if isinstance(value := parse_nested(value), list | tuple):
        index, dot, rest = path.partition(".")
        if not re.fullmatch("-?[0-9]{1,18}", index) or not -len(value) <= int(index) < len(value):
            return None
        item = value[int(index)]
        return _follow(item, rest) if dot else item if is_there(item) else None
    if isinstance(value, Mapping):
        for key in reversed(path_prefixes([path])):
            if matching(tuple(value), (key,)):
                item = field(value, key)
                return item if key == path else _follow(item, path[len(key) + 1 :])
    return None


def text_field(record: object, place: object, *names: str, required: bool = True) -> str:
    """Returns the value that `field` finds, as text. A number keeps the spelling that it was saved with.

    A missing, null or NaN value raises DataError if it is `required`, and is "" otherwise. Error messages start
    with `place`.

    >>> text_field({"output": 42}, "record 0", "output")
    '42'
    """
    record = as_record(record, place)
    key, value = names[0], record.get(names[0])
    if type(value) is not str:
        key, value = _find(record, names)
    if isinstance(value, bytes):
        value = value.decode("utf-8", "surrogateescape")
    if isinstance(value, str):
        if broken := find_surrogate(value):
            raise DataError(f"{place}: the field {quoted(key)} {describe_surrogate(broken[0])}.")
        return value if type(value) is str else str.__str__(value)
    if value is None or (isinstance(value, numbers.Number) and value != value):
        if required:
            raise DataError(f"{place}: {_missing(record, names)}.")
        return ""
    if isinstance(value, Spelled):
        return value.spelling
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, int) and abs(value) >= _TOO_LONG:
        raise DataError(f"{place}: in the field {quoted(key)}, {limits.TOO_MANY_DIGITS}.")
    if isinstance(value, numbers.Number | datetime.date | datetime.time):
        return str(value)
    raise DataError(
        f"{place}: the field {quoted(key)} must be text, not {describe(value)}. Save it as a string."
    )


def as_record(value: object, place: object) -> Raw:
    if type(value) is dict or isinstance(value, Mapping):
        return value
    raise DataError(f"{place}: a record must be a mapping of fields, not {describe(value)}.")


def is_there(value: object) -> bool:
    """Whether a value is neither null nor NaN."""
    return value is not None and not (isinstance(value, float) and value != value)


def listed(keys: Collection[object]) -> str:
    """Lists a record's keys, for an error about a missing field."""
    if not keys:
        return "it is empty"
    return f"its fields are {', '.join(map(quoted, list(keys)[:12]))}{', ...' if len(keys) > 12 else ''}"


def describe(value: object) -> str:
    """Describes the type of a value for an error message, in JSON's terms where possible."""
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    if isinstance(value, str):
        return f"the text {quoted(value)}"
    kinds = {numbers.Number: "a number", list: "a list", Mapping: "an object"}
    return next((word for cls, word in kinds.items() if isinstance(value, cls)), f"a {type(value).__name__}")


def _find(record: Raw, names: tuple[str, ...]) -> tuple[str, object]:
    for key in matching(tuple(record), names):
        if is_there(value := record[key]):
            return key, value
    return names[0], None


@functools.lru_cache(maxsize=256)
def matching(keys: tuple[str, ...], names: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the keys that match `names` in any letter case, in the order of `names`, exact spellings first."""
    return tuple(
        key for name in names for key in sorted(keys, key=lambda key: key != name) if fold(key) == fold(name)
    )


def _missing(record: Raw, names: tuple[str, ...]) -> str:
    if present := matching(tuple(record), names):
        return f"the field {quoted(present[0])} is null, but must be text. Fill it in, or remove the record"
    wanted = " or ".join(map(quoted, names))
    return (
        f"the record has no field {wanted}; {listed(record)}. Add or rename that field, or remove the record"
    )
