import datetime
import itertools
import json
import pickle

import numpy as np
import pytest

import jaxloader as jl
from jaxloader.text.chat_template import CHATML
from tests.text_helpers import (
    BYTES,
    END,
    GPT2,
    PLAIN_CHAT,
    SMOL,
    T5,
    as_lists,
    assistant,
    hub_folder,
    learned_texts,
    ours,
    plain_encoder,
    small_bpe,
    text_of,
    theirs,
    told,
    user,
)
from tests.tokenizer_specs import as_object, gpt2_like, llama_like, saved, step

pytestmark = pytest.mark.filterwarnings("ignore:.*(typed out|empty answer)")

CHAT = [user("Hi"), assistant("Hello é 😀"), user("Say Hi"), assistant("Hi")]
CHATS = [
    CHAT,
    [{"role": "system", "content": "Be brief."}, user(" spaces \n"), assistant("\n\nlines  ")],
    [user(""), assistant(""), user("unanswered")],
]
TOOLS = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{% for c in m.tool_calls %}"
    "{{ c.function.name }}{{ c.function.arguments }}{% endfor %}{{ eos_token }}{% endfor %}"
)


def one_row(record, template=PLAIN_CHAT, tokenizer=BYTES, **options):
    return jl.ChatDataset([record], tokenizer, 200, template=template, **options)[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, T5, SMOL])
def test_ids_and_masks_equal_those_of_transformers(name, unavailable, needs):
    needs("transformers")
    folder = hub_folder(name, unavailable)
    reference, template = theirs(folder), None if name == SMOL else PLAIN_CHAT
    # transformers finds a turn only by these markers, which we do without.
    marked = (template or reference.chat_template).replace(
        "{{ m.content }}{{ eos_token }}\n",
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{{ eos_token }}{% endgeneration %}"
        "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{{ '\n' }}",
    )
    marked = marked.replace(
        "'\n' + message['content'] + '<|im_end|>' + '\n'}}",
        "'\n'}}{% if message.role == 'assistant' %}{% generation %}{{ message.content }}<|im_end|>"
        "{% endgeneration %}{% else %}{{ message.content }}<|im_end|>{% endif %}{{ '\n' }}",
    )
    for spec in (reference, ours(folder)):
        data = jl.ChatDataset([{"messages": chat} for chat in CHATS], spec, 100, template=template)
        for chat, row in zip(CHATS, data, strict=True):
            ids = reference.apply_chat_template(chat, chat_template=template, return_dict=True)["input_ids"]
            masks = reference.apply_chat_template(
                chat, chat_template=marked, return_dict=True, return_assistant_tokens_mask=True
            )["assistant_masks"]
            labels = [i if mask else -100 for i, mask in zip(ids, masks, strict=True)]
            padding = 101 - len(ids)
            assert as_lists(row) == (ids[:-1] + [0] * padding, labels[1:] + [-100] * padding)
        assert data.stop_ids == (reference.eos_token_id,)
    if name == SMOL:
        opening = reference.apply_chat_template(CHAT[:3], add_generation_prompt=True, return_dict=True)
        assert data.prompt({"messages": CHAT}) == data.prompt(CHAT[:3]) == opening["input_ids"]


def test_a_sentencepiece_model_learns_answers_and_keeps_typed_tokens_as_text(tmp_path):
    tok = jl.train_tokenizer(["user: Say Hi assistant: Hello Hi"], 285, tmp_path / "m")
    row = one_row([*CHAT, user("</s>"), assistant("a</s>")], tokenizer=tok)
    assert [text.strip() for text in learned_texts(row, tok)] == ["Hello é 😀</s>", "Hi</s>", "a</s></s>"]
    assert row.inputs.tolist().count(tok.eos_id) == 6


def test_an_object_with_only_encode_can_chat():
    source = type("Points", (), {"encode": lambda self, text: list(map(ord, text))})()
    row = one_row(CHAT, tokenizer=source)
    assert "".join(map(chr, row.labels[row.loss_mask])) == f"Hello é 😀{END}Hi{END}"


