"""Reads the format that an answer must have, from the fields of OpenAI, Anthropic, vLLM, SGLang and llama.cpp."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import attrs
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

from samebits_chat_templates import Chat, ChatError, Field

from ..._limits import GRAMMAR_CHARACTERS, JSON_DEPTH, REGEX_CHARACTERS, SCHEMA_BYTES, check_limit
from .lark import Rules, literal
from .regexes import UnsupportedRegexError, translate
from .schemas.formats import FORMATS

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
        check_limit(f"the length of {self.field}", len(text), GRAMMAR_CHARACTERS, param=self.field)
        if is_lark_syntax(text) or re.search(r"^\s*[?!]start\s*:", text, re.MULTILINE):
            return text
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
    if chat is not None and chat.tool_choice == "required" and chat.output_schema is None:
        raise ChatError("cannot be combined with a tool_choice that forces a call", output.field)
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
        if not (isinstance(field.value, list) and set(map(type, field.value)) == {str}):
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
    if _depth(schema) > JSON_DEPTH:
        raise field.error(f"is nested more than {JSON_DEPTH} levels deep")
    return schema


def _depth(value: object) -> int:
    level, depth = [value], 0
    while containers := [each for each in level if isinstance(each, dict | list)]:
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
        depth += 1
    return depth


def _with_options(output: OutputFormat, body: Field) -> OutputFormat:
    options = body["structured_outputs"]
    schema = _rewritten(_rewritten(output.value, _tagged_union), _without_annotations)
    if options["disable_additional_properties"].flag():
        schema = _rewritten(schema, _closed)
    output = attrs.evolve(output, value=schema)
    fixed = options["disable_any_whitespace"].flag()
    for field in (options["whitespace_pattern"], body["guided_whitespace_pattern"]):
        if field.given and fixed:
            raise field.error("cannot be combined with disable_any_whitespace")
        if field.given:
            output = attrs.evolve(output, whitespace=_regex(field.text(), field.path))
    return output


def _rewritten(schema: Any, rewrite: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """The schema with `rewrite` applied to it and to each schema in it."""
    if isinstance(schema, list):
        return [_rewritten(item, rewrite) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {
        keyword: _rewritten(value, rewrite) if keyword in _SUBSCHEMAS else value for keyword, value in schema.items()
    }
    for keyword in _NAMED_SCHEMAS:
        if isinstance(schema.get(keyword), dict):
            copy[keyword] = {name: _rewritten(inner, rewrite) for name, inner in schema[keyword].items()}
    return rewrite(copy)


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    lists_names = "properties" in schema or "patternProperties" in schema
    return schema | {"additionalProperties": schema.get("additionalProperties", False)} if lists_names else schema


def _tagged_union(schema: dict[str, Any]) -> dict[str, Any]:
    """llguidance takes `oneOf` only if it can prove that the branches exclude each other, which a tag implies."""
    if "discriminator" not in schema or "anyOf" in schema:
        return schema
    return {"anyOf" if keyword == "oneOf" else keyword: value for keyword, value in schema.items()}


def _without_annotations(schema: dict[str, Any]) -> dict[str, Any]:
    """llguidance would refuse these, though they limit nothing. Zod writes both."""
    is_known = isinstance(schema.get("format"), str) and schema["format"] in FORMATS
    idle = {"format": not is_known, "propertyNames": schema.get("propertyNames") == {"type": "string"}}
    return {keyword: value for keyword, value in schema.items() if not idle.get(keyword)}


def _regex(pattern: str, field: str) -> str:
    check_limit(f"the length of {field}", len(pattern), REGEX_CHARACTERS, param=field)
    try:
        return translate(pattern, search=False)
    except UnsupportedRegexError as error:
        raise ChatError(f"cannot be enforced, because {error}", field) from None
