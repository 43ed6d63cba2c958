"""What the library prints: escaped text, tables, warnings and progress bars."""

import contextlib
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

# Control characters other than newline and tab, bidirectional overrides, and surrogates, which cannot be printed.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_recorded: ContextVar[list[str]] = ContextVar("recorded")
_quiet = ContextVar("quiet", default=False)


def printable(text: str) -> str:
    r"""Escapes the characters in `text` that a terminal would interpret instead of printing.

    >>> print(printable("red\x1b[31m"))
    red\x1b[31m
    """
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def counted(count: int, noun: str) -> str:
    """Formats a count with its noun, such as "1 row" or "2,048 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def table(lines: Sequence[Sequence[object]]) -> str:
    """Formats rows of cells as aligned columns, with control characters escaped."""
    cells = [[printable(str(cell)).replace("\n", "\\n") for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


@contextlib.contextmanager
def recorded_warnings(quiet: bool = False) -> Iterator[list[str]]:
    """Collects the messages that `warn` is given on this thread, whatever the user's warning filters are.

    With `quiet`, the warnings are only collected, and progress bars are hidden. Unlike `warnings.catch_warnings`,
    this is thread-safe.
    """
    messages: list[str] = []
    outer = _recorded.get([])
    recording, quieting = _recorded.set(messages), _quiet.set(quiet or _quiet.get())
    try:
        yield messages
    finally:
        _recorded.reset(recording)
        _quiet.reset(quieting)
        if not quiet:
            outer.extend(messages)


def warn(message: str) -> None:
    """Issues a `UserWarning` that points at the user's line that called into the package."""
    _recorded.get([]).append(message)
    if _quiet.get():
        return
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "jaxloader":
        level, frame = level + 1, frame.f_back
    warnings.warn(printable(message), stacklevel=level)


def progress(description: str, total: float | None, unit: str) -> Any:
    """Returns a tqdm progress bar on stderr. It appears only if the work takes more than two seconds."""
    from tqdm import tqdm

    interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=True,
        delay=2,
        mininterval=0.2 if interactive else 10,  # A log file keeps every update, so update it rarely.
        disable=_quiet.get(),
    )
