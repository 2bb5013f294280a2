"""Reduces a tool's parameters to the graph of `nodes`, in which every option that is left has a value that fits."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from ..regexes import ANY_TEXT
from .alternatives import TYPES, Alternative, Alternatives, declared_types, member
from .effort import Effort
from .nodes import Array, Constant, Node, Object, Option, String, type_name
from .references import Schema
from .scalars import Scalars, counts, listed_values

_OBJECT, _STRING = {"type": "object"}, {"type": "string"}
_OTHER_NAMES = ("additionalProperties", "unevaluatedProperties")


def argument_objects(parameters: Schema, effort: Effort) -> list[Object]:
    """The forms that a call's arguments can take; none if no arguments fit. Raises `TooComplexError`.

    Generators write the intersection of two closed objects as `allOf`, which strictly allows nothing. So if nothing
    fits, `additionalProperties` is read as they mean it: for the names that no part mentions.
    """
    return _Reduction(parameters, effort, as_meant=False).run() or _Reduction(parameters, effort, as_meant=True).run()


class _Reduction:
    def __init__(self, root: Schema, effort: Effort, *, as_meant: bool) -> None:
        self._root = root
        self._as_meant = as_meant
        self._effort = effort
        self._alternatives = Alternatives(root, effort)
        self._scalars = Scalars(effort)
        self._nodes: dict[tuple[tuple[int, ...], ...], Node] = {}
        self._waiting: list[tuple[Node, list[Alternative]]] = []

    def run(self) -> list[Object]:
        root = self._node([self._root, _OBJECT])
        for node, alternatives in self._waiting:  # The list grows as options find more nodes.
            node.options = [option for parts in alternatives for option in self._options(parts)]
        self._prune()
        return [self._as_object(option) for option in root.options]

    def _node(self, schemas: Iterable[object]) -> Node:
        """The node for the values that match all of the schemas. Its options are filled in later."""
        alternatives = self._alternatives.of_all(schemas)
        key = tuple(tuple(map(id, parts)) for parts in alternatives)
        if key not in self._nodes:
            self._nodes[key] = Node(unlimited=alternatives == [()])
            self._waiting.append((self._nodes[key], alternatives))
        return self._nodes[key]

    def _options(self, parts: Alternative) -> list[Option]:
        parts = tuple(map(self._without_contradiction, parts))
        if lists := [values for part in parts for values in listed_values(part)]:
            self._effort.spend(sum(map(len, lists)) // 10)
            return list(self._scalars.constants(parts, lists[0]))
        types = set(TYPES).intersection(*map(declared_types, parts))
        words = [*((True, False) if "boolean" in types else ()), *((None,) if "null" in types else ())]
        options: list[Option | None] = [
            self._scalars.string(parts) if "string" in types else None,
            self._scalars.number(parts, integer="number" not in types) if types & {"number", "integer"} else None,
            *(self._scalars.constants(parts, words) if words else ()),
            self._array(parts) if "array" in types else None,
            self._object(parts) if "object" in types else None,
        ]
        return [option for option in options if option is not None]

    def _without_contradiction(self, schema: Schema) -> Schema:
        """In slips such as `{"type": "string", "enum": [1, 2]}`, the values count and not the type."""
        values = schema.get("enum")
        if values == [] and self._as_meant:
            return {keyword: value for keyword, value in schema.items() if keyword != "enum"}
        kinds = {type_name(value) for value in values} if isinstance(values, list) else set()
        if kinds and "number" not in kinds and kinds.isdisjoint(declared_types(schema)):
            return {keyword: value for keyword, value in schema.items() if keyword != "type"}
        return schema

    def _array(self, parts: Alternative) -> Array:
        layouts = [_item_layout(part) for part in parts]
        rest = [each for _, each in layouts if each is not None] or [part.get("unevaluatedItems") for part in parts]
        prefix = [
            self._node(first[index] if index < len(first) else each for first, each in layouts)
            for index in range(max((len(first) for first, _ in layouts), default=0))
        ]
        return Array(prefix, self._node(rest), *counts(parts, "minItems", "maxItems"))

    def _object(self, parts: Alternative) -> Object:
        required = [name for part in parts for name in member(part, "required", list) if isinstance(name, str)]
        declared = [name for part in parts for name in member(part, "properties", dict)]
        self._effort.spend((len(declared) + len(required)) ** 2 // 200)  # llguidance takes quadratic time.
        naming = self._name_options(parts)
        listed = [option.value for option in naming if isinstance(option, Constant)]
        properties = {
            name: self._node(self._property(parts, name) if self._is_allowed(name, naming) else [False])
            for name in dict.fromkeys([*declared, *required, *listed])
        }
        patterns, others = self._patterns(parts), _other_names(parts)
        strings = [option for option in naming if isinstance(option, String)]
        if not strings:
            patterns, others = {}, [False]
        elif String() not in strings and not patterns:
            patterns, others = {"|".join(map(_name_regex, strings)).join(("(?:", ")")): others}, [False]
        described = any(part.get(keyword, False) is not False for part in parts for keyword in _OTHER_NAMES)
        fewest, most = counts(parts, "minProperties", "maxProperties")
        free_form = not any("properties" in part for part in parts)
        return Object(
            properties=properties,
            required=frozenset(required),
            patterns={regex: self._node(schemas) for regex, schemas in patterns.items()},
            additional=self._node(others),
            fewest=fewest,
            most=most,
            invites_more=described or free_form or bool(patterns),
        )

    def _name_options(self, parts: Alternative) -> list[Option]:
        schemas = [part["propertyNames"] for part in parts if "propertyNames" in part]
        return [option for each in self._alternatives.of_all([_STRING, *schemas]) for option in self._options(each)]

    def _is_allowed(self, name: str, naming: Sequence[Option]) -> bool:
        self._effort.spend(len(naming) // 10)
        return any(
            self._scalars.fits(option, name) if isinstance(option, String) else option.value == name
            for option in naming
            if isinstance(option, String | Constant)
        )

    def _property(self, parts: Alternative, name: str) -> list[object]:
        """The schemas that apply to one name."""
        own = [list(self._own_schemas(part, name)) for part in parts]
        schemas = [schema for each in own for schema in each]
        if self._as_meant:
            return schemas or [schema for schema in _other_names(parts) if schema is not False]
        if not schemas:
            return _other_names(parts)
        return schemas + [part.get("additionalProperties") for part, each in zip(parts, own, strict=True) if not each]

    def _own_schemas(self, part: Schema, name: str) -> Iterator[object]:
        if name in (properties := member(part, "properties", dict)):
            yield properties[name]
        for pattern, schema in member(part, "patternProperties", dict).items():
            regex = self._scalars.regex(pattern)
            if self._scalars.matches(regex, name) if regex else name not in properties:
                yield schema

    def _patterns(self, parts: Alternative) -> dict[str, list[object]]:
        """The schemas for each pattern of names. Patterns that overlap become one, which takes all their schemas."""
        patterns: dict[str, list[object]] = {}
        for part in parts:
            for pattern, schema in member(part, "patternProperties", dict).items():
                others = [each for each in parts if pattern not in member(each, "patternProperties", dict)]
                schemas = [schema, *(each.get("additionalProperties") for each in others)]
                patterns.setdefault(self._scalars.regex(pattern) or ANY_TEXT, []).extend(schemas)
        names = {f"^{regex}$": True for regex in patterns}
        if len(patterns) > 1 and self._scalars.problem({"type": "object", "patternProperties": names}):
            return {f"(?:{'|'.join(patterns)})": [schema for schemas in patterns.values() for schema in schemas]}
        return patterns

    def _prune(self) -> None:
        """Drop the options that no value fits, such as an object that must contain itself."""
        possible: set[Node] = set()
        pending = list(reversed(self._nodes.values()))  # Children mostly come before their parents.
        while True:
            self._effort.spend(len(pending))
            for node in pending:
                if any(_is_possible(option, possible) for option in node.options):
                    possible.add(node)
            if possible.isdisjoint(pending):
                break
            pending = [node for node in pending if node not in possible]
        for node in self._nodes.values():
            node.options = [option for option in node.options if _is_possible(option, possible)]

    def _as_object(self, option: Option) -> Object:
        if isinstance(option, Object):
            return option
        assert isinstance(option, Constant)
        properties = {name: Node([Constant(value)]) for name, value in option.value.items()}
        return Object(properties, frozenset(properties), {}, Node(), 0, None, invites_more=False)


def _item_layout(schema: Schema) -> tuple[list[object], object]:
    """The schemas of an array's first items, and that of the rest. Older drafts write a tuple as a list in `items`."""
    if isinstance(schema.get("items"), list):
        return schema["items"], schema.get("additionalItems")
    return member(schema, "prefixItems", list), schema.get("items")


def _other_names(parts: Alternative) -> list[object]:
    """The schemas for a name that no part describes."""
    additional = [part["additionalProperties"] for part in parts if "additionalProperties" in part]
    return additional or [part["unevaluatedProperties"] for part in parts if "unevaluatedProperties" in part]


def _name_regex(string: String) -> str:
    """One regex cannot hold all of a string's limits, so this takes the first."""
    longest = "" if string.longest is None else string.longest
    return string.regexes[0] if string.regexes else f"(?s:.{{{string.shortest},{longest}}})"


def _is_possible(option: Option, possible: set[Node]) -> bool:
    if isinstance(option, Array | Object) and option.most is not None and option.fewest > option.most:
        return False
    if isinstance(option, Array):
        return possible.issuperset([*option.prefix, option.rest][: option.fewest])
    if isinstance(option, Object):
        properties: Mapping[str, Node] = option.properties
        endless = not possible.isdisjoint([option.additional, *option.patterns.values()])
        enough = endless or sum(node in possible for node in properties.values()) >= option.fewest
        room = option.most is None or len(option.required) <= option.most
        return enough and room and all(properties[name] in possible for name in option.required)
    return True
