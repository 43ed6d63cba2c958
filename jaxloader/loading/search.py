"""Finds the steps and rows of a run that hold a text.

Each source's tokens are scanned once, in chunks. An occurrence is then mapped to the dataset rows that hold it, and
each of those to its steps by inverting the order. So the cost does not depend on the number of steps.
"""

from __future__ import annotations

import functools
import itertools
import re
import string
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxloader.arguments import first_outside, integer
from jaxloader.corpus.ragged import ranges
from jaxloader.corpus.store import Store
from jaxloader.datasets.base import Source
from jaxloader.datasets.examples import Examples
from jaxloader.datasets.packing import PackedRows
from jaxloader.datasets.tokenizer_mismatch import other_vocabulary
from jaxloader.datasets.tokens import WindowSource
from jaxloader.sampling.keys import halves
from jaxloader.sampling.plan import Plan
from jaxloader.sampling.samplers import order_of
from jaxloader.terminal import counted, progress, table, warn
from jaxloader.text.tokenizer import Tokenizer, encoder_of, load_tokenizer

_CHUNK = 1 << 20
_REMOTE_CHUNK = 1 << 24
_SAMPLE_STRIDE = 257
_MAX_TOKENS_COUNTED = 32
_MAX_LINES_SHOWN = 50

_ANCHOR_WORDS = 8
_SUFFIX_CHARACTERS = 32
_CHARACTER_TOKENS = 4  # A character takes at most this many tokens: one for each byte of UTF-8.
_PUNCTUATION = string.punctuation + "\u201c\u201d\u2018\u2019\u00ab\u00bf\u2013\u2014\u2026\u3001\u3002\uff0c"
# A tokenizer may join the first and the last word of a text with what stands beside them.
_BEFORE = ("", "a ", "a\n", "a\t", "a\xa0", *(space + mark for mark in _PUNCTUATION for space in ("a", "a ")))
_CONTRACTIONS = [mark + end for mark in "'\u2019" for end in ("s", "t", "d", "m", "re", "ve", "ll")]
_AFTER = ("", " a", "\n", "\n\n", "\r\n", "\t", *_PUNCTUATION, *_CONTRACTIONS)


@dataclass(frozen=True)
class Match:
    """One occurrence of a text in a batch."""

    step: int
    row: int
    source: str
    index: int
    """The row's index in its source."""
    position: int
    """The position in the row's inputs of the token where the text starts."""
    side: str | None = None
    """For a preference pair, "chosen" or "rejected"."""


class Matches(tuple[Match, ...]):
    """The result of `DataLoader.search`: each `Match`, in the order of the run. It prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "No matches."
        header = ["step", "row", "source", "index", "position"] + ["side"] * any(match.side for match in self)
        lines = [header, *(astuple(match)[: len(header)] for match in self[:_MAX_LINES_SHOWN])]
        hidden = len(self) - _MAX_LINES_SHOWN
        return table(lines) + (f"\n... and {counted(hidden, 'more row')}" if hidden > 0 else "")


def search(
    plan: Plan, sources: Mapping[str, Source], text: str | Iterable[int], tokenizer: object, steps: int | None
) -> Matches:
    """Implements `DataLoader.search`. The plan must have one of our orders, and not the random one."""
    if steps is None and plan.epochs is None:
        raise TypeError("This loader is endless, so search() needs steps=, the number of steps to search.")
    drawn, skipped = plan.used(plan.steps if steps is None else integer("steps", steps))
    scans = {name: _scans_of(source) for name, source in sources.items() if drawn[name]}
    if isinstance(text, str):
        query = _Text(text, _checked_tokenizer(tokenizer, {name: sources[name] for name in scans})).query()
    else:
        query = _ids_query(text)
    total = sum(stop - start for scan in itertools.chain(*scans.values()) for start, stop in scan.chunks)
    matches = []
    with progress("Searching", total, "tokens") as bar:
        for name in scans:
            for scan in scans[name]:
                for indices, positions in scan.rows_at(_find_offsets(scan, query, bar.update)):
                    matches += [
                        Match(step, row, name, int(indices[at]), int(positions[at]), scan.side)
                        for at, step, row in _draws_of(plan, name, indices, drawn[name] + skipped[name])
                    ]
    return Matches(sorted(matches, key=lambda match: (match.step, match.row, match.side, match.position)))


# From a text to sequences of ids


class _Query(NamedTuple):
    """What to scan for."""

    anchors: list[list[int]]
    """Every occurrence holds one of these sequences of ids."""
    length: int
    """The most tokens that an occurrence and the characters beside it may take."""
    text: _Text | None = None
    """Without it, each anchor is an occurrence."""


def _checked_tokenizer(spec: object, sources: Mapping[str, Source]) -> Tokenizer:
    """Loads the user's tokenizer. Warns if another made the data, since no match would then pass for an answer."""
    if spec is None:
        raise TypeError(
            "To search for a text, pass the tokenizer that made the data: search(text, tokenizer). Or pass a list "
            "of ids."
        )
    tokenizer = load_tokenizer(spec)
    for name, source in sources.items():
        if other := other_vocabulary(source, encoder_of(tokenizer)):
            warn(
                f"Source {name!r} was made with the tokenizer {other!r}, whose vocabulary differs from the one that "
                "search() was given, so matches may be missed. Pass the tokenizer that made the data."
            )
    return tokenizer


