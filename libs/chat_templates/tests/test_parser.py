"""Every case is parsed whole, a character at a time, and split in two at each place."""

import json

import hypothesis.strategies as st
import pytest
from hypothesis import given

from chat_models import called, said
from replies import as_json, collect, xml
from samebits_chat_templates import (
    CallStart,
    OutputParser,
    ReasoningDelta,
    Syntax,
    TextDelta,
    Tool,
    from_openai_chat,
)

PROPERTIES = {
    "text": {"type": "string"},
    "path": {"type": "string"},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "flag": {"type": "boolean"},
    "items": {"type": "array"},
    "options": {"$ref": "#/$defs/Options"},
    "day": {"type": ["string", "null"]},
    "maybe": {"anyOf": [{"$ref": "#/$defs/Name"}, {"type": "null"}]},
    "id": {"oneOf": [{"type": "string"}, {"type": "integer"}]},
    "level": {"enum": ["1", "2"]},
    "cycle": {"$ref": "#/properties/cycle"},
}
SCHEMA = {"properties": PROPERTIES, "$defs": {"Options": {"type": "object"}, "Name": {"type": "string"}}}
TOOLS = [Tool("edit", parameters=SCHEMA)]
LONG = "a line of the file\n" * 30


def parser_for(calls="xml", **options):
    return OutputParser(Syntax("<think>", "</think>", calls), TOOLS, **options)


