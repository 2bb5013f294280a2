"""The token masks of forced calls, strict calls and output formats, with no model: what they allow and forbid."""

import logging

import pytest

from constrained import NO_REASONING, Dialect, assert_rolls_back, tool
from samebits_chat_templates import ChatError
from samebits_engine import RequestError
from samebits_server._errors import ApiError
from scripted import CHAT_TOOLS, SCHEMAS, call

THOUGHT = "Is a < b?\n</think>\n\n"
MIXED = [tool("weather", SCHEMAS["weather"], strict=True), tool("clock", SCHEMAS["clock"])]
PATCHES = r"""
start: "*** Begin" LF edit+ "*** End" LF?  // As in Codex, whose patches this imitates.
edit: "*** File: " /(.+)/ LF line~1..3 -> file
?line: ("+" | "-") /(.*)/ LF
     | "@@" [" " ("a".."z")+] LF
%import common.LF
"""
NO_TOOLS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SUMS = 'start: sum\nsum: /[0-9]+/ | "(" sum "+" sum ")"'


@pytest.fixture(scope="module")
def dialects(tmp_path_factory):
    return {
        f"{calls}, tags are {tags}": Dialect(tmp_path_factory.mktemp("model"), name, tags_are_tokens=tags == "tokens")
        for calls, name in (("xml", "qwen3_5_think"), ("json", "qwen3"))
        for tags in ("tokens", "text")
    }


@pytest.fixture(params=["xml, tags are tokens", "xml, tags are text"])
def xml(request, dialects):
    return dialects[request.param]


@pytest.fixture(params=[f"{calls}, tags are {tags}" for calls in ("xml", "json") for tags in ("tokens", "text")])
def dialect(request, dialects):
    return dialects[request.param]


def custom(syntax, definition):
    grammar = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
    return [{"type": "custom", "custom": {"name": "patch", "format": grammar}}]


@pytest.mark.parametrize(
    ("reply", "allowed"),
    [
        (THOUGHT + call("weather", city="  <b>two\nlines</b>\n", days=-3), True),
        (THOUGHT + call("weather", city="") + "\n" + call("clock", zone="CET"), True),
        (THOUGHT + call("weather", days=2, city="Bern"), True),
        ("</think>\n\n" + call("clock", zone="CET"), True),
        ("I give up.", False),
        (THOUGHT, False),
        (THOUGHT + "No.", False),
        (THOUGHT + call("calendar"), False),
        (THOUGHT + call("weather", days=1), False),
        (THOUGHT + call("weather", city="Bern", days="two"), False),
        (THOUGHT + call("weather", city="Bern", days=1, hours=1), False),
        (THOUGHT + call("weather", city="Bern", DAYS=1, days=1).replace("DAYS", "days"), False),
        (THOUGHT + call("clock", zone="CET") + " Done.", False),
    ],
)
def test_the_grammar_of_a_forced_call_allows_only_valid_calls(xml, reply, allowed):
    assert xml.request(tools=CHAT_TOOLS, tool_choice="required").can_write(reply) == allowed


def test_only_the_real_token_ends_reasoning(dialects):
    dialect = dialects["xml, tags are tokens"]
    request, spelled = dialect.request(tools=CHAT_TOOLS, tool_choice="required"), dialect.spelled("Hm</think>Free")
    assert request.can_write(spelled + dialect.tokenizer.encode(THOUGHT + call("clock", zone="CET")))
    assert not request.can_write(spelled)


def test_only_one_call_is_allowed_when_parallel_calls_are_off(xml):
    request = xml.request(tools=CHAT_TOOLS, tool_choice="required", parallel_tool_calls=False)
    assert request.can_write(THOUGHT + call("clock", zone="CET"))
    assert not request.can_write(THOUGHT + call("clock", zone="CET") + "\n", end=False)


