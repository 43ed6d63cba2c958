"""The size of a record, which is counted from its values. docs/reference/streams.md specifies it."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

VALUE_BYTES = 8
"""What every value counts towards the size of a chunk, in addition to its text or bytes."""

_NUMBERS = {int, float, bool, type(None)}


def record_sizes(records: Sequence[Any]) -> Iterable[int]:
    """Returns the `value_size` of each record. It works a field at a time, which is several times as fast."""
    if set(map(type, records)) != {dict} or set(map(len, records)) != {len(keys := set().union(*records))}:
        return map(value_size, records)
    sizes: list[Iterable[int]] = [itertools.repeat(VALUE_BYTES * (1 + len(keys)), len(records))]
    for key in keys:
        values = list(map(operator.itemgetter(key), records))
        if (types := set(map(type, values))) == {str}:
            sizes.append(map(len, values if all(map(str.isascii, values)) else map(str.encode, values)))
        elif not types <= _NUMBERS:
            sizes.append([value_size(value) - VALUE_BYTES for value in values])
    return map(sum, zip(*sizes, strict=True))


def value_size(value: object) -> int:
    """What a value counts towards the size of a chunk.

    >>> value_size({"text": "naïve", "ids": [1, 2]})
    46
    """
    if isinstance(value, str | bytes):
        return VALUE_BYTES + len(value.encode() if isinstance(value, str) else value)
    if not isinstance(value, dict | list | tuple):
        return VALUE_BYTES
    items = value.values() if isinstance(value, dict) else value
    if _NUMBERS.issuperset(map(type, items)):
        return VALUE_BYTES * (1 + len(items))
    return VALUE_BYTES + sum(map(value_size, items))
