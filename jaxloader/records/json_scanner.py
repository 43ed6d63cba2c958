"""JSON values one after another, from text of any length."""

import json
import re
from typing import IO, Any

from jaxloader.records import limits
from jaxloader.records.compression import BLOCK_BYTES
from jaxloader.records.decoding import describe_surrogate, find_surrogate
from jaxloader.records.fields import Spelled
from jaxloader.records.locations import JsonObject, quoted

# Besides white space: the byte-order marks and end-of-file marks that joining files leaves, RFC 7464's
# separator, comments, and the fence round JSON that was copied from a chat.
GAP = re.compile(r"(?:[ \t\n\r\ufeff\xa0\x1a\x1e]++|(?://|#|```)[^\n\r]*+)*+")
_MARGIN = 10_000  # This much text is kept ahead of a value, for patterns to look at.
SCALAR_TYPES = frozenset({int, float, bool, type(None), Spelled})
_CAUSES = {
    "Invalid control character": "a string is not closed, or holds a raw line break or tab",
    "Expecting property name": "a key in double quotes must follow each comma or opening brace",
    "Expecting ',' delimiter": "a comma or closing bracket must come",
    "Expecting ':' delimiter": "a colon must come",
    "Expecting value": "a value must come",
}


class InvalidJsonError(Exception):
    """The text at the cursor is no JSON value within the limits. The message is the cause and way out."""


class ValueTooLargeError(InvalidJsonError):
    """The value at the cursor does not end within the limit."""


class _Repeating(JsonObject):
    """An object that gave `key` two values."""

    key: str


def _object(pairs: list[tuple[str, object]]) -> JsonObject:
    value = dict(pairs)
    if len(value) < len(pairs):
        for key, item in pairs:
            if item is not value[key] and item != value[key]:
                value = _Repeating(value)
                value.key = key
                break
    return value


def spelled_float(spelling: str) -> float:
    if len(spelling) > limits.MAX_DIGITS:
        raise ValueError
    number = float(spelling)
    if repr(number) != spelling:
        number = Spelled(number)
        number.spelling = spelling
    return number


def fault(value: Any, path: tuple[str | int, ...] = ()) -> str | None:
    """The first thing in a parsed object or list that must not be read, as the rest of a message."""
    if len(path) >= limits.MAX_DEPTH:
        return limits.TOO_DEEP
    if type(value) is _Repeating:
        return f"{_field(*path, value.key)} is given twice, with different values. Remove one"
    if type(value) is list and SCALAR_TYPES.issuperset(map(type, value)):
        return None
    if type(value) is dict and (broken := find_surrogate("".join(value))):
        return f"{_field(*path, next(filter(find_surrogate, value)))} {describe_surrogate(broken[0])}"
    for key, item in enumerate(value) if type(value) is list else value.items():
        if type(item) is str:
            if not item.isascii() and (broken := find_surrogate(item)):
                return f"{_field(*path, key)} {describe_surrogate(broken[0])}"
        elif type(item) not in SCALAR_TYPES and (problem := fault(item, (*path, key))):
            return problem
    return None


def _field(name: str | int, *inner: str | int) -> str:
    path = "".join(f"[{key if type(key) is int else quoted(key)}]" for key in inner)
    return f"the field {quoted(name)}{path:.200}"


class JsonScanner:
    """A position in JSON text, of which it holds only the value at hand and one block."""

    def __init__(self, file: IO[str], line: int = 1, text: str = "") -> None:
        self._file = file
        self._scan = json.JSONDecoder(object_pairs_hook=_object, parse_float=spelled_float).raw_decode
        self._ended = False
        self.text, self.at, self.line = text, 0, line

    def move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def peek(self) -> str:
        """Moves to the next character that matters, and gives it: "" at the end."""
        while self._near_end(end := GAP.match(self.text, self.at).end()):  # type: ignore[union-attr]
            self._read_more(limits.MAX_CHARACTERS, limits.TOO_BLANK)
        self.move(end)
        return self.text[end : end + 1]

    def look(self, limit: int = limits.MAX_CHARACTERS) -> tuple[Any, int]:
        """The value that begins here, and where in `text` it ends. The cursor stays."""
        while True:
            try:
                value, end = self._scan(self.text, self.at)
            except json.JSONDecodeError as error:
                end = len(self.text) if error.msg.startswith("Unterminated") else error.pos
                if not self._near_end(end):
                    raise InvalidJsonError(self._explain(error.msg, end)) from None
            except RecursionError:
                raise InvalidJsonError(limits.TOO_DEEP) from None
            except ValueError:
                raise InvalidJsonError(limits.TOO_MANY_DIGITS) from None
            if end - self.at > limit:
                raise ValueTooLargeError(limits.TOO_LARGE)
            if not self._near_end(end):
                return value, end
            self._read_more(limit, limits.TOO_LARGE)

    def take(self) -> object:
        """The value that begins here. The cursor moves past it."""
        value, end = self.look()
        self.move(end)
        return value

    def skip_line(self) -> None:
        while (end := self.text.find("\n", self.at)) < 0 and not self._ended:
            self.at = len(self.text)
            self._read_more(0, "")
        self.move(len(self.text) if end < 0 else end)

    def _near_end(self, index: int) -> bool:
        return index + _MARGIN > len(self.text) and not self._ended

    def _read_more(self, limit: int, problem: str) -> None:
        ahead = len(self.text) - self.at
        if ahead > limit + _MARGIN:
            raise ValueTooLargeError(problem)
        more = self._file.read(max(BLOCK_BYTES, min(3 * ahead, limit - ahead)))
        self.text, self.at, self._ended = self.text[self.at :] + more, 0, not more

    def _explain(self, message: str, where: int) -> str:
        if where >= len(self.text):
            return "the JSON is cut off inside this record. Mend or remove it"
        cause = next(
            (ours for theirs, ours in _CAUSES.items() if message.startswith(theirs)), message.lower()
        )
        if lines := self.text.count("\n", self.at, where):
            cause += f" on line {self.line + lines}"
        before = self.text[max(self.at, where - 100_000) : where]
        if keys := re.findall(r'[{,]\s*+"([^"\\\n]{1,60})"\s*:', before):
            cause += f", in or after the field {quoted(keys[-1])}"
        near = before[-30:].rpartition("\n")[2] + self.text[where : where + 20].partition("\n")[0]
        return f"the record is not valid JSON: {cause}, near {quoted(near.strip())}. Mend or remove it"
