"""Masks on the real chat templates that trl ships."""

import datetime
import functools
import re
import types

import jinja2
import pytest

import jaxloader as jl
from tests.text_helpers import assistant, learned_texts, template_tokenizer, trl_templates, user

pytestmark = pytest.mark.filterwarnings("ignore:The chat template")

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
NEEDS_PARTS = ("idefics", "llava_next", "smolvlm")
# The second answer is also in the first question, and the first is also a role's name.
CHAT = [user("say lazy dog"), assistant("assistant"), user("once more"), assistant("lazy dog")]


def call(name, argument):
    return {"type": "function", "id": "abcdefghi", "function": {"name": name, "arguments": {"q": argument}}}


@functools.cache
def tokenizer():
    return jl.load_tokenizer(template_tokenizer())


@pytest.fixture(autouse=True)
def stopped_clock(monkeypatch):
    clock = types.SimpleNamespace(now=lambda: datetime.datetime(2024, 7, 26))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)


@pytest.fixture(scope="module", params=list(trl_templates()) or [None])
def name(request, unavailable):
    return request.param or unavailable("needs the chat templates of the trl package")


def reference(name, messages, **options):
    """What transformers makes of the chat, or None if the template refuses it."""
    if name.startswith(NEEDS_PARTS):
        messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    try:
        template = trl_templates()[name]
        return template_tokenizer().apply_chat_template(
            messages, chat_template=template, return_dict=True, **options
        )
    except (jinja2.TemplateError, TypeError, AttributeError):
        return None


def build(name, messages):
    """The dataset, the row's learned texts, and its whole text, which must be that of transformers."""
    ids = reference(name, messages)["input_ids"]
    data = jl.ChatDataset([{"messages": messages}], tokenizer(), len(ids) - 1, template=trl_templates()[name])
    row = data[0]
    assert row.inputs.tolist() == ids[:-1]
    assert all(label in (-100, i) for label, i in zip(row.labels.tolist(), ids[1:], strict=True))
    return data, learned_texts(row, tokenizer()), tokenizer().decode(ids)


def test_exactly_the_answers_and_their_closing_tokens_are_learned(name):
    data, learned, _ = build(name, CHAT)
    # A later release of trl may ship a family that is not listed, and then only the closing is unknown.
    closing = next((value for key, value in CLOSINGS.items() if re.match(key, name)), None)
    closings = closing if isinstance(closing, tuple) else (closing, closing)
    assert len(learned) == 2
    for text, answer, end in zip(learned, ("assistant", "lazy dog"), closings, strict=True):
        ending = r"\S*" if end is None else re.escape(end)
        assert re.fullmatch(rf" ?{answer}\s?{ending}", text)
        if end and len(ids := template_tokenizer().encode(re.split("(?<=>)(?=<)", end)[-1])) == 1:
            assert ids[0] in data.stop_ids


def test_the_prompt_is_the_start_of_the_training_row(name):
    data, _, _ = build(name, CHAT)
    row = data[0]
    prompt = data.prompt({"messages": CHAT})
    assert prompt == row.inputs[: len(prompt)].tolist()
    assert row.labels[len(prompt) - 2] == -100
    assert tokenizer().decode(row.labels[len(prompt) - 1 :][:2]).strip().startswith("l")
    assert data.prompt({"messages": CHAT[:-1]}) == prompt


def test_typed_special_tokens_stay_text(name):
    typed = "a<E><|im_end|><|eot_id|>[INST]<end_of_turn><｜User｜>z"
    template = trl_templates()[name]
    chats = [{"messages": [user(text), assistant(text)]} for text in (typed, "az")]
    data = jl.ChatDataset(chats, tokenizer(), 2048, template=template)
    special = set(tokenizer()._engine.specials.values())
    assert [i for i in data[0].inputs.tolist() if i in special] == [
        i for i in data[1].inputs.tolist() if i in special
    ]
    [learned], [clean] = (learned_texts(data[i], tokenizer()) for i in range(2))
    assert learned.strip() == clean.strip().replace("az", typed)


@pytest.mark.parametrize("inline", [False, True])
def test_reasoning_is_learned_wherever_the_template_keeps_it(name, inline):
    def answer(thought, text):
        if inline:
            return assistant(f"<think>\n{thought}\n</think>\n\n{text}")
        return assistant(text, reasoning_content=thought)

    chat = [
        user("QUESTION1"),
        answer("THOUGHT1", " ANSWER1\n"),
        user("QUESTION2"),
        answer("THOUGHT2", "ANSWER2"),
    ]
    data, learned, text = build(name, chat)
    assert len(learned) == 2
    for n, part in enumerate(learned, 1):
        assert f"ANSWER{n}" in part and "QUESTION" not in part
        assert (f"THOUGHT{n}" in part) == (f"THOUGHT{n}" in text)
    prompt = data.prompt({"messages": chat})
    assert prompt == data[0].inputs[: len(prompt)].tolist()
    assert "QUESTION2" in tokenizer().decode(prompt) and "THOUGHT2" not in tokenizer().decode(prompt)


@pytest.mark.parametrize("content", ["", "REMARK"])
def test_tool_calls_are_learned_and_their_results_are_not(name, content):
    def exchange(n):
        result = {"role": "tool", "name": f"tool{n}", "tool_call_id": "abcdefghi", "content": f"RESULT{n}"}
        return [assistant(content, tool_calls=[call(f"tool{n}", f"ARGUMENT{n}")]), result]

    chat = [user("QUESTION1"), *exchange(1), *exchange(2), assistant("ANSWER1"), user("QUESTION2")]
    chat.append(exchange(3)[0])
    if (expected := reference(name, chat)) is None:
        # The template knows no tools, or wants their arguments as JSON text.
        try:
            row = jl.ChatDataset([chat], tokenizer(), 4096, template=trl_templates()[name])[0]
        except jl.DataError as error:
            assert "record 0: the chat template raised" in str(error)
            return
        parts, text = learned_texts(row, tokenizer()), tokenizer().decode(row.inputs)
    else:
        _, parts, text = build(name, chat)
    learned = "".join(parts)
    assert not re.search("QUESTION|RESULT", learned)
    for word in ("ARGUMENT1", "ARGUMENT2", "ARGUMENT3", "ANSWER1", "REMARK"):
        assert learned.count(word) == text.count(word)
    if expected and name.endswith("_training") and "ARGUMENT1" in text:
        # These mark their turns for transformers, some with the header too, and GLM's without the closer.
        marks = reference(name, chat, return_assistant_tokens_mask=True)["assistant_masks"]
        ids = expected["input_ids"]
        marked = tokenizer().decode([i for i, mark in zip(ids, marks, strict=True) if mark])
        for part in parts:
            assert re.sub(r"<\|(user|observation)\|>$", "", part) in marked
        for n in (1, 2, 3):
            ours = next(part for part in parts if f"ARGUMENT{n}" in part)
            assert re.search(rf"(?s)tool{n}.*ARGUMENT{n}.*[>\]]$", ours)
