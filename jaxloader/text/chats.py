"""The recipe for chats.

A record takes this path: `messages.read_chat` reads it as a `Chat`, `ChatRenderer` renders that to text,
`turns.TurnFinder` finds the characters to learn, and `Encoder.encode_marked` turns the text into ids and a mask.
"""

import hashlib
import json
import re
from collections.abc import Callable

import numpy as np

from jaxloader.arguments import choice
from jaxloader.errors import DataError
from jaxloader.records import RecordLocation
from jaxloader.terminal import counted
from jaxloader.text.chat_renderer import PLAIN_ANSWER, SAMPLE_REASONING, AnswerKind, ChatRenderer, Rendered
from jaxloader.text.chat_template import ChatTemplate, Variables
from jaxloader.text.dropped_content import REASONING
from jaxloader.text.engines.base import Marked
from jaxloader.text.fields import Fields, Record
from jaxloader.text.marked import Sequences
from jaxloader.text.messages import Chat, Message, is_learned, read_chat, text_of
from jaxloader.text.notes import COUNTER_PREFIX, EMPTY_ANSWER, TYPED_TOKEN, NoteCounts, count_of
from jaxloader.text.recipe import Recipe
from jaxloader.text.special_tokens import SpecialTokens
from jaxloader.text.tokenizer import encoder_of, load_tokenizer
from jaxloader.text.tool_calls import remove_null_padding
from jaxloader.text.turns import Turn

_ANSWER = COUNTER_PREFIX + "answer"
"""Counts the answers that are learned."""
_MISMATCH = COUNTER_PREFIX + "mismatch "
"""Counts those that do not start where the generation prompt ends. JSON follows: see `_describe`."""
_MALFORMED = COUNTER_PREFIX + "malformed"
"""Counts the rows of learn="each" whose answer cannot follow its prompt, as with reasoning after "</think>"."""
_DROPPED = (
    "The chat template leaves out {what} of {{records}}. Pass a template= that writes it, or remove it from the "
    "records."
)
_DROPPED_REASONING = (
    "The chat template leaves out the reasoning of earlier turns in {records}. To learn it, pass learn='each', "
    "which makes an example of each answer."
)
_Switch = tuple[tuple[str, bool], ...]
"""No template variable, or one with its value."""
_to_json = json.JSONEncoder(sort_keys=True).encode


