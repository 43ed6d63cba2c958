"""A task is about a megabyte of text. A worker parses and encodes it, and returns its ids in arrays."""

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxloader.arguments import INT32_MAX
from jaxloader.corpus.output import Origins, TokenChunk, id_dtype, origins_of
from jaxloader.corpus.ragged import offsets
from jaxloader.errors import DataError
from jaxloader.prepare import long_documents
from jaxloader.prepare.long_documents import Piece
from jaxloader.records import LazyRecordBatch
from jaxloader.records.keeping import kept_value
from jaxloader.text.encoder import Encoder
from jaxloader.text.engines.base import END_OF_TEXT, Encoded, joined

BadRecord = tuple[int, DataError]
"""For a record or file that cannot be read: how many of the task's documents precede it, and its error."""


class Settings(NamedTuple):
    """The options of one call to `tokenize` that the readers and workers need."""

    encoder: Encoder
    field: str
    keep: tuple[str, ...]
    separator: str | None
    bos_id: int | None
    """The id to put before each document, if any."""
    skip_bad: bool
    shard_size: int | None
    """The bytes of text in a shard, or None if the corpus stays in memory."""
    task_size: int

    @property
    def dtype(self) -> np.dtype:
        """The dtype in which the ids are stored."""
        vocab_size = self.encoder.engine.size
        return id_dtype(INT32_MAX if vocab_size is None else vocab_size - 1)


class Documents(NamedTuple):
    """Whole documents, or one piece of a long document from a text file."""

    texts: list[str]
    origins: Sequence[Origins]
    kept: Mapping[str, Sequence[object]] = {}
    """The values of each field in `keep`."""
    bad: Sequence[BadRecord] = ()
    piece: Piece | None = None
    from_text_files: bool = False


class UnparsedRecords(NamedTuple):
    """Consecutive records of one file. The worker parses them, since one thread could not parse fast enough."""

    file_name: str
    batch: LazyRecordBatch


Task = Documents | UnparsedRecords


class TextForHashing(NamedTuple):
    """The bytes that a task adds to its shard's `text_sha256`, by which a later run recognizes the text.

    They are each document's text, origin and kept values. This is a released format.
    """

    data: bytes
    ends: np.ndarray
    """Where each document ends in `data`."""
    sizes: np.ndarray
    """The running total of the documents' sizes, which decides where a shard ends."""


class TaskResult(NamedTuple):
    """What a worker returns for one task."""

    documents: int
    """How many documents end in this task."""
    chunk: TokenChunk | None
    """The ids, or None if the task was only read. Its columns still hold Python objects."""
    text: TextForHashing | None
    """None if the corpus stays in memory."""
    bad: Sequence[BadRecord]
    warnings: dict[str, str]
    """Messages by kind. A run gives only the first of each kind."""

    def first(self, count: int) -> "TaskResult":
        """Returns the result as if the input had ended with the task's first `count` documents."""
        chunk, text = self.chunk, self.text
        if chunk and chunk.ends is not None:
            chunk = chunk.cut(int(chunk.ends[count - 1]))[0]
        if text:
            text = TextForHashing(text.data[: text.ends[count - 1]], text.ends[:count], text.sizes[:count])
        return TaskResult(count, chunk, text, [bad for bad in self.bad if bad[0] < count], self.warnings)


def run_task(settings: Settings, task: Task, encode: bool) -> TaskResult:
    """Runs one task. Without `encode` it is only read, to compare its text with that of an earlier run."""
    documents = task if isinstance(task, Documents) else _parse(task, settings)
    warnings: dict[str, str] = {}
    return TaskResult(
        documents=0 if documents.piece and not documents.piece.last else len(documents.texts),
        chunk=_encode(documents, settings, warnings) if encode else None,
        text=None if settings.shard_size is None else _text_for_hashing(documents),
        bad=documents.bad,
        warnings=warnings,
    )


def _parse(task: UnparsedRecords, settings: Settings) -> Documents:
    batch = task.batch.read()
    unit, numbers = ("line", batch.lines) if batch.entries is None else ("record", batch.entries)
    texts: list = batch.texts(settings.field)
    if not settings.keep and isinstance(numbers, range) and set(map(type, texts)) == {str}:
        return Documents(texts, [Origins(task.file_name, unit, numbers.start, len(numbers))])

    kept: dict[int, list] = {}  # The kept values of each good record, by its index.
    bad: list[BadRecord] = []
    for index, text in enumerate(texts):
        try:
            if isinstance(text, DataError):
                raise text
            record, place = batch.records[index], batch.place(index)
            kept[index] = [kept_value(record, place, name) for name in settings.keep]
        except DataError as error:
            bad.append((len(kept), error.with_traceback(None)))
            if not settings.skip_bad:
                break
    return Documents(
        [texts[index] for index in kept],
        origins_of(task.file_name, unit, np.array(numbers)[list(kept)]),
        {name: [values[n] for values in kept.values()] for n, name in enumerate(settings.keep)},
        bad,
    )


# Encoding


