"""`convert`, which writes token ids from any source in any token format."""

import itertools
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jaxloader.arguments import INT32_MAX, choice, first_outside, flag
from jaxloader.corpus.columns import RESERVED, parse_keep
from jaxloader.corpus.corpus import Corpus, as_corpus, store_of
from jaxloader.corpus.formats.base import Format, Target
from jaxloader.corpus.formats.not_tokens import NotTokensError
from jaxloader.corpus.formats.registry import FORMATS
from jaxloader.corpus.load import load_tokens
from jaxloader.corpus.manifest import MANIFEST_NAME, Manifest
from jaxloader.corpus.output import Origins, Summary, TokenChunk, summarize
from jaxloader.corpus.store import Store
from jaxloader.corpus.writer import OVERWRITE, checksum, is_corpus_file, locked_for_writing, write_manifest
from jaxloader.errors import DataError
from jaxloader.prepare.inputs import relative_names
from jaxloader.prepare.pipeline import with_typed_columns
from jaxloader.prepare.verification import corpus_folder, require_manifest
from jaxloader.records import LocatedRecord, RecordLocation, fold, iter_records, record_files
from jaxloader.records.fields import path_prefixes
from jaxloader.records.keeping import kept_value
from jaxloader.storage.discovery import StorageOptions, locate_output_folder
from jaxloader.storage.locations import Location
from jaxloader.terminal import counted, progress, warn
from jaxloader.text.fields import Fields
from jaxloader.text.notes import NoteCounts, count_notes
from jaxloader.text.schemas import TOKENS
from jaxloader.text.tokenized import TokenizedRecipe

CHUNK_TOKENS = 1 << 18
_CHUNK_DOCUMENTS = 1 << 12
_ID_RANGE = f"an id must be from 0 to {INT32_MAX:,}"
# These only number the records or count their ids, so there is no warning when they are dropped.
_BOOKKEEPING_FIELDS = {"id", "idx", "index", "__index_level_0__", "len", "length"}


def convert(
    src: Any,
    dst: str | os.PathLike[str],
    to: str,
    *,
    dtype: DTypeLike | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
    keep: str | Iterable[str] | None = None,
) -> Summary:
    """Writes token ids in another format. Use it to import tokenized data, or to export a corpus.

    The source is read once, in bounded memory, and the output appears only when it is complete. Ids are stored in
    16 bits if they all fit, and otherwise in 32. Only the format "jaxloader" holds a loss mask and columns, and only
    it, "megatron" and "datatrove" hold document ends. A warning says what is dropped.

    Args:
        src: anything that `load_tokens` opens; a `Corpus`; an array of ids; an iterable of documents, each a
            sequence of ids; or records with `input_ids` and optionally `labels` or a mask, in files or in an
            iterable such as a Hugging Face dataset.
        dst: the file or URL to write. For "jaxloader" it is a folder, and for "megatron" it is the name before
            `.bin` and `.idx`.
        to: "jaxloader", "raw", "npy", "llmc", "megatron", "datatrove" or "gob".
        dtype: the dtype of the ids in a raw `src`, if it cannot be told from the content.
        overwrite: replace what is at `dst`.
        storage_options: settings for the fsspec filesystem of URLs.
        keep: fields of the records to store as the corpus's `columns`. They may be numbers, booleans or text.

    Returns:
        A summary with `path`, `dtype`, `tokens` and `documents`. `load_tokens` takes it in place of the path.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     summary = convert(([n] * n for n in range(1, 5)), f"{folder}/corpus", "jaxloader")
    >>> summary.tokens, summary.documents
    (10, 4)
    """
    format, overwrite = FORMATS[choice("to", to, FORMATS)], flag("overwrite", overwrite)
    location = locate_output_folder(dst, storage_options)
    chunks, store, files = _open_source(src, dtype, parse_keep(keep), storage_options)
    is_same_format = store and store.format == to == "jaxloader" and isinstance(src, str | os.PathLike)
    if is_same_format and (folder := corpus_folder(src, storage_options)).has(MANIFEST_NAME):
        return summarize(str(location), _copy_folder(folder, location, overwrite))

    target = Target(location, overwrite, partial(_check_output_files, sources=files, overwrite=overwrite))
    if store:
        has_one_tokenizer = all(shard.tokenizer == store.tokenizer for shard in store.shards)
        target = target._replace(
            tokens=store.length, tokenizer=store.tokenizer if has_one_tokenizer else None
        )
    return format.write(target, _with_progress_and_warnings(chunks, format, target.tokens))


