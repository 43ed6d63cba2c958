"""Refuses files that must never be read as raw ids: text, archives, pickles and other libraries' formats."""

import codecs
import re

import numpy as np

from jaxloader.corpus.formats.base import COPY_AGAIN, LFS, LFS_POINTER
from jaxloader.errors import DataError
from jaxloader.storage.files import HEAD_BYTES, File

RECORDS_ADVICE = (
    "If it holds records with `input_ids`, make a corpus of them with `jaxloader convert SRC DST --to "
    "jaxloader`. If it holds text, use `jaxloader tokenize`"
)
IMPORT_ADVICE = (
    'Read its documents with the library that wrote them, and pass those to jl.convert(documents, "corpus", '
    '"jaxloader"). docs/guides/importing.md shows how'
)
_UNPACK = f"If it holds a token file, unpack it first. {RECORDS_ADVICE}"
_RESAVE = "Read the ids with the program that wrote them, and save them with np.save"
_PICKLE = "a Python pickle, which jaxloader never loads"

# For each way out: the kinds of file that it serves, and how each begins.
_SIGNATURES = {
    _UNPACK: {
        "a gzip archive": rb"\x1f\x8b\x08[\x00-\x1f]",
        "a zstd archive": rb"\x28\xb5\x2f\xfd",
        "an xz archive": rb"\xfd7zXZ\x00",
        "an lzma archive": rb"\x5d\x00\x00..\xff{8}",
        "a bzip2 archive": rb"BZh[1-9](1AY&SY|\x17rE8P)",
        "an lz4 archive": rb"\x04\x22\x4d\x18",
        "a 7z or RAR archive": rb"7z\xbc\xaf\x27\x1c|Rar!\x1a\x07",
        "a tar archive": rb".{257}ustar[ \x00]",
    },
    RECORDS_ADVICE: {"a Parquet file": rb"PAR1"},
    IMPORT_ADVICE: {
        "an Arrow file, as in a Hugging Face dataset": rb"ARROW1|\xff{4}..\x00\x00\x10\x00\x00\x00",
        "an ArrayRecord or Riegeli file": rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f",
        "a packed chunk of litgpt": rb"LITPKDS",
    },
    _RESAVE: {
        "a zip archive, such as a .npz or PyTorch file": rb"PK(\x03\x04|\x05\x06)",
        _PICKLE: rb"\x80[\x04\x05]\x95.{4}\0{4}|\x80\x02\x8a\x0al\xfc\x9c",
        "an HDF5 file": rb"\x89HDF\r\n",
        "an SQLite database": rb"SQLite format 3",
        "a safetensors file": rb'...\x00{5}\{"',
    },
    "Pass a file of token ids": {
        "a GGUF or SentencePiece model": rb"GGUF.\x00\x00\x00|\n.\n.<(unk|pad)>",
        "a document, a picture or a program": rb"%PDF-|\x89PNG\r\n|\xff\xd8\xff...(JFIF|Exif)|GIF8[79]a|\x7fELF",
    },
    "Name it NAME.idx, and put it beside its token file NAME.bin": {"a Megatron index": rb"MMIDIDX|TNTIDX"},
    COPY_AGAIN: {"a .npy file whose magic number is damaged": rb".{10,12}\{'descr':"},
}

# A name in capitals, soon followed by the zeros of a small number. Ids spell that less than once in a million.
_UNKNOWN_HEADER = re.compile(rb"([A-Z][A-Z0-9_]{5,})[^A-Z]?.{0,3}\0\0", re.DOTALL)

_CONTROL_BYTES = bytes(set(range(32)) - set(b"\t\n\f\r\x1b"))
_CONTROL_CHARACTER = re.compile(f"[{re.escape(_CONTROL_BYTES.decode())}\x7f-\x9f\ufffd]")
_WORD_BREAKS = " \n\u3001\u3002\uff0c"


class NotTokensError(DataError):
    """A file or folder holds no token ids, but may hold records: it is text, Parquet or an archive."""


