"""What a table writer saved reads back as what it was given."""

import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxloader as jl
from jaxloader.records import iter_records, parse_nested

TEXTS = st.text("ab ,;|:'\"\\\n\r\t[]{}()é😀", min_size=1, max_size=8).filter(str.strip) | st.sampled_from(
    ["None", "nan", "array([1 2])", "...", "[1]", "dtype=object)"]
)
ARGUMENTS = st.fixed_dictionaries(
    {"a": TEXTS}, optional={"b": st.integers(-5, 10**6), "c": st.lists(TEXTS, max_size=2)}
)
CALLS = st.fixed_dictionaries(
    {"function": st.fixed_dictionaries({"name": st.just("f"), "arguments": ARGUMENTS})}
)
QUESTIONS = st.fixed_dictionaries({"role": st.just("user"), "content": TEXTS})
ANSWERS = st.fixed_dictionaries(
    {"role": st.just("assistant"), "content": TEXTS},
    optional={"tool_calls": st.lists(CALLS, min_size=1, max_size=2)},
)
CHATS = st.lists(
    st.fixed_dictionaries({"messages": st.tuples(QUESTIONS, ANSWERS).map(list)}, optional={"system": TEXTS}),
    min_size=1,
    max_size=3,
)
PADDED = [
    {"calls": [{"name": "f", "arguments": {"a": "x"}}]},
    {"calls": [{"name": "g", "arguments": {"b": "y"}}]},
]


def every_format(chats, folder, pandas):
    """The chats as each writer saves or holds them."""
    rows = [{"system": None} | chat for chat in chats]
    table = pa.Table.from_pylist(rows)
    as_json = [row | {"messages": json.dumps(row["messages"])} for row in rows]

    def write_csv(path, rows):
        with open(path, "w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, ["system", "messages"])
            writer.writeheader()
            writer.writerows(rows)

    writers = {
        "a.jsonl": lambda path: path.write_text("\n".join(map(json.dumps, chats))),
        "a.json": lambda path: path.write_text(json.dumps(chats, indent=1)),
        "structs.parquet": lambda path: pq.write_table(table, path),
        "strings.parquet": lambda path: pq.write_table(pa.Table.from_pylist(as_json), path),
        "strings.csv": lambda path: write_csv(path, as_json),
        "python.csv": lambda path: write_csv(path, rows),
        "numpy.csv": lambda path: table.to_pandas().to_csv(path, lineterminator="\r\n"),
        "pandas.json": lambda path: pandas.DataFrame(chats).to_json(path),
        "pandas.parquet": lambda path: pandas.DataFrame(chats).to_parquet(path),
    }
    for name, write in writers.items():
        write(folder / name)
        yield name, folder / name
    yield "Arrow", table
    yield "a frame from Arrow", table.to_pandas()
    yield "its dicts", table.to_pandas().to_dict("records")
    yield "dicts with NaN", pandas.DataFrame(chats).to_dict("records")


@pytest.mark.slow
@settings(max_examples=25)
@given(CHATS)
def test_nested_values_come_back_from_every_writer(tmp_path, needs, chats):
    for name, records in every_format(chats, tmp_path, needs("pandas")):
        found = [parse_nested(record["messages"]) for record, _ in iter_records(records)]
        assert found == [chat["messages"] for chat in chats], name


@pytest.mark.slow
@settings(max_examples=6)
@given(CHATS)
def test_the_same_chats_give_the_same_rows_from_every_format(tmp_path, needs, chats):
    template = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for c in m.tool_calls or [] %}"
        "{{ c.function.name }}{{ c.function.arguments | tojson(sort_keys=True) }}{% endfor %}<end>{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{% endif %}"
    )

    def rows(records):
        dataset = jl.ChatDataset(records, jl.load_tokenizer("bytes"), 1024, template=template)
        return [(row.inputs.tolist(), row.labels.tolist()) for row in dataset]

    expected = rows(chats)
    for name, records in every_format(chats, tmp_path, needs("pandas")):
        assert rows(records) == expected, name


@pytest.mark.slow
def test_hugging_face_datasets_lose_their_padding(needs):
    dataset = needs("datasets").Dataset.from_list(PADDED)
    assert dataset[0]["calls"][0]["arguments"] == {"a": "x", "b": None}
    for records in (dataset, dataset.to_iterable_dataset(), dataset.with_format("numpy")):
        assert [record for record, _ in iter_records(records)] == PADDED