# Reading the source


class _Source(NamedTuple):
    chunks: Iterator[TokenChunk]
    """The ids, which are checked to be in range."""
    store: Store | None = None
    """The corpus that the chunks come from, if they come from one."""
    files: Iterable[str] = ()


def _open_source(
    src: Any, dtype: DTypeLike | None, keep: tuple[str, ...], storage_options: StorageOptions
) -> _Source:
    if isinstance(src[0] if isinstance(src, list | tuple) and src else src, str | os.PathLike):
        try:
            return _from_corpus(load_tokens(src, dtype, storage_options=storage_options), keep)
        except NotTokensError:
            if dtype is not None:
                raise
        return _from_record_files(src, keep, storage_options)
    if dtype is not None:
        raise ValueError("dtype says how to read a raw file, not how ids are stored, and src is not a file.")
    if isinstance(src, Corpus | bytes):
        return _from_corpus(as_corpus(src), keep)
    first = list(itertools.islice(items := iter_records(src), 1))
    if first and not isinstance(src, Iterator) and _is_number(first[0][0]):
        return _from_corpus(as_corpus(src), keep)
    return _Source(_in_chunks(_read_documents(itertools.chain(first, items), keep), keep))


def _is_number(item: object) -> bool:
    return isinstance(item, int | float) or getattr(item, "ndim", None) == 0


def _from_corpus(corpus: Corpus, keep: tuple[str, ...]) -> _Source:
    if keep:
        raise ValueError(
            "keep names fields of records, but src holds only token ids. A corpus keeps all its columns."
        )
    store = store_of(corpus)
    return _Source(_chunks_of_store(store), store, {shard.tokens.file.name for shard in store.shards})


def _chunks_of_store(store: Store) -> Iterator[TokenChunk]:
    first = 0
    for start in range(0, store.length, CHUNK_TOKENS):
        stop = min(start + CHUNK_TOKENS, store.length)
        ids, ends, columns = store.read(start, stop), None, {}
        if not np.can_cast(ids.dtype, np.uint16) and (at := first_outside(ids)) is not None:
            raise DataError(
                f"{store.spans(start + at, start + at + 1)[0]} holds {ids[at]}, but {_ID_RANGE}. If the file "
                "is raw, check its dtype."
            )
        if store.has_ends:
            last = int(store.documents_at(np.array([stop]))[0])
            ends = store.read_ends(first, last) - start
            columns = {name: values[first:last] for name, values in store.columns.items()}
            first = last
        yield TokenChunk(ids, ends, store.read_learned(start, stop), columns)


def _from_record_files(src: object, keep: tuple[str, ...], storage_options: StorageOptions) -> _Source:
    files = record_files(src, storage_options) or []
    documents = _read_documents(iter_records(files), keep)
    try:
        first = list(itertools.islice(documents, 1))
    except DataError as error:
        raise DataError(
            f"{error}\nconvert reads token files that are not compressed, and records that hold `input_ids`. "
            "For text, use `jaxloader tokenize`."
        ) from None
    names = dict(zip(map(str, files), relative_names(files), strict=True))
    return _Source(
        _in_chunks(itertools.chain(first, documents), keep, names), None, [file.path for file in files]
    )


class _Document(NamedTuple):
    ids: np.ndarray
    mask: np.ndarray | None
    location: RecordLocation
    kept: Sequence[object]


