"""Records in the shapes of well-known sets, and `fields=`. The texts are made up."""

import json
import re

import pytest

import jaxloader as jl
from tests.text_helpers import BYTES, END, PLAIN_CHAT, as_lists, assistant, learned_texts, text_of, told, user

Q, A, BAD, S = "Name a colour.", "Teal.", "Seven.", "Be brief."
CHAT, WORSE = [user(Q), assistant(A)], [user(Q), assistant(BAD)]
ASKED, GUIDED = f"user: {Q}{END}\n", f"system: {S}{END}\nuser: {Q}{END}\n"
WITH_INPUT = f"user: {Q}\n\nOf the sea.{END}\n"
GSM8K = {"question": Q, "answer": A}
SHARED = [{"from": "system", "value": S, "weight": None}, {"from": "human", "value": Q, "weight": 0.0}]

# A record, the options that it needs, and the text before its answer.
SETS = {
    "Alpaca": ({"instruction": Q, "input": "Of the sea.", "output": A, "text": "All of it."}, {}, WITH_INPUT),
    "Dolly": (
        {"instruction": Q, "context": "Of the sea.", "response": A, "category": "open_qa"},
        {},
        WITH_INPUT,
    ),
    "OpenOrca": (
        {"id": "flan.1", "system_prompt": S, "question": Q, "response": A},
        {"prompt": "question"},
        GUIDED,
    ),
    "GSM8K": (GSM8K, {"prompt": "question", "response": "answer"}, ASKED),
    "MetaMathQA": (
        {"type": "MATH_AnsAug", "query": Q, "original_question": "Another.", "response": A},
        {"prompt": "query"},
        ASKED,
    ),
    "UltraChat": ({"prompt": Q, "prompt_id": "f0e3", "messages": CHAT}, {}, ASKED),
    "Tulu 3": ({"id": "oasst1_5", "messages": CHAT, "source": "ai2/oasst1"}, {}, ASKED),
    "OpenHermes": (
        {
            "conversations": [*SHARED, {"from": "gpt", "value": A, "weight": 1.0}],
            **{"source": "airoboros", "category": "orca", "skip_prompt_formatting": False},
            **dict.fromkeys(["system_prompt", "custom_instruction", "model", "title", "views"]),
        },
        {},
        GUIDED,
    ),
    "OpenThoughts": (
        {"system": S, "conversations": [{"from": "user", "value": Q}, {"from": "assistant", "value": A}]},
        {},
        GUIDED,
    ),
    "UltraFeedback": (
        {
            "prompt": Q,
            "prompt_id": "086b",
            "chosen": CHAT,
            "rejected": WORSE,
            "messages": CHAT,
            "score_chosen": 8.0,
        },
        {},
        ASKED,
    ),
    "Orca DPO pairs": (
        {"system": S, "question": Q, "chosen": A, "rejected": BAD},
        {"prompt": "question"},
        GUIDED,
    ),
    "hh-rlhf": (
        {side: f"\n\nHuman: {Q}\n\nAssistant: {text}" for side, text in (("chosen", A), ("rejected", BAD))},
        {},
        ASKED,
    ),
    "KTO": ({"prompt": CHAT[:1], "completion": CHAT[1:], "label": True}, {}, ASKED),
}


@pytest.mark.parametrize("name", SETS)
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_well_known_set_loads_quietly_with_the_right_mask(name, suffix, tmp_path, needs):
    (record, fields, before), path = SETS[name], tmp_path / f"data.{suffix}"
    if suffix == "jsonl":
        path.write_text(json.dumps(record))
    else:
        needs("pyarrow.parquet").write_table(needs("pyarrow").Table.from_pylist([record]), path)
    kind, options = jl.PreferenceDataset if "chosen" in record else jl.ChatDataset, {"template": PLAIN_CHAT}
    data, warning = told(kind, path, BYTES, 99, fields=fields, **options)
    for row, answer in zip(data[0], (A, BAD), strict=True) if "chosen" in record else [(data[0], A)]:
        assert text_of(row) == f"{before}assistant: {answer}{END}"
        assert learned_texts(row, BYTES) == [answer + END]
    prompts, other = told(jl.PromptDataset, path, BYTES, 99, fields=fields, **options)
    assert BYTES.decode(prompts[0].inputs[prompts[0].mask]) == f"{before}assistant: " and not warning + other


@pytest.mark.parametrize("name", [name for name, (_, fields, _) in SETS.items() if fields])
def test_the_error_lists_the_keys_and_shows_the_fields_to_pass(name):
    record, fields, _ = SETS[name]
    for kind in [jl.PreferenceDataset] if "chosen" in record else [jl.AlpacaDataset, jl.ChatDataset]:
        for template in {jl.AlpacaDataset: ["short"], jl.ChatDataset: [PLAIN_CHAT]}.get(
            kind, [None, PLAIN_CHAT]
        ):
            with pytest.raises(jl.DataError, match="record 0: the record has no") as caught:
                kind([record], BYTES, 99, template=template)
            assert f"fields={json.dumps(fields)}" in str(caught.value)
            assert ", ".join(map(repr, record)) in str(caught.value)


