"""Reads a file in blocks, and decompresses it if necessary."""

import bz2
import functools
import io
import itertools
import lzma
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from xopen import xopen

from jaxloader.errors import DataError

BLOCK_BYTES = 1 << 18
_MAX_LAYERS = 2  # A server may compress a compressed file again.
_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd starts with a skippable frame.
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",  # Text may also start with "BZh".
    "xz": rb"\xfd7zXZ\0",
}


class FileContent(NamedTuple):
    """The decompressed content of a file. It can be read only once."""

    name: str
    head: bytes
    """The first block."""
    blocks: Iterator[bytes]
    """All blocks, including the first."""
    plain: IO[bytes] | None
    """The file itself, or None if it is compressed."""


def read_content(file: IO[bytes], name: str) -> FileContent:
    """Returns the content of `file`, which stays open. Damaged compressed data raises `DataError`."""
    content = _content(name, iter(functools.partial(_read_fully, file, BLOCK_BYTES), b""), file)
    for _ in range(_MAX_LAYERS):
        if kind := next((kind for kind, magic in _MAGIC.items() if re.match(magic, content.head)), None):
            content = _content(name, _decompressed(BlockFile(content.blocks), kind, name), None)
    return content


class BlockFile(io.RawIOBase):
    """A binary file that reads from an iterator of blocks. `failed` is true if that iterator has raised."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._rest, self.failed = filter(None, blocks), memoryview(b""), False

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        return _read_fully(super(), size)

    def readinto(self, buffer: Any) -> int:
        self.failed = True
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        self.failed = False
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


def _content(name: str, blocks: Iterator[bytes], plain: IO[bytes] | None) -> FileContent:
    head = next(blocks, b"")
    return FileContent(name, head, itertools.chain([head], blocks), plain)


def _read_fully(file: Any, size: int) -> bytes:
    """Reads `size` bytes unless the file ends. A pipe or a socket may return fewer at any time."""
    data = file.read(size)
    while len(data) < size and (more := file.read(size - len(data))):
        data += more
    return data


def _decompressed(compressed: Any, kind: str, name: str) -> Iterator[bytes]:
    try:
        if kind in ("gzip", "zstd"):
            file = xopen(compressed, "rb", threads=0, format="gz" if kind == "gzip" else "zst")
        else:
            file = BlockFile(_decompress_streams(compressed, kind))  # type: ignore[assignment]
        yield from iter(functools.partial(file.read, BLOCK_BYTES), b"")
    except Exception as error:  # Each decompressor has its own error types.
        if compressed.failed:
            raise
        problem = "cut off" if isinstance(error, EOFError) else f"damaged ({error})"
        raise DataError(f"{name}: the {kind} data is {problem}. Download or copy the file again.") from None


def _decompress_streams(compressed: BlockFile, kind: str) -> Iterator[bytes]:
    """Decompresses bzip2 or xz. `bz2.open` and `lzma.open` silently stop at padding or at a damaged later stream."""
    data = b""
    while data := data or compressed.read(BLOCK_BYTES):
        if data := data.lstrip(b"\0"):
            stream = bz2.BZ2Decompressor() if kind == "bzip2" else lzma.LZMADecompressor()
            while not stream.eof:
                if stream.needs_input and not (data := data or compressed.read(BLOCK_BYTES)):
                    raise EOFError
                yield stream.decompress(data, BLOCK_BYTES)
                data = stream.unused_data
