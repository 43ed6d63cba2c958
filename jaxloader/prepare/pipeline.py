"""Sends the tasks of a part to the workers, takes their results in order, and writes them as shards.

The output depends only on the input and the options. It never depends on how the input was cut into tasks, or on
which worker ran them.
"""

import collections
import contextlib
import contextvars
import hashlib
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from jaxloader.corpus.columns import as_column
from jaxloader.corpus.manifest import ShardEntry
from jaxloader.corpus.output import Chunk
from jaxloader.corpus.writer import ShardWriter
from jaxloader.errors import DataError
from jaxloader.prepare import checkpoints
from jaxloader.prepare.checkpoints import Checkpoint
from jaxloader.prepare.inputs import Part
from jaxloader.prepare.reading import read_tasks
from jaxloader.prepare.tasks import Settings, Task, TaskResult
from jaxloader.processes import ahead
from jaxloader.storage.locations import Location
from jaxloader.storage.locks import Lock

NAMED_BAD_RECORDS = 5
"""How many of the skipped records are named in the warning."""
READER_THREAD_FROM = 9
"""With this many tasks in flight, one thread cannot both read and write fast enough."""
PUBLISH_THREADS = 4
"""Publishing a small shard is mostly waiting for the disk or the bucket, so several are published at once."""
_PUBLISH_BYTES = 1 << 26  # The most text whose shards are published at once, unless one shard has more.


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


@dataclass
class PartResult:
    """The shards and the skipped records of one part."""

    checkpoint: Checkpoint
    reused: int = 0
    """How many of the shards an earlier run had finished."""
    stale: bool = False
    """Whether an earlier run had made shards of this part from other text, or with another tokenizer."""


# Results in order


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
    with ThreadPoolExecutor(1, "jaxloader-read") as reader:
        coming = ahead((reader.submit(context.run, next, tasks, None) for _ in itertools.count()), 2)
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


def with_typed_columns(chunk: Chunk) -> Chunk:
    """Converts a chunk's columns from Python objects to arrays of numbers or text."""
    try:
        return chunk._replace(
            columns={name: as_column(values, name) for name, values in chunk.columns.items()}
        )
    except TypeError as error:
        where = f"{file}: " if chunk.origins and (file := chunk.origins[0].file) else ""
        raise DataError(f"{where}{error} Give that field the same type in every record.") from None


# Shards


class ShardSlice(NamedTuple):
    """What one task adds to one shard."""

    chunk: Chunk | None
    text_sha256: str | None
    """The hash of the shard's text, if this slice ends the shard."""
    next_task: int
    """The number of the task that holds the next slice."""


def slice_into_shards(results: Iterable[TaskResult], shard_size: int) -> Iterator[ShardSlice]:
    """Cuts results where shards end. A shard ends with the document that brings its text to `shard_size` bytes."""
    digest, filled, number = hashlib.sha256(), 0, 0
    for number, result in enumerate(results):
        assert result.text is not None
        chunk, data, ends, sizes = result.chunk, memoryview(result.text.data), *result.text[1:]
        taken = start = 0  # How many of the task's documents, and of its bytes, earlier shards have taken.
        while (last := int(sizes.searchsorted(shard_size - filled))) < len(sizes):
            digest.update(data[start : ends[last]])
            head = None
            if chunk and chunk.ends is not None:
                head, chunk = chunk.cut(chunk.ends[last - taken])
            taken, start = last + 1, ends[last]
            yield ShardSlice(head, digest.hexdigest(), number + (taken == len(sizes)))
            digest, filled = hashlib.sha256(), -int(sizes[last])
        digest.update(data[start:])
        filled += int(sizes[-1]) if len(sizes) else len(data)  # A piece of a long document has no sizes.
        if start < len(data):
            yield ShardSlice(chunk, None, number + 1)
    if filled:
        yield ShardSlice(None, digest.hexdigest(), number + 1)


