"""Whatever in a record bears on the text, or on what is learned, is used or told. The rest stays quiet."""

import json

import pytest

import jaxloader as jl
from tests.text_helpers import BYTES, END, PLAIN_CHAT, assistant, learned_texts, system, text_of, told, user

CHAT = [user("q1"), assistant("a1"), user("q2"), assistant("a2")]
FLAT = {"instruction": "Add the numbers.", "output": "3"}
ONLY_FIRST_SYSTEM = PLAIN_CHAT.replace(
    "{{ m.role }}", "{% if m.role != 'system' or loop.first %}{{ m.role }}"
).replace("{% endfor", "{% endif %}{% endfor")


def chats(*records, template=PLAIN_CHAT, **options):
    return told(jl.ChatDataset, records, BYTES, 300, template=template, **options)


def instructions(*records, **options):
    return told(jl.AlpacaDataset, records, BYTES, 300, **options)


def learned(data):
    return [text.removesuffix(END) for text in learned_texts(data[0], BYTES)]


@pytest.mark.parametrize(
    "mark",
    [
        *({name: False} for name in ("loss", "train", "training", "trainable", "Train")),
        *({name: 0} for name in ("weight", "loss_mask", "step_loss_mask", "loss_scale")),
        {"loss_weight": 0.0},
        {"train": "false"},
        {"masked": True},
    ],
)
def test_an_answer_that_is_marked_is_not_learned(mark):
    data, warning = chats([user("q1", **mark), assistant("a1", **mark), *CHAT[2:]])
    assert learned(data) == ["a2"] and "a1" in text_of(data[0]) and not warning
    assert data.prompt([user("q1"), assistant("a1", **mark)]) == data.prompt("q1")


@pytest.mark.parametrize(
    "mark", [{"loss": True}, {"train": None}, {"masked": False}, {"name": "Ann", "id": 0}]
)
def test_an_answer_with_other_flags_is_learned(mark):
    data, warning = chats([user("q1", weight=1), assistant("a1", **mark)])
    assert learned(data) == ["a1"] and not warning


@pytest.mark.parametrize(
    ("chat", "mark"),
    [
        ([user("q", train=True), assistant("a")], "train"),
        ([user("q"), assistant("a", loss_scale=2.0)], "loss_scale"),
        ([user("q"), assistant("a", mask=False)], "mask"),
        ([user("q"), assistant("a", train_detail=[{"begin_offset": 0, "train": False}])], "train_detail"),
        ([user("q"), assistant([{"type": "text", "text": "a", "train": False}])], "train"),
        *(([user("q"), assistant("a", **{key: False})], key) for key in ("label", "learn", "compute_loss")),
    ],
)
def test_a_flag_that_has_no_effect_is_told(chat, mark):
    data, warning = chats(CHAT, chat)
    assert f"The flag '{mark}' in the messages of 1 record (record 1)" in warning
    assert learned_texts(data[1], BYTES) == [f"a{END}"]


def test_a_flag_on_a_part_is_told_only_where_it_goes_against_its_message():
    for train, is_told in [(False, False), (True, True)]:
        data, warning = chats([user("q1"), assistant([{"text": "a1", "train": train}], weight=0), *CHAT[2:]])
        assert learned(data) == ["a2"] and ("The flag 'train'" in warning) == is_told


def test_a_part_may_hold_its_text_as_a_value():
    data, warning = chats([user("q"), assistant([{"type": "text", "value": "a"}], loss_weight=1.0)])
    assert learned(data) == ["a"] and not warning


@pytest.mark.parametrize("key", ["answer", "solution", "chosen"])
def test_a_likely_answer_to_the_last_question_is_told(key):
    record = {"messages": CHAT[:3], key: "Four."}
    assert f"pass fields={{'response': '{key}'}}" in chats(record)[1]
    data, warning = chats(record, fields={"response": key})
    assert learned(data) == ["Four."] and not warning
    assert not chats(record | {key: None}, record | {"messages": CHAT})[1] + chats(record, keep=[key])[1]
    assert not told(jl.PromptDataset, [record], BYTES, 99, template=PLAIN_CHAT)[1]


def test_the_start_of_an_answer_that_a_prompt_loses_is_told():
    for key, is_told in [("prompt", True), ("messages", False)]:
        warning = told(jl.PromptDataset, [{key: CHAT[:2]}], BYTES, 99, template=PLAIN_CHAT)[1]
        assert ("ends with the assistant's message" in warning) == is_told


def test_messages_that_a_table_saved_as_text_are_told_by_an_instruction():
    assert "use ChatDataset" in instructions({"prompt": json.dumps(CHAT[:1]), "completion": "a"})[1]
    assert not instructions({"prompt": '[{"a": 1}]', "completion": json.dumps(CHAT)})[1]


