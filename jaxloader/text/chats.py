"""Conversations: rendered by a chat template, and encoded whole."""

import hashlib
import json

import numpy as np

from jaxloader.arguments import choice
from jaxloader.records import Place
from jaxloader.text.chat_format import CLOSER, ChatFormat, Rendered
from jaxloader.text.chat_template import ChatTemplate, Variables
from jaxloader.text.conversations import Chat, read_chat
from jaxloader.text.engines.base import Marked
from jaxloader.text.fields import Fields, Record
from jaxloader.text.flags import is_learned
from jaxloader.text.marked import Sequences
from jaxloader.text.messages import text_of
from jaxloader.text.notes import FACT, RECORD, Tally, count_of
from jaxloader.text.recipe import Recipe
from jaxloader.text.tokenizer import encoder_of, load_tokenizer

_REASONED = FACT + "reasoned"
_to_json = json.JSONEncoder(sort_keys=True).encode


class ChatRecipe(Recipe[list[Marked]]):
    """An item is the marked text of each side."""

    def __init__(
        self,
        tokenizer: object,
        fields: Fields,
        template: object,
        variables: Variables | None,
        learn: str = "all",
    ) -> None:
        self.tokenizer = load_tokenizer(tokenizer)
        self.encoder, self.fields = encoder_of(self.tokenizer), fields
        self.learn = choice("learn", learn, ("all", "last"))
        self.format = ChatFormat(ChatTemplate(template, variables, self.encoder), self.encoder.specials)
        self.template_name = hashlib.sha256(self.format.template.source.encode()).hexdigest()[:16]

    def options(self) -> list[object]:
        return [self.format.template.key(), self.learn]

    def record(self, raw: object, place: Place, for_prompt: bool = False) -> Record:
        raw = self.fields.holding("messages", raw) if isinstance(raw, list | tuple) else raw
        return super().record(raw, place, for_prompt)

    def read(self, record: Record) -> tuple[list[list[Marked]], bytes]:
        chats = self.chats(record)
        return self._read(record, chats, [self._learned(chat, record) for chat in chats])

    def chats(self, record: Record) -> list[Chat]:
        """The conversation of each side."""
        return [read_chat(record)]

    def encode(self, items: list[list[Marked]]) -> list[Sequences]:
        return [self.encoder.encode_marked(side) for side in zip(*items, strict=True)]

    def read_prompt(self, record: Record, tally: Tally = {}) -> tuple[list[list[Marked]], bytes]:
        """The record as a chat that learns only its last answer. One is made up where that is absent.

        A template's generation prompt may differ from its training text, so a prompt is cut from the latter.
        """
        chat = read_chat(record, answered=False)
        if chat.messages[-1]["role"] != "assistant":
            reasons = 2 * count_of(tally, _REASONED) > count_of(tally, RECORD)
            reasoning = {"reasoning_content": "A", "thinking": "A"} if reasons else {}
            answer = {"role": "assistant", "content": "A", **reasoning}
            chat = chat._replace(messages=[*chat.messages, answer])
        return self._read(record, [chat], [[len(chat.messages) - 1]])

    def encode_prompts(self, items: list[list[Marked]]) -> list[np.ndarray]:
        return before_learned(self.encoder.encode_marked([marked for [marked] in items]))

    def stop_ids(self, tally: Tally = {}) -> tuple[int, ...]:
        closers = [self.format.finder.last_closer]
        closers += [note.removeprefix(CLOSER) for note in tally if note.startswith(CLOSER)]
        ids = [*map(self.encoder.token_id, filter(None, closers)), self.encoder.eos_id]
        return tuple(dict.fromkeys(i for i in ids if i is not None))

    def warnings(self, tally: Tally) -> list[str]:
        no_stop = "The chat template closes the last answer with no token, so it teaches no stop there."
        return super().warnings(tally) + ([] if self.format.finder.last_closer else [no_stop])

    def marked(self, rendered: list[Rendered]) -> list[Marked]:
        """The item that the sides make."""
        return [side.marked for side in rendered]

    def _learned(self, chat: Chat, record: Record) -> list[int]:
        learned = [
            n for n, message in enumerate(chat.messages) if is_learned(message, record) and n >= chat.shared
        ]
        if self.learn == "last":
            return [n for n in learned[-1:] if all(m["role"] != "assistant" for m in chat.messages[n + 1 :])]
        return learned

    def _read(
        self, record: Record, chats: list[Chat], learned: list[list[int]]
    ) -> tuple[list[list[Marked]], bytes]:
        rendered = [self.format.render(*side, record) for side in zip(chats, learned, strict=True)]
        last = chats[0].messages[-1]
        if last.get("reasoning_content") or "</think>" in text_of(last):
            record.note(_REASONED)
        return [self.marked(rendered)], _to_json([chat[:3] for chat in chats]).encode()


def before_learned(sequences: Sequences) -> list[np.ndarray]:
    """Each sequence up to its first learned id."""
    ids, learned, lengths = sequences
    ends = lengths.cumsum()
    places = np.append(np.flatnonzero(learned), len(ids))
    stops = np.minimum(places[places.searchsorted(ends - lengths)], ends)
    return [ids[start:stop] for start, stop in zip(ends - lengths, stops, strict=True)]
