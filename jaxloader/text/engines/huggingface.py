"""Tokenizers of the `tokenizers` library."""

import array
import functools
import json
import re
from typing import Any

import numpy as np

from jaxloader.errors import DataError
from jaxloader.extras import require
from jaxloader.text.engines.base import Engine, Marked, overlapping

_FIRST_ALIAS = 0x100000  # Plane 16 is for private use.
_PRIVATE = re.compile("[\U00100000-\U0010fffd]")
_HIDDEN = "\U0010ffff\0"


class HuggingFace(Engine):
    """Private tokenizers made from the text of a tokenizer.json. The user's own object is never touched."""

    size: int

    def __init__(self, source: str) -> None:
        self.source = source
        self.whole = whole = _parse(source)
        self.added = {i: token for i, token in whole.get_added_tokens_decoder().items() if token.special}
        self.specials = {token.content: i for i, token in self.added.items()}
        self.size = max(whole.get_vocab().values(), default=-1) + 1
        sample = whole.encode("a")
        adds_first = len(sample) > 1 and sample.sequence_ids[0] is None
        self.start_id: int | None = sample.ids[0] if adds_first else None
        """The id that the tokenizer puts before a text by itself."""
        # A post-processor adds ids, and may trim the offsets that masks are made from.
        whole.post_processor = None
        whole.encode_special_tokens = True
        if getattr(whole.model, "dropout", None):
            whole.model.dropout = None
        # These models look a word up whole, and so find a special token despite encode_special_tokens.
        looks_up = type(whole.model).__name__ != "BPE" or whole.model.ignore_merges
        hides = looks_up and any(whole.model.token_to_id(token) is not None for token in self.specials)
        self.plain = _parse(_hide(whole.to_str(), set(self.specials))) if hides else whole

    def __reduce__(self) -> tuple[Any, ...]:
        # The library's own pickles lose encode_special_tokens.
        return HuggingFace, (self.source,)

    def encode(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        encoded = self.plain.encode_batch_fast(texts, add_special_tokens=False)
        # This holds the GIL, and `array` reads a list of ints more quickly than NumPy does.
        parts = [array.array("I", part.ids) for part in encoded]
        return np.frombuffer(b"".join(parts), np.int32), np.fromiter(map(len, parts), np.int64, len(parts))

    @functools.cached_property
    def _aliased(self) -> tuple[Any, dict[str, str], np.ndarray]:
        """A tokenizer that knows each special token by an alias of the same length, the aliases, and the
        true id for each of its ids. So a whole chat is encoded at once, and typed spellings stay text."""
        import tokenizers

        aliased = _parse(self.plain.to_str())
        aliases = {token: chr(_FIRST_ALIAS + n) + token[1:] for n, token in enumerate(self.specials)}
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        aliased.add_tokens(
            [
                tokenizers.AddedToken(aliases[token.content], **{f: getattr(token, f) for f in flags})
                for token in self.added.values()
            ]
        )
        true_ids = np.arange(self.size + len(aliases))
        for token, alias in aliases.items():
            true_ids[aliased.token_to_id(alias)] = self.specials[token]
        return aliased, aliases, true_ids

    def encode_marked(self, items: list[Marked]) -> list[tuple[np.ndarray, np.ndarray]]:
        aliased, aliases, true_ids = self._aliased
        texts = []
        for text, specials, _ in items:
            if _PRIVATE.search(text) and (typed := [alias for alias in aliases.values() if alias in text]):
                raise DataError(f"a chat holds the reserved text {typed[0]!a}; remove its first character")
            parts: list[str] = []
            at = 0
            for start, stop in specials:
                parts += text[at:start], aliases[text[start:stop]]
                at = stop
            texts.append("".join([*parts, text[at:]]))
        return [
            (true_ids[part.ids], overlapping(part.offsets, item.learned))
            for part, item in zip(aliased.encode_batch(texts, add_special_tokens=False), items, strict=True)
        ]

    def decode(self, ids: list[int]) -> str:
        return self.whole.decode(ids, skip_special_tokens=False)

    def token_id(self, token: str) -> int | None:
        return self.whole.token_to_id(token)

    def vocabulary(self) -> list[str]:
        return [self.whole.id_to_token(i) or "" for i in range(self.size)]

    def content(self) -> bytes:
        return self.source.encode()


def _parse(source: str) -> Any:
    tokenizer = require("tokenizers", "hf", "A Hugging Face tokenizer").Tokenizer.from_str(source)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True
    return tokenizer


def _hide(source: str, specials: set[str]) -> str:
    """The tokenizer with its special tokens given spellings that no text has. Every id stays."""
    spec = json.loads(source)
    model = spec["model"]
    # A token that takes part in a merge is how its characters are ordinarily encoded.
    for merge in model.get("merges", ()):
        halves = merge.split(" ") if isinstance(merge, str) else merge
        specials.difference_update(halves, ["".join(halves)])

    def hidden(token: str) -> str:
        return _HIDDEN + token if token in specials else token

    if isinstance(model["vocab"], dict):
        model["vocab"] = {hidden(token): i for token, i in model["vocab"].items()}
    else:
        model["vocab"] = [[hidden(token), score] for token, score in model["vocab"]]
    if model.get("unk_token"):
        model["unk_token"] = hidden(model["unk_token"])
    for token in spec["added_tokens"]:
        token["content"] = hidden(token["content"])
    return json.dumps(spec)