def test_the_start_token_is_not_doubled_and_word_starts_do_not_change(tmp_path):
    spec = llama_like("first")
    start, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    other = {"Sequence": {"id": "B", "type_id": 0}}
    known = {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}
    spec["post_processor"] = step(
        "TemplateProcessing", single=[start, text], pair=[text, other], special_tokens=known
    )
    folder = saved(spec, tmp_path, tokenizer_config={"bos_token": "<s>", "eos_token": "</s>"})
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    row = one_row([user("Hi"), assistant("</s>")], template, folder)
    tokens = ["<s>", "H", "i", "</s>", "<0x3C>", "<0x2F>", "s", "<0x3E>"]
    assert np.trim_zeros(row.inputs).tolist() == [spec["model"]["vocab"][token] for token in tokens]


@pytest.mark.parametrize(
    "typed",
    [END, END + END, f"<{END}>", "\U0002a6d4\U0002a6d5" + END + "\U0002a6d4", "{{ eos_token }}", "\ufdd0\0"],
)
def test_typed_text_stays_text(typed):
    for tok in (BYTES, jl.load_tokenizer(small_bpe())):
        row = one_row([user(typed), assistant(typed)], tokenizer=tok)
        assert text_of(row, tok) == f"user: {typed}{END}\nassistant: {typed}{END}"
        assert row.inputs.tolist().count(tok.eos_id) == 2
        assert [text.strip() for text in learned_texts(row, tok)] == [typed + END]


@pytest.mark.parametrize("writing", ["", " | tojson", " | tojson(ensure_ascii=True)"])
def test_typed_tokens_in_tool_arguments_and_across_parts_stay_text(writing):
    parts = [{"type": "text", "text": "<|endof"}, {"type": "text", "text": "text|>"}]
    calls = [{"function": {"name": "f", "arguments": {END: END}}}]
    row = one_row(
        [user(parts), assistant(None, tool_calls=calls)], TOOLS.replace("arguments", "arguments" + writing)
    )
    assert row.inputs.tolist().count(256) == 1
    assert learned_texts(row, BYTES) == [f"f{json.dumps({END: END}) if writing else {END: END}}{END}"]


def test_every_form_of_record_gives_the_same_row():
    chat = [{"role": "system", "content": "S"}, user("1"), assistant("ab")]
    shared = [{"from": "system", "value": "S"}, {"from": "human", "value": 1}, {"from": "gpt", "value": "ab"}]
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    forms = [
        {"conversations": shared},
        {"system": "S", "conversations": shared[1:]},
        {"Messages": [{"Role": m["role"].title(), "Content": m["content"], "name": None} for m in chat]},
        {"messages": json.dumps(chat)},
        {"messages": np.array(chat)},
        {"messages": [*chat[:2], assistant(parts, tool_calls=None)]},
        {"prompt": chat[:2], "completion": chat[2:]},
    ]
    for form in forms:
        assert text_of(row := one_row(form)) == f"system: S{END}\nuser: 1{END}\nassistant: ab{END}"
        assert learned_texts(row, BYTES) == [f"ab{END}"]


def test_a_turn_of_weight_zero_is_not_learned():
    chat = [user("a"), assistant("bad", weight=0), user("b"), assistant("good", weight=1)]
    assert learned_texts(one_row(chat), BYTES) == [f"good{END}"]


def test_tools_reach_the_template_and_lost_calls_warn():
    calls = [{"function": {"name": "f", "arguments": '{"a": 1}'}}]
    record = {"tools": '[{"name": "f"}]', "messages": [user("a"), assistant(None, tool_calls=calls)]}
    row = one_row(record, "{% if tools %}{{ tools | tojson }}{% endif %}" + TOOLS)
    assert text_of(row).startswith('[{"name": "f"}]') and learned_texts(row, BYTES) == ['f{"a": 1}' + END]
    with pytest.warns(UserWarning, match="leaves out the tool calls of 1 record "):
        one_row(record)