def _ids_query(text: Iterable[int]) -> _Query:
    ids = np.asarray(list(text) if isinstance(text, Iterator) else text)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise TypeError(f"search() takes one text or one flat list of ids, not {text!r:.60}")
    if not ids.size or first_outside(ids) is not None:
        raise ValueError(
            f"search() needs at least one id, and ids must be from 0 to 2**31 - 1, not {text!r:.60}"
        )
    return _Query([ids.tolist()], len(ids))


class _Text:
    """A text to find, however its first and last tokens are merged with their neighbours.

    The scan looks for its first few words in each way that they can be encoded. Decoding the tokens around
    each candidate then shows whether the whole text is there.
    """

    def __init__(self, text: str, tokenizer: Tokenizer) -> None:
        self._given, self._tokenizer = text.strip(), tokenizer
        self._decoded = self._round_trip(self._given)
        if not self._decoded:
            raise ValueError(
                f"There is nothing to search for: the text {text!r:.60} has no tokens but white space."
            )
        # Punctuation merges with other punctuation in too many ways to list, so anchors leave it off their ends.
        letters = [at for at, char in enumerate(self._given) if _is_letter(char)]
        start = letters[0] if letters else 0
        stop = start + len("".join(re.findall(r"\s*\S+", self._given[start:])[:_ANCHOR_WORDS]))
        stop = max((at + 1 for at in letters if at < stop), default=stop)
        self._prefix, self._words, self._suffix = (
            self._given[:start],
            self._given[start:stop],
            self._given[stop:],
        )
        self._tokens_before_anchor = len(self._prefix.encode(errors="replace"))

    def query(self) -> _Query:
        # Most neighbours change no token. One of each kind is enough to combine with those on the other side.
        befores = self._anchors([(before, "") for before in (*_BEFORE, self._prefix)]).values()
        afters = self._anchors(
            [("", after) for after in (*_AFTER, self._suffix[:_SUFFIX_CHARACTERS])]
        ).values()
        anchors = self._anchors([(before, after) for before, _ in befores for _, after in afters])
        length = (
            len(self._tokenizer.encode(self._given)) + max(map(len, anchors)) + self._tokens_before_anchor
        )
        return _Query(sorted(map(list, anchors)), length + 4 * _CHARACTER_TOKENS, self)

    def _anchors(self, neighbours: list[tuple[str, str]]) -> dict[tuple[int, ...], tuple[str, str]]:
        """Encodes the first words between each pair of texts. Returns each distinct result, with one such pair."""
        words = self._round_trip(self._words)
        encoded = self._tokenizer.encode_batch([before + self._words + after for before, after in neighbours])
        anchors = (self._trimmed(ids, words) for ids in encoded)
        return {anchor: pair for anchor, pair in zip(anchors, neighbours, strict=True) if anchor}

    def start_in(self, ids: list[int], anchor: int) -> int | None:
        """Returns the token where the text starts, if it is there as whole words around the anchor at `anchor`."""
        decode = self._tokenizer.decode
        later = decode(ids[anchor + 1 :])
        for start in range(anchor, max(-1, anchor - self._tokens_before_anchor - 1), -1):
            here = decode(ids[start:])
            at = here.find(self._decoded)
            if at >= 0 and not later.endswith(here[at:]):
                before = decode(ids[max(0, start - _CHARACTER_TOKENS) :])[: at - len(here)]
                after = here[at + len(self._decoded) :]
                edges = (before[-1:], self._decoded[0]), (self._decoded[-1], after[:1])
                return None if any(_in_one_word(*edge) for edge in edges) else start
            later = here
        return None

    def _round_trip(self, text: str) -> str:
        """Returns `text` as the tokenizer normalizes it."""
        return self._tokenizer.decode(self._tokenizer.encode(text)).strip()

    def _trimmed(self, ids: list[int], words: str) -> tuple[int, ...]:
        """Returns the shortest run of `ids` that holds `words`, or nothing if they are not there."""
        decode = self._tokenizer.decode
        if words not in decode(ids):
            return ()
        while len(ids) > 1 and words in decode(ids[1:]):
            ids = ids[1:]
        while len(ids) > 1 and words in decode(ids[:-1]):
            ids = ids[:-1]
        return tuple(ids)


