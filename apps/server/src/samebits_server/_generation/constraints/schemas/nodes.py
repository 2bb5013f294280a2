"""The reduced form of a schema: a graph in which each node lists the options for one value.

It has no references and no combining keywords. A recursive schema is a cycle, and a node without options allows no
value.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


@attrs.define(eq=False)
class Node:
    options: list["Option"] = attrs.field(factory=list)
    unlimited: bool = False
    """Any value is allowed."""


@attrs.frozen(eq=False)
class Constant:
    value: Any


@attrs.frozen
class String:
    regexes: tuple[str, ...] = ()
    """Each must match the whole string."""
    shortest: int = 0
    longest: int | None = None


@attrs.frozen(eq=False)
class Number:
    integer: bool
    limits: Mapping[str, float]
    """Bounds and `multipleOf`, in the keywords of draft 2020-12."""


@attrs.frozen(eq=False)
class Array:
    prefix: Sequence[Node]
    rest: Node
    fewest: int
    most: int | None


@attrs.frozen(eq=False)
class Object:
    properties: Mapping[str, Node]
    required: frozenset[str]
    patterns: Mapping[str, Node]
    """For names that are not in `properties`. No name matches two of these regexes."""
    additional: Node
    fewest: int
    most: int | None
    invites_more: bool
    """The schema asks for other names than its properties, rather than merely not forbidding them."""

    @property
    def optional(self) -> list[str]:
        return [name for name, node in self.properties.items() if node.options and name not in self.required]


Option = Constant | String | Number | Array | Object


def type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "null")
