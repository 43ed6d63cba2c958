"""`train_tokenizer`, which trains a SentencePiece vocabulary."""

import io
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import sentencepiece

from jaxloader.arguments import integer
from jaxloader.corpus.load import Path
from jaxloader.errors import DataError
from jaxloader.prepare.inputs import InputFile, list_inputs, open_files, total_size
from jaxloader.prepare.reading import holds_records
from jaxloader.records import RecordBatch, read_batches, read_content, read_text
from jaxloader.storage.discovery import locate_output_file
from jaxloader.storage.locations import Location
from jaxloader.terminal import progress
from jaxloader.text.encoder import check_text
from jaxloader.text.engines.sentence_piece import model_protobuf
from jaxloader.text.tokenizer import Tokenizer, from_sentencepiece, load_tokenizer
from jaxloader.text.tokenizer_files import TokenizerConfig

SAMPLE_CHARACTERS = 2**26
"""The most characters that are trained on. A larger input is sampled evenly."""
MAX_VOCAB_SIZE = 2**20
_RESERVED = 256 + 3  # The bytes, and the unknown, start and end tokens.
_CHUNK = 1024
_FILE_NAME = re.compile(r"\S+\.(txt|text|md|jsonl?|csv|tsv|parquet|gz|zst)", re.IGNORECASE)
_BUCKET = re.compile(r"(s3|gs|hf)://\S+")
# SentencePiece writes a space as U+2581. So that a real U+2581 survives, rules inside the model escape it with
# characters that Unicode reserves for internal use.
_ESCAPES = [("\u2581", "\ufdd0\ufdd1"), ("\ufdd0", "\ufdd0\ufdd0")]


def train_tokenizer(texts_or_paths: Path | Iterable[Path], vocab_size: int, out: Path) -> Tokenizer:
    """Trains a SentencePiece BPE tokenizer on your own text, and saves it.

    Any text can be encoded and decoded again without change. The same input always gives the same file.

    Args:
        texts_or_paths: a file, folder, glob or URL, which is read as `tokenize` reads it; or any iterable of
            those, or of texts. It is read once.
        vocab_size: the number of ids, including 256 bytes and 3 special tokens.
        out: the model file to write. It is written atomically, and replaces any file of that name.

    Returns:
        The trained `Tokenizer`.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     tok = train_tokenizer(["the tide came in, and the tide went out"], 280, f"{folder}/tok.model")
    >>> tok.vocab_size, tok.decode(tok.encode("the tide"))
    (280, 'the tide')
    """
    return train_on(_texts(texts_or_paths), vocab_size, locate_output_file(out))


def train_on(texts: Iterable[str], vocab_size: int, out: Location) -> Tokenizer:
    """Like `train_tokenizer`, for an iterable of texts."""
    vocab_size = integer("vocab_size", vocab_size, 1, MAX_VOCAB_SIZE)
    if vocab_size <= _RESERVED:
        raise ValueError(
            f"vocab_size={vocab_size} is too small: it includes 256 bytes and 3 special tokens, so it must be "
            f'at least {_RESERVED + 1}. For bytes alone, use the tokenizer "bytes".'
        )
    model = _train(_sample(_chunks(texts)), vocab_size)
    out.write(model)
    return (
        from_sentencepiece(model, out.name, TokenizerConfig(), None)
        if out.remote
        else load_tokenizer(out.path)
    )


def read_texts(files: list[InputFile], field: str) -> Iterator[str]:
    """Yields the texts in the files. A long text file comes in several parts."""
    with progress("reading", total_size(files) or None, "B") as bar:
        for file, stream in open_files(files):
            content, before = read_content(stream, str(file.location)), bar.n
            texts: Iterator[str]
            if holds_records(file.name, content):
                texts = (text for run in read_batches(content) for text in _of_records(run.read(), field))
            else:
                texts = _between_words(read_text(content))
            for text in texts:
                yield text
                bar.update(before + stream.tell() - bar.n)


def _of_records(table: RecordBatch, field: str) -> Iterator[str]:
    for text, record in zip(table.texts(field), table.records, strict=True):
        if isinstance(text, str):
            yield text
        elif text is record or field != "text":
            raise text
        else:  # Records such as instructions have their text in several fields.
            yield from _strings(record)


def _between_words(blocks: Iterable[str]) -> Iterator[str]:
    """Cuts a text that arrives in blocks at the same places as `_chunks` would cut the whole text."""
    rest = ""
    for block in filter(None, blocks):
        *whole, rest = _chunks([rest + block])
        yield from whole
    yield rest


