"""The engine of the built-in tokenizer "bytes"."""

import itertools

import numpy as np

from jaxloader.text.engines.base import END_OF_TEXT, Encoded, Engine, flatten

END_ID = 256


class BytesEngine(Engine):
    """Has an id for each byte of UTF-8, and one more as the end id."""

    size = END_ID + 1

    def __init__(self) -> None:
        self.specials = {END_OF_TEXT: END_ID}

    def encode(self, texts: list[str], end_id: int | None = None) -> Encoded:
        return flatten([np.frombuffer(text.encode(), np.uint8) for text in texts], end_id)

    def decode(self, ids: list[int]) -> str:
        return "".join(
            END_OF_TEXT * len(list(run)) if ends else bytes(run).decode(errors="replace")
            for ends, run in itertools.groupby(ids, END_ID.__eq__)
        )

    def token_id(self, token: str) -> int | None:
        return ord(token) if len(token) == 1 and token.isascii() else self.specials.get(token)

    def vocabulary(self) -> list[str]:
        return [*(f"<0x{byte:02X}>" for byte in range(END_ID)), END_OF_TEXT]

    def token_bytes(self) -> list[int]:
        return [1] * END_ID + [0]

    def content(self) -> bytes:
        return b"bytes"
