"""`Tokenizer`, one interface to every kind of tokenizer, and `load_tokenizer`."""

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
from jaxloader.terminal import counted, warn
from jaxloader.text.encoder import Encoder
from jaxloader.text.engines.base import Engine
from jaxloader.text.engines.huggingface import HuggingFaceEngine
from jaxloader.text.engines.huggingface_versions import LoadError, is_instance, source_of
from jaxloader.text.engines.objects import ObjectEngine, int_attribute
from jaxloader.text.engines.sentence_piece import SentencePieceEngine
from jaxloader.text.engines.utf8 import END_ID, BytesEngine
from jaxloader.text.tokenizer_files import (
    TokenizerConfig,
    find_file,
    find_generation_eos_ids,
    named_templates,
    read_added_tokens,
    read_config,
)

MAX_FILE_BYTES = 2**28


class Tokenizer:
    """Converts text to token ids and back. Make one with `load_tokenizer` or `train_tokenizer`.

    Encoding adds no start or end id. A special token's spelling inside a text is encoded as plain text.

    >>> tok = load_tokenizer("bytes")
    >>> tok.decode([*tok.encode("Hi"), tok.eos_id])
    'Hi<|endoftext|>'
    """

    def __init__(
        self, engine: Engine, name: str, declared: TokenizerConfig, eos: int | str | None = None
    ) -> None:
        self._encoder = Encoder(engine, name, declared, eos)

    @property
    def vocab_size(self) -> Any:
        """One more than the largest id, added tokens included. None for an object that has no such attribute."""
        return self._encoder.engine.size

    @property
    def eos_id(self) -> int | None:
        """The id that ends a text, or None if the tokenizer has none."""
        return self._encoder.eos_id

    @property
    def bos_id(self) -> int | None:
        """The id that starts a text, or None if the tokenizer has none."""
        return self._encoder.bos_id

    @functools.cached_property
    def token_bytes(self) -> np.ndarray:
        """An int32 array of each token's length in bytes of UTF-8, for computing bits per byte.

        Special tokens have length 0.

        >>> load_tokenizer("bytes").token_bytes[[104, 256]].tolist()
        [1, 0]
        """
        sizes = np.array(self._encoder.engine.token_bytes(), np.int32)
        sizes.flags.writeable = False
        return sizes

    def encode(self, text: str) -> list[int]:
        """Encodes one text.

        Args:
            text: the text to encode.

        Returns:
            A list of ids, with no start or end id added.

        >>> load_tokenizer("bytes").encode("Hi")
        [72, 105]
        """
        if not isinstance(text, str):
            raise TypeError(
                f"encode takes one str, not {type(text).__name__}. For several texts, use encode_batch."
            )
        return self._encoder.encode([text]).ids.tolist()

    def encode_batch(self, texts: Iterable[str]) -> list[list[int]]:
        """Encodes several texts, on all cores.

        Args:
            texts: the texts to encode.

        Returns:
            A list of ids for each text.

        >>> load_tokenizer("bytes").encode_batch(["Hi", "!"])
        [[72, 105], [33]]
        """
        if isinstance(texts, str):
            raise TypeError("encode_batch takes several texts. For one text, use encode.")
        return self._encoder.encode(list(texts)).lists()

    def decode(self, ids: ArrayLike | Iterable[int]) -> str:
        """Decodes ids to text.

        Args:
            ids: a list or a one-dimensional array. An id that is not in the vocabulary raises `DataError`.

        Returns:
            The text, including special tokens.

        >>> load_tokenizer("bytes").decode([72, 105])
        'Hi'
        """
        array = np.asarray(list(ids) if isinstance(ids, Iterator | bytes) else ids)
        if array.ndim > 1 or (array.size and array.dtype.kind not in "iu"):
            raise TypeError(f"decode takes one row of integer ids, not {array.dtype} of shape {array.shape}")
        limit = self.vocab_size or INT32_MAX + 1
        if (at := first_outside(array, limit)) is not None:
            bad, name = array.flat[at], self._encoder.name
            hint = " Leave out the labels that are not learned." if bad == IGNORE_INDEX else ""
            raise DataError(f"The id {bad} is not in {name}, whose ids are 0 to {limit - 1:,}.{hint}")
        return self._encoder.engine.decode(array.reshape(-1).tolist())

    def __repr__(self) -> str:
        ids = f"eos_id={self.eos_id}, bos_id={self.bos_id}"
        return f"Tokenizer({self._encoder.name!r}, vocab_size={self.vocab_size}, {ids})"


def encoder_of(tokenizer: Tokenizer) -> Encoder:
    """Returns the internal interface of a tokenizer, which the rest of the package uses."""
    return tokenizer._encoder


