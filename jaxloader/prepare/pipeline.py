"""Sends the tasks of a part to the workers, and takes their results in order.

The output depends only on the input and the options. It never depends on how the input was cut into tasks, or on
which worker ran them.
"""

import collections
import contextlib
import contextvars
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from jaxloader.corpus.columns import as_column
from jaxloader.corpus.output import TokenChunk
from jaxloader.errors import DataError
from jaxloader.prepare.checkpoints import Checkpoint
from jaxloader.prepare.inputs import Part
from jaxloader.prepare.reading import read_tasks
from jaxloader.prepare.tasks import Settings, Task, TaskResult
from jaxloader.processes import ahead

NAMED_BAD_RECORDS = 5
"""How many of the skipped records are named in the warning."""
READER_THREAD_FROM = 9
"""With this many tasks in flight, one thread cannot both read and write fast enough."""


class Workers(NamedTuple):
    """Threads, processes or a cluster."""

    submit: Callable[[Task, bool], Callable[[], TaskResult]]
    """Starts `run_task` with a task and its `encode` argument. Returns a function that waits for the result."""
    in_flight: int
    """How many tasks one reader may have submitted ahead of the one that it waits for."""


class Pipeline(NamedTuple):
    """All that is needed to process a part."""

    settings: Settings
    workers: Workers
    on_progress: Callable[[int, int], None]
    """Takes a part's number, and how far it has got: in tokens under a `Limit`, else in bytes or records."""
    on_warning: Callable[[str, str], None]
    """Takes the kind of a warning, and its message."""


class Limit(NamedTuple):
    """Stop after the document that brings the count to this many tokens, or to this many documents."""

    tokens: int | None = None
    documents: int | None = None
    after_documents: int = 0
    """The count of tokens starts after this many documents."""


def part_results(
    pipeline: Pipeline, part: Part, skips: Checkpoint, encode_from: int | None = 0, limit: Limit | None = None
) -> Iterator[TaskResult]:
    """Yields the result of each task of a part, in order.

    Args:
        pipeline: the settings, the workers and the callbacks.
        part: the part to read.
        skips: counts the bad records that are skipped. Without `skip_bad`, a bad record's error is raised.
        encode_from: tasks before the one with this number are only read. With None, all are only read.
        limit: where to stop. What is wrong with the input after that point is not reported.
    """
    results = _run_tasks(pipeline, part, encode_from)
    with contextlib.closing(results):
        for result, position in results if limit is None else _stop_at(limit, results):
            for kind, message in result.warnings.items():
                pipeline.on_warning(kind, message)
            yield result
            _count_bad_records(result, pipeline.settings, skips)
            pipeline.on_progress(part.number, position)


def _run_tasks(
    pipeline: Pipeline, part: Part, encode_from: int | None
) -> Generator[tuple[TaskResult, int], None, None]:
    workers, tasks = pipeline.workers, read_tasks(part, pipeline.settings)
    # A user's iterable stays on the user's thread.
    if workers.in_flight >= READER_THREAD_FROM and part.files:
        tasks = _read_in_background(tasks)
    pending: collections.deque[tuple[Callable[[], TaskResult], int]] = collections.deque()
    error = None
    for number in itertools.count():
        try:
            task, position = next(tasks)
        except StopIteration:
            break
        except Exception as reading_error:
            error = reading_error  # It comes after the pending tasks, in which a limit may be reached.
            break
        pending.append((workers.submit(task, encode_from is not None and number >= encode_from), position))
        if len(pending) > workers.in_flight:
            wait, position = pending.popleft()
            yield wait(), position
    while pending:
        wait, position = pending.popleft()
        yield wait(), position
    if error:
        raise error


def _read_in_background(tasks: Iterator[tuple[Task, int]]) -> Iterator[tuple[Task, int]]:
    context = contextvars.copy_context()  # For the settings of `warn`.

    def read() -> tuple[Task, int] | None:
        return context.run(lambda: next(tasks, None))

    with ThreadPoolExecutor(1, "jaxloader-read") as reader:
        coming = ahead((reader.submit(read) for _ in itertools.count()), 2)
        while item := next(coming).result():
            yield item


def _stop_at(limit: Limit, results: Iterable[tuple[TaskResult, int]]) -> Iterator[tuple[TaskResult, int]]:
    """Cuts the results off at the limit. Yields each with the number of tokens that have been counted."""
    documents = tokens = 0
    for result, _ in results:
        needed = None if limit.documents is None else limit.documents - documents
        if limit.tokens is not None and result.chunk and result.chunk.ends is not None:
            uncounted = min(max(0, limit.after_documents - documents), result.documents)
            tokens -= int(result.chunk.ends[uncounted - 1]) if uncounted else 0
            needed = 1 + int(result.chunk.ends.searchsorted(limit.tokens - tokens))
            tokens += len(result.chunk.ids)
        if needed is not None and needed <= result.documents:
            yield result.first(needed), limit.tokens or 0
            return
        documents += result.documents
        yield result, tokens


def _count_bad_records(result: TaskResult, settings: Settings, skips: Checkpoint) -> None:
    errors = [error for _, error in result.bad]
    if errors and not settings.skip_bad:
        errors[0].add_note(
            "To skip and count what cannot be read, pass --skip-bad (skip_bad=True in Python)."
        )
        raise errors[0]
    skips.skipped += len(errors)
    skips.examples += map(str, errors[: NAMED_BAD_RECORDS - len(skips.examples)])


def with_typed_columns(chunk: TokenChunk) -> TokenChunk:
    """Converts a chunk's columns from Python objects to arrays of numbers or text."""
    try:
        return chunk._replace(
            columns={name: as_column(values, name) for name, values in chunk.columns.items()}
        )
    except TypeError as error:
        where = f"{file}: " if chunk.origins and (file := chunk.origins[0].file) else ""
        raise DataError(f"{where}{error} Give that field the same type in every record.") from None