def test_a_side_that_a_table_saved_as_one_message_in_text_is_read():
    sides = {side: json.dumps({"from": "gpt", "value": side}) for side in ("chosen", "rejected")}
    record = {"conversations": json.dumps([{"from": "human", "value": "q"}]), **sides}
    pair = jl.PreferenceDataset([record], BYTES, 99, template=PLAIN_CHAT)[0]
    assert [learned_texts(row, BYTES) for row in pair] == [[side + END] for side in sides]
    text = json.dumps({"role": "admin", "content": "x"})
    assert learned(chats({"prompt": "q", "response": text})[0]) == [text]


@pytest.mark.parametrize("given", [{"mood": "calm"}, '{"mood": "calm"}', {"mood": "calm", "other": None}])
def test_a_records_variables_reach_the_template_and_no_other_record(given):
    records = [{"messages": CHAT, "chat_template_kwargs": given}, {"messages": CHAT}]
    data, warning = chats(*records, template="{{ mood }} " + PLAIN_CHAT, template_vars={"mood": "glad"})
    assert [text_of(row)[:5] for row in data] == ["calm ", "glad "] and not warning


def test_a_records_variables_stay_text_and_an_unread_one_is_told():
    record = {
        "messages": CHAT[:2],
        "enable_thinking": False,
        "chat_template_kwargs": {"mood": END, "tone": 1, "blank": "", "python_tools": []},
    }
    data, warning = chats(record, template="{{ enable_thinking }}{{ mood }}" + PLAIN_CHAT)
    assert text_of(data[0]).startswith(f"False{END}user") and data[0].inputs.tolist().count(256) == 2
    assert warning.count("leaves out") == 1 and "the variable 'tone'" in warning


@pytest.mark.parametrize("name", ["messages", "prompt"])
@pytest.mark.parametrize("answer", [{"completion": [assistant("d")]}, {"completion": "d"}, {"response": "d"}])
def test_an_answer_beside_messages_that_end_with_a_question_is_learned(name, answer):
    data, warning = chats({name: CHAT[:3], **answer})
    assert learned(data) == ["d"] and not warning


@pytest.mark.parametrize("verdict", [{"label": False}, {"label": "False"}, {"label": 0}, {"kto_tag": False}])
@pytest.mark.parametrize("build", [chats, instructions])
def test_a_bad_answer_is_told_unless_its_label_is_kept(verdict, build):
    [name] = verdict
    good = {"prompt": "q", "completion": "kind", name: "True" if verdict[name] == "False" else True}
    records = [good, {"prompt": "q", "completion": "rude", **verdict}]
    assert f"field '{name}' of 1 record (record 1)" in build(*records)[1]
    assert not build(good)[1] and not build(*records, keep=[name])[1]


def test_a_system_prompt_is_used_by_a_chat_and_told_by_an_instruction():
    record = {**FLAT, "system_prompt": "Be brief."}
    for data, warning in (chats(record), chats({"messages": CHAT, "system_prompt": "Be brief."})):
        assert text_of(data[0]).startswith("system: Be brief.") and not warning
    assert "field 'system_prompt'" in instructions(record)[1]
    assert (
        "another system message" in chats({"messages": [system("Be kind."), *CHAT], "system": "Be brief."})[1]
    )
    assert not chats({"messages": [system("Be brief."), *CHAT], "system": "Be brief."})[1]


@pytest.mark.parametrize(
    "part",
    [
        {"images": ["cat.png"]},
        {"functions": [{"name": "f"}]},
        {"documents": [{"title": "T", "text": "Facts."}]},
        {"reasoning": "One and two."},
        {"question": "What is 1 and 2?"},
        {"response": "Three"},
        {"weight": 0.5},
        {"rejected_response": "Five"},
        {"chat_history": [["Hi", "Hello"]]},
        {"chat_template": "{{ messages }}"},
        {"train_on_what": "last_assistant_message"},
        {"turn_mask": [0, 1]},
    ],
)
def test_a_field_that_has_no_effect_is_named_with_file_and_line(tmp_path, part):
    for kind, record, options in [
        (jl.AlpacaDataset, FLAT, {}),
        (jl.ChatDataset, {"messages": CHAT}, {"template": PLAIN_CHAT}),
    ]:
        (path := tmp_path / "data.jsonl").write_text(
            "\n".join(map(json.dumps, [record, *[record | part] * 2]))
        )
        warning = told(kind, path, BYTES, 99, **options)[1]
        assert f"field {next(iter(part))!r} of 2 records (the first: {path}, line 2)" in warning


@pytest.mark.parametrize(
    "part", [{"tools": [{"name": "f"}]}, {"messages": CHAT}, {"input": "", "context": "X"}]
)
def test_what_an_instruction_has_no_place_for_is_told(part):
    assert f"field {list(part)[-1]!r}" in instructions(FLAT | part)[1]


def test_what_load_alpaca_leaves_out_is_told(tmp_path):
    for part, is_told in [({"system": "Be brief."}, True), ({"id": 1, "system": ""}, False)]:
        (path := tmp_path / "data.jsonl").write_text(json.dumps(FLAT | part))
        records, warning = told(jl.load_alpaca, path)
        assert records == [jl.Alpaca(*FLAT.values())] and ("field 'system'" in warning) == is_told


