"""`show`, which prints the text of rows and marks which of their tokens are learned."""

import html
import itertools
import math
import os
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxloader.arguments import flag, integer
from jaxloader.batch import IGNORE_INDEX, Batch, Pair, Prompts, is_per_token
from jaxloader.terminal import counted, printable
from jaxloader.text.tokenizer import Tokenizer, encoder_of, load_tokenizer

_GREEN, _DIM, _BOLD, _RESET = "\x1b[32m", "\x1b[2m", "\x1b[1m", "\x1b[0m"
_LEARNED_STYLE = "background:rgba(46,160,67,.28);border-bottom:2px solid #2ea043"
_TEXT_STYLE = (
    "white-space:pre-wrap;overflow-wrap:anywhere;margin:.3em 0;padding:.3em .6em;line-height:1.5;"
    "background:none;color:inherit;border-left:3px solid rgba(128,128,128,.4)"
)
_CONTEXT = 4  # A run is decoded after this many earlier ids, so that it keeps its leading space.

Run = tuple[str, bool]
"""Some text, and whether it is learned."""


class _Row(NamedTuple):
    title: str
    segments: list[list[Run]]
    captions: list[str]
    """The columns of each segment, or ""."""


def show(batch: Any, tokenizer: Any, *, rows: int | None = 8, color: bool | None = None) -> "Shown":
    """Shows the text of a row or a batch, and marks which tokens are learned.

    Learned text is in brackets. It is also green on a terminal, and highlighted in a notebook.

    Args:
        batch: A `Batch`, a `Pair`, `Prompts`, or `(inputs, labels)`. Its columns are shown too.
        tokenizer: Anything that `load_tokenizer` takes.
        rows: The largest number of rows to show, or None for all.
        color: Whether to use color. None uses it on a terminal, unless `NO_COLOR` is set.

    Returns:
        An object whose `str` is the text. The text appears once, whether you print the result, end a notebook cell
        with it, or ignore it.

    >>> show(Batch(np.array([63, 72, 105, 0]), np.array([72, 105, 256, -100])), "bytes")
    row: 3 tokens, 3 learned, then 1 of padding (id 0)
      | ?⟦Hi<|endoftext|>⟧
    ⟦learned⟧ masked
    """
    if isinstance(batch, tuple) and len(batch) == 2 and hasattr(batch[0], "shape"):
        batch = Batch(*batch)
    if not isinstance(batch, Batch | Pair | Prompts):
        raise TypeError(
            f"show takes a Batch, a Pair, Prompts or (inputs, labels), not {type(batch).__name__}. "
            "For a dataset, pass dataset[0]; for a loader, loader.batch(0)."
        )
    shape = np.shape((batch.chosen if isinstance(batch, Pair) else batch).inputs)
    count = math.prod(shape[:-1])
    shown = count if rows is None else min(count, integer("rows", rows, 1))
    names = [f"row {number}" for number in range(shown)] if len(shape) > 1 else ["row"]
    color = None if color is None else flag("color", color)
    return Shown(decoded_rows(batch, load_tokenizer(tokenizer), names), count - shown, color)