def _is_letter(char: str) -> bool:
    """Returns whether this is a letter, a digit or an accent."""
    return unicodedata.category(char)[0] in "LMN"


def _in_one_word(first: str, second: str) -> bool:
    """Returns whether two neighbouring characters belong to one word. Wide scripts put no spaces between words."""
    return all(
        char and _is_letter(char) and unicodedata.east_asian_width(char) != "W" for char in (first, second)
    )


# From sequences of ids to offsets in the data


class _Scan(NamedTuple):
    """The tokens to read for a source, or for one side of its pairs."""

    store: Store
    chunks: Sequence[tuple[int, int]]
    rows_at: Callable[[np.ndarray], Iterator[tuple[np.ndarray, np.ndarray]]]
    """Maps offsets in `store` to batches of the rows whose inputs hold them, and their positions there."""
    whole_documents: bool = False
    """Whether each row's tokens go on only within their document, so that ids never match across two."""
    spare_ids: int = 0
    """How many ids at the end of each document are no part of it."""
    side: str | None = None


def _find_offsets(scan: _Scan, query: _Query, advance: Callable[[int], Any]) -> np.ndarray:
    """Returns the offsets in the scan's store where the query starts."""
    store, found = scan.store, [np.empty(0, np.int64)]
    for start, stop in scan.chunks:
        first = max(0, start - _CHARACTER_TOKENS)
        ids = store.read(first, min(stop + query.length, store.length))
        offsets = np.unique(np.concatenate(list(_find_anchors(ids, query.anchors))))
        if len(offsets) and (query.text or scan.whole_documents):
            begins, ends = _document_bounds(store, offsets + first)
            begins, ends = np.maximum(begins - first, 0), ends - first - scan.spare_ids
            if query.text:
                offsets = _confirmed(query.text, query.length, ids, offsets, begins, ends)
            else:
                offsets = offsets[offsets + query.length <= ends]
        offsets += first
        found.append(offsets[(start <= offsets) & (offsets < stop)])
        advance(stop - start)
    return np.concatenate(found)


def _find_anchors(ids: np.ndarray, anchors: list[list[int]]) -> Iterator[np.ndarray]:
    """Yields the offsets of each anchor in `ids`. One pass over `ids` serves all anchors that share a token."""
    shared, sample = set(anchors[0]).intersection(*anchors), ids[::_SAMPLE_STRIDE]
    frequency = functools.cache(lambda token: np.count_nonzero(sample == token))
    occurrences = functools.cache(lambda token: np.flatnonzero(ids == token))
    for anchor in anchors:
        # High ids tend to be the rare ones, so only those of a long list are counted.
        rarest = min(sorted(shared or anchor)[-_MAX_TOKENS_COUNTED:], key=frequency)
        offsets = occurrences(rarest) - anchor.index(rarest)
        offsets = offsets[(offsets >= 0) & (offsets <= len(ids) - len(anchor))]
        for at, token in enumerate(anchor):
            if not len(offsets):
                break
            offsets = offsets[ids[offsets + at] == token]
        yield offsets


