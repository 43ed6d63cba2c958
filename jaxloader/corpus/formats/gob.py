"""Go's `encoding/gob`, holding one slice of integers. Its numbers vary in length, so it is decoded into memory."""

import re
import shutil
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from jaxloader.corpus.formats.base import Candidate, Format, Target, damaged_file_error
from jaxloader.corpus.output import Summary, TokenChunk
from jaxloader.corpus.shards import Shard
from jaxloader.errors import DataError
from jaxloader.storage.files import HEAD_BYTES, DecodedFile, Extent, File

# A length, a negative type id, "a slice", and the start of its name and id.
_SLICE_TYPE = re.compile(rb"[\x0b-\x7f](\x7f|\xff[\x80-\xff]|\xfe..)\x02\x01[\x01\x02]", re.DOTALL)
_ANY_TYPE = re.compile(rb"[\x0b-\x7f](\x7f|\xff[\x80-\xff])[\x01-\x04]\x01[\x01\x02]")
_BYTES_VALUE = re.compile(rb"([\x03-\x7f]|\xff.|\xfe..|\xfd...|\xfc....|\xfb.....)\x0a\x00", re.DOTALL)
_SIGNED, _UNSIGNED = 4, 6
_LONGEST = 9  # Bytes in a number: a marker, 256 - n, and then n of them.
_CHUNK = 1 << 17  # Small enough for the temporaries to stay in the processor's cache.
_REMOTE_READ = 1 << 25
_LARGEST_MESSAGE = 8 << 30  # Go's decoder refuses one of this many bytes.
# A message that defines type 64 as []int, and the start of a value of that type.
_INTS_TYPE, _INTS_VALUE = bytes.fromhex("0b 7f 02 01 02 ff80 00 01 04 00 00"), bytes.fromhex("ff80 00")
_damaged = partial(damaged_file_error, "Go gob")


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self.data, self.at = data, 0

    def number(self) -> int:
        first = self.data[self.at]
        size = 0 if first < 128 else 256 - first
        self.at += 1 + size
        if self.at > len(self.data):
            raise IndexError
        return int.from_bytes(self.data[self.at - size : self.at], "big") if size else first


def read(candidate: Candidate) -> Shard | None:
    file, head = candidate.file, candidate.head
    if _BYTES_VALUE.match(head):
        return _byte_slice(file, head)
    if not _SLICE_TYPE.match(head) or _definition(head) is None:
        return None
    decoded = DecodedFile(file, partial(_decode, dtype=candidate.dtype))
    return Shard("gob", Extent(decoded, 0, len(decoded.array), decoded.array.dtype))


def _byte_slice(file: File, head: bytes) -> Shard | None:
    """Reads a `[]uint8`, which Go writes as plain bytes with no type definition."""
    cursor = _Cursor(head)
    try:
        end = cursor.number() + cursor.at
        cursor.at += 2
        count = cursor.number()
    except IndexError:
        return None
    # Raw ids can begin like a short one, so there the size must agree too.
    if cursor.at + count != end or (end != file.size and count < 256):
        return None
    _check_size(file, end)
    return Shard("gob", Extent(file, cursor.at, count, np.dtype(np.uint8)))


def _definition(head: bytes) -> tuple[int, int, _Cursor] | None:
    """Returns the slice's type id, its elements' type id and a cursor after them, or None if it is no slice."""
    cursor = _Cursor(head)
    try:
        end = cursor.number() + cursor.at
        negative_id = cursor.number()
        cursor.at += 2
        if cursor.number() == 1:  # A named type. The step to the id follows the name.
            cursor.at = cursor.number() + cursor.at + 1
        type_id = cursor.number()
        marks = [cursor.number(), cursor.number()]
        element = cursor.number()
        marks += cursor.number(), cursor.number()
    except IndexError:
        return None
    whole = marks == [0, 1, 0, 0] and cursor.at == end and type_id == negative_id + 1
    return (type_id, element, cursor) if whole else None


