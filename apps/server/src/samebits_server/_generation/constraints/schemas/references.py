"""Resolves `$ref` within one schema document: JSON pointers, anchors and `$id`. Nothing is ever fetched."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urljoin

Schema = Mapping[str, Any]

_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies")
_DATA = ("const", "enum", "default", "examples")


class References:
    def __init__(self, root: Schema) -> None:
        self._bases: dict[int, str] = {}
        self._targets: dict[tuple[str, str], object] = {("", ""): root}
        waiting: list[tuple[object, str]] = [(root, "")]
        while waiting:
            schema, base = waiting.pop()
            if isinstance(schema, list):
                waiting += [(item, base) for item in schema]
            elif isinstance(schema, Mapping):
                base = self._register(schema, base)
                for keyword, value in schema.items():
                    if keyword in _NAMED_SCHEMAS and isinstance(value, Mapping):
                        waiting.append((list(value.values()), base))
                    elif keyword not in _DATA:
                        waiting.append((value, base))

    def resolve(self, schema: Schema, reference: str) -> object:
        """The target of a reference that `schema` holds, or None if it is not in this document."""
        document, fragment = _locate(self._bases.get(id(schema), ""), reference)
        if not fragment.startswith("/"):
            return self._targets.get((document, fragment))
        target = self._targets.get((document, ""))
        for step in fragment.split("/")[1:]:
            if isinstance(target, list):
                target = {str(index): item for index, item in enumerate(target)}
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
        return target

    def _register(self, schema: Schema, base: str) -> str:
        """Note the names by which the schema can be referred to, and return the base of its own references."""
        if isinstance(name := schema.get("$id", schema.get("id")), str):
            base, fragment = _locate(base, name)
            self._targets.setdefault((base, fragment), schema)
        for keyword in ("$anchor", "$dynamicAnchor"):
            if isinstance(anchor := schema.get(keyword), str):
                self._targets.setdefault((base, anchor), schema)
        self._bases[id(schema)] = base
        return base


def _locate(base: str, reference: str) -> tuple[str, str]:
    document, _, fragment = reference.partition("#")
    try:
        return urljoin(base, document), unquote(fragment)
    except ValueError:
        return document, fragment