@pytest.mark.parametrize(
    ("record", "advice"),
    [
        (
            {"message_tree_id": 1, "prompt": {"text": Q, "role": "prompter", "replies": [{"text": A}]}},
            "tree of replies",
        ),
        ({"message_id": 2, "parent_id": 1, "text": A, "role": "assistant"}, "each path through the tree"),
        ({"dialogue": CHAT}, 'fields={"messages": "dialogue"}'),
        ({"input_ids": [1, 2]}, "use ExampleDataset"),
        ({"chosen": CHAT, "rejected": WORSE}, "use PreferenceDataset"),
    ],
)
def test_a_schema_that_cannot_be_read_says_what_is_needed(record, advice):
    with pytest.raises(jl.DataError, match=f"record 0: .*{advice}"):
        jl.ChatDataset([record], BYTES, 99, template=PLAIN_CHAT)


def test_a_named_key_serves_only_that_name_and_replaces_the_usual_ones():
    record = {"Input": Q, "output": BAD, "better": A}
    data, warning = told(
        jl.AlpacaDataset, [record], BYTES, 99, fields={"prompt": "input", "response": "better"}
    )
    usual = jl.AlpacaDataset([jl.Alpaca(Q, A)], BYTES, 99)
    assert as_lists(data[0]) == as_lists(usual[0]) and not warning
    assert data.prompt(Q) == data.prompt({"input": Q}) == usual.prompt(Q)
    with iter(jl.DataLoader(usual, 1)) as before, iter(jl.DataLoader(data, 1)) as after:
        assert after.get_state() == before.get_state()


def test_a_template_function_gets_the_named_fields_as_attributes():
    options = {
        "fields": {"prompt": "question", "response": "answer"},
        "template": lambda r: r.instruction + r["answer"],
    }
    assert text_of(jl.AlpacaDataset([GSM8K], BYTES, 99, **options)[0]) == Q + A + A


def test_some_records_may_lack_an_optional_field_but_not_all():
    plain, options = {"prompt": Q, "response": A}, {"template": PLAIN_CHAT, "fields": {"system": "rule"}}
    data = jl.ChatDataset([plain, plain | {"rule": S}], BYTES, 99, **options)
    assert [text_of(row).partition("assistant")[0] for row in data] == [ASKED, GUIDED]
    with pytest.raises(jl.DataError, match=r"'rule' for 'system', but no record has that field.*'rules'"):
        jl.ChatDataset([plain | {"rules": S}], BYTES, 99, **options)


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"question": "prompt"}, ValueError, "Ours comes first: {'prompt': 'question'}"),
        ({"answer": "a"}, ValueError, "takes the names prompt, input"),
        (["prompt"], TypeError, "must map our names"),
        ({"prompt": 0}, TypeError, "must map our names"),
    ],
)
def test_bad_fields_fail_before_any_record_is_read(fields, error, message):
    with pytest.raises(error, match=message):
        jl.AlpacaDataset([], BYTES, 8, fields=fields)


def test_each_option_that_changes_rows_has_its_own_cache(tmp_path):
    record = {"instruction": Q, "output": A, "other": BAD, "history": [["a", "b"]]}
    other = {"fields": {"response": "other"}}
    mood = {"template": "{{ mood }}" + PLAIN_CHAT}
    builds = [
        (jl.AlpacaDataset, options) for options in ({}, other, {"eos": False}, {"template": "stanford"})
    ]
    builds += [
        (jl.ChatDataset, mood | o) for o in ({}, other, {"learn": "last"}, {"template_vars": {"mood": "!"}})
    ]
    builds += [(jl.ChatDataset, {"template": "!!" + PLAIN_CHAT})]
    for kind, options in builds:
        plain, cached = (
            told(kind, [record], BYTES, 200, **options, cache_dir=f)[0] for f in (None, tmp_path)
        )
        assert as_lists(cached[0]) == as_lists(plain[0])


def test_what_has_no_content_to_hash_refuses_a_cache(tmp_path):
    points = type("Points", (), {"encode": lambda self, text: list(map(ord, text))})()
    for kind, tok, options in [
        (jl.AlpacaDataset, BYTES, {"template": str}),
        (jl.AlpacaDataset, points, {}),
        (jl.PromptDataset, points, {}),
        (jl.ChatDataset, BYTES, {"template": PLAIN_CHAT, "template_vars": {"f": len}}),
    ]:
        with pytest.raises(
            ValueError, match=r"cache_dir cannot tell .*(leave cache_dir out|do not pass cache_dir)"
        ):
            kind([{"prompt": Q, "response": A}], tok, 99, cache_dir=tmp_path, **options)


def follow(kind, record):
    """Returns the dataset and warning that the `fields=` in an error gives."""
    with pytest.raises(jl.DataError, match="the record has no") as caught:
        kind([record], BYTES, 99, template=PLAIN_CHAT)
    fields = json.loads(re.search(r"fields=(\{.*\})", str(caught.value))[1])
    return told(kind, [record], BYTES, 99, template=PLAIN_CHAT, fields=fields)


