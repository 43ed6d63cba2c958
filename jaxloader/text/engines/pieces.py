"""SentencePiece models."""

import importlib
import itertools
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import sentencepiece

from jaxloader.text.engines.base import Engine, Marked, Range, cores


class Pieces(Engine):
    """A private processor of the serialised `model`, in which the `special` spellings stay text."""

    size: int

    def __init__(self, model: bytes, special: Collection[str] = ()) -> None:
        self.processor = processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.size = len(processor)
        self.specials = {processor.id_to_piece(i): i for i in range(self.size) if processor.is_control(i)}
        matched = [i for i in map(self.token_id, set(special) - set(self.specials)) if i is not None]
        if matched and (changed := _as_control(model, matched)):
            Pieces.__init__(self, changed)

    def encode(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        parts = self.processor.encode(texts, out_type="numpy", num_threads=_threads(texts))
        lengths = np.fromiter(map(len, parts), np.int64, len(parts))
        return np.concatenate([np.empty(0, np.int32), *parts]), lengths

    def _extra_bounds(self, item: Marked) -> Iterable[int]:
        return ()

    def _encode_with_offsets(self, texts: list[str]) -> list[tuple[list[int], list[Range]]]:
        parts = self.processor.encode(texts, out_type="offset_mapping", num_threads=_threads(texts))
        return [(part["ids"], part["offsets"]) for part in parts]

    def decode(self, ids: list[int]) -> str:
        # SentencePiece itself decodes a control token to nothing.
        return "".join(
            "".join(map(self.processor.id_to_piece, run)) if control else self.processor.decode(list(run))
            for control, run in itertools.groupby(ids, self.processor.is_control)
        )

    def token_id(self, token: str) -> int | None:
        found = self.processor.piece_to_id(token)  # The unknown id, if there is no such piece.
        return found if self.processor.id_to_piece(found) == token else None

    def vocabulary(self) -> list[str]:
        return [self.processor.id_to_piece(i) for i in range(self.size)]

    def content(self) -> bytes:
        return self.processor.serialized_model_proto()


def schema() -> Any:
    """The protobuf classes of a model file, imported only when a model must be changed."""
    return importlib.import_module("sentencepiece.sentencepiece_model_pb2")


def _threads(texts: list[str]) -> int:
    return max(1, min(cores(), len(texts)))


def _as_control(model: bytes, ids: list[int]) -> bytes | None:
    """The model with those of `ids` that are user-defined, and so matched in text, made control tokens."""
    parsed = schema().ModelProto.FromString(model)
    pieces = [parsed.pieces[i] for i in ids if parsed.pieces[i].type == parsed.SentencePiece.USER_DEFINED]
    for piece in pieces:
        piece.type = parsed.SentencePiece.CONTROL
    return parsed.SerializeToString() if pieces else None
