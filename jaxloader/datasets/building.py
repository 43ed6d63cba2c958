"""Runs a `ChunkEncoder` over all of a dataset's records, in this process or in worker processes.

The chunks are merged in order, so the result does not depend on their sizes or on where they were encoded.

Worker processes import this module, so it must not import JAX.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import operator
import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import cloudpickle
import numpy as np

from jaxloader.arguments import choice
from jaxloader.datasets.chunks import Arrays, BuildReport, ChunkEncoder, RecordChunk
from jaxloader.datasets.stored import StoredArray
from jaxloader.datasets.token_columns import ColumnChecker
from jaxloader.errors import DataError
from jaxloader.processes import ProcessPool, WorkerDied, ahead, cores
from jaxloader.records import LocatedRecord, RecordLocation, iter_records, record_files
from jaxloader.terminal import progress
from jaxloader.text.engines.base import thread_limit
from jaxloader.text.recipe import Recipe
from jaxloader.text.tokenizer import encoder_of

_CHUNK_CHARACTERS = 2**16 * min(cores(), 16)
_TASK_BYTES = 2**18
_THREADS = 2  # While one chunk's ids are collected under the GIL, the other keeps the cores busy.
_MAX_DEFAULT_WORKERS = 32  # The process that reads the records cannot feed more, and each holds a tokenizer.
_SECONDS_WORTH_WORKERS = 2  # A worker takes about a second to import and to load the tokenizer.
_NO_PLACE = RecordLocation(None, None, 0)


class RecordReader:
    """Reads a user's records once, and lets the first one be looked at beforehand.

    With `on_error="skip"`, a `DataError` stands in `located` for each record that cannot be parsed.
    """

    def __init__(self, records: object, on_error: str = "raise") -> None:
        self.given = records
        self.skip_bad = choice("on_error", on_error, ("raise", "skip")) == "skip"
        self.files = record_files(records) or []
        errors: list[DataError] = []
        self._found = found = iter_records(self.files or records, errors.append if self.skip_bad else None)
        self.located: Iterator[LocatedRecord] = _with_errors(found, errors) if self.skip_bad else found

    @classmethod
    def of(cls, records: object, on_error: str) -> RecordReader:
        """Returns a reader of `records`, which `jaxloader preview` passes as a reader already."""
        return records if isinstance(records, RecordReader) else cls(records, on_error)

    @functools.cached_property
    def first(self) -> object:
        """The first record, or None if there are none."""
        head = []
        for record, place in self.located:
            head.append((record, place))
            if not isinstance(record, DataError):
                break
        else:
            record = None
        self.located = itertools.chain(head, self.located)
        return record

    def close(self) -> None:
        """Closes the file that is being read, if any."""
        if self.files and isinstance(self._found, Generator):
            self._found.close()


def _with_errors(records: Iterator[LocatedRecord], errors: list[DataError]) -> Iterator[LocatedRecord]:
    """Yields `records`, and among them the errors that reading them appends to `errors`."""
    for record in records:
        while errors:
            yield errors.pop(0), _NO_PLACE
        yield record
    yield from ((error, _NO_PLACE) for error in errors)


def encode_records(
    records: RecordReader, encoder: ChunkEncoder, workers: int | None, add: Callable[[Arrays], None]
) -> BuildReport:
    """Encodes the records, and passes the arrays of each chunk to `add`, in order. Memory use stays flat."""
    report, digest, checker = BuildReport(), hashlib.sha256(), ColumnChecker()
    total = None if records.files else operator.length_hint(records.given) or None
    chunks = _encoded_chunks(iter(records.located), total, encoder, workers)
    with (
        progress("Encoding", total, " records") as bar,
        contextlib.closing(records),
        contextlib.closing(chunks),
    ):
        for chunk in chunks:
            checker.merge(chunk.checker)
            if chunk.failure:
                raise chunk.failure
            digest.update(chunk.content)
            chunk.merge_into(report)
            add(chunk.arrays)
            bar.update(chunk.report.records)
    if report.skipped and report.skipped == report.records:
        if report.skipped == 1:
            raise DataError(f"The one record is bad: {report.errors[0]}")
        raise DataError(f"All {report.skipped:,} records are bad. The first: {report.errors[0]}")
    report.records_hash = digest.hexdigest()[:16]
    return report


def encode_in_memory(
    records: RecordReader, encoder: ChunkEncoder, workers: int | None
) -> tuple[dict[str, StoredArray], BuildReport]:
    """Encodes the records, and concatenates the arrays of all chunks."""
    parts = defaultdict(list)

    def add(arrays: Arrays) -> None:
        for name, array in arrays.items():
            parts[name].append(array)

    report = encode_records(records, encoder, workers, add)
    return {name: StoredArray.in_memory(np.concatenate(parts.pop(name))) for name in list(parts)}, report


# Where chunks are encoded


def _encoded_chunks(
    records: Iterator[LocatedRecord], total: int | None, encoder: ChunkEncoder, workers: int | None
) -> Generator[RecordChunk, None, None]:
    """Yields the encoded chunks in order.

    By default it starts in this process. If much work turns out to remain, it starts workers, and hands over to them
    once they are ready. So a small dataset never waits for a process to start.
    """
    if workers is not None and workers > 1:
        with _start_workers(encoder, workers) as pool:
            yield from _in_workers(records, encoder, pool, workers)
        return
    count = workers or min(thread_limit() or cores(), _MAX_DEFAULT_WORKERS)
    # Records that hold ids have 8 bytes of content for each token, and need no tokenizer.
    chunk_size = _CHUNK_CHARACTERS * (1 if encoder.recipe.tokenizer else 4)
    with contextlib.closing(_DeferredWorkers(encoder, count, total)) as deferred:

        def read_until_workers_are_ready() -> Iterator[RecordChunk]:
            while not deferred.ready:
                chunk = encoder.read(records, chunk_size)
                deferred.count_records(chunk.report.records)
                if chunk.report.records or chunk.failure:
                    yield chunk
                if chunk.failure or not chunk.report.records:
                    return

        yield from _in_this_process(read_until_workers_are_ready(), encoder)
        if deferred.pool and deferred.ready:
            yield from _in_workers(records, encoder, deferred.pool, count)


class _DeferredWorkers:
    """Watches a build's progress, and starts `count` workers if enough work remains to pay for starting them."""

    def __init__(self, encoder: ChunkEncoder, count: int, total: int | None) -> None:
        self._encoder, self._count, self._total = encoder, count, total
        self._started, self._done, self._decided = time.monotonic(), 0, count == 1
        self.pool: ProcessPool | None = None
        self._first_reply: Future | None = None

    @property
    def ready(self) -> bool:
        """Whether a worker has loaded the template and the tokenizer."""
        reply = self._first_reply
        return reply is not None and reply.done() and not reply.exception()

    def count_records(self, records: int) -> None:
        """Notes that this process has read some more records."""
        self._done += records
        if self._decided or not records:
            return
        if not _is_worth_workers(time.monotonic() - self._started, self._done, self._total):
            return
        self._decided = True
        if _may_use_workers(self._encoder.recipe):
            # Nobody asked for workers, so if they cannot start, this process goes on alone.
            with contextlib.suppress(OSError, TypeError):
                self.pool = _start_workers(self._encoder, self._count)
                self._first_reply = self.pool.submit(_warm_up)

    def close(self) -> None:
        if self.pool:
            self.pool.close()