def refuse_other_files(file: File, head: bytes, dtype: np.dtype | None) -> None:
    """Raises if the file, which begins with `head`, is clearly not raw ids. `dtype` is what the user passed."""
    for advice, kinds in _SIGNATURES.items():
        for kind, signature in kinds.items():
            if re.match(signature, head, re.DOTALL):
                error = NotTokensError if advice in (_UNPACK, RECORDS_ADVICE) else DataError
                raise error(f"{file.name} is {kind}. {advice}.")
    if head.startswith(LFS):
        raise DataError(f"{file.name} is {LFS_POINTER}.")
    # An old pickle has no frame. Common ids begin like one, so its last byte must fit too.
    if re.match(rb"\x80[\x02-\x05][BX\]}(c\x8e]", head) and file.read(file.size - 1, 1) == b".":
        raise DataError(f"{file.name} is {_PICKLE}. {_RESAVE}.")
    if _is_offset_table(file, head):
        raise DataError(f"{file.name} is a Mosaic MDS shard or a LitData chunk. {IMPORT_ADVICE}.")
    if _is_tfrecord(head):
        raise DataError(f"{file.name} is a TFRecord file. {IMPORT_ADVICE}.")
    # With a one-byte dtype, the bytes of a text are its ids.
    if (dtype is None or dtype.itemsize > 1) and _is_text(head, dtype_given=dtype is not None):
        raise _records_error(file, "text, not token ids")
    if dtype is None and (header := _UNKNOWN_HEADER.match(head)):
        raise DataError(
            f"{file.name} has an unknown format with the header {header[1].decode()}. {IMPORT_ADVICE}. If the "
            "whole file is ids, pass dtype=."
        )
    for encoding in ("UTF-32-LE", "UTF-32-BE", "UTF-16-LE", "UTF-16-BE"):
        text = _plain_text(head, encoding)
        if text.startswith("\ufeff"):
            raise _records_error(file, f"{encoding} text, not token ids")
        has_words = bool(text) and sum(map(text.count, _WORD_BREAKS)) * 50 >= len(text)
        # The byte tokenizer's ids are such text too, except that 256 ends each document.
        if dtype is None and has_words and max(text) != "\u0100":
            advice = f"If it holds one id for each character, pass dtype='uint{encoding[4:6]}'"
            raise _records_error(file, f"probably {encoding} text. {advice}")


def _records_error(file: File, kind: str) -> NotTokensError:
    return NotTokensError(f"{file.name} is {kind}. {RECORDS_ADVICE}.")


def _is_offset_table(file: File, head: bytes) -> bool:
    """Returns whether the file begins with a count of items, the offset of each, and then its own size."""
    count, first = (int.from_bytes(head[at : at + 4], "little") for at in (0, 4))
    if not 12 <= 4 * (count + 2) <= first < file.size:
        return False
    steps = np.diff(np.frombuffer(head, "<u4", len(head) // 4)[1 : count + 2].astype(np.int64))
    if (steps < 0).any():
        return False
    # Ids that count upwards have steps of 1. Many longer steps show a table, even if the file was cut off.
    long_table = np.count_nonzero(steps > 4) > max(16, len(steps) / 2) and first < 4 * count + HEAD_BYTES
    return long_table or file.read(4 * (count + 1), 4) == (file.size % 2**32).to_bytes(4, "little")


def _is_tfrecord(head: bytes) -> bool:
    """Returns whether the file begins with an 8-byte length and the masked CRC-32C of that length."""
    if any(head[4:8]):
        return False
    crc = 0xFFFFFFFF
    for byte in head[:8]:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    crc ^= 0xFFFFFFFF
    return head[8:12] == (((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32).to_bytes(4, "little")


def _is_text(head: bytes, dtype_given: bool) -> bool:
    """Returns whether this is text in UTF-8 or a legacy encoding. Real ids have about 10% control bytes."""
    if len(head) - len(head.translate(None, _CONTROL_BYTES)) > len(head) // 100:
        return False
    if len(head) >= 256 and min(len(set(head[::2])), len(set(head[1::2]))) >= 24:
        return True
    # A few distinct ids can spell anything, so the less varied the bytes are, the more proof is needed.
    distinct = len(set(head))
    if dtype_given and distinct < (5 if b" " in head or b"\n" in head else 8):
        return False
    encodings = ("utf-8", "cp932", "gb18030", "cp949", "big5", "euc-jp") if distinct >= 32 else ("utf-8",)
    return any(_plain_text(head, encoding) for encoding in encodings)


def _plain_text(head: bytes, encoding: str) -> str:
    """Decodes `head`, whose last character may be cut. Returns "" if it is invalid or has control characters."""
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(head)
    except UnicodeDecodeError:
        return ""
    return "" if _CONTROL_CHARACTER.search(text) else text
