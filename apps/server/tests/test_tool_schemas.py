"""Tools' schemas as Zod, Pydantic and MCP servers write them, in both call formats and with no model.

Random calls are written under the mask, parsed, and checked by `jsonschema`.
"""

import datetime
import enum
import logging
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from constrained import NO_REASONING, Dialect, tool
from samebits_chat_templates import ChatError
from samebits_server._errors import ApiError
from samebits_server._generation.constraints.regexes import translate
from samebits_server._generation.constraints.schemas.effort import Effort
from samebits_server._generation.constraints.schemas.nodes import Number
from samebits_server._generation.constraints.schemas.scalars import Scalars, within
from samebits_server._generation.constraints.xml_value import _number

STRING, DIGIT, NULL = {"type": "string"}, {"type": "integer", "minimum": 0, "maximum": 9}, {"type": "null"}
ZOD_INTEGER = {"type": "integer", "minimum": -(2**53 - 1), "maximum": 2**53 - 1}
DRAFT_4, DRAFT_7 = ({"$schema": f"http://json-schema.org/draft-0{number}/schema#"} for number in (4, 7))


def closed(optional=(), **properties):
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def one(schema, good, bad):
    """A case about the only parameter of a tool."""
    return closed(a=schema), [{"a": value} for value in good], [{"a": value} for value in bad]


class Colour(enum.Enum):
    RED = "red"


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]
    colour: Colour | None = None


class Litter(pydantic.BaseModel, extra="forbid"):
    kind: Literal["litter"]
    young: list[Annotated["Cat | Litter", pydantic.Field(discriminator="kind")]] = pydantic.Field(max_length=2)


class Visit(pydantic.BaseModel, extra="forbid"):
    day: datetime.date
    pet: Litter = pydantic.Field(description="A sibling of the reference.")
    id: uuid.UUID | None = None
    place: tuple[bool, Colour] = (True, Colour.RED)