def _read_documents(items: Iterable[LocatedRecord], keep: tuple[str, ...]) -> Iterator[_Document]:
    """Yields the documents of sequences of ids, or of records. A packed record holds several documents."""
    fields = Fields(TOKENS, keep=keep)
    recipe, notes = TokenizedRecipe(fields), NoteCounts()
    keys: dict[object, None] = {}
    for item, location in items:
        kept = [kept_value(item, location, name) for name in keep]
        if not isinstance(item, Mapping):
            yield _Document(_as_ids(item, location.number), None, location, kept)
            continue
        examples, _ = recipe.read(record := recipe.record(item, location))
        count_notes(notes, record.notes(), location)
        keys |= {key: None for key, value in item.items() if value is not None}
        for ids, labels, *_ in examples:
            yield _Document(ids, _mask_of(ids, labels, location), location, kept)
    for message in recipe.warnings(notes):
        warn(message)
    _warn_of_dropped_fields(keys, keep)


def _warn_of_dropped_fields(keys: Iterable[object], keep: tuple[str, ...]) -> None:
    known = {*_BOOKKEEPING_FIELDS, *itertools.chain.from_iterable(TOKENS.keys.values())}
    known.update(fold(prefix) for prefix in path_prefixes(keep))
    if dropped := [str(key) for key in keys if fold(key) not in known]:
        example = [key for key in dropped if key not in RESERVED][:1]
        advice = f", pass keep={example} (--keep {example[0]})" if example else ", rename it, and pass keep="
        warn(
            f"convert drops these fields of the records: {', '.join(map(repr, dropped[:12]))}. To store a field as a "
            f"column of a corpus folder{advice}."
        )


def _as_ids(document: object, number: int) -> np.ndarray:
    if isinstance(document, Corpus):
        raise TypeError(
            "src is a list of corpora. Convert each to a folder, and open those with load_tokens([...])."
        )
    try:
        # This copies, since the next document may come in the same buffer.
        ids = np.array(list(document) if isinstance(document, Iterator) else document)
    except ValueError:
        ids = np.array(None)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise DataError(
            f"document {number:,} must be a flat sequence of integers, or a record that holds `input_ids`, not "
            f"{document!r:.60} ({type(document).__name__}). To get ids, use a tokenizer's encode for text, and "
            "np.frombuffer for bytes."
        )
    return ids


def _mask_of(ids: np.ndarray, labels: np.ndarray, location: RecordLocation) -> np.ndarray | None:
    if (same := labels == ids).all():
        return None
    if len(wrong := np.flatnonzero(~same & (labels >= 0))):
        raise DataError(
            f"{location}: the id {ids[wrong[0]]} has the label {labels[wrong[0]]}. A corpus stores only which ids are "
            "learned, so a label must equal its id or be -100. If the labels are shifted, shift them back. If "
            "they are meant to differ, pass the records to ExampleDataset."
        )
    return same


def _in_chunks(
    documents: Iterable[_Document], keep: tuple[str, ...], names: Mapping[str, str] | None = None
) -> Iterator[TokenChunk]:
    """Groups documents into chunks. Given the `names` of their files, the documents keep their origins."""
    group, tokens = [], 0
    for document in documents:
        group.append(document)
        tokens += len(document.ids)
        if tokens >= CHUNK_TOKENS or len(group) >= _CHUNK_DOCUMENTS:
            yield _as_chunk(group, keep, names)
            group, tokens = [], 0
    if group:
        yield _as_chunk(group, keep, names)


