"""Cuts a long document into pieces whose ids add up to those of the whole text.

A piece that is encoded alone gets different ids: many tokenizers mark its start as the start of a word, and a
token may span the cut. So each piece is encoded after its context, which is the text just before it, and the
context's ids are then dropped. A cut is made only where the tokenizer itself shows that no token spans it.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxloader.errors import DataError
from jaxloader.text.encoder import Encoder

PIECE_SIZE = 1 << 16
"""The fewest characters in a piece. A shorter document is never cut."""
LONGEST_PIECE = 1 << 24
"""The most characters that are encoded in one call."""

_CONTEXT = 192  # In characters. It is longer than any token of a real vocabulary.
_SEARCH = 2048  # How many characters are searched for a place to cut.
_WORD_END = re.compile(r"(?<=[^\W\d_]) [^\W\d_]")
_WORD_BOUNDARY = re.compile(r"(?<=\w)\W|(?<=\W)\w")
_ANYWHERE = re.compile(r".", re.DOTALL)

Encode = Callable[[str], Sequence[int]]


class Piece(NamedTuple):
    """A piece of a document. Its `text` begins with the context, unless it is the first piece."""

    text: str
    context_ids: Sequence[int]
    """The first ids of `text`, which belong to the previous piece."""
    last: bool

    @property
    def own_text(self) -> str:
        """The text without the context."""
        return self.text[_CONTEXT:] if self.context_ids else self.text


def pieces_for(encoder: Encoder, blocks: Iterable[str], where: object) -> Iterator[Piece]:
    """Cuts a document into pieces of the size that suits this tokenizer."""
    size = max(PIECE_SIZE, encoder.engine.task_size // 4)
    whole = size if encoder.engine.cuts_exactly else LONGEST_PIECE
    return cut(blocks, lambda text: encoder.engine.encode([text]).ids.tolist(), where, whole=whole, size=size)


def encode_piece(encoder: Encoder, piece: Piece) -> np.ndarray:
    """Returns the ids of a piece, without those of its context. The last piece gets the end id."""
    ids = encoder.encode([piece.text], encoder.eos_id if piece.last else None).ids
    if ids[: len(piece.context_ids)].tolist() != list(piece.context_ids):
        raise DataError(
            f"A long document cannot be encoded in pieces with {encoder.name}: the ids that it gives for "
            f"{piece.text[:60]!r} depend on text much further on, or change from call to call. Split the text into "
            f"documents of at most {PIECE_SIZE:,} characters."
        )
    return ids[len(piece.context_ids) :]


def cut(
    blocks: Iterable[str], encode: Encode, where: object, *, whole: int = 0, size: int = PIECE_SIZE
) -> Iterator[Piece]:
    """Cuts the document whose text is `blocks` into pieces of about `size` characters.

    A document of up to `whole` characters stays in one piece. `where` names the document in errors.
    """
    blocks = iter(blocks)
    text = _extend("", blocks, max(whole, size + 2 * _SEARCH) + 1)
    if len(text) <= max(whole, size + 2 * _SEARCH):
        yield Piece(text, (), True)
        return
    context_ids: Sequence[int] = ()
    start, target = 0, max(size, _CONTEXT)
    while True:
        if len(text) < target + _SEARCH + _CONTEXT:
            text, target, start = text[start:], target - start, 0
            text = _extend(text, blocks, target + _SEARCH + _CONTEXT)
            if len(text) < target + _SEARCH + _CONTEXT:
                yield Piece(text, context_ids, True)
                return
        if found := _find_cut(text, target, encode):
            position, ids = found
            yield Piece(text[start:position], context_ids, False)
            start, target, context_ids = position - _CONTEXT, position + size, ids
        elif target - start < LONGEST_PIECE:
            target += max(_SEARCH, (target - start) // 8)
        else:
            raise DataError(
                f"{where} has a run of over {LONGEST_PIECE:,} characters that cannot be cut anywhere without "
                f"changing its ids. The run includes {text[target - 20 : target]!r}. Remove it, or break it up "
                "with spaces."
            )


def _extend(text: str, blocks: Iterator[str], length: int) -> str:
    """Appends blocks to `text` until it has `length` characters, or they run out."""
    parts, total = [text], len(text)
    while total < length and (block := next(blocks, None)) is not None:
        parts.append(block)
        total += len(block)
    return "".join(filter(None, parts))


def _find_cut(text: str, target: int, encode: Encode) -> tuple[int, Sequence[int]] | None:
    """Returns a position soon after `target` where the text can be cut, and the ids of the context before it."""
    # Inside a word or a run ("aaaa", or digits taken in threes), where tokens end can depend on where the run
    # began, and so on where the context begins. A cut there has to hold for contexts of many lengths.
    many = (0, 1, 2, 3, 5, 11, 23, 47)
    for pattern, tries, shifts in ((_WORD_END, 4, (0, 1)), (_WORD_BOUNDARY, 8, many), (_ANYWHERE, 32, many)):
        for match in itertools.islice(pattern.finditer(text, target, target + _SEARCH), tries):
            if ids := _context_ids(text, match.start(), shifts, encode):
                return match.start(), ids
    return None


def _context_ids(text: str, position: int, shifts: Sequence[int], encode: Encode) -> list[int] | None:
    """Returns the ids of the context before `position`, or None if it is not safe to cut there.

    It is safe if the text that follows leaves those ids alone, and its own ids are the same for each of the
    `shifts` of the context's start.
    """
    context_ids: list[int] = []
    ids_at_cut = None
    for shift in shifts:
        start = position - _CONTEXT + shift
        before = list(encode(text[start:position]))
        across = list(encode(text[start : position + _CONTEXT]))
        if not before or len(across) <= len(before) or across[: len(before)] != before:
            return None
        context_ids, ids_at_cut = context_ids or before, ids_at_cut or across[len(before) - 1 :]
        if across[len(before) - 1 :] != ids_at_cut:
            return None
    return context_ids
