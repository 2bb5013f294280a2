"""Converts the text of an XML parameter to JSON, using the type in the tool's schema.

If the schema allows a string, the text is a string unless it is exactly a value of another allowed type. Otherwise it
is parsed as JSON, or left as a string for the client to reject. Templates print Python's `True` and `None`, so those
are accepted too. Strings are streamed; other values are sent once complete, since only then are they known to parse.
"""

import ast
import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from .._partial_json import close_json
from .._surrogates import replace_surrogates
from .stream import Sink

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_ANY_TYPE = frozenset(_TYPE_NAMES.values())
_ANY_SCHEMA = {"type": sorted(_ANY_TYPE)}
_COMBINING = ("anyOf", "oneOf", "allOf", "then", "else")
_OTHER_NAMES = ("additionalProperties", "unevaluatedProperties")
_LONGEST_SCALAR = 48


def parameter_types(parameters: Mapping[str, Any], key: str) -> frozenset[str]:
    """The JSON types that the schema allows for a parameter; all of them where it does not say.

    For a name that the schema does not declare, every pattern of names counts, whether or not it matches.
    """
    wholes = _alternatives(parameters, parameters)
    declared = [whole["properties"][key] for whole in wholes if key in _mapping(whole, "properties")]
    others = [
        schema
        for whole in wholes
        if not _mapping(whole, "properties").get(key)
        for schema in (*_mapping(whole, "patternProperties").values(), *map(whole.get, _OTHER_NAMES))
    ]
    for schemas in (declared, others):
        if types := _ANY_TYPE & set().union(*map(_own_types, _alternatives(schemas, parameters))):
            return types | {"integer"} if "number" in types else types
    return _ANY_TYPE


def _mapping(schema: Mapping[str, Any], keyword: str) -> Mapping[str, Any]:
    value = schema.get(keyword)
    return value if isinstance(value, Mapping) else {}


def parameter_names(parameters: Mapping[str, Any]) -> frozenset[str]:
    listed = (whole.get("properties") for whole in _alternatives(parameters, parameters))
    return frozenset(name for properties in listed if isinstance(properties, Mapping) for name in properties)


def _own_types(schema: Mapping[str, Any]) -> set[str]:
    declared = schema.get("type")
    types = set(map(str, declared if isinstance(declared, list) else [declared]))
    constants = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(constants, list):
        types.update(_TYPE_NAMES.get(type(value), "") for value in constants)
    return types | {"null"} if schema.get("nullable") is True else types


def _alternatives(schema: object, root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The schema and all that it refers to or combines, each once."""
    found: dict[int, Mapping[str, Any]] = {}
    waiting = [schema]
    while waiting:
        current = waiting.pop()
        if isinstance(current, list):
            waiting += current
        elif isinstance(current, Mapping) and id(current) not in found:
            found[id(current)] = current
            waiting += [*map(current.get, _COMBINING), _target(current, root)]
            waiting += [*_mapping(current, "dependentSchemas").values(), *_mapping(current, "dependencies").values()]
    return list(found.values())


def _target(schema: Mapping[str, Any], root: Mapping[str, Any]) -> object:
    """What the schema refers to. A reference other than a JSON pointer may lead to any type."""
    reference = schema.get("$ref")
    if not isinstance(reference, str):
        return None
    if reference != "#" and not reference.startswith("#/"):
        return _ANY_SCHEMA
    target: object = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = target[int(step)] if step.isdecimal() and len(step) < 10 and int(step) < len(target) else None
        elif isinstance(target, Mapping):
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        else:
            return None
    return target


class ValueWriter:
    """Takes one value's text in pieces, and writes its JSON to the sink. A final newline is dropped."""

    def __init__(self, types: frozenset[str], sink: Sink) -> None:
        self._types = types
        self._sink = sink
        self._held: list[str] = []
        self._start = ""
        """Its first characters after any white space."""
        self._streaming = False

    @property
    def may_be_container(self) -> bool:
        return not self._types.isdisjoint(("array", "object"))

    def write(self, text: str) -> None:
        self._held.append(text)
        if not self._streaming:
            self._start = (self._start + text).lstrip()[: _LONGEST_SCALAR + 1]
            if not self._must_be_string():
                return
            self._streaming = True
            self._sink('"')
        held = "".join(self._held)
        ready = held.removesuffix("\n")
        self._held = [held[len(ready) :]]
        self._sink(json.dumps(ready, ensure_ascii=False)[1:-1])

    def close(self) -> None:
        if self._streaming:
            self._sink('"')
            return
        text = "".join(self._held).removesuffix("\n")
        self._sink(self._typed(text) or json.dumps(text, ensure_ascii=False))

    def cut_short(self) -> None:
        """Write what there is of the value, as unfinished JSON."""
        if self._streaming or not self._start:
            return
        text = "".join(self._held).removesuffix("\n")
        if self._start[0] in "[{" and (closed := close_json(text)):
            self._sink(closed[0])
        else:
            self._sink(json.dumps(text, ensure_ascii=False)[:-1])

    def _must_be_string(self) -> bool:
        """Whether the value is a string, however it continues."""
        if "string" not in self._types or self._types == {"string"}:
            return "string" in self._types
        container = {"{": "object", "[": "array"}.get(self._start[:1])
        return len(self._start) > _LONGEST_SCALAR and container not in self._types

    def _typed(self, text: str) -> str | None:
        """The text as JSON, unless it is not JSON or is better taken as a string."""
        for parse in (_json_value, _python_value):
            try:
                value = parse(text.strip())
                if "string" not in self._types or _TYPE_NAMES.get(type(value)) in self._types - {"string"}:
                    return replace_surrogates(json.dumps(value, ensure_ascii=False, allow_nan=False))
            except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                continue
        return None


def _json_value(text: str) -> object:
    return json.loads(text, strict=False)


def _python_value(text: str) -> object:
    """Accepts only Python's spelling of JSON values: `literal_eval` alone would also read `0x1F` and `1_000`."""
    if text not in ("True", "False", "None") and (not text.startswith(("{", "[")) or "\\" in text):
        raise ValueError(text)
    return ast.literal_eval(text)