def _as_chunk(
    documents: list[_Document], keep: tuple[str, ...], names: Mapping[str, str] | None
) -> TokenChunk:
    ends = np.cumsum([len(document.ids) for document in documents])
    # A uint64 above 2^63 becomes negative, and so is refused.
    ids = np.concatenate([document.ids for document in documents], dtype=np.int64, casting="unsafe")
    if (at := first_outside(ids)) is not None:
        raise DataError(
            f"document {documents[ends.searchsorted(at, 'right')].location.number:,} holds {ids[at]}, but "
            f"{_ID_RANGE}. To leave ids out of the loss, pass records with `input_ids` and `labels`."
        )
    mask = None
    if any(document.mask is not None for document in documents):
        mask = np.concatenate([np.ones(len(d.ids), bool) if d.mask is None else d.mask for d in documents])
    columns = {
        name: np.array([document.kept[n] for document in documents], object) for n, name in enumerate(keep)
    }
    origins = [_origin(document.location, names) for document in documents] if names else []
    return with_typed_columns(TokenChunk(ids, ends, mask, columns, origins))


def _origin(location: RecordLocation, names: Mapping[str, str]) -> Origins:
    unit, number = ("line", location.line or 0) if location.entry is None else ("record", location.entry)
    return Origins(names[str(location.file)], unit, number)


# Writing


def _with_progress_and_warnings(
    chunks: Iterable[TokenChunk], format: Format, total: int | None
) -> Iterator[TokenChunk]:
    """Yields the chunks under a progress bar. After the last one, warns of what `format` cannot hold."""
    tokens = documents = masked = 0
    columns: dict[str, None] = {}
    with progress("writing", total, " tokens") as bar:
        for chunk in chunks:
            yield chunk
            tokens += len(chunk.ids)
            documents += 0 if chunk.ends is None else len(chunk.ends)
            masked += 0 if chunk.mask is None else len(chunk.mask) - int(chunk.mask.sum())
            columns |= dict.fromkeys(chunk.columns)
            bar.update(len(chunk.ids))
    if not tokens:
        raise DataError("There are no tokens to convert.")
    losses = {
        "mask": masked and f"a mask, so the {counted(masked, 'masked token')} will be learned",
        "ends": documents and f"document ends, so those of {counted(documents, 'document')} are dropped",
        "columns": columns and f"columns, so these are dropped: {', '.join(map(repr, columns))}",
    }
    for part, loss in losses.items():
        if loss and part not in format.holds:
            others = " or ".join(name for name, other in FORMATS.items() if part in other.holds)
            warn(f"The format {format.name} cannot hold {loss}. To avoid that, convert to {others}.")


def _check_output_files(files: Sequence[Location], sources: Iterable[str], overwrite: bool) -> None:
    for file in files:
        if not file.exists():
            continue
        if file.path in sources or file.real_path in map(os.path.realpath, sources):
            raise FileExistsError(f"{file} is a part of the source. Choose another name.")
        if not overwrite:
            raise FileExistsError(f"{file} exists. Choose another name, or pass {OVERWRITE}.")
    for format in FORMATS.values():
        for side in format.side_files(files[0]):
            if side not in files:
                raise FileExistsError(
                    f"{side} would be taken for the index of the new file. Remove it, or choose another name."
                )


def _copy_folder(source: Location, folder: Location, overwrite: bool) -> Manifest:
    """Copies a corpus folder file by file, so that it keeps the origins of its documents."""
    manifest = require_manifest(source)
    with (
        locked_for_writing(folder, overwrite, resuming=False) as lock,
        progress("copying", manifest.tokens, " tokens") as bar,
    ):
        for shard in manifest.shards:
            for name in shard.files:
                if not is_corpus_file(name) and (folder / name).exists():
                    raise FileExistsError(f"{folder / name} already exists. Choose another folder.")
                with (source / name).open() as file, folder.temporary_file() as copy:
                    shutil.copyfileobj(file, copy, 1 << 20)
                    if checksum(copy) != shard.sha256[name]:
                        raise DataError(f"{source / name} is damaged. Run `jaxloader verify` on the corpus.")
                    (folder / name).publish(copy)
            bar.update(shard.tokens)
        write_manifest(lock, manifest)
    return manifest