def write_part(lock: Lock, pipeline: Pipeline, part: Part, max_tokens: int | None = None) -> PartResult:
    """Writes the shards of a part, except those that an earlier run has finished."""
    folder, settings = lock.folder, pipeline.settings
    key, resumable = checkpoints.part_key(settings, part), part.records is None
    budget = math.inf if max_tokens is None else max_tokens

    old = checkpoints.load(folder, part.number) if resumable else None
    matches = old and old.key == key and (settings.skip_bad or not old.skipped) and old.tokens < budget
    if old and matches and checkpoints.is_intact(folder, old):
        pipeline.on_progress(part.number, part.size if max_tokens is None else old.tokens)
        return PartResult(old, reused=len(old.shards))

    finished, first_task, stale = (
        _finished_shards(folder, pipeline, part, budget) if resumable else ([], 0, False)
    )
    checkpoint, limit = Checkpoint(key, list(finished)), None
    if max_tokens is not None:
        limit = Limit(
            max_tokens - checkpoint.tokens, after_documents=sum(shard.documents for shard in finished)
        )

    def on_published(index: int, shard: ShardEntry) -> None:
        checkpoint.shards.append(shard)
        # A shard that the limit has cut short is of no use to a later run.
        if resumable and checkpoint.tokens < budget:
            checkpoints.save(folder, Checkpoint(checkpoints.shard_key(settings), [shard]), part.number, index)

    results = part_results(pipeline, part, checkpoint, first_task, limit)
    _write_shards(lock, settings, part, results, len(finished), on_published)
    if resumable and checkpoint.shards and checkpoint.tokens < budget:
        checkpoints.save(folder, checkpoint, part.number)
    if max_tokens is None:
        pipeline.on_progress(part.number, part.size)
    return PartResult(checkpoint, len(finished), stale)


def _write_shards(
    lock: Lock,
    settings: Settings,
    part: Part,
    results: Iterable[TaskResult],
    first_index: int,
    on_published: Callable[[int, ShardEntry], None],
) -> None:
    """Writes the shards from `first_index` on. Full shards are published in the background, while the next is filled.

    `on_published` is called for each shard in order, with its index.
    """

    def publish(writer: ShardWriter, index: int, text_sha256: str, previous: Future | None) -> None:
        shard = writer.publish(part.number, index, text_sha256)
        if previous:
            previous.result()
        on_published(index, shard)

    assert settings.shard_size is not None
    threads = max(1, min(PUBLISH_THREADS, _PUBLISH_BYTES // settings.shard_size))
    publishing: collections.deque[Future] = collections.deque()
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(threads, "jaxloader-publish") as background:
        index, writer = 0, None
        for chunk, text_sha256, _ in slice_into_shards(results, settings.shard_size):
            if index >= first_index:
                writer = writer or stack.enter_context(ShardWriter(lock.folder, settings.dtype))
                if chunk:
                    # The columns get their types only now, so that values in the next shard have no effect on them.
                    writer.add(with_typed_columns(chunk))
                if text_sha256:
                    if len(publishing) == threads:
                        publishing.popleft().result()
                    lock.check()
                    stack.pop_all()  # Publishing closes the writer.
                    previous = publishing[-1] if publishing else None
                    publishing.append(background.submit(publish, writer, index, text_sha256, previous))
                    writer = None
            index += bool(text_sha256)
        for future in publishing:
            future.result()


def shard_hashes(
    pipeline: Pipeline, part: Part, skips: Checkpoint, limit: Limit | None = None
) -> Iterator[ShardSlice]:
    """Reads a part without encoding it, and yields the last slice of each shard, which has the hash of its text."""
    assert pipeline.settings.shard_size is not None
    slices = slice_into_shards(part_results(pipeline, part, skips, None, limit), pipeline.settings.shard_size)
    return (last for last in slices if last.text_sha256)


def _finished_shards(
    folder: Location, pipeline: Pipeline, part: Part, budget: float
) -> tuple[list[ShardEntry], int, bool]:
    """Finds the first shards of a part that an earlier run made from the same text, within a budget of tokens.

    Also returns the first task that is left to encode, and whether the next shard was made from something else.
    """
    shards: list[ShardEntry] = []
    next_task = 0
    if budget != math.inf:  # The progress is then counted in tokens, and reading makes none.
        pipeline = pipeline._replace(on_progress=lambda number, position: None)
    hashes = shard_hashes(pipeline, part, Checkpoint(""))
    while old := checkpoints.load(folder, part.number, len(shards)):
        if old.key != checkpoints.shard_key(pipeline.settings):
            return shards, next_task, True
        budget -= old.tokens
        if budget <= 0 or not checkpoints.is_intact(folder, old):
            break
        new = next(hashes, None)
        if new is None or [new.text_sha256] != [shard.text_sha256 for shard in old.shards]:
            return shards, next_task, True
        shards += old.shards
        next_task = new.next_task
    return shards, next_task, False


def write_parts_in_order(
    lock: Lock, pipeline: Pipeline, parts: Iterable[Part], max_tokens: int | None
) -> list[PartResult]:
    """Writes one part after another, until they run out or hold `max_tokens` tokens."""
    results = []
    for part in parts:
        results.append(result := write_part(lock, pipeline, part, max_tokens))
        if max_tokens is not None and (max_tokens := max_tokens - result.checkpoint.tokens) <= 0:
            break
    return results