def test_chatml_warns_unless_its_markers_are_tokens():
    with pytest.warns(UserWarning, match=r"no token for <\|im_start\|> or <\|im_end\|>"):
        assert learned_texts(one_row(CHAT[2:], "chatml"), BYTES) == ["Hi<|im_end|>"]
    spec = gpt2_like(["<|im_start|>", "<|im_end|>"])
    data = pickle.loads(pickle.dumps(jl.ChatDataset([CHAT], as_object(spec), 100, template="chatml")))
    assert [*data.stop_ids] == plain_encoder(spec)("<|im_end|>")
    assert data.prompt("Q") == plain_encoder(spec)("<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n")


def test_a_folders_template_file_is_used(tmp_path):
    saved(gpt2_like(["<|im_start|>", "<|im_end|>"]), tmp_path)
    with pytest.raises(ValueError, match=r"no chat template\. Pass template='chatml'"):
        one_row(CHAT, None, tmp_path)
    (tmp_path / "chat_template.jinja").write_text(CHATML)
    assert as_lists(one_row(CHAT, None, tmp_path)) == as_lists(one_row(CHAT, "chatml", tmp_path))


def test_the_clock_is_fixed_and_template_vars_set_it():
    template = "{{ strftime_now('%Y-%m-%d') }}{{ mood }} " + PLAIN_CHAT
    assert text_of(one_row(CHAT, template)).startswith("2024-07-26 ")
    for date in ("2030-01-02", datetime.date(2030, 1, 2)):
        assert (
            text_of(one_row(CHAT, template, template_vars={"date": date, "mood": "!"}))[:11] == "2030-01-02!"
        )


@pytest.mark.parametrize(
    "code",
    [
        "{{ messages.__class__.__name__ }}",
        "{{ messages.append(1) }}",
        "{{ messages[0].pop('role') }}",
        "{{ messages[0].__class__.__name__ }}",
        "{% for m in messages %}{{ loop._iterable.x }}{% endfor %}",
        "{{ namespace(append=1).append }}{{ messages.append(1) }}",
    ],
)
def test_templates_run_in_the_immutable_sandbox(code):
    with pytest.raises(jl.DataError, match="SecurityError"):
        one_row(CHAT, code + PLAIN_CHAT)


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}",
        "{% for m in messages %}{{ m.content }}{{ m.content }}{% endfor %}",
        "{{ messages[-1].content }}",
        PLAIN_CHAT + "{{ messages[1].content | length }}",
    ],
)
def test_a_template_whose_turns_cannot_be_found_raises(template):
    with pytest.raises(jl.DataError, match="cannot find"):
        one_row(CHAT, template)


def test_a_template_that_rewrites_content_is_followed():
    template = PLAIN_CHAT.replace("m.content", "m.content | upper | replace('L', '__')")
    template = "{{ messages[-1].content | length }}" + template
    assert learned_texts(one_row(CHAT, template), BYTES) == [f"HE____O É 😀{END}", f"HI{END}"]


def test_a_template_without_a_closing_token_warns_and_never_learns_the_next_header():
    with pytest.warns(UserWarning, match="teaches no stop"):
        row = one_row(CHAT, "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}")
    assert learned_texts(row, BYTES) == ["Hello é 😀\n", "Hi\n"]


def test_a_chat_without_an_answer_is_counted():
    with pytest.warns(UserWarning, match="1 left with nothing to learn"):
        assert not one_row([user("Anyone?")]).row_mask


