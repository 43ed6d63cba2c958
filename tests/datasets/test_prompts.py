import numpy as np
import pytest

import jaxloader as jl
from tests.text_helpers import BYTES, PLAIN_CHAT, assistant, small_bpe, told, user

THINKS = PLAIN_CHAT.replace("{{ m.content", "[{{ m.reasoning_content }}]{{ m.content")
CHAT = [user("a"), assistant("the dog"), user("b"), assistant("the fox")]


def real(row):
    return row.inputs[row.mask].tolist()


@pytest.mark.parametrize(
    ("kind", "options", "record", "answer"),
    [
        (jl.AlpacaDataset, {}, {"instruction": "I", "input": "X"}, {"output": "the fox"}),
        (jl.AlpacaDataset, {"template": "stanford"}, {"prompt": "I"}, {"completion": "the fox"}),
        (jl.ChatDataset, {"template": PLAIN_CHAT}, {"prompt": "I", "system": "S"}, {"response": "the fox"}),
        (jl.ChatDataset, {"template": THINKS}, {"prompt": CHAT[:3]}, {"completion": CHAT[3:]}),
        (jl.PreferenceDataset, {}, {"prompt": "I"}, {"chosen": "the fox", "rejected": "the dog"}),
        (
            jl.PreferenceDataset,
            {"template": THINKS},
            {"prompt": CHAT[:3]},
            {"chosen": "fox", "rejected": "dog"},
        ),
    ],
)
def test_a_row_is_the_start_of_the_training_row_with_or_without_the_answer(kind, options, record, answer):
    tok = jl.load_tokenizer(small_bpe())
    training = kind([record | answer], tok, 200, **options)
    row = getattr(training[0], "chosen", training[0])
    expected = row.inputs[: row.loss_mask.argmax() + 1].tolist()
    data, warning = told(jl.PromptDataset, [record, record | answer], tok, 200, **options)
    assert real(data[0]) == real(data[1]) == data.prompt(record) == expected
    assert data.stop_ids == training.stop_ids and not warning


def test_a_chat_is_cut_before_its_last_answer_whatever_that_holds():
    records = [
        CHAT,
        CHAT[:3],
        [*CHAT[:3], assistant("", loss=False)],
        [*CHAT[:3], assistant("A", thinking="T")],
    ]
    data, warning = told(jl.PromptDataset, records, BYTES, 99, template=THINKS)
    assert [BYTES.decode(real(row)).partition("user: []b")[2] for row in data] == [
        "<|endoftext|>\nassistant: []"
    ] * 4
    assert not warning


def test_messages_choose_the_tokenizers_chat_template():
    with pytest.raises(ValueError, match="no chat template"):
        jl.PromptDataset([{"messages": CHAT}], BYTES, 99)
    assert BYTES.decode(real(jl.PromptDataset(["Q"], BYTES, 99)[0])) == jl.alpaca_format("Q")


def test_rows_are_padded_on_the_left_and_no_question_is_lost():
    records = [{"question": "x" * n, "answer": str(n), "label": False} for n in (1, 2, 4)]
    options = {"fields": {"prompt": "question"}, "keep": ["answer"], "template": lambda r: r.instruction}
    data, warning = told(jl.PromptDataset, records, BYTES, 4, pad_id=9, **options)
    first, last = jl.DataLoader(data, 2, epochs=1, columns=("index",))
    assert isinstance(first, jl.Prompts) and not warning
    assert first.inputs.tolist() == [[9, 9, 9, 120], [9, 9, 120, 120]]
    assert first.positions.tolist() == [[0, 0, 0, 0], [0, 0, 0, 1]]
    assert last.mask.tolist() == [[True] * 4, [False] * 4] and last.row_mask.tolist() == [True, False]
    assert data.columns["answer"][np.asarray(last.columns["index"][:1])].tolist() == ["4"]


def test_a_long_prompt_is_refused_or_dropped_and_never_cut():
    records, options = ["xxxx", "xxxxx"], {"template": lambda r: r.instruction}
    with pytest.raises(jl.DataError, match=r"record 1: .* 5 tokens"):
        jl.PromptDataset(records, BYTES, 4, **options)
    with pytest.warns(UserWarning, match="1 dropped"):
        assert len(jl.PromptDataset(records, BYTES, 4, on_overflow="drop", **options)) == 1
    with pytest.raises(ValueError, match="on_overflow"):
        jl.PromptDataset(records, BYTES, 4, on_overflow="truncate", **options)