def _warm_up(encoder: ChunkEncoder) -> None:
    """Does nothing. A worker runs it only once it has unpickled the encoder."""


def _is_worth_workers(seconds: float, done: int, total: int | None) -> bool:
    """Estimates the time that remains. Without a total, it is taken to be twice the time so far."""
    remaining = seconds * (total - done) / done if total else 2 * seconds
    return seconds > _SECONDS_WORTH_WORKERS / 6 and remaining > _SECONDS_WORTH_WORKERS


def _may_use_workers(recipe: Recipe) -> bool:
    """Returns whether to use workers without being asked. A user's own code always stays in this process."""
    if not recipe.tokenizer:  # Sending a list of ids to a worker costs as much as reading it here.
        return False
    try:
        recipe.key()  # It exists only if the template and the tokenizer are pure data.
    except ValueError:
        return False
    return True


def _in_this_process(chunks: Iterator[RecordChunk], encoder: ChunkEncoder) -> Iterator[RecordChunk]:
    """Tokenizers release the GIL, so earlier chunks are tokenized on threads while later ones are read."""
    if not (encoder.recipe.tokenizer and encoder_of(encoder.recipe.tokenizer).engine.thread_safe):
        yield from map(encoder.encode, chunks)
        return
    with ThreadPoolExecutor(_THREADS, "jaxloader-encode") as threads:
        for future in ahead((threads.submit(encoder.encode, chunk) for chunk in chunks), _THREADS):
            yield future.result()


def _start_workers(encoder: ChunkEncoder, count: int) -> ProcessPool:
    try:
        return ProcessPool(count, encoder)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(
            f"The template or the tokenizer cannot be pickled, so it cannot be sent to worker processes ({error}). "
            "Pass workers=1 to encode in this process."
        ) from error


def _in_workers(
    records: Iterator[LocatedRecord], encoder: ChunkEncoder, pool: ProcessPool, count: int
) -> Iterator[RecordChunk]:
    try:
        for task in ahead(_submit_tasks(records, encoder, pool), 2 * count):
            yield task.result() if isinstance(task, Future) else encoder.encode(task)
    except WorkerDied as error:
        raise WorkerDied(f"{error} Pass fewer workers, or workers=1 to encode in this process.") from None


def _submit_tasks(
    records: Iterator[LocatedRecord], encoder: ChunkEncoder, pool: ProcessPool
) -> Iterator[Future | RecordChunk]:
    """Yields a future for each chunk that is sent to a worker, or a chunk that had to be read here."""
    pickled, size = list[bytes](), 0
    while True:
        local = None
        try:
            raw, place = next(records)
        except StopIteration:
            break
        except Exception as error:
            local = RecordChunk(failure=error)
        else:
            try:  # At once, because a generator may fill the same dict or list again.
                pickled.append(cloudpickle.dumps((raw, tuple(place))))
                size += len(pickled[-1])
            except Exception:
                local = encoder.read(iter([(raw, place)]))
        if pickled and (local or size >= _TASK_BYTES):
            yield pool.submit(_encode_in_worker, pickled)
            pickled, size = [], 0
        if local:
            yield local
            if local.failure:
                return
    if pickled:
        yield pool.submit(_encode_in_worker, pickled)


def _encode_in_worker(encoder: ChunkEncoder, pickled: list[bytes]) -> RecordChunk:
    return encoder.encode(
        encoder.read((raw, RecordLocation(*place)) for raw, place in map(pickle.loads, pickled))
    )
