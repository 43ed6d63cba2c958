"""The keys under which common datasets store each part of a record, and advice for records that use others."""

import fnmatch
import json
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxloader.records import Raw, fold, parse_nested, quoted
from jaxloader.records.fields import listed


class Schema(NamedTuple):
    """The fields that one kind of dataset reads."""

    keys: Mapping[str, Sequence[str]]
    """Maps each of our names to its usual keys."""
    public: Sequence[str]
    """The names that `fields=` accepts."""
    advice: Mapping[str, str]
    """What to tell the user when a name or key that affects the rows goes unread.

    `*` matches any text, and the first match is used. "" means that the key does not matter.
    """
    required: Sequence[str]
    """The names that an error about a missing field checks for."""
    ignored: Sequence[str] = ()
    """Names and keys that belong to another use of the same records, and so give no warning."""

    def advice_for(self, key: str) -> str:
        return next((text for pattern, text in self.advice.items() if fnmatch.fnmatchcase(key, pattern)), "")


PASS_FIELDS = "Use fields= to say which field holds what, or remove this one"
TREE = "a tree of replies. A record must be one conversation: save each path through the tree as a list of messages"
SIDES = ("chosen", "rejected")
ONE_SIDED = {f"{side}_{name}": name for side in SIDES for name in ("tools", "system", "prompt", "input")}
"""Keys that would replace a field for one side of a pair, with the name of that field."""
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_REJECTIONS = ("rejected_response", "rejected_messages")
VERDICTS = ("label", "kto_tag")
WEIGHTS = ("weight", "weights", "sample_weight", "loss_weight", "loss_weights", "loss_scale", "train")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_AS_CHAT = "To use it, pass a chat template (ChatDataset, or template='default') or a function as template="
_TEXT_ONLY = "Only text is supported, so remove the records that need it"
_JUDGEMENTS = {
    **dict.fromkeys(
        VERDICTS,
        "It marks answers as bad, but they are learned like the rest. Remove those records, or name it in keep=",
    ),
    **dict.fromkeys(
        WEIGHTS, "All records have the same weight, unless you name it in keep= and apply it in your loss"
    ),
}

INSTRUCTIONS = Schema(
    keys={
        "prompt": ("instruction", "prompt"),
        "input": ("input", "context"),
        "response": ("output", "response", "completion"),
        "system": ("system", "system_prompt"),
        "messages": ("messages", "conversations", "conversation"),
        "chosen": ("chosen",),
        "rejected": ("rejected",),
        "tools": ("tools",),
        "history": ("history",),
        "chat_template_kwargs": ("chat_template_kwargs",),
        "enable_thinking": ("enable_thinking",),
    },
    public=("prompt", "input", "response", "system", "messages", "chosen", "rejected", "tools"),
    advice={
        **_JUDGEMENTS,
        **dict.fromkeys(("system", "tools", "chat_template_kwargs", "enable_thinking"), _AS_CHAT),
        "history": "To use it, pass flat records to ChatDataset, or move it into the messages",
        **dict.fromkeys(("question", "query", "functions", "instructions"), PASS_FIELDS),
        **dict.fromkeys(
            ("system_message", "system_instruction", "sys_prompt", "developer_prompt"), PASS_FIELDS
        ),
        **dict.fromkeys(
            ("chat_history", "conversation_history", "tool_calls"), "Save the record as messages"
        ),
        **dict.fromkeys(REASONING_FIELDS, "To learn it, put it in the answer"),
        **dict.fromkeys(_MEDIA, _TEXT_ONLY),
        **dict.fromkeys(
            ("documents", "reasoning_effort"), "Put it in the prompt, or in 'chat_template_kwargs'"
        ),
        **{
            key: f"To train on pairs, use PreferenceDataset, with 'rejected': {key!r} in fields="
            for key in _REJECTIONS
        },
        "chat_template": "A dataset has one template: pass it as template=",
        **dict.fromkeys(
            ("mask", "loss_mask*", "train_mask", "turn_mask", "message_mask", "train_on_*", "roles_to_train"),
            "Mark an answer that is not learned with 'weight': 0",
        ),
    },
    required=("prompt", "response"),
    ignored=SIDES,
)
CHATS = INSTRUCTIONS._replace(required=("messages", "prompt", "response"))
PAIRS = INSTRUCTIONS._replace(
    required=("prompt", *SIDES),
    ignored=("response",),
    advice={
        **INSTRUCTIONS.advice,
        **{
            key: f"Both sides of a pair share one prompt, so both use {name!r}. Remove these records"
            for key, name in ONE_SIDED.items()
        },
        **{f"{side}_{key}": _TEXT_ONLY for side in SIDES for key in _MEDIA},
    },
)
PROMPTS = INSTRUCTIONS._replace(
    required=("prompt",), ignored=("response", *SIDES, *_REJECTIONS, *VERDICTS, *WEIGHTS, *REASONING_FIELDS)
)

