"""Maps our field names to a record's keys, and tracks which keys were read.

A key that would affect the text or the loss mask is either used or reported in a warning. Any other key, such as
an id or a category, is ignored.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from jaxloader.corpus.columns import parse_keep
from jaxloader.errors import DataError
from jaxloader.records import Raw, RecordLocation, fold, parse_nested, text_field
from jaxloader.records.fields import as_record, field_at, is_there, listed, matching, path_prefixes
from jaxloader.text import schemas
from jaxloader.text.notes import COUNTER_PREFIX, RECORD, NoteCounts, count_of
from jaxloader.text.schemas import Schema

_MISSING = COUNTER_PREFIX + "missing "
_SWITCHES = ("on", "off", "true", "false")
_BLANKS = ("", "None", "nan", "null", "[]", "{}")
_BESIDE_MESSAGES = ("tools", "system")
"""Fields that are often nested next to a prompt, and must not be lost when a path picks only the prompt."""


class Fields:
    """How a dataset reads its records: a schema, with the user's `fields=` and `keep=`."""

    def __init__(
        self,
        schema: Schema,
        renamed: Mapping[str, str] | None = None,
        keep: str | Iterable[str] | None = None,
    ) -> None:
        self.schema, self.renamed, self.keep = schema, _check_renamed(renamed, schema), parse_keep(keep)
        self.kept = set(map(fold, self.keep))
        taken = set(map(fold, self.renamed.values()))
        self.choices = {name: [key for key in keys if key not in taken] for name, keys in schema.keys.items()}
        """The keys that each of our names may have, in order of preference."""
        self.choices |= {name: [key] for name, key in self.renamed.items()}
        paths = [key for key in self.renamed.values() if "." in key]
        siblings = [f"{path.rpartition('.')[0]}.{name}" for path in paths for name in _BESIDE_MESSAGES]
        self._paths = list(dict.fromkeys(paths + siblings))

    def of(self, record: object, place: RecordLocation) -> "Record":
        """Wraps a mapping as a `Record`. The value at each path in `fields=` is added under that path."""
        raw = as_record(record, place)
        keys = tuple(raw)
        if not self._paths:
            return Record(raw, place, self, _key_map(self, keys, ()))
        values = {path: field_at(raw, path) for path in self._paths if not matching(keys, (path,))}
        found = {path: value for path, value in values.items() if value is not None}
        return Record({**raw, **found}, place, self, _key_map(self, (*keys, *found), tuple(values)))

    def holding(self, name: str, value: object) -> Raw:
        """Returns a record whose only field is `name`."""
        return {self.renamed.get(name, name): value}

    def check(self, notes: NoteCounts) -> None:
        """Raises DataError if `fields=` names a key that no record has. Some records may lack an optional one."""
        for name, key in self.renamed.items():
            missing = {note: entry for note, entry in notes.items() if note.startswith(f"{_MISSING}{name} ")}
            if missing and sum(count for count, _ in missing.values()) == count_of(notes, RECORD):
                note, (_, first) = next(iter(missing.items()))
                raise DataError(
                    f"{first}: fields= gives {key!r} for {name!r}, but no record has that field; "
                    f"{note.split(' ', 2)[2]}. Correct the name, or leave it out."
                )


class _KeyMap(NamedTuple):
    """What follows from a record's keys alone. Records with the same keys share one."""

    keys: dict[str, tuple[str, ...]]
    """The record's keys for each of our names, in order of preference."""
    watched: dict[str, str]
    """The keys to warn about if they go unread, each with the advice to give."""
    notes: list[str]


@functools.lru_cache(maxsize=256)
def _key_map(fields: Fields, keys: tuple[str, ...], paths: tuple[str, ...]) -> _KeyMap:
    """`paths` are those that lead into nested values, as opposed to keys that contain a dot."""
    # A field that a path leads into is a container, even if it has a name such as "input".
    containers = set(map(fold, path_prefixes(paths))) - set(map(fold, [*paths, *fields.renamed.values()]))
    free = tuple(key for key in keys if fold(key) not in containers)
    found = {name: matching(free, tuple(choices)) for name, choices in fields.choices.items()}
    advice_for, ignored = fields.schema.advice_for, fields.schema.ignored
    watched = {key: advice_for(fold(key)) for key in free if fold(key) not in {*found, *ignored}}
    for path in paths:
        if (name := path.rpartition(".")[2]) in _BESIDE_MESSAGES and name in found:
            watched[path] = f"To use it, add {name!r}: {path!r} to fields="
    for name in found.keys() - ignored:
        watched |= dict.fromkeys(found[name], advice_for(name) or schemas.PASS_FIELDS)
    watched = {key: watched[key] for key in free if watched.get(key) and fold(key) not in fields.kept}
    missing = [name for name in fields.renamed if not found[name] and name not in ignored]
    return _KeyMap(found, watched, [RECORD, *(f"{_MISSING}{name} {listed(keys)}" for name in missing)])