def looks_like_gob(head: bytes) -> bool:
    """Returns whether this may be a gob that `read` does not accept."""
    if _ANY_TYPE.match(head):
        return True
    # Most ids take a marker, which falls on even and odd bytes alike.
    marks = [part.count(0xFE) + part.count(0xFD) for part in (head[:1024:2], head[1:1024:2])]
    return min(marks) > max(8, len(head[:1024]) / 20)


def _decode(file: File, dtype: np.dtype | None) -> np.ndarray:
    """Decodes the slice as `dtype` if that holds it, or else as uint16 or the narrowest wider type that does."""
    offset, count, signed = _value_header(file)
    ids: np.ndarray = np.empty(count, np.uint16)
    done = low = high = 0
    for values in _numbers(file, offset):
        if done + len(values) > count:
            raise _damaged(file, f"it holds more than the {count:,} numbers that it states")
        if signed and np.bitwise_or.reduce(values) & 1:
            values = (values >> 1).astype(np.int64) ^ -(values & 1).astype(np.int64)
            low = min(low, int(values.min()))
        elif signed:
            values >>= 1
        high = max(high, int(values.max()))
        if not _holds(ids.dtype, low, high):
            wider = np.empty(count, next(t for t in (np.int32, np.int64, np.uint64) if _holds(t, low, high)))
            wider[:done] = ids[:done]
            ids = wider
        ids[done : done + len(values)] = values
        done += len(values)
    if done < count:
        raise _damaged(file, f"it states {count:,} numbers, but holds {done:,}")
    return ids.astype(dtype, copy=False) if dtype is not None and _holds(dtype, low, high) else ids


def _holds(dtype: np.dtype | type, low: int, high: int) -> bool:
    limits = np.iinfo(dtype)
    return limits.min <= low and high <= limits.max


def _value_header(file: File) -> tuple[int, int, bool]:
    """Returns where the elements start, how many there are, and whether they are signed."""
    definition = _definition(file.read(0, HEAD_BYTES))
    if definition is None:
        raise _damaged(file, "it defines no slice")
    type_id, element, cursor = definition
    if element not in (_SIGNED, _UNSIGNED):
        raise DataError(
            f"{file.name} is a Go gob of a slice whose elements are not integers. Encode one []int."
        )
    try:
        end = cursor.number() + cursor.at
        start = cursor.number(), cursor.number()
        count = cursor.number()
    except IndexError:
        raise _damaged(file, f"it ends after {file.size:,} bytes, before its value") from None
    if start != (type_id, 0):
        raise _damaged(file, "its value is not of the type that it defines")
    _check_size(file, end)
    if count > end - cursor.at:
        raise _damaged(file, f"it states {count:,} numbers, but has only {end - cursor.at:,} bytes for them")
    return cursor.at, count, element == _SIGNED


def _check_size(file: File, end: int) -> None:
    if end > file.size:
        raise _damaged(file, f"its value ends at byte {end:,}, but the file has {file.size:,}")
    if end < file.size:
        raise DataError(
            f"{file.name} is a Go gob with {file.size - end:,} more bytes after its first value. Encode all "
            "the ids as one slice."
        )


def _numbers(file: File, offset: int) -> Iterator[np.ndarray]:
    """Yields the unsigned numbers from `offset` to the end of the file, a chunk at a time."""
    while offset < file.size:
        # Start 8 bytes early, so that a whole word ends at every number.
        block = np.frombuffer(file.read(offset - 8, _REMOTE_READ if file.remote else 8 * _CHUNK), np.uint8)
        at = 8
        while at < len(block):
            chunk = block[at : at + _CHUNK]
            word, ends = 4, _short_ends(chunk)
            if ends is None:
                word, ends = 8, _any_ends(chunk, file)
            if not len(ends):
                break
            words = np.ndarray((len(chunk),), f">u{word}", block, at + 1 - word, (1,))
            yield _values(words, ends)
            at += int(ends[-1]) + 1
        if at == 8:
            raise _damaged(file, "its last number is cut off")
        offset += at - 8