MASKS = (
    *("completion_mask", "assistant_masks", "assistant_mask", "assistant_tokens_mask", "response_mask"),
    *("loss_mask", "loss_masks", "label_mask", "labels_mask"),
)
PROMPT_ENDS = (
    *("prompt_length", "prompt_len", "prompt_ids", "prompt_input_ids"),
    *("response_length", "answer_start_idx"),
)
_AS_MASK = "To say what is learned, give 'labels' or a 'loss_mask' of 0s and 1s, one for each id"
TOKENS = Schema(
    keys={
        **{name: (name,) for name in ("input_ids", "labels", "attention_mask", "position_ids", *MASKS)},
        "seq_lengths": ("seq_lengths", "seq_lens", "doc_lens"),
        "cu_seqlens": ("cu_seqlens",),
        "segment_ids": ("segment_ids",),
    },
    public=(
        "input_ids",
        "labels",
        "loss_mask",
        "attention_mask",
        "position_ids",
        "seq_lengths",
        "segment_ids",
    ),
    advice={
        **_JUDGEMENTS,
        "special_tokens_mask": "",
        **dict.fromkeys(("mask", "masks", "*_mask", "*_masks", "*_weights"), _AS_MASK),
        **dict.fromkeys(("seq_start_id", "seq_boundaries", "cu_doc_lens"), "Pass 'seq_lengths' instead"),
        **dict.fromkeys(("shift_labels", "target_ids", "targets", "label_ids"), _AS_MASK),
        **dict.fromkeys(
            ("document_ids", "sequence_ids"),
            "If it numbers each id's example, pass it as segment_ids in fields=",
        ),
        **dict.fromkeys(("completion_ids", "response_ids", "output_ids"), "Put the answer in 'input_ids'"),
        "decoder_input_ids": "Rows are for decoder-only models: put the input and the target in 'input_ids'",
        **dict.fromkeys(("pixel_values", "input_features"), _TEXT_ONLY),
    },
    required=("input_ids",),
)

_LIKELY_WORDS = {
    "prompt": ("query", "question", "problem", "instruction", "input", "user", "human", "turns.0"),
    "response": ("answer", "response", "solution", "output", "target", "reply", "assistant", "ground_truth"),
    "chosen": ("chosen", "accept", "preferred", "good", "win"),
    "rejected": ("reject", "non_preferred", "dispreferred", "bad", "los"),
    "input_ids": ("ids", "token"),
}
"""Words that suggest that a key holds one of our names, the strongest first."""
_METADATA_WORDS = frozenset(
    """id ids idx index uid uuid hash key no number num count len length tokens type category source name
    score scores rating model tools""".split()  # noqa: SIM905
)
"""Words that show that a key, such as `question_id`, describes a text and does not hold it."""
_OTHER_KINDS = {
    "chosen": "For pairs, use PreferenceDataset",
    "messages": "For chats, use ChatDataset",
    "conversations": "For chats, use ChatDataset",
    "input_ids": "For ids, use ExampleDataset",
    **dict.fromkeys(("parent_id", "replies", "mapping"), f"This looks like {TREE}"),
}