@pytest.mark.slow
def test_a_null_in_a_column_of_the_json_type_was_meant(needs, tmp_path):
    datasets = needs("datasets")
    records = [{"tools": [{"default": None}, {"b": 1}], "said": "7"}, {"tools": [], "said": ["a"]}]
    features = datasets.Features({"tools": datasets.List(datasets.Json()), "said": datasets.Json()})
    dataset = datasets.Dataset.from_list(records, features)
    dataset.to_parquet(tmp_path / "a.parquet")
    assert (
        [record for record, _ in iter_records(dataset)]
        == jl.load_records(tmp_path / "a.parquet")
        == list(dataset)
    )
    assert jl.load_records(tmp_path / "a.parquet")[0]["tools"] == records[0]["tools"]


def test_a_null_in_json_or_in_plain_records_is_kept(load, needs):
    records = [{"call": {"a": None}}]
    assert load(json.dumps(records)) == records
    assert [record for record, _ in iter_records(needs("pandas").DataFrame(records))] == records


@pytest.mark.parametrize(
    "arguments",
    [
        [{"heat": 1.0}, {"heat": 2.0}],
        [{"point": [1.0, 2.0]}, {"count": 3}],
        [{"heat": 1.0, "count": 3}, {"heat": 2.0}],
        [{"heat": 1.0}, {"heat": 2.5}, {"count": 3}],
        [{"inner": {"count": 3}}, {"name": "x"}],
    ],
    ids=str,
)
def test_a_frame_from_arrow_keeps_floats_and_integers_apart(needs, arguments):
    needs("pandas")
    records = [{"calls": [{"arguments": each}]} for each in arguments]
    frame = pa.Table.from_pylist(records).to_pandas()
    assert json.dumps([record for record, _ in iter_records(frame)]) == json.dumps(records)


def test_a_cell_without_padding_keeps_its_floats():
    cell = np.array([{"role": "assistant", "arguments": {"heat": 1.0}}, {"role": "user", "arguments": None}])
    for saved in (cell, str(cell)):
        assert json.dumps(parse_nested(saved)[0]["arguments"]) == '{"heat": 1.0}'


def test_only_a_message_keeps_its_null_text():
    records = [
        {"turns": [{"from": "gpt", "value": None, "arguments": {"from": "Oslo"}}]},
        {"turns": [{"from": "gpt", "value": "a", "arguments": {"from": "km", "value": "3"}}]},
    ]
    assert [record for record, _ in iter_records(pa.Table.from_pylist(records))] == records


def test_a_map_is_read_as_a_dict(tmp_path):
    records = [{"calls": [{"arguments": {"a": "x", "b": None}}, {"arguments": {}}]}]
    schema = pa.schema({"calls": pa.list_(pa.struct({"arguments": pa.map_(pa.string(), pa.string())}))})
    pq.write_table(pa.Table.from_pylist(records, schema), tmp_path / "a.parquet")
    assert jl.load_records(tmp_path / "a.parquet") == records


@pytest.mark.parametrize(
    "value",
    [[5, -100, 70000] * 30, [[1, 2], [3, 4]], ["a", "b c", "it's"], [True, False], [0.5, -1e-7], []],
    ids=lambda value: str(value)[:20],
)
def test_a_printed_array_is_its_list(value):
    array = np.array(value)
    for saved in (str(array), str(list(array)), str(value), json.dumps(value).encode(), array):
        assert parse_nested(saved) == value
    assert parse_nested(str({"a": array})) == {"a": value}


@pytest.mark.parametrize(
    "text",
    [
        "[INST] hi",
        "[a, b]",
        "[1] and more",
        "[1][2]",
        "[1-2]",
        "{{ name }}",
        "{1, 2}",
        "[__import__('os')]",
        "[" * 10**5,
        "[(1, 2)]",
        "7",
        "",
    ],
    ids=lambda text: text[:20],
)
def test_text_that_is_no_list_stays_text(text):
    assert parse_nested(text, "here") == text


def test_an_array_that_numpy_shortened_is_refused():
    printed = str(np.arange(2000))
    assert parse_nested(printed) == printed
    with pytest.raises(jl.DataError, match=r"^here is a list that NumPy printed with '\.\.\.'"):
        parse_nested(printed, "here")
