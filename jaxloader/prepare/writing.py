"""Writes the results of a part as shards, and resumes from the shards that an earlier run has finished.

Where a shard ends depends only on the text, and never on how the input was cut into tasks.
"""

import collections
import contextlib
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from jaxloader.corpus.manifest import ShardEntry
from jaxloader.corpus.output import TokenChunk
from jaxloader.corpus.writer import ShardWriter
from jaxloader.prepare import checkpoints
from jaxloader.prepare.checkpoints import Checkpoint
from jaxloader.prepare.inputs import Part
from jaxloader.prepare.pipeline import Limit, Pipeline, part_results, with_typed_columns
from jaxloader.prepare.tasks import Settings, TaskResult
from jaxloader.storage.locations import Location
from jaxloader.storage.locks import Lock

PUBLISH_THREADS = 4
"""Publishing a small shard is mostly waiting for the disk or the bucket, so several are published at once."""
_PUBLISH_BYTES = 1 << 26  # The most text whose shards are published at once, unless one shard has more.


@dataclass
class PartResult:
    """The shards and the skipped records of one part."""

    checkpoint: Checkpoint
    reused: int = 0
    """How many of the shards an earlier run had finished."""
    stale: bool = False
    """Whether an earlier run had made shards of this part from other text, or with another tokenizer."""


class ShardSlice(NamedTuple):
    """What one task adds to one shard."""

    chunk: TokenChunk | None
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