class Shown:
    """The result of `show`. If it is discarded before anything has read its text, it prints that text."""

    _seen = True

    def __init__(self, rows: list[_Row], hidden: int, color: bool | None) -> None:
        self._rows, self._color = rows, color
        self._footer = f"... and {counted(hidden, 'more row')}" if hidden else ""
        self._seen = False

    def __str__(self) -> str:
        return self._text(bool(self._color))

    def __repr__(self) -> str:
        has_color = (
            sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        )
        return self._text(has_color if self._color is None else self._color)

    def __contains__(self, text: str) -> bool:
        return text in str(self)

    def __del__(self) -> None:
        # A script may call `show` and ignore the result. Only now is it certain that nothing else will print it.
        if self._seen:
            return
        if "ipykernel" in sys.modules and sys.modules["IPython"].get_ipython() is not None:
            sys.modules["IPython.display"].display(
                {"text/html": self._repr_html_(), "text/plain": str(self)}, raw=True
            )
        else:
            print(repr(self))

    def _text(self, color: bool) -> str:
        def paint(code: str, text: str) -> str:
            return f"{code}{text}{_RESET}" if color and text else text

        self._seen = True
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        left, right = ("⟦", "⟧") if "⟦".encode(encoding, "ignore") else ("{", "}")
        # Brackets in the user's text are escaped, and its lines are indented, so that they cannot be taken for ours.
        escapes = {ord(bracket): f"\\u{ord(bracket):04x}" for bracket in (left, right)}
        lines = []
        for row in self._rows:
            lines.append(paint(_BOLD, row.title))
            for number, segment in enumerate(row.segments):
                name = f"segment {number + 1}" if len(row.segments) > 1 else ""
                heading = ": ".join(filter(None, [name, row.captions[number]]))
                lines += [f"  {heading}"] if heading else []
                parts = []
                for text, learned in segment:
                    text = printable(text).translate(escapes)
                    pieces = (left + text + right if learned else text).split("\n")
                    parts.append("\n  | ".join(paint(_GREEN if learned else _DIM, piece) for piece in pieces))
                lines.append("  | " + "".join(parts))
        legend = f"{paint(_GREEN, f'{left}learned{right}')} {paint(_DIM, 'masked')}"
        text = "\n".join([*lines, *filter(None, [self._footer]), legend])
        return text.encode(encoding, "backslashreplace").decode(encoding)

    def _repr_html_(self) -> str:
        def span(text: str, learned: bool) -> str:
            style, name = (_LEARNED_STYLE, "learned") if learned else ("opacity:.6", "masked")
            text = html.escape(printable(text)).replace("\n", "↵\n" if learned else "\n")
            return f'<span style="{style}" title="{name}">{text}</span>'

        self._seen = True
        # Notebooks read text between dollar signs as mathematics, but not inside <pre>.
        parts = [f"<div>{span('learned', True)} {span('masked', False)}</div>"]
        for row in self._rows:
            parts.append(f'<div style="margin-top:.7em"><b>{html.escape(row.title)}</b></div>')
            for segment, caption in zip(row.segments, row.captions, strict=True):
                parts += [f'<div style="opacity:.6">{html.escape(caption)}</div>'] if caption else []
                parts.append(f'<pre style="{_TEXT_STYLE}">{"".join(itertools.starmap(span, segment))}</pre>')
        return f"<div>{''.join(parts)}{self._footer}</div>"


def decoded_rows(batch: Batch | Pair | Prompts, tokenizer: Tokenizer, names: list[str]) -> list[_Row]:
    """Decodes the first rows of a batch, one for each name. A pair gives two results, one for each side."""
    sides = {" chosen": batch.chosen, " rejected": batch.rejected} if isinstance(batch, Pair) else {"": batch}
    tables = {side: _stack_arrays(rows) for side, rows in sides.items()}
    axes = np.ndim(next(iter(sides.values())).inputs) - 1
    columns = {name: np.asarray(column) for name, column in (batch.columns or {}).items()}
    columns = {name: column.reshape(-1, *column.shape[axes:]) for name, column in columns.items()}
    rows = []
    for number, name in enumerate(names):
        for side, table in tables.items():
            own = {} if side == " rejected" else columns  # A pair's columns lie on its chosen side.
            rows.append(
                _decode_row(
                    name + side, table[number], {k: c[number, None] for k, c in own.items()}, tokenizer
                )
            )
    return rows


def _stack_arrays(batch: Batch | Prompts) -> np.ndarray:
    """Returns `[rows, 3, T]`: the inputs, labels and segment ids. Segment ids are -1 if the batch has none."""
    if not getattr(batch.inputs, "is_fully_addressable", True):
        raise ValueError(
            "This batch is spread over several hosts. Pass loader.host_batch(step) to show instead."
        )
    inputs = np.asarray(batch.inputs)
    if isinstance(batch, Prompts):
        labels, segments = np.full(inputs.shape, IGNORE_INDEX), np.asarray(batch.mask)
    else:
        labels = np.asarray(batch.labels)
        segments = np.full(inputs.shape, -1) if batch.segment_ids is None else np.asarray(batch.segment_ids)
    if inputs.shape != labels.shape or not inputs.ndim or not np.size(inputs, -1):
        raise ValueError(
            f"The inputs and labels must be rows of one shape, not {inputs.shape} and {labels.shape}."
        )
    return np.stack([inputs, labels, segments], axis=-2).reshape(-1, 3, np.size(inputs, -1))


