"""The recipe for records that already hold token ids."""

import contextlib
import itertools
import struct
from array import array as typed_array
from typing import Any, NamedTuple

import numpy as np

from jaxloader.arguments import IGNORE_INDEX, INT32_MAX, first_outside
from jaxloader.errors import DataError
from jaxloader.records import parse_nested
from jaxloader.terminal import counted
from jaxloader.text.fields import Fields, Record
from jaxloader.text.marked import Sequences
from jaxloader.text.recipe import Recipe
from jaxloader.text.schemas import MASKS, PROMPT_ENDS

_SHIFTED = (
    "The labels of {records} are the next ids, so they seem to be shifted already, and are now shifted twice. "
    "Store each label at the position of its own id."
)
_UNRELATED = (
    "The labels of {records} are not their input ids, as in data for an encoder-decoder model such as T5. They are "
    "learned as next-token labels of those inputs. For a causal model, append the target to 'input_ids' and set the "
    "labels before it to -100. For an encoder-decoder model, pass the records to DataLoader directly."
)
_PROMPT_LEARNED = (
    "In {records} a field says where the prompt ends, but there is no mask, so the prompts are learned. Add a "
    "'loss_mask' that is 0 on the prompt."
)
_WEIGHTED = (
    "The masks of {records} hold numbers above 1, which count as 1: a token is learned whole or not at all. Store "
    "0s and 1s, and put weights into a field of their own, for keep=."
)
_ALLOWED_NEGATIVE = {"labels": IGNORE_INDEX, "position_ids": -1}
"""The one negative number that a field may hold. The usual formula gives left padding the position -1."""
_BOUNDARY_LISTS = ("seq_lengths", "cu_seqlens")
_MASKS = frozenset(MASKS)
_WITHOUT_BOUNDARIES = _MASKS | {"input_ids", "labels"}
_IGNORED = np.array(IGNORE_INDEX, np.int32)


class Example(NamedTuple):
    """One example of a record, with unshifted ids and labels as contiguous, little-endian `int32` arrays."""

    ids: np.ndarray
    labels: np.ndarray
    positions: np.ndarray | None = None
    """Where each id lies in the record, or None if the example is the whole record."""
    record_length: int = 0
    """With `positions`: how many ids the record has, including padding."""

    def own_values(self, by_label: np.ndarray) -> np.ndarray:
        """Returns this example's part of an array that has an entry for each label of the record, or is empty."""
        return by_label if self.positions is None or not len(by_label) else by_label[self.positions[1:] - 1]


def learned_labels(examples: list[Example]) -> np.ndarray:
    """Returns, for each id but the first of the record that gave these examples, whether it is learned."""
    if examples[0].positions is None:
        return examples[0].labels[1:] >= 0
    learned = np.zeros(examples[0].record_length, bool)
    for _, labels, positions, _ in examples:
        learned[positions[1:]] = labels[1:] >= 0  # type: ignore[index]
    return learned[1:]


class TokenizedRecipe(Recipe[Example]):
    """Reads `input_ids`, and the labels, masks and boundaries beside them."""

    def __init__(self, fields: Fields) -> None:
        self.fields = fields

    def read(self, record: Record) -> tuple[list[Example], bytes]:
        examples = _read_examples(record)
        parts: list[Any] = []
        for ids, labels, _, _ in examples:
            parts += [len(ids).to_bytes(4, "little"), ids, labels]
        return examples, b"".join(parts)

    def encode(self, items: list[Example]) -> list[Sequences]:
        ids = np.concatenate([item.ids for item in items])
        labels = np.concatenate([item.labels for item in items])
        return [Sequences(ids, encode_labels(ids, labels), np.array([len(item.ids) for item in items]))]

    def encode_prompts(self, items: list[Example]) -> list[np.ndarray]:
        # The first id is never a label, so it is always part of the prompt.
        return [item.ids[: max(1, np.append(item.labels >= 0, True).argmax())] for item in items]


