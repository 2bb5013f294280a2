"""Imperfect markup gives the call that was meant, or text. It never gives a wrong argument."""

import itertools
import json
import re

import pytest

from replies import as_json, collect, xml
from samebits_chat_templates import OutputParser, Syntax, Tool

STRING = {"type": "string"}
TOOLS = [
    Tool("f", parameters={"properties": {"a": STRING, "b": STRING, "body": STRING}}),
    Tool("all", parameters={"properties": dict.fromkeys("abc", STRING), "required": list("abc")}),
    Tool("exact", parameters={"properties": {"a": STRING}}, strict=True),
]
A, B = "<parameter=a>\nx\n</parameter>\n", "<parameter=b>\ny\n</parameter>\n"
ONE, BOTH = ("f", {"a": "x"}), ("f", {"a": "x", "b": "y"})
LONG = "A line of the file.\n" * 15
both_formats = pytest.mark.parametrize(("calls", "call"), [("xml", xml), ("json", as_json)])


def parse(text, calls="xml", cut_short=False, **options):
    """Whole, and a character at a time."""
    syntax = Syntax("<think>", "</think>", calls)
    whole, letters = (collect(OutputParser(syntax, TOOLS, **options), s, cut_short=cut_short) for s in ([text], text))
    assert whole == letters, text
    return whole


def around(body):
    return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"


def runnable(parts):
    return [part for part in parts if part[0] not in ("text", "reasoning", "unfinished", "malformed")]


@pytest.mark.parametrize(
    ("reply", "meant"),
    [
        (around(A + A), ONE),
        (around(A + B + A), BOTH),
        (around(f"<parameter=a>\nx\n{B}"), BOTH),
        (around("<parameter=a>\nx\n<parameter=b>\ny\n"), BOTH),
        (around(f"<parameter=a>\n{LONG}\n{B}"), ("f", {"a": LONG, "b": "y"})),
        (around(f"<parameter=a>\n{A}"), ONE),
        (around(f"{A}</parameter>\n{B}"), BOTH),
        (around("<parameter=a>\nx\n</parameter\n</parameter>\n"), ONE),
        (around(f"{A}</function>\n{B}"), BOTH),
        (around(f"{A}</function>\n</function_invocation>\n"), ONE),
        (around('<parameter name="a">\nx\n</parameter>\n<parameter name="b">y</parameter>\n'), BOTH),
        (around("<a>\nx\n</a>\n<b>\ny\n</b>\n"), BOTH),
        (around("<parameter=a> \nx\n  </parameter>\n"), ONE),
        (around('{"a": "x"}\n'), ONE),
        (around(A + B).replace("\n", "\r\n"), BOTH),
        (around("<parameter=a>x\n<parameter=b>y</parameter>\n"), BOTH),
        ('<tool_call>\n{"name": "f", "id": 1, "why": ["so"], "arguments": {"a": "x"}}\n</tool_call>', ONE),
        *(
            (around(A.replace("</parameter>", end)), ONE)
            for end in ("</parameter1>", "</param>", "</a>", "</parameter")
        ),
        (around(A.replace("</parameter>", "</parameter=a>") + B), BOTH),
        (around(A).replace("<function=f>", '<function name="f">'), ONE),
        (around(A).replace("<function=f>", "<function=f"), ONE),
        (f"<tool_call>\n{around(A)}\n</tool_call>", ONE),
        ('<tool_call>\n{"name": "f", "arguments": {"a": "x"}}\n</tool_call>', ONE),
        ('<tool_call>\n{"name": "f", "arguments": {"a": "x"}\n</tool_call>', ONE),
        ('<tool_call>\n{"name": "f", "arguments": {"a": "x"}}}\n</tool_call>', ONE),
        ('<tool_call>\n{"name": "f", "arguments": {"a": "x", "a": "x"}}\n</tool_call>', ONE),
        ("<tool_call>\n{'name': 'f', 'arguments': {'a': 'it\\'s \"x\"'}}\n</tool_call>", ("f", {"a": 'it\'s "x"'})),
        ('<tool_call>\n{name: "f", arguments: {a: "x", b: "y"}}\n</tool_call>', BOTH),
        ('<tool_call>\n{"name": "f", "a": "x", "b": "y"}\n</tool_call>', BOTH),
        ('<tool_call>\n{"type": "function", "name": "f", "args": {"a": "x"}}\n</tool_call>', ONE),
    ],
)
@pytest.mark.parametrize("calls", ["xml", "json"])
def test_what_has_one_reading_is_repaired(reply, meant, calls):
    assert parse(reply, calls) == [meant]
    assert parse(f"First.\n{reply}\n{xml('f', b='z')}", calls) == [("text", "First."), meant, ("f", {"b": "z"})]