def _train(chunks: list[str], vocab_size: int) -> bytes:
    if not any(chunk.strip() for chunk in chunks):
        raise DataError("There is no text to train a tokenizer on.")
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_fit_alphabet(chunks, vocab_size - _RESERVED)),
        model_writer=written,
        model_type="bpe",
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        byte_fallback=True,
        character_coverage=0.9999,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        max_sentence_length=4 * _CHUNK + 1,
        minloglevel=2,
    )
    model = model_protobuf().ModelProto.FromString(written.getvalue())
    if len(model.pieces) < vocab_size:
        raise DataError(
            f"vocab_size={vocab_size:,} is too large for {sum(map(len, chunks)):,} characters of text, which "
            f"give at most {len(model.pieces):,} tokens. Lower it, or train on more text."
        )
    model.normalizer_spec.name = "user_defined"
    model.normalizer_spec.precompiled_charsmap = _compiled(_ESCAPES)
    back = model.denormalizer_spec
    back.precompiled_charsmap = _compiled([(escaped, typed) for typed, escaped in _ESCAPES])
    back.add_dummy_prefix = back.remove_extra_whitespaces = back.escape_whitespaces = False
    return model.SerializeToString()


def _compiled(rules: list[tuple[str, str]]) -> bytes:
    spec = sentencepiece.SentencePieceNormalizer(norm_map=rules).serialized_normalizer_spec()
    return model_protobuf().NormalizerSpec.FromString(spec).precompiled_charsmap


def _fit_alphabet(chunks: list[str], room: int) -> list[str]:
    """Removes the characters that will get no token of their own, and so will be encoded as bytes.

    The trainer fails on more characters than `room`, and skips a whole chunk that holds U+2585.
    """
    alphabet = set().union(*chunks)
    unwanted = alphabet & {"\u2581", "\u2585"}
    if len(alphabet | {" "}) > room:
        counts = Counter(itertools.chain.from_iterable(chunks))
        kept = {" ", *(character for character, _ in counts.most_common(room - 1))}
        unwanted |= alphabet - kept
    if not unwanted:
        return chunks
    table = dict.fromkeys(map(ord, unwanted), " ")
    return [chunk.translate(table) for chunk in chunks]


def _sample(chunks: Iterable[str]) -> list[str]:
    """Keeps every chunk, or every second, fourth, ... one, to sample all of the input in bounded memory."""
    kept: list[str] = []
    stride, size = 1, 0
    for number, chunk in enumerate(chunks):
        if number % stride == 0:
            kept.append(chunk)
            size += len(chunk)
            if size > SAMPLE_CHARACTERS:
                kept, stride = kept[::2], stride * 2
                size = sum(map(len, kept))
    return kept


def _chunks(texts: Iterable[str]) -> Iterator[str]:
    """Cuts texts into chunks that are short enough for the trainer, before a space where possible."""
    for number, text in enumerate(texts):
        check_text(text, f"text {number}")
        start = 0
        while start < len(text):
            stop = start + _CHUNK
            if stop < len(text) and (space := text.rfind(" ", start + _CHUNK // 2, stop)) > 0:
                stop = space
            yield text[start:stop]
            start = stop


def _texts(source: Path | Iterable[Path]) -> Iterator[str]:
    items = iter([source] if isinstance(source, str | os.PathLike) else source)
    first = list(itertools.islice(items, 16))
    named = _are_paths(first)
    groups: Iterator[tuple[bool, Any]] = itertools.groupby(
        itertools.chain(first, items), lambda item: named or isinstance(item, os.PathLike)
    )
    return itertools.chain.from_iterable(
        read_texts(list_inputs(group, None), "text") if paths else group for paths, group in groups
    )


def _are_paths(items: Iterable[object]) -> bool:
    """Returns whether the strings are meant as paths. A misspelled path must fail, and not be trained on."""
    return all(
        isinstance(item, os.PathLike)
        or (isinstance(item, str) and (os.path.exists(os.path.expanduser(item)) or _looks_like_path(item)))
        for item in items
    )


def _looks_like_path(text: str) -> bool:
    return bool(
        _FILE_NAME.fullmatch(text) or re.fullmatch(r"[\w.~*-]*(/[\w.*-]*)+", text) or _BUCKET.fullmatch(text)
    )


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