def explain_missing(
    record: Raw, missing: Mapping[str, Sequence[str]], taken: set[str], renamed: Mapping[str, str]
) -> str:
    """Says which fields a record lacks, and suggests the `fields=` that would supply them.

    Args:
        record: the record.
        missing: our names that it lacks, each with the keys that were tried.
        taken: the record's keys that are already in use.
        renamed: the user's `fields=`.
    """
    free = _with_paths({key: value for key, value in record.items() if key not in taken})
    chats = [key for key, value in free.items() if _roles(value)]
    guesses = guess_fields([name for name in missing if name != "messages"], free)
    if "messages" in missing and chats:
        chat = min(chats, key=lambda key: _roles(free[key])[0] == "assistant")
        others = {key: value for key, value in free.items() if key != chat}
        answered = "assistant" in _roles(free[chat])[-1:]
        guesses = {"messages": chat, **({} if answered else guess_fields(["response"], others))}
    else:
        if "chosen" in missing and "chosen" not in guesses:  # Some files hold only the rejected side apart.
            for key, value in free.items():
                is_answer = fold(key) in INSTRUCTIONS.keys["response"] or _roles(value)[-1:] == ["assistant"]
                if is_answer and "rejected" in guesses and key not in guesses.values():
                    guesses.setdefault("chosen", key)
        # A side that is a whole conversation contains the prompt, and `messages` can serve as the prompt.
        holders = [
            *(guesses.get(side, "") for side in SIDES),
            *(k for k in chats if fold(k) in INSTRUCTIONS.keys["messages"]),
        ]
        if not missing.keys().isdisjoint(SIDES) and any(
            _roles(free.get(key))[:1] not in ([], ["assistant"]) for key in holders
        ):
            missing = {name: keys for name, keys in missing.items() if name != "prompt"}
        guesses = {name: guesses.get(name, "...") for name in missing if name != "messages"}

    problems = [f"no {name} (no field {' or '.join(map(quoted, keys))})" for name, keys in missing.items()]
    fields = json.dumps({**renamed, **guesses}, ensure_ascii=False, default=str)
    advice = [f"Say which field holds what, as in fields={fields}, or remove the record"]
    if guesses.get("rejected", "...") == "...":
        tried = {key for keys in missing.values() for key in keys}
        advice[:0] = [
            text for key, text in _OTHER_KINDS.items() if key in map(fold, free) and key not in tried
        ][:1]
    return f"the record has {' and '.join(problems)}; {listed(record)}. {'. '.join(advice)}."


def guess_fields(names: list[str], fields: Raw) -> dict[str, str]:
    """Returns the key of `fields` that probably holds each name. Names without a likely key are left out."""
    guesses: dict[str, str] = {}
    for name in names:
        words = _LIKELY_WORDS.get(name, ())
        likely = (
            key for word in words for key in fields if word in fold(key) and _fits(name, key, fields[key])
        )
        if (key := next((key for key in likely if key not in guesses.values()), None)) is not None:
            guesses[name] = key
    return guesses


def _fits(name: str, key: object, value: object) -> bool:
    """Whether a field that sounds like `name` can really hold it."""
    if name == "input_ids":
        return True
    if name != "rejected" and any(word in fold(key) for word in ("reject", "non_preferred", "dispreferred")):
        return False
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+", str(key).rpartition(".")[2])
    is_container = isinstance(value, list | Mapping) and not _roles(value)
    is_misfit = is_container or (isinstance(value, int | float) and name != "response")
    return not is_misfit and _METADATA_WORDS.isdisjoint(map(fold, words))


def _with_paths(record: Raw) -> dict[str, object]:
    """Returns the fields that are not null, followed by the paths that lead one level into them."""
    fields = {key: parse_nested(value) for key, value in record.items() if value is not None}
    for key, value in list(fields.items()):
        if isinstance(value, Mapping) and not _roles(value):
            fields |= {f"{key}.{inner}": item for inner, item in value.items()}
        elif isinstance(value, list) and value and isinstance(value[0], str):
            fields[f"{key}.0"] = value[0]
    return fields


def _roles(value: object) -> list[str]:
    """Returns the role of each message in a value, or [] if it holds no messages."""
    items = value if isinstance(value, list) else [value]
    roles = (item.get("role", item.get("from")) for item in items if isinstance(item, Mapping))
    return ["assistant" if fold(role) == "gpt" else fold(role) for role in roles if role]
