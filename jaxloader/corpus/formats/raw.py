"""Raw ids with no header, as nanoGPT and OLMo write them.

Any file can be read as raw ids, so this format is tried last. Without `dtype=`, a file opens only if a sample of its
bytes shows that it holds uint16 or uint32 ids. docs/reference/token-formats.md lists the cases.
"""

import struct
from collections.abc import Iterable

import numpy as np

from jaxloader.corpus.formats import gob
from jaxloader.corpus.formats.base import COPY_AGAIN, Candidate, Format, Target, write_ids
from jaxloader.corpus.formats.not_tokens import refuse_other_files
from jaxloader.corpus.output import Summary, TokenChunk
from jaxloader.corpus.shards import Shard
from jaxloader.errors import DataError
from jaxloader.storage.files import HEAD_BYTES, Extent, File, ReadRequest
from jaxloader.terminal import warn

UINT16, UINT32 = np.dtype("<u2"), np.dtype("<u4")

_MAX_ID = 2**20 - 1
_MIN_PADDING = -(2**15)  # Padding and ignored labels, such as -1 and -100.
_TINY = (_MAX_ID + 1) >> 16  # The high half of a uint32 id is below this.
_MIN_EVIDENCE = 12  # So many ids must show a width. At most 1 uint16 file in 2**12 would do that by chance.


class AmbiguousWidthError(DataError):
    """A raw file is too short or too uniform to show how wide its ids are. It may be any of `plausible`."""

    plausible: tuple[np.dtype, ...] = ()