def load_tokenizer(spec: object, *, eos: int | str | None = None) -> Tokenizer:
    """Loads a tokenizer from a file or the Hugging Face hub, or wraps a tokenizer object without changing it.

    Args:
        spec: a SentencePiece `.model`, a `tokenizer.json`, a folder with one, a name on the Hugging Face
            hub, `"bytes"`, a SentencePiece or Hugging Face object, or any object with `encode(text)`.
        eos: the end token, as its id or spelling. By default, the one that the tokenizer or the config
            files beside it declare, else `<|endoftext|>` if that is its only special token.

    Returns:
        A `Tokenizer`. Loading takes time, so load once and pass the result to every function that needs it.

    >>> tok = load_tokenizer("bytes")
    >>> tok.encode("hé"), tok.eos_id
    ([104, 195, 169], 256)
    """
    if isinstance(spec, Tokenizer):
        own = encoder_of(spec)
        return spec if eos is None else Tokenizer(own.engine, own.name, own.declared, eos)
    if isinstance(spec, str) and spec == "bytes":
        return Tokenizer(BytesEngine(), "bytes", TokenizerConfig(eos_ids=(END_ID,)), eos)
    if isinstance(spec, str | os.PathLike):
        if not str(spec):
            raise ValueError("The tokenizer's name is empty.")
        local = Path(spec).expanduser()
        path = find_file(spec)
        tokenizer = _from_file(path, local.absolute().name if local.exists() else str(spec), eos)
        _warn_of_missing_tokens(encoder_of(tokenizer), path)
        return tokenizer
    if source := source_of(spec):
        # A corpus holds this name, so it must be the same for each version of the library.
        name = type(spec).__name__.removeprefix("Compiled")
        return Tokenizer(HuggingFaceEngine(source), name, TokenizerConfig(from_object=True), eos)
    if isinstance(spec, type) or not callable(getattr(spec, "encode", None)):
        raise TypeError(
            f'A tokenizer is a path, a hub name, "bytes" or an object with encode(text), not {spec!r:.60}.'
        )
    return _from_object(spec, eos)


def _from_file(path: Path, name: str, eos: int | str | None) -> Tokenizer:
    expected = "a SentencePiece model or a tokenizer.json"
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise DataError(
            f"{path} is not {expected}: it has {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}."
        )
    data = path.read_bytes()
    if not data:
        raise DataError(f"{path} is empty, not {expected}. Download or train it again.")
    if data.startswith(b"version https://git-lfs"):
        raise DataError(f"{path} is a Git LFS pointer, not the tokenizer itself. Run `git lfs pull`.")
    declared = read_config(path.parent)
    start = data[:200].decode(json.detect_encoding(data), "ignore")
    if not start.lstrip().startswith("{"):
        try:
            return from_sentencepiece(data, name, declared, eos)
        except RuntimeError:
            raise DataError(f"{path} is not {expected}, or is cut off ({size:,} bytes).") from None
    try:
        engine = HuggingFaceEngine(data.decode(json.detect_encoding(data)))
    except LoadError as error:
        raise DataError(f"{path} cannot be loaded: {error}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(
            f"{path} is not a whole tokenizer.json ({error!r:.200}). Give that file, or the folder that holds it."
        ) from None
    return Tokenizer(engine, name, declared, eos)


def _warn_of_missing_tokens(encoder: Encoder, path: Path) -> None:
    if missing := [token for token in read_added_tokens(path.parent) if encoder.token_id(token) is None]:
        names = ", ".join(map(repr, missing[:5])) + (", ..." if len(missing) > 5 else "")
        warn(
            f"The added_tokens.json or tokenizer_config.json beside {path} adds {counted(len(missing), 'token')} "
            f"that {path.name} lacks ({names}). They are not used, so their text is split into ordinary tokens. "
            "To use them, pass the tokenizer that transformers.AutoTokenizer.from_pretrained loads from that "
            "folder, or the folder that its save_pretrained writes."
        )


def from_sentencepiece(
    model: bytes, name: str, declared: TokenizerConfig, eos: int | str | None
) -> Tokenizer:
    """Makes a tokenizer from a serialized SentencePiece model."""
    engine = SentencePieceEngine(model)
    named = map(engine.token_id, [*declared.tokens.values(), *declared.special])
    engine = engine.with_special([i for i in named if i is not None])
    own = engine.processor
    token = declared.tokens.get("eos_token")
    if eos is None and token and engine.token_id(token) is None and own.eos_id() >= 0:
        warn(
            f"The config files beside {name} declare the end token {token!r}, which the model lacks. They are "
            f"ignored, and the model's own {own.id_to_piece(own.eos_id())!r} is used. Pass eos= to choose another."
        )
        declared = TokenizerConfig()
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
            raise ValueError("This SentencePieceProcessor has no model loaded.")
        adds_bos = source.encode("", out_type=int)[:1] == [source.bos_id()]
        return from_sentencepiece(
            source.serialized_model_proto(), name, TokenizerConfig(adds_bos=adds_bos), eos
        )
    if not is_instance(source, "transformers.tokenization_utils_base", "PreTrainedTokenizerBase"):
        ends, starts = (
            int_attribute(source, "eos_id", "eos_token_id", "eot_token"),
            int_attribute(source, "bos_id"),
        )
        declared = TokenizerConfig(
            eos_ids=() if ends is None else (ends,), bos_ids=() if starts is None else (starts,)
        )
        return Tokenizer(ObjectEngine(source, {}, {}), name, declared, eos)

    tokens = {key: value for key, value in source.special_tokens_map.items() if isinstance(value, str)}
    declared = TokenizerConfig(
        tokens=tokens,
        generation_eos_ids=find_generation_eos_ids(str(source.name_or_path or "")),
        templates=named_templates(source.chat_template),
    )
    if hasattr(source, "backend_tokenizer"):
        return Tokenizer(HuggingFaceEngine(source.backend_tokenizer.to_str()), name, declared, eos)
    options = {"add_special_tokens": False, "split_special_tokens": True}
    specials = dict(zip(source.all_special_tokens, source.all_special_ids, strict=True))
    declared = dataclasses.replace(declared, adds_bos=source.encode("a")[0] == source.bos_token_id)
    return Tokenizer(ObjectEngine(source, options, specials), name, declared, eos)
