"""Parses JSON values one after another from a text of any length, and validates them."""

import json
import re
from typing import IO, Any

from jaxloader.records import limits
from jaxloader.records.compression import BLOCK_BYTES
from jaxloader.records.decoding import describe_surrogate, find_surrogate
from jaxloader.records.fields import Spelled
from jaxloader.records.locations import JsonObject, quoted

IGNORED = re.compile(r"(?:[ \t\n\r\ufeff\xa0\x1a\x1e]++|(?://|#|```)[^\n\r]*+)*+")
"""What may stand between values: white space, comments, Markdown fences, the record separator of RFC 7464,
and the byte-order marks and end-of-file marks that remain when files are concatenated."""
SCALAR_TYPES = frozenset({int, float, bool, type(None), Spelled})

_MARGIN = 10_000  # At least this much text is buffered after a value, so that patterns can look ahead.


class InvalidJsonError(Exception):
    """The text at the current position is not a JSON value within the limits."""


class ValueTooLargeError(InvalidJsonError):
    """The value at the current position does not end within the size limit."""


class JsonScanner:
    """A position in a JSON file. It buffers only the current value and about one block.

    Attributes:
        text: The buffer.
        at: The current position in `text`.
        line: The line number of that position in the file.
    """

    def __init__(self, file: IO[str], line: int = 1, text: str = "") -> None:
        self._file = file
        self._decode = json.JSONDecoder(object_pairs_hook=_make_object, parse_float=spelled_float).raw_decode
        self._ended = False
        self.text, self.at, self.line = text, 0, line

    def move(self, to: int) -> None:
        """Advances to an index of `text`."""
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def next_character(self) -> str:
        """Advances to the next character that is not ignored and returns it, or returns "" at the end."""
        while self._near_end(end := IGNORED.match(self.text, self.at).end()):  # type: ignore[union-attr]
            self._read_more(limits.MAX_CHARACTERS, limits.TOO_BLANK)
        self.move(end)
        return self.text[end : end + 1]

    def peek_value(self, limit: int = limits.MAX_CHARACTERS) -> tuple[Any, int]:
        """Returns the value that starts here and the index in `text` where it ends, without advancing."""
        while True:
            try:
                value, end = self._decode(self.text, self.at)
            except json.JSONDecodeError as error:
                # For an unterminated string, `json` reports where the string starts.
                end = len(self.text) if error.msg.startswith("Unterminated") else error.pos
                if not self._near_end(end):
                    raise InvalidJsonError(self._describe_error(error.msg, end)) from None
            except RecursionError:
                raise InvalidJsonError(limits.TOO_DEEP) from None
            except ValueError:
                raise InvalidJsonError(limits.TOO_MANY_DIGITS) from None
            if end - self.at > limit:
                raise ValueTooLargeError(limits.TOO_LARGE)
            if not self._near_end(end):
                return value, end
            self._read_more(limit, limits.TOO_LARGE)

    def read_value(self) -> object:
        """Returns the value that starts here, and advances past it."""
        value, end = self.peek_value()
        self.move(end)
        return value

    def skip_line(self) -> None:
        """Advances to the end of the current line."""
        while (end := self.text.find("\n", self.at)) < 0 and not self._ended:
            self.at = len(self.text)
            self._read_more(0, "")
        self.move(len(self.text) if end < 0 else end)

    def _near_end(self, index: int) -> bool:
        return index + _MARGIN > len(self.text) and not self._ended

    def _read_more(self, limit: int, message: str) -> None:
        buffered = len(self.text) - self.at
        if buffered > limit + _MARGIN:
            raise ValueTooLargeError(message)
        more = self._file.read(max(BLOCK_BYTES, min(3 * buffered, limit - buffered)))
        self.text, self.at, self._ended = self.text[self.at :] + more, 0, not more

    def _describe_error(self, message: str, where: int) -> str:
        """Adds the line, the field and the nearby text to a message from `json`."""
        if where >= len(self.text):
            return "the JSON is cut off inside this record. Fix or remove the record"
        cause = message[0].lower() + message[1:]
        if message.startswith("Invalid control character"):
            cause = "a string is not closed, or contains an unescaped line break or tab"
        if lines := self.text.count("\n", self.at, where):
            cause += f" on line {self.line + lines}"
        before = self.text[max(self.at, where - 100_000) : where]
        if keys := re.findall(r'[{,]\s*+"([^"\\\n]{1,60})"\s*:', before):
            cause += f", in or after the field {quoted(keys[-1])}"
        near = before[-30:].rpartition("\n")[2] + self.text[where : where + 20].partition("\n")[0]
        return f"the record is not valid JSON: {cause}, near {quoted(near.strip())}. Fix or remove the record"


class _ObjectWithDuplicate(JsonObject):
    """An object in which `key` had two different values."""

    key: str


def _make_object(pairs: list[tuple[str, object]]) -> JsonObject:
    value = dict(pairs)
    if len(value) < len(pairs):
        for key, item in pairs:
            if item is not value[key] and item != value[key]:
                value = _ObjectWithDuplicate(value)
                value.key = key
                break
    return value


def spelled_float(spelling: str) -> float:
    """Parses a JSON number. If Python would print it differently, the result remembers its spelling."""
    if len(spelling) > limits.MAX_DIGITS:
        raise ValueError
    number = float(spelling)
    if repr(number) != spelling:
        number = Spelled(number)
        number.spelling = spelling
    return number


def find_problem(value: Any, path: tuple[str | int, ...] = ()) -> str | None:
    """Returns a message if a parsed object or list has a duplicate key or a surrogate, or is nested too deeply."""
    if len(path) >= limits.MAX_DEPTH:
        return limits.TOO_DEEP
    if type(value) is _ObjectWithDuplicate:
        return f"{_describe_field(*path, value.key)} is given twice, with different values. Remove one"
    if type(value) is list and SCALAR_TYPES.issuperset(map(type, value)):
        return None
    if type(value) is dict and (surrogate := find_surrogate("".join(value))):
        bad_key = next(filter(find_surrogate, value))
        return f"{_describe_field(*path, bad_key)} {describe_surrogate(surrogate[0])}"
    for key, item in enumerate(value) if type(value) is list else value.items():
        if type(item) is str:
            if not item.isascii() and (surrogate := find_surrogate(item)):
                return f"{_describe_field(*path, key)} {describe_surrogate(surrogate[0])}"
        elif type(item) not in SCALAR_TYPES and (problem := find_problem(item, (*path, key))):
            return problem
    return None


def _describe_field(name: str | int, *inner: str | int) -> str:
    path = "".join(f"[{key if type(key) is int else quoted(key)}]" for key in inner)
    return f"the field {quoted(name)}{path:.200}"