class ChatRecipe(Recipe[list[Marked]]):
    """Renders chats with a chat template, and encodes each text whole. An item holds the text of each side."""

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
        self.learn = choice("learn", learn, ("all", "last", "each"))
        self.template = ChatTemplate(template, variables, self.encoder)
        self.renderer = ChatRenderer(self.template, SpecialTokens(self.encoder.specials))
        self.template_name = hashlib.sha256(self.template.source.encode()).hexdigest()[:16]
        self._sample_results: dict[tuple[str, _Switch, str], tuple[bool, bool]] = {}

    def record(self, raw: object, place: RecordLocation, for_prompt: bool = False) -> Record:
        raw = self.fields.holding("messages", raw) if isinstance(raw, list | tuple) else raw
        return super().record(raw, place, for_prompt)

    def read(self, record: Record) -> tuple[list[list[Marked]], bytes]:
        chat = read_chat(record)
        return [[rendered.marked] for rendered in self.render(chat, record)], content_of([chat])

    def render(self, chat: Chat, record: Record) -> list[Rendered]:
        """Renders the examples of one chat, and notes any problems in `record`."""
        chat, messages = remove_null_padding(chat, record), chat.messages
        learned = [
            n
            for n, message in enumerate(messages)
            if is_learned(message, record) and n >= chat.prompt_messages
        ]
        if self.learn == "last":
            learned = [n for n in learned[-1:] if all(m["role"] != "assistant" for m in messages[n + 1 :])]
        if self.learn == "each" and learned:
            examples = [self._run(record, self.renderer.render_answer, chat, n) for n in learned]
        else:
            examples = [self._run(record, self.renderer.render, chat, learned)]
        if any(_is_empty(messages[n]) for n in learned):
            record.note(EMPTY_ANSWER)
        notes = [_ANSWER] * len(learned)
        for turn in (turn for example in examples for turn in example.turns):
            if not self._starts_at_prompt(turn, self.learn):
                notes.append(_MISMATCH + _describe(chat, turn.number))
                if self.learn == "each" and not turn.skips_thought:
                    notes.append(_MALFORMED)
        record.count(notes)
        return examples

    def encode(self, items: list[list[Marked]]) -> list[Sequences]:
        return [self.encoder.encode_marked(side) for side in zip(*items, strict=True)]

    def read_prompt(self, record: Record) -> tuple[list[list[Marked]], bytes]:
        chat = read_chat(record, answered=False)
        items = self.render_prompt(chat, record)
        if chat.messages[-1]["role"] != "assistant":  # Saved states hash a prompt as a chat with this answer.
            chat = chat._replace(messages=[*chat.messages, PLAIN_ANSWER])
        return items, content_of([chat])

    def render_prompt(self, chat: Chat, record: Record) -> list[list[Marked]]:
        """Returns the item for the generation prompt of a chat. Any answer in the chat is left out."""
        chat = remove_null_padding(chat._replace(messages=chat.prompt()), record)
        return [[self._run(record, self.renderer.render_prompt, chat).marked]]

    def encode_prompts(self, items: list[list[Marked]]) -> list[np.ndarray]:
        return before_learned(self.encoder.encode_marked([marked for [marked] in items]))

    def stop_ids(self) -> tuple[int, ...]:
        ids = [*map(self.encoder.token_id, self.renderer.stop_tags()), self.encoder.eos_id]
        return tuple(dict.fromkeys(i for i in [*ids, *self.encoder.generation_eos_ids] if i is not None))

    def options(self) -> list[object]:
        return [self.template.key(), self.learn]

    def warnings(self, notes: NoteCounts) -> list[str]:
        return super().warnings(notes) + self._mismatch_warning(notes) + self._no_stop_warning()

    def _run(self, record: Record, render: Callable[..., Rendered], chat: Chat, *args: object) -> Rendered:
        """Calls a method of the renderer. Its errors get the record's place, and its findings become notes."""
        try:
            rendered = render(chat, *args)
        except DataError as error:
            raise DataError(f"{record.place}: {str(error).rstrip('.')}.") from None
        for number, what in rendered.dropped:
            if what == REASONING and number is not None and self._each_keeps_reasoning(chat, number):
                record.note(_DROPPED_REASONING)
            else:
                record.note(_DROPPED.format(what=what))
        if rendered.has_literal_special_token:
            record.note(TYPED_TOKEN)
        return rendered

    # Warnings. Any advice in them has first been tried on a sample chat.

    @property
    def _can_learn_each(self) -> bool:
        """Whether the user could switch to learn="each"."""
        return self.sides == 1 and not self.prompts_only and self.learn != "each"

    def _starts_at_prompt(self, turn: Turn, learn: str) -> bool:
        if turn.skips_thought:
            return False
        if not turn.prompt_rest:
            return True
        # With learn="each" the row has the whole prompt, and an answer can follow an empty thinking block.
        return learn == "each" and self.renderer.finder.is_empty_thought(turn.prompt_rest)

    def _each_keeps_reasoning(self, chat: Chat, n: int) -> bool:
        return self._can_learn_each and self._try_sample(_describe(chat, n), (), "each")[1]

    def _mismatch_warning(self, notes: NoteCounts) -> list[str]:
        kinds = {note.removeprefix(_MISMATCH): notes[note] for note in notes if note.startswith(_MISMATCH)}
        count, total = sum(count for count, _ in kinds.values()), count_of(notes, _ANSWER)
        # A few answers without reasoning are normal in a dataset that has it, so a minority gives no warning.
        if 2 * count <= total and _MALFORMED not in notes:
            return []
        _, first = next(iter(kinds.values()))
        problem = (
            f"In {count:,} of {counted(total, 'learned answer')} (the first: {first}), the answer does not start "
            "where the generation prompt ends, so the model would be trained in one format and prompted in another."
        )
        return [problem, self._mismatch_advice({kind: count for kind, (count, _) in kinds.items()})]

    def _mismatch_advice(self, counts: dict[str, int]) -> str:
        """Names the simplest change of settings that fixes most of these answers and loses no reasoning."""
        found = set(re.findall(r"\b\w*think\w*\b", self.template.source))
        names = sorted(found, key=lambda name: (name != "enable_thinking", name))
        switches: list[_Switch] = [(), *(((name, value),) for name in names for value in (False, True))]
        modes = [self.learn, *["each"] * self._can_learn_each]

        def fixed(change: tuple[_Switch, str]) -> int:
            results = {kind: self._try_sample(kind, *change) for kind in counts}
            if any(keeps < self._try_sample(kind, (), self.learn)[1] for kind, (_, keeps) in results.items()):
                return 0
            return sum(counts[kind] for kind, (starts_at_prompt, _) in results.items() if starts_at_prompt)

        changes = [(switch, mode) for mode in modes for switch in switches][1:]
        total = sum(counts.values())
        fixes_all = next((change for change in changes if fixed(change) == total), None)
        best = fixes_all or max(changes, key=fixed, default=None)
        if best is None or 2 * fixed(best) <= total:
            return (
                "Compare jl.show(dataset[0], tokenizer) with dataset.prompt(record). A template that always opens "
                "a thinking block needs answers with reasoning, and must keep that reasoning."
            )
        switch, mode = best
        options = [f"template_vars={dict(switch)}"] * bool(switch) + ["learn='each'"] * (mode != self.learn)
        return (
            f"Pass {' and '.join(options)}.{' Use the same template_vars when you generate.' * bool(switch)}"
        )

    def _no_stop_warning(self) -> list[str]:
        if self.renderer.finder.last_end_tag or self.prompts_only:
            return []
        each_helps = bool(self.renderer.end_tag(has_calls=False))
        if each_helps and self.learn == "each":
            return []
        problem = "The chat template writes no token after the last answer, so it teaches no stop there."
        if each_helps and self._can_learn_each:
            return [problem, "With learn='each', every answer ends with a stop token."]
        return [problem, "Use a template that ends each answer with a special token."]

    def _try_sample(self, description: str, switch: _Switch, learn: str) -> tuple[bool, bool]:
        """Renders a sample of the answer that `_describe` described, with one more template variable.

        Returns whether it starts where the prompt ends, and whether its reasoning is kept.
        """
        if (key := (description, switch, learn)) not in self._sample_results:
            kind, own = json.loads(description)
            chat, renderer = AnswerKind(*kind).sample({**dict(switch), **own}), self.renderer
            try:
                rendered = renderer.render_answer(chat, 1) if learn == "each" else renderer.render(chat, [1])
                result = (
                    self._starts_at_prompt(rendered.turns[0], learn),
                    SAMPLE_REASONING in rendered.marked.text,
                )
            except DataError:
                result = False, False
            self._sample_results[key] = result
        return self._sample_results[key]


def content_of(chats: list[Chat]) -> bytes:
    """Returns what saved states hash for a record with these chats. This is a released format."""
    return _to_json([chat[:3] for chat in chats]).encode()


def before_learned(sequences: Sequences) -> list[np.ndarray]:
    """Returns the ids of each sequence up to its first learned id."""
    ids, learned, lengths = sequences
    ends = lengths.cumsum()
    places = np.append(np.flatnonzero(learned), len(ids))
    stops = np.minimum(places[places.searchsorted(ends - lengths)], ends)
    return [ids[start:stop] for start, stop in zip(ends - lengths, stops, strict=True)]


def _describe(chat: Chat, n: int) -> str:
    """Returns JSON from which a sample like answer `n` can be made: its kind, and the record's own switches."""
    switches = {name: value for name, value in chat.variables.items() if isinstance(value, bool)}
    return _to_json([AnswerKind.of(chat.messages, n), switches])


def _is_empty(message: Message) -> bool:
    has_more = any(map(message.get, ("tool_calls", "function_calls", "reasoning_content")))
    return (text_of(message) or " ").isspace() and not has_more
