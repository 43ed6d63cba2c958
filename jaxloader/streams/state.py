"""A stream's part of an iterator's state. docs/reference/streams.md specifies the format."""

from __future__ import annotations

from typing import Annotated, Any

import msgspec

from jaxloader.streams.chunks import ChunkStart
from jaxloader.streams.source import CountedChunk, Progress, StreamSource

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class SavedStream(msgspec.Struct):
    """The shape of what `saved_stream` returns."""

    chunks: list[Annotated[list[_Count], msgspec.Meta(min_length=2)]]
    fingerprint: dict[str, str | int | bool | None]


def saved_stream(source: StreamSource, rows_drawn: int) -> dict[str, Any]:
    """Returns how far the stream has been read once this many rows are drawn, in plain Python values."""
    chunks, fingerprint = source.progress(rows_drawn)
    return {
        "chunks": [[rows, start.epoch, *start.bookmark] for start, rows, _ in chunks],
        "fingerprint": dict(fingerprint),
    }


def parse(
    saved: SavedStream | None, source: StreamSource, rows_drawn: int, epochs: int | None
) -> Progress | None:
    """Undoes `saved_stream`. Returns None if no run with these `epochs` can have saved that after `rows_drawn`."""
    if saved is None or not saved.chunks:
        return None
    chunks, epoch, number, stop = [], 0, 0, 0
    for rows, saved_epoch, *bookmark in saved.chunks:
        if number and saved_epoch == epoch + 1:
            epoch, number = saved_epoch, 0
        if saved_epoch != epoch:
            return None
        chunks.append(CountedChunk(ChunkStart(epoch, number, tuple(bookmark)), rows, stop := stop + rows))
        number += 1
    is_finished = epoch + 1 == epochs
    holds_last_row = stop - chunks[-1].rows < rows_drawn and (rows_drawn <= stop or is_finished)
    if not holds_last_row or not all(source.accepts(chunk.start) for chunk in chunks):
        return None
    return Progress(chunks, saved.fingerprint)
