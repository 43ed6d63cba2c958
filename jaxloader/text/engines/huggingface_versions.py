"""One interface to versions 0.2x and 1.0 of the `tokenizers` library."""

import array
import functools
import json
import sys
from types import ModuleType

import numpy as np

from jaxloader.extras import require
from jaxloader.text.engines.base import Encoded, thread_limit

_JOINER = "\x01\x1fend\x02"
_SHORT_TEXT = 1000  # In characters.
_TEXTS_PER_GROUP = 32
_KNOWN_GOOD = {"version": "1.0", "model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}}


class LoadError(ValueError):
    """The library works, but will not load this tokenizer."""


class _Version0:
    """A tokenizer.json, loaded by `tokenizers` 0.2x."""

    def __init__(self, library: ModuleType, source: str) -> None:
        self.native = native = library.Tokenizer.from_str(source)
        native.no_truncation()
        native.no_padding()
        native.encode_special_tokens = True
        self.added = native.get_added_tokens_decoder()
        self.with_added_ids = native.encode("a").ids
        native.post_processor = None  # It would still take time for each text.

    def encode(self, texts: list[str], end_id: int | None = None) -> Encoded:
        encoded = self.native.encode_batch_fast(texts, add_special_tokens=False)
        # This holds the GIL, and `array` reads and joins short lists of ints more quickly than NumPy does.
        end = [] if end_id is None else [end_id]
        parts = [array.array("I", part.ids + end) for part in encoded]
        ids = np.frombuffer(bytearray().join(parts), np.int32)
        return Encoded(ids, np.fromiter(map(len, parts), np.int64, len(parts)))


class _Version1:
    """A tokenizer.json, loaded by `tokenizers` 1.0."""

    def __init__(self, library: ModuleType, source: str, can_join: bool) -> None:
        if limit := thread_limit():
            library.set_max_threads(limit)
        editable = library.Tokenizer.from_str(source)
        editable.truncation = editable.padding = None
        if can_join:
            editable.add_tokens([library.AddedToken(_JOINER, normalized=False)])
        self.native = editable.compile()
        self._joiner_id = self.native.token_to_id(_JOINER)
        self._without_joiner = functools.cache(lambda: _Version1(library, source, can_join=False))
        self.added = {i: token for i, token in self.native.added_tokens.items() if i != self._joiner_id}
        self.with_added_ids = self.native.encode("a").ids

    def encode(self, texts: list[str], end_id: int | None = None) -> Encoded:
        # Searching for one character is much faster than searching for several.
        if self._joiner_id is not None and any(_JOINER in text for text in texts if "\x01" in text):
            return self._without_joiner().encode(texts, end_id)
        if (
            self._joiner_id is None
            or len(texts) < _TEXTS_PER_GROUP
            or sum(map(len, texts)) > _SHORT_TEXT * len(texts)
        ):
            return self._encode(texts, end_id)
        # Taking a short text's ids out of the library costs more than encoding it. So such texts are joined
        # into one, with a private token between them.
        groups = [
            _JOINER.join(texts[start : start + _TEXTS_PER_GROUP])
            for start in range(0, len(texts), _TEXTS_PER_GROUP)
        ]
        ids = self._encode(groups, self._joiner_id).ids
        ends = np.flatnonzero(ids == self._joiner_id)
        lengths = np.diff(ends, prepend=-1)
        if end_id is None:
            return Encoded(np.delete(ids, ends), lengths - 1)
        ids[ends] = end_id
        return Encoded(ids, lengths)

    def _encode(self, texts: list[str], end_id: int | None) -> Encoded:
        encoded = self.native.encode_batch(texts, add_special_tokens=False, encode_special_tokens=True)
        lengths = np.fromiter(map(len, encoded), np.int64, len(encoded)) + (end_id is not None)
        ids, filled = np.empty(lengths.sum(), np.int32), 0
        end = b"" if end_id is None else np.int64(end_id).tobytes()
        # NumPy would give up the GIL for each text that it concatenates, and then have to wait for it. A group's
        # int64 ids are few enough to stay in the CPU's cache.
        for start in range(0, len(encoded), _TEXTS_PER_GROUP):
            arrays = (np.from_dlpack(part.ids_dlpack) for part in encoded[start : start + _TEXTS_PER_GROUP])
            group = np.frombuffer(end.join([*arrays, b""]), np.int64)  # type: ignore[list-item]
            ids[filled : filled + len(group)] = group
            filled += len(group)
        return Encoded(ids, lengths)


NativeTokenizer = _Version0 | _Version1
"""A tokenizer without padding or truncation, whose `encode` treats special tokens as plain text.

`native` is the library's object, and `added` has its added tokens by id. `with_added_ids` is the encoding of "a",
including the ids that the tokenizer's post-processor puts around a text.
"""


def load(source: str, can_join: bool = False) -> NativeTokenizer:
    """Loads the text of a tokenizer.json.

    Raises ImportError if the library does not work at all, and LoadError if it refuses only this tokenizer.
    `can_join` says that texts which are joined by an added token get the same ids as they do separately.
    """
    library = _library()
    try:
        return _load(library, source, can_join)
    except Exception as error:  # 0.2x raises plain Exceptions.
        reason = str(error)
    try:
        _load(library, json.dumps(_KNOWN_GOOD), can_join)
    except Exception as error:
        raise ImportError(
            f"jaxloader cannot work with the installed package tokenizers {library.__version__} ({error}). "
            'Upgrade jaxloader, or run: pip install "tokenizers>=0.21,<2"',
            name="tokenizers",
        ) from error
    other = '"tokenizers<1"' if is_fast() else "--upgrade tokenizers"
    raise LoadError(
        f"the installed package tokenizers {library.__version__} refuses it ({reason:.200}). If the file is "
        f"intact, and was saved by another version, run: pip install {other}"
    )


def is_fast() -> bool:
    """Returns whether the library is 1.0 or later, which encodes tens of times as fast as 0.2x."""
    return hasattr(_library(), "CompiledTokenizer")


def source_of(value: object) -> str | None:
    """Returns the tokenizer.json text of one of the library's objects, or None for any other value."""
    if is_instance(value, "tokenizers", "CompiledTokenizer"):
        return value.__reduce__()[1][0].decode()  # type: ignore[union-attr]  # There is no other way to get it.
    kinds = [("tokenizers", "Tokenizer"), ("tokenizers.implementations", "BaseTokenizer")]
    return value.to_str() if any(is_instance(value, *kind) for kind in kinds) else None  # type: ignore[attr-defined]


def is_instance(value: object, module: str, name: str) -> bool:
    """Like `isinstance`, but does not import a library that the user has not imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _library() -> ModuleType:
    return require("tokenizers", "hf", "A Hugging Face tokenizer")


def _load(library: ModuleType, source: str, can_join: bool) -> NativeTokenizer:
    loaded: NativeTokenizer = (
        _Version1(library, source, can_join) if is_fast() else _Version0(library, source)
    )
    loaded.encode(["a"])
    return loaded
