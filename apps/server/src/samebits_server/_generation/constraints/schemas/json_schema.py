"""Writes a reduced schema as JSON Schema again, in the few keywords that llguidance enforces exactly."""

from collections.abc import Callable
from typing import Any

from .nodes import Array, Constant, Node, Number, Object, Option, String


def node_schema(root: Node) -> dict[str, Any]:
    """Nodes with arrays or objects go into `$defs`, so that cycles end and shared nodes are written once."""
    names: dict[Node, str] = {}
    waiting: list[Node] = []

    def write(node: Node) -> dict[str, Any]:
        constants = [option.value for option in node.options if isinstance(option, Constant)]
        others = [option_schema(option, refer) for option in node.options if not isinstance(option, Constant)]
        schemas = [{"enum": constants}, *others] if constants else others
        return schemas[0] if len(schemas) == 1 else {"anyOf": schemas}

    def refer(node: Node) -> object:
        if node.unlimited or not node.options:
            return node.unlimited
        if len(node.options) <= 3 and not any(isinstance(option, Array | Object) for option in node.options):
            return write(node)
        if node not in names:
            names[node] = str(len(names))
            waiting.append(node)
        return {"$ref": f"#/$defs/{names[node]}"}

    schema, definitions = {} if root.unlimited else write(root), {}
    while waiting:
        node = waiting.pop()
        definitions[names[node]] = write(node)
    return schema | {"$defs": definitions} if definitions else schema


def option_schema(option: Option, refer: Callable[[Node], object] = node_schema) -> dict[str, Any]:
    match option:
        case Constant():
            return {"const": option.value}
        case Number():
            return {"type": "integer" if option.integer else "number", **option.limits}
        case String():
            patterns = [{"pattern": f"^{regex}$"} for regex in option.regexes]
            return _given(type="string", minLength=option.shortest or None, maxLength=option.longest, allOf=patterns)
        case Array():
            prefix = [refer(node) for node in option.prefix]
            counts = {"minItems": option.fewest or None, "maxItems": option.most}
            return _given(type="array", prefixItems=prefix, items=refer(option.rest), **counts)
        case Object():
            # llguidance can require one of the optional properties only if there are no additional ones.
            closed = option.fewest == len(option.required) + 1 and option.optional and not option.invites_more
            return _given(
                type="object",
                properties={name: refer(node) for name, node in option.properties.items()},
                required=[name for name in option.properties if name in option.required],
                patternProperties={f"^{regex}$": refer(node) for regex, node in option.patterns.items()},
                additionalProperties=not closed and refer(option.additional),
                minProperties=option.fewest or None,
                maxProperties=option.most,
            )


def _given(**keywords: object) -> dict[str, Any]:
    return {keyword: value for keyword, value in keywords.items() if value not in (None, [], {})}