@pytest.mark.parametrize(
    "reply",
    [
        around(A + A.replace("x", "z")),
        around(f"{A}and then\n{B}"),
        around(f"{A}That is all.\n"),
        around("<parameter=a>\nx</a>\n"),
        around("<parameter=a>\nx\n</arg_value>\n"),
        "<tool_call>\n<function=f>\n<parameter=a>\nx\n\nI will wait for the result.",
        "Calls start with <tool_call><function=f><parameter=a> and then the value.",
        '<tool_call>\n{"name": "f", "arguments": {"a": 1e999}}\n</tool_call>',
        around(f"{A}<parameter=>\ny\n</parameter>\n"),
        around(f"<parameter=a>\n{B}"),
        f"<tool_call>\n<function=f>\n<parameter=a>\nNo, again:\n{around(A)}",
        around(A + A.replace("x", f"An example:\n{around(B)}")),
        '<tool_call>\n{"name": "f", "arguments": {"a": "x", "a": "z"}}\n</tool_call>',
        '<tool_call>\n{"name": "f", "arguments": {"a": "x"}, "b": "y"}\n</tool_call>',
        '<tool_call>\n{"name": "f", "argumets": {"a": "x"}}\n</tool_call>',
        '<tool_call>\n{"name": "f", "arguments": {"a": "say "hi" now"}}\n</tool_call>',
    ],
)
def test_what_has_no_sure_reading_is_text(reply):
    assert parse(reply) == [("text", reply)]


@pytest.mark.parametrize(
    "reply",
    [
        around(A.replace("x", LONG) + A),
        around(A.replace("x", LONG) + "That is all.\n"),
        as_json("f", a=LONG, b=[1]).replace("[1]", "[oops]"),
        as_json("f", a=f'{LONG}say "hi"').replace('\\"', '"'),
    ],
)
def test_a_call_that_proves_malformed_while_it_streams_is_marked_and_none_of_its_text_is_lost(reply):
    parts = parse(reply)
    assert (parts[0][0], "".join(text for _, text in parts)) == ("malformed", reply)


@pytest.mark.parametrize(
    "value",
    [
        '<parameters>\n<parameter name="b">\n1\n</parameter>\n<parameter>\n2\n</parameter>\n</parameters>',
        "  </parameter>\n  <parameter>\n    <name>b</name>\n  </parameter>",
        '<parameter name="a" value="1"/>\n<param>\n</param>',
        "<html>\n<body>\n<a>\nlink\n</a>\n<b>\nbold\n</b>\n</body>",
        f"Write parameters so:\n{A}{B}and close them.",
        f"Like this:\n{B.rstrip()}",
        "Start with\n<parameter=other>\nand go on.",
        "Start with <function=NAME>, then <parameter=KEY>.",
        "<tool_call>\n<function=other>\n<parameter=b>\nleft open",
        "</parameter1>",
        "<type>int</type>\n</parameter>",
        '  </parameter>\n  <parameter name="b">\n x',
        "</function>\n</tool_call>",
        "if a < b:\n<",
        f"```xml\n{around(A)}\n```",
    ],
)
@pytest.mark.parametrize("start", ["", LONG])
def test_a_value_with_tags_of_its_own_survives(value, start):
    for values in ({"a": start + value}, {"a": start + value, "b": "y"}, {"b": "y", "a": start + value}):
        assert parse(xml("f", **values)) == [("f", values)]


