"""The internal interface of a tokenizer: ids in flat arrays, and the hashes that identify it."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterable, Sequence

import numpy as np

from jaxloader.arguments import INT32_MAX, integer
from jaxloader.errors import DataError
from jaxloader.text import marked
from jaxloader.text.engines.base import END_OF_TEXT, Encoded, Engine, Marked, Surroundings, joined
from jaxloader.text.engines.huggingface import HuggingFaceEngine
from jaxloader.text.engines.objects import ObjectEngine
from jaxloader.text.tokenizer_files import TokenizerConfig

BATCH_CHARACTERS = 2**22  # A tokenizer may use 100 bytes of memory for each character of a batch.


class Encoder:
    """An engine together with its configuration. `encoder_of` returns the encoder of a `Tokenizer`."""

    def __init__(self, engine: Engine, name: str, declared: TokenizerConfig, eos: int | str | None) -> None:
        self.engine, self.name, self.declared = engine, name, declared
        self.is_user_object = isinstance(engine, ObjectEngine)
        """Whether it calls a user's own object, whose vocabulary cannot be read."""
        self.eos_id = self._chosen_end(eos) if eos is not None else self._declared_end()
        self.bos_id = self._declared_id("bos_token", declared.bos_ids)
        self.start_id = self.bos_id if declared.adds_bos else None
        """The id that the tokenizer puts before a text by itself."""
        if isinstance(engine, HuggingFaceEngine):
            self.start_id = engine.start_id
            self.bos_id = self.bos_id if engine.start_id is None else engine.start_id
            named = map(engine.token_id, [*declared.tokens.values(), *declared.special])
            special = {*named, *declared.eos_ids, self.eos_id, self.bos_id}
            self.engine = engine.with_special({i for i in special if i is not None})
        elif isinstance(engine, ObjectEngine) and not engine.options:
            # Chat templates need a spelling for these ids.
            ids = {"<|startoftext|>": self.bos_id, END_OF_TEXT: self.eos_id}
            self.engine = ObjectEngine(engine.source, {}, {key: i for key, i in ids.items() if i is not None})
        elif self.eos_id is not None:
            self.engine = engine.with_special([self.eos_id])
        self.specials = self.engine.specials
        """The ids of the special tokens, by spelling. Plain text never encodes to them."""
        size = self.engine.size or INT32_MAX + 1
        self.generation_eos_ids = tuple(i for i in declared.generation_eos_ids if i < size)
        """The ids at which the model's generation_config.json says to stop."""

    @property
    def ends_with_text(self) -> bool:
        """Whether this is a user's object with no end id, so that answers end with END_OF_TEXT as plain text."""
        return self.eos_id is None and isinstance(self.engine, ObjectEngine) and not self.engine.options

    @property
    def decodes(self) -> bool:
        return not isinstance(self.engine, ObjectEngine) or hasattr(self.engine.source, "decode")

    def token_id(self, token: str) -> int | None:
        """Returns the id of the token with this spelling, or None if there is no such token."""
        return self.engine.token_id(token)

    def encode(self, texts: Sequence[str], end_id: int | None = None) -> Encoded:
        """Encodes the texts into one flat int32 array, and adds `end_id` after each."""
        try:
            return joined([self.engine.encode(list(texts[batch]), end_id) for batch in _batches(texts)])
        except (TypeError, ValueError, RuntimeError):
            # The libraries say neither which text they refuse nor why.
            for number, text in enumerate(texts):
                check_text(text, f"text {number}")
            raise

    def encode_after(self, prompts: Sequence[str], texts: Sequence[str]) -> Encoded:
        """Encodes texts that each continue a prompt, and so get no space put before them."""
        if self.engine.continuation is self.engine:
            return self.encode(texts)
        ids, _, lengths = self.encode_marked([Marked(text, [], []) for text in texts], prompts)
        return Encoded(ids, lengths)

    def encode_marked(
        self, items: Sequence[Marked], prompts: Sequence[str] | None = None
    ) -> marked.Sequences:
        """Encodes marked texts. Returns their flat ids, whether each id is learned, and the texts' lengths.

        An id is learned if its token overlaps a learned range. With `prompts`, each text continues
        its prompt, as in `encode_after`.
        """
        texts = [item.text for item in items]
        continues = np.zeros(len(texts), bool) if prompts is None else self._continuations(prompts, texts)
        parts = [
            marked.encode_marked(self.engine, items[batch], continues[batch]) for batch in _batches(texts)
        ]
        return marked.Sequences(*map(np.concatenate, zip(*parts, strict=True)))

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary and the end id, which iterator states hold. It must never change."""
        return _hash(json.dumps([self.engine.vocabulary(), self.eos_id]).encode())[:16]

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the tokenizer and the end id, which corpus folders hold. It must never change."""
        # Each version of `tokenizers` serializes an object differently.
        if self.declared.from_object:
            return _hash(f"{self.engine.canonical_hash()} {self.eos_id}".encode())
        return self.file_digest

    @functools.cached_property
    def file_digest(self) -> str:
        """A hash of the serialized tokenizer. Older corpus folders hold this for a `tokenizers` object too."""
        return _hash(self.engine.content() + f" {self.eos_id}".encode())

    @functools.cached_property
    def content_hash(self) -> str:
        """A cache key: a hash of everything that affects ids and rows, for any version of the library."""
        if self.is_user_object:
            raise ValueError(
                f"cache_dir cannot tell when {self.name} changes, because it is only an object with an encode method. "
                "Load the tokenizer from its files, or do not pass cache_dir."
            )
        declared = dataclasses.asdict(self.declared)
        parts = [
            self.engine.canonical_hash(),
            self.specials,
            self.eos_id,
            self.bos_id,
            self.start_id,
            declared,
        ]
        return _hash(json.dumps(parts, sort_keys=True).encode())

    def _continuations(self, prompts: Sequence[str], texts: Sequence[str]) -> np.ndarray:
        """Returns which texts must be encoded without a space before them."""
        specials = tuple(self.specials)

        @functools.cache
        def vanishes(spaced: str) -> bool:
            bare, other = self.engine.continuation.encode(["a", spaced]).lists()
            return spaced.strip() == "a" and spaced != "a" and bare == other

        def continues(prompt: str, text: str) -> bool:
            if prompt.endswith(specials):
                last = max(filter(prompt.endswith, specials), key=len)
                return self.engine.surroundings.get(last, Surroundings()).continued
            # Where the tokenizer drops white space at an end of a text, the space that it adds stands for that.
            return bool(prompt) and not vanishes("a" + prompt[-1]) and not vanishes(text[:1] + "a")

        # A tokenizer that drops newlines, as T5's does, needs the space to tell that a new word starts.
        if self.engine.continuation is self.engine or vanishes("a\n"):
            return np.zeros(len(texts), bool)
        return np.array(list(map(continues, prompts, texts)), bool)

    def _chosen_end(self, eos: int | str) -> int:
        if not isinstance(eos, str):
            return integer("eos", eos, 0, (self.engine.size or INT32_MAX + 1) - 1)
        if (found := self.token_id(eos)) is None:
            known = ", ".join(map(repr, list(self.engine.specials)[:8])) or "none"
            raise ValueError(f"eos={eos!r} is not one token of {self.name}. Its special tokens are: {known}.")
        return found

    def _declared_end(self) -> int | None:
        token = self.declared.tokens.get("eos_token")
        if token and self.token_id(token) is None:
            raise DataError(
                f"The config files of {self.name} declare the end token {token!r}, which is not in its "
                "vocabulary. Pass eos= to choose the end token."
            )
        found = self._declared_id("eos_token", self.declared.eos_ids)
        if found is None and not self.is_user_object and set(self.engine.specials) <= {END_OF_TEXT}:
            return self.token_id(END_OF_TEXT)
        return found

    def _declared_id(self, role: str, ids: Iterable[int]) -> int | None:
        if (token := self.declared.tokens.get(role)) and (found := self.token_id(token)) is not None:
            return found
        return next((i for i in ids if self.engine.size is None or i < self.engine.size), None)


def check_text(text: object, where: str) -> None:
    """Raises an error unless `text` is a str that can be encoded as UTF-8."""
    if not isinstance(text, str):
        raise TypeError(f"{where} must be a str, not {text!r:.60} ({type(text).__name__})") from None
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DataError(
            f"{where} holds half of a surrogate pair ({text[error.start]!a}) at character {error.start}, "
            "as when an emoji is cut in two. Remove it."
        ) from None


def _batches(texts: Sequence[str]) -> Iterable[slice]:
    start = size = 0
    lengths = list(map(str.__len__, texts))
    for number, length in enumerate(lengths if sum(lengths) > BATCH_CHARACTERS else ()):
        if size >= BATCH_CHARACTERS:
            yield slice(start, number)
            start, size = number, 0
        size += length
    yield slice(start, None)


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
