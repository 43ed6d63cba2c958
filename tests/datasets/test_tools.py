"""Tools and calls, in each form in which they are saved, and for templates that read each form."""

import json

import pytest

import jaxloader as jl
from tests.text_helpers import BYTES, END, assistant, learned_texts, text_of, told, user

F = {
    "name": "f",
    "description": "Does it.",
    "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}},
}
WRAPPED = {"type": "function", "function": F}


def template(call="c.function.name ~ c.function.arguments | tojson", tool="t | tojson"):
    return (
        f"{{% for t in tools or [] %}}{{{{ {tool} }}}};{{% endfor %}}"
        "{% for m in messages %}{{ m.role }}: {{ m.content }}"
        f"{{% for c in m.tool_calls %}}{{{{ {call} }}}}{{% endfor %}}{{{{ eos_token }}}}{{% endfor %}}"
    )


def build(source, *messages, **fields):
    data, warning = told(
        jl.ChatDataset, [{"messages": [user("q"), *messages], **fields}], BYTES, 500, template=source
    )
    return data[0], warning


def calling(arguments, name="f"):
    return assistant(
        None, tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}]
    )


@pytest.mark.parametrize(
    "message",
    [
        calling({"a": 1}),
        calling('{"a": 1}'),
        assistant(None, tool_calls=[{"name": "f", "arguments": {"a": 1}}]),
        assistant(None, tool_calls=[{"name": "f", "parameters": {"a": 1}}]),
        assistant(None, tool_calls=json.dumps(calling({"a": 1})["tool_calls"])),
        assistant(None, tool_calls=[json.dumps({"name": "f", "arguments": {"a": 1}})]),
        assistant(None, function_call={"name": "f", "arguments": '{"a": 1}'}),
        {"from": "function_call", "value": '{"name": "f", "arguments": {"a": 1}}'},
        {"role": "tool_call", "content": '{"name": "f", "arguments": {"a": 1}}'},
        json.dumps(calling({"a": 1})),
    ],
)
@pytest.mark.parametrize(
    "call",
    [
        "c.function.name ~ c.function.arguments | tojson",
        "c.function.name + c.function.arguments",
        "c.name ~ c.arguments | tojson",
    ],
)
def test_a_call_is_encoded_once_whatever_its_form_and_the_templates(message, call):
    row, warning = build(template(call), message)
    assert learned_texts(row, BYTES) == ['f{"a": 1}' + END] and not warning


@pytest.mark.parametrize("key", ["parameters", "args"])
def test_arguments_under_another_name_are_written_once(key):
    message = assistant(None, tool_calls=[{"name": "f", key: {"a": 1}}])
    for call, written in [("c | tojson", key), ("c.function | tojson", "arguments")]:
        row = build(template(call), message)[0]
        assert learned_texts(row, BYTES) == [json.dumps({"name": "f", written: {"a": 1}}) + END]
    assert 'f{"a": 1}' in text_of(build(template(f"c.name ~ c.{key} | tojson"), message)[0])


def test_a_flag_on_a_call_that_joins_another_turn_is_told():
    call = {"role": "tool_call", "content": '{"name": "f", "arguments": {}}', "loss": False}
    assert "The flag 'loss'" in build(template(), assistant("a"), call)[1]
    assert not build(template(), assistant("a", loss=False), call, user("q"), assistant("b"))[1]


def test_arguments_keep_their_spelling_where_the_template_takes_text():
    either = "c.function.name ~ (ARGS if ARGS is string else ARGS | tojson)".replace(
        "ARGS", "c.function.arguments"
    )
    assert learned_texts(build(template(either), calling('{"a":1.50}'))[0], BYTES) == ['f{"a":1.50}' + END]


def test_calls_that_are_saved_as_messages_of_their_own_make_one_turn():
    calls = [{"role": "tool_call", "content": json.dumps({"name": name, "arguments": {}})} for name in "fg"]
    row, _ = build(
        template(), assistant("So "), *calls, {"role": "tool_response", "content": "R"}, assistant("A")
    )
    assert learned_texts(row, BYTES) == ["So f{}g{}" + END, "A" + END] and "tool: R" in text_of(row)


@pytest.mark.parametrize("tools", [[F], [WRAPPED], json.dumps([F]), [json.dumps(WRAPPED)]])
@pytest.mark.parametrize("tool", ["t.function.name ~ t.function.description", "t.name ~ t.description"])
def test_tools_are_given_the_form_that_the_template_reads(tools, tool):
    row, warning = build(template(tool=tool), assistant("a"), tools=tools)
    assert text_of(row).startswith("fDoes it.;user") and not warning


@pytest.mark.parametrize("tool", [F, WRAPPED])
def test_a_template_that_writes_tools_whole_gets_them_as_they_are(tool):
    for given in (tool, json.dumps(tool)):
        assert text_of(build(template(), assistant("a"), tools=[given])[0]).startswith(json.dumps(tool) + ";")


def test_nulls_that_a_table_added_are_taken_out_and_others_are_kept():
    def with_b(definition):
        return {
            **F,
            "parameters": {"type": "object", "properties": {"a": {"type": "integer"}, "b": definition}},
        }

    message = calling({"a": 1, "b": None})
    row, warning = build(template(), message, tools=[with_b(None)])
    assert "null" not in text_of(row) and learned_texts(row, BYTES) == ['f{"a": 1}' + END] and not warning
    row, warning = build(template(), message, tools=[with_b({"default": None})])
    assert text_of(row).count("null") == 2 and not warning
    row, warning = build(template(), message)
    assert '"b": null' in text_of(row) and "null arguments, which are kept" in warning


def test_a_template_that_writes_only_one_of_several_calls_is_told():
    message = assistant(None, tool_calls=[*calling({})["tool_calls"], *calling({}, "g")["tool_calls"]])
    assert (
        "leaves out the tool calls"
        in build(template().replace("m.tool_calls", "(m.tool_calls or [])[-1:]"), message)[1]
    )
