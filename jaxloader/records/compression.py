"""The bytes of a file, compressed or not, a block at a time."""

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
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd begins with a frame to skip.
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",  # All of it, since text may begin "BZh".
    "xz": rb"\xfd7zXZ\0",
}


class FileContent(NamedTuple):
    """What a file holds, to be read once."""

    name: str
    head: bytes
    """The first block."""
    blocks: Iterator[bytes]
    """All of them, the first too."""
    plain: IO[bytes] | None
    """The file itself, unless it is compressed."""


def read_content(file: IO[bytes], name: str) -> FileContent:
    """The content of `file`, which is left open. Compressed data that is damaged raises `DataError`."""
    content = _content(name, iter(functools.partial(_read_fully, file, BLOCK_BYTES), b""), file)
    for _ in range(_MAX_LAYERS):
        if kind := next((kind for kind, magic in _MAGIC.items() if re.match(magic, content.head)), None):
            content = _content(name, _decompressed(BlockFile(content.blocks), kind, name), None)
    return content


class BlockFile(io.RawIOBase):
    """Blocks as a file. `failed` says that getting the last one raised."""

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
    """`size` bytes, or fewer only at the end: a pipe or socket may give fewer at any time."""
    data = file.read(size)
    while len(data) < size and (more := file.read(size - len(data))):
        data += more
    return data


def _decompressed(packed: Any, kind: str, name: str) -> Iterator[bytes]:
    try:
        if kind in ("gzip", "zstd"):
            file = xopen(packed, "rb", threads=0, format="gz" if kind == "gzip" else "zst")
        else:
            file = BlockFile(_streams(packed, kind))  # type: ignore[assignment]
        yield from iter(functools.partial(file.read, BLOCK_BYTES), b"")
    except Exception as error:  # Each decompressor has errors of its own.
        if packed.failed:
            raise
        problem = "cut off" if isinstance(error, EOFError) else f"damaged ({error})"
        raise DataError(f"{name}: the {kind} data is {problem}. Download or copy the file again.") from None


def _streams(packed: BlockFile, kind: str) -> Iterator[bytes]:
    """Python's own readers of bzip2 and xz take padding, or a damaged later stream, for the end of the file."""
    data = b""
    while data := data or packed.read(BLOCK_BYTES):
        if data := data.lstrip(b"\0"):
            stream = bz2.BZ2Decompressor() if kind == "bzip2" else lzma.LZMADecompressor()
            while not stream.eof:
                if stream.needs_input and not (data := data or packed.read(BLOCK_BYTES)):
                    raise EOFError
                yield stream.decompress(data, BLOCK_BYTES)
                data = stream.unused_data