def damaged(reply):
    """Each character of markup dropped, doubled or preceded by another; each tag dropped, doubled or moved."""
    for at, letter in enumerate(reply):
        if not letter.isupper():
            yield from (reply[:at] + new + reply[at + 1 :] for new in ("", letter * 2, f"1{letter}", f" {letter}"))
    pieces = re.findall(r'<[^>]*>\n?|"\w*"|.\n?', reply)
    for at, piece in enumerate(pieces):
        if not piece.strip('"\n').isupper():
            before, after = "".join(pieces[:at]), pieces[at + 1 :]
            yield from (before + middle + "".join(after) for middle in ("", piece * 2))
            if after and not after[0].strip('"\n').isupper():
                yield before + after[0] + piece + "".join(after[1:])


@both_formats
@pytest.mark.parametrize("rest", ["", "\nDone.", "\n" + xml("f", a="x")])
def test_damage_in_any_place_never_puts_markup_in_an_argument_or_loses_one(calls, call, rest):
    meant, repaired, replies = {"a": "X", "b": "Y", "c": "Z"}, 0, sorted(set(damaged(call("all", a="X", b="Y", c="Z"))))
    for reply in replies:
        found = [part for part in runnable(parse(reply + rest, calls)) if part != ONE]
        assert len(found) <= 1, reply
        for _, arguments in found:  # Next to a name or a value, damage cannot be told from another name or value.
            values = [value.strip("1 \n<") for value in arguments.values()]
            assert values == list(meant.values()) or values == [], reply
            assert values or "</function>\n<parameter" in reply, reply
        repaired += found == [("all", meant)]
    assert repaired > len(replies) * (0.7 if calls == "xml" else 0.25)


@both_formats
def test_a_call_cut_in_any_place_is_whole_or_cannot_be_run(calls, call):
    values = {"a": "x </parameter> é\\\n", "body": LONG, "b": "y"}
    reply = call("f", **values)
    whole_from = reply.rindex("</function>") + len("</function>") if calls == "xml" else reply.rindex("}")
    for cut in range(len(reply) + 1):
        parts = parse(reply[:cut], calls, cut_short=True)
        assert runnable(parts) == ([("f", values)] if cut >= whole_from else []), reply[:cut]
        assert [label for label, _ in parts] in ([], ["text"], ["unfinished"], ["f"])
        assert cut < 30 or parts[0][0] != "text"


@pytest.mark.parametrize(
    ("calls", "bare"),
    [
        ("xml", f"<function=f>\n{A}</function>\n</tool_call>"),
        ("xml", f"<function=f>\n{A}</function>"),
        ("json", '{"name": "f", "arguments": {"a": "x"}}\n</tool_call>'),
    ],
)
def test_a_call_without_its_opening_tag(calls, bare):
    for gap in ("\n\n", " "):
        assert parse(f"Let me look.{gap}{bare}", calls) == [("text", "Let me look."), ONE]
    assert parse(f"{bare}\n{bare}", calls) == [ONE, ONE]
    assert parse(unknown := bare.replace("=f>", "=g>").replace('"f"', '"g"'), calls) == [("text", unknown)]


def test_json_with_no_tag_at_all_is_a_call_only_if_it_is_the_whole_answer():
    bare = '{"name": "f", "arguments": {"a": "x"}}'
    assert parse(bare, "json") == [ONE]
    for text in (f"For example:\n{bare}", f"{bare}\nis the format.", '{"name": "f", "a": "x"}', '{"name": "f"} and'):
        assert parse(text, "json") == [("text", text)]


def test_a_strict_tool_is_not_called_where_its_arguments_were_not_enforced():
    bare = f"<function=exact>\n{A}</function>"
    assert parse(bare) == [("exact", {"a": "x"})]
    for calls, text in [("xml", f"Now {bare}"), ("json", '{"name": "exact", "arguments": {"a": 1}}\n</tool_call>')]:
        assert parse(text, calls) == [("text", text)]


def test_several_calls_between_one_pair_of_tags():
    function, member = f"<function=f>\n{A}</function>\n", '{"name": "f", "arguments": {"a": "x"}}\n'
    for body in (function * 2, member * 2):
        assert parse(f"<tool_call>\n{body}</tool_call>") == [ONE, ONE]


