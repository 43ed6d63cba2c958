"""Documents in blocks: the unit of work that a thread or a cluster's worker encodes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxloader.errors import DataError
from jaxloader.prepare import pieces
from jaxloader.prepare.documents import Document
from jaxloader.prepare.shards import Origin
from jaxloader.terminal import warn
from jaxloader.text.engines.pieces import Pieces
from jaxloader.text.tokenizer import Tokenizer

BLOCK_SIZE = 1 << 18
"""In characters."""
_DOCUMENT_COST = 64  # What a document costs beside its text, in characters' worth of time and memory.


@dataclass
class Block:
    """Texts to encode: whole documents, or pieces of them."""

    texts: list[str] = field(default_factory=list)
    leads: dict[int, Sequence[int]] = field(default_factory=dict)
    """For a text that goes on from the one before: the ids that it begins with, which are dropped."""
    unfinished: list[int] = field(default_factory=list)
    """The texts that do not end a document."""
    origins: list[Origin] = field(default_factory=list)
    """One for each text that ends a document."""


def blocks(documents: Iterable[Document], tokenizer: Tokenizer, whole: int) -> Iterator[Block]:
    """The documents in order, those of more than `whole` characters in pieces."""
    block, size = Block(), 0
    for text, origin in documents:
        if isinstance(text, str) and len(text) <= whole:
            parts: Iterable[tuple[str, Sequence[int], bool]] = ((text, (), True),)
        else:
            parts = pieces.cut(
                [text] if isinstance(text, str) else text, tokenizer.encode, origin, whole=whole
            )
        for part, lead_ids, last in parts:
            if lead_ids:
                block.leads[len(block.texts)] = lead_ids
            if last:
                block.origins.append(origin)
            else:
                block.unfinished.append(len(block.texts))
                if not lead_ids and whole == pieces.LONGEST_PIECE:
                    warn(
                        f"{origin} has over {whole:,} characters, and so is encoded in pieces. Where two "
                        f"ways to split a word all but tie, {tokenizer._name} may choose otherwise than it "
                        "would in one call. The ids spell the same text."
                    )
            block.texts.append(part)
            size += len(part) + _DOCUMENT_COST
            if size >= BLOCK_SIZE:
                yield block
                block, size = Block(), 0
    if block.texts:
        yield block


def whole_limit(tokenizer: Tokenizer) -> int:
    """The length up to which a document is encoded in one call."""
    if isinstance(tokenizer._engine, Pieces):
        from sentencepiece import sentencepiece_model_pb2

        messages: Any = sentencepiece_model_pb2  # Its classes are made at run time.
        trainer = messages.ModelProto.FromString(tokenizer._engine.content()).trainer_spec
        # SentencePiece adds up a unigram model's scores in float32 from the start of the text. So which of
        # two close splits wins depends on all that came before, and no cut is quite without effect.
        if trainer.model_type == trainer.UNIGRAM:
            return pieces.LONGEST_PIECE
    return pieces.PIECE_SIZE


def encode(block: Block, tokenizer: Tokenizer, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The block's ids, with the end id after each document, and where in them its documents end."""
    ids, lengths = tokenizer._encode_flat(block.texts)
    if block.leads:
        starts = lengths.cumsum() - lengths
        keep = np.ones(len(ids), bool)
        for number, lead in block.leads.items():
            start = starts[number]
            if ids[start : start + min(len(lead), lengths[number])].tolist() != list(lead):
                raise DataError(
                    f"The ids that {tokenizer._name} gives {block.texts[number][:60]!r} change with text far "
                    "after it, or from call to call, so a long document cannot be encoded in pieces. "
                    f"Split it into documents of at most {pieces.PIECE_SIZE:,} characters."
                )
            keep[start : start + len(lead)] = False
            lengths[number] -= len(lead)
        ids = ids[keep]
    if len(ids) and ids.max() > np.iinfo(dtype).max:
        raise DataError(
            f"{tokenizer._name} gave the id {ids.max():,}, but says that its vocab_size is "
            f"{tokenizer.vocab_size:,}. Make that one more than its largest id."
        )
    assert tokenizer.eos_id is not None
    ends = np.delete(lengths.cumsum(), block.unfinished)
    return np.insert(ids.astype(dtype), ends, tokenizer.eos_id), ends + np.arange(1, len(ends) + 1)
