"""`tokenize`, which turns text into a corpus in a folder or in memory."""

import contextlib
import functools
import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypedDict, Unpack, overload

from jaxloader.arguments import flag, integer
from jaxloader.corpus.columns import parse_keep
from jaxloader.corpus.corpus import Corpus
from jaxloader.corpus.formats.folder import open_shard
from jaxloader.corpus.manifest import Manifest, TokenizerInfo
from jaxloader.corpus.output import Summary, summarize
from jaxloader.corpus.writer import (
    OVERWRITE,
    existing_corpus,
    locked_for_writing,
    remove_leftovers,
    write_manifest,
)
from jaxloader.errors import DataError
from jaxloader.prepare import ray_cluster, workers
from jaxloader.prepare.checkpoints import Checkpoint
from jaxloader.prepare.in_memory import CorpusBuilder
from jaxloader.prepare.inputs import Part, group_into_parts, list_inputs, paths_or_records, total_size
from jaxloader.prepare.pipeline import (
    NAMED_BAD_RECORDS,
    Limit,
    Pipeline,
    Workers,
    part_results,
    with_typed_columns,
)
from jaxloader.prepare.separators import MAX_SEPARATOR
from jaxloader.prepare.tasks import Settings
from jaxloader.prepare.verification import check_files
from jaxloader.prepare.writing import PartResult, shard_hashes, write_part, write_parts_in_order
from jaxloader.records.load import has_record_suffix
from jaxloader.storage.discovery import StorageOptions, locate_output_folder
from jaxloader.storage.locations import Location
from jaxloader.storage.locks import Lock
from jaxloader.terminal import counted, progress, recorded_warnings, warn
from jaxloader.text.encoder import Encoder, check_text
from jaxloader.text.tokenizer import encoder_of, load_tokenizer

Path = str | os.PathLike[str]
Inputs = Path | Iterable[Path] | Iterable[Mapping[str, Any]] | Any

LONG_RUN = 1 << 24
"""From this many bytes of input, it is worth telling the user that a faster tokenizer exists."""

_BYTES_PER_TOKEN = 4  # A rough figure, used only to plan the work.
_ITERABLE_SHARD_SIZE = 1 << 28


class _Options(TypedDict, total=False):
    """The keyword arguments of `tokenize`, for its overloads."""

    field: str
    workers: int | None
    ray: str | None
    skip_bad: bool
    overwrite: bool
    shard_size: int | None
    storage_options: StorageOptions
    keep: str | Iterable[str] | None
    bos: bool
    separator: str | None
    max_tokens: int | None


