import json

import pytest

from jaxloader.cli.main import main
from tests.text_helpers import PLAIN_CHAT, assistant, user

ALPACA = {"instruction": "Ask", "output": "Yes"}


@pytest.fixture
def preview(tmp_path, capsys):
    def run(records, *options):
        (path := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
        return main(["preview", str(path), "--tokenizer", "bytes", *options]), *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("record", "options", "kind"),
    [
        (ALPACA, [], "AlpacaDataset"),
        (ALPACA, ["--pack", "--template", "stanford"], "PackedDataset"),
        ({"messages": [user("Ask"), assistant("Yes")]}, ["--template", PLAIN_CHAT], "ChatDataset"),
        ({**ALPACA, "chosen": "Yes", "rejected": "No"}, [], "PreferenceDataset"),
        ({**ALPACA, "chosen": "Yes", "rejected": "No"}, ["--pack"], "PackedDataset"),
        (ALPACA, ["--template", PLAIN_CHAT], "ChatDataset"),
        ({"q": "Ask", "a": "Yes"}, ["--fields", '{"prompt": "q", "response": "a"}'], "AlpacaDataset"),
        (
            {"q": "Ask", "a": "Yes", "b": "No"},
            ["--fields", '{"prompt": "q", "chosen": "a", "rejected": "b"}'],
            "PreferenceDataset",
        ),
        (
            {"prompt": "Ask", "chosen": "Yes", "rejected": "No"},
            ["--fields", '{"response": "chosen"}'],
            "AlpacaDataset",
        ),
        (
            {"turns": [user("Ask"), assistant("Yes")]},
            ["--fields", '{"messages": "turns"}', "--template", PLAIN_CHAT],
            "ChatDataset",
        ),
        ({"input_ids": [*b"AskYes", 256], "completion_mask": [0, 0, 0, 1, 1, 1, 1]}, [], "ExampleDataset"),
    ],
)
def test_the_kind_of_record_is_found_and_the_answer_is_marked(preview, record, options, kind):
    status, out, err = preview([record], *options)
    assert (status, err) == (0, "")
    assert "⟦Yes<|endoftext|>⟧" in out and "row 0 (data.jsonl:1)" in out and kind in out and "\x1b" not in out


def test_rows_start_and_limit_choose_what_is_shown(preview):
    records = [{"instruction": "Ask", "output": f"answer {n}"} for n in range(9)]
    _, out, _ = preview([*records, {}], "--start", "4", "--rows", "2", "--limit", "9")
    assert [n for n in range(9) if f"answer {n}" in out] == [4, 5]


def test_a_template_may_be_a_file(preview, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ mood }}" + PLAIN_CHAT)
    options = ["--template", str(tmp_path / "t.jinja"), "--template-vars", '{"mood": "calm "}']
    assert "calm user: Ask" in preview([{"messages": [user("Ask"), assistant("Yes")]}], *options)[1]


def test_bad_data_exits_with_1_and_bad_usage_with_2(preview):
    status, out, err = preview([ALPACA] * 6 + [{"instruction": "Ask"}])
    assert (status, out) == (1, "") and "line 7" in err and "'output'" in err
    for options in (
        ["--rows", "0"],
        ["--start", "1"],
        ["--template", "none"],
        ["--context-len", "0"],
        ["--fields", '{"q": "prompt"}'],
    ):
        assert preview([ALPACA], *options)[0] == 2


def test_overflow_is_a_warning_on_stderr(preview):
    status, _, err = preview([ALPACA], "--context-len", "8")
    assert status == 0 and "1 truncated" in err


def test_learn_chooses_the_answers_of_a_chat(preview):
    chat = {"messages": [user("Ask"), assistant("Yes"), user("Again"), assistant("No")]}
    status, out, _ = preview([chat], "--template", PLAIN_CHAT, "--learn", "each")
    assert status == 0 and (out.count("⟦Yes"), out.count("⟦No"), out.count("Ask")) == (1, 1, 2)
    status, _, err = preview([ALPACA], "--learn", "each")
    assert status != 0 and "--learn is for chats" in err