@pytest.mark.parametrize("choice", ["required", "auto"])
def test_rolling_back_restores_every_mask(dialect, choice):
    calls = [dialect.call("weather", {"city": "Bern", "days": 2}), dialect.call("clock", {"zone": "CET"})] * 2
    constraint = dialect.request(tools=MIXED, tool_choice=choice, **NO_REASONING).start()
    assert_rolls_back(constraint, [*dialect.tokenizer.encode("\n".join(calls)), dialect.end])


def test_a_request_that_asks_for_nothing_has_no_constraint(dialect):
    assert dialect.request(tools=CHAT_TOOLS, grammar="", bad_words=[], thinking_token_budget=-1).start is None
    assert dialect.request(tools=MIXED, tool_choice="none").start is None


def test_text_around_a_strict_call_has_no_mask(dialect):
    constraint, encode = dialect.request(tools=MIXED).start(), dialect.tokenizer.encode
    for _ in range(2):
        for token in encode(THOUGHT + 'Use `<function=weather>` or {"name": 1}.\n\n'):
            assert constraint.allowed() is None
            constraint.accept(token)
        for token in encode(dialect.call("weather", {"city": "Bern"}) + "\n"):
            constraint.accept(token)


@pytest.mark.parametrize("before", ["", THOUGHT, THOUGHT + "Looking.\n\n", THOUGHT + "```\n"])
@pytest.mark.parametrize(
    ("name", "arguments", "allowed"),
    [
        ("weather", {"city": "Bern", "days": 2}, True),
        ("weather", {"days": 2}, False),
        ("weather", {"city": "Bern", "days": "two"}, False),
        ("clock", {"anything": [1]}, True),
        ("calendar", {}, False),
    ],
)
def test_a_call_that_opens_follows_its_strict_tool(dialect, before, name, arguments, allowed):
    request, written = dialect.request(tools=MIXED), dialect.call(name, arguments)
    assert request.can_write(f"{before}{written}\nDone.") == allowed
    assert request.can_write(f"{before}{dialect.call('clock', {})}\n{written}") == allowed


@pytest.mark.parametrize("before", ["", "So.\n", "So.\n \t", THOUGHT.strip(), "\n" + " " * 100])
def test_a_strict_tool_cannot_be_reached_without_its_tag(xml, before):
    def can_write(name, **arguments):
        bare = call(name, **arguments).removeprefix("<tool_call>\n").removesuffix("\n</tool_call>")
        return xml.request(tools=MIXED).can_write(before + bare)

    assert [can_write("weather", city="Bern"), can_write("clock", days=1), can_write("other", days=1)] == [True] * 3
    assert [can_write("weather", days=1), can_write(' "weather"', days=1)] == [False] * 2


def test_a_token_that_finishes_a_tag_cannot_carry_a_call_past_the_grammar(dialects):
    dialect = dialects["json, tags are text"]
    request, [token] = dialect.request(tools=MIXED), dialect.tokenizer.encode('>{"')
    assert request.can_write([*dialect.tokenizer.encode("<tool"), token])
    assert not request.can_write([*dialect.tokenizer.encode("<tool_call"), token], end=False)


def test_a_tag_in_ordinary_tokens_opens_no_call(dialects):
    dialect = dialects["json, tags are tokens"]
    assert dialect.request(tools=MIXED).can_write(dialect.spelled("A <tool_call> opens one."))


def test_an_opened_call_can_name_only_an_allowed_tool(dialect):
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "clock"}}]}
    request = dialect.request(tools=CHAT_TOOLS, tool_choice={"type": "allowed_tools", "allowed_tools": allowed})
    assert request.can_write(THOUGHT + "No call.")
    assert request.can_write(THOUGHT + dialect.call("clock", {"free": 1}))
    assert not request.can_write(THOUGHT + dialect.call("weather", {"city": "Bern"}))


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(
    ("syntax", "definition", "good", "bad"),
    [
        ("lark", PATCHES, '*** Begin\n*** File: a\n@@ f\n+"x\\n"\t\n-\n*** End\n', "*** Begin\n*** File: a\n*** End"),
        ("lark", PATCHES, "*** Begin\n*** File: a\n+x\n*** End", "*** Begin\n*** File: a\nx\n*** End"),
        ("regex", r"^(\w+\n)+$", "a\nb\n", "a\nb"),
    ],
)
def test_a_custom_tools_input_follows_its_grammar(dialect, choice, syntax, definition, good, bad):
    request = dialect.request(tools=custom(syntax, definition), tool_choice=choice, **NO_REASONING)
    assert [request.can_write(dialect.call("patch", {"input": text})) for text in (good, bad)] == [True, False]


