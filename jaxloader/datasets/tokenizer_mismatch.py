"""Detects datasets that are used together but were made with different tokenizers."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxloader.corpus.manifest import TokenizerInfo
from jaxloader.datasets.base import Source
from jaxloader.datasets.tokens import WindowSource
from jaxloader.text.encoder import Encoder


class TokenizerMismatch(NamedTuple):
    """A difference between tokenizers. It is not `certain` if only their files differ."""

    certain: bool
    message: str


def tokenizer_mismatch(sources: Sequence[Source]) -> TokenizerMismatch | None:
    """Returns how the tokenizers of these sources differ, or None if no difference is known."""
    encoders, stored = _tokenizers_of(sources)
    sizes = {info.vocab_size for info in stored} | {encoder.engine.size for encoder in encoders}
    names = ", ".join(
        dict.fromkeys(map(repr, [each.name for each in encoders] + [info.name for info in stored]))
    )
    if len({encoder.fingerprint for encoder in encoders}) > 1 or len(sizes) > 1:
        return TokenizerMismatch(
            True,
            f"These datasets come from different tokenizers ({names}), so their ids mean different things. "
            "Build them with the same one.",
        )
    # A corpus records a hash of the tokenizer file, and saving one tokenizer twice can give different files.
    digests = {info.digest for info in stored}
    if len(digests) > 1 or (digests and encoders and digests.isdisjoint(e.digest for e in encoders)):
        return TokenizerMismatch(
            False,
            f"These datasets come from different tokenizer files ({names}). Check that they give the same ids.",
        )
    return None


def other_vocabulary(source: Source, encoder: Encoder) -> str | None:
    """Returns the name of a tokenizer that made this source and has another number of ids than `encoder`."""
    encoders, stored = _tokenizers_of([source])
    sizes = {each.name: each.engine.size for each in encoders} | {
        info.name: info.vocab_size for info in stored
    }
    size = encoder.engine.size
    return next((name for name, other in sizes.items() if size and other and other != size), None)


def _tokenizers_of(sources: Sequence[Source]) -> tuple[list[Encoder], list[TokenizerInfo]]:
    """Returns the tokenizers that encoded the sources' records, and those that their corpora record."""
    examples = [source.examples for source in sources if hasattr(source, "examples")]
    stores = [each.sides[0] for each in examples] + [s.store for s in sources if isinstance(s, WindowSource)]
    encoders = [encoder for each in examples for encoder in each.encoders]
    return encoders, [shard.tokenizer for store in stores for shard in store.shards if shard.tokenizer]