def read(candidate: Candidate) -> Shard:
    file, head, dtype = candidate.file, candidate.head, candidate.dtype
    if not file.size:
        raise DataError(f"{file.name} is empty: it has 0 bytes. {COPY_AGAIN}.")
    refuse_other_files(file, head, dtype)
    if dtype is None:
        dtype = _detect_dtype(file, head)
    elif dtype.itemsize > 1 and len(head) >= 256:
        seen = guess_dtype(head)
        if seen is not None and (
            seen.kind == "f" or (seen.itemsize, seen.isnative) != (dtype.itemsize, dtype.isnative)
        ):
            warn(f"{file.name} is read as {dtype}, but its bytes look as if it held {seen}. Check dtype=.")
    if file.size % dtype.itemsize:
        raise DataError(
            f"{file.name} has {file.size:,} bytes, which is not a whole number of {dtype.name} ids of "
            f"{dtype.itemsize} bytes. If it was cut off, copy it again. If its ids have another type, pass dtype=."
        )
    return Shard("raw", Extent(file, 0, file.size // dtype.itemsize, dtype))


def _detect_dtype(file: File, head: bytes) -> np.dtype:
    """Returns uint16 or uint32, or raises an error that says what the file seems to hold."""
    if gob.looks_like_gob(head):
        raise DataError(
            f"{file.name} looks like a Go gob that is damaged, cut off, or not one slice of integers. Encode "
            "one []int. If the file does hold raw ids, pass dtype=."
        )
    if file.size % 2:
        raise DataError(
            f"{file.name} has {file.size:,} bytes, an odd number, so it cannot hold uint16 or uint32 ids. If it "
            "was cut off, copy it again. If each id is one byte, pass dtype='uint8'."
        )
    if _is_clearly_uint16(head):
        return UINT16
    for places in (3, 64):
        if (seen := guess_dtype(sample := _sample(file, places))) is not None:
            break
    if seen is None:
        raise _ambiguous_width_error(file, sample)
    if seen.kind == "f":
        raise DataError(
            f"{file.name} has no header, and its bytes look like {seen} numbers, but ids must be integers. If they "
            f"are ids, save np.fromfile(path, '{seen}').astype(np.int32) with np.save. If they are not floats, "
            "pass dtype=."
        )
    if seen not in (UINT16, UINT32):
        raise DataError(
            f"{file.name} has no header, and its bytes look like {'' if seen.isnative else 'big-endian '}"
            f"{seen.name}, not uint16 or uint32. Pass dtype='{seen}', or the type that its ids have."
        )
    return seen


def _ambiguous_width_error(file: File, sample: bytes) -> AmbiguousWidthError:
    error = AmbiguousWidthError(
        f"{file.name} has no header, and its {file.size:,} bytes do not show how wide its ids are. Pass "
        "dtype='uint16' or dtype='uint32', whichever it was written with."
    )
    words = np.frombuffer(sample, "<u4", len(sample) // 4)
    if (words >> 16).any() or not words.any() or file.size % 4:
        error.plausible += (UINT16,)
    if (words <= _MAX_ID).all():
        error.plausible += (UINT32,)
    return error


def _is_clearly_uint16(head: bytes) -> bool:
    """Returns whether the low bytes take most values and the high bytes clearly fewer, as in most real files.

    This takes a tenth of the time of `guess_dtype` and no further read, which matters for thousands of shards.
    """
    lows, highs = (sorted(len(set(head[at:2048:4])) for at in places) for places in ((0, 2), (1, 3)))
    varied = lows[0] >= max(128, highs[1] + 20) and 2 * highs[0] > highs[1] > 1
    return varied and struct.pack("<2h", -100, -100) not in head


def _sample(file: File, places: int) -> bytes:
    """Reads from evenly spaced places in the file, each at a multiple of 8 bytes."""
    if file.size <= places * HEAD_BYTES:
        return file.read(0, file.size)
    sample = memoryview(bytearray(places * HEAD_BYTES))
    offsets = (place * (file.size - HEAD_BYTES) // (places - 1) // 8 * 8 for place in range(places))
    file.fill(
        [ReadRequest(file, at, sample[i * HEAD_BYTES : (i + 1) * HEAD_BYTES]) for i, at in enumerate(offsets)]
    )
    return bytes(sample)


def guess_dtype(sample: bytes) -> np.dtype | None:
    """Returns the type of the numbers in `sample`, or None if the bytes do not show it.

    Any two bytes make a valid uint16, so the types that few files fit by chance are tried first.
    """
    words = np.frombuffer(sample, "<u4", len(sample) // 4)
    for order in "<>":
        ints = words.view(f"{order}i4")
        if len(ints) and ints.min() >= _MIN_PADDING and ints.max() <= _MAX_ID:
            return _guess_wide_integers(ints)
    half_zeros = not (words[::2].any() and words[1::2].any())  # As an id in a float64 is.
    for name in ("<f8", ">f8") if half_zeros else ("<f4", ">f4", "<f8", ">f8"):
        # Shifted by two bytes, real floats turn into noise, but a narrow range of ids still looks like floats.
        if _are_floats(sample, name) and not _are_floats(sample[2:], name):
            return np.dtype(name)
    return _guess_narrow_integers(words)


def _guess_wide_integers(ints: np.ndarray) -> np.dtype | None:
    """Tells 32-bit from 64-bit integers, given that all are ids or padding when read as 32 bits."""
    # A number whose halves are both tiny may be two uint16 ids of a tiny vocabulary.
    if np.count_nonzero(ints & 0xFFFF >= _TINY) < _MIN_EVIDENCE:
        return None
    order = ints.dtype.str[0]
    upper_halves = ints[1::2] if order == "<" else ints[::2]
    size = 8 if upper_halves.min() >= -1 and upper_halves.max() <= 0 else 4
    return np.dtype(f"{order}{'i' if ints.min() < 0 else 'u'}{size}")


def _are_floats(sample: bytes, dtype: str) -> bool:
    """Returns whether these are floats of a usual size: a few whole numbers, like ids, or many others, like scores."""
    values = np.abs(np.frombuffer(sample, dtype, len(sample) // int(dtype[2:])))
    with np.errstate(invalid="ignore"):  # Any bits may come, such as those of a signalling NaN.
        values = np.unique(values[values != 0])
        if not ((values > 1e-12) & (values < 1e12)).all():
            return False
    return len(values) >= (2 if ((values % 1 == 0) & (values <= _MAX_ID)).all() else 16)


def _guess_narrow_integers(words: np.ndarray) -> np.dtype | None:
    """Tells uint16 from int16 with padding, from one-byte ids and from big-endian ids."""
    pairs = words.view("<u2")
    if np.count_nonzero(pairs == 2**16 - 100) > max(4, len(pairs) / 100):
        return np.dtype("<i2")
    high, low = np.divmod(np.unique(pairs), 256)  # Each value counts once, so that padding does not decide.
    if _are_single_bytes(low, high):
        return np.dtype(np.uint8)
    # The true high byte of an id is the smaller and the less varied of its two.
    lead = np.count_nonzero(high > low) - np.count_nonzero(high < low)
    if lead > 4 * len(low) ** 0.5 and _equal_pairs(low, low) > _equal_pairs(high, high):
        return np.dtype(">u2")
    return UINT16 if _have_similar_sizes(words & 0xFFFF, words >> 16) else None


def _are_single_bytes(low: np.ndarray, high: np.ndarray) -> bool:
    """Returns whether the two bytes of these 16-bit numbers are ids of their own.

    A vocabulary that needs the high byte uses the low byte evenly. One-byte ids instead favour the same values in both
    bytes, or stay below some value in both.
    """
    count, by_chance = len(low), len(low) ** 2 / 256
    within = max(_equal_pairs(low, low), _equal_pairs(high, high)) - count
    if _equal_pairs(low, high) > max(1.15 * by_chance + 6 * by_chance**0.5 + 6, 0.6 * within):
        return True
    if count < _MIN_EVIDENCE:
        return False
    fewer, more = sorted(len(np.unique(byte)) for byte in (low, high))
    chance_of_staying_below = ((int(max(low.max(), high.max())) + 1) / 256) ** count
    return more < 2 * fewer and chance_of_staying_below < 1e-8


def _equal_pairs(first: np.ndarray, second: np.ndarray) -> int:
    """Counts the ways to pick equal bytes, one from each array."""
    return int(np.bincount(first, minlength=256) @ np.bincount(second, minlength=256))


def _have_similar_sizes(first: np.ndarray, second: np.ndarray) -> bool:
    """Returns whether two arrays hold numbers of about one size, as the ids at even and at odd positions do."""
    if min(np.count_nonzero(half >= _TINY) for half in (first, second)) < 2:
        return False
    return bool(abs(np.log2((first + 1) / (second + 1)).mean()) < 1 + 16 / len(first) ** 0.5)


def write(target: Target, chunks: Iterable[TokenChunk]) -> Summary:
    with target.temporary_files() as (file,):
        ids = write_ids(file, chunks)
    return target.summary(ids.dtype.name, ids.length)


FORMAT = Format("raw", "ids with no header, as nanoGPT reads them", read, write)