def _decode_row(name: str, table: np.ndarray, columns: dict[str, np.ndarray], tokenizer: Tokenizer) -> _Row:
    """Decodes one row of `_stack_arrays`. Each of `columns` has a first axis of length 1."""
    inputs, labels, segments = table
    per_token = {key: column[0] for key, column in columns.items() if is_per_token(key, column)}
    per_row = {key: column[0] for key, column in columns.items() if key not in per_token}
    if segments[0] < 0:
        length = per_row["length"] if "length" in per_row else _unpadded_length(inputs, labels)
        segments = (np.arange(len(inputs)) < length).astype(int)
    cuts = [0, *(np.flatnonzero(np.diff(segments)) + 1), len(segments)]
    spans = [slice(start, stop) for start, stop in itertools.pairwise(cuts) if segments[start]]
    parts = [list(_runs(inputs[span].tolist(), labels[span].tolist(), tokenizer)) for span in spans]
    captions = [
        _caption({key: _without_repeats(column[span]) for key, column in per_token.items()}) for span in spans
    ]
    tokens = counted(int(np.count_nonzero(segments)), "token")
    title = f"{name}: {tokens}, {np.sum(labels != IGNORE_INDEX):,} learned"
    if len(padding := inputs[segments == 0]):
        where = "after" if spans and spans[0].start else "then"
        title += f", {where} {len(padding):,} of padding (id {padding[0]})"
    return _Row(f"{title}; {_caption(per_row)}" if per_row else title, parts, captions)


def _without_repeats(values: np.ndarray) -> np.ndarray:
    """Removes each token's value that equals the one before. If only one remains, it is returned by itself."""
    differs = (values[1:] != values[:-1]).any(axis=tuple(range(1, values.ndim)))
    values = values[np.append(True, differs)]
    return values[0] if len(values) == 1 else values


def _caption(columns: dict[str, np.ndarray]) -> str:
    shown = {key: np.array2string(np.asarray(value), threshold=6) for key, value in columns.items()}
    return re.sub(r"\n\s*", " ", printable(", ".join(f"{key}={text}" for key, text in shown.items())))


def _unpadded_length(inputs: np.ndarray, labels: np.ndarray) -> int:
    """Guesses where the padding of an unpacked row starts: at the final run of one id that is not learned."""
    real = np.flatnonzero((labels != IGNORE_INDEX) | (inputs != inputs[-1]))
    length = int(real[-1]) + 1 if len(real) else 0
    # A run of only one id is taken for text, unless the label before it shows that another id came next.
    if length == len(inputs) - 1 and labels[length - 1] in (IGNORE_INDEX, inputs[-1]):
        return len(inputs)
    return length


def _runs(inputs: list[int], labels: list[int], tokenizer: Tokenizer) -> Iterator[Run]:
    """Yields the text of each run of learned or masked tokens.

    A token is learned if it is the label of the position before it. The last label is shown too.
    """
    tokens = [(inputs[0], False)]
    for following, label in zip([*inputs[1:], None], labels, strict=True):
        if label != IGNORE_INDEX:
            tokens.append((label, True))
        if following is not None and following != label:
            tokens.append((following, False))
    earlier: list[int] = []
    carried: list[int] = []
    groups = [(learned, [i for i, _ in run]) for learned, run in itertools.groupby(tokens, lambda t: t[1])]
    for number, (learned, ids) in enumerate(groups):
        ids, carried = carried + ids, []
        # The bytes of one character may lie on both sides of a boundary. It goes with the later side.
        if number + 1 < len(groups) and _decode(ids[-_CONTEXT:], tokenizer).endswith("\ufffd"):
            after = groups[number + 1][1][:_CONTEXT]
            for cut in range(len(ids) - 1, max(-1, len(ids) - _CONTEXT), -1):
                if not _decode(ids[cut:] + after, tokenizer).startswith("\ufffd"):
                    ids, carried = ids[:cut], ids[cut:]
                    break
        before, whole = _decode(earlier, tokenizer), _decode(earlier + ids, tokenizer)
        yield whole[len(before) :] if whole.startswith(before) else _decode(ids, tokenizer), learned
        earlier = (earlier + ids)[-_CONTEXT:]


def _decode(ids: list[int], tokenizer: Tokenizer) -> str:
    """Like `tokenizer.decode`, but an id that it cannot decode is shown as its number."""
    readable, limit = encoder_of(tokenizer).decodes, tokenizer.vocab_size or 2**31
    return "".join(
        tokenizer.decode(list(run)) if known else "".join(f"<{i}>" for i in run)
        for known, run in itertools.groupby(ids, lambda i: readable and 0 <= i < limit)
    )