@overload
def tokenize(inputs: Inputs, tokenizer: object, out: Path, **options: Unpack[_Options]) -> Summary: ...
@overload
def tokenize(inputs: Inputs, tokenizer: object, out: None = None, **options: Unpack[_Options]) -> Corpus: ...
def tokenize(
    inputs: Inputs,
    tokenizer: object,
    out: Path | None = None,
    *,
    field: str = "text",
    workers: int | None = None,
    ray: str | None = None,
    skip_bad: bool = False,
    overwrite: bool = False,
    shard_size: int | None = None,
    storage_options: StorageOptions = None,
    keep: str | Iterable[str] | None = None,
    bos: bool = False,
    separator: str | None = None,
    max_tokens: int | None = None,
) -> Summary | Corpus:
    """Tokenizes text files or records, into a corpus folder or into memory.

    Each record is one document. So is each text file, unless there is a `separator`. The tokenizer's end id is
    added after each document.

    If a run over files is interrupted, the same call resumes from the finished shards. A run over an iterable
    starts again. If `out` already holds the same corpus, the call leaves it as it is.

    Args:
        inputs: a file, folder, glob or URL, or a list of those. Or any iterable of records: dicts, a Hugging Face
            dataset (streaming or not), a table, or a Grain pipeline. A string is always a path.
        tokenizer: anything that `load_tokenizer` takes. It must have an end id.
        out: the folder or URL to write. Without it, the corpus is kept in memory.
        field: the field that holds a record's text.
        workers: how many threads or processes encode. The default is one for each core, or just one for an
            object with only `encode`, which may not be thread-safe. It never changes the output.
        ray: the address of a Ray cluster to do the work on, or "auto".
        skip_bad: skip and count records and text files that cannot be read, instead of raising an error.
        overwrite: replace the corpus in `out`. Other files in that folder are never deleted.
        shard_size: the bytes of text in a shard. By default it grows with the input.
        storage_options: settings for the fsspec filesystem of URLs.
        keep: fields of the records to store as the corpus's `columns`. They may be numbers, booleans or text.
        bos: also put the tokenizer's start id before each document.
        separator: the text between the documents of a text file, such as "<|endoftext|>". It is dropped, with
            the line ends next to it, and so are empty documents. A newline gives one document for each line.
        max_tokens: stop after the document that brings the corpus to this many tokens.

    Returns:
        Without `out`, a `Corpus`. With it, a summary that has `path`, `dtype`, `tokens`, `documents`, `shards`,
        `reused` and `skipped`, and that `load_tokens` takes in place of the path.

    >>> corpus = tokenize([{"text": "Hi"}, {"text": "there"}], "bytes")
    >>> corpus[:3].tolist(), list(corpus.document_ends)
    ([72, 105, 256], [3, 9])

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = pathlib.Path(folder, "stories.txt").write_text("One. ## Two. ## Three.")
    ...     tokenize(f"{folder}/stories.txt", "bytes", f"{folder}/corpus", separator=" ## ").documents
    3
    """
    if not isinstance(field, str):
        raise TypeError(f"field must be the name of a field, not {field!r:.60}")
    if not isinstance(ray, str | None):
        raise TypeError(f'ray must be the address of a cluster, or "auto", not {ray!r:.60}')
    workers = None if workers is None else integer("workers", workers, 1, 4096 if ray is None else None)
    shard_size = None if shard_size is None else integer("shard_size", shard_size, 1)
    max_tokens = None if max_tokens is None else _token_count(max_tokens)
    skip_bad, overwrite = flag("skip_bad", skip_bad), flag("overwrite", overwrite)
    keep, bos = parse_keep(keep), flag("bos", bos)
    if separator is not None:
        _check_separator(separator)

    folder = None if out is None else locate_output_folder(out, storage_options)
    source = paths_or_records(inputs)
    if folder is None and source == []:
        source, separator = iter(()), None
    if isinstance(source, list):
        files = list_inputs(source, storage_options, folder)
        shard_size = shard_size or _default_shard_size(total_size(files))
        parts = group_into_parts(files, shard_size)
    else:
        shard_size, parts = shard_size or _ITERABLE_SHARD_SIZE, [Part(0, records=source)]
    if separator is not None and all(has_record_suffix(f.location) for part in parts for f in part.files):
        raise ValueError(
            "separator applies only to text files, but the inputs are all records. Each record is one document: "
            "split its text first."
        )
    existing = folder and existing_corpus(folder, overwrite)

    encoder = _load_encoder(tokenizer, bos)
    settings = Settings(
        encoder=encoder,
        field=field,
        keep=keep,
        separator=separator,
        bos_id=encoder.bos_id if bos else None,
        skip_bad=skip_bad,
        shard_size=None if folder is None else shard_size,
        task_size=_task_size(encoder, shard_size, max_tokens),
    )
    job = _Job(settings, parts, max_tokens, workers, ray, _record_count(inputs))
    if folder is None:
        return _to_memory(job)
    if existing:
        return _keep_existing(job, folder, existing)
    with locked_for_writing(folder, overwrite, resuming=job.reads_files) as lock:
        results = _write_parts(job, lock)
        if isinstance(source, list):
            _refuse_changed_files(parts, source, storage_options, folder)
        manifest = _manifest(job, results)
        write_manifest(lock, manifest)
    if any(result.stale for result in results):
        warn(
            f"The inputs, the tokenizer or the options had changed since the unfinished run in {folder}, so the "
            "affected shards were made again."
        )
    if skipped := _describe_skipped([result.checkpoint for result in results]):
        warn(skipped)
    return summarize(str(folder), manifest, reused=sum(result.reused for result in results))


# The arguments


def _token_count(value: object) -> int:
    """People write large counts as floats, such as 20e6."""
    return integer("max_tokens", int(value) if isinstance(value, float) and value.is_integer() else value, 1)


def _record_count(inputs: object) -> int:
    """Returns the total for the progress bar, or 0. A streaming dataset's `__len__` may raise any error."""
    try:
        return operator.length_hint(inputs)
    except Exception:
        return 0


def _check_separator(separator: str) -> None:
    check_text(separator, "separator")
    if not 1 <= len(separator) <= MAX_SEPARATOR:
        raise ValueError(
            f"separator must have from 1 to {MAX_SEPARATOR:,} characters, not {len(separator):,}."
        )


def _load_encoder(tokenizer: object, bos: bool) -> Encoder:
    encoder = encoder_of(load_tokenizer(tokenizer))
    if encoder.eos_id is None:
        raise ValueError(
            f"The tokenizer {encoder.name} has no end token, but each document must end with one. Choose one with "
            "--eos, or in Python with load_tokenizer(..., eos=...)."
        )
    if bos and encoder.bos_id is None:
        raise ValueError(
            f"The tokenizer {encoder.name} has no start token. Remove --bos (bos=True in Python)."
        )
    return encoder


