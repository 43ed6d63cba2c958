"""A tokenizer as the rest of the package uses it: flat arrays of ids, and the hashes that stand for it."""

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
from jaxloader.text.engines.foreign import Foreign
from jaxloader.text.engines.huggingface import HuggingFace
from jaxloader.text.tokenizer_files import Declared

BATCH_CHARACTERS = 2**22  # A tokenizer may hold some 100 bytes for each character that it is working on.


class Encoder:
    """An engine, with what is declared about it. `encoder_of` gives that of a `Tokenizer`."""

    def __init__(self, engine: Engine, name: str, declared: Declared, eos: int | str | None) -> None:
        self.engine, self.name, self.declared = engine, name, declared
        self.foreign = isinstance(engine, Foreign)
        """Whether it calls a user's object, whose content cannot be seen."""
        self.eos_id = self._chosen_end(eos) if eos is not None else self._declared_end()
        self.bos_id = self._declared_id("bos_token", declared.bos_ids)
        self.start_id = self.bos_id if declared.adds_bos else None
        """The id that the tokenizer puts before a text by itself."""
        if isinstance(engine, HuggingFace):
            self.start_id = engine.start_id
            self.bos_id = self.bos_id if engine.start_id is None else engine.start_id
            named = map(engine.token_id, [*declared.tokens.values(), *declared.special])
            special = {*named, *declared.eos_ids, self.eos_id, self.bos_id}
            self.engine = engine.with_special({i for i in special if i is not None})
        elif isinstance(engine, Foreign) and not engine.options:
            # Chat templates need a spelling for these ids.
            ids = {"<|startoftext|>": self.bos_id, END_OF_TEXT: self.eos_id}
            self.engine = Foreign(engine.source, {}, {key: i for key, i in ids.items() if i is not None})
        elif self.eos_id is not None:
            self.engine = engine.with_special([self.eos_id])
        self.specials = self.engine.specials
        """The ids that plain text never gives, by their spelling."""
        size = self.engine.size or INT32_MAX + 1
        self.generation_eos_ids = tuple(i for i in declared.generation_eos_ids if i < size)
        """The ids at which the model's generation_config.json says to stop."""

    @property
    def ends_with_text(self) -> bool:
        """Whether this is an object with only `encode`, whose answers end with the text of END_OF_TEXT."""
        return self.eos_id is None and isinstance(self.engine, Foreign) and not self.engine.options

    @property
    def decodes(self) -> bool:
        return not isinstance(self.engine, Foreign) or hasattr(self.engine.source, "decode")

    def token_id(self, token: str) -> int | None:
        """The id of the one token with this spelling."""
        return self.engine.token_id(token)

    def encode(self, texts: Sequence[str], end_id: int | None = None) -> Encoded:
        """The ids of all the texts end to end, as int32, and how many each has. `end_id` follows each."""
        try:
            return joined([self.engine.encode(list(texts[batch]), end_id) for batch in _batches(texts)])
        except (TypeError, ValueError, RuntimeError):
            # The libraries say neither which text they refuse nor why.
            for number, text in enumerate(texts):
                check_text(text, f"text {number}")
            raise

    def encode_after(self, prompts: Sequence[str], texts: Sequence[str]) -> Encoded:
        """The ids of texts that each go on from a prompt, and so get no space put before them."""
        if self.engine.continuation is self.engine:
            return self.encode(texts)
        ids, _, lengths = self.encode_marked([Marked(text, [], []) for text in texts], prompts)
        return Encoded(ids, lengths)

    def encode_marked(
        self, items: Sequence[Marked], prompts: Sequence[str] | None = None
    ) -> marked.Sequences:
        """The ids of all the texts end to end, whether each overlaps a learned character, and the lengths.

        With `prompts`, each text goes on from its prompt, as in `encode_after`.
        """
        texts = [item.text for item in items]
        go_on = np.zeros(len(texts), bool) if prompts is None else self._continuations(prompts, texts)
        parts = [marked.encode_marked(self.engine, items[batch], go_on[batch]) for batch in _batches(texts)]
        return marked.Sequences(*map(np.concatenate, zip(*parts, strict=True)))

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of what the ids mean, the same however the tokenizer was given. A released format."""
        return _hash(json.dumps([self.engine.vocabulary(), self.eos_id]).encode())[:16]

    @functools.cached_property
    def digest(self) -> str:
        """The hash by which a corpus folder knows the tokenizer and its end id. A released format."""
        # Each generation of `tokenizers` saves an object in its own way.
        if self.declared.unsaved:
            return _hash(f"{self.engine.essence()} {self.eos_id}".encode())
        return self.file_digest

    @functools.cached_property
    def file_digest(self) -> str:
        """The hash of its file, or of what the library saves for it, which older corpus folders hold."""
        return _hash(self.engine.content() + f" {self.eos_id}".encode())

    @functools.cached_property
    def content_hash(self) -> str:
        """For a cache: a hash of all that decides ids and rows, whichever library version loaded or saved them."""
        if self.foreign:
            raise ValueError(
                f"cache_dir cannot tell when {self.name} changes, since it shows nothing but encode. Load the "
                "tokenizer from its files, or leave cache_dir out."
            )
        declared = dataclasses.asdict(self.declared)
        facts = [self.engine.essence(), self.specials, self.eos_id, self.bos_id, self.start_id, declared]
        return _hash(json.dumps(facts, sort_keys=True).encode())

    def _continuations(self, prompts: Sequence[str], texts: Sequence[str]) -> np.ndarray:
        """Which texts must be encoded without a space before them."""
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

        # One that drops newlines, as T5's does, keeps no text exactly, and knows a word only by its mark.
        if self.engine.continuation is self.engine or vanishes("a\n"):
            return np.zeros(len(texts), bool)
        return np.array(list(map(continues, prompts, texts)), bool)

    def _chosen_end(self, eos: int | str) -> int:
        if not isinstance(eos, str):
            return integer("eos", eos, 0, (self.engine.size or INT32_MAX + 1) - 1)
        if (found := self.token_id(eos)) is None:
            known = ", ".join(map(repr, list(self.engine.specials)[:8])) or "none"
            raise ValueError(f"eos={eos!r} is not one token of {self.name} (its special tokens: {known})")
        return found

    def _declared_end(self) -> int | None:
        token = self.declared.tokens.get("eos_token")
        if token and self.token_id(token) is None:
            raise DataError(
                f"the config files of {self.name} declare the end token {token!r}, which is not in its "
                "vocabulary. Pass eos= to choose the end token."
            )
        found = self._declared_id("eos_token", self.declared.eos_ids)
        if found is None and not self.foreign and set(self.engine.specials) <= {END_OF_TEXT}:
            return self.token_id(END_OF_TEXT)
        return found

    def _declared_id(self, role: str, ids: Iterable[int]) -> int | None:
        if (token := self.declared.tokens.get(role)) and (found := self.token_id(token)) is not None:
            return found
        return next((i for i in ids if self.engine.size is None or i < self.engine.size), None)


def check_text(text: object, where: str) -> None:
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


def _batches(texts: Sequence[str]) -> Iterable[slice]:
    start = size = 0
    for number, length in enumerate(map(str.__len__, texts)):
        if size >= BATCH_CHARACTERS:
            yield slice(start, number)
            start, size = number, 0
        size += length
    yield slice(start, None)


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