@pytest.mark.parametrize(
    "record",
    [
        {"question_id": 81, "category": "writing", "turns": [Q, "And another."]},
        {"questionId": "a1", "Question Type": "open", "question_text": Q},
        {"question_no": "7", "question_rank": 1, "user_name": "x", "problem": Q},
        {"query_id": "5", "data": json.dumps({"query": Q})},
    ],
)
def test_the_suggested_prompt_is_never_an_id(record):
    data, warning = follow(jl.PromptDataset, record)
    assert BYTES.decode(data[0].inputs[data[0].mask]) == f"{ASKED}assistant: " and not warning


@pytest.mark.parametrize(
    "record",
    [
        {"chosen_messages": CHAT, "rejected_messages": WORSE},
        {"messages": CHAT, "rejected_response": BAD},
        {"messages": CHAT, "rejected_messages": WORSE},
        {"query": Q, "response": A, "rejected_response": BAD},
        {"conversations": SHARED[1:], "chosen_model": "x", "chosen_response": A, "rejected_response": BAD},
        {"input": {"messages": CHAT[:1]}, "preferred_output": CHAT[1:], "non_preferred_output": WORSE[1:]},
    ],
)
def test_the_suggested_fields_read_a_pair(record):
    data, warning = follow(jl.PreferenceDataset, record)
    assert list(map(text_of, data[0])) == [f"{ASKED}assistant: {answer}{END}" for answer in (A, BAD)]
    assert [learned_texts(side, BYTES) for side in data[0]] == [[A + END], [BAD + END]] and not warning


@pytest.mark.parametrize("key", ["rejected_tools", "chosen_system", "rejected_prompt"])
def test_a_field_for_one_side_of_a_pair_is_told_unless_both_sides_have_it(key):
    value = [{"name": "f"}] if "tools" in key else S
    record = {"prompt": Q, "chosen": A, "rejected": BAD, key: value}
    options = {"template": "{{ tools or '' }}" + PLAIN_CHAT}
    assert f"the field {key!r} of 1 record" in told(jl.PreferenceDataset, [record], BYTES, 99, **options)[1]
    shared = record | {key.partition("_")[2]: value}
    assert not told(jl.PreferenceDataset, [shared], BYTES, 99, **options)[1]


@pytest.mark.parametrize("form", [dict, json.dumps])
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_paths_lead_into_nested_values_in_any_file(form, suffix, tmp_path, needs):
    record = {"turns": [Q, "Why?"], "reward_model": form({"ground_truth": A, "tries": [1, 2]})}
    if suffix == "jsonl":
        (tmp_path / "data.jsonl").write_text(json.dumps(record))
    else:
        table = needs("pyarrow").Table.from_pylist([record])
        needs("pyarrow.parquet").write_table(table, tmp_path / "data.parquet")
    fields, keep = (
        {"prompt": "turns.0", "response": "reward_model.ground_truth"},
        ["reward_model.tries.-1", "turns.1"],
    )
    data, warning = told(
        jl.ChatDataset, tmp_path / f"data.{suffix}", BYTES, 99, template=PLAIN_CHAT, fields=fields, keep=keep
    )
    assert text_of(data[0]) == f"{ASKED}assistant: {A}{END}" and not warning
    assert [data.columns[name].tolist() for name in keep] == [[2], ["Why?"]]


def test_a_key_that_holds_a_dot_wins_over_a_path():
    record = {"a": {"b": BAD, "c.d": 1}, "a.b": Q}
    data = jl.PromptDataset([record], BYTES, 99, fields={"prompt": "a.b"}, keep=["a.b", "a.c.d"])
    assert BYTES.decode(data[0].inputs[data[0].mask]) == jl.alpaca_format(Q)
    assert (data.columns["a.b"].tolist(), data.columns["a.c.d"].tolist()) == ([Q], [1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": {"prompt": "turns.2"}}, "no field 'turns.2'"),
        ({"fields": {"prompt": "turns"}}, "give its path, 'turns.0', in fields="),
        ({"fields": {"prompt": "turns.0"}, "keep": ["meta.none"]}, "no value for 'meta.none'"),
        ({"fields": {"prompt": "turns.0"}, "keep": ["meta"]}, "as in keep=['meta.answer']"),
    ],
)
def test_a_wrong_path_is_named(options, message):
    with pytest.raises(jl.DataError, match=f"record 0: .*{re.escape(message)}"):
        jl.PromptDataset([{"turns": [Q], "meta": {"answer": A}}], BYTES, 99, template=PLAIN_CHAT, **options)


def test_tools_that_are_nested_beside_the_prompt_are_not_lost_in_silence():
    record = {"input": {"messages": CHAT, "tools": [{"name": "f"}]}}
    options = {"template": "{{ tools }}" + PLAIN_CHAT, "fields": {"messages": "input.messages"}}
    assert "add 'tools': 'input.tools' to fields=" in told(jl.ChatDataset, [record], BYTES, 99, **options)[1]
    options["fields"]["tools"] = "input.tools"
    data, warning = told(jl.ChatDataset, [record], BYTES, 99, **options)
    assert text_of(data[0]).startswith("[{'name': 'f'}]") and not warning
