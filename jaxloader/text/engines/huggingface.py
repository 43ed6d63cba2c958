"""The engine for tokenizers of Hugging Face's `tokenizers` library."""

import functools
import json
import re
import sys
from collections.abc import Collection
from typing import Any

import numpy as np

from jaxloader.corpus.ragged import bounds_of
from jaxloader.text.engines import huggingface_versions, tokenizer_json
from jaxloader.text.engines.base import Encoded, Engine, Surroundings

_ADVICE = (
    "tokenizers 1.0 gives the same corpus, tens of times as fast as the installed 0.2x. To install it, run: "
    'pip install "tokenizers>=1". If transformers needs the older version, tokenize in a separate environment. '
    "An unfinished run can be resumed with either version."
)
_MARKER = re.compile(r"<\S+>|\[\S+\]")
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_UNKNOWN_SIZE = 1 << 24  # An unknown token stands for any amount of text.
_SPLITTERS = {"Split", "Digits", "Punctuation", "UnicodeScripts", "FixedLength"}


class HuggingFaceEngine(Engine):
    """Makes its own tokenizer from the text of a tokenizer.json, so that the user's object is never changed.

    `more_specials` are treated as special tokens, although the file does not mark them so.
    """

    size: int
    locates = True

    def __init__(self, source: str, more_specials: Collection[str] = ()) -> None:
        self.source, self._more_specials = source, tuple(more_specials)
        spec = {"added_tokens": [], **json.loads(source)}
        self._steps, model = tokenizer_json.steps(spec), tokenizer_json.tokens(spec["model"])
        spellings = [token["content"] for token in spec["added_tokens"] if token.get("special")]
        spellings += more_specials
        plain = tokenizer_json.with_specials_as_text(spec, set(spellings))
        # A new added token gets the size of the vocabulary as its id. If the ids have gaps, that one is taken.
        dense = max(model.values(), default=-1) < len(model)
        can_join = dense and not self._has_step("Metaspace", prepend="first")
        self._for_text = huggingface_versions.load(source if plain == spec else json.dumps(plain), can_join)
        if huggingface_versions.is_fast():
            self.task_size = 1 << 20
        else:
            self.advice = _ADVICE
        if plain == spec:
            self._original = self._for_text
        added = {token.content: i for i, token in self._for_text.added.items()}
        ids: dict[str, Any] = {spelling: model.get(spelling, added.get(spelling)) for spelling in spellings}
        self.specials = dict(sorted(ids.items(), key=lambda pair: pair[1]))
        self.size = max([*model.values(), *added.values()], default=-1) + 1
        self._unknown_id = spec["model"].get("unk_id", model.get(spec["model"].get("unk_token")))
        with_added_ids, bare = self._for_text.with_added_ids, self.encode(["a"]).ids.tolist()
        adds_first = len(with_added_ids) > 1 and not (bare and with_added_ids[: len(bare)] == bare)
        self.start_id: int | None = with_added_ids[0] if adds_first else None
        """The id that the tokenizer puts before a text by itself."""
        settings = {token["content"]: token for token in spec["added_tokens"]}
        around = {token: self._surroundings(settings.get(token, {})) for token in spellings}
        self.surroundings = {token: effect for token, effect in around.items() if any(effect)}

    def __reduce__(self) -> tuple[object, ...]:
        # The library's own pickles lose settings, and differ between its versions.
        computed = {"_sizes": self._sizes} if "_sizes" in vars(self) else None  # It saves each worker time.
        return HuggingFaceEngine, (self.source, self._more_specials), computed

    @functools.cached_property
    def _original(self) -> huggingface_versions.NativeTokenizer:
        """The tokenizer as it was given. In `_for_text`, special tokens may have been renamed to hide them."""
        return huggingface_versions.load(self.source)

    def _has_step(self, kind: str, **settings: object) -> bool:
        return any(step["type"] == kind and settings.items() <= step.items() for step in self._steps)

    def _surroundings(self, token: tokenizer_json.Spec) -> Surroundings:
        # Such a token is looked for in the normalized text, under its own spelling with a space prepended.
        spaced = bool(token.get("normalized")) and self._has_step("Prepend")
        return Surroundings(
            left=sys.maxsize if token.get("lstrip") else int(spaced),
            right=sys.maxsize if token.get("rstrip") else 0,
            continued=spaced or self._has_step("Metaspace", prepend="first"),
        )

    def encode(self, texts: list[str], end_id: int | None = None) -> Encoded:
        return self._for_text.encode(texts, end_id)

    def with_special(self, ids: Collection[int]) -> Engine:
        # An end token such as "." or a newline is also how that text is encoded.
        def is_marker(i: int, token: str) -> bool:
            return bool(token.strip() if i in self._for_text.added else _MARKER.fullmatch(token))

        spelled = [(i, self._spelling(i)) for i in set(ids) - set(self.specials.values()) if i < self.size]
        more = sorted(token for i, token in spelled if is_marker(i, token))
        return HuggingFaceEngine(self.source, [*self._more_specials, *more]) if more else self

    def _spelling(self, i: int) -> str:
        added = self._for_text.added.get(i)
        return added.content if added else self._for_text.native.id_to_token(i) or ""

    @functools.cached_property
    def continuation(self) -> Engine:
        if not any(
            step.get("prepend", "never") != "never" or step["type"] == "PrefixSpace" for step in self._steps
        ):
            return self
        spec = json.loads(self.source)
        changed = tokenizer_json.without_leading_space(spec)
        return self if changed == spec else HuggingFaceEngine(json.dumps(changed), self._more_specials)

    def locate(self, texts: list[str], encoded: Encoded, places: list[int]) -> tuple[np.ndarray, np.ndarray]:
        # Only 0.2x reports offsets. But the tokens of a text spell its normalized form, and so do the tokens of
        # its head, the text before the position. So the head's size in token bytes gives the position among tokens.
        edges = bounds_of(self._sizes[encoded.ids])
        stops = encoded.lengths.cumsum()
        firsts = stops - encoded.lengths
        heads = [text[:place] for text, place in zip(texts, places, strict=True)]
        head_bytes, unknown = _utf8_sizes(heads), np.zeros(len(texts), bool)
        # Splitting steps can drop text, but not change it. If no byte is missing, the head's own size can be used.
        only_splits = all(step["type"] in _SPLITTERS for step in self._steps)
        changed = np.flatnonzero((not only_splits) | (edges[stops] - edges[firsts] != _utf8_sizes(texts)))
        head_bytes[changed], unknown[changed] = self._head_sizes([heads[n] for n in changed])
        ended = np.clip(edges.searchsorted(edges[firsts] + head_bytes, "right") - 1, firsts, stops)
        started = np.clip(edges.searchsorted(edges[firsts] + head_bytes), firsts, stops)
        for n in np.flatnonzero(unknown):
            following = texts[n][places[n]]
            head, longer, alone = self.encode([heads[n], heads[n] + following, following]).lists()
            if head != longer or not alone:  # The unknown token ends where the head does.
                ended[n] = started[n]
        return ended - firsts, started - firsts

    def _head_sizes(self, heads: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Returns each head's size in token bytes, and whether it ends in an unknown token, which counts as 1."""
        numbers = {head: n for n, head in enumerate(dict.fromkeys(heads))}
        # White space that ends a head is in the middle of its text, where it is not stripped.
        left, right = self._has_step("Strip", strip_left=True), self._has_step("Strip", strip_right=True)
        padded = [right and head[-1].isspace() and not (left and head.isspace()) for head in numbers]
        ids, lengths = self.encode([head + "a" * pad for head, pad in zip(numbers, padded, strict=True)])
        edges, stops = bounds_of(self._sizes[ids]), lengths.cumsum()
        unknown = (lengths > 0) & (np.append(np.int64(-1), ids)[stops] == self._unknown_id)
        head_bytes = edges[stops] - edges[stops - lengths] - padded - unknown * (_UNKNOWN_SIZE - 1)
        order = [numbers[head] for head in heads]
        return head_bytes[order], unknown[order]

    @functools.cached_property
    def _sizes(self) -> np.ndarray:
        sizes = np.maximum(self.token_bytes(), 1)
        if self._unknown_id is not None:
            sizes[self._unknown_id] = _UNKNOWN_SIZE
        return sizes

    def token_bytes(self) -> list[int]:
        spec = json.loads(self.source)
        model, byte_level = spec["model"], tokenizer_json.is_byte_level(spec)
        prefix, suffix = (model.get(key) or "" for key in ("continuing_subword_prefix", "end_of_word_suffix"))
        marks = [step["replacement"] for step in self._steps if step["type"] == "Metaspace"]
        marks += ["▁"] * self._has_step("Replace", content="▁")
        sizes = [0] * self.size
        for token, i in tokenizer_json.tokens(model).items():
            text = token.removeprefix(prefix).removesuffix(suffix) or token
            if byte_level:
                sizes[i] = len(text)
            elif model.get("byte_fallback") and _BYTE.fullmatch(token):
                sizes[i] = 1
            else:
                sizes[i] = len((text.replace(marks[0], " ") if marks else text).encode())
        for i, added in self._for_text.added.items():
            sizes[i] = len((added.content.replace(marks[0], " ") if marks else added.content).encode())
        for i in {*self.specials.values(), self._unknown_id} - {None}:
            sizes[i] = 0
        return sizes

    def decode(self, ids: list[int]) -> str:
        return self._original.native.decode(ids, skip_special_tokens=False)

    def token_id(self, token: str) -> int | None:
        return self.specials[token] if token in self.specials else self._for_text.native.token_to_id(token)

    def vocabulary(self) -> list[str]:
        return [self._original.native.id_to_token(i) or "" for i in range(self.size)]

    def content(self) -> bytes:
        return self.source.encode()

    def canonical_hash(self) -> str:
        return tokenizer_json.canonical_hash(json.loads(self.source))


def _utf8_sizes(texts: list[str]) -> np.ndarray:
    return np.array([len(text.encode()) for text in texts], np.int64)
