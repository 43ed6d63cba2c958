"""Prompts, masks and stop ids on the real chat templates that trl ships."""

import datetime
import functools
import importlib.util
import itertools
import json
import re
from unittest import mock

import jinja2
import jinja2.ext
import numpy as np
import pytest

import jaxloader as jl
from tests.text_helpers import (
    assistant,
    learned_texts,
    plain_encoder,
    system,
    told,
    trl_templates,
    user,
    wrapped,
)
from tests.tokenizer_specs import as_object, gpt2_like

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUICK = ("qwen3", "llama3_1", "gptoss")
HAS_TRANSFORMERS = bool(importlib.util.find_spec("transformers"))
DAY = datetime.datetime(2024, 7, 26)

# What closes a middle answer and the last, by the start of a template's name, as each template writes it.
CLOSINGS = {
    "cohere2": "<|END_RESPONSE|><|END_OF_TURN_TOKEN|>",
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseek": "<｜end▁of▁sentence｜>",
    "diffusion_gemma": "<turn|>",
    "gemma4": "<turn|>",
    "gemma": "<end_of_turn>",
    "glm.*_training": "<|user|>",
    "glm": ("<|user|>", ""),
    "gptoss": ("<|end|>", "<|return|>"),
    "idefics": "<end_of_utterance>",
    "inkling": "<|end_message|><|content_model_end_sampling|>",
    "laguna": "</assistant>",
    "lfm2": "<|im_end|>",
    "llama3": "<|eot_id|>",
    "llava_next": "</s>",
    "mistral": "<E>",
    "muse": "<|eot|>",
    "nemotron": "<|im_end|>",
    "olmo3_instruct.*_training": "<|im_end|>",
    "olmo3": ("<|im_end|>", "<E>"),
    "phi3": "<|end|>",
    "phi4_mini": "<|end|>",
    "phi4": "<|im_end|>",
    "qwen": "<|im_end|>",
    "smollm": "<|im_end|>",
    "smolvlm": "<end_of_utterance>",
}
# What a model writes between its generation prompt and the text of a plain answer.
OPENINGS = {
    "gptoss": "<|channel|>final<|message|>",
    "inkling": "<|content_text|>",
    "muse": " to=user<|message|>",
}
EMPTY_THOUGHT = r"\s*(<think>|<\|channel>thought)?\s*(</think>|<channel\|>)\s*"
TOOL = {
    "name": "tool1",
    "description": "PURPOSE",
    "parameters": {"type": "object", "properties": {"q": {"type": "string", "description": "A query."}}},
}
NEEDS_PARTS = ("idefics", "llava_next", "smolvlm")
# The second answer is also in the first question, and the first is also a role's name.
CHAT = [user("say lazy dog"), assistant("assistant"), user("once more"), assistant("lazy dog")]


def call(name, argument, as_text=False):
    arguments = json.dumps({"q": argument}) if as_text else {"q": argument}
    return {"type": "function", "id": "abcdefghi", "function": {"name": name, "arguments": arguments}}


@functools.cache
def spec():
    """A tokenizer.json that knows the markers of every template."""
    text = "".join(trl_templates().values())
    special = re.findall(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>", text)
    return gpt2_like(sorted({*special, "<B>", "<E>"}), ["<think>", "</think>", "<tool_call>", "</tool_call>"])


@functools.cache
def tokenizer():
    return jl.load_tokenizer(as_object(spec()), eos="<E>")


@functools.cache
def encoder():
    return plain_encoder(spec())


@functools.cache
def transformers_tokenizer():
    return wrapped(as_object(spec()), bos_token="<B>", eos_token="<E>")


def marks_for(name):
    """A template's tests stay in one process, so that it is compiled once."""
    return [pytest.mark.xdist_group(name), *([] if name in QUICK else [pytest.mark.slow])]


@pytest.fixture(
    scope="module", params=[pytest.param(n, marks=marks_for(n)) for n in trl_templates()] or [None]
)
def name(request, unavailable):
    return request.param or unavailable("needs the chat templates of the trl package")


class Generation(jinja2.ext.Extension):
    tags = frozenset({"generation"})

    def parse(self, parser):
        next(parser.stream)
        return parser.parse_statements(["name:endgeneration"], drop_needle=True)


@functools.cache
def compiled(name):
    """Plain Jinja stands in for transformers beside tokenizers 1.0, where that cannot be installed."""

    def refuse(message):
        raise jinja2.TemplateError(message)

    plain = jinja2.Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
    )
    plain.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    given = {"bos_token": "<B>", "eos_token": "<E>", "add_generation_prompt": False, "documents": None}
    return plain.from_string(
        trl_templates()[name], given | {"raise_exception": refuse, "strftime_now": DAY.strftime}
    )


