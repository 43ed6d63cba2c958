"""One interface to every kind of tokenizer."""

import dataclasses
import functools
import hashlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxloader.arguments import INT32_MAX, integer
from jaxloader.errors import DataError
from jaxloader.terminal import warn
from jaxloader.text.engines.base import END_OF_TEXT, Engine, unflatten
from jaxloader.text.engines.foreign import Foreign, stated
from jaxloader.text.engines.huggingface import HuggingFace
from jaxloader.text.engines.pieces import Pieces
from jaxloader.text.engines.utf8 import END_ID, Utf8
from jaxloader.text.tokenizer_files import Declared, find_file, named_templates, read_declared

MAX_FILE_BYTES = 2**28
_BATCH_CHARACTERS = 2**22  # A tokenizer holds some 100 bytes for each character that it is working on.


class Tokenizer:
    """Turns text into ids and back. Make one with `load_tokenizer` or `train_tokenizer`.

    Text stays text: encoding adds no special ids, and a special token's spelling gives ordinary ones.
    """

    def __init__(self, engine: Engine, name: str, declared: Declared, eos: int | str | None = None) -> None:
        self._engine = engine
        self._name = name
        self._declared = declared
        self._eos_id = self._chosen_end(eos) if eos is not None else self._declared_end()
        self._bos_id = self._declared_id("bos_token", declared.bos_ids)
        self._start_id = self._bos_id if declared.adds_bos else None
        if isinstance(engine, HuggingFace):
            self._start_id = engine.start_id
            self._bos_id = self._bos_id if engine.start_id is None else engine.start_id
        elif isinstance(engine, Foreign) and not engine.options:
            # Chat templates need a spelling for these ids.
            ids = {"<|startoftext|>": self._bos_id, END_OF_TEXT: self._eos_id}
            self._engine = Foreign(engine.source, {}, {key: i for key, i in ids.items() if i is not None})

    @property
    def vocab_size(self) -> Any:
        """One more than the largest id, added tokens included. None for an object that does not say."""
        return self._engine.size

    @property
    def eos_id(self) -> int | None:
        """The id that ends a text, if there is one."""
        return self._eos_id

    @property
    def bos_id(self) -> int | None:
        """The id that starts a text, if there is one."""
        return self._bos_id

    def encode(self, text: str) -> list[int]:
        """The ids of one text."""
        if not isinstance(text, str):
            raise TypeError(f"encode takes one str, not {type(text).__name__}; encode_batch takes several")
        return self._encode_flat([text])[0].tolist()

    def encode_batch(self, texts: Iterable[str]) -> list[list[int]]:
        """The ids of each text, computed on all cores."""
        if isinstance(texts, str):
            raise TypeError("encode_batch takes several texts; encode takes one")
        return unflatten(*self._encode_flat(list(texts)))

    def decode(self, ids: Any) -> str:
        """The text of a list or array of ids, with special tokens spelled out."""
        array = np.asarray(list(ids) if isinstance(ids, Iterator | bytes) else ids)
        if array.ndim > 1 or (array.size and array.dtype.kind not in "iu"):
            raise TypeError(f"decode takes one row of integer ids, not {array.dtype} of shape {array.shape}")
        limit = self.vocab_size or INT32_MAX + 1
        if (bad := array[(array < 0) | (array >= limit)]).size:
            hint = "; leave out the labels that are not learned" if bad[0] == -100 else ""
            raise DataError(f"the id {bad[0]} is not in {self._name}, whose ids are 0 to {limit - 1:,}{hint}")
        return self._engine.decode(array.reshape(-1).tolist())

    def __repr__(self) -> str:
        ids = f"eos_id={self.eos_id}, bos_id={self.bos_id}"
        return f"Tokenizer({self._name!r}, vocab_size={self.vocab_size}, {ids})"

    @property
    def _ends_with_text(self) -> bool:
        """Whether this is an object with only `encode`, whose answers end with the text of END_OF_TEXT."""
        return self._eos_id is None and isinstance(self._engine, Foreign) and not self._engine.options

    def _encode_flat(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all the texts end to end, as int32, and how many each has."""
        try:
            sizes = np.fromiter(map(str.__len__, texts), np.int64, len(texts))
            cuts = np.flatnonzero(np.diff((sizes.cumsum() - sizes) // _BATCH_CHARACTERS)) + 1
            bounds = zip([0, *cuts], [*cuts, len(texts)], strict=True)
            ids, lengths = zip(*(self._engine.encode(list(texts[a:b])) for a, b in bounds), strict=True)
        except (TypeError, ValueError, RuntimeError):
            # The libraries say neither which text they refuse nor why.
            for number, text in enumerate(texts):
                check_text(text, f"text {number}")
            raise
        return np.concatenate(ids), np.concatenate(lengths)

    def _digest(self) -> str:
        """A hash of all that decides the ids."""
        return hashlib.sha256(self._engine.content() + f" {self.eos_id}".encode()).hexdigest()

    @functools.cached_property
    def _fingerprint(self) -> str:
        """A hash of what the ids mean, the same however the tokenizer was given. A released format."""
        return hashlib.sha256(json.dumps([self._engine.vocabulary(), self.eos_id]).encode()).hexdigest()[:16]

    def _chosen_end(self, eos: int | str) -> int:
        if not isinstance(eos, str):
            return integer("eos", eos, 0, (self.vocab_size or INT32_MAX + 1) - 1)
        if (found := self._engine.token_id(eos)) is None:
            known = ", ".join(map(repr, list(self._engine.specials)[:8])) or "none"
            raise ValueError(f"eos={eos!r} is not one token of {self._name} (its special tokens: {known})")
        return found

    def _declared_end(self) -> int | None:
        token = self._declared.tokens.get("eos_token")
        if token and self._engine.token_id(token) is None:
            raise DataError(
                f"the config files of {self._name} declare the end token {token!r}, which is not in its "
                "vocabulary. Pass eos= to choose the end token."
            )
        found = self._declared_id("eos_token", self._declared.eos_ids)
        listed = not isinstance(self._engine, Foreign)
        if found is None and listed and set(self._engine.specials) <= {END_OF_TEXT}:
            return self._engine.token_id(END_OF_TEXT)
        return found

    def _declared_id(self, role: str, ids: tuple[int, ...]) -> int | None:
        if (token := self._declared.tokens.get(role)) and (found := self._engine.token_id(token)) is not None:
            return found
        return next((i for i in ids if self.vocab_size is None or i < self.vocab_size), None)


def load_tokenizer(spec: Any, *, eos: int | str | None = None) -> Tokenizer:
    """Loads a tokenizer, or wraps one without changing it.

    Args:
        spec: a SentencePiece `.model`, a `tokenizer.json`, a folder with one, a name on the Hugging Face
            hub, `"bytes"`, a SentencePiece or Hugging Face object, or any object with `encode(text)`.
        eos: the end token, as its id or spelling. By default, the one that the tokenizer or the config
            files beside it declare, else `<|endoftext|>` if that is its only special token.

    >>> tok = load_tokenizer("bytes")
    >>> tok.encode("hé"), tok.eos_id
    ([104, 195, 169], 256)
    """
    if isinstance(spec, Tokenizer):
        if eos is None:
            return spec
        if isinstance(spec._engine, Pieces):
            return _from_pieces(spec._engine.content(), spec._name, spec._declared, eos)
        return Tokenizer(spec._engine, spec._name, spec._declared, eos)
    if isinstance(spec, str) and spec == "bytes":
        return Tokenizer(Utf8(), "bytes", Declared(eos_ids=(END_ID,)), eos)
    if isinstance(spec, str | os.PathLike):
        if not str(spec):
            raise ValueError("the tokenizer's name is empty")
        local = Path(spec).expanduser()
        return _from_file(find_file(spec), local.absolute().name if local.exists() else str(spec), eos)
    if isinstance(spec, type) or not callable(getattr(spec, "encode", None)):
        raise TypeError(
            f'a tokenizer is a path, a hub name, "bytes" or an object with encode(text), not {spec!r:.60}'
        )
    return _from_object(spec, eos)


def check_text(text: Any, where: str) -> None:
    """Raises unless `text` is a str that has a UTF-8 form."""
    if not isinstance(text, str):
        raise TypeError(f"{where} must be a str, not {text!r:.60} ({type(text).__name__})") from None
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DataError(
            f"{where} holds half of a surrogate pair ({text[error.start]!a}) at character {error.start}, "
            "as when an emoji is cut in two. Remove it."
        ) from None


def _from_file(path: Path, name: str, eos: int | str | None) -> Tokenizer:
    expected = "a SentencePiece model or a tokenizer.json"
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise DataError(f"{path} is not {expected}: it has {size:,} bytes; the limit is {MAX_FILE_BYTES:,}")
    data = path.read_bytes()
    if not data:
        raise DataError(f"{path} is empty, not {expected}. Download or train it again.")
    if data.startswith(b"version https://git-lfs"):
        raise DataError(f"{path} is a Git LFS pointer, not the tokenizer itself. Run `git lfs pull`.")
    declared = read_declared(path.parent)
    start = data[:200].decode(json.detect_encoding(data), "ignore")
    if not start.lstrip().startswith("{"):
        try:
            return _from_pieces(data, name, declared, eos)
        except RuntimeError:
            raise DataError(f"{path} is not {expected}, or is cut off ({size:,} bytes)") from None
    try:
        engine = HuggingFace(data.decode(json.detect_encoding(data)))
    except ImportError:
        raise
    except Exception as error:  # The library raises plain Exceptions.
        raise DataError(
            f"{path} is not a whole tokenizer.json ({error}). Give that file, or the folder that holds it."
        ) from None
    return Tokenizer(engine, name, declared, eos)


def _from_pieces(model: bytes, name: str, declared: Declared, eos: int | str | None) -> Tokenizer:
    engine = Pieces(model, [*declared.tokens.values(), *declared.special])
    own = engine.processor
    token = declared.tokens.get("eos_token")
    if eos is None and token and engine.token_id(token) is None and own.eos_id() >= 0:
        warn(
            f"The config files beside {name} declare the end token {token!r}, which it lacks, so they are "
            f"ignored and its own {own.id_to_piece(own.eos_id())!r} is used. Pass eos= to choose another."
        )
        declared = Declared()
    declared = dataclasses.replace(
        declared,
        eos_ids=(own.eos_id(),) if own.eos_id() >= 0 else declared.eos_ids,
        bos_ids=(own.bos_id(),) if own.bos_id() >= 0 else declared.bos_ids,
    )
    end = Tokenizer(engine, name, declared, eos).eos_id
    if end is not None and not own.is_control(end):
        engine = Pieces(engine.content(), [own.id_to_piece(end)])
    return Tokenizer(engine, name, declared, eos)


def _from_object(source: Any, eos: int | str | None) -> Tokenizer:
    name = type(source).__name__
    if _is(source, "sentencepiece", "SentencePieceProcessor"):
        if not source.serialized_model_proto():
            raise ValueError("this SentencePieceProcessor has no model loaded")
        adds_bos = source.encode("", out_type=int)[:1] == [source.bos_id()]
        return _from_pieces(source.serialized_model_proto(), name, Declared(adds_bos=adds_bos), eos)
    if _is(source, "tokenizers", "Tokenizer") or _is(source, "tokenizers.implementations", "BaseTokenizer"):
        return Tokenizer(HuggingFace(source.to_str()), name, Declared(), eos)
    if not _is(source, "transformers.tokenization_utils_base", "PreTrainedTokenizerBase"):
        ends, starts = stated(source, "eos_id", "eos_token_id", "eot_token"), stated(source, "bos_id")
        declared = Declared(
            eos_ids=() if ends is None else (ends,), bos_ids=() if starts is None else (starts,)
        )
        return Tokenizer(Foreign(source, {}, {}), name, declared, eos)

    tokens = {key: value for key, value in source.special_tokens_map.items() if isinstance(value, str)}
    declared = Declared(tokens=tokens, templates=named_templates(source.chat_template))
    if hasattr(source, "backend_tokenizer"):
        return Tokenizer(HuggingFace(source.backend_tokenizer.to_str()), name, declared, eos)
    options = {"add_special_tokens": False, "split_special_tokens": True}
    specials = dict(zip(source.all_special_tokens, source.all_special_ids, strict=True))
    declared = dataclasses.replace(declared, adds_bos=source.encode("a")[0] == source.bos_token_id)
    return Tokenizer(Foreign(source, options, specials), name, declared, eos)


def _is(value: Any, module: str, name: str) -> bool:
    """isinstance, without importing a library that the user has not."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))
