"""Reasoning and tool use: prompts, masks, stop ids, `learn="each"`, and the warnings about them."""

import ast
import json
import re
import warnings

import numpy as np
import pytest

import jaxloader as jl
from tests.pages import ROOT
from tests.text_helpers import (
    BYTES,
    END,
    as_lists,
    assistant,
    learned_texts,
    small_bpe,
    system,
    text_of,
    told,
    trl_templates,
    user,
    wrapped,
)
from tests.tokenizer_specs import gpt2_like, saved

THINKER = (
    "{% for m in messages %}{{ m.role }}:\n"
    "{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)
"""Like Qwen3's template, it keeps only the last reasoning, and writes an empty block for an answer without any."""
PLAIN = [user("QUESTION1"), assistant("ANSWER1"), user("QUESTION2"), assistant("ANSWER2")]
REASONED = [m | {"reasoning_content": f"THOUGHT{n}"} if n % 2 else m for n, m in enumerate(PLAIN)]
PAIR = {"prompt": PLAIN[:3], "chosen": "Yes", "rejected": "No"}
ON, OFF = ({"template_vars": {"enable_thinking": value}} for value in (True, False))
# For the states in fixtures/chat-states.json: a dataset's class, record and options, and whether its rows are the same.
RELEASED = {
    "plain answers": (jl.ChatDataset, PLAIN, {}, True),
    "plain pairs": (jl.PreferenceDataset, PAIR, {}, True),
    "prompts, thinking off": (jl.PromptDataset, PLAIN[:3], OFF, True),
    "prompts of chats, thinking off": (jl.PromptDataset, PLAIN, OFF, True),
    "prompts of pairs, thinking off": (jl.PromptDataset, PAIR, OFF, True),
    "prompts of flat records, thinking off": (jl.PromptDataset, {"prompt": "Q", "response": "A"}, OFF, True),
    "reasoning": (jl.ChatDataset, REASONED, {}, False),
    "prompts": (jl.PromptDataset, PLAIN[:3], {}, False),
}
MISMATCH = "does not start where the generation prompt ends"
ADD = {
    "name": "add",
    "description": "Adds.",
    "parameters": {"type": "object", "properties": {"a": {"type": "integer", "description": "A number."}}},
}
TOOLS = [{"type": "function", "function": ADD}]
SPECIALS = "im_start im_end start end return call channel message user assistant observation".split()  # noqa: SIM905
SPEC = gpt2_like([END, *(f"<|{name}|>" for name in SPECIALS)], ["<think>", "</think>"])


@pytest.fixture(scope="module")
def tok(tmp_path_factory):
    return jl.load_tokenizer(saved(SPEC, tmp_path_factory.mktemp("model")), eos=END)


@pytest.fixture
def real(tok, unavailable):
    """Builds a dataset with one of trl's templates, and returns it with its warning."""

    def build(kind, name, records, **options):
        template = trl_templates().get(name) or unavailable("needs the chat templates of the trl package")
        return told(kind, records, tok, 2048, template=template, **options)

    return build


def agent_chat(n):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": n}}}
    return [
        user(f"QUESTION {n} + 1"),
        assistant("", reasoning_content="Use the tool.", tool_calls=[call]),
        {"role": "tool", "content": f"RESULT {n + 1}"},
        assistant(f"It is {n + 1}.", reasoning_content="Report it."),
        user("QUESTION Sure?"),
        assistant("Yes.", reasoning_content="It was right."),
    ]


def advised(warning):
    """The options that a warning says to pass."""
    options = re.findall(r"(template_vars|learn)=(\{.*?\}|'\w+')", warning)
    return {name: ast.literal_eval(value) for name, value in options}


@pytest.mark.parametrize(
    ("name", "variables", "ending"),
    [
        ("qwen3", {}, "assistant\n"),
        ("qwen3", {"enable_thinking": True}, "assistant\n"),
        ("qwen3", {"enable_thinking": False}, "assistant\n<think>\n\n</think>\n\n"),
        ("qwen3_thinking_2507", {}, "assistant\n<think>\n"),
        ("deepseek_r1_distill", {}, "<think>\n"),
        ("gptoss", {}, "<|start|>assistant"),
    ],
)
def test_a_prompt_leaves_thinking_and_tools_as_the_template_sets_them(real, tok, name, variables, ending):
    records = [PLAIN[:1], PLAIN, REASONED, {"messages": PLAIN[:1], "tools": TOOLS}]
    prompts, _ = real(jl.PromptDataset, name, records, template_vars=variables)
    assert all(tok.decode(row.inputs[row.mask]).endswith(ending) for row in prompts)
    for kind, record in [(jl.ChatDataset, PLAIN), (jl.ChatDataset, REASONED), (jl.PreferenceDataset, PAIR)]:
        data, _ = real(kind, name, [record], template_vars=variables)
        assert data.prompt("QUESTION1") == prompts[0].inputs[prompts[0].mask].tolist()


def test_the_last_space_of_a_prompt_is_left_out_only_where_it_would_join_the_next_word(tmp_path):
    template = THINKER.replace(":\n", ": ")
    joining = jl.train_tokenizer(["user: A assistant: A A A"] * 9, 280, tmp_path / "tokenizer.model")
    for tok, ending in ((joining, "assistant:"), (BYTES, "assistant: ")):
        data = jl.PromptDataset(["Q"], tok, 99, template=template)
        assert tok.decode(data.prompt("Q")).endswith(ending)


@pytest.mark.parametrize(
    ("name", "answer", "learned"),
    [
        ("qwen3", assistant("A", reasoning_content="T"), "<think>\nT\n</think>\n\nA<|im_end|>"),
        ("qwen3", assistant("<think>\nT\n</think>\n\nA"), "<think>\nT\n</think>\n\nA<|im_end|>"),
        ("qwen3", assistant("A"), "A<|im_end|>"),
        ("qwen3", assistant("  indented"), "  indented<|im_end|>"),
        ("qwen3_thinking_2507", assistant("A", reasoning_content="T"), "T\n</think>\n\nA<|im_end|>"),
        ("qwen3_thinking_2507", assistant("A"), "A<|im_end|>"),
        ("gptoss", assistant("A"), "<|channel|>final<|message|>A<|return|>"),
    ],
)
def test_the_model_learns_all_that_it_must_write_except_an_empty_thought(real, tok, name, answer, learned):
    data, _ = real(jl.ChatDataset, name, [[user("Q"), answer]])
    assert learned_texts(data[0], tok) == [learned]


@pytest.mark.parametrize(
    ("name", "tags"),
    [
        ("gptoss", ["<|return|>", "<|call|>"]),
        ("glm4moe", ["<|user|>", "<|observation|>"]),
        ("qwen3", ["<|im_end|>"]),
    ],
)
def test_stop_ids_end_every_answer_and_call_and_do_not_depend_on_the_records(real, tok, name, tags):
    for kind in (jl.ChatDataset, jl.PromptDataset):
        for chat in (PLAIN[:2], PLAIN, agent_chat(1)):
            assert {tok.decode([i]) for i in real(kind, name, [chat])[0].stop_ids} == {*tags, END}


def test_stop_ids_include_those_of_the_generation_config(tmp_path):
    ids = {token["content"]: token["id"] for token in SPEC["added_tokens"]}
    configs = {
        "tokenizer_config": {"eos_token": END},
        "generation_config": {"eos_token_id": [ids["<|call|>"]]},
    }
    folder, record = saved(SPEC, tmp_path, **configs), {"prompt": "Q", "response": "A"}
    assert set(jl.AlpacaDataset([record], folder, 99).stop_ids) == {ids[END], ids["<|call|>"]}
    chats = jl.PromptDataset([record], folder, 99, template="chatml")
    assert set(chats.stop_ids) == {ids[END], ids["<|call|>"], ids["<|im_end|>"]}


def test_a_call_that_only_the_template_for_tools_writes_has_its_stop_id(tmp_path):
    default = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    calls = "{{ m.tool_calls | tojson ~ '<|call|>' if m.tool_calls else m.content ~ '<|end|>' }}"
    templates = {"default": default, "tool_use": default.replace("{{ m.content }}<|end|>", calls)}
    config = {"chat_template": [{"name": name, "template": text} for name, text in templates.items()]}
    tok = jl.load_tokenizer(saved(SPEC, tmp_path, tokenizer_config=config), eos=END)
    assert {tok.decode([i]) for i in jl.ChatDataset([PLAIN], tok, 99).stop_ids} == {
        "<|end|>",
        "<|call|>",
        END,
    }


@pytest.mark.parametrize(
    ("name", "chat", "options", "advice"),
    [
        ("qwen3", PLAIN[:2], {}, OFF),
        ("qwen3", PLAIN, {"learn": "last"}, OFF),
        ("glm4moe", PLAIN, {}, OFF | {"learn": "each"}),
        ("qwen3", REASONED[:2], OFF, ON),
        ("qwen3_5_nothink", REASONED[:2], {}, ON),
        ("qwen3", REASONED, {}, {"learn": "each"}),
        ("gptoss", REASONED, {}, {"learn": "each"}),
        ("qwen3_thinking_2507", [*REASONED, *REASONED], {}, {"learn": "each"}),
    ],
)
def test_following_the_warning_makes_training_and_prompts_agree(real, tok, name, chat, options, advice):
    _, warning = real(jl.ChatDataset, name, [chat], **options)
    assert advised(warning) == advice
    data, warning = real(jl.ChatDataset, name, [chat], **options | advised(warning))
    row = data[len(data) - 1]
    assert not warning and tok.decode(row.inputs[: row.loss_mask.argmax() + 1]) == tok.decode(
        data.prompt(chat)
    )


@pytest.mark.parametrize("later", [[], REASONED[2:]])
def test_each_is_not_offered_for_reasoning_that_it_would_also_leave_out(real, tok, later):
    chat = [system("SYSTEM"), REASONED[1], *later]
    each, _ = real(jl.ChatDataset, "qwen3", [chat], learn="each")
    assert "THOUGHT1" not in text_of(each[0], tok)
    _, warning = real(jl.ChatDataset, "qwen3", [chat])
    assert "leaves out the reasoning" in warning and not advised(warning)


def test_a_mismatch_that_no_option_cures_is_still_told(real):
    _, warning = real(jl.ChatDataset, "deepseek_r1_distill", [PLAIN])
    assert MISMATCH in warning and not advised(warning)


def test_a_few_answers_without_reasoning_give_no_warning():
    for plain, warns in ((1, False), (3, True)):
        _, warning = told(
            jl.ChatDataset, [REASONED[:2]] * 2 + [PLAIN[:2]] * plain, BYTES, 99, template=THINKER
        )
        assert (f"In {plain} of {plain + 2} learned answers (the first: record 2)" in warning) == warns


def test_each_makes_an_example_of_every_learned_answer_and_repeats_its_columns(tmp_path):
    unlearned = [*REASONED[:1], REASONED[1] | {"weight": 0}, *REASONED[2:]]
    records = [{"messages": REASONED, "score": 7}, {"messages": unlearned, "score": 8}]
    (path := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    options = {"template": THINKER, "learn": "each", "keep": ["score"]}
    data, warning = told(jl.ChatDataset, path, BYTES, 128, **options)
    first = f"user:\nQUESTION1{END}assistant:\n"
    second = f"{first}ANSWER1{END}user:\nQUESTION2{END}assistant:\n"
    answers = ["<think>THOUGHT1</think>ANSWER1", *["<think>THOUGHT3</think>ANSWER2"] * 2]
    assert list(map(text_of, data)) == [a + b for a, b in zip([first, second, second], answers, strict=True)]
    assert [learned_texts(row, BYTES) for row in data] == [[answer + END] for answer in answers]
    assert data.columns["score"].tolist() == [7, 7, 8] and not warning
    assert (data.stats.records, data.stats.examples) == (2, 3)
    origins = [row.spans[0].origin for row in jl.DataLoader(data, 3).explain(0)]
    assert origins == [f"chats.jsonl:{n}" for n in (1, 1, 2)]
    cached = jl.ChatDataset(path, BYTES, 128, **options, cache_dir=tmp_path / "cache")
    assert list(map(as_lists, cached)) == list(map(as_lists, data))


CALL = {"name": "add", "arguments": {"a": 1}}


@pytest.mark.parametrize(
    "parts",
    [
        [
            {"type": "reasoning", "value": "T"},
            {"type": "text", "value": "A"},
            {"type": "tool_call", "value": json.dumps(CALL)},
        ],
        [{"type": "thinking", "thinking": "T"}, "A", {"type": "tool_use", "name": "add", "input": {"a": 1}}],
        [
            {"type": "thinking", "thinking": [{"type": "text", "text": "T"}]},
            "A",
            {"type": "tool_call", "tool_call": CALL},
        ],
    ],
)
def test_parts_of_the_content_may_be_reasoning_and_calls(real, tok, parts):
    data, warning = real(jl.ChatDataset, "qwen3", [[user("Q"), assistant(parts)]])
    call = f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"
    assert learned_texts(data[0], tok) == [f"<think>\nT\n</think>\n\nA\n{call}<|im_end|>"] and not warning


@pytest.mark.parametrize(
    ("message", "error"),
    [
        (assistant([{"type": "tool_call", "value": "add(1)"}]), "a tool call must be an object"),
        (assistant([{"type": "reasoning", "value": "T"}], thinking="U"), "Keep only one"),
        (user([{"type": "reasoning", "value": "T"}]), "is not a text part"),
    ],
)
def test_a_part_that_cannot_be_read_is_named(message, error):
    with pytest.raises(jl.DataError, match=rf"record 0.* messages\[1\]\.content.*{error}"):
        jl.ChatDataset([[user("Q"), message]], BYTES, 99, template=THINKER)


@pytest.mark.parametrize("kind", [jl.PromptDataset, jl.PreferenceDataset])
def test_flat_records_that_pass_over_the_tokenizers_chat_template_are_told(kind, tmp_path):
    folder = saved(SPEC, tmp_path, tokenizer_config={"eos_token": END, "chat_template": THINKER})
    records, tok = [PAIR | {"prompt": "Q"}], jl.load_tokenizer(folder)
    data, warning = told(kind, records, tok, 99)
    assert re.findall(r"template='(\w+)'", warning) == ["default", "short"]
    alpaca, none = told(kind, records, tok, 99, template="short")
    chat, neither = told(kind, records, tok, 99, template="default", **OFF)
    assert data.prompt("Q") == alpaca.prompt("Q") and tok.decode(chat.prompt("Q")).startswith("user:")
    assert not none + neither + told(kind, records, BYTES, 99)[1]


@pytest.mark.parametrize("name", RELEASED)
def test_a_state_of_the_last_release_is_refused_only_if_its_rows_changed(name):
    kind, record, options, same_rows = RELEASED[name]
    state = json.loads((ROOT / "tests/fixtures/chat-states.json").read_text())[name]
    with iter(jl.DataLoader(told(kind, [record], BYTES, 128, template=THINKER, **options)[0], 1)) as batches:
        if same_rows:
            batches.set_state(state)
            assert batches.step == 1
        else:
            with pytest.raises(ValueError, match="ids and labels"):
                batches.set_state(state)


@pytest.mark.slow
def test_chats_with_reasoning_and_tools_train_a_model_that_is_asked_as_transformers_asks(
    tmp_path, needs, unavailable, monkeypatch
):
    needs("transformers"), needs("flax")
    monkeypatch.syspath_prepend(ROOT / "tools")
    import model as example

    reference = wrapped(
        small_bpe([END, "<|im_start|>", "<|im_end|>"], ["<think>", "</think>"]), eos_token=END
    )
    reference.chat_template = trl_templates().get("qwen3") or unavailable("needs the templates of trl")
    reference.save_pretrained(tmp_path / "model")
    records = [{"messages": agent_chat(n), "tools": TOOLS if n == 0 else None} for n in range(16)]
    (path := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    tok = jl.load_tokenizer(tmp_path / "model")

    turns = [record | {"messages": record["messages"][: n + 1]} for record in records for n in (1, 3, 5)]
    with warnings.catch_warnings(action="error"):
        data, prompts = jl.ChatDataset(path, tok, 1024, learn="each"), jl.PromptDataset(turns, tok, 1024)
    for turn, row, prompt in zip(turns, data, prompts, strict=True):
        options = {"tools": turn["tools"], "return_dict": False}
        asked = reference.apply_chat_template(turn["messages"][:-1], add_generation_prompt=True, **options)
        whole = reference.apply_chat_template(turn["messages"], **options)
        assert prompt.inputs[prompt.mask].tolist() == asked == row.inputs[: len(asked)].tolist()
        assert row.labels[row.loss_mask].tolist() == whole[len(asked) : -1]  # A line end follows the turn.

    # The list of tools would make the rows long, and training slow.
    packed = jl.pack(jl.ChatDataset(records[1:], tok, 256, learn="each", on_overflow="error"))
    mesh, model = example.data_mesh(), example.Transformer(tok.vocab_size, 256, width=16, depth=1, heads=1)
    state, losses = example.make_train_state(model, mesh, 12, peak_rate=0.05), []
    for batch in jl.DataLoader(packed, 8, shuffle=True, sharding=mesh, epochs=3):
        assert len(batch.inputs.sharding.device_set) == mesh.size
        labels = np.asarray(batch.labels)
        assert not re.search("QUESTION|RESULT", tok.decode(labels[labels != -100]))
        losses.append(float(example.train_step(*state, batch)))
    assert len(packed) < 45 and losses[-1] < 0.75 * losses[0]


def test_a_records_enable_thinking_is_read_as_people_spell_it_or_told():
    def is_off(value):
        record = {"messages": PLAIN[:1], "enable_thinking": value}
        prompt = jl.PromptDataset([record], "bytes", 64, template=THINKER).prompt(record)
        return jl.load_tokenizer("bytes").decode(prompt).endswith("</think>")

    assert all(map(is_off, [False, 0, "False", "off", "no"]))
    assert not any(map(is_off, [True, 1.0, "on", "yes", None, "", "None"]))
    with pytest.warns(UserWarning, match="'enable_thinking' of 1 record .* is read as true"):
        assert not is_off("auto")