def parse(text, **options):
    whole = collect(parser_for(**options), [text])
    for pieces in [list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        assert collect(parser_for(**options), pieces) == whole, pieces
    return whole


both_formats = pytest.mark.parametrize(("calls", "call"), [("xml", xml), ("json", as_json)])


@both_formats
def test_reasoning_text_and_parallel_calls(calls, call):
    reply = f"Plan.\n\nMore.\n</think>\n\nOn it.\n\n{call(path='a')}\n{call('other')}\n"
    expected = [("reasoning", "Plan.\n\nMore."), ("text", "On it."), ("edit", {"path": "a"}), ("other", {})]
    assert parse(reply, calls=calls, in_reasoning=True) == expected
    assert parse(f"\n<think>\n{reply}", calls=calls) == expected


@pytest.mark.parametrize(
    ("reply", "options", "expected"),
    [
        ("  Plain text. \n", {}, [("text", "  Plain text. \n")]),
        ("<think>\n\n</think>\n\n    indented", {}, [("text", "    indented")]),
        ("<think>Twice.</think>So.", {"in_reasoning": True}, [("reasoning", "Twice."), ("text", "So.")]),
        ("Cut sho", {"in_reasoning": True}, [("reasoning", "Cut sho")]),
        ("Cut </thi", {"in_reasoning": True}, [("reasoning", "Cut </thi")]),
        ("Use <think> and </think>.", {}, [("text", "Use <think> and </think>.")]),
        ("<thin", {}, [("text", "<thin")]),
        (" then", {"in_reasoning": True, "continues": True}, [("reasoning", " then")]),
        ("<think>", {"continues": True}, [("text", "<think>")]),
        (f"Before.\n{xml()}\nAfter.", {}, [("text", "Before."), ("edit", {}), ("text", "\nAfter.")]),
        (f"{xml(path='a')}\nAfter.", {}, [("edit", {"path": "a"}), ("text", "After.")]),
        ("", {}, []),
    ],
)
def test_reasoning_and_text(reply, options, expected):
    assert parse(reply, **options) == expected


@both_formats
@pytest.mark.parametrize("value", ["a", "</think>", "<think>a</think>"])
def test_a_call_inside_reasoning_that_is_never_closed_is_a_call(value, calls, call):
    parts = parse(f"Plan.\n{call(text=value)}\n{call(path='b')}", calls=calls, in_reasoning=True)
    assert parts == [("reasoning", "Plan."), ("edit", {"text": value}), ("edit", {"path": "b"})]


@both_formats
@pytest.mark.parametrize("length", [None, -20, 11])
def test_a_call_inside_reasoning_that_is_closed_is_reasoning(length, calls, call):
    thought = f"I could say {call(text='a long enough value')[:length]} but no."
    assert parse(f"{thought}</think>No.", calls=calls, in_reasoning=True) == [("reasoning", thought), ("text", "No.")]
    assert parse(f"{thought}</think>{call()}", calls=calls, in_reasoning=True) == [("reasoning", thought), ("edit", {})]


@both_formats
@pytest.mark.parametrize(
    "value",
    [
        "    indented\n",
        "\n\nblank lines\n\n",
        "",
        " ",
        '\r\n\ttabs \\ "quotes" \\n \x00 é🙂\r',
        "123",
        "true",
        '{"a": 1}',
        "a <b> </c> <",
        "</parameter>",
        "a </parameter> b\n</parameter>\nc",
        "<parameter=path>",
        "a</parameter><parameter=path>b",
        "</function>",
        "</tool_call> and <tool_call>",
        "</function>\n</tool_call>\nmore",
        "</parameter>\n</function>\n</tool_call>",
        f"An example:\n{xml(text='a', path='b')}\nand another:\n{xml(count=1)}\n",
        f"{as_json(a=1)}\n{as_json(b=2)}",
    ],
)
def test_a_string_comes_back_exactly(value, calls, call):
    assert parse(call(text=value, path="p"), calls=calls) == [("edit", {"text": value, "path": "p"})]
    assert parse(call(text=value) + call(), calls=calls) == [("edit", {"text": value}), ("edit", {})]


@pytest.mark.parametrize(
    "ending",
    [
        "\n</function>\n</tool_call>",
        "\n</function>",
        "\n</tool_call>",
        "\n</parameter>\n</tool_call>",
        "\n</parameter>\n</function>",
        "\n</parameter>\n</func",
        "\n</parameter>\n<parameter=cou",
        "</parameter>",
        "\n",
        "",
    ],
)
@pytest.mark.parametrize(("key", "written", "value"), [("text", "a b", "a b"), ("count", "7", 7)])
def test_closing_tags_may_be_missing(ending, key, written, value):
    assert parse(f"<tool_call>\n<function=edit>\n<parameter={key}>\n{written}{ending}") == [("edit", {key: value})]


def test_an_unclosed_parameter_does_not_swallow_what_follows():
    unclosed = xml(text="a").replace("</parameter>\n", "")
    assert parse(f"{unclosed}\n{xml(path='b')}") == [("edit", {"text": "a"}), ("edit", {"path": "b"})]
    assert parse(f"{unclosed}\nDone.") == [("edit", {"text": "a"}), ("text", "Done.")]


def test_a_call_on_one_line():
    call = (
        "<tool_call><function=edit><parameter=text>a</parameter><parameter=count>1</parameter></function></tool_call>"
    )
    assert parse(call) == [("edit", {"text": "a", "count": 1})]


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("day", "2031-04-09", "2031-04-09"),
        ("day", "2031", "2031"),
        ("day", "true", "true"),
        ("day", "null", None),
        ("day", "None", None),
        ("maybe", "1e5", "1e5"),
        ("maybe", "null", None),
        ("maybe", '"quoted"', '"quoted"'),
        ("id", "42", 42),
        ("id", "007", "007"),
        ("id", "1.10", "1.10"),
        ("level", "1", "1"),
        ("text", "null", "null"),
        ("count", " -3 ", -3),
        ("count", "0x1F", "0x1F"),
        ("count", "None", None),
        ("ratio", "2.5", 2.5),
        ("ratio", "NaN", "NaN"),
        ("ratio", "1e999", "1e999"),
        ("flag", "True", True),
        ("flag", "false", False),
        ("items", '[1, "</parameter>"]', [1, "</parameter>"]),
        ("items", "['a', True]", ["a", True]),
        ("items", "[1, 2", "[1, 2"),
        ("items", '["\\ud83d"]', ["\ufffd"]),
        ("options", '{"a": "two\nlines"}', {"a": "two\nlines"}),
        ("cycle", "1", 1),
        ("undeclared", "[1]", [1]),
        ("undeclared", "2031-04-09", "2031-04-09"),
    ],
)
def test_values_are_typed_by_the_schema(key, written, value):
    [(_, arguments)] = parse(xml(**{key: written}))
    assert repr(arguments) == repr({key: value})