def _encode(documents: Documents, settings: Settings, warnings: dict[str, str]) -> TokenChunk:
    """Returns the ids of the documents. Each has the end id after it, and the start id if that was asked for."""
    encoder, piece = settings.encoder, documents.piece
    _warn_of_end_token_as_text(documents, encoder, warnings)
    if piece:
        ids, lengths = _encode_pieces([piece], _describe_origin(documents, 0), encoder, warnings)
    else:
        ids, lengths = _encode_documents(documents, encoder, warnings)
    if encoder.is_user_object and ids.max(initial=0) > np.iinfo(settings.dtype).max:
        raise DataError(
            f"{encoder.name} gave the id {ids.max():,}, but says that its vocab_size is "
            f"{encoder.engine.size:,}. Set vocab_size to one more than its largest id."
        )
    ids = ids.astype(settings.dtype)
    if settings.bos_id is not None and not (piece and piece.context_ids):
        ids, lengths = np.insert(ids, offsets(lengths), settings.bos_id), lengths + 1
    if piece and not piece.last:
        return TokenChunk(ids, lengths[:0], columns={})
    columns = {name: np.array(values, object) for name, values in documents.kept.items()}
    return TokenChunk(ids, lengths.cumsum(), columns=columns, origins=documents.origins)


def _encode_documents(documents: Documents, encoder: Encoder, warnings: dict[str, str]) -> Encoded:
    """Encodes the documents in one call, except for long ones, which are encoded in pieces."""
    texts, start, parts = documents.texts, 0, []
    lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    for index in np.flatnonzero(lengths > long_documents.PIECE_SIZE).tolist():
        where = _describe_origin(documents, index)
        pieces = long_documents.pieces_for(encoder, [texts[index]], where)
        parts.append(encoder.encode(texts[start:index], encoder.eos_id))
        parts.append(_encode_pieces(pieces, where, encoder, warnings))
        start = index + 1
    return joined([*parts, encoder.encode(texts[start:], encoder.eos_id)])


def _encode_pieces(
    pieces: Iterable[Piece], where: str, encoder: Encoder, warnings: dict[str, str]
) -> Encoded:
    parts = []
    for piece in pieces:
        if not (encoder.engine.cuts_exactly or piece.last or piece.context_ids):
            warnings["encoded in pieces"] = (
                f"{where} has over {long_documents.LONGEST_PIECE:,} characters, so it is encoded in pieces. Where "
                f"two ways to split a word score almost the same, {encoder.name} may choose differently than it "
                "would for the whole text. The ids still decode to the same text."
            )
        parts.append(long_documents.encode_piece(encoder, piece))
    return Encoded(np.concatenate(parts), np.array([sum(map(len, parts))]))


def _warn_of_end_token_as_text(documents: Documents, encoder: Encoder, warnings: dict[str, str]) -> None:
    """People write `<|endoftext|>` between documents, but a special token's spelling is encoded as plain text."""
    texts = documents.texts
    markers = {token for token, i in encoder.specials.items() if i in (encoder.eos_id, encoder.bos_id)}
    for marker in sorted(markers | {END_OF_TEXT}):
        if documents.from_text_files:
            # Searching for one character is much faster than searching for several.
            found = (n for n, text in enumerate(texts) if marker[0] in text and marker in text)
            if (index := next(found, None)) is not None:
                warnings["end token in a text file"] = (
                    f"{_describe_origin(documents, index)} contains {marker!r}, which is encoded as plain text and "
                    f"does not end a document. If it separates documents, pass separator={marker!r} "
                    f"(--separator {marker!r})."
                )
        elif len(texts) > 1 and all(marker in text[-64:] for text in texts[:16]):
            warnings["end token in records"] = (
                f"Records end with {marker!r}, starting with {_describe_origin(documents, 0)}. It is encoded as "
                "plain text, and the real end id is added after it. Remove it from the records."
            )


def _describe_origin(documents: Documents, index: int) -> str:
    for file, unit, first, count in documents.origins:
        if index < count:
            return ", ".join(filter(None, [file, unit and f"{unit} {first + index}"]))
        index -= count
    raise IndexError(index)


# Hashing


def _text_for_hashing(documents: Documents) -> TextForHashing:
    piece = documents.piece
    texts = [piece.own_text.encode()] if piece else list(map(str.encode, documents.texts))
    if piece and not piece.last:
        return TextForHashing(texts[0], np.empty(0, np.int64), np.empty(0, np.int64))
    suffixes = _hash_suffixes(documents)
    sizes, suffix_sizes = (np.fromiter(map(len, parts), np.int64, len(parts)) for parts in (texts, suffixes))
    interleaved = texts + suffixes
    interleaved[0::2], interleaved[1::2] = texts, suffixes
    return TextForHashing(b"".join(interleaved), (sizes + suffix_sizes).cumsum(), (sizes + 1).cumsum())


def _hash_suffixes(documents: Documents) -> list[bytes]:
    """Returns what follows each text in the hash. The delimiter 0xFF never occurs in UTF-8."""
    suffixes: list[bytes] = []
    for file, unit, first, count in documents.origins:
        suffixes += map(_origin_format(file, unit).__mod__, range(first, first + count))
    for name, values in documents.kept.items():
        suffixes = [b"%b%a=%a\xff" % (old, name, value) for old, value in zip(suffixes, values, strict=True)]
    return suffixes


@functools.lru_cache(maxsize=64)
def _origin_format(file: str, unit: str | None) -> bytes:
    return b"\xff" + json.dumps([file, unit]).encode().replace(b"%", b"%%") + b"%d\xff"