CAT, NO_YOUNG = {"kind": "cat", "colour": None}, {"kind": "litter", "young": []}
EITHER = {"type": "object", "properties": {"path": STRING, "line": DIGIT}}
CASES = {
    "a root of oneOf": (
        {"oneOf": [closed(kind={"const": "a"}, x=DIGIT), closed(kind={"const": "b"}, x=STRING)]},
        [{"kind": "a", "x": 1}, {"x": "one", "kind": "b"}],
        [{}, {"kind": "a", "x": "one"}],
    ),
    "a root of allOf": (
        {"allOf": [{"properties": {"a": DIGIT}, "required": ["a"]}, {"properties": {"a": {"minimum": 5}, "b": NULL}}]},
        [{"a": 5}, {"b": None, "a": 9}],
        [{}, {"a": 4}],
    ),
    "a recursive root": (Litter.model_json_schema(), [{"kind": "litter", "young": [CAT, NO_YOUNG]}], [{}, CAT]),
    "pydantic": (
        Visit.model_json_schema(),
        [{"day": "2024-02-29", "pet": NO_YOUNG, "id": None}, {"pet": NO_YOUNG, "day": "2023-12-31"}],
        [{"day": "2023-02-29", "pet": NO_YOUNG}, {"day": "2024-01-01", "pet": NO_YOUNG, "id": "1-2"}],
    ),
    "references into properties and lists": (
        DRAFT_7 | closed(a={"anyOf": [{"enum": ["1"]}, NULL]}, b={"$ref": "#/properties/a/anyOf/0"}),
        [{"a": None, "b": "1"}],
        [{"a": "1", "b": None}],
    ),
    "an anchor and an escaped pointer": (
        closed(a={"$ref": "#digit"}, b={"$ref": "#/$defs/a%20~1"}) | {"$defs": {"a /": {"$anchor": "digit", **DIGIT}}},
        [{"a": 1, "b": 2}],
        [{"a": 10, "b": 2}, {"a": 1, "b": "x"}],
    ),
    "exactly one of two": (
        EITHER | {"oneOf": [{"required": ["path"]}, {"required": ["line"]}]},
        [{"path": "1"}, {"line": 1}],
        [{}, {"path": "a", "line": 1}],
    ),
    "at least one": (EITHER | {"minProperties": 1}, [{"line": 1}, {"line": 1, "path": ""}], [{}]),
    "more than it declares": ({"properties": {"a": False, "b": NULL}, "minProperties": 2}, [{"b": None, "c": 1}], [{}]),
    "at most one": (EITHER | {"maxProperties": 1}, [{}, {"line": 1}], [{"line": 1, "path": ""}]),
    "a dependency": (EITHER | {"dependentRequired": {"line": ["path"]}}, [{"line": 1, "path": "a"}], [{"line": 1}]),
    "a condition": (
        EITHER
        | {"required": ["path"], "if": {"properties": {"path": {"const": "ab"}}}, "then": {"required": ["line"]}},
        [{"path": "a"}, {"path": "abc"}, {"path": "ab", "line": 1}],
        [{"path": "ab"}],
    ),
    "a required name with no property": ({"properties": {}, "required": ["a"]}, [{"a": [1]}, {"a": "x"}], [{}]),
    "a record": ({"type": "object", "additionalProperties": DIGIT}, [{}, {"a": 1, "b c": 2}], [{"a": "x"}]),
    "a record with a pattern of names": (
        {"propertyNames": {"pattern": r"^x\d+$"}, "additionalProperties": STRING, "maxProperties": 1},
        [{"x1": "1"}],
        [{"y": ""}],
    ),
    "patterns of names": (
        {"patternProperties": {"^a.{4}$": DIGIT, "^b.{4}$": NULL}, "additionalProperties": False},
        [{"a1234": 1, "b1234": None}],
        [{"c1234": 1}, {"a1234": None}],
    ),
    "a free-form object": ({"type": "object"}, [{}, {"a": {"b": []}}], []),
    "boolean schemas": (closed(["b"], a=True, b=False), [{"a": 1}, {"a": "x"}], [{}, {"a": 1, "b": 1}]),
    "more properties than bits": (
        closed([f"p{index}" for index in range(1, 70)], **{f"p{index}": NULL for index in range(70)}),
        [{"p0": None, "p69": None}],
        [{"p69": None}],
    ),
    "draft 4": (
        DRAFT_4 | closed(a=DIGIT | {"exclusiveMinimum": True}, b={"items": [NULL], "additionalItems": False}),
        [{"a": 1, "b": [None]}],
        [{"a": 0, "b": []}, {"a": 1, "b": [None, None]}],
    ),
    "a string with limits": one(
        STRING | {"pattern": r"^[\w-.]+$", "minLength": 2, "maxLength": 4}, ["a-.1", "12"], ["a", "abcde", "a b"]
    ),
    "a pattern with no anchors": one(STRING | {"pattern": r"\{|^x"}, ["a\n{b", "xa"], ["ax"]),
    "an unknown format": one(STRING | {"format": "file-path"}, ["a b", "1", "null", '"a"', ""], []),
    "a nullable string": one({"type": ["string", "null"], "maxLength": 2}, [None, "ab"], ["abc"]),
    "a string or a number": one({"anyOf": [STRING, ZOD_INTEGER]}, [-12, "2024-01-01", "1.5"], [2**53]),
    "a string or a fraction": one({"type": ["string", "number"], "minimum": 0.25, "maximum": 1}, [1.0, 0.3], [0.2]),
    "a string or a list": one({"anyOf": [STRING, {"type": "array", "items": DIGIT}]}, ["a", [1]], [["a"]]),
    "mixed constants": one({"enum": ["a", 1, 12, True, None, [1]]}, ["a", 1, 12, True, None, [1]], ["b", 2, False]),
    "constants of the wrong type": one(STRING | {"enum": ["1", None]}, ["1"], [None]),
    "the largest double": one({"type": "number", "minimum": 1, "maximum": 1.7976931348623157e308}, [1.5], [0.5]),
    "an option that nothing fits": one({"anyOf": [closed(b={"$ref": "#/properties/a/anyOf/0"}), NULL]}, [None], [{}]),
}