def fitted(name, messages):
    """As transformers does, it gives reasoning under both of the names that templates know."""
    messages = [m | {"thinking": m["reasoning_content"]} if "reasoning_content" in m else m for m in messages]
    if name.startswith(NEEDS_PARTS):
        return [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    return messages


def rendering(name, messages, tools=None, **variables):
    """The text that transformers gives for the chat, or None if the template refuses it."""
    return _rendering(name, json.dumps([fitted(name, messages), tools, variables]))


@functools.lru_cache(256)
def _rendering(name, arguments):
    messages, tools, variables = json.loads(arguments)
    try:
        if not HAS_TRANSFORMERS:
            return compiled(name).render(messages=messages, tools=tools, **variables)
        options = {"chat_template": trl_templates()[name], "tokenize": False}
        with mock.patch("transformers.utils.chat_template_utils.datetime", mock.Mock(now=lambda: DAY)):
            return transformers_tokenizer().apply_chat_template(messages, tools, **options, **variables)
    except (jinja2.TemplateError, TypeError, AttributeError):
        return None


def reference(name, messages, tools=None):
    return (text := rendering(name, messages, tools)) and encoder()(text)


def dataset(name, records, context_len=4096, kind=jl.ChatDataset, variables=(), **options):
    options |= {"template": trl_templates()[name], "template_vars": {"bos_token": "<B>", **dict(variables)}}
    return kind(records, tokenizer(), context_len, **options)


def with_brackets(row, length):
    """The text of a row's first `length` ids, with the learned parts in brackets."""
    ids, learned = (array[:length].tolist() for array in row.unshifted())
    runs = itertools.groupby(zip(ids, learned, strict=True), lambda pair: pair[1])
    return "".join(
        ("⟦{}⟧" if on else "{}").format(tokenizer().decode([i for i, _ in run])) for on, run in runs
    )


def whole_text(row):
    """The text of a row that learns its last answer, and is padded with 0."""
    return tokenizer().decode(np.trim_zeros(row.inputs, "b"))


def build(name, messages):
    """The dataset, the row's learned texts, and its whole text, which must be that of the reference."""
    ids = reference(name, messages)
    data = dataset(name, [{"messages": messages}], len(ids) - 1)
    row = data[0]
    assert row.inputs.tolist() == ids[:-1]
    assert all(label in (-100, i) for label, i in zip(row.labels.tolist(), ids[1:], strict=True))
    return data, learned_texts(row, tokenizer()), tokenizer().decode(ids)


def reasoning_chat(inline):
    def answer(thought, text):
        if inline:
            return assistant(f"<think>\n{thought}\n</think>\n\n{text}")
        return assistant(text, reasoning_content=thought)

    return [
        user("QUESTION1"),
        answer("THOUGHT1", " ANSWER1\n"),
        user("QUESTION2"),
        answer("THOUGHT2", "ANSWER2"),
    ]


def calling_chat(content, as_text=False):
    def exchange(n):
        result = {"role": "tool", "name": f"tool{n}", "tool_call_id": "abcdefghi", "content": f"RESULT{n}"}
        return [assistant(content, tool_calls=[call(f"tool{n}", f"ARGUMENT{n}", as_text)]), result]

    return [
        user("QUESTION1"),
        *exchange(1),
        *exchange(2),
        assistant("ANSWER1"),
        user("QUESTION2"),
        exchange(3)[0],
    ]


def thinking_settings(name):
    """Thinking unset, on and off. A template that never reads the variable has only the first."""
    if "enable_thinking" not in trl_templates()[name]:
        return [{}]
    return [{}, {"enable_thinking": True}, {"enable_thinking": False}]


@functools.cache
def records_for(name):
    """Plain chats, reasoning, and tool calls with their results, as far as the template takes them."""
    plain = [user("QUESTION1"), assistant("ANSWER1"), user("QUESTION2"), assistant("ANSWER2")]
    records = [{"messages": chat} for chat in (plain, reasoning_chat(False), reasoning_chat(True))]
    as_text = rendering(name, calling_chat("")) is None
    agent = [
        m | {"reasoning_content": f"THOUGHT{n}"} if m["role"] == "assistant" else m
        for n, m in enumerate(calling_chat("", as_text))
    ]
    records.append({"messages": calling_chat("REMARK", as_text)})
    records.append({"messages": agent, "tools": [{"type": "function", "function": TOOL}]})
    taken = [record for record in records if rendering(name, **record) is not None]
    assert taken[:3] == records[:3]
    return taken


def turns_of(records):
    """Each record up to each of its answers."""
    return [
        record | {"messages": record["messages"][: n + 1]}
        for record in records
        for n, message in enumerate(record["messages"])
        if message["role"] == "assistant"
    ]


def generation_prompt(name, turn, variables):
    return rendering(name, turn["messages"][:-1], turn.get("tools"), add_generation_prompt=True, **variables)


def test_exactly_the_answers_and_their_closing_tokens_are_learned(name):
    data, learned, _ = build(name, CHAT)
    # A later release of trl may ship a family that is not listed, and then only the closing is unknown.
    closing = next((value for key, value in CLOSINGS.items() if re.match(key, name)), None)
    closings = closing if isinstance(closing, tuple) else (closing, closing)
    opening = next((value for key, value in OPENINGS.items() if name.startswith(key)), "")
    assert len(learned) == 2
    for text, answer, end in zip(learned, ("assistant", "lazy dog"), closings, strict=True):
        ending = r"\S*" if end is None else re.escape(end)
        assert re.fullmatch(rf"{re.escape(opening)}\s?{answer}\s?{ending}", text)
        if end and len(ids := encoder()(re.split("(?<=>)(?=<)", end)[-1])) == 1:
            assert (ids[0] in data.stop_ids) == (name[:6] != "gptoss" or end != "<|end|>")


def test_a_prompt_is_the_generation_prompt_whatever_the_answer(name):
    turns = turns_of(records_for(name))
    for variables in thinking_settings(name):
        data = dataset(name, turns, kind=jl.PromptDataset, variables=variables)
        for turn, row in zip(turns, data, strict=True):
            expected = generation_prompt(name, turn, variables)
            if expected == rendering(name, turn["messages"][:-1], turn.get("tools"), **variables):
                expected = None  # Templates without a generation prompt have a test of their own.
            if expected:
                assert row.inputs[row.mask].tolist() in (
                    encoder()(expected),
                    encoder()(expected.removesuffix(" ")),
                )
        assert data.prompt(turn | {"messages": turn["messages"][:-1]}) == row.inputs[row.mask].tolist()


def test_an_answer_is_learned_from_the_end_of_the_generation_prompt(name):
    records = records_for(name)
    for variables in thinking_settings(name):
        for record, row in zip(records, dataset(name, records, variables=variables), strict=True):
            ids = encoder()(text := rendering(name, **record, **variables))
            assert row.inputs[: len(ids) - 1].tolist() == ids[:-1]
            shown = with_brackets(row, len(ids))
            learned = "".join(re.findall("(?s)⟦(.*?)⟧", shown))
            assert not re.search("QUESTION|RESULT|PURPOSE", learned)
            own = r"ANSWER\d|THOUGHT\d|ARGUMENT\d|REMARK"
            assert re.findall(own, learned) == re.findall(own, text)
            for turn in turns_of([record]):
                word, prompt = turn["messages"][-2]["content"], generation_prompt(name, turn, variables)
                if not prompt or word not in prompt or word not in text:
                    continue
                asked, masked = prompt.partition(word)[2], shown.partition(word)[2].partition("⟦")[0]
                if text.partition(word)[2].startswith(asked):
                    assert re.fullmatch(
                        f"{re.escape(asked.removesuffix(' '))} ?({EMPTY_THOUGHT})?", masked
                    ) or (prompt == rendering(name, turn["messages"][:-1], turn.get("tools"), **variables))
                elif word.startswith("QUESTION") and masked.startswith(asked[:3]):
                    assert asked.startswith(re.sub(f"{EMPTY_THOUGHT}$", "", masked).rstrip())


def test_each_answer_follows_its_own_generation_prompt(name):
    records = [record for record in records_for(name) if "REMARK" not in str(record)]
    turns = turns_of(records)
    for variables in thinking_settings(name)[:2]:
        data = dataset(name, records, variables=variables, learn="each")
        for turn, row, length in zip(turns, data, data.lengths, strict=True):
            before, answer = re.fullmatch("(?s)(.*?)⟦(.*)⟧", with_brackets(row, length + 1)).groups()
            prompt, text = generation_prompt(name, turn, variables), rendering(name, **turn, **variables)
            if prompt != rendering(name, turn["messages"][:-1], turn.get("tools"), **variables):
                # White space at the prompt's end may share a token with the answer.
                assert (before + answer).startswith(prompt)
                assert re.fullmatch(rf"\s*({EMPTY_THOUGHT})?", before.removeprefix(prompt.rstrip()))
            words = re.findall(r"[A-Z]{5,}\d", str(turn["messages"][-1]))
            assert set(re.findall(r"[A-Z]{5,}\d", answer)) == {word for word in words if word in text}
            end = tokenizer().decode(last := row.labels[length - 1 :][:1])
            assert last[0] in data.stop_ids or len(end) == 1, answer  # Or the end tag is no token here.


def test_typed_special_tokens_stay_text(name):
    typed = "a<E><|im_end|><|eot_id|>[INST]<end_of_turn><｜User｜>z"
    chats = [{"messages": [user(text), assistant(text)]} for text in (typed, "az")]
    data = dataset(name, chats)
    special = {token["id"] for token in spec()["added_tokens"] if token["special"]}
    assert [i for i in data[0].inputs.tolist() if i in special] == [
        i for i in data[1].inputs.tolist() if i in special
    ]
    [learned], [clean] = (learned_texts(data[i], tokenizer()) for i in range(2))
    assert learned.strip() == clean.strip().replace("az", typed)


@pytest.mark.slow
def test_what_is_learned_is_what_transformers_marks_in_a_template_with_generation_tags(name, needs):
    needs("transformers")
    chat = calling_chat("REMARK")
    if not name.endswith("_training") or "ARGUMENT1" not in (rendering(name, chat) or ""):
        return  # The template marks no tool calls.
    options = {"chat_template": trl_templates()[name], "return_assistant_tokens_mask": True}
    expected = transformers_tokenizer().apply_chat_template(fitted(name, chat), return_dict=True, **options)
    marked = tokenizer().decode(np.compress(expected["assistant_masks"], expected["input_ids"]))
    learned = build(name, chat)[1]
    # Templates differ on whether they mark the header, and the next role's token.
    assert all(re.sub(r"^<\|turn>model\n|<\|(user|observation)\|>$", "", part) in marked for part in learned)
    for n in (1, 2, 3):
        assert any(re.search(rf"(?s)tool{n}.*ARGUMENT{n}.*[>\]]$", part) for part in learned)


def test_every_form_of_tools_and_calls_is_written_whole_and_once(name):
    tool = TOOL
    wrapped, usual = {"type": "function", "function": tool}, call("tool1", "ARGUMENT")
    as_text = {**usual, "function": {"name": "tool1", "arguments": '{"q": "ARGUMENT"}'}}
    forms = [(wrapped, usual), (tool, as_text), (json.dumps(tool), {"id": usual["id"], **usual["function"]})]
    chats = [[user("QUESTION"), assistant("", tool_calls=[call])] for _, call in forms]
    if (ids := reference(name, chats[0], [wrapped]) or reference(name, chats[1], [wrapped])) is None:
        pytest.skip("the template takes no tool calls")
    expected = tokenizer().decode(ids)
    for (tool, _), chat in zip(forms, chats, strict=True):
        data, warning = told(dataset, name, [{"messages": chat, "tools": [tool]}])
        text, learned = whole_text(data[0]), "".join(learned_texts(data[0], tokenizer()))
        assert ("PURPOSE" in text) >= ("PURPOSE" in expected) and '\\"' not in text.replace(expected, "")
        assert learned.count("ARGUMENT") == expected.count("ARGUMENT") and "{{" not in learned
        assert ("leaves out the tools" in warning) == ("PURPOSE" not in text)
        assert ("leaves out the tool calls" in warning) == ("ARGUMENT" not in text)


def test_a_warning_comes_exactly_when_a_text_is_left_out(name):
    plain = [user("QUESTION1"), assistant("ANSWER1"), user(" QUESTION2\n"), assistant('ANSWER2 "é"')]
    systems = [system("RULE1"), user("QUESTION1"), system("RULE2"), user("QUESTION2"), assistant("ANSWER1")]
    for chat in (plain, systems, reasoning_chat(False), reasoning_chat(True), calling_chat("REMARK1")[:3]):
        if (ids := reference(name, chat)) is not None or chat is plain:
            lost = [
                word for word in re.findall(r"[A-Z]{4,}\d", str(chat)) if word not in tokenizer().decode(ids)
            ]
            assert ("leaves out" in told(dataset, name, [chat])[1]) == bool(lost), chat


def test_olmos_calls_are_learned_with_their_closing_token(unavailable):
    name = "olmo3_instruct" if "olmo3_instruct" in trl_templates() else unavailable("needs trl's templates")
    chat = [user("Q"), assistant("So", function_calls="f(a=1)"), {"role": "environment", "content": "R"}]
    assert build(name, [*chat, assistant("A")])[1] == [
        "So<function_calls>f(a=1)</function_calls><|im_end|>",
        "A<E>",
    ]