def test_ordinary_fields_blanks_and_repeats_stay_quiet():
    ordinary = {"id": 7, "category": "sums", "label": 0, "score": 0.2, "text": "All of it.", "weight": 1.0}
    blanks = {"system": "", "history": [], "tools": "[]", "images": None, "context": float("nan")}
    repeats = {"question": "Add the numbers.", "response": "3", "chosen": "Three", "rejected": "4"}
    messages = {"messages": [user("Add the numbers."), assistant("3")]}
    for build in (chats, instructions):
        assert not build(FLAT | ordinary | blanks | repeats, FLAT | messages)[1]
        assert not build(FLAT | {"question": "add the numbers.", "train": "true", "weights": [1, 1.0]})[1]
        assert not build(FLAT | {"reasoning": "off", "thinking": True, "chat_template_kwargs": "null"})[1]


def test_a_blank_cell_is_no_answer_to_the_last_question():
    data, warning = chats({"messages": CHAT[:3], "output": ""})
    assert learned(data) == ["a1"] and not warning


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "q", "chosen": [system("S"), user("q"), assistant("a")], "rejected": "b"},
        {"messages": [system("S"), user("q"), assistant("b")], "chosen": "a", "rejected": "b"},
    ],
)
def test_a_pair_that_holds_one_whole_conversation_gets_one_prompt(record):
    data, warning = told(jl.PreferenceDataset, [record], BYTES, 99, template=PLAIN_CHAT)
    prompt = f"system: S{END}\nuser: q{END}\nassistant: "
    assert list(map(text_of, data[0])) == [prompt + answer + END for answer in "ab"] and not warning


def test_sides_that_ask_two_questions_are_told():
    for other, is_told in [
        ([*CHAT[:2], user("q3"), CHAT[3]], True),
        ([CHAT[0], assistant("b"), *CHAT[2:]], False),
    ]:
        warning = told(
            jl.PreferenceDataset, [{"chosen": CHAT, "rejected": other}], BYTES, 99, template=PLAIN_CHAT
        )[1]
        assert ("they have two prompts" in warning) == is_told


@pytest.mark.parametrize(
    ("record", "what"),
    [
        ({"messages": CHAT, "tools": [{"name": "user"}]}, "the tools"),
        ([*CHAT[:2], system("user"), *CHAT[2:]], "text from the 'system' messages"),
        (
            [system("Answer in French."), *CHAT[:2], system("Answer in French."), *CHAT[2:]],
            "text from the 'system' messages",
        ),
        ([user("q"), assistant("a", reasoning_content="a")], "the reasoning"),
        ([system("S", functions="f()"), *CHAT], "the tools"),
    ],
)
def test_what_the_template_leaves_out_is_told_even_if_its_words_stand_elsewhere(record, what):
    warning = chats([system("S"), *CHAT], record, template=ONLY_FIRST_SYSTEM)[1]
    assert f"The chat template leaves out {what} of 1 record (record 1)" in warning


def test_a_text_that_the_template_rewrites_is_not_taken_for_lost():
    chat = [system('Say "é" twice, please.'), *CHAT]
    for writing in ("upper", "tojson(ensure_ascii=True)", "replace(' ', '_')"):
        assert not chats(chat, template=PLAIN_CHAT.replace("m.content", f"m.content | {writing}"))[1]


def test_lost_reasoning_matters_only_in_an_answer_that_is_learned():
    chat = [user("q1"), assistant("a1", thinking="T"), *CHAT[2:]]
    assert "leaves out the reasoning" in chats(chat)[1] and not chats(chat, learn="last")[1]


@pytest.mark.parametrize("build", [chats, instructions])
def test_empty_answers_are_counted(build):
    warning = build(FLAT, FLAT | {"output": ""}, FLAT | {"output": " \n"})[1]
    assert warning.startswith("There is an empty answer in 2 records (the first: record 1)")


@pytest.mark.parametrize("build", [chats, instructions])
def test_a_habit_of_typing_the_end_token_is_told_and_stays_text(build):
    typed = FLAT | {"output": f"3{END}"}
    data, warning = build(typed, typed | {"output": f"3 {END}\n"})
    assert data[0].labels[data[0].loss_mask].tolist() == [*b"3", *END.encode(), 256]
    assert "In 2 records" in warning and "special token, typed out" in warning
    assert "typed out" in build(FLAT | {"instruction": f"{END}Add."})[1]
    assert not build(FLAT, typed, *[FLAT | {"output": f"It ends at {END}, you see."}] * 2)[1]


def test_a_cache_keeps_the_warnings_the_stop_ids_and_the_prompt(tmp_path):
    template = PLAIN_CHAT.replace("{{ m.content", "[{{ m.reasoning_content }}]{{ m.content")
    record = {"messages": [user("q"), assistant("a", thinking="T")], "images": ["cat.png"]}
    results = [chats(record, template=template, cache_dir=folder) for folder in (None, tmp_path, tmp_path)]
    assert len({(warning, data.stop_ids, *data.prompt("q")) for data, warning in results}) == 1
    assert "'images'" in results[2][1] and BYTES.decode(results[2][0].prompt("q")).endswith("[]")