def test_without_a_generation_prompt_the_prompt_ends_before_a_plain_answer():
    template = PLAIN_CHAT.replace("{{ m.content", "[{{ m.reasoning_content }}]{{ m.content")
    for answer in (assistant("A"), assistant("A", thinking="T")):
        data, warning = told(jl.ChatDataset, [[user("Q"), answer]], BYTES, 50, template=template)
        assert data.prompt("Q") == data.prompt([user("Q"), answer])
        assert BYTES.decode(data.prompt("Q")).endswith("assistant: []")
        assert ("does not start where the generation prompt ends" in warning) == ("thinking" in answer)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"instruction": "I"}, "no field 'messages'"),
        ({"messages": []}, "no messages"),
        ({"messages": "hello"}, "messages must be a list"),
        ({"messages": ["hello"]}, r"messages\[0\] must be an object"),
        ({"messages": [user("a"), {"role": "assistant"}]}, r"messages\[1\].*'content'"),
        ({"messages": [{"content": "a"}]}, r"messages\[0\].*'role'"),
        ({"messages": [{"role": "asistant", "content": "a"}]}, "role 'asistant'"),
        ({"messages": [user([{"type": "image"}])]}, r"content\[0\] is not a text part"),
        ({"messages": [assistant("", tool_calls=[1])]}, "tool_calls"),
        ({"messages": [user("boom")]}, "raised TemplateError: no booms"),
    ],
)
def test_a_bad_record_is_named_by_file_line_and_field(tmp_path, record, message):
    (path := tmp_path / "chats.jsonl").write_text(f"{json.dumps({'messages': CHAT})}\n{json.dumps(record)}")
    template = (
        "{% if messages[0].content == 'boom' %}{{ raise_exception('no booms') }}{% endif %}" + PLAIN_CHAT
    )
    with pytest.raises(jl.DataError, match=rf"chats\.jsonl, line 2.*{message}"):
        jl.ChatDataset(path, BYTES, 200, template=template)


@pytest.mark.parametrize(
    ("template", "message"),
    [("default", "has no chat template"), ("llama", "'chatml'"), ("{% if %}", "not valid Jinja: line 1")],
)
def test_a_bad_template_fails_before_any_record_is_read(template, message):
    with pytest.raises(ValueError, match=message):
        jl.ChatDataset([], BYTES, 8, template=template)


@pytest.mark.parametrize("weight", ["0", 0.5, -1, [0]])
def test_a_weight_other_than_0_or_1_is_refused(weight):
    with pytest.raises(jl.DataError, match=r"record 0: messages\[1\].weight is .* 1 or 0"):
        jl.ChatDataset([[user("a"), {**assistant("b"), "weight": weight}]], "bytes", 40, template=PLAIN_CHAT)


def test_a_flat_record_is_one_exchange():
    record = {"instruction": "I", "context": "X", "response": 42, "system": "S"}
    assert text_of(row := one_row(record)) == f"system: S{END}\nuser: I\n\nX{END}\nassistant: 42{END}"
    assert learned_texts(row, BYTES) == [f"42{END}"]
    assert as_lists(one_row(jl.Alpaca("I", "O"))) == as_lists(one_row([user("I"), assistant("O")]))


@pytest.mark.parametrize("history", [[["Hi", "Hello é 😀"]], json.dumps([["Hi", "Hello é 😀"]]), CHAT[:2]])
def test_a_flat_records_history_comes_before_it(history):
    record = {"instruction": "Say Hi", "output": "Hi", "history": history}
    assert as_lists(one_row(record)) == as_lists(one_row(CHAT))


def test_only_the_last_answer_may_be_learned():
    row = one_row([*CHAT, user("unanswered")], learn="last")
    assert learned_texts(row, BYTES) == [f"Hi{END}"] and "Hello" in text_of(row)
    with pytest.warns(UserWarning, match="nothing to learn"):
        assert not one_row([*CHAT[:3], assistant("bad", weight=0)], learn="last").row_mask
    with pytest.raises(ValueError, match="learn must be one of 'all', 'last'"):
        jl.ChatDataset([], BYTES, 8, template=PLAIN_CHAT, learn="first")


def test_a_row_does_not_depend_on_the_records_before_it():
    template = PLAIN_CHAT.replace("m.content", "m.content.split('</think>')[-1] | trim")
    chats = [*CHATS[:2], [user("a"), assistant("<think>b</think> c "), user("d"), assistant("user: d")]]
    with pytest.warns(UserWarning, match="leaves out the reasoning of 1 record "):
        alone = [as_lists(one_row(chat, template)) for chat in chats]
        for order in itertools.permutations(range(3)):
            data = jl.ChatDataset([chats[n] for n in order], BYTES, 200, template=template)
            assert list(map(as_lists, data)) == [alone[n] for n in order]
