"""CSV and TSV, against what Python's csv module wrote and as spreadsheets save them."""

import csv
import io
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxloader as jl
from jaxloader.records.csv_dialect import Dialect
from jaxloader.records.csv_reader import read_csv

pytestmark = pytest.mark.filterwarnings("error")

ROWS = [{"prompt": "a b", "completion": "c"}, {"prompt": "d", "completion": "e"}]
CELLS = st.text('ab ,;|\t"\r\n#é{[', max_size=8) | st.sampled_from(
    ["text", "input", "007", "null", "x|y|z", "b; c", "text|x"]
)


@pytest.mark.slow
@settings(max_examples=150)
@given(
    st.sampled_from(
        [["text"], ["id", "text"], ["q", "a"], ["Instruction", "input", "output"], ["x", "y", "z"]]
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.data(),
)
def test_what_the_csv_module_writes_comes_back(sift, names, separator, quoting, data):
    row = st.lists(CELLS, min_size=len(names), max_size=len(names)).filter(lambda row: "".join(row).strip())
    rows = data.draw(st.lists(row.filter(lambda row: row != names or len(row) == 1), max_size=5))
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([names, *rows])
    with warnings.catch_warnings(action="ignore"):
        good, errors = sift(text.getvalue(), "data.tsv" if separator == "\t" else "data.csv")
    assert ([record for _, record in good], errors) == (
        [dict(zip(names, row, strict=True)) for row in rows],
        [],
    )


@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_rows_and_lines_do_not_depend_on_where_chunks_end(size):
    text = 'a,b\r\n1,"x\r\ny"\r\n\r\n2,\r3,z'
    chunks = (text[i : i + size].encode() for i in range(0, len(text), size))
    found = [(line, *row.values()) for row, line, _ in read_csv(chunks, "data", Dialect(","))]
    assert found == [(2, "1", "x\r\ny"), (5, "2", ""), (6, "3", "z")]


@pytest.mark.parametrize(
    "text",
    [
        "\n\nprompt,completion\n\na b,c\n  \n,\nd,e\n\n\x1a",
        "prompt,completion\ra b,c\rd,e",
        "sep=;\r\nprompt;completion\r\na b;c\r\nd;e\r\n",
        "sep=^\nprompt^completion\na b^c\nd^e\n",
        'prompt, completion\na b, "c"\nd, e\n',
        'prompt,completion\n"a b" ,"c"  \nd,e\n',
        " prompt ,completion,,\na b,c,,\nd,e\n",
        "prompt,completion\na b,c,\nd,e,\n",
        ",,\nprompt,completion\na b,c\nd,e\n",
    ],
)
def test_tables_as_spreadsheets_and_people_save_them(load, text):
    assert load(text) == ROWS


@pytest.mark.parametrize(
    "title",
    [
        "My data\n",
        "My data,\n,\n",
        "Saved Jan 5, 2024\n\n",
        "# by hand; v2\n# more\n",
        '"Two\nlines",\n',
        "[draft]\n",
    ],
)
@pytest.mark.parametrize("separator", ",;\t")
def test_a_title_is_passed_with_a_warning(sift, title, separator):
    text = (title + "prompt,completion\na b,c\nd,e\n").replace(",", separator)
    line = title.count("\n") + 1
    with pytest.warns(UserWarning, match=f"header is taken to be line {line}, and the title"):
        assert sift(text, "data.csv") == ([(line + 1, ROWS[0]), (line + 2, ROWS[1])], [])


@pytest.mark.parametrize("title", ["Report", "Report;;", "Prompt;;"])
def test_a_title_is_found_above_any_columns(load, title):
    with pytest.warns(UserWarning, match="title"):
        assert load(f"{title}\nx;y;z\n1;2;3\n4;5;6\n", "a.csv")[0] == {"x": "1", "y": "2", "z": "3"}


@pytest.mark.parametrize(
    "rows",
    [
        [["text"], ["x|y|z"], ["a|b|c"], ["d|e|f"]],
        [["text"], ["text"], ["b; c"], ["Text"]],
        [["body"], ["x|y|z"], ["b; c"], ["text"]],
        [["body"], ["one"], ["a|b"], ["c|d"]],
        [["q", "a"], ["input|output", "x"], ["c|d", "y"]],
        [["q", "a"], ["b; c", "d; e"], ["input", "output"], ["f; g", "text"]],
        [["#", "q"], ["1", "x|y"], ["2", "z|w"]],
    ],
    ids=str,
)
def test_a_first_line_of_words_is_the_header_whatever_the_cells_hold(load, rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    assert load(text.getvalue(), "a.csv") == [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]


@pytest.mark.parametrize("separator", ",\t")
def test_a_title_of_several_lines_may_begin_with_a_lone_word(load, separator):
    with pytest.warns(UserWarning, match="taken to be line 3"):
        assert load("Report\nby us\nx,y\n1,2\n".replace(",", separator), "a.csv") == [{"x": "1", "y": "2"}]


def test_comments_above_unfamiliar_columns_are_never_the_header(load):
    with pytest.warns(UserWarning, match="taken to be line 3"):
        assert load("# exported\n# twice\nx;y\n1;2\n", "a.csv") == [{"x": "1", "y": "2"}]


def test_a_row_that_names_groups_of_columns_is_a_title(load):
    with pytest.warns(UserWarning, match="taken to be line 2"):
        [record] = load("Details,,Values\ninstruction,input,output\na,b,c\n")
    assert record == {"instruction": "a", "input": "b", "output": "c"}


def test_a_table_may_stand_in_a_markdown_fence(load):
    with pytest.warns(UserWarning, match="```csv"):
        assert load("```csv\nprompt,completion\na b,c\nd,e\n```\n") == ROWS


def test_a_repeated_header_is_no_record(load):
    with pytest.warns(UserWarning, match="line 3 repeats the header"):
        assert load("prompt,completion\na b,c\n\ufeffprompt,completion\nd,e\n") == ROWS


def test_an_index_column_without_a_name_is_kept(load):
    assert load(",text\n0,a\n") == [{"column 1": "0", "text": "a"}]


def test_one_column_may_hold_bare_commas(load):
    assert load('text\na, b\nc, d\n"e, f"\n') == [{"text": "a, b"}, {"text": "c, d"}, {"text": "e, f"}]


@pytest.mark.parametrize(
    "rows",
    [
        [['"Hi," she said', "b"], ["c", "d"]],
        [['"never closed', "b"], ["c", 'a 5" disk']],
        [['"quoted"', 'say "x"']],
        [["a" * 500, "b"]] * 2000 + [['"Hi," she said', "b"]],
    ],
    ids=range(4),
)
def test_quotes_are_text_in_tsv_that_was_written_by_joining(load, rows):
    text = "".join("\t".join(row) + "\n" for row in [["prompt", "completion"], *rows])
    assert [list(record.values()) for record in load(text)] == rows


def test_tsv_that_can_be_read_two_ways_says_so(load):
    with pytest.warns(UserWarning, match="lines 2 to 3 are read as one row"):
        assert load('prompt\tcompletion\ngo\t"f:\n\treturn"\n') == [
            {"prompt": "go", "completion": "f:\n\treturn"}
        ]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("x", "no field 'completion'"),
        ("x,y,z", "has 3 cells, but the header has 2"),
        ('"x" y,z', "text follows a closing quote"),
    ],
)
def test_a_bad_row_is_named_by_its_line_and_can_be_skipped(load, sift, bad, message):
    text = f'prompt,completion\n"two\nlines",c\n{bad}\nd,e\n'
    with pytest.raises(jl.DataError, match=f"data, line 4: .*{message}"):
        load(text)
    good, errors = sift(text)
    assert ([line for line, _ in good], len(errors)) == ([2, 5], 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('prompt,completion\na,"b\nc,d\n', "line 2: a quote is never closed"),
        (
            'prompt,completion\na,"b\nc,"d"\n',
            r"line 2: text follows a closing quote \(the row runs to line 3",
        ),
        ("prompt,completion,prompt\na,b,c\n", "line 1: columns 1 and 3 are both named 'prompt'"),
    ],
)
def test_damage_with_no_sure_way_on_is_never_skipped(sift, text, message):
    with pytest.raises(jl.DataError, match=message):
        sift(text)