@both_formats
@pytest.mark.parametrize("key", ["text", "day", "id", "undeclared"])
def test_a_long_string_streams(key, calls, call):
    parser, reply = parser_for(calls), call(**{key: LONG + "END"})
    deltas = [delta for letter in reply[: reply.index("END")] for delta in parser.push(letter)]
    assert deltas[0] == CallStart(0, "edit")
    assert "".join(delta.text for delta in deltas[1:]).count("a line of the file") == 30


def test_reasoning_and_text_stream():
    parser = parser_for(in_reasoning=True)
    assert parser.push("I may use <tool_call> or") == [ReasoningDelta("I may use <tool_call> or")]
    assert parser.push("</think>\n\nYes <") == [TextDelta("Yes")]


@pytest.mark.parametrize(
    ("calls", "reply"),
    [
        ("xml", "Wrap it in <tool_call> and </tool_call>."),
        ("xml", "<tool_call>\n<function=>\n</function>\n</tool_call>"),
        ("xml", "<tool_call>\n<function=edit>\nI changed my mind."),
        ("xml", "<tool_call>\n<function=ed"),
        ("json", '<tool_call>{"name": "edit", "arguments": {"a": oops}}</tool_call>'),
        ("json", '<tool_call>{"name": 3, "arguments": {}}</tool_call>'),
        ("json", '<tool_call>{"name": "edit", "arguments": [1]}</tool_call>'),
        ("json", '<tool_call>{"arguments": {}}</tool_call>'),
        ("json", '<tool_call>{"name": "edit", "arguments": {"text": "cut sh'),
        ("json", '<tool_call>{"name": "edit", "arguments": {"a": ' + "[" * 100),
        (None, xml(a=1)),
    ],
)
def test_what_cannot_be_parsed_is_text(calls, reply):
    assert parse(reply, calls=calls) == [("text", reply)]


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('{"arguments": {"a": [1, {"b": null}]}, "name": "edit"}', {"a": [1, {"b": None}]}),
        ('{"name": "edit", "parameters": {"a": True,},}', {"a": True}),
        ('{"name": "edit", "arguments": "{\\"a\\": 1}"}', {"a": 1}),
        ('{"name": "edit"}', {}),
        ('{"name": "edit", "arguments": {"a": "two\nlines \\d \\u00e9"}}', {"a": "two\nlines \\d é"}),
    ],
)
@pytest.mark.parametrize("ending", ["\n</tool_call>", ""])
def test_json_calls_tolerate_common_model_mistakes(body, arguments, ending):
    assert parse(f"<tool_call>\n{body}{ending}", calls="json") == [("edit", arguments)]


def test_the_arguments_of_a_call_that_breaks_off_still_join_to_an_object():
    parser = parser_for("json")
    start, *pieces = parser.push(as_json(text=LONG).partition('"}}')[0]) + parser.finish()
    assert (start, json.loads("".join(piece.text for piece in pieces))) == (CallStart(0, "edit"), {"text": LONG})
    assert [piece.cut_short for piece in pieces] == [False, True]


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=edit>", "</function>", "</parameter>"),
    *("<parameter=text>", "<parameter=day>", "<parameter=items>", "<tool_call>\n<function=edit>\n<parameter=id>\n"),
    *("\n<parameter=path>\n", "\n</parameter>\n", "</param", "\n<text>\n", "\n```\n", "`", "<parameter>", '{"name"'),
    *('<tool_call>{"name": "edit", "arguments": {"text": "', '"a": ', '"}}', "null", "x" * 70, *'<>\n \\"{}[],1u'),
]