def _default_shard_size(input_size: int) -> int:
    """Returns a power of two near the geometric mean of the input's size and a megabyte, and at least 4 MB.

    Shards thus grow both in size and in number: 1 GB gives 32 shards of 32 MB, and 1 TB gives 1,024 of 1 GB.
    """
    return 1 << max(22, (input_size.bit_length() + 20) // 2)


def _task_size(encoder: Encoder, shard_size: int, max_tokens: int | None) -> int:
    # A shard is several tasks, so that a failure loses little more than the shard that is being written.
    size = min(encoder.engine.task_size, 1 + shard_size // 4)
    # Small tasks keep the reader from getting far past the last document.
    return size if max_tokens is None else min(size, 1 + max_tokens // 16)


# Running the pipeline


class _Job(NamedTuple):
    """One call to `tokenize`."""

    settings: Settings
    parts: list[Part]
    max_tokens: int | None
    worker_count: int | None
    ray_address: str | None
    record_count: int
    """The length of an iterable of records, or 0 if it is unknown."""

    @property
    def reads_files(self) -> bool:
        return self.parts[0].records is None

    @property
    def size(self) -> int:
        """About how many bytes of files will be read."""
        size = sum(part.size for part in self.parts)
        return size if self.max_tokens is None else min(size, self.max_tokens * _BYTES_PER_TOKEN)

    @property
    def tokenizer_info(self) -> TokenizerInfo:
        encoder = self.settings.encoder
        assert encoder.eos_id is not None
        return TokenizerInfo(
            name=encoder.name,
            digest=encoder.digest,
            vocab_size=encoder.engine.size,
            eos_id=encoder.eos_id,
            bos_id=self.settings.bos_id,
        )


@contextlib.contextmanager
def _encoding_pipeline(job: _Job) -> Iterator[Pipeline]:
    """Starts the workers and the progress bar."""
    settings = job.settings
    if job.size >= LONG_RUN and settings.encoder.engine.advice:
        warn(settings.encoder.engine.advice)
    if job.ray_address is None:
        starting = workers.local_workers(settings, job.worker_count, job.size)
    else:
        starting = ray_cluster.cluster_workers(job.ray_address, settings, job.worker_count)
    with starting as pool:
        if job.max_tokens is not None:  # So that little is read and encoded past the last document.
            pool = pool._replace(in_flight=min(pool.in_flight, job.max_tokens // (4 * settings.task_size)))
        with _pipeline(job, pool, "tokenizing") as pipeline:
            yield pipeline


@contextlib.contextmanager
def _pipeline(job: _Job, pool: Workers, description: str) -> Iterator[Pipeline]:
    if job.max_tokens is not None:
        total, unit = job.max_tokens, " tokens"
    else:
        total, unit = (job.size, "B") if job.reads_files else (job.record_count, " records")
    positions, warned = [0] * len(job.parts), set()

    def on_progress(number: int, position: int) -> None:
        if position > positions[number]:  # A part that resumes from an earlier run is read twice.
            bar.update(position - positions[number])
            positions[number] = position

    def on_warning(kind: str, message: str) -> None:
        if kind not in warned:
            warned.add(kind)
            warn(message)

    with progress(description, total or None, unit) as bar:
        yield Pipeline(job.settings, pool, on_progress, on_warning)


def _to_memory(job: _Job) -> Corpus:
    corpus = CorpusBuilder(job.settings.dtype, job.settings.keep, job.tokenizer_info)
    skips = Checkpoint("")
    with _encoding_pipeline(job) as pipeline:
        for part in job.parts:
            if job.max_tokens is not None and corpus.tokens >= job.max_tokens:
                break
            limit = None if job.max_tokens is None else Limit(job.max_tokens - corpus.tokens)
            for result in part_results(pipeline, part, skips, limit=limit):
                if result.chunk:
                    corpus.add(with_typed_columns(result.chunk))
    if skipped := _describe_skipped([skips]):
        warn(skipped)
    return corpus.build()


def _write_parts(job: _Job, lock: Lock) -> list[PartResult]:
    readers = min(len(job.parts), workers.concurrent_parts(job.settings, job.worker_count, job.size))
    # The workers are stopped first, which makes the readers stop too.
    with ThreadPoolExecutor(readers, "jaxloader-part") as threads, _encoding_pipeline(job) as pipeline:
        # With max_tokens, where a part stops depends on the parts before it.
        if job.max_tokens is not None or not job.reads_files:
            return write_parts_in_order(lock, pipeline, job.parts, job.max_tokens)
        if job.ray_address is not None:
            return ray_cluster.write_parts_on_cluster(lock, pipeline, job.parts, job.worker_count)
        if readers == 1:
            return write_parts_in_order(lock, pipeline, job.parts, None)
        share = pipeline.workers._replace(in_flight=pipeline.workers.in_flight // readers)
        return list(
            threads.map(functools.partial(write_part, lock, pipeline._replace(workers=share)), job.parts)
        )


def _manifest(job: _Job, results: list[PartResult]) -> Manifest:
    checkpoints = [result.checkpoint for result in results]
    shards = tuple(shard for checkpoint in checkpoints for shard in checkpoint.shards)
    if not shards:
        raise DataError(f"The input has no documents. {_describe_skipped(checkpoints)}".strip())
    return Manifest(
        dtype=job.settings.dtype.name,
        tokenizer=job.tokenizer_info,
        shards=shards,
        skipped=sum(checkpoint.skipped for checkpoint in checkpoints),
    )


def _refuse_changed_files(
    parts: list[Part], paths: list[object], options: StorageOptions, folder: Location
) -> None:
    with recorded_warnings(quiet=True):  # The first listing has given the warnings.
        now = {file.location.path: (file.size, file.version) for file in list_inputs(paths, options, folder)}
    for file in (file for part in parts for file in part.files):
        if file.version and now.get(file.location.path) != (file.size, file.version):
            raise DataError(
                f"{file.location} changed while it was being tokenized. Try again once the file is complete."
            )


def _describe_skipped(checkpoints: list[Checkpoint]) -> str:
    count = sum(checkpoint.skipped for checkpoint in checkpoints)
    errors = [error for checkpoint in checkpoints for error in checkpoint.examples][:NAMED_BAD_RECORDS]
    heading = f"Skipped {counted(count, 'bad record')}{', beginning with' if count > len(errors) else ''}:"
    return "\n  ".join([heading, *errors]) if count else ""


# A folder that already holds a corpus


def _keep_existing(job: _Job, folder: Location, existing: Manifest) -> Summary:
    """Returns the summary of the corpus in `folder` if it is the one that this job would write, or else raises."""
    difference = _tokenizer_difference(job, existing) or _text_difference(job, folder, existing)
    if not difference and (problems := check_files(folder, existing)):
        difference = f"which is damaged: {problems[0]}"
    if difference:
        raise FileExistsError(
            f"{folder} already holds a corpus, {difference}. Choose another folder, or pass {OVERWRITE}."
        )
    remove_leftovers(folder)
    return summarize(str(folder), existing, reused=len(existing.shards))


def _tokenizer_difference(job: _Job, existing: Manifest) -> str | None:
    old, new = existing.tokenizer, job.tokenizer_info
    if old is None:
        return "which was converted from token files"
    if old.digest not in (new.digest, job.settings.encoder.file_digest):
        if (old.name, old.eos_id) == (new.name, new.eos_id):
            return f"made with another version of the tokenizer {old.name}"
        return f"made with another tokenizer: {old.name} (end id {old.eos_id}), not {new.name} ({new.eos_id})"
    if old.bos_id != new.bos_id:
        return f"made {'without' if old.bos_id is None else 'with'} the start id before each document"
    return None


def _text_difference(job: _Job, folder: Location, existing: Manifest) -> str | None:
    """Compares the hashes of the text, which takes no encoding."""
    # If the corpus has reached max_tokens, the input should start with its documents. If not, it should be them.
    reached = job.max_tokens is not None and existing.tokens >= job.max_tokens
    if job.max_tokens is not None and reached:
        ends = Corpus([open_shard(folder, existing, len(existing.shards) - 1, lazily=False)]).document_ends
        last_length = ends and ends[-1] - (ends[-2] if len(ends) > 1 else 0)
        if existing.tokens - (last_length or 0) >= job.max_tokens:
            return f"which has {existing.tokens:,} tokens, more than max_tokens gives"

    shards, skips = iter(existing.shards), Checkpoint("")
    documents_left = existing.documents
    other_text = "made from other inputs, or with another field, keep, separator, max_tokens or shard_size"
    with _pipeline(
        job._replace(max_tokens=None), workers.calling_thread(job.settings), "comparing"
    ) as pipeline:
        for part in job.parts:
            if reached and not documents_left:
                break
            for last in shard_hashes(
                pipeline, part, skips, Limit(documents=documents_left) if reached else None
            ):
                shard = next(shards, None)
                if shard is None or shard.text_sha256 != last.text_sha256:
                    return other_text
                documents_left -= shard.documents
    if next(shards, None):
        return other_text
    if skips.skipped != existing.skipped:
        return f"made from inputs with {counted(existing.skipped, 'bad record')}, not {skips.skipped:,}"
    return None