def _short_ends(chunk: np.ndarray) -> np.ndarray | None:
    """Finds the last byte of each whole number. Returns None if one has over three bytes after its marker.

    A byte that looks like a marker is one, unless it is inside the number of an earlier marker. The loop first assumes
    that all are markers. Each pass then corrects one more link of such a chain, and real chains are short.
    """
    one, two, three = chunk >= 253, (chunk == 254) | (chunk == 253), chunk == 253
    begins = np.ones(len(chunk) + 3, bool)
    for _ in range(16):
        covered = np.zeros(len(begins), bool)
        for reach, markers in enumerate((one, two, three), 1):
            covered[reach : reach + len(chunk)] |= markers & begins[:-3]
        if not (covered == begins).any():
            break
        begins = ~covered
    else:
        return None
    if (begins[:-3] & (chunk >= 128) & ~one).any():
        return None
    return np.flatnonzero(begins[1:-2])


def _any_ends(chunk: np.ndarray, file: File) -> np.ndarray:
    """Finds the last byte of each whole number of any size, by pointer doubling from the first number."""
    size = len(chunk)
    steps = np.where(chunk < 128, 1, 257 - chunk.astype(np.int64))
    jumps = np.minimum(np.append(np.arange(size) + steps, size), size)
    starts = np.zeros(1, np.int64)
    while starts[-1] < size:
        starts, jumps = np.append(starts, jumps[starts]), jumps[jumps]
    starts = starts[starts < size]
    if steps[starts].max() > _LONGEST:
        raise _damaged(file, "one of its numbers claims more than 8 bytes")
    ends = starts + steps[starts] - 1
    return ends[ends < size]


def _values(words: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Decodes each number from the word that ends with it, by dropping the marker and the bytes before it."""
    values = words[ends].astype(words.dtype.newbyteorder("="))
    places = ends.astype(values.dtype)
    spare = np.empty_like(values)
    spare[0] = places[0] + 1
    np.subtract(places[1:], places[:-1], out=spare[1:])
    np.maximum(spare, 2, out=spare)
    np.subtract(values.itemsize + 1, spare, out=spare)
    spare <<= 3
    values <<= spare
    values >>= spare
    return values


def write(target: Target, chunks: Iterable[TokenChunk]) -> Summary:
    _check_length(target.tokens or 0)
    # A message begins with its length, so the numbers go to a temporary file first.
    with target.temporary_files() as (file,), target.location.parent.temporary_file() as numbers:
        count = 0
        for chunk in chunks:
            numbers.write(_encoded(2 * chunk.ids.astype(np.int64)))
            count += len(chunk.ids)
            start = _INTS_VALUE + _encoded(np.array([count]))
            _check_length(length := len(start) + numbers.tell())
        file.write(_INTS_TYPE + _encoded(np.array([length])) + start)
        numbers.seek(0)
        shutil.copyfileobj(numbers, file)
    return target.summary("int", count)


def _check_length(length: int) -> None:
    if length >= _LARGEST_MESSAGE:
        raise DataError(
            f"Go reads a gob value of under {_LARGEST_MESSAGE:,} bytes, and these tokens take more. Convert "
            "the corpus in parts (jl.split makes them), or choose another format."
        )


def _encoded(numbers: np.ndarray) -> bytes:
    following = np.searchsorted([1 << 7, 1 << 8, 1 << 16, 1 << 24, 1 << 32], numbers, side="right")
    digits = numbers.astype(">u8").view(np.uint8).reshape(-1, 8)
    long = np.flatnonzero(following)
    digits[long, 7 - following[long]] = 256 - following[long]
    return digits[np.arange(8) >= 7 - following[:, None]].tobytes()


FORMAT = Format("gob", "one Go []int", read, write)