def encode_labels(ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Stores labels in a mask, as 0 for a label that is not learned and otherwise `1 + (label ^ id)`.

    Unless some label differs from its id, that is the usual mask of 0s and 1s.
    """
    learned = labels >= 0
    if (learned == (labels == ids)).all():
        return learned
    return ((labels ^ ids).astype(np.uint32) + 1) * learned


def decode_labels(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Undoes `encode_labels`. The result means nothing where `mask` is 0."""
    return ids.astype(np.int32) ^ (mask - 1).astype(np.int32)


def _read_examples(record: Record) -> list[Example]:
    arrays = {name: _read_integers(record, name) for name in record.names()}
    if (ids := arrays.get("input_ids")) is None:
        raise record.incomplete("input_ids")
    for name, array in arrays.items():
        if len(array) != len(ids) and name not in _BOUNDARY_LISTS:
            raise DataError(
                f"{record.place}: the field {record.keys_of(name)[0]!r} has {counted(len(array), 'item')}, but "
                f"'input_ids' has {len(ids):,}. They must match one for one, unshifted."
            )
    labels = arrays.get("labels", ids)
    if labels is not ids and (note := _label_mistake(ids, labels)):
        record.note(note)
    for name in _MASKS.intersection(arrays):
        labels = np.where(arrays[name], labels, _IGNORED)
        if arrays[name].dtype != bool and arrays[name].max(initial=0) > 1:
            record.note(_WEIGHTED)
    if labels is ids and not record.raw.keys().isdisjoint(PROMPT_ENDS):
        record.note(_PROMPT_LEARNED)
    if arrays.keys() <= _WITHOUT_BOUNDARIES:
        return [Example(ids, labels)]
    real, starts = _find_boundaries(record, arrays)
    positions = np.flatnonzero(real)
    cuts = [0, *(np.flatnonzero(starts[real][1:]) + 1), len(positions)]
    parts = (positions[start:stop] for start, stop in itertools.pairwise(cuts))
    return [Example(ids[part], labels[part], part, len(ids)) for part in parts]


def _label_mistake(ids: np.ndarray, labels: np.ndarray) -> str | None:
    """Returns a note if the labels seem to be shifted already, or to belong to another sequence."""
    learned = labels != IGNORE_INDEX
    count, matching = np.count_nonzero(learned), np.count_nonzero(labels == ids)
    if matching == count:
        return None
    if learned[:-1].any() and np.array_equal(labels[:-1][learned[:-1]], ids[1:][learned[:-1]]):
        return _SHIFTED
    return _UNRELATED if 2 * matching < count else None


def _find_boundaries(record: Record, arrays: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Returns which tokens are not padding, and which begin an example."""
    count = len(arrays["input_ids"])
    real, starts = np.ones(count, bool), np.zeros(count + 1, bool)
    if "attention_mask" in arrays:
        real = arrays["attention_mask"] != 0
    if "segment_ids" in arrays and count and arrays["segment_ids"][0]:  # They count from 1, so 0 is padding.
        real &= arrays["segment_ids"] != 0
    positions = np.flatnonzero(real)
    # Some packers number the examples in the attention mask.
    for name in arrays.keys() & {"attention_mask", "segment_ids"}:
        starts[positions[1:]] |= np.diff(arrays[name][positions]) != 0
    if "position_ids" in arrays:
        starts[positions[1:]] |= np.diff(arrays["position_ids"][positions]) <= 0
    for name in arrays.keys() & _BOUNDARY_LISTS:
        ends = arrays[name].cumsum() if name == "seq_lengths" else arrays[name]
        if (total := ends.max(initial=0)) not in (count, len(positions)):
            raise DataError(
                f"{record.place}: the field {record.keys_of(name)[0]!r} accounts for {counted(total, 'id')}, but "
                f"'input_ids' has {count:,}. Correct it, or mark the padding with an 'attention_mask'."
            )
        starts[ends if total == count else np.append(positions, count)[ends]] = True
    return real, starts[:count]


def _read_integers(record: Record, name: str) -> np.ndarray:
    """Returns a field as a new `int32` array. A mask of booleans, or of the floats 0 and 1, is returned as `bool`."""
    key = record.keys_of(name)[0]
    value = record.use(key)
    if isinstance(value, str):
        value = parse_nested(value, f"{record.place}: the field {key!r}")
    try:
        if type(value) is list:
            array = array_from_list(value)
        else:
            array = np.array(value, ndmin=int(name == "seq_lengths"), copy=None)
    except (ValueError, RecursionError):
        array = np.asarray(None)
    if "mask" in name and array.ndim == 1 and array.dtype.kind in "bf":
        flags = array.astype(bool)
        if array.dtype == bool or (flags == array).all():
            return flags
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        items = "0s and 1s, since a token is learned whole or not at all" if "mask" in name else "integers"
        raise DataError(
            f"{record.place}: the field {key!r} must be a flat list of {items}, not {value!r:.60}."
        )
    checked = array * (array != _ALLOWED_NEGATIVE[name]) if name in _ALLOWED_NEGATIVE else array
    # If any number is negative or too large, so is their bitwise OR.
    if array.size and not 0 <= int(np.bitwise_or.reduce(checked)) <= INT32_MAX:
        at = first_outside(checked)
        allowed = f"from 0 to {INT32_MAX:,}" + (", or -100" if name == "labels" else "")
        raise DataError(f"{record.place}: {key}[{at}] is {array[at]}, but it must be {allowed}.")
    return array.astype("<i4")


def array_from_list(items: list | tuple) -> np.ndarray:
    """Like `np.array(items)`, but several times as fast for a flat list of Python numbers. It may be read-only."""
    kind = type(items[0]) if items else None
    with contextlib.suppress(
        struct.error, TypeError, ValueError, OverflowError
    ):  # The items have other types too.
        if kind is int:
            with contextlib.suppress(OverflowError):  # This is the fastest way, if no number is negative.
                return np.frombuffer(typed_array("I", items), np.uintc).astype(np.int64)
            return np.frombuffer(struct.pack(f"{len(items)}q", *items), np.int64)
        if kind is float:
            return np.frombuffer(struct.pack(f"{len(items)}d", *items), np.float64)
        if kind is bool and not (flags := bytes(items)).translate(None, b"\0\1"):
            return np.frombuffer(flags, bool)
    return np.array(items)