class Record:
    """A record whose fields are read by our names. It remembers which keys were used, and collects notes."""

    __slots__ = ("_fields", "_map", "_notes", "_used", "place", "raw")

    def __init__(self, raw: Raw, place: RecordLocation, fields: Fields, key_map: _KeyMap) -> None:
        self.raw, self.place, self._fields, self._map = raw, place, fields, key_map
        self._used: set[str] = set()
        self._notes = key_map.notes  # Shared with other records, so it is replaced and never changed.

    def keys_of(self, name: str) -> list[str]:
        """Returns the keys for `name` whose values are not null. This does not mark them as used."""
        return [key for key in self._map.keys[name] if is_there(self.raw[key])]

    def names(self) -> list[str]:
        """Returns those of our names that have a value."""
        return [name for name, keys in self._map.keys.items() if keys and self.keys_of(name)]

    def has(self, *names: str) -> bool:
        return all(map(self.keys_of, names))

    def use(self, key: str) -> object:
        """Returns the value of one of the record's own keys, and marks it as used."""
        self._used.add(key)
        return self.raw[key]

    def use_all(self) -> None:
        """Marks every text as used, since the user's template function could have read it."""
        self._used.update(key for key in self.raw if fold(key) not in (*schemas.VERDICTS, *schemas.WEIGHTS))

    def get(self, name: str) -> object:
        """Returns the value of `name`, or None."""
        return self.use(keys[0]) if self._map.keys[name] and (keys := self.keys_of(name)) else None

    def text(self, name: str, required: bool = True) -> str:
        """Returns the value of `name` as text. A missing value is an error if `required`, and "" otherwise."""
        keys = self._map.keys[name]
        for key in keys:
            if type(value := self.raw[key]) is str and value.isascii():
                self._used.add(key)
                return value
            if is_there(value):
                self._used.add(key)
                return text_field(self.raw, self.place, key, required=required)
        if required and not keys:
            raise self.incomplete(name)
        return text_field(self.raw, self.place, keys[0]) if required else ""

    def incomplete(self, name: str) -> DataError:
        """Returns the error for a record that lacks `name`. It also lists other required fields that are missing."""
        fields, found = self._fields, self._map.keys
        required = fields.schema.required
        missing = {n: fields.choices[n] for n in [*required, name] if n == name or not found[n]}
        taken = {key for n in required for key in found[n]}
        return DataError(f"{self.place}: {schemas.explain_missing(self.raw, missing, taken, fields.renamed)}")

    def may_have(self, name: str) -> bool:
        """Whether some field looks like `name`, so that the user probably forgot `fields=`."""
        return name in self._fields.renamed or name in schemas.guess_fields([name], self.raw)

    def unused_like(self, name: str) -> str | None:
        """Returns a key that looks like `name` and holds something that has not been read, or None."""
        kept = self._fields.kept
        free = {key: self.raw[key] for key in self.raw if key not in self._used and fold(key) not in kept}
        key = schemas.guess_fields([name], free).get(name)
        return key if key in free and self._matters(fold(key), free[key]) else None

    def note(self, note: str) -> None:
        """Adds a note, unless the record has it already."""
        if note not in self._notes:
            self._notes = [*self._notes, note]

    def count(self, notes: list[str]) -> None:
        """Adds internal notes that count something other than records, so repeats are kept."""
        self._notes = self._notes + notes

    def notes(self) -> list[str]:
        """Returns all notes. Call it last, because it adds a note for each key that matters but was not read."""
        if not self._used.issuperset(self._map.watched):
            for key, advice in self._map.watched.items():
                if key not in self._used and self._matters(fold(key), self.raw[key]):
                    self.note(f"The dataset leaves out the field {key!r} of {{records}}. {advice}.")
        return self._notes

    def _matters(self, name: str, value: object) -> bool:
        """Whether reading this value could have changed the row or its weight."""
        if name in schemas.VERDICTS:
            # A `label` of 0 is usually a class. Next to `completion`, it is KTO's "undesirable".
            is_class = name == "label" and "completion" not in self.raw
            return fold(value) in (("false",) if is_class else ("false", "0", "0.0"))
        if name in schemas.WEIGHTS:
            return any(word not in ("1", "1.0", "true") for text in _texts(value) for word in text.split())
        if not (texts := list(_texts(value))) or (
            name in ("reasoning", "thinking") and texts[0] in _SWITCHES
        ):
            return False
        if name in schemas.ONE_SIDED:
            return texts != list(_texts(self.get(schemas.ONE_SIDED[name])))
        # Many datasets repeat a text, such as the first question, in a field of its own.
        used = [text for key in self._used for text in _texts(self.raw[key])]
        return not all(text in used or (len(text) > 3 and any(text in u for u in used)) for text in texts)


def _texts(value: object) -> Iterator[str]:
    """Yields every text in a nested value, in lowercase, except for blanks and roles."""
    value = parse_nested(value)
    if isinstance(value, Mapping):
        value = [item for key, item in value.items() if key not in ("role", "from", "type")]
    if not isinstance(value, list | tuple):
        if (text := str(value).strip()) not in _BLANKS:
            yield text.casefold()
    elif value and all(isinstance(item, int | float) for item in value):
        yield f" {' '.join(map(str, value))} ".casefold()  # The order of a mask matters, so it is one text.
    else:
        for item in value:
            yield from _texts(item)


def _check_renamed(renamed: object, schema: Schema) -> dict[str, str]:
    if renamed is None:
        return {}
    if not isinstance(renamed, Mapping) or not all(isinstance(key, str) for key in renamed.values()):
        raise TypeError(
            f"fields must map our names to the keys of your records, as in {{'{schema.public[0]}': 'question'}}, "
            f"not {renamed!r:.60}."
        )
    for name, key in renamed.items():
        if name not in schema.public:
            swapped = f" Ours comes first: {{{key!r}: {name!r}}}." if key in schema.public else ""
            raise ValueError(f"fields takes the names {', '.join(schema.public)}, not {name!r:.60}.{swapped}")
    return dict(renamed)
