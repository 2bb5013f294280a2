"""Rewrites the keywords that combine schemas (`$ref`, `allOf`, `anyOf`, `oneOf`, `not`, `if`, dependencies).

The result is a list of alternatives, of which a value must match one. An alternative is a tuple of parts, of which it
must match all, and in which only the plain keywords, such as `type` or `properties`, are left to be read.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from .effort import Effort
from .references import References, Schema

Alternative = tuple[Schema, ...]

TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
EXCLUDED = "\0excluded"
"""Our own keyword, which negates `enum`."""

_PLAIN_KEYWORDS = {
    *("type", "const", "enum", EXCLUDED, "pattern", "format", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("items", "prefixItems", "unevaluatedItems", "minItems", "maxItems"),
    *("properties", "required", "patternProperties", "additionalProperties", "unevaluatedProperties"),
    *("propertyNames", "minProperties", "maxProperties"),
}
_ANNOTATIONS = {"title", "description", "default", "examples", "$comment", "$schema"}
_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_NULL = {"type": "null"}
_PRODUCT_LIMIT = 64
_NEGATED_BRANCHES = 8


class Alternatives:
    def __init__(self, root: Schema, effort: Effort) -> None:
        self._references = References(root)
        self._known: dict[int, tuple[object, list[Alternative]]] = {}
        self._effort = effort

    def of_all(self, schemas: Iterable[object]) -> list[Alternative]:
        """A schema that would multiply the alternatives beyond a limit is skipped."""
        product: list[Alternative] = [()]
        for schema in schemas:
            factor = self._of(schema)
            if min(len(product), len(factor)) <= 1 or len(product) * len(factor) <= _PRODUCT_LIMIT:
                product = [_unique(left + right) for left, right in itertools.product(product, factor)]
                self._effort.spend(1 + sum(map(len, product)))
        return product

    def _of(self, schema: object) -> list[Alternative]:
        if not isinstance(schema, Mapping):
            return [] if schema is False else [()]
        if id(schema) not in self._known:
            self._known[id(schema)] = schema, [()]  # A schema that refers straight back to itself says nothing more.
            self._known[id(schema)] = schema, self._expand(schema)
        return self._known[id(schema)][1]

    def _expand(self, schema: Schema) -> list[Alternative]:
        if schema.keys() == {"anyOf"} and member(schema, "anyOf", list):
            found = [alternative for branch in schema["anyOf"] for alternative in self._of(branch)]
            self._effort.spend(len(found))
            return [()] if () in found else found
        own = () if _PLAIN_KEYWORDS.isdisjoint(schema) else (schema,)
        found = [_unique(own + alternative) for alternative in self.of_all(self._applied(schema))]
        return [*found, (_NULL,)] if schema.get("nullable") is True and () not in found else found

    def _applied(self, schema: Schema) -> Iterator[object]:
        """The other schemas that a value must match too."""
        for keyword in ("$ref", "$dynamicRef", "$recursiveRef"):
            if reference := member(schema, keyword, str):
                yield self._references.resolve(schema, reference)
        yield from member(schema, "allOf", list)
        if branches := member(schema, "anyOf", list):
            yield {"anyOf": branches}
        if branches := member(schema, "oneOf", list):
            yield {"anyOf": _exclusive(branches)}
        if "not" in schema:
            yield _negation(schema["not"])
        if "if" in schema and ("then" in schema or "else" in schema):
            branches = [schema["if"], schema.get("then")], [_negation(schema["if"]), schema.get("else")]
            yield {"anyOf": [{"allOf": branch} for branch in branches]}
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for name, needed in member(schema, keyword, dict).items():
                present = [{"required": [name]}, {"required": needed} if isinstance(needed, list) else needed]
                yield {"anyOf": [{"properties": {name: False}}, {"allOf": present}]}


def member(schema: Schema, keyword: str, kind: type) -> Any:
    """The keyword's value, or an empty one if it is missing or malformed."""
    value = schema.get(keyword)
    return value if isinstance(value, kind) else kind()


def declared_types(schema: Schema) -> set[str]:
    """`number` includes `integer`."""
    declared = schema.get("type")
    types = {name for name in TYPES if name in (declared if isinstance(declared, list) else [declared])}
    return (types | {"integer"} if "number" in types else types) or set(TYPES)


def _unique(parts: Alternative) -> Alternative:
    return tuple({id(part): part for part in parts}.values())


def _exclusive(branches: Sequence[object]) -> Sequence[object]:
    """Each branch of a `oneOf` with the negation of the others.

    The branches of a large one nearly always exclude each other already, by a tag, so those are left as they are.
    """
    if len(branches) > _NEGATED_BRANCHES:
        return branches
    negations = [_negation(branch) if _is_simple(branch) else True for branch in branches]
    return [{"allOf": [branch, *negations[:at], *negations[at + 1 :]]} for at, branch in enumerate(branches)]


def _is_simple(branch: object) -> bool:
    """Whether its negation has few alternatives, as that of `{"required": ["path"]}` has."""
    return not isinstance(branch, Mapping) or "properties" not in branch


def _negation(schema: object) -> object:
    """A schema for the values that fail this one. Where that cannot be expressed, it allows more."""
    if not isinstance(schema, Mapping):
        return schema is False or not isinstance(schema, bool)
    failures: list[object] = []
    for keyword, value in schema.items():
        if keyword == "type":
            others = [name for name in TYPES if name not in declared_types(schema)]
            failures += [{"type": others}] if others else []
        elif keyword == "const" or (keyword == "enum" and isinstance(value, list)):
            failures.append({EXCLUDED: [value] if keyword == "const" else value})
        elif keyword == "required" and isinstance(value, list):
            failures += [{"type": "object", "properties": {name: False}} for name in value if isinstance(name, str)]
        elif keyword == "properties" and isinstance(value, Mapping):
            for name, inner in value.items():
                failures.append({"type": "object", "required": [name], "properties": {name: _negation(inner)}})
        elif keyword in _OPPOSITE_BOUNDS and not isinstance(value, bool):
            failures.append({"type": "number", _OPPOSITE_BOUNDS[keyword]: value})
        elif keyword == "not":
            failures.append(value)
        elif keyword in ("anyOf", "allOf") and isinstance(value, list):
            failures.append({"allOf" if keyword == "anyOf" else "anyOf": [_negation(branch) for branch in value]})
        elif keyword not in _ANNOTATIONS:
            return True
    return {"anyOf": failures} if failures else False
