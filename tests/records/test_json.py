"""JSON and JSON Lines, against Python's own reading."""

import io
import json
import re
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxloader as jl
from jaxloader.records import iter_records, json_scanner, limits, text_field
from tests.records.streaming import stream_records

pytestmark = pytest.mark.filterwarnings("error")

A, B = '{"text": "a"}', '{"text": "b"}'
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.slow
@given(
    st.lists(st.fixed_dictionaries({"text": st.text(max_size=30), "more": VALUES}), min_size=1, max_size=5),
    st.sampled_from(["{}", "[{}]", '{{"data": [{}]}}']),
    st.sampled_from([None, 1]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.booleans(),
    st.integers(1, 9),
)
def test_records_and_lines_do_not_depend_on_where_chunks_end(records, layout, indent, newline, escape, size):
    records = [{"text": "", "pad": [0] * 100}, *records]
    parts = [json.dumps(record, indent=indent, ensure_ascii=escape) for record in records]
    text = layout.format(("\n// note\n" if layout == "{}" else "\n,\n").join(parts)).replace("\n", newline)
    lines = [1 + sum(part.count("\n") + 2 for part in parts[:i]) for i in range(len(parts))]
    with mock.patch.multiple(json_scanner, BLOCK_BYTES=size, _MARGIN=20):
        found = list(stream_records(io.BytesIO(text.encode()), "data"))
    assert [record for record, _ in found] == records
    assert [(place.number, place.line) for _, place in found] == list(enumerate(lines))


@pytest.mark.parametrize(
    "text",
    [
        f"\n\n  {A}  \r\n \t\r\n{B}\r\n\r\n",
        f"{A}\r{B}",
        f"{A},\n{B},\n",
        f"{A}{B}",
        f"{A}, {B}",
        f"\ufeff{A}\n\ufeff{B}\n\x1a",
        f"\x1e{A}\n\x1e{B}\n",
        f"[{A}]\n[{B}]\n",
        f"[\n{A},\n{B},\n]",
        f"// exported today\n[{A}, // the first\n{B}]",
        f"```json\n[{A}, {B}]\n```\n",
        f'{{"Train": [{A}, {B}]}}',
        f'{{"my stories": [{A}, {B}]}}',
        f'{{"text": "a", "text": "a"}}\n{B}',
    ],
)
def test_json_as_people_join_and_type_it(load, text):
    assert load(text) == [{"text": "a"}, {"text": "b"}]


@pytest.mark.parametrize("text", ["[]", "[\n]\n", '{"data": []}'])
def test_an_empty_list_is_no_records(load, text):
    assert load(text) == []


@pytest.mark.parametrize("count", [2, 300], ids=["small", "streamed"])
@pytest.mark.parametrize("key", ["data", "stories"])
def test_what_stands_beside_a_wrapped_list_is_reported(load, count, key):
    records = [{"text": "a" * 10_000}] * count
    with pytest.warns(UserWarning, match=f"read from '{key}'. Other keys are ignored: 'info', 'version'"):
        assert load(json.dumps({"info": {"by": ["x"]}, key: records, "version": 2})) == records


@pytest.mark.slow
def test_a_wrapper_may_be_larger_than_a_record(load):
    records = [{"body": "a" * 1_000_000}] * 65
    assert load(json.dumps({"stories": records})) == records


@pytest.mark.parametrize(
    "records",
    [
        [{"messages": [{"role": "user", "content": "hi"}]}],
        [{"chosen": [{"content": "a"}], "rejected": [{"content": "b"}]}],
        [{"input_ids": [1, 2], "labels": [-100, 2]}],
        [{"text": "a", "data": [{"note": 1}]}],
        [{"data": [{"note": 1}]}, {"data": [{"note": 2}]}],
        [{"turns": [{"say": "a" * 3_000_000}]}, {"turns": []}],
    ],
)
def test_a_record_that_holds_lists_is_not_unwrapped(load, records):
    assert load("\n".join(map(json.dumps, records))) == records


@pytest.mark.parametrize("name", ["a.jsonl", "a.ndjson.gz"])
def test_the_only_line_of_json_lines_is_a_record_unless_it_is_a_plain_wrapper(load, name):
    record = {"body": "hello", "comments": [{"text": "first"}]}
    assert load(json.dumps(record) + "\n", name) == [record]
    assert load(json.dumps({"turns": [{"content": "hi"}]}), name) == [{"turns": [{"content": "hi"}]}]
    assert load(f'{{"data": [{A}, {B}]}}\n', name) == [{"text": "a"}, {"text": "b"}]


def test_an_object_of_columns_is_read_with_a_warning(load):
    with pytest.warns(UserWarning, match="read as 2 records"):
        assert load('{"text": ["a", "b"], "id": [1, 2]}') == [{"text": "a", "id": 1}, {"text": "b", "id": 2}]


@pytest.mark.parametrize(
    "spelling", ["42", "3.10", "1e3", "1.0", "-0.50", "1E400", "9" * 50, "0." + "3" * 30]
)
def test_a_number_used_as_text_keeps_its_spelling(load, spelling):
    [(record, place)] = iter_records(load(f'{{"output": {spelling}}}'))
    assert text_field(record, place, "output") == spelling
    [(line, _), _] = iter_records(load(f'{{"m": [{{"output": {spelling}}}]}}\n{A}'))
    assert text_field(line["m"][0], place, "output") == spelling
    assert record == {"output": json.loads(spelling)}


BAD = {
    '{"text": "cut': "not closed.* field 'text'",
    '{"text": "a", "id":': "not valid JSON",
    '{"text": "a" "id": 1}': "expecting ',' delimiter.* field 'text'",
    "{'text': 'a'}": "property name enclosed in double quotes",
    '{"text": "C:\\users"}': "escape.* field 'text'",
    '{"text": "a"} and more': "'? and more' follows|a comma must come",
    "oops": "not valid JSON",
    "17": "must be an object.* not a number",
    "null": "not null",
    '"words"': "not the text 'words'",
    "[1, 2]": "not a list",
    '{"text": "a", "text": "b"}': "the field 'text' is given twice",
    '{"m": [{"a": 1}, {"a": 1, "a": 2}]}': re.escape("the field 'm'[1]['a'] is given twice"),
    '{"text": "\\ud83d!"}': r"the field 'text' holds \\ud83d, half of a character",
    '{"m": ["\\ude00"]}': re.escape("the field 'm'[0] holds"),
    '{"\\ud800": 1}': "half of a character",
    '{"id": ' + "9" * 5000 + "}": "more digits than the limit of 4,300",
    '{"id": 0.' + "9" * 5000 + "}": "more digits than the limit of 4,300",
    '{"m": ' + "[" * 100 + "]" * 100 + "}": "deeper than the limit of 100",
    '{"m": ' + "[" * 200_000 + "]" * 200_000 + "}": "deeper than the limit of 100",
    '{"m":' * 200_000: "deeper than the limit of 100",
}
each_bad = pytest.mark.parametrize("bad", BAD, ids=[f"{i} {bad[:20]}" for i, bad in enumerate(BAD)])


@each_bad
@pytest.mark.parametrize("line", [1, 2])
def test_a_bad_line_is_named_and_can_be_skipped(load, sift, bad, line):
    lines = [A, B, B]
    lines.insert(line - 1, bad)
    text = "\n".join(lines)
    with pytest.raises(jl.DataError, match=rf"data, line {line}: .*({BAD[bad]})"):
        load(text)
    good, errors = sift(text)
    assert good == [(n, json.loads(lines[n - 1])) for n in range(1, 5) if n != line]
    assert len(errors) == 1


@each_bad
@pytest.mark.parametrize("layout", ["[{}\n]", '{{"data": [{}\n]}}'])
def test_a_bad_record_in_a_pretty_list_is_named_by_its_line(load, bad, layout):
    with pytest.raises(jl.DataError, match=rf"data, line 5: .*({BAD[bad]})"):
        load(layout.format(f'\n  {{\n    "text": "a"\n  }},\n  {bad}'))


def test_the_limits_themselves_are_allowed(load):
    deep = "[" * (limits.MAX_DEPTH - 1) + "]" * (limits.MAX_DEPTH - 1)
    text = f'{{"m": {deep}, "id": {"9" * limits.MAX_DIGITS}}}'
    assert load(text) == [json.loads(text)]


@pytest.mark.slow
def test_a_line_past_the_size_limit_can_be_skipped(sift):
    good, errors = sift(f'{A}\n{{"text": "{"a" * 65_000_000}"}}\n{B}')
    assert (good, len(errors)) == ([(1, {"text": "a"}), (3, {"text": "b"})], 1)


def test_on_one_line_a_record_is_named_by_its_number(load, sift):
    with pytest.raises(jl.DataError, match="data, line 1, record 2: "):
        load(f"[{A}, {B}, 7]")
    assert [record for _, record in sift(f"[{A}, 7, {B}]")[0]] == [{"text": "a"}, {"text": "b"}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"[{A},\n{B}", "line 2: the JSON is cut off"),
        (f"[{A},\n{B},\n", "cut off: the file ends after 2 records"),
        (f'[{A},\n{{"text": "b', "line 2: the JSON is cut off"),
        (f'{{"data": [{A},\n{B}]', "cut off"),
        (f'{{"data": [{A}, {B}', "cut off"),
        (f"[{A}\n{B}]", "line 2: .* a comma must come"),
        (f'{{\n  "m": oops [\n    {A}\n  ]\n}}\n', "line 1: .* on line 2"),
        (f'{{"train": [{A}],\n"test": [{B}]}}', "line 2: .* both 'train' and 'test'"),
        (f'{{"data": [{A}], "data": [{B}]}}', "both 'data' and 'data'"),
        ('{"text": {"0": "a", "0": "b"}}', "given twice"),
    ],
)
def test_damage_with_no_sure_way_on_is_never_skipped(sift, text, message):
    with pytest.raises(jl.DataError, match=message):
        sift(text)


def test_the_only_line_of_json_lines_is_not_taken_for_a_table_in_silence(load):
    with pytest.warns(UserWarning, match="layout of a pandas table, so it is read as 2 rows"):
        assert load('{"scores": {"0": 1, "1": 2}}\n', "a.jsonl") == [{"scores": 1}, {"scores": 2}]
