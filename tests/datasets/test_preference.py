import pytest

import jaxloader as jl
from jaxloader.datasets.base import source_of
from tests.text_helpers import (
    BYTES,
    END,
    GPT2,
    PLAIN_CHAT,
    SMOL,
    as_lists,
    assistant,
    hub_folder,
    learned_texts,
    library,
    ours,
    plain_encoder,
    plain_row,
    text_of,
    theirs,
    told,
    user,
)
from tests.tokenizer_specs import as_object, gpt2_like

OPENING = [user("a"), assistant("earlier"), user("b")]
YES, NO = assistant("so yes"), assistant("so no")


@pytest.mark.slow
def test_each_side_of_real_pairs_equals_a_plain_reference(reference_data, unavailable):
    path, folder = (
        reference_data / "instructions/instruction-data-with-preference.json",
        hub_folder(GPT2, unavailable),
    )
    (data, warning), encode = told(jl.PreferenceDataset, path, ours(folder), 128), library(folder)
    same = sum(record["chosen"] == record["rejected"] for record in jl.load_records(path))
    assert f"In {same} pairs" in warning and "leaves out" not in warning
    assert len(data) == 1100
    for record, pair in zip(jl.load_records(path), data, strict=True):
        prompt = encode(jl.alpaca_format(record["instruction"], record["input"]))
        for side, row in zip(("chosen", "rejected"), pair, strict=True):
            assert as_lists(row) == plain_row(prompt, [*encode(record[side]), 50256], 128)
    assert data.prompt(record) == prompt


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": OPENING, "chosen": [YES], "rejected": [NO]},
        {"prompt": OPENING, "chosen": "so yes", "rejected": "so no"},
        {"messages": OPENING, "chosen": YES, "rejected": NO},
        {"chosen": [*OPENING, YES], "rejected": [*OPENING, NO]},
        {"prompt": OPENING, "chosen": [*OPENING, YES], "rejected": [*OPENING, NO]},
        {"prompt": "b", "chosen": [*OPENING, YES], "rejected": [*OPENING, NO], "messages": [*OPENING, YES]},
        {"prompt": "b", "chosen": [*OPENING, YES], "rejected": [*OPENING, NO]},
    ],
)
def test_only_what_follows_the_shared_prompt_is_learned(record):
    data = jl.PreferenceDataset([record], BYTES, 80, template=PLAIN_CHAT)
    prompt = [*b"user: a", 256, *b"\nassistant: earlier", 256, *b"\nuser: b", 256, *b"\nassistant: "]
    for row, answer in zip(data[0], (b"so yes", b"so no"), strict=True):
        assert row.inputs[: len(prompt) + len(answer)].tolist() == [*prompt, *answer]
        assert learned_texts(row, BYTES) == [answer.decode() + END]
    assert data.prompt(record) == data.prompt({"prompt": OPENING}) == prompt


def test_every_answer_after_the_sides_part_is_learned():
    record = {"chosen": [user("a"), YES, user("b"), assistant("same")], "rejected": [user("a"), NO]}
    chosen, _ = jl.PreferenceDataset([record], BYTES, 80, template=PLAIN_CHAT)[0]
    assert learned_texts(chosen, BYTES) == [f"so yes{END}", f"same{END}"]


def test_a_system_prompt_that_the_sides_do_not_repeat_is_kept():
    system = {"role": "system", "content": "S"}
    record = {"prompt": [system], "chosen": [user("a"), YES], "rejected": [user("a"), NO]}
    for row in jl.PreferenceDataset([record], BYTES, 80, template=PLAIN_CHAT)[0]:
        assert BYTES.decode(row.inputs).startswith(f"system: S{END}\nuser: a")


@pytest.mark.slow
def test_messages_choose_the_tokenizers_template_and_text_can_use_it(unavailable, needs):
    folder = hub_folder(SMOL, unavailable)
    needs("transformers")
    ids = theirs(folder).apply_chat_template([user("a"), NO], return_dict=True)["input_ids"]
    as_messages = jl.PreferenceDataset([{"prompt": "a", "chosen": [YES], "rejected": [NO]}], ours(folder), 64)
    record = {"prompt": "a", "chosen": "so yes", "rejected": "so no"}
    for data in (as_messages, jl.PreferenceDataset([record], ours(folder), 64, template="default")):
        assert data[0].rejected.inputs[: len(ids) - 1].tolist() == ids[:-1]
        assert learned_texts(data[0].rejected, ours(folder)) == ["so no<|im_end|>"]


