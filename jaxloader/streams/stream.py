"""`stream`, and the immutable description of a stream that it returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxloader.arguments import choice, integer
from jaxloader.datasets.mixture import StreamedDataset
from jaxloader.records import record_files
from jaxloader.sampling.plan import Plan
from jaxloader.storage.locations import Location
from jaxloader.streams.building import Build, ChunkBuilder
from jaxloader.streams.chunks import ChunkReader, FileChunks, FunctionChunks
from jaxloader.streams.source import StreamSource
from jaxloader.terminal import counted, warn

_MAX_BUFFER = 2**40


def stream(
    inputs: Any,
    build: Callable[[list[Any]], Any],
    *,
    buffer: int = 2**26,
    on_error: str = "raise",
    storage_options: Mapping[str, object] | None = None,
) -> Stream:
    """Makes a dataset that is built while you train, from records that are too many to prepare first.

    The records are read in chunks, and `build` turns each chunk into an ordinary dataset. In an epoch, every record
    is given to `build` once, and every row that it makes is drawn once. A run can be resumed exactly, on any number
    of hosts. Only the list of files is read here; a `DataLoader` builds the first chunk.

    Args:
        inputs: Record files, as for `load_records`: a file, folder, glob or URL, or a list of those. Or a function
            from a chunk's number, counted from 0, to its records, which returns None after the last chunk.
        build: A function from a list of records to one of jaxloader's datasets. It must be deterministic, because
            it may be called again with the same records, on any thread.
        buffer: About how many bytes of values a chunk of files holds. The first chunks of a run are smaller.
        on_error: "raise", or "skip" to leave out records that cannot be read.
        storage_options: Credentials and settings for a bucket or a server, as fsspec takes them.

    Returns:
        A stream to pass to `DataLoader` or `mix`. It has no length, and holds no progress of its own.

    >>> import jaxloader as jl
    >>> def records(chunk):
    ...     return [{"text": f"{n} + {n} = {2 * n}"} for n in range(100 * chunk, 100 * chunk + 100)]
    >>> def build(records):
    ...     return jl.TokenDataset(jl.tokenize(records, "bytes"), 9, stride=9)
    >>> batch = jl.DataLoader(jl.stream(records, build), batch_size=4).batch(0)
    >>> bytes(batch.inputs[0].tolist())
    b'0 + 0 = 0'
    """
    if not callable(build):
        raise TypeError(f"build must be a function from a list of records to a dataset, not {build!r:.60}.")
    buffer = integer("buffer", buffer, 1, _MAX_BUFFER)
    skip_bad = choice("on_error", on_error, ("raise", "skip")) == "skip"
    if callable(inputs):
        return Stream(inputs, build, buffer, skip_bad)
    if (locations := record_files(inputs, storage_options)) is None:
        raise TypeError(
            "inputs must be a file, folder, glob or URL, a list of those, or a function from a chunk's number to its "
            f"records, not {inputs!r:.60}. If the records are in memory, call build(records) and use that dataset."
        )
    files = tuple((location, location.info().size) for location in locations)
    if empty := [location for location, size in files if not size]:
        warn(f"The stream has {counted(len(empty), 'empty file')}, such as {empty[0]}.")
    return Stream(files, build, buffer, skip_bad)


@dataclass(frozen=True, eq=False, repr=False)
class Stream(StreamedDataset):
    """A series of datasets that a loader builds one at a time. See `stream`."""

    _inputs: Sequence[tuple[Location, int]] | Callable[[int], Any]
    _build: Build
    _buffer: int
    _skip_bad: bool

    def __repr__(self) -> str:
        if callable(self._inputs):
            return f"Stream(from {getattr(self._inputs, '__name__', 'a function')})"
        size = counted(sum(size for _, size in self._inputs), "byte")
        return f"Stream({counted(len(self._inputs), 'file')} of {size}, buffer={self._buffer:,})"

    def _open(self, seed: int | None, epochs: int | None, label: str) -> StreamSource:
        reader: ChunkReader
        if callable(self._inputs):
            reader = FunctionChunks(self._inputs, self._skip_bad)
        else:
            reader = FileChunks(self._inputs, self._buffer, seed, self._skip_bad)
        return StreamSource(ChunkBuilder(reader, self._build, seed, label), epochs)


def open_stream(data: Stream, plan: Plan, name: str) -> StreamSource:
    """Returns a new source for the loader with this plan, which calls the stream `name`. Builds the first chunk."""
    seed = None if plan.order == "sequential" else plan.seeds[plan.names.index(name)]
    return data._open(seed, plan.epochs, f"the stream {name!r}" if len(plan.names) > 1 else "the stream")