@pytest.mark.parametrize("calls", ["xml", "json"])
@given(text=st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join), in_reasoning=st.booleans(), data=st.data())
def test_any_text_parses_and_any_split_gives_the_same_result(calls, text, in_reasoning, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    ending = {"cut_short": data.draw(st.booleans())}
    splits = [text], list(text), pieces
    results = [collect(parser_for(calls, in_reasoning=in_reasoning), split, **ending) for split in splits]
    assert results[0] == results[1] == results[2]


JSON_VALUES = st.recursive(st.none() | st.booleans() | st.integers() | st.text(), st.lists, max_leaves=5)
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "text": st.text(),
        "count": st.integers(),
        "ratio": st.floats(allow_nan=False, allow_infinity=False),
        "flag": st.booleans(),
        "items": st.lists(JSON_VALUES, max_size=3),
        "options": st.dictionaries(st.text(), JSON_VALUES, max_size=3),
        "day": st.none() | st.dates().map(str),
    },
)


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_8", "qwen3", "qwen2_5"])
@given(arguments=ARGUMENTS)
def test_what_a_template_writes_is_parsed_back(name, arguments, published):
    template = published(name)
    request = {"messages": [said("user", "Go.")], "tools": [tool.definition for tool in TOOLS]}
    reply = said("assistant", "On it.", reasoning_content="Plan.", tool_calls=[called("a", "edit", **arguments)])
    chat, answered = from_openai_chat(request), from_openai_chat(request | {"messages": [*request["messages"], reply]})
    prompt = template.render(chat)
    written = template.render(answered).text.removeprefix(prompt.text).rpartition("<|im_end|>")[0]
    reasoning = [] if name == "qwen2_5" else [("reasoning", "Plan.")]
    assert collect(template.parser(chat, prompt), written) == [*reasoning, ("text", "On it."), ("edit", arguments)]


@pytest.mark.parametrize(
    "name",
    [
        *("qwen2_5", "qwen2_5_base", "qwen2_5_v2", "qwen3", "qwen3_v2", "qwen3_instruct_2507"),
        *("qwen3_instruct_2507_v2", "qwen3_thinking_2507", "qwen3_coder", "qwen3_coder_v2"),
    ],
)
def test_parallel_calls_of_qwen2_5_and_qwen3_are_parsed_back(name, published):
    template = published(name)
    request = {"messages": [said("user", "Go.")], "tools": [tool.definition for tool in TOOLS]}
    first, second = {"text": 'a "é"\n</tool_call>', "count": 2}, {"items": [1, None], "flag": True}
    reply = said("assistant", "", tool_calls=[called("a", "edit", **first), called("b", "edit", **second)])
    chat, answered = from_openai_chat(request), from_openai_chat(request | {"messages": [*request["messages"], reply]})
    prompt, whole = template.render(chat), template.render(answered).text
    assert whole.startswith(prompt.text)
    written = whole.removeprefix(prompt.text).rpartition("<|im_end|>")[0]
    assert collect(template.parser(chat, prompt), written) == [("edit", first), ("edit", second)]
    assert template.tokenizer.added_tokens["<|im_end|>"] in template.stop_ids


@pytest.mark.parametrize("fields", [{"tools": []}, {"tool_choice": "none"}])
def test_calls_are_text_where_none_may_be_made(fields, qwen):
    chat = from_openai_chat({"messages": [said("user", "Go.")], "tools": [TOOLS[0].definition]} | fields)
    assert collect(qwen.parser(chat, qwen.render(chat)), ["</think>", xml()]) == [("text", xml())]


def test_a_reply_with_a_schema_is_either_calls_or_json(qwen):
    request = {"messages": [said("user", "Go.")], "tools": [TOOLS[0].definition]}
    chat = from_openai_chat(request | {"response_format": {"type": "json_object"}})
    prompt, data = qwen.render(chat), json.dumps({"example": xml().replace("\n", "")})
    assert collect(qwen.parser(chat, prompt), f"</think>\n\n{data}") == [("text", data)]
    assert collect(qwen.parser(chat, prompt), f"</think>\n\n{xml()}\n{xml()}") == [("edit", {}), ("edit", {})]
