"""Tells the special tokens that a template writes from the same text typed inside a record.

Before a record goes into a template, we escape each special token in it by inserting a mark. Any special token
that is still whole afterwards was written by the template. The marks are removed before the text is encoded.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxloader.text.engines.base import Marked, Range

# Rare CJK letters. Private-use characters would not do: templates apply repr to tool arguments, which escapes them.
_LEAD, _BREAK, _SELF = "\U0002a6d4", "\U0002a6d5", "\U0002a6d6"
_LEAD_JSON, _BREAK_JSON, _SELF_JSON = r"\ud869\uded4", r"\ud869\uded5", r"\ud869\uded6"
_MEANINGS = {
    _LEAD + _BREAK: "",
    _LEAD + _SELF: _LEAD,
    _LEAD_JSON + _BREAK_JSON: "",
    _LEAD_JSON + _SELF_JSON: _LEAD_JSON,
}
_MARKS = re.compile("|".join(map(re.escape, _MEANINGS)))


class SpecialTokens:
    """Finds and escapes the special tokens of one tokenizer, given their spellings."""

    def __init__(self, spellings: Collection[str]) -> None:
        choices = "|".join(map(re.escape, sorted(filter(None, spellings), key=len, reverse=True))) or "(?!)"
        self.pattern = re.compile(f"(?:{choices})(?!{_LEAD}{_BREAK})")
        self._starts = re.compile(f"(?={choices})(?s:.)")
        self._spellings = tuple(filter(None, spellings))
        self._firsts, self._lasts = ({spelling[at] for spelling in self._spellings} for at in (0, -1))

    def at_edge(self, text: str) -> bool:
        """Whether the text starts or ends with a special token, as in data made for a trainer that adds none."""
        text = text.strip()
        return (text[-1:] in self._lasts and text.endswith(self._spellings)) or (
            text[:1] in self._firsts and text.startswith(self._spellings)
        )

    def is_safe(self, text: str) -> bool:
        """Whether `escape` would leave the text as it is."""
        return _LEAD not in text and not self.pattern.search(text)

    def escape(self, value: Any) -> Any:
        """Returns a copy of a text, or of nested lists and mappings, with every special token escaped."""
        if isinstance(value, str):
            value = value.replace(_LEAD, _LEAD + _SELF)
            return self._starts.sub(rf"\g<0>{_LEAD}{_BREAK}", value) if self.pattern.search(value) else value
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list | tuple) else value

    def unescape(self, text: str, learned: list[Range]) -> Marked:
        """Finds the special tokens in a template's output, removes the marks, and shifts the ranges to match."""
        specials = [match.span() for match in self.pattern.finditer(text)]
        if _LEAD not in text and _LEAD_JSON not in text:
            return Marked(text, specials, learned)
        marks = [(m.end(), len(m[0]) - len(_MEANINGS[m[0]])) for m in _MARKS.finditer(text)]
        ends, removed = np.array([(0, 0), *marks]).T
        shifts = removed.cumsum()

        def moved(ranges: list[Range]) -> list[Range]:
            places = np.array(ranges, np.int64).reshape(-1, 2)
            return [(a, b) for a, b in (places - shifts[ends.searchsorted(places, "right") - 1]).tolist()]

        return Marked(_MARKS.sub(lambda match: _MEANINGS[match[0]], text), moved(specials), moved(learned))