@pytest.fixture(scope="module", params=["qwen3_5_think", "qwen3"], ids=["xml", "json"])
def dialect(request, tmp_path_factory):
    return Dialect(tmp_path_factory.mktemp("model"), request.param)


def assert_writes(request, good, bad):
    for arguments in good:
        tokens = request.dialect.tokenizer.encode(request.dialect.call("f0", arguments))
        assert request.can_write(tokens), arguments
        assert request.calls(tokens) == [("f0", arguments)]
    assert [arguments for arguments in bad if request.can_write(request.dialect.call("f0", arguments))] == []


@pytest.mark.parametrize("name", CASES)
def test_a_forced_call_has_valid_arguments(dialect, name):
    schema, good, bad = CASES[name]
    request = dialect.forced(schema)
    assert_writes(request, good, bad)
    samples = [tokens for seed in range(8) if (tokens := request.sample(seed))]
    assert samples
    # Python's `re` refuses this class, which JavaScript reads as a word character, a hyphen or a dot.
    reference = CASES["a string with limits"][0] is schema and closed(a={"pattern": r"^[\w.-]{2,4}$"})
    validator = jsonschema.validators.validator_for(schema)(reference or schema)
    for tokens in samples:
        [(_, arguments)] = request.calls(tokens)
        validator.validate(arguments)


