"""Validation and conversion of arguments, so that a bad argument fails when the object is built."""

import operator
import sys
from collections.abc import Collection
from typing import Any

import numpy as np

INT32_MAX = 2**31 - 1
IGNORE_INDEX = -100
"""The label of a position that is left out of the loss. It is defined here so that the commands need not import JAX."""


def integer(name: str, value: Any, minimum: int = 0, maximum: int | None = None) -> int:
    """Returns `value` as a Python int within the inclusive bounds. Booleans and floats are rejected."""
    try:
        if isinstance(value, bool | np.bool_):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r:.60} ({type(value).__name__})") from None
    if number < minimum or (maximum is not None and number > maximum):
        bounds = f"at least {minimum:,}" if maximum is None else f"from {minimum:,} to {maximum:,}"
        raise ValueError(f"{name} must be {bounds}, not {number}")
    return number


def flag(name: str, value: object) -> bool:
    """Returns `value` as a bool. Strings are rejected, since "false" would count as true."""
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r:.60}")
    return bool(value)


def choice(name: str, value: object, options: Collection[str]) -> str:
    """Returns `value`, after checking that it is one of `options`."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r:.60}")
    return value


def seed_value(value: object) -> int:
    """Returns `value` as a seed, which is an unsigned 32-bit integer."""
    return integer("seed", value, 0, 2**32 - 1)


def position(index: Any, length: int) -> int:
    """Checks an index into a sequence of `length` items, and resolves a negative one from the end."""
    number = operator.index(index)
    if not -length <= number < length:
        raise IndexError(f"index {number} is out of range for a length of {length}")
    return number % length


def as_numpy(value: Any) -> np.ndarray:
    """Converts any library's array to NumPy. A PyTorch tensor may need gradients, be on a GPU, or hold bfloat16."""
    torch = sys.modules.get("torch")
    if not (torch and isinstance(value, torch.Tensor)):
        return np.asarray(value)
    if value.dtype == torch.bfloat16:
        import jax  # Only here, since the commands and their worker processes do without it.

        return value.view(torch.int16).numpy(force=True).view(jax.dtypes.bfloat16)
    return value.numpy(force=True)


def first_outside(ids: np.ndarray, limit: int = INT32_MAX + 1) -> int | None:
    """Returns the flat index of the first id that is negative or at least `limit`, or None if all are in range."""
    if ids.dtype.kind == "i":  # Viewed as unsigned, a negative id is huge, so one pass finds both kinds.
        ids, limit = ids.view(ids.dtype.str.replace("i", "u")), min(limit, np.iinfo(ids.dtype).max + 1)
    if ids.dtype.kind == "u" and (limit > np.iinfo(ids.dtype).max or ids.max(initial=0) < limit):
        return None
    outside = (ids < 0) | (ids >= limit)
    return int(outside.argmax()) if outside.any() else None
