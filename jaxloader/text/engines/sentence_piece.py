"""The engine for SentencePiece models."""

import bisect
import functools
import importlib
import itertools
from collections.abc import Collection
from typing import Any

import numpy as np
import sentencepiece

from jaxloader.processes import cores
from jaxloader.text.engines.base import Encoded, Engine, flatten, thread_limit


class SentencePieceEngine(Engine):
    """Makes its own processor from the serialized `model`, so that the user's object is never changed."""

    size: int
    locates = True

    def __init__(self, model: bytes) -> None:
        self.processor = processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.size = len(processor)
        self.specials = {processor.id_to_piece(i): i for i in range(self.size) if processor.is_control(i)}

    def parsed(self) -> Any:
        """Returns a copy of the model as a protobuf message."""
        return model_protobuf().ModelProto.FromString(self.content())

    def with_special(self, ids: Collection[int]) -> "SentencePieceEngine":
        if all(map(self.processor.is_control, ids)):
            return self
        model = self.parsed()
        # A user-defined piece is matched in text, and a control piece is not.
        matched = [model.pieces[i] for i in ids if model.pieces[i].type == model.SentencePiece.USER_DEFINED]
        for piece in matched:
            piece.type = model.SentencePiece.CONTROL
        return SentencePieceEngine(model.SerializeToString()) if matched else self

    @functools.cached_property
    def continuation(self) -> Engine:
        model = self.parsed()
        if not model.normalizer_spec.add_dummy_prefix or model.trainer_spec.treat_whitespace_as_suffix:
            return self
        model.normalizer_spec.add_dummy_prefix = False
        return SentencePieceEngine(model.SerializeToString())

    @functools.cached_property
    def cuts_exactly(self) -> bool:  # type: ignore[override]
        # SentencePiece adds up a unigram model's scores in float32 from the start of the text. So which of two
        # close splits wins depends on all that came before.
        trainer = self.parsed().trainer_spec
        return trainer.model_type != trainer.UNIGRAM

    def encode(self, texts: list[str], end_id: int | None = None) -> Encoded:
        return flatten(self.processor.encode(texts, out_type="numpy", num_threads=_threads(texts)), end_id)

    def locate(self, texts: list[str], encoded: Encoded, places: list[int]) -> tuple[np.ndarray, np.ndarray]:
        distinct = list(dict.fromkeys(texts))
        mappings = self.processor.encode(distinct, out_type="offset_mapping", num_threads=_threads(texts))
        offsets = {text: mapping["offsets"] for text, mapping in zip(distinct, mappings, strict=True)}
        ended, started = [], []
        for text, place in zip(texts, places, strict=True):
            # A token without characters (a word's mark, or the first bytes of a character) goes with what follows.
            ended.append(
                bisect.bisect_right(offsets[text], place, key=lambda span: max(span[1], span[0] + 1))
            )
            started.append(bisect.bisect_left(offsets[text], place, key=lambda span: span[0]))
        return np.array(ended), np.array(started)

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

    def token_bytes(self) -> list[int]:
        def size(i: int, piece: str) -> int:
            if self.processor.is_control(i) or self.processor.is_unknown(i):
                return 0
            return 1 if self.processor.is_byte(i) else len(piece.replace("▁", " ").encode())

        return list(itertools.starmap(size, enumerate(self.vocabulary())))

    def content(self) -> bytes:
        return self.processor.serialized_model_proto()


def model_protobuf() -> Any:
    """Returns the protobuf classes of a model file. They are imported only when needed."""
    return importlib.import_module("sentencepiece.sentencepiece_model_pb2")


def _threads(texts: list[str]) -> int:
    return max(1, min(thread_limit() or cores(), len(texts)))
