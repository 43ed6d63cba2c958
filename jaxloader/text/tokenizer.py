"""One interface to every kind of tokenizer."""

import dataclasses
import functools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxloader.arguments import IGNORE_INDEX, INT32_MAX, first_outside
from jaxloader.errors import DataError
from jaxloader.terminal import warn
from jaxloader.text.encoder import Encoder
from jaxloader.text.engines.base import Engine
from jaxloader.text.engines.foreign import Foreign, stated
from jaxloader.text.engines.huggingface import HuggingFace
from jaxloader.text.engines.libraries import Unloadable, is_instance, source_of
from jaxloader.text.engines.pieces import Pieces
from jaxloader.text.engines.utf8 import END_ID, Utf8
from jaxloader.text.tokenizer_files import (
    Declared,
    find_file,
    find_generation_eos_ids,
    named_templates,
    read_declared,
)

MAX_FILE_BYTES = 2**28


class Tokenizer:
    """Turns text into ids and back. Make one with `load_tokenizer` or `train_tokenizer`.

    Text stays text: encoding adds no special ids, and a special token's spelling gives ordinary ones.
    """

    def __init__(self, engine: Engine, name: str, declared: Declared, eos: int | str | None = None) -> None:
        self._encoder = Encoder(engine, name, declared, eos)

    @property
    def vocab_size(self) -> Any:
        """One more than the largest id, added tokens included. None for an object that does not say."""
        return self._encoder.engine.size

    @property
    def eos_id(self) -> int | None:
        """The id that ends a text, if there is one."""
        return self._encoder.eos_id

    @property
    def bos_id(self) -> int | None:
        """The id that starts a text, if there is one."""
        return self._encoder.bos_id

    @functools.cached_property
    def token_bytes(self) -> np.ndarray:
        """How many bytes of UTF-8 each id stands for, and 0 for a special token: for bits per byte.

        >>> load_tokenizer("bytes").token_bytes[[104, 256]].tolist()
        [1, 0]
        """
        sizes = np.array(self._encoder.engine.token_bytes(), np.int32)
        sizes.flags.writeable = False
        return sizes

    def encode(self, text: str) -> list[int]:
        """The ids of one text."""
        if not isinstance(text, str):
            raise TypeError(f"encode takes one str, not {type(text).__name__}; encode_batch takes several")
        return self._encoder.encode([text]).ids.tolist()

    def encode_batch(self, texts: Iterable[str]) -> list[list[int]]:
        """The ids of each text, computed on all cores."""
        if isinstance(texts, str):
            raise TypeError("encode_batch takes several texts; encode takes one")
        return self._encoder.encode(list(texts)).lists()

    def decode(self, ids: ArrayLike | Iterable[int]) -> str:
        """The text of a list or array of ids, with special tokens spelled out."""
        array = np.asarray(list(ids) if isinstance(ids, Iterator | bytes) else ids)
        if array.ndim > 1 or (array.size and array.dtype.kind not in "iu"):
            raise TypeError(f"decode takes one row of integer ids, not {array.dtype} of shape {array.shape}")
        limit = self.vocab_size or INT32_MAX + 1
        if (at := first_outside(array, limit)) is not None:
            bad, name = array.flat[at], self._encoder.name
            hint = "; leave out the labels that are not learned" if bad == IGNORE_INDEX else ""
            raise DataError(f"the id {bad} is not in {name}, whose ids are 0 to {limit - 1:,}{hint}")
        return self._encoder.engine.decode(array.reshape(-1).tolist())

    def __repr__(self) -> str:
        ids = f"eos_id={self.eos_id}, bos_id={self.bos_id}"
        return f"Tokenizer({self._encoder.name!r}, vocab_size={self.vocab_size}, {ids})"


def encoder_of(tokenizer: Tokenizer) -> Encoder:
    """The tokenizer's insides, for the rest of the package."""
    return tokenizer._encoder


def load_tokenizer(spec: object, *, eos: int | str | None = None) -> Tokenizer:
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
        own = encoder_of(spec)
        return spec if eos is None else Tokenizer(own.engine, own.name, own.declared, eos)
    if isinstance(spec, str) and spec == "bytes":
        return Tokenizer(Utf8(), "bytes", Declared(eos_ids=(END_ID,)), eos)
    if isinstance(spec, str | os.PathLike):
        if not str(spec):
            raise ValueError("the tokenizer's name is empty")
        local = Path(spec).expanduser()
        return _from_file(find_file(spec), local.absolute().name if local.exists() else str(spec), eos)
    if source := source_of(spec):
        # The library's two generations have other names for their classes, and a corpus holds this one.
        name = type(spec).__name__.removeprefix("Compiled")
        return Tokenizer(HuggingFace(source), name, Declared(unsaved=True), eos)
    if isinstance(spec, type) or not callable(getattr(spec, "encode", None)):
        raise TypeError(
            f'a tokenizer is a path, a hub name, "bytes" or an object with encode(text), not {spec!r:.60}'
        )
    return _from_object(spec, eos)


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
            return from_pieces(data, name, declared, eos)
        except RuntimeError:
            raise DataError(f"{path} is not {expected}, or is cut off ({size:,} bytes)") from None
    try:
        engine = HuggingFace(data.decode(json.detect_encoding(data)))
    except Unloadable as error:
        raise DataError(f"{path} cannot be loaded: {error}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(
            f"{path} is not a whole tokenizer.json ({error!r:.200}). Give that file, or the folder that holds it."
        ) from None
    return Tokenizer(engine, name, declared, eos)


def from_pieces(model: bytes, name: str, declared: Declared, eos: int | str | None) -> Tokenizer:
    engine = Pieces(model)
    named = map(engine.token_id, [*declared.tokens.values(), *declared.special])
    engine = engine.with_special([i for i in named if i is not None])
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
    return Tokenizer(engine, name, declared, eos)


def _from_object(source: Any, eos: int | str | None) -> Tokenizer:
    name = type(source).__name__
    if is_instance(source, "sentencepiece", "SentencePieceProcessor"):
        if not source.serialized_model_proto():
            raise ValueError("this SentencePieceProcessor has no model loaded")
        adds_bos = source.encode("", out_type=int)[:1] == [source.bos_id()]
        return from_pieces(source.serialized_model_proto(), name, Declared(adds_bos=adds_bos), eos)
    if not is_instance(source, "transformers.tokenization_utils_base", "PreTrainedTokenizerBase"):
        ends, starts = stated(source, "eos_id", "eos_token_id", "eot_token"), stated(source, "bos_id")
        declared = Declared(
            eos_ids=() if ends is None else (ends,), bos_ids=() if starts is None else (starts,)
        )
        return Tokenizer(Foreign(source, {}, {}), name, declared, eos)

    tokens = {key: value for key, value in source.special_tokens_map.items() if isinstance(value, str)}
    declared = Declared(
        tokens=tokens,
        generation_eos_ids=find_generation_eos_ids(str(source.name_or_path or "")),
        templates=named_templates(source.chat_template),
    )
    if hasattr(source, "backend_tokenizer"):
        return Tokenizer(HuggingFace(source.backend_tokenizer.to_str()), name, declared, eos)
    options = {"add_special_tokens": False, "split_special_tokens": True}
    specials = dict(zip(source.all_special_tokens, source.all_special_ids, strict=True))
    declared = dataclasses.replace(declared, adds_bos=source.encode("a")[0] == source.bos_token_id)
    return Tokenizer(Foreign(source, options, specials), name, declared, eos)
