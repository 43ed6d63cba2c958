"""Fields as people save them, and the places by which records are named."""

import copy
import datetime
import decimal
import json
import pickle

import numpy as np
import pyarrow as pa
import pytest

import jaxloader as jl
from jaxloader.records import RecordLocation, field, iter_records, text_field

PLACE = RecordLocation("data.jsonl", 17, 16)


@pytest.mark.parametrize(
    ("record", "value"),
    [
        ({" OUTPUT ": "a"}, "a"),
        ({"response": "b", "Output": "a"}, "a"),
        ({"Output": "b", "output": "a"}, "a"),
        ({"output": None, "Response": "b"}, "b"),
        ({"output": float("nan"), "response": "b"}, "b"),
        ({"output": float("nan")}, None),
        ({"output": "", "response": "b"}, ""),
        ({"outputs": "a", 3: "b"}, None),
    ],
)
def test_a_field_is_the_first_name_that_has_a_value(record, value):
    assert field(record, "output", "response") == value
    assert text_field(record, PLACE, "output", "response", required=False) == (value or "")


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0, "0"),
        (2.5, "2.5"),
        (False, "false"),
        (np.True_, "true"),
        (np.int64(7), "7"),
        (np.float32(0.1), "0.1"),
        (np.str_("a"), "a"),
        (decimal.Decimal("1.50"), "1.50"),
        (datetime.date(2024, 1, 5), "2024-01-05"),
        ("é".encode(), "é"),
        (None, ""),
        (float("nan"), ""),
    ],
)
def test_a_value_is_the_text_that_it_was_meant_as(value, text):
    found = text_field({"input": value}, PLACE, "input", required=False)
    assert (found, type(found)) == (text, str)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"Output": None}, "the field 'Output' is null"),
        ({"output": float("nan")}, "the field 'output' is null"),
        ({"answer\x1b[2J": "a"}, r"no field 'output' or 'response'; its fields are 'answer\\x1b"),
        ({"output": ["a"]}, "the field 'output' must be text, not a list"),
        ({"response": {"a": 1}}, "the field 'response' must be text, not an object"),
        ({"output": "a\ud800"}, "half of a character"),
        ({"output": b"\xff"}, "the byte 0xFF"),
        ({"output": 10**5000}, "more digits than the limit"),
        ("output", "must be a mapping of fields, not the text 'output'"),
    ],
)
def test_a_bad_field_is_named_with_file_and_line(record, message):
    with pytest.raises(jl.DataError, match=f"^data.jsonl, line 17: .*{message}"):
        text_field(record, PLACE, "output", "response")


def test_loaded_records_keep_their_lines_as_the_list_is_worked_on(load):
    records = load('{"n": 1.10}\n\n{"n": 3}\n{"n": 4}\n')
    assert json.dumps(records) == '[{"n": 1.1}, {"n": 3}, {"n": 4}]'

    def lines(records):
        return [(place.number, place.line) for _, place in iter_records(records)]

    for same in (records.copy(), copy.deepcopy(records), pickle.loads(pickle.dumps(records))):
        assert lines(same) == [(0, 1), (1, 3), (2, 4)]
        assert text_field(same[0], PLACE, "n") == "1.10"
    assert lines(records[:0:-1]) == [(0, 4), (1, 3)]
    assert lines(records[:1] + load('\n{"n": 2}', "more")) == [(0, 1), (1, 2)]
    records.reverse()
    records[1] = {"n": 9}
    assert lines(records) == [(0, 4), (1, None), (2, 1)]


def test_records_may_come_from_any_iterable_or_table(needs):
    class Indexed:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return rows[index % 2]

    rows = [{"a": "x"}, {"a": None}]
    for records in (rows, iter(rows), Indexed(), needs("pandas").DataFrame(rows), pa.Table.from_pylist(rows)):
        assert [(record, str(place)) for record, place in iter_records(records)] == [
            (rows[0], "record 0"),
            (rows[1], "record 1"),
        ]
    for wrong in (rows[0], 7, None):
        with pytest.raises(TypeError, match="a path or an iterable of records"):
            iter_records(wrong)