def test_a_pair_is_dropped_whole():
    records = [
        {"prompt": "p", "chosen": a, "rejected": b} for a, b in [("x" * 50, "1"), "23", ("4", "x" * 50)]
    ]
    with pytest.warns(UserWarning, match="2 dropped"):
        data = jl.PreferenceDataset(iter(records), BYTES, 50, on_overflow="drop")
    assert [learned_texts(row, BYTES) for pair in data for row in pair] == [[f"2{END}"], [f"3{END}"]]
    assert source_of(data).spans(0)[0].record == 1


def test_bad_records_and_arguments_name_their_cause():
    text = {"prompt": "p", "chosen": "a", "rejected": "b"}
    for records, options, message in [
        ([{"prompt": "p", "chosen": "a"}], {}, "record 0: .*'rejected'"),
        ([{"chosen": "a", "rejected": "b"}], {"template": PLAIN_CHAT}, "record 0: .*no prompt"),
        ([text, {**text, "chosen": [YES]}], {}, "record 1: .*holds messages"),
        ([text], {"template": PLAIN_CHAT, "bos": True}, "bos is for Alpaca"),
        ([text], {"template": "short", "template_vars": {}}, "template_vars is for chat"),
    ]:
        with pytest.raises(ValueError, match=message):
            jl.PreferenceDataset(records, BYTES, 64, **options)


SYSTEM = {"role": "system", "content": "S"}


@pytest.mark.parametrize(
    ("prompt", "opening"),
    [
        ([SYSTEM], OPENING),
        ([SYSTEM, *OPENING], OPENING),
        ([SYSTEM, *OPENING], OPENING[2:]),
        ([SYSTEM, *OPENING[:2]], OPENING[2:]),
        (OPENING, [SYSTEM, *OPENING]),
    ],
)
def test_sides_that_repeat_part_of_the_prompt_hold_it_once_and_learn_none_of_it(prompt, opening):
    record = {"prompt": prompt, "chosen": [*opening, YES], "rejected": [*opening, NO]}
    pair = jl.PreferenceDataset([record], BYTES, 120, template=PLAIN_CHAT)[0]
    text = f"system: S{END}\nuser: a{END}\nassistant: earlier{END}\nuser: b{END}\nassistant: "
    for row, answer in zip(pair, ("so yes", "so no"), strict=True):
        assert BYTES.decode(row.inputs).startswith(text + answer)
        assert learned_texts(row, BYTES) == [answer + END]


def test_a_prompt_that_whole_conversations_do_not_hold_is_not_left_out_in_silence():
    record = {"prompt": "elsewhere", "chosen": [user("a"), YES], "rejected": [user("a"), NO]}
    with pytest.warns(UserWarning, match="'prompt' does not appear"):
        jl.PreferenceDataset([record], BYTES, 80, template=PLAIN_CHAT)


TRANSCRIPT = "\n\nHuman: a\n\nAssistant: earlier\n\nHuman: b\n\nAssistant:"


@pytest.mark.parametrize("prompt", [{}, {"prompt": ""}, {"prompt": None}, {"prompt": TRANSCRIPT}])
@pytest.mark.parametrize("template", [None, "short", lambda record: ""])
def test_two_transcripts_learn_only_their_last_answers(prompt, template):
    record = {**prompt, "chosen": TRANSCRIPT + " yes", "rejected": TRANSCRIPT + " yet not"}
    data, warning = told(jl.PreferenceDataset, [record], BYTES, 80, template=template)
    for row, answer in zip(data[0], (b" yes", b" yet not"), strict=True):
        assert as_lists(row) == plain_row([*TRANSCRIPT.encode()], [*answer, 256], 80)
    assert data.prompt(record) == [*TRANSCRIPT.encode()] and not warning


