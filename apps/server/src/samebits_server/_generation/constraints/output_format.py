"""Reads the format that an answer must have, from the fields of OpenAI, Anthropic, vLLM, SGLang and llama.cpp."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import attrs
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

from samebits_chat_templates import Chat, ChatError, Field

from ..._limits import GBNF_BYTES, SCHEMA_BYTES, check_limit
from .lark import Rules, literal
from .regexes import UnsupportedRegexError, translate

Kind = Literal["json", "regex", "choice", "grammar"]

_KINDS: tuple[Kind, ...] = ("json", "regex", "choice", "grammar")
_OTHER_SPELLINGS: Mapping[str, Kind] = {
    "json_schema": "json",
    "regex": "regex",
    "ebnf": "grammar",
    "grammar": "grammar",
}
_OPTIONS = ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern")
_ANY_OBJECT = {"type": "object"}
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


@attrs.frozen
class OutputFormat:
    field: str
    kind: Kind
    value: Any
    whitespace: str | None = None
    """A regex for the whitespace between JSON's tokens. Without one, it is a space after each comma and colon."""

    def expression(self, rules: Rules) -> str:
        match self.kind:
            case "json" if self.whitespace is not None:
                spacing = {"whitespace_pattern": self.whitespace, "item_separator": ",", "key_separator": ":"}
                return rules.json(self.value, **spacing)
            case "json":
                return rules.json(self.value)
            case "regex":
                return rules.terminal(f"/{_regex(self.value, self.field)}/")
            case "choice":
                return rules.terminal(" | ".join(map(literal, self.value)))
            case "grammar":
                return rules.subgrammar(self._lark())

    def _lark(self) -> str:
        text: str = self.value
        if is_lark_syntax(text):
            return text
        check_limit(f"the size of {self.field}, in bytes,", len(text), GBNF_BYTES, param=self.field)
        try:
            return gbnf_to_lark(text)
        except Exception as error:  # The converter raises plain exceptions.
            problem = " ".join(str(error).split()) or "it is nested too deeply"
            raise ChatError(f"is neither Lark with a rule `start` nor GBNF: {problem}", self.field) from None


def read_output_format(body: Field, chat: Chat | None) -> OutputFormat | None:
    for unsupported in (body["structural_tag"], body["structured_outputs"]["structural_tag"], body["grammar_lazy"]):
        if unsupported.value:
            raise unsupported.error("is not supported; to constrain calls, give their tools `strict: true`")
    formats = [*_standard_format(body, chat), *_extension_formats(body)]
    if len(formats) > 1 and any((each.kind, each.value) != (formats[0].kind, formats[0].value) for each in formats):
        others = " and ".join(each.field for each in formats[:-1])
        raise ChatError(f"cannot be combined with {others}: an answer has one format", formats[-1].field)
    options = body["structured_outputs"]
    for key in options.optional_mapping() or {}:
        # vLLM's own client objects are serialised with their private attributes.
        if options[key].value and key not in (*_KINDS, "json_object", *_OPTIONS) and not key.startswith("_"):
            raise options[key].error(f"is not known; the formats are {', '.join(_KINDS)} and json_object")
    if not formats:
        return None
    output = formats[0]
    size = len(json.dumps(output.value, ensure_ascii=False))
    check_limit(f"the size of {output.field}, in bytes,", size, SCHEMA_BYTES, param=output.field)
    return _with_options(output, body) if output.kind == "json" else output


def _standard_format(body: Field, chat: Chat | None) -> Iterator[OutputFormat]:
    if chat is not None:
        if chat.output_schema is not None:
            yield OutputFormat(_schema_field(body.mapping()), "json", chat.output_schema)
    elif (field := body["response_format"]).given:
        kind = field["type"].choice(("text", "json_object", "json_schema"))
        if kind != "text":
            schema = _ANY_OBJECT if kind == "json_object" else field["json_schema"]["schema"].mapping()
            yield OutputFormat(field.path, "json", schema)


def _schema_field(body: Mapping[str, Any]) -> str:
    """Where a chat's API has the schema."""
    nested = [name for name in ("output_config", "text") if isinstance(body.get(name), dict) and "format" in body[name]]
    return f"{nested[0]}.format" if nested else "output_format" if body.get("output_format") else "response_format"


def _extension_formats(body: Field) -> Iterator[OutputFormat]:
    fields = [(body["structured_outputs"][kind], kind) for kind in _KINDS]
    fields += [(body[f"guided_{kind}"], kind) for kind in _KINDS]
    fields += [(body[name], kind) for name, kind in _OTHER_SPELLINGS.items()]
    for field, kind in fields:
        if field.given and (field.value, field.path) != ("", "grammar"):  # llama.cpp's clients send "" for none.
            yield OutputFormat(field.path, kind, _read_value(field, kind))
    if (field := body["structured_outputs"]["json_object"]).flag():
        yield OutputFormat(field.path, "json", _ANY_OBJECT)


def _read_value(field: Field, kind: Kind) -> Any:
    if kind == "choice":
        if not isinstance(field.value, list) or not field.value:
            raise field.mismatch("a list of strings that is not empty")
        return field.texts()
    if kind != "json":
        return field.name()
    schema = field.value
    if isinstance(schema, str):
        check_limit(f"the size of {field.path}, in bytes,", len(schema), SCHEMA_BYTES, param=field.path)
        try:
            schema = json.loads(schema)
        except (ValueError, RecursionError):
            schema = None
    if not isinstance(schema, dict):
        raise field.mismatch("a JSON schema, as an object or as its text")
    return schema


def _with_options(output: OutputFormat, body: Field) -> OutputFormat:
    options = body["structured_outputs"]
    if options["disable_additional_properties"].flag():
        output = attrs.evolve(output, value=_closed(output.value))
    fixed = options["disable_any_whitespace"].flag()
    for field in (options["whitespace_pattern"], body["guided_whitespace_pattern"]):
        if field.given and fixed:
            raise field.error("cannot be combined with disable_any_whitespace")
        if field.given:
            output = attrs.evolve(output, whitespace=_regex(field.text(), field.path))
    return output


def _closed(schema: Any) -> Any:
    """The schema, with no additional properties in the objects that list properties and do not say."""
    if isinstance(schema, list):
        return [_closed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    closed = {keyword: _closed(value) if keyword in _SUBSCHEMAS else value for keyword, value in schema.items()}
    for keyword in _NAMED_SCHEMAS:
        if isinstance(schema.get(keyword), dict):
            closed[keyword] = {name: _closed(inner) for name, inner in schema[keyword].items()}
    if "properties" in schema or "patternProperties" in schema:
        closed.setdefault("additionalProperties", False)
    return closed


def _regex(pattern: str, field: str) -> str:
    try:
        return translate(pattern, search=False)
    except UnsupportedRegexError as error:
        raise ChatError(f"cannot be enforced, because {error}", field) from None