def _document_bounds(store: Store, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns where the document of each of these sorted offsets begins and ends."""
    if not store.has_ends:
        return np.zeros_like(offsets), np.full_like(offsets, store.length)
    first, last = store.documents_at(offsets[[0, -1]]).tolist()
    bounds = np.append(np.int64(0), store.read_ends(max(0, first - 1), last + 1))
    following = bounds.searchsorted(offsets, "right")
    return bounds[following - 1], bounds[following]


def _confirmed(
    text: _Text, length: int, ids: np.ndarray, anchors: np.ndarray, begins: np.ndarray, ends: np.ndarray
) -> np.ndarray:
    """Returns where the text starts, for those of the anchors that are part of it."""
    starts = set()
    for anchor, begin, end in zip(anchors.tolist(), begins.tolist(), ends.tolist(), strict=True):
        begin = max(begin, anchor - length)
        start = text.start_in(ids[begin : min(end, anchor + length)].tolist(), anchor - begin)
        if start is not None:
            starts.add(begin + start)
    return np.array(sorted(starts), np.int64)


# From offsets to the rows of a dataset, and on to steps


def _scans_of(source: Source) -> list[_Scan]:
    if isinstance(source, WindowSource):
        return [_window_scan(source)]
    if isinstance(source, Examples | PackedRows):
        source.examples.verify()
        return [_example_scan(source, side) for side in range(len(source.examples.sides))]
    raise TypeError(
        "search() reads the tokens of jaxloader's datasets, but this loader has a dataset of your own. Wrap its "
        "tokens in a TokenDataset or an ExampleDataset."
    )


def _chunks(store: Store) -> list[tuple[int, int]]:
    size = _REMOTE_CHUNK if store.remote else _CHUNK
    return [(start, min(start + size, store.length)) for start in range(0, store.length, size)]


def _window_scan(source: WindowSource) -> _Scan:
    store, context_len, stride = source.store, source.spec.context_len, source.spec.stride

    def rows_at(offsets: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        offsets = offsets[offsets < store.length - 1]  # The last token is never an input.
        # With a short stride, many rows hold each offset.
        size = max(1, _CHUNK * stride // (context_len + stride))
        for part in (offsets[at : at + size] for at in range(0, len(offsets), size)):
            firsts = np.maximum((part - context_len) // stride + 1, 0)
            counts = np.maximum(np.minimum(part // stride + 1, len(source)) - firsts, 0)
            indices = ranges(firsts, counts)
            yield indices, part.repeat(counts) - indices * stride

    return _Scan(store, _chunks(store), rows_at)


def _example_scan(source: Examples | PackedRows, side_number: int) -> _Scan:
    """Scans the files under the examples, where a text goes on past the end of a row that cuts it."""
    examples = source.examples
    side, context_len = examples.sides[side_number], examples.context_len
    is_prompts = examples.kind == "prompts"
    order = side.starts.argsort(kind="stable")
    starts = side.starts[order]

    def near(first: Any, last: Any) -> tuple[np.ndarray, np.ndarray]:
        """The range of `starts` whose examples may have inputs from offset `first` to `last`."""
        return starts.searchsorted(first - context_len, "right"), starts.searchsorted(last, "right")

    def rows_at(offsets: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        low, high = near(offsets, offsets)
        members = order[ranges(low, high - low)]
        positions, inputs = offsets.repeat(high - low) - side.starts[members], side.lengths(members) - 1
        members, positions, inputs = (array[positions < inputs] for array in (members, positions, inputs))
        if isinstance(source, PackedRows):
            rows, first_positions = source.locate(members, side_number)
            yield rows, first_positions + positions
        else:  # Prompts are padded on the left.
            yield members, positions + (context_len - inputs) * is_prompts

    store = Store(side.files)
    chunks = [(start, stop) for start, stop in _chunks(store) if np.less(*near(start, stop - 1))]
    name = ("chosen", "rejected")[side_number] if len(examples.sides) > 1 else None
    return _Scan(store, chunks, rows_at, whole_documents=True, spare_ids=int(is_prompts), side=name)


def _draws_of(plan: Plan, name: str, indices: np.ndarray, count: int) -> Iterator[tuple[int, int, int]]:
    """Yields `(i, step, row)` for each time that `indices[i]` is among the first `count` rows of a source."""
    n, seed, order = plan.sizes[name], plan.seeds[plan.names.index(name)], order_of(plan.sampler)
    assert order is not None
    pairs = len(indices) * -(-count // n)
    for first in range(0, pairs, _CHUNK):
        epochs, which = np.divmod(np.arange(first, min(first + _CHUNK, pairs)), len(indices))
        ranks = epochs * n + order.offset(indices[which], n, seed, halves(epochs + plan.first_epoch))
        for at, rank in zip(which[ranks < count].tolist(), ranks[ranks < count].tolist(), strict=True):
            if place := plan.locate(name, plan.first_epoch * n + rank):
                yield at, *place