@pytest.mark.parametrize(
    "record",
    [
        {"chosen": TRANSCRIPT + " so yes", "rejected": TRANSCRIPT + " so no"},
        {"prompt": "", "chosen": TRANSCRIPT + " so yes", "rejected": TRANSCRIPT + " so no"},
        {"prompt": TRANSCRIPT, "chosen": TRANSCRIPT + " so yes", "rejected": TRANSCRIPT + " so no"},
        {"chosen": [*OPENING, YES], "rejected": "so no"},
        {"instruction": "b", "history": [["a", "earlier"]], "chosen": "so yes", "rejected": "so no"},
    ],
)
def test_a_chat_template_gets_the_turns_of_other_forms_of_pair(record):
    usual = {"prompt": OPENING, "chosen": [YES], "rejected": [NO]}
    data, warning = told(jl.PreferenceDataset, [record, usual], BYTES, 80, template=PLAIN_CHAT)
    assert list(map(as_lists, data[0])) == list(map(as_lists, data[1])) and not warning


@pytest.mark.parametrize(
    ("record", "learned", "cause"),
    [
        ({"chosen": "The sky is blue.", "rejected": "The sky is black."}, " blue.", "no prompt in 1 pair"),
        (
            {"chosen": TRANSCRIPT, "rejected": "\n\nHuman: a\n\nAssistant: no"},
            TRANSCRIPT[22:],
            "differ before",
        ),
        (
            dict.fromkeys(["prompt", "chosen"], "Name a prime number.")
            | {"rejected": "Name a prime number. 4"},
            "Name a prime number.",
            "repeating the prompt",
        ),
    ],
)
def test_a_prompt_in_the_sides_that_is_not_plain_is_told(record, learned, cause):
    data, warning = told(jl.PreferenceDataset, [record], BYTES, 90)
    assert learned_texts(data[0].chosen, BYTES) == [learned + END] and cause in warning


def test_sides_that_begin_alike_do_not_hide_a_prompt_under_another_name():
    with pytest.raises(jl.DataError, match=r'fields={"prompt": "question"}'):
        jl.PreferenceDataset([{"question": "Q", "chosen": "It is so", "rejected": "It is not"}], BYTES, 64)


def test_sides_that_are_the_same_are_counted_also_after_truncation():
    sides = [("a", "b"), ("same", "same"), ("x" * 50 + "a", "x" * 50 + "b")]
    records = [{"prompt": "p", "chosen": a, "rejected": b} for a, b in sides]
    data, warning = told(jl.PreferenceDataset, records, BYTES, 50)
    assert (
        "In 2 pairs (the first: record 1) the sides are the same" in warning
        and data.stats.nothing_to_learn == 2
    )


@pytest.mark.parametrize("answers", [("\n\nYes", "No"), ("No", "\nYes")])
def test_both_sides_have_one_prompt_where_an_answer_would_merge_with_the_header(answers):
    spec = gpt2_like(["<|im_start|>", "<|im_end|>"])
    tok, prompt = jl.load_tokenizer(as_object(spec)), "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    plain = {"prompt": "Q", "chosen": "a", "rejected": "b"}
    records = [plain, {"prompt": "Q", "chosen": answers[0], "rejected": answers[1]}, plain]
    data, encode = jl.PreferenceDataset(records, tok, 40, template="chatml"), plain_encoder(spec)
    for pair, record in zip(data, records, strict=True):
        for row, side in zip(pair, ("chosen", "rejected"), strict=True):
            assert (
                row.labels.tolist() == plain_row(encode(prompt), encode(record[side] + "<|im_end|>"), 40)[1]
            )
            assert text_of(row, tok) == prompt + record[side] + "<|im_end|>"
        assert data.prompt(record) == encode(prompt)


def test_a_side_without_reasoning_is_learned_from_where_the_other_begins_to_reason():
    template = PLAIN_CHAT.replace("{{ m.content", "[{{ m.reasoning_content }}]{{ m.content")
    record = {"prompt": "Q", "chosen": assistant("A", thinking="T"), "rejected": assistant("B")}
    pair = jl.PreferenceDataset([record], BYTES, 60, template=template)[0]
    assert [learned_texts(row, BYTES) for row in pair] == [[f"T]A{END}"], [f"]B{END}"]]