@pytest.mark.parametrize("pattern", ["^(?!x)[a-z]+$", r"(a)\1", r"\bx", "(?<=a)b", "[z-a]", "(", r"\p{Nothing}"])
def test_only_the_pattern_that_cannot_be_enforced_is_skipped(dialect, pattern):
    odd = STRING | {"pattern": pattern, "maxLength": 3}
    names = {"type": "object", "patternProperties": {pattern: DIGIT}, "additionalProperties": False}
    schema = closed(["b", "c", "d"], a={"type": "array", "items": odd}, b=odd, c=STRING | {"pattern": "^c$"}, d=names)
    bad = [{"a": ["abcd"]}, {"a": [], "b": "abcd"}, {"a": [], "c": "d"}, {"a": [], "d": {"e": "f"}}]
    assert_writes(dialect.forced(schema), [{"a": ["abc"], "b": "abc", "c": "c", "d": {"e": 1}}], bad)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"allOf": [closed(a=DIGIT), closed(b=DIGIT)]}, [{"a": 1, "b": 2}], [{"a": 1}]),
        one(DIGIT | {"nullable": True}, [None, 1], ["a"]),
        one(STRING | {"format": "time", "pattern": r"^\d\d:\d\d$"}, ["12:30"], ["12"]),
        one(STRING | {"format": "email", "pattern": r"^(?!\.).+$"}, ["a@b.ch"], ["a"]),
        one(STRING | {"format": "date-time"}, ["2026-01-31T08:00:00.5+01:00"], ["2026-01-31"]),
        one(STRING | {"format": "duration"}, ["P1DT2.5S", "P3W"], ["PT"]),
        one(STRING | {"format": "uri"}, ["https://[::1]:80/a%20b?c#d", "urn:a"], ["a b"]),
        one(STRING | {"format": "ipv6"}, ["::", "1::2:3", "::ffff:1.2.3.4", "1:2:3:4:5:6:7:8"], ["1:2", "1::2::3"]),
        one({"type": "float", "minLength": "2", "required": True, "enum": 3, "items": 7}, [1.5, "a"], []),
        one({"$ref": "https://example.com/elsewhere.json"}, [{"b": 1}], []),
        one({"type": "array", "uniqueItems": True, "items": DIGIT, "maxItems": 2**53}, [[1]], [["a"]]),
        one(STRING | {"enum": [1, 2]}, [1], [3]),
        one({"type": "integer", "enum": ["a", "b"]}, ["a"], [3]),
        one(STRING | {"enum": []}, ["a"], []),
        one({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, [2.5e-05, 0.5, 1], [2.5, -1e-05, 1e30]),
        one({"anyOf": [STRING, {"type": "array", "items": DIGIT}]}, ["[WIP] fix", [1], []], [["a"]]),
        one(STRING | {"pattern": "^[a-z]{,3}$"}, ["abc"], ["abcd", "a{,3}"]),
        (None, [{}], [{"a": 1}]),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_schemas_are_read_as_their_writers_mean_them(dialect, schema, good, bad):
    assert_writes(dialect.forced(schema), good, bad)


@pytest.mark.parametrize("types", ["string", ["string", "null", "integer"]], ids=str)
@pytest.mark.parametrize("patterns", [[], [r"\S"], ["[0-9]{2,}"], [r"^a\.", "m", "z$"]], ids=str)
def test_a_long_limit_beside_patterns_is_no_dead_end(dialect, types, patterns):
    schema = {"type": types, "maxLength": 4096, "allOf": [{"pattern": pattern} for pattern in patterns]}
    assert_writes(dialect.forced(closed(a=schema)), [{"a": "a.<é\n<b>m</b> 12z"}], [])


def test_one_bad_tool_leaves_the_others_usable(dialect, caplog):
    chain = {f"d{index}": {"$ref": f"#/$defs/d{index + 1}", "minimum": 0} for index in range(2000)}
    impossible, endless = closed(a={"$ref": "#"}), closed(a={"$ref": "#/$defs/d0"}) | {"$defs": chain}
    with caplog.at_level(logging.WARNING):
        request = dialect.forced(closed(a=DIGIT), impossible, endless)
    assert_writes(request, [{"a": 1}], [{}])
    assert [request.can_write(dialect.call(name, {"a": 1})) for name in ("f1", "f2")] == [False, True]
    assert ["'f1' cannot be called" in caplog.text, "'f2' is not enforced" in caplog.text] == [True, True]
    with pytest.raises(ChatError, match=r"^tools: .* no arguments fit"):
        dialect.forced(impossible)
    assert dialect.request(tools=[tool("f0", impossible, strict=True)], **NO_REASONING).can_write("Hello")


def test_tools_are_refused_beyond_the_size_limit(dialect):
    with pytest.raises(ApiError, match="the limit is 1048576"):
        dialect.forced(*(closed(a={"const": str(index) * 400_000}) for index in range(3)))
    doubling = {
        f"d{index}": {"anyOf": [{"$ref": f"#/$defs/d{index + 1}", bound: 1} for bound in ("minimum", "maximum")]}
        for index in range(40)
    }
    with pytest.raises(ChatError, match=r"^tools: .* too complex"):
        dialect.forced(*[{"$ref": "#/$defs/d0", "$defs": doubling}] * 20)


@pytest.mark.parametrize("text", ["a\n</parameter", "</param><parameter=b>", "<function=f0><parameter=b>"])
def test_a_value_that_the_parser_would_misread_cannot_be_written(dialect, text):
    assert dialect.forced(closed(a=STRING)).can_write(dialect.call("f0", {"a": text})) != dialect.is_xml


def test_markup_in_a_raw_value_never_changes_the_call(dialect):
    request = dialect.forced(closed(a=STRING, b=STRING | {"pattern": "^.?$"}))
    for tokens in filter(None, map(request.sample, range(60))):
        [(_, arguments)] = request.calls(tokens)
        assert sorted(arguments) == ["a", "b"]
        assert not dialect.is_xml or dialect.call("f0", arguments) == dialect.tokenizer.decode(tokens)


@pytest.mark.parametrize(
    "text",
    [
        '<suite>\n  <parameter name="a">1</parameter>\n  <parameter>\n    <b>2</b>\n  </parameter>\n</suite>\n',
        "<function>\n  <a>1</a>\n</function>",
        "\n\n```\n  indented \n```\n\n",
    ],
)
def test_other_markup_can_be_written_in_a_value(dialect, text):
    assert_writes(dialect.forced(closed(a=STRING, b=STRING)), [{"a": text, "b": text}], [])


_ATOMS = st.sampled_from(["a", "b", ".", r"\.", "/", "[ab]", "[^a]", "[a-c.-]", r"\d", r"[\W]", r"\x61", "{", "]"])
_REGEXES = st.recursive(
    _ATOMS,
    lambda inner: (
        st.builds("{}{}".format, inner, inner)
        | st.builds("(?:{}|{})".format, inner, inner)
        | st.builds("({}){}".format, inner, st.sampled_from(["*", "+?", "?", "{2}", "{1,2}"]))
    ),
    max_leaves=5,
)
_ANCHORED = st.builds("{}{}{}".format, st.sampled_from(["", "^"]), _REGEXES, st.sampled_from(["", "$"]))


@settings(max_examples=150, deadline=None)
@given(_ANCHORED | st.builds("({}|{})".format, _ANCHORED, _ANCHORED), st.lists(st.text("ab.1/{-", max_size=4)))
def test_a_translated_pattern_matches_what_python_matches(pattern, texts):
    regex, scalars = translate(pattern, search=True), Scalars(Effort())
    assert [scalars.matches(regex, text) for text in texts] == [bool(re.search(pattern, text)) for text in texts]


_HUNDREDTHS = st.integers(-1200, 1200)


@settings(max_examples=60, deadline=None)
@given(st.dictionaries(st.sampled_from(["minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"]), _HUNDREDTHS))
def test_the_regex_for_a_range_matches_just_its_numbers(bounds):
    limits = {keyword: bound / 100 for keyword, bound in bounds.items()}
    regex = re.compile(_number(Number(False, limits), fractions=True))
    near = [f"{(bound + step) / 100:.2f}" for bound in bounds.values() for step in range(-101, 102)]
    for text in [*near, *map(str, range(-13, 14)), *(f"{tenths / 10}" for tenths in range(-130, 130))]:
        assert bool(regex.fullmatch(text)) == within(float(text), limits), text


@pytest.mark.parametrize("second", ["hidden", "exact"])
def test_no_second_call_between_the_same_tags_escapes_the_constraint(dialect, second):
    tools = [tool("free", closed(a=STRING)), tool("exact", closed(a=DIGIT), strict=True), tool("hidden", None)]
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": n}} for n in ("free", "exact")]}
    request = dialect.request(
        tools=tools, tool_choice={"type": "allowed_tools", "allowed_tools": allowed}, **NO_REASONING
    )
    assert not request.can_write(dialect.call(second, {"a": "x"}))
    smuggled = f'{{"name": "{second}", "arguments": {{"a": "x"}}}}\n</tool_call>'
    reply = dialect.call("free", {"a": "x"}).replace("</tool_call>", smuggled)
    assert [name for name, _ in request.calls(dialect.tokenizer.encode(reply))] == ["free"]


def test_the_tag_can_be_mentioned_beside_a_strict_tool(dialect):
    request = dialect.request(tools=[tool("f", closed(a=DIGIT), strict=True)], **NO_REASONING)
    assert request.can_write("Use the `<tool_call>` tag.")
    assert request.calls(dialect.tokenizer.encode("`" + dialect.call("f", {"a": "x"}))) == []


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"guided_grammar": '?start: "yes" | "no"'}, "no", "maybe"),
        ({"guided_json": {"type": "object", "propertyNames": STRING, "additionalProperties": DIGIT}}, '{"a": 1}', "[]"),
        ({"guided_json": STRING | {"format": "lowercase", "pattern": "^[a-z]*$"}}, '"a"', '"A"'),
    ],
)
def test_output_formats_as_generators_write_them(dialect, fields, good, bad):
    request = dialect.request(**fields, **NO_REASONING)
    assert (request.can_write(good), request.can_write(bad)) == (True, False)
