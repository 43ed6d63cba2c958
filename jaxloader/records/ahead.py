"""Reads ahead in an iterator, in order and by a limited number of items."""

import collections
from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def ahead(items: Iterable[Item], count: int) -> Iterator[Item]:
    """Yields each item after taking `count` more. If taking an item starts a task, those tasks run concurrently."""
    drawn: collections.deque[Item] = collections.deque()
    for item in items:
        drawn.append(item)
        if len(drawn) > count:
            yield drawn.popleft()
    yield from drawn
