"""Writing ids in the formats of other tools. Each function streams a corpus into files that are open."""

import io
import struct
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np

from jaxloader.arguments import INT32_MAX
from jaxloader.errors import DataError

_GOB_LIMIT = 8 << 30  # Go's decoder refuses a message of this many bytes.
# A message that defines type 64 as []int, then the start of a value of that type.
_GOB_TYPE = bytes.fromhex("0b 7f 02 01 02 ff80 00 01 04 00 00")
_GOB_VALUE = bytes.fromhex("ff80 00")


def npy_header(dtype: np.dtype, count: int) -> bytes:
    """The start of a one-dimensional `.npy` file. Its length is the same for every count."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": dtype.newbyteorder("<").str, "fortran_order": False, "shape": (count,)}
    )
    return header.getvalue()


def write_ids(file: IO[bytes], blocks: Iterable[np.ndarray], dtype: np.dtype) -> None:
    """Writes ids, which must fit `dtype`, with no header."""
    for block in blocks:
        file.write(np.ascontiguousarray(block, dtype.newbyteorder("<")).data)


def llmc_header(dtype: np.dtype, count: int) -> bytes:
    """The start of an llm.c file."""
    if count > INT32_MAX:
        raise DataError(
            f"An llm.c file holds at most {INT32_MAX:,} tokens, and this corpus has {count:,}. "
            "Convert it in parts (jl.split makes them), or choose another format."
        )
    magic, version = (20240520, 1) if dtype == np.uint16 else (20240801, 7)
    return struct.pack("<3i", magic, version, count).ljust(1024, b"\0")


def write_megatron_index(
    file: IO[bytes], ends: Iterable[np.ndarray], dtype: np.dtype, longest: int = INT32_MAX
) -> None:
    """Writes the `.idx` for documents with these ends, which can be iterated many times.

    A document is one sequence, or several where it has more than `longest` tokens.
    """

    def blocks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The lengths of the sequences, and how many of them each document has."""
        previous = 0
        for block in ends:
            lengths, previous = np.diff(block, prepend=previous), block[-1]
            counts = np.maximum(1, -(-lengths // longest))
            sequences = np.full(counts.sum(), longest, np.int64)
            sequences[np.cumsum(counts) - 1] = lengths - (counts - 1) * longest
            yield sequences, counts

    sizes = np.array([(len(sequences), len(counts)) for sequences, counts in blocks()]).sum(axis=0)
    code = 8 if dtype == np.uint16 else 4
    file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, sizes[0], sizes[1] + 1))
    write_ids(file, (sequences for sequences, _ in blocks()), np.dtype(np.int32))
    write_ids(file, _running(sequences * dtype.itemsize for sequences, _ in blocks()), np.dtype(np.int64))
    write_ids(file, _running(counts for _, counts in blocks()), np.dtype(np.int64))
    file.write(struct.pack("<q", sizes[0]))


def _running(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """For each number, the sum of all before it."""
    total = 0
    for block in blocks:
        sums = total + np.cumsum(block)
        yield sums - block
        total = sums[-1]


def write_gob(file: IO[bytes], blocks: Iterable[np.ndarray], count: int) -> None:
    """Writes one Go `[]int`. `blocks` is iterated twice, since a message begins with its length."""
    start = _GOB_VALUE + _gob_unsigned(np.array([count]))
    length = len(start)
    for block in blocks:
        length += int(_gob_widths(2 * block.astype(np.int64)).sum()) + len(block)
        if max(length, count) >= _GOB_LIMIT:
            raise DataError(
                f"Go reads a gob value of under {_GOB_LIMIT:,} bytes, and these {count:,} tokens take more. "
                "Convert the corpus in parts (jl.split makes them), or choose another format."
            )
    file.write(_GOB_TYPE + _gob_unsigned(np.array([length])) + start)
    for block in blocks:
        file.write(_gob_unsigned(2 * block.astype(np.int64)))


def _gob_widths(numbers: np.ndarray) -> np.ndarray:
    """How many bytes follow each number's first."""
    return np.searchsorted([1 << 7, 1 << 8, 1 << 16, 1 << 24, 1 << 32], numbers, side="right")


def _gob_unsigned(numbers: np.ndarray) -> bytes:
    widths = _gob_widths(numbers)
    digits = numbers.astype(">u8").view(np.uint8).reshape(-1, 8)
    long = np.flatnonzero(widths)
    digits[long, 7 - widths[long]] = 256 - widths[long]
    return digits[np.arange(8) >= 7 - widths[:, None]].tobytes()
