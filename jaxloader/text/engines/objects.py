"""The engine for a user's own object with an `encode(text)` method."""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxloader.arguments import INT32_MAX
from jaxloader.errors import DataError
from jaxloader.text.engines.base import Encoded, Engine, flatten

# The ids of this text stand in for a vocabulary that cannot be listed. Saved states hold their hash.
_SAMPLE = "### Instruction:\nThe quick brown fox jumps over the lazy dog, 0123456789 times."


class ObjectEngine(Engine):
    """Calls the user's object with one text at a time, and with `options` as keyword arguments."""

    def __init__(self, source: Any, options: Mapping[str, bool], specials: Mapping[str, int]) -> None:
        self.source = source
        self.options = dict(options)
        self.specials = dict(specials)
        self.thread_safe = hasattr(source, "encode_ordinary")  # Only tiktoken is known to be.
        # A transformers tokenizer leaves its added tokens out of vocab_size.
        self.size = len(source) if options else int_attribute(source, "vocab_size", "n_vocab")

    def encode(self, texts: list[str], end_id: int | None = None) -> Encoded:
        return flatten([self._ids(text) for text in texts], end_id)

    def _ids(self, text: str) -> list[int]:
        # tiktoken's plain `encode` refuses a special token's spelling.
        result = getattr(self.source, "encode_ordinary", self.source.encode)(text, **self.options)
        result = getattr(result, "ids", result)
        name = f"{type(self.source).__name__}.encode"
        try:
            ids = list(map(operator.index, result.tolist() if hasattr(result, "tolist") else result))
        except TypeError:
            raise TypeError(f"{name} must return a flat list of integer ids, not {result!r:.60}") from None
        if ids and not 0 <= min(ids) <= max(ids) <= INT32_MAX:
            bad = min(ids) if min(ids) < 0 else max(ids)
            raise DataError(
                f"{name} returned the id {bad} for {text!r:.60}. Ids must be from 0 to {INT32_MAX:,}."
            )
        return ids

    def decode(self, ids: list[int]) -> str:
        if not hasattr(self.source, "decode"):
            raise TypeError(
                f"{type(self.source).__name__} has no decode(ids) method, so ids cannot be decoded."
            )
        return self.source.decode(ids)

    def token_id(self, token: str) -> int | None:
        if token in self.specials:
            return self.specials[token]
        ids = self._ids(token)
        return ids[0] if len(ids) == 1 else None

    def vocabulary(self) -> list[str]:
        try:
            return [str(self.size), *map(str, self._ids(_SAMPLE))]
        except (LookupError, ValueError):  # A vocabulary of few characters or words.
            return [str(self.size)]

    def token_bytes(self) -> list[int]:
        if not hasattr(self.source, "token_byte_values") or self.size is None:
            raise TypeError(
                f"{type(self.source).__name__} does not give the bytes of its tokens. Load the tokenizer from its "
                "tokenizer.json or SentencePiece model."
            )
        sizes = [0] * self.size
        for token in self.source.token_byte_values():  # tiktoken's tokens, except for the special ones.
            sizes[self.source.encode_single_token(token)] = len(token)
        return sizes

    def content(self) -> bytes:
        return " ".join([type(self.source).__qualname__, *self.vocabulary()]).encode()


def int_attribute(source: object, *names: str) -> int | None:
    """Returns the first non-negative integer that an attribute or a method with one of these names gives."""
    for name in names:
        value = getattr(source, name, None)
        value = value() if callable(value) else value
        if isinstance(value, int | np.integer) and value >= 0:
            return int(value)
    return None
