"""Many records at a time: runs that are parsed apart give what reading one by one gives."""

import io
import json
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxloader as jl
from jaxloader.records import iter_records, known_locations, read_batches, read_content
from jaxloader.records.jsonl_reader import json_batches

pytestmark = pytest.mark.filterwarnings("error")

GOOD = [
    '{"text": "a", "n": 1}',
    '{"Text": "é}\\n{", "n": [0.10, {"m": 2e3}]}',
    '{"text": "\\ud83d\\ude00", "n": -Infinity}',
    '{\n "text": "b",\n "n": [\n{}\n]\n}',
    '{"text": "c", "text": "c"}',
]
BAD = ['{"text": "a", "text": "b"}', '{"text": "\\ud83d"}', '{"text": oops}', "7"]


def tables(data, size, fields=None):
    """Parsed from the last to the first, and from pickles, as other processes might."""
    runs = [
        pickle.dumps(run) for run in read_batches(read_content(io.BytesIO(data), "data"), fields, size=size)
    ]
    return [pickle.loads(run).read() for run in reversed(runs)][::-1]


def parquet(records):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), file, row_group_size=700)
    return file.getvalue()


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from([*GOOD[:3] * 3, *GOOD, *BAD, ""]), max_size=8),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([1, 40, 1000]),
)
def test_json_lines_give_the_same_records_and_lines_wherever_they_are_cut(parts, newline, size):
    parts, expected, line = [GOOD[0], *parts], [], 1
    for part in parts:
        if part:
            expected.append((line, json.loads(part) if part in GOOD else f"data, line {line}"))
        line += part.count("\n") + 1
    found = [
        (line, record if type(record) is dict else str(record).partition(":")[0])
        for table in tables("\n".join(parts).replace("\n", newline).encode(), size)
        for line, record in zip(table.lines, table.records, strict=True)
    ]
    assert found == expected


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_run_is_about_as_large_as_asked(kind):
    records = [{"id": number, "text": f"{number:0100}"} for number in range(2000)]
    found = tables(
        parquet(records) if kind == "parquet" else "\n".join(map(json.dumps, records)).encode(), 10_000
    )
    assert [record for table in found for record in table.records] == records
    assert 50 < max(len(table.records) for table in found) < 200


def test_a_table_gives_a_field_as_text_and_the_errors_in_their_places():
    lines = ['{"text": "a", "n": 0.5}', '{"TEXT": 3.10}', '{"id": 1}', '{"text": null}']
    for extra in ([], ["oops"]):
        [table] = tables("\n".join(lines + extra).encode(), 1000, ["text", "n"])
        texts = table.texts("text")
        assert texts[:2] == ["a", "3.10"]
        assert str(texts[2]).startswith("data, line 3: the record has no field 'text'; its fields are 'id'")
        assert all(isinstance(error, jl.DataError) for error in texts[2:]) and len(texts) == 4 + len(extra)
        assert table.records[0]["n"] == 0.5


def test_of_parquet_only_the_wanted_columns_are_read_unless_one_is_missing():
    data = parquet([{"id": 1, "Text": "a", "html": "<p>a</p>"}])
    [table] = tables(data, 1000, ["text"])
    assert (table.records, table.texts("text"), list(table.entries)) == ([{"Text": "a"}], ["a"], [0])
    assert "its fields are 'id', 'Text', 'html'" in str(tables(data, 1000, ["body"])[0].texts("body")[0])


def test_a_table_ends_where_lines_stop_telling_records_apart():
    found = tables(b'[\n{"a": 0},\n{"a": 1}, {"a": 2}, {"a": 3},\n{"a": 4}]', 1 << 20)
    assert [(table.lines, table.entries) for table in found] == [
        ((2, 3), None),
        ((3, 3), (2, 3)),
        ((4,), None),
    ]


def test_a_later_part_of_json_lines_is_never_taken_for_a_wrapper():
    [batch] = json_batches(iter([b'{"data": [{"a": 1}]}\n']), "data", (), 1000, first_line=7)
    assert (batch.read().records, list(batch.read().lines)) == ([{"data": [{"a": 1}]}], [7])


def test_filtered_records_keep_their_locations_only_while_those_are_known(load):
    records = load('{"n": 1}\n{"n": 2}\n', "web.jsonl")
    filtered = [{"n": 0}, *(record for record in records if record["n"] == 2)]
    with known_locations(records):
        found = iter_records(iter(filtered))
    assert [(place.number, place.origin) for _, place in found] == [(0, None), (1, "web.jsonl:2")]
    assert [place.origin for _, place in iter_records(filtered)] == [None, None]
