"""Encodes texts that contain special tokens, and works out which ids are learned.

Like the tokenizer libraries, it encodes the parts between special tokens separately. The tokenizer never sees a
special token, so one that was typed in a record stays text. All the texts are processed at once, end to end.
"""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxloader.corpus.ragged import bounds_of
from jaxloader.text.engines.base import Encoded, Engine, Marked, Range, joined

_WHITE = re.compile(r"[^\S\x1c-\x1f]")  # Unicode's white space, which is a little less than Python's.


class Sequences(NamedTuple):
    """Several sequences stored end to end, not yet shifted into inputs and labels."""

    ids: np.ndarray
    learned: np.ndarray
    """Whether each id is learned. Tokenized records may have wider numbers here: see `tokenized.encode_labels`."""
    lengths: np.ndarray


def encode_marked(engine: Engine, items: Sequence[Marked], is_continuation: np.ndarray) -> Sequences:
    """Encodes `items`. An id is learned if it overlaps a learned character.

    `is_continuation` says which texts follow other text, and so must get no space before their first word.
    """
    text = "".join([item.text for item in items])
    bounds = bounds_of([len(item.text) for item in items])
    learned = _absolute_ranges([item.learned for item in items], bounds)
    spans = _absolute_ranges([item.specials for item in items], bounds)
    spellings = [text[start:stop] for start, stop in spans.tolist()]
    continuations = bounds[:-1][is_continuation & (np.diff(bounds) > 0)]
    if engine.surroundings:
        spans = _absolute_ranges([_with_white_space(engine, item) for item in items], bounds)
        continues = [
            token in engine.surroundings and engine.surroundings[token].continued for token in spellings
        ]
        continuations = np.append(continuations, np.setdiff1d(spans[np.array(continues, bool), 1], bounds))

    edges = learned.ravel()
    in_special = spans.ravel().searchsorted(edges, "right") % 2 == 1
    # A tokenizer that reports no character offsets must also be cut wherever learning starts or stops.
    mask_cuts = edges[:0] if engine.locates else edges[~in_special]
    cuts = np.unique(np.concatenate([bounds, spans.ravel(), mask_cuts]))
    parts = np.array([text[start:stop] for start, stop in itertools.pairwise(cuts.tolist())], object)
    special = np.zeros(len(parts), bool)
    special[cuts.searchsorted(spans[:, 0])] = True
    continued = np.isin(cuts[:-1], continuations)

    special_ids = np.array([engine.specials[token] for token in spellings], np.int32)
    plain = _encode_parts(engine, parts[~special].tolist(), continued[~special])
    encoded = joined([plain, Encoded(special_ids, np.ones(len(spans), np.int64))])
    encoded = encoded.take(np.argsort(np.argsort(special, kind="stable")))
    firsts = bounds_of(encoded.lengths)

    # For each edge of a learned range: how many tokens end by there, and how many start before it.
    part = cuts.searchsorted(edges, "right") - 1
    places = edges - cuts[part]
    ended, started = firsts[part], firsts[part] + (in_special & (places > 0))
    inside = np.flatnonzero(~in_special & (places > 0))
    for goes_on in np.unique(continued[part[inside]]):
        which = inside[continued[part[inside]] == goes_on]
        counts = (engine.continuation if goes_on else engine).locate(
            parts[part[which]].tolist(), encoded.take(part[which]), places[which].tolist()
        )
        ended[which] += counts[0]
        started[which] += counts[1]

    mask = np.zeros(len(encoded.ids), bool)
    for first, stop in zip(ended[0::2].tolist(), started[1::2].tolist(), strict=True):
        mask[first:stop] = True
    return Sequences(encoded.ids, mask, np.diff(firsts[cuts.searchsorted(bounds)]))


def _encode_parts(engine: Engine, texts: Sequence[str], continued: np.ndarray) -> Encoded:
    """Encodes texts, some of which are continuations. A text that repeats, such as a role, is encoded once."""
    keys = list(zip(continued.tolist(), texts, strict=True))
    distinct = sorted(dict.fromkeys(keys), key=lambda key: key[0])
    groups = [engine.encode([text for goes_on, text in distinct if not goes_on])]
    if continued.any():
        groups.append(engine.continuation.encode([text for goes_on, text in distinct if goes_on]))
    numbers = {key: number for number, key in enumerate(distinct)}
    return joined(groups).take(np.array([numbers[key] for key in keys], np.int64))


def _absolute_ranges(ranges: list[list[Range]], bounds: np.ndarray) -> np.ndarray:
    """Converts the ranges of each text to positions in the joined text, as an array of shape [n, 2]."""
    flat = itertools.chain.from_iterable(itertools.chain.from_iterable(ranges))
    shifts = np.repeat(bounds[:-1], [len(part) for part in ranges])
    return np.fromiter(flat, np.int64).reshape(-1, 2) + shifts[:, None]


def _with_white_space(engine: Engine, item: Marked) -> list[Range]:
    """Returns the ranges of the special tokens, extended over the white space that each one absorbs."""
    text, ranges, taken = item.text, [], 0
    for start, stop in item.specials:
        left, right, _ = engine.surroundings.get(text[start:stop], (0, 0, False))
        lowest, highest = max(taken, start - left), min(len(text), stop + right)
        while start > lowest and _WHITE.match(text, start - 1):
            start -= 1
        while stop < highest and _WHITE.match(text, stop):
            stop += 1
        ranges.append((start, stop))
        taken = stop
    return ranges