@both_formats
@pytest.mark.parametrize(
    "frame",
    [
        "Like so:\n\n```xml\n{}\n```\n\nThat is the format.",
        "```\n{}\n```",
        "Like so: ```xml\n{}```\nGot it?",
        "~~~\n{}\n~~~\nGot it?",
        "1. Write\n   ````md\n```\n{}\n```\n   ````\n2. Wait.",
        "Write `{}` to call it.",
        "Write ``{}`` to call it.",
        "The log says:\n> Example: {}",
        "```markdown\n```bash\nls\n```\n{}\n```\nGot it?",
        "```\nIt ends with ```\n{}\n```\nGot it?",
        "Like so:\n\n    {}",
    ],
)
def test_an_example_is_text_and_a_call_after_it_is_a_call(frame, calls, call):
    example = frame.format(call("f", a="y"))
    assert parse(example, calls) == [("text", example)]
    assert parse(f"{example}\n\n{call('f', a='x')}", calls) == [("text", example), ONE]
    assert parse(example, calls, in_reasoning=True) == [("reasoning", example)]


def test_an_example_without_the_opening_tag_is_text():
    bare = f"<function=f>\n{A}</function>"
    for example in (f"```\n{bare}\n```", f"Write\n{bare}\nto call it."):
        assert parse(example) == [("text", example)]


@both_formats
@pytest.mark.parametrize(
    "text", ["A stray ` here.", "Use ``` for code.", "```py\nx = 1\n```", "```py\nx = 1", "a\n```"]
)
def test_backticks_before_a_real_call_do_not_hide_it(text, calls, call):
    code = "```sh\nls\n```"
    assert parse(f"{text}\n{call('f', a=code)}", calls) == [("text", text), ("f", {"a": code})]


@both_formats
def test_a_call_in_a_block_that_is_cut_short_is_not_run(calls, call):
    fenced, thought = f"```\n{call('f', a='x')}\n", f"I could say\n{call('f', a='x')}\nbut"
    assert parse(fenced, calls, cut_short=True) == [("text", fenced)]
    assert parse(thought, calls, cut_short=True, in_reasoning=True) == [("reasoning", thought)]


@both_formats
def test_in_a_block_that_is_never_closed_only_the_calls_that_end_the_turn_are_run(calls, call):
    weighed = f"I could do\n{call('f', a='y')}\nNo, that is dangerous."
    assert parse(weighed, calls, in_reasoning=True) == [("reasoning", weighed)]
    assert parse(f"{weighed}\n{call('f', a='x')}", calls, in_reasoning=True) == [("reasoning", weighed), ONE]
    assert parse(f"```\n{weighed}\n{call('f', a='x')}", calls) == [("text", f"```\n{weighed}"), ONE]


@pytest.mark.parametrize("before", ["\t", "    ", "A stray ` here. ", f"{around(A)}\n    "])
def test_a_call_need_not_start_its_line(before):
    assert runnable(parse(before + around(B)))[-1] == ("f", {"b": "y"})


def test_prose_after_a_call_may_mention_its_tags():
    prose = "Each value ends with </parameter></function>."
    assert parse(f"{around(A)}\n{prose}") == [ONE, ("text", prose)]


def test_any_lines_of_an_xml_file_survive_as_a_value():
    element = '<parameter name="{}">\n  <type name="int"/>\n</parameter>\n'
    body = "".join(map(element.format, ["b", "other"])) + "<parameter>\n<name>k</name>\n</parameter>"
    lines = ['<function name="g">', *(f"  {line}" for line in body.splitlines()), "</function>", "<function/>"]
    for start, stop in itertools.combinations(range(len(lines) + 1), 2):
        values = {"a": "\n".join(lines[start:stop]), "b": "\n".join(lines[start + 1 : stop])}
        assert parse(xml("f", **values)) == [("f", values)]


@pytest.mark.parametrize("text", ["</parameter>", "<parameter=b>", "</parameter></function></tool_call>", around(A)])
def test_tags_in_the_strings_of_an_array_are_text(text):
    edits = [{"old": text, "new": f"x{text}"}]
    for values in ({"list": edits, "b": "y"}, {"b": "y", "list": edits}):
        written = {key: json.dumps(value) if key == "list" else value for key, value in values.items()}
        assert parse(reply := xml("f", **written)) == [("f", values)]
        assert runnable(parse(reply[: reply.index('", "new"')], cut_short=True)) == []