def test_a_recursive_grammar_is_enforced_in_xml(xml):
    request = xml.request(tools=custom("lark", SUMS), **NO_REASONING)
    assert [request.can_write(call("patch", input=text)) for text in ("((1+2)+34)", "((1+2)+34")] == [True, False]


@pytest.mark.parametrize(("syntax", "definition"), [("lark", "start: missing"), ("regex", "(?=a)"), ("regex", "[z-a]")])
def test_a_tools_grammar_that_cannot_be_compiled_is_logged(dialect, caplog, syntax, definition):
    with caplog.at_level(logging.WARNING):
        request = dialect.request(tools=custom(syntax, definition), **NO_REASONING)
    assert "The grammar of the tool 'patch' is not enforced" in caplog.text
    assert request.can_write(dialect.call("patch", {"input": "anything"}))


SMALL = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
TAGGED = {"oneOf": [{"$ref": "#/$defs/a"}, {"type": "null"}], "discriminator": {}, "$defs": {"a": SMALL}}


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"structured_outputs": {"json": SMALL}}, '{"a": 1, "b": 2}', '{"b": 2}'),
        (
            {"structured_outputs": {"json": SMALL, "disable_additional_properties": True}},
            '{"a": 1}',
            '{"a": 1, "b": 2}',
        ),
        ({"structured_outputs": {"json": SMALL, "whitespace_pattern": r"[\n ]{1,3}"}}, '{\n "a":1}', '{    "a":1}'),
        ({"structured_outputs": {"json_object": True, "regex": None, "_backend": "x"}}, '{"b": []}', "[]"),
        ({"structured_outputs": {"regex": r"^\d+/\d+?$"}}, "1/23", "1/"),
        ({"structured_outputs": {"choice": ["yes", "yes, /.*/", ""]}}, "yes, /.*/", "yes, a"),
        ({"structured_outputs": {"grammar": SUMS}}, "(1+2)", "(1+2"),
        ({"guided_json": '{"type": "boolean"}'}, "true", "1"),
        ({"guided_json": TAGGED}, '{"a": 1}', "{}"),
        ({"guided_choice": ["red", "green"]}, "green", "gree"),
        ({"guided_regex": "(?i)ab|c"}, "AB", "abc"),
        ({"guided_grammar": 'root ::= "a" root "b" | "-"'}, "aa-bb", "aa-b"),
        ({"json_schema": SMALL, "guided_json": SMALL}, '{"a": 1}', "{}"),
        ({"regex": "[^]"}, "雨", "雨雨"),
        ({"ebnf": 'root ::= [0-9]+ ("," [0-9]+)*'}, "1,22", "1,"),
        ({"grammar": 'root ::= "x"{2,3}'}, "xx", "x"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_an_answer_follows_its_format(xml, fields, good, bad):
    request = xml.request(**fields)
    assert request.constraints.structured
    assert [request.can_write(THOUGHT + answer) for answer in (good, bad)] == [True, False]


@pytest.mark.parametrize(
    ("fields", "field", "cause"),
    [
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "cannot be combined with guided_regex"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "regex", "combined with response_format"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag", "not supported"),
        ({"structured_outputs": {"schema": SMALL}}, "structured_outputs.schema", "is not known"),
        ({"structured_outputs": "json"}, "structured_outputs", "must be an object"),
        ({"guided_json": "{"}, "guided_json", "a JSON schema"),
        ({"guided_json": {"type": "string", "pattern": "^(?!x)"}}, "guided_json", "look-behind, is not supported"),
        ({"guided_choice": []}, "guided_choice", "not empty"),
        ({"guided_choice": [1]}, "guided_choice", "strings"),
        ({"guided_regex": r"(a)\1"}, "guided_regex", "backreference"),
        ({"guided_regex": "a{3,1}"}, "guided_regex", "the start must be <= the end"),
        ({"guided_grammar": "start: missing"}, "guided_grammar", "missing"),
        ({"grammar": "root ::= ("}, "grammar", "nor GBNF"),
        ({"grammar": "root ::= " + "(" * 5000}, "grammar", "nor GBNF"),
        ({"grammar": 'root ::= "a"' + " " * 2**16}, "grammar", "the limit is 65536"),
        ({"guided_choice": ["a" * 2**20]}, "guided_choice", "the limit is 1048576"),
        ({"regex": "a" * 8193}, "regex", "the limit is 8192"),
        ({"guided_json": '{"items":' * 400 + "{}" + "}" * 400}, "guided_json", "100 levels"),
        ({"regex": "a", "tools": CHAT_TOOLS, "tool_choice": "required"}, "regex", "forces a call"),
        ({"bad_words": [""]}, "bad_words", "empty string"),
        ({"bad_words": ["a"] * 1025}, "bad_words", "the limit is 1024"),
        ({"thinking_token_budget": -2}, "thinking_token_budget", "0 or more"),
        ({"thinking_token_budget": 1, "reasoning": {"max_tokens": 2}}, "reasoning.max_tokens", "differs"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(dialects, fields, field, cause):
    with pytest.raises((ChatError, ApiError), match=cause) as refusal:
        dialects["xml, tags are tokens"].request(**fields)
    assert (refusal.value.field if refusal.type is ChatError else refusal.value.param) == field
    assert "\n" not in str(refusal.value)


def test_bad_words_cannot_be_completed(dialect):
    request = dialect.request(bad_words=["is warm", "Zürich", "xyz"])
    assert request.can_write("It is xy z, and warm.")
    assert [request.can_write(text) for text in ("it is warm", "is warm", "Zürich", "axyz")] == [False] * 4
    assert_rolls_back(request.start(), dialect.tokenizer.encode("xy is xyxy"))


def test_bad_words_that_leave_a_format_no_token_fail_the_request(dialect):
    with pytest.raises(RequestError, match="bad_words"):
        dialect.request(bad_words=["xy"], guided_choice=["xyz"], **NO_REASONING).can_write("xyz")


def test_a_long_chain_of_references_does_not_overflow_the_stack(dialects):
    chain = {f"d{index}": {"$ref": f"#/$defs/d{index + 1}"} for index in range(20_000)} | {"d20000": {"type": "null"}}
    request = dialects["xml, tags are tokens"].request(guided_json={"$ref": "#/$defs/d0", "$defs": chain})
    assert [request.can_write(THOUGHT + answer) for answer in ("null", "1")] == [True, False]


def test_calls_are_enforced_where_the_template_prints_no_tools(tmp_path):
    plain = Dialect(tmp_path, None, tags_are_tokens=False, chat_template=NO_TOOLS)
    for choice in ("auto", "required"):
        request = plain.request(tools=MIXED, tool_choice=choice)
        assert [request.can_write(plain.call("weather", each)) for each in ({"city": "Bern"}, {})] == [True, False]


def test_a_repeated_list_of_tools_is_compiled_once(dialect):
    def grammar(**fields):
        return dialect.request(tools=MIXED, tool_choice="required", **fields).start.__self__

    assert grammar() is grammar(messages=[{"role": "user", "content": "Again."}])
    assert grammar() is not grammar(parallel_tool_calls=False)
